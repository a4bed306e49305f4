"""Compiles a program for GPUs, and runs a piece of each job on each of them."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from .._cache import cached_object_code
from .._machine import GPU
from .._program import Program, any_failure_as_unsupported
from ..simd._kernel import Kernel
from ._census import COUNT, Census
from ._code import Code, result_offsets
from ._cuda import Function, Gpu
from ._loop import BLOCK_THREADS
from ._rows import FILL, Recipe

# Far below the two seconds after which Windows resets a GPU.
_LAUNCH_SECONDS = 0.05
# In steps lost by a warp's threads; `_loop.py` says why they wait. Threads that start together also
# take rare branches together, so on an H100 this is up to a fifth faster than 100.
_PATIENCE = 6000
_MOST_ROWS, _MOST_ROW_BYTES, _MOST_CELL_BYTES = 2**20, 2**26, 2**28
_ALIGNMENT = 256


class GpuKernel:
    """A program on some GPUs.

    **Attributes:** `on_cpu`, the same program, which also works out the values that rows share;
    `useful_rows`, how many to give a job.
    """

    def __init__(self, program: Program, gpus: Sequence[Gpu]) -> None:
        with any_failure_as_unsupported():
            code = Code(program)
            ptx = cached_object_code(code.ir, GPU)
        loading = {gpu: gpu.submit(gpu.load, ptx, "run") for gpu in gpus}
        self.on_cpu = Kernel(program)  # while the driver compiles
        self.functions = {gpu: future.result() for gpu, future in loading.items()}
        self.arguments, self.thread_bytes = list(code.arguments), code.thread_bytes
        self.row, self.result_shapes = program.row, program.result_shapes
        self.offsets = result_offsets(self.result_shapes)
        self.row_bytes = self.row.size * self.row.dtype.itemsize
        each = min(_MOST_ROWS, _MOST_ROW_BYTES // (self.row_bytes + self.offsets[-1]) + 1)
        self.useful_rows = each * len(gpus)


class Counting(NamedTuple):
    """A job's rows are those of `census` from `first` on. If `flag` picks a result that is true
    of any of them, the results are needed after all.
    """

    census: Census
    first: int
    flag: Callable[[Any], Any]


@functools.cache
def _helper(gpu: Gpu, name: str) -> Function:
    return gpu.load(cached_object_code({"fill": FILL, "count": COUNT}[name], GPU), name)


def _once_for_each_row(gpu: Gpu, name: str, rows: int, arguments: Sequence[int]) -> None:
    _helper(gpu, name).launch(math.ceil(rows / BLOCK_THREADS), BLOCK_THREADS, arguments)


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class GpuJob:
    """`count` rows under way. `rows(first, last)` makes them, unless there is a `recipe`.

    **Attributes:** `futures`, one for each GPU at work.
    """

    def __init__(
        self,
        kernel: GpuKernel,
        arrays: PyTree,
        count: int,
        rows: Callable[[int, int], np.ndarray],
        recipe: Recipe | None = None,
        counting: Counting | None = None,
    ) -> None:
        self._kernel, self._recipe, self._counting = kernel, recipe, counting
        self._shared, self._stopped = kernel.on_cpu.shared_cells(arrays), threading.Event()
        self._leaves, self._tree = jax.tree.flatten(kernel.result_shapes)
        self._results = [np.empty((count, *leaf.shape), leaf.dtype) for leaf in self._leaves]
        size = math.ceil(count / len(kernel.functions))
        self._pieces = [range(count)[first : first + size] for first in range(0, count, size)]
        self._done = dict.fromkeys(self._pieces, 0)
        # Of rows that the GPU makes, the last alone is made here too, as a check.
        given = [rows(piece[-1 if recipe else 0], piece.stop) for piece in self._pieces]
        self.futures = [
            gpu.submit(self._run, gpu, piece, np.asarray(own, kernel.row.dtype))
            for gpu, piece, own in zip(kernel.functions, self._pieces, given, strict=False)
        ]

    def rows_done(self) -> int:
        return sum(self._done.values())

    def stop(self) -> None:
        self._stopped.set()

    def results(self) -> PyTree:
        """The iteration's results, each with the row axis first."""
        return jax.tree.unflatten(self._tree, self._results)

    def counts(self) -> list[tuple[range, np.ndarray]]:
        """The pieces that were counted, with their counts. Their `results` are not filled in."""
        found = zip(self._pieces, (future.result() for future in self.futures), strict=True)
        return [(piece, counts) for piece, counts in found if counts is not None]

    def _run(self, gpu: Gpu, piece: range, given: np.ndarray) -> np.ndarray | None:
        kernel, count = self._kernel, len(piece)
        function, capacity = kernel.functions[gpu], _padded(count)
        blocks = min(
            function.resident_blocks(BLOCK_THREADS),
            math.ceil(count / BLOCK_THREADS),
            math.ceil(_MOST_CELL_BYTES / (BLOCK_THREADS * kernel.thread_bytes)),
        )
        counters, counts = np.zeros(2, np.uint64), self._no_counts(piece)
        tables = [formula.table for formula in self._recipe.formulas] if self._recipe else []
        inputs = [counters, counts, self._shared, *tables]
        sizes = [blocks * BLOCK_THREADS * kernel.thread_bytes, count * kernel.row_bytes]
        sizes += [capacity * kernel.offsets[-1], *(array.nbytes for array in inputs)]
        *offsets, size = itertools.accumulate(map(_padded, sizes), initial=0)
        with gpu.memory(size) as base:
            cells, rows, out, *places = (base + offset for offset in offsets)
            for place, array in zip(places, inputs, strict=True):
                gpu.write(place, array)
            self._make_rows(gpu, piece, given, rows, places[3:])
            fixed = [cells, places[2], rows, out, places[0], count, capacity, _PATIENCE]
            fixed.append(int(_LAUNCH_SECONDS * gpu.hertz))
            values, resuming = self._shared[kernel.arguments].tolist(), False
            while self._done[piece] < count:
                if self._stopped.is_set():
                    return None
                function.launch(blocks, BLOCK_THREADS, [*fixed, resuming, *values])
                self._done[piece], resuming = int(gpu.read(places[0], counters)[1]), True
            if self._recipe:
                last = gpu.read(rows + (count - 1) * kernel.row_bytes, np.empty_like(given))
                if not np.array_equal(last, given, equal_nan=True):
                    raise RuntimeError(disagreement(gpu, f"made the row {last} for {given}"))
            arrays = [out + capacity * offset for offset in kernel.offsets[:-1]]
            if self._counting:
                self._count(gpu, piece, self._counting, places[1], arrays)
                if not gpu.read(places[1], counts)[0]:
                    census = self._counting.census
                    return counts[1:].reshape(-1, census.kinds, census.strands)
            for address, results in zip(arrays, self._results, strict=True):
                gpu.read(address, results[piece.start : piece.stop])
        return None

    def _no_counts(self, piece: range) -> np.ndarray:
        if not self._counting:
            return np.zeros(0, np.uint32)
        census, first, _ = self._counting
        shape = census.shape(first + piece.start, first + piece.stop)
        return np.zeros(1 + math.prod(shape), np.uint32)

    def _make_rows(
        self, gpu: Gpu, piece: range, given: np.ndarray, rows: int, tables: list[int]
    ) -> None:
        if not self._recipe:
            gpu.write(rows, given)
            return
        (formulas, first), size = self._recipe.after(piece.start), given.itemsize
        for column, (formula, table) in enumerate(zip(formulas, tables, strict=True)):
            where = [rows + column * size, self._kernel.row_bytes, size, first, len(piece), table]
            _once_for_each_row(gpu, "fill", len(piece), where + formula.arguments())

    def _count(
        self, gpu: Gpu, piece: range, counting: Counting, counts: int, arrays: list[int]
    ) -> None:
        (census, first, flag), addresses = counting, jax.tree.unflatten(self._tree, arrays)
        where = [counts, census.label(addresses), flag(addresses)]
        rows = [(first + piece.start) % census.period, len(piece)]
        _once_for_each_row(gpu, "count", len(piece), [*where, *rows, *census[:3]])


def disagreement(gpu: Gpu, what: str) -> str:
    return (
        f"The GPU ({gpu.name}) {what}, so its answers cannot be trusted. Use device='cpu' or "
        "engine='xla', and please report this with the model."
    )
