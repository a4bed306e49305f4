"""Two programs that step a fixed group of rows together: one writes a tape, and one reads it back.

The result of each begins with its `entry`, a part of its state. The first program's is copied to
the tape after each step. The second's is filled from the tape before each step, last entry first.
A step must leave a row that is done as it is, since no lane is refilled.
"""

import ctypes
import threading
from string import Template
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from .._machine import Target, host
from .._program import Program
from .._shared import to_cells
from . import _driver
from ._emit import ARGUMENTS, Shape
from ._kernel import Code, Kernel

_ALIGNMENT = 64

_ENTRY_POINT = Template("""
define void @$name($arguments) #0 {
entry:
$flush
  call void @$function($arguments)
$restore
  ret void
}
""")
_FUNCTIONS = Template("""
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; Steps until all lanes are done or the tape is full, and changes `length` to the part used.
define void @record($arguments, ptr %tape, ptr %length) #0 {
entry:
$flush
  %most = load i64, ptr %length
  %own = getelementptr i8, ptr %block, i64 $entry_at
  %done_row = getelementptr [$width x $cell], ptr %block, i64 $done_cell
  %idle = shl i64 -1, %lanes
  br label %loop
loop:
  %turn = phi i64 [0, %entry], [%next, %loop]
  call void @step($arguments)
  %place = getelementptr [$entry_bytes x i8], ptr %tape, i64 %turn
  call void @llvm.memcpy.p0.p0.i64(ptr %place, ptr %own, i64 $entry_bytes, i1 0)
  %next = add i64 %turn, 1
  %done_cells = load <$width x $cell>, ptr %done_row, align 4
  %done_lanes = trunc <$width x $cell> %done_cells to <$width x i1>
  %done_bits = bitcast <$width x i1> %done_lanes to i$width
  %done = zext i$width %done_bits to i64
  %resting = or i64 %done, %idle
  %busy = icmp ne i64 %resting, -1
  %room = icmp slt i64 %next, %most
  %more = and i1 %busy, %room
  br i1 %more, label %loop, label %exit
exit:
  store i64 %next, ptr %length
$restore
  ret void
}

define void @replay($arguments, ptr %tape, ptr %length) #0 {
entry:
$flush
  %count = load i64, ptr %length
  %own = getelementptr i8, ptr %block, i64 $entry_at
  br label %loop
loop:
  %left = phi i64 [%count, %entry], [%turn, %loop]
  %turn = sub i64 %left, 1
  %place = getelementptr [$entry_bytes x i8], ptr %tape, i64 %turn
  call void @llvm.memcpy.p0.p0.i64(ptr %own, ptr %place, i64 $entry_bytes, i1 0)
  call void @step($arguments)
  %more = icmp sgt i64 %turn, 0
  br i1 %more, label %loop, label %exit
exit:
$restore
  ret void
}
""")


class Lockstep(Kernel):
    """A program in native code, for `lanes` rows at a time.

    A state is an array of cells with a column for each row. No method changes the one it is given.
    """

    def __init__(self, program: Program, shape: Shape | None = None) -> None:
        self._wanted, self._own = shape, threading.local()
        self._entry_cells = sum(leaf.size for leaf in jax.tree.leaves(program.result_shapes[0]))
        super().__init__(program, host())
        self._cell = np.dtype(f"u{self.shape.cell_bytes}")
        self.lanes = self.shape.lanes
        self.entry_bytes = self._entry_cells * self.lanes * self.shape.cell_bytes
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        self._functions = {
            name: self._library.function(name, *[pointer] * 3, integer, pointer, pointer)
            for name in ("open", "close", "record", "replay")
        }

    @classmethod
    def pair(cls, writer: Program, reader: Program) -> tuple["Lockstep", "Lockstep"]:
        """The two programs, with the same layout of an entry."""
        writer.cell_bytes = reader.cell_bytes = max(writer.cell_bytes, reader.cell_bytes)
        first = cls(writer)
        return first, cls(reader, first.shape)

    def _code(self, program: Program, target: Target) -> Code:
        entry = program.results[: self._entry_cells]
        program.first = {node: program.first[node] for node in (*entry, *program.first)}
        code = Code(program, target, self._wanted)
        self._results_at, self._scratch_cells = code.results_at, code.scratch_cells
        row_bytes = code.shape.lanes * code.shape.cell_bytes
        words = _driver.mode_switches(target.triple) | {"arguments": ARGUMENTS}
        for name, function in (("open", "start"), ("close", "result")):
            code.ir += _ENTRY_POINT.substitute(words, name=name, function=function)
        code.ir += _FUNCTIONS.substitute(
            words,
            cell=f"i{8 * code.shape.cell_bytes}",
            width=code.shape.lanes,
            done_cell=_driver.DONE_CELL,
            entry_at=(_driver.FIRST_FREE_CELL + len(program.columns)) * row_bytes,
            entry_bytes=len(entry) * row_bytes,
        )
        return code

    def _call(self, name: str, shared: np.ndarray, state: np.ndarray, *tape: Any) -> np.ndarray:
        """Runs a function on a copy of `state`. Gives the results of `close`, or else the state."""
        cells, rows = self._results_at + self.result_cells, state.shape[1]
        if not hasattr(self._own, "block"):
            size = (cells + self._scratch_cells) * self.lanes * self._cell.itemsize
            memory = np.zeros(size + _ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
            self._own.block = memory.view(self._cell).reshape(-1, self.lanes)[:cells]
        block = self._own.block
        block[: len(state), :rows], block[: len(state), rows:] = state, state[:, :1]
        places = [array.ctypes.data for array in tape] or [None, None]
        address = block.ctypes.data
        self._functions[name](shared.ctypes.data, address, address + block.nbytes, rows, *places)
        return np.split(block, [self._results_at])[name == "close"][:, :rows].copy()

    def open(self, shared: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The state at the start, for up to `lanes` rows."""
        state = np.ones((_driver.FIRST_FREE_CELL + rows.shape[1], len(rows)), self._cell)
        state[_driver.FIRST_FREE_CELL :] = to_cells(np.asarray(rows.T, self.row_type), self._cell)
        return self._call("open", shared, state)

    def record(self, shared: np.ndarray, state: np.ndarray, most: int) -> tuple[Any, Any, bool]:
        """The state after up to `most` steps, their tape, and whether all rows are done."""
        tape, length = np.empty((most, self.entry_bytes), np.uint8), np.array(most, np.int64)
        state = self._call("record", shared, state, tape, length)
        return state, tape[:length], bool((state[_driver.DONE_CELL] & 1).all())

    def replay(self, shared: np.ndarray, state: np.ndarray, tape: np.ndarray) -> np.ndarray:
        length = np.array(len(tape), np.int64)
        return self._call("replay", shared, state, tape, length)

    def close(self, shared: np.ndarray, state: np.ndarray) -> PyTree:
        """The results that follow the entry, each with the row axis first."""
        return self.decoded(self._call("close", shared, state).T)[1]
