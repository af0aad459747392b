"""Room to work: on the stack, for programs at the size limits, and between garbage collections."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Several frames for each level of the deepest expression. Much more could overflow the C stack.
_FRAMES = 16_000
# Proofs make many objects that last, and few cycles. Collecting at Python's usual pace would take a
# fifth of their time.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


class _Headroom:
    """Keeps the recursion limit and the collector's threshold raised while any thread is inside."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._callers = 0
        self._previous = 0
        self._threshold = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._previous, self._threshold = sys.getrecursionlimit(), gc.get_threshold()[0]
                if 0 < self._threshold < _OBJECTS_BETWEEN_COLLECTIONS:  # zero turns collection off
                    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            self._callers += 1
            if sys.getrecursionlimit() < _FRAMES:
                sys.setrecursionlimit(_FRAMES)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers and sys.getrecursionlimit() == _FRAMES:
                sys.setrecursionlimit(self._previous)
            if not self._callers and gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:
                gc.set_threshold(self._threshold)


_HEADROOM = _Headroom()


def deep_recursion(function: Callable[P, R]) -> Callable[P, R]:
    """Raises both limits for the length of each call. Calls may nest and overlap."""

    @functools.wraps(function)
    def with_headroom(*args: P.args, **kwargs: P.kwargs) -> R:
        with _HEADROOM:
            return function(*args, **kwargs)

    return with_headroom
