"""How large an error each number of the state may have, from sizes that the run itself shows.

A number is held to `rtol` of its size, plus a small share of the largest that it has been. That
alone would lose a motion that has died away, which may yet grow again. So the error is also
capped by a share of the step's own motion, all the way down to the rounding in the field.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ._rounding import rounding_in
from ._system import greater, lesser

# In units of `rtol`: the share of its peak that a number may be off by, and that of its motion.
_PEAK_SHARE, _MOTION_SHARE, _MOTION_SHARE_AMONG_EVENTS = 0.01, 500.0, 10.0
# The cap swings with each number's phase, so steps aim well below it, and are seldom rejected.
_AIM_BELOW_CAP = 3.0
_LOOSEST_MOTION_SHARE = 0.01
# The floor is set this far above an error that rounding explains, so that steps can grow again.
_HEADROOM, _TROUBLING = 32.0, 0.1
# A step amplifies a change by less than one over this, so doubt cannot feed on itself.
_DOUBT_SHARE = 1 / 8
_NUDGE_IN_ROUNDINGS = 4


def resolution(dtype: Any) -> float:
    """The share of a number within which a step's many roundings leave it."""
    return float(jnp.finfo(dtype).eps) ** 0.8


def _least(dtype: Any) -> float:
    """Far below any real quantity, and clear of underflow."""
    limits = jnp.finfo(dtype)
    return float(limits.tiny) / float(limits.eps) ** 1.5


class Stride(NamedTuple):
    """A step that was tried. `motion` is how far each number moved, turns included.

    A `rough` step has a jump in it, or is too short to divide, and no cap can be met on it.
    """

    y0: Array
    y1: Array
    error: Array
    motion: Array
    rough: Array


class Tolerances(NamedTuple):
    """`atol` is None unless given. `scales` are declared sizes, or None. Only the numbers that are
    `coupled` to the field can grow again. `among_events`, a small motion's errors decide
    when the next one comes, so the cap is tighter.
    """

    rtol: Array
    atol: Array | None
    scales: Array | None
    coupled: Any
    among_events: Array | None = None

    def absolute(self, peak: Array) -> Array:
        if self.atol is not None:
            return self.atol
        return (_PEAK_SHARE * self.rtol) * (peak if self.scales is None else peak + self.scales)

    @property
    def motion_share(self) -> Array:
        share: Any = _MOTION_SHARE
        if self.among_events is not None:
            share = jnp.where(self.among_events, _MOTION_SHARE_AMONG_EVENTS, share)
        return lesser(share * self.rtol, _LOOSEST_MOTION_SHARE)


class Gauge(NamedTuple):
    """For each number, its `peak` size, which is zero until it moves; the `floor` below which
    its error is rounding; and the `doubt` that this rounding casts on the rates that depend on it.
    """

    peak: Array
    floor: Array
    doubt: Array

    @classmethod
    def start(cls, y: Array) -> "Gauge":
        return cls(jnp.zeros_like(y), jnp.full_like(y, _least(y.dtype)), jnp.zeros_like(y))

    def after(self, y0: Array, y1: Array) -> "Gauge":
        size = greater(abs(y0), abs(y1))
        return self._replace(peak=greater(jnp.where(y0 != y1, size, 0), self.peak))

    def blur(self, y: Array) -> Array:
        """The change in each number that could be rounding alone."""
        return self.floor + resolution(y.dtype) * abs(y)

    def weigh(self, tolerances: Tolerances, stride: Stride) -> tuple[Array, Array]:
        """The step's mean square error, in what is allowed and in what to aim for."""
        allowed, capped = self._allowed(tolerances, stride)
        squares = (stride.error / allowed) ** 2
        error = squares.sum()
        aim = error + (_AIM_BELOW_CAP**2 - 1) * jnp.where(capped, squares, 0).sum()
        return error * (1 / allowed.size), aim * (1 / allowed.size)

    def _allowed(self, tolerances: Tolerances, stride: Stride) -> tuple[Array, Array]:
        """The error allowed in each number, and whether the cap sets it."""
        size = greater(abs(stride.y0), abs(stride.y1))
        allowed = tolerances.rtol * size + tolerances.absolute(self.peak)
        share = jnp.where(stride.rough, 1 / jnp.finfo(size.dtype).eps, tolerances.motion_share)
        cap = share * stride.motion + resolution(size.dtype) * size
        capped = tolerances.coupled & (cap < allowed)
        return jnp.where(capped, cap, allowed) + self.floor, capped

    def with_rounding(
        self,
        tolerances: Tolerances,
        stride: Stride,
        field: Callable[[Array, Array], Array],
        t: Array,
        response: Callable[[Array], Array],
        brief: Array,
    ) -> "Gauge":
        """With the floor raised where the error is too large, and no shorter step would help.

        `response` gives the step's error for an error in its rates. A number that leaves zero
        like a high power of time has the same relative error on any step, however `brief`.
        """
        error = abs(stride.error)
        noise = abs(response(rounding_in(field, t, stride.y0, self.doubt, error.sum())))
        leaves_zero = brief & (self.peak == 0) & (stride.y0 == 0) & (error < jnp.inf)
        troubles = error > _TROUBLING * self._allowed(tolerances, stride)[0]
        floor = jnp.where(
            troubles & ((error <= noise) | leaves_zero), _HEADROOM * error, self.floor
        )
        return Gauge(self.peak, floor, lesser(_DOUBT_SHARE * noise, floor))

    def with_noise(self, noise: Array) -> "Gauge":
        """With a rounding in each number that the system itself knows of."""
        return Gauge(self.peak, greater(noise, self.floor), greater(noise, self.doubt))

    def unsettled(self, y0: Array, y1: Array, due: Array) -> Array:
        """`y1`, nudged by a few roundings where it has moved before and has now stopped dead.

        The true motion never stops, and an instability that comes later would grow from it.
        """
        nudge = _NUDGE_IN_ROUNDINGS * jnp.finfo(y1.dtype).eps
        stopped = due & (y0 == y1) & (self.peak > 0)
        return jnp.where(stopped, y1 * (1 - nudge) + nudge * _least(y1.dtype), y1)


def mean_square(values: Array) -> Array:
    return jnp.sum(values**2) * (1 / values.size)
