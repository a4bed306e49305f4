"""Notices a run that diverges ever faster, and so would never reach its end to be judged there."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...engine import choose, choose_lazily

_FIRST_LOOK = 32.0
# At a steady pace, each doubling of the steps covers twice the time of the one before.
_SLOWED = 1.5
_GROWN = np.log(1.3)
_STRIKES, _GROWN_IN_ALL = 6, np.log(1e9)


class _Look(NamedTuple):
    """`size` sums the logarithms of the error's scales. `base` is that when `strikes` began."""

    steps: Array
    t: Array
    covered: Array
    size: Array
    base: Array
    strikes: Array
    racing: Array


class Pace(NamedTuple):
    """The run is looked at each time that its steps have doubled."""

    steps: Array
    last: _Look

    @classmethod
    def start(cls, t: Array) -> "Pace":
        zero = jnp.zeros_like(t)
        return cls(zero, _Look(zero + _FIRST_LOOK / 2, *[zero] * 6))

    def after(self, t: Array, scale: Array) -> "Pace":
        last, steps = self.last, self.steps + 1
        size, covered = jnp.log(jnp.where(scale > 0, scale, 1)).sum(), t - last.t
        strike = (covered < _SLOWED * last.covered) & (size > last.size + _GROWN)
        base, strikes = choose(strike, (last.base, last.strikes + 1), (size, jnp.zeros_like(t)))
        racing = (strikes >= _STRIKES) & (size > base + _GROWN_IN_ALL)
        look = _Look(steps, t, covered, size, base, strikes, racing.astype(t.dtype))
        return Pace(steps, choose_lazily(steps >= 2 * last.steps, look, last))

    @property
    def is_racing(self) -> Array:
        return self.last.racing > 0
