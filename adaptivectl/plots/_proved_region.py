"""A proved set of starts, alone or over a sampled map."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .._errors import InputError, unknown
from ..analysis.proofs._proof import Proof
from ..results._tables import BATCHES, kind_of, swept_dimensions
from ._region_map import region_map
from ._style import COLOURS, label, legend, panels, title

_OUTLINE: dict[str, Any] = {"color": COLOURS[1], "linewidth": 1.6, "linestyle": "-"}
_CELLS = 400


def _plane(proof: Proof, x: str | None, y: str | None, over: xr.Dataset | None) -> list[str]:
    states = list(proof.names[: proof.model.plant_states])
    if over is not None:
        if kind_of(over) not in BATCHES or swept_dimensions(over):
            raise InputError(
                "over is not one map. Give a result of region_of_attraction, with no sweep."
            )
        states = [name for name in states if name in over.coords and np.ptp(over[name].data)]
    for name in (name for name in (x, y) if name not in (None, *states)):
        raise unknown("varied state", name, states)
    if not states or (x is not None and x == y):
        raise InputError(f"The states that vary are {states}. Give different ones for the axes.")
    spare = [name for name in states if name not in (x, y)]
    return [name or spare.pop(0) for name in (x, y)[: len(states)]]


def _slice(
    proof: Proof, plane: list[str], fixed: dict[str, float]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Axes that fit the set closely, and which of their points are in it."""
    columns = [proof.names.index(name) for name in plane]
    box = proof.model.box[:, columns]
    if proof.volume:
        found = proof.sample(2048)[:, columns]
        margins = np.outer([-0.2, 0.2], np.ptp(found, axis=0))
        outer = box + np.outer([-0.01, 0.01], np.ptp(box, axis=0))
        box = np.clip(np.quantile(found, [0, 1], axis=0) + margins, *outer)
    axes = [np.linspace(low, high, _CELLS) for low, high in box.T]
    return axes, proof.contains(fixed | dict(zip(plane, np.meshgrid(*axes), strict=True)))


def _draw_interval(ax: Axes, values: np.ndarray, inside: np.ndarray) -> None:
    band = ax.get_xaxis_transform()
    ax.fill_between(values, 0.4, 0.6, where=inside, transform=band, color=_OUTLINE["color"])
    ax.set_yticks([])


def proved_region(
    proof: Any,
    ax: Any = None,
    *,
    over: xr.Dataset | None = None,
    x: str | None = None,
    y: str | None = None,
) -> Figure:
    """Draw the starts that a proof covers, and the point at which a higher level fails.

    With more than two states it is a slice: the others are where the map `over` holds them, or
    else at rest.

    **Arguments:** `proof`, from `prove_region` or its file; `over`, a result of
    `region_of_attraction` to draw underneath; `x` and `y`, the states on the axes.
    """
    proof = Proof.read(proof)
    plane, plant = _plane(proof, x, y, over), proof.model.plant_states
    fixed = dict(zip(proof.names[:plant], proof.model.centre, strict=False))
    if over is None:
        figure, (axes,) = panels(ax, size=(4, 3.6 if len(plane) > 1 else 1.8))
        for name, axis in zip(plane, (axes.xaxis, axes.yaxis), strict=False):
            axis.set_label_text(label(name))
        title(axes, f"level {proof.level:.6g}" if proof.volume else "no start is proved")
    else:
        held = (name for name in fixed if name in over.coords and not np.ptp(over[name].data))
        fixed |= {name: over[name].data.flat[0] for name in held}
        figure = region_map(over, ax, **dict(zip("xy", plane, strict=False)))
        axes = figure.axes[0] if ax is None else np.ravel(ax)[0]
        axes.autoscale(False)
    grid, inside = _slice(proof, plane, fixed)
    if len(plane) == 1:
        _draw_interval(axes, grid[0], inside)
    elif inside.any():
        if over is None:
            axes.contourf(*grid, inside, [0.5, 1.5], colors=[_OUTLINE["color"]], alpha=0.25)
        axes.contour(*grid, inside, [0.5], colors=[_OUTLINE["color"]], linewidths=1.6)
    kind = " (not in this plane)" if not inside.any() else " (slice)" * (plant > len(plane))
    keys = [Line2D([], [], label=f"proved{kind}", **_OUTLINE)]
    if proof.counterexample is not None and len(proof.model.resting) == len(plane) == 2:
        place = ([proof.counterexample[proof.names.index(name)]] for name in plane)
        keys += axes.plot(*place, "x", color="black", label="next level fails")
    if (outcomes := axes.get_legend()) is not None:
        axes.add_artist(outcomes)
    legend(axes, keys, loc="upper left")
    return figure
