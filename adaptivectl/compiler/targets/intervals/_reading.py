"""Reads a JAX function, by way of the graph, as terms over the real numbers."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from ...graph._lowering import Lowering
from ...graph._nodes import BOOL, F64, Graph, Level, Node, Unsupported, flat, needed
from .._program import any_failure_as_unsupported
from ._operations import OPERATIONS
from ._terms import Term, Terms, ordered

_PARTIAL = {"inverse", "sqrt", "pow", "log", "log1p", "asin", "acosh", "atanh", "undefined"}
_LARGEST_EXPONENT = 64


class _UnroundedGraph(Graph):
    """Leaves arithmetic on constants undone, since folding it would round."""

    def _fold(self, op: str, args: tuple[Node, ...], dtype: Any) -> Node | None:
        rounds = dtype.kind == "f" and op in ("add", "sub", "mul", "div", "sqrt")
        finite = all(np.isfinite(arg.data) for arg in args)
        return None if rounds and finite else super()._fold(op, args, dtype)


def read(function: Callable[[Any], Any], inputs: Sequence[Term]) -> tuple[list[Term], list[Term]]:
    """The numbers that `function` gives for the vector `inputs`, and a guard for each: a term
    that is zero where that number is defined, and undefined elsewhere.
    """
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((len(inputs),), F64))
    with any_failure_as_unsupported():
        lowering = Lowering(_UnroundedGraph())
        vector = lowering.inputs(np.zeros(len(inputs)), Level.STEP)
        results = flat(lowering.call(traced, [vector]))
        reading = _Reading(inputs[0].terms)
        reading.values.update(zip(vector, inputs, strict=True))
        beforehand = lowering.beforehand
        for nodes, values in zip(beforehand.wanted, beforehand.compiled([])([]), strict=True):
            reading.values.update(
                zip(nodes.flat, map(reading.number, np.ravel(values)), strict=True)
            )
        reading.take(results)
    return [reading.value(node) for node in results], [reading.guard(node) for node in results]


def _below(x: Term) -> Term:
    return x.apply("below")


def _floor(x: Term) -> Term:
    return x.terms.number(math.floor(x.value)) if x.is_number else x.apply("floor")


def _truncated(x: Term) -> Term:
    return (
        _floor(x.apply("max", 0)) - _floor((-x).apply("max", 0))
        if x.is_number
        else (
            _below(abs(x) - 1).apply("select", 0, _below(x).apply("select", -_floor(-x), _floor(x)))
        )
    )


def _nearest(x: Term) -> Term:
    return x.terms.number(round(x.value)) if x.is_number else _floor(x + 0.5)


def _power(x: Term, y: Term) -> Term:
    if x.is_number and x.value > 0 and y.needs:
        return (y * x.apply("log")).apply("exp")
    if not y.is_number or y.value % 1 or abs(y.value) > _LARGEST_EXPONENT:
        return x.apply("pow", y)
    if y.value <= 0:
        return 1 / _power(x, -y) if y.value else x.terms.one
    half = _power(x, x.terms.number(y.value // 2))
    return half * half * (x if y.value % 2 else 1)


def _angle(y: Term, x: Term) -> Term:
    return 2 * (y / ((x * x + y * y).apply("sqrt") + x)).apply("atan")


def _log_two(x: Term) -> Term:
    return x.terms.number(2).apply("log")


_FORMULAS: dict[str, Callable[..., Term]] = {
    "same": lambda x: x,
    "neg": lambda x: -x,
    "sub": lambda a, b: a - b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": _truncated,
    "rint": _nearest,
    "fmod": lambda a, b: a - b * _truncated(a / b),
    "pow": _power,
    "atan2": _angle,
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "acos": lambda x: x.terms.one.apply("asin") - x.apply("asin"),
    "cosh": lambda x: (1 + x.apply("sinh").apply("square")).apply("sqrt"),
    "logistic": lambda x: (1 + (x / 2).apply("tanh")) / 2,
    "erfc": lambda x: 1 - x.apply("erf"),
    "exp2": lambda x: (x * _log_two(x)).apply("exp"),
    "log2": lambda x: x.apply("log") / _log_two(x),
}
_LOGIC: dict[str, Callable[..., Term]] = {
    "and": lambda a, b: a.apply("select", b, 0) if not b.is_number else b.apply("select", a, 0),
    "or": lambda a, b: a.apply("select", 1, b) if not b.is_number else b.apply("select", 1, a),
    "xor": lambda a, b: b.apply("select", a.apply("select", 0, 1), a),
    "same": lambda x: x,
}


def _is_infinite(node: Node) -> bool:
    return node.is_constant and bool(np.isinf(node.data))


class _Reading:
    """Truth values are read as 0 and 1."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.values: dict[Node, Term] = {}
        self._guards: dict[Node, Term] = {}

    def number(self, value: Any) -> Term:
        return self.terms.number(value) if np.isfinite(value) else self.terms.undefined

    def value(self, node: Node) -> Term:
        return self.number(node.data) if node.is_constant else self.values[node]

    def guard(self, node: Node) -> Term:
        if node in self._guards:
            return self._guards[node]
        return self.value(node) if self.value(node) is self.terms.undefined else self.terms.zero

    def take(self, roots: Sequence[Node]) -> None:
        for node in needed(roots, Level.SHARED, self.values)[0]:
            if node.op == "lookup":  # its table is not among its arguments
                self.take(node.data)
            if node not in self.values:
                self.values[node] = self._term(node)
                self._guards[node] = self._guard(node)

    def _guard(self, node: Node) -> Term:
        args = node.args + (node.data if node.op == "lookup" else ())
        if node.op == "select":
            chosen = self.value(args[0]).apply("select", *map(self.guard, args[1:]))
            return self.guard(args[0]) + chosen
        if node.op in ("lt", "le", "eq"):
            args = tuple(arg for arg in args if not _is_infinite(arg))
        own: list[Term] = []
        if node.op in ("div", "fmod"):  # the quotient may have been folded away
            own.append(1 / self.value(args[1]))
        elif node.op not in ("add", "sub", "mul", "neg"):
            given = set(map(self.value, args))
            parts = ordered([self.values[node]], lambda term: term not in given)
            own += [term for term in parts if term.op in _PARTIAL]
        guards = [*map(self.guard, args), *(term.apply("defined") for term in own)]
        return self.terms.total(dict.fromkeys(guards))

    def _term(self, node: Node) -> Term:
        op, args, kind = node.op, list(map(self.value, node.args)), node.args[0].dtype.kind
        if op == "select":
            return self._kink(node) or args[0].apply(op, *args[1:])
        if op in ("lt", "le", "eq"):
            return self._compared(node, args[0] - args[1])
        if op == "lookup":
            return self._looked_up(args[0], list(map(self.value, node.data)), 0)
        if op == "convert" and node.dtype.kind == "f":
            return args[0]
        if op == "convert" and node.dtype.kind == "i" and node.dtype.itemsize >= 4:
            return _truncated(args[0]) if kind == "f" else args[0]
        if node.dtype == BOOL and op in _LOGIC:
            return _LOGIC[op](*args)
        if kind == "f" or (kind == "i" and op in ("add", "sub", "mul", "neg", "abs", "same")):
            if op in _FORMULAS:
                return _FORMULAS[op](*args)
            if op in OPERATIONS:
                return self.terms.make(op, *args)
        raise Unsupported(f"the operation {op!r} on values of type {node.args[0].dtype}")

    def _looked_up(self, place: Term, table: list[Term], first: int) -> Term:
        if len(table) == 1:
            return table[0]
        half = len(table) // 2
        lower = self._looked_up(place, table[:half], first)
        upper = self._looked_up(place, table[half:], first + half)
        return _below(place - (first + half - 0.5)).apply("select", lower, upper)

    def _compared(self, node: Node, excess: Term) -> Term:
        compare = {"lt": np.less, "le": np.less_equal, "eq": np.equal}[node.op]
        if any(map(_is_infinite, node.args)):
            return self.number(compare(*(a.data if a.is_constant else 0 for a in node.args)))
        if excess.is_number:
            return self.number(compare(int(np.sign(excess.value)), 0))
        # Whole numbers tie over whole regions, so their threshold is moved off the tie.
        gap = Fraction(0 if node.args[0].dtype.kind == "f" else 1, 2)
        if node.op == "eq":
            excess = abs(excess)
        # Each is written with strict tests, so that two that differ on a tie stay apart.
        return (
            _below(excess + gap) if node.op == "lt" else _below(gap - excess).apply("select", 0, 1)
        )

    def _kink(self, node: Node) -> Term | None:
        """A choice of the larger or smaller of two values, which is no jump."""
        test, yes, no = node.args
        if self.value(test).is_number:
            return None
        if test.op == "or":
            tests = [part for part in test.args if not _is_tie_or_nan(part, {yes, no})]
            test = tests[0] if len(tests) == 1 else test
        if test.op in ("lt", "le") and set(test.args) == {yes, no}:
            return self.value(yes).apply("min" if test.args[0] is yes else "max", self.value(no))
        return None


def _is_tie_or_nan(test: Node, pair: set[Node]) -> bool:
    if test.op == "xor" and test.args[1].equals(True):
        inner = test.args[0]
        return inner.op == "eq" and inner.args[0] is inner.args[1] and inner.args[0] in pair
    return test.op == "eq" and set(test.args) == pair
