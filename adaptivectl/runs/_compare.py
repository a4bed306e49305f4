"""Several controllers on one plant."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import xarray as xr

from .._errors import InputError
from ..engine import Progress
from ..loop import ClosedLoop, Controller, Metric
from ..loop import metrics as library
from ..results._trajectories import run_dataset, side_by_side
from ._plan import check_loop
from ._simulate import RTOL, simulate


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
    progress: Progress | None = None,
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
    runs = {}
    for name, each in loops.items():
        runs[name] = run_dataset(simulate(each, x0, **options), metrics)
        if progress is not None:
            progress(len(runs), len(loops))
    return side_by_side(runs)
