"""The coordinates that tuning moves in, and their bounds."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._errors import InputError, numbers, unknown, whole_number
from ...loop import ClosedLoop, check_shape, parameter, parameter_sign
from ..gradient._paths import expanded, listed, numbered

# The spread of random guesses, in coordinates: about a factor of two for a positive gain.
_SPREAD = 0.7
_RUNAWAY = 1e4
# A longer array, such as a layer of weights, has one unit for all of its numbers.
_MOST_APART = 32


class Space:
    """The numbers at `paths` as one point, in which a step of 1 is a large change.

    A positive number's coordinate is its logarithm. Any other is divided by its unit, which is
    its first size unless `set_unit` gives another.

    **Attributes:** `groups`, the positions of the numbers that share each unit;
    `sized_by_effect`, which numbers have been too near zero to be their own unit.
    """

    def __init__(self, loop: ClosedLoop, paths: Sequence[str], bounds: Any, positive: Any) -> None:
        self._loop, self._serials = loop, numbered(loop)
        arrays = [np.asarray(parameter(loop, path), float) for path in paths]
        self._shapes = {path: array.shape for path, array in zip(paths, arrays, strict=True)}
        serials = np.concatenate([np.ravel(parameter(self._serials, path)) for path in paths])
        self._index = {serial: index for index, serial in enumerate(serials.tolist())}
        self._initial = np.concatenate([array.ravel() for array in arrays])
        sizes = [array.size for array in arrays]

        signs = np.repeat([parameter_sign(loop, path) or "" for path in paths], sizes)
        self._logarithmic = signs == "Positive"
        for name in listed("positive", positive) if positive else ():
            self._logarithmic[self.indices("positive", name)] = True
        self._least = np.where(signs == "NonNegative", 0, -np.inf)
        self._least[self._logarithmic] = np.finfo(float).tiny
        self._most = np.full(len(serials), np.inf)
        if not isinstance(bounds, Mapping | None):
            raise InputError(f"bounds is {bounds!r}. Give {{path: (low, high)}}.")
        for name, pair in (bounds or {}).items():
            self._bound(name, pair)
        self.groups, self._unit = [], np.ones(len(serials))
        for array in np.split(np.arange(len(serials)), np.cumsum(sizes)[:-1]):
            linear = array[~self._logarithmic[array]]
            self.groups += [linear] if linear.size > _MOST_APART else list(linear[:, None])
        self.sized_by_effect = np.zeros(len(serials), bool)
        self.move_to(self._initial)
        self._first_values, self._first_units = self._clipped(self._initial), self._unit.copy()

    low = property(lambda self: self._point(self._least))
    high = property(lambda self: self._point(self._most))
    first = property(lambda self: self._guess({}))

    def size(self, group: np.ndarray) -> float:
        """The root mean square of these numbers' first values."""
        return float(np.sqrt(np.mean(self._clipped(self._initial)[group] ** 2)))

    def set_unit(self, group: np.ndarray, unit: float) -> None:
        """Points from before this no longer hold."""
        self._unit[group], self.sized_by_effect[group] = unit, True

    def copy(self) -> "Space":
        twin = copy.copy(self)
        twin._unit, twin.sized_by_effect = self._unit.copy(), self.sized_by_effect.copy()
        return twin

    def move_to(self, values: np.ndarray) -> None:
        """Make these the first values, and so the units. Points from before no longer hold."""
        self._initial = values
        for group in self.groups:  # a zero keeps its unit only if nothing shows its effect
            self._unit[group] = self.size(group) or self._unit[group]

    def at(self, values: np.ndarray) -> np.ndarray:
        return self._point(self._clipped(values))

    def indices(self, label: str, name: str) -> np.ndarray:
        """Where a path, or all that lies under a prefix, is in a point."""
        parts = [parameter(self._serials, path) for path in expanded(self._loop, name)]
        serials = np.concatenate([np.ravel(part) for part in parts]).tolist()
        if not all(serial in self._index for serial in serials):
            raise unknown(f"tuned path in {label}", name, self._shapes)
        found = np.array([self._index[serial] for serial in serials], int)
        return found.reshape(np.shape(parts[0]) if len(parts) == 1 else -1)

    def _bound(self, name: str, pair: Any) -> None:
        label, where = f"bounds[{name!r}]", self.indices("bounds", name)
        if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
            raise InputError(f"{label} is {pair!r}. Give (low, high); either may be infinite.")
        for side, given, limit, tighter in (
            (self._least, pair[0], -np.inf, np.maximum),
            (self._most, pair[1], np.inf, np.minimum),
        ):
            value = numbers(label, limit if given is None else given, finite=False)
            check_shape(label, value, (), where.shape)
            side[where] = tighter(side[where], value)
        if (self._least > self._most).any() or np.isinf(self._clipped(self._initial)).any():
            raise InputError(
                f"{label} is {pair!r}, which leaves no value. Give (low, high) in that order, "
                "with high above zero for a positive number."
            )

    def _clipped(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, self._least, self._most)

    def _point(self, values: np.ndarray) -> np.ndarray:
        logarithms = np.log(np.where(self._logarithmic, values, 1))
        return np.where(self._logarithmic, logarithms, values / self._unit)

    def values(self, point: np.ndarray) -> np.ndarray:
        powers = np.exp(np.where(self._logarithmic, point, 0))
        return self._clipped(np.where(self._logarithmic, powers, point * self._unit))

    def stretch(self, point: np.ndarray) -> np.ndarray:
        """The derivative of each value with respect to its coordinate."""
        return np.where(self._logarithmic, self.values(point), self._unit)

    def reach(self, point: np.ndarray) -> np.ndarray:
        """The size of a large step from `point`, along each coordinate."""
        return np.where(self._logarithmic, 1, np.maximum(np.abs(point), 1))

    def inside(self, point: np.ndarray) -> np.ndarray:
        return np.clip(point, self.low, self.high)

    def parameters(self, point: np.ndarray) -> dict[str, np.ndarray]:
        return self.by_path(self.values(point))

    def by_path(self, values: np.ndarray) -> dict[str, np.ndarray]:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
        parts = zip(self._shapes.items(), np.split(values, ends[:-1]), strict=True)
        return {path: part.reshape(shape) for (path, shape), part in parts}

    def runaways(self, values: np.ndarray) -> list[str]:
        """The paths that have moved by orders of magnitude, and are not held by a bound."""
        last = self.at(values)
        size = np.maximum(abs(self._first_values), self._first_units)
        moved = np.where(
            self._logarithmic,
            abs(last - self._point(self._first_values)),
            np.log1p(abs(values) / size) * ~self.sized_by_effect,
        )
        held = np.isclose(values, [self._least, self._most], rtol=1e-9, atol=0).any(axis=0)
        far = (moved > np.log(_RUNAWAY)) & ~held
        return [path for path in self._shapes if far[self.indices("wrt", path)].any()]

    def near(self, point: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return self.inside(point + _SPREAD * random.standard_normal(point.size))

    def guesses(self, guesses: Any, random: np.random.Generator) -> list[np.ndarray]:
        """The loop's own values, and then either those listed or random ones near them."""
        first = self.first
        if not isinstance(guesses, list | tuple):
            others = range(whole_number("guesses", guesses) - 1)
            return [first, *(self.near(first, random) for _ in others)]
        if not all(isinstance(guess, Mapping) for guess in guesses):
            raise InputError(f"guesses is {guesses!r}. Give a count, or a list of {{path: value}}.")
        return [first, *map(self._guess, guesses)]

    def _guess(self, changes: Mapping[str, Any]) -> np.ndarray:
        values = self._initial.copy()
        for name, given in changes.items():
            where, value = self.indices("guesses", name), numbers(f"The guess for {name}", given)
            check_shape(f"The guess for {name}", value, where.shape)
            values[where] = value
        for path in self._shapes:
            where = self.indices("wrt", path)
            if (self._logarithmic[where] & (values[where] <= 0)).any():
                raise InputError(
                    f"{path} must stay positive, but begins at {values[where].tolist()}. "
                    "Begin above zero."
                )
        return self.at(values)
