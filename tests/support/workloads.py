"""A shorthand for ordinary programs, some that many tests use, and what tests ask of a schedule."""

import re
from contextlib import contextmanager

import pytest

import tirsched
from support.arrays import assert_same, copy_arguments, random_arguments
from tirsched import ir
from tirsched.lowering import is_for_gpu
from tirsched.simulator import execute

_DECLARATION = re.compile(r"(\w+)\[([^\]]*)\](?::(\w+))?(?:@([\w.]+))?")


def stage(name, axes, *body, init=None, where=None):
    """A nest around one block. In `axes`, "i:8 k+4" is a spatial axis and a reduce axis."""
    found = re.findall(r"(\w+)([:+])(\S+)", axes)
    loops = [loop for loop, _, _ in found]
    lines = [
        f"v{x} = T.axis.{'reduce' if kind == '+' else 'spatial'}({extent}, {x})"
        for x, kind, extent in found
    ]
    lines += [f"T.where({where})"] if where else []
    statements = (["with T.init():", f"    {init}"] if init else []) + list(body)
    lines += [re.sub(rf"\b({'|'.join(loops)})\b", r"v\1", line) for line in statements]
    extents = ", ".join(extent for _, _, extent in found)
    header = f"for {', '.join(loops)} in {'T.grid' if loops[1:] else 'range'}({extents}):"
    return "\n".join([header, f'    with T.block("{name}"):', *(" " * 8 + x for x in lines)])


def script(buffers, *stages, dtype="int32"):
    """`buffers` is "A[m, 4] B[4]:int8 | U[4]@shared", with the scratch after the bar."""
    params, _, scratch = (_DECLARATION.findall(part) for part in buffers.partition("|"))
    sizes = dict.fromkeys(re.findall(r"[a-z]\w*", " ".join(shape for _, shape, _, _ in params)))
    lines = [f"{size} = T.int32()" for size in sizes]
    for name, shape, own, _ in params:
        lines.append(f'{name} = T.match_buffer({name}_handle, [{shape}], "{own or dtype}")')
    for name, shape, own, scope in scratch:
        where = f', scope="{scope or "global"}"'
        lines.append(f'{name} = T.alloc_buffer([{shape}], "{own or dtype}"{where})')
    lines += "\n".join(stages).splitlines()
    handles = ", ".join(f"{name}_handle: T.handle" for name, *_ in params)
    return "\n".join(["@T.prim_func", f"def main({handles}):", *("    " + x for x in lines), ""])


def program(buffers, *stages, dtype="int32"):
    return tirsched.parse(script(buffers, *stages, dtype=dtype))


def matmul(m, n, k, dtype="int32"):
    update = "C[i, j] = C[i, j] + A[i, k] * B[k, j]"
    return program(
        f"A[{m}, {k}] B[{k}, {n}] C[{m}, {n}]",
        stage("C", f"i:{m} j:{n} k+{k}", update, init="C[i, j] = 0"),
        dtype=dtype,
    )


def mixed_matmul(m, n, k):
    """The multiplication that tensor cores do."""
    term = 'T.Cast("float32", A[i, k]) * T.Cast("float32", B[k, j])'
    return program(
        f"A[{m}, {k}] B[{k}, {n}] C[{m}, {n}]:float32",
        stage("C", f"i:{m} j:{n} k+{k}", f"C[i, j] = C[i, j] + {term}", init="C[i, j] = 0"),
        dtype="float16",
    )


def row_sum(m, n, dtype="int32"):
    total = stage("S", f"i:{m} k+{n}", "S[i] = S[i] + X[i, k]", init="S[i] = 0")
    return program(f"X[{m}, {n}] S[{m}]", total, dtype=dtype)


def two_maps(m, n, scope="global", read="U[i, j]"):
    return program(
        f"X[{m}, {n}] Y[{m}, {n}] | U[{m}, {n}]@{scope}",
        stage("U", f"i:{m} j:{n}", "U[i, j] = X[i, j] * 2"),
        stage("Y", f"i:{m} j:{n}", f"Y[i, j] = {read} + 1"),
    )


def blur(m, n, dtype="float32"):
    return program(
        f"X[{m} + 2, {n} + 2] Y[{m}, {n}] | U[{m} + 2, {n}]",
        stage("U", f"i:{m}+2 j:{n}", "U[i, j] = X[i, j] + X[i, j + 1] + X[i, j + 2]"),
        stage("Y", f"i:{m} j:{n}", "Y[i, j] = U[i, j] + U[i + 1, j] + U[i + 2, j]"),
        dtype=dtype,
    )


def convolution(size, inputs, outputs, dtype="float32"):
    """A 3x3 window over an image with a border of zeros, with the channels last."""
    inside = f"1 <= y and y <= {size} and 1 <= x and x <= {size}"
    return program(
        f"X[{size}, {size}, {inputs}] W[3, 3, {inputs}, {outputs}] Y[{size}, {size}, {outputs}]"
        f" | P[{size + 2}, {size + 2}, {inputs}]",
        stage(
            "P",
            f"y:{size + 2} x:{size + 2} c:{inputs}",
            f"P[y, x, c] = T.if_then_else({inside}, X[y - 1, x - 1, c], T.{dtype}(0))",
        ),
        stage(
            "Y",
            f"y:{size} x:{size} f:{outputs} r+3 s+3 c+{inputs}",
            "Y[y, x, f] = Y[y, x, f] + P[y + r, x + s, c] * W[r, s, c, f]",
            init="Y[y, x, f] = 0",
        ),
        dtype=dtype,
    )


def softmax(m, n):
    return program(
        f"X[{m}, {n}] Y[{m}, {n}] | M[{m}] E[{m}, {n}] S[{m}]",
        stage("M", f"i:{m} k+{n}", "M[i] = T.max(M[i], X[i, k])", init="M[i] = -1000"),
        stage("E", f"i:{m} j:{n}", "E[i, j] = T.exp(X[i, j] - M[i])"),
        stage("S", f"i:{m} k+{n}", "S[i] = S[i] + E[i, k]", init="S[i] = 0"),
        stage("Y", f"i:{m} j:{n}", "Y[i, j] = E[i, j] / S[i]"),
        dtype="float32",
    )


def original(sch):
    return sch._state.lineage()[0].program


def assert_right(sch, target=None, sizes=None, compiled=False):
    """The schedule can be placed, and gives the unscheduled result. Returns the placed program."""
    before, target = original(sch), target or ("cuda" if is_for_gpu(sch.program) else "cpu")
    placed = tirsched.lower(sch.program, target)
    runs = [lambda *args: execute(placed, *args)]
    runs += [tirsched.build(sch.program)] if compiled else []
    for these in sizes or [None]:
        inputs = random_arguments(before, 1, these)
        expected = copy_arguments(inputs)
        execute(before, *expected)
        for run in runs:
            actual = copy_arguments(inputs)
            run(*actual)
            assert_same(expected, actual)
    return placed


@contextmanager
def refused(sch, match=None, error=tirsched.IllegalSchedule):
    """A short refusal that leaves the schedule as it was."""
    before = sch.program
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert sch.program is before
    assert len(str(caught.value).splitlines()) <= 12


def nodes(program, kind):
    return [stmt for stmt in ir.walk(*program.body) if isinstance(stmt, kind)]


def shapes(placed):
    """The extents of each scratch buffer."""
    buffers = (stmt.buffer for stmt in nodes(placed, ir.Allocate))
    return {buffer.name: tuple(map(ir.constant_value, buffer.shape)) for buffer in buffers}


def extents(sch, block):
    loops = {loop.var: loop for loop in nodes(sch.program, ir.For)}
    return [ir.constant_value(loops[sch._loop(x).var].extent) for x in sch.get_loops(block)]


def tile(sch, i, j, rows, columns):
    """Returns the loops over the tiles, and then those in one."""
    (i0, i1), (j0, j1) = sch.split(i, [None, rows]), sch.split(j, [None, columns])
    sch.reorder(i0, j0, i1, j1)
    return i0, j0, i1, j1
