"""Ranks uncertain parameters and starts by how much of a metric's variance they cause."""

import warnings
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import xarray as xr

from ..._errors import InputError
from ...engine import on_host
from ...loop import ClosedLoop, Metric, Outcome, checked_metrics
from ...runs._plan import Plan
from ...runs._starts import Box
from ...runs._sweep import Options, Sweep
from ..regions._intervals import checked_confidence
from ._numbers import elements, labelled
from ._sobol import Crossed, Indices, indices

_WORKING_BYTES_PER_RUN = 64


@on_host
def sensitivity(
    loop: ClosedLoop,
    starts: Box,
    *,
    t1: float,
    metrics: Mapping[str, Metric] | None = None,
    confidence: float = 0.95,
    over: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Give each side of a `Box` its Sobol indices for each metric, with their intervals.

    **Arguments:**

    - `loop`, `t1`, `over`, `options`: as for `sweep`.
    - `starts`: a `Box`, whose sides that vary are the factors. Each of its `samples` takes two
      runs, and one more for each factor. The points are Sobol's, whatever its `sampling`.
    - `metrics`: names with metrics. By default, whether the run converged.
    - `confidence`: that of the intervals.

    **Returns:** a dataset. Along `metric` and `factor`: `first_order`, the share of the variance
    that the factor causes alone, and `total`, which adds all its interactions, each with its
    `_low` and `_high`. Along `metric`: `mean`, `deviation` and `missing_share`. If some runs have
    no value, the indices are those of the metric's rank, with such runs last.
    """
    if not isinstance(starts, Box):
        raise InputError(
            f"starts is a {type(starts).__name__}. Give a Box, of ranges or SciPy distributions: "
            "Sobol indices need factors that vary independently."
        )
    if not starts.varied:
        raise InputError(f"Nothing varies in {starts!r}. Give some side a width.")
    metrics = checked_metrics({} if metrics is None else metrics)
    confidence, crossed = checked_confidence(confidence), Crossed(starts)
    plan = Plan(loop, crossed, over)
    sweep = Sweep(plan, t1, labelled(metrics), options)
    sweep.check_fits(besides=_WORKING_BYTES_PER_RUN * plan.count)
    report = sweep.report(0, plan.count)
    measured = {own: values for _, own, values in elements(report, metrics)}
    measured = measured or {"converged": (report["outcome"] == Outcome.CONVERGED).astype(float)}

    shape = (*map(len, plan.over.values()), len(measured))
    values = np.stack([v.reshape(-1, len(crossed)) for v in measured.values()], axis=1)
    values = values.reshape(-1, crossed.samples, len(crossed.factors) + 2)
    found = np.array([_indices(own, confidence) for own in values]).reshape(*shape, 2, 3, -1)
    spread = np.array([_spread(own) for own in values]).reshape(*shape, 3)
    for name, missing in zip(measured, spread[..., 2].reshape(-1, shape[-1]).max(0), strict=True):
        if missing:
            warnings.warn(
                f"{name} has no value in up to {missing:.2%} of the runs, which ended early or "
                "have not settled. Its indices are then those of its rank, with such runs last.",
                stacklevel=3,
            )
    dims = (*plan.over, "metric")
    arrays = {
        f"{order}{end}": ((*dims, "factor"), found[..., k, row, :])
        for k, order in enumerate(Indices._fields)
        for row, end in enumerate(("", "_low", "_high"))
    }
    for k, name in enumerate(("mean", "deviation", "missing_share")):
        arrays[name] = (dims, spread[..., k])
    coordinates = {"metric": list(measured), "factor": list(crossed.factors)}
    attrs = {"kind": "sensitivity", "confidence": confidence}
    attrs |= {"samples": crossed.samples, "runs": plan.count}
    return xr.Dataset(arrays, plan.setting_coordinates() | coordinates, sweep.record() | attrs)


def _indices(values: np.ndarray, confidence: float) -> Indices:
    from scipy.stats import rankdata

    known = np.isfinite(values)
    if not known.any():
        return Indices(*np.full((2, 3, values.shape[1] - 2), np.nan))
    if not known.all():
        values = rankdata(np.where(np.isnan(values), np.inf, values)).reshape(values.shape)
    return indices(values, confidence)


def _spread(values: np.ndarray) -> tuple[float, float, float]:
    """The mean and the deviation of the runs with a value, and the share that have none."""
    known = np.isfinite(values)
    own = values[known].astype(float) if known.any() else np.array([np.nan])
    return own.mean(), own.std(), 1 - known.mean()
