"""Sweeps that are written to disk as they go, and resume where they stopped."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import xarray as xr

from .._errors import InputError, whole_number
from ..engine import on_host
from ..loop import ClosedLoop, Metric, checked_metrics
from ..results._memory import BYTES_PER_RUN, check_room, metric_bytes
from ..results._names import coordinate_name
from ..results._storage import save
from ..runs._plan import Plan
from ..runs._sweep import Options, Sweep
from ._chunks import (
    CHUNK_PATTERN,
    HEADER,
    STREAM_FORMAT,
    Chunks,
    compute_chunk,
    is_listed,
    open_stream,
    read_header,
)
from ._fingerprint import differences, fingerprint

_USUAL_CHUNKS, _MOST_CHUNKS = 256, 10**6
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**12, 2**20
_MOST_BYTES = 2**28
_PARTIAL_PATTERN = f".{'[0-9a-f]' * 32}.partial"


@on_host
def stream(
    loop: ClosedLoop,
    starts: Any,
    folder: str | os.PathLike[str],
    *,
    t1: float,
    over: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    chunk: int | None = None,
    overwrite: bool = False,
    client: Any = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """A `sweep` of any size, written to `folder` chunk by chunk. The same call resumes it.

    Chunks that are missing or damaged are computed, and the others are kept. A folder that holds
    a different run, even one whose model's code differs, is refused.

    **Arguments:**

    - `loop`, `starts`, `t1`, `over`, `metrics`, `options`: as for `sweep`.
    - `folder`: where the files go.
    - `chunk`: runs to a file, and so the most work that an interruption loses. By default, a
      256th of them, kept from 4,096 to about a million, and within 256 MiB. A run that is resumed
      keeps its own.
    - `overwrite`: discard a different run that is in `folder`. The same run is still resumed.
    - `client`: a Dask client, or the address of a scheduler, to compute the chunks on.

    **Returns:** the dataset that `sweep` would, read from the disk only as it is used.
    """
    if not isinstance(folder, str | os.PathLike) or Path(folder).is_file():
        raise InputError(f"folder is {folder!r}. Give the path of a folder.")
    if client is not None:
        from ._cluster import Job, check_client, compute_on_cluster  # it needs Dask

        check_client(client)
    plan = Plan(loop, starts, over)
    metrics = checked_metrics({} if metrics is None else metrics)
    # A login node need not have the GPU that its workers use.
    sweep = Sweep(plan, t1, metrics, options if client is None else options | {"device": "cpu"})
    size = _chunk_size(plan.count, chunk, metric_bytes(sweep.trial) + 8 * plan.width)
    record, digests = sweep.record(), fingerprint(sweep)
    chunks = _claim(Chunks(Path(folder), json.dumps(digests), plan.count, size), overwrite)
    save(_header(plan, record, chunks), chunks.folder / HEADER, overwrite=True)
    wanted = [number for number in chunks.numbers if chunks.read(number) is None]

    if client is None:
        for number in wanted:
            chunks.write(number, compute_chunk(sweep, *chunks.bounds(number)))
    elif wanted:
        job = Job(loop, plan.starts, plan.over, t1, metrics, options, digests)
        compute_on_cluster(client, job, chunks, wanted)
    if sweep.progress is not None:
        sweep.progress(plan.count, plan.count)
    return open_stream(folder)


def _chunk_size(runs: int, chunk: int | None, extra_bytes_per_run: int) -> int:
    each = BYTES_PER_RUN + extra_bytes_per_run
    usual = min(max(-(-runs // _USUAL_CHUNKS), _SMALLEST_CHUNK), _LARGEST_CHUNK)
    usual = max(1, min(usual, _MOST_BYTES // each))
    size = usual if chunk is None else whole_number("chunk", chunk)
    held = min(size, runs)  # and its file is made in memory
    check_room(f"A chunk of {held:,} runs", 2 * held * each, "Give `stream` a smaller `chunk`.")
    if runs > size * _MOST_CHUNKS:
        raise InputError(
            f"{runs:,} runs in chunks of {size:,} need more than {_MOST_CHUNKS:,} files. "
            "Use fewer runs, or a larger `chunk`."
        )
    return size


def _claim(ours: Chunks, overwrite: bool) -> Chunks:
    """The chunks to work on, once the folder is known to hold no other run."""
    folder = ours.folder
    files = list(folder.glob(CHUNK_PATTERN))
    try:
        theirs = read_header(folder)[1]
        changed = differences(json.loads(ours.fingerprint), json.loads(theirs.fingerprint))
        obstacle = changed and f"holds a run that differs from this one in: {changed}"
        ours = ours if changed else theirs
    except (ValueError, KeyError) as error:  # no header, or a damaged one
        empty = not files and not (folder / HEADER).exists()
        known = empty or any(ours.read(number) for number in ours.numbers)
        obstacle = "" if known else f"holds files that are not known to be this run's ({error})"
    if obstacle and not overwrite:
        raise InputError(
            f"{folder} {obstacle}. Undo the change to resume it, give another folder, or pass "
            "overwrite=True to discard it."
        )
    for path in [*(files if obstacle else ()), *folder.glob(_PARTIAL_PATTERN)]:
        path.unlink()
    return ours


def _header(plan: Plan, record: dict[str, Any], chunks: Chunks) -> xr.Dataset:
    layout = {
        "stream_format": STREAM_FORMAT,
        "fingerprint": chunks.fingerprint,
        "chunk": chunks.size,
        "sizes": json.dumps(plan.sizes),
        "start_units": json.dumps(
            {coordinate_name(k): {"units": v} for k, v in plan.loop.plant.units.items()}
        ),
    }
    coordinates = plan.setting_coordinates() if is_listed(plan) else plan.coordinates()
    return xr.Dataset(coords=coordinates, attrs=record | layout)
