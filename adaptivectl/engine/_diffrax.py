"""The reference engine: `diffeqsolve`, taught about breaks, memory and tallies."""

import dataclasses
import functools
from collections.abc import Callable
from operator import mul
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..compiler import without_rings
from ._gauge import resolution
from ._leg import Leg, Point, first_point
from ._supervision import Accuracy, Watch
from ._system import Stop, System, choose, frozen, greater, lesser
from .derivatives._crossing import derivative_of
from .derivatives._guard import Guarded
from .derivatives._reverse_only import reverse_only
from .derivatives._switches import refusing_jumps
from .derivatives._ties import timing_leaves, untied
from .methods._growth import growing_pace
from .methods._methods import Attempt, slopes_of

_CHECKPOINTS = 128
# The reference engine aims at a smaller share of the tolerances than lanes do.
_STRICTNESS = 1.6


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
    a run with a jump that they would miss is an error, unless the caller has `screened` it with
    `Watched`.
    """
    if forward:
        return _pushed((system, accuracy, ts), screened=screened)
    return _pulled(reverse_only((system, accuracy, ts)), screened=screened)


def _differentiable(problem: Any, chosen: Any, *, forward: bool, screened: bool) -> Solved:
    """The solve, with right derivatives for the leaves whose entry in `chosen` is not None."""
    system, accuracy, ts = problem
    if not screened:
        system = refusing_jumps(system, chosen, lambda s: _solve(s, frozen(accuracy), None).report)
    timing, others = eqx.partition(chosen, timing_leaves(system))

    def along(system: System, chosen: Any, ts: Array | None) -> Solved:
        live = jax.tree.map(lambda v, entry: frozen(v) if entry is None else v, system, chosen)
        return _solve(Guarded.along(live, chosen), accuracy, ts, forward)

    solved = along(system, others, ts)
    if not jax.tree.leaves(timing):
        return solved
    later = along(untied(system, timing), timing, frozen(ts))
    return jax.tree.map(
        lambda a, b: a + derivative_of(b) if eqx.is_inexact_array(a) else a, solved, later
    )


@eqx.filter_custom_jvp
def _pushed(problem: Any, *, screened: bool) -> Solved:
    system, accuracy, ts = problem
    return _solve(system, accuracy, ts, forward=True)


@_pushed.def_jvp
def _(primals: Any, tangents: Any, *, screened: bool) -> Any:
    options: Any = {"chosen": tangents[0][0], "forward": True, "screened": screened}
    return eqx.filter_jvp(functools.partial(_differentiable, **options), primals, tangents)


# Reverse mode has a rule of its own, since `vmap` cannot map the tangents of a checkpointed loop.
@eqx.filter_custom_vjp
def _pulled(problem: Any, *, screened: bool) -> Solved:
    return _solve(*problem)


@_pulled.def_fwd
def _(perturbed: Any, problem: Any, *, screened: bool) -> Any:
    live, rest = eqx.partition(problem, perturbed)

    def solve(live: Any) -> Any:
        whole = eqx.combine(live, rest)
        solved = _differentiable(whole, frozen(live[0]), forward=False, screened=screened)
        return eqx.partition(solved, eqx.is_inexact_array)

    real, pull, whole = jax.vjp(solve, live, has_aux=True)
    return eqx.combine(real, whole), (pull, real)


@_pulled.def_bwd
def _(residuals: Any, cotangents: Any, perturbed: Any, problem: Any, *, screened: bool) -> Any:
    def filled(value: Any, cotangent: Any) -> Any:
        return value if value is None else jnp.zeros_like(value) if cotangent is None else cotangent

    pull, real = residuals
    return pull(jax.tree.map(filled, real, cotangents, is_leaf=lambda v: v is None))[0]


def _solve(system: System, accuracy: Accuracy, ts: Array | None, forward: bool = False) -> Solved:
    point, unravel = first_point(system)
    # Tallies are left out of the saved points: they are wanted only at the end.
    saves = {"end": diffrax.SubSaveAt(t1=True)}
    if ts is not None:
        saves["ts"] = diffrax.SubSaveAt(ts=ts, fn=lambda t, p, _: without_rings(p[:2]))
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=_CHECKPOINTS)
    numbers = jax.lax.stop_gradient(dataclasses.replace(accuracy, solver=None))
    solution: Any = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, p, _: p),  # unused: `_Stepper` makes a term for each leg
        _Stepper(_inner_solver(accuracy, forward), numbers, unravel),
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
    t, last = jax.tree.map(lambda v: v[0], (solution.ts["end"], solution.ys["end"]))
    leg = Leg.starting_at(system, unravel, t, last.memory)
    rate = frozen(leg).field(*frozen((t, last.y)))
    report = system.report(leg.ending(numbers, t, last, rate, solution.controller_state))
    if ts is None:
        return Solved(report, None)

    def sample(at: Array, saved: tuple[Array, PyTree]) -> PyTree:
        # Unreached slots hold infinity, which must not reach the model or its gradient.
        reached = jnp.isfinite(saved[0]).all() & (at <= t)
        y, memory = choose(reached, saved, without_rings(point[:2]))
        values = system.sample(at, unravel(y), memory)
        return jax.tree.map(lambda v: jnp.where(reached | (at == 0), v, jnp.nan), values)

    return Solved(report, jax.vmap(sample)(ts, solution.ys["ts"]))


def _inner_solver(accuracy: Accuracy, forward: bool) -> diffrax.AbstractSolver:
    solver: Any = accuracy.solver or diffrax.Tsit5()
    if forward and isinstance(solver, diffrax.AbstractRungeKutta):
        solver = eqx.tree_at(lambda s: s.scan_kind, solver, "lax", is_leaf=lambda v: v is None)
    return solver


def _with_tolerances(solver: Any, rtol: Array, point: Point) -> Any:
    """diffrax hands tolerances to the root finder only of a solver that is not wrapped."""
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    y, gauge = frozen((point.y, point.gauge))
    given = {"rtol": rtol, "atol": gauge.blur(y) + 0.01 * rtol * abs(y), "norm": _Controller.norm}
    unset = diffrax.Kvaerno3().root_finder.rtol
    names = [name for name in given if getattr(solver.root_finder, name) is unset]
    return eqx.tree_at(
        lambda s: [getattr(s.root_finder, name) for name in names],
        solver,
        [given[name] for name in names],
    )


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
        return self.end._replace(y=self.inner.evaluate(t0), memory=memory)


class _Stepper(diffrax.AbstractAdaptiveSolver):
    """Steps a `Point` with any diffrax solver. The system arrives as `args`."""

    solver: diffrax.AbstractSolver
    accuracy: Accuracy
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
        solver = _with_tolerances(self.solver, self.accuracy.rtol, y0)
        return solver.init(_term(leg), t0, t1, y0.y, None)

    @eqx.filter_jit  # diffrax would trace it three times
    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        leg = Leg.starting_at(args, self.unravel, t0, y0.memory)
        leg = leg._replace(differentiated=isinstance(args, Guarded))
        solver = _with_tolerances(self.solver, self.accuracy.rtol, y0)
        y1, error, info, solver_state, result = solver.step(
            _term(leg), t0, t1, y0.y, None, solver_state, args.has_breaks
        )
        local = self.solver.interpolation_cls(t0=t0, t1=t1, **info)

        def dense(fraction: Any) -> Any:
            return local.evaluate(t0 + fraction * (t1 - t0))

        slopes, response = slopes_of(dense, y0.y, y1), functools.partial(mul, frozen(t1 - t0))
        attempt = Attempt(y1, error, None, dense, slopes, response, None)
        # Nothing outlasts a rejected step here, so a raised floor must serve this very one.
        marks, next_gauge = leg.judge(self.accuracy, y0, t0, t1, attempt)
        gauge = next_gauge()
        judged = marks(gauge)
        if isinstance(solver, diffrax.AbstractImplicitSolver):
            jacobian = jax.jacfwd(frozen(leg).field, 1)(*frozen((t0, y0.y)))
            crowding = growing_pace(jacobian, frozen(args.t1), jnp) * frozen(t1 - t0)
            judged = judged._replace(crowding=greater(crowding, judged.crowding))
            # `response` overstates an implicit step's, so doubt could feed on itself.
            gauge = gauge._replace(doubt=lesser(gauge.doubt, resolution(y1.dtype) * gauge.peak))
        end = leg.conclude(self.accuracy, y0._replace(gauge=gauge), t0, t1, attempt)
        dense_info = {"info": info, "memory": y0.memory, "end": end}
        return (
            end,
            end.marked(judged.times(_STRICTNESS**2)),
            dense_info,
            solver_state,
            result,
        )


class _Controller(diffrax.AbstractAdaptiveStepSizeController):
    """The watch, as diffrax's step-size control. A step's `y_error` holds its `Marks`."""

    accuracy: Accuracy
    unravel: Callable[[Array], PyTree] = eqx.field(static=True)

    rtol = atol = property(lambda self: self.accuracy.rtol)
    norm = staticmethod(diffrax.PIDController.norm)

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
        reason = args.check(self.unravel(y0.y), y0.tally)
        watch = Watch.start(reason, step, has_guards=args.has_guards)
        return self._step_end(args, t0, step, y0), watch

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
        watch, marks = controller_state, frozen(y_error)
        running = watch.reason == Stop.NONE
        keep = watch.accepts(marks) & running
        t, point = choose(keep, (y1_candidate.time(t1), y1_candidate), (t0, y0))
        updated = watch.after_step(
            self.accuracy,
            t=frozen(t),
            t1=frozen(args.t1),
            tried=frozen(t1 - t0),
            marks=marks,
            order=error_order,
            verdict=args.check(self.unravel(point.y), point.tally),
            has_breaks=args.has_breaks,
        )
        watch = choose(running, updated, watch)
        results: Any = diffrax.RESULTS
        result = results.where(watch.reason == 0, results.successful, results.event_occurred)
        return keep, t, self._step_end(args, t, watch.length, point), False, watch, result

    def _step_end(self, system: System, t: Array, step: Array, point: Point) -> Array:
        return lesser(t + step, Leg.starting_at(system, self.unravel, t, point.memory).end)
