"""Single shooting: each guess runs through each log from its start, and all descend together."""

from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...engine import Progress
from ._experiment import Runs
from ._problem import Problem
from ._trust import FIRST_RADIUS, next_radius, step

# In misfit: the point is then within a hundredth of a standard error of the minimum.
SETTLED = 1e-4
_MOST_ITERATIONS = 300
# A guess is dropped if this many times what it gained lately would not bring it to the lead.
_LATELY, _OUTLOOK = 5, 5.0
# A guess that is not in the lead may take this many times the leader's steps.
_PATIENCE = 20.0


class Nodes(NamedTuple):
    """The states from which a log's stretches start, at the samples `edges[:-1]`, with their
    derivatives by the values of the point.
    """

    edges: np.ndarray
    states: np.ndarray
    slopes: np.ndarray


class Solution(NamedTuple):
    """Multiple shooting also gives each log's `nodes`, and the derivatives of the weighted `gaps`
    between stretches as rows. `misfits` are those at which the guesses ended.
    """

    problem: Problem
    point: np.ndarray
    squares: np.ndarray
    settled: bool
    misfits: np.ndarray
    nodes: list[Nodes] | None = None
    gaps: np.ndarray | None = None

    @property
    def misfit(self) -> float:
        return float(self.problem.misfit(self.squares))


class Shots(NamedTuple):
    """As in `Runs`, but over all the logs, and by the values of each point. The `squares` of a
    guess that did not arrive are infinite. `pace` is its steps a sample.
    """

    squares: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    pace: np.ndarray


def shoot(
    problem: Problem,
    points: np.ndarray,
    patience: Any = np.inf,
    each: Callable[[int, np.ndarray, np.ndarray, Runs], None] = lambda *_: None,
) -> Shots:
    """`each` is told of every stretch: its log, its starts, their derivatives and its runs."""
    values, count = problem.space.values(points), problem.parameter_count
    shape = (len(points), problem.counts.size, points.shape[1], points.shape[1])
    squares, gradient, curvature = (np.zeros(shape[:axes]) for axes in (2, 3, 4))
    arrived, steps = np.ones(len(points), bool), np.zeros(len(points))
    for log, experiment in enumerate(problem.experiments):
        states = problem.starts(values)[:, log]
        slopes = np.tile(problem.slopes(log), (len(points), 1, 1))
        edges = experiment.edges()
        for first, last in pairwise(edges):
            allowed = np.where(arrived, patience, 0)
            runs = experiment.run(values[:, :count], states, first, last, allowed)
            each(log, states, slopes[:, count:].copy(), runs)
            squares += runs.squares
            gradient += runs.gradient @ slopes
            curvature += slopes.mT[:, None] @ runs.curvature @ slopes[:, None]
            arrived &= runs.arrived
            steps += runs.steps
            states, slopes[:, count:] = runs.end, runs.end_slopes @ slopes
    arrived &= np.isfinite(curvature.sum((1, 2, 3)))
    squares[~arrived] = np.inf
    return Shots(squares, gradient, curvature, steps / sum(e.last for e in problem.experiments))


def descend(
    problem: Problem, points: np.ndarray, progress: Progress | None = None
) -> Solution | None:
    """The best minimum that these guesses lead to, or None if the plant runs from none."""
    points, ranks = points.copy(), np.arange(len(points))
    shots = shoot(problem, points, np.where(ranks == 0, np.inf, _PATIENCE**2))
    misfits, radius = problem.misfit(shots.squares), np.full(len(points), FIRST_RADIUS)
    going = np.isfinite(misfits)
    if not going.any():
        return None
    misfits[~going] = np.inf
    history = deque([misfits.copy()], _LATELY + 1)
    for _ in range(_MOST_ITERATIONS):
        live, leader = np.flatnonzero(going), misfits.argmin()
        weights = 1 / problem.noise(shots.squares[live])
        gradient = np.vecmat(weights, shots.gradient[live])
        curvature = np.einsum("go,goij->gij", weights, shots.curvature[live])
        move = step(problem, points[live], gradient, curvature, radius[live])
        going[live] = move.hoped > SETTLED
        if len(history) > _LATELY:
            outlook = _OUTLOOK * np.maximum(history[0][live] - misfits[live], move.promised)
            going[live] &= outlook >= misfits[live] - misfits[leader]
        if not going.any():
            break
        kept = going[live]
        live, weights, move = live[kept], weights[kept], type(move)(*(v[kept] for v in move))
        patience = np.where(live == leader, np.inf, _PATIENCE * shots.pace[leader])
        trial = shoot(problem, move.points, patience)
        fall = np.vecdot(weights, shots.squares[live] - trial.squares)
        radius[live] = next_radius(radius[live], move.length, fall / abs(move.promised))
        better = fall > 0
        for old, new in zip((points, *shots), (move.points, *trial), strict=True):
            old[live[better]] = new[better]
        misfits[live] = problem.misfit(shots.squares[live])
        history.append(misfits.copy())
        if progress is not None:
            progress(int((~going).sum()), len(points))
    best = misfits.argmin()
    return Solution(problem, points[best], shots.squares[best], not going[best], misfits)


def nodes_along(problem: Problem, point: np.ndarray) -> list[Nodes]:
    """For each log, the states at the start of each page of one whole run."""
    found: list[list[Any]] = [[] for _ in problem.experiments]
    shoot(problem, point[None], each=lambda log, *run: found[log].append(run[:2]))
    return [
        Nodes(experiment.edges(), *map(np.concatenate, zip(*stretches, strict=True)))
        for experiment, stretches in zip(problem.experiments, found, strict=True)
    ]
