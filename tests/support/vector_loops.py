"""Random kernels around one vectorized loop, whose lanes are independent by construction.

Thread `t` of block `b` owns the cells `[b, c]` of the outputs `X` and `Y`, for `c = t * lanes + v`.
The inputs are `A`, `B`, the small integers `I`, and the scalar `k`.
"""

import re
import textwrap

DTYPES = ("float32", "float32", "float16", "bfloat16", "int8", "int16", "int32", "float64")
ALIGNED = ("A[b, c]", "B[b, c]", "A[b + 1, c + 16]", "B[0, v]", "X[b, c]", "Y[b, c]", "A[1, t]")
ODD = (
    "A[b, c + 1]",
    "B[b, 2 * c]",
    "A[b, 70 - c]",
    "A[I[b] % 2, c]",
    "B[b, c // 2]",
    "A[0, c % 6]",
)
UNIFORM = ("t > 0", "k > 2", "b == 1", "t < 3 and b < 1", "I[t] > 0", "t * t > k")
VARYING = ("c < 13", "v % 2 == 0", "I[c] > 0", "A[b, c] > B[b, c]")


def kernel(body, lanes=4, dtype="float32", around=None):
    """The program's text. `around` is a line, such as a guard, that holds the vectorized loop."""
    body = body.replace("{lanes}", str(lanes))
    nest = f"for v in T.vectorized({lanes}):\n{textwrap.indent(body, '  ')}"
    nest = _with_columns(nest, lanes)
    if around:
        nest = f"{around}:\n{textwrap.indent(nest, '  ')}"
    inputs = (f'{name}: T.Buffer((3, 128), "{dtype}")' for name in "AB")
    outputs = (f'{name}: T.Buffer((2, {4 * lanes}), "{dtype}")' for name in "XY")
    return f"""@T.prim_func
def f({", ".join((*inputs, *outputs))}, I: T.Buffer((64,), "int32"), k: T.int32):
  for b in T.thread_binding(2, thread="blockIdx.x"):
    for t in T.thread_binding(4, thread="threadIdx.x"):
{textwrap.indent(nest, "      ")}
"""


def _with_columns(text, lanes):
    return re.sub(r"\bc\b", f"(t * {lanes} + v)", text)


def random_kernel(rng):
    dtype, lanes = rng.choice(DTYPES), rng.choice((2, 4, 4, 8, 16))

    def test():
        return rng.choice(UNIFORM if rng.random() < 0.75 else VARYING)

    def value(names, depth):
        kind = rng.choice("llbbpscg" if depth else "l")
        if kind == "l":
            return rng.choice(ODD if rng.random() < 0.05 else (*ALIGNED, *names, *names))
        if kind == "p":
            return f"T.if_then_else({test()}, {value((), 0)}, T.{dtype}({rng.choice((0, 3))}))"
        if kind == "g":  # in bounds only where the test holds
            return f"T.if_then_else(b > 0, A[b - 1, c], {value(names, depth - 1)})"
        a, b = value(names, depth - 1), value(names, depth - 1)
        if kind == "s":
            return f"T.{rng.choice(('if_then_else', 'Select'))}({test()}, {a}, {b})"
        if kind == "c":
            return f"T.{dtype}(T.float32({a}) * T.float32(0.5))"
        return rng.choice((f"({a} + {b})", f"T.max({a}, {b})"))

    def body(names, depth):
        lines = []
        for _ in range(rng.choice((1, 1, 2, 3))):
            kind = rng.choice("ssssnifr" if depth else "ssn")
            if kind == "n":
                name = f"x{depth}{len(names)}"
                lines.append(f"{name} = {value(names, 1)}")
                names = (*names, name)
            if kind in "sn":
                lines.append(f"{rng.choice('XY')}[b, c] = {value(names, rng.randrange(3))}")
            elif kind == "r":
                lines.append(total(dtype, rng.choice("XY"), value((), 1), f"sum{rng.random():.6f}"))
            else:
                head = f"if {test()}" if kind == "i" else f"for r{depth} in range(2)"
                for line in (head, "else")[: 1 + (kind == "i" and rng.random() < 0.4)]:
                    lines += f"{line}:", textwrap.indent(body(names, depth - 1), "  ")
        return "\n".join(lines)

    around = f"if {rng.choice(UNIFORM)}" if rng.random() < 0.2 else None
    return kernel(body((), 2), lanes, dtype, around)


def total(dtype, target, term, name="sum"):
    """A reduction into a thread's cells."""
    return f"""for r in range(3):
  with T.block("{name}"):
    vr = T.axis.reduce(3, r)
    with T.init():
      {target}[b, c] = T.{dtype}(0)
    {target}[b, c] = {target}[b, c] + B[vr, c] * {term}"""
