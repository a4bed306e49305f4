"""Runs as labelled datasets, alone or side by side."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._errors import InputError
from ..loop import ClosedLoop, Controller, Metric, describe
from ..loop import metrics as library
from ..loop._snapshot import named_parts
from ..results._results import check_metric_names, settings, variables, versions
from ._plan import check_loop, checked_metrics
from ._simulate import RTOL, VERDICT, Run, simulate


def _series(run: Run) -> dict[str, dict[str, Any]]:
    """Everything that a run saved, by role and then by name."""
    names = run.samples.names
    outputs = dict(zip(names.outputs, np.asarray(run.samples.outputs).T, strict=True))
    return {
        "state": dict(zip(names.states, np.asarray(run.x).T, strict=True)),
        "output": {name: v for name, v in outputs.items() if name not in names.states},
        "input": dict(zip(names.inputs, np.asarray(run.u).T, strict=True)),
        "signal": run.signals,
        "controller_state": named_parts(run.controller_state),
    }


def run_dataset(run: Run, metrics: Mapping[str, Metric] | None = None) -> xr.Dataset:
    """A variable for each state, input and signal, whose attribute "role" says which it is.

    A metric that has the name of a signal, such as "error", becomes "metric.error".
    """
    if run.t.ndim > 1:
        raise InputError("This Run holds a batch. Pick one with jax.tree.map(lambda a: a[0], run).")
    plant, series = run.loop.plant, _series(run)
    taken = {"t", "controller", *(name for named in series.values() for name in named)}
    metrics = {
        f"metric.{name}" if name in taken else name: metric
        for name, metric in checked_metrics({} if metrics is None else metrics).items()
    }
    check_metric_names(metrics, ())
    report: dict[str, Any] = {name: np.array([getattr(run, name)]) for name in VERDICT}
    measured = run.measure(metrics) if metrics else {}
    report["steps"] = np.zeros(1)
    report |= {"metrics": {name: np.array([value]) for name, value in measured.items()}}
    found = {name: v[0] for name, v in variables(report, {"run": 1}).items() if name != "steps"}
    for role, named in series.items():
        for name, values in named.items():
            key = f"{role}.{name}" if name in found or name == "t" else name
            dims = ("t", *(f"{key}.axis{k}" for k in range(values.ndim - 1)))
            unit = {"units": plant.units[name]} if name in plant.units else {}
            found[key] = xr.Variable(dims, np.asarray(values), {"role": role} | unit)
    trial, accuracy, _ = run._problem()
    record = {
        "kind": "run",
        "loop": json.dumps(describe(run.loop)),
        "outputs": json.dumps(list(plant.output_names)),
        **settings(trial, accuracy),
        "versions": versions(),
    }
    return xr.Dataset(found, {"t": ("t", np.asarray(run.t), {"units": "s"})}, record)


def side_by_side(runs: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """What the runs have in common, along a new dimension, "controller"."""
    first = next(iter(runs.values()))
    if not all(run["t"].equals(first["t"]) for run in runs.values()):
        raise InputError("The runs have different times. Give each the same t1 and ts.")
    shared = [
        name
        for name, variable in first.data_vars.items()
        if variable.attrs.get("role") != "controller_state"
        and all(name in run and run[name].shape == variable.shape for run in runs.values())
    ]
    ours = {n: f"{first[n].attrs['role']}.{n}" for n in shared if n == "controller"}
    parts = [run[shared].rename(ours) for run in runs.values()]
    joined = xr.concat(parts, "controller", join="exact")
    loops = {name: json.loads(run.attrs["loop"]) for name, run in runs.items()}
    return joined.assign_coords(controller=list(runs)).assign_attrs(
        kind="comparison", loop=json.dumps(loops)
    )


def _input(now: Any) -> Any:
    """Not by its name, which a state may have taken."""
    return now.u


def compare(
    loop: ClosedLoop,
    x0: Any = None,
    *,
    controllers: Mapping[str, Controller],
    t1: float,
    metrics: Mapping[str, Metric] | None = None,
    ts: Any = None,
    tolerance: float | None = None,
    escape: float | None = None,
    rtol: float = RTOL,
    atol: float | None = None,
    solver: Any = None,
    max_steps: int | None = None,
) -> xr.Dataset:
    """Run several controllers in turn on the loop's plant, reference and hardware.

    **Arguments:** `controllers`, names with controllers, each of which takes the place of the
    loop's own; `metrics`, by default the error's ISE and the input's ISE and peak. The rest are
    those of `simulate`.

    **Returns:** a dataset with the dimensions "controller" and "t". It holds the outcomes, the
    metrics and the trajectories. `summary` makes its table, and `plots.overlay` draws it.
    """
    check_loop(loop)
    if not isinstance(controllers, Mapping) or not controllers:
        raise InputError(f"controllers is {controllers!r}. Give a dictionary of them by name.")
    if metrics is None:
        metrics = {
            "error_ise": library.ise("error"),
            "input_ise": library.ise(_input),
            "input_peak": library.peak(_input),
        }
    loops = {}
    for name, controller in controllers.items():
        try:
            loops[str(name)] = dataclasses.replace(loop, controller=controller)
        except InputError as error:
            raise InputError(f"Controller {name!r}: {error}") from error
    options: dict[str, Any] = {"tolerance": tolerance, "escape": escape, "rtol": rtol, "atol": atol}
    options |= {"t1": t1, "ts": ts, "solver": solver, "max_steps": max_steps}
    return side_by_side(
        {name: run_dataset(simulate(each, x0, **options), metrics) for name, each in loops.items()}
    )
