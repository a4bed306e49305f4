"""One look for every figure. It is set on each axes, so no global setting changes."""

import io
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.rcsetup import cycler

from .._errors import InputError, unknown
from ..results._storage import write_atomically
from ..results._tables import telling_format

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
OUTCOME_COLOURS = {
    "CONVERGED": "#0072B2",
    "DIVERGED": "#E4E4E4",
    "UNDECIDED": "#E69F00",
    "FAILED": "#000000",
}
# Shades of the converged colour, from quick to slow. None is as pale as the diverged grey.
SETTLING_SHADES = mpl.colors.LinearSegmentedColormap.from_list(
    "settling", ["#08306B", "#0072B2", "#8FD0F5"]
)
FORMATS = ("png", "svg", "pdf")
_DASHES = ("-", "--", "-.", ":")
_SMALL, _NORMAL = 8, 9


class Figure(matplotlib.figure.Figure):
    """A figure that shows in Jupyter although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        return _rendered(self, "png", dpi=110)


def panels(
    ax: Any,
    count: int = 1,
    *,
    columns: int = 3,
    size: tuple[float, float] = (4.6, 3.2),
    **sharing: Any,
) -> tuple[matplotlib.figure.Figure, list[Axes]]:
    """A figure and `count` styled axes: the caller's `ax`, one or several, or else new ones.

    New axes are `size` inches each, in rows of `columns`. `sharing` is `sharex` or `sharey`.
    """
    if ax is None:
        columns = min(columns, count)
        rows = math.ceil(count / columns)
        figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        grid = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
        for spare in range(count, len(grid)):
            grid[spare].remove()
            grid[spare - columns].tick_params(labelbottom=True)
        axes = grid[:count]
    else:
        axes = list(np.ravel(ax))
        if len(axes) != count or not all(isinstance(each, Axes) for each in axes):
            raise InputError(f"ax holds {len(axes)} item(s). Give {count} matplotlib axes.")
    for each in axes:
        _style(each)
    return axes[0].get_figure(root=True), axes


def _style(ax: Axes) -> None:
    if not ax.lines:  # a second plot on the same axes goes on through the colours
        ax.set_prop_cycle(cycler(linestyle=_DASHES) * cycler(color=COLOURS))
    ax.tick_params(which="both", labelsize=_SMALL, width=0.6)
    ax.grid(True, color="0.9", linewidth=0.5)
    ax.set_axisbelow(True)
    for spine in ax.spines.values():
        spine.set_linewidth(0.6)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(_NORMAL)
        axis.get_offset_text().set_fontsize(_SMALL)


def literal(text: object) -> str:
    """Text that matplotlib prints as it stands, and does not read as mathematics."""
    return str(text).replace("$", r"\$")


def label(name: object, units: Mapping[str, str] | str | None = None) -> str:
    """Text such as "angle (rad)", from a name and either its unit or a plant's `units`."""
    unit = units.get(str(name)) if isinstance(units, Mapping) else units
    return literal(f"{name} ({unit})" if unit else name)


def axis_label(result: Any, name: str) -> str:
    """The label of a coordinate. A swept array has none, so its axis counts its values."""
    return label(name, result[name].attrs.get("units") if name in result.coords else "index")


def setting(whole: Any, point: Any, dims: Iterable[str]) -> str:
    """Text such as "controller.eta = 10", from `whole` cut to one value of each of `dims`."""
    texts = []
    for dim in dims:
        name = f"{dim}.values" if f"{dim}.values" in point.coords else dim
        if name in point.coords:
            digits: Any = {"float_kind": telling_format(whole[name].values)}
            value = np.array2string(point[name].values, separator=", ", formatter=digits)
            texts.append(f"{dim} = {value}")
    return ", ".join(texts)


def evenly_picked(sizes: Mapping[str, int], most: int) -> list[dict[str, int]]:
    """Indices for every combination along these dimensions, or for `most` of them."""
    count = math.prod(sizes.values())
    picks = np.linspace(0, count - 1, min(count, most)).round().astype(int)
    places = (np.unravel_index(pick, list(sizes.values()) or 1) for pick in picks)
    return [dict(zip(sizes, map(int, place), strict=False)) for place in places]


def is_geometric(values: np.ndarray) -> bool:
    """Whether sorted values are spread so as to need a logarithmic axis."""
    if len(values) < 3 or values[0] <= 0 or values[-1] < 10 * values[0]:
        return False
    steps, ratios = np.diff(values), np.diff(np.log(values))
    return bool(ratios.std() / ratios.mean() < steps.std() / steps.mean())


def title(ax: Axes, text: object) -> None:
    ax.set_title(literal(text), fontsize=_NORMAL)


def legend(owner: Any, handles: Iterable[Any] | None = None, **placement: Any) -> Any:
    """A legend on an axes or, below its panels, on a figure.

    Any of `handles` is listed under its own label, even one that begins with an underscore.
    """
    options = {"fontsize": _SMALL, "framealpha": 0.85, "edgecolor": "none"}
    if not isinstance(owner, Axes):
        options |= {"loc": "outside lower center", "ncols": 4}
    if handles is None:
        return owner.legend(**options | placement)
    handles = list(handles)
    drawn = owner.legend(handles, ["-"] * len(handles), **options | placement)
    for text, handle in zip(drawn.get_texts(), handles, strict=True):
        text.set_text(handle.get_label())
    return drawn


def colour_bar(mappable: Any, axes: list[Axes], text: str, **options: Any) -> Any:
    bar = axes[0].figure.colorbar(mappable, ax=axes, fraction=0.05, pad=0.02, **options)
    bar.set_label(text, fontsize=_NORMAL)
    bar.ax.tick_params(which="both", labelsize=_SMALL, width=0.6)
    return bar


def _rendered(figure: matplotlib.figure.Figure, kind: str, dpi: int) -> bytes:
    buffer = io.BytesIO()
    # Journals refuse the Type 3 fonts that matplotlib embeds by default.
    with mpl.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=kind, dpi=dpi)
    return buffer.getvalue()


def save_figure(
    figure: matplotlib.figure.Figure, path: str | os.PathLike[str], *, dpi: int = 200
) -> Path:
    """Write a figure as PNG, SVG or PDF, by the suffix of `path`, in place of any file there."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise unknown("figure format", kind, FORMATS)
    return write_atomically(path, _rendered(figure, kind, dpi), overwrite=True)
