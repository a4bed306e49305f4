"""Products, factorisations and solves of small matrices, unrolled."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ._nodes import BOOL, I32, MOST_NODES, Graph, Node, Unsupported
from ._products import looped_product, loops_over
from ._reductions import total
from ._rules import constants, converted, each, masked_product, multiply, rule


@rule("dot_general")
def _dot_general(
    graph: Graph,
    a: np.ndarray,
    b: np.ndarray,
    *,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
) -> np.ndarray:
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        raise Unsupported(f"a matrix product by the algorithm {precision}")

    def grouped(x: np.ndarray, summed: Any, batch: Any) -> np.ndarray:
        groups = (batch, [d for d in range(x.ndim) if d not in (*summed, *batch)], summed)
        sizes = [math.prod(x.shape[d] for d in group) for group in groups]
        return x.transpose([d for group in groups for d in group]).reshape(sizes)

    if a.size and b.size:
        types = {a.flat[0].dtype, b.flat[0].dtype}
        dtype = np.dtype(preferred_element_type or jax.numpy.result_type(*types))
        if any(jax.numpy.promote_types(own, dtype) != dtype for own in types):
            raise Unsupported(f"a matrix product narrowed to {dtype}")
        a, b = (converted(graph, x, new_dtype=dtype) for x in (a, b))
    of_vectors = a.ndim == b.ndim == len(dimension_numbers[0][0]) == 1
    if of_vectors and graph.masks.keys() & {id(a), id(b)}:
        return np.array(total(list(masked_product(graph, a, b))))

    a, b = map(grouped, (a, b), *dimension_numbers)
    if loops_over(graph, a, b):
        return looped_product(graph, a, b)
    if loops_over(graph, b, a):
        return looped_product(graph, b, a).swapaxes(1, 2)
    if a.size * b.shape[1] > 10 * MOST_NODES:
        raise Unsupported(f"a matrix product of {a.size * b.shape[1]:,} terms")
    result = np.zeros((*a.shape[:2], b.shape[1]), object)
    if not a.size:
        return result
    for batch, i, j in np.ndindex(result.shape):
        result[batch, i, j] = _inner_product(a[batch, i], b[batch, j])
    return result


def _inner_product(a: np.ndarray, b: np.ndarray) -> Node:
    products = list(map(multiply, a, b))
    idle = [x.equals(0) or y.equals(0) for x, y in zip(a, b, strict=True)]
    exact = products[0].dtype.kind == "f" and not any(p.is_structural_zero for p in products)
    if len(products) == 1 or not (exact and any(idle)):
        return total(products)
    # A literal zero adds nothing but the NaN that it makes of NaN or infinity.
    zero = functools.reduce(operator.add, (_run_sum(products[run]) for run in _aligned_runs(idle)))
    return total([zero, *(p for p, skipped in zip(products, idle, strict=True) if not skipped)])


def _run_sum(products: list[Node]) -> Node:
    half = len(products) // 2
    if half > 1:
        return _run_sum(products[:half]) + _run_sum(products[half:])
    return functools.reduce(operator.add, products, products[0].like(0))


def _aligned_runs(marked: list[bool]) -> list[slice]:
    """The marked places as halves, quarters and so on, longest first. The rows of a sparse
    matrix have most of these in common, and so share their sums.
    """
    runs, pending = [], [slice(0, len(marked))]
    for run in pending:
        if all(marked[run]):
            runs.append(run)
        elif any(marked[run]):
            middle = (run.start + run.stop) // 2
            pending += [slice(run.start, middle), slice(middle, run.stop)]
    return runs


def for_each_matrix(function: Callable[..., Any], *stacks: np.ndarray) -> list[np.ndarray]:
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
            inverse = work[k, k].eq(0).select(1, 1 / work[k, k])
            for i in range(k + 1, rows):
                work[i, k] *= inverse
                work[i, k + 1 : -1] -= work[k, k + 1 : -1] * work[i, k : k + 1]
        return work[:, :-1], pivots, work[:, -1]

    return for_each_matrix(factor, stack)


@rule("cholesky")
def _cholesky(graph: Graph, stack: np.ndarray) -> list[np.ndarray]:
    def factor(matrix: np.ndarray) -> tuple[np.ndarray]:
        lower = each(lambda node: node.like(0), matrix)
        definite = graph.constant(True, BOOL)
        for i, j in zip(*np.tril_indices(len(matrix)), strict=True):
            rest = functools.reduce(operator.sub, lower[i, :j] * lower[j, :j], matrix[i, j])
            lower[i, j] = rest.apply("sqrt") if i == j else rest * (1 / lower[j, j])
            definite = definite & (rest > 0) if i == j else definite
        return (each(lambda node: definite.select(node, math.nan), lower),)

    return for_each_matrix(factor, stack)


@rule("triangular_solve")
def _triangular_solve(
    graph: Graph,
    *stacks: np.ndarray,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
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

    return for_each_matrix(solve, *stacks)
