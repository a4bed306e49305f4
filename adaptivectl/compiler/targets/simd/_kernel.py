"""Compiles a program, and runs it on as many threads as ask."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ...graph._nodes import Level
from .._cache import cached_object_code
from .._machine import Library, Target, host
from .._program import Program, any_failure_as_unsupported
from .._schedule import effort
from .._shared import to_cells
from . import _driver
from ._emit import Module, Shape

_CACHE_LINE_CELLS = 8
# In steps times the cells that a step works on, each of which takes about 0.2 ns.
_BRIEF_WORK = 2 * 10**8
# Reordering loads and stores gains a small program about 5%. A larger one gains nothing, and
# LLVM would spend half of its time on it.
_MOST_NODES_REORDERED = 20_000
# A step counts as a single chain if its longest takes this many cycles for each of its operations.
_LONG_WAIT = 0.35
_MOST_CELLS_OVERLAPPED = 200


class Code:
    """A program as LLVM IR."""

    def __init__(self, program: Program, target: Target, shape: Shape | None = None) -> None:
        held = dict.fromkeys([*program.columns, *program.first])
        cells = {node: cell for cell, node in enumerate(held, _driver.FIRST_FREE_CELL)}
        results_at, results = _driver.FIRST_FREE_CELL + len(held), len(program.results)
        graph = program.done_next.graph
        occupied = graph.input(np.dtype(f"u{program.cell_bytes}"), Level.STEP)
        steps = {cells[node]: value for node, value in program.following.items()}
        self.shape = shape or _shape(target, program, len(held))
        ordered = len(graph.nodes) > _MOST_NODES_REORDERED
        block = cells | {occupied: _driver.ROW_CELL}
        module = Module(self.shape, program, block, ordered=ordered)

        starts = {cells[node]: value for node, value in program.first.items()}
        module.define("start", Level.ROW, starts | {_driver.DONE_CELL: program.done_first})
        module.define("result", Level.STEP, dict(enumerate(program.results, results_at)))
        ended = program.done_next & ~occupied.eq(0)
        module.define("step", Level.STEP, steps | {_driver.DONE_CELL: ended}, program.puts)

        self.ir = module.text() + _driver.driver(
            target.triple,
            cell=f"i{8 * program.cell_bytes}",
            width=self.shape.lanes,
            columns=len(program.columns),
            results_at=results_at,
            results=results,
            ring_cells=program.ring_cells,
        )
        self.results_at, self.scratch_cells = results_at, module.scratch_cells
        self.work_cells = self.shape.lanes * (3 * (results_at + results) + module.scratch_cells)


def _shape(target: Target, program: Program, held: int) -> Shape:
    """A small step, or one that is mostly a single chain, waits on its own results, so more lanes
    fill the time. Any other has enough to do, and more lanes would only push it out of the cache.
    The fewer the turns of a loop, the longer it can be, since less is gained by overlapping them.
    """
    vectors = min(max(140 // held, 1), 5)
    if target.lanes < 8 and held <= _MOST_CELLS_OVERLAPPED:
        vectors = 5  # narrow ones take less of the cache, and leave fewer registers
    elif vectors < 3 and held <= _MOST_CELLS_OVERLAPPED:
        operations, cycles = effort([program.done_next, *program.following.values()])
        vectors = 3 if cycles > _LONG_WAIT * operations else vectors
    width = target.lanes * 8 // program.cell_bytes
    vectors = min(vectors, _driver.MOST_LANES // width)
    return Shape(vectors * width, width, {1: 500, 2: 200}.get(vectors, 135), program.cell_bytes)


class Kernel:
    """A program in native code."""

    def __init__(self, program: Program, target: Target | None = None) -> None:
        target = target or host()
        with any_failure_as_unsupported():
            code = self._code(program, target)
            self._library = Library(cached_object_code(code.ir, target), target)
        self.shape, self.work_cells, self.row_type = code.shape, code.work_cells, program.row.dtype
        self.result_cells, self.result_shapes = len(program.results), program.result_shapes
        self._filled, self._further_inputs = program.shared.filler(), program.further_inputs
        pointer = ctypes.c_void_p
        self._prepare = self._library.function("begin", pointer)
        self.run = self._library.function(
            "run", *[pointer] * 4, ctypes.c_int64, pointer, ctypes.c_int64, pointer
        )

    def _code(self, program: Program, target: Target) -> Code:
        return Code(program, target)

    def shared_cells(self, arrays: PyTree) -> np.ndarray:
        """Every value that the rows share, for these values of the iteration's arrays."""
        leaves = jax.tree.leaves(arrays)
        cells = self._filled(leaves + self._further_inputs(leaves))
        self._prepare(cells.ctypes.data)
        return cells

    def decoded(self, results: np.ndarray) -> PyTree:
        """The iteration's results, from a row of cells for each of its rows."""
        shapes, tree = jax.tree.flatten(self.result_shapes)
        leaves, offset = [], 0
        for shape in shapes:
            cells = results[:, offset : offset + shape.size]
            bits = bool if shape.dtype == bool else f"u{shape.dtype.itemsize}"
            values = cells.astype(bits).view(shape.dtype)
            leaves.append(values.reshape(len(cells), *shape.shape))
            offset += shape.size
        return jax.tree.unflatten(tree, leaves)

    def job(self, arrays: PyTree, rows: np.ndarray, threads: int = 1) -> "Job":
        """The work of running `rows`, with the iteration's arrays as given."""
        return Job(self, arrays, rows, threads)


class Job:
    """Rows to run. Every thread that calls `work` helps until none are left."""

    def __init__(self, kernel: Kernel, arrays: PyTree, rows: np.ndarray, threads: int) -> None:
        self._kernel = kernel
        # A thread leaves some of a small job to the others, but takes whole vectors.
        lanes, width, _, cell_bytes = kernel.shape
        self._quota = min(lanes, math.ceil(len(rows) / (threads * width)) * width)
        self.useful_threads = min(threads, math.ceil(len(rows) / self._quota))
        self._shared = kernel.shared_cells(arrays)
        self._rows = to_cells(np.asarray(rows, kernel.row_type), f"u{cell_bytes}")
        self._results = np.empty((len(rows), kernel.result_cells), self._rows.dtype)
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
        return self._kernel.decoded(self._results)
