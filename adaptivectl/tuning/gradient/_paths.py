"""Finds the place in a plan's rows of everything that a derivative is taken with respect to."""

import itertools
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..._errors import InputError
from ...loop import ClosedLoop, parameter, parameter_paths
from ...results._memory import check_fits
from ...runs._default_start import WithDefaults, default_states
from ...runs._plan import Plan, as_starts, check_loop, column_for
from ...runs._starts import Starts

START = "start"
# For each run. The derivatives of its whole report are held, and those of the cost are copied.
_BYTES_PER_COLUMN, _BYTES_PER_DERIVATIVE = 8, 64


def listed(label: str, names: Any) -> list[str]:
    """One name, or several, as a list."""
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not given or not all(isinstance(name, str) for name in given):
        raise InputError(f"{label} is {names!r}. Give paths, as in ['controller.eta'].")
    return given


def expanded(loop: ClosedLoop, name: str) -> list[str]:
    """Every parameter path under the prefix `name`, or else `name` itself."""
    if name in loop.plant.state_names:
        return [name]
    under = [path for path in parameter_paths(loop) if path.startswith((f"{name}.", f"{name}["))]
    return under or [name]


def numbered(loop: ClosedLoop) -> ClosedLoop:
    """`loop` with a serial number for each of its numbers, to tell what a path covers."""
    counter = itertools.count()

    def number(leaf: Any) -> Any:
        if not eqx.is_inexact_array_like(leaf):
            return leaf
        return np.fromiter(counter, float, np.size(leaf)).reshape(np.shape(leaf))

    return jax.tree.map(number, loop)


def plan_for(loop: ClosedLoop, starts: Any, wrt: Any) -> tuple[Plan, dict[str, np.ndarray]]:
    """A plan whose rows hold all of `wrt`, and the positions of each name in a row."""
    check_loop(loop)
    starts, states = as_starts(loop, starts), loop.plant.state_names
    names = list(dict.fromkeys(p for name in listed("wrt", wrt) for p in expanded(loop, name)))
    whole_start = START in names and START not in states
    wanted = [n for name in names for n in (states if whole_start and name == START else [name])]
    columns = [column_for(loop, name) for name in wanted if name not in starts.names]
    for column in columns:
        if column.kind == "controller_state":
            raise InputError(f"wrt names {column.name!r}, but starts does not. Give it there too.")
        if column.kind == "parameter" and parameter(loop, column.name) is None:
            raise InputError(f"wrt names {column.name!r}, which is not set. Give it a value.")
    paths = [column.name for column in columns if column.kind == "parameter"]
    check_apart(loop, paths, starts)
    over = {path: np.asarray(parameter(loop, path))[None] for path in paths}
    plan = Plan(loop, starts, over)
    numbers = len(wanted) + sum(values.size - 1 for values in over.values())
    check_fits(plan.count, _BYTES_PER_COLUMN * plan.width + _BYTES_PER_DERIVATIVE * numbers)
    if unnamed := [name for name in states if name in wanted and name not in plan.starts.names]:
        plan = Plan(loop, _with_default_states(plan, unnamed), over)

    counter = itertools.count()
    places = {c.name: np.fromiter(counter, int, c.size).reshape(c.shape) for c in plan.columns}
    if whole_start:
        places[START] = np.array([places[name] for name in states])
    return plan, {name: places[name] for name in names}


def check_apart(loop: ClosedLoop, paths: list[str], starts: Starts) -> None:
    """Refuse paths that share a number, with each other or with what the starts set."""
    varied = [name for name in starts.names if column_for(loop, name).kind == "parameter"]
    if len(paths + varied) < 2:
        return
    serials = numbered(loop)
    owners: dict[float, str] = {}
    for path in paths + varied:
        covered = parameter(serials, path)
        for serial in [] if covered is None else np.ravel(covered).tolist():
            if serial in owners:
                raise InputError(f"{owners[serial]!r} and {path!r} overlap. Name each number once.")
            owners[serial] = path


def _with_default_states(plan: Plan, states: list[str]) -> WithDefaults:
    """The plan's starts, with a column for each of `states`. Defaults may vary with the plant."""
    given = dict(zip(plan.starts.names, plan.starts.rows(0, plan.count).T, strict=True))
    defaults = default_states(plan.given, given, plan.count)
    return WithDefaults(given, {name: defaults[name] for name in states})
