"""Runs a trial a second time, for metrics that need from the start what only its end shows."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ...engine import Accuracy, Batch, Ending, Execution, Progress, Recipe, Rows, frozen, solve
from ..measuring._step_metrics import Timed
from ..revisions._revision import snapshot_shapes
from ._long_tables import with_fewer_stops
from ._reason import Reason
from ._trial import Trial


class _Repeatable(Trial):
    """Its rows end with its metrics' hindsight, and its report has that of this pass."""

    @classmethod
    def of(cls, trial: Trial) -> Self:
        return cls(**{f.name: getattr(trial, f.name) for f in dataclasses.fields(trial)})

    def bind(self, row: Array) -> Self:
        blank = jax.tree.map(lambda v: jnp.zeros_like(row, shape=v.shape), _hindsight_shapes(self))
        flat, unravel = ravel_pytree(blank)
        return _knowing(super().bind(row[: row.size - flat.size]), unravel(row[-flat.size :]))

    def report(self, ending: Ending) -> dict[str, Any]:
        found = {name: m.hindsight(ending.tally.metrics[name]) for name, m in self.metrics.items()}
        return super().report(ending) | {"hindsight": jax.lax.stop_gradient(found)}


def _knowing(trial: Any, hindsight: dict[str, PyTree]) -> Any:
    metrics = {name: m.with_hindsight(hindsight[name]) for name, m in trial.metrics.items()}
    return dataclasses.replace(trial, metrics=metrics)


def _hindsight_shapes(trial: Trial) -> dict[str, PyTree]:
    parts = jax.tree.leaves(trial.metrics, is_leaf=lambda part: isinstance(part, Timed))
    if not any(isinstance(part, Timed) for part in parts):  # which spares the rest a trace
        return {}
    now = snapshot_shapes(trial.loop, trial.revision)
    now = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, trial.t1.dtype), now)
    return eqx.filter_eval_shape(_first_hindsight, trial.metrics, now)


@eqx.filter_jit
def _first_hindsight(metrics: Any, now: Any) -> dict[str, PyTree]:
    return {name: metric.hindsight(metric.start(now)) for name, metric in metrics.items()}


def needs_hindsight(trial: Trial) -> bool:
    return bool(jax.tree.leaves(_hindsight_shapes(trial)))


def trial_report(trial: Trial, accuracy: Accuracy, **options: Any) -> dict[str, Any]:
    """The report of a bound trial, from `solve`. A first pass has no derivative, and needs none."""
    if needs_hindsight(trial):
        first, fixed = frozen((_Repeatable.of(trial), accuracy))
        trial = _knowing(trial, solve(first, fixed, None).report["hindsight"])
    return solve(trial, accuracy, None, **options).report  # type: ignore[no-any-return]


class TrialBatch(Batch):
    """A batch of trials, in which the runs that call for it are repeated."""

    def __init__(
        self,
        trial: Trial,
        columns: int,
        accuracy: Accuracy,
        execution: Execution,
        wrt: tuple[int, ...] = (),
    ) -> None:
        self._extra = sum(shape.size for shape in jax.tree.leaves(_hindsight_shapes(trial)))
        trial = with_fewer_stops(trial, accuracy.rtol)
        system = _Repeatable.of(trial) if self._extra else trial
        super().__init__(system, columns + self._extra, accuracy, execution, wrt)

    def run(
        self, count: int, rows: Rows, progress: Progress | None = None, recipe: Recipe | None = None
    ) -> tuple[PyTree, PyTree]:
        if not self._extra:
            return super().run(count, rows, progress, recipe)

        def blind(first: int, last: int) -> np.ndarray:
            return np.pad(rows(first, last), ((0, 0), (0, self._extra)), constant_values=np.nan)

        results = super().run(count, blind, progress)
        found = np.hstack([v.reshape(count, -1) for v in jax.tree.leaves(results[0]["hindsight"])])
        again = np.flatnonzero(~np.isnan(found).all(1) & (results[0]["reason"] == Reason.NONE))

        def informed(first: int, last: int) -> np.ndarray:
            picks = again[first:last]
            return np.hstack([rows(picks[0], picks[-1] + 1)[picks - picks[0]], found[picks]])

        if again.size:
            repeated = super().run(again.size, informed)
            for whole, part in zip(*map(jax.tree.leaves, (results, repeated)), strict=True):
                whole[again] = part
        del results[0]["hindsight"]
        return results
