import gc

import pytest

from tirsched.ir.recursion import deep_recursion


@pytest.mark.parametrize(("own", "is_raised"), [(700, True), (0, False), (10**7, False)])
def test_the_collector_is_left_as_it_was_found(own, is_raised):
    usual = gc.get_threshold()
    gc.set_threshold(own, 11, 12)
    try:
        inside = deep_recursion(deep_recursion(gc.get_threshold))()
        assert (inside[0] > own) == is_raised and inside[0] >= own
        assert gc.get_threshold() == (own, 11, 12)
    finally:
        gc.set_threshold(*usual)
