"""Fits a function with one layer of tanh units, whose level set at 1 nearly fills the region.

It starts from Zubov's function of the sampled runs. Then it asks only for what a proof needs: to
fall wherever it is below 1, to be above 1 on the edge of its box, and to take in many starts.
Nothing here is trusted.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy

from ...compiler.targets.intervals import Tape, Term, derivative
from ._argument import Argument
from ._members import spread
from ._model import Model
from ._runs import Evidence
from ._search import Budget

_UNITS_FOR_EACH_STATE = 24
_RIDGE = 1e-8
_FRESH_POINTS = 2**16
_MOST_POINTS = 12_000
# For each round: the margin about the level, and the weight of a breach against a start left out.
_ROUNDS = [(0.05, 3), (0.03, 10), (0.02, 20), (0.015, 30), (0.01, 50), (0.007, 70), (0.005, 100)]
_STEPS = 30


class _Points(NamedTuple):
    """Places in the box's own coordinates, with the direction of the flow, and the value and the
    rate along that direction of the quadratic function.
    """

    u: np.ndarray
    flow: np.ndarray
    bowl: np.ndarray
    bowl_rate: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "_Points":  # type: ignore[override]
        return _Points(*(part[rows] for part in self))

    def joined(self, other: "_Points") -> "_Points":
        return _Points(*map(np.concatenate, zip(self, other, strict=True)))


class _Network:
    """V = offset + bowl * the quadratic + heights . tanh(layer (u, 1)), as one vector."""

    def __init__(self, parameters: np.ndarray, size: int) -> None:
        self.parameters, units = parameters, (len(parameters) - 2) // (size + 2)
        self.offset, self.bowl = parameters[:2]
        self.heights = parameters[2 : 2 + units]
        self.layer = parameters[2 + units :].reshape(size + 1, units)

    def _units(self, p: _Points) -> np.ndarray:
        return np.asarray(np.tanh(p.u @ self.layer[:-1] + self.layer[-1]))

    def value(self, p: _Points) -> np.ndarray:
        return np.asarray(self.offset + self.bowl * p.bowl + self._units(p) @ self.heights)

    def rate(self, p: _Points) -> np.ndarray:
        along = (1 - self._units(p) ** 2) * (p.flow @ self.layer[:-1])
        return np.asarray(self.bowl * p.bowl_rate + along @ self.heights)

    def value_jacobian(self, p: _Points) -> np.ndarray:
        units = self._units(p)
        slopes = (1 - units**2) * self.heights
        by_layer = [slopes * column[:, None] for column in p.u.T]
        return np.column_stack([np.ones(len(units)), p.bowl, units, *by_layer, slopes])

    def rate_jacobian(self, p: _Points) -> np.ndarray:
        units, along = self._units(p), p.flow @ self.layer[:-1]
        slopes = 1 - units**2
        bends = -2 * units * slopes * along * self.heights
        pairs = zip(p.u.T, p.flow.T, strict=True)
        by_layer = [bends * u[:, None] + slopes * self.heights * f[:, None] for u, f in pairs]
        return np.column_stack(
            [np.zeros(len(units)), p.bowl_rate, slopes * along, *by_layer, bends]
        )


# For some points: whether it is of the rate, the residuals, and their slopes by the value or rate.
_Terms = list[tuple[_Points, bool, np.ndarray, np.ndarray]]


def _descended(network: _Network, loss: Callable[[_Network], _Terms], budget: Budget) -> _Network:
    """Levenberg and Marquardt's method."""

    def cost(network: _Network, terms: _Terms) -> float:
        squares = sum(float(residual @ residual) for _, _, residual, _ in terms)
        return squares + _RIDGE * float(network.parameters @ network.parameters)

    terms, damping, size = loss(network), 1e-4, len(network.layer) - 1
    identity = np.eye(len(network.parameters))
    for _ in range(_STEPS):
        if budget.left <= 0:
            break
        curvature, slope = _RIDGE * identity, _RIDGE * network.parameters
        for points, of_rate, residual, factor in terms:
            rows = np.flatnonzero(residual)
            jacobian = (network.rate_jacobian if of_rate else network.value_jacobian)(points[rows])
            jacobian *= np.broadcast_to(factor, residual.shape)[rows, None]
            curvature, slope = curvature + jacobian.T @ jacobian, slope + residual[rows] @ jacobian
        for _ in range(8):
            step = scipy.linalg.lu_solve(
                scipy.linalg.lu_factor(curvature + damping * identity), slope
            )
            trial = _Network(network.parameters - step, size)
            if cost(trial, trial_terms := loss(trial)) < cost(network, terms):
                network, terms, damping = trial, trial_terms, damping / 4
                break
            damping *= 5
    return network


class Fit:
    """`inner` is a proved quadratic argument. Within its set, the function need not fall."""

    def __init__(self, model: Model, inner: Argument, evidence: Evidence, threads: int) -> None:
        assert model.rest is not None
        self._model, self._inner, self._evidence = model, inner, evidence
        self._middle, self._sizes = evidence.box.mean(axis=0), np.ptp(evidence.box, axis=0) / 2
        self._z, others = model.variables(model.resting), model.uncertain | model.rest.unknown
        self._others = np.reshape(list(others.values()), (-1, 2)).T
        self._random = np.random.default_rng(0)
        rates = [model.rest.rates[k] for k in model.resting]
        change = model.terms.dot((derivative(inner.function, k) for k in model.resting), rates)
        outputs = [*rates, inner.function, change]
        self._tape = Tape(outputs, [*self._z, *model.variables(others)], threads)
        self._bowl_size = 1.0
        first = self._at(evidence.points[np.isfinite(evidence.costs)])
        self._bowl_size = first.bowl.max(initial=inner.level)
        self._failures = np.zeros((0, len(self._z)))

    def _at(self, z: np.ndarray) -> _Points:
        corners = np.where(
            self._random.random((len(z), self._others.shape[1])) < 0.5, *self._others
        )
        *rates, bowl, change = np.nan_to_num(self._tape.at(np.hstack([z, corners])))
        flow = np.transpose(rates) / self._sizes
        speed = np.linalg.norm(flow, axis=1) + np.finfo(float).tiny
        u = (z - self._middle) / self._sizes
        return _Points(
            u, flow / speed[:, None], bowl / self._bowl_size, change / speed / self._bowl_size
        )

    def _zubov(self, budget: Budget) -> _Network:
        size, costs = len(self._z), self._evidence.costs[:4096]
        units = _UNITS_FOR_EACH_STATE * size
        layer = self._random.normal(size=(size + 1, units)) * 1.5
        network = _Network(np.concatenate([[0.5, 0.5], np.zeros(units), layer.ravel()]), size)
        converges = np.isfinite(costs)
        goal = np.tanh(costs / np.quantile(costs[converges], 0.7))
        points, weight = self._at(self._evidence.points[:4096]), len(costs) ** -0.5

        def loss(network: _Network) -> _Terms:
            excess = network.value(points) - goal
            excess = np.where(converges, excess, np.minimum(excess - 0.05, 0))
            return [(points, False, weight * excess, np.array(weight))]

        return _descended(network, loss, budget)

    def _outside_inner(self, count: int, seed: int) -> _Points:
        """Points throughout the box, and more of them near the set that is already proved."""
        z = spread(self._evidence.box, count, seed)
        reach = np.sqrt(self._inner.level / self._at(z[::8]).bowl / self._bowl_size).clip(max=1)
        z[::8] *= (reach ** self._random.random(len(reach)))[:, None]
        points = self._at(z)
        return points[points.bowl * self._bowl_size > 0.9 * self._inner.level]

    def _edge(self, count: int, seed: int) -> _Points:
        z, rows = spread(self._evidence.box, count, seed), np.arange(count)
        side, axis = (self._random.integers(n, size=count) for n in (2, len(self._z)))
        z[rows, axis] = self._evidence.box[side, axis]
        return self._at(z)

    def _loss(
        self, network: _Network, margin: float, strictness: float, seed: int
    ) -> Callable[[_Network], _Terms]:
        fresh = self._outside_inner(_FRESH_POINTS, seed)
        # Those that are nearest to a breach, and a thin spread of the rest.
        nearness = np.minimum(network.rate(fresh), 1 - network.value(fresh))
        nearness[::16] = np.inf
        falling = fresh[np.argsort(-nearness)[:_MOST_POINTS]].joined(self._at(self._failures))
        lost = self._evidence.points[np.isinf(self._evidence.costs)]
        outside = self._edge(1024 * (len(self._z) - 1) + 8, seed).joined(self._at(lost[:2048]))
        wanted = self._at(self._evidence.wanted)
        weight = len(wanted.u) ** -0.5
        firm = strictness * (_FRESH_POINTS / 4) ** -0.5

        def loss(network: _Network) -> _Terms:
            # A start that is far outside pulls no harder than one just outside.
            miss = np.maximum(network.value(wanted) - (1 - 2 * margin), 0) / (8 * margin)
            pull = weight * 8 * margin * np.tanh(miss), weight * (1 - np.tanh(miss) ** 2)
            room = np.maximum(1 + margin - network.value(falling), 0)
            rise = np.maximum(network.rate(falling) + margin / 2, 0)
            return [
                (wanted, False, *pull),
                (
                    outside,
                    False,
                    firm * np.minimum(network.value(outside) - 1 - margin, 0),
                    np.array(firm),
                ),
                (falling, False, firm * np.where(room < rise, room, 0), np.array(-firm)),
                (falling, True, firm * np.where(room < rise, 0, rise), np.array(firm)),
            ]

        return loss

    def avoid(self, point: np.ndarray) -> None:
        """Learn from a place, in distances from rest, where a proof failed."""
        nearby = point + self._sizes * 0.01 * self._random.normal(size=(32, len(point)))
        self._failures = np.vstack([self._failures, point, nearby])

    def arguments(self, budget: Budget) -> Iterator[Argument]:
        """One for each round, with ever finer margins."""
        network = self._zubov(budget)
        for seed, (margin, strictness) in enumerate(_ROUNDS, start=2):
            network = _descended(
                network, self._loss(network, margin, strictness, seed), budget.share(0.5)
            )
            reach = dict(
                zip(self._model.resting, map(tuple, self._evidence.box.T.tolist()), strict=True)
            )
            yield Argument(self._term(network), 1 + 2 * margin, reach, leads_to=self._inner)

    def _term(self, network: _Network) -> Term:
        terms = self._model.terms
        gains = network.layer[:-1].T / self._sizes
        biases = network.layer[-1] - gains @ self._middle
        units = [
            (terms.dot(g, self._z) + b).apply("tanh") for g, b in zip(gains, biases, strict=True)
        ]
        bowl = self._inner.function * (network.bowl / self._bowl_size)
        return terms.dot(network.heights, units) + bowl + network.offset
