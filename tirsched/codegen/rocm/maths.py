"""The functions of C's maths library, in float64, as LLVM IR.

AMD's own come only with an installation of ROCm, which building a kernel must not need. These are
Taylor series after the usual reductions. A `Pair` is an unevaluated sum of two doubles.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np
from numpy.polynomial import polynomial

from tirsched.codegen.rocm.llvm_text import Operand, Register, define

Pair: TypeAlias = tuple[Register, Register]
Constant: TypeAlias = tuple[float, float]

_PRECISION = 1400  # bits, of the constants below
_OVERFLOWING = 1100.0  # e to this power is infinite, and to its negative 0
_HUGE = 2.0**60  # adding 1 changes nothing


def _inverse_tangent(n: int, sign: int) -> Fraction:
    """Of 1/n: the circular one for a sign of -1, and the hyperbolic one for 1."""
    one, count = 1 << _PRECISION, _PRECISION // (n.bit_length() - 1) // 2 + 1
    terms = (sign**k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(count))
    return Fraction(sum(terms), one)


_PI = 16 * _inverse_tangent(5, -1) - 4 * _inverse_tangent(239, -1)
_LN2 = 2 * _inverse_tangent(3, 1)
_LN10 = 3 * _LN2 + 2 * _inverse_tangent(9, 1)


def _split(number: Fraction) -> Constant:
    return float(number), float(number - Fraction(float(number)))


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The constant term comes first."""
    *rest, second, last = coefficients
    total = x.fma(last, second)
    for coefficient in reversed(rest):
        total = total.fma(x, coefficient)
    return total


def _exact_sum(a: Register, b: Operand) -> Pair:
    high = a + b
    part = high - a
    return high, (a - (high - part)) + (b - part)


def _exact_product(a: Register, b: Operand) -> Pair:
    high = a.fma(b, 0.0)  # LLVM would fuse a plain product into the sums that use it
    return high, a.fma(b, -high)


def _add(a: Pair, b: tuple[Operand, Operand]) -> Pair:
    high, low = _exact_sum(a[0], b[0])
    return _exact_sum(high, low + (a[1] + b[1]))


def _multiply(a: Pair, b: tuple[Operand, Operand]) -> Pair:
    high, low = _exact_product(a[0], b[0])
    return _exact_sum(high, a[0].fma(b[1], a[1].fma(b[0], low)))


def _times(x: Register, constant: Fraction) -> Pair:
    high, low = _split(constant)
    product, error = _exact_product(x, high)
    return product, x.fma(low, error)


def _exponential(high: Register, low: Operand) -> tuple[Register, Register, Register]:
    """n, r and a tail, such that e to the power `high + low` is 2^n * (1 + r + tail)."""
    is_extreme = abs(high) > _OVERFLOWING
    high = is_extreme.choose((high > 0).choose(_OVERFLOWING, -_OVERFLOWING), high)
    n = (high * float(1 / _LN2)).call("rint.f64")
    step, error = _split(-_LN2)
    r, rest = _exact_sum(n.fma(step, high), n.fma(error, is_extreme.choose(0.0, low)))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, 15)])
    return n, r, (r * r).fma(series, rest.fma(r, rest))


def _exp(high: Register, low: Operand = 0.0, doublings: int = 0) -> Register:
    n, r, tail = _exponential(high, low)
    leading, error = _exact_sum(r, 1.0)
    return (leading + (error + tail)).scaled(n + doublings)


def _expm1(x: Register) -> Register:
    """For x from 0 to 700."""
    n, r, tail = _exponential(x, 0.0)
    return ((r + tail) + (1 - (0 * n + 1).scaled(-n))).scaled(n)


def _logarithm(x: Register) -> Pair:
    """Of a finite, positive x, to 64 bits: twice the inverse tanh of (m - 1) / (m + 1)."""
    m, exponent = x.frexp()
    is_low = m < math.sqrt(0.5)
    m, exponent = is_low.choose(m + m, m), is_low.choose(exponent - 1, exponent)
    divisor, error = _exact_sum(m, 1.0)
    quotient = (m - 1) / divisor
    s = quotient, (-quotient).fma(error, (-quotient).fma(divisor, m - 1)) / divisor
    square = _multiply(s, s)
    later = _polynomial(square[0], [2 / k for k in range(5, 29, 2)])
    series = _add(_exact_product(square[0], later), _split(Fraction(2, 3)))
    series = _add(_multiply(square, series), (2.0, 0.0))
    return _add(_multiply(s, series), _times(exponent, _LN2))


def _at_the_ends(x: Register, logarithm: Register) -> Register:
    """The logarithm of x, given one that is right if x is finite and positive."""
    otherwise = x.equals(0).choose(-math.inf, (x > 0).choose(math.inf, math.nan))
    return ((x > 0) & (x < math.inf)).choose(logarithm, otherwise)


def _log(x: Register, of_base: Fraction = Fraction(1)) -> Register:
    return _at_the_ends(x, _multiply(_logarithm(x), _split(1 / of_base))[0])


def _log1p(x: Register) -> Register:
    high, low = _exact_sum(x, 1.0)
    logarithm, error = _logarithm(high)
    return x.equals(0).choose(x, _at_the_ends(high, logarithm + (error + low / high)))


def _pow(x: Register, y: Register) -> Register:
    logarithm = _logarithm(abs(x))
    rough = _at_the_ends(abs(x), logarithm[0]) * y
    high, low = _multiply(logarithm, (y, 0.0))
    size = _exp((abs(rough) < 2 * _OVERFLOWING).choose(high, rough), low)
    size = (abs(x).equals(1) & (y.equals(y) | (x > 0))).choose(1.0, size)
    is_odd = abs(y - 2 * (y * 0.5).call("trunc.f64")).equals(1)
    is_complex = (x < 0) & (x > -math.inf) & y.call("trunc.f64").differs(y)
    result = is_complex.choose(math.nan, is_odd.choose(size.with_sign_of(x), size))
    return y.equals(0).choose(1.0, result)


def _sinh(x: Register) -> Register:
    t = _expm1(abs(x))
    return (abs(x) < 40).choose(0.5 * (t + t / (t + 1)), _exp(abs(x), 0.0, -1)).with_sign_of(x)


def _cosh(x: Register) -> Register:
    half = _exp(abs(x), 0.0, -1)
    return half + 0.25 / half


def _tanh(x: Register) -> Register:
    t = _expm1(2 * abs(x))
    return (abs(x) > 20).choose(1.0, t / (t + 2)).with_sign_of(x)


def _area(size: Register, excess: Register) -> Register:
    """log(1 + excess), which for a huge size is log(2 * size)."""
    is_huge = size > _HUGE
    return _log1p(is_huge.choose(size, excess)) + is_huge.choose(float(_LN2), 0.0)


def _asinh(x: Register) -> Register:
    return _area(abs(x), abs(x) + x * x / (1 + x.fma(x, 1.0).sqrt())).with_sign_of(x)


def _acosh(x: Register) -> Register:
    t = x - 1
    return (x < 1).choose(math.nan, _area(x, t + t.fma(t, t + t).sqrt()))


def _atanh(x: Register) -> Register:
    return (0.5 * _log1p(2 * abs(x) / (1 - abs(x)))).with_sign_of(x)


def _quarter_turns(size: Register) -> tuple[Register, Pair]:
    """The nearest multiple of pi/2, modulo 4, and what is left (Payne and Hanek's reduction).

    The significand is multiplied by just those 192 bits of 2/pi that are worth less than 4 and
    are not negligible, which leaves 190 bits after the point.
    """
    function, (m, exponent) = size.function, size.frexp()
    bits = int(2 / _PI * 2 ** (1024 - 53 + 190))
    words = ", ".join(f"i64 {bits >> 64 * n & (2**64 - 1)}" for n in range(20))
    function.constants.append(f"@two_over_pi = private addrspace(4) constant [20 x i64] [{words}]")
    shift = 1024 - ((exponent > 0) & (size < math.inf)).choose(exponent, 0.0)
    word = shift.whole().apply("lshr", 6)
    table = "ptr addrspace(4)"
    start = function.emit(table, f"getelementptr i64, {table} @two_over_pi, {word}")
    window = function.emit("i256", f"load i256, {start}, align 8")
    window = window.apply("lshr", shift.whole().apply("and", 63).cast("zext", "i256"))
    turns = (m * 2.0**53).whole("i64").cast("zext", "i192")
    turns = turns.apply("mul", window.cast("trunc", "i192"))
    nearest = turns.apply("add", 1 << 189).apply("lshr", 190).cast("trunc", "i32")

    def piece(number: int) -> Register:
        """48 bits of the fraction, whose first piece has the sign."""
        top = turns.apply("shl", 2 + 48 * number).apply("lshr" if number else "ashr", 144)
        return top.cast("trunc", "i64").cast("sitofp", "double") * 2.0 ** (-48 * (number + 1))

    fraction = _add(_exact_sum(piece(0), piece(1)), (piece(2), 0.0))
    high, low = _multiply(fraction, _split(_PI / 2))
    is_reduced = size < math.pi / 4
    high = is_reduced.choose(size, (size < math.inf).choose(high, math.nan))
    count = is_reduced.choose(0.0, nearest.cast("sitofp", "double"))
    return count, (high, is_reduced.choose(0.0, low))


def _sine_and_cosine(x: Register) -> tuple[Register, Register]:
    turns, (r, low) = _quarter_turns(abs(x))
    square = r * r
    odd, even = (
        _polynomial(square, [(-1) ** k / math.factorial(2 * k + p) for k in range(1, 9)])
        for p in (1, 0)
    )
    sine = r + (r * square).fma(odd, low * square.fma(-0.5, 1.0))
    cosine = 1 + square.fma(even, -low * r)
    is_swapped = turns.equals(1) | turns.equals(3)
    sine, cosine = is_swapped.choose(cosine, sine), is_swapped.choose(-sine, cosine)
    sign = (turns > 1).choose(-1.0, 1.0)
    return sine * sign.with_sign_of(x * sign), cosine * sign


def _tan(x: Register) -> Register:
    sine, cosine = _sine_and_cosine(x)
    return sine / cosine


def _atan2(y: Register, x: Operand) -> Register:
    x = y.equals(y).choose(x, y)
    is_steep = abs(y) > abs(x)
    small, large = is_steep.choose(abs(x), abs(y)), is_steep.choose(abs(y), abs(x))
    t = large.equals(0).choose(0.0, small.equals(large).choose(1.0, small / large))

    def by_range(middle: float, upper: float) -> Register:
        return (t < 7 / 16).choose(0.0, (t < 11 / 16).choose(middle, upper))

    pivot, half = by_range(0.5, 1.0), _split(_inverse_tangent(2, -1))
    high, low = map(by_range, half, _split(_PI / 4))
    r = (t - pivot) / t.fma(pivot, 1.0)
    series = _polynomial(r * r, [(-1) ** k / (2 * k + 1) for k in range(1, 23)])
    angle = high + (r + (r * r * r).fma(series, low))
    is_behind = x.cast("bitcast", "i64").apply("icmp slt", 0)
    for is_mirrored, mirror in ((is_steep, _split(_PI / 2)), (is_behind, _split(_PI))):
        angle = is_mirrored.choose(mirror[0] - (angle - mirror[1]), angle)
    return angle.with_sign_of(y)


def _other_side(x: Register) -> Register:
    return (-x).fma(x, 1.0).sqrt()


def _hypot(x: Register, y: Register) -> Register:
    _, exponent = abs(x).call("maxnum.f64", abs(y)).frexp()
    a, b = x.scaled(-exponent), y.scaled(-exponent)
    is_infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return is_infinite.choose(math.inf, a.fma(a, b * b).sqrt().scaled(exponent))


def _scaled_erfc() -> list[float]:
    """From 1 to 6, erfc(x) * exp(x^2) is close to this polynomial in (13x - 33) / (5x + 15)."""
    x = np.round(6 ** np.linspace(0, 1, 400) * 2**20) / 2**20  # whose squares are exact
    t, values = (13 * x - 33) / (5 * x + 15), np.vectorize(math.erfc)(x) * np.exp(x * x)
    fit = polynomial.polyfit(t, values, 16)
    return list(fit + polynomial.polyfit(t, values - polynomial.polyval(t, fit), 16))


def _erf(x: Register) -> Register:
    size, (square, error) = abs(x), _exact_product(x, x)
    t = size.fma(13.0, -33.0) / size.fma(5.0, 15.0)
    rest = _exp(-square, -error) * _polynomial(t, _scaled_erfc())
    scale = 2 / math.sqrt(math.pi)
    terms = [scale * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(19)]
    near = size * _polynomial(square, terms)
    return (size < 1).choose(near, (size > 6).choose(1.0, 1 - rest)).with_sign_of(x)


# Each step takes away the largest multiple of y by a power of two that fits, which is exact.
_FMOD = """\
define linkonce_odr double @tirsched_fmod(double %x, double %y) nounwind {
entry:
  %whole = call double @llvm.fabs.f64(double %x)
  %divisor = call double @llvm.fabs.f64(double %y)
  %divisor_parts = call {double, i32} @llvm.frexp.f64.i32(double %divisor)
  %fraction = extractvalue {double, i32} %divisor_parts, 0
  %is_finite = fcmp olt double %whole, 0x7FF0000000000000
  %is_divisor = fcmp ogt double %divisor, 0.0
  %is_defined = and i1 %is_finite, %is_divisor
  br i1 %is_defined, label %test, label %undefined
test:
  %rest = phi double [%whole, %entry], [%less, %step]
  %is_done = fcmp olt double %rest, %divisor
  br i1 %is_done, label %done, label %step
step:
  %parts = call {double, i32} @llvm.frexp.f64.i32(double %rest)
  %leading = extractvalue {double, i32} %parts, 0
  %exponent = extractvalue {double, i32} %parts, 1
  %overshoots = fcmp ogt double %fraction, %leading
  %correction = zext i1 %overshoots to i32
  %fitting = sub i32 %exponent, %correction
  %multiple = call double @llvm.ldexp.f64.i32(double %fraction, i32 %fitting)
  %less = fsub double %rest, %multiple
  br label %test
done:
  %result = call double @llvm.copysign.f64(double %rest, double %x)
  ret double %result
undefined:
  ret double 0x7FF8000000000000
}
"""

_STRAIGHT: dict[str, Callable[..., Register]] = {
    "exp": lambda x: _exp(x),
    "exp2": lambda x: _exp(*_times(x, _LN2)),
    "exp10": lambda x: _exp(*_times(x, _LN10)),
    "log": lambda x: _log(x),
    "log2": lambda x: _log(x, _LN2),
    "log10": lambda x: _log(x, _LN10),
    "log1p": _log1p,
    "pow": _pow,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "sin": lambda x: _sine_and_cosine(x)[0],
    "cos": lambda x: _sine_and_cosine(x)[1],
    "tan": _tan,
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: _atan2(x, 1.0),
    "atan2": _atan2,
    "hypot": _hypot,
    "erf": _erf,
}
FUNCTIONS = (*_STRAIGHT, "fmod")


def symbol(name: str) -> str:
    return f"tirsched_{name}"


@functools.cache
def definition(name: str) -> str:
    """The text of a module that defines `symbol(name)`, for one of FUNCTIONS."""
    return _FMOD if name == "fmod" else define(symbol(name), _STRAIGHT[name])
