"""A program as a kernel whose threads persist, and each take the next row when their own is done.

A thread's state is in cells that outlive the launch, so a launch can end after a set time and the
next go on from there. Each cell of a block's threads is contiguous.
"""

import functools
import itertools
import math
import os
from string import Template
from typing import Any, NamedTuple

import jax

from ...graph._nodes import Level, Node, Routine, needed
from .._allocation import allocate
from .._segments import segments
from .._instructions import METADATA
from .._program import Program
from .._schedule import Segment, Write, scheduled
from ._thread import GLOBAL, Body, ThreadWriter

BLOCK_THREADS = 64
# An instruction reads an argument at no cost, but arguments may take only 4 KB in all.
_MOST_SHARED_ARGUMENTS = 400
_MOST_NODES_AT_ONCE, _SEGMENT = int(os.environ.get('MOST', 8000)), 600

PRELUDE = f"""
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i64 @llvm.nvvm.read.ptx.sreg.clock64()
declare i32 @llvm.nvvm.vote.ballot.sync(i32, i1)
declare i32 @llvm.ctpop.i32(i32)

define internal i64 @thread_number() {{
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %before = mul i32 %block, {BLOCK_THREADS}
  %number = add i32 %before, %thread
  %wide = zext i32 %number to i64
  ret i64 %wide
}}
"""

# A thread's status is 0 with no row, 1 at work, 2 with a result to write, and 3 with none to come.
# A warp runs `result` and `start` in the same time for one thread as for all 32, so its threads
# wait for one another until they have lost `patience` steps between them.
_KERNEL = Template("""
$near
define ptx_kernel void @run($global noalias %cells, $global noalias %shared, $global noalias %rows,
    $global noalias %out, $global %counters, i64 %count, i64 %capacity, i64 %patience,
    i64 %cycles, i64 %resuming$arguments) #0 {
entry:
  %status = alloca i32
  %row = alloca i32
  %lost = alloca i32
$allocas
  %began = call i64 @llvm.nvvm.read.ptx.sreg.clock64()
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %own = getelementptr inbounds [$cell_count x [$threads x $cell]], $global %cells,
    i32 %block, i32 0, i32 %thread
  %own_row = getelementptr inbounds [$threads x $cell], $global %own, i32 1
$near_pointer
  %most_lost = trunc i64 %patience to i32
  store i32 0, ptr %status
  store i32 0, ptr %row
  store i32 0, ptr %lost
  %fresh = icmp eq i64 %resuming, 0
  br i1 %fresh, label %survey, label %resume
resume:
  %old_status = load i32, $global %own
  %old_row = load i32, $global %own_row
  store i32 %old_status, ptr %status
  store i32 %old_row, ptr %row
$resume
  br label %survey
survey:
  %now = load i32, ptr %status
  %working = icmp eq i32 %now, 1
  %odd = and i32 %now, 1
  %waiting = icmp eq i32 %odd, 0
  %workers = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %working)
  %waiters = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %waiting)
  %idle = call i32 @llvm.ctpop.i32(i32 %waiters)
  %lost_before = load i32, ptr %lost
  %lost_now = add i32 %lost_before, %idle
  store i32 %lost_now, ptr %lost
  %impatient = icmp ugt i32 %lost_now, %most_lost
  %all_idle = icmp eq i32 %workers, 0
  %due = or i1 %impatient, %all_idle
  br i1 %due, label %serve, label %gather
serve:
  store i32 0, ptr %lost
  %over = icmp eq i32 %waiters, 0
  br i1 %over, label %exit, label %sort
sort:
  br i1 %waiting, label %served, label %gather
served:
  %has_result = icmp eq i32 %now, 2
  br i1 %has_result, label %result, label %take
result:
  %short_row = load i32, ptr %row
  %finished_row = zext i32 %short_row to i64
$result
  %finished = getelementptr i64, $global %counters, i64 1
  %earlier = atomicrmw add $global %finished, i64 1 syncscope("device") monotonic
  br label %take
take:
  store i32 3, ptr %status
  %taken = atomicrmw add $global %counters, i64 1 syncscope("device") monotonic
  %exists = icmp ult i64 %taken, %count
  br i1 %exists, label %start, label %gather
start:
  %short_taken = trunc i64 %taken to i32
  store i32 %short_taken, ptr %row
  %numbers = getelementptr inbounds [$row_bytes x i8], $global %rows, i64 %taken
$start
  br label %gather
gather:
  %clock = call i64 @llvm.nvvm.read.ptx.sreg.clock64()
  %spent = sub i64 %clock, %began
  %late = icmp uge i64 %spent, %cycles
  %latecomers = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %late)
  %next = load i32, ptr %status
  %stepping = icmp eq i32 %next, 1
  br i1 %stepping, label %step, label %stepped
step:
$step
  br label %stepped
stepped:
  %in_time = icmp eq i32 %latecomers, 0
  br i1 %in_time, label %survey, label %exit
exit:
  %last_status = load i32, ptr %status
  %last_row = load i32, ptr %row
  store i32 %last_status, $global %own
  store i32 %last_row, $global %own_row
$pause
  ret void
}
attributes #0 = { nounwind "denormal-fp-math-f32"="preserve-sign,preserve-sign" $limits}
""")
_FIRST_FREE_CELL = 2


def result_offsets(shapes: Any) -> list[int]:
    """Where each array of results begins, and the last ends, in bytes for each row of capacity."""
    sizes = (math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    return [0, *itertools.accumulate(sizes)]


class _Place(NamedTuple):
    """An index into an area: a thread's cells, a frame among them, its row, results or status."""

    area: str
    index: int = 0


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
        self._program, self._cell_count = program, _FIRST_FREE_CELL
        self._cell_bytes = max(4, *(n.dtype.itemsize for n in program.done_next.graph.nodes))
        self._held = {node: _Place("own", self._new_cells(1)) for node in program.first}
        self.arguments: dict[int, None] = {}
        self._definitions: dict[str, str] = {}
        self._routines: dict[Routine, str] = {}
        self._places: dict[Node, _Place] = {}
        self._writer: ThreadWriter = ThreadWriter(self._definitions, self._load_in_kernel)
        self._near = {}

        held, columns = self._held, {n: _Place("row", k) for k, n in enumerate(program.columns)}
        step = [Write(value, held[node], node) for node, value in program.following.items()]
        start = [Write(value, held[node], None) for node, value in program.first.items()]
        result = [Write(node, _Place("out", k), None) for k, node in enumerate(program.results)]
        step.append(Write(program.done_next, _STATUS, None))
        start.append(Write(program.done_first, _STATUS, None))
        self._home = os.environ.get("HOME_", "global")
        if self._home != "global":
            usual = [n for part in scheduled(step, Level.STEP) if not part.conditions for n in part.nodes]
            hot = {n.data.old for n in usual if n.op == "store"}
            if os.environ.get("READS_"):
                hot |= {a for n in usual for a in n.args if a.op == "input" and a.level == Level.STEP}
            self._near = {held[n]: k for k, n in enumerate([n for n in held if n in hot][:90])}
        sections = {
            "step": self._section("step", step, Level.STEP, held),
            "start": self._section("start", start, Level.ROW, columns),
            "result": self._section("result", result, Level.STEP, held),
        }
        sections |= {name: self._moves(inwards=name == "resume") for name in ("resume", "pause")}
        self.thread_bytes = self._cell_bytes * self._cell_count
        cell = f"i{8 * self._cell_bytes}"
        near = pointer = allocas = ""
        if self._home == "shared":
            near = f"@near = internal addrspace(3) global [{len(self._near) * BLOCK_THREADS} x {cell}] undef"
            pointer = f"%near = getelementptr inbounds {cell}, ptr addrspace(3) @near, i32 %thread"
        else:
            allocas = "\n".join(f"%near{k} = alloca {cell}" for k in self._near.values())
        registers = os.environ.get("REGS_")
        kernel = _KERNEL.substitute(
            sections,
            near=near,
            near_pointer=pointer,
            allocas=allocas,
            limits=f'"nvvm.maxnreg"="{registers}"' if registers else "",
            arguments="".join(f", i64 %shared{cell}" for cell in self.arguments),
            cell=cell,
            cell_count=self._cell_count,
            threads=BLOCK_THREADS,
            row_bytes=len(program.columns) * program.row.dtype.itemsize,
            **{"global": GLOBAL},
        )
        self.ir = "\n".join([PRELUDE, *self._definitions.values(), kernel, METADATA])

    def _moves(self, *, inwards: bool) -> str:
        writer = self._writer
        begin = len(writer.lines)
        for node, place in self._held.items():
            if place in self._near:
                ends = [writer.at(f"{GLOBAL} %own", place.index * self._cell_bytes * BLOCK_THREADS), self._address(writer, place, node)]
                source, target = ends if inwards else ends[::-1]
                writer.values = {node: writer.load(source, node)}
                writer.store(node, target)
        return "\n".join(writer.lines[begin:])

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
            Body(writer, self._program.shared, self._store).write(scheduled(writes, level))
        return "\n".join(writer.lines[begin:])

    def _in_segments(
        self, caller: ThreadWriter, writes: list[Write], level: Level, owner: str
    ) -> None:
        parts = segments(writes, level, int(os.environ.get("SEG_", _SEGMENT)))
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
                Body(writer, self._program.shared, self._store).write([Segment(work)])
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
        if place in self._near:
            if self._home == "shared":
                return writer.at("ptr addrspace(3) %near", self._near[place] * self._cell_bytes * BLOCK_THREADS)
            return f"ptr %near{self._near[place]}"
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
        bounds = zip(jax.tree.leaves(shapes), itertools.pairwise(result_offsets(shapes)), strict=True)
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
