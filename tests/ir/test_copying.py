"""The quick `replace` does what the standard one does."""

import dataclasses
import pickle
from functools import cached_property

import pytest

from tirsched import ir
from tirsched.ir.copying import replace

VAR = ir.Var("i")


@pytest.mark.parametrize(
    ("node", "changes"),
    [
        (ir.For(VAR, ir.integer(0), ir.integer(4), ()), {"kind": "parallel", "body": (None,)}),
        (ir.Block("b", (), ()), {"name": "c"}),
        (ir.Program("f", (), (), unchecked=True), {"name": "g"}),
        (ir.Binary("+", VAR, VAR), {"op": "<"}),
        (VAR, {}),
    ],
    ids=["loop", "block", "program", "derived field", "variable"],
)
def test_a_copy_has_the_same_fields_and_is_frozen(node, changes):
    def values(item):
        return [getattr(item, field.name) for field in dataclasses.fields(item)]

    before, new = values(node), replace(node, **changes)
    assert new is not node and values(node) == before
    assert values(new) == values(dataclasses.replace(node, **changes))
    assert type(pickle.loads(pickle.dumps(new))) is type(node)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(new, dataclasses.fields(new)[0].name, None)
    with pytest.raises(TypeError, match="colour"):
        replace(node, colour="red")


def test_a_cached_property_is_worked_out_again():
    @dataclasses.dataclass(frozen=True)
    class Rectangle:
        width: int
        height: int

        @cached_property
        def area(self):
            return self.width * self.height

    small = Rectangle(2, 3)
    assert (small.area, replace(small, width=5).area) == (6, 15)
