"""The points at which a loop rests."""

import itertools
from typing import Any

import numpy as np

from ..._errors import InputError
from ...loop import ClosedLoop, Dynamics, Plant, short_way
from ...runs._plan import as_starts
from ._linearise import Linearisation, linearised
from ._rest import Equations
from ._search import only_rounds_to_rest, settle
from ._sizes import lengths, typical_sizes

_GUESSES = 126
_MOST_STARTS = 100_000
_SAME = 1e-6


def equilibria(
    loop: ClosedLoop | Plant, starts: Any = None, *, t: float = 0.0
) -> list[Linearisation]:
    """The equilibria of a loop that a search from `starts` finds, unstable ones too.

    A search can miss some. Those outside the plant's limits are left out, and angles that repeat
    are given once. Where the controller's state is free to rest anywhere, as adaptive weights
    are, there is one result for each state of the plant, and it is not `is_isolated`.

    **Arguments:**

    - `loop`: a closed loop, or a plant with its input at zero.
    - `starts`: first guesses, as for `sweep`. By default the target, the plant's default start,
      and points scattered about the target at distances that the plant's `scales` or the loop's
      own equations suggest.
    - `t`: the time at which everything that varies is held.

    **Returns:** the linearisation at each, with its `x`, `poles` and `stability`, nearest the
    target first.
    """
    equations = Equations.checked(loop, t, any_timing=True)
    goal, known = equations.goal, lengths(equations)
    sizes = typical_sizes(equations, known)
    starts = _guesses(equations, known, sizes) if starts is None else starts
    starts = as_starts(equations.loop, starts)
    if len(starts) > _MOST_STARTS:
        raise InputError(f"starts has {len(starts):,} points. Give at most {_MOST_STARTS:,}.")
    ends, at_rest = settle(equations, equations.states_at(starts), sizes)
    found = _distinct(equations, _unwound(equations, ends[at_rest]), sizes)
    points = np.reshape([list(at.point.values()) for at in found], (-1, sizes.size))
    found = list(itertools.compress(found, ~only_rounds_to_rest(equations, points, sizes)))

    def order(at: Linearisation) -> tuple[float, list[float]]:
        return float(f"{np.linalg.norm((at.x - goal) / sizes[: goal.size]):.6g}"), at.x.tolist()

    return sorted(found, key=order)


def _guesses(equations: Equations, known: list[np.ndarray], sizes: np.ndarray) -> np.ndarray:
    goal, random = equations.goal, np.random.default_rng(0)
    offsets = random.normal(size=(_GUESSES, goal.size)) * np.geomspace(0.1, 10, _GUESSES)[:, None]
    for k, own in enumerate(known):
        offsets[:, k] *= random.choice(own, _GUESSES) if own.size else sizes[k]
    return np.vstack([goal, Dynamics.default_start(equations.loop), goal + offsets])


def _distinct(equations: Equations, points: np.ndarray, sizes: np.ndarray) -> list[Linearisation]:
    """One model for each set of points that the equations cannot tell apart."""
    found: list[Linearisation] = []
    kept, left, plant = points[:0], points, equations.loop.plant
    # A law's copy of an angle, such as a filter's, repeats each turn too.
    turning = (np.arange(sizes.size) >= len(plant.state_names)) & bool(plant.angles)
    while len(left):
        point = left[0]
        model, doubt = linearised(equations, point)
        reach = 1e-9 * np.abs(point) + 1e-12 * sizes + 2 * doubt
        if not model.is_isolated:
            reach += _SAME * (np.abs(point) + sizes)
            reach[model.x.size :] = np.inf
        if not (np.abs(short_way(kept - point, turning)) <= reach).all(axis=1).any():
            found, kept = [*found, model], np.vstack([kept, point])
        left = left[(np.abs(short_way(left - point, turning)) > reach).any(axis=1)]
    return found


def _unwound(equations: Equations, points: np.ndarray) -> np.ndarray:
    """The points with each angle within half a turn of the target, if the loop rests there too.

    It need not, since a law may not be periodic in the angle.
    """
    goal, plant = equations.goal, equations.loop.plant
    for column in np.flatnonzero(np.isin(plant.state_names, plant.angles)):
        turns = np.ceil((points[:, column] - goal[column]) / (2 * np.pi) - 0.5 - _SAME)
        unwound = points.copy()
        unwound[:, column] -= 2 * np.pi * turns
        points = np.where(equations.rests(unwound)[:, None], unwound, points)
    return points
