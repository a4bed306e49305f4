"""LLVM instructions for a graph's nodes, with each scalar widened to a vector of lanes.

In memory, every value takes an 8-byte cell. A truth value is true unless its cell is zero.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._graph import Node

# "contract" allows fused multiply-adds. Nothing here lets LLVM assume that there is no NaN.
_ARITHMETIC = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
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


class Writer:
    """The lines of one function. `load` fetches a node that is not in `values`.

    If `ordered`, LLVM must leave the loads and stores of lanes in the order written.
    """

    def __init__(
        self,
        width: int,
        definitions: dict[str, str],
        load: Callable[[Node], str],
        *,
        ordered: bool = False,
    ) -> None:
        self.width, self._definitions, self._load = width, definitions, load
        self._volatile = " volatile" * ordered
        self.values: dict[Node, str] = {}
        self.lines: list[str] = []
        self.label = "entry"

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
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
        if node not in self.values:
            self.values[node] = self._load(node)
        return self.values[node]

    def jump(self, label: str) -> None:
        """Go on in a new block."""
        self.lines += [f"br label %{label}", f"{label}:"]
        self.label = label

    def branch(self, condition: str, label: str, otherwise: str) -> None:
        """Go on in a new block if `condition` holds."""
        self.lines += [f"br i1 {condition}, label %{label}, label %{otherwise}", f"{label}:"]
        self.label = label

    def any(self, mask: str) -> str:
        bits = self.emit(f"bitcast {self.vector('i1')} {mask} to i{self.width}")
        return self.emit(f"icmp ne i{self.width} {bits}, 0")

    def true_cells(self, address: str, count: int) -> str:
        """A bit for each of `count` cells, in a 64-bit word."""
        cells = self.emit(f"load <{count} x i64>, {address}, align 8")
        truths = self.emit(f"icmp ne <{count} x i64> {cells}, zeroinitializer")
        bits = self.emit(f"bitcast <{count} x i1> {truths} to i{count}")
        return self.emit(f"zext i{count} {bits} to i64")

    def store(self, node: Node, address: str) -> None:
        cells, value = self.vector("i64"), self.value(node)
        integer = self.vector(f"i{_bits(node.dtype)}")
        if node.dtype.kind == "f":
            value = self.emit(f"bitcast {self.typed(node)} to {integer}")
        if integer != cells:
            widen = "sext" if node.dtype.kind == "b" else "zext"
            value = self.emit(f"{widen} {integer} {value} to {cells}")
        self.lines.append(f"store{self._volatile} {cells} {value}, {address}, align 8")

    def load(self, address: str, dtype: Any) -> str:
        cells = self.emit(f"load{self._volatile} {self.vector('i64')}, {address}, align 8")
        return self._from_cells(cells, dtype)

    def broadcast(self, address: str, dtype: Any, invariant: bool) -> str:
        """One cell in every lane. An invariant one is read again where needed, never spilled."""
        cell = self.emit(f"load i64, {address}, align 8" + ", !invariant.load !0" * invariant)
        cells = self.vector("i64")
        first = self.emit(f"insertelement {cells} poison, i64 {cell}, i32 0")
        mask = f"{self.vector('i32')} zeroinitializer"
        spread = self.emit(f"shufflevector {cells} {first}, {cells} poison, {mask}")
        return self._from_cells(spread, dtype)

    def _from_cells(self, value: str, dtype: Any) -> str:
        if dtype.kind == "b":
            return self.emit(f"icmp ne {self.vector('i64')} {value}, zeroinitializer")
        integer = self.vector(f"i{_bits(dtype)}")
        if _bits(dtype) < 64:
            value = self.emit(f"trunc {self.vector('i64')} {value} to {integer}")
        if dtype.kind == "f":
            value = self.emit(f"bitcast {integer} {value} to {self.vector(_scalar(dtype))}")
        return value

    def operation(self, node: Node) -> str:
        op, a, b = node.op, node.args[0], node.args[-1]
        floating = a.dtype.kind == "f"
        if op == "div" and not floating:
            return self._whole_quotient(a, b)
        if op in ("max", "min"):
            return self._extreme(op, a, b)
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
        assert op == "libm", op
        return self._libm(node)

    def _whole_quotient(self, a: Node, b: Node) -> str:
        """Dividing by 0, or the least integer by -1, would kill the process. The rule for
        division has its own answers for those divisors.
        """
        divisor, kind = self.value(b), self.vector(_scalar(b.dtype))
        for fatal in (0, -1)[: 1 + (b.dtype.kind == "i")]:
            met = self.emit(f"icmp eq {self.typed(b)}, {self.value(b.like(fatal))}")
            one = self.typed(b.like(1))
            divisor = self.emit(f"select {self.vector('i1')} {met}, {one}, {kind} {divisor}")
        return self.emit(f"{_ARITHMETIC['div'][_KINDS[a.dtype.kind]]} {self.typed(a)}, {divisor}")

    def _extreme(self, op: str, a: Node, b: Node) -> str:
        """A comparison that fails picks its second operand, so the two orders differ only for
        NaN and for zeros. Their bits together are NaN, or the right zero but for a maximum's sign.
        """
        floats, bits = self.vector(_scalar(a.dtype)), self.vector(f"i{_bits(a.dtype)}")
        picks = []
        for x, y in ((a, b), (b, a)):
            order = "ogt" if op == "max" else "olt"
            wins = self.emit(f"fcmp {order} {self.typed(x)}, {self.value(y)}")
            pick = self.emit(f"select {self.vector('i1')} {wins}, {self.typed(x)}, {self.typed(y)}")
            picks.append(self.emit(f"bitcast {floats} {pick} to {bits}"))
        first, second = picks
        if op == "max":
            magnitude = f"splat (i{_bits(a.dtype)} {2 ** (_bits(a.dtype) - 1) - 1})"
            kept = self.emit(f"or {bits} {second}, {magnitude}")
            first = self.emit(f"and {bits} {first}, {kept}")
            second = self.emit(f"and {bits} {second}, {magnitude}")
        merged = self.emit(f"or {bits} {first}, {second}")
        return self.emit(f"bitcast {bits} {merged} to {floats}")

    def _call_declared(self, name: str, returns: str, arguments: list[str]) -> str:
        types = ", ".join(a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments)
        self._definitions[name] = f"declare {returns} @{name}({types})"
        return self.emit(f"call {returns} @{name}({', '.join(arguments)})")

    def _intrinsic(self, name: str, node: Node, arguments: list[str]) -> str:
        suffix = f"v{self.width}{'f' if node.dtype.kind == 'f' else 'i'}{_bits(node.dtype)}"
        return self._call_declared(
            f"llvm.{name}.{suffix}", self.vector(_scalar(node.dtype)), arguments
        )

    def gather(self, table: str, node: Node) -> str:
        """The elements of `table` at the index that is the argument of `node`."""
        index, cells = self.typed(node.args[0]), self.vector("i64")
        if self.width == 8 and len(node.data) == 16:  # AVX-512 permutes two registers at once
            upper = "ptr " + self.emit(f"getelementptr i64, {table}, i64 8")
            low, high = (
                f"{cells} " + self.emit(f"load {cells}, {half}, align 8, !invariant.load !0")
                for half in (table, upper)
            )
            name = "llvm.x86.avx512.vpermi2var.q.512"
            return self._from_cells(
                self._call_declared(name, cells, [low, index, high]), node.dtype
            )
        places = self.emit(f"getelementptr i64, {table}, {index}")
        everywhere = f"{self.vector('i1')} splat (i1 1)"
        arguments = [f"{self.vector('ptr')} {places}", "i32 8", everywhere, f"{cells} poison"]
        name = f"llvm.masked.gather.v{self.width}i64.v{self.width}p0"
        return self._from_cells(self._call_declared(name, cells, arguments), node.dtype)

    def _libm(self, node: Node) -> str:
        """Branch, if any lane asks, to a loop that calls the C library lane by lane."""
        where, otherwise, *args = node.args
        usual, mask, doubles = self.value(otherwise), self.value(where), self.vector("double")
        operands = [self.typed(arg) for arg in args]
        asked, here = self.any(mask), len(self.lines)
        before, self.label = self.label, f"after{here}"
        self.lines += [
            f"br i1 {asked}, label %rare{here}, label %after{here}, !prof !1",
            f"rare{here}:",
        ]
        exact = self.emit(f"call {doubles} @{self._by_lane(node)}({', '.join(operands)})")
        patched = self.emit(
            f"select {self.vector('i1')} {mask}, {doubles} {exact}, {doubles} {usual}"
        )
        self.lines += [f"br label %after{here}", f"after{here}:"]
        return self.emit(f"phi {doubles} [{usual}, %{before}], [{patched}, %rare{here}]")

    def _by_lane(self, node: Node) -> str:
        name, doubles, count = (
            f"{node.data}.{self.width}",
            self.vector("double"),
            len(node.args) - 2,
        )
        each = Writer(self.width, self._definitions, self._load)
        result = "poison"
        for lane in range(self.width if name not in self._definitions else 0):
            picked = [
                each.emit(f"extractelement {doubles} %x{k}, i32 {lane}") for k in range(count)
            ]
            value = each._call_declared(node.data, "double", [f"double {p}" for p in picked])
            result = each.emit(f"insertelement {doubles} {result}, double {value}, i32 {lane}")
        parameters = ", ".join(f"{doubles} %x{k}" for k in range(count))
        # If the caller saved its own registers, the usual path would pay for the rare one.
        head = f'define {doubles} @{name}({parameters}) #0 "no_caller_saved_registers" {{'
        text = "\n".join([head, *each.lines, f"ret {doubles} {result}\n}}"])
        self._definitions.setdefault(name, text)
        return name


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
