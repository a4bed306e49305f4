"""Sobol indices by crossing pairs of points, with intervals from independent scrambles."""

from typing import NamedTuple

import numpy as np

from ...runs._sampling import SCRAMBLES, cube_range, unit_cube
from ...runs._starts import Box, Starts


class Crossed(Starts):
    """For each sample: a point A of the box, a point B, then A with each factor taken from B.

    The samples are rounded up, so that every scramble has as many.
    """

    def __init__(self, box: Box) -> None:
        self._box, self.names = box, box.names
        self.factors = box.varied
        self.samples = -(-box.samples // SCRAMBLES) * SCRAMBLES
        own = np.equal.outer(self.factors, self.names).reshape(-1, len(self.names))
        self._from_b = np.vstack([np.outer([False, True], [True] * len(self.names)), own])

    @property
    def sizes(self) -> dict[str, int]:
        return {"start": self.samples * len(self._from_b)}

    def rows(self, first: int, last: int) -> np.ndarray:
        sample, kind = np.divmod(np.arange(first, last), len(self._from_b))
        pairs = unit_cube("sobol", self._box.seed, 2 * len(self.names), sample[0], sample[-1] + 1)
        a, b = (self._box.place(cube)[sample - sample[0]] for cube in np.hsplit(pairs, 2))
        return np.where(self._from_b[kind], b, a)

    def extremes(self) -> np.ndarray:
        ends = cube_range("sobol", self._box.seed, 2 * len(self.names), self.samples)
        return self._box.place(ends.reshape(4, -1))

    def __repr__(self) -> str:
        return repr(self._box)


class Indices(NamedTuple):
    """Rows of the estimate, its lower bound and its upper bound, with a column for each factor."""

    first_order: np.ndarray
    total: np.ndarray


def indices(values: np.ndarray, confidence: float) -> Indices:
    """From finite `values` at `Crossed` points, with a row for each sample.

    The estimators are those of `scipy.stats.sobol_indices`. Its bootstrap takes the points for
    independent, which Sobol points are not, so the intervals come from a jackknife that leaves
    out one scramble at a time.
    """
    from scipy.special import stdtrit

    middle = values[:, :2].mean()
    if np.ptp(values[:, :2]) <= 4 * np.finfo(values.dtype).eps * abs(middle):
        return Indices(*np.zeros((2, 3, values.shape[1] - 2)))
    values = values.astype(float) - middle
    values = (values / abs(values).max()).reshape(-1, SCRAMBLES, values.shape[1])
    a, b, crossed = np.split(values, [1, 2], axis=-1)
    terms = b * (crossed - a), (crossed - a) ** 2 / 2, (a * a + b * b) / 2, (a + b) / 2

    def whole_and_without_each(term: np.ndarray) -> np.ndarray:
        each = term.mean(axis=0)
        return np.vstack([each.mean(axis=0), (each.sum(axis=0) - each) / (SCRAMBLES - 1)])

    first, total, square, mean = map(whole_and_without_each, terms)
    variance = np.maximum(square - mean**2, np.finfo(float).eps * square[0])
    whole, *others = np.stack([first / variance, total / variance], axis=1)
    error = np.std(others, axis=0) * np.sqrt(SCRAMBLES - 1)
    reach = stdtrit(SCRAMBLES - 1, (1 + confidence) / 2) * error
    return Indices(*np.clip(np.stack([whole, whole - reach, whole + reach], axis=1), 0, 1))
