"""Each kind of result, with its summary and its figures."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ..loop import Outcome
from ._requirements import requirement_summary, sensitivity_summary
from ._storage import as_dataset, check_loadable
from ._tables import (
    as_frame,
    by_element,
    kind_of,
    main_variables,
    meanings,
    measures,
    swept_dimensions,
    telling_format,
)


class _Summary(pd.DataFrame):
    """A table that prints every column. By default, pandas hides those past the 80th character."""

    def __repr__(self) -> str:
        formats: Any = {k: telling_format(v) for k, v in self.items() if v.dtype.kind == "f"}
        return self.to_string(max_rows=40, formatters=formats)


def _by_setting(result: xr.Dataset) -> xr.Dataset:
    outcome, kept = result["outcome"], swept_dimensions(result)
    across = [dim for dim in outcome.dims if dim not in kept]
    codes, outcome = meanings(outcome), outcome.drop_attrs(deep=False)
    counts = {name.lower(): (outcome == code).sum(across) for code, name in codes.items()}
    share = counts["converged"] / sum(counts.values())
    columns = {"converged share": share} | counts
    if "flag_meanings" in getattr(result.get("late_trend"), "attrs", {}):
        trends = result["late_trend"].drop_attrs(deep=False).where(outcome == Outcome.UNDECIDED)
        for code, trend in meanings(result["late_trend"]).items():
            if (count := (trends == code).sum(across)).any():
                columns[f"undecided and {trend.lower()}"] = count
    for name, values in measures(result).data_vars.items():
        # A run with no value ranks last. Leaving it out would flatter a loop that fails.
        middle = values.fillna(np.inf).median(across, skipna=False)
        columns[f"median {name}"] = middle.where(middle < np.inf)
        missing = values.isnull().sum(across)
        if name != "settling_time" and missing.any():  # which only a converged run has
            columns[f"without {name}"] = missing
    coordinates = by_element(result).drop_dims(across).coords
    return xr.Dataset({name: column.variable for name, column in columns.items()}, coordinates)


def _attractor_summary(result: xr.Dataset) -> pd.DataFrame:
    """The attractors, then the shares that reach none, under their negative labels."""
    shown: tuple[str, ...] = ("kind", "share", "share_low", "share_high", "period")
    if "lyapunov_exponent" in result and result["lyapunov_exponent"].notnull().any():
        shown += ("lyapunov_exponent",)
    points = result["point"].to_dataset("state")
    parts = [result[[name for name in shown if name in result]].assign(points)]
    for label, kind in enumerate(("unresolved", "diverged", "failed"), start=1):
        rest = xr.Dataset({"share": result[f"{kind}_share"]}).expand_dims(label=[-label])
        parts.append(rest.assign(kind=("label", [kind])))
    order = [*swept_dimensions(result), "label"]
    frame = pd.concat([part.to_dataframe(order) for part in parts])
    frame = frame[frame["share"] > 0]
    return frame.sort_index(level=order[:-1], sort_remaining=False) if order[1:] else frame


def _whole(result: xr.Dataset) -> pd.DataFrame:
    return as_frame(main_variables(result))


def _verdicts(result: xr.Dataset) -> pd.DataFrame:
    return as_frame(by_element(result.drop_dims("t", errors="ignore")))


def _runs(result: xr.Dataset) -> pd.DataFrame:
    if "outcome" not in result or not result["outcome"].ndim:  # a selection from it
        return _whole(result)
    check_loadable(result, copies=2)
    if result.sizes.get("start") == 1 and "start" in result["outcome"].dims:
        alone = result.isel(start=0, drop=True)
        verdict = alone[[name for name in ("outcome", "late_trend") if name in alone]]
        return as_frame(by_element(verdict).merge(measures(alone), compat="override"))
    return as_frame(_by_setting(result))


def _held_out(result: xr.Dataset) -> Any:
    return result["held_out"].transpose("measure", ...).to_pandas().rename_axis(columns=None)  # type: ignore[union-attr]


def _estimates(result: xr.Dataset) -> pd.DataFrame:
    shown = ["value", "standard_error", "low", "high", "determined"]
    return as_frame(result[shown if "value" in result else ["rmse"]])


def _best_rates(result: xr.Dataset) -> pd.DataFrame:
    rates = result["throughput"]
    best = {"best runs a second": rates.max("size"), "at size": rates.idxmax("size").astype(int)}
    return as_frame(xr.Dataset(best).assign(result[["compile_time", "agreement"]]))


def _vector_peaks(result: xr.Dataset) -> pd.DataFrame:
    return abs(result).max("t").to_dataarray("signal").to_dataframe("peak")


def _curves(result: xr.Dataset) -> dict[str, str]:
    several = len(swept_dimensions(result)) > 1
    return {"": "metric_curves"} | ({".map": "region_map"} if several else {})


class Kind(NamedTuple):
    """`figures` names the functions in `plots` that draw it, by the suffixes of their files."""

    summary: Callable[[xr.Dataset], pd.DataFrame] = _whole
    figures: Callable[[xr.Dataset], dict[str, str]] = lambda _: {}


KINDS: dict[str | None, Kind] = {
    "run": Kind(_verdicts, lambda _: {"": "trajectory"}),
    "comparison": Kind(_verdicts, lambda _: {"": "trajectory"}),
    "sweep": Kind(_runs, lambda r: _curves(r) if len(measures(r)) > 1 else {"": "region_map"}),
    "margin": Kind(_runs, _curves),
    "basins": Kind(_attractor_summary, lambda _: {"": "basin_map"}),
    "verification": Kind(requirement_summary, lambda _: {"": "requirements"}),
    "sensitivity": Kind(sensitivity_summary, lambda _: {"": "sobol_indices"}),
    "proof": Kind(figures=lambda _: {"": "proved_region"}),
    "shares": Kind(figures=lambda r: {"": "share_curve"} if r["share"].ndim else {}),
    "tuning": Kind(_held_out, lambda _: {"": "tuning_history"}),
    "trade_off": Kind(figures=lambda _: {"": "trade_off"}),
    "export": Kind(_vector_peaks, lambda _: {"": "trajectory"}),
    "fit": Kind(_estimates, lambda _: {"": "fit_and_residuals"}),
    "bench": Kind(_best_rates, lambda _: {"": "throughput"}),
    **dict.fromkeys(("margins", "nearest_failure", "estimate_check", "trim"), Kind()),
}


def figures_for(result: xr.Dataset) -> dict[str, str]:
    return KINDS.get(kind_of(result), Kind()).figures(result)


def summary(result: Any) -> pd.DataFrame:
    """A result in brief, as a table that prints in a terminal and in Jupyter.

    A map or a sweep gets a row for each combination of swept values: the count of each outcome,
    and the median of each metric over all the runs. One that has no value is counted, and ranks
    last, so the median is NaN unless more than half have one. A comparison gets a row for each
    controller, and basins one for each attractor.
    """
    dataset = as_dataset(result)
    return _Summary(KINDS.get(kind_of(dataset), Kind()).summary(dataset))
