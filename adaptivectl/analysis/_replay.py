"""One run of a batch, again, as a full trajectory."""

import json
import re
from collections.abc import Iterator
from typing import Any

import diffrax
import numpy as np
import xarray as xr

from .._errors import InputError, unknown
from ..loop import ClosedLoop, Outcome, describe
from ._plan import check_loop, column_for
from ._simulate import Run, simulate
from ._storage import as_dataset

_SETTINGS = ("t1", "tolerance", "escape", "rtol", "atol")


def replay(
    loop: ClosedLoop,
    result: Any,
    *,
    worst: str | None = None,
    ts: Any = None,
    solver: diffrax.AbstractSolver | None = None,
) -> Run:
    """Simulate one run of a batch again, with its start, parameters, noise and settings.

    **Arguments:**

    - `loop`: the loop that made the result. One with other parts or numbers is refused; a change
      to the code inside a part cannot be seen.
    - `result`: a batched result, narrowed to one run by `sel` or `isel` unless `worst` is given.
    - `worst`: the name of a metric. It picks the run that diverged or failed soonest or, if none
      did, the one where the metric is undefined or largest.
    - `ts`: the times to save, as for `simulate`.
    - `solver`: by default, the recorded one with its default settings.
    """
    check_loop(loop)
    point = None if isinstance(result, xr.DataArray) else as_dataset(result)
    if point is None or not {"loop", "varied", "solver", *_SETTINGS} <= point.attrs.keys():
        raise InputError(
            "result has no record of how it was made. Select from the whole dataset that a "
            "batched verb returned, as in result.isel(start=3)."
        )
    if worst is not None:
        point = _worst(point, worst)
    names, recorded = json.loads(point.attrs["varied"]), json.loads(point.attrs["loop"])
    _check_same(loop, recorded, names)
    values = {name: _value(point, name) for name in names}
    swept = {n: v for n, v in values.items() if column_for(loop, n).kind == "parameter"}
    settings: Any = {name: float(point.attrs[name]) for name in _SETTINGS}
    if "t1" in point.coords:  # a margin's runs differ in length
        settings["t1"] = point["t1"].item()
    return simulate(
        loop.with_parameters(swept),
        {name: value for name, value in values.items() if name not in swept},
        ts=ts,
        solver=_recorded_solver(point.attrs["solver"]) if solver is None else solver,
        max_steps=point.attrs.get("max_steps"),
        **settings,
    )


def _worst(result: xr.Dataset, name: str) -> xr.Dataset:
    if name not in result.data_vars:
        raise unknown("metric", name, map(str, result.data_vars))
    runs = result["outcome"]
    if extra := set(result[name].dims) - set(runs.dims):
        raise InputError(f"{name!r} is a vector along {extra}. Name a metric with one number.")
    ended = runs.isin([Outcome.DIVERGED, Outcome.FAILED])
    badness = (-result["end_time"]).where(ended) if ended.any() else result[name].fillna(np.inf)
    position = np.nanargmax(badness.broadcast_like(runs).transpose(*runs.dims).values)
    return result.isel(dict(zip(runs.dims, np.unravel_index(position, runs.shape), strict=True)))


def _value(point: xr.Dataset, name: str) -> np.ndarray:
    """What `name` was in the one run that `point` holds."""
    key = f"{name}.values" if f"{name}.values" in point.variables else name
    if key not in point.variables:
        raise InputError(f"result has lost its coordinate {name!r}. Select without drop=True.")
    across = [dim for dim in point[key].dims if not str(dim).startswith(f"{name}.axis")]
    if several := {dim: point.sizes[dim] for dim in across if point.sizes[dim] != 1}:
        raise InputError(
            f"result does not hold just one run: it has {several}. Pick one with sel or isel, or "
            "give worst='the name of a metric'."
        )
    return point[key].squeeze(across).values


def _recorded_solver(name: str) -> diffrax.AbstractSolver | None:
    if name == "default":
        return None
    kind = getattr(diffrax, name, None)
    if not (isinstance(kind, type) and issubclass(kind, diffrax.AbstractRungeKutta)):
        raise InputError(f"result was made by the solver {name}. Give that one as `solver`.")
    return kind()


def _check_same(loop: ClosedLoop, recorded: Any, varied: list[str]) -> None:
    """Refuse a loop that differs from the record, other than in the parameters that varied."""

    def at(path: str) -> Any:
        node = recorded
        for key in re.findall(r"[^.\[\], ]+", path):
            node = node[int(key) if isinstance(node, list) else key]
        return node

    remedy = "Give the loop that made the result."
    try:
        paths = [name for name in varied if column_for(loop, name).kind == "parameter"]
        loop = loop.with_parameters({path: at(path) for path in paths})
    except InputError as error:
        raise InputError(f"loop is not the recorded one. {error} {remedy}") from None
    for path, mine, theirs in _differences(describe(loop), recorded, "loop"):
        if path != "loop.hardware.queue":  # room for the longest delay in the batch
            raise InputError(f"{path} is {mine}, but the result records {theirs}. {remedy}")


def _differences(mine: Any, theirs: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(mine, dict) and isinstance(theirs, dict):
        for key in mine | theirs:
            yield from _differences(mine.get(key), theirs.get(key), f"{path}.{key}")
    elif isinstance(mine, list) and isinstance(theirs, list) and len(mine) == len(theirs):
        for position, pair in enumerate(zip(mine, theirs, strict=True)):
            yield from _differences(*pair, f"{path}[{position}]")
    elif json.dumps(mine) != json.dumps(theirs):
        yield path, mine, theirs
