"""A program as the LLVM IR of a kernel: where each value lives, and the functions that use it."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax

from ...graph._nodes import Level, Node, Routine, needed
from .._allocation import allocate
from .._instructions import METADATA
from .._program import Program
from .._schedule import Segment, Write, scheduled
from .._segments import segments
from ._loop import BLOCK_THREADS, FIRST_FREE_CELL, KERNEL, PRELUDE
from ._thread import GLOBAL, Body, ThreadWriter

# An instruction reads an argument at no cost, but arguments may take only 4 KB in all.
_MOST_SHARED_ARGUMENTS = 400
_MOST_NODES_AT_ONCE, _SEGMENT = 8000, 600


def result_offsets(shapes: Any) -> list[int]:
    """Where each array of results begins, and the last ends, in bytes for each row of capacity."""
    sizes = (math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    return [0, *itertools.accumulate(sizes)]


class _Place(NamedTuple):
    """A position in an area: a thread's cells, a frame among them, its row, results or status."""

    area: str
    position: int = 0


_STATUS = _Place("status")
# What every function of a large program is given, and what those of each owner are given too.
# A routine reads its parameters from one run of cells, and writes its results to another.
_POINTERS = f"{GLOBAL} %shared, {GLOBAL} %own"
_FURTHER = {
    "step": "ptr %status",
    "start": f"ptr %status, {GLOBAL} %numbers",
    "result": f"{GLOBAL} %out, i64 %capacity, i64 %finished_row",
    "routine": f"{GLOBAL} %parameters, {GLOBAL} %results",
}


class Code:
    """A small program is one function, whose values stay in registers. A large one would take the
    driver minutes, so its segments are functions that pass values through further cells.

    **Attributes:** `ir`; `arguments`, the shared cells that the kernel takes by value;
    `thread_bytes`, the size of a thread's cells.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._cell_count = program, FIRST_FREE_CELL + program.ring_cells
        self._cell_bytes = program.cell_bytes
        self._held = {node: _Place("own", self._new_cells(1)) for node in program.first}
        self.arguments: dict[int, None] = {}
        self._definitions: dict[str, str] = {}
        self._routines: dict[Routine, str] = {}
        self._places: dict[Node, _Place] = {}
        self._writer: ThreadWriter = ThreadWriter(self._definitions, self._load_in_kernel)

        held, columns = self._held, {n: _Place("row", k) for k, n in enumerate(program.columns)}
        step = [Write(value, held[node], node) for node, value in program.following.items()]
        start = [Write(value, held[node], None) for node, value in program.first.items()]
        result = [Write(node, _Place("out", k), None) for k, node in enumerate(program.results)]
        step.append(Write(program.done_next, _STATUS, None))
        start.append(Write(program.done_first, _STATUS, None))
        sections = {
            "step": self._section("step", step, Level.STEP, held) + self._puts(),
            "start": self._section("start", start, Level.ROW, columns),
            "result": self._section("result", result, Level.STEP, held),
        }
        self.thread_bytes = self._cell_bytes * self._cell_count
        kernel = KERNEL.substitute(
            sections,
            arguments="".join(f", i64 %shared{cell}" for cell in self.arguments),
            cell=f"i{8 * self._cell_bytes}",
            cell_count=self._cell_count,
            threads=BLOCK_THREADS,
            row_bytes=len(program.columns) * program.row.dtype.itemsize,
            **{"global": GLOBAL},
        )
        self.ir = "\n".join([PRELUDE, *self._definitions.values(), kernel, METADATA])

    def _new_cells(self, count: int) -> int:
        self._cell_count += count
        return self._cell_count - count

    def _section(
        self, label: str, writes: list[Write], level: Level, places: dict[Node, _Place]
    ) -> str:
        writer, begin = self._writer, len(self._writer.lines)
        writer.label, writer.values, self._places = label, {}, dict(places)
        nodes = needed([write.value for write in writes], level)[0]
        if len(nodes) > _MOST_NODES_AT_ONCE or any(node.op == "call" for node in nodes):
            self._in_segments(writer, writes, level, label)
        else:
            self._write(writer, scheduled(writes, level))
        return "\n".join(writer.lines[begin:])

    def _write(self, writer: ThreadWriter, parts: list[Segment]) -> None:
        Body(writer, self._program.shared, self._store, self._ring_entry).write(parts)

    def _puts(self) -> str:
        writer, begin = self._writer, len(self._writer.lines)
        if self._program.puts:
            writer.values = {}
            self._write(writer, [Segment(self._program.puts)])
        return "".join(f"\n{line}" for line in writer.lines[begin:])

    def _ring_entry(self, writer: ThreadWriter, ring: Node, index: Node) -> str:
        first = _Place("own", FIRST_FREE_CELL + self._program.rings[ring])
        wide = writer.emit(f"zext {writer.typed(index)} to i64")
        offset = writer.emit(f"mul i64 {wide}, {self._cell_bytes * BLOCK_THREADS}")
        return writer.at(self._address(writer, first, ring), offset)

    def _in_segments(
        self, caller: ThreadWriter, writes: list[Write], level: Level, owner: str
    ) -> None:
        parts = segments(writes, level, _SEGMENT)
        layout = allocate(parts, self._new_cells)
        saved = {node: _Place("own", cell) for node, cell in layout.cells.items()}
        self._places |= saved
        for part in parts:
            work = []
            for node in part.nodes:
                work += [node, Write(node, saved[node], None).store()] if node in saved else [node]
            if part.call:
                frames = layout.frames[part.call]
                places = (_Place("own", cell) for cell in itertools.count(frames[0]))
                pairs = zip(part.call.args, places, strict=False)
                work = [Write(n, at, None).store() for n, at in pairs if self._places.get(n) != at]
            caller.values, name = {}, f"segment{len(caller.lines)}"
            for depth, condition in enumerate(part.conditions):
                caller.branch(caller.value(condition), f"{name}.{depth}", name)
            if work:
                writer = self._new_writer()
                self._write(writer, [Segment(work)])
                caller.lines.append(f"call void {self._define(writer, owner)}")
            if part.call:
                where = (self._address(caller, _Place("own", c), part.call) for c in frames)
                routine = self._routine(part.call.data)
                caller.lines.append(f"call void {routine}({_POINTERS}, {', '.join(where)})")
            caller.jump(name)

    def _new_writer(self) -> ThreadWriter:
        writer: ThreadWriter = ThreadWriter(self._definitions, lambda n: self._load(writer, n))
        return writer

    def _define(self, writer: ThreadWriter, owner: str) -> str:
        """A function of these lines, as its name and its parameters."""
        head = f"@part{len(self._definitions)}({_POINTERS}, {_FURTHER[owner]})"
        lines = [f"define internal void {head} noinline #0 {{", "entry:", *writer.lines]
        self._definitions[head] = "\n".join([*lines, "ret void", "}"])
        return head

    def _routine(self, routine: Routine) -> str:
        if routine not in self._routines:
            callers, writer = self._places, self._new_writer()
            parameters = {n: _Place("parameters", k) for k, n in enumerate(routine.parameters)}
            self._places = self._held | parameters
            writes = [Write(n, _Place("results", k), None) for k, n in enumerate(routine.results)]
            self._in_segments(writer, writes, Level.STEP, "routine")
            self._routines[routine] = self._define(writer, "routine").partition("(")[0]
            self._places = callers
        return self._routines[routine]

    def _address(self, writer: ThreadWriter, place: _Place, node: Node) -> str:
        area, index = place
        if area == "row":
            return writer.at(f"{GLOBAL} %numbers", index * node.dtype.itemsize)
        if area != "out":
            return writer.at(f"{GLOBAL} %{area}", index * self._cell_bytes * BLOCK_THREADS)
        begin, size, offset = self._result_places[index]
        array = writer.at(f"{GLOBAL} %out", writer.emit(f"mul i64 %capacity, {begin}"))
        return writer.at(writer.at(array, writer.emit(f"mul i64 %finished_row, {size}")), offset)

    @functools.cached_property
    def _result_places(self) -> list[tuple[int, int, int]]:
        """For each result, its array's offset and size for each row, and its own offset."""
        shapes = self._program.result_shapes
        bounds = zip(
            jax.tree.leaves(shapes), itertools.pairwise(result_offsets(shapes)), strict=True
        )
        return [
            (begin, end - begin, offset)
            for leaf, (begin, end) in bounds
            for offset in range(0, end - begin, leaf.dtype.itemsize)
        ]

    def _store(self, writer: ThreadWriter, node: Node, place: _Place) -> None:
        if place == _STATUS:
            status = writer.emit(f"select {writer.typed(node)}, i32 2, i32 1")
            writer.lines.append(f"store i32 {status}, ptr %status")
        else:
            writer.store(node, self._address(writer, place, node))

    def _load(self, writer: ThreadWriter, node: Node) -> str:
        if node.level > Level.SHARED:
            return writer.load(self._address(writer, self._places[node], node), node)
        address = writer.at(f"{GLOBAL} %shared", 8 * self._program.shared.cell(node))
        return writer.load(address, node, invariant=True)

    def _load_in_kernel(self, node: Node) -> str:
        if node.level == Level.SHARED:
            cell = self._program.shared.cell(node)
            if cell in self.arguments or len(self.arguments) < _MOST_SHARED_ARGUMENTS:
                self.arguments[cell] = None
                return self._writer.from_cell(f"%shared{cell}", node)
        return self._load(self._writer, node)
