"""How far each state must move to matter, read from a loop's own equations."""

import numpy as np

from ...loop import Dynamics, state_scales
from ._rest import Equations

# Distances from about 1e-24 to 1e24 are tried, more coarsely in a large model.
_OCTAVES, _FEW_STATES, _COARSE = 80, 16, 8
_MOST_SIGN_CHANGES = 4


def lengths(equations: Equations) -> list[np.ndarray]:
    """For each state of the plant, the distances from the goal at which something happens.

    They are its declared scale; or else its start, and where a rate or a slope along it has
    changed by half or changed sign. A state that only enters linearly may have none.
    """
    plant, goal = equations.loop.plant, equations.goal
    centre, declared = equations.centre, np.asarray(state_scales(plant))
    start = np.abs(np.asarray(Dynamics.default_start(equations.loop)) - goal)
    found = []
    for k, name in enumerate(plant.state_names):
        if declared[k] or name in plant.angles:
            found.append(np.array([declared[k] or 1.0]))
        else:
            with np.errstate(all="ignore"):
                own = np.unique([start[k], *_features(equations, centre, k)])
            found.append(own[own > 1e-12 * abs(goal[k])])
    return found


def _features(equations: Equations, centre: np.ndarray, k: int) -> list[float]:
    stride = 1 if centre.size <= _FEW_STATES else _COARSE
    distances = np.exp2(np.arange(-_OCTAVES, _OCTAVES + 1, stride))
    found, count = [], len(equations.loop.plant.state_names)
    for side in (1, -1):
        points = centre + np.outer(np.append(0, side * distances), np.arange(centre.size) == k)
        local = equations.look(points)
        rates = np.where(local.is_zero(points), 0, local.value)
        # The determinant shows products of states, which no one slope along an axis does.
        sign, logarithm = np.linalg.slogdet(local.jacobian[:, :count, :count])
        volume = sign * np.exp(logarithm - logarithm[0])
        entries = np.column_stack([rates, local.jacobian.reshape(len(points), -1), volume])
        departed = np.abs(entries[1:] - entries[0]) > np.abs(entries[0]) / 2
        departed[:, : centre.size] &= rates[0] != 0
        first = departed.argmax(axis=0)  # what changes at once, or never, shows no length
        flips = np.sign(entries[2:]) * np.sign(entries[1:-1]) < 0
        flips = flips[:, flips.sum(axis=0) <= _MOST_SIGN_CHANGES].any(axis=1)
        found += [*distances[np.unique(first[first > 0])], *distances[1:][flips]]
    return found


def typical_sizes(equations: Equations, known: list[np.ndarray]) -> np.ndarray:
    """A size for every state of the loop, from the `known` lengths.

    A state with none gets the size at which it matches the other terms of an equation.
    """
    centre = equations.centre
    sizes = np.abs(centre)
    sizes[: len(known)] = [own[len(own) // 2] if own.size else 0 for own in known]
    while not sizes.all():
        _, slopes, terms = (part[0] for part in equations.look((centre + 0.7 * sizes)[None]))
        slopes = np.nan_to_num(np.abs(slopes), posinf=0)
        terms = terms + slopes @ sizes
        with np.errstate(all="ignore"):
            ratios = np.where(terms[:, None] > 0, terms[:, None] / slopes, np.inf).min(axis=0)
            paces = np.where(sizes > 0, terms / sizes, 0)
        found = np.where(ratios < np.inf, ratios, 0)
        if not found[sizes == 0].any() and paces.any():  # how far each goes while the rest move
            found = terms / paces.max()
        if not found[sizes == 0].any():  # nothing tells one size from another, so any will do
            found = np.arange(sizes.size) == sizes.argmin()
        sizes = np.where(sizes > 0, sizes, found)
    return sizes
