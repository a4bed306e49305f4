"""Linear algebra in exact ratios, so that a change of coordinates adds no error."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ...compiler.targets.intervals import Term, derivative, ordered, substituted


def exact(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(Fraction, 1, 1)(matrix))


def quadratic_matrix(function: Term, variables: Sequence[Term]) -> np.ndarray | None:
    """P, if the function is exactly x' P x."""
    gradient = [derivative(function, x.value) for x in variables]
    hessian = [[derivative(slope, x.value) for x in variables] for slope in gradient]
    lower_orders = substituted([function, *gradient], dict.fromkeys(variables, function.terms.zero))
    if (
        all(term.is_zero for term in lower_orders)
        and all(term.is_number for row in hessian for term in row)
        and all(term.op != "defined" for term in ordered([function]))
    ):
        return np.array([[term.value / 2 for term in row] for row in hessian])
    return None


def lowest_point(function: Term, variables: Sequence[Term]) -> np.ndarray | None:
    """Where the function is least, if its second derivatives are constant and positive definite."""
    gradient = [derivative(function, x.value) for x in variables]
    slopes = substituted(gradient, dict.fromkeys(variables, function.terms.zero))
    rows = [
        [*(derivative(rate, x.value) for x in variables), slope]
        for rate, slope in zip(gradient, slopes, strict=True)
    ]
    if not all(term.is_number for row in rows for term in row):
        return None
    matrix = np.array([[term.value for term in row] for row in rows])
    return None if factored(matrix[:, :-1]) is None else null_space(matrix)[0, :-1]


def null_space(matrix: np.ndarray) -> np.ndarray:
    """A row for each column that depends on earlier ones, with a one in that place."""
    rest = matrix.copy()
    pivots: dict[int, int] = {}
    for column in range(matrix.shape[1]):
        rows = [row for row in np.flatnonzero(rest[:, column]) if row not in pivots.values()]
        if rows:
            pivots[column] = row = rows[0]
            rest[row] /= rest[row, column]
            for other in set(np.flatnonzero(rest[:, column])) - {row}:
                rest[other] -= rest[other, column] * rest[row]
    solutions = exact(np.eye(matrix.shape[1]))
    solutions[:, list(pivots)] = -rest[list(pivots.values())].T
    return np.delete(solutions, list(pivots), axis=0)


def factored(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """U and d, with U' diag(d) U = `matrix`, if that is positive definite. U is lower triangular
    with ones on its diagonal, so that the first states depend on the fewest coordinates.
    """
    rest, size = matrix.copy(), len(matrix)
    lower, diagonal = exact(np.eye(size)), exact(np.zeros(size))
    for k in reversed(range(size)):
        if rest[k, k] <= 0:
            return None
        diagonal[k], lower[k, :k] = rest[k, k], rest[k, :k] / rest[k, k]
        rest[:k, :k] -= np.outer(rest[k, :k], lower[k, :k])
    return lower, diagonal


def inverted(lower: np.ndarray) -> np.ndarray:
    """The inverse of a lower triangular matrix."""
    inverse = exact(np.eye(len(lower)))
    for k, row in enumerate(lower):
        inverse[k] = (inverse[k] - row[:k] @ inverse[:k]) / row[k]
    return inverse
