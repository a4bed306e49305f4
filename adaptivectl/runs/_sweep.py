"""Batches of runs: metric sweeps and regions of attraction."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

import diffrax
import numpy as np
import xarray as xr

from .._errors import InputError, unknown
from ..engine import Accuracy, Batch, Engine, Execution, Precision, Progress, Recipe, on_host
from ..loop import ClosedLoop, Metric, TrialBatch, checked_metrics, describe, loop_revision
from ..results._memory import check_fits, metric_bytes
from ..results._names import coordinate_name
from ..results._results import check_metric_names, settings, variables, versions
from ._plan import Plan
from ._simulate import RTOL


class Options(TypedDict, total=False):
    """The options that every batched verb takes.

    - `tolerance`: the error norm that counts as converged. By default, a thousandth of each
      element's own scale, provided that none is growing or resting away from zero.
    - `escape`: the state norm that counts as diverged, and stops the run. By default a run has
      diverged if it blows up, or ends growing without bound.
    - `rtol`, `atol`: the solver's tolerances. By default 1e-6, and for each number a hundredth of
      `rtol` times the largest that it has been.
    - `solver`: a diffrax solver. By default Verner's sixth-order pair (Tsit5 for sampled loops,
      float32 and diffrax), with stiff runs moved to Rodas5P.
    - `max_steps`: a cap on each run's steps. By default a run goes on while it makes progress.
    - `engine`: "lanes" (the default) is native code where the model allows, and XLA otherwise.
      "native" and "xla" insist on one of those. "diffrax" is the reference.
    - `device`: "cpu" (the default), or "gpu" for all NVIDIA GPUs.
    - `precision`: "float64" (the default) or "float32".
    - `threads`: by default, one for each core.
    - `progress`: called now and then with the number of runs done, and the total.
    """

    tolerance: float | None
    escape: float | None
    rtol: float
    atol: float | None
    solver: diffrax.AbstractSolver | None
    max_steps: int | None
    engine: Engine
    device: str
    precision: Precision
    threads: int | None
    progress: Progress | None


class Sweep:
    """A plan with its metrics and options: checked and ready to run.

    With `wrt`, positions in the plan's rows, `batch` also gives derivatives.
    """

    def __init__(
        self, plan: Plan, t1: float, metrics: Any, options: Options, wrt: tuple[int, ...] = ()
    ) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            if name in ClosedLoop.__dataclass_fields__:
                raise InputError(
                    f"{name} belongs to the loop. Give it as ClosedLoop(..., {name}=...)."
                )
            raise unknown("option", name, Options.__annotations__)
        get: Any = options.get
        self.plan, self.progress = plan, options.get("progress")
        self.trial = plan.trial(metrics, t1=t1, tolerance=get("tolerance"), escape=get("escape"))
        check_metric_names(metrics, [*plan.sizes, *map(coordinate_name, plan.starts.names)])
        self.accuracy = Accuracy.checked(
            get("rtol", RTOL), get("atol"), get("solver"), get("max_steps")
        )
        names = [field.name for field in dataclasses.fields(Execution)]
        self.execution = Execution(**{name: get(name) for name in names if name in options})
        self._max_steps, self._wrt = get("max_steps"), wrt

    @functools.cached_property
    def batch(self) -> Batch:
        """Compiled when first used."""
        return TrialBatch(self.trial, self.plan.width, self.accuracy, self.execution, self._wrt)

    @functools.cached_property
    def recipe(self) -> Recipe | None:
        return None if self.execution.device == "cpu" else self.plan.recipe()

    def record(self) -> dict[str, Any]:
        """The attributes of a result: the loop, the settings, the versions and the path."""
        solver = self.accuracy.solver
        return {
            "kind": "sweep",
            "loop": json.dumps(describe(self.plan.given)),
            "revision": loop_revision(self.trial.revision),
            **self.plan.starts.record(),
            "varied": json.dumps([column.name for column in self.plan.columns]),
            "metrics": json.dumps(describe(self.trial.metrics)),
            **settings(self.trial, self.accuracy),
            "solver": "default" if solver is None else type(solver).__name__,
            **({} if self._max_steps is None else {"max_steps": int(self._max_steps)}),
            "engine": "diffrax" if self.batch.path == "diffrax" else "lanes",
            "path": self.batch.path,
            "path_reason": self.batch.path_reason,
            "stiff_runs": self.batch.stiff_rows,
            "device": self.execution.device,
            "precision": self.execution.precision,
            "versions": versions(),
        }

    def report(self, first: int, last: int) -> dict[str, Any]:
        """The raw report of runs `first` to `last` - 1."""

        def progress(done: int, _: int) -> None:
            if self.progress is not None:
                self.progress(first + done, self.plan.count)

        def rows(begin: int, end: int) -> np.ndarray:
            return self.plan.rows(first + begin, first + end)

        recipe = self.recipe and self.recipe.after(first)
        return self.batch.run(last - first, rows, progress, recipe)[0]

    def check_fits(self, besides: int | None = None) -> None:
        """Refuse a report that does not fit `besides` so many bytes, or else its coordinates."""
        # Scattered starts become coordinates, by way of one copy.
        listed = 16 * self.plan.sizes.get("start", 0) * len(self.plan.starts.names)
        check_fits(self.plan.count, metric_bytes(self.trial), besides=besides or listed)

    def run(self) -> xr.Dataset:
        plan = self.plan
        self.check_fits()
        report = self.report(0, plan.count)
        return xr.Dataset(variables(report, plan.sizes), plan.coordinates(), self.record())


@on_host
def sweep(
    loop: ClosedLoop,
    starts: Any = None,
    *,
    t1: float,
    over: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Run the loop from each start at each combination of parameters, and measure every run.

    **Arguments:**

    - `loop`: the closed loop.
    - `starts`: a `Grid`, `Box` or `Points`, or an array of shape (starts, states). By default,
      the plant's default start.
    - `t1`: how long each run lasts.
    - `over`: values for parameter paths, as in {"controller.eta": [2, 10, 50]}.
    - `metrics`: names with metrics, as in {"effort": ac.metrics.itse("u")}.
    - `options`: see `Options`.

    **Returns:** a dataset with a dimension for each path in `over`, and those of the starts. It
    holds `outcome`, `reason`, `settling_time`, `late_trend`, `late_error`, `end_time`, `steps`
    and each metric. The metrics
    of a run that diverged or failed are NaN.
    """
    plan = Plan(loop, starts, over)
    metrics = checked_metrics({} if metrics is None else metrics)
    return Sweep(plan, t1, metrics, options).run()


def region_of_attraction(
    loop: ClosedLoop,
    starts: Any = None,
    *,
    t1: float,
    over: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Label each start as converged, diverged, undecided or failed. It takes what `sweep` does.

    A sampled map is evidence about the region, not a proof of it.
    """
    return sweep(loop, starts, t1=t1, over=over, metrics=metrics, **options)
