"""The metrics of a sweep against what was varied."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._errors import InputError, unknown
from ..analysis import kind_of, measures, swept_dimensions
from ._style import axis_label, evenly_picked, is_geometric, label, legend, literal, panels, setting

_MOST_LINES = 7
_MOST_POINTS = 20_000


def _draw_curve(ax: Axes, values: xr.DataArray, x: str, text: str, *, share: bool) -> Any:
    """The median over the starts, with their range as a band."""
    values = values.sortby(values[x]).transpose(x, ...)
    along, rows = values[x].data, values.data.reshape(values.sizes[x], -1)
    spread = np.full((len(rows), 3), np.nan)
    defined = ~np.isnan(rows).all(axis=1)
    if defined.any():
        spread[defined] = np.nanquantile(rows[defined], [0, 0.5, 1], axis=1).T
    middle = rows.mean(axis=1) if share else spread[:, 1]
    (line,) = ax.plot(along, middle, marker="o", markersize=2.5, linewidth=1.2, label=text)
    if rows.shape[1] > 1 and not share:
        ax.fill_between(along, *spread.T[::2], color=line.get_color(), alpha=0.15, linewidth=0)
    if is_geometric(along):
        ax.set_xscale("log")
    return line


def _draw_points(ax: Axes, values: xr.DataArray, x: str, text: str) -> Any:
    values = values.isel(start=slice(_MOST_POINTS))
    style: Any = {"linestyle": "", "marker": ".", "markersize": 3, "alpha": 0.6, "rasterized": True}
    return ax.plot(values[x].data, values.data, label=text, **style)[0]


def metric_curves(
    result: xr.Dataset,
    ax: Any = None,
    *,
    x: str | None = None,
    metrics: Sequence[str] | None = None,
) -> Figure:
    """Draw the converged share, the settling time and each metric against one varied quantity.

    A line is the median over the starts that have the metric, and its band is their range. The
    other swept parameters get a line for each value, up to 7 evenly picked.

    **Arguments:** `result`, from `sweep`; `ax`, an axes for each panel; `x`, by default the swept
    parameter with the most values; `metrics`, the names to draw.
    """
    if not isinstance(result, xr.Dataset) or kind_of(result) not in ("runs", "basins"):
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
    defined = [name for name, values in found.items() if values.notnull().any()]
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
            text = literal(setting(result.isel(index), rest))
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
