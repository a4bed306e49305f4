"""A program as a graph of scalar operations, with repeats shared and constants folded."""

import enum
import operator
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

MOST_NODES = 400_000

BOOL, F64, I32, I64, U64 = map(np.dtype, ("bool", "float64", "int32", "int64", "uint64"))


class Unsupported(Exception):
    """Something that the compiler cannot take. The message names it."""


class Level(enum.IntEnum):
    """How often a value changes, and so where it is computed."""

    CONSTANT = 0
    SHARED = 1
    ROW = 2
    STEP = 3


class Node:
    """One scalar. Python's operators on it add nodes to its graph."""

    __slots__ = ("args", "data", "dtype", "graph", "index", "level", "op")

    def __init__(
        self, graph: "Graph", op: str, args: tuple["Node", ...], dtype: Any, data: Any, level: Level
    ) -> None:
        self.graph, self.op, self.args, self.dtype = graph, op, args, dtype
        self.data, self.level, self.index = data, level, len(graph.nodes)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def equals(self, value: float) -> bool:
        return self.op == "constant" and bool(self.data == value)

    def like(self, value: Any) -> "Node":
        return value if isinstance(value, Node) else self.graph.constant(value, self.dtype)

    def apply(self, op: str, *others: Any) -> "Node":
        return self.graph.apply(op, (self, *map(self.like, others)))

    def to(self, dtype: Any) -> "Node":
        return self if dtype == self.dtype else self.graph.apply("convert", (self,), dtype)

    def bits_as(self, dtype: Any) -> "Node":
        return self if dtype == self.dtype else self.graph.apply("bitcast", (self,), dtype)

    def select(self, yes: Any, no: Any) -> "Node":
        typed = yes if isinstance(yes, Node) else no
        return self.graph.apply("select", (self, typed.like(yes), typed.like(no)), typed.dtype)

    def __add__(self, other: Any) -> "Node":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Node":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "Node":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Node":
        return self.apply("div", other)

    def __rsub__(self, other: Any) -> "Node":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Node":
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Node":
        return self.apply("neg")

    def __abs__(self) -> "Node":
        return self.apply("abs")

    def __and__(self, other: Any) -> "Node":
        return self.apply("and", other)

    def __or__(self, other: Any) -> "Node":
        return self.apply("or", other)

    def __xor__(self, other: Any) -> "Node":
        return self.apply("xor", other)

    def __invert__(self) -> "Node":
        return self ^ ~self.dtype.type(0)

    def __lshift__(self, other: Any) -> "Node":
        return self.apply("shl", other)

    def __rshift__(self, other: Any) -> "Node":
        return self.apply("shr", other)

    def __lt__(self, other: Any) -> "Node":
        return self.apply("lt", other)

    def __le__(self, other: Any) -> "Node":
        return self.apply("le", other)

    def __gt__(self, other: Any) -> "Node":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Node":
        return self.like(other) <= self

    def eq(self, other: Any) -> "Node":
        return self.apply("eq", other)

    def is_nan(self) -> "Node":
        return ~self.eq(self)


class Routine(NamedTuple):
    """A part of the graph that is emitted once and called."""

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]


def _truncated_division(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq")},
    **{name: getattr(np, name) for name in ("abs", "sqrt", "floor", "ceil", "trunc", "rint")},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "div": _truncated_division,
    "copysign": np.copysign,
}
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq"))
_COMPARISONS = frozenset(("lt", "le", "eq"))


class Graph:
    """The nodes of one program, in an order in which they can be computed."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Any, Node] = {}

    def input(self, dtype: Any, level: Level, data: Any = None) -> Node:
        dtype = np.dtype(dtype) if isinstance(dtype, np.dtype | type) else None
        if dtype is None or not (dtype.kind in "biu" or dtype.name in ("float32", "float64")):
            raise Unsupported(f"values of type {dtype or 'random key'}")
        return self._add("input", (), dtype, data, level)

    def constant(self, value: Any, dtype: Any) -> Node:
        value = dtype.type(value)
        key = (dtype, value.tobytes())
        if key not in self._known:
            self._known[key] = self._add("constant", (), dtype, value, Level.CONSTANT)
        return self._known[key]

    def apply(self, op: str, args: tuple[Node, ...], dtype: Any = None, data: Any = None) -> Node:
        if dtype is None:
            dtype = BOOL if op in _COMPARISONS else args[0].dtype
        if op in _COMMUTATIVE and (args[0].level, args[0].index) < (args[1].level, args[1].index):
            args = args[::-1]
        key = (op, args, dtype, data)
        node = self._known.get(key)
        if node is None:
            node = self._simplify(op, args, dtype, data)
            if node is None:
                level = max(Level.SHARED, *(arg.level for arg in args))
                node = self._add(op, args, dtype, data, level)
            self._known[key] = node
        return node

    def _add(self, op: str, args: tuple[Node, ...], dtype: Any, data: Any, level: Level) -> Node:
        if len(self.nodes) >= MOST_NODES:
            raise Unsupported(f"a program of more than {MOST_NODES:,} scalar operations")
        self.nodes.append(Node(self, op, args, dtype, data, level))
        return self.nodes[-1]

    def _simplify(self, op: str, args: tuple[Node, ...], dtype: Any, data: Any) -> Node | None:
        a, b = args[0], args[-1]
        if op == "select":
            if a.is_constant or args[1] is b:
                return args[1] if a.equals(True) else b
            inner = args[1]
            if data is None and inner.op == "select" and inner.args[2] is b:
                return self.apply("select", (a & inner.args[0], *inner.args[1:]), dtype, inner.data)
            return None
        if all(arg.is_constant for arg in args):
            with np.errstate(all="ignore"):
                if op in _FOLDS:
                    return self.constant(_FOLDS[op](*(arg.data for arg in args)), dtype)
                if op in ("convert", "bitcast"):
                    cast = a.data.astype if op == "convert" else a.data.view
                    return self.constant(cast(dtype), dtype)
        if op in ("add", "sub", "or", "xor") and b.equals(0):
            return a
        if op in ("mul", "div") and b.equals(1):
            return a
        # A literal zero wins even over NaN. That is what makes sparse Jacobians cheap.
        if op in ("mul", "and") and b.equals(0):
            return b
        if op == "div" and a.equals(0):
            return a
        if op in ("and", "or") and dtype == BOOL and b.equals(True):
            return a if op == "and" else b
        if op == "mul" and dtype.kind == "f" and b.level <= Level.SHARED < a.level:
            if a.op == "neg":
                return a.args[0] * -b
            if a.op == "mul" and a.args[1].level <= Level.SHARED:
                return a.args[0] * (a.args[1] * b)  # the factors meet outside the loop
        if op == "eq" and b.equals(1) and a.op == "convert" and a.args[0].dtype == BOOL:
            return a.args[0]
        if op == "div" and dtype.kind == "f" and b.level < a.level:
            return a * (1 / b)  # the reciprocal moves out of the loop, as it does in XLA
        return None


def flat(arrays: Iterable[np.ndarray]) -> list[Node]:
    return [node for array in arrays for node in array.flat]


def needed(
    roots: Iterable[Node], level: Level, known: Container[Node] = ()
) -> tuple[list[Node], list[Node]]:
    """The nodes to compute for `roots` at `level` or above, in order, and those they read."""
    computed: set[Node] = set()
    read: set[Node] = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node in computed or node.is_constant or node in known:
            continue
        if node.level < level or node.op == "input":
            read.add(node)
        else:
            computed.add(node)
            stack.extend(node.args)
    by_index = operator.attrgetter("index")
    return sorted(computed, key=by_index), sorted(read, key=by_index)
