"""The subscripts that pick an element of an array on each turn of some nested loops."""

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
        fitted = first + sum(map(np.multiply, steps, np.indices(values.shape)))
        return cls(first, steps) if (fitted == values).all() else None

    def text(self, variables: Sequence[str] = (), suffix: str = "U") -> str:
        """In terms of `variables`, which by default are the loops' counters."""
        variables = variables or list(map(counter, range(len(self.steps))))
        text = f"{self.first}{suffix}" if self.first and any(self.steps) else ""
        for step, name in sorted(zip(self.steps, variables, strict=True), key=lambda p: p[0] < 0):
            if step:
                term = name if abs(step) == 1 else f"({abs(step)}{suffix} * {name})"
                text += (" - " if step < 0 else " + " * bool(text)) + term
        return text or str(self.first)


def at_position(array: Array, position: str, suffix: str = "U") -> str:
    """The element at a position in row-major order, which is known only at run time."""
    if len(array.shape) < 2:
        return array.name + subscripts([position] * len(array.shape))
    whole, indices = position if position.isidentifier() else f"({position})", []
    for axis, length in enumerate(array.shape):
        stride = math.prod(array.shape[axis + 1 :])
        index = whole if stride == 1 else f"{whole} / {stride}{suffix}"
        indices.append(f"{index} % {length}{suffix}" if axis else index)
    return array.name + subscripts(indices)
