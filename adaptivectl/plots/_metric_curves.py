"""The metrics of a sweep against what was varied."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._errors import InputError, unknown
from ..results._tables import BATCHES, kind_of, measures, swept_dimensions
from ._style import axis_label, evenly_picked, is_geometric, label, legend, literal, panels, setting

_MOST_LINES = 7
_MOST_POINTS = 20_000


def _draw_curve(ax: Axes, values: xr.DataArray, x: str, text: str, *, share: bool) -> Any:
    """The median over the starts, with their range as a band."""
    values = values.sortby(values[x]).transpose(x, ...)
    along, rows = values[x].data, values.data.reshape(values.sizes[x], -1)
    missing = np.isnan(rows)
    # As in `summary`, a run with no value ranks last. Leaving it out would flatter the loop.
    middle = rows.mean(axis=1) if share else np.median(np.where(missing, np.inf, rows), axis=1)
    middle = np.where(middle < np.inf, middle, np.nan)
    (line,) = ax.plot(along, middle, marker="o", markersize=2.5, linewidth=1.2, label=text)
    if rows.shape[1] > 1 and not share:
        band = np.fmin.reduce(rows, axis=1), np.fmax.reduce(rows, axis=1)
        ax.fill_between(along, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    _mark_missing(ax, along[missing.any(axis=1)], line)
    if is_geometric(along):
        ax.set_xscale("log")
    return line


def _draw_points(ax: Axes, values: xr.DataArray, x: str, text: str) -> Any:
    values = values.isel(start=slice(_MOST_POINTS))
    style: Any = {"linestyle": "", "marker": ".", "markersize": 3, "alpha": 0.6, "rasterized": True}
    (line,) = ax.plot(values[x].data, values.data, label=text, **style)
    _mark_missing(ax, values[x].data[np.isnan(values.data)], line)
    return line


def _mark_missing(ax: Axes, places: np.ndarray, line: Any) -> None:
    """A cross on the top edge, wherever a run has no value."""
    if places.size:
        style: Any = {"marker": "x", "s": 12, "linewidths": 0.8, "clip_on": False}
        top = ax.get_xaxis_transform()
        ax.scatter(places, np.ones(places.size), color=line.get_color(), transform=top, **style)
        ax.update_datalim(np.column_stack([places, places]), updatey=False)
        ax.autoscale_view()


def metric_curves(
    result: xr.Dataset,
    ax: Any = None,
    *,
    x: str | None = None,
    metrics: Sequence[str] | None = None,
) -> Figure:
    """Draw the converged share, the settling time and each metric against one varied quantity.

    A line is the median over the starts, and its band is their range. A run with no value ranks
    last, and is marked by a cross on the top edge. The other swept parameters get a line for each
    value, up to 7 evenly picked.

    **Arguments:** `result`, from `sweep`; `ax`, an axes for each panel; `x`, by default the swept
    parameter with the most values; `metrics`, the names to draw.
    """
    if kind_of(result) not in BATCHES:
        raise InputError("result is not a sweep. Give what sweep returned.")
    swept = swept_dimensions(result)
    varied = [str(name) for name, c in result.coords.items() if c.ndim == 1]
    choices = list(dict.fromkeys([*swept, *sorted(varied, key=lambda name: "." not in name)]))
    x = x or max(swept, key=result.sizes.__getitem__, default=choices[0])
    if x not in choices:
        raise unknown("axis", x, choices)
    scattered = result[x].dims == ("start",)
    found: dict[Any, xr.DataArray] = {"converged": result["outcome"] == 0} | dict(
        measures(result).data_vars
    )
    # The converged share already shows that no run has a settling time.
    defined = [k for k, values in found.items() if k != "settling_time" or values.notnull().any()]
    names = [metrics] if isinstance(metrics, str) else metrics or defined
    for name in set(names) - set(found):
        raise unknown("metric", name, found)
    rest = {dim: result.sizes[dim] for dim in swept if dim != x}
    columns = 2 if len(names) == 4 else 3
    figure, axes = panels(ax, len(names), columns=columns, size=(3.4, 2.7), sharex=True)
    for each, name in zip(axes, names, strict=True):
        lines, share = [], name == "converged"
        for index in evenly_picked(rest, _MOST_LINES):
            values = found[name].isel(index).astype(float)
            text = literal(setting(result, result.isel(index), rest))
            if scattered:
                lines.append(_draw_points(each, values, x, text))
            else:
                lines.append(_draw_curve(each, values, x, text, share=share))
        each.tick_params(labelbottom=True)
        each.set_xlabel(axis_label(result, x))
        each.set_ylabel("converged share" if share else label(name, found[name].attrs.get("units")))
        if share:
            each.set_ylim(-0.03, 1.03)
    if rest:
        legend(figure if ax is None else axes[0], lines, ncols=2)
    return figure
