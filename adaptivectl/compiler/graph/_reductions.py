"""JAX's reducing and cumulative primitives."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._nodes import Graph, Node
from ._rules import ELEMENTWISE, RULES, Rule, add, each, maximum, minimum, multiply


def fold(combine: Callable[[Node, Node], Node], nodes: Sequence[Node]) -> Node:
    """Combine in short chains, which fuse into multiply-adds, and the chains pairwise."""
    if len(nodes) <= 5:
        return functools.reduce(combine, nodes)
    return combine(fold(combine, nodes[: len(nodes) // 2]), fold(combine, nodes[len(nodes) // 2 :]))


def total(terms: Sequence[Node]) -> Node:
    """XLA starts a sum from zero, so that of several minus zeros is plus zero."""
    signed = (term.may_be_minus_zero() and term not in term.graph.derivatives for term in terms)
    if len(terms) > 1 and all(signed):
        terms = [terms[0] + 0, *terms[1:]]  # which costs nothing if the term is a product
    return fold(add, terms)


def along(axes: Sequence[int], x: np.ndarray, function: Callable[[Any], Any]) -> np.ndarray:
    """`function` of each flattened slice of `x` over `axes`."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    result = np.empty([x.shape[axis] for axis in kept], object)
    moved = x.transpose([*kept, *axes])
    for index in np.ndindex(result.shape):
        result[index] = function(moved[(*index, ...)].ravel())
    return result


def _reduction(reduce: Callable[[Sequence[Node]], Node], empty: Any) -> Rule:
    # The value of an empty reduction is a plain number, which the caller gives its type.
    return lambda _, x, *, axes: along(axes, x, lambda v: reduce(v) if v.size else empty)


def _cumulative(combine: Callable[[Node, Node], Node], first: Callable[[Node], Node]) -> Rule:
    def scan(graph: Graph, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        order = slice(None, None, -1 if reverse else 1)
        x = np.moveaxis(x, axis, 0)[order]
        if len(x) > 1:
            x = np.concatenate([each(first, x[:1]), x[1:]])
        return np.moveaxis(np.frompyfunc(combine, 2, 1).accumulate(x)[order], 0, axis)

    return scan


def _log_add_exp(a: Node, b: Node) -> Node:
    rest = ELEMENTWISE["log1p"](ELEMENTWISE["exp"](-abs(a - b)))
    return (a - b).is_nan().select(a + b, maximum(a, b) + rest)


def _position_of(beats: Callable[[Node, Node], Node]) -> Rule:
    def search(graph: Graph, x: np.ndarray, *, axes: Any, index_dtype: Any) -> np.ndarray:
        def position(nodes: np.ndarray) -> Node:
            best, where = nodes[0], graph.constant(0, np.dtype(index_dtype))
            for index, node in enumerate(nodes[1:], start=1):
                better = beats(node, best) | (node.is_nan() & ~best.is_nan())
                best, where = better.select(node, best), better.select(index, where)
            return where

        return along(axes, x, position)

    return search


_REDUCTIONS = {
    "reduce_sum": _reduction(total, 0),
    "reduce_prod": _reduction(functools.partial(fold, multiply), 1),
    "reduce_max": _reduction(functools.partial(fold, maximum), -math.inf),
    "reduce_min": _reduction(functools.partial(fold, minimum), math.inf),
    "reduce_and": _reduction(functools.partial(fold, operator.and_), -1),
    "reduce_or": _reduction(functools.partial(fold, operator.or_), 0),
    "reduce_xor": _reduction(functools.partial(fold, operator.xor), 0),
    "cumsum": _cumulative(add, lambda x: x + 0),
    "cumprod": _cumulative(multiply, lambda x: x),
    "cummax": _cumulative(maximum, lambda x: x),
    "cummin": _cumulative(minimum, lambda x: x),
    "cumlogsumexp": _cumulative(_log_add_exp, lambda x: x + 0),
    "argmax": _position_of(operator.gt),
    "argmin": _position_of(operator.lt),
}
RULES |= _REDUCTIONS

# These take an operation for each element. Moving or picking elements takes none.
ARITHMETIC = {*ELEMENTWISE, *_REDUCTIONS, "add", "add_any", "mul", "fmuladd", "integer_pow"}
ARITHMETIC |= {"round", "dot_general", "sort", "top_k"}
