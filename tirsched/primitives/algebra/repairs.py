"""Finds how a sum changes with a value that all its terms share. The rule `carry` checks it."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tirsched import ir
from tirsched.checker.algebra.ideal import FINITE, Range, cases
from tirsched.checker.algebra.normal_form import ONE, ZERO, Applied, Form, atom, term
from tirsched.errors import ScheduleError
from tirsched.ir.printer import print_expr
from tirsched.primitives.algebra.formulas import expression, plus

_MOST_SUMS = 8
Row = dict[int, ir.Expr]


class Repair(NamedTuple):
    auxiliary: list[ir.Expr]  # the terms of more sums, which the repair needs
    rows: list[Row]


class _Forms:
    """Normal forms in which each awkward literal is a name, so that it can be written again. So is
    each select that no anchor reaches, since a form holds for one side only.
    """

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.literals: dict[ir.Const, ir.Var] = {}
        self.selects: dict[ir.Expr, ir.Var] = {}

    def of(self, expr: ir.Expr, through: Collection[ir.Var] = ()) -> Form:
        """In the first case in which it is finite, and depends on one of `through`."""

        def named(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Const) and isinstance(node.value, float) and node.value % 1 > 0:
                return self.literals.setdefault(node, ir.Var(repr(node.value), node.dtype))
            return node

        def ranges(leaf: ir.Expr) -> Range:
            values = [x.value for x, var in self.literals.items() if var is leaf]
            return Range(frozenset(), values[0], values[0]) if values else FINITE

        general = ir.map_expr(ir.map_expr(expr, self._whole), named)
        found = [x for x in cases(ranges, lambda case: case.value(general)) if isinstance(x, Form)]
        if not found:
            raise ScheduleError("the sum's terms would be undefined")
        return next((x for x in found if _leaves(x).intersection(through)), found[0])

    def _whole(self, node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Select) or not ir.dtypes.is_float(node.dtype):
            return node
        select = self._written(node)
        if any(ir.dtypes.is_float(var.dtype) for var in ir.variables(select)):
            return node
        return self.selects.setdefault(select, ir.Var(print_expr(select), select.dtype))

    def _written(self, expr: ir.Expr) -> ir.Expr:
        named = *self.literals.items(), *self.selects.items()
        return ir.substitute_expr(expr, {var: value for value, var in named})

    def expression(self, form: Form) -> ir.Expr:
        return self._written(expression(form, self.dtype))

    def separated(self, form: Form, inside: Collection[ir.Var]) -> dict[Form, Form]:
        """Σ f(inside) · g(the rest), as g for each f."""
        groups: dict[Form, Form] = {}
        for monomial, k in form:
            sides = {True: ONE, False: term(k)}
            factors = [atom(*power) for power in monomial.powers]
            factors += [term(1, exponent=Form(frozenset([part]))) for part in monomial.exponent]
            for factor in factors:
                used = _leaves(factor).difference(self.literals.values())
                if used.intersection(inside) and used.difference(inside):
                    raise ScheduleError("no repair is known: a function mixes it with each term")
                sides[bool(used.intersection(inside))] *= factor
            groups[sides[True]] = groups.get(sides[True], ZERO) + sides[False]
        return dict(sorted(groups.items(), key=lambda item: (item[0] == ONE, self._text(item[0]))))

    def _text(self, form: Form) -> str:
        return print_expr(self.expression(form))

    def multiple(self, form: Form, of: Form) -> Form | None:
        """The constant k with form = k · of."""
        first = Form(frozenset([next(iter(of))]))
        ratios = (Form(frozenset([part])) * first**-1 for part in form)
        literals = set(self.literals.values())
        return next((k for k in ratios if _leaves(k) <= literals and k * of == form), None)


def _leaves(form: Form) -> set[Hashable]:
    def walk(form: Form) -> Iterator[Hashable]:
        for monomial, _ in form:
            yield from walk(monomial.exponent)
            for base, _ in monomial.powers:
                if isinstance(base, Applied):
                    yield from (leaf for arg in base.args for leaf in walk(arg))
                else:
                    yield base
                    if isinstance(base, ir.Cast | ir.Call):
                        yield from ir.variables(base)

    return set(walk(form))


def between(g: ir.Expr, anchors: Mapping[ir.Var, ir.Var]) -> Repair:
    """For terms `g` over some anchors, the repair from those to the later ones.

    An anchor either scales the terms, or is shifted: g(c + d) = Σ f(d) · g'(c), with a sum for
    each g'.
    """
    forms, scale, steps = _Forms(g.dtype), ONE, {}
    for before, after in anchors.items():
        groups = forms.separated(forms.of(g, [before]), [before])
        if len(groups) > 1:
            steps[before] = ir.Var("step", before.dtype)
        else:
            factor = next(iter(groups), ONE)
            later = ir.substitute_expr(forms.expression(factor), {before: after})
            scale *= forms.of(later) * factor**-1
    shifted = {before: plus(before, step) for before, step in steps.items()}
    gaps = {step: ir.Binary("-", anchors[before], before) for before, step in steps.items()}
    terms, rows = [g], list[Row]()
    for own in terms:
        if len(terms) > _MOST_SUMS:
            raise ScheduleError("no repair is known: it would need too many more sums")
        moved, row = forms.of(ir.substitute_expr(own, shifted), anchors), dict[int, Form]()
        for change, cofactor in forms.separated(moved, gaps).items():
            known = (
                (n, forms.multiple(cofactor, forms.of(x, anchors))) for n, x in enumerate(terms)
            )
            n, k = next(((n, k) for n, k in known if k), (len(terms), ONE))
            if n == len(terms):
                terms.append(forms.expression(cofactor))
            row[n] = row.get(n, ZERO) + change * (k or ONE) * scale
        entries = sorted(row.items()) or [(len(rows), ONE)]
        rows.append({n: ir.substitute_expr(forms.expression(h), gaps) for n, h in entries})
    return Repair(terms[1:], rows)


def _is_shift(groups: Mapping[Form, Form], true: ir.Var) -> bool:
    """Whether the terms are mostly there without `true`, as without a mean or a zero point."""
    powers = [power for f in groups for monomial, _ in f for power in monomial.powers]
    sizes = {f: len(_leaves(g)) for f, g in groups.items()}
    has_bulk = sizes.get(ONE) == max(sizes.values(), default=0)
    return not powers or has_bulk and all(b is true and n > 0 for b, n in powers)


def is_scaled(g: ir.Expr, true: ir.Var) -> bool:
    forms = _Forms(g.dtype)
    groups = forms.separated(forms.of(g, [true]), [true])
    return len(set(groups) - {ONE}) == 1 and not _is_shift(groups, true)


def from_constant(g: ir.Expr, true: ir.Var) -> tuple[ir.Const, Sequence[ir.Expr], Row]:
    """An anchor of 0 or 1 for `true`, the terms of any more sums, and the repair from the anchor.

    With g = Σ f[k](true) · g[k], the first sum stands for one of the g[k], and the others have
    sums of their own.
    """
    forms = _Forms(g.dtype)
    groups = forms.separated(forms.of(g, [true]), [true])
    if set(groups) <= {ONE}:
        raise ScheduleError("the sum does not depend on it")
    anchor = ir.Const(float(not _is_shift(groups, true)), true.dtype)
    at = {f: forms.of(ir.substitute_expr(forms.expression(f), {true: anchor})) for f in groups}
    main = next(f for f in groups if at[f])
    ratio, others = main * at[main] ** -1, [f for f in groups if f is not main]
    row = [ratio, *(f - ratio * at[f] for f in others)]
    terms = [forms.expression(groups[f]) for f in others]
    return anchor, terms, dict(enumerate(map(forms.expression, row)))
