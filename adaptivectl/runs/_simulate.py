"""One run, as a full trajectory."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError, numbers
from ..engine import Accuracy, Execution, interruptibly, is_traced, solve
from ..loop import (
    ClosedLoop,
    Events,
    Metric,
    Outcome,
    Reason,
    Snapshot,
    Trend,
    Trial,
    TrialBatch,
    check_shape,
    checked_metrics,
    loop_revision,
    trial_report,
    with_fewer_stops,
)
from ..results._memory import check_room, sample_bytes
from ..results._names import VERDICT
from ._plan import check_loop, column_for, make_trial

RTOL = 1e-6
_SAVED_POINTS = 1001
_EVENTS_LISTED = 1000
# Of the samples, that the solver holds at its peak.
_COPIES = 2


class Run(eqx.Module):
    """A simulated trajectory. Time is the first axis; samples after an early end are NaN.

    **Attributes:** `t`, `x`, `u` (the input after the actuator), `controller_state`, `signals`,
    `outcome`, `reason`, `settling_time`, `late_trend`, `late_error`, `end_time`, `events` and
    `loop`. `run[name]` gives any state, input or signal by name.
    """

    samples: Snapshot
    outcome: Array
    reason: Array
    settling_time: Array
    late_trend: Array
    late_error: Array
    end_time: Array
    _events: Events | None
    # Split, so that a run can pass through `jax.jit` whatever its loop holds.
    _arrays: PyTree
    _structure: PyTree = eqx.field(static=True)

    t = property(lambda self: self.samples.t)
    x = property(lambda self: self.samples.x)
    u = property(lambda self: self.samples.u)
    controller_state = property(lambda self: self.samples.controller_state)
    signals = property(lambda self: self.samples.signals)

    def __getitem__(self, name: str) -> Array:
        return self.samples[name]

    @property
    def events(self) -> Events:
        """When the run crossed a switch, began or ceased to slide, or was reset."""
        return (Events.none(0, self.end_time) if self._events is None else self._events).listed()

    def _problem(self) -> tuple[Trial, Accuracy, Array]:
        leaves, tree = self._structure
        return tree.unflatten(eqx.combine(self._arrays, leaves))

    @property
    def loop(self) -> ClosedLoop:
        return self._problem()[0].loop

    def measure(self, metrics: Mapping[str, Metric]) -> dict[str, Array]:
        """Each metric of this run, or NaN if it ended early.

        The run is integrated again, so the values do not depend on which times were saved.
        """
        if self.t.ndim > 1:
            return jax.vmap(lambda run: run.measure(metrics))(self)
        trial, accuracy, row = self._problem()
        made_by, trial = loop_revision(trial.revision), trial.measuring(checked_metrics(metrics))
        if loop_revision(trial.revision) != made_by:
            raise InputError(
                "The loop's code, or a value that it reads, was edited after this run, so a "
                "metric would not be of these samples. Simulate again, or undo the edit."
            )
        if is_traced((trial, accuracy, row)):
            report = trial_report(trial.bind(row), accuracy)
        else:
            batch = TrialBatch(trial, row.size, accuracy, Execution())
            report, _ = batch.run(1, lambda first, last: np.asarray(row)[None])
            report = jax.tree.map(lambda values: values[0], report)
        whole = report["reason"] == Reason.NONE
        return {name: jnp.where(whole, report["metrics"][name], jnp.nan) for name in metrics}

    def to_dataset(self) -> Any:
        """The run as an `xarray.Dataset`."""
        from ..results._trajectories import run_dataset  # here, as it loads xarray

        return run_dataset(self)

    def __repr__(self) -> str:
        if is_traced(self.outcome) or self.t.ndim > 1:
            return f"Run(t: {self.t.shape}, x: {self.x.shape}, u: {self.u.shape})"
        outcome, reason = Outcome(int(self.outcome)), Reason(int(self.reason))
        verdict = outcome.name
        if outcome == Outcome.CONVERGED:
            verdict += f", within tolerance from t = {self.settling_time:.4g}"
        elif outcome == Outcome.UNDECIDED:
            trend = Trend(int(self.late_trend)).name.lower()
            verdict += f", with the error {trend} and up to {self.late_error:.4g} in the last tenth"
        else:
            verdict += f" at t = {self.end_time:.4g}: {reason.description}"
        names = self.samples.names
        return (
            f"Run of {self.t.size} samples to t = {self.t[-1]:g}: {verdict}\n"
            f"  states:  {', '.join(names.states)}\n"
            f"  inputs:  {', '.join(names.inputs) or 'none'}\n"
            f"  signals: {', '.join(self.signals)}"
        )


def _start_row(loop: ClosedLoop, x0: Any) -> tuple[list[Any], Any]:
    names = loop.plant.state_names
    if x0 is None or isinstance(x0, Mapping):
        names, x0 = tuple(x0 or {}), list((x0 or {}).values())
    row = (
        jnp.atleast_1d(jnp.asarray(x0, float))
        if is_traced(x0)
        else np.atleast_1d(numbers("x0", x0))
    )
    check_shape("x0", row, (len(names),), why=f"one number for each of {tuple(names)}")
    return [column_for(loop, name) for name in names], row


def _saved_times(ts: Any, t1: Any) -> Any:
    if ts is None:
        return np.linspace(0, 1, _SAVED_POINTS) * t1
    if is_traced((ts, t1)):
        return jnp.asarray(ts, float)
    times = numbers("ts", ts)
    if times.ndim != 1 or not times.size or (np.diff(times) < 0).any():
        raise InputError(f"ts is {ts!r}. Give a list of times in increasing order.")
    if times[0] < 0 or times[-1] > t1 * (1 + 1e-12):
        raise InputError(
            f"ts runs from {times[0]:g} to {times[-1]:g}. Keep it from 0 to t1 = {t1:g}."
        )
    return np.minimum(times, t1)


@eqx.filter_jit
def _solve_row(trial: Trial, accuracy: Accuracy, row: Array, ts: Array, forward: bool) -> Any:
    trial = dataclasses.replace(trial, events_listed=_EVENTS_LISTED)
    report, samples = solve(trial.bind(row), accuracy, ts, forward)
    return report, eqx.tree_at(lambda s: s.t, samples, ts)


def simulate(
    loop: ClosedLoop,
    x0: Any = None,
    *,
    t1: float,
    ts: Any = None,
    tolerance: float | None = None,
    escape: float | None = None,
    rtol: float = RTOL,
    atol: float | None = None,
    solver: diffrax.AbstractSolver | None = None,
    max_steps: int | None = None,
    forward_mode: bool = False,
) -> Run:
    """Run the loop once, on diffrax. It works under `jax.jit`, `jax.vmap` and `jax.grad`.

    **Arguments:**

    - `loop`: the closed loop.
    - `x0`: the plant's start, or a dictionary that sets states of the plant or the controller
      by name. By default, the plant's default start.
    - `t1`: how long the run lasts.
    - `ts`: the times to save. By default, 1001 evenly spaced ones.
    - `tolerance`, `escape`, `rtol`, `atol`, `solver`, `max_steps`: see `Options`.
    - `forward_mode`: allow `jax.jvp` and `jax.jacfwd`, in place of `jax.grad`.

    **Returns:** a `Run`. One that diverges or fails is labelled so, and raises nothing.
    """
    check_loop(loop)
    columns, row = _start_row(loop, x0)
    trial = make_trial(loop, columns, {}, t1=t1, tolerance=tolerance, escape=escape)
    accuracy = Accuracy.checked(rtol, atol, solver, max_steps)
    accuracy.check_attainable(jnp.result_type(float))
    times = len(ts) if np.iterable(ts) and isinstance(ts, Sized) else _SAVED_POINTS
    remedy = "Give fewer in `ts`. Metrics need none, and `stream` takes any number of runs."
    check_room(f"{times:,} saved times", _COPIES * times * sample_bytes(trial), remedy)
    ts = _saved_times(ts, trial.t1)

    stepped = with_fewer_stops(trial, accuracy.rtol)

    def solved(accuracy: Accuracy) -> Any:
        return _solve_row(stepped, accuracy, row, ts, forward_mode)

    report, samples = interruptibly(solved, accuracy)
    leaves, tree = jax.tree.flatten((trial, accuracy, row))
    arrays, rest = eqx.partition(tuple(leaves), eqx.is_array)
    verdict = (report[name] for name in VERDICT)
    return Run(samples, *verdict, report.get("events"), arrays, (rest, tree))  # type: ignore[call-arg]
