"""The engines' reports as labelled datasets, which record how they were made."""

import enum
import functools
import importlib.metadata
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._errors import InputError
from ..engine import Accuracy
from ..loop import Outcome, Reason, Trend, Trial
from ._names import ELEMENT_AXIS

_PACKAGES = ("adaptivectl", "jax", "diffrax", "equinox", "llvmlite", "numpy")


def _flags(codes: type[enum.IntEnum]) -> dict[str, Any]:
    """The meaning of each code, in the form of netCDF's CF conventions."""
    return {
        "flag_values": np.array(list(codes), np.int8),
        "flag_meanings": " ".join(code.name for code in codes),
    }


_VARIABLES: dict[str, dict[str, Any]] = {
    "outcome": _flags(Outcome),
    "reason": _flags(Reason),
    "settling_time": {
        "long_name": "time from which the error stays within tolerance",
        "units": "s",
    },
    "late_trend": _flags(Trend),
    "late_error": {"long_name": "largest norm of the error in the last tenth of the run"},
    "end_time": {"long_name": "time at which the run stopped", "units": "s"},
    "steps": {"long_name": "solver steps tried"},
}
# No verb needs these of a result, so a metric may take the place of one.
_GIVE_WAY = {"late_trend", "late_error"}


@functools.cache
def versions() -> str:
    return json.dumps({name: importlib.metadata.version(name) for name in _PACKAGES})


def settings(trial: Trial, accuracy: Accuracy) -> dict[str, float]:
    """`t1` and the tolerances, without those that were left to the run's own sizes."""
    given = {name: getattr(trial, name) for name in ("t1", "tolerance", "escape")}
    given |= {name: getattr(accuracy, name) for name in ("rtol", "atol")}
    return {name: float(value) for name, value in given.items() if value is not None}


def check_metric_names(names: Any, taken: Any) -> None:
    axes = filter(ELEMENT_AXIS.fullmatch, names)
    for name in set(names) & {*(_VARIABLES.keys() - _GIVE_WAY), *taken, *axes}:
        raise InputError(f"The metric name {name!r} is taken in the result. Give it another.")


def variables(report: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, xr.Variable]:
    """A report's arrays on the dimensions in `sizes`. A run that ended early has NaN metrics."""
    for values in report["metrics"].values():
        values[report["reason"] != Reason.NONE] = np.nan
    arrays = {name: report[name] for name in _VARIABLES if name in report} | report["metrics"]
    return {
        name: xr.Variable(
            (*sizes, *(f"{name}.axis{k}" for k in range(values.ndim - 1))),
            values.reshape(*sizes.values(), *values.shape[1:]),
            None if name in report["metrics"] else _VARIABLES.get(name),
        )
        for name, values in arrays.items()
    }
