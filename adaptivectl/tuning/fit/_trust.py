"""Gauss-Newton steps within a trust region and bounds, for many points at once."""

from typing import NamedTuple

import numpy as np

from ._problem import Problem

# In units of each number's own size.
FIRST_RADIUS, _LARGEST_RADIUS = 0.5, 2.0
# A direction with less than this share of the greatest curvature is rounding, and is left alone.
_LEAST_DAMPING = 1e-13
_DAMPINGS = 2.0 ** -np.arange(64)


class Step(NamedTuple):
    """The new `points`, the fall in cost that is `promised`, that which was `hoped` for before
    the bounds cut the step short, and its `length`.
    """

    points: np.ndarray
    promised: np.ndarray
    hoped: np.ndarray
    length: np.ndarray


def step(
    problem: Problem,
    points: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    radius: np.ndarray,
) -> Step:
    """For a cost that changes by 2 gradient . d + d . curvature . d, with d a change in values."""
    reach = problem.space.reach(points)
    held = np.where(gradient > 0, points <= problem.low, points >= problem.high)
    scale = np.where(held, 0, problem.space.stretch(points) * reach)
    gradient, curvature = gradient * scale, curvature * scale[:, None] * scale[:, :, None]
    curves, axes = np.linalg.eigh(curvature)
    slopes = np.vecmat(gradient, axes)
    curves = np.maximum(curves, 0) + _LEAST_DAMPING * curves[:, -1:] + np.finfo(float).tiny
    # The first of these dampings is sure to keep within the radius. The least that does is taken.
    dampings = (np.linalg.norm(slopes, axis=1) / radius)[:, None] * _DAMPINGS
    moves = -slopes[:, None] / (curves[:, None] + dampings[..., None])
    within = np.vecdot(moves, moves) <= radius[:, None] ** 2
    move = np.matvec(axes, moves[np.arange(len(points)), np.maximum(within.sum(1) - 1, 0)])
    moved = np.clip(points + np.where(held, 0, move) * reach, problem.low, problem.high)

    def fall(move: np.ndarray) -> np.ndarray:
        return -np.vecdot(move, 2 * gradient + np.matvec(curvature, move))

    return Step(moved, fall((moved - points) / reach), fall(move), np.linalg.norm(move, axis=1))


def next_radius(radius: np.ndarray, length: np.ndarray, achieved: np.ndarray) -> np.ndarray:
    """`achieved` is the share of the promised fall that came about, or NaN."""
    grown = np.where(achieved > 0.75, np.clip(2.5 * length, radius, _LARGEST_RADIUS), radius)
    return np.where(achieved > 0.25, grown, np.where(achieved > 0, 0.5, 0.25) * length)
