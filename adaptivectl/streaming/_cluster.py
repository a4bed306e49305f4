"""Computes a stream's chunks on Dask. Workers need neither the folder nor the user's files."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import pickle
import threading
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import InputError
from ..loop import ClosedLoop, Metric
from ..runs._plan import Plan
from ..runs._starts import Starts
from ..runs._sweep import Options, Sweep
from ._chunks import Chunks, compute_chunk
from ._fingerprint import differences, fingerprint

try:
    import distributed

    from ._shipping import pickled
except ImportError:
    raise InputError("client needs Dask. Run `pip install 'adaptivectl[dask]'`.") from None

_QUEUED_PER_THREAD = 2
_MOST_LOSSES = 5
_compiling = threading.Lock()
_latest: dict[str, Sweep] = {}


class Job(NamedTuple):
    """The arguments of a sweep, and the fingerprint that it must have on every worker."""

    loop: ClosedLoop
    starts: Starts
    over: Mapping[str, Any]
    t1: float
    metrics: Mapping[str, Metric]
    options: Options
    digests: dict[str, str]


def check_client(client: Any) -> None:
    if not isinstance(client, str | distributed.Client):
        raise InputError(
            f"client is {client!r}. Give a distributed.Client, or a scheduler's address such as "
            "'tcp://host:8786'."
        )


def compute_on_cluster(client: Any, job: Job, chunks: Chunks, wanted: list[int]) -> None:
    """Compute the chunks numbered in `wanted`, and write each here as it arrives."""
    progress = job.options.get("progress") or (lambda done, total: None)
    # Dask gives a worker one chunk for each of its threads.
    options: Options = job.options | {"progress": None, "threads": job.options.get("threads") or 1}
    payload, name = pickled(job._replace(options=options)), uuid.uuid4().hex
    done = chunks.runs - sum(last - first for first, last in map(chunks.bounds, wanted))
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            client = stack.enter_context(distributed.Client(client, set_as_default=False))
        waiting, running = collections.deque(wanted), dict[Any, int]()
        finished, tickets = distributed.as_completed(loop=client.loop), itertools.count()
        # For each chunk, how often Dask has given it up since any chunk was last finished.
        losses = collections.Counter[int]()

        def submit(label: str, *call: Any) -> Any:
            return client.submit(*call, key=f"{label}-{name}-{next(tickets)}")

        # As a task, and unlike scattered data, it outlives the worker that holds it.
        shared = submit("job", bytes, payload)
        stack.callback(lambda: client.cancel([shared, *running]))
        while waiting or running:
            # Few at a time, so that results cannot pile up. Workers may come and go.
            workers = client.nthreads()
            room = _QUEUED_PER_THREAD * max(1, sum(workers.values())) - len(running)
            for _ in range(min(room, len(waiting))):
                number = waiting.popleft()
                future = submit(
                    "chunk", _compute, name, shared, list(workers), *chunks.bounds(number)
                )
                running[future] = number
                finished.add(future)
            future = next(finished)
            number = running.pop(future)
            try:
                arrays = future.result()
            except distributed.KilledWorker as error:
                # Dask blames a task for the deaths of a few workers, even pre-empted ones.
                losses[number] += 1
                if losses[number] == _MOST_LOSSES:
                    raise RuntimeError(_no_progress(chunks, number)) from error
                if shared.status == "error":
                    shared = submit("job", bytes, payload)
                waiting.appendleft(number)
                continue
            losses.clear()
            chunks.write(number, arrays)
            done += len(arrays["result.outcome"])
            progress(done, chunks.runs)


def _no_progress(chunks: Chunks, number: int) -> str:
    first, last = chunks.bounds(number)
    return (
        f"Workers keep dying with runs {first:,} to {last - 1:,} in hand, and no chunk is being "
        "finished. Their logs say why; if it is memory, give them more or use a smaller `chunk`. "
        f"The finished chunks are kept in {chunks.folder}, and the same call resumes."
    )


def _turn(workers: list[str]) -> tuple[int, int]:
    """This worker's rank among those on its computer, and their number."""
    own, host = distributed.get_worker().address, distributed.comm.get_address_host
    neighbours = sorted({own, *(address for address in workers if host(address) == host(own))})
    return neighbours.index(own), len(neighbours)


def _compute(
    name: str, payload: bytes, workers: list[str], first: int, last: int
) -> dict[str, Any]:
    """On a worker, which compiles the job once, for its own processor."""
    with _compiling:
        if name not in _latest:
            job = pickle.loads(payload)
            sweep = Sweep(Plan(job.loop, job.starts, job.over), job.t1, job.metrics, job.options)
            if changed := differences(job.digests, fingerprint(sweep)):
                raise InputError(
                    f"A worker's run differs from this one in: {changed}. Install the same "
                    "packages, at the same versions, on every worker."
                )
            sweep.execution = dataclasses.replace(sweep.execution, turn=_turn(workers))
            _latest.clear()
            _latest[name] = sweep
        own = copy.copy(_latest[name])
    own.batch = copy.copy(own.batch)  # so that each thread counts its own stiff runs
    return compute_chunk(own, first, last)
