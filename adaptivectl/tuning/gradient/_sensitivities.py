"""Each run's metrics with their derivatives, by forward sensitivities or by reverse mode."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, get_args

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..._errors import InputError, unknown
from ...engine import (
    Accuracy,
    Batch,
    Progress,
    Rows,
    Watched,
    full_precision,
    interruptibly,
    postponed,
    timing_leaves,
)
from ...loop import Metric, Reason, Trial, parameter, trial_report
from ...runs._plan import Plan
from ...runs._sweep import Options, Sweep

Mode = Literal["auto", "forward", "reverse"]

# Forward sensitivities cost one more copy of the state for each number, in code and in time.
_MOST_FORWARD = 32
_ROWS_PER_GPU_CALL = 256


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


def _route(mode: Mode, count: int, options: Options) -> Mode:
    if mode not in get_args(Mode):
        raise unknown("mode", mode, get_args(Mode))
    engine, solver = options.get("engine", "lanes"), options.get("solver")
    explicit = solver is None or isinstance(solver, diffrax.AbstractERK)
    if mode == "auto":
        few = count <= _MOST_FORWARD and explicit
        forward = few if engine == "lanes" else engine != "diffrax"
        return "forward" if forward else "reverse"
    if engine in (("diffrax",) if mode == "forward" else ("native", "xla")):
        raise InputError(
            f"mode is {mode!r}, which engine={engine!r} cannot run. Leave one of them unset."
        )
    return mode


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
        self.mode = _route(mode, len(self._wrt), options)
        self._names = tuple(metrics)
        forward = self._wrt if self.mode == "forward" else ()
        self.sweep = Sweep(plan, t1, metrics, options, forward)
        self._timing = np.flatnonzero(_timing_columns(self.sweep.trial)[list(forward)])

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
        run = self.sweep.batch.run if self.mode == "forward" else self._reverse
        report, derivatives = run(count, rows, progress)
        values = stacked(report["metrics"], self._names, (count,), np)
        slopes = [derivatives["metrics"][name].reshape(count, -1) for name in self._names]
        verdicts = (report[name] for name in ("outcome", "reason", "steps", "may_have_jumped"))
        return Measured(values.astype(float), np.stack(slopes, 1).astype(float), *verdicts)

    def _reverse(self, count: int, rows: Rows, progress: Progress | None) -> tuple[Any, Any]:
        """Each run is differentiated alone, so that one which diverges cannot touch another."""
        execution = self.sweep.execution
        self.sweep.accuracy.check_attainable(execution.precision)
        device = execution.devices("the derivatives are taken in reverse mode")[0]
        size = 1 if execution.device == "cpu" else _ROWS_PER_GPU_CALL

        def cast(leaf: Any) -> Any:
            return np.asarray(leaf, execution.precision) if eqx.is_inexact_array(leaf) else leaf

        trial, accuracy = jax.tree.map(cast, (self.sweep.trial, self.sweep.accuracy))

        def piece(accuracy: Accuracy, first: int) -> PyTree:
            block = cast(rows(first, min(first + size, count)))
            padded: Any = np.resize(block, (size, block.shape[1]))
            with (
                jax.enable_x64(execution.precision == "float64"),
                jax.default_device(device),
                full_precision(execution.device),
            ):
                results = _pull_back(trial, accuracy, padded, self._wrt)
            return jax.tree.map(lambda values: np.asarray(values)[: len(block)], results)

        def whole(accuracy: Accuracy) -> list[PyTree]:
            pieces = [piece(accuracy, 0)]  # compiles, before the threads could each do so
            with ThreadPoolExecutor(execution.thread_count) as pool:
                for result in pool.map(
                    functools.partial(piece, accuracy), range(size, count, size)
                ):
                    pieces.append(result)
                    if np.asarray(accuracy.halt).any():
                        break
                    if progress is not None:
                        progress(min(len(pieces) * size, count), count)
            return pieces

        pieces = interruptibly(whole, accuracy, device)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)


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


def stacked(metrics: Mapping[str, Any], names: Any, runs: tuple[int, ...], xp: Any) -> Any:
    """The named metrics along a last axis, refused unless each is one number for each run."""
    for name in names:
        if metrics[name].size != np.prod(runs):
            raise InputError(
                f"{name} has shape {metrics[name].shape[len(runs) :]}, and must be one number. "
                "Name one element of the signal, or wrap it in ac.metrics.norm."
            )
    return xp.stack([metrics[name].reshape(runs) for name in names], -1)


@eqx.filter_jit
def _pull_back(trial: Trial, accuracy: Accuracy, rows: Array, wrt: tuple[int, ...]) -> PyTree:
    names, positions = tuple(trial.metrics), np.array(wrt)

    def measure(row: Array, numbers: Array) -> tuple[Array, PyTree]:
        system = trial.bind(row.at[positions].set(numbers))
        report = trial_report(system, accuracy, screened=True)
        return stacked(report["metrics"], names, (), jnp), report

    def one(row: Array) -> PyTree:
        _, pull, report = jax.vjp(functools.partial(measure, row), row[positions], has_aux=True)
        (slopes,) = jax.lax.map(pull, jnp.eye(len(names), dtype=row.dtype))
        return report, {"metrics": dict(zip(names, slopes, strict=True))}

    return jax.lax.map(one, rows) if len(rows) == 1 else jax.vmap(one)(rows)
