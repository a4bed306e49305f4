"""Ends a step on the first event within it.

A step that runs past a guard's zero is tried again, to end a hair beyond it. Its end is then moved
back to the zero, and so moves with the parameters as a break does: no derivative needs mending.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._system import choose, choose_lazily, frozen, greater, lesser
from ..derivatives._crossing import derivative_of
from ..methods._curves import Quintic, may_exceed

# A step may end this many hairs past its event. A zero that is further back was jumped over.
_MOST_HAIRS, _JUMPED_OVER = 3, 100
_FRACTIONS = (0.0, 1 / 6, 1 / 3, 2 / 3, 5 / 6, 1.0)
# A smooth guard's terms of fourth and fifth order are at most this many times its range.
_SMOOTH = 4.0


class Landing(NamedTuple):
    """`which` guard was broken first, if any, and how long `ago`. It is `sharp` if it passed
    through zero, and did not jump.
    """

    which: Array
    ago: Array
    sharp: Array


class Footing(NamedTuple):
    """The `stride` of recent steps, and how long `ago` the last one had passed its event. Then
    the time of the `last` event, and the `gap` between it and the one before.
    """

    stride: Array
    ago: Array
    last: Array
    gap: Array

    @classmethod
    def start(cls, t1: Array) -> "Footing":
        zero = jnp.zeros_like(t1)
        return cls(1e-6 * frozen(t1), zero, zero - 1, zero)

    def is_among_events(self, t: Array) -> Array:
        return t < self.last + self.gap

    def hair(self, t: Array, t1: Array) -> Array:
        """A time that is next to nothing."""
        eps = float(jnp.finfo(t.dtype).eps)
        return frozen(eps**0.45 * self.stride + 4 * eps * t + eps * t1)

    def after(self, t: Array, length: Array, found: Landing) -> "Footing":
        times = t, jnp.where(self.last < 0, 0, t - self.last)
        times = frozen(choose(found.sharp, times, (self.last, self.gap)))
        return Footing(frozen(greater(length, self.stride * 0.25)), found.ago, *times)


def reach(
    guards: Callable[[Array, Array], Array], at: Callable[[float], Any], length: Array, hair: Array
) -> Array:
    """The length to try in place of this step's, or infinity. `at` takes a fraction of it."""
    never = jnp.full_like(length, jnp.inf)
    points = jax.tree.map(lambda *parts: jnp.stack(parts), *map(at, _FRACTIONS))
    seen = -jax.lax.map(lambda point: guards(*point), points)
    excess = dict(zip(_FRACTIONS, seen, strict=True))
    curve = Quintic.through(excess.__getitem__)
    # A guard with a corner or a jump in the step is closed in on by halves.
    smooth = abs(curve.offset) + abs(curve.offset + curve.tilt) <= _SMOOTH * jnp.ptp(seen, axis=0)

    crest = curve.crest()
    before, after = jnp.ones_like(crest), jnp.ones_like(crest)
    for earlier, later in reversed(list(itertools.pairwise((0.0, *_FRACTIONS)))):
        before, after = choose(excess[later] > 0, (earlier, later), (before, after))
    zero = jnp.where(smooth & (after > 0), curve.root(after, before), (before + after) / 2)
    # A dip that no point shows is looked at where it is deepest.
    dip = jnp.where(smooth & (curve(crest) > 0), crest, 1)
    first = jnp.where((seen > 0).any(0), greater(zero, 0.0), dip).min() * length
    shorter = jnp.where(length - first > _MOST_HAIRS * hair, first + hair, never)
    near = may_exceed([excess[fraction] for fraction in (0.0, 1 / 3, 2 / 3, 1.0)], 0.0)
    return choose_lazily(near, shorter, never)


def landing(
    guards: Callable[[Array, Array], Array], end: Any, rate: Array, length: Array, hair: Array
) -> Landing:
    """For a step of this `length` that reached `end`, a time and a state, at this `rate`."""
    values = guards(*end)
    broken = values < 0

    def found() -> Landing:
        slopes = frozen(jax.jvp(guards, frozen(end), frozen((jnp.ones_like(length), rate)))[1])
        sharp = broken & (frozen(values) > _JUMPED_OVER * hair * slopes)
        ago = jnp.where(sharp, values, 0) / jnp.where(sharp, slopes, 1)
        order = jnp.where(sharp, frozen(ago), jnp.where(broken, jnp.inf, -1))
        which = order == order.max()
        which &= jnp.cumsum(which) == 1
        ago = jnp.where(which, ago, 0).sum()
        within = lesser(frozen(ago), frozen(length) * (1 - 2.0**-10))
        return Landing(which, within + derivative_of(ago), (which & sharp).any())

    none = Landing(jnp.zeros_like(broken), jnp.zeros_like(length), jnp.bool_(False))
    return jax.lax.cond(broken.any(), found, lambda: none)  # type: ignore[no-any-return]
