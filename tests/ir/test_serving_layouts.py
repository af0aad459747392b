"""One layout serves another only if each of the other's tiles is a run of its registers."""

import itertools
import math

import numpy as np

from tirsched.ir.fragments import Digit, Fragment


def layouts():
    """Those of one lane over two dimensions, with up to three digits."""
    for count in (1, 2, 3):
        for places in itertools.product(itertools.product((0, 1), (2, 3, 4)), repeat=count):
            shape, digits = [1, 1], []
            for dimension, radix in places:
                digits.append(Digit(dimension, shape[dimension], radix, math.prod(shape)))
                shape[dimension] *= radix
            yield Fragment(tuple(shape), 1, (), tuple(digits))


def registers(layout):
    cell = np.indices(layout.tile_shape)
    return sum(cell[d.dimension] // d.weight % d.radix * d.step for d in layout.element_digits)


def test_each_tile_that_is_served_lies_in_consecutive_registers():
    pairs = [(a, b) for a, b in itertools.permutations(layouts(), 2) if a.serves(b)]
    assert len(pairs) > 100
    for wide, narrow in pairs:
        (height, width), held = narrow.tile_shape, registers(wide)
        for i, j in np.ndindex(len(held) // height, len(held.T) // width):
            tile = held[i * height : (i + 1) * height, j * width : (j + 1) * width]
            assert (tile - tile[0, 0] == registers(narrow)).all(), (wide, narrow)
