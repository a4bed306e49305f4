"""Refuses a job that would not fit in the memory that is free now."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from .._errors import InputError
from ..loop import Trial, snapshot_shapes

BYTES_PER_RUN = 31
# Asking the system would take longer than such a job.
_ALWAYS_FITS = 2**24
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of Linux's control groups: the controller's name, the files that hold the limit
# and the use, and the part of that use which the kernel gives back.
_VERSIONS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def check_room(what: str, size: int, remedy: str) -> None:
    if size > _ALWAYS_FITS and size > (free := free_memory()):
        raise InputError(
            f"{what} would take {_shown(size)} of memory, and {_shown(free)} is free. {remedy}"
        )


def check_fits(count: int, extra_bytes_per_run: int, *, besides: int = 0) -> None:
    """Refuse `count` runs whose reports, with all that is kept beside them, do not fit."""
    check_room(
        f"{count:,} runs",
        count * (BYTES_PER_RUN + extra_bytes_per_run) + besides,
        "Use fewer at a time. `stream` writes a sweep of any size to disk as it goes.",
    )


def metric_bytes(trial: Trial) -> int:
    """What one run's metrics take."""
    if not trial.metrics:
        return 0
    return _metric_bytes(_ByRevision(trial.revision, trial))


@dataclasses.dataclass(frozen=True)
class _ByRevision:
    revision: int
    trial: Trial = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _metric_bytes(key: _ByRevision) -> int:
    def values(metrics: Any, now: Any) -> Any:
        return [m.value(m.integrand(now, now.t), m.start(now)) for m in metrics.values()]

    return _bytes(eqx.filter_eval_shape(values, key.trial.metrics, _shapes(key.trial)))


def sample_bytes(trial: Trial) -> int:
    """What one saved time of a trajectory takes."""
    return _bytes(_shapes(trial))


def _shapes(trial: Trial) -> Any:
    return snapshot_shapes(trial.loop, trial.revision)


def _bytes(shapes: Any) -> int:
    return 8 * sum(math.prod(getattr(leaf, "shape", ())) for leaf in jax.tree.leaves(shapes))


def free_memory() -> int:
    """In bytes: the least of what the system, a container or a job's limits have left."""
    import psutil

    free = [psutil.virtual_memory().available, *_left_in_groups()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free.append(limit - process.memory_info().vms)
    return max(0, int(min(free)))


def _left_in_groups() -> Iterator[int]:
    """psutil sees the whole machine. A container or a batch job is held by a control group."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        limit, used, cached = _VERSIONS[controller]
        own = Path(path.lstrip("/"))
        for folder in (_GROUPS / controller / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + int(statistics.get(cached, 0))


def _shown(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"
