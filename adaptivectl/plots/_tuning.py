"""How tuning went, what it changed, and the compromise between two costs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._errors import InputError
from ..loop import Outcome
from ..results._storage import as_dataset
from ..results._tables import by_element
from ..runs._plan import column_for
from ..runs._simulate import simulate
from ..tuning.tune._result import Tuned
from ._responses import overlay
from ._style import COLOURS, legend, literal, panels

_MOST_LISTED, _MOST_DRAWN = 8, 50
_SIMULATE_OPTIONS = {"tolerance", "escape", "rtol", "atol", "solver", "max_steps"}
_FIGURES = ("cost", "lost", "excess", "converged")


def _scale(values: Any) -> str:
    """Logarithmic for positive values that span more than a factor of a hundred."""
    finite = np.asarray(values)[np.isfinite(values)]
    return "log" if finite.size and 0 < 100 * finite.min() < finite.max() else "linear"


def tuning_history(tuned: Any, ax: Any = None) -> Figure:
    """Draw the cost, any broken limits and lost starts, and the parameters, by iteration.

    **Arguments:** `tuned`, from `tune` or `load`; `ax`, three axes. The upper panels have a line
    for each guess, and the last shows up to 50 of the winning guess's numbers.
    """
    history = as_dataset(tuned)
    if "iteration" not in history.dims:
        raise InputError("tuned holds no history. Give what tune returned.")
    figure, axes = panels(ax, 3, columns=1, size=(5.4, 2.0), sharex=True)
    costs, shares, parameters = axes
    winner = int(history.attrs["best_guess"])
    for guess in history["guess"].values:
        own = history.sel(guess=guess)
        style: Any = {
            "drawstyle": "steps-post",
            "linestyle": "-",
            "alpha": 1 if guess == winner else 0.3,
        }
        costs.plot(own["iteration"], own["cost"], color=COLOURS[0], **style)
        series = {"starts converged": own["converged"]}
        if history["lost"].any():
            series["starts lost"] = own["lost"]
        if history["excess"].any():
            series["limit exceeded by"] = own["excess"].clip(max=1)
        for colour, (name, values) in zip(COLOURS, series.items(), strict=False):
            named: Any = {"label": name} if guess == winner else {}
            shares.plot(own["iteration"], 100 * values, color=colour, **style, **named)
    costs.set(ylabel="cost", yscale=_scale(history["cost"].values))
    shares.set(ylabel="per cent", ylim=(-5, 105))
    legend(shares)
    _draw_parameters(parameters, history.sel(guess=winner, drop=True))
    parameters.set_xlabel("iteration")
    parameters.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _draw_parameters(ax: Axes, history: xr.Dataset) -> None:
    paths = [n for n, v in history.data_vars.items() if "iteration" in v.dims and n not in _FIGURES]
    series = list(by_element(history[paths]).data_vars.items())
    series = series[:: -(-len(series) // _MOST_DRAWN)]
    lines = [
        ax.plot(history["iteration"], values, drawstyle="steps-post", label=literal(name))[0]
        for name, values in series
    ]
    ax.set(ylabel="parameters", yscale=_scale(np.array([values for _, values in series])))
    if len(lines) <= _MOST_LISTED:
        legend(ax, lines, loc="upper center", bbox_to_anchor=(0.5, -0.35), ncols=3)


def before_and_after(
    tuned: Tuned, ax: Any = None, *, x0: Any = None, signals: Sequence[str] | None = None
) -> Figure:
    """Draw the responses of the original loop and of the tuned one.

    **Arguments:** `x0`, as for `simulate`, by default the first tuning start with its plant
    parameters; `signals` and `ax`, as for `overlay`.
    """
    if not isinstance(tuned, Tuned):
        raise InputError(f"tuned is a {type(tuned).__name__}. Give what tune returned.")
    varied = {}
    if x0 is None:
        first = dict(zip(tuned.starts.names, tuned.starts.rows(0, 1)[0], strict=True))
        varied = {n: v for n, v in first.items() if column_for(tuned.loop, n).kind == "parameter"}
        x0 = {name: value for name, value in first.items() if name not in varied}
    options: Any = {k: v for k, v in tuned.options.items() if k in _SIMULATE_OPTIONS}
    runs = {
        name: simulate(loop.with_parameters(varied), x0, t1=tuned.t1, **options)
        for name, loop in (("before", tuned.original), ("after", tuned.loop))
    }
    figure = overlay(runs, ax, signals=signals)
    if runs["before"].outcome == Outcome.DIVERGED != runs["after"].outcome:
        # On the scale of a run that escapes, the tuned one would be a flat line.
        for axes in figure.axes if ax is None else np.ravel(ax):
            after = next(line for line in axes.lines[::-1] if line.get_label() == "after")
            values = np.asarray(after.get_ydata(), float)
            low, high = np.nanmin(values), np.nanmax(values)
            if high > low:
                axes.set_ylim(2 * low - high, 2 * high - low)
    return figure


def trade_off(curve: Any, ax: Any = None) -> Figure:
    """Draw one cost against the other, for each tuned compromise and for the original loop.

    **Arguments:** `curve`, from `trade_off` or `load`.
    """
    curve = as_dataset(curve)
    costs = [values for values in curve.data_vars.values() if "before" in values.attrs]
    if len(costs) != 2:
        raise InputError("curve holds no trade-off. Give what trade_off returned.")
    figure, (axes,) = panels(ax)
    good = curve["succeeded"].values.astype(bool)
    axes.plot(*(cost[good] for cost in costs), "o-", markersize=4, label="tuned")
    before = [cost.attrs["before"] for cost in costs]
    if np.isfinite(before).all():
        axes.plot(*before, "s", color=COLOURS[1], label="before tuning")
    if not good.all():
        axes.plot(*(cost[~good] for cost in costs), "x", color="0.4", label="did not succeed")
    scales = [_scale(np.append(cost, first)) for cost, first in zip(costs, before, strict=True)]
    axes.set(xscale=scales[0], yscale=scales[1])
    axes.set(xlabel=literal(costs[0].name), ylabel=literal(costs[1].name))
    legend(axes)
    return figure
