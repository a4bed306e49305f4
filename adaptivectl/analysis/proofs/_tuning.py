"""Guesses, from samples, the quadratic function, the box of weights and the bounds on their drift
that will prove the most. Nothing here is trusted.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._errors import InputError
from ...compiler.targets.intervals import Slopes, Tape, Term, derivative
from ...runs._sampling import unit_ball
from ._argument import Drift
from ._frame import form_matrix
from ._members import StartMap
from ._model import Model, Ranges
from ._quadratic import covering_level
from ._search import Budget

_WIDENINGS = 8
_TRIALS_FOR_EACH_ENTRY = 200
_LOWEST_SHARE = 1e-12


class Plan(NamedTuple):
    level: float
    weights: Ranges
    drifts: tuple[Drift, ...]


class Tuner:
    """At each sample the loop is z' = S z, and each weight's rate is z' M z or else m . z."""

    def __init__(self, model: Model, function: Term | None, samples: int) -> None:
        assert model.rest is not None
        self._model, rates = model, model.rest.rates
        self._size = size = len(model.resting)
        z = model.variables(model.resting)
        gradient = [derivative(function, k) for k in model.resting] if function else []
        seeds = (list(map(model.terms.number, row)) for row in np.eye(size))
        slopes = Slopes(
            [*rates, *(rate * rate for rate in rates), *gradient], dict(zip(z, seeds, strict=True))
        )
        outputs = [
            s for term in (*(rates[k] for k in model.resting), *gradient) for s in slopes(term)
        ]
        self._drifting = [] if model.disturbances else model.weights
        self._first_order = np.zeros(len(self._drifting), bool)
        for position, k in enumerate(self._drifting):
            if (matrix := form_matrix(slopes, rates[k])) is None:
                matrix, self._first_order[position] = form_matrix(slopes, rates[k] * rates[k]), True
            assert matrix is not None
            outputs += list(matrix.flat)
        self._own_function = function is not None
        others = model.uncertain | model.rest.unknown
        variables = [*z, *model.variables([*model.weights, *others])]
        self._tape = Tape(outputs, variables)
        self._rates = Tape([rates[k] for k in model.weights], variables)
        random = np.random.default_rng(0)
        ball = unit_ball("sobol", 0, size, 0, samples)
        self._ball = ball / np.linalg.norm(ball, axis=1, keepdims=True)
        self._ball[::4] *= random.random((len(ball[::4]), 1)) ** 3
        self._sides = random.integers(2, size=(samples, len(model.weights)))
        ends = np.reshape(list(others.values()), (-1, 2)).T
        self._others = np.where(random.random((samples, len(others))) < 0.5, *ends)
        self._start = np.array(model.centre)[model.weights]
        allowed = [model.ranges.get(k, (-np.inf, np.inf)) for k in model.weights]
        self._allowed = np.reshape(allowed, (-1, 2)).T

    def _points(self, matrix: np.ndarray, level: float, box: np.ndarray) -> np.ndarray:
        z = self._ball @ np.linalg.inv(np.linalg.cholesky(matrix)) * math.sqrt(level)
        return np.hstack([z, np.where(self._sides, *box[::-1]), self._others])

    def own_matrix(self, sizes: np.ndarray) -> np.ndarray:
        """The quadratic part of the user's function."""
        points = self._points(np.diag(sizes**-2.0), 1e-18, np.array([self._start] * 2))
        slopes = self._tape.at(points[:1]).reshape(-1, self._size, self._size)[1]
        matrix = (slopes + slopes.T) / 4
        if (
            not np.isfinite(matrix).all()
            or np.linalg.eigvalsh(matrix * np.outer(sizes, sizes))[0] <= 0
        ):
            names = ", ".join(self._model.names[k] for k in self._model.resting)
            raise InputError(
                f"function is not a positive definite quadratic of {names} near rest, which the "
                "bound on the weights' drift needs. Give one that is, or none."
            )
        return np.asarray(matrix)

    def _forms(
        self, matrix: np.ndarray, level: float, box: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """At each sample, the matrix of the function's fall and those of the weights' rates, in
        coordinates where the function's own is the identity.
        """
        values = self._tape.at(self._points(matrix, level, box)).T
        values = values.reshape(len(values), -1, self._size, self._size)
        values = values[np.isfinite(values).all(axis=(1, 2, 3))]
        gradient = values[:, 1].mT if self._own_function else 2 * matrix
        half, axes = gradient @ values[:, 0] / 2, np.linalg.inv(np.linalg.cholesky(matrix))
        forms = values[:, 1 + self._own_function :]
        return axes @ -(half + half.mT) @ axes.T, axes @ forms @ axes.T

    def _least_box(self) -> np.ndarray:
        return self._allowed if self._model.disturbances else np.array([self._start] * 2)

    def decay(self, matrix: np.ndarray) -> float:
        """The slowest rate at which the function falls, close to rest."""
        level = _LOWEST_SHARE * covering_level(self._model, matrix)
        fall = self._forms(matrix, level, self._least_box())[0]
        return float(np.linalg.eigvalsh(fall).min(initial=np.inf))

    def _held(self, matrix: np.ndarray, level: float, box: np.ndarray) -> np.ndarray:
        """For each face that is as far out as allowed, whether no rate beyond it points out."""
        held = box == self._allowed
        for side, position in np.argwhere(held):
            points, outwards = self._points(matrix, level, box), 2 * side - 1
            beyond = box[side, position] + outwards * 1e-6 * np.ptp(self._allowed[:, position])
            points[:, self._size + position] = beyond
            held[side, position] = (outwards * self._rates.at(points)[position] <= 0).all()
        return np.asarray(held)

    def plan(self, matrix: np.ndarray, level: float, margin: float) -> Plan | None:
        """Widens the box until it holds the drift that is possible within it."""
        box, outwards = self._least_box(), np.array([[-1], [1]])
        for _ in range(_WIDENINGS):
            fall, forms = self._forms(matrix, level, box)
            if not len(fall):
                return None
            fall = fall - (1 - 1 / margin) / 4 * fall.mean(axis=0)
            try:
                axes = np.linalg.inv(np.linalg.cholesky(fall))[:, None]
            except np.linalg.LinAlgError:
                return None
            if not self._drifting:
                return Plan(level, self._ranges(box), ())
            ratios = np.linalg.eigvalsh(axes @ forms @ axes.mT)
            gains = np.array([-ratios.min(axis=(0, 2)), ratios.max(axis=(0, 2))])
            # Interval bounds need some room, even on the side that a weight never moves to.
            gains = np.maximum(gains, 0) + (margin - 1) * abs(gains).max(axis=0) + 1e-100
            slowness = 1 / np.linalg.eigvalsh(fall).min()
            balances = np.sqrt(slowness / gains[1])
            gains = np.where(self._first_order, 2 * margin * np.sqrt(slowness * gains[1]), gains)
            travel = gains * np.where(self._first_order, math.sqrt(level), level)
            held = self._held(matrix, level, box)
            if (held | (travel < outwards * (box - self._start))).all():
                drifts = (
                    Drift(
                        self._drifting[k],
                        2 * side - 1,
                        float(gains[side, k]),
                        float(balances[k]) if self._first_order[k] else None,
                    )
                    for side, k in np.argwhere(~held).tolist()
                )
                return Plan(level, self._ranges(box), tuple(drifts))
            box = np.clip(
                self._start + outwards * (1.1 * travel + 1e-9 * abs(self._start)), *self._allowed
            )
        return None

    def _ranges(self, box: np.ndarray) -> Ranges:
        return dict(zip(self._model.weights, map(tuple, box.T.tolist()), strict=True))

    def highest(self, matrix: np.ndarray, cap: float, margin: float, low: float = 0) -> Plan | None:
        """The plan with the highest level up to `cap`, which is known to be above `low`."""
        if (best := self.plan(matrix, cap, margin)) is not None:
            return best
        low, high = low or _LOWEST_SHARE * cap, cap
        best = self.plan(matrix, low, margin)
        while best is not None and high > low * (1 + (margin - 1) / 16):
            middle = math.sqrt(low * high)
            found = self.plan(matrix, middle, margin)
            best, low, high = (found, middle, high) if found else (best, low, middle)
        return best

    def improved(self, matrix: np.ndarray, margin: float, budget: Budget) -> np.ndarray:
        """A random search, first for a function that falls at all, and then for more starts."""
        random, step, start_map = np.random.default_rng(0), 0.2, StartMap.of(self._model)
        decay, score, cap = self.decay(matrix), -math.inf, covering_level(self._model, matrix)
        entries = self._size * (self._size + 1) // 2 - 1
        for _ in range(_TRIALS_FOR_EACH_ENTRY * entries):
            if decay > 0 and score == -math.inf:
                if (plan := self.highest(matrix, cap, margin)) is None or plan.level == cap:
                    break
                score = _Scores(start_map, matrix).of(plan.level)
            if budget.left <= 0:
                break
            change = np.eye(self._size) + step * random.normal(size=matrix.shape) / self._size
            factor = (
                change
                @ np.linalg.cholesky(matrix).T
                / abs(np.linalg.det(change)) ** (1 / self._size)
            )
            trial = factor.T @ factor
            if decay <= 0:
                decay, better = max(decay, found := self.decay(trial)), found > decay
            else:
                scores = _Scores(start_map, trial)
                level = 1.01 * scores.level(score)
                if better := self.plan(trial, level, margin) is not None:
                    cap = covering_level(self._model, trial)
                    plan = self.highest(trial, min(cap, 2 * level), margin, level)
                    if plan is not None and plan.level >= cap:
                        return trial
                    score = scores.of(plan.level if plan else level)
            matrix = trial if better else matrix
            step = float(np.clip(step * (1.4 if better else 0.96), 0.02, 0.5))
        return matrix


class _Scores:
    """Ranks levels of different functions by the starts that they take in. While they take in
    none, because the controller starts too far from rest, it is by how near they come.
    """

    def __init__(self, start_map: StartMap, matrix: np.ndarray) -> None:
        section = start_map.section(matrix)
        self._least = section.least
        self._unit = math.exp(np.linalg.slogdet(section.matrix)[1] / len(section.matrix))

    def of(self, level: float) -> float:
        return (level - self._least) / (self._unit if level >= self._least else self._least)

    def level(self, score: float) -> float:
        return self._least + score * (self._unit if score >= 0 else self._least)
