"""Results as tables: a summary to read, and every number as CSV."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from ..loop import Outcome
from ._names import ELEMENT_AXIS, is_path
from ._storage import as_dataset, check_loadable, write_atomically

_COPIES_AS_TEXT = 8
_MAIN = ("outcome", "cost")
_BOOKKEEPING = ("outcome", "reason", "end_time", "steps")

Kind = Literal["trajectory", "runs", "basins", "margins", "tuning", "bench", "other"]


class _Summary(pd.DataFrame):
    """A table that prints every column. By default, pandas hides those past the 80th character."""

    def __repr__(self) -> str:
        formats: Any = {k: telling_format(v) for k, v in self.items() if v.dtype.kind == "f"}
        return self.to_string(max_rows=40, formatters=formats)


def telling_format(values: Any, noise: float = 1e-7, least: int = 4) -> Callable[[float], str]:
    """The `least` digits, or more for values close together far from zero, as 300 K +- 1 mK.

    Those that differ by less than the share `noise` are not told apart.
    """
    finite = np.asarray(values, float)[np.isfinite(values)]
    size, spread = abs(finite).max(initial=0), np.ptp(finite) if finite.size else 0
    digits = int(np.log10(size / spread)) + 2 if spread > noise * size else 0
    return f"{{:.{max(digits, least)}g}}".format


def swept_dimensions(result: xr.Dataset) -> list[str]:
    """The dimensions of a batched result that are parameter paths, as opposed to starts."""
    dims = map(str, result["outcome"].dims)
    return list(filter(is_path, dims))


def kind_of(result: xr.Dataset) -> Kind:
    """What a result is. It never goes by a name that a user's state or metric could have."""
    outcome = result.data_vars.get("outcome")
    if "t" in result.dims and any("role" in v.attrs for v in result.data_vars.values()):
        return "trajectory"
    if outcome is None:
        marks: dict[str, Kind] = {"held_out": "tuning", "throughput": "bench", "margin": "margins"}
        return next((kind for name, kind in marks.items() if name in result.data_vars), "other")
    is_basins = "attractor" in result.data_vars and "label" in set(result.dims) - set(outcome.dims)
    return "basins" if is_basins else "runs"


def by_element(result: xr.Dataset) -> xr.Dataset:
    """The result with each vector, such as error, split into error[0], error[1] and so on."""
    for name, variable in dict(result.variables).items():
        inner = [dim for dim in variable.dims if ELEMENT_AXIS.fullmatch(str(dim))]
        if inner and name not in inner:
            parts = {
                f"{name}{list(index)}": variable.isel(dict(zip(inner, index, strict=True)))
                for index in np.ndindex(*(variable.sizes[dim] for dim in inner))
            }
            assign = xr.Dataset.assign_coords if name in result.coords else xr.Dataset.assign
            result = assign(result.drop_vars([name]), parts)
    return result


def measures(result: xr.Dataset) -> xr.Dataset:
    """The settling time and each metric of a batched result, one number a run."""
    split, dims = by_element(result), result["outcome"].dims
    numeric = [n for n, v in split.data_vars.items() if v.dims == dims and v.dtype.kind == "f"]
    own = {"late_error"} if getattr(split.get("late_error"), "attrs", None) else set()  # no metric
    return split[[name for name in numeric if name not in {*_BOOKKEEPING, *own}]]


def meanings(variable: xr.DataArray) -> dict[int, str]:
    """The name of each code in a variable such as `outcome`."""
    codes = np.ravel(variable.attrs["flag_values"]).tolist()
    return dict(zip(codes, variable.attrs["flag_meanings"].split(), strict=True))


def _frame(result: xr.Dataset) -> pd.DataFrame:
    """A row for each point of the dimensions, with names in place of codes."""
    unused = "_".join(["run", *map(str, result.variables)])
    frame = (result if result.dims else result.expand_dims(unused)).to_dataframe()
    frame = frame[[*(name for name in result.coords if name in frame), *result.data_vars]]
    frame = frame if result.dims else frame.rename_axis(None)
    for name, variable in result.data_vars.items():
        if "flag_meanings" in variable.attrs:
            frame[name] = frame[name].map(meanings(variable))
    return frame


def _batch_summary(result: xr.Dataset) -> xr.Dataset:
    outcome, kept = result["outcome"], swept_dimensions(result)
    across = [dim for dim in outcome.dims if dim not in kept]
    codes, outcome = meanings(outcome), outcome.drop_attrs(deep=False)
    counts = {name.lower(): (outcome == code).sum(across) for code, name in codes.items()}
    share = counts["converged"] / sum(counts.values())
    columns = {"converged share": share} | counts
    if "flag_meanings" in getattr(result.get("late_trend"), "attrs", {}):
        trends = result["late_trend"].where(outcome == Outcome.UNDECIDED)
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
    shown = ("kind", "share", "share_low", "share_high", "period")
    points = result["point"].to_dataset("state")
    parts = [result[[name for name in shown if name in result]].assign(points)]
    for label, kind in enumerate(("unresolved", "diverged", "failed"), start=1):
        rest = xr.Dataset({"share": result[f"{kind}_share"]}).expand_dims(label=[-label])
        parts.append(rest.assign(kind=("label", [kind])))
    order = [*swept_dimensions(result), "label"]
    frame = pd.concat([part.to_dataframe(order) for part in parts])
    frame = frame[frame["share"] > 0]
    return frame.sort_index(level=order[:-1], sort_remaining=False) if order[1:] else frame


def summary(result: Any) -> pd.DataFrame:
    """A result in brief, as a table that prints in a terminal and in Jupyter.

    A map or a sweep gets a row for each combination of swept values: the count of each outcome,
    and the median of each metric over all the runs. One that has no value is counted, and ranks
    last, so the median is NaN unless more than half have one. A comparison gets a row for each
    controller, and basins one for each attractor.
    """
    return _Summary(_in_brief(as_dataset(result)))


def _in_brief(result: xr.Dataset) -> pd.DataFrame:
    kind = kind_of(result)
    if kind == "trajectory":
        return _frame(by_element(result.drop_dims("t")))
    if kind == "basins":
        return _attractor_summary(result)
    if kind == "tuning":
        return result["held_out"].transpose("measure", ...).to_pandas().rename_axis(columns=None)  # type: ignore[union-attr, return-value]
    if kind == "bench":
        rates = result["throughput"]
        best = {
            "best runs a second": rates.max("size"),
            "at size": rates.idxmax("size").astype(int),
        }
        return _frame(xr.Dataset(best).assign(result[["compile_time", "agreement"]]))
    if kind != "runs" or not result["outcome"].ndim:
        return _frame(_main_variables(result))
    check_loadable(result, copies=2)
    if result.sizes.get("start") == 1 and "start" in result["outcome"].dims:
        alone = result.isel(start=0, drop=True)
        verdict = alone[[name for name in ("outcome", "late_trend") if name in alone]]
        return _frame(by_element(verdict).merge(measures(alone), compat="override"))
    return _frame(_batch_summary(result))


def _main_variables(result: xr.Dataset) -> xr.Dataset:
    """Those with a value for each time, run or iteration or, failing those, the largest."""
    result = by_element(result)
    timed = kind_of(result) == "trajectory"
    main = [v for n, v in result.data_vars.items() if ("t" in v.dims if timed else n in _MAIN)]
    main = [v for v in main if v.ndim] or list(result.data_vars.values())
    dims = max(main, key=lambda v: (v.ndim, v.size)).dims
    return result[[name for name, v in result.data_vars.items() if v.dims == dims]]


def _inert(cell: Any) -> Any:
    """A cell that no spreadsheet will take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell


def save_csv(result: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a result with a row for each run or each time, or a `summary` as it stands."""
    if not isinstance(result, pd.DataFrame):
        check_loadable(dataset := as_dataset(result), copies=_COPIES_AS_TEXT)
        result = _frame(_main_variables(dataset))
    frame = result.reset_index(drop=result.index.names == [None])
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map({cell: _inert(cell) for cell in frame[name].unique()})
    text = frame.rename(columns=_inert).to_csv(index=False, na_rep="NaN", lineterminator="\n")
    return write_atomically(path, text, overwrite=overwrite)
