"""Dead time in a continuous loop, by the method of steps.

Each step of the solver is recorded as a polynomial, and played back a delay later, between two
breaks. Those breaks would cut the steps ever finer, so a step joins the segment before it wherever
one polynomial serves for both within the solver's tolerance.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..compiler import Ring
from ..engine import Passed, choose, frozen, greater, lesser, resolution

_TERMS = 6
# Gauss's points, from -1 to 1. They keep clear of the ends, so that a sliver which joins a segment
# changes neither its values nor their derivatives.
_NODES = np.polynomial.legendre.leggauss(_TERMS)[0]
_FIT = np.linalg.inv(np.vander(_NODES, increasing=True))
FRACTIONS = tuple(((_NODES + 1) / 2).tolist())

# In units of `rtol`: the share of a number's size that a segment may be off by, and of its motion.
_SIZE_SHARE, _MOTION_SHARE = 0.25, 250.0
_MOST_SEGMENTS, _FEWEST_SEGMENTS, _CELLS = 1024, 64, 2**16


class _Segment(NamedTuple):
    number: Array
    t0: Array
    t1: Array
    terms: Float[Array, "terms width"]

    @classmethod
    def through(cls, number: Array, t0: Array, t1: Array, values: Array) -> "_Segment":
        """From the values at `FRACTIONS`. A constant is reproduced exactly."""
        terms = _FIT[:, 1:].astype(values.dtype) @ (values[1:] - values[0])
        return cls(number, t0, t1, jnp.concatenate([terms[:1] + values[0], terms[1:]]))

    def at(self, place: Array | float) -> Array:
        """The values at a `place` from -1 to 1."""
        values = self.terms[-1]
        for power in reversed(range(_TERMS - 1)):
            values = values * place + self.terms[power]
        return values

    def place(self, t: Array) -> Array:
        length = self.t1 - self.t0
        return (t - self.t0) * (2 / jnp.where(length > 0, length, jnp.inf)) - 1

    def joined(self, later: "_Segment") -> "_Segment":
        def value(t: Array) -> Array:
            own = t < self.t1
            part = choose(own, self, later)
            return part.at(part.place(t))

        times = (self.t0 + fraction * (later.t1 - self.t0) for fraction in FRACTIONS)
        return _Segment.through(self.number, self.t0, later.t1, jnp.stack(list(map(value, times))))


class DelayLine(NamedTuple):
    """The past of a vector. Segment 0 is the time before the start, when it stood still.

    **Attributes:** `playing`, the segment that is coming out; `newest`, the one going in; `ring`,
    those between; `peak`, the largest size of each number so far.
    """

    playing: _Segment
    newest: _Segment
    ring: Ring
    peak: Array

    @classmethod
    def start(cls, values: Array, least_room: int) -> "DelayLine":
        zero = jnp.zeros_like(values, shape=())
        still = _Segment.through(zero, zero, zero, jnp.tile(values, (_TERMS, 1)))
        room = int(np.clip(_CELLS // still.terms.size // 2, _FEWEST_SEGMENTS, _MOST_SEGMENTS))
        return cls(
            still, still, Ring.of(_packed(still), max(room, least_room)), abs(frozen(values))
        )

    @property
    def has_begun(self) -> Array:
        return self.playing.number > 0

    @property
    def is_overfull(self) -> Array:
        return self.newest.number - self.playing.number >= self.ring.length

    def output(self, t: Array, delay: Array) -> tuple[Array, Array]:
        """The time that is coming out at `t`, and the values then."""
        playing = self.playing
        place = playing._replace(t0=playing.t0 + delay, t1=playing.t1 + delay).place(t)
        # Rounding must not carry the time over a jump that lies at either end.
        last = playing.t1 * (1 - 2 * jnp.finfo(t.dtype).eps)
        return playing.t0 + (place + 1) * ((last - playing.t0) / 2), playing.at(place)

    def next_break(self, delay: Array) -> Array:
        return jnp.where(delay > 0, self.playing.t1 + delay, jnp.inf)

    def at(self, t: Array, delay: Array) -> "DelayLine":
        """With the next segment coming out, if it is due."""
        playing, newest = self.playing, self.newest
        number = playing.number + 1
        row = self.ring.read(number)
        stored = _Segment(number, playing.t1, row[0], row[1:].reshape(playing.terms.shape))
        due = (t >= playing.t1 + delay) & (number <= newest.number)
        return self._replace(
            playing=choose(due, choose(number == newest.number, newest, stored), playing)
        )

    def recording(self, values: Array, passed: Passed, delay: Array, jump: Any) -> "DelayLine":
        """With a step, given its `values` at `FRACTIONS`.

        No segment may span `jump`, which is the first after the newest one's start, or None.
        """
        _, t, rtol, blur, differentiated = passed
        newest, peak = self.newest, greater(abs(frozen(values)).max(axis=0), self.peak)
        fresh = _Segment.through(newest.number + 1, newest.t1, t, values)
        whole = newest.joined(fresh)
        blur = blur + resolution(t.dtype) * peak
        fits, moves = _judged(*frozen((whole, newest, fresh, rtol)), blur)
        joins = fits & (newest.number > self.playing.number)
        if differentiated:  # values at rest say nothing of their derivatives, so the steps are kept
            joins &= moves | (t - newest.t0 < delay * (8 / self.ring.length))
        if jump is not None:
            joins &= jump >= t
        # Played back, a step within rounding of no length would have none.
        sliver = t - newest.t1 <= 32 * jnp.finfo(t.dtype).eps * (t + delay)
        following = choose(sliver, newest, choose(joins, whole, fresh))
        return DelayLine(
            self.playing, following, self.ring.write(newest.number, _packed(newest)), peak
        )


def _packed(segment: _Segment) -> Array:
    return jnp.concatenate([segment.t1[None], segment.terms.ravel()])


def _judged(
    whole: _Segment, early: _Segment, late: _Segment, rtol: Array, blur: Array
) -> tuple[Array, Array]:
    """Whether `whole` can stand for the other two, and whether any of its numbers moves."""
    checks = [(part, place) for part in (early, late) for place in (-1.0, 0.0, 1.0)]
    wanted = jnp.stack([part.at(place) for part, place in checks])
    times = [part.t0 + (place + 1) / 2 * (part.t1 - part.t0) for part, place in checks]
    error = abs(jnp.stack([whole.at(whole.place(t)) for t in times]) - wanted)
    size, motion = abs(whole.terms).sum(axis=0), abs(whole.terms[1:]).sum(axis=0)
    allowed = rtol * lesser(_SIZE_SHARE * size, _MOTION_SHARE * motion) + blur
    return (error <= allowed).all(), (motion > blur).any()
