"""Finds the textbook function of an adaptive loop: z' P z plus the weights' squared errors.

Its rate is -z' Q z only if everything else cancels. That is a linear condition on P, on the
squares' factors and on the ideal weights, and it is solved exactly. Nothing here is trusted.
"""

import itertools
from fractions import Fraction
from typing import Any

import numpy as np
import scipy

from ...compiler.targets.intervals import Tape, Term, derivative, monomials, substituted
from ._exact import exact, null_space
from ._members import StartMap, spread
from ._model import Model

_MOST_UNKNOWNS = 200
_RESTARTS = 6
_BARRIER = 0.1


def classical(model: Model) -> tuple[Model, Term] | None:
    """The model with its ideal weights, which may depend on uncertain values, and the function."""
    assert model.rest is not None
    terms, count = model.terms, model.settling
    z, w = model.variables(model.resting[:count]), model.variables(model.free)
    pairs = list(itertools.combinations_with_replacement(range(count), 2))
    factors = [terms.one, *model.variables(model.uncertain)]
    basis = [z[i] * z[j] for i, j in pairs] + [x * x for x in w]
    basis += [x * factor for x in w for factor in factors]
    if len(basis) > _MOST_UNKNOWNS:
        return None
    rates = [model.rest.rates[k] for k in model.resting]
    rows: dict[tuple[Term, ...], np.ndarray] = {}
    for column, part in enumerate(basis):
        change = monomials(terms.dot((derivative(part, k) for k in model.resting), rates))
        if change is None:
            return None
        for product, value in change.items():
            rows.setdefault(product, exact(np.zeros(len(basis))))[column] = value
    nothing = exact(np.zeros(len(basis)))
    products = (tuple(sorted((z[i], z[j]), key=lambda x: x.index)) for i, j in pairs)
    falls = -np.array([rows.pop(product, nothing) for product in products])
    solutions = null_space(np.array([nothing, *rows.values()]))
    squares = slice(len(pairs), len(pairs) + len(w))
    if not len(solutions):
        return None

    sizes = _sizes(model)
    blocks = [
        _symmetric(solutions[:, : len(pairs)], count) * np.outer(sizes, sizes),
        _symmetric(solutions @ falls.T, count) * np.outer(sizes, sizes),
        solutions[:, squares].astype(float)[:, :, None] * np.eye(len(w)),
    ]
    if (mixture := _positive_mixture(blocks)) is None:
        return None
    rounded, values = solutions.astype(float), _at_starts(model, basis + factors)
    slopes = rounded[:, squares.stop :].reshape(len(rounded), len(w), -1) @ values[len(basis) :]
    mixture = _tightened(mixture, blocks, rounded @ values[: len(basis)], slopes)
    found = exact(mixture) @ solutions
    pulls = found[squares.stop :].reshape(len(w), -1) / found[squares, None]
    ideal = [terms.dot(row, factors) * Fraction(-1, 2) for row in pulls]
    function = terms.dot(found[: squares.stop], basis[: squares.stop])
    return model.with_ideal(ideal), function


def _at_starts(model: Model, parts: list[Term]) -> np.ndarray:
    """A row for each of `parts`, at some starts and uncertain values."""
    assert model.rest is not None
    varied = [*range(model.plant_states), *model.uncertain]
    points = np.tile(model.centre, (64, 1))
    points[:, varied] = spread(np.transpose([model.ranges[k] for k in varied]), len(points), 0)
    starts = {model.terms.variable(k): model.starts[k] - model.rest.place[k] for k in model.resting}
    return Tape(substituted(parts, starts), model.variables(range(len(model.names)))).at(points)


def _tightened(
    mixture: np.ndarray, blocks: list[np.ndarray], values: np.ndarray, slopes: np.ndarray
) -> np.ndarray:
    """A mixture that leaves the weights less room, and keeps the blocks positive definite.

    `values` are those of each solution at some starts, and `slopes` its terms that are linear in
    each weight. The last block holds the factors of the weights' squares.
    """
    factors = np.einsum("kii->ki", blocks[-1])

    def room(trial: np.ndarray) -> float:
        squares, pulls = trial @ factors, np.tensordot(trial, slopes, 1)
        level = (trial @ values + (1 / squares) @ pulls**2 / 4).max()
        return float(np.log(level / squares).mean())

    for _ in range(_RESTARTS):  # each in coordinates where the blocks are the identity
        roots = [np.linalg.inv(np.linalg.cholesky(np.tensordot(mixture, b, 1))) for b in blocks]
        scaled = [root @ block @ root.T for root, block in zip(roots, blocks, strict=True)]
        pulls = slopes / np.sqrt(np.exp(room(mixture))) / (mixture @ factors)[:, None]
        effects = np.hstack([each.reshape(len(mixture), -1) for each in (*scaled, pulls / 8)])
        axes = np.linalg.pinv(np.linalg.qr(effects.T, mode="r"))

        def cost(step: np.ndarray, at: Any = (mixture, axes, scaled)) -> float:
            trial = at[0] + at[1] @ step
            roots = np.concatenate([np.linalg.eigvalsh(np.tensordot(trial, b, 1)) for b in at[2]])
            if roots.min() <= 0.01 * roots.max():
                return np.inf
            return room(trial) - _BARRIER * float(np.log(roots / roots.mean()).mean())

        simplex = np.vstack([np.zeros(len(mixture)), 0.5 * np.eye(len(mixture))])
        options = {"initial_simplex": simplex, "adaptive": True, "maxfev": 500}
        with np.errstate(all="ignore"):
            found = scipy.optimize.minimize(cost, simplex[0], method="Nelder-Mead", options=options)
        mixture = mixture + axes @ found.x
    return mixture


def _sizes(model: Model) -> np.ndarray:
    """Each settling state's range or, with none, how far it starts from rest."""
    widths = np.ptp(model.box, axis=0)
    sizes = abs(StartMap.of(model).gain[: model.settling]) @ widths
    return np.where(sizes > 0, sizes, widths.max())


def _symmetric(coefficients: np.ndarray, size: int) -> np.ndarray:
    upper = np.zeros((len(coefficients), size, size))
    upper[:, *np.triu_indices(size)] = coefficients.astype(float)
    return np.asarray((upper + upper.mT) / 2)


def _positive_mixture(blocks: list[np.ndarray]) -> np.ndarray | None:
    """Factors that make the sum of each stack of matrices positive definite, with most to spare."""
    stack = np.array([scipy.linalg.block_diag(*each) for each in zip(*blocks, strict=True)])
    scales = np.ones(len(stack))
    for _ in range(8):  # so that no units matter
        norms = np.linalg.norm(stack, axis=(1, 2))
        norms = np.where(norms > 0, norms, 1)
        stack, scales = stack / norms[:, None, None], scales / norms
        sizes = np.sqrt(abs(np.einsum("kii->ki", stack)).max(axis=0))
        if not sizes.all():
            return None
        stack = stack / np.outer(sizes, sizes)

    def cost(mixture: np.ndarray, sharpness: float) -> tuple[float, np.ndarray]:
        values, vectors = np.linalg.eigh(np.tensordot(mixture, stack, 1))
        shares = scipy.special.softmax(-sharpness * values)
        slope = np.einsum("kij,ia,ja,a->k", stack, vectors, vectors, shares, optimize=True)
        penalty = (mixture @ mixture - 1) ** 2
        lowest = -scipy.special.logsumexp(-sharpness * values) / sharpness
        return penalty - lowest, 4 * (mixture @ mixture - 1) * mixture - slope

    mixture = np.einsum("kii->k", stack) + 1e-3
    mixture /= np.linalg.norm(mixture)
    for sharpness in (1e1, 1e2, 1e3, 1e4):
        mixture = scipy.optimize.minimize(cost, mixture, (sharpness,), jac=True).x
    is_positive = np.linalg.eigvalsh(np.tensordot(mixture, stack, 1))[0] > 1e-9
    return mixture * scales if is_positive else None
