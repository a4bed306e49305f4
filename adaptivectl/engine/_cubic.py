"""A signal across one step, so that peaks and crossings need not fall on a step's ends."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ._system import greater, lesser

_BISECTIONS = 10
_NEWTON_STEPS = 2


class Cubic(NamedTuple):
    """a + b f + c f^2 + d f^3 for fractions f from 0 to 1, element by element."""

    a: Array
    b: Array
    c: Array
    d: Array

    @classmethod
    def through(cls, signal: Callable[[float], Array]) -> "Cubic":
        """The cubic that meets `signal` at four evenly spaced fractions."""
        start = signal(0.0)
        first, second, third = (signal(f) - start for f in (1 / 3, 2 / 3, 1.0))
        d = 13.5 * (first - second) + 4.5 * third
        b = 9 * first - 4.5 * second + third
        return cls(start, b, third - b - d, d)

    def __call__(self, fraction: Array | float) -> Array:
        return self.a + fraction * (self.b + fraction * (self.c + fraction * self.d))

    def negated(self) -> "Cubic":
        return Cubic(*(-coefficient for coefficient in self))

    def shifted(self, offset: Array) -> "Cubic":
        return self._replace(a=self.a + offset)

    def crest(self) -> Array:
        """The fraction of the local maximum, or an end of the step if there is none inside."""
        _, b, c, d = jax.lax.stop_gradient(self)
        root = jnp.sqrt(c * c - 3 * b * d)
        # Of the two forms of this root, the one that does not cancel.
        fraction = jnp.where(c > 0, root + c, b) / jnp.where(c > 0, -3 * d, root - c)
        return lesser(greater(fraction, 0.0), 1.0)

    def highest(self) -> Array:
        return greater(greater(self.a, self(1.0)), self(self.crest()))

    def last_positive(self) -> Array:
        """The last fraction at which the cubic is above zero, given that there is one."""
        crest = self.crest()
        fall = self._root(jnp.where(self(crest) > 0, crest, 0.0), jnp.ones_like(crest))
        return jnp.where(self(1.0) > 0, 1.0, fall)

    def first_positive(self) -> Array:
        """The first fraction at which the cubic is above zero, given that there is one."""
        _, b, c, d = self
        mirrored = Cubic(self(1.0), -(b + 2 * c + 3 * d), c + 3 * d, -d)
        return 1 - mirrored.last_positive()

    def _root(self, above: Array, below: Array) -> Array:
        for _ in range(_BISECTIONS):
            middle = (above + below) / 2
            positive = self(middle) > 0
            above, below = jnp.where(positive, middle, above), jnp.where(positive, below, middle)
        root = (above + below) / 2
        # Newton's steps also give the root its derivative, which bisection does not.
        for _ in range(_NEWTON_STEPS):
            slope = self.b + root * (2 * self.c + 3 * root * self.d)
            improved = root - self(root) / jnp.where(slope == 0, 1.0, slope)
            root = jnp.where(jnp.abs(improved - root) <= below - above, improved, root)
        return root


def may_exceed(outline: Sequence[Array], level: Array | float) -> Array:
    """Whether any element of a signal with these values on a step's outline may pass `level`.

    A cubic through four evenly spaced values passes the highest by under a third of their range.
    """
    high, low = functools.reduce(greater, outline), functools.reduce(lesser, outline)
    return ~(high + 0.5 * (high - low) <= level).all()
