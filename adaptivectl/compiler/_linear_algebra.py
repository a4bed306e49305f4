"""Products, factorisations and solves of small matrices, unrolled."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ._graph import I32, MOST_NODES, Graph, Node, Unsupported
from ._rules import constants, each, fold, rule


@rule("dot_general")
def _dot_general(
    graph: Graph, a: np.ndarray, b: np.ndarray, *, dimension_numbers: Any, **_: Any
) -> np.ndarray:
    def grouped(x: np.ndarray, summed: Any, batch: Any) -> np.ndarray:
        groups = (batch, [d for d in range(x.ndim) if d not in (*summed, *batch)], summed)
        sizes = [math.prod(x.shape[d] for d in group) for group in groups]
        return x.transpose([d for group in groups for d in group]).reshape(sizes)

    a, b = map(grouped, (a, b), *dimension_numbers)
    if a.size * b.shape[1] > 10 * MOST_NODES:
        raise Unsupported(f"a matrix product of {a.size * b.shape[1]:,} terms")
    result = np.empty((*a.shape[:2], b.shape[1]), object)
    for batch, i, j in np.ndindex(result.shape):
        terms = list(map(_product, a[batch, i], b[batch, j]))
        result[batch, i, j] = fold(operator.add, terms) if terms else 0
    return result


def _product(a: Node, b: Node) -> Node:
    dtype = a.dtype if a.dtype == b.dtype else np.promote_types(a.dtype, b.dtype)
    return a.to(dtype) * b.to(dtype)


def _for_each_matrix(function: Callable[..., Any], *stacks: np.ndarray) -> list[np.ndarray]:
    results = [function(*(s[index] for s in stacks)) for index in np.ndindex(stacks[0].shape[:-2])]
    return [np.stack(parts) for parts in zip(*results, strict=True)]


@rule("lu")
def _lu(graph: Graph, stack: np.ndarray) -> list[np.ndarray]:
    def factor(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
        rows, columns = matrix.shape
        order = constants(graph, np.arange(rows), I32)
        pivots = order[: min(rows, columns)].copy()
        work = np.column_stack([matrix, order])
        for k in range(len(pivots)):
            best = abs(work[k, k])
            for i in range(k + 1, rows):
                larger = abs(work[i, k]) > best
                best, pivots[k] = larger.select(abs(work[i, k]), best), larger.select(i, pivots[k])
            for i in range(k + 1, rows):
                work[[k, i]] = each(pivots[k].eq(i).select, work[[i, k]], work[[k, i]])
            inverse = work[k, k].eq(0).select(0, 1 / work[k, k])
            for i in range(k + 1, rows):
                work[i, k] *= inverse
                work[i, k + 1 : -1] -= work[k, k + 1 : -1] * work[i, k : k + 1]
        return work[:, :-1], pivots, work[:, -1]

    return _for_each_matrix(factor, stack)


@rule("cholesky")
def _cholesky(graph: Graph, stack: np.ndarray) -> list[np.ndarray]:
    def factor(matrix: np.ndarray) -> tuple[np.ndarray]:
        lower = each(lambda node: node.like(0), matrix)
        for i, j in zip(*np.tril_indices(len(matrix)), strict=True):
            rest = matrix[i, j] - sum(lower[i, :j] * lower[j, :j])
            lower[i, j] = rest.apply("sqrt") if i == j else rest * (1 / lower[j, j])
        return (lower,)

    return _for_each_matrix(factor, stack)


@rule("triangular_solve")
def _triangular_solve(
    graph: Graph,
    *stacks: np.ndarray,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> list[np.ndarray]:
    def solve(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray]:
        flipped = transpose_a == left_side
        a, x = (a.T if flipped else a), (b if left_side else b.T).copy()
        order = range(len(a))[:: 1 if lower != flipped else -1]
        for position, i in enumerate(order):
            for j in order[:position]:
                x[i] -= x[j] * a[i, j : j + 1]
            if not unit_diagonal:
                x[i] *= 1 / a[i, i : i + 1]
        return (x if left_side else x.T,)

    return _for_each_matrix(solve, *stacks)
