"""The summaries of what `verify` and `sensitivity` return."""

import numpy as np
import pandas as pd
import xarray as xr

from ._names import coordinate_name

_MOST_NAMED = 6


def limit_text(least: float, most: float) -> str:
    if least == most:
        return f"= {most:.10g}"
    if np.isfinite([least, most]).all():
        return f"{least:.10g} to {most:.10g}"
    return f"at most {most:.10g}" if np.isfinite(most) else f"at least {least:.10g}"


def _frame(result: xr.Dataset, names: list[str]) -> pd.DataFrame:
    return result[names].to_dataframe(result[names[0]].dims)[names]


def requirement_summary(result: xr.Dataset) -> pd.DataFrame:
    """A row for each requirement. The start of its worst run is named, if that fits on a line."""
    rates = ["pass_rate", "pass_rate_low", "pass_rate_high"]
    frame = _frame(result, ["verdict", "worst", "failures", *rates, "least", "most"])
    frame.insert(1, "limit", list(map(limit_text, frame.pop("least"), frame.pop("most"))))
    if frame["pass_rate_low"].isna().all():
        frame = frame.drop(columns=rates[1:])
    if result["outcome"].ndim and 0 < result.sizes["varied"] <= _MOST_NAMED:
        starts = result["worst_start"].values.reshape(len(frame), -1)
        for name, column in zip(result["varied"].values, starts.T, strict=True):
            if np.ptp(result[coordinate_name(name)].values):
                frame[f"at {name}"] = column
    return frame


def sensitivity_summary(result: xr.Dataset) -> pd.DataFrame:
    """Each metric's factors, with the largest total index first."""
    names = [f"{order}{end}" for order in ("total", "first_order") for end in ("", "_low", "_high")]
    frame = _frame(result, names + ["missing_share"] * bool(result["missing_share"].any()))
    group = np.arange(len(frame)) // result.sizes.get("factor", 1)
    return frame.iloc[np.lexsort([-frame["total"].to_numpy(), group])]
