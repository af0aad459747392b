"""A normal form for real expressions: a sum of terms, each

    coefficient · Π atom^power · exp(form)

with a rational coefficient. Forms that are equal denote equal numbers, wherever both are defined.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import NamedTuple, TypeVar

from tirsched.errors import Undecided

_MOST_TERMS = 4096
Key = TypeVar("Key", bound=Hashable)
Number = TypeVar("Number", int, Fraction)


class Applied(NamedTuple):
    """An atom that is a function of forms. The function "sum" is the identity, as a divisor."""

    function: str
    args: tuple[Form, ...]


class Monomial(NamedTuple):
    powers: frozenset[tuple[Hashable, int]]
    exponent: Form

    def times(self, other: Monomial) -> Monomial:
        return Monomial(_collected((*self.powers, *other.powers)), self.exponent + other.exponent)


def _collected(pairs: Iterable[tuple[Key, Number]]) -> frozenset[tuple[Key, Number]]:
    totals: dict[Key, Number] = {}
    for key, number in pairs:
        totals[key] = totals[key] + number if key in totals else number
    return frozenset(item for item in totals.items() if item[1])


@dataclass(frozen=True)
class Form:
    terms: frozenset[tuple[Monomial, Fraction]] = frozenset()

    def __iter__(self) -> Iterator[tuple[Monomial, Fraction]]:
        return iter(self.terms)

    def __len__(self) -> int:
        return len(self.terms)

    def __add__(self, other: Form) -> Form:
        return Form(_collected((*self, *other))) if self and other else self or other

    def __neg__(self) -> Form:
        return Form(frozenset((monomial, -k) for monomial, k in self))

    def __sub__(self, other: Form) -> Form:
        return self + -other

    def __mul__(self, other: Form) -> Form:
        if len(self) * len(other) > _MOST_TERMS:
            raise Undecided("the formula is too large to multiply out")
        return Form(_collected((a.times(b), j * k) for a, j in self for b, k in other))

    def __pow__(self, power: int) -> Form:
        """For a negative power, the form must not be zero."""
        if power >= 0:
            return reduce(Form.__mul__, [self] * power, ONE)
        if len(self) > 1:
            return atom(Applied("sum", (self,)), power)
        (((powers, exponent), k),) = self
        return term(1 / k, ((base, -n) for base, n in powers), -exponent) ** -power

    @property
    def constant(self) -> Fraction | None:
        """Its value, if it is a rational number."""
        return sum((k for _, k in self), Fraction()) if all(m == UNIT for m, _ in self) else None

    def ratio(self, other: Form) -> Fraction | None:
        """The rational `k` with self = k · other, for forms that are not zero."""
        monomial, k = next(iter(other))
        ratio = dict(self.terms).get(monomial, 0) / k
        return ratio if self == other * term(ratio) else None

    def numerator(self) -> Form:
        """With the sums that it divides by multiplied out. It is zero just where this form is."""
        for base, _ in (item for monomial, _ in self for item in monomial.powers):
            if isinstance(base, Applied) and base.function == "sum":
                powers = {monomial: dict(monomial.powers).get(base, 0) for monomial, _ in self}
                least, cleared = min(0, *powers.values()), ZERO
                for monomial, k in self:
                    rest = term(k, monomial.powers - {(base, powers[monomial])}, monomial.exponent)
                    cleared += rest * base.args[0] ** (powers[monomial] - least)
                return cleared.numerator()
        return self


ZERO = Form()
UNIT = Monomial(frozenset(), ZERO)


def term(
    coefficient: Fraction | int, powers: Iterable[tuple[Hashable, int]] = (), exponent: Form = ZERO
) -> Form:
    return Form(_collected([(Monomial(frozenset(powers), exponent), Fraction(coefficient))]))


def atom(base: Hashable, power: int = 1) -> Form:
    return term(1, [(base, power)])


ONE = term(1)
LN2 = atom(Applied("log", (term(2),)))
