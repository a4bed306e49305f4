"""`eigh` and `svd` of small matrices, by a fixed number of sweeps of Jacobi's rotations."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ._linear_algebra import for_each_matrix
from ._nodes import Graph, Node, Unsupported
from ._reductions import fold, total
from ._rules import Rule, constants, each, maximum

# By size: at least one more than any of 12,000 random, graded and clustered matrices needed.
_SWEEPS = {1: 0, 2: 2, 3: 5, 4: 7, 5: 9, 6: 11}


def _pairs(name: str, size: int) -> Iterator[tuple[int, int]]:
    if size not in _SWEEPS:
        raise Unsupported(f"{name!r} of a matrix larger than {max(_SWEEPS)} by {max(_SWEEPS)}")
    for _ in range(_SWEEPS[size]):
        yield from itertools.combinations(range(size), 2)


def _scaled(matrix: np.ndarray) -> tuple[np.ndarray, Node]:
    """With entries of at most 1, whose squares stay in range; and the factor taken out."""
    largest = fold(maximum, [abs(node) for node in matrix.flat])
    largest = largest.eq(0).select(1, largest)
    return each(lambda node: node / largest, matrix), largest


def _tangent(first: Node, second: Node, between: Node) -> Node:
    """Of the smaller turn that makes a symmetric 2 by 2 matrix diagonal."""
    gap, twice = second - first, between + between
    root = (gap * gap + twice * twice).apply("sqrt")
    return root.eq(0).select(0, twice / (gap + root.apply("copysign", gap)))


def _turn(matrix: np.ndarray, p: int, q: int, cosine: Node, sine: Node) -> None:
    """Mix two of its columns."""
    for row in matrix:
        row[p], row[q] = cosine * row[p] - sine * row[q], sine * row[p] + cosine * row[q]


def _turn_by(tangent: Node, p: int, q: int, *matrices: np.ndarray) -> None:
    cosine = 1 / (tangent * tangent + 1).apply("sqrt")
    for matrix in matrices:
        _turn(matrix, p, q, cosine, tangent * cosine)


def _identity(size: int, like: Node) -> np.ndarray:
    return constants(like.graph, np.eye(size), like.dtype)


def _ascending(keys: Sequence[Node], columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both, in the order of `keys`."""
    work = np.vstack([np.array(keys, object), columns])
    for end in range(1, len(keys)):
        for k in range(end, 0, -1):
            pair = work[:, [k - 1, k]]
            work[:, [k - 1, k]] = each((pair[0, 1] < pair[0, 0]).select, pair[:, ::-1], pair)
    return work[0], work[1:]


def _of_either_sign(vectors: np.ndarray) -> np.ndarray:
    marked = vectors.copy()
    for column in marked.T:
        graph, identity = column[0].graph, tuple(node.index for node in column)
        column[:] = [graph.apply("same", (node,), data=identity) for node in column]
        graph.signs.update(dict.fromkeys(column, frozenset({identity})))
    return marked


def _eigh(graph: Graph, stack: np.ndarray, *, lower: bool, sort_eigenvalues: bool) -> Any:
    def decompose(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        read = np.tri(len(matrix), dtype=bool)
        a, scale = _scaled(np.where(read if lower else read.T, matrix, matrix.T))
        vectors = _identity(len(a), scale)
        for p, q in _pairs("eigh", len(a)):
            tangent = _tangent(a[p, p], a[q, q], a[p, q])
            diagonal = a[p, p] - tangent * a[p, q], a[q, q] + tangent * a[p, q]
            _turn_by(tangent, p, q, a, vectors)
            a[[p, q]] = a[:, [p, q]].T
            (a[p, p], a[q, q]), a[p, q], a[q, p] = diagonal, scale.like(0), scale.like(0)
        values, vectors = _ascending([node * scale for node in a.diagonal()], vectors)
        return _of_either_sign(vectors), values

    return for_each_matrix(decompose, stack)


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """Unit vectors along orthogonal columns, longest first. A column of zeros gets one too."""
    (height, width), work, turns = columns.shape, columns.T.copy(), []
    for p in range(width):
        for q in range(p + 1, height):
            length = (work[p, p] * work[p, p] + work[p, q] * work[p, q]).apply("sqrt")
            none = length.eq(0)
            turn = none.select(1, work[p, p] / length), none.select(0, work[p, q] / length)
            _turn(work[p:], p, q, turn[0], -turn[1])
            turns.append((p, q, *turn))
    units = _identity(height, work[0, 0])[:width]
    units[-1, width - 1] = (work[-1, width - 1] < 0).select(work[0, 0].like(-1), 1)
    for turn in reversed(turns):
        _turn(units, *turn)
    return units.T


def _svd(graph: Graph, stack: np.ndarray, *, full_matrices: bool, compute_uv: bool) -> Any:
    height, width = stack.shape[-2:]
    if compute_uv and full_matrices and height != width:
        raise Unsupported("'svd' with full_matrices, of a matrix that is not square")

    def decompose(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
        a, scale = _scaled(matrix if height >= width else matrix.T)
        right = _identity(a.shape[1], scale)

        def product(p: int, q: int) -> Node:
            return total(list(a[:, p] * a[:, q]))

        for p, q in _pairs("svd", len(right)):
            _turn_by(_tangent(product(p, p), product(q, q), product(p, q)), p, q, a, right)
        keys, both = _ascending([-product(k, k) for k in range(len(right))], np.vstack([a, right]))
        values = each(lambda key: (-key).apply("sqrt") * scale, keys)
        if not compute_uv:
            return (values,)
        both = _of_either_sign(np.vstack([_orthonormal(both[: len(a)]), both[len(a) :]]))
        left, right = both[: len(a)], both[len(a) :]
        return (values, left, right.T) if height >= width else (values, right, left.T)

    return for_each_matrix(decompose, stack)


DECOMPOSITIONS: dict[str, Rule] = {"eigh": _eigh, "svd": _svd}
