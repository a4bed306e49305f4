"""Sampled maps of which starts, or which parameters, converge."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .._errors import InputError, unknown
from ..results._tables import BATCHES, by_element, kind_of, meanings
from ._style import (
    OUTCOME_COLOURS,
    SETTLING_SHADES,
    axis_label,
    colour_bar,
    evenly_picked,
    is_geometric,
    legend,
    literal,
    panels,
    setting,
    title,
)

_MOST_PANELS = 12
_MOST_POINTS = 100_000
# Which outcome stands for several starts: the last of these that any of them had.
_SEVERITY = ("CONVERGED", "UNDECIDED", "FAILED", "DIVERGED")
# A run is shaded in the hue of its outcome, from the least value to the greatest.
_SHADES = {"CONVERGED": SETTLING_SHADES} | {
    name: mpl.colors.LinearSegmentedColormap.from_list(name, stops)
    for name, stops in {
        "UNDECIDED": ["#7A3E00", OUTCOME_COLOURS["UNDECIDED"], "#FFE2A0"],
        "DIVERGED": ["#707070", OUTCOME_COLOURS["DIVERGED"]],
    }.items()
}

# Gives a panel's colours, as RGBA bytes in the shape of its outcomes.
Paint = Callable[[xr.Dataset], np.ndarray]


def _default_axes(result: xr.Dataset) -> list[str]:
    dims = [str(dim) for dim in result["outcome"].dims if dim != "start" and result.sizes[dim] > 1]
    scattered = [
        str(n) for n, c in result.coords.items() if c.dims == ("start",) and np.ptp(c.data)
    ]
    if len(dims) >= 2 and math.prod(result.sizes[dim] for dim in dims) > _MOST_PANELS:
        return dims[-2:]
    if len(scattered) >= 2:
        return scattered[:2]
    return [*dims, *scattered][-2:] or [str(result["outcome"].dims[-1])]


def _worst_of_starts(result: xr.Dataset, colour: str) -> xr.Dataset:
    outcome = result["outcome"]
    codes = {name: code for code, name in meanings(outcome).items()}
    worst = outcome.isel(start=0, drop=True)
    for name in _SEVERITY:
        worst = worst.where(~(outcome == codes[name]).any("start"), codes[name])
    highest = result[colour].max("start", skipna=False)
    return xr.Dataset({"outcome": worst.assign_attrs(outcome.attrs), colour: highest})


def shading(values: np.ndarray, outcome: str = "CONVERGED") -> mpl.cm.ScalarMappable:
    """The highest hundredth, at the region's edge, shares a shade, to leave the rest contrast."""
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, [0, 0.99]) if values.size else (0, 1)
    scale = mpl.colors.Normalize(low, high if high > low else low + (abs(low) or 1))
    return mpl.cm.ScalarMappable(scale, _SHADES[outcome])


def _with_value(result: xr.Dataset, colour: str, outcome: str) -> np.ndarray:
    codes = {name: code for code, name in meanings(result["outcome"]).items()}
    return np.isfinite(result[colour].data) & (result["outcome"].data == codes[outcome])  # type: ignore[no-any-return]


def colours(
    panel: xr.Dataset, shades: Mapping[str, mpl.cm.ScalarMappable], colour: str = "settling_time"
) -> np.ndarray:
    """`shades` holds the shading of each outcome that has one."""
    names, outcome = meanings(panel["outcome"]), panel["outcome"].data
    palette = mpl.colors.to_rgba_array([OUTCOME_COLOURS[names[code]] for code in sorted(names)])
    painted = (palette * 255).round().astype(np.uint8)[outcome]
    for name, shade in shades.items():
        runs = _with_value(panel, colour, name)
        painted[runs] = shade.to_rgba(panel[colour].data[runs], bytes=True)
    return painted


def _edges(centres: np.ndarray) -> np.ndarray:
    if is_geometric(centres):
        return np.exp(_midway(np.log(centres)))
    return _midway(centres)


def _midway(centres: np.ndarray) -> np.ndarray:
    if len(centres) == 1:
        return centres[0] + np.array([-0.5, 0.5])
    padded = np.pad(centres.astype(float), 1, mode="reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _draw_cells(ax: Axes, panel: xr.Dataset, names: list[str], paint: Paint) -> None:
    panel = panel.sortby([panel[name] for name in names]).transpose(*names[::-1], ...)
    painted = paint(panel).reshape(-1, panel.sizes[names[0]], 4)
    centres = [panel[name].data for name in names]
    across, up = map(_edges, [*centres, np.zeros(1)][:2])
    if all(np.allclose(np.diff(edges), edges[1] - edges[0], atol=0) for edges in (across, up)):
        extent = (across[0], across[-1], up[0], up[-1])
        ax.imshow(painted, extent=extent, origin="lower", aspect="auto", interpolation="nearest")
    else:
        ax.pcolormesh(across, up, painted, rasterized=True)
    for values, set_scale in zip(centres, (ax.set_xscale, ax.set_yscale), strict=False):
        if is_geometric(values):
            set_scale("log")


def _draw_points(ax: Axes, panel: xr.Dataset, names: list[str], paint: Paint) -> None:
    panel = panel.isel(start=slice(_MOST_POINTS))
    outcome = panel["outcome"]
    places = [panel[name].broadcast_like(outcome).data.ravel() for name in names]
    across, up = [*places, np.zeros(outcome.size)][:2]
    painted = paint(panel).reshape(-1, 4) / 255
    size = float(np.clip(20_000 / outcome.size, 1, 25))
    # A few pale points would not show on white without their rims.
    rim = 0.3 if size > 15 else 0
    ax.scatter(across, up, size, painted, linewidths=rim, edgecolors="0.4", rasterized=True)


def draw_panel(ax: Axes, panel: xr.Dataset, names: list[str], paint: Paint) -> None:
    """Cells or, if an axis lies along scattered starts, points."""
    scattered = any(panel[name].dims == ("start",) for name in names)
    (_draw_points if scattered else _draw_cells)(ax, panel, names, paint)
    ax.grid(False)
    for name, axis in zip(names, (ax.xaxis, ax.yaxis), strict=False):
        axis.set_label_text(axis_label(panel, name))
    if len(names) == 1:
        ax.set_yticks([])


def outcome_keys() -> list[Patch]:
    return [
        Patch(facecolor=colour, edgecolor="0.4", linewidth=0.5, label=name.lower())
        for name, colour in OUTCOME_COLOURS.items()
    ]


def axis_names(result: xr.Dataset, given: Sequence[str | None]) -> list[str]:
    choices = [str(n) for n in (*result["outcome"].dims, *result.coords) if result[n].ndim == 1]
    for name in given:
        if name is not None and name not in choices:
            raise unknown("axis", name, dict.fromkeys(choices))
    spare = [name for name in _default_axes(result) if name not in given]
    names = [name or (spare.pop(0) if spare else None) for name in given]
    return [name for name in dict.fromkeys(names) if name]


def region_map(
    result: xr.Dataset,
    ax: Any = None,
    *,
    x: str | None = None,
    y: str | None = None,
    colour: str = "settling_time",
) -> Figure:
    """Draw the outcome of every run, with the converged ones shaded by their settling time.

    A grid is drawn as cells and scattered starts as points. Each combination of the remaining
    dimensions gets a panel, up to 12 evenly picked. Where both axes are parameters and there are
    several starts, a cell shows the worst of them.

    **Arguments:** `result`, from `region_of_attraction` or `sweep`; `ax`, an axes for each panel;
    `x` and `y`, the states or parameter paths on the axes; `colour`, a metric or `late_error` to
    shade by instead. Every run with a value is then shaded, in the hue of its outcome.
    """
    if kind_of(result) not in BATCHES:
        raise InputError("result is not a map. Give what region_of_attraction or sweep returned.")
    names = axis_names(result, (x, y))
    split = by_element(result)
    choices = [
        str(n)
        for n, v in split.data_vars.items()
        if v.dtype.kind == "f" and v.dims == split["outcome"].dims
    ]
    if colour not in choices:
        raise unknown("colour", colour, choices)
    result = xr.Dataset({name: split[name].variable for name in ("outcome", colour)}, result.coords)
    used, notes = {result[name].dims[0] for name in names}, []
    if "start" in result.dims and "start" not in used:
        notes += [f"worst of {result.sizes['start']:,} starts"] * (result.sizes["start"] > 1)
        result = _worst_of_starts(result, colour).assign_coords(result.drop_dims("start").coords)
    rest = {str(dim): size for dim, size in result["outcome"].sizes.items() if dim not in used}
    count, picks = math.prod(rest.values()), evenly_picked(rest, _MOST_PANELS)
    notes += [f"{len(picks)} of {count:,} slices"] * (len(picks) < count)
    figure, axes = panels(
        ax, len(picks), columns=2 if count == 4 else 3, size=(3.2, 3.2), sharex=True, sharey=True
    )
    values = {name: result[colour].data[_with_value(result, colour, name)] for name in _SHADES}
    shaded = [name for name in _SHADES if values[name].size] or ["CONVERGED"]
    shades = {name: shading(values[name], name) for name in shaded}
    if ax is None:
        figure.set_size_inches(figure.get_size_inches() + np.array([0.9 * len(shades), 0.4]))

    for each, pick in zip(axes, picks, strict=True):
        panel = result.isel(pick)
        draw_panel(each, panel, names, functools.partial(colours, shades=shades, colour=colour))
        share = f"{100 * float(np.mean(panel['outcome'].data == 0)):.1f}% converged"
        title(each, "\n".join(filter(None, [setting(result, panel, rest), share])))
        if ax is None and not each.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            each.set_ylabel("")
    text = "settling time (s)" if colour == "settling_time" else literal(colour)
    for name in reversed(shaded):  # the first to be drawn is the outermost
        whose = f", {name.lower()}" * (len(shaded) > 1)
        colour_bar(shades[name], axes, text + whose, extend="max")
    heading = {"title": ", ".join(notes), "title_fontsize": 8} if notes else {}
    legend(figure if ax is None else axes[-1], outcome_keys(), **heading)
    return figure
