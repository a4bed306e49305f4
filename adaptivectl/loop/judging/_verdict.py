"""Judges a run as it goes: whether it converged, diverged or neither."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ...engine import (
    Quintic,
    Sizes,
    choose_lazily,
    frozen,
    greater,
    largest_size,
    lesser,
    may_exceed,
    random_shares,
    resolution,
)
from .._controller import Controller
from .._dynamics import Dynamics, State
from .._hybrid import Memory
from .._snapshot import Snapshot
from ..measuring._metric import Crossing, Interval
from ._course import LAST, Course, Trend
from ._pace import Pace
from ._reason import Reason

_CONVERGED_SHARE = 1e-3
# The error must be this many times its blur to be told from zero.
_CLEAR_OF_BLUR = 30.0
# How far past its outline the error may go within a step.
_BEYOND_OUTLINE = 1.1
# A longer array in a controller's state, such as a layer of weights, is followed by its largest.
_MOST_FOLLOWED_APART = 8


class Outcome(enum.IntEnum):
    """How a run ended.

    - `CONVERGED`: through the last tenth of the run the error stayed within a thousandth of its
      own scale, neither growing nor resting away from zero; or within `tolerance`, if given.
    - `DIVERGED`: the loop blew up or is growing without bound, or the plant's state norm passed
      `escape`, if given; or the plant broke one of its limits.
    - `UNDECIDED`: neither. The `Trend` says why.
    - `FAILED`: the solver gave up or met NaN. The `Reason` says which.
    """

    CONVERGED = 0
    DIVERGED = 1
    UNDECIDED = 2
    FAILED = 3


class _Band(NamedTuple):
    """The `scale` of each element of the error, and the `weight` that makes its band 1."""

    scale: Array
    weight: Array

    @classmethod
    def of(cls, scale: Array, blur: Array) -> "_Band":
        return cls(
            scale,
            1 / (_CONVERGED_SHARE * scale + _CLEAR_OF_BLUR * abs(blur) + 1 / _vast(scale) ** 1.4),
        )


class Record(NamedTuple):
    """The error was last outside its band at the end of a step, or within `crossing`. `late` is
    its largest square in the last tenth. `peaks` are those of a sampled loop's states, of which
    the solver sees only the plant's.
    """

    last_outside: Array
    crossing: Crossing
    least_margin: Array
    late: Array
    band: _Band
    course: Course
    pace: Pace | None
    peaks: Array | None


class Verdict(NamedTuple):
    """The rules for one run. `view(t, state, held)` is the loop's snapshot."""

    dynamics: Dynamics
    view: Callable[[Array, State, Memory], Snapshot]
    t1: Array
    tolerance: Array | None
    escape: Array | None

    def start(self, state: State, held: Memory, scales: State | None) -> Record:
        now = frozen(self.view(jnp.zeros_like(self.t1), state, held))
        error = scale = _error(now)
        if scales is not None:
            moved = self.view(now.t, jax.tree.map(jnp.add, state, scales), held)
            scale = greater(abs(error), abs(_error(moved) - error))
        course = Course.start(error, self._inner(now, jax.tree.map(abs, frozen(state))), self.t1)
        # A stable linear loop can grow as a power of time for as long as it likes.
        pace = Pace.start(now.t) if self.escape is None and not self.dynamics.is_linear else None
        rounding = jax.tree.map(lambda v: resolution(v.dtype) * abs(frozen(v)), state)
        band = _Band.of(
            abs(scale), _error(self.view(now.t, blurred(state, rounding), held)) - error
        )
        crossing = Crossing.none(now.t, now.t)
        sampled = self.dynamics.loop.hardware.sample_time is not None
        return Record(
            now.t,
            crossing,
            self._margins(now),
            now.t,
            band,
            frozen(course),
            pace,
            jnp.zeros_like(course.inner[0]) if sampled else None,
        )

    def after(
        self,
        record: Record,
        step: Interval,
        handles: list[Snapshot],
        blurred: Snapshot,
        peaks: State,
        reached: State,
        *,
        may_jump: bool,
    ) -> Record:
        """Only a step whose outline comes near a band, a peak or a limit is looked into.

        `blurred` is the loop at the step's end, with its state changed by what rounding could.
        `peaks` are the states' before the step, and `reached` is its last state.
        """
        step = Interval(*frozen((step.t0, step.t1)), step.at)
        t1, outline = frozen(self.t1), [step.at(0.0), *handles, step.at(1.0)]
        errors = list(map(_error, outline))
        hull = functools.reduce(greater, map(abs, errors))
        # An error that is still rising is outside its band anyway, which can wait for the top.
        top = hull if may_jump else jnp.where(hull > abs(errors[-1]), hull, 0)
        band = self._widened(record.band, errors, top, outline[-1], blurred)

        def excess(error: Array) -> Array:
            if self.tolerance is None:
                return _square(error * record.band.weight) - 1
            return _square(error) - frozen(self.tolerance) ** 2

        inside, is_late = excess(errors[-1]) <= 0, step.t1 > LAST * t1
        near = inside & (excess(_BEYOND_OUTLINE * hull) > 0)
        near |= is_late & (_square(hull) > record.late)
        curve = Quintic.through(lambda fraction: excess(_error(step.at(fraction))))
        crossing, margin = record.crossing.keep_last(curve, step), record.least_margin
        if margin.size:
            near |= may_exceed([-self._margins(now) for now in outline], 0.0)
            margin = -Quintic.through(lambda f: -self._margins(step.at(f))).highest()
        square = Quintic.through(lambda fraction: _square(_error(step.at(fraction))))
        begins = greater((LAST * t1 - step.t0) / (step.t1 - step.t0), 0.0)
        late = greater(square(begins), square(greater(square.crest(), begins)))
        late = jnp.where(
            is_late, greater(greater(late, _square(errors[-1])), record.late), record.late
        )
        found = choose_lazily(near, (crossing, margin, late), record[1:4])

        grown = jax.tree.map(lambda peak, v: greater(abs(v), peak), peaks, reached)
        inner = [self._inner(outline[0], peaks), self._inner(outline[-1], grown)]
        inner = [_at_least(sizes, record.peaks) for sizes in inner]
        course = record.course.after(step, t1, errors[0], errors[-1], inner, may_jump=may_jump)
        pace = record.pace and record.pace.after(step.t1, greater(hull, record.band.scale))
        outside = jnp.where(inside, record.last_outside, step.t1)
        highest = None if record.peaks is None else inner[1]
        return Record(outside, *found, band, course, pace, highest)

    def _widened(
        self, band: _Band, errors: list[Array], top: Array, now: Snapshot, blurred: Snapshot
    ) -> _Band:
        swing = list(map(abs, self._swing(now)))
        scale = functools.reduce(greater, [*swing, largest_size(errors), band.scale])
        widened = _Band.of(scale, _error(blurred) - errors[-1])
        return choose_lazily(
            (functools.reduce(greater, [top, *swing]) > band.scale).any(), widened, band
        )

    def _swing(self, now: Snapshot) -> list[Array]:
        """How far the reference has moved, which is a scale for an error that is taken from it."""
        loop = self.dynamics.quiet
        own = loop.controller and type(loop.controller).tracking_error != Controller.tracking_error
        if loop.reference is None or own:
            return []
        return [frozen(loop.reference(now.t) - loop.reference(jnp.zeros_like(now.t)))]

    def _inner(self, now: Snapshot, sizes: State) -> Array:
        """The sizes of the states. A sampled controller's are in the snapshot alone."""
        own = now.controller_state if sizes.controller is None else sizes.controller
        parts = [abs(part).ravel() for part in jax.tree.leaves(own)]
        parts = [p if p.size <= _MOST_FOLLOWED_APART else p.max(keepdims=True) for p in parts]
        return frozen(jnp.concatenate([self._without_angles(sizes.x), *parts]))

    def _without_angles(self, x: Array) -> Array:
        plant = self.dynamics.loop.plant
        return jnp.where(np.isin(plant.state_names, plant.angles), 0, x)

    def _margins(self, now: Snapshot) -> Array:
        return frozen(jnp.asarray(self.dynamics.loop.plant.limits(now.t, now.x), float).ravel())

    def check(self, state: State, record: Record) -> Array:
        """A `Reason` to stop here."""
        escape = _vast(state.x) if self.escape is None else self.escape
        escaped = _square(self._without_angles(state.x)) > escape**2
        if record.pace is not None:
            escaped |= record.pace.is_racing
        reason = jnp.where(escaped, Reason.ESCAPED, Reason.NONE)
        return jnp.where((record.least_margin < 0).any(), Reason.LIMIT, reason).astype(jnp.int32)

    def report(
        self,
        record: Record,
        first: tuple[State, Memory],
        last: tuple[Array, State, Memory],
        rate: State,
        sizes: Sizes,
        reason: Array,
    ) -> dict[str, Array]:
        """From the run's `first` and `last` points, and the `reason` that the solver gave."""
        t, state, held = last = frozen(last)
        t1, course, now = frozen(self.t1), record.course, frozen(self.view(*last))
        error, began = _error(now), frozen(self.view(jnp.zeros_like(t), *first))
        scale, blur = greater(course.now.size, record.band.scale), jnp.zeros_like(error)
        for seed in range(2):  # so that changes which cancel in one do not in both
            moved = _error(self.view(t, blurred(state, sizes.blur, seed), held))
            blur = greater(abs(moved - error), blur)
        clear = course.now.size > _CLEAR_OF_BLUR * blur
        # A constant such as sin(pi) leaves an offset that is rounding, though it is smooth.
        resting = clear & course.resting & (course.now.size > resolution(t.dtype) * scale)
        growing = clear & course.growing(error, noisy=self.dynamics.is_noisy)
        inner = _at_least(self._inner(now, sizes.peak), record.peaks)
        swelling, runaway = course.inner_growth(
            self._inner(began, jax.tree.map(abs, frozen(first[0]))), inner
        )
        vast = ~(inner < _vast(inner)).all()
        swelling, runaway = swelling | vast, runaway | vast

        settled = greater(record.last_outside, record.crossing.last_time())
        converged, band = settled <= LAST * t1, self.tolerance
        if band is None:
            # Rounding may have come to light since the band was set.
            converged |= ~clear.any()
            settled = lesser(settled, LAST * t1)
            converged &= ~(growing | resting).any() & ~swelling
            band = _CONVERGED_SHARE * scale
        outside = clear & ((course.now.size > band / np.sqrt(error.size)) | resting)
        doubtful = jnp.where(outside.any() & ~converged, outside, clear)
        trend = course.trend(jnp.append(growing & ~converged, swelling & ~converged), doubtful)
        trend = jnp.where(reason == Reason.NONE, trend, Trend.NONE)

        if self.escape is None:
            unbounded = runaway | course.grows_exponentially(_error(began), scale)
            if record.pace is not None:
                unbounded |= course.grows_as_a_power(_error(began), scale)
            unbounded = jnp.where(reason == Reason.NONE, unbounded, _blew_up(now, state, rate))
            reason = jnp.where(unbounded & (reason != Reason.LIMIT), Reason.ESCAPED, reason)
        outcome = jnp.where(converged, Outcome.CONVERGED, Outcome.UNDECIDED)
        outcome = jnp.where(reason == Reason.NONE, outcome, Outcome.FAILED)
        diverged = (reason == Reason.ESCAPED) | (reason == Reason.LIMIT)
        outcome = jnp.where(diverged, Outcome.DIVERGED, outcome)
        return {
            "outcome": outcome.astype(jnp.int8),
            "reason": reason.astype(jnp.int8),
            "settling_time": jnp.where(outcome == Outcome.CONVERGED, settled, jnp.nan),
            "late_trend": trend.astype(jnp.int8),
            "late_error": jnp.where(reason == Reason.NONE, jnp.sqrt(record.late), jnp.nan),
            "end_time": t,
        }


def blurred(state: State, blur: State, seed: int = 0) -> State:
    """`state`, with each number changed by about its `blur`, in a fixed random direction."""
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda v, size: frozen(v) + size * random_shares(random, v), state, blur)


def _at_least(sizes: Array, peaks: Array | None) -> Array:
    return sizes if peaks is None else greater(sizes, peaks)


def _blew_up(now: Snapshot, state: State, rate: State) -> Array:
    """Whether some number is vast, or would grow by its own size in next to no time."""
    instant = float(jnp.finfo(now.t.dtype).eps) ** 0.6 * now.t
    y, speed = _flat(state), _flat(frozen(rate))
    sudden = (jnp.sign(y) * speed * instant > abs(y)).any()
    return sudden | (abs(_flat((state, now.controller_state))) > _vast(y) ** 0.5).any()


def _vast(like: Array) -> float:
    """Beyond any physical quantity in any units, and short of overflow."""
    return 1e100 if like.dtype == jnp.float64 else 1e19


def _flat(tree: PyTree) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def _error(now: Snapshot) -> Any:
    """A verdict has no derivative."""
    return frozen(now.signals["error"].ravel())


def _square(vector: Array) -> Array:
    return jnp.sum(vector**2)
