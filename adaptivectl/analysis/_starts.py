"""Sets of starts. Each makes its rows on demand, so a large set takes no memory."""

import abc
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._errors import InputError, numbers, whole_number


class Starts(abc.ABC):
    """Values for named quantities: states of the plant or the controller, or parameter paths.

    States that are not named keep their default start.
    """

    names: tuple[str, ...]

    @property
    @abc.abstractmethod
    def sizes(self) -> dict[str, int]:
        """The dimensions that the set takes in a result."""

    @abc.abstractmethod
    def rows(self, first: int, last: int) -> np.ndarray:
        """Starts `first` to `last` - 1, with a column for each name, however they are chunked."""

    @abc.abstractmethod
    def extremes(self) -> np.ndarray:
        """Rows that reach the bounds of every column, and the largest norm."""

    def coordinates(self) -> dict[str, Any]:
        """The coordinates of a result."""
        rows = self.rows(0, len(self))
        return {name: ("start", rows[:, column]) for column, name in enumerate(self.names)}

    def __len__(self) -> int:
        return math.prod(self.sizes.values())


def _named(kind: str, by_path: Mapping[str, Any] | None, by_name: dict[str, Any]) -> dict[str, Any]:
    if by_path is not None and not isinstance(by_path, Mapping):
        raise InputError(f"{kind} was given {by_path!r} with no name. Write {kind}(x1=...).")
    if not (by_path or by_name):
        raise InputError(f"{kind} names no state. Write {kind}(x1=...).")
    return {**by_name, **(by_path or {})}


def axis(label: str, values: Any) -> np.ndarray:
    """`values` as an array with at least one entry along its first axis."""
    array = np.atleast_1d(numbers(label, values))
    if not array.size:
        raise InputError(f"{label} is empty. Give at least one value.")
    return array


def _flat_axis(label: str, values: Any) -> np.ndarray:
    array = axis(label, values)
    if array.ndim > 1:
        raise InputError(f"{label} has shape {array.shape}. Give a flat list of values.")
    return array


def _corners(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.array([low, high, np.where(-low > high, low, high)])


class Grid(Starts):
    """Every combination of the values on each axis: `Grid(x1=axis, x2=axis)`.

    Names that are not identifiers go in a dictionary: `Grid({"plant.mass": masses}, x1=axis)`.
    """

    def __init__(self, axes: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        given = _named("Grid", axes, named)
        self.axes = {name: _flat_axis(f"Grid's {name}", values) for name, values in given.items()}
        self.names = tuple(self.axes)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(values) for name, values in self.axes.items()}

    def rows(self, first: int, last: int) -> np.ndarray:
        positions = np.unravel_index(np.arange(first, last), tuple(self.sizes.values()))
        return np.column_stack([v[p] for v, p in zip(self.axes.values(), positions, strict=True)])

    def extremes(self) -> np.ndarray:
        return _corners(*np.array([(v.min(), v.max()) for v in self.axes.values()]).T)

    def coordinates(self) -> dict[str, Any]:
        return dict(self.axes)

    def __repr__(self) -> str:
        axes = (f"{n}: {len(v)} from {v[0]:g} to {v[-1]:g}" for n, v in self.axes.items())
        return f"Grid({', '.join(axes)})"


class Box(Starts):
    """Uniform random points between bounds: `Box(x1=(-3, 3), x2=(-3, 3), samples=10_000)`.

    A parameter path among the names makes it a Monte Carlo study:
    `Box({"plant.mass": (0.8, 1.2)}, samples=1000)`. The same `seed` gives the same points, and
    more `samples` only add to them.
    """

    def __init__(
        self,
        bounds: Mapping[str, Any] | None = None,
        /,
        *,
        samples: int = 10_000,
        seed: int = 0,
        **named: Any,
    ) -> None:
        self.bounds = {}
        for name, given in _named("Box", bounds, named).items():
            pair = numbers(f"Box's {name}", given)
            if pair.shape != (2,) or pair[0] > pair[1]:
                raise InputError(f"Box's {name} is {given!r}. Give (low, high), in that order.")
            self.bounds[name] = (float(pair[0]), float(pair[1]))
        self.names = tuple(self.bounds)
        self.samples = whole_number("samples", samples)
        self.seed = whole_number("seed", seed, least=0)

    @property
    def sizes(self) -> dict[str, int]:
        return {"start": self.samples}

    def rows(self, first: int, last: int) -> np.ndarray:
        # A double takes one draw, so any chunk can be reached without making those before it.
        source = np.random.PCG64(self.seed).advance(first * len(self.names))
        low, high = self.extremes()[:2]
        return np.random.Generator(source).uniform(low, high, (last - first, len(self.names)))

    def extremes(self) -> np.ndarray:
        return _corners(*np.array(list(self.bounds.values())).T)

    def __repr__(self) -> str:
        return f"Box({self.bounds}, samples={self.samples}, seed={self.seed})"


class Points(Starts):
    """Starts listed one by one, as columns of equal length: `Points(x1=[0, 1], x2=[2, 3])`.

    Use it for samples that you draw yourself. A single value serves every start.
    """

    def __init__(self, columns: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        given = _named("Points", columns, named)
        self.columns = {name: _flat_axis(f"Points' {name}", v) for name, v in given.items()}
        self.names = tuple(self.columns)
        lengths = {name: len(values) for name, values in self.columns.items()}
        self._count = max(lengths.values())
        if set(lengths.values()) - {1, self._count}:
            raise InputError(f"Points' columns have lengths {lengths}. Give equal lengths.")

    @property
    def sizes(self) -> dict[str, int]:
        return {"start": self._count}

    def rows(self, first: int, last: int) -> np.ndarray:
        columns = (np.broadcast_to(values, self._count) for values in self.columns.values())
        return np.column_stack([values[first:last] for values in columns])

    def extremes(self) -> np.ndarray:
        return self.rows(0, self._count)

    def __repr__(self) -> str:
        return f"Points({self._count} of {', '.join(self.names)})"
