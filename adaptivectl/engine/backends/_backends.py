"""Ways to run a block of rows: native code on a CPU, lanes in XLA, and diffrax."""

import abc
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...compiler import Census, Kernel, Recipe
from .._diffrax import solve
from .._lanes import LaneResult, Lanes
from .._system import choose
from ._halt import Halt

Arrays = list[np.ndarray]
Rows = Callable[[int, int], np.ndarray]

BLOCK_ROWS = 2**16
_STEPS_BETWEEN_REFILLS = 24
_POLL_SECONDS = 0.1


@dataclasses.dataclass
class Block:
    """Rows `first` to `last` - 1 of those that `make` gives, made only if they are needed here.

    A backend may make them by `recipe` instead, and may give their counts for `census` in place
    of their results.
    """

    make: Rows
    first: int
    last: int
    recipe: Recipe | None = None
    census: Census | None = None

    @classmethod
    def of(cls, rows: np.ndarray) -> "Block":
        return cls(lambda first, last: rows[first:last], 0, len(rows))

    def __len__(self) -> int:
        return self.last - self.first

    def part(self, first: int, last: int) -> np.ndarray:
        return self.make(self.first + first, self.first + last)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return self.make(self.first, self.last)


class Work(NamedTuple):
    """A block of rows under way."""

    futures: list[Future[Any]]
    rows_done: Callable[[], int]
    collect: Callable[[], LaneResult]
    cancel: Callable[[], None]
    counts: Callable[[], list[tuple[range, np.ndarray]]] = list


def finish(work: Work, progress: Callable[[int], None] = lambda done: None) -> LaneResult:
    """Wait in short spells, which lets Ctrl-C through."""
    try:
        while wait(work.futures, _POLL_SECONDS).not_done:
            progress(work.rows_done())
    finally:
        work.cancel()
    for future in work.futures:
        future.result()
    return work.collect()


class Crew(NamedTuple):
    """The threads at hand. The calling one may stand in for one of them while it is `idle`."""

    pool: Executor
    threads: int
    idle: bool


class Backend(abc.ABC):
    # One block is always queued, so that no thread waits for Python.
    block_rows, blocks_at_once = BLOCK_ROWS, 2

    @abc.abstractmethod
    def launch(self, arrays: Arrays, block: Block, crew: Crew) -> Work:
        """Start on `block`, with these values for the arrays among the leaves of the lanes."""


def full_precision(platform: str) -> AbstractContextManager[Any]:
    """Some GPUs round the factors of a float32 product to 10 bits unless told otherwise. A CPU
    never does, and telling it makes XLA's products several times slower.
    """
    return jax.default_matmul_precision(None if platform == "cpu" else "highest")


class Native(Backend):
    """Threads that share one compiled kernel, and take rows from it as their lanes free up."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def launch(self, arrays: Arrays, block: Block, crew: Crew) -> Work:
        job = self._kernel.job(arrays, block.rows, crew.threads)
        try:
            futures = [crew.pool.submit(job.work) for _ in range(job.useful_threads - crew.idle)]
            # A small job is over before a thread would have started.
            if crew.idle and (rest := job.work(briefly=True)):
                futures.append(crew.pool.submit(rest))
        except KeyboardInterrupt:
            job.stop()
            raise
        return Work(futures, job.rows_done, job.results, job.stop)


class Xla(Backend):
    """A program for a fixed number of rows, of which a call uses as many as it has.

    The fixed size is why a new grid compiles nothing. Pieces go to the devices in turn.
    """

    def __init__(
        self,
        program: Callable[[Lanes, Array, Array], LaneResult],
        lanes: Lanes,
        row: jax.ShapeDtypeStruct,
        capacity: int,
        devices: Sequence[Any],
    ) -> None:
        numbers, rest = eqx.partition(lanes, eqx.is_array)
        arrays, tree = jax.tree.flatten(numbers)

        def run(arrays: Arrays, rows: Array, count: Array, halt: Array) -> LaneResult:
            lanes = eqx.combine(jax.tree.unflatten(tree, arrays), rest)
            accuracy = dataclasses.replace(lanes.accuracy, halt=halt)
            return program(dataclasses.replace(lanes, accuracy=accuracy), rows, count)

        self._empty = np.zeros((capacity, *row.shape), row.dtype)
        with full_precision(devices[0].platform):
            self._compiled = [
                jax.jit(run)
                .lower(
                    *jax.device_put((arrays, self._empty, np.int32(0)), device), Halt().on(device)
                )
                .compile({"xla_cpu_prefer_vector_width": 512} if device.platform == "cpu" else {})
                for device in devices
            ]
        self._devices = devices

    def launch(self, arrays: Arrays, block: Block, crew: Crew) -> Work:
        rows = block.rows
        workers = max(crew.threads if self._devices[0].platform == "cpu" else 1, len(self._devices))
        size = min(len(self._empty), math.ceil(len(rows) / workers))
        pieces = [rows[first : first + size] for first in range(0, len(rows), size)]
        cancelled, halt = threading.Event(), Halt()

        def cancel() -> None:
            cancelled.set()
            halt.set()

        def run(index: int) -> Any:
            if cancelled.is_set():
                return None
            piece, turn = pieces[index], index % len(self._devices)
            padded = self._empty.copy()
            padded[: len(piece)], padded[len(piece) :] = piece, piece[0]
            inputs = jax.device_put((arrays, padded, np.int32(len(piece))), self._devices[turn])
            results = self._compiled[turn](*inputs, halt.on(self._devices[turn]))
            return jax.tree.map(lambda values: np.asarray(values)[: len(piece)], results)

        futures = [crew.pool.submit(run, index) for index in range(len(pieces))]
        return Work(
            futures,
            lambda: sum(len(p) for p, f in zip(pieces, futures, strict=True) if f.done()),
            lambda: jax.tree.map(lambda *p: np.concatenate(p), *(f.result() for f in futures)),
            cancel,
        )


def refilled_lanes(width: int, lanes: Lanes, rows: Array, count: Array) -> LaneResult:
    """Step `width` rows side by side, and give a lane the next row when its own is done."""
    capacity = len(rows)
    # With the lane axis last, each state's lanes are contiguous and XLA vectorises them.
    lanes = dataclasses.replace(lanes, axis="lanes")
    across = functools.partial(jax.vmap, in_axes=-1, out_axes=-1, axis_name=lanes.axis)

    def step(row: Array, lane: Any) -> Any:
        return choose(lanes.done(row, lane), lane, lanes.step(row, lane))

    def take(table: Any, index: Array) -> Any:
        return jax.tree.map(lambda column: column.at[..., index].get(mode="clip"), table)

    def rounds(carry: Any) -> Any:
        table, live, index, next_index = carry
        own_rows = take(rows.T, index)
        live = jax.lax.fori_loop(
            0, _STEPS_BETWEEN_REFILLS, lambda _, live: across(step)(own_rows, live), live
        )
        done = across(lanes.done)(own_rows, live) & (index < count)
        slots = jnp.where(done, index, capacity)
        table = jax.tree.map(lambda t, v: t.at[..., slots].set(v, mode="drop"), table, live)
        index = jnp.where(done, next_index + jnp.cumsum(done, dtype=jnp.int32) - 1, index)
        live = choose(done, take(table, index), live)
        return table, live, index, next_index + done.sum(dtype=jnp.int32)

    table = across(lanes.start)(rows.T)
    index = jnp.arange(width, dtype=jnp.int32)
    carry = (table, take(table, index), index, jnp.int32(width))
    table, *_ = jax.lax.while_loop(lambda carry: (carry[2] < count).any(), rounds, carry)
    return jax.vmap(lanes.result, in_axes=-1)(rows.T, table)


def single_lane(lanes: Lanes, rows: Array, count: Array) -> LaneResult:
    """Step one row at a time. A long state fills a processor's vectors, and its caches, alone."""

    def one(row: Array) -> LaneResult:
        step = functools.partial(lanes.step, row)
        lane = jax.lax.while_loop(lambda lane: ~lanes.done(row, lane), step, lanes.start(row))
        return lanes.result(row, lane)

    return _in_turn(one, rows, count)


def mapped_diffrax(side_by_side: bool, lanes: Lanes, rows: Array, count: Array) -> LaneResult:
    """`diffeqsolve` for each row. On a CPU one at a time is several times faster than `vmap`."""

    def one(row: Array) -> LaneResult:
        report = solve(lanes.system.bind(row), lanes.accuracy, None).report
        return LaneResult(report, None, jnp.bool_(False))

    return jax.vmap(one)(rows) if side_by_side else _in_turn(one, rows, count)


def _in_turn(one: Callable[[Array], LaneResult], rows: Array, count: Array) -> LaneResult:
    def record(index: Array, results: LaneResult) -> LaneResult:
        return jax.tree.map(lambda r, v: r.at[index].set(v), results, one(rows[index]))

    empty = jax.tree.map(
        lambda v: jnp.zeros((len(rows), *v.shape), v.dtype), jax.eval_shape(one, rows[0])
    )
    return jax.lax.fori_loop(jnp.int32(0), count, record, empty)
