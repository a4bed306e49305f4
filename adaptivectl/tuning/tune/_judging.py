"""Compares a loop before and after tuning, by plain sweeps with no stand-in metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..._errors import InputError
from ...loop import ClosedLoop, Metric, Outcome, Reason, Snapshot
from ...loop.metrics import norm, steady_error
from ...runs._plan import Plan
from ...runs._starts import Box, Sampled, Starts
from ...runs._survey import Visited
from ...runs._sweep import Options, Sweep
from ..gradient._paths import plan_for
from ..gradient._sensitivities import checked_metric, stacked
from ._goal import Goal
from ._robustness import ROWS, Plants

_LEAST_SAMPLES, _LEAST_REGION_SAMPLES = 256, 4096
# Of the way that a state has to go. One that ends where it began goes by its farthest swing.
_AROUND_ONE_START, _ENDS_WHERE_IT_BEGAN = 0.1, 0.01
_OWN_ROWS = ("cost", "cost of finished runs", "final error", "converged", "lost", "loop")


def _plant_state(now: Snapshot) -> Any:
    return now.x


class Judge:
    """The rows of a before-and-after table: the cost, each limit, and any further `metrics`."""

    def __init__(
        self, goal: Goal, metrics: Any, t1: float, options: Options, wrt: Sequence[str] = ()
    ) -> None:
        if not isinstance(metrics, Mapping | None):
            raise InputError(f"metrics is {metrics!r}. Give a dictionary from names to metrics.")
        self._goal, self._t1, self._options, self._wrt = goal, t1, options, wrt
        self._metrics: dict[str, Metric] = {}
        if isinstance(goal.cost, Metric):
            self._metrics["cost"] = goal.cost
        margins = [ROWS[name] for name in goal.margins]
        limited = [(name, metric) for name, (metric, _) in goal.limits.items()]
        for name, metric in (*limited, *(metrics or {}).items()):
            if not isinstance(name, str) or name in (*_OWN_ROWS, *margins, *self._metrics):
                raise InputError(f"The name {name!r} is taken in the table. Give it another.")
            self._metrics[name] = checked_metric(f"metrics[{name!r}]", metric)
        self._metrics["final error"] = steady_error(norm("error"))
        self._labelled = {repr(name): metric for name, metric in self._metrics.items()}

    def unseen(self, loop: ClosedLoop, starts: Starts, seed: int) -> Starts:
        """New starts from the same shape, from the box around those given, or near a lone one."""
        least = _LEAST_REGION_SAMPLES if self._goal.is_region else _LEAST_SAMPLES
        samples = max(len(starts), least)
        if isinstance(starts, Sampled):
            return starts.redrawn(samples, starts.seed + seed + 1)
        corners = starts.extremes()
        low, high = corners.min(0), corners.max(0)
        bounds = dict(zip(starts.names, zip(low, high, strict=True), strict=True))
        if (low == high).all():
            bounds |= {k: v for k, v in self._around(loop, starts).items() if k in bounds}
        # A noise seed is a whole number, so it cannot be drawn from a box.
        bounds.pop("hardware.seed", None)
        # Users draw their own starts with small seeds, which would give the very same points.
        return Box(bounds, samples=samples, seed=seed + 2**30) if bounds else starts

    def _around(self, loop: ClosedLoop, start: Starts) -> dict[str, tuple[float, float]]:
        """Bounds for each of the plant's states, from the run that it makes."""
        report = self._report(loop, start)
        first, low, high, last = report["metrics"]["visited"][0].astype(float)
        if report["reason"][0] != Reason.NONE:  # the run shows no sizes
            aim = 0.0 if loop.target is None else np.asarray(loop.target)
            low = high = last = first if loop.reference is not None else aim + 0 * first
        way, swing = abs(last - first), high - low
        width = _AROUND_ONE_START * np.where(way > _ENDS_WHERE_IT_BEGAN * swing, way, swing)
        # Zero may be a floor, as of a level or a speed, unless the run itself goes past it.
        least = np.where((first >= 0) & (low >= 0), 0, -np.inf)
        most = np.where((first <= 0) & (high <= 0), 0, np.inf)
        bounds = np.clip([first - width, first + width], least, most).T
        return dict(zip(loop.plant.state_names, bounds.tolist(), strict=True))

    def _report(self, loop: ClosedLoop, starts: Starts) -> dict[str, Any]:
        plan, metrics = (
            Plan(loop, starts, None),
            self._labelled | {"visited": Visited(_plant_state)},
        )
        batch = Sweep(plan, self._t1, metrics, self._options).batch
        return batch.run(plan.count, plan.rows)[0]  # type: ignore[no-any-return]

    def measure(self, loop: ClosedLoop, starts: Starts) -> dict[str, float]:
        report, goal = self._report(loop, starts), self._goal
        finished = report["reason"] == Reason.NONE
        values = stacked(report["metrics"], self._labelled, finished.shape, np).T
        columns = dict(zip(self._metrics, values, strict=True))
        if "cost" in columns:
            finished &= np.isfinite(columns["cost"])

        rows = {}
        for name, column in columns.items():
            kept = np.where(np.isnan(column), np.inf, column)[finished]
            if not kept.size:
                rows[name] = np.inf
            elif name in goal.limits:
                rows[name] = kept.max() if finished.all() or goal.is_region else np.inf
            else:
                rows[name] = (kept[goal.worst(kept)] if name == "cost" else kept).mean()
        if "cost" in rows:
            cost = rows.pop("cost")
            rows = {"cost": cost if finished.all() else np.inf, _OWN_ROWS[1]: cost} | rows
        if goal.margins:  # with the search's own columns, so that nothing is compiled again
            plan = plan_for(loop, starts, self._wrt)[0]
            rows |= Plants(plan, self._t1, np.zeros(0, int)).worst(list(goal.margins))
        converged = np.mean(report["outcome"] == Outcome.CONVERGED)
        return rows | {"converged": converged, "lost": np.mean(~finished)}

    def table(self, pair: Sequence[Mapping[str, float]]) -> xr.Dataset:
        """From the measures before and after. `converged` and `lost` are shares of the starts."""
        rows = {name: ("loop", [float(side[name]) for side in pair]) for name in pair[0]}
        table = xr.Dataset(rows, {"loop": ["before", "after"]})
        for name, (kind, bound) in self._goal.thresholds.items():
            table[name].attrs[kind] = bound
        return table if table["lost"].any() else table.drop_vars(_OWN_ROWS[1], errors="ignore")
