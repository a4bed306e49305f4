"""Finds the textbook function of an adaptive loop: z' P z plus the weights' squared errors.

Its rate is -z' Q z only if everything else cancels. That is a linear condition on P, on the
squares' factors and on the ideal weights, and it is solved exactly. Nothing here is trusted.
"""

import itertools
from fractions import Fraction

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special

from ...compiler.targets.intervals import Tape, Term, derivative, monomials, substituted
from ._exact import exact, null_space
from ._members import StartMap, spread
from ._model import Model

_MOST_UNKNOWNS = 200


def classical(model: Model) -> tuple[Model, Term] | None:
    """The model with its ideal weights, which may depend on uncertain parameters, and the function."""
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
    rounded = solutions.astype(float)
    mixture = _tightened(
        mixture,
        blocks,
        _at_starts(model, basis) @ rounded.T,
        rounded[:, squares.stop :: len(factors)],
    )
    found = exact(mixture) @ solutions
    pulls = found[squares.stop :].reshape(len(w), -1) / found[squares, None]
    ideal = [terms.dot(row, factors) * Fraction(-1, 2) for row in pulls]
    function = terms.dot(found[: squares.stop], basis[: squares.stop])
    return model.with_ideal(ideal), function


def _at_starts(model: Model, basis: list[Term]) -> np.ndarray:
    """Each of `basis` at some starts, with a row for each."""
    assert model.rest is not None
    points = np.tile(model.centre, (64, 1))
    points[:, : model.plant_states] = spread(*model.box, len(points), 0)
    offsets = {
        model.terms.variable(k): model.starts[k] - model.rest.place[k] for k in model.resting
    }
    tape = Tape(substituted(basis, offsets), model.variables(range(len(model.names))))
    return tape.at(points).T


def _tightened(
    mixture: np.ndarray, blocks: list[np.ndarray], at_starts: np.ndarray, pulls: np.ndarray
) -> np.ndarray:
    """A mixture that leaves the weights less room, and keeps the blocks positive definite."""
    roots = [np.linalg.inv(np.linalg.cholesky(np.tensordot(mixture, b, 1))) for b in blocks]
    blocks_there = [root @ block @ root.T for root, block in zip(roots, blocks, strict=True)]
    norms = sum(np.linalg.norm(block, axis=(1, 2)) for block in blocks_there)
    norms = norms + abs(pulls / np.diag(np.tensordot(mixture, blocks[-1], 1))).sum(axis=1) * (
        norms == 0
    )
    units = 1 / np.where(norms > 0, norms, np.inf)

    def cost(step: np.ndarray) -> float:
        trial = mixture + step * units
        values = np.concatenate(
            [np.linalg.eigvalsh(np.tensordot(trial, b, 1)) for b in blocks_there]
        )
        squares = np.diag(np.tensordot(trial, blocks[-1], 1))
        if values.min() <= 1e-6 * values.max():
            return np.inf
        level = (at_starts @ trial).max() + np.sum((trial @ pulls) ** 2 / squares) / 4
        return float(np.log(level / squares).mean() - 0.1 * np.log(values / values.mean()).mean())

    simplex = np.vstack([np.zeros(len(units)), 0.5 * np.eye(len(units))])
    options = {"initial_simplex": simplex, "adaptive": True, "maxfev": 4000}
    with np.errstate(all="ignore"):
        step = scipy.optimize.minimize(cost, simplex[0], method="Nelder-Mead", options=options).x
    return np.asarray(mixture + step * units)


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
