"""The inputs and the cells of the result on which two programs are likeliest to differ."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import TypeAlias

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Model
from tirsched.audit.inputs import Inputs
from tirsched.errors import Witness
from tirsched.polyhedra import Affine, Dim

Cell: TypeAlias = tuple[int, tuple[int, ...]]  # a parameter's position, and indices

_OTHER_SIZES = (5, 3, 7, 4)
_RANDOM_CELLS = 4


def sizes_to_try(model: Model, witness: Witness | None) -> list[dict[ir.Var, int]]:
    """The witness's sizes, and then some at which fewer things coincide."""
    names = {dim: var for dim, var in model.root.names.items() if isinstance(var, ir.Var)}
    given = witness.sizes if witness else {}
    least = {dim: given.get(dim.name, 1) for dim in names}
    larger = {d: least[d] + _OTHER_SIZES[n % len(_OTHER_SIZES)] for n, d in enumerate(names)}
    return [
        {names[dim]: value for dim, value in values.items()}
        for values in ([least, larger] if names else [least])
        if all(dim.low <= value <= dim.high for dim, value in values.items())
        and any(region.contains(values) for region in model.root.domain)
    ]


def fixed_sizes(model: Model, inputs: Inputs) -> dict[Dim, Affine]:
    names = model.root.names.items()
    return {d: poly.constant(inputs.sizes[var]) for d, var in names if isinstance(var, ir.Var)}


def sample(before: Model, after: Model, inputs: Inputs) -> Iterator[Cell]:
    """The first and the last cell of each output, and a few between."""
    rng = random.Random(inputs.seed)
    for position, (old, new) in enumerate(zip(before.params, after.params)):
        if isinstance(old, ir.Buffer) and isinstance(new, ir.Buffer):
            shape = inputs.shape(old)
            if (before.writers[old] or after.writers[new]) and all(shape):
                yield position, (0,) * len(shape)
                yield position, tuple(extent - 1 for extent in shape)
                for _ in range(_RANDOM_CELLS):
                    yield position, tuple(map(rng.randrange, shape))
