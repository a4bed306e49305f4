"""Views of a region that has more than two dimensions: slices, projections and shares."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .._errors import InputError, numbers, unknown
from ..analysis.regions._shares import share_of
from ..loop import Outcome
from ..results._tables import BATCHES, kind_of
from ._basin_map import attractor_colour, attractor_colours, attractor_keys, attractor_name
from ._region_map import colours, draw_panel, outcome_keys, shading
from ._style import (
    OUTCOME_COLOURS,
    colour_bar,
    is_geometric,
    label,
    legend,
    literal,
    panels,
    setting,
    title,
)

_MOST_NAMES, _MOST_CURVES = 6, 28
_MOST_POINTS, _POINTS_PER_BIN, _MOST_BINS = 2**21, 30, 64
_SHARE_SHADES = mpl.colors.LinearSegmentedColormap.from_list(
    "share", [OUTCOME_COLOURS["DIVERGED"], "#8FD0F5", OUTCOME_COLOURS["CONVERGED"]]
)


def _check_map(result: Any) -> None:
    if kind_of(result) not in BATCHES:
        raise InputError("result is not a map. Give what region_of_attraction or basins returned.")


def _pairs(choices: list[str], names: Sequence[str] | None) -> list[tuple[str, str]]:
    for name in names or ():
        if name not in choices:
            raise unknown("axis", name, choices)
    chosen = list(dict.fromkeys(names or choices))
    if not 2 <= len(chosen) <= _MOST_NAMES:
        raise InputError(f"The axes are {chosen}. Give from 2 to {_MOST_NAMES} of them as `names`.")
    return list(itertools.combinations(chosen, 2))


def _long_dimensions(result: xr.Dataset) -> list[str]:
    return [str(dim) for dim, size in result["outcome"].sizes.items() if size > 1]


def _pair_panels(ax: Any, count: int) -> Any:
    figure, axes = panels(ax, count, columns=3 if count < 10 else 5, size=(3.0, 2.8))
    if ax is None:
        figure.set_size_inches(figure.get_size_inches() + np.array([1.0, 0.4]))
    return figure, axes


def slices(
    result: xr.Dataset,
    ax: Any = None,
    *,
    through: Mapping[str, float] | None = None,
    names: Sequence[str] | None = None,
) -> Figure:
    """Cut a grid's map along each pair of its axes, all through one point.

    **Arguments:** `result`, from `region_of_attraction`, `stream` or `basins` on a `Grid`; `ax`,
    an axes for each pair; `through`, the point, by default zero on every axis, moved to the
    nearest cell; `names`, the axes to pair, by default all.
    """
    _check_map(result)
    dims = [str(dim) for dim in result["outcome"].dims]
    if "start" in dims:
        raise InputError("Scattered starts have no slices. Use a Grid, or draw `projections`.")
    for name in set(through or ()) - set(dims):
        raise unknown("axis", name, dims)
    wanted = {dim: numbers(f"through[{dim!r}]", (through or {}).get(dim, 0)) for dim in dims}
    cell = {dim: int(np.abs(result[dim].values - wanted[dim]).argmin()) for dim in dims}
    pairs = _pairs(_long_dimensions(result), names)
    kept = result[["outcome", "attractor" if kind_of(result) == "basins" else "settling_time"]]
    cuts = [kept.isel({d: k for d, k in cell.items() if d not in pair}).compute() for pair in pairs]

    figure, axes = _pair_panels(ax, len(pairs))
    if kind_of(result) == "basins":
        paint, keys = attractor_colours, attractor_keys(result)
    else:
        shade = shading(np.concatenate([cut["settling_time"].values.ravel() for cut in cuts]))
        paint, keys = functools.partial(colours, shades={"CONVERGED": shade}), outcome_keys()
        colour_bar(shade, axes, "settling time (s)", extend="max")
    for each, pair, cut in zip(axes, pairs, cuts, strict=True):
        draw_panel(each, cut, list(pair), paint)
        title(each, setting(result, cut, [dim for dim in dims if dim not in pair]))
    legend(figure if ax is None else axes[-1], keys)
    return figure


def _binned(hits: xr.DataArray, pair: tuple[str, str]) -> xr.DataArray:
    bins = int(np.clip(np.sqrt(hits.size / _POINTS_PER_BIN), 4, _MOST_BINS))
    places = [hits[name].values for name in pair]
    total, *edges = np.histogram2d(*places, bins=bins)  # type: ignore[call-overload]
    inside, *_ = np.histogram2d(*places, bins=edges, weights=hits.values)  # type: ignore[call-overload]
    centres = [
        (name, (own[1:] + own[:-1]) / 2, hits[name].attrs)
        for name, own in zip(pair, edges, strict=True)
    ]
    return xr.DataArray(inside / np.where(total > 0, total, np.nan), centres)


def projections(
    result: xr.Dataset, ax: Any = None, *, names: Sequence[str] | None = None, attractor: int = 0
) -> Figure:
    """For each pair of axes, shade the share of starts that converge, over all the other axes.

    Scattered starts, up to the first two million, are put in bins. An empty bin is left white.

    **Arguments:** `result`, from `region_of_attraction`, `stream` or `basins`; `ax`, an axes for
    each pair; `names`, the axes to pair, by default all; `attractor`, whose basin to shade.
    """
    _check_map(result)
    variable, code, text = "outcome", int(Outcome.CONVERGED), "converged share"
    if kind_of(result) == "basins":
        if attractor not in result["label"].values:
            raise unknown("attractor", attractor, map(str, result["label"].values))
        variable, code, text = (
            "attractor",
            attractor,
            f"share of {attractor_name(result, attractor)}",
        )
    choices, labels = _long_dimensions(result), result[variable]
    if scattered := "start" in labels.dims:
        for dim in set(choices) - {"start"}:
            raise InputError(f"result has several values of {dim}. Pick one with `result.isel`.")
        labels = labels.isel(start=slice(_MOST_POINTS)).squeeze(drop=True).compute()
        choices = [str(name) for name, values in labels.coords.items() if np.ptp(values.values)]
    pairs, hits = _pairs(choices, names), labels == code

    figure, axes = _pair_panels(ax, len(pairs))
    shade = mpl.cm.ScalarMappable(mpl.colors.Normalize(0, 1), _SHARE_SHADES)
    for each, pair in zip(axes, pairs, strict=True):
        share = _binned(hits, pair) if scattered else hits.mean(set(hits.dims) - set(pair))
        panel = xr.Dataset({"share": share})
        draw_panel(each, panel, list(pair), lambda p: shade.to_rgba(p["share"].values, bytes=True))
    colour_bar(shade, axes, text)
    return figure


def share_curve(result: xr.Dataset, ax: Any = None, *, x: str | None = None) -> Figure:
    """Draw a share against a parameter, with its confidence band.

    There is a curve for each attractor, and for each value of any other parameter.

    **Arguments:** `result`, from `converged_share` or `basins`, or a map of a `Box` or `Ball`;
    `ax`, the axes; `x`, the parameter, by default the one with the most values.
    """
    if not isinstance(result, xr.Dataset) or "share" not in result:
        result = share_of(result)
    share = result["share"]
    swept = [str(dim) for dim in share.dims if dim != "label"]
    if x is not None and x not in swept:
        raise unknown("parameter", x, swept)
    x = x or max(swept, key=result.sizes.__getitem__, default=None)
    others = {str(dim): size for dim, size in share.sizes.items() if dim != x}
    if np.prod(list(others.values())) > _MOST_CURVES:
        raise InputError(f"result has too many curves: {others}. Pick some with `result.isel`.")
    kept = result[[name for name in ("share", "share_low", "share_high") if name in result]]
    kept = kept.sortby(kept[x]) if x else kept.expand_dims("point")
    places = kept[x or "point"].values

    figure, (ax,) = panels(ax)
    keys = []
    for index in np.ndindex(*others.values()):
        curve = kept.isel(dict(zip(others, index, strict=True)))
        name, style = literal(setting(kept, curve, [dim for dim in others if dim != "label"])), {}
        if "label" in others:
            number = int(curve["label"])
            name = ", ".join(filter(None, [attractor_name(result, number), name]))
            style = {} if len(others) > 1 else {"color": attractor_colour(number), "linestyle": "-"}
        (line,) = ax.plot(places, curve["share"], marker=".", label=name or "share", **style)
        keys.append(line)
        if "share_low" in curve:
            band = (places, curve["share_low"], curve["share_high"])
            faint = {"color": line.get_color(), "alpha": 0.25}
            ax.fill_between(*band, linewidth=0 if len(places) > 1 else 6, **faint)
    if is_geometric(places):
        ax.set_xscale("log")
        ax.xaxis.set_minor_formatter("")
    if x is None:
        ax.set_xticks([])
    ax.set_xlabel(label(x, kept[x].attrs.get("units")) if x else "")
    ax.set_ylabel("share of starts" if "label" in others else "converged share")
    if "share_low" in kept:
        confidence, samples = result.attrs["confidence"], result.attrs["samples"]
        title(ax, f"{100 * confidence:g}% intervals, from {samples:,} starts")
    if others and keys:
        legend(ax, keys)
    return figure
