"""Finds how large a loop's quantities are, from a few of its runs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..engine import greater, lesser
from ..loop import Interval, Outcome, Reason, Snapshot
from ..loop.measuring._metric import OfSignal
from ._plan import Plan
from ._sweep import Sweep

_RUNS = 48


class Visited(OfSignal):
    """Rows of the signal's first, least, greatest and last values, at the ends of the steps."""

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return None

    def start(self, now: Snapshot) -> PyTree:
        return (self.read(now),) * 4

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        value = self.read(step.at(1.0))
        return tally[0], lesser(value, tally[1]), greater(value, tally[2]), value

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.stack(tally)


def picked_rows(plan: Plan, count: int = _RUNS) -> np.ndarray:
    """`count` rows from all over the plan. A small plan's are repeated."""
    picks = np.linspace(0, plan.count - 1, count).astype(int).tolist()
    return np.concatenate([plan.rows(pick, pick + 1) for pick in picks])


def survey(sweep: Sweep) -> dict[str, Any]:
    """The raw report of a few runs from all over the sweep."""
    rows = picked_rows(sweep.plan, min(_RUNS, sweep.plan.count))
    return sweep.batch.run(len(rows), lambda first, last: rows[first:last])[0]  # type: ignore[no-any-return]


def typical(sizes: np.ndarray) -> np.ndarray:
    """For each column, the median of the sizes that are finite and above zero, or else zero."""
    columns = (column[np.isfinite(column) & (column > 0)] for column in sizes.T)
    return np.array([np.median(column) if column.size else 0.0 for column in columns])


def kept(seen: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """From values with shape (runs, times, ...), the runs not lost, or else the starts."""
    lost = np.isin(outcomes, (Outcome.DIVERGED, Outcome.FAILED))
    return (seen[:, :1] if lost.all() else seen[~lost]).astype(float)


def finished(report: dict[str, Any], t1: Any) -> np.ndarray:
    """Which runs reached `t1`, including those that were then judged to grow without bound."""
    at_end = report["end_time"] >= np.asarray(t1, report["end_time"].dtype)
    return (report["reason"] == Reason.NONE) | ((report["reason"] == Reason.ESCAPED) & at_end)  # type: ignore[no-any-return]
