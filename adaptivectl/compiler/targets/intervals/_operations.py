"""Each operation on intervals, as floating-point arithmetic on their ends, rounded outwards.

An end is zero, or between `SMALLEST` and `LARGEST` in size, so no product underflows or
overflows and it makes no difference whether the processor flushes subnormal numbers. An interval
of which nothing is known, because it is undefined or too large, has NaN at both ends.

Results are rounded to nearest, and then moved outwards by a share of their size. That keeps their
sign, and also covers a multiply that was fused with the move.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ...graph._nodes import Node
from .._elementary import FUNCTIONS

SMALLEST, LARGEST = 2.0**-470, 2.0**500
_ARITHMETIC_SLACK = 2.0**-51
# At least 64 units in the last place, for functions that are within 4.
_FUNCTION_SLACK = 2.0**-46
# A power is within 4 + |y| / 2 units.
_POWER_SLACK, _LARGEST_EXPONENT = 2.0**-40, 500.0
_LARGEST_ANGLE, _TURN_SLACK = 1e6, 1e-9


class Interval(NamedTuple):
    low: Node
    high: Node


def _least(*values: Node) -> Node:
    return functools.reduce(lambda a, b: (a < b).select(a, b), values)


def _most(*values: Node) -> Node:
    return functools.reduce(lambda a, b: (a > b).select(a, b), values)


def _outwards(low: Node, high: Node, slack: float = _ARITHMETIC_SLACK) -> Interval:
    lower, higher = (low - abs(low) * slack, high + abs(high) * slack) if slack else (low, high)
    return Interval(
        (abs(low) < SMALLEST).select((low < 0).select(low.like(-2 * SMALLEST), 0), lower),
        (abs(high) < SMALLEST).select((high > 0).select(high.like(2 * SMALLEST), 0), higher),
    )


def _unknown_where(condition: Node, x: Interval) -> Interval:
    return Interval(condition.select(math.nan, x.low), condition.select(math.nan, x.high))


def _clamped_to_one(x: Interval) -> Interval:
    return Interval((x.low < -1).select(-1, x.low), (x.high > 1).select(1, x.high))


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = [p * q for p in a for q in b]
    return _outwards(_least(*corners), _most(*corners))


def _size(x: Interval) -> Interval:
    return Interval(_most(x.low, -x.high, x.low.like(0)), _most(-x.low, x.high))


def _square(x: Interval) -> Interval:
    low, high = _size(x)
    return _outwards(low * low, high * high)


def _inverse(x: Interval) -> Interval:
    return _unknown_where((x.low <= 0) & (x.high >= 0), _outwards(1 / x.high, 1 / x.low))


def _increasing(name: str, x: Interval) -> Interval:
    """Outside its domain, such a function gives NaN or infinity at one end at least."""
    low, high = (end.apply(name) if name == "sqrt" else FUNCTIONS[name](end) for end in x)
    if name == "exp":  # which may have underflowed
        high = (high < SMALLEST).select(SMALLEST, high)
    result = _outwards(low, high, _FUNCTION_SLACK)
    return _clamped_to_one(result) if name in ("tanh", "erf") else result


def _wave(name: str, crest: float, x: Interval) -> Interval:
    """`crest` is where in each turn the function peaks."""

    def reaches(phase: float) -> Node:
        first, last = (end * (0.5 / math.pi) - phase for end in x)
        return far | ((first - _TURN_SLACK).apply("ceil") <= last + _TURN_SLACK)

    far = _size(x).high > _LARGEST_ANGLE
    ends = [FUNCTIONS[name](far.select(0, end)) for end in x]
    low, high = _clamped_to_one(_outwards(_least(*ends), _most(*ends), _FUNCTION_SLACK))
    return Interval(reaches(crest + 0.5).select(-1, low), reaches(crest).select(1, high))


def _power(x: Interval, y: Interval) -> Interval:
    corners = [FUNCTIONS["pow"](abs(p), q) for p in x for q in y]
    high = _most(*corners, x.low.like(SMALLEST))
    result = _outwards(_least(*corners), high, _POWER_SLACK)
    return _unknown_where((x.low < 0) | (_size(y).high > _LARGEST_EXPONENT), result)


def _hull(a: Interval, b: Interval) -> Interval:
    return Interval(_least(a.low, b.low), _most(a.high, b.high))


def _select(test: Interval, yes: Interval, no: Interval) -> Interval:
    """A branch that is not taken may be unknown."""
    either = _unknown_where(yes.low.is_nan() | no.low.is_nan(), _hull(yes, no))
    ends = zip(yes, no, either, strict=True)
    return Interval(
        *((test.low > 0.5).select(a, (test.high < 0.5).select(b, c)) for a, b, c in ends)
    )


def _both(a: Interval, b: Interval) -> Interval:
    return Interval((b.low > a.low).select(b.low, a.low), (b.high < a.high).select(b.high, a.high))


def _below(x: Interval) -> Interval:
    one = x.low.like(1)
    return Interval((x.high < 0).select(one, 0), (x.low > 0).select(0, one))


def _floor(x: Interval) -> Interval:
    """A whole number is on a jump, so it takes the value on either side."""
    steps = Interval(x.low.apply("ceil") - 1, x.high.apply("floor"))
    return _unknown_where(_size(x).high > 2.0**52, steps)


def _middle(x: Interval) -> Interval:
    middle = 0.5 * (x.low + x.high)
    return _outwards(middle, middle, slack=0)


def _zero(x: Interval) -> Interval:
    return Interval(x.low.like(0), x.low.like(0))


_INCREASING: tuple[str, ...] = (
    "sqrt",
    "cbrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "erf",
    "asin",
    "atan",
)
_INCREASING += ("sinh", "tanh", "asinh", "acosh", "atanh")
OPERATIONS: dict[str, Callable[..., Interval]] = {
    "same": lambda x: _outwards(x.low, x.high, slack=0),
    "add": lambda a, b: _outwards(a.low + b.low, a.high + b.high),
    "mul": _multiply,
    "square": _square,
    "inverse": _inverse,
    "abs": _size,
    "max": lambda a, b: Interval(*map(_most, a, b)),
    "min": lambda a, b: Interval(*map(_least, a, b)),
    "pow": _power,
    "sin": functools.partial(_wave, "sin", 0.25),
    "cos": functools.partial(_wave, "cos", 0.0),
    **{name: functools.partial(_increasing, name) for name in _INCREASING},
    "below": _below,
    "floor": _floor,
    "select": _select,
    "hull": _hull,
    "both": _both,
    "middle": _middle,
    "along": lambda a, k, x: a,
    "defined": _zero,
    "steady": lambda x, source: _unknown_where(x.low < x.high, _zero(x)),
    "unknown": lambda source: Interval(*[source.low.like(math.nan)] * 2),
}


def enclosure(name: str, *args: Interval) -> Interval:
    """An operation's result, which is unknown if it is too large or needs what is unknown."""
    result = OPERATIONS[name](*args)
    known = (abs(result.low) < LARGEST) & (abs(result.high) < LARGEST)
    for arg in args[:1] if name in ("select", "both", "along", "steady") else args:
        known = known & arg.low.eq(arg.low)
    return Interval(known.select(result.low, math.nan), known.select(result.high, math.nan))
