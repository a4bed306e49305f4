"""Runs a system for many rows: chooses the path, compiles once, and keeps every core busy."""

import dataclasses
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Literal, get_args

import diffrax
import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from .._errors import InputError, unknown, whole_number
from ..compiler import Unsupported
from ._backends import (
    Backend,
    Crew,
    Native,
    Work,
    Xla,
    mapped_diffrax,
    refilled_lanes,
    single_lane,
)
from ._growth import growing_pace
from ._lanes import LaneResult, Lanes
from ._supervision import Accuracy
from ._system import System

Engine = Literal["lanes", "native", "xla", "diffrax"]
Precision = Literal["float64", "float32"]
Progress = Callable[[int, int], None]

_BLOCK_ROWS = 2**16
_JACOBIAN_CELLS_AT_ONCE = 2**24
_POLL_SECONDS = 0.1
# Lanes, and rows a call, by platform.
_XLA_SIZES = {"cpu": (64, 2048), "gpu": (2**15, _BLOCK_ROWS)}
_DIFFRAX_ROWS = {"cpu": 256, "gpu": 2**12}
# On a CPU, XLA runs a longer state than this faster by itself, at this many rows a call.
_LONGEST_IN_XLA_LANES, _SINGLE_LANE_ROWS = 128, 256
# With more, a single lane in XLA is as fast as native code, and compiles many times sooner.
_MOST_STATES_UNROLLED = 500


@dataclasses.dataclass(frozen=True)
class Execution:
    """Where and how a batch runs. None of it changes an answer beyond the tolerances."""

    engine: Engine = "lanes"
    device: str = "cpu"
    precision: Precision = "float64"
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, choices in (
            ("engine", get_args(Engine)),
            ("precision", get_args(Precision)),
            ("device", tuple(_XLA_SIZES)),
        ):
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        if self.threads is not None:
            whole_number("threads", self.threads)
        if self.device != "cpu":
            self.devices()
            if self.engine == "native":
                raise InputError("engine='native' runs on the CPU only. Use engine='lanes'.")

    def devices(self) -> list[Any]:
        try:
            return jax.local_devices(backend=self.device)
        except RuntimeError:
            raise InputError(
                f"device is {self.device!r}, but JAX finds none. With an NVIDIA GPU, run "
                "`pip install 'jax[cuda13]'` (or 'jax[cuda12]'); without, use device='cpu'."
            ) from None

    @property
    def thread_count(self) -> int:
        if self.threads is not None:
            return int(self.threads)
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1


class _Problem:
    """A system and its accuracy on the host, equal to any that the same compiled code serves."""

    def __init__(self, system: System, accuracy: Accuracy, precision: Precision) -> None:
        leaves, self._tree = jax.tree.flatten((system, accuracy))
        self._leaves = [_on_host(precision, leaf) for leaf in leaves]
        self.arrays = list(filter(eqx.is_array, self._leaves))
        kinds = ((v.shape, v.dtype) if eqx.is_array(v) else (type(v), v) for v in self._leaves)
        self._key = (self._tree, *kinds)

    def lanes(self, wrt: tuple[int, ...], implicit: bool) -> Lanes:
        system, accuracy = jax.tree.unflatten(self._tree, self._leaves)
        return Lanes(system, accuracy, wrt, implicit)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Problem) and self._key == other._key


@functools.lru_cache(maxsize=64)
def _compile(
    problem: _Problem, columns: int, execution: Execution, wrt: tuple[int, ...], *, implicit: bool
) -> tuple[Backend, str, str]:
    """A backend, the name of its path, and why that path was taken."""
    lanes, engine, device = problem.lanes(wrt, implicit), execution.engine, execution.device
    row = jax.ShapeDtypeStruct((columns + implicit,), execution.precision)
    solver = lanes.accuracy.solver
    why = f"engine={engine!r} was asked for"
    if solver is not None and not isinstance(solver, diffrax.AbstractERK) and engine != "diffrax":
        why = f"{type(solver).__name__} is not an explicit Runge-Kutta solver"
        if engine != "lanes" or lanes.wrt:
            raise InputError(f"{why}, so lanes cannot run it. Leave `solver` unset.")
        engine = "diffrax"

    with jax.enable_x64(execution.precision == "float64"):
        if engine == "diffrax":
            program = functools.partial(mapped_diffrax, device != "cpu")
            return Xla(program, lanes, row, _DIFFRAX_ROWS[device], execution.devices()), engine, why
        states, held = lanes.sizes
        if device != "cpu":
            why = f"device={device!r} was asked for"
        elif engine == "lanes" and states > _MOST_STATES_UNROLLED:
            why = f"XLA is as fast as native code for {states:,} states"
        elif engine != "xla":
            try:
                native = Native(lanes, row, only_if_faster=engine == "lanes")
                return native, "native", "the compiler takes this model"
            except Unsupported as obstacle:
                why = f"the compiler cannot take {obstacle}"
                if engine == "native":
                    raise InputError(f"engine is 'native', but {why}. Use 'lanes'.") from None
        if device == "cpu" and states + held > _LONGEST_IN_XLA_LANES:
            return Xla(single_lane, lanes, row, _SINGLE_LANE_ROWS, execution.devices()), "xla", why
        width, capacity = _XLA_SIZES[device]
        program = functools.partial(refilled_lanes, width)
        return Xla(program, lanes, row, capacity, execution.devices()), "xla", why


class Batch:
    """A system, compiled to run once for each row of `columns` numbers.

    With no solver given, a row that turns out stiff is run again by a linearly implicit method.

    **Attributes:** `path`, one of "native", "xla" and "diffrax"; `path_reason`, why it was
    taken; `stiff_rows`, how many rows so far went to the implicit method.
    """

    def __init__(
        self,
        system: System,
        columns: int,
        accuracy: Accuracy,
        execution: Execution,
        wrt: tuple[int, ...] = (),
    ) -> None:
        accuracy.check_attainable(execution.precision)
        problem = _Problem(system, accuracy, execution.precision)
        self._arrays, self._threads = problem.arrays, execution.thread_count
        anywhere = dataclasses.replace(execution, threads=None)
        self._compile = functools.partial(_compile, problem, columns, anywhere, wrt)
        self._explicit, self.path, self.path_reason = self._compile(implicit=False)
        self._problem, self._wrt, self.stiff_rows = problem, wrt, 0

    def run(
        self,
        count: int,
        rows: Callable[[int, int], np.ndarray],
        progress: Progress | None = None,
    ) -> tuple[PyTree, PyTree]:
        """The reports of `count` rows and their derivatives, as arrays with the row axis first.

        `rows(first, last)` makes those rows when they are needed, so that memory beyond the
        result does not grow with `count`.
        """
        results = None
        for first, block in self._blocks(count, rows, progress or (lambda done, total: None)):
            if count <= _BLOCK_ROWS:
                return block
            if results is None:
                results = jax.tree.map(lambda v: np.empty((count, *v.shape[1:]), v.dtype), block)
            _assign(results, slice(first, first + _BLOCK_ROWS), block)
        assert results is not None
        return results

    def _blocks(
        self, count: int, rows: Callable[[int, int], np.ndarray], progress: Progress
    ) -> Iterator[tuple[int, tuple[PyTree, PyTree]]]:
        firsts = deque(range(0, count, _BLOCK_ROWS))
        pending: deque[tuple[int, np.ndarray, Work]] = deque()
        with ThreadPoolExecutor(self._threads) as pool:
            crew = Crew(pool, self._threads, idle=len(firsts) == 1)
            try:
                while firsts or pending:
                    # One block is always queued, so that no thread waits for Python.
                    while firsts and len(pending) < 2:
                        first = firsts.popleft()
                        block = rows(first, min(first + _BLOCK_ROWS, count))
                        work = self._explicit.launch(self._arrays, block, crew)
                        pending.append((first, block, work))
                    first, block, work = pending[0]
                    result = _finish(work, lambda done: progress(first + done, count))  # noqa: B023
                    self._redo_stiff(block, result, crew)
                    pending.popleft()
                    progress(first + len(block), count)
                    yield first, (result.report, result.derivatives)
            finally:
                for *_, work in pending:
                    work.cancel()

    def _redo_stiff(self, block: np.ndarray, result: LaneResult, crew: Crew) -> None:
        stiff = np.flatnonzero(result.too_stiff)
        if not stiff.size:
            return
        self.stiff_rows += stiff.size
        backend, lanes = self._compile(implicit=True)[0], self._problem.lanes(self._wrt, True)

        def redo(picks: np.ndarray, longest: np.ndarray) -> Any:
            work = backend.launch(self._arrays, np.c_[block[picks], longest], crew)
            found = _finish(work, lambda done: None)
            _assign(result[:3], picks, found[:3])
            return found.ending

        pieces = math.ceil(stiff.size * lanes.sizes[0] ** 2 / _JACOBIAN_CELLS_AT_ONCE)
        for picks in np.array_split(stiff, min(pieces, stiff.size)):
            jacobians, steps = redo(picks, np.full(picks.size, np.inf))
            pace = growing_pace(jacobians, lanes.system.t1, np)
            if (damped := pace * steps > 2).any():
                redo(picks[damped], 1 / pace[damped])


def _finish(work: Work, progress: Callable[[int], None]) -> LaneResult:
    """Wait in short spells, which lets Ctrl-C through."""
    try:
        while wait(work.futures, _POLL_SECONDS).not_done:
            progress(work.rows_done())
    finally:
        work.cancel()
    for future in work.futures:
        future.result()
    return work.collect()


def _assign(targets: PyTree, index: Any, sources: PyTree) -> None:
    for target, source in zip(jax.tree.leaves(targets), jax.tree.leaves(sources), strict=True):
        target[index] = source


def _on_host(precision: Precision, leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        raise InputError(
            "Batched verbs cannot run inside jax.jit, jax.vmap or jax.grad. "
            "Use `simulate` there, or `gradient` for derivatives."
        )
    if not eqx.is_array(leaf) or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    if leaf.dtype.kind == "f":
        return np.asarray(leaf, precision)
    return np.asarray(leaf, np.int32 if leaf.dtype == np.int64 else None)
