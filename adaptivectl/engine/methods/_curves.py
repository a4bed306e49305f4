"""A signal across one step, so that peaks and crossings need not fall on a step's ends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._system import choose, greater, lesser

_BISECTIONS = 10
_NEWTON_STEPS = 2
_FARTHEST_CORRECTION = 0.1


class _Cubic(NamedTuple):
    """a + b f + c f^2 + d f^3 for fractions f from 0 to 1, element by element."""

    a: Array
    b: Array
    c: Array
    d: Array

    @classmethod
    def through(cls, signal: Callable[[float], Array]) -> "_Cubic":
        """The cubic that meets `signal` at four evenly spaced fractions."""
        start = signal(0.0)
        first, second, third = (signal(f) - start for f in (1 / 3, 2 / 3, 1.0))
        d = 13.5 * (first - second) + 4.5 * third
        b = 9 * first - 4.5 * second + third
        return cls(start, b, third - b - d, d)

    def __call__(self, fraction: Array | float) -> Array:
        return self.a + fraction * (self.b + fraction * (self.c + fraction * self.d))

    def negated(self) -> "_Cubic":
        return _Cubic(*(-coefficient for coefficient in self))

    def crest(self) -> Array:
        _, b, c, d = self
        root = jnp.sqrt(c * c - 3 * b * d)
        # Of the two forms of this root, the one that does not cancel.
        fraction = jnp.where(c > 0, root + c, b) / jnp.where(c > 0, -3 * d, root - c)
        return _within_step(fraction)


class Quintic(NamedTuple):
    """A cubic, corrected at two more fractions. It is as accurate as a step of order six."""

    cubic: _Cubic
    offset: Array
    tilt: Array

    @classmethod
    def through(cls, signal: Callable[[float], Array]) -> "Quintic":
        cubic = _Cubic.through(signal)
        early, late = ((signal(f) - cubic(f)) * (1 / _bump(f)) for f in (1 / 6, 5 / 6))
        return cls(cubic, 1.25 * early - 0.25 * late, 1.5 * (late - early))

    @classmethod
    def constant(cls, value: Array) -> "Quintic":
        zero = jnp.zeros_like(value)
        return cls(_Cubic(value, zero, zero, zero), zero, zero)

    def __call__(self, fraction: Array | float) -> Array:
        return self.cubic(fraction) + _bump(fraction) * (self.offset + fraction * self.tilt)

    def negated(self) -> "Quintic":
        return Quintic(self.cubic.negated(), -self.offset, -self.tilt)

    def crest(self) -> Array:
        """The fraction of the local maximum, or an end of the step if there is none inside."""
        fixed = jax.lax.stop_gradient(self)
        guess = fixed.cubic.crest()
        slope, bend = _with_slope(lambda fraction: _with_slope(fixed, fraction)[1], guess)
        near = jnp.abs(slope) < -_FARTHEST_CORRECTION * bend
        return _within_step(jnp.where(near, guess - slope / bend, guess))

    def highest(self) -> Array:
        return greater(greater(self(0.0), self(1.0)), self(self.crest()))

    def last_positive(self) -> Array:
        """The last fraction at which the curve is above zero, given that there is one."""
        return self._positive_nearest(1.0)

    def first_positive(self) -> Array:
        """The first fraction at which the curve is above zero, given that there is one."""
        return self._positive_nearest(0.0)

    def _positive_nearest(self, end: float) -> Array:
        crest = self.crest()
        inside = jnp.where(jax.lax.stop_gradient(self)(crest) > 0, crest, 1 - end)
        return jnp.where(self(end) > 0, end, self.root(inside, jnp.full_like(crest, end)))

    def root(self, above: Array, below: Array) -> Array:
        """A zero between a fraction at which the curve is `above` zero and one where it is not."""
        fixed = jax.lax.stop_gradient(self)

        def halve(_: Any, sides: tuple[Array, Array]) -> tuple[Array, Array]:
            above, below = sides
            middle = (above + below) / 2
            return choose(fixed(middle) > 0, (middle, below), (above, middle))

        above, below = jax.lax.fori_loop(0, _BISECTIONS, halve, (above, below))
        root = (above + below) / 2
        # Newton's steps also give the root its derivative, which bisection does not.
        for _ in range(_NEWTON_STEPS):
            value, slope = _with_slope(self, root)
            improved = root - value / jnp.where(slope == 0, 1.0, slope)
            root = jnp.where(jnp.abs(improved - root) <= jnp.abs(below - above), improved, root)
        return root


def _within_step(fraction: Array) -> Array:
    return lesser(greater(fraction, 0.0), 1.0)


def _with_slope(function: Any, fraction: Array) -> tuple[Array, Array]:
    return jax.jvp(function, (fraction,), (jnp.ones_like(fraction),))


def _bump(fraction: Any) -> Any:
    """Zero wherever a cubic has met its signal."""
    return fraction * (fraction - 1 / 3) * (fraction - 2 / 3) * (fraction - 1)


def bezier_handles(start: Array, early: Array, late: Array, end: Array) -> tuple[Array, Array]:
    """The inner two Bezier points of the cubic through four evenly spaced values."""
    early, late, whole = early - start, late - start, end - start
    first = 3 * early - 1.5 * late + whole * (1 / 3)
    return start + first, start + (3 * late - 1.5 * early - whole * (5 / 6))


def largest_size(outline: Sequence[Array]) -> Array:
    """The largest size of each element of the cubic that has these Bezier points."""
    a, b, c, d = outline
    cubic = _Cubic(a, 3 * (b - a), 3 * (a - 2 * b + c), d - a + 3 * (b - c))
    upright = choose(b + c < 0, cubic.negated(), cubic)
    return functools.reduce(greater, map(abs, (a, d, upright(upright.crest()))))


def may_exceed(outline: Sequence[Array], level: Array | float) -> Array:
    """Whether any element of a signal with these values on a step's outline may pass `level`.

    A cubic through four evenly spaced values passes the highest by under a third of their range.
    """
    high, low = functools.reduce(greater, outline), functools.reduce(lesser, outline)
    # `greater` can drop a NaN, and the sum cannot.
    return ~(high + 0.5 * (high - low) <= level).all() | jnp.isnan(sum(outline)).any()
