"""Pass rates against requirements, and Sobol indices."""

import json
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .._errors import InputError
from ..results._requirements import limit_text
from ..results._storage import as_dataset
from ..results._tables import kind_of
from ._style import COLOURS, evenly_picked, legend, literal, panels, setting, title

_MOST_SETTINGS, _MOST_PANELS, _MOST_FACTORS, _MOST_POINTS = 7, 12, 20, 2000
_MARKERS = {"pass": "o", "unsure": "s", "fail": "X"}
_LIMIT: dict[str, Any] = {"color": "0.2", "linewidth": 0.8, "linestyle": "--"}


def _whiskers(found: xr.Dataset, name: str) -> np.ndarray:
    return np.array([abs(found[f"{name}_{end}"] - found[name]) for end in ("low", "high")])


def _draw_rates(ax: Axes, found: xr.Dataset, offset: float, colour: str) -> None:
    rows, rates = np.arange(found.sizes["requirement"]) + offset, found["pass_rate"].values
    ax.errorbar(rates, rows, xerr=_whiskers(found, "pass_rate"), fmt="none", ecolor=colour)
    for verdict, marker in _MARKERS.items():
        own = found["verdict"].values == verdict
        ax.scatter(rates[own], rows[own], 30, colour, marker=marker, zorder=3)


def _draw_spread(ax: Axes, values: xr.DataArray, text: str, colour: str) -> Any:
    """The share of runs at or below each value. Those with none keep it short of the top."""
    known = np.sort(values.values[np.isfinite(values.values)])
    shown = np.linspace(0, known.size - 1, min(known.size, _MOST_POINTS)).round().astype(int)
    steps = np.r_[known[:1], known[shown]], np.r_[[0][: known.size], shown + 1] / values.size
    return ax.step(*steps, where="post", linewidth=1.2, color=colour, linestyle="-", label=text)[0]


def requirements(report: Any, ax: Any = None) -> Figure:
    """Draw the pass rates with their intervals, then each metric's distribution and its limits.

    **Arguments:** `report`, from `verify`; `ax`, an axes for the rates, and one for each limit.
    """
    found = as_dataset(report)
    if kind_of(found) != "verification":
        raise InputError("report holds no requirements. Give what `verify` returned.")
    held = json.loads(found.attrs["requirements"])
    limited = list(held)[1:_MOST_PANELS]
    figure, (first, *others) = panels(ax, 1 + len(limited), size=(3.6, 2.9))
    swept = {str(dim): size for dim, size in found["verdict"].sizes.items() if dim != "requirement"}
    picks, lines = evenly_picked(swept, _MOST_SETTINGS), []
    for k, (pick, colour) in enumerate(zip(picks, COLOURS, strict=False)):
        own = found.isel(pick)
        text = literal(setting(found, own, swept))
        _draw_rates(first, own, 0.6 * (k + 0.5) / len(picks) - 0.3, colour)
        lines += first.plot([], [], color=colour, linestyle="-", label=text)
        for each, name in zip(others, limited, strict=True):
            _draw_spread(each, own[held[name]], text, colour)

    first.axvline(found.attrs["required_pass_rate"], **_LIMIT)
    first.set_yticks(range(len(held)), list(map(literal, held)))
    first.set(xlabel="pass rate", ylim=(len(held) - 0.5, -0.5))
    first.xaxis.set_major_formatter(PercentFormatter(1))
    first.locator_params("x", nbins=4)
    title(first, "passed" if found.attrs["passed"] else "not passed")
    for each, name in zip(others, limited, strict=True):
        values = found[held[name]]
        ends = values.attrs["least"], values.attrs["most"]
        for end in filter(np.isfinite, ends):
            each.axvline(end, **_LIMIT)
        each.set(xlabel=literal(name), ylabel="runs at or below", ylim=(0, 1.02))
        each.yaxis.set_major_formatter(PercentFormatter(1))
        failures = int(found["failures"].sel(requirement=name).sum())
        missing = int(values.isnull().sum())
        without = f", {missing:,} with no value" * bool(missing)
        title(each, f"{limit_text(*ends)}\n{failures:,} of {values.size:,} fail{without}")
    keys = [
        first.plot([], [], marker, color="0.3", label=verdict)[0]
        for verdict, marker in _MARKERS.items()
        if (found["verdict"] == verdict).any()
    ]
    legend(figure if ax is None else first, keys + lines * bool(swept))
    return figure


def sobol_indices(result: xr.Dataset, ax: Any = None) -> Figure:
    """Draw each metric's factors in order of their total index, with intervals.

    Each metric at each setting gets a panel, up to 12 evenly picked, of its 20 main factors.

    **Arguments:** `result`, from `sensitivity`; `ax`, an axes for each panel.
    """
    if kind_of(result) != "sensitivity":
        raise InputError("result holds no Sobol indices. Give what `sensitivity` returned.")
    rest = {str(dim): size for dim, size in result["mean"].sizes.items()}
    picks, count = evenly_picked(rest, _MOST_PANELS), min(result.sizes["factor"], _MOST_FACTORS)
    figure, axes = panels(ax, len(picks), size=(4.0, 1.4 + 0.35 * count), sharex=True)
    for each, pick in zip(axes, picks, strict=True):
        own = result.isel(pick)
        own = own.isel(factor=np.argsort(-own["total"].values, kind="stable")[:count])
        bars = [
            each.barh(
                np.arange(count) + offset,
                own[name].values,
                0.4,
                xerr=_whiskers(own, name),
                color=colour,
                label=name.replace("_", " "),
                error_kw={"linewidth": 0.8},
            )
            for name, offset, colour in (
                ("total", -0.2, COLOURS[0]),
                ("first_order", 0.2, COLOURS[4]),
            )
        ]
        each.set_yticks(range(count), list(map(literal, own["factor"].values)))
        each.set(xlabel="share of the variance", xlim=(0, 1), ylim=(count - 0.5, -0.5))
        name = own["metric"].item() + " (by rank)" * bool(own["missing_share"])
        where = setting(result, own, rest.keys() - {"metric"})
        title(each, "\n".join(filter(None, [name, where])))
    legend(figure if ax is None else axes[-1], bars)
    return figure
