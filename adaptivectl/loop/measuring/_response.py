"""Where a step response begins and where it comes to rest, read from a run as it goes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...engine import Quintic, choose, greater, lesser
from ._metric import Interval

# Gauss's three points are exact for a quintic.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(3)
# A change that is this many times those beside it is a jump.
_SUDDEN = 30
# As shares of the step: what is taken for solver noise; a distance from the aim that counts as
# none; and the drift from one tenth of the run to the next that rules out a rest.
_NOISE, _NO_DISTANCE, _DRIFTING = 1e-6, 1e-5, 0.025
_SLOWEST_DECAY = 0.999


class Cues(NamedTuple):
    """Watches inputs for jumps. `pace` and `leap` are their smooth and their sudden change in the
    last step.
    """

    last: Array
    pace: Array
    leap: Array

    @classmethod
    def starting_at(cls, values: Array) -> "Cues":
        zero = jnp.zeros_like(values)
        return cls(jax.lax.stop_gradient(values), zero, zero)

    def after(self, read: Callable[[float], Array]) -> tuple["Cues", Array]:
        """The watch after one more step, and which inputs jumped just before that step."""
        values = jax.lax.stop_gradient(jnp.stack([read(f) for f in (0.0, 1 / 3, 2 / 3, 1.0)]))
        thirds = jnp.abs(jnp.diff(values, axis=0))
        total, largest = thirds.sum(0), thirds.max(0)
        rounding = 16 * jnp.finfo(values.dtype).eps * jnp.abs(values[0])
        on_break = jnp.abs(values[0] - self.last) > 0.1 * (total + self.pace) + rounding
        unannounced = self.leap > _SUDDEN * total + rounding
        leap = jnp.where(largest > _SUDDEN * (total - largest + self.pace), largest, 0)
        return Cues(values[-1], total - leap, leap), on_break | unannounced


class Range(NamedTuple):
    """The highest and the lowest value of each element of a signal, from some time on."""

    high: Array
    low: Array

    def since(self, time: Array, curve: Quintic, step: Interval) -> "Range":
        """This range after a step along `curve`. Before `time`, it is the latest value."""
        skipped = _fraction(time, step)
        late = Quintic.through(lambda fraction: curve(skipped + fraction * (1 - skipped)))
        high, low = late.highest(), -late.negated().highest()
        joined = Range(greater(high, self.high), lesser(low, self.low))
        return choose(step.t0 > time, joined, Range(high, low))

    def reach(self, centre: Array) -> Array:
        return greater(self.high - centre, centre - self.low)


class Rest(NamedTuple):
    """A response's `final` value, and `unrest`: the narrowest band that it has settled in."""

    final: Array
    unrest: Array


class Tail(NamedTuple):
    """A signal's distance from its origin: its mean over each of the last four tenths of a
    response, and its range over the last.
    """

    means: Array
    range: Range

    @classmethod
    def empty(cls, like: Array) -> "Tail":
        zero = jnp.zeros_like(like)
        return cls(jnp.stack([zero] * 4), Range(zero, zero))

    @staticmethod
    def edges(begin: Array, end: Array) -> list[Array]:
        return [end - tenths / 10 * (end - begin) for tenths in range(4, -1, -1)]

    def after(self, curve: Quintic, step: Interval, edges: list[Array]) -> "Tail":
        tenth, cuts = edges[1] - edges[0], jnp.stack([_fraction(edge, step) for edge in edges])
        low, half = cuts[:-1, None], jnp.diff(cuts)[:, None] / 2
        nodes = zip(_NODES.tolist(), _WEIGHTS.tolist(), strict=True)
        area = half * sum(weight * curve(low + half * (1 + node)) for node, weight in nodes)
        share = (step.t1 - step.t0) / jnp.where(tenth > 0, tenth, 1)
        return Tail(self.means + share * area, self.range.since(edges[-2], curve, step))

    def rest(self, origin: Array, aim: Array, last: Array, least_step: Array) -> Rest:
        """The final value is `aim`, unless the signal is seen to rest elsewhere.

        That takes a move of over `least_step`, so that a stuck signal has not settled.
        """
        size = jax.lax.stop_gradient(jnp.abs(self.means).max())
        size = jnp.where(size > 0, size, 1)
        changes = jnp.diff(self.means, axis=0) / size
        moving = jnp.abs(changes) > _NOISE
        earlier, ratio = changes[1:] / jnp.where(moving, changes, 1)[:-1]
        # An exponential's means fall by one ratio, which gives its limit (Aitken's method).
        decays = moving.all(0) & (ratio > 0) & (ratio < _SLOWEST_DECAY)
        decays &= jnp.abs(ratio - earlier) <= 0.2 * (1 - ratio)
        ratio = jnp.where(decays, ratio, 0)
        remaining = size * changes[-1] * ratio / (1 - ratio)
        moved = self.means[-1] + remaining

        step, drift = jnp.abs(moved).max(), size * jnp.abs(changes[1:])
        spread = self.range.high - self.range.low
        doubt = jnp.where(
            decays,
            jnp.abs(remaining) * (0.05 + 20 * jnp.abs(ratio - earlier) / (1 - ratio)),
            lesser(30 * spread, 3 * drift.max(0)),
        )
        limit = origin + moved
        apart = jnp.abs(limit - aim) > doubt + _NO_DISTANCE * step
        elsewhere = apart & (step > least_step) & (decays | (drift[-1] <= _DRIFTING * step))
        # A rest that happens to be at the aim may still move with the parameters.
        still = ~apart & (greater(spread, drift[0]) <= _NOISE * step)
        on_aim = jax.lax.stop_gradient(aim) + (limit - jax.lax.stop_gradient(limit))
        final = jnp.where(elsewhere, limit, jnp.where(still, on_aim, aim))
        wander = greater(self.range.reach(final - origin), jnp.where(elsewhere, 4 * drift[-1], 0))
        return Rest(final, jnp.where(decays, jnp.abs(last - final), wander).max())


def _fraction(time: Array, step: Interval) -> Array:
    """How far through the step `time` is, from 0 to 1."""
    duration = jnp.where(step.t1 > step.t0, step.t1 - step.t0, 1)
    return lesser(greater(time - step.t0, 0.0) / duration, 1.0)
