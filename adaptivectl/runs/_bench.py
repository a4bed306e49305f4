"""How fast each way of running a batch is on this computer."""

import contextlib
import itertools
import os
import platform
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

from .._errors import InputError, positive_number, whole_number
from ..engine import Execution, Progress, on_host
from ..loop import ClosedLoop
from ..results._results import versions
from ._plan import Plan
from ._sweep import Options, Sweep

# Both precisions run at tolerances that float32 can meet, so that they do the same work.
_TOLERANCES: Options = {"rtol": 1e-5}
_REPEATS = 3


def _setups() -> list[Options]:
    paths = [("cpu", "lanes"), ("cpu", "xla"), ("cpu", "diffrax")]
    with contextlib.suppress(InputError):  # no GPU
        Execution(device="gpu")
        paths.append(("gpu", "lanes"))
    if jax.default_backend() == "gpu":
        paths.append(("gpu", "diffrax"))
    pairs: Any = itertools.product(("float64", "float32"), paths)
    return [{"device": d, "engine": e, "precision": precision} for precision, (d, e) in pairs]


def _timed(sweep: Sweep, rows: np.ndarray) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    report, _ = sweep.batch.run(len(rows), lambda first, last: rows[first:last])
    return time.perf_counter() - began, report["outcome"]


@on_host
def bench(
    loop: ClosedLoop,
    starts: Any,
    *,
    t1: float,
    sizes: Sequence[int] = (1, 10, 100, 1_000, 10_000, 100_000, 1_000_000),
    patience: float = 3.0,
    escape: float | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Time a map of this loop on each device, engine and precision, at rtol 1e-5.

    Each batch is drawn at random from `starts`. A size that would take over `patience` seconds
    is left out, as NaN.

    **Returns:** `throughput` (runs a second) for each `setup` and `size`; `compile_time`;
    `agreement`, the share of labels equal to those of the CPU in float64; and the attribute
    `gpu_faster_from`, the least size at which a GPU beat the CPU in float64, or 0 if none did.
    """
    sizes = sorted({whole_number("sizes", size) for size in sizes})
    patience = positive_number("patience", patience)
    plan, setups = Plan(loop, starts, None), _setups()
    pool = plan.rows(0, min(plan.count, sizes[-1]))
    rows = pool[np.random.default_rng(0).integers(len(pool), size=sizes[-1])]
    throughput = np.full((len(setups), len(sizes)), np.nan)
    compile_times, labels, names = [], [], []
    for index, setup in enumerate(setups):
        began = time.perf_counter()
        sweep = Sweep(plan, t1, {}, {**_TOLERANCES, **setup, "escape": escape})
        names.append(f"{setup['device']}, {sweep.batch.path}, {setup['precision']}")
        compile_times.append(time.perf_counter() - began)
        for column, size in enumerate(sizes):
            if column > 1 and size / throughput[index, column - 1] > patience:
                break
            seconds, outcomes = _timed(sweep, rows[:size])
            if seconds < patience / _REPEATS:
                seconds = min(_timed(sweep, rows[:size])[0] for _ in range(_REPEATS))
            throughput[index, column] = size / seconds
        labels.append(outcomes)
        if progress is not None:
            progress(index + 1, len(setups))

    agreement = [np.mean(own[: len(labels[0])] == labels[0][: len(own)]) for own in labels]
    # Where the native compiler cannot take the model, the first two setups are the same.
    kept = [names.index(name) for name in dict.fromkeys(names)]
    result = xr.Dataset(
        {
            "throughput": (("setup", "size"), throughput, {"units": "runs/s"}),
            "compile_time": ("setup", compile_times, {"units": "s"}),
            "agreement": ("setup", agreement),
        },
        {"setup": names, "size": sizes},
        {"t1": t1, "processor": platform.machine(), "cores": os.cpu_count() or 1},
    ).isel(setup=kept)
    return result.assign_attrs(
        kind="bench", gpu_faster_from=_crossover(result), versions=versions()
    )


def _crossover(result: xr.Dataset) -> int:
    def best(device: str) -> Any:
        names = result["setup"].str
        chosen = result["throughput"][names.startswith(device) & names.endswith("float64")]
        # A size that was left out runs at about the rate of the last one measured.
        return np.fmax.accumulate(np.fmax.reduce(chosen.values, initial=0))

    faster = result["size"].values[best("gpu") > best("cpu")]
    return int(faster[0]) if faster.size else 0
