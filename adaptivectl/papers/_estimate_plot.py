"""A Lyapunov estimate over a sampled map."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .._errors import InputError, unknown
from ..plots._region_map import region_map
from ..plots._style import COLOURS, legend
from ..results._storage import as_dataset
from ._lyapunov import LyapunovEstimate

_OUTLINE: dict[str, Any] = {"color": COLOURS[1], "linewidth": 1.6, "linestyle": "-"}


def estimate_over_map(
    result: xr.Dataset,
    estimate: LyapunovEstimate,
    ax: Any = None,
    *,
    x: str | None = None,
    y: str | None = None,
) -> Figure:
    """Draw a sampled map, as `region_map` does, with a Lyapunov estimate's outline on each panel.

    Over a grid the outline is the ellipsoid's slice in that plane. Over starts that are scattered
    in further states too, it is the ellipsoid's projection.

    **Arguments:** `result`, from `region_of_attraction`; `estimate`, from `lyapunov_estimate`;
    `ax`, an axes for each panel; `x` and `y`, the states on the axes.
    """
    if not isinstance(estimate, LyapunovEstimate):
        raise InputError(f"estimate is a {type(estimate).__name__}. Give a LyapunovEstimate.")
    result = as_dataset(result)
    starts = estimate.starts_in(result)
    varied = [name for name, values in starts.items() if np.ptp(values.data)]
    for name in {x, y} - {None, *varied}:
        raise unknown("varied state", name, varied)
    if len(varied) < 2 or (x is not None and x == y):
        raise InputError(
            f"result varies the states {varied}. Give two different ones for the axes."
        )
    spare = (name for name in varied if name not in (x, y))
    plane = [x or next(spare), y or next(spare)]
    hidden = list(spare)
    for name in hidden:
        if starts[name].dims != starts[plane[0]].dims:
            raise InputError(f"result has several values of {name}. Pick one with result.isel.")

    figure = region_map(result, ax, x=plane[0], y=plane[1])
    axes = list(np.ravel(ax)) if ax is not None else [a for a in figure.axes if a.get_xlabel()]
    outline = _outline(estimate, starts, [*plane, *hidden])
    for each in axes:
        each.autoscale(False)
        each.plot(*outline, **_OUTLINE)
    kind = "not in this plane" if not outline.size else "projection" if hidden else "slice"
    key = Line2D([], [], label=f"Lyapunov estimate ({kind})", **_OUTLINE)
    if (outcomes := axes[0].get_legend()) is not None:
        axes[0].add_artist(outcomes)
    legend(axes[0], [key], loc="upper right")
    return figure


def _outline(estimate: LyapunovEstimate, starts: Any, varied: list[str]) -> np.ndarray:
    """The ellipsoid, cut at the states that are fixed and projected on the first two `varied`."""
    free = [list(starts).index(name) for name in varied]
    middle = np.array([values.data.flat[0] for values in starts.values()], float)
    spread = np.linalg.inv(estimate.P[np.ix_(free, free)])
    middle[free] -= spread @ estimate.P[free] @ (middle - estimate.centre)
    room = estimate.level * (1 - estimate.ratio(middle))
    if room <= 0:
        return np.zeros((2, 0))
    angles = np.linspace(0, 2 * np.pi, 361)
    circle = np.array([np.cos(angles), np.sin(angles)])
    return middle[free[:2], None] + np.linalg.cholesky(room * spread[:2, :2]) @ circle
