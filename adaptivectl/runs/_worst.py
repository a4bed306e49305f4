"""Which run of a batch did worst."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..loop import Outcome


def excess(values: xr.DataArray) -> xr.DataArray:
    """How far each value is past the limits among its attributes, or else above zero."""
    least, most = values.attrs.get("least", -np.inf), values.attrs.get("most", 0)
    with np.errstate(invalid="ignore"):  # an infinite value, where there is no limit
        return np.fmax(least - values, values - most).fillna(np.inf)  # type: ignore[no-any-return]


def worst_runs(result: xr.Dataset, name: str, dims: Sequence[Hashable]) -> dict[Any, Any]:
    """The indices along `dims` of the run that diverged or failed soonest or, if none did, of
    the one with the greatest `excess`.
    """
    ended = result["outcome"].isin([Outcome.DIVERGED, Outcome.FAILED])
    badness = xr.where(ended.any(dims), (-result["end_time"]).where(ended), excess(result[name]))
    return {dim: index.variable for dim, index in badness.argmax(list(dims)).items()}
