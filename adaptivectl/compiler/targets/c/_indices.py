"""The subscripts that pick an element of an array on each turn of some nested loops."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ._syntax import Array, subscripts

COUNTERS = ("i", "j", "k")


def counter(depth: int) -> str:
    return COUNTERS[depth] if depth < len(COUNTERS) else f"i_{depth}_"


class Line(NamedTuple):
    """Whole numbers that start at `first`, and move by a fixed step along each axis."""

    first: int
    steps: tuple[int, ...]

    @classmethod
    def through(cls, values: np.ndarray) -> "Line | None":
        first = int(values.flat[0])
        steps = tuple(int(values.take(1, axis).flat[0]) - first for axis in range(values.ndim))
        line = cls(first, steps)
        return line if (line.values(values.shape) == values).all() else None

    def values(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(self.first + sum(map(np.multiply, self.steps, np.indices(shape))))

    def text(self, variables: Sequence[str] = (), suffix: str = "U") -> str:
        """In terms of `variables`, which by default are the loops' counters."""
        variables = variables or list(map(counter, range(len(self.steps))))
        text = f"{self.first}{suffix}" if self.first and any(self.steps) else ""
        for step, name in sorted(zip(self.steps, variables, strict=True), key=lambda p: p[0] < 0):
            if step:
                term = name if abs(step) == 1 else f"({abs(step)}{suffix} * {name})"
                text += (" - " if step < 0 else " + " * bool(text)) + term
        return text or str(self.first)


def swaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where to exchange two arrays of positions for the first to lie on a line, if it can."""
    for first in (int(a.flat[0]), int(b.flat[0])):
        choices = ([int(v.take(1, k).flat[0]) - first for v in (a, b)] for k in range(a.ndim))
        for steps in itertools.product(*choices):
            values = Line(first, steps).values(a.shape)
            if ((values == a) | (values == b)).all():
                return np.asarray(values != a)
    return np.zeros(a.shape, bool)


def at_position(array: Array, position: str, suffix: str = "U") -> str:
    """The element at a position in row-major order, which is known only at run time."""
    whole, indices = f"({position})" if " " in position else position, []
    for axis, length in enumerate(array.shape):
        before, stride = math.prod(array.shape[:axis]), math.prod(array.shape[axis + 1 :])
        index = whole if stride == 1 else f"{whole} / {stride}{suffix}"
        index = f"{index} % {length}{suffix}" if before > 1 else position if stride == 1 else index
        indices.append("0" if length == 1 else index)
    return array.name + subscripts(indices)
