"""One run of a batch, again, as a full trajectory."""

import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import diffrax
import equinox as eqx
import numpy as np
import xarray as xr

from .._errors import InputError, unknown
from ..loop import ClosedLoop, describe, loop_revision
from ..results._names import coordinate_name, length_name
from ..results._results import versions
from ..results._storage import as_dataset
from ._angles import _declaring
from ._plan import check_loop, column_for
from ._simulate import Run, simulate
from ._worst import worst_runs

_SETTINGS = {"t1", "tolerance", "escape", "rtol", "atol"}
_REMEDY = "Give the loop that made the result."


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

    - `loop`: the loop that made the result. One with other parts, numbers or code is refused.
    - `result`: a batched result, narrowed to one run by `sel` or `isel` unless `worst` is given.
    - `worst`: the name of a metric. It picks the run that diverged or failed soonest or, if none
      did, the one where the metric is undefined or largest, or furthest past its limit.
    - `ts`: the times to save, as for `simulate`.
    - `solver`: by default, the recorded one with its default settings.
    """
    check_loop(loop)
    point = None if isinstance(result, xr.DataArray) else as_dataset(result)
    if point is None or not {"loop", "varied", "solver", "t1"} <= point.attrs.keys():
        raise InputError(
            "result has no record of how it was made. Select from the whole dataset that a "
            "batched verb returned, as in result.isel(start=3)."
        )
    if worst is not None:
        point = _worst(point, worst)
    values = {name: _value(point, name) for name in json.loads(point.attrs["varied"])}
    if "angles" in point.attrs:
        loop = _with_angles(loop, tuple(json.loads(point.attrs["angles"])))
    try:
        swept = {n: v for n, v in values.items() if column_for(loop, n).kind == "parameter"}
        loop = loop.with_parameters(swept)
    except InputError as error:
        raise InputError(f"loop is not the recorded one. {error} {_REMEDY}") from None
    _check_numbers(loop, json.loads(point.attrs["loop"]), swept)
    settings: Any = {name: float(point.attrs[name]) for name in _SETTINGS & point.attrs.keys()}
    if (length := length_name(values)) in point.coords:  # a margin's runs differ in length
        settings["t1"] = point[length].item()
    run = simulate(
        loop,
        {name: value for name, value in values.items() if name not in swept},
        ts=ts,
        solver=_recorded_solver(point.attrs["solver"]) if solver is None else solver,
        max_steps=point.attrs.get("max_steps"),
        **settings,
    )
    _check_code(loop_revision(run._problem()[0].revision), point.attrs)
    return run


def _with_angles(loop: ClosedLoop, angles: tuple[str, ...]) -> ClosedLoop:
    """The loop as `basins` ran it, with the angles that it found."""
    plant = loop.plant
    if angles == tuple(plant.angles):
        return loop
    return eqx.tree_at(lambda loop: loop.plant, loop, _declaring(plant, angles))


def _worst(result: xr.Dataset, name: str) -> xr.Dataset:
    name = json.loads(result.attrs.get("requirements", "{}")).get(name, name)
    if name not in result.data_vars:
        raise unknown("metric", name, map(str, result.data_vars))
    runs = result["outcome"]
    if extra := set(result[name].dims) - set(runs.dims):
        raise InputError(f"{name!r} is a vector along {extra}. Name a metric with one number.")
    return result.isel(worst_runs(result, name, runs.dims)) if runs.dims else result


def _value(point: xr.Dataset, name: str) -> np.ndarray:
    """What `name` was in the one run that `point` holds."""
    key = f"{name}.values" if f"{name}.values" in point.variables else name
    key = key if key in point.coords else coordinate_name(key)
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


def _check_numbers(loop: ClosedLoop, recorded: Any, swept: dict[str, np.ndarray]) -> None:
    """Refuse a loop that differs from the record, once that has this run's parameters too."""
    for path, value in swept.items():
        *branches, leaf = re.findall(r"[^.\[\], ]+", path)
        with contextlib.suppress(LookupError):  # other parts, which the comparison will name
            node = functools.reduce(lambda node, key: node[_key(node, key)], branches, recorded)
            node[_key(node, leaf)] = value.tolist()
    for path, mine, theirs in _differences(describe(loop), recorded, "loop"):
        if path != "loop.hardware.queue":  # room for the longest delay in the batch
            raise InputError(f"{path} is {mine}, but the result records {theirs}. {_REMEDY}")


def _key(node: Any, key: str) -> Any:
    return int(key) if isinstance(node, list) else key


def _check_code(revision: str, record: Mapping[Any, Any]) -> None:
    if record.get("revision", revision) == revision:
        return
    if record["versions"] == versions():
        raise InputError(
            "The loop's code, or a value that it reads, was edited after the result was made. "
            "Undo the edit, or make the result again."
        )
    warnings.warn(
        "The loop's code does not trace as it did when the result was made. Either it was "
        f"edited, or that comes of the other versions that made it: {record['versions']}.",
        stacklevel=3,
    )


def _differences(mine: Any, theirs: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(mine, dict) and isinstance(theirs, dict):
        for key in mine | theirs:
            yield from _differences(mine.get(key), theirs.get(key), f"{path}.{key}")
    elif isinstance(mine, list) and isinstance(theirs, list) and len(mine) == len(theirs):
        for position, pair in enumerate(zip(mine, theirs, strict=True)):
            yield from _differences(*pair, f"{path}[{position}]")
    elif json.dumps(mine) != json.dumps(theirs):
        yield path, mine, theirs
