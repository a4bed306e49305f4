"""One trajectory's adaptive integration, as the start, step and result that a lane runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..compiler import as_derivative, sparse, subroutine
from ._methods import Method, from_diffrax
from ._rosenbrock import Rosenbrock
from ._supervision import Accuracy, Watch
from ._system import (
    Ending,
    Leg,
    Point,
    Reason,
    System,
    choose,
    first_point,
    greater,
    lesser,
    typical_size,
)
from ._verner import VERNER

# A PI controller: unlike a plain I controller it does not keep overshooting the stability
# limit, where a settled loop spends most of its run. Gains are divided by the error order.
_SAFETY = 0.93
_GAIN_ON_ERROR = 0.9
_GAIN_ON_LAST_ERROR = 0.25
_LOG2_SHRINK, _LOG2_GROW = -2.5, 3.0
# A far smaller error, as in the first few steps, says nothing about the trend.
_LOG2_LEAST_LAST_ERROR = -10.0

# Most runs end sooner than this, and are spared the test for stiffness.
_STEPS_UNEXAMINED = 1000

# Steps held back by stability, in excess of what the elapsed share of the run allows, after
# which the implicit method is cheaper. Its cost grows faster with the number of states, so
# beyond the third figure each step counts for less.
_STIFF_STEPS_FREE = 200
_STIFF_STEPS_FOR_WHOLE_RUN = 2000
_STIFF_STATES = 8


class _Position(NamedTuple):
    """The part of a lane that has derivatives."""

    t: Array
    point: Point
    rate: Array


class _Lane(NamedTuple):
    position: _Position
    tangents: _Position | None
    step: Array
    log_error: Array
    stiff_steps: Array
    watch: Watch


class LaneResult(NamedTuple):
    report: PyTree
    derivatives: PyTree
    too_stiff: Array


class Lanes(eqx.Module):
    """The iteration that integrates each row's system.

    With `wrt`, the derivatives of every step with respect to those columns of the row are
    carried along and held to the same tolerances as the state. If no solver is given, a row that
    turns out stiff ends early, to be run again by lanes that are `implicit`.
    """

    system: System
    accuracy: Accuracy
    wrt: tuple[int, ...] = eqx.field(static=True)
    implicit: bool = eqx.field(static=True)

    @property
    def method(self) -> Method:
        if self.implicit:
            return Rosenbrock()
        solver: Any = self.accuracy.solver
        # More stages gain nothing where samples set the step, and Verner's large coefficients
        # cancel too many digits for float32.
        sampled = eqx.filter_eval_shape(_initial, self.system)[1] is not None
        if solver is None and not sampled and self.system.t1.dtype == jnp.float64:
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
            system = self.system.bind(row)
            point, unravel = first_point(system)
            t = jnp.zeros_like(system.t1)
            rate = Leg.starting_at(system, unravel, t, point.memory).field(t, point.y)
            return _Position(t, point, rate)

        position, tangents = self._differentiate(begin, row, None, None)
        t, point, rate = position
        system = self.system.bind(row)
        reason = system.check(self._unravel(point.y), point.tally)
        finite = jnp.isfinite(point.y).all() & jnp.isfinite(rate).all()
        reason = jnp.where((reason == 0) & ~finite, jnp.int32(Reason.NAN), reason)

        size, speed = (self.accuracy.mean_square(v, point.y, point.y) for v in (point.y, rate))
        step = jnp.sqrt(greater(size, 1e4) / speed)  # the time to change by its own size
        step = jnp.clip(step, 1e-12 * system.t1, 1e-3 * system.t1)
        return _Lane(position, tangents, step, t, t, Watch.start(reason, t.dtype))

    def step(self, row: Array, lane: _Lane) -> _Lane:
        def advance(row: Array, position: _Position) -> tuple[_Position, Array, Array]:
            t, point, rate = position
            if not self.system.has_breaks:
                t = jax.lax.stop_gradient(t)  # only a break can move with a parameter
            leg = Leg.starting_at(self.system.bind(row), self._unravel, t, point.memory)
            field = subroutine(leg.field)
            if self.system.has_breaks:
                rate = field(t, point.y)
            t_next = lesser(t + lane.step, leg.end)
            attempt = self.method.attempt(field, t, t_next - t, point.y, rate)
            point = leg.conclude(point, t, t_next, attempt.y, attempt.dense, (rate, attempt.rate))
            rate = rate if self.system.has_breaks else attempt.rate
            return _Position(t_next, point, rate), attempt.error, attempt.stiff

        old = lane.position
        (new, error, stiff), tangents = self._differentiate(advance, row, old, lane.tangents)
        error = self.accuracy.mean_square(error, old.point.y, new.point.y)
        if lane.tangents is not None:
            tangents, drift, _ = tangents
            drift = jax.vmap(self.accuracy.mean_square)(
                drift, lane.tangents.point.y, tangents.point.y
            )
            error = jnp.maximum(error, drift.max())

        system, tried, accepted = self.system.bind(row), new.t - old.t, error <= 1
        position, tangents = choose(accepted, (new, tangents), (old, lane.tangents))
        step, log_error = self._next_step(lane, tried, error)
        verdict = system.check(self._unravel(new.point.y), position.point.tally)
        verdict = jnp.where(accepted, verdict, 0)
        watch, step = lane.watch.after_step(
            self.accuracy, t=position.t, t1=system.t1, error=error, next_step=step, verdict=verdict
        )

        def count_stiff() -> Array:
            weight = jnp.where(stiff, min(1.0, _STIFF_STATES / old.rate.size) ** 2, 0)
            allowed = tried * (_STIFF_STEPS_FOR_WHOLE_RUN / system.t1)
            return greater(lane.stiff_steps + weight - allowed, 0.0)

        examined = lane.watch.steps >= _STEPS_UNEXAMINED
        stiff_steps = jax.lax.cond(examined, count_stiff, lambda: lane.stiff_steps)
        return _Lane(position, tangents, step, log_error, stiff_steps, watch)

    def done(self, row: Array, lane: _Lane) -> Array:
        arrived = lane.position.t >= self.system.bind(row).t1
        return arrived | (lane.watch.reason != 0) | self._too_stiff(lane)

    def result(self, row: Array, lane: _Lane) -> LaneResult:
        def report(row: Array, position: _Position) -> PyTree:
            t, (y, memory, tally), _ = position
            ending = Ending(t, self._unravel(y), memory, tally, lane.watch.reason, lane.watch.steps)
            return self.system.bind(row).report(ending)

        values, derivatives = self._differentiate(report, row, lane.position, lane.tangents)
        if self.wrt:
            scale = self._scale(row)
            derivatives = jax.tree.map(
                lambda d: jnp.moveaxis(d, 0, -1) / scale if d.dtype == scale.dtype else None,
                derivatives,
            )
        return LaneResult(values, derivatives, self._too_stiff(lane))

    def _too_stiff(self, lane: _Lane) -> Array:
        if self.implicit or self.accuracy.solver is not None:
            return jnp.bool_(False)
        return lane.stiff_steps > _STIFF_STEPS_FREE

    def _unravel(self, y: Array) -> PyTree:
        shapes, _ = eqx.filter_eval_shape(_initial, self.system)
        return ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))[1](y)

    def _next_step(self, lane: _Lane, tried: Array, error: Array) -> tuple[Array, Array]:
        accepted = error <= 1
        log_error = _rough_log2(greater(1e-12, error))  # NaN gives a large number
        per_order = 0.5 / self.method.error_order  # a half, because the error is squared
        exponent = jnp.where(
            accepted,
            (_GAIN_ON_LAST_ERROR * lane.log_error - _GAIN_ON_ERROR * log_error) * per_order,
            -log_error * per_order,
        )
        exponent = lesser(greater(exponent, _LOG2_SHRINK), _LOG2_GROW)
        # Rounding in time can lengthen a tiny step, and must not undo its shrinking.
        step = _SAFETY * lesser(tried, lane.step) * _rough_exp2(exponent)
        if self.system.has_breaks:
            # A step cut short by a break says little about the next one.
            cut_short = accepted & (tried < 0.99 * lane.step)
            step = jnp.where(cut_short, greater(step, lane.step), step)
        return step, jnp.where(accepted, greater(log_error, _LOG2_LEAST_LAST_ERROR), lane.log_error)

    def _scale(self, row: Array) -> Array:
        """Derivatives are taken per relative change, so that their tolerance has no units."""
        values = jnp.stack([row[column] for column in self.wrt])
        return jnp.where(values == 0, 1, typical_size(values))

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


def _float_format(x: Array) -> tuple[int, float, Any]:
    """How many bits come before the mantissa, a number whose mantissa is the exponent's bias in
    fixed point, and the unsigned type of the same size.
    """
    limits = jnp.finfo(x.dtype)
    leading = limits.bits - limits.nmant
    return leading, 2.0**leading + limits.maxexp - 1, jnp.dtype(f"uint{limits.bits}")


def _rough_log2(x: Array) -> Array:
    """Read in fixed point, a float is a piecewise linear logarithm: enough for a step size."""
    leading, offset, unsigned = _float_format(x)
    exponent = np.array(2**leading, x.dtype).view(unsigned)
    return ((x.view(unsigned) >> leading) | exponent).view(x.dtype) - offset


def _rough_exp2(x: Array) -> Array:
    leading, offset, unsigned = _float_format(x)
    return ((x + offset).view(unsigned) << leading).view(x.dtype)
