"""Elementary functions of a float64 as branch-free arithmetic, so that they vectorise.

Each reduces its argument to a short interval and applies a Taylor series, shortened by
Chebyshev economisation. Errors are a few units in the last place.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from ._graph import F64, I64, Node

# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2.0**52
_LN2, _LN2_TAIL = math.log(2), 2.3190468138462996e-17
# All positive, which keeps the sign of a zero angle.
_PI_PARTS = (math.pi, 1.224646799147353e-16, 2.165713347843828e-32)
_LARGEST_REDUCIBLE_ANGLE = 2.0**30


@functools.cache
def _series(term: Callable[[int], Fraction], low: float, high: float, count: int) -> list[float]:
    """`count` coefficients that stand in for the power series `term` on [low, high]."""
    coefficients = [term(k) for k in range(count + 20)]
    scale, shift = 2 / Fraction(high - low), -Fraction(high + low) / Fraction(high - low)
    chebyshev: list[list[Any]] = [[Fraction(1)], [shift, scale]]
    while len(chebyshev) < len(coefficients):
        last, before = [*chebyshev[-1], 0], [*chebyshev[-2], 0, 0]
        raised = [0, *chebyshev[-1]]
        chebyshev.append(
            [2 * (shift * a + scale * r) - b for a, r, b in zip(last, raised, before, strict=True)]
        )
    while len(coefficients) > count:
        *lower, leading = chebyshev[len(coefficients) - 1]
        excess = coefficients.pop() / leading
        coefficients = [c - excess * t for c, t in zip(coefficients, lower, strict=True)]
    return [float(c) for c in coefficients]


def _exp_tail(k: int) -> Fraction:
    return Fraction(1, math.factorial(k + 2))


def _sin_tail(k: int) -> Fraction:
    return Fraction((-1) ** (k + 1), math.factorial(2 * k + 3))


def _asin_tail(k: int) -> Fraction:
    return Fraction(math.comb(2 * k + 2, k + 1), 4 ** (k + 1) * (2 * k + 3))


def _atanh_tail(k: int) -> Fraction:
    return Fraction(1, 2 * k + 3)


def _atan_tail(k: int) -> Fraction:
    return (-1) ** (k + 1) * _atanh_tail(k)


def _fma(a: Node, b: Any, c: Any) -> Node:
    return a.like(b) + c if a.equals(1) else a.apply("fma", b, c)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    if len(coefficients) > 8:
        # Even and odd terms apart: two short chains of dependent operations, not one long one.
        even, odd = (_polynomial(x * x, coefficients[start::2]) for start in (0, 1))
        return _fma(odd, x, even)
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = _fma(total, x, coefficient)
    return total


def _clamp(x: Node, low: float, high: float) -> Node:
    """NaN passes through."""
    x = (x > high).select(high, x)
    return (x < low).select(low, x)


def _with_sign(x: Node, sign: Node) -> Node:
    return x.apply("copysign", sign)


def _sqrt(x: Node) -> Node:
    return x.apply("sqrt")


def _by_libm(name: str, where: Node, otherwise: Node, *args: Node) -> Node:
    """The C library's answer in the rare lanes that need it."""
    return where.graph.apply("libm", (where, otherwise, *args), F64, name)


def exp(x: Node, tail: Node | None = None, factor: float = 1.0) -> Node:
    """`factor` exp(x + tail), for a small tail and a factor that is a power of two."""
    x = _clamp(x, -750, 750)
    rounded = _fma(x, 16 / _LN2, _ROUNDER)
    n = rounded - _ROUNDER
    r = _fma(n, -_LN2_TAIL / 16, _fma(n, -_LN2 / 16, x))
    r = r if tail is None else r + tail
    excess = r * _fma(r, _polynomial(r, _series(_exp_tail, -0.022, 0.022, 5)), 1.0)
    # The power of two comes in two factors, so that it can underflow and overflow.
    outer = (x < 0).select(x.like(2.0**-512), 2.0**512)
    exponent = ((rounded.bits_as(I64) >> 4) << 52) - outer.bits_as(I64)
    roots = tuple(x.like(2 ** (k / 16) * factor) for k in range(16))
    root = x.graph.apply("lookup", (rounded.bits_as(I64) & 15,), F64, roots)
    inner = (root.bits_as(I64) + (exponent + (1023 << 52))).bits_as(F64)
    return _fma(excess, inner, inner) * outer


def expm1(x: Node) -> Node:
    near_zero = x * _fma(x, _polynomial(x, _series(_exp_tail, -0.7, 0.7, 13)), 1.0)
    return (abs(x) < 0.7).select(near_zero, exp(x) - 1)


def exp2(x: Node) -> Node:
    x = _clamp(x, -1100, 1100)
    product = _fma(x, _LN2, -0.0)
    return exp(product, _fma(x, _LN2_TAIL, _fma(x, _LN2, -product)))


def tanh(x: Node) -> Node:
    # With exp(2x) = 2^n (even + odd) / (even - odd), the [6/6] Pade approximant, the division
    # that tanh needs anyway is the only one.
    size = (abs(x) > 20).select(20, abs(x))
    rounded = _fma(size, 2 / _LN2, _ROUNDER)
    r = _fma(rounded - _ROUNDER, -_LN2 / 2, size)
    even = _polynomial(r * r, (10395.0, 4725.0, 210.0, 1.0))
    odd = r * _polynomial(r * r, (10395.0, 1260.0, 21.0))
    half_power = ((rounded.bits_as(I64) << 52) + (1022 << 52)).bits_as(F64)
    growth = half_power - 0.5
    return _with_sign(_fma(growth, even + odd, odd) / _fma(growth, even + odd, even), x)


def logistic(x: Node) -> Node:
    return 1 / (1 + exp(-x))


def sinh(x: Node) -> Node:
    m = expm1(abs(x))
    return _with_sign((abs(x) > 40).select(exp(abs(x), factor=0.5), 0.5 * (m + m / (m + 1))), x)


def cosh(x: Node) -> Node:
    half = exp(abs(x), factor=0.5)
    return half + 0.25 / half


def _split_log(x: Node) -> tuple[Node, Node, Node]:
    """(k, f, c) such that log(x) = k log(2) + f + c, with f exact and c small."""
    bits = x.bits_as(I64)
    exponent = (bits - x.like(math.sqrt(0.5)).bits_as(I64)) >> 52
    f = (bits - (exponent << 52)).bits_as(F64) - 1
    k = (exponent + x.like(_ROUNDER).bits_as(I64)).bits_as(F64) - _ROUNDER
    s = f / (2 + f)
    tail = 2 * s * s * _polynomial(s * s, _series(_atanh_tail, 0, 0.0295, 7))
    return k, f, s * (tail - f)


def _log_edges(x: Node, value: Node) -> Node:
    edge = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(value, edge)


def log(x: Node) -> Node:
    k, f, c = _split_log(x)
    return _log_edges(x, _fma(k, _LN2, f + _fma(k, _LN2_TAIL, c)))


def log2(x: Node) -> Node:
    k, f, c = _split_log(x)
    return _log_edges(x, _fma(f + c, 1 / _LN2, k))


def log1p(x: Node) -> Node:
    total = 1 + x
    lost = (x - (total - 1)) / total
    return total.eq(1).select(x, _log_edges(total, log(total) + lost))


def power(x: Node, y: Node) -> Node:
    size = abs(x)
    k, f, c = _split_log(size)
    # The exponential magnifies the error of y log(x), so that is kept in two parts.
    coarse = _fma(k, _LN2, f + c)
    fine = _fma(k, _LN2_TAIL, _fma(k, _LN2, -coarse) + f + c)
    product = _fma(y, _log_edges(size, coarse), -0.0)
    tail = _fma(y, fine, _fma(y, coarse, -product))
    value = exp(product, (abs(product) < 750).select(tail, 0.0))

    whole = y.apply("trunc").eq(y)
    odd = whole & ~(0.5 * y).apply("trunc").eq(0.5 * y)
    value = odd.select(_with_sign(value, x), value)
    value = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, value)
    return (y.eq(0) | x.eq(1) | (size.eq(1) & abs(y).eq(math.inf))).select(1.0, value)


def cbrt(x: Node) -> Node:
    guess = exp(log(abs(x)) * (1 / 3))
    root = guess - (guess - abs(x) / (guess * guess)) * (1 / 3)
    return ((abs(x) > 0) & (abs(x) < math.inf)).select(_with_sign(root, x), x)


def _sine_past(x: Node, half_turns: Node, parity: Node) -> Node:
    """sin(x - half_turns pi), negated if the integer in the low bits of `parity` is odd."""
    for part in _PI_PARTS:
        x = _fma(half_turns, -part, x)
    sine = x * _fma(x * x, _polynomial(x * x, _series(_sin_tail, 0, 2.468, 8)), 1.0)
    return (sine.bits_as(I64) ^ (parity.bits_as(I64) << 63)).bits_as(F64)


def _too_large(angle: Node) -> Node:
    return abs(angle) > _LARGEST_REDUCIBLE_ANGLE


def sin(x: Node) -> Node:
    rounded = _fma(x, 1 / math.pi, _ROUNDER)
    return _by_libm("sin", _too_large(x), _sine_past(x, rounded - _ROUNDER, rounded), x)


def cos(x: Node) -> Node:
    rounded = _fma(x, 1 / math.pi, 0.5) + _ROUNDER
    return _by_libm("cos", _too_large(x), _sine_past(x, rounded - _ROUNDER - 0.5, rounded), x)


def tan(x: Node) -> Node:
    return sin(x) / cos(x)


def atan(x: Node) -> Node:
    size = abs(x)
    steep, middling = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    rise = steep.select(-1.0, middling.select(size - 1, size))
    r = rise / steep.select(size, middling.select(size + 1, 1.0))
    angle = _fma(r * r * r, _polynomial(r * r, _series(_atan_tail, 0, 0.172, 11)), r)
    base = steep.select(math.pi / 2, middling.select(x.like(math.pi / 4), 0.0))
    return _with_sign(angle + base, x)


def atan2(y: Node, x: Node) -> Node:
    slope = (y.eq(0) & ~x.is_nan()).select(y, abs(y).eq(abs(x)).select(1.0, y / x))
    angle = atan(abs(slope))
    return _with_sign((x.bits_as(I64) < 0).select(math.pi - angle, angle), y)


def _small_arcsine(x: Node) -> tuple[Node, Node]:
    """Whether |x| is over a half, and then acos(|x|) / 2, or else asin(|x|)."""
    far = abs(x) > 0.5
    half_gap = _fma(abs(x), -0.5, 0.5)
    square, root = far.select(half_gap, x * x), far.select(_sqrt(half_gap), abs(x))
    return far, _fma(root * square, _polynomial(square, _series(_asin_tail, 0, 0.25, 12)), root)


def asin(x: Node) -> Node:
    far, angle = _small_arcsine(x)
    return _with_sign(far.select(_fma(angle, -2.0, math.pi / 2), angle), x)


def acos(x: Node) -> Node:
    far, angle = _small_arcsine(x)
    near_an_end = (x < 0).select(_fma(angle, -2.0, math.pi), 2 * angle)
    return far.select(near_an_end, math.pi / 2 - _with_sign(angle, x))


def _log_of_sum(x: Node, excess: Node) -> Node:
    """log(1 + excess), which tends to log(2 x) and must not overflow on the way."""
    huge = x > 1e150
    value = log1p(huge.select(x, excess))
    return huge.select(value + _LN2, value)


def asinh(x: Node) -> Node:
    return _with_sign(_log_of_sum(abs(x), abs(x) + x * x / (1 + _sqrt(1 + x * x))), x)


def acosh(x: Node) -> Node:
    return (x < 1).select(math.nan, _log_of_sum(x, x - 1 + _sqrt((x - 1) * (x + 1))))


def atanh(x: Node) -> Node:
    return _with_sign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def erf(x: Node) -> Node:
    return _by_libm("erf", ~x.is_nan(), x, x)


def erfc(x: Node) -> Node:
    return _by_libm("erfc", ~x.is_nan(), x, x)


def fmod(x: Node, y: Node) -> Node:
    quotient = (abs(x) / abs(y)).apply("trunc")
    rest = _fma(-quotient, abs(y), abs(x))
    rest = (rest < 0).select(rest + abs(y), rest)
    return _by_libm("fmod", (quotient > 2.0**52) | abs(y).eq(math.inf), _with_sign(rest, x), x, y)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{f.__name__: f for f in (exp, expm1, exp2, log, log2, log1p, logistic, cbrt, erf, erfc)},
    **{f.__name__: f for f in (sin, cos, tan, asin, acos, atan, sinh, cosh, tanh)},
    **{f.__name__: f for f in (asinh, acosh, atanh)},
    "atan2": atan2,
    "pow": power,
}
