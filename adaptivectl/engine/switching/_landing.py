"""Ends a step on the first event within it.

A step that runs past a guard's zero is tried again, to end a hair beyond it. Its end is then moved
back to the zero, and so moves with the parameters as a break does: no derivative needs mending.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._system import choose, choose_lazily, frozen, greater, lesser, random_shares
from ..derivatives._crossing import derivative_of
from ..methods._curves import Quintic, may_exceed
from ..methods._methods import Attempt

Guards = Callable[[Array, Array], Array]

# A step may end this many hairs past its event. A zero that is further back was jumped over.
_MOST_HAIRS, _JUMPED_OVER = 3, 100
_FRACTIONS = (0.0, 1 / 6, 1 / 3, 2 / 3, 5 / 6, 1.0)
# A smooth guard's terms of fourth and fifth order are at most this many times its range.
_SMOOTH = 4.0
# Within a step, a guard may be off by this many of the step's errors, and this many roundings.
_ERRORS, _ROUNDINGS = 30.0, 4.0
# The share by which a guard's slope may change after its zero.
_STRAIGHT = 1e-3
# No bend is followed more closely than this many roundings of the run's length.
_SHARPEST = 500
# A curve places a guard's least value to within this share of its range.
_GRAZING = 1e-9


class Landing(NamedTuple):
    """`reach` is the length to try in place of this step's, or infinity. If the step stands, then
    `which` guard was broken first, if any, and how long `ago`. A step is `stalled` if it is so
    brief that rounding hides a guard's change.
    """

    reach: Array
    which: Array
    ago: Array
    stalled: Array


class Footing(NamedTuple):
    """The last step's `reach` and `ago`, as in its `Landing`, and the `stride` of recent steps.
    Then the time of the `last` event, and the `gap` between it and the one before.
    """

    reach: Array
    ago: Array
    stride: Array
    last: Array
    gap: Array

    @classmethod
    def start(cls, t1: Array) -> "Footing":
        zero = jnp.zeros_like(t1)
        return cls(zero, zero, 1e-6 * frozen(t1), zero - 1, zero)

    def is_among_events(self, t: Array) -> Array:
        return t < self.last + self.gap

    def hair(self, t: Array, t1: Array) -> Array:
        """A time that is next to nothing."""
        eps = float(jnp.finfo(t.dtype).eps)
        return frozen(_hair_share(t) * self.stride + 4 * eps * t + eps * t1)

    def after(self, t: Array, length: Array, hair: Array, found: Landing) -> "Footing":
        # A step of a hair that meets no event was too short for rounding to show one.
        futile = ((length <= _MOST_HAIRS * hair) | found.stalled) & ~found.which.any()
        longer = greater(_MOST_HAIRS * hair, frozen(length)) / _hair_share(t)
        stride = jnp.where(futile, longer, self.stride * 0.25)
        times = t, jnp.where(self.last < 0, 0, t - self.last)
        times = frozen(choose(found.ago > 0, times, (self.last, self.gap)))
        return Footing(found.reach, found.ago, frozen(greater(length, stride)), *times)


def _hair_share(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps) ** 0.45


def land(
    guards: Guards,
    fixed: Guards,
    path: Callable[[float], Any],
    attempt: Attempt,
    length: Array,
    hair: Array,
    t1: Array,
) -> Landing:
    """For a step of this `length` along `path`. `fixed` is `guards` with no derivative."""
    (t, y), error, length, t1 = frozen((path(1.0), attempt.error, length, t1))
    shares = random_shares(np.random.default_rng(0), y)
    shaken = (_ROUNDINGS * jnp.finfo(y.dtype).eps * abs(y), _ERRORS * abs(error))
    points = [*frozen(list(map(path, _FRACTIONS))), *((t, y + shares * size) for size in shaken)]
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *points)
    *excess, rounded, erred = -jax.lax.map(lambda point: fixed(*point), stacked)
    rounding = abs(rounded - excess[-1])
    # A level that runs along its surface is nothing but error, which is no cause for an event.
    noise = abs(erred - excess[-1]) + rounding
    telling = jnp.stack([abs(own) > noise for own in excess]).any(0)
    broken = telling & (excess[-1] > 0)

    def found() -> tuple[Array, Array]:
        rate = frozen(attempt.slope_at(1.0)) / length
        slopes = jax.jvp(fixed, (t, y), (jnp.ones_like(t), rate))[1]
        crossed = broken & (slopes < 0) & (excess[-1] < _JUMPED_OVER * (rounding - hair * slopes))
        ago = jnp.where(crossed, guards(*path(1.0)), 0) / jnp.where(crossed, slopes, 1)
        order = jnp.where(crossed, frozen(ago), jnp.where(broken, jnp.inf, -jnp.inf))
        which = order == order.max()
        which &= jnp.cumsum(which) == 1
        ago = jnp.where(which, ago, 0).sum()
        return which, lesser(greater(frozen(ago), 0.0), length * (1 - 2.0**-10)) + derivative_of(
            ago
        )

    first = jnp.where(telling, _first_zero(excess, rounding), 1).min() * length
    never = jnp.full_like(length, jnp.inf)
    # The way back to the zero is taken as straight, so it must be short beside any bend.
    early, late = excess[2] - excess[0], excess[5] - excess[3]
    bend = jnp.where(broken, (abs(late - early) - 8 * rounding) / abs(late), 0)
    straight = _STRAIGHT * length / greater(bend, _STRAIGHT**2).max()
    sharpest = _SHARPEST * jnp.finfo(t.dtype).eps * t1
    past = lesser(straight + sharpest, hair)
    shorter = jnp.where(length - first > _MOST_HAIRS * past, first + past, never)
    reach = choose_lazily(may_exceed([excess[k] for k in (0, 2, 3, 5)], 0.0), shorter, never)
    none = jnp.zeros_like(broken), jnp.zeros_like(length)
    stands = (excess[-1] > 0).any() & (reach == jnp.inf)
    which, ago = jax.lax.cond(stands, lambda: choose(broken.any(), found(), none), lambda: none)
    stalled = (abs(excess[-1] - excess[0]) <= rounding).any() & (length < sharpest)
    return Landing(reach, which, ago, stalled)


def _first_zero(excess: list[Array], rounding: Array) -> Array:
    """The fraction at which each guard is first broken by more than `rounding`, or else 1."""
    over = {f: own - rounding for f, own in zip(_FRACTIONS, excess, strict=True)}
    curve, seen = Quintic.through(over.__getitem__), jnp.stack(excess)
    # A guard with a corner or a jump in the step is closed in on by halves.
    smooth = abs(curve.offset) + abs(curve.offset + curve.tilt) <= _SMOOTH * jnp.ptp(seen, axis=0)
    crest = curve.crest()
    before, after = jnp.ones_like(crest), jnp.ones_like(crest)
    for earlier, later in reversed(list(itertools.pairwise((0.0, *_FRACTIONS)))):
        before = jnp.where(over[later] > 0, earlier, before)
        after = jnp.where(over[later] > 0, later, after)
    zero = jnp.where(smooth & (after > 0), curve.root(after, before), (before + after) / 2)
    # A dip that no point shows is looked at where it is deepest.
    near = curve(crest) > -_GRAZING * jnp.ptp(seen, axis=0)
    dip = jnp.where(smooth & near & (crest > 0), crest, 1)
    return jnp.where((seen > 3 * rounding).any(0), greater(zero, 0.0), dip)
