"""The reference engine: `diffeqsolve`, taught about breaks, memory and tallies."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ._guard import Guarded
from ._supervision import Accuracy, Watch
from ._switches import refusing_jumps
from ._system import Ending, Leg, Point, Reason, System, choose, first_point, greater, lesser
from ._ties import timing_leaves, untied

_CHECKPOINTS = 128


class Solved(NamedTuple):
    report: PyTree
    samples: PyTree


@eqx.filter_jit
def solve(
    system: System,
    accuracy: Accuracy,
    ts: Array | None,
    forward: bool = False,
    *,
    screened: bool = False,
) -> Solved:
    """Integrate one system, and sample it at `ts`. Samples after an early end are NaN.

    Derivatives are right in reverse mode or, with `forward`, in forward mode. Differentiating
    a run that crosses a jump is an error, unless the caller has `screened` it with `Watched`.
    """
    return _differentiable_solve(system, accuracy, ts, forward=forward, screened=screened)


@eqx.filter_custom_jvp
def _differentiable_solve(
    system: System, accuracy: Accuracy, ts: Array | None, *, forward: bool, screened: bool
) -> Solved:
    return _solve(system, accuracy, ts, forward)


@_differentiable_solve.def_jvp
def _(primals: Any, tangents: Any, *, forward: bool, screened: bool) -> Any:
    system, accuracy, ts = primals
    if not screened:
        system = refusing_jumps(
            system, tangents[0], lambda s: _solve(s, accuracy, None, False).report
        )

    def pushed(system: System, *tangents: PyTree) -> Any:
        def guarded(system: System, accuracy: Accuracy, ts: Array | None) -> Solved:
            return _solve(Guarded.along(system, tangents[0]), accuracy, ts, forward)

        return eqx.filter_jvp(guarded, (system, accuracy, ts), tangents)

    timing, others = eqx.partition(tangents[0], timing_leaves(system))
    solved, change = pushed(system, others, *tangents[1:])
    if jax.tree.leaves(timing):
        unmoved = jax.tree.map(lambda _: None, tangents[1:])
        parts = change, pushed(untied(system, timing), timing, *unmoved)[1]
        change = jax.tree.map(_sum, *parts, is_leaf=lambda tangent: tangent is None)
    return solved, change


def _sum(first: Array | None, second: Array | None) -> Array | None:
    return second if first is None else first if second is None else first + second


def _solve(system: System, accuracy: Accuracy, ts: Array | None, forward: bool) -> Solved:
    point, unravel = first_point(system)
    # Tallies are left out of the saved points: they are wanted only at the end.
    saves = {"end": diffrax.SubSaveAt(t1=True)}
    if ts is not None:
        saves["ts"] = diffrax.SubSaveAt(ts=ts, fn=lambda t, p, _: p._replace(tally=None))
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=_CHECKPOINTS)
    numbers = jax.lax.stop_gradient(dataclasses.replace(accuracy, solver=None))
    solution: Any = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, p, _: p),  # unused: `_Stepper` makes a term for each leg
        _Stepper(_inner_solver(accuracy, forward), unravel),
        t0=jnp.zeros_like(system.t1),
        t1=system.t1,
        dt0=None,
        y0=point,
        args=system,
        saveat=diffrax.SaveAt(subs=saves, controller_state=True),
        stepsize_controller=_Controller(accuracy=numbers, unravel=unravel),  # type: ignore[call-arg]
        adjoint=diffrax.ForwardMode() if forward else adjoint,
        max_steps=None,
        throw=False,
    )
    t, (y, memory, tally) = jax.tree.map(lambda v: v[0], (solution.ts["end"], solution.ys["end"]))
    watch = solution.controller_state.watch
    report = system.report(Ending(t, unravel(y), memory, tally, watch.reason, watch.steps))
    if ts is None:
        return Solved(report, None)

    def sample(at: Array, saved: Point) -> PyTree:
        # Unreached slots hold infinity, which must not reach the model or its gradient.
        reached = jnp.isfinite(saved.y).all() & (at <= t)
        y, memory, _ = choose(reached, saved, point._replace(tally=None))
        values = system.sample(at, unravel(y), memory)
        return jax.tree.map(lambda v: jnp.where(reached | (at == 0), v, jnp.nan), values)

    return Solved(report, jax.vmap(sample)(ts, solution.ys["ts"]))


def _inner_solver(accuracy: Accuracy, forward: bool) -> diffrax.AbstractSolver:
    solver: Any = accuracy.solver or diffrax.Tsit5()
    if isinstance(solver, diffrax.AbstractImplicitSolver):
        # diffrax hands its tolerances to the root finder only of a solver that is not wrapped.
        pid = diffrax.PIDController(accuracy.rtol, accuracy.atol)
        unset = diffrax.Kvaerno3().root_finder.rtol
        names = [n for n in ("rtol", "atol", "norm") if getattr(solver.root_finder, n) is unset]
        solver = eqx.tree_at(
            lambda s: [getattr(s.root_finder, name) for name in names],
            solver,
            [getattr(pid, name) for name in names],
        )
    if forward and isinstance(solver, diffrax.AbstractRungeKutta):
        solver = eqx.tree_at(lambda s: s.scan_kind, solver, "lax", is_leaf=lambda v: v is None)
    return solver


def _term(leg: Leg) -> diffrax.ODETerm:
    return diffrax.ODETerm(lambda t, y, _: leg.field(jnp.asarray(t), y))


class _Interpolation(diffrax.AbstractLocalInterpolation):
    t0: Any  # type: ignore[misc]
    t1: Any  # type: ignore[misc]
    inner: diffrax.AbstractLocalInterpolation
    memory: PyTree
    end: Point

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Point:
        # A saved time that is on a break, to rounding, shows what holds from the break on.
        crossed = t0 >= self.t1 * (1 - 4 * jnp.finfo(self.t1.dtype).eps)
        memory = choose(crossed, self.end.memory, self.memory)
        return Point(self.inner.evaluate(t0), memory, self.end.tally)


class _Stepper(diffrax.AbstractAdaptiveSolver):
    """Steps a `Point` with any diffrax solver. The system arrives as `args`."""

    solver: diffrax.AbstractSolver
    unravel: Callable[[Array], PyTree] = eqx.field(static=True)

    term_structure = diffrax.AbstractTerm

    @property
    def interpolation_cls(self) -> Any:  # type: ignore[override]
        def interpolate(*, t0: Any, t1: Any, info: Any, memory: Any, end: Any) -> _Interpolation:
            inner = self.solver.interpolation_cls(t0=t0, t1=t1, **info)
            return _Interpolation(t0, t1, inner, memory, end)

        return interpolate

    def order(self, terms: Any) -> Any:
        return self.solver.order(terms)

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return Leg.starting_at(args, self.unravel, t0, y0.memory).field(t0, y0.y)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        leg = Leg.starting_at(args, self.unravel, t0, y0.memory)
        return self.solver.init(_term(leg), t0, t1, y0.y, None)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        leg = Leg.starting_at(args, self.unravel, t0, y0.memory)
        y1, error, info, solver_state, result = self.solver.step(
            _term(leg), t0, t1, y0.y, None, solver_state, args.has_breaks
        )
        local = self.solver.interpolation_cls(t0=t0, t1=t1, **info)
        end = leg.conclude(y0, t0, t1, y1, lambda f: local.evaluate(t0 + f * (t1 - t0)))
        dense_info = {"info": info, "memory": y0.memory, "end": end}
        return end, error, dense_info, solver_state, result


class _Control(NamedTuple):
    pid: Any
    step: Array
    watch: Watch


class _Controller(diffrax.AbstractAdaptiveStepSizeController):
    """diffrax's step-size control, made to land on breaks and to stop when the watch says so."""

    accuracy: Accuracy
    unravel: Callable[[Array], PyTree] = eqx.field(static=True)

    @property
    def _pid(self) -> Any:
        return diffrax.PIDController(self.accuracy.rtol, self.accuracy.atol, pcoeff=0.3, icoeff=0.5)

    rtol = property(lambda self: self._pid.rtol)
    atol = property(lambda self: self._pid.atol)
    norm = property(lambda self: self._pid.norm)

    def wrap(self, direction: Any) -> "_Controller":
        return self

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Any,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> Any:
        step = 1e-6 * jax.lax.stop_gradient(t1)
        _, pid = self._pid.init(terms, t0, t1, y0.y, step, args, func, error_order)
        watch = Watch.start(args.check(self.unravel(y0.y), y0.tally), t0.dtype)
        return self._step_end(args, t0, step, y0), _Control(pid, step, watch)

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: Any,
        y1_candidate: Any,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: Any,
    ) -> Any:
        pid, last_step, watch = controller_state
        tried, before, after, error = jax.lax.stop_gradient(
            (t1 - t0, y0.y, y1_candidate.y, y_error)
        )
        horizon = jax.lax.stop_gradient(args.t1)
        keep, _, step, _, pid, _ = self._pid.adapt_step_size(
            jnp.zeros_like(tried), tried, before, after, None, error, error_order, pid
        )
        step = jnp.where(keep, step - tried, step)
        step = jnp.where(jnp.isnan(step), 0.2 * tried, step)
        step = jnp.where(keep, greater(step, last_step), step)

        running = watch.reason == Reason.NONE
        keep = keep & running
        t, point = choose(keep, (t1, y1_candidate), (t0, y0))
        updated, step = watch.after_step(
            self.accuracy,
            t=jax.lax.stop_gradient(t),
            t1=horizon,
            error=self.accuracy.mean_square(error, before, after),
            next_step=step,
            verdict=args.check(self.unravel(point.y), point.tally),
        )
        watch = choose(running, updated, watch)
        results: Any = diffrax.RESULTS
        result = results.where(watch.reason == 0, results.successful, results.event_occurred)
        t_next = self._step_end(args, t, step, point)
        return keep, t, t_next, False, _Control(pid, step, watch), result

    def _step_end(self, system: System, t: Array, step: Array, point: Point) -> Array:
        return lesser(t + step, Leg.starting_at(system, self.unravel, t, point.memory).end)
