"""A padded load that an unrolled loop would repeat is made once, ahead of it."""

import textwrap

import pytest
from support.arrays import assert_same, copy_arguments, random_arguments
from support.cuda_on_host import compile_for_host

import tirsched
from tirsched import ir
from tirsched.simulator import execute

SUMS = """
R = T.alloc_buffer((2, 4), scope="local")
for j, v in T.grid(2, 4):
  R[j, v] = 0.0
for j in {outer}(2):
  for r in T.unroll({steps}):
    {named}
    for v in T.vectorized(4):
      R[j, v] += T.if_then_else({test}, A[{row}, r * 32 + t * 4 + v], 0.0) * B[j, t * 4 + v]
for j, v in T.grid(2, 4):
  Y[b, j, t * 4 + v] = R[j, v]
"""
EXCHANGE = "Z[b, t] = Y[b, 0, 31 - t * 4]"


def sums(outer="T.unroll", steps=2, test="b < 2", row="b", named="", guard="if True", after=""):
    body = textwrap.indent(SUMS.format(**locals()), "        ").rstrip()
    if after:
        after = f'      for t in T.thread_binding(8, thread="threadIdx.x"):\n        {after}'
    return tirsched.parse(f"""
@T.prim_func
def f(A: T.Buffer((4, 128)), B: T.Buffer((2, 32)), I: T.Buffer((8,), "int32"),
      Y: T.Buffer((3, 2, 32)), Z: T.Buffer((3, 8))):
  for b in T.thread_binding(3, thread="blockIdx.x"):
    {guard}:
      for t in T.thread_binding(8, thread="threadIdx.x"):{body}
{after}
""")


def loops_around_padded_load(placed):
    (path,) = (
        path
        for path in ir.walk_paths(placed.body)
        if isinstance(getattr(path[-1], "value", None), ir.Select)
    )
    assert path[-2].kind == "vectorized"
    return [stmt.var.name for stmt in path[:-2] if isinstance(stmt, ir.For)]


CASES = {
    "invariant": ({}, ["r"]),
    "by data": ({"test": "I[t] > 0"}, ["r"]),
    "left under a guard of data, with a barrier": (
        {"guard": "if I[b] > 0", "after": EXCHANGE},
        ["j", "r"],
    ),
    "another row each time": ({"row": "b + j"}, ["j", "r"]),
    "another test each time": ({"test": "b < j + 1"}, ["j", "r"]),
    "a test named in the loop": ({"named": "x = I[j]", "test": "x > 0"}, ["j", "r"]),
    "not unrolled": ({"outer": "range"}, ["j", "r"]),
    "too many registers": ({"steps": 4}, ["j", "r"]),
}


@pytest.mark.parametrize("name", CASES)
def test_where_the_load_is_made(name):
    options, expected = CASES[name]
    original = sums(**options)
    placed = tirsched.lower(original, "cuda", arch="sm_80")
    assert loops_around_padded_load(placed) == expected
    arguments = random_arguments(original, 0)
    wanted, got = copy_arguments(arguments), copy_arguments(arguments)
    execute(original, *wanted)
    if name == "invariant":
        compile_for_host(placed)(*got)
    else:
        tirsched.simulate(placed, *got)
    assert_same(wanted, got)
