"""The fitted outputs at every sample, and how closely they fix each number."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.signal

from ...loop import short_way
from ._experiment import Experiment
from ._single import Nodes, Solution, nodes_along

# A number is undetermined if this much of it lies along directions that the data do not see.
_UNSEEN_SHARE = 1e-3
_LONGEST_MEMORY, _SAMPLES_A_LAG = 20, 10


class Trace(NamedTuple):
    """One log's fitted `outputs`, their `residuals`, their `slopes` by the values of the point,
    and its `start`.
    """

    outputs: np.ndarray
    residuals: np.ndarray
    slopes: np.ndarray
    start: np.ndarray


def traces(solution: Solution) -> list[Trace]:
    problem = solution.problem
    parameters = problem.space.values(solution.point)[: problem.parameter_count]
    found = solution.nodes or nodes_along(problem, solution.point)
    pairs = zip(problem.experiments, found, strict=True)
    return [_trace(experiment, parameters, nodes) for experiment, nodes in pairs]


def _trace(experiment: Experiment, parameters: np.ndarray, nodes: Nodes) -> Trace:
    """A run reports only its end, so each stretch is halved until every sample has been one."""
    count, (_, states, unknowns) = parameters.size, nodes.slopes.shape
    at = np.zeros((len(experiment.t), states))
    slopes = np.zeros((len(at), count + states, unknowns))
    slopes[:, :count, :count] = np.eye(count)
    outputs = np.zeros(experiment.outputs.shape)
    output_slopes = np.zeros((*outputs.shape, unknowns))

    def advance(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        runs = experiment.run(parameters, at[first], first, last)
        outputs[last] = np.where(runs.arrived[:, None], runs.seen, np.nan)
        output_slopes[last] = runs.seen_slopes @ slopes[first]
        return runs.end, runs.end_slopes @ slopes[first]

    known = nodes.edges
    at[known[:-1]], slopes[known[:-1], count:] = nodes.states, nodes.slopes
    while (wide := np.diff(known) > 1).any():
        first = known[:-1][wide]
        middle = (first + known[1:][wide]) // 2
        at[middle], slopes[middle, count:] = advance(first, middle)
        known = np.union1d(known, middle)
    start = advance(np.append(0, nodes.edges[1:] - 1), nodes.edges)[0][0]
    residuals = short_way(experiment.outputs - outputs, experiment.model.angles)
    return Trace(outputs, np.asarray(residuals), output_slopes, start)


class Spread(NamedTuple):
    """In the point's coordinates, and across the directions that the data see: the `covariance`,
    and what it would be if the residuals were `independent`. `unseen` counts the other directions,
    and any number with a part in those is not `determined`.
    """

    covariance: np.ndarray
    independent: np.ndarray
    determined: np.ndarray
    unseen: int
    freedom: int


def spread(solution: Solution, found: list[Trace]) -> Spread:
    problem = solution.problem
    stretch = problem.space.stretch(solution.point)
    deviations = np.sqrt(problem.noise(solution.squares))
    plain, coloured = [], []
    for trace in found:
        for output, deviation in enumerate(deviations):
            known = ~np.isnan(trace.residuals[:, output])
            plain.append(trace.slopes[known, output] * stretch / deviation)
            coloured.append(_coloured(plain[-1], trace.residuals[known, output] / deviation))
    jacobian = np.vstack(plain + ([] if solution.gaps is None else [solution.gaps * stretch]))

    lengths = np.linalg.norm(jacobian, axis=0)
    # A column that is zero but for the solver's error must not be scaled up to count.
    rtol = problem.model.accuracy.rtol
    felt = lengths * problem.space.reach(solution.point) > rtol
    per = np.divide(1, lengths, out=np.zeros_like(lengths), where=felt)
    _, singular, axes = np.linalg.svd(np.linalg.qr(jacobian * per, mode="r"))
    seen = singular > rtol * singular[0]
    root = per[:, None] * axes[seen].T / singular[seen]
    freedom = int(problem.counts.sum() - seen.sum())

    def covariance(rows: list[np.ndarray]) -> np.ndarray:
        moved = np.vstack(rows) @ root @ root.T
        return moved.T @ moved * (problem.counts.sum() / freedom)

    determined = np.linalg.norm(axes[~seen], axis=0) < _UNSEEN_SHARE
    return Spread(covariance(coloured), covariance(plain), determined, int((~seen).sum()), freedom)


def _coloured(slopes: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Rows whose products are those of `slopes` through the residuals' correlation.

    That is taken from the autoregression with the least Bayesian information criterion, which for
    white residuals has no terms.
    """
    count = len(residuals)
    lags = min(_LONGEST_MEMORY, count // _SAMPLES_A_LAG)
    sums = np.array([residuals[lag:] @ residuals[: count - lag] for lag in range(lags + 1)])
    if not sums[0] > 0:
        return slopes
    correlation, best = sums / sums[0], (0.0, np.zeros(0), 1.0)
    for order in range(1, lags + 1):
        terms = scipy.linalg.solve_toeplitz(correlation[:order], correlation[1 : order + 1])
        fresh = 1 - terms @ correlation[1 : order + 1]
        if fresh > 0 and (score := count * np.log(fresh) + order * np.log(count)) < best[0]:
            best = score, terms, fresh
    _, terms, fresh = best
    # The rows that follow stand for the noise from before the log began.
    padded = np.vstack([slopes[::-1], np.zeros_like(slopes)]) if terms.size else slopes
    return scipy.signal.lfilter([np.sqrt(fresh)], np.append(1, -terms), padded, axis=0)
