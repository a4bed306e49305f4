"""The points at which a continuous loop rests."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from .._errors import InputError
from ..loop import ClosedLoop, Dynamics, Plant
from ._linearise import Linearisation, linearised
from ._plan import as_starts
from ._rest import Equations, rests, settle

_GUESSES = 126
_MOST_STARTS = 100_000
_SAME = 1e-6


def equilibria(
    loop: ClosedLoop | Plant, starts: Any = None, *, t: float = 0.0
) -> list[Linearisation]:
    """The equilibria of a continuous loop that a search from `starts` finds, unstable ones too.

    A search can miss some. Those outside the plant's limits are left out, and angles that repeat
    are given once. Where the controller's state is free to rest anywhere, as adaptive weights
    are, there is one result for each state of the plant, and it is not `is_isolated`.

    **Arguments:**

    - `loop`: a closed loop, or a plant with its input at zero.
    - `starts`: first guesses, as for `sweep`. By default the target, the plant's default start,
      and points scattered about the target at distances from about 0.1 to 10.
    - `t`: the time at which everything that varies is held.

    **Returns:** the linearisation at each, with its `x`, `poles` and `stability`, nearest the
    target first.
    """
    equations = Equations.checked(loop, t)
    goal = equations.goal
    starts = as_starts(equations.loop, _guesses(equations) if starts is None else starts)
    if len(starts) > _MOST_STARTS:
        raise InputError(f"starts has {len(starts):,} points. Give at most {_MOST_STARTS:,}.")
    ends, at_rest = settle(equations, equations.states_at(starts))
    if not at_rest.any():
        return []
    points = _unwound(equations, ends[at_rest])
    places = np.arcsinh(points)  # so that large values are compared by their ratio
    whole, plant_only = KDTree(places), KDTree(places[:, : goal.size])
    found, is_known = [], np.zeros(len(points), bool)
    for row, point in enumerate(points):
        if not is_known[row]:
            found.append(linearised(equations, point))
            tree = whole if found[-1].is_isolated else plant_only
            is_known[tree.query_ball_point(tree.data[row], _SAME)] = True
    return sorted(found, key=lambda at: (round(np.linalg.norm(at.x - goal), 6), at.x.tolist()))


def _guesses(equations: Equations) -> np.ndarray:
    goal = equations.goal
    directions = np.random.default_rng(0).normal(size=(_GUESSES, goal.size))
    scattered = goal + directions * np.geomspace(0.1, 10, _GUESSES)[:, None]
    return np.vstack([goal, Dynamics.default_start(equations.loop), scattered])


def _unwound(equations: Equations, points: np.ndarray) -> np.ndarray:
    """The points with each angle within half a turn of the target, if the loop rests there too.

    It need not, since a law may not be periodic in the angle.
    """
    goal, plant = equations.goal, equations.loop.plant
    for column in np.flatnonzero(np.isin(plant.state_names, plant.angles)):
        turns = np.ceil((points[:, column] - goal[column]) / (2 * np.pi) - 0.5 - _SAME)
        unwound = points.copy()
        unwound[:, column] -= 2 * np.pi * turns
        points = np.where(rests(equations, unwound)[:, None], unwound, points)
    return points
