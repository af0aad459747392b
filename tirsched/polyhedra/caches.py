"""The one owner of everything that proofs remember."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

Function = TypeVar("Function", bound=Callable[..., Any])

_ENTRIES = 1 << 14


class Proved:
    """The latest keys for which a proof went through."""

    def __init__(self, entries: int) -> None:
        self._keys: OrderedDict[Hashable, None] = OrderedDict()
        self._entries = entries

    def __contains__(self, key: Hashable) -> bool:
        return key in self._keys

    def add(self, key: Hashable) -> None:
        self._keys[key] = None
        if len(self._keys) > self._entries:
            self._keys.popitem(last=False)

    def cache_clear(self) -> None:
        self._keys.clear()


class Caches:
    """Every table is bounded. Forgetting costs time, and never changes a verdict."""

    def __init__(self) -> None:
        self._tables: list[Any] = []
        self._interning = threading.RLock()

    def memo(self, entries: int = _ENTRIES) -> Callable[[Function], Function]:
        """Remembers a pure function's latest results."""

        def remembering(function: Function) -> Function:
            self._tables.append(lru_cache(maxsize=entries)(function))
            return cast(Function, self._tables[-1])

        return remembering

    def interned(self, function: Function) -> Function:
        """Gives the same object for the same arguments, for as long as anything refers to it.

        This is for variables, which are compared by identity and so may not be forgotten early.
        """
        table: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

        def unique(*args: Hashable) -> Any:
            found = table.get(args)
            if found is None:
                with self._interning:
                    found = table.setdefault(args, function(*args))
            return found

        return cast(Function, unique)

    def proved(self) -> Proved:
        self._tables.append(Proved(_ENTRIES))
        return cast(Proved, self._tables[-1])

    def clear(self) -> None:
        for table in self._tables:
            table.cache_clear()


CACHES = Caches()
