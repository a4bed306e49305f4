"""The speed of each device, engine and precision."""

from typing import Any

import matplotlib.figure
import xarray as xr

from ._style import COLOURS, legend, panels


def throughput(result: xr.Dataset, *, ax: Any = None) -> matplotlib.figure.Figure:
    """Runs a second against batch size, from a result of `bench`. float32 is dashed."""
    figure, (axes,) = panels(ax, size=(5.6, 4.0))
    paths: dict[str, int] = {}
    for setup, rates in zip(result["setup"].values, result["throughput"].values, strict=True):
        path, _, precision = str(setup).rpartition(", ")
        colour = COLOURS[paths.setdefault(path, len(paths))]
        style = "o-" if precision == "float64" else "s--"
        axes.loglog(result["size"], rates, style, color=colour, markersize=3, label=setup)
    axes.set(xlabel="runs in the batch", ylabel="runs a second")
    legend(axes)
    return figure
