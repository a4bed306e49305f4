"""Elementary functions as branch-free arithmetic, in the precision of their argument.

Each reduces its argument to a short interval and applies a polynomial. Errors are a few units in
the last place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..graph._nodes import F64, Node
from . import _series
from ._series import economised

_LN2, _LN2_TAIL = math.log(2), 2.3190468138462996e-17
# All positive, which keeps the sign of a zero angle.
_PI_PARTS = (math.pi, 1.224646799147353e-16, 2.165713347843828e-32)
_SINGLE_PI_PARTS = (3.141592502593994, 1.5099578831723193e-07, 1.078060505991553e-14)
_LARGEST_REDUCIBLE_ANGLES = 2.0**30, 2.0**17


def _by_precision(x: Node, double: Any, single: Any) -> Any:
    return double if x.dtype == F64 else single


def _mantissa(x: Node) -> int:
    return int(np.finfo(x.dtype).nmant)


def _bits(x: Node) -> Node:
    return x.bits_as(np.dtype(f"i{x.dtype.itemsize}"))


def _rounder(x: Node) -> Node:
    """Adding this rounds to an integer, and leaves that integer in the low bits."""
    return x.like(1.5 * 2.0 ** _mantissa(x))


def _ln2_tail(x: Node) -> float:
    return _LN2 - float(x.dtype.type(_LN2)) + _LN2_TAIL


def _is_nearly_zero(x: Node) -> Node:
    """A GPU keeps the subnormal numbers that a processor is told to take for zero."""
    return abs(x) < np.finfo(x.dtype).tiny


def _fma(a: Node, b: Any, c: Any) -> Node:
    return a.like(b) + c if a.equals(1) else a.apply("fma", b, c)


def _tame_quotient(a: Node, b: Node) -> Node:
    """a / b, where b is known to be neither tiny nor vast."""
    return a.graph.apply("div", (a, b), data="tame")


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    if len(coefficients) > 8:
        # Even and odd terms apart: two short chains of dependent operations, not one long one.
        even, odd = (_polynomial(x * x, coefficients[start::2]) for start in (0, 1))
        return _fma(odd, x, even)
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = _fma(total, x, coefficient)
    return total


def _summed(term: Any, x: Node, low: float, high: float, counts: tuple[int, int]) -> Node:
    return _polynomial(x, economised(term, low, high, _by_precision(x, *counts)))


def _clamp(x: Node, limit: float) -> Node:
    """NaN passes through."""
    x = (x > limit).select(limit, x)
    return (x < -limit).select(-limit, x)


def _with_sign(x: Node, sign: Node) -> Node:
    return x.apply("copysign", sign)


def _sqrt(x: Node) -> Node:
    return x.apply("sqrt")


def _rarely(name: str, where: Node, otherwise: Node, *args: Node) -> Node:
    """The answer of a function in `_rare.py`, in the few lanes that need it."""
    if where.equals(False):
        return otherwise
    return where.graph.apply("rare", (where, otherwise, *args), otherwise.dtype, name)


def _vanishing_exponent(x: Node) -> float:
    return float(_by_precision(x, 750, 105))


def exp(x: Node, tail: Node | None = None, factor: float = 1.0) -> Node:
    """`factor` exp(x + tail), for a small tail and a factor that is a power of two."""
    x = _clamp(x, _vanishing_exponent(x))
    rounded = _fma(x, 1 / _LN2, _rounder(x))
    n = rounded - _rounder(x)
    r = _fma(n, -_ln2_tail(x), _fma(n, -_LN2, x))
    r = r if tail is None else r + tail
    fraction = _fma(r, _fma(r, _summed(_series.exp_tail, r, -0.347, 0.347, (10, 5)), 1.0), 1.0)
    # The power of two comes in two parts, so that it can underflow and overflow.
    half_range = 2.0 ** (np.finfo(x.dtype).maxexp // 2)
    outer = (x < 0).select(x.like(1 / half_range), half_range)
    inner = (
        (_bits(rounded) << _mantissa(x)) - _bits(outer) + (_bits(x.like(factor)) + _bits(x.like(1)))
    )
    return fraction * inner.bits_as(x.dtype) * outer


def expm1(x: Node) -> Node:
    near_zero = x * _fma(x, _summed(_series.exp_tail, x, -0.7, 0.7, (13, 6)), 1.0)
    return (abs(x) < 0.7).select(near_zero, exp(x) - 1)


def exp2(x: Node) -> Node:
    x = _clamp(x, 1100)
    product = _fma(x, _LN2, -0.0)
    return exp(product, _fma(x, _ln2_tail(x), _fma(x, _LN2, -product)))


def tanh(x: Node) -> Node:
    # With exp(2x) = 2^n (even + odd) / (even - odd), a Pade approximant, the division that tanh
    # needs anyway is the only one.
    size = (abs(x) > 20).select(20, abs(x))
    rounded = _fma(size, 2 / _LN2, _rounder(x))
    r = _fma(rounded - _rounder(x), -_LN2 / 2, size)
    even = _polynomial(r * r, _by_precision(x, (10395.0, 4725.0, 210.0, 1.0), (15.0, 6.0)))
    odd = r * _polynomial(r * r, _by_precision(x, (10395.0, 1260.0, 21.0), (15.0, 1.0)))
    half_power = ((_bits(rounded) << _mantissa(x)) + _bits(x.like(0.5))).bits_as(x.dtype)
    growth, both = half_power - 0.5, even + odd
    return _with_sign(_tame_quotient(_fma(growth, both, odd), _fma(growth, both, even)), x)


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
    exponent = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> _mantissa(x)
    f = (_bits(x) - (exponent << _mantissa(x))).bits_as(x.dtype) - 1
    k = (exponent + _bits(_rounder(x))).bits_as(x.dtype) - _rounder(x)
    s = _tame_quotient(f, 2 + f)
    tail = 2 * s * s * _summed(_series.atanh_tail, s * s, 0, 0.0295, (7, 3))
    return k, f, s * (tail - f)


def _log_edges(x: Node, value: Node) -> Node:
    edge = _is_nearly_zero(x).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x >= np.finfo(x.dtype).tiny) & (x < math.inf)).select(value, edge)


def log(x: Node) -> Node:
    k, f, c = _split_log(x)
    return _log_edges(x, _fma(k, _LN2, f + _fma(k, _ln2_tail(x), c)))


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
    fine = _fma(k, _ln2_tail(x), _fma(k, _LN2, -coarse) + f + c)
    product = _fma(y, _log_edges(size, coarse), -0.0)
    tail = _fma(y, fine, _fma(y, coarse, -product))
    value = exp(product, (abs(product) < _vanishing_exponent(x)).select(tail, 0.0))

    whole = y.apply("trunc").eq(y)
    odd = whole & ~(0.5 * y).apply("trunc").eq(0.5 * y)
    value = odd.select(_with_sign(value, x), value)
    value = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, value)
    return (y.eq(0) | x.eq(1) | (size.eq(1) & abs(y).eq(math.inf))).select(1.0, value)


def cbrt(x: Node) -> Node:
    guess = exp(log(abs(x)) * (1 / 3))
    root = guess - (guess - abs(x) / (guess * guess)) * (1 / 3)
    return (~_is_nearly_zero(x) & (abs(x) < math.inf)).select(_with_sign(root, x), x)


def _sine(x: Node, quarter_turns: int, half_turns: Node, parity: Node) -> Node:
    """The sine of x plus `quarter_turns`. That is the sine of what is left of x after
    `half_turns`, negated if the integer in the low bits of `parity` is odd.
    """
    rest = x
    for part in _by_precision(x, _PI_PARTS, _SINGLE_PI_PARTS):
        rest = _fma(half_turns, -part, rest)
    rest = (_bits(rest) ^ (_bits(parity) << (8 * x.dtype.itemsize - 1))).bits_as(x.dtype)
    far = abs(x) > _by_precision(x, *_LARGEST_REDUCIBLE_ANGLES)
    r = _rarely("far_angle", far, rest, x, x.like(quarter_turns))
    return r * _fma(r * r, _summed(_series.sin_tail, r * r, 0, 2.468, (8, 5)), 1.0)


def sin(x: Node) -> Node:
    rounded = _fma(x, 1 / math.pi, _rounder(x))
    return _sine(x, 0, rounded - _rounder(x), rounded)


def cos(x: Node) -> Node:
    rounded = _fma(x, 1 / math.pi, 0.5) + _rounder(x)
    return _sine(x, 1, rounded - _rounder(x) - 0.5, rounded)


def tan(x: Node) -> Node:
    return sin(x) / cos(x)


def atan(x: Node) -> Node:
    size = abs(x)
    steep, middling = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    rise = steep.select(-1.0, middling.select(size - 1, size))
    r = rise / steep.select(size, middling.select(size + 1, 1.0))
    angle = _fma(r * r * r, _summed(_series.atan_tail, r * r, 0, 0.172, (11, 5)), r)
    base = steep.select(math.pi / 2, middling.select(x.like(math.pi / 4), 0.0))
    return _with_sign(angle + base, x)


def atan2(y: Node, x: Node) -> Node:
    slope = (y.eq(0) & ~x.is_nan()).select(y, abs(y).eq(abs(x)).select(1.0, y / x))
    angle = atan(abs(slope))
    return _with_sign((_bits(x) < 0).select(math.pi - angle, angle), y)


def _small_arcsine(x: Node) -> tuple[Node, Node]:
    """Whether |x| is over a half, and then acos(|x|) / 2, or else asin(|x|)."""
    far = abs(x) > 0.5
    half_gap = _fma(abs(x), -0.5, 0.5)
    square, root = far.select(half_gap, x * x), far.select(_sqrt(half_gap), abs(x))
    return far, _fma(root * square, _summed(_series.asin_tail, square, 0, 0.25, (12, 5)), root)


def asin(x: Node) -> Node:
    far, angle = _small_arcsine(x)
    return _with_sign(far.select(_fma(angle, -2.0, math.pi / 2), angle), x)


def acos(x: Node) -> Node:
    far, angle = _small_arcsine(x)
    near_an_end = (x < 0).select(_fma(angle, -2.0, math.pi), 2 * angle)
    return far.select(near_an_end, math.pi / 2 - _with_sign(angle, x))


def _log_of_sum(x: Node, excess: Node) -> Node:
    """log(1 + excess), which tends to log(2 x) and must not overflow on the way."""
    huge = x > 1e18
    value = log1p(huge.select(x, excess))
    return huge.select(value + _LN2, value)


def asinh(x: Node) -> Node:
    return _with_sign(_log_of_sum(abs(x), abs(x) + x * x / (1 + _sqrt(1 + x * x))), x)


def acosh(x: Node) -> Node:
    return (x < 1).select(math.nan, _log_of_sum(x, x - 1 + _sqrt((x - 1) * (x + 1))))


def atanh(x: Node) -> Node:
    return _with_sign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def _normal_tail(x: Node) -> Node:
    """erfc(|x|)."""
    size = (abs(x) > _series.ERFC_END).select(_series.ERFC_END, abs(x))
    place = _tame_quotient(size - _series.ERFC_CENTRE, size + _series.ERFC_CENTRE)
    scaled = _polynomial(place, _series.scaled_erfc(_by_precision(x, 23, 12)))
    square = _fma(size, size, -0.0)
    return exp(-square, _fma(-size, size, square)) * _tame_quotient(scaled, _fma(size, 2.0, 1.0))


def erf(x: Node) -> Node:
    near_zero = x * _summed(_series.erf_over_x, x * x, 0, 1, (13, 7))
    return (abs(x) < 1).select(near_zero, _with_sign(1 - _normal_tail(x), x))


def erfc(x: Node) -> Node:
    return (x < 0).select(2 - _normal_tail(x), _normal_tail(x))


def fmod(x: Node, y: Node) -> Node:
    quotient = (abs(x) / abs(y)).apply("trunc")
    rest = _fma(-quotient, abs(y), abs(x))
    rest = (rest < 0).select(rest + abs(y), rest)
    long = (quotient > 2.0 ** _mantissa(x)) & (abs(x) < math.inf) & ~_is_nearly_zero(y)
    rest = _rarely("long_remainder", long, rest, abs(x), abs(y))
    return (abs(x) < abs(y)).select(x, _with_sign(rest, x))


FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{f.__name__: f for f in (exp, expm1, exp2, log, log2, log1p, logistic, cbrt, erf, erfc)},
    **{f.__name__: f for f in (sin, cos, tan, asin, acos, atan, atan2, sinh, cosh, tanh)},
    **{f.__name__: f for f in (asinh, acosh, atanh, fmod)},
    "pow": power,
}
