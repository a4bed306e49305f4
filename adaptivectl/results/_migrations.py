"""Brings a result from each earlier version of the file format to the next."""

import xarray as xr

# The first of these that a result in format 1 has, among its variables, tells its kind.
_MARKS = {"held_out": "tuning", "throughput": "bench", "margin": "margins", "share": "shares"}


def _with_its_kind(result: xr.Dataset) -> xr.Dataset:
    """In format 1, only a run and a comparison say what they are."""
    outcome = result.data_vars.get("outcome")
    if "max_distance" in result.attrs:
        kind = "nearest_failure"
    elif outcome is None and "weight" in result.dims:
        kind = "trade_off"
    elif outcome is None:
        kind = next((_MARKS[name] for name in _MARKS if name in result.data_vars), "estimate_check")
    elif "attractor" in result.data_vars and "label" in set(result.dims) - set(outcome.dims):
        kind = "basins"
    else:
        kind = "margin" if "margin" in result.attrs else "sweep"
    return result.assign_attrs(kind=result.attrs.get("kind", kind))


MIGRATIONS = [_with_its_kind]
FORMAT_VERSION = len(MIGRATIONS) + 1
