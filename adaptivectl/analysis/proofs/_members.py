"""Which starts an argument covers, and how much of the box they fill."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from ...compiler.targets.intervals import Tape, Term, derivative, substituted
from ...runs._sampling import unit_ball, unit_cube
from ._argument import Argument
from ._exact import quadratic_matrix
from ._model import Model
from ._roles import jacobian

_SAMPLES = 2**18
_ZOOMS = 24


class Section(NamedTuple):
    """A quadratic function of the loop's state, as one of the plant's start:
    (x - middle)' matrix (x - middle) + least.
    """

    matrix: np.ndarray
    middle: np.ndarray
    least: float


class StartMap(NamedTuple):
    """The resting states' distance from rest at the start: `offset + gain (x - centre)`."""

    centre: np.ndarray
    offset: np.ndarray
    gain: np.ndarray
    is_affine: bool

    @classmethod
    def of(cls, model: Model) -> Self:
        starts, plant = [model.starts[k] for k in model.resting], model.plant_states
        centre = np.array(model.centre)
        there = Tape(starts, model.variables(range(len(centre)))).at(centre[None])[:, 0]
        slopes = [derivative(start, k) for start in starts for k in range(plant)]
        gain = np.nan_to_num(jacobian(model, model.centre, starts)[:, :plant])
        affine = not any(slope.needs for slope in slopes)
        return cls(centre[:plant], there - centre[model.resting], gain, affine)

    def section(self, matrix: np.ndarray) -> Section:
        own = self.gain.T @ matrix @ self.gain
        sizes = np.sqrt(np.diag(own))
        pull = self.gain.T @ matrix @ self.offset
        shift = -np.linalg.solve(own / np.outer(sizes, sizes), pull / sizes) / sizes
        nearest = self.offset + self.gain @ shift
        return Section(own, self.centre + shift, float(nearest @ matrix @ nearest))


class Members:
    """A start is a member only if interval arithmetic shows it, for all uncertain values."""

    def __init__(self, model: Model, argument: Argument, threads: int = 1) -> None:
        assert model.rest is not None
        self._model, self._argument = model, argument
        others = model.uncertain | model.rest.unknown
        self._others = np.reshape(list(others.values()), (-1, 2)).T
        plant, states = range(model.plant_states), range(len(model.rates))
        self._starts = Tape(model.starts, model.variables([*plant, *others]), threads)
        variables = model.variables([*states, *others])
        proved = [each for each in argument.chain if each.level > 0]
        self._tapes = [Tape(self._excesses(each), variables, threads) for each in proved]

    def _excesses(self, argument: Argument) -> list[Term]:
        """Terms in the loop's state, none of which is above zero in the argument's set."""
        model = self._model
        assert model.rest is not None
        offsets = {k: model.terms.variable(k) - model.rest.place[k] for k in model.resting}
        distances = dict(zip(model.variables(offsets), offsets.values(), strict=True))
        (value,) = substituted([argument.function], distances)
        sides = [(offsets[k], ends) for k, ends in argument.reach.items()]
        sides += [(model.terms.variable(k), ends) for k, ends in argument.weights.items()]
        excesses = [value - argument.level]
        excesses += [excess for x, (low, high) in sides for excess in (low - x, x - high)]
        for weight, side, gain, balance in argument.drifts:
            spent = value if balance is None else value.apply("max", 0).apply("sqrt")
            beyond = model.terms.variable(weight) - argument.weights[weight][side > 0]
            excesses.append(side * beyond + gain * spent)
        return excesses

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """For rows with a column for each of the loop's states. NaN stands for its own start."""
        model = self._model
        plant = states[:, : model.plant_states]

        def with_others(*corners: np.ndarray) -> list[np.ndarray]:
            pairs = zip(corners, self._others, strict=True)
            return [np.hstack([corner, np.tile(end, (len(corner), 1))]) for corner, end in pairs]

        own = self._starts(*with_others(plant, plant))
        corners = with_others(*(np.where(np.isnan(states), ends.T, states) for ends in own))
        inside = np.zeros(len(states), bool)
        for tape in self._tapes:
            inside |= (tape(*corners)[1] <= 0).all(axis=0)
        for k in set(range(len(model.rates))) - {*model.resting, *model.weights}:
            inside &= np.isnan(states[:, k]) | (states[:, k] == float(model.starts[k].value))
        return inside & ((plant >= model.box[0]) & (plant <= model.box[1])).all(axis=1)

    def of_plant(self, x: np.ndarray) -> np.ndarray:
        missing = len(self._model.rates) - x.shape[1]
        return self(np.pad(x, [(0, 0), (0, missing)], constant_values=np.nan))

    def envelope(self) -> tuple[float, Callable[[int, int], np.ndarray]]:
        """A simple set around the members: its volume, and a function of a count and a seed that
        draws from it evenly.
        """
        model, argument = self._model, self._argument
        size, start_map = model.plant_states, StartMap.of(model)
        matrix = quadratic_matrix(argument.function, model.variables(model.resting))
        if matrix is not None and start_map.is_affine and argument.level > 0:
            own, middle, least = start_map.section(matrix.astype(float))
            axes = np.linalg.inv(np.linalg.cholesky(own)) * math.sqrt(
                max(argument.level - least, 0)
            )
            volume = abs(np.diag(axes).prod()) * math.pi ** (size / 2) / math.gamma(size / 2 + 1)
            if volume < np.ptp(model.box, axis=0).prod():
                return volume, lambda n, seed: middle + unit_ball("sobol", seed, size, 0, n) @ axes
        low, high = self._bounds(start_map.centre)
        return (high - low).prod(), lambda n, seed: spread((low, high), n, seed)

    def _bounds(self, centre: np.ndarray) -> np.ndarray:
        """A box that closes in until samples find the set."""
        box = self._model.box
        for _ in range(_ZOOMS):
            points = spread(box, _SAMPLES // 16, 1)
            hits = points[self.of_plant(points)]
            if len(hits) > 100:
                margins = np.outer([-0.25, 0.25], np.ptp(hits, axis=0))
                return np.clip(np.quantile(hits, [0, 1], axis=0) + margins, *self._model.box)
            box = centre + (box - centre) * max(0.1 ** (1 / len(centre)), 0.25)
        return box

    def volume(self) -> float:
        if not self._tapes:
            return 0.0
        volume, draw = self.envelope()
        return float(volume * self.of_plant(draw(_SAMPLES, 0)).mean())


def spread(box: Any, count: int, seed: int) -> np.ndarray:
    """Points spread evenly between two corners."""
    low, high = box
    return np.asarray(low + (high - low) * unit_cube("sobol", seed, len(low), 0, count))
