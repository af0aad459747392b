"""A value that needs 128 bits whatever the arguments keeps them until it is small again."""

import numpy as np

import tirsched


def test_the_square_of_an_iterator_from_data_modulo_a_size():
    program = tirsched.parse("""
@T.prim_func
def f(P: T.Buffer((2,), "uint32"), A: T.Buffer(("n",), "int32"), C: T.Buffer((1,), "int32")):
    for k in range(P[0], P[1], 3):
        C[0] = C[0] * 10 + A[k * k % n]
""")
    first, c = 2**32 - 9, np.zeros(1, np.int32)
    tirsched.build(program)(np.array([first, first + 7], np.uint32), np.arange(7, dtype="int32"), c)
    assert c[0] == int("".join(str(k * k % 7) for k in range(first, first + 7, 3)))
