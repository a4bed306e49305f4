"""Writes a graph's nodes as LLVM IR, each scalar widened to a vector with one lane a row.

Values live in memory as 8-byte cells. Shared values take one cell each; the others take a
vector of cells, in a block.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ._graph import Level, Node, Routine, needed

# "contract" allows fused multiply-adds. Nothing here lets LLVM assume that there is no NaN.
_ARITHMETIC = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "quotient": ("fdiv", None, None),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shl": (None, "shl", "shl"),
    "shr": (None, "ashr", "lshr"),
}
_INTRINSICS = {"abs": "fabs", "rint": "roundeven"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "fma", "copysign")
}
_KINDS = {"f": 0, "i": 1, "u": 2, "b": 2}


def _bits(dtype: Any) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def _scalar(dtype: Any) -> str:
    return f"i{_bits(dtype)}" if dtype.kind != "f" else "double" if dtype.itemsize == 8 else "float"


class Module:
    """The functions of one kernel, and the cells that they agree on."""

    def __init__(self, width: int, shared: Iterable[Node]) -> None:
        self.width = width
        self.shared: list[Node] = list(shared)
        self.shared_cells = {node: cell for cell, node in enumerate(self.shared)}
        self.cells: dict[Node, int] = {}
        self.scratch_cells = 0
        self.definitions: dict[Any, str] = {}
        self._tables: dict[tuple[Node, ...], int] = {}
        self._routines: dict[Routine, tuple[str, int]] = {}

    def shared_cell(self, node: Node) -> int:
        if node not in self.shared_cells:
            self.shared_cells[node] = len(self.shared)
            self.shared.append(node)
        return self.shared_cells[node]

    def table(self, nodes: tuple[Node, ...]) -> int:
        """The first of consecutive shared cells that hold `nodes`."""
        if nodes not in self._tables:
            first = self.shared_cells.get(nodes[0], 0)
            if tuple(self.shared[first : first + len(nodes)]) != nodes:
                first = len(self.shared)
                self.shared.extend(nodes)
            self._tables[nodes] = first
        return self._tables[nodes]

    def routine(self, routine: Routine) -> tuple[str, int]:
        """Its name, and the first of the scratch cells for its parameters and then its results."""
        if routine not in self._routines:
            name, first = self._routines[routine] = (
                f"routine{len(self._routines)}",
                self.scratch_cells,
            )
            self.scratch_cells += len(routine.parameters) + len(routine.results)
            body = Function(self, Level.STEP)
            body.places |= {p: ("%scratch", first + k) for k, p in enumerate(routine.parameters)}
            body.compute(routine.results)
            for cell, node in enumerate(routine.results, first + len(routine.parameters)):
                body.store(node, "%scratch", cell)
            body.define(name)
        return self._routines[routine]

    def text(self) -> str:
        # Without the realigned stack, every spilled register straddles two cache lines.
        attributes = (
            'attributes #0 = { nounwind noinline alignstack=64 "stackrealign" '
            '"min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        )
        metadata = '!0 = !{}\n!1 = !{!"branch_weights", i32 1, i32 100000}'
        return "\n".join([*self.definitions.values(), attributes, metadata])


class Function:
    """One function of a module. It computes nodes of `level` and above, and loads the rest."""

    ARGUMENTS = "ptr %shared, ptr %block, ptr %scratch"

    def __init__(self, module: Module, level: Level) -> None:
        self.module, self.level = module, level
        self.width = 1 if level == Level.SHARED else module.width
        self.places = {node: ("%block", cell) for node, cell in module.cells.items()}
        self._values: dict[Node, str] = {}
        self._lines: list[str] = []
        self._label = "entry"

    def define(self, name: str, returns: str = "void") -> None:
        kind = returns.split()[0]
        arguments = self.ARGUMENTS.replace("ptr", "ptr noalias")
        head = f"define {kind} @{name}({arguments}) #0 {{\nentry:"
        self.module.definitions[name] = "\n".join([head, *self._lines, f"ret {returns}\n}}"])

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def vector(self, scalar: str) -> str:
        return f"<{self.width} x {scalar}>"

    def typed(self, node: Node) -> str:
        return f"{self.vector(_scalar(node.dtype))} {self.value(node)}"

    def value(self, node: Node) -> str:
        if node.is_constant:
            scalar = _scalar(node.dtype)
            if node.dtype.kind == "f":
                return f"splat ({scalar} 0x{int(np.float64(node.data).view(np.uint64)):016X})"
            return f"splat ({scalar} {int(node.data)})"
        if node not in self._values:
            self._values[node] = self._load(node)
        return self._values[node]

    def compute(self, roots: Iterable[Node]) -> None:
        for node in needed(roots, self.level)[0]:
            if node not in self._values:
                self._values[node] = self._operation(node)

    def store(self, node: Node, base: str, cell: int) -> None:
        cells, value = self.vector("i64"), self.value(node)
        integer = self.vector(f"i{_bits(node.dtype)}")
        if node.dtype.kind == "f":
            value = self.emit(f"bitcast {self.typed(node)} to {integer}")
        if integer != cells:
            value = self.emit(f"zext {integer} {value} to {cells}")
        self._lines.append(
            f"store {cells} {value}, {self._address(base, cell * self.width)}, align 8"
        )

    def any(self, mask: str) -> str:
        bits = self.emit(f"bitcast {self.vector('i1')} {mask} to i{self.width}")
        return self.emit(f"icmp ne i{self.width} {bits}, 0")

    def _address(self, base: str, offset: int) -> str:
        return "ptr " + self.emit(f"getelementptr inbounds i64, ptr {base}, i64 {offset}")

    def _load(self, node: Node) -> str:
        if node.level > Level.SHARED:
            base, cell = self.places[node]
            return self._load_vector(base, cell, node.dtype)
        address = self._address("%shared", self.module.shared_cell(node))
        # Marked invariant, a value is read again where needed and not spilled.
        invariant = ", !invariant.load !0" if self.level > Level.SHARED else ""
        cell_value = self.emit(f"load i64, {address}, align 8{invariant}")
        cells = self.vector("i64")
        first = self.emit(f"insertelement {cells} poison, i64 {cell_value}, i32 0")
        mask = f"{self.vector('i32')} zeroinitializer"
        spread = self.emit(f"shufflevector {cells} {first}, {cells} poison, {mask}")
        return self._from_cells(spread, node.dtype)

    def _load_vector(self, base: str, cell: int, dtype: Any) -> str:
        address = self._address(base, cell * self.width)
        return self._from_cells(self.emit(f"load {self.vector('i64')}, {address}, align 8"), dtype)

    def _from_cells(self, value: str, dtype: Any) -> str:
        integer = self.vector(f"i{_bits(dtype)}")
        if _bits(dtype) < 64:
            value = self.emit(f"trunc {self.vector('i64')} {value} to {integer}")
        if dtype.kind == "f":
            value = self.emit(f"bitcast {integer} {value} to {self.vector(_scalar(dtype))}")
        return value

    def _operation(self, node: Node) -> str:
        op, a, b = node.op, node.args[0], node.args[-1]
        floating = a.dtype.kind == "f"
        if op == "div" and not floating:
            # Dividing an integer by zero would kill the process.
            zero = self.emit(f"icmp eq {self.typed(b)}, zeroinitializer")
            one, mask = self.typed(b.like(1)), self.vector("i1")
            divisor = self.emit(f"select {mask} {zero}, {one}, {self.typed(b)}")
            return self.emit(f"{_ARITHMETIC[op][_KINDS[a.dtype.kind]]} {self.typed(a)}, {divisor}")
        if op in _ARITHMETIC:
            instruction = _ARITHMETIC[op][_KINDS[a.dtype.kind]]
            return self.emit(f"{instruction} {self.typed(a)}, {self.value(b)}")
        if op == "neg":
            negate = f"fneg {self.typed(a)}"
            return self.emit(
                negate if floating else f"sub {self.typed(a.like(0))}, {self.value(a)}"
            )
        if op == "abs" and not floating:
            return self._intrinsic("abs", node, [self.typed(a), "i1 0"])
        if op in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[op], node, [self.typed(arg) for arg in node.args])
        if op == "select":
            return self.emit("select " + ", ".join(map(self.typed, node.args)))
        if op in ("convert", "bitcast"):
            cast = _conversion(a.dtype, node.dtype) if op == "convert" else op
            return self.emit(f"{cast} {self.typed(a)} to {self.vector(_scalar(node.dtype))}")
        return str(getattr(self, f"_{op}")(node))

    def _call_declared(self, name: str, returns: str, arguments: list[str]) -> str:
        types = ", ".join(a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments)
        self.module.definitions[name] = f"declare {returns} @{name}({types})"
        return self.emit(f"call {returns} @{name}({', '.join(arguments)})")

    def _intrinsic(self, name: str, node: Node, arguments: list[str]) -> str:
        suffix = f"v{self.width}{'f' if node.dtype.kind == 'f' else 'i'}{_bits(node.dtype)}"
        return self._call_declared(
            f"llvm.{name}.{suffix}", self.vector(_scalar(node.dtype)), arguments
        )

    def _lookup(self, node: Node) -> str:
        if self.level == Level.SHARED:
            self.compute(node.data)
            first = self.module.table(node.data)
            for cell, entry in enumerate(node.data, first):
                self.store(entry, "%shared", cell)
        table = self._address("%shared", self.module.table(node.data))
        places = self.emit(f"getelementptr i64, {table}, {self.typed(node.args[0])}")
        cells, everywhere = self.vector("i64"), f"{self.vector('i1')} splat (i1 1)"
        arguments = [f"{self.vector('ptr')} {places}", "i32 8", everywhere, f"{cells} poison"]
        name = f"llvm.masked.gather.v{self.width}i64.v{self.width}p0"
        return self._from_cells(self._call_declared(name, cells, arguments), node.dtype)

    def _libm(self, node: Node) -> str:
        """Branch, if any lane asks, to a loop that calls the C library lane by lane."""
        where, otherwise, *args = node.args
        usual, mask, doubles = self.value(otherwise), self.value(where), self.vector("double")
        operands = [self.typed(arg) for arg in args]
        asked, here = self.any(mask), len(self._lines)
        before, self._label = self._label, f"after{here}"
        self._lines += [
            f"br i1 {asked}, label %rare{here}, label %after{here}, !prof !1",
            f"rare{here}:",
        ]
        exact = self.emit(f"call {doubles} @{self._by_lane(node)}({', '.join(operands)})")
        patched = self.emit(
            f"select {self.vector('i1')} {mask}, {doubles} {exact}, {doubles} {usual}"
        )
        self._lines += [f"br label %after{here}", f"after{here}:"]
        return self.emit(f"phi {doubles} [{usual}, %{before}], [{patched}, %rare{here}]")

    def _by_lane(self, node: Node) -> str:
        name, doubles, count = (
            f"{node.data}.{self.width}",
            self.vector("double"),
            len(node.args) - 2,
        )
        each = Function(self.module, self.level)
        result = "poison"
        for lane in range(self.width if name not in self.module.definitions else 0):
            picked = [
                each.emit(f"extractelement {doubles} %x{k}, i32 {lane}") for k in range(count)
            ]
            value = each._call_declared(node.data, "double", [f"double {p}" for p in picked])
            result = each.emit(f"insertelement {doubles} {result}, double {value}, i32 {lane}")
        parameters = ", ".join(f"{doubles} %x{k}" for k in range(count))
        head = f"define {doubles} @{name}({parameters}) #0 {{"
        text = "\n".join([head, *each._lines, f"ret {doubles} {result}\n}}"])
        self.module.definitions.setdefault(name, text)
        return name

    def _call(self, node: Node) -> str:
        name, first = self.module.routine(node.data)
        for cell, argument in enumerate(node.args, first):
            self.store(argument, "%scratch", cell)
        self._lines.append(f"call void @{name}({self.ARGUMENTS})")
        return name

    def _result(self, node: Node) -> str:
        # A call's results follow it directly in the graph, so none is overwritten unread.
        routine = node.args[0].data
        first = self.module.routine(routine)[1] + len(routine.parameters)
        return self._load_vector("%scratch", first + node.data, node.dtype)


def _conversion(source: Any, target: Any) -> str:
    widening, signed = _bits(target) > _bits(source), source.kind == "i"
    if source.kind == "f":
        if target.kind == "f":
            return "fpext" if widening else "fptrunc"
        return "fptosi" if target.kind == "i" else "fptoui"
    if target.kind == "f":
        return "sitofp" if signed else "uitofp"
    if _bits(target) == _bits(source):
        return "bitcast"
    return "trunc" if not widening else "sext" if signed else "zext"
