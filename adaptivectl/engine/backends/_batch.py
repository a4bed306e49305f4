"""Runs a system for many rows: chooses the path, compiles once, and keeps every core busy."""

import dataclasses
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, get_args

import diffrax
import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ..._errors import InputError, unknown, whole_number
from ...compiler import Census, Gpu, Kernel, Program, Recipe, Unsupported, gpus, remembered
from .._lanes import LaneResult, Lanes
from .._supervision import Accuracy
from .._system import System
from ..methods._growth import growing_pace
from ._backends import (
    BLOCK_ROWS,
    Backend,
    Block,
    Crew,
    Native,
    Rows,
    Work,
    Xla,
    finish,
    mapped_diffrax,
    refilled_lanes,
    single_lane,
)
from ._gpu import OnGpus

Engine = Literal["lanes", "native", "xla", "diffrax"]
Precision = Literal["float64", "float32"]
Progress = Callable[[int, int], None]

_JACOBIAN_CELLS_AT_ONCE = 2**24
# Lanes, and rows a call, by platform.
_XLA_SIZES = {"cpu": (64, 2048), "gpu": (2**15, BLOCK_ROWS)}
_DIFFRAX_ROWS = {"cpu": 256, "gpu": 2**12}
# On a CPU, XLA runs a longer state than this faster by itself, at this many rows a call.
LONGEST_IN_XLA_LANES, _SINGLE_LANE_ROWS = 128, 256
# With more, a single lane in XLA is as fast as native code, and compiles many times sooner.
MOST_STATES_UNROLLED = 500


@dataclasses.dataclass(frozen=True)
class Execution:
    """Where and how a batch runs. None of it changes an answer beyond the tolerances."""

    engine: Engine = "lanes"
    device: str = "cpu"
    precision: Precision = "float64"
    threads: int | None = None
    # Its rank among the processes that share this computer's GPUs, and their number.
    turn: tuple[int, int] = (0, 1)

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
        if self.device != "cpu" and self.engine in ("lanes", "native"):
            self.gpus()
        elif self.device != "cpu":
            self.devices(f"engine is {self.engine!r}")

    def _own(self, devices: Sequence[Any]) -> Sequence[Any]:
        rank, sharers = self.turn
        return devices[rank % len(devices) :: sharers]

    def gpus(self) -> Sequence[Gpu]:
        """Those for native code."""
        return self._own(gpus())

    def devices(self, why: str) -> Sequence[Any]:
        """Those for XLA, which is needed for the reason `why`."""
        try:
            return self._own(jax.local_devices(backend=self.device))
        except RuntimeError:
            raise InputError(
                f"device is {self.device!r} and {why}, so JAX must "
                "run this, but it finds no GPU. Run `pip install 'jax[cuda13]'` (or "
                "'jax[cuda12]'), or use device='cpu'."
            ) from None

    @property
    def thread_count(self) -> int:
        if self.threads is not None:
            return int(self.threads)
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1


class Problem:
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
        return isinstance(other, Problem) and self._key == other._key


@functools.lru_cache(maxsize=64)
def _compile(
    problem: Problem, columns: int, execution: Execution, wrt: tuple[int, ...], *, implicit: bool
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
            devices = execution.devices(why)
            return Xla(program, lanes, row, _DIFFRAX_ROWS[device], devices), engine, why
        states, held = lanes.sizes
        # With no GPU that JAX can use, a native kernel that is slower is still the only one.
        only_if_faster = engine == "lanes" and (device == "cpu" or jax.default_backend() == "gpu")
        if only_if_faster and states > MOST_STATES_UNROLLED:
            why = f"XLA is as fast as native code for {states:,} states"
        elif engine != "xla":
            try:
                native = _native(lanes, row, only_if_faster, execution)
                return native, "native", "the compiler takes this model"
            except Unsupported as obstacle:
                why = f"the compiler cannot take {obstacle}"
                if engine == "native":
                    raise InputError(f"engine is 'native', but {why}. Use 'lanes'.") from None
        devices = execution.devices(why)
        if device == "cpu" and states + held > LONGEST_IN_XLA_LANES:
            return Xla(single_lane, lanes, row, _SINGLE_LANE_ROWS, devices), "xla", why
        width, capacity = _XLA_SIZES[device]
        program = functools.partial(refilled_lanes, width)
        return Xla(program, lanes, row, capacity, devices), "xla", why


def _native(lanes: Lanes, row: Any, only_if_faster: bool, execution: Execution) -> Backend:
    if execution.device == "cpu":
        return Native(remembered(_kernel, lanes, row, only_if_faster))
    return OnGpus(lanes, Program(lanes, row, only_if_faster=only_if_faster), execution.gpus())


def _kernel(lanes: Lanes, row: Any, only_if_faster: bool) -> Kernel:
    return Kernel(Program(lanes, row, only_if_faster=only_if_faster, for_processor=True))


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
        problem = Problem(system, accuracy, execution.precision)
        self._arrays, self._threads = problem.arrays, execution.thread_count
        anywhere = dataclasses.replace(execution, threads=None)
        self._compile = functools.partial(_compile, problem, columns, anywhere, wrt)
        self._explicit, self.path, self.path_reason = self._compile(implicit=False)
        self._problem, self._wrt, self.stiff_rows = problem, wrt, 0

    def run(
        self, count: int, rows: Rows, progress: Progress | None = None, recipe: Recipe | None = None
    ) -> tuple[PyTree, PyTree]:
        """The reports of `count` rows and their derivatives, as arrays with the row axis first.

        `rows(first, last)` makes those rows when they are needed, so that memory beyond the
        result does not grow with `count`. A GPU makes them itself if it has their `recipe`.
        """
        results = None
        for block, result, _ in self._blocks(Block(rows, 0, count, recipe), progress):
            if len(block) == count:
                return result[:2]
            if results is None:
                results = jax.tree.map(
                    lambda v: np.empty((count, *v.shape[1:]), v.dtype), result[:2]
                )
            _assign(results, slice(block.first, block.last), result[:2])
        assert results is not None
        return results

    def tally(
        self,
        census: Census,
        count: int,
        rows: Rows,
        progress: Progress | None = None,
        recipe: Recipe | None = None,
    ) -> np.ndarray:
        """As `run`, but gives only the counts of a label in the reports."""
        total, label = np.zeros(census.shape(0, count), np.int64), census.label
        census = census._replace(label=lambda result: label(result.report))
        for block, result, counted in self._blocks(Block(rows, 0, count, recipe, census), progress):
            for piece in _between(counted, len(block)):
                labels = census.label(result)[piece.start : piece.stop]
                counted[piece] = census.of(labels, block.first + piece.start)
            for piece, counts in counted.items():
                total[(block.first + piece.start) // census.period :][: len(counts)] += counts
        return total

    def _blocks(
        self, whole: Block, progress: Progress | None
    ) -> Iterator[tuple[Block, LaneResult, dict[range, np.ndarray]]]:
        """Each block, its results, and the counts of those pieces of it that have none."""
        backend, count, tell = self._explicit, len(whole), progress or (lambda done, total: None)
        firsts = deque(range(0, count, backend.block_rows))
        pending: deque[tuple[Block, Work]] = deque()
        with ThreadPoolExecutor(self._threads) as pool:
            crew = Crew(pool, self._threads, idle=len(firsts) == 1)
            try:
                while firsts or pending:
                    while firsts and len(pending) < backend.blocks_at_once:
                        first = firsts.popleft()
                        last = min(first + backend.block_rows, count)
                        recipe = whole.recipe and whole.recipe.after(first)
                        block = Block(whole.make, first, last, recipe, whole.census)
                        pending.append((block, backend.launch(self._arrays, block, crew)))
                    block, work = pending[0]
                    result = finish(work, lambda done: tell(block.first + done, count))  # noqa: B023
                    counted = dict(work.counts())
                    for piece in counted:
                        result.too_stiff[piece.start : piece.stop] = False
                    self._redo_stiff(block, result, crew)
                    pending.popleft()
                    tell(block.last, count)
                    yield block, result, counted
            finally:
                for _, work in pending:
                    work.cancel()

    def _redo_stiff(self, block: Block, result: LaneResult, crew: Crew) -> None:
        stiff = np.flatnonzero(result.too_stiff)
        if not stiff.size:
            return
        self.stiff_rows += stiff.size
        backend, lanes = self._compile(implicit=True)[0], self._problem.lanes(self._wrt, True)

        def redo(picks: np.ndarray, longest: np.ndarray) -> Any:
            rows = Block.of(np.c_[block.rows[picks], longest])
            found = finish(backend.launch(self._arrays, rows, crew))
            _assign(result[:3], picks, found[:3])
            return found.ending

        pieces = math.ceil(stiff.size * lanes.sizes[0] ** 2 / _JACOBIAN_CELLS_AT_ONCE)
        for picks in np.array_split(stiff, min(pieces, stiff.size)):
            jacobians, steps = redo(picks, np.full(picks.size, np.inf))
            pace = growing_pace(jacobians, lanes.system.t1, np)
            if (damped := pace * steps > 2).any():
                redo(picks[damped], 1 / pace[damped])


def _between(pieces: Iterable[range], count: int) -> list[range]:
    """The rest of `count` rows."""
    edges = [0, *(edge for piece in pieces for edge in (piece.start, piece.stop)), count]
    return list(filter(None, map(range, edges[::2], edges[1::2])))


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
