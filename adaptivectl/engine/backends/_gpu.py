"""Runs blocks of rows on GPUs, once a few of them have come out as they do on the CPU."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ...compiler import JOBS_AT_ONCE, Counting, Gpu, GpuJob, GpuKernel, Program, disagreement
from .._gauge import resolution
from .._lanes import Lanes
from ._backends import Arrays, Backend, Block, Crew, Native, Work, finish

_ROWS_CHECKED = 8
# Two correct codes give ranges that lie apart after this many tries about once in a million.
_MOST_TRIES = 12
# How far a result may be from the true one, in the errors that a step is allowed.
_ERRORS_ADDED_UP = 100.0
# Counts of smaller groups would take more bytes than their rows' results.
_LEAST_GROUP_COUNTED = 256


class OnGpus(Backend):
    """One thread to a row. The GPUs share each block."""

    blocks_at_once = JOBS_AT_ONCE

    def __init__(self, lanes: Lanes, program: Program, gpus: Sequence[Gpu]) -> None:
        self._kernel, self._gpus, self._checked = GpuKernel(program, gpus), gpus, False
        self.block_rows = self._kernel.useful_rows
        self._rtol_at = len(jax.tree.leaves(eqx.filter(lanes.system, eqx.is_array)))

    def launch(self, arrays: Arrays, block: Block, crew: Crew) -> Work:
        if not self._checked:
            picks = np.unique(np.linspace(0, len(block) - 1, _ROWS_CHECKED).astype(int))
            self._check(arrays, np.concatenate([block.part(k, k + 1) for k in picks]), crew)
            self._checked = True
        return self._launch(arrays, block)

    def _launch(self, arrays: Arrays, block: Block) -> Work:
        recipe, census, counting = block.recipe, block.census, None
        if recipe and sum(f.table.size for f in recipe.formulas) > len(block) * len(
            recipe.formulas
        ):
            recipe = None
        if census and census.period >= _LEAST_GROUP_COUNTED:
            counting = Counting(census, block.first, lambda result: result.too_stiff)
        job = GpuJob(self._kernel, arrays, len(block), block.part, recipe, counting)
        return Work(job.futures, job.rows_done, job.results, job.stop, job.counts)

    def _check(self, arrays: Arrays, rows: np.ndarray, crew: Crew) -> None:
        """Rounding alone changes a result that is chaotic, on an edge, or all noise. So where the
        two differ, both run again with `rtol` and the rows' last digits changed, until the ranges
        of their results meet.
        """
        rtol, random = arrays[self._rtol_at], np.random.default_rng(0)
        rows = rows.astype(rtol.dtype)
        sizes = np.abs(np.where(np.isfinite(rows), rows, 0)).max(1, keepdims=True, initial=0)
        floor = resolution(rtol.dtype) * sizes + np.finfo(rtol.dtype).tiny ** 0.9
        varied, cpu, tries = list(arrays), Native(self._kernel.on_cpu), []
        for attempt in range(_MOST_TRIES):
            varied[self._rtol_at] = np.asarray(rtol * (1 + attempt * 0.618 % 1), rtol.dtype)
            jitter = random.uniform(-4, 4, rows.shape) * np.finfo(rtol.dtype).eps * bool(attempt)
            own = rows * (1 + jitter)
            theirs = self._launch(varied, Block.of(np.tile(own, (len(self._gpus), 1))))
            try:
                ours = finish(cpu.launch(varied, Block.of(own), crew))
                table, is_real = _as_table(ours[:3])
                found = _as_table(finish(theirs)[:3])[0].reshape(len(self._gpus), *table.shape)
            finally:
                theirs.cancel()
            tries.append(np.concatenate([table[None], found]))
            seen = np.array(tries)
            apart = _lie_apart(seen[:, :1], seen[:, 1:], is_real * rtol, is_real * floor)
            if not apart.any():
                return
        gpu, row, column = np.argwhere(apart)[0]
        cpu_value, gpu_value = tries[0][[0, gpu + 1], row, column]
        what = f"gave {gpu_value:.6g} where the CPU gave {cpu_value:.6g}, for the row {rows[row]}"
        raise RuntimeError(disagreement(self._gpus[gpu], what))


def _as_table(results: Any) -> tuple[np.ndarray, np.ndarray]:
    """A column for each real number and label, and which are real. Counts are no answers."""
    leaves = [v for v in jax.tree.leaves(results) if v.dtype.kind == "f" or v.itemsize == 1]
    columns = [leaf.reshape(len(leaf), -1) for leaf in leaves]
    is_real = np.concatenate([np.full(c.shape[1], c.dtype.kind == "f") for c in columns])
    return np.hstack(columns, dtype=float), is_real


@np.errstate(all="ignore")
def _lie_apart(ours: np.ndarray, theirs: np.ndarray, rtol: Any, floor: Any) -> np.ndarray:
    """Whether the ranges along the first axis are further apart than they are wide."""
    (low, high), (least, most) = (
        (np.fmin.reduce(values), np.fmax.reduce(values)) for values in (ours, theirs)
    )
    size = np.fmin(np.fmax(-low, high), np.fmax(-least, most))
    allowed = (high - low) + (most - least) + _ERRORS_ADDED_UP * rtol * size + floor
    overlap = (low <= most) & (least <= high)
    near = overlap | (np.maximum(low - most, least - high) <= allowed)
    return ~near & ~(np.isnan(ours).any(0) & np.isnan(theirs).any(0))
