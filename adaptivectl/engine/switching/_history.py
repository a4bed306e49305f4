"""Tells when a surface is being crossed ever faster, so that its events would never end."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .._system import choose, greater, lesser

# Crossings that only ever come sooner are given up earlier from about this many on, since with
# damping alone they never end. The level then swings by the square of this share of what it did.
_LONG_STREAK, _COARSEST_GAP = 100, 1e-3
# A swing of fewer roundings than this is not resolved.
_LEAST_SWING = 100
# Gaps, or speeds, are alike within this factor.
_ALIKE = 100


def crowded_share(like: Array) -> float:
    """Events are one when they are closer than this share of what they once were."""
    return float(jnp.finfo(like.dtype).eps) ** 0.4


def instant(t1: Array) -> Array:
    """Events this close are one, whatever came before."""
    return crowded_share(t1) ** 1.6 * t1


class History(NamedTuple):
    """Of each surface's crossings: when the `last` was, the `longest` gap, the `swiftest` speed,
    the last two `gaps`, and the `streak` of those sooner than the one before last, from -1.
    """

    last: Array
    longest: Array
    swiftest: Array
    gaps: Array
    streak: Array

    @classmethod
    def start(cls, zeros: Array) -> "History":
        return cls(zeros, zeros, zeros, jnp.stack([zeros, zeros]), zeros - 1)

    def after(
        self, crossed: Array, t: Array, t1: Array, speed: Array, rounding: Array
    ) -> tuple["History", Array]:
        """The history, and which surfaces are now crossed without end."""
        gap, before = t - self.last, self.streak >= 0
        streak = jnp.where((gap < self.gaps[1]) | ~before, self.streak + 1, 0)
        records = greater(gap, self.longest), greater(abs(speed), self.swiftest)
        new = History(t, *records, jnp.stack([gap, self.gaps[0]]), streak)
        share = crowded_share(t) * greater((streak * (1 / _LONG_STREAK)) ** 3, 1.0)
        least = lesser(share, max(_COARSEST_GAP, crowded_share(t))) * self.longest
        brief = (gap < least) | (abs(speed) * gap < _LEAST_SWING * rounding)
        # The two sides of a narrow band are close too, but met at the same speed.
        brief = (brief & (abs(speed) < self.swiftest * (1 / _ALIKE))) | (gap < instant(t1))
        crowding = crossed & before & brief
        window = jnp.where(crowding, gap, 0).max()
        alike = before & (gap <= 2 * window) & (self.gaps[0] <= _ALIKE * window)
        return choose(crossed, new, self), crowding | alike
