"""A first quadratic function, from the loop's linearisation."""

import numpy as np
import scipy

from ..._errors import InputError
from ...compiler.targets.intervals import Tape, Term
from ._members import StartMap, spread
from ._model import Model
from ._roles import jacobian

_MARGINAL = 1e-9


def _lyapunov(a: np.ndarray, q: np.ndarray) -> np.ndarray:
    """P, where a' P + P a = -q, whatever the units of the states."""
    balanced, (sizes, _) = scipy.linalg.matrix_balance(a, permute=False, separate=True)
    areas, pace = np.outer(sizes, sizes), abs(balanced).max()
    return np.asarray(
        scipy.linalg.solve_continuous_lyapunov(balanced.T / pace, -q * areas / pace) / areas
    )


def linear_part(model: Model) -> np.ndarray:
    return jacobian(model, model.centre)[np.ix_(model.resting, model.resting)]


def first_matrix(model: Model) -> np.ndarray:
    """Each state is weighed against its range or, with none, against how far the others move it."""
    a = linear_part(model)
    sizes = np.array([np.ptp(model.ranges.get(k, 0)) / 2 for k in model.resting])
    poles = np.linalg.eigvals(a) if np.isfinite(a).all() else np.zeros(1)
    worst, marginal = poles[poles.real.argmax()], _MARGINAL * abs(poles).max()
    if worst.real > marginal:
        raise InputError(
            f"The loop is unstable at rest, with a pole at {worst:.4g}, so there is no region to "
            "prove. " + ("Give learnt weights as `start`." if model.weights else "Check its gains.")
        )
    if worst.real >= -marginal:
        return np.diag(np.where(sizes > 0, sizes, sizes.max()) ** -2.0)
    _, offset, gain, _ = StartMap.of(model)
    known = sizes > 0
    kicks = np.where(known, sizes**2, gain**2 @ sizes[: model.plant_states] ** 2 + offset**2)
    motion = np.diag(_lyapunov(a.T, np.diag(kicks)))
    moved = np.sqrt(abs(motion) * np.mean(kicks[known] / motion[known]))
    reached = np.linalg.matrix_power((a != 0) | np.eye(len(a), dtype=bool), len(a)) @ (kicks > 0)
    sizes = np.where(known, sizes, np.where(reached & (moved > 0), moved, sizes.max()))
    matrix = _lyapunov(a * sizes / sizes[:, None], np.eye(len(a)))
    return np.asarray(matrix / np.diag(matrix).mean() / np.outer(sizes, sizes))


def quadratic(model: Model, matrix: np.ndarray) -> Term:
    """x' `matrix` x, to within rounding, as a sum of squares with short coefficients."""
    rows = np.linalg.cholesky(matrix[::-1, ::-1]).T[::-1, ::-1]
    rows = np.where(abs(rows) > 1e-12 * np.sqrt(np.diag(matrix)), rows, 0)
    sums = [model.terms.dot(row, model.variables(model.resting)) for row in rows]
    return model.terms.total(each * each for each in sums)


def covering_level(model: Model, matrix: np.ndarray) -> float:
    """A level at which x' `matrix` x takes in the whole box of starts, going by its corners."""
    low, high = model.box
    inside = spread((low, high), 4096, 0)
    points = np.tile(model.centre, (2 * len(inside), 1))
    points[:, : len(low)] = np.vstack([inside, np.where(inside > (low + high) / 2, high, low)])
    starts = Tape(
        [model.starts[k] for k in model.resting], model.variables(range(len(model.names)))
    )
    offsets = starts.at(points).T - np.array(model.centre)[model.resting]
    slack = np.array([np.ptp(model.rest_range(k)) for k in model.resting])
    size = np.sqrt(np.nanmax(np.sum(offsets @ matrix * offsets, axis=1)))
    return float(1.001 * (size + slack @ np.sqrt(np.diag(matrix))) ** 2)
