"""Lays a kernel's values out in memory, and writes its functions.

A shared value takes one cell. Any other takes a cell for each lane, in a block or in scratch.
A function runs as a series of short loops over the lanes in use, one vector at a time. Written out
straight, its code would overflow the processor's instruction caches.
"""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ...graph._nodes import Level, Node, Routine, needed
from .._allocation import allocate
from .._instructions import METADATA
from .._program import Program
from .._schedule import Segment, Write
from .._segments import segments
from ._product import product
from ._vectors import VectorWriter

ARGUMENTS = "ptr %shared, ptr %block, ptr %scratch, i64 %lanes"
# A routine reads its parameters from one run of scratch cells, and writes its results to another.
_FRAMES = ("parameters", "results")


class Place(NamedTuple):
    area: str
    cell: int


class Shape(NamedTuple):
    """How many lanes there are, how many of them go at once, how long a loop is, and the bytes
    in a lane's cell.
    """

    lanes: int
    width: int
    segment: int
    cell_bytes: int


class Module:
    """One kernel's functions, and the cells that they agree on. `ordered` is `VectorWriter`'s."""

    def __init__(
        self, shape: Shape, program: Program, block: Mapping[Node, int], *, ordered: bool
    ) -> None:
        self.shape, self.ordered = shape, ordered
        self.places = {node: Place("block", cell) for node, cell in block.items()}
        self.shared, self.rings = program.shared, program.rings
        self.scratch_cells = program.ring_cells
        self.definitions: dict[str, str] = {}
        self._routines: dict[Routine, str] = {}

    def new_scratch(self, cells: int) -> int:
        """The first of that many unused cells."""
        self.scratch_cells += cells
        return self.scratch_cells - cells

    def routine(self, routine: Routine) -> str:
        """Its name."""
        if routine not in self._routines:
            self._routines[routine] = name = f"routine{len(self._routines)}"
            if routine.matrix:
                lanes, width, _, size = self.shape
                self.definitions[name] = product(name, routine, self.shared, lanes, width, size)
                return name
            self.places |= {n: Place("parameters", k) for k, n in enumerate(routine.parameters)}
            stores = {Place("results", k): node for k, node in enumerate(routine.results)}
            _Function(self, Level.STEP, _FRAMES).define(name, stores)
        return self._routines[routine]

    def define(
        self, name: str, level: Level, stores: Mapping[int, Node], puts: Sequence[Node] = ()
    ) -> None:
        """A function that fills cells of the block, and computes nodes of `level` and above."""
        places = {Place("block", cell): node for cell, node in stores.items()}
        _Function(self, level).define(name, places, puts)

    def text(self) -> str:
        """All functions so far, and `prepare`, which works out the shared values they read.

        The caller of `prepare` fills the cells that hold an input or a constant.
        """
        _Function(self, Level.SHARED).define_prepare()
        # Without the realigned stack, every spilled register straddles two cache lines.
        attributes = (
            'attributes #0 = { nounwind noinline alignstack=64 "stackrealign" '
            '"min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        )
        return "\n".join([*self.definitions.values(), attributes, METADATA])


class _Function:
    def __init__(self, module: Module, level: Level, frames: tuple[str, ...] = ()) -> None:
        self._module, self._level, self._frames = module, level, frames
        sizes = (1, 8) if level == Level.SHARED else (module.shape.width, module.shape.cell_bytes)
        self._writer = VectorWriter(*sizes, module.definitions, self._load, ordered=module.ordered)
        self._places = dict(module.places)
        self._areas = {"shared": "%shared"}
        self._prepared: set[int] = set()

    def define(self, name: str, stores: Mapping[Place, Node], puts: Sequence[Node] = ()) -> None:
        occupants = {place: node for node, place in self._places.items() if node.op == "input"}
        writes = [Write(node, place, occupants.get(place)) for place, node in stores.items()]
        parts = segments(writes, self._level, self._module.shape.segment)
        layout = allocate(parts, self._module.new_scratch)
        self._places |= {node: Place("scratch", cell) for node, cell in layout.cells.items()}
        for part in parts:
            if part.call:
                self._call(part.call, part.conditions, *layout.frames[part.call])
            else:
                self._loop(part, layout.cells)
        if puts:
            self._loop(Segment(list(puts)), {})
        self._close(name)

    def _call(self, call: Node, conditions: Sequence[Node], parameters: int, results: int) -> None:
        name = f"call{len(self._writer.lines)}"
        self._skip_unless(conditions, name)
        places = (Place("scratch", cell) for cell in itertools.count(parameters))
        elsewhere = [
            Write(arg, place, None).store()
            for arg, place in zip(call.args, places, strict=False)
            if self._places.get(arg) != place
        ]
        if elsewhere:
            self._loop(Segment(elsewhere), {})
        self._point_at("0")
        frames = ", ".join(self._address(Place("scratch", c)) for c in (parameters, results))
        routine = self._module.routine(call.data)
        self._writer.lines.append(f"call void @{routine}({ARGUMENTS}, {frames})")
        self._writer.jump(f"{name}.end")

    def _skip_unless(self, conditions: Sequence[Node], name: str) -> None:
        """Go to the end of `name` unless some lane meets all of `conditions`.

        An idle lane may count, which only wastes work.
        """
        if not conditions:
            return
        writer, (lanes, width, *_) = self._writer, self._module.shape
        somewhere = []
        for lane in range(0, lanes, width):
            self._point_at(str(lane))
            writer.values.clear()
            somewhere.append(writer.joined("and", map(writer.value, conditions)))
        writer.branch(writer.any(writer.joined("or", somewhere)), f"{name}.start", f"{name}.end")

    def define_prepare(self) -> None:
        for cell, node in enumerate(self._module.shared.nodes):  # which grows as tables are met
            self._share(node, cell)
        self._close("prepare")

    def _share(self, node: Node, cell: int) -> None:
        if not node.args or cell in self._prepared:
            return
        self._prepared.add(cell)
        if node not in self._writer.values:
            for part in needed([node], Level.SHARED, known=self._writer.values)[0]:
                self._compute(part)
        self._writer.store(node, self._address(Place("shared", cell)))

    def _loop(self, part: Segment, saved: Container[Node]) -> None:
        writer, lanes = self._writer, self._module.shape.lanes
        name = f"loop{len(writer.lines)}"
        repeats = lanes > writer.width
        if repeats:  # asking all lanes at once also skips the loading of the loop's constants
            self._skip_unless(part.conditions, name)
        before = writer.label
        writer.jump(name)
        lane = "0"
        if repeats:
            lane = writer.emit(f"phi i64 [0, %{before}], [%{name}.following, %{name}.next]")
        self._point_at(lane)
        writer.values.clear()
        if part.conditions:
            met = writer.joined("and", map(writer.value, part.conditions))
            writer.branch(writer.any(met), f"{name}.body", f"{name}.next")
        for node in part.nodes:
            self._compute(node)
            if node in saved:
                writer.store(node, self._address(self._places[node]))
        writer.jump(f"{name}.next")
        if repeats:
            writer.lines.append(f"%{name}.following = add i64 {lane}, {writer.width}")
            finished = writer.emit(f"icmp uge i64 %{name}.following, %lanes")
            writer.branch(finished, f"{name}.end", name)

    def _point_at(self, lane: str) -> None:
        for area in ("block", "scratch", *self._frames):
            self._areas[area] = self._writer.emit(
                f"getelementptr {self._writer.cell}, ptr %{area}, i64 {lane}"
            )

    def _compute(self, node: Node) -> None:
        writer, module = self._writer, self._module
        if node.op == "store":
            writer.store(node.args[0], self._address(node.data.place))
        elif node.op == "copy":
            writer.values[node] = writer.value(node.args[0])
        elif node.op in ("fetch", "put"):
            ring = self._address(Place("scratch", module.rings[node.data]))
            writer.use_ring(node, ring, module.shape.lanes)
        elif node.op == "column":
            first_column = self._address(module.places[node.args[1]])
            writer.use_ring(node, first_column, module.shape.lanes)
        elif node.op == "lookup":
            first = module.shared.table(node.data)
            if self._level == Level.SHARED:
                for cell, entry in enumerate(node.data, first):
                    self._share(entry, cell)
            writer.values[node] = writer.gather(self._address(Place("shared", first)), node)
        else:
            writer.values[node] = writer.operation(node)

    def _address(self, place: Place) -> str:
        shape, area = self._module.shape, self._areas[place.area]
        offset = place.cell * (8 if place.area == "shared" else shape.lanes * shape.cell_bytes)
        return "ptr " + self._writer.emit(f"getelementptr inbounds i8, ptr {area}, i64 {offset}")

    def _load(self, node: Node) -> str:
        if node.level > Level.SHARED:
            return self._writer.load(self._address(self._places[node]), node.dtype)
        address = self._address(Place("shared", self._module.shared.cell(node)))
        return self._writer.broadcast(address, node.dtype, invariant=self._level > Level.SHARED)

    def _close(self, name: str) -> None:
        arguments = ", ".join([ARGUMENTS, *(f"ptr %{frame}" for frame in self._frames)])
        head = f"define void @{name}({arguments.replace('ptr', 'ptr noalias')}) #0 {{\nentry:"
        self._module.definitions[name] = "\n".join([head, *self._writer.lines, "ret void\n}"])
