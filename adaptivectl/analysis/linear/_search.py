"""The search for the zeros of a loop's vector field."""

import numpy as np

from ...loop import beside
from ._rest import Equations

_ITERATIONS = 200
_PATIENCE = 20  # iterations in which the squared residual must halve
_CHUNK = 128
# A search only nears a state of zero. Those below these shares of their size are tried at zero.
_NEGLIGIBLE = (1e-12, 1e-15, 1e-20, 1e-30, 0, 1e-9, 1e-6, 1e-3)
_BISECTIONS = 24


def settle(equations: Equations, z: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where a search for an equilibrium ends from each row of `z`, and whether it found one.

    The `sizes` of the states steer the search. Whether a point rests does not depend on them.
    """
    z, at_rest = z.copy(), np.zeros(len(z), bool)
    centre = equations.centre
    # The second pass takes its units anew, which a multiple root needs as its slope fades.
    for _ in range(2):
        rows = np.flatnonzero(~at_rest)
        for first in range(0, len(rows), _CHUNK):
            chunk = rows[first : first + _CHUNK]
            with np.errstate(all="ignore"):
                z[chunk] = _descend(equations, z[chunk], sizes + np.abs(z[chunk] - centre))
                for share in _NEGLIGIBLE:
                    tried = np.where(np.abs(z[chunk]) <= share * sizes, 0, z[chunk])
                    found = equations.rests(tried)
                    z[chunk[found]], at_rest[chunk[found]] = tried[found], True
                    if not (chunk := chunk[~found]).size:
                        break
    return z, at_rest


def _descend(equations: Equations, z: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Levenberg-Marquardt, damped by the squared residual.

    An adaptive loop's equilibria form a continuum, so its Jacobian is singular at each. This
    damping still converges fast there, and hardly moves the weights that the equations leave free.
    """

    def scaled(points: np.ndarray, sizes: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, ...]:
        rate, jacobian, terms = equations.look(points)
        singular = np.isnan(jacobian).any(axis=(1, 2)) & np.isfinite(rate).all(axis=1)
        if singular.any():
            jacobian[singular] = equations.look(beside(points[singular])).jacobian
        jacobian = np.nan_to_num(jacobian, posinf=0, neginf=0) * sizes[:, None]
        done = np.abs(rate) <= 1e-16 * terms + 1e-20 * np.abs(jacobian).sum(axis=2)
        return rate / units, jacobian / units[..., None], done.all(axis=1)

    rate, jacobian, done = scaled(z, sizes, sizes)
    # Each equation in its own units, since a fast filter's dwarf a slow weight's.
    paces = np.hypot(np.linalg.norm(jacobian, axis=2), rate)
    paces = np.where(paces > 0, paces, paces.max(axis=1, keepdims=True))
    rate, jacobian, units = rate / paces, jacobian / paces[..., None], paces * sizes
    square = np.sum(rate**2, axis=1)
    caution, earlier = np.ones(len(z)), square.copy()
    active = np.flatnonzero((square > 0) & ~done)
    for iteration in range(1, _ITERATIONS):
        if not active.size:
            break
        step = _step(rate[active], jacobian[active], (caution * square)[active])
        trial = z[active] + sizes[active] * step
        new_rate, new_jacobian, done = scaled(trial, sizes[active], units[active])
        better = np.sum(new_rate**2, axis=1) < square[active]
        moved = active[better]
        z[moved], rate[moved] = trial[better], new_rate[better]
        jacobian[moved], square[moved] = new_jacobian[better], np.sum(rate[moved] ** 2, axis=1)
        caution[active] *= np.where(better, 0.25, 8)
        active = active[~(done & better)]
        if iteration % _PATIENCE == 0:
            active, earlier = active[square[active] < earlier[active] / 2], square.copy()
    return z


def _step(rate: np.ndarray, jacobian: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """The steps that minimise |rate + jacobian step|^2 + damping |step|^2."""
    # A state that the loop cannot move, such as a weight with no learning rate, stays put.
    movable = jacobian.any(axis=2) | (rate != 0)
    size = rate.shape[1]
    brake = np.maximum(np.sqrt(damping), 1e-12)[:, None, None] * np.eye(size, size + 1)
    stacked = np.concatenate([np.dstack([jacobian * movable[:, None], -rate]), brake], axis=1)
    triangle = np.linalg.qr(stacked, mode="r")[:, :size]
    return np.linalg.solve(triangle[..., :size], triangle[..., size:])[..., 0] * movable


def only_rounds_to_rest(equations: Equations, z: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which resting rows of `z` lie in a tail of the rates that floating point has flattened.

    Such a point has resting neighbours along a state, as one in a dead zone has. But where a dead
    zone ends the rates rise at once, and where a tail does they are still next to nothing.
    """
    flattened = np.zeros(len(z), bool)
    with np.errstate(all="ignore"):
        for k in range(equations.goal.size):
            reach = (sizes[k] + np.abs(z[:, k, None])) / 64
            flat = _along(equations, z, k, z[:, k, None] + reach * [1, -1])[1].any(axis=1)
            if (flat := flat & ~flattened).any():
                flattened[flat] = _ends_in_a_tail(equations, z[flat], k, sizes[k])
    return flattened


def _along(
    equations: Equations, z: np.ndarray, k: int, places: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The size of each rate with state `k` of each row at each of its `places`, and whether the
    loop rests there. Where the model gives NaN, nothing moves.
    """
    points = np.where(np.arange(z.shape[1]) == k, places[..., None], z[:, None])
    flat = points.reshape(-1, z.shape[1])
    local = equations.look(flat)
    rates = np.where(local.is_zero(flat), 0, np.nan_to_num(np.abs(local.value), posinf=0))
    return rates.reshape(points.shape), ~rates.any(axis=1).reshape(places.shape)


def _ends_in_a_tail(equations: Equations, z: np.ndarray, k: int, size: float) -> np.ndarray:
    inside, goal = z[:, k, None], equations.goal[k]
    ladder = np.outer([1, -1], np.exp2(np.arange(-2, 6))).ravel()
    places = np.hstack(
        [inside + (size + abs(inside)) * ladder / 16, 0 * inside + goal + size * ladder]
    )
    distances = np.where(_along(equations, z, k, places)[1], np.inf, np.abs(places - inside))
    ends = distances.min(axis=1) < np.inf
    outside = np.take_along_axis(places, distances.argmin(axis=1)[:, None], axis=1)[ends]
    z, inside = z[ends], inside[ends]
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        rests = _along(equations, z, k, middle)[1]
        inside, outside = np.where(rests, middle, inside), np.where(rests, outside, middle)
    outwards = np.sign(outside - inside) * (size + np.abs(outside - goal))
    rates = _along(equations, z, k, outside + outwards * np.geomspace(0.01, 2, 16))[0]
    ends[ends] = (rates[:, 0] <= 1e-10 * rates.max(axis=1)).all(axis=1) & rates.any(axis=(1, 2))
    return np.asarray(ends)
