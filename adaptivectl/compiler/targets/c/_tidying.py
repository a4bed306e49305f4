"""Rewrites that make the graph easier to read.

They hold wherever values are finite, up to the sign of a zero. So `0 * x` is dropped, and the code
that calls the result must itself test its inputs.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...graph._nodes import BOOL, F32, F64, Graph, Level, Node, needed
from ...graph._rules import maximum, minimum
from ._origins import Origin
from ._ranges import Ranges
from ._repetition import Repetition


class Tidying:
    """Copies nodes into a new graph, in which the inputs in `known` are constants.

    A "lookup" there has its table among its arguments, after the index. Integer arithmetic that
    cannot overflow has the `data` "small".
    """

    def __init__(
        self, origins: Mapping[Node, Origin | None], known: Mapping[Node, Any], real: Any
    ) -> None:
        self.graph, self.origins = Graph(), dict[Node, Origin | None]()
        self._given_origins, self._known, self._real = origins, known, real
        self._copies, self._ranges = dict[Node, Node](), Ranges()

    def copy_of(self, array: np.ndarray) -> np.ndarray:
        return np.array([self._copies[node] for node in array.flat], object).reshape(array.shape)

    def include(self, roots: Iterable[Node]) -> None:
        found = set[Node]()
        stack = list(roots)
        while stack:
            if (node := stack.pop()) not in found and node not in self._copies:
                found.add(node)
                stack += [*_arguments(node), *(node.data.nodes if node.op == "repeat" else ())]
        for node in sorted(found, key=lambda node: node.index):
            first = len(self.graph.nodes)
            self._copies[node] = self._copy(node)
            for new in self.graph.nodes[first:]:
                self.origins[new] = self._given_origins.get(node)
                self._ranges.add(new)

    def _copy(self, node: Node) -> Node:
        dtype = F32 if node.dtype == F64 and self._real == F32 else node.dtype
        if node.is_constant or node in self._known:
            return self.graph.constant(self._known.get(node, node.data), dtype)
        if node.op == "input":
            return self.graph.input(dtype, node.level)
        op = "div" if node.op == "mul" and node.data else node.op
        args = [self._copies[arg] for arg in _arguments(node)]
        if op == "repeat":
            arrays = (
                list(map(self.copy_of, a)) for a in (node.data.variables, node.data.following)
            )
            return self.graph.apply(op, tuple(args), dtype, Repetition(node.data.count, *arrays))
        if op == "result":
            return self.graph.apply(op, tuple(args), dtype, node.data)
        if op in ("lt", "le", "eq") and args[0].dtype.kind != "f":
            outcome = self._ranges.comparison(op, *args)
            if outcome is not None:
                return self.graph.constant(outcome, BOOL)
        small = "small" if self._ranges.is_small(op, args, dtype) else None
        return _plainer(op, args, dtype) or self.graph.apply(op, tuple(args), dtype, small)


def _arguments(node: Node) -> tuple[Node, ...]:
    if node.op == "lookup":
        return (*node.args, *node.data)
    return node.data if node.op == "mul" and node.data else node.args  # the quotient it stands for


def _plainer(op: str, args: list[Node], dtype: Any) -> Node | None:
    a, b = args[0], args[-1]
    if op in ("add", "mul") and a.is_constant:
        a, b = b, a
    match op:
        case "same":
            return a
        case "convert":
            return a.to(dtype)
        case "logistic":
            return 1 / (1 + (-a).apply("exp"))
        case "add" | "sub" if b.equals(0):
            return a
        case "sub" if a.equals(0):
            return _plainer("neg", [b], dtype) or -b
        case "sub" if a is b:
            return a.like(0)
        case "mul" if b.equals(0):
            return b
        case "mul" if b.equals(-1):
            return _plainer("neg", [a], dtype) or -a
        case "neg" if a.op == "neg":
            return a.args[0]
        case "div" if dtype.kind == "f":
            return a if a.equals(0) and not b.is_constant else None
        case "div":  # the rule has its own answers for the divisors that would stop the processor
            return a / (b.eq(0) | (b.eq(-1) if dtype.kind == "i" else False)).select(1, b)
        case "max" | "min" if a.is_constant and b.is_constant:
            return (maximum if op == "max" else minimum)(a, b)
        case "select":
            return _choice(*args)
        case "lt" | "le" if a.dtype == BOOL:
            return ~a & b if op == "lt" else ~a | b
        case "lookup" if a.is_constant:
            return args[1 + int(a.data)]
    return None


def _choice(condition: Node, a: Node, b: Node) -> Node | None:
    """The maximum or the minimum that a rule has spelt out."""
    if a.dtype == BOOL or condition.is_constant or a is b:
        return None
    for op, beats in (("max", a > b), ("min", a < b)):
        if condition is beats | a.is_nan() or (a.equals(0) and condition is beats | b.eq(0)):
            return a.apply(op, b)
    return None


def costly_shared(roots: Iterable[Node], least: int) -> list[Node]:
    """The values of parameters alone that `roots` read, and that take `least` operations."""
    read = needed(roots, Level.STEP)[1]
    costs: dict[Node, int] = {}
    for node in needed(read, Level.SHARED)[0]:
        if node.op == "repeat":
            costs[node] = least
        elif any(arg.op == "input" or arg in costs for arg in node.args):
            # A function of constants costs nothing: the C compiler works it out.
            costs[node] = min(least, 1 + sum(costs.get(arg, 0) for arg in node.args))
    return [node for node in read if costs.get(node) == least]
