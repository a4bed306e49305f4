"""Encloses terms over many boxes at once, in native code.

Each operation is compiled once, as a SIMD loop over a block of boxes. A tape lists the calls to
make, so a search can try one formula after another and wait for no compiler.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ...graph._nodes import F64, Graph, Level, Node, needed
from .._cache import cached_object_code
from .._instructions import METADATA
from .._machine import Library, host
from ..simd._vectors import VectorWriter
from ._operations import LARGEST, SMALLEST, Interval, enclosure
from ._terms import Term, ordered, rounded

# A slot holds the lower ends of one term for a block of boxes, and then its upper ends.
_BLOCK = 32
_SLOT_BYTES = 2 * 8 * _BLOCK
# Less work than this, in operations times blocks, is not worth waking a thread for.
_WORK_FOR_A_THREAD = 20_000

_DRIVER = """
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define void @run(ptr %tape, ptr %end, ptr %slots, ptr %inputs, i64 %taken, ptr %outputs,
                 i64 %given, i64 %blocks) {
entry:
  %results = getelementptr i8, ptr %slots, i64 %taken
  br label %block
block:
  %left = phi i64 [%blocks, %entry], [%less, %finish]
  %from = phi ptr [%inputs, %entry], [%next_from, %finish]
  %to = phi ptr [%outputs, %entry], [%next_to, %finish]
  call void @llvm.memcpy.p0.p0.i64(ptr %slots, ptr %from, i64 %taken, i1 0)
  br label %step
step:
  %at = phi ptr [%tape, %block], [%next, %step]
  %call = load {ptr, i64, i64, i64, i64}, ptr %at
  %function = extractvalue {ptr, i64, i64, i64, i64} %call, 0
  %o = extractvalue {ptr, i64, i64, i64, i64} %call, 1
  %a = extractvalue {ptr, i64, i64, i64, i64} %call, 2
  %b = extractvalue {ptr, i64, i64, i64, i64} %call, 3
  %c = extractvalue {ptr, i64, i64, i64, i64} %call, 4
  call void %function(ptr %slots, i64 %o, i64 %a, i64 %b, i64 %c)
  %next = getelementptr i64, ptr %at, i64 5
  %ended = icmp eq ptr %next, %end
  br i1 %ended, label %finish, label %step
finish:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %results, i64 %given, i1 0)
  %next_from = getelementptr i8, ptr %from, i64 %taken
  %next_to = getelementptr i8, ptr %to, i64 %given
  %less = sub i64 %left, 1
  %more = icmp sgt i64 %less, 0
  br i1 %more, label %block, label %exit
exit:
  ret void
}
"""


class _Writer(VectorWriter):
    def operation(self, node: Node) -> str:
        if node.op != "lookup":
            return super().operation(node)
        name = f"table{node.index}"
        cells = ", ".join(f"i64 {entry.data.view(np.int64)}" for entry in node.data)
        self.definitions[name] = f"@{name} = private constant [{len(node.data)} x i64] [{cells}]"
        return self.gather(f"ptr @{name}", node)


def _operation_ir(name: str, arity: int) -> str:
    graph, width = Graph(), host().lanes
    args = [
        Interval(*(graph.input(F64, Level.STEP, (slot, end)) for end in (0, 1)))
        for slot in "abc"[:arity]
    ]
    result = enclosure(name, *args)

    def address(slot: str, end: int) -> str:
        start = writer.emit(f"getelementptr i8, ptr %lanes, i64 %{slot}")
        return "ptr " + writer.emit(f"getelementptr double, ptr {start}, i64 {end * _BLOCK}")

    writer = _Writer(width, 8, {}, lambda x: writer.load(address(*x.data), F64), ordered=False)
    writer.jump("loop")
    writer.lines += [
        "%lane = phi i64 [0, %entry], [%next, %latch]",
        "%lanes = getelementptr double, ptr %slots, i64 %lane",
    ]
    for node in needed(result, Level.SHARED)[0]:
        writer.values[node] = writer.operation(node)
    for end, node in enumerate(result):
        writer.store(node, address("o", end))
    writer.jump("latch")
    writer.lines += [f"%next = add i64 %lane, {width}", f"%last = icmp eq i64 %next, {_BLOCK}"]
    writer.branch("%last", "exit", "loop")
    head = "define void @run(ptr %slots, i64 %o, i64 %a, i64 %b, i64 %c) #0 {\nentry:"
    tail = ["ret void\n}", "attributes #0 = { nounwind }", METADATA]
    return "\n".join([*writer.definitions.values(), head, *writer.lines, *tail])


def _loaded(ir: str, *argument_types: Any) -> tuple[Any, Library]:
    library = Library(cached_object_code(ir, host()), host())
    return library.function("run", *argument_types), library


@functools.cache
def _operation(name: str, arity: int) -> tuple[int, Library]:
    function, library = _loaded(_operation_ir(name, arity))
    return ctypes.cast(function.func, ctypes.c_void_p).value or 0, library


@functools.cache
def _driver() -> tuple[Any, Library]:
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    return _loaded(_DRIVER, *[pointer] * 4, size, pointer, size, size)


def _ends(constant: Term) -> tuple[float, float]:
    if not constant.is_number or abs(constant.value) >= LARGEST:
        return math.nan, math.nan
    if 0 < abs(constant.value) < SMALLEST:
        return (0, SMALLEST) if constant.value > 0 else (-SMALLEST, 0)
    return rounded(constant.value, -math.inf), rounded(constant.value, math.inf)


class Tape:
    """Encloses `outputs` over boxes with a side for each of `variables`."""

    def __init__(
        self, outputs: Sequence[Term], variables: Sequence[Term], threads: int = 1
    ) -> None:
        parts = ordered(outputs)
        assert all(term in variables for term in parts if term.op == "variable")
        self._sides, self._outputs, self._threads = len(variables), len(outputs), threads
        constants = [term for term in parts if not term.args and term.op != "variable"]
        self._constants = np.reshape([_ends(term) for term in constants], (-1, 2, 1))
        self._slots = self._sides + self._outputs + len(constants)
        slots = {term: self._sides + self._outputs + k for k, term in enumerate(constants)}
        slots |= {term: slot for slot, term in enumerate(variables)}
        last_use = {arg: term for term in parts for arg in term.args} | dict.fromkeys(outputs)
        calls = [("same", slot, [slot]) for slot in range(self._sides)]
        free: list[int] = []
        for term in (term for term in parts if term.args):
            slots[term] = free.pop() if free else self._slots
            self._slots = max(self._slots, slots[term] + 1)
            calls.append((term.op, slots[term], [slots[arg] for arg in term.args]))
            free += {slots[arg] for arg in term.args if arg.args and last_use[arg] is term}
        calls += [("same", self._sides + k, [slots[term]]) for k, term in enumerate(outputs)]
        self._calls = np.zeros((len(calls), 5), np.int64)
        for row, (name, result, args) in zip(self._calls, calls, strict=True):
            row[0] = _operation(name, len(args))[0]
            row[1 : 2 + len(args)] = [slot * _SLOT_BYTES for slot in (result, *args)]

    def __len__(self) -> int:
        return len(self._calls)

    def __call__(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From a row for each box, the lower and the upper ends, with a row for each output.
        Both are NaN where nothing is known.
        """
        count, blocks = len(low), max(1, math.ceil(len(low) / _BLOCK))
        padded = np.zeros((2, blocks * _BLOCK, self._sides))
        padded[0, :count], padded[1, :count] = low, high
        inputs = padded.reshape(2, blocks, _BLOCK, self._sides).transpose(1, 3, 0, 2).copy()
        outputs = np.empty((blocks, self._outputs, 2, _BLOCK))
        threads = min(self._threads, blocks, 1 + blocks * len(self) // _WORK_FOR_A_THREAD)
        if threads == 1:
            self._run(inputs, outputs)
        else:
            with ThreadPoolExecutor(threads) as pool:
                shares = (np.array_split(array, threads) for array in (inputs, outputs))
                list(pool.map(self._run, *shares))
        ends = outputs.transpose(2, 1, 0, 3).reshape(2, self._outputs, blocks * _BLOCK)
        return ends[0, :, :count], ends[1, :, :count]

    def at(self, points: np.ndarray) -> np.ndarray:
        """The outputs at each row of `points`, to within rounding. For guesses, not for proof."""
        low, high = self(points, points)
        return np.asarray((low + high) / 2)

    def _run(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        cells = self._slots * 2 * _BLOCK
        memory = np.empty(cells + 8)
        slots = memory[-memory.ctypes.data % 64 // 8 :][:cells].reshape(-1, 2, _BLOCK)
        slots[self._sides + self._outputs :][: len(self._constants)] = self._constants
        calls = self._calls.ctypes.data
        _driver()[0](
            *(calls, calls + self._calls.nbytes, slots.ctypes.data),
            *(inputs.ctypes.data, self._sides * _SLOT_BYTES),
            *(outputs.ctypes.data, self._outputs * _SLOT_BYTES, len(inputs)),
        )
