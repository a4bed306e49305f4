"""Sets of starts. Each makes its rows on demand, so a large set takes no memory."""

import abc
import copy
import math
from collections.abc import Mapping
from typing import Any, Self, get_args

import numpy as np

from .._errors import InputError, numbers, positive_number, unknown, whole_number
from ..engine import Formula
from ._distributions import Distribution, checked_side
from ._sampling import MOST_SOBOL_POINTS, Sampling, cube_formulas, cube_range, unit_ball, unit_cube

_MOST_LISTED = 2**16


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
        """Rows that reach the bounds of every column."""

    def formulas(self) -> list[Formula] | None:
        """How a GPU can make each column, unless that takes as much as the rows themselves."""
        if len(self) > _MOST_LISTED:
            return None
        return [Formula.listed(column) for column in self.rows(0, len(self)).T]

    def coordinates(self) -> dict[str, Any]:
        """The coordinates of a result."""
        rows = self.rows(0, len(self))
        return {name: ("start", rows[:, column]) for column, name in enumerate(self.names)}

    def record(self) -> dict[str, Any]:
        """What the attributes of a result say of the set."""
        return {"starts": repr(self)}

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

    def formulas(self) -> list[Formula]:
        axes = list(self.axes.values())
        return [Formula.listed(v, math.prod(map(len, axes[k + 1 :]))) for k, v in enumerate(axes)]

    def extremes(self) -> np.ndarray:
        return _corners(*np.array([(v.min(), v.max()) for v in self.axes.values()]).T)

    def coordinates(self) -> dict[str, Any]:
        return dict(self.axes)

    def __repr__(self) -> str:
        axes = (f"{n}: {len(v)} from {v[0]:g} to {v[-1]:g}" for n, v in self.axes.items())
        return f"Grid({', '.join(axes)})"


class Sampled(Starts):
    """Points drawn at random from a shape, so that shares of them estimate shares of it."""

    def __init__(self, samples: int, seed: int, sampling: Sampling) -> None:
        if sampling not in get_args(Sampling):
            raise unknown("sampling", sampling, get_args(Sampling))
        self.samples = whole_number("samples", samples)
        self.seed = whole_number("seed", seed, least=0)
        self.sampling = sampling
        if sampling == "sobol" and self.samples > MOST_SOBOL_POINTS:
            raise InputError(
                f"samples is {self.samples:,}, and Sobol points end at {MOST_SOBOL_POINTS:,}. "
                "Use sampling='random'."
            )

    @property
    @abc.abstractmethod
    def volume(self) -> float:
        """The shape's volume, in the product of the units of the quantities that vary."""

    @property
    def sizes(self) -> dict[str, int]:
        return {"start": self.samples}

    def redrawn(self, samples: int, seed: int) -> Self:
        """Other points from the same shape."""
        other = copy.copy(self)
        Sampled.__init__(other, samples, seed, self.sampling)
        return other

    def record(self) -> dict[str, Any]:
        drawn = {"samples": self.samples, "sampling": self.sampling, "volume": self.volume}
        return super().record() | drawn

    def _settings(self) -> str:
        return f"samples={self.samples}, seed={self.seed}, sampling={self.sampling!r}"


class Box(Sampled):
    """Uniform points between bounds: `Box(x1=(-3, 3), x2=(-3, 3), samples=10_000)`.

    A parameter path among the names makes it a Monte Carlo study:
    `Box({"plant.mass": (0.8, 1.2)}, samples=1000)`. The same `seed` gives the same points, and
    more `samples` only add to them. `sampling` is "random", or "sobol" for points that are
    spread more evenly, and so give a share more precisely.

    A SciPy distribution may take the place of any pair of bounds:
    `Box({"plant.mass": scipy.stats.norm(1, 0.05)})`. A share is then a probability, and there
    is no volume.
    """

    def __init__(
        self,
        bounds: Mapping[str, Any] | None = None,
        /,
        *,
        samples: int = 10_000,
        seed: int = 0,
        sampling: Sampling = "random",
        **named: Any,
    ) -> None:
        super().__init__(samples, seed, sampling)
        given = _named("Box", bounds, named)
        self.bounds = {name: checked_side(f"Box's {name}", side) for name, side in given.items()}
        self.names = tuple(self.bounds)
        sides = list(self.bounds.values())
        self._drawn = {k: side for k, side in enumerate(sides) if isinstance(side, Distribution)}
        ends = [(0.0, 1.0) if k in self._drawn else side for k, side in enumerate(sides)]
        self._low, self._high = np.array(ends).T

    @property
    def varied(self) -> tuple[str, ...]:
        """The names whose sides have some width."""
        return tuple(np.compress(self._high > self._low, self.names).tolist())

    @property
    def volume(self) -> float:
        return math.nan if self._drawn else math.prod(filter(None, self._spans()), start=1.0)

    def _spans(self) -> list[float]:
        return (self._high - self._low).tolist()  # type: ignore[no-any-return]

    def place(self, cube: np.ndarray) -> np.ndarray:
        """The starts that points of the unit cube stand for."""
        rows = self._low + (self._high - self._low) * cube
        for column, distribution in self._drawn.items():
            rows[:, column] = distribution(cube[:, column])
        return rows

    def rows(self, first: int, last: int) -> np.ndarray:
        return self.place(unit_cube(self.sampling, self.seed, len(self.names), first, last))

    def formulas(self) -> list[Formula] | None:
        if self._drawn:
            return super().formulas()
        cube = cube_formulas(self.sampling, self.seed, len(self.names), self.samples)
        sides = zip(cube, self._low.tolist(), self._spans(), strict=True)
        return [formula._replace(low=low, span=span) for formula, low, span in sides]

    def extremes(self) -> np.ndarray:
        if not self._drawn:
            return _corners(self._low, self._high)
        # A distribution may have no ends, so it is what was drawn that must suit the loop.
        return _corners(
            *self.place(cube_range(self.sampling, self.seed, len(self.names), len(self)))
        )

    def __repr__(self) -> str:
        return f"Box({self.bounds}, {self._settings()})"


class Ball(Sampled):
    """Uniform points within `radius` of a centre: `Ball(x1=0, x2=0, radius=2)`.

    A radius for each name makes it an ellipsoid: `radius={"x1": 2, "x2": 0.5}`. The other
    options are those of `Box`.
    """

    def __init__(
        self,
        centre: Mapping[str, Any] | None = None,
        /,
        *,
        radius: float | Mapping[str, float],
        samples: int = 10_000,
        seed: int = 0,
        sampling: Sampling = "random",
        **named: Any,
    ) -> None:
        super().__init__(samples, seed, sampling)
        self.centre = {}
        for name, given in _named("Ball", centre, named).items():
            if numbers(f"Ball's {name}", given).ndim:
                raise InputError(f"Ball's {name} is {given!r}. Give one number: the centre.")
            self.centre[name] = float(given)
        self.names = tuple(self.centre)
        radii = radius if isinstance(radius, Mapping) else dict.fromkeys(self.names, radius)
        if set(radii) != set(self.names):
            raise InputError(f"radius is {radius!r}. Give one for each of {self.names}.")
        self.radius = {name: positive_number("radius", radii[name]) for name in self.names}

    @property
    def volume(self) -> float:
        half = len(self.names) / 2
        logarithm = half * math.log(math.pi) - math.lgamma(half + 1)
        return float(np.exp(logarithm + np.log(list(self.radius.values())).sum()))

    def place(self, unit: np.ndarray) -> np.ndarray:
        """The starts that points of the unit ball stand for."""
        return np.array(list(self.centre.values())) + unit * list(self.radius.values())

    def rows(self, first: int, last: int) -> np.ndarray:
        return self.place(unit_ball(self.sampling, self.seed, len(self.names), first, last))

    def extremes(self) -> np.ndarray:
        axes = np.eye(len(self.names))
        outward = self.place(np.zeros(len(axes))) * list(self.radius.values())
        outward /= np.linalg.norm(outward) or 1
        return self.place(np.vstack([axes, -axes, outward]))

    def __repr__(self) -> str:
        return f"Ball({self.centre}, radius={self.radius}, {self._settings()})"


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
        return np.array([[values.min(), values.max()] for values in self.columns.values()]).T

    def __repr__(self) -> str:
        return f"Points({self._count} of {', '.join(self.names)})"
