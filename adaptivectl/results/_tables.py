"""Results as tables, and every number as CSV."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ._names import ELEMENT_AXIS, is_path
from ._storage import as_dataset, check_loadable, write_atomically

# The kinds with a value for each time, and those with an outcome for each start.
TRAJECTORIES, BATCHES = ("run", "comparison"), ("sweep", "margin", "basins")
_COPIES_AS_TEXT = 8
_MAIN = ("outcome", "cost")
_BOOKKEEPING = ("outcome", "reason", "end_time", "steps")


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


def kind_of(result: Any) -> str | None:
    """What a dataset says that it is: a key of `KINDS`. None for anything else."""
    return result.attrs.get("kind") if isinstance(result, xr.Dataset) else None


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


def as_frame(result: xr.Dataset) -> pd.DataFrame:
    """A row for each point of the dimensions, with names in place of codes."""
    unused = "_".join(["run", *map(str, result.variables)])
    frame = (result if result.dims else result.expand_dims(unused)).to_dataframe()
    frame = frame[[*(name for name in result.coords if name in frame), *result.data_vars]]
    frame = frame if result.dims else frame.rename_axis(None)
    for name, variable in result.data_vars.items():
        if "flag_meanings" in variable.attrs:
            frame[name] = frame[name].map(meanings(variable))
    return frame


def main_variables(result: xr.Dataset) -> xr.Dataset:
    """Those with a value for each time, run or iteration or, failing those, the largest."""
    result = by_element(result)
    timed = kind_of(result) in TRAJECTORIES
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
        result = as_frame(main_variables(dataset))
    frame = result.reset_index(drop=result.index.names == [None])
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map({cell: _inert(cell) for cell in frame[name].unique()})
    text = frame.rename(columns=_inert).to_csv(index=False, na_rep="NaN", lineterminator="\n")
    return write_atomically(path, text, overwrite=overwrite)
