"""A graph as the scalar code of one thread, with real branches around what it can skip."""

import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NamedTuple

from ...graph._nodes import Node
from .._instructions import Writer, bit_width
from .._schedule import Segment
from .._shared import SharedCells

GLOBAL = "ptr addrspace(1)"


class ThreadWriter(Writer):
    """In memory a value has its own size, and a truth value takes a byte."""

    def at(self, pointer: str, offset: int | str) -> str:
        """The typed `pointer`, moved on by some bytes."""
        moved = self.emit(f"getelementptr inbounds i8, {pointer}, i64 {offset}")
        return f"{pointer.rpartition(' ')[0]} {moved}"

    def load(self, address: str, node: Node, *, invariant: bool = False) -> str:
        kind = "i8" if node.dtype.kind == "b" else self.type_of(node)
        value = self.emit(f"load {kind}, {address}" + ", !invariant.load !0" * invariant)
        return self.emit(f"trunc i8 {value} to i1") if node.dtype.kind == "b" else value

    def store(self, node: Node, address: str) -> None:
        value = self.typed(node)
        if node.dtype.kind == "b":
            value = "i8 " + self.emit(f"zext {value} to i8")
        self.lines.append(f"store {value}, {address}")

    def from_cell(self, cell: str, node: Node) -> str:
        width = bit_width(node.dtype)
        bits = cell if width == 64 else self.emit(f"trunc i64 {cell} to i{width}")
        return self.emit(f"bitcast i{width} {bits} to {self.type_of(node)}")

    def operation(self, node: Node) -> str:
        if node.op == "div" and node.dtype.kind == "f":
            return self._quotient(node)
        return super().operation(node)

    def _quotient(self, node: Node) -> str:
        """The GPU's own division branches, and nothing can be overlapped with it. This one refines
        a rough reciprocal, and is exact wherever the quotient is a float.
        """
        real, (a, b) = self.type_of(node), map(self.value, node.args)

        def call(name: str, *args: str) -> str:
            return self.call_declared(name, real, [f"{real} {arg}" for arg in args])

        def fma(*args: str) -> str:
            return call(f"llvm.fma.f{bit_width(node.dtype)}", *args)

        reciprocal = call(f"llvm.nvvm.rcp.approx.ftz.{real[0]}", b)
        rough = quotient = self.emit(f"fmul {real} {a}, {reciprocal}")
        minus_b = self.emit(f"fneg {real} {b}")
        if real == "double":  # that reciprocal has only 20 bits
            miss = fma(minus_b, reciprocal, "1.0")
            quotient = fma(rough, fma(miss, miss, miss), rough)
        if node.data == "tame":
            return quotient
        quotient = fma(fma(minus_b, quotient, a), reciprocal, quotient)
        # Zeros and infinities spoil the refinement, and need none.
        sound = self.emit(f"fcmp one {real} {quotient}, 0.0")
        return self.emit(f"select i1 {sound}, {real} {quotient}, {real} {rough}")


class _Open(NamedTuple):
    """A branch that is being written, with the values from before it."""

    condition: Node
    origin: str
    end: str
    values: MutableMapping[Node, str]


class Body:
    """Writes scheduled nodes into a function, in which `%shared` points at the shared cells.

    `store` writes a node to a `Write`'s place, and `entry` gives the address of a ring's entry.
    """

    def __init__(
        self,
        writer: ThreadWriter,
        shared: SharedCells,
        store: Callable[[ThreadWriter, Node, Any], None],
        entry: Callable[[ThreadWriter, Node, Node], str],
    ) -> None:
        self._writer, self._shared, self._store, self._entry = writer, shared, store, entry
        self._computed: set[Node] = set()
        self._updates: set[Node] = set()

    def write(self, parts: list[Segment]) -> None:
        self._updates = _updates(parts)
        last_use = {
            node: index
            for index, part in enumerate(parts)
            for node in (*(arg for user in part.nodes for arg in user.args), *part.conditions)
        }
        branches: list[_Open] = []
        for index, part in enumerate([*parts, Segment([])]):
            while [b.condition for b in branches] != list(part.conditions[: len(branches)]):
                made = (node for node in self._writer.values if node in self._computed)
                self._close(branches.pop(), [n for n in made if last_use.get(n, -1) >= index])
            if not branches:
                self._forget_loads()
            branches += map(self._open, part.conditions[len(branches) :])
            for node in part.nodes:
                if node not in self._updates:
                    self._compute(node)

    def _forget_loads(self) -> None:
        """What is read again later takes no register meanwhile, once LLVM is kept from knowing."""
        writer = self._writer
        writer.values = {n: value for n, value in writer.values.items() if n in self._computed}
        writer.lines.append('call void asm sideeffect "", "~{memory}"()')

    def _open(self, condition: Node) -> _Open:
        writer = self._writer
        met, name = writer.value(condition), f"branch{len(writer.lines)}"
        opened = _Open(condition, writer.label, f"{name}.end", writer.values)
        writer.values = ChainMap({}, opened.values)
        writer.branch(met, name, opened.end)
        return opened

    def _close(self, branch: _Open, wanted: Iterable[Node] = ()) -> None:
        writer = self._writer
        within, last = writer.values, writer.label
        writer.jump(branch.end)
        writer.values = branch.values
        for node in wanted:
            if node not in branch.values:
                sources = f"[{within[node]}, %{last}], [zeroinitializer, %{branch.origin}]"
                writer.values[node] = writer.emit(f"phi {writer.type_of(node)} {sources}")

    def _compute(self, node: Node) -> None:
        writer, first = self._writer, node.args[0]
        self._computed.add(node)
        if node.op == "store" and first in self._updates:
            changing = self._open(first.args[0])
            self._store(writer, first.args[1], node.data.place)
            self._close(changing)
        elif node.op == "store":
            self._store(writer, first, node.data.place)
        elif node.op == "copy":
            writer.values[node] = writer.value(first)
        elif node.op == "fetch":
            writer.values[node] = writer.load(self._entry(writer, node.data, first), node)
        elif node.op == "put":
            changing = self._open(first)
            writer.store(node.args[2], self._entry(writer, node.data, node.args[1]))
            self._close(changing)
        elif node.op == "lookup":
            table = writer.at(f"{GLOBAL} %shared", 8 * self._shared.table(node.data))
            place = writer.emit(f"getelementptr inbounds i64, {table}, {writer.typed(first)}")
            writer.values[node] = writer.load(f"{GLOBAL} {place}", node, invariant=True)
        else:
            writer.values[node] = writer.operation(node)


def _updates(parts: list[Segment]) -> set[Node]:
    """Choices between a cell's old value and a new one, which a store that is skipped can make."""
    uses = Counter(arg for part in parts for node in part.nodes for arg in node.args)
    uses.update(condition for part in parts for condition in part.conditions)
    return {
        node
        for part in parts
        for node, then in itertools.pairwise(part.nodes)
        if node.op == "select" and then.op == "store" and then.args[0] is node
        if node.args[2] is then.data.old and uses[node] == 1
    }
