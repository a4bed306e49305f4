"""A program as a graph of scalar operations, with repeats shared and constants folded.

Every rewrite holds for NaN, infinity and signed zero. The exception is asked for by name: a
structural zero stands for a term that is absent, and so vanishes from any product or sum.
"""

import enum
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._signs import ARBITRARY_SIGN, EVEN, REFUSED, Signs, signs_after

MOST_NODES = 400_000

BOOL, F32, F64 = map(np.dtype, ("bool", "float32", "float64"))
I32, I64 = map(np.dtype, ("int32", "int64"))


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

    @property
    def is_structural_zero(self) -> bool:
        return self is self.graph.structural_zeros.get(self.dtype)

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
        return ~self.eq(self) if self.dtype.kind == "f" else self.graph.constant(False, BOOL)

    def may_be_minus_zero(self) -> bool:
        return self.dtype.kind == "f" and self not in self.graph.never_minus_zero


class Routine(NamedTuple):
    """A part of the graph that is emitted once and called. Or, if it has a `matrix` of shared
    values, row by row, the product of that and its parameters, which a target writes as a loop.
    """

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]
    matrix: tuple[Node, ...] = ()


def _truncated_division(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _flushed(value: Any) -> Any:
    """NumPy keeps the subnormal numbers that the processor is told to take for zero."""
    subnormal = value.dtype.kind == "f" and abs(value) < np.finfo(value.dtype).tiny
    return 0 * value if subnormal else value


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
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq", "max", "min"))
_COMPARISONS = frozenset(("lt", "le", "eq"))


class Graph:
    """The nodes of one program, in an order in which they can be computed.

    An elementary function is one node, unless a target gives `expansions` of them by name.
    """

    def __init__(self, expansions: Mapping[str, Callable[..., Node]] | None = None) -> None:
        self._expansions = expansions
        self.nodes: list[Node] = []
        self._known: dict[Any, Node] = {}
        self.never_minus_zero: set[Node] = set()
        # The inputs that were declared to be derivatives, and the floats computed from them.
        self.derivatives: set[Node] = set()
        # The nodes that stand for a whole ring buffer.
        self.rings: set[Node] = set()
        # Whether the target can read a row's columns by an index, and loop over a matrix.
        self.for_processor = False
        # By its place in memory, what each long array holds.
        self.contents: dict[Any, Any] = {}
        # For what comes of eigenvectors, the vectors whose arbitrary signs it turns with.
        self.signs: dict[Node, Signs] = {}
        # By its id, each array that was converted from truth values, with those values.
        self.masks: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        # By its id, each literal array of truth values. XLA folds its conversion, so it is no mask.
        self.literal_truths: dict[int, np.ndarray] = {}
        # By its entries and its height, the routine that multiplies by each matrix.
        self.products: dict[tuple[tuple[Node, ...], int], Routine] = {}
        self.structural_zeros = {
            dtype: self._add("constant", (), dtype, dtype.type(0), Level.CONSTANT)
            for dtype in (F32, F64)
        }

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

    def call(self, routine: Routine, arguments: tuple[Node, ...]) -> list[Node]:
        call = self.apply("call", arguments, BOOL, routine)  # no float, so no derivative
        return [self.apply("result", (call,), n.dtype, k) for k, n in enumerate(routine.results)]

    def function(self, name: str, *args: Node) -> Node:
        return self._expansions[name](*args) if self._expansions else self.apply(name, args)

    def _add(self, op: str, args: tuple[Node, ...], dtype: Any, data: Any, level: Level) -> Node:
        if len(self.nodes) >= MOST_NODES:
            raise Unsupported(f"a program of more than {MOST_NODES:,} scalar operations")
        node = Node(self, op, args, dtype, data, level)
        self.nodes.append(node)
        if dtype.kind == "f" and _is_never_minus_zero(node):
            self.never_minus_zero.add(node)
        if dtype.kind == "f" and not self.derivatives.isdisjoint(args):
            self.derivatives.add(node)
        if self.rings and not self.rings.isdisjoint(args):
            if op not in ("select", "written", "same"):
                raise Unsupported("arithmetic on a whole ring buffer")
            self.rings.add(node)
        if self.signs and not self.signs.keys().isdisjoint(args):
            signs = signs_after(node, self.signs)
            if signs is REFUSED:
                raise Unsupported(ARBITRARY_SIGN)
            if signs != EVEN:
                self.signs[node] = signs
        return node

    def _simplify(self, op: str, args: tuple[Node, ...], dtype: Any, data: Any) -> Node | None:
        a, b = args[0], args[-1]
        if op == "select":
            if a.is_constant or args[1] is b:
                return args[1] if a.equals(True) else b
            inner = args[1]
            if data is None and inner.op == "select" and inner.data and inner.args[2] is b:
                return self.apply("select", (a & inner.args[0], *inner.args[1:]), dtype, inner.data)
            return None
        if a.is_structural_zero or b.is_structural_zero:
            if op in ("add", "sub"):
                return a if b.is_structural_zero else b if op == "add" else -b
            if op in ("mul", "neg") or (op == "div" and a.is_structural_zero):
                return self.structural_zeros[dtype]
        if all(arg.is_constant for arg in args) and (folded := self._fold(op, args, dtype)):
            return folded
        if op in ("mul", "div") and b.equals(1):
            return a
        if dtype.kind == "f":
            if op in ("add", "sub") and b.equals(0):
                adds_minus_zero = np.signbit(b.data) == (op == "add")
                return a if adds_minus_zero or not a.may_be_minus_zero() else None
            if op == "mul" and a.op == "neg" and b.level <= Level.SHARED < a.level:
                return a.args[0] * -b
            return None
        if op in ("add", "sub", "or", "xor") and b.equals(0):
            return a
        if op in ("mul", "and") and b.equals(0):
            return b
        if op in ("and", "or") and dtype == BOOL and b.equals(True):
            return a if op == "and" else b
        if op == "eq" and b.equals(1) and a.op == "convert" and a.args[0].dtype == BOOL:
            return a.args[0]
        return None

    def _fold(self, op: str, args: tuple[Node, ...], dtype: Any) -> Node | None:
        if op == "bitcast":
            return self.constant(args[0].data.view(dtype), dtype)
        if op != "convert" and op not in _FOLDS:
            return None
        values = [_flushed(arg.data) for arg in args]
        with np.errstate(all="ignore"):
            value = values[0].astype(dtype) if op == "convert" else _FOLDS[op](*values)
        return self.constant(_flushed(value), dtype)


def _is_never_minus_zero(node: Node) -> bool:
    known = [not arg.may_be_minus_zero() for arg in node.args]
    match node.op:
        case "constant":
            return bool(node.data != 0 or not np.signbit(node.data))
        case "add":
            return any(known)
        case "sub":
            return known[0]
        case "mul":
            return node.args[0] is node.args[1]
        case "select" | "max" | "min":
            return all(known)
        case "convert":
            return node.args[0].dtype.kind != "f"
    return node.op == "abs"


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
