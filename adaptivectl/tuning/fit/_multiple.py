"""Multiple shooting: short stretches start from states of their own, and are drawn together.

No stretch is long enough to run away or to drift out of phase. The gaps between them count as
errors, with a weight that is raised until they have closed.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from ._experiment import Runs
from ._problem import Problem
from ._single import SETTLED, Nodes, Solution
from ._trust import FIRST_RADIUS, next_radius, step

# The weight of a gap, over that which a stretch's own measurements give to its start.
_TIES = 0.1 * 30.0 ** np.arange(7)
_ITERATIONS_A_TIE = 40
# In misfit. The gaps have closed once they count for less than this.
_CLOSED = 0.1


class _Reduced(NamedTuple):
    """One log's least squares, with its nodes solved for. They move by `own` + `slopes` @ change,
    and their own move lowers the cost by `gain`.
    """

    gradient: np.ndarray
    curvature: np.ndarray
    gain: float
    own: np.ndarray
    slopes: np.ndarray
    gaps: np.ndarray


class _Chain:
    """The stretches of every log, run from one point and one set of nodes."""

    def __init__(
        self, problem: Problem, length: int, point: np.ndarray, nodes: list[np.ndarray]
    ) -> None:
        self.problem, self.length, self.point, self.nodes = problem, length, point, nodes
        values = problem.space.values(point)
        self.runs: list[Runs] = []
        for experiment, start, states in zip(
            problem.experiments, problem.starts(values), nodes, strict=True
        ):
            edges, states[0] = experiment.edges(length), start
            parameters = values[: problem.parameter_count]
            self.runs.append(experiment.run(parameters, states, edges[:-1], edges[1:]))
        self.arrived = all(runs.arrived.all() for runs in self.runs)
        self.squares = np.sum([runs.squares.sum(0) for runs in self.runs], 0)
        self.gaps = [r.end[:-1] - states[1:] for r, states in zip(self.runs, nodes, strict=True)]

    def tension(self, ties: np.ndarray) -> float:
        return sum((gaps**2 @ ties).sum() for gaps in self.gaps)

    def cost(self, weights: np.ndarray, ties: np.ndarray) -> float:
        return self.squares @ weights + self.tension(ties) if self.arrived else np.inf

    def information(self, weights: np.ndarray) -> np.ndarray:
        """How much a typical stretch's measurements say of each state at its start."""
        each = np.vstack([np.einsum("o,soii->si", weights, r.curvature) for r in self.runs])
        each = np.ma.masked_less_equal(each[:, self.problem.parameter_count :], 0)
        # Nothing else pulls on a state that no output depends on, so any weight holds it.
        sizes = np.vstack([abs(runs.end) for runs in self.runs]).max(0)
        return np.ma.median(each, axis=0).filled(1 / np.where(sizes > 0, sizes, 1) ** 2)

    def growth(self, information: np.ndarray) -> float:
        """The most by which a small change in the state grows, over any part of a log."""
        most, scale = 0.0, np.sqrt(information)
        for runs in self.runs:
            change, risen = np.eye(scale.size), 0.0
            for matrix in runs.end_slopes[..., -scale.size :] * scale[:, None] / scale:
                change = matrix @ change
                size = abs(change).max()
                change = change / size if size > 0 else np.eye(scale.size)
                risen = max(risen + np.log(size), 0.0)
                most = max(most, risen)
        return float(np.exp(most))

    def reduced(self, log: int, weights: np.ndarray, ties: np.ndarray) -> _Reduced:
        runs, count = self.runs[log], self.problem.parameter_count
        stretches, states = runs.end.shape
        unknowns = self.point.size
        # A stretch depends on the point, on its own node and, by its gap, on the next node.
        own, following = slice(unknowns, -states), slice(-states, None)
        local = np.zeros((stretches, count + states, unknowns + 2 * states))
        local[:, :count, :count] = np.eye(count)
        local[0, :, :unknowns] = self.problem.slopes(log)
        local[1:, count:, own] = np.eye(states)
        gap = (runs.end_slopes @ local)[:-1]
        gap[..., following] = -np.eye(states)
        gap *= np.sqrt(ties)[:, None]
        matrix = local.mT @ np.einsum("o,soij->sij", weights, runs.curvature) @ local
        vector = np.vecmat(weights @ runs.gradient, local)
        matrix[:-1] += gap.mT @ gap
        vector[:-1] += np.vecmat(self.gaps[log] * np.sqrt(ties), gap)

        sides = np.concatenate([matrix[..., :unknowns], vector[..., None]], -1)
        right = sides[1:, own] + sides[:-1, following]
        diagonal = matrix[1:, own, own] + matrix[:-1, following, following]
        solved = -_solve_chain(diagonal, matrix[1:, following, own], right)
        shift = np.einsum("sni,snj->ij", right, solved)
        whole = sides[:, :unknowns].sum(0) + shift[:-1]
        moves = np.concatenate([np.zeros((1, states, unknowns + 1)), solved])
        slopes = moves[..., :-1]
        gaps = gap[..., :unknowns] + gap[..., own] @ slopes[:-1] + gap[..., following] @ slopes[1:]
        slopes[0] = self.problem.slopes(log)[count:]
        gaps = gaps.reshape(-1, unknowns)
        return _Reduced(whole[:, -1], whole[:, :-1], -shift[-1, -1], moves[..., -1], slopes, gaps)


def _solve_chain(diagonal: np.ndarray, below: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve a positive definite system of blocks on the `diagonal`, and those just `below` them."""
    count, size, _ = diagonal.shape
    if not count:
        return right
    columns = np.concatenate([diagonal, below, np.zeros_like(below)], axis=1)
    across = np.arange(size)
    bands = columns[:, np.arange(2 * size)[:, None] + across, across].swapaxes(0, 1)
    bands = bands.reshape(2 * size, -1)[: count * size]
    factor = scipy.linalg.cholesky_banded(bands, lower=True, check_finite=False)
    flat = right.reshape(count * size, -1)
    solved = scipy.linalg.cho_solve_banded((factor, True), flat, check_finite=False)
    return solved.reshape(right.shape)


def _relax(chain: _Chain, weights: np.ndarray, ties: np.ndarray) -> tuple[_Chain, bool]:
    """The chain at its least cost with these weights, and whether it got there."""
    problem, radius, boldness = chain.problem, np.array([FIRST_RADIUS]), 1.0
    for _ in range(_ITERATIONS_A_TIE):
        logs = [chain.reduced(log, weights, ties) for log in range(len(chain.runs))]
        gradient, curvature, gain = (np.sum([log[part] for log in logs], 0) for part in range(3))
        if not np.isfinite(curvature).all():
            raise np.linalg.LinAlgError
        move = step(problem, chain.point[None], gradient[None], curvature[None], radius)
        gain *= boldness * (2 - boldness)
        cost = chain.cost(weights, ties)
        if move.hoped[0] + gain <= 100 * SETTLED * cost / problem.counts.sum():
            return chain, True
        change = (move.points[0] - chain.point) * problem.space.stretch(chain.point)
        nodes = [
            states + boldness * log.own + log.slopes @ change
            for states, log in zip(chain.nodes, logs, strict=True)
        ]
        trial = _Chain(problem, chain.length, move.points[0], nodes)
        achieved = (cost - trial.cost(weights, ties)) / abs(move.promised + gain)
        length = np.maximum(move.length, radius * (move.length == 0))
        radius = next_radius(radius, length, achieved)
        boldness = min(1.0, boldness * (4 if achieved[0] > 0.25 else 0.5))
        chain = trial if achieved[0] > 0 else chain
    return chain, False


def draw_together(
    problem: Problem, point: np.ndarray, length: int
) -> tuple[Solution, float] | None:
    """The fit from `point` in stretches of `length` samples, and how much an error grows in it."""
    nodes = [
        np.where(np.isnan(shown), start, shown)[experiment.edges(length)[:-1]]
        for experiment, shown, start in zip(
            problem.experiments, problem.shown, problem.guessed_starts, strict=True
        )
    ]
    chain = _Chain(problem, length, point, nodes)
    if not chain.arrived:
        return None
    weights = 1 / problem.noise(problem.variances * problem.counts)
    try:
        for tie in _TIES:
            information = chain.information(weights)
            chain, settled = _relax(chain, weights, tie * information)
            logs = [chain.reduced(k, weights, tie * information) for k in range(len(nodes))]
            used, weights = weights, 1 / problem.noise(chain.squares)
            closed = chain.tension(tie * chain.information(weights)) < _CLOSED
            if closed and np.allclose(used, weights, rtol=0.2, atol=0):
                break
    except np.linalg.LinAlgError:
        return None
    found = [
        Nodes(experiment.edges(length), states, log.slopes)
        for experiment, states, log in zip(problem.experiments, chain.nodes, logs, strict=True)
    ]
    gaps, misfits = np.vstack([log.gaps for log in logs]), problem.misfit(chain.squares[None])
    solution = Solution(problem, chain.point, chain.squares, settled, misfits, found, gaps)
    return solution, chain.growth(information)
