"""Instructions with each scalar widened to a vector of lanes.

In memory, every value takes a cell, and a shared one 8 bytes. A truth value is true unless its
cell is zero. A lane's fills its cell, since without AVX-512 a choice goes by the sign bit.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ...graph._nodes import Node
from .._instructions import Writer, bit_width, scalar_type


class VectorWriter(Writer):
    """If `ordered`, LLVM must leave the loads and stores of lanes in the order written."""

    def __init__(
        self,
        width: int,
        cell_bytes: int,
        definitions: dict[str, str],
        load: Callable[[Node], str],
        *,
        ordered: bool,
    ) -> None:
        super().__init__(definitions, load)
        self.cell, self._cell_bits = f"i{8 * cell_bytes}", 8 * cell_bytes
        self.width, self.overload, self._volatile = width, f"v{width}", " volatile" * ordered

    def vector(self, scalar: str) -> str:
        return f"<{self.width} x {scalar}>"

    def everywhere(self, scalar: str, literal: Any) -> str:
        return f"splat ({scalar} {literal})"

    def any(self, mask: str) -> str:
        bits = self.emit(f"bitcast {self.vector('i1')} {mask} to i{self.width}")
        return self.emit(f"icmp ne i{self.width} {bits}, 0")

    def joined(self, op: str, masks: Iterable[str]) -> str:
        return functools.reduce(lambda a, b: self.emit(f"{op} {self.vector('i1')} {a}, {b}"), masks)

    def store(self, node: Node, address: str) -> None:
        self.lines.append(f"store{self._volatile} {self._as_cells(node)}, {address}, align 4")

    def _as_cells(self, node: Node) -> str:
        cells, value = self.vector(self.cell), self.value(node)
        integer = self.vector(f"i{bit_width(node.dtype)}")
        if node.dtype.kind == "f":
            value = self.emit(f"bitcast {self.typed(node)} to {integer}")
        if integer != cells:
            widen = "sext" if node.dtype.kind == "b" else "zext"
            value = self.emit(f"{widen} {integer} {value} to {cells}")
        return f"{cells} {value}"

    def load(self, address: str, dtype: Any) -> str:
        cells = self.emit(f"load{self._volatile} {self.vector(self.cell)}, {address}, align 4")
        if dtype.kind == "b":
            return self.emit(f"icmp slt {self.vector(self.cell)} {cells}, zeroinitializer")
        return self._from_cells(cells, dtype)

    def broadcast(self, address: str, dtype: Any, invariant: bool) -> str:
        """One cell in every lane. An invariant one is read again where needed, never spilled."""
        cell = self.emit(
            f"load {self.cell}, {address}, align 4" + ", !invariant.load !0" * invariant
        )
        cells = self.vector(self.cell)
        first = self.emit(f"insertelement {cells} poison, {self.cell} {cell}, i32 0")
        mask = f"{self.vector('i32')} zeroinitializer"
        spread = self.emit(f"shufflevector {cells} {first}, {cells} poison, {mask}")
        return self._from_cells(spread, dtype)

    def _from_cells(self, value: str, dtype: Any) -> str:
        if dtype.kind == "b":
            return self.emit(f"icmp ne {self.vector(self.cell)} {value}, zeroinitializer")
        integer = self.vector(f"i{bit_width(dtype)}")
        if bit_width(dtype) < self._cell_bits:
            value = self.emit(f"trunc {self.vector(self.cell)} {value} to {integer}")
        if dtype.kind == "f":
            value = self.emit(f"bitcast {integer} {value} to {self.vector(scalar_type(dtype))}")
        return value

    def gather(self, table: str, node: Node) -> str:
        """The elements of `table` at the index that is the argument of `node`."""
        index, cells = self.typed(node.args[0]), self.vector(self.cell)
        if bit_width(node.args[0].dtype) < self._cell_bits:
            index = f"{cells} " + self.emit(f"zext {index} to {cells}")
        return self._gathered(self.emit(f"getelementptr i64, {table}, {index}"), node.dtype)

    def _gathered(self, places: str, dtype: Any) -> str:
        cells, everywhere = self.vector(self.cell), f"{self.vector('i1')} splat (i1 1)"
        arguments = [f"{self.vector('ptr')} {places}", "i32 4", everywhere, f"{cells} poison"]
        name = f"llvm.masked.gather.v{self.width}{self.cell}.v{self.width}p0"
        return self._from_cells(self.call_declared(name, cells, arguments), dtype)

    def use_ring(self, node: Node, ring: str, lanes: int) -> None:
        """Fetch from or put to each lane's own place in a ring, whose entries are `lanes` apart.
        A row's columns are read likewise.
        """
        index, whole = node.args[node.op == "put"], self.vector("i32")
        own = ", ".join(f"i32 {lane}" for lane in range(self.width))
        entry = self.emit(f"mul {self.typed(index)}, splat (i32 {lanes})")
        offsets = self.emit(f"add {whole} {entry}, <{own}>")
        places = self.emit(f"getelementptr {self.cell}, {ring}, {whole} {offsets}")
        if node.op != "put":
            self.values[node] = self._gathered(places, node.dtype)
            return
        when, _, value = node.args
        name = f"llvm.masked.scatter.v{self.width}{self.cell}.v{self.width}p0"
        pointers = f"{self.vector('ptr')} {places}"
        self.call_declared(
            name, "void", [self._as_cells(value), pointers, "i32 4", self.typed(when)]
        )

    def rare_function(self, node: Node) -> str:
        """One that calls the scalar function lane by lane."""
        scalar, kind = super().rare_function(node), self.type_of(node)
        name, real = f"{scalar}.{self.width}", scalar_type(node.dtype)
        if name in self.definitions:
            return name
        each, result = Writer(self.definitions, self._load), "poison"
        for lane in range(self.width):
            x, y = (each.emit(f"extractelement {kind} %{v}, i32 {lane}") for v in "xy")
            value = each.emit(f"call {real} @{scalar}({real} {x}, {real} {y})")
            result = each.emit(f"insertelement {kind} {result}, {real} {value}, i32 {lane}")
        # If the caller saved its own registers, the usual path would pay for the rare one. But
        # LLVM clears their upper halves on leaving a function whose result does not fill one.
        fills = self.width > 1 and bit_width(node.dtype) == self._cell_bits
        saving = '"no_caller_saved_registers"' * fills
        head = f"define {kind} @{name}({kind} %x, {kind} %y) #0 {saving} {{"
        self.definitions[name] = "\n".join([head, *each.lines, f"ret {kind} {result}\n}}"])
        return name
