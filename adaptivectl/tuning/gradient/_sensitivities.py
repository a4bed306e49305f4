"""Each run's metrics with their derivatives, by forward sensitivities or by reverse mode."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import diffrax
import jax
import numpy as np
from jaxtyping import Float

from ..._errors import InputError, unknown
from ...engine import Batch, Progress, Rows, Watched, postponed, timing_leaves
from ...loop import Metric, Reason, Trial, parameter
from ...runs._plan import Plan
from ...runs._sweep import Options, Sweep
from ._reverse import in_diffrax, in_lanes, obstacle_to_lanes, stacked

Mode = Literal["auto", "forward", "reverse"]

# Forward sensitivities cost one more copy of the state for each number, in code and in time.
_MOST_FORWARD = 32


class Measured(NamedTuple):
    """What runs gave. The metrics of one that ended early cover the part that was run."""

    values: Float[np.ndarray, "runs metrics"]
    slopes: Float[np.ndarray, "runs metrics numbers"]
    outcome: np.ndarray
    reason: np.ndarray
    steps: np.ndarray
    may_have_jumped: np.ndarray

    @property
    def lost(self) -> np.ndarray:
        """Which runs ended early, or gave a value or a derivative that is not finite."""
        finite = np.isfinite(self.values).all(1) & np.isfinite(self.slopes).all((1, 2))
        return (self.reason != Reason.NONE) | ~finite

    def why_lost(self) -> str:
        """The cause of the first loss, in words."""
        run = np.flatnonzero(self.lost)[0]
        reason = Reason(self.reason[run])
        if reason == Reason.NONE and not np.isfinite(self.values[run]).all():
            return "a metric has no value, as a settling time has none until the run settles"
        if reason in (Reason.NONE, Reason.NAN):
            return "the model or its derivative gave NaN; check its roots, norms and divisions"
        return reason.description


def checked_metric(label: str, metric: Any) -> Metric:
    if not isinstance(metric, Metric):
        raise InputError(
            f"{label} is {metric!r}. Give a metric, such as ac.metrics.itse('u'), or "
            "ac.metrics.integral(function) for your own function of a snapshot."
        )
    return metric


def _route(mode: Mode, count: int, sweep: Sweep) -> tuple[Mode, bool]:
    """The mode, and whether it runs in lanes."""
    if mode not in get_args(Mode):
        raise unknown("mode", mode, get_args(Mode))
    engine, solver = sweep.execution.engine, sweep.accuracy.solver
    explicit = solver is None or isinstance(solver, diffrax.AbstractERK)
    if mode == "forward" and engine == "diffrax":
        raise InputError(
            "mode is 'forward', which engine='diffrax' cannot run. Leave one of them unset."
        )
    few = count <= _MOST_FORWARD and explicit and engine != "diffrax"
    if mode == "forward" or (mode == "auto" and few):
        return "forward", True
    obstacle = obstacle_to_lanes(sweep)
    if obstacle is None or engine in ("lanes", "diffrax"):
        return "reverse", obstacle is None
    if mode == "auto":
        return "forward", True
    raise InputError(
        f"mode is 'reverse', which engine={engine!r} cannot run with {obstacle}. "
        "Leave one of them unset."
    )


class Sensitivities:
    """Runs rows of a plan, with derivatives with respect to the `positions` in each row.

    **Attributes:** `mode`, "forward" or "reverse"; `sweep`, the checked settings.
    """

    def __init__(
        self,
        plan: Plan,
        t1: float,
        metrics: Mapping[str, Metric],
        positions: np.ndarray,
        mode: Mode,
        options: Options,
    ) -> None:
        self._wrt = tuple(positions.tolist())
        if not self._wrt:
            raise InputError("wrt covers only empty arrays. Name at least one number.")
        self._names = tuple(metrics)
        self.sweep = Sweep(plan, t1, metrics, options, self._wrt)
        self.mode, self._in_lanes = _route(mode, len(self._wrt), self.sweep)
        # diffrax unties breaks by itself.
        timed = list(self._wrt) if self._in_lanes else []
        self._timing = np.flatnonzero(_timing_columns(self.sweep.trial)[timed])

    def _refuse_jumps(self, may_have_jumped: np.ndarray, rows: Rows) -> None:
        sweep = self.sweep
        watched = Watched.if_suspect(sweep.trial, sweep.plan.width, self._wrt)
        if watched is None or not (watched.suspects.breaks or may_have_jumped.any()):
            return
        batch = Batch(watched, sweep.plan.width, sweep.accuracy, sweep.execution)
        count = len(may_have_jumped)
        watched.refuse_jumps(batch.run(count, rows)[0], sweep.plan.count)

    def run(
        self, count: int, rows: Rows, progress: Progress | None = None, *, screen: bool = False
    ) -> Measured:
        """With `screen`, raise `InputError` if a run has a jump that its derivative misses."""
        measured = self._measure(count, rows, progress)
        if screen:
            self._refuse_jumps(measured.may_have_jumped, rows)
        if self._timing.size:  # where breaks coincide, only an untied run shows each one's effect
            columns = np.array(self._wrt)[self._timing]

            def untied(first: int, last: int) -> np.ndarray:
                block = rows(first, last).astype(self.sweep.execution.precision)
                block[:, columns] = postponed(block[:, columns], self.sweep.trial.t1)
                return block

            later = self._measure(count, untied, None)
            slopes = np.where(
                (later.reason == measured.reason)[:, None, None], later.slopes, np.nan
            )
            measured.slopes[..., self._timing] = slopes[..., self._timing]
        return measured

    def _measure(self, count: int, rows: Rows, progress: Progress | None) -> Measured:
        reverse = functools.partial(
            in_lanes if self._in_lanes else in_diffrax, self.sweep, self._wrt
        )
        run = self.sweep.batch.run if self.mode == "forward" else reverse
        report, derivatives = run(count, rows, progress)
        values = stacked(report["metrics"], self._names, (count,), np)
        slopes = [derivatives["metrics"][name].reshape(count, -1) for name in self._names]
        verdicts = (report[name] for name in ("outcome", "reason", "steps", "may_have_jumped"))
        return Measured(values.astype(float), np.stack(slopes, 1).astype(float), *verdicts)


def _timing_columns(trial: Trial) -> np.ndarray:
    """For each number in a row, whether the time of a break depends on it."""
    marks = timing_leaves(trial).loop
    if not any(jax.tree.leaves(marks)):
        return np.zeros(sum(column.size for column in trial.columns), bool)
    spread = jax.tree.map(
        lambda leaf, mark: np.full(np.shape(leaf), float(mark)), trial.loop, marks
    )
    flags = [c.kind == "parameter" and np.any(parameter(spread, c.name)) for c in trial.columns]
    return np.repeat(flags, [column.size for column in trial.columns])
