"""Compiles an iteration over independent rows, and runs it on as many threads as ask."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from . import _driver
from ._cache import cached_object_code
from ._emit import Module, Shape
from ._graph import U64, Level, Node, Unsupported, flat, needed
from ._lowering import Lowering
from ._machine import Library, Target, host
from ._schedule import effort

_CACHE_LINE_CELLS = 8
# In steps times the cells that a step works on, each of which takes about 0.2 ns.
_BRIEF_WORK = 2 * 10**8
# Reordering loads and stores gains a small program about 5%. A larger one gains nothing, and
# LLVM would spend half of its time on it.
_MOST_NODES_REORDERED = 20_000
# A step counts as a single chain if its longest takes this many cycles for each of its operations.
_LONG_WAIT = 0.35
_MOST_CELLS_OVERLAPPED = 200


class Iteration(Protocol):
    """For each row: `start`, then `step` until `done`, then `result`. A pytree, whose arrays
    are shared by all rows and can change without recompiling.
    """

    def start(self, row: Array) -> Any: ...
    def step(self, row: Array, state: Any) -> Any: ...
    def done(self, row: Array, state: Any) -> Array: ...
    def result(self, row: Array, state: Any) -> Any: ...


class _SharedCells(NamedTuple):
    """What the shared cells hold before `prepare`: for each, a position among the inputs
    followed by the `constants`. So a table costs no code, however long it is.
    """

    constants: np.ndarray
    sources: np.ndarray

    @classmethod
    def of(cls, cells: list[Node], inputs: list[Node]) -> "_SharedCells":
        constants = [node for node in dict.fromkeys(cells) if node.is_constant]
        positions = {node: position for position, node in enumerate(inputs + constants)}
        return cls(
            np.array([_to_cells(node.data).item() for node in constants], np.uint64),
            np.array([positions.get(node, 0) for node in cells], np.intp),
        )

    def filled(self, inputs: list[Any]) -> np.ndarray:
        values = [*(_to_cells(array).ravel() for array in inputs), self.constants]
        return np.concatenate(values)[self.sources]


@contextlib.contextmanager
def _any_failure_as_unsupported() -> Iterator[None]:
    """JAX has traced the model by now, so XLA can run what fails here."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"this model ({type(error).__name__}: {error})") from error


class Program:
    """An iteration as LLVM IR."""

    def __init__(
        self,
        iteration: Iteration,
        row: jax.ShapeDtypeStruct,
        target: Target,
        *,
        only_if_faster: bool = False,
    ) -> None:
        arrays, rest = eqx.partition(iteration, eqx.is_array)

        def trace(method: str, *state: Any) -> tuple[Any, Any]:
            def function(arrays: PyTree, *args: Any) -> Any:
                return getattr(eqx.combine(arrays, rest), method)(*args)

            return jax.make_jaxpr(function, return_shape=True)(arrays, row, *state)

        start, shapes = trace("start")
        step, done = trace("step", shapes)[0], trace("done", shapes)[0]
        result, self.result_shapes = trace("result", shapes)
        with _any_failure_as_unsupported():
            inputs = jax.tree.leaves(arrays), row, jax.tree.leaves(shapes)
            lowering = Lowering(only_if_faster=only_if_faster)
            self._lower(lowering, inputs, (start, step, done, result), target)

    def _lower(self, lowering: Lowering, inputs: Any, methods: Any, target: Target) -> None:
        (arrays, row, shapes), (start, step, done, result) = inputs, methods
        shared = [lowering.inputs(array, Level.SHARED) for array in arrays]
        lowering.beforehand.add_inputs(shared)
        columns = lowering.inputs(row, Level.ROW)
        state = [lowering.inputs(shape, Level.STEP) for shape in shapes]

        def lower(traced: Any, state: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
            return lowering.call(traced, [*shared, columns, *state])

        first, following = lower(start), lower(step, state)
        self._first = dict(zip(flat(state), flat(first), strict=True))
        self._next = dict(zip(flat(state), flat(following), strict=True))
        self._done_first, self._done_next = (lower(done, s)[0].item() for s in (first, following))
        self._results = flat(lower(result, state))
        self._write(flat(shared + lowering.beforehand.wanted), flat([columns]), target)
        self.further_inputs = lowering.beforehand.compiled(arrays)

    def _kept(self) -> list[Node]:
        """What a lane must hold: the state that matters, and what is worked out once a row."""
        kept: dict[Node, None] = {}
        roots = [self._done_next, *self._results]
        while roots:
            computed, read = needed(roots, Level.STEP)
            for routine in dict.fromkeys(node.data for node in computed if node.op == "call"):
                read += [n for n in needed(routine.results, Level.STEP)[1] if n.level < Level.STEP]
            found = [node for node in read if node.level >= Level.ROW and node not in kept]
            kept |= dict.fromkeys(found)
            roots = [self._next[node] for node in found if node in self._next]
        return list(kept)

    def _write(self, shared: list[Node], columns: list[Node], target: Target) -> None:
        kept = self._kept()
        held = dict.fromkeys([*columns, *kept])
        cells = {node: cell for cell, node in enumerate(held, _driver.FIRST_FREE_CELL)}
        results_at = _driver.FIRST_FREE_CELL + len(held)
        graph = self._done_next.graph
        occupied = graph.input(U64, Level.STEP)
        steps = {cells[n]: self._next[n] for n in kept if self._next.get(n, n) is not n}
        shape = _shape(target, len(held), [self._done_next, *steps.values()])
        ordered = len(graph.nodes) > _MOST_NODES_REORDERED
        module = Module(shape, shared, cells | {occupied: _driver.ROW_CELL}, ordered=ordered)

        starts = {cells[node]: self._first.get(node, node) for node in kept}
        module.define("start", Level.ROW, starts | {_driver.DONE_CELL: self._done_first})
        module.define("result", Level.STEP, dict(enumerate(self._results, results_at)))
        ended = self._done_next & ~occupied.eq(0)
        module.define("step", Level.STEP, steps | {_driver.DONE_CELL: ended})

        self.shape, self.result_cells = shape, len(self._results)
        self.ir = module.text() + _driver.driver(
            target.triple,
            width=shape.lanes,
            columns=len(columns),
            results_at=results_at,
            results=self.result_cells,
        )
        self.shared = _SharedCells.of(module.shared, shared)
        self.work_cells = shape.lanes * (
            3 * (results_at + self.result_cells) + module.scratch_cells
        )


def _shape(target: Target, held: int, step: list[Node]) -> Shape:
    """A small step, or one that is mostly a single chain, waits on its own results, so more lanes
    fill the time. Any other has enough to do, and more lanes would only push it out of the cache.
    The fewer the turns of a loop, the longer it can be, since less is gained by overlapping them.
    """
    vectors = min(max(140 // held, 1), 5)
    if vectors < 3 and held <= _MOST_CELLS_OVERLAPPED:
        operations, cycles = effort(step)
        vectors = 3 if cycles > _LONG_WAIT * operations else vectors
    return Shape(vectors * target.lanes, target.lanes, {1: 500, 2: 200}.get(vectors, 135))


def _to_cells(array: np.ndarray) -> np.ndarray:
    array = np.ascontiguousarray(array)
    return array.view(f"u{array.itemsize}").astype(np.uint64, copy=False)


class Kernel:
    """An iteration in native code. Raises `Unsupported` for what the compiler cannot take or,
    with `only_if_faster`, would take long over and run no faster than XLA does.
    """

    def __init__(
        self,
        iteration: Iteration,
        row: jax.ShapeDtypeStruct,
        target: Target | None = None,
        *,
        only_if_faster: bool = False,
    ) -> None:
        target = target or host()
        program = Program(iteration, row, target, only_if_faster=only_if_faster)
        self.shape, self.row_type = program.shape, row.dtype
        self.shared, self.work_cells = program.shared, program.work_cells
        self.result_cells, self.result_shapes = program.result_cells, program.result_shapes
        self.further_inputs = program.further_inputs
        with _any_failure_as_unsupported():
            self._library = Library(cached_object_code(program.ir, target), target)
        pointer = ctypes.c_void_p
        self.prepare = self._library.function("begin", pointer)
        self.run = self._library.function(
            "run", *[pointer] * 4, ctypes.c_int64, pointer, ctypes.c_int64, pointer
        )

    def job(self, arrays: PyTree, rows: np.ndarray, threads: int = 1) -> "Job":
        """The work of running `rows`, with the iteration's arrays as given."""
        return Job(self, arrays, rows, threads)


class Job:
    """Rows to run. Every thread that calls `work` helps until none are left."""

    def __init__(self, kernel: Kernel, arrays: PyTree, rows: np.ndarray, threads: int) -> None:
        self._kernel = kernel
        # A thread leaves some of a small job to the others, but takes whole vectors.
        lanes, width, _ = kernel.shape
        self._quota = min(lanes, math.ceil(len(rows) / (threads * width)) * width)
        self.useful_threads = min(threads, math.ceil(len(rows) / self._quota))
        leaves = jax.tree.leaves(arrays)
        self._shared = kernel.shared.filled(leaves + kernel.further_inputs(leaves))
        kernel.prepare(self._shared.ctypes.data)
        self._rows = _to_cells(np.asarray(rows, kernel.row_type))
        self._results = np.empty((len(rows), kernel.result_cells), np.uint64)
        self._counters = np.zeros(_driver.COUNTERS, np.int64)

    def work(self, *, briefly: bool = False) -> Callable[[], Any] | None:
        """With `briefly`, return within some tens of milliseconds. If rows are then still under
        way, the result is a function that goes on with them, on any thread.
        """
        cells = self._kernel.work_cells
        memory = np.zeros(cells + 3 * _CACHE_LINE_CELLS, np.int64)
        own = memory[cells + _CACHE_LINE_CELLS :]  # on a cache line that no other thread writes

        def run(steps: int = -1) -> bool:
            own[0] = steps
            self._kernel.run(
                self._shared.ctypes.data,
                memory.ctypes.data + -memory.ctypes.data % (8 * _CACHE_LINE_CELLS),
                self._rows.ctypes.data,
                self._results.ctypes.data,
                len(self._rows),
                self._counters.ctypes.data,
                self._quota,
                own.ctypes.data,
            )
            return bool(own[0] == 0)

        return run if run(_BRIEF_WORK // cells if briefly else -1) else None

    def rows_done(self) -> int:
        return int(self._counters[_driver.FINISHED])

    def stop(self) -> None:
        self._counters[_driver.STOP] = 1

    def results(self) -> PyTree:
        """The iteration's results, each with the row axis first."""
        shapes, tree = jax.tree.flatten(self._kernel.result_shapes)
        leaves, offset = [], 0
        for shape in shapes:
            cells = self._results[:, offset : offset + shape.size]
            bits = bool if shape.dtype == bool else f"u{shape.dtype.itemsize}"
            values = cells.astype(bits).view(shape.dtype)
            leaves.append(values.reshape(len(cells), *shape.shape))
            offset += shape.size
        return jax.tree.unflatten(tree, leaves)
