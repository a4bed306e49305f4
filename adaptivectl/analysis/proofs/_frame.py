"""A model in the coordinates that suit one Lyapunov function, and the questions asked there."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ...compiler.targets.intervals import (
    Slopes,
    Tape,
    Term,
    along_rays,
    collected,
    derivative,
    mean_value,
    multiplied_out,
    rounded,
    substituted,
)
from ._exact import exact, factored, inverted, quadratic_matrix
from ._model import Model, Ranges
from ._search import Question


class Frame:
    """A quadratic function becomes a sum of squares, whose level sets fit a box closely. Any other
    keeps the distances from rest as its coordinates, within `reach`.

    **Attributes:** `function`, `rates` and `change`, the function's rate, in these coordinates;
    `offsets`, the distance of each resting state from rest; `squares`, the factors of a
    quadratic function's squares, or else None.
    """

    def __init__(self, model: Model, function: Term, reach: Ranges, weights: Ranges) -> None:
        assert model.rest is not None
        self.model, self.terms, self.reach = model, model.terms, reach
        self.coordinates = coordinates = model.variables(model.resting)
        self.others = weights | model.uncertain | model.rest.unknown
        self.variables = [*coordinates, *model.variables(self.others)]
        self._unsplit = 0 if model.uncertain else len(model.rest.unknown)
        matrix = quadratic_matrix(function, coordinates)
        factors = None if matrix is None else factored(matrix)
        identity = exact(np.eye(len(coordinates)))
        forwards = factors[0] if factors else identity
        self.squares: Any = factors[1] if factors else None
        self._backwards = inverted(forwards)
        self.offsets = [self.terms.dot(row, coordinates) for row in self._backwards]
        self.rates = self._gathered(self.moved(model.rest.rates))
        (self.guard,) = self.moved(model.offset([model.guard], model.rest.place))
        if self.squares is not None:
            function = self.terms.dot(self.squares, [y * y for y in coordinates])
        self.function = function
        speeds = [self.terms.dot(row, [self.rates[k] for k in model.resting]) for row in forwards]
        self.change = self.terms.dot([derivative(function, y.value) for y in coordinates], speeds)
        if model.free:  # the rate is of second order only because its other parts cancel
            self.change = multiplied_out(self.change)

    def moved(self, roots: Sequence[Term]) -> list[Term]:
        """Terms in the distances from rest, in these coordinates."""
        return substituted(roots, dict(zip(self.coordinates, self.offsets, strict=True)))

    def _gathered(self, rates: list[Term]) -> list[Term]:
        """The rates with tighter enclosures. Those that plainly vanish at rest still do."""
        tighter = collected(rates)
        there = substituted(rates + tighter, dict.fromkeys(self.coordinates, self.terms.zero))
        triples = zip(tighter, there, there[len(rates) :], strict=False)
        return [rate - after if before.is_zero else rate for rate, before, after in triples]

    def spreads(self) -> dict[int, Fraction]:
        """For a quadratic function, each state's largest squared distance at level 1."""
        spreads = (self._backwards**2 / self.squares).sum(axis=1)
        return dict(zip(self.model.resting, spreads, strict=True))

    def furthest(self, state: int, level: float) -> float:
        """For a quadratic function, a bound on a state's distance from rest."""
        square = rounded(Fraction(level) * self.spreads()[state], math.inf)
        return math.nextafter(math.sqrt(square), math.inf)

    def box(self, level: float) -> np.ndarray:
        """Two corners, around every point up to `level`."""
        if self.squares is None:
            ends = np.array([self.reach[k] for k in self.model.resting]).T
        else:
            ends = np.outer([-1.001, 1.001], np.sqrt(level / self.squares.astype(float)))
        return np.hstack([ends, np.reshape(list(self.others.values()), (-1, 2)).T])

    def faces(self, level: float) -> np.ndarray:
        """The lower corners of the faces of the coordinates' box, and the upper ones."""
        box, sides = self.box(level), np.arange(len(self.coordinates))
        faces = np.tile(box[:, None, None], (1, 2, len(sides), 1))
        faces[:, :, sides, sides] = box[:, sides]
        return faces.reshape(2, -1, box.shape[1])

    def highest_inside(self) -> float:
        """For a quadratic function, the highest level that is within reach."""
        spreads = self.spreads()
        levels = (
            Fraction(max(min(-a, b), 0)) ** 2 / spreads[k] for k, (a, b) in self.reach.items()
        )
        return min((rounded(level, -math.inf) for level in levels), default=math.inf)

    def edge(self) -> Question:
        """The lowest level on the edge of reach."""
        count = len(self.coordinates)
        low, high = self.faces(0)[..., :count]
        return Question(self.function, self.terms.one, self.coordinates, low, high, count)

    def question(self, condition: Term, level: float, excuse: Term | None = None) -> Question:
        low, high = self.box(level)[:, None]
        moving = len(self.coordinates)
        return Question(
            self.function,
            condition,
            self.variables,
            low,
            high,
            moving,
            self.guard,
            excuse,
            unsplit=self._unsplit,
        )

    def question_to_rest(self, condition: Term, level: float) -> Question:
        """For a condition that is zero at rest. Around there it is a quadratic form, whose matrix
        is shown to be negative definite.
        """
        question = self.question(condition, level)
        question.definite, question.moving = self.terms.one, self.model.settling
        settling = self.coordinates[: question.moving]
        seeds = exact(np.eye(len(settling)))
        if (matrix := self._matrix(condition, seeds)) is None:
            return question
        nominal = self.box(level).mean(axis=0)
        nominal[: len(seeds)] = 0
        at_rest = Tape(list(matrix.flat), self.variables).at(nominal[None]).reshape(matrix.shape)
        # Intervals would blur an ill-conditioned matrix, so it is first made nearly the identity.
        mixing = seeds
        if np.isfinite(at_rest).all() and (factors := factored(exact(-at_rest))):
            mixing = exact(factors[0].astype(float) * np.sqrt(factors[1].astype(float))[:, None])
            matrix = self._matrix(condition, inverted(mixing))
            assert matrix is not None
        mixed = [self.terms.dot(row, settling) for row in mixing]
        upper = list(zip(*np.triu_indices(len(matrix)), strict=True))
        products = [mixed[i] * mixed[j] * (1 + (i != j)) for i, j in upper]
        at_zero = substituted(
            [matrix[place] for place in upper], dict.fromkeys(settling, self.terms.zero)
        )
        for i, j in upper:
            matrix[i, j] = matrix[j, i] = mean_value(matrix[i, j], self.variables)
        entries = [matrix[place] for place in upper]
        return dataclasses.replace(
            question,
            definite=_highest_pivot(matrix),
            sensitive=entries,
            second_formula=self.terms.dot(entries, products),
            remainder=condition - self.terms.dot(at_zero, products),
        )

    def _matrix(self, condition: Term, seeds: np.ndarray) -> np.ndarray | None:
        rows = (list(map(self.terms.number, row)) for row in seeds)
        return form_matrix(
            Slopes([condition], dict(zip(self.coordinates, rows, strict=False))), condition
        )

    def question_on_rays(self, condition: Term, level: float) -> Question:
        """For a condition that jumps at rest, or is flatter there than a quadratic. The last of
        the moving variables is the share of the way from rest to a point on a face.
        """
        radius, count = self.terms.variable(2 * len(self.model.names)), len(self.coordinates)
        scaled = {y: radius * y for y in self.coordinates}
        function, guard = substituted([self.function, self.guard], scaled)
        low, high = (
            np.insert(faces, count, end, axis=1) for end, faces in enumerate(self.faces(level))
        )
        variables = [*self.coordinates, radius, *self.variables[count:]]
        reduced = along_rays(condition, self.coordinates, radius)
        return Question(
            function, reduced, variables, low, high, count + 1, guard, unsplit=self._unsplit
        )

    def located(self, point: np.ndarray) -> np.ndarray:
        """A point of a question, as a value for each of the model's names."""
        model, count = self.model, len(self.coordinates)
        if len(point) > len(self.variables):
            point = np.concatenate([point[:count] * point[count], point[count + 1 :]])
        place = np.array(model.centre * 2)
        place[list(self.others)] = point[count:]
        offsets = self._backwards.astype(float) @ point[:count]
        place[model.resting] = place[len(model.names) :][model.resting] + offsets
        return place[: len(model.names)]


def form_matrix(slopes: Slopes, root: Term) -> np.ndarray | None:
    """The symmetric matrix of a term that is of second order."""
    if (form := slopes.form(root)) is None:
        return None
    matrix = np.full((len(slopes(root)),) * 2, root.terms.zero, object)
    for (i, j), entry in form.items():
        matrix[i, j] = matrix[j, i] = entry if i == j else entry / 2
    return matrix


def _highest_pivot(matrix: np.ndarray) -> Term:
    """A symmetric matrix is negative definite if all its pivots are negative."""
    rest, size = matrix.copy(), len(matrix)
    for k in range(size):
        for i in range(k + 1, size):
            for j in range(i, size):
                rest[i, j] -= rest[k, i] * rest[k, j] / rest[k, k]
    return functools.reduce(lambda a, b: a.apply("max", b), rest.diagonal())
