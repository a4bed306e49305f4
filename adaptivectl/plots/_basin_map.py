"""Maps of which attractor each start reaches."""

import functools
import json
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .._errors import InputError
from ..analysis.basins._basins import NoAttractor
from ._region_map import axis_names, draw_panel
from ._style import COLOURS, OUTCOME_COLOURS, evenly_picked, legend, literal, panels, setting, title

_MOST_PANELS, _MOST_LISTED = 12, 12
_ATTRACTOR_COLOURS = (
    *COLOURS[:-1],
    "#F0E442",
    "#332288",
    "#882255",
    "#999933",
    "#44AA99",
    "#661100",
)
_OTHER_COLOURS = {
    NoAttractor.FAILED: OUTCOME_COLOURS["FAILED"],
    NoAttractor.DIVERGED: OUTCOME_COLOURS["DIVERGED"],
    NoAttractor.UNRESOLVED: "#8C8C8C",
}


def attractor_colour(label: int) -> str:
    if label < 0:
        return _OTHER_COLOURS[NoAttractor(label)]
    return _ATTRACTOR_COLOURS[label % len(_ATTRACTOR_COLOURS)]


def attractor_name(found: xr.Dataset, label: int) -> str:
    if label < 0:
        return NoAttractor(label).name.lower()
    return literal(f"{label}: {found['kind'].sel(label=label).item()}")


def attractor_colours(panel: xr.Dataset) -> np.ndarray:
    labels = panel["attractor"].values
    codes = range(min(NoAttractor), max(0, labels.max()) + 1)
    palette = mpl.colors.to_rgba_array([attractor_colour(code) for code in codes])
    return np.asarray((palette * 255).round().astype(np.uint8)[labels - codes.start])


def attractor_keys(found: xr.Dataset) -> list[Patch]:
    present = np.unique(found["attractor"]).tolist()
    listed = [k for k in present if k >= 0][:_MOST_LISTED] + [k for k in present if k < 0][::-1]
    patch = functools.partial(Patch, edgecolor="0.4", linewidth=0.5)
    return [patch(facecolor=attractor_colour(k), label=attractor_name(found, k)) for k in listed]


def _mark_equilibria(ax: Axes, panel: xr.Dataset, names: list[str]) -> list[Any]:
    if len(names) < 2 or not set(names) <= set(panel["state"].values):
        return []
    points = panel["point"].sel(state=names).values[panel["kind"].values == "equilibrium"]
    for column, name in enumerate(names):
        if name in json.loads(panel.attrs["angles"]):
            least = panel[name].values.min()
            points[:, column] = least + (points[:, column] - least) % (2 * np.pi)
    style = {"markerfacecolor": "white", "markeredgecolor": "black", "markersize": 5}
    drawn = ax.plot(*points.T, "o", scalex=False, scaley=False, label="equilibrium", **style)  # type: ignore[arg-type]
    return drawn if len(points) else []


def basin_map(
    found: xr.Dataset, ax: Any = None, *, x: str | None = None, y: str | None = None
) -> Figure:
    """Colour each start by the attractor that it reaches, and mark the equilibria.

    Each combination of the remaining dimensions gets a panel, up to 12 evenly picked.

    **Arguments:** `found`, from `basins`; `ax`, an axes for each panel; `x` and `y`, the states
    or parameter paths on the axes.
    """
    if not isinstance(found, xr.Dataset) or "attractor" not in found:
        raise InputError("found has no attractors. Give what `basins` returned.")
    names = axis_names(found[["outcome"]], (x, y))
    used = {found[name].dims[0] for name in names}
    rest = {str(dim): size for dim, size in found["attractor"].sizes.items() if dim not in used}
    picks = evenly_picked(rest, _MOST_PANELS)
    size = (4.8, 4.2) if len(picks) == 1 else (3.2, 3.2)
    figure, axes = panels(ax, len(picks), size=size, sharex=True, sharey=True)
    marks: list[Any] = []
    for each, pick in zip(axes, picks, strict=True):
        panel = found.isel(pick)
        draw_panel(each, panel[["outcome", "attractor"]], names, attractor_colours)
        if panel["point"].ndim == 2:
            marks += _mark_equilibria(each, panel, names)
        title(each, setting(found, panel, rest))
    legend(figure if ax is None else axes[-1], [*attractor_keys(found), *marks[:1]], ncols=3)
    return figure
