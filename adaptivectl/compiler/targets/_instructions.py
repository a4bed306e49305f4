"""LLVM instructions for a graph's nodes."""

from collections.abc import Callable, MutableMapping
from typing import Any

from ..graph._nodes import Node
from ._rare import definition, float_literal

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
METADATA = '!0 = !{}\n!1 = !{!"branch_weights", i32 1, i32 100000}'
_KINDS = {"f": 0, "i": 1, "u": 2, "b": 2}


def bit_width(dtype: Any) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def scalar_type(dtype: Any) -> str:
    return (
        f"i{bit_width(dtype)}"
        if dtype.kind != "f"
        else "double"
        if dtype.itemsize == 8
        else "float"
    )


class Writer:
    """The lines of one function, on scalars. `load` fetches a node that is not in `values`."""

    # What precedes the scalar type in the name of an intrinsic.
    overload = ""

    def __init__(self, definitions: dict[str, str], load: Callable[[Node], str]) -> None:
        self.definitions, self._load = definitions, load
        self.values: MutableMapping[Node, str] = {}
        self.lines: list[str] = []
        self.label = "entry"

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def vector(self, scalar: str) -> str:
        """The type that holds this scalar for all lanes."""
        return scalar

    def everywhere(self, scalar: str, literal: Any) -> str:
        return str(literal)

    def any(self, mask: str) -> str:
        return mask

    def type_of(self, node: Node) -> str:
        return self.vector(scalar_type(node.dtype))

    def typed(self, node: Node) -> str:
        return f"{self.type_of(node)} {self.value(node)}"

    def value(self, node: Node) -> str:
        if node.is_constant:
            literal = float_literal(node.data) if node.dtype.kind == "f" else int(node.data)
            return self.everywhere(scalar_type(node.dtype), literal)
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

    def operation(self, node: Node) -> str:
        op, a, b = node.op, node.args[0], node.args[-1]
        floating = a.dtype.kind == "f"
        if op == "same":
            return self.value(a)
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
            return self.emit(f"{cast} {self.typed(a)} to {self.type_of(node)}")
        assert op == "rare", op
        return self._rare(node)

    def _whole_quotient(self, a: Node, b: Node) -> str:
        """Dividing by 0, or the least integer by -1, would kill the process. The rule for
        division has its own answers for those divisors.
        """
        divisor, kind = self.value(b), self.vector(scalar_type(b.dtype))
        for fatal in (0, -1)[: 1 + (b.dtype.kind == "i")]:
            met = self.emit(f"icmp eq {self.typed(b)}, {self.value(b.like(fatal))}")
            one = self.typed(b.like(1))
            divisor = self.emit(f"select {self.vector('i1')} {met}, {one}, {kind} {divisor}")
        return self.emit(f"{_ARITHMETIC['div'][_KINDS[a.dtype.kind]]} {self.typed(a)}, {divisor}")

    def _extreme(self, op: str, a: Node, b: Node) -> str:
        """A comparison that fails picks its second operand, so the two orders differ only for
        NaN and for zeros. Their bits together are NaN, or the right zero but for a maximum's sign.
        """
        floats, bits = self.vector(scalar_type(a.dtype)), self.vector(f"i{bit_width(a.dtype)}")
        picks = []
        for x, y in ((a, b), (b, a)):
            order = "ogt" if op == "max" else "olt"
            wins = self.emit(f"fcmp {order} {self.typed(x)}, {self.value(y)}")
            pick = self.emit(f"select {self.vector('i1')} {wins}, {self.typed(x)}, {self.typed(y)}")
            picks.append(self.emit(f"bitcast {floats} {pick} to {bits}"))
        first, second = picks
        if op == "max":
            magnitude = self.everywhere(f"i{bit_width(a.dtype)}", 2 ** (bit_width(a.dtype) - 1) - 1)
            kept = self.emit(f"or {bits} {second}, {magnitude}")
            first = self.emit(f"and {bits} {first}, {kept}")
            second = self.emit(f"and {bits} {second}, {magnitude}")
        merged = self.emit(f"or {bits} {first}, {second}")
        return self.emit(f"bitcast {bits} {merged} to {floats}")

    def call_declared(self, name: str, returns: str, arguments: list[str]) -> str:
        types = ", ".join(a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments)
        self.definitions[name] = f"declare {returns} @{name}({types})"
        call = f"call {returns} @{name}({', '.join(arguments)})"
        if returns != "void":
            return self.emit(call)
        self.lines.append(call)
        return "poison"

    def _intrinsic(self, name: str, node: Node, arguments: list[str]) -> str:
        suffix = f"{self.overload}{'f' if node.dtype.kind == 'f' else 'i'}{bit_width(node.dtype)}"
        return self.call_declared(f"llvm.{name}.{suffix}", self.type_of(node), arguments)

    def rare_function(self, node: Node) -> str:
        name = f"{node.data}.{scalar_type(node.dtype)}"
        self.definitions[name] = definition(node.data, node.dtype)
        return name

    def _rare(self, node: Node) -> str:
        """Branch, if any lane asks, to the function that the node names."""
        where, otherwise, *args = node.args
        usual, kind = self.value(otherwise), self.type_of(node)
        operands = ", ".join(map(self.typed, args))
        asked, here = self.any(self.value(where)), len(self.lines)
        before, self.label = self.label, f"after{here}"
        self.lines += [
            f"br i1 {asked}, label %rare{here}, label %after{here}, !prof !1",
            f"rare{here}:",
        ]
        exact = self.emit(f"call {kind} @{self.rare_function(node)}({operands})")
        patched = self.emit(f"select {self.typed(where)}, {kind} {exact}, {kind} {usual}")
        self.lines += [f"br label %after{here}", f"after{here}:"]
        return self.emit(f"phi {kind} [{usual}, %{before}], [{patched}, %rare{here}]")


def _conversion(source: Any, target: Any) -> str:
    widening, signed = bit_width(target) > bit_width(source), source.kind == "i"
    if source.kind == "f":
        if target.kind == "f":
            return "fpext" if widening else "fptrunc"
        return "fptosi" if target.kind == "i" else "fptoui"
    if target.kind == "f":
        return "sitofp" if signed else "uitofp"
    if bit_width(target) == bit_width(source):
        return "bitcast"
    return "trunc" if not widening else "sext" if signed else "zext"
