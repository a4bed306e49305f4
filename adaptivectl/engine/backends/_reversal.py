"""Runs a batch out and back for its gradients, a group of rows at a time, in bounded memory."""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ..._errors import InputError
from ...compiler import Lockstep, Program, Unsupported
from .._supervision import Accuracy
from ..adjoint._course import Course, Numbers, Reversible, Trail
from ..adjoint._passes import Homeward, Outward
from ._backends import Work, finish
from ._batch import LONGEST_IN_XLA_LANES, MOST_STATES_UNROLLED, Execution, Problem, Progress
from ._xla_lockstep import XlaLockstep

# For each thread. A longer run is recorded again in parts, from states that are kept on the way.
TAPE_BYTES = 2**26
# A tape comes in pieces, between which Ctrl-C is heard.
_STEPS_IN_PIECE, _FEWEST_PIECES = 256, 16
# With more, XLA's matrix products are as fast as native code, and compile many times sooner.
_MOST_NUMBERS_UNROLLED = 1500
_XLA_LANES = (1, 4, 32)

type _Pair = tuple[Any, Any]


@functools.lru_cache(maxsize=16)
def _compile(
    problem: Problem, shapes: Numbers, chosen: tuple[int, ...], execution: Execution
) -> Callable[[int], _Pair] | None:
    """A function from a number of like rows to the code of the two passes for them."""
    lanes, engine = problem.lanes((), implicit=False), execution.engine
    course = Course(lanes.system, lanes.accuracy, (), False, chosen=chosen)  # type: ignore[arg-type]
    precision = functools.partial(jax.enable_x64, execution.precision == "float64")
    with precision():
        trail, row, (states, held) = Trail(course, shapes), shapes.own, course.sizes
        common = tuple(np.zeros(shape.shape, shape.dtype) for shape in shapes.common)
        out, back = Outward(course, common, trail), Homeward(course, common, trail)
        numbers = sum(array.size for array in common)
        small = numbers <= _MOST_NUMBERS_UNROLLED and states <= MOST_STATES_UNROLLED
        if engine == "native" or (engine == "lanes" and small):
            shorter = jax.ShapeDtypeStruct(row.shape, row.dtype)
            longer = jax.ShapeDtypeStruct((row.size + trail.size,), row.dtype)
            program = functools.partial(
                Program, only_if_faster=engine == "lanes", for_processor=True
            )
            try:
                pair = Lockstep.pair(program(out, shorter), program(back, longer))
            except Unsupported as obstacle:
                if engine == "lanes":
                    return None
                raise InputError(
                    f"engine is 'native', but the compiler cannot take {obstacle}. Use 'lanes'."
                ) from None
            return lambda _: pair

    @functools.cache
    def in_xla(width: int) -> _Pair:
        mapped = dataclasses.replace(out, course=dataclasses.replace(course, axis=XlaLockstep.AXIS))
        return XlaLockstep(mapped, width, precision), XlaLockstep(back, width, precision)

    widths = _XLA_LANES if states + held <= LONGEST_IN_XLA_LANES else (1,)
    return lambda rows: in_xla(max(width for width in widths if width <= 2 * rows))


class Reversal:
    """A system, compiled to give each row's report and the derivatives of its costs.

    A row begins with the arrays of shapes `common`. Neighbours that agree in those are run side by
    side. Derivatives are by those numbers, and then by the `chosen` of the row's other `columns`.

    **Attributes:** `is_refused`, true if the compiler cannot take the system, so it cannot run.
    """

    def __init__(
        self,
        system: Reversible,
        common: list[tuple[int, ...]],
        columns: int,
        chosen: tuple[int, ...],
        accuracy: Accuracy,
        execution: Execution,
    ) -> None:
        accuracy.check_attainable(execution.precision)
        problem = Problem(system, accuracy, execution.precision)
        like = functools.partial(jax.ShapeDtypeStruct, dtype=np.dtype(execution.precision))
        shapes: Any = Numbers(tuple(map(like, common)), like((columns,)))  # type: ignore[arg-type]
        anywhere = dataclasses.replace(execution, threads=None)
        self._code: Any = _compile(problem, shapes, chosen, anywhere)
        self.is_refused = self._code is None
        self._arrays, self._common, self._execution = problem.arrays, common, execution

    def run(self, rows: np.ndarray, progress: Progress | None = None) -> tuple[PyTree, np.ndarray]:
        """The reports, and derivatives of shape (rows, costs, numbers)."""
        rows, threads = np.asarray(rows, self._execution.precision), self._execution.thread_count
        *settings, own = np.split(rows, np.cumsum(list(map(math.prod, self._common)), dtype=int), 1)
        common = rows[:, : rows.shape[1] - own.shape[1]]
        changes = np.flatnonzero((common[1:] != common[:-1]).any(1)) + 1
        edges = [0, *changes.tolist(), len(rows)]
        code = self._code(max(np.diff(edges)))
        stopped, tell = threading.Event(), progress or (lambda done, total: None)
        futures, sizes = [], []
        with ThreadPoolExecutor(threads) as pool:
            try:
                for first, last in itertools.pairwise(edges):
                    pairs = zip(settings, self._common, strict=True)
                    arrays = self._arrays + [v[first].reshape(shape) for v, shape in pairs]
                    trip = _Trip(code, [part.shared_cells(arrays) for part in code], stopped)
                    for group in range(first, last, code[0].lanes):
                        sizes.append(min(code[0].lanes, last - group))
                        futures.append(pool.submit(trip.take, own[group : group + sizes[-1]]))

                def done() -> int:
                    return sum(n for n, future in zip(sizes, futures, strict=True) if future.done())

                def collect() -> Any:
                    return jax.tree.map(
                        lambda *v: np.concatenate(v), *(f.result() for f in futures)
                    )

                results: Any = finish(
                    Work(futures, done, collect, stopped.set), lambda n: tell(n, len(rows))
                )
            finally:
                stopped.set()
        tell(len(rows), len(rows))
        return results  # type: ignore[no-any-return]


class _Trip:
    """The way out and back, for groups of rows that have the same shared values."""

    def __init__(self, code: _Pair, shared: list[Any], stopped: threading.Event) -> None:
        (self._out, self._back), (self._going, self._coming) = code, shared
        self._stopped = stopped
        fitting = max(TAPE_BYTES // self._out.entry_bytes, 1)
        self._steps = min(_STEPS_IN_PIECE, math.ceil(fitting / _FEWEST_PIECES))
        self._most_pieces = fitting // self._steps

    def take(self, rows: np.ndarray) -> tuple[PyTree, np.ndarray]:
        first = state = self._out.open(self._going, rows)
        pieces: list[Any] = []
        count, done = 0, False
        while not done:
            state, piece, done = self._record(state)
            count += 1
            pieces = [*pieces, piece] if count <= self._most_pieces else []
        report, seeds = self._out.close(self._going, state)
        states = [self._back.open(self._coming, np.c_[rows, s]) for s in seeds.swapaxes(0, 1)]
        for piece in reversed(pieces) if pieces else self._again(first, count):
            self._check()
            states = [self._back.replay(self._coming, state, piece) for state in states]
        return report, np.stack([self._back.close(self._coming, state) for state in states], 1)

    def _check(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

    def _record(self, state: Any) -> tuple[Any, Any, bool]:
        self._check()
        return self._out.record(self._going, state, self._steps)  # type: ignore[no-any-return]

    def _again(self, state: Any, count: int) -> Iterator[Any]:
        """The `count` pieces of tape that follow `state`, last first."""
        if count <= self._most_pieces:
            pieces = []
            for _ in range(count):
                state, piece, _ = self._record(state)
                pieces.append(piece)
            yield from reversed(pieces)
            return
        middle = state
        for _ in range(count // 2):
            middle = self._record(middle)[0]
        yield from self._again(middle, count - count // 2)
        yield from self._again(state, count // 2)
