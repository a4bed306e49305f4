"""Matrices whose rows and columns each have their own units."""

from typing import Any

import numpy as np


def balancing(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """A factor for each row and each column that takes the units out of a matrix (Sinkhorn)."""
    sizes = np.abs(np.asarray(matrix))
    rows, columns = np.ones((len(sizes), 1)), np.ones(sizes.shape[1])
    for _ in range(100):
        for factors, axis in ((rows, 1), (columns, 0)):
            sums = (rows * sizes * columns).sum(axis).reshape(factors.shape)
            factors /= np.where(sums > 0, sums, 1)
    return rows, columns


def rank(matrix: Any) -> int:
    """The rank, whatever the units of the rows and the columns."""
    rows, columns = balancing(matrix)
    return int(np.linalg.matrix_rank(rows * np.asarray(matrix) * columns, rtol=1e-10))
