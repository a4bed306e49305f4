"""One trajectory's adaptive integration, as the start, step and result that a lane runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..compiler import as_derivative, sparse, subroutine
from ._gauge import mean_square
from ._leg import Leg, Point, first_point
from ._supervision import Accuracy, Watch
from ._system import Stop, System, afresh, choose, frozen, greater, lesser, typical_size
from .methods._methods import Attempt, Method, from_diffrax
from .methods._rosenbrock import Rosenbrock, slopes_in
from .methods._verner import VERNER

# Most runs end sooner than this, and are spared the test for stiffness.
_STEPS_UNEXAMINED = 1000

# Steps held back by stability, in excess of what the elapsed share of the run allows, after
# which the implicit method is cheaper. Its cost grows faster with the number of states, so
# beyond the third figure each step counts for less.
_STIFF_STEPS_FREE = 200
_STIFF_STEPS_FOR_WHOLE_RUN = 2000
_STIFF_STATES = 8
# A step that accuracy set counts against them, or a long run would add up a few stray ones.
_FREE_STEP_CREDIT = 0.25


class _Position(NamedTuple):
    """The part of a lane that has derivatives."""

    t: Array
    point: Point
    rate: Array


class _Lane(NamedTuple):
    position: _Position
    tangents: _Position | None
    tangent_peaks: Any
    stiff_steps: Array
    watch: Watch


class LaneResult(NamedTuple):
    """An implicit lane's `ending` is its last Jacobian and step, or zeros if it ended early."""

    report: PyTree
    derivatives: PyTree
    too_stiff: Array
    ending: tuple[Array, Array] | None = None


class Lanes(eqx.Module):
    """The iteration that integrates each row's system.

    With `wrt`, the derivatives of every step with respect to those columns of the row are
    carried along and held to the same tolerances as the state. If no solver is given, a row that
    turns out stiff ends early, to be run again by lanes that are `implicit`. Their rows end
    with one more number, the longest step.
    """

    system: System
    accuracy: Accuracy
    wrt: tuple[int, ...] = eqx.field(static=True)
    implicit: bool = eqx.field(static=True)
    # The name of the axis along which XLA maps lanes, so that it can skip what none needs.
    axis: str | None = eqx.field(static=True, default=None)

    @property
    def method(self) -> Method:
        if self.implicit:
            return Rosenbrock()
        solver: Any = self.accuracy.solver
        # More stages gain nothing where breaks set the step, and Verner's large coefficients
        # cancel too many digits for float32, and magnify ripples.
        holds = eqx.filter_eval_shape(_initial, self.system)[1] is not None
        smooth = not holds and not self.system.is_rough
        if solver is None and smooth and self.system.t1.dtype == jnp.float64:
            return VERNER
        return from_diffrax(solver or diffrax.Tsit5())

    @property
    def sizes(self) -> tuple[int, int]:
        """How many numbers are integrated, and how many are held between breaks."""
        shapes = eqx.filter_eval_shape(_initial, self.system)
        integrated, held = (sum(leaf.size for leaf in jax.tree.leaves(part)) for part in shapes)
        return integrated, held

    def start(self, row: Array) -> _Lane:
        def begin(row: Array, _: None) -> _Position:
            system = self._bound(row)
            point, unravel = first_point(system)
            t = jnp.zeros_like(system.t1)
            rate = Leg.starting_at(system, unravel, t, point.memory).field(t, point.y)
            return _Position(t, point, rate)

        position, tangents = self._differentiate(begin, row, None, None)
        t, point, rate = position
        system = self._bound(row)
        reason = system.check(self._unravel(point.y), point.tally)
        finite = jnp.isfinite(point.y).all() & jnp.isfinite(rate).all()
        reason = jnp.where((reason == 0) & ~finite, jnp.int32(Stop.NAN), reason)

        # The least time in which a number changes by its own size, if that is short.
        pace = jnp.where(point.y == 0, 0, abs(rate) / abs(point.y)) * system.t1
        step = system.t1 / lesser(greater(mean_square(pace) ** 0.5, 1e3), 1e6)
        peaks = None if tangents is None else jnp.zeros_like(tangents.point.y)
        watch = Watch.start(reason, step, has_guards=self.system.has_guards)
        return _Lane(position, tangents, peaks, t, watch)

    def step(self, row: Array, lane: _Lane) -> _Lane:
        def advance(row: Array, position: _Position) -> tuple[_Position, Array, Any]:
            t, point, rate = position
            if not self.system.has_breaks:
                t = jax.lax.stop_gradient(t)  # only a break can move with a parameter
            leg = self._leg(row, t, point)
            field = subroutine(leg.field)
            if self.system.has_breaks:
                rate = field(t, point.y)
            step = lane.watch.length
            step = lesser(step, frozen(row[-1])) if self.implicit else step
            t_next = lesser(t + step, leg.end)
            attempt = self.method.attempt(field, t, t_next - t, point.y, rate)
            marks, next_gauge = leg.judge(
                self.accuracy, point, t, t_next, attempt, lane.watch.missed, self.axis
            )
            found, point = (
                marks(point.gauge),
                leg.conclude(self.accuracy, point, t, t_next, attempt),
            )
            stiff_steps = self._stiff_steps(lane, leg.system.t1, t_next - t, attempt)
            judged = point.marked(found), stiff_steps, next_gauge()
            return _Position(point.time(t_next), point, attempt.rate), attempt.error, judged

        old, system = lane.position, self._bound(row)
        (new, _, judged), pushed = self._differentiate(advance, row, old, lane.tangents)
        marks, stiff_steps, gauge = judged
        tangents = peaks = None
        if lane.tangents is not None:
            tangents, drift, _ = pushed
            size = greater(abs(lane.tangents.point.y), abs(tangents.point.y))
            peaks = greater(size, lane.tangent_peaks)
            # A derivative is per relative change, so its state's size is one for it too.
            tolerances = self._leg(row, old.t, old.point).tolerances(self.accuracy, old.point.y)
            absolute = tolerances.absolute(greater(peaks, new.point.gauge.peak))
            allowed = tolerances.rtol * size + absolute + old.point.gauge.floor
            drift = jax.vmap(mean_square)(drift / allowed).max()
            marks = marks._replace(
                error=jnp.maximum(marks.error, drift), aim=jnp.maximum(marks.aim, drift)
            )

        tried, accepted = new.t - old.t, lane.watch.accepts(marks)
        position, tangents, peaks = choose(accepted, (new, tangents, peaks), lane[:3])
        # Only a step that failed can raise the gauge's floor. That takes many registers, so it is
        # chosen last, once the stages' rates are done with.
        kept = new.point.gauge if self.system.has_guards else old.point.gauge
        gauge = choose(~accepted, gauge, kept)._replace(peak=position.point.gauge.peak)
        position = position._replace(point=position.point._replace(gauge=gauge))
        verdict = system.check(self._unravel(new.point.y), position.point.tally)
        watch = lane.watch.after_step(
            self.accuracy,
            t=position.t,
            t1=system.t1,
            tried=tried,
            marks=marks,
            order=self.method.error_order,
            verdict=jnp.where(accepted, verdict, 0),
            has_breaks=self.system.has_breaks,
        )
        return _Lane(position, tangents, peaks, stiff_steps, watch)

    def _stiff_steps(self, lane: _Lane, t1: Array, tried: Array, attempt: Attempt) -> Array:
        if attempt.stiffness is None:
            return lane.stiff_steps
        t1, tried, y, stiffness = frozen((t1, tried, attempt.y, attempt.stiffness))
        old = lane.position.point

        def count() -> Array:
            # In units of each number's own motion, so that no choice of units hides a fast mode.
            y0 = afresh(old.y)
            unit = abs(y - y0) + old.gauge.blur(y0)
            fast, limit = jax.vmap(mean_square)(stiffness * (1 / unit))
            weight = jnp.where(fast > limit, 1, -_FREE_STEP_CREDIT).astype(y.dtype)
            weight *= min(1.0, _STIFF_STATES / y.size) ** 2
            allowed = tried * (_STIFF_STEPS_FOR_WHOLE_RUN / t1)
            return greater(lane.stiff_steps + weight - allowed, 0.0)

        examined = lane.watch.steps >= _STEPS_UNEXAMINED
        return jax.lax.cond(examined, count, lambda: lane.stiff_steps)

    def done(self, row: Array, lane: _Lane) -> Array:
        arrived = lane.position.t >= self._bound(row).t1
        return arrived | (lane.watch.reason != 0) | self._too_stiff(lane)

    def result(self, row: Array, lane: _Lane) -> LaneResult:
        def report(row: Array, position: _Position) -> PyTree:
            t, point, rate = position
            leg = self._leg(row, t, point)
            return leg.system.report(leg.ending(self.accuracy, t, point, rate, lane.watch))

        values, derivatives = self._differentiate(report, row, lane.position, lane.tangents)
        if self.wrt:
            scale = self._scale(row)
            derivatives = jax.tree.map(
                lambda d: jnp.moveaxis(d, 0, -1) / scale if d.dtype == scale.dtype else None,
                derivatives,
            )
        if not self.implicit:
            return LaneResult(values, derivatives, self._too_stiff(lane))
        t, point, _ = lane.position
        ending = slopes_in(self._leg(row, t, point).field, t, point.y)[1], lane.watch.step
        ending = jax.tree.map(lambda v: jnp.where(lane.watch.reason == 0, v, 0), ending)
        return LaneResult(values, derivatives, self._too_stiff(lane), ending)

    def _too_stiff(self, lane: _Lane) -> Array:
        if self.implicit or self.accuracy.solver is not None:
            return jnp.bool_(False)
        return lane.stiff_steps > _STIFF_STEPS_FREE

    def _unravel(self, y: Array) -> PyTree:
        shapes, _ = eqx.filter_eval_shape(_initial, self.system)
        return ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))[1](y)

    def _bound(self, row: Array) -> System:
        return self.system.bind(row[:-1] if self.implicit else row)

    def _leg(self, row: Array, t: Array, point: Point) -> Leg:
        leg = Leg.starting_at(self._bound(row), self._unravel, t, point.memory)
        return leg._replace(differentiated=bool(self.wrt))

    def _scale(self, row: Array) -> Array:
        """Derivatives are taken per relative change, so that their tolerance has no units."""
        return typical_size(jnp.stack([row[column] for column in self.wrt]))

    def _differentiate(
        self, function: Callable[[Array, Any], Any], row: Array, position: Any, tangents: Any
    ) -> tuple[Any, Any]:
        if not self.wrt:
            return function(row, position), None
        columns = jnp.arange(row.size) == jnp.array(self.wrt)[:, None]
        seeds = sparse(jnp.where(columns, self._scale(row)[:, None], 0))
        push = functools.partial(jax.jvp, function, (row, position))
        return jax.vmap(push, out_axes=(None, 0))((seeds, jax.tree.map(as_derivative, tangents)))


@eqx.filter_jit  # so that the many calls for its shapes trace it once
def _initial(system: System) -> tuple[PyTree, PyTree]:
    return system.initial()
