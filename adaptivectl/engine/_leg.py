"""A system between two breaks, as a smooth ODE on a flat vector. Both engines step this."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..compiler import subroutine
from ._gauge import Gauge, Stride, Tolerances
from ._supervision import LONGEST_STEP, Accuracy, Marks, Watch
from ._system import (
    Ending,
    Event,
    Leeway,
    Passed,
    Sizes,
    Span,
    System,
    afresh,
    choose,
    frozen,
    greater,
    lesser,
    random_shares,
)
from .derivatives._crossing import across_jump
from .events._lookout import look
from .events._surfaces import Surfaces
from .methods._methods import Attempt
from .switching._landing import Footing, land

# How far a value may be from the true one, in the errors that a step is allowed.
_ERRORS_ADDED_UP = 30.0
# Across a jump, the true error is many times the estimate.
_JUMP_UNDERRATED = 8.0
# Rounding that is a larger share of a number's peak than this is all there is to that number.
_MOST_SPREAD = 1e-6


class Point(NamedTuple):
    """A system's whole state at one time, with `y` as a flat vector."""

    y: Array
    memory: PyTree
    tally: PyTree
    gauge: Gauge
    footing: Footing | None

    def marked(self, marks: Marks) -> Marks:
        """The marks of the step that led here, which fails if it ran past an event."""
        return marks if self.footing is None else marks._replace(reach=self.footing.reach)

    def time(self, end: Array) -> Array:
        """Its time, after a step that was taken to `end`."""
        return end if self.footing is None else end - self.footing.ago


def first_point(system: System) -> tuple[Point, Callable[[Array], PyTree]]:
    """The point at time 0, and the function that restores the structure of its `y`."""
    y, memory = system.initial()
    flat, unravel = ravel_pytree(y)
    footing = Footing.start(system.t1) if system.has_guards else None
    return Point(flat, memory, system.start_tally(y, memory), Gauge.start(flat), footing), unravel


class Leg(NamedTuple):
    system: System
    unravel: Callable[[Array], PyTree]
    memory: PyTree
    end: Array
    differentiated: bool = False

    @classmethod
    def starting_at(cls, system: System, unravel: Any, t: Array, memory: PyTree) -> "Leg":
        if not system.has_breaks:
            return cls(system, unravel, memory, system.t1)
        return cls(system, unravel, memory, lesser(system.next_break(t, memory), system.t1))

    def inside(self, t: Array) -> Array:
        """`t`, held just short of the break so that no stage sees what lies beyond it."""
        if not self.system.has_breaks:
            return t
        return lesser(t, self.end * (1 - jnp.finfo(self.end.dtype).eps))

    def field(self, t: Array, y: Array) -> Array:
        return ravel_pytree(self.system.field(self.inside(t), self.unravel(y), self.memory))[0]

    def plain_field(self, t: Array, y: Array) -> Array:
        return ravel_pytree(self.system.plain_field(t, self.unravel(y), self.memory))[0]

    def watched(self, t: Array, y: Array) -> PyTree:
        return self.system.watched(t, self.unravel(y), self.memory)

    def tolerances(self, accuracy: Accuracy, y: Array) -> Tolerances:
        tree = self.unravel(y)
        scales, marks = self.system.scales(tree), self.system.coupled(tree)
        pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(marks), strict=True)
        coupled = np.concatenate([np.full(leaf.size, mark) for leaf, mark in pairs])
        scales = None if scales is None else ravel_pytree(scales)[0]
        return frozen(Tolerances(accuracy.rtol, accuracy.atol, scales, None))._replace(
            coupled=coupled
        )

    def _path(self, t0: Array, t1: Array, y0: Array, attempt: Attempt) -> Callable[[Any], Any]:
        def at(fraction: Array | float) -> tuple[Array, Array]:
            if isinstance(fraction, float) and fraction in (0, 1):
                t, y = (t1, attempt.y) if fraction else (t0, y0)
            else:
                t, y = t0 + fraction * (t1 - t0), attempt.dense(fraction)
            return self.inside(t), y

        return at

    def _leeway(self, accuracy: Accuracy, gauge: Gauge, step: Array, *ends: Array) -> Leeway:
        tolerances, size = self.tolerances(accuracy, ends[0]), greater(*map(abs, ends))
        allowed = tolerances.rtol * size + tolerances.absolute(gauge.peak) + gauge.floor
        return frozen(Leeway(self.unravel(allowed), step))

    def _guards(self, leeway: Leeway) -> Callable[[Array, Array], Array]:
        return subroutine(lambda t, y: self.system.guards(t, self.unravel(y), self.memory, leeway))

    def judge(
        self,
        accuracy: Accuracy,
        point: Point,
        t0: Array,
        t1: Array,
        attempt: Attempt,
        doubted: Array | bool = True,
        axis: str | None = None,
    ) -> tuple[Callable[[Gauge], Marks], Callable[[], Gauge]]:
        """The step's marks by any gauge, and a function for the gauge to go on with.

        Rounding in the field is looked for only if a `doubted` step fails. `axis` is that of any
        lanes that XLA maps. None of this has a derivative.
        """
        at = self._path(t0, t1, point.y, attempt)
        leg, y0, t0, t1, gauge = frozen((self, point.y, t0, t1, point.gauge))
        y1, error, slope = frozen((attempt.y, attempt.error, attempt.slopes[1]))
        limits = jnp.finfo(t0.dtype)
        brief = t1 - t0 <= float(limits.eps) ** 0.845 * t0 + 1e-13 * leg.system.t1
        surfaces = Surfaces(leg.watched, t0, y0, differentiated=self.differentiated)
        blur = gauge.blur(y1) * random_shares(np.random.default_rng(0), y1)
        sight = look(surfaces, lambda f: frozen(at(f)), blur, brief)

        def stride_between(y0: Array, y1: Array) -> Stride:
            return Stride(y0, y1, error, abs(y1 - y0) + abs(slope), sight.jumped | brief)

        stride = stride_between(y0, y1)
        tolerances = leg.tolerances(accuracy, y0)

        if point.footing is not None:
            tolerances = tolerances._replace(among_events=point.footing.is_among_events(t0))

        def marks(gauge: Gauge) -> Marks:
            error, aim = gauge.weigh(tolerances, stride)
            strict, _ = gauge.weigh(tolerances, stride._replace(rough=jnp.bool_(False)))
            jumps = jnp.asarray(sight.jumped | surfaces.is_opaque, error.dtype)
            # Time cannot place a jump any more closely than a brief step does.
            across = jnp.where(brief, 0, _JUMP_UNDERRATED**2).astype(error.dtype)
            roughness = jnp.where(sight.near, strict, 0)
            found = Marks(error, aim, sight.crowding, roughness, jumps, None)
            return choose(sight.jumped, found.times(across), found)

        def raised() -> tuple[Array, ...]:
            own, again = afresh(gauge), stride_between(*afresh((y0, y1)))
            found = own.with_rounding(tolerances, again, leg.field, t0, attempt.response, brief)
            return found[1:]

        # A switch is cause enough for an error, and must not be taken for rounding.
        doubted |= point.footing is not None  # on a surface, rounding comes and goes
        wanted = doubted & (marks(gauge).error > 1) & (brief | ~sight.crossed)
        return marks, lambda: Gauge(gauge.peak, *_only_if(wanted, raised, gauge[1:], axis))

    def conclude(
        self, accuracy: Accuracy, point: Point, t0: Array, t1: Array, attempt: Attempt
    ) -> Point:
        """The point after a step from `t0` to `t1`, or at the event that it has just passed."""
        path, y0, y1 = self._path(t0, t1, point.y, attempt), point.y, attempt.y
        footing, event, leeway = point.footing, None, None
        if footing is not None:
            leeway = self._leeway(accuracy, point.gauge, t1 - t0, y0, y1)
            (t, y), length = path(1.0), t1 - t0
            guards = self._guards(leeway), frozen(self)._guards(leeway)
            hair = footing.hair(t0, self.system.t1)
            found = land(*guards, path, attempt, length, hair, self.system.t1)
            footing, t1 = footing.after(t1, length, hair, found), t1 - found.ago
            path = _cut_short(path, attempt, found.ago, frozen(length))
            y1 = path(1.0)[1]
            event = Event(self.inside(t1), found.which, (t, self.unravel(y)), leeway)

        def at(fraction: Array | float) -> tuple[Array, PyTree]:
            t, y = path(fraction)
            return t, self.unravel(y)

        early, late = attempt.slopes
        handles = (
            (t0 + (t1 - t0) * (1 / 3), self.unravel(y0 + early * (1 / 3))),
            (t0 + (t1 - t0) * (2 / 3), self.unravel(y1 - late * (1 / 3))),
        )
        gauge = point.gauge.after(*frozen((y0, y1)))
        sizes = Sizes(self.unravel(point.gauge.peak), self.unravel(gauge.blur(frozen(y1))))
        tally = self.system.observe(point.tally, Span(t0, t1, at, self.memory, handles, sizes))

        if self.differentiated:
            y1 = across_jump(self.plain_field, path(0.0), path(1.0))
        parts = (jnp.floor(frozen(t * (1 / (LONGEST_STEP * self.system.t1)))) for t in (t0, t1))
        y1 = point.gauge.unsettled(y0, y1, jnp.not_equal(*parts))
        if not self.system.has_breaks:
            return Point(y1, self.memory, tally, gauge, footing)
        y, memory = self.unravel(y1), self.memory
        if fractions := self.system.recorded_fractions:
            passed = Passed(t0, t1, frozen(accuracy.rtol), sizes.blur, self.differentiated)
            memory = self.system.record(memory, [at(f)[1] for f in fractions], passed)
        if event is not None:
            y, memory = self.system.switch(event, y, memory)
        y, memory = self.system.cross_break(t1, y, memory)
        if leeway is not None:
            y, memory, noise = self.system.settle(t1, y, memory, leeway)
            gauge = gauge.with_noise(ravel_pytree(noise)[0])
        return Point(ravel_pytree(y)[0], memory, tally, gauge, footing)

    def ending(
        self, accuracy: Accuracy, t: Array, point: Point, rate: Array, watch: Watch
    ) -> Ending:
        """Where the run stopped, with `rate` as its last."""
        y, rate, gauge = frozen((point.y, rate, point.gauge))
        tolerances = self.tolerances(accuracy, y)
        moving = lesser(
            tolerances.rtol * gauge.peak, tolerances.motion_share * watch.step * abs(rate)
        )
        shares = gauge.floor / gauge.peak  # rounding in one number spreads to the others
        spread = jnp.max(jnp.where(shares < _MOST_SPREAD, shares, 0)) * gauge.peak
        blur = _ERRORS_ADDED_UP * moving + gauge.blur(y) + spread
        sizes = Sizes(self.unravel(gauge.peak), self.unravel(blur))
        state = self.unravel(point.y), self.unravel(rate), point.memory, point.tally
        return Ending(t, *state, sizes, watch.reason, watch.steps, watch.jumps > 0)


def _cut_short(path: Callable[[Any], Any], attempt: Attempt, by: Array, length: Array) -> Any:
    """The path of a step, ending earlier `by` a time that is next to nothing."""

    def at(fraction: Array | float) -> tuple[Array, Array]:
        t, y = path(fraction)
        if isinstance(fraction, float) and fraction == 0:
            return t, y
        slope = attempt.slope_at(fraction)
        return t - fraction * by, y - (fraction * by / length) * frozen(slope)

    return at


def _only_if(wanted: Array, work: Callable[[], Any], otherwise: Any, axis: str | None) -> Any:
    """Under `vmap` a branch is always taken, unless its condition is the same for all."""
    if axis is None:
        return jax.lax.cond(wanted, work, lambda: otherwise)
    anywhere = jax.lax.psum(wanted * 1, axis) > 0
    return jax.lax.cond(anywhere, lambda: choose(wanted, work(), otherwise), lambda: otherwise)
