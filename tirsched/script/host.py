"""The Python objects around a decorated function, as values of the language."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tirsched.errors import ParseError
from tirsched.ir import Var
from tirsched.script import vocabulary
from tirsched.script.arithmetic import checked_constant
from tirsched.script.values import Host, NewSize, Word

_LANGUAGE_PACKAGES = ("tirsched", "tvm")
# The variable that each `T.int32()` or `TypeVar("n")` outside a function stands for.
_SIZES: WeakKeyDictionary[object, Var] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Phrase:
    """What `T.name` and `T.name(...)` are when Python itself evaluates them, as in annotations.

    A phrase only records the call, which is read when a function uses it.
    """

    path: str
    call: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Phrase:
        return Phrase(self.path, (args, kwargs))

    def __getitem__(self, args: Any) -> Phrase:
        return self(*args) if isinstance(args, tuple) else self(args)

    def __getattr__(self, name: str) -> Phrase:
        if f"{self.path}.{name}" not in vocabulary.WORDS:
            raise AttributeError(f"T.{self.path} has no attribute {name!r}")
        return Phrase(f"{self.path}.{name}")

    __iter__ = None  # or Python would iterate for ever with __getitem__


def _record_operator(method: str, word: str) -> None:
    setattr(Phrase, f"__{method}__", lambda a, b: Phrase(word)(a, b))
    setattr(Phrase, f"__r{method}__", lambda b, a: Phrase(word)(a, b))


for _method, _word in {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "floordiv": "FloorDiv",
    "mod": "FloorMod",
}.items():
    _record_operator(_method, _word)


def value_of(thing: Any, name: str) -> Any:
    """`name` is what the function calls it."""
    if isinstance(thing, Phrase):
        return _read(thing, name)
    if isinstance(thing, TypeVar):
        return _SIZES.setdefault(thing, Var(thing.__name__, "int64"))
    if thing is None or isinstance(thing, bool):
        return thing
    if isinstance(thing, str):
        return str.__str__(thing)
    if isinstance(thing, numbers.Real):
        return checked_constant(int(thing) if isinstance(thing, numbers.Integral) else float(thing))
    if isinstance(thing, tuple | list) and not hasattr(thing, "_fields"):
        return tuple(value_of(item, name) for item in thing)
    if isinstance(thing, dict):
        return {key: value_of(item, name) for key, item in thing.items()}
    if isinstance(thing, ModuleType):
        if thing.__name__ == "math":
            return Word("math")
        if thing.__name__.partition(".")[0] in _LANGUAGE_PACKAGES:
            return Word()
    if type(thing).__module__.partition(".")[0] == "numpy":
        if type(thing).__name__.endswith("DType") or type(thing).__name__ == "dtype":
            return str(thing)
        if getattr(thing, "shape", None) == ():
            return value_of(thing.item(), name)
    return Host(thing)


def _read(phrase: Phrase, name: str) -> Any:
    if phrase.call is None:
        return Word(phrase.path)
    args, kwargs = value_of(phrase.call, name)
    value = vocabulary.apply(Word(phrase.path), list(args), kwargs)
    if isinstance(value, NewSize):
        return _SIZES.setdefault(phrase, Var(name, value.dtype))
    return value


def attribute(owner: Host, name: str) -> Any:
    try:
        return value_of(getattr(owner.value, name), name)
    except AttributeError as error:
        raise ParseError(str(error)) from None
