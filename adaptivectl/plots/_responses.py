"""Runs against time, alone or overlaid."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._errors import InputError, unknown
from ..results._storage import as_dataset
from ..results._tables import by_element
from ..results._trajectories import side_by_side
from ._style import label, legend, literal, panels

_MOST_LISTED = 8
_MOST_PANELS = 24
_REFERENCE: Any = {"color": "0.25", "linestyle": ":", "linewidth": 1.0, "label": "reference"}


def _over_time(result: Any) -> xr.Dataset:
    dataset = as_dataset(result)
    if "t" not in dataset.dims:
        raise InputError("result holds no trajectory. Give what simulate or compare returned.")
    return dataset


def _with_role(result: xr.Dataset, *roles: str) -> list[str]:
    return [str(name) for name, v in result.data_vars.items() if v.attrs.get("role") in roles]


def _series(result: xr.Dataset, name: str) -> dict[str, xr.DataArray]:
    """The numbers that `name` stands for: one signal, or each element of a vector."""
    whole = name if name in result else name.partition("[")[0]
    if whole not in result or "t" not in result[whole].dims:
        raise unknown("signal", name, [str(n) for n, v in result.items() if "t" in v.dims])
    parts = {str(n): v for n, v in by_element(result[[whole]]).data_vars.items()}
    if name != whole and name not in parts:
        raise unknown("signal", name, parts)
    if name != whole or len(parts) == 1:
        return {name: parts.get(name, next(iter(parts.values())))}
    if result[whole].attrs["role"] == "controller_state":  # named as they are in starts
        return {f"{name}{k + 1}": values for k, values in enumerate(parts.values())}
    return parts


def _reference(result: xr.Dataset, name: str) -> np.ndarray | None:
    """What the output `name` was asked to follow."""
    names = {"reference", "signal.reference"} & set(_with_role(result, "signal"))
    if not names:
        return None
    wanted = result[names.pop()].isel(controller=0, missing_dims="ignore").data.T
    return dict(zip(json.loads(result.attrs["outputs"]), wanted, strict=False)).get(name)


def _default_groups(run: xr.Dataset) -> list[tuple[str, list[str]]]:
    """A panel for the states of each unit, then the inputs, the signals and the weights."""
    groups: dict[tuple[str, str], list[str]] = {}
    for role in ("state", "output", "input"):
        for name in _with_role(run, role):
            groups.setdefault((role, run[name].attrs.get("units", "")), []).append(name)
    dull = {"reference", "command"} | (set() if "reference" in run else {"error"})
    rest = [name for name in _with_role(run, "signal", "controller_state") if name not in dull]
    plant = [
        (names[0] if len(names) == 1 else f"{role}s", names) for (role, _), names in groups.items()
    ]
    return [*plant, *(("weights" if name == "w" else name, [name]) for name in rest)][:_MOST_PANELS]


def _time_panels(ax: Any, count: int) -> tuple[Figure, list[Axes]]:
    columns = 1 if count <= 5 else 2 if count <= 12 else 3
    figure, axes = panels(ax, count, columns=columns, size=(5.2, 1.6 + 1 / count), sharex=True)
    for each in axes[-columns:] if ax is None else axes:
        each.set_xlabel("time (s)")
    for each in axes:
        each.margins(x=0.01)
    return figure, axes


def trajectory(run: Any, ax: Any = None, *, signals: Sequence[str] | None = None) -> Figure:
    """Draw a run's states, inputs, signals and controller state against time, in up to 24 panels.

    **Arguments:** `run`, from `simulate` or `load`; `signals`, names to draw, a panel for each;
    `ax`, an axes for each panel.
    """
    run = _over_time(run)
    if "controller" in run.dims:
        return overlay(run, ax, signals=signals)
    signals = [signals] if isinstance(signals, str) else signals
    groups = [(name, [name]) for name in signals] if signals else _default_groups(run)
    figure, axes = _time_panels(ax, len(groups))
    for each, (heading, names) in zip(axes, groups, strict=True):
        series = {key: v for name in names for key, v in _series(run, name).items()}
        lines = [each.plot(run.t, v, linewidth=1.2, label=literal(k))[0] for k, v in series.items()]
        wanted = [r for name in names if (r := _reference(run, name)) is not None]
        lines += [each.plot(run.t, values, **_REFERENCE)[0] for values in wanted][:1]
        each.set_ylabel(label(heading, next(iter(series.values())).attrs.get("units")))
        if 1 < len(lines) <= _MOST_LISTED:
            legend(each, lines, loc="best", ncols=4, columnspacing=1, handlelength=1.4)
    return figure


def overlay(runs: Any, ax: Any = None, *, signals: Sequence[str] | None = None) -> Figure:
    """Draw several runs over each other, with a panel for each state and input.

    **Arguments:** `runs`, from `compare`, or a dictionary of runs with the same saved times;
    `signals`, names to draw instead; `ax`, an axes for each panel.
    """
    if isinstance(runs, Mapping) and not isinstance(runs, xr.Dataset):
        runs = side_by_side({str(name): _over_time(run) for name, run in runs.items()})
    runs = _over_time(runs)
    if "controller" not in runs.dims:
        raise InputError("runs is one run. Give what compare returned, or a dictionary of runs.")
    inputs = _with_role(runs, "input")
    default = [*_with_role(runs, "output", "state")[: _MOST_PANELS - len(inputs)], *inputs]
    names = [signals] if isinstance(signals, str) else signals or default
    series = {key: v for name in names for key, v in _series(runs, name).items()}
    figure, axes = _time_panels(ax, len(series))
    keys = {}
    for each, (name, values) in zip(axes, series.items(), strict=True):
        for position, who in enumerate(runs["controller"].values):
            dashes = ("-", "--", "-.")[position % 3]  # so that it also reads in black and white
            style: Any = {"linewidth": 1.2, "linestyle": dashes, "label": literal(who)}
            keys[position] = each.plot(runs.t, values[position], **style)[0]
        if (wanted := _reference(runs, name)) is not None:
            keys[-1] = each.plot(runs.t, wanted, **_REFERENCE)[0]
        each.set_ylabel(label(name, values.attrs.get("units")))
    legend(figure if ax is None else axes[0], keys.values())
    return figure
