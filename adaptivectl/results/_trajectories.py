"""Runs as labelled datasets, alone or side by side."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._errors import InputError
from ..loop import Metric, checked_metrics, describe
from ..loop._snapshot import named_parts
from ._names import VERDICT
from ._results import check_metric_names, settings, variables, versions


def _series(run: Any) -> dict[str, dict[str, Any]]:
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


def run_dataset(run: Any, metrics: Mapping[str, Metric] | None = None) -> xr.Dataset:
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
