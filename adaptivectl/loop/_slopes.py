"""A function's linear model at a point, with how far it can be trusted, in any units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..engine import term_sizes

_BATCH = 16  # one size, so that one compilation serves any number of points
# Shares of a number's size: the error that rounding may leave, and two distances to look from.
ROUNDING, _NEAR, _FAR = 1e-13, 2.0**-36, 2.0**-26
# The size given to a zero: below any in physics, with powers that do not underflow.
_SPECK = 1e-40


class Local(NamedTuple):
    """A function's `value` and `jacobian`, and the size of the `terms` that add up to the value."""

    value: Any
    jacobian: Any
    terms: Any

    @classmethod
    def of(cls, function: Callable[[Array], Array], z: Array) -> "Local":
        value, jacobian = function(z), jax.jacfwd(function)(z)
        jacobian = jnp.where(jnp.isfinite(value)[:, None], jacobian, jnp.nan)
        terms = jnp.column_stack([term_sizes(function, z), jacobian * z, value])
        return cls(value, jacobian, jnp.where(jnp.isfinite(terms), abs(terms), 0).sum(axis=1))

    def is_zero(self, z: np.ndarray, doubt: Any = 0.0) -> Any:
        """Whether rounding, or a change past the ninth digit of `z`, explains each value.

        A plain bound would depend on the units, and would take a flat tail for a zero.
        """
        slopes = np.nan_to_num(np.abs(self.jacobian), posinf=0)
        reach = np.einsum("...ij,...j->...i", slopes, 1e-9 * np.abs(z) + doubt)
        return np.abs(self.value) <= reach + ROUNDING * self.terms


Look = Callable[[np.ndarray], Local]


def in_batches(function: Callable[[np.ndarray], Any], rows: np.ndarray) -> Any:
    """What a compiled function of several rows gives for all of `rows`, as NumPy arrays."""
    padded = np.resize(rows, (max(1, -(-len(rows) // _BATCH)), _BATCH, rows.shape[1]))
    results = [function(batch) for batch in padded]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *results)


def beside(z: np.ndarray) -> np.ndarray:
    """Points as good as `z`, but off any place where autodiff divides zero by zero."""
    return z + _NEAR * np.where(z == 0, _SPECK, z) * _rays(z.shape[-1])[0]


class Slope(NamedTuple):
    """The Jacobian at a point, as the points around it show it.

    **Attributes:** `matrix`, which is the mean of the slopes around a kink, and NaN where they have
    no bound; `spread`, how far each entry may be off; `kinked`, which entries differ from side to
    side; `jumps`, which values do.
    """

    matrix: np.ndarray
    spread: np.ndarray
    kinked: np.ndarray
    jumps: np.ndarray

    @classmethod
    def at(cls, look: Look, z: np.ndarray, moving: Any = True, doubt: Any = 0.0) -> "Slope":
        """Only the `moving` entries of `z` are changed, each of which is known within `doubt`.

        Autodiff alone would give one side of a kink, whichever the spelling picks, and NaN for
        some functions that have a derivative, such as norm(v) v at zero.
        """
        with np.errstate(all="ignore"):
            _, exact, terms = (part[0] for part in look(z[None]))
            moving = moving | ~np.isfinite(exact).all()
            slope = _around(look, z, exact, moving * np.where(z == 0, _SPECK, np.abs(z)))
            # A speck that is added to a larger term is lost, and a kink behind that sum with it.
            felt = np.where(terms[:, None] > 0, terms[:, None] / np.abs(slope.matrix), np.inf)
            felt = np.fmin.reduce(felt, axis=0, initial=np.inf)
            felt = np.where(moving & (z == 0) & (felt < np.inf), felt, 0)
            if felt.any():
                slope = slope._replace(kinked=slope.kinked | _around(look, z, exact, felt).kinked)
            if np.any(doubt > _NEAR * np.abs(z)):
                changes = np.abs(look(z + doubt * _rays(z.size)).jacobian - slope.matrix)
                slope = slope._replace(spread=np.fmax(slope.spread, np.fmax.reduce(changes)))
        return slope


def _rays(size: int) -> np.ndarray:
    """Opposite pairs of directions, which lie along no axis."""
    random, shape = np.random.default_rng(0), (_BATCH // 2, size)
    half = random.uniform(0.3, 1, shape) * random.choice([-1, 1], shape)
    half[0] = np.abs(half[0])
    return np.vstack([half, -half])


def _range(samples: np.ndarray) -> np.ndarray:
    return np.asarray(np.fmax.reduce(samples) - np.fmin.reduce(samples))


def _around(look: Look, z: np.ndarray, exact: np.ndarray, sizes: np.ndarray) -> Slope:
    near, far = (look(z + share * sizes * _rays(z.size)) for share in (_NEAR, _FAR))
    close, distant, width = near.jacobian, far.jacobian, _range(near.jacobian)
    # On each side of a kink the slope holds still, where curvature and rounding change it.
    kinked = (width > 0) & (np.fmax.reduce(np.abs(close - distant)) <= 0.1 * width)
    sloping = np.abs(distant) > 0
    steepening = ((np.abs(close) > 1.5 * np.abs(distant)) == sloping).all(0) & (sloping.sum(0) > 3)
    fading = np.fmax.reduce(np.abs(close)) < 0.9 * np.fmax.reduce(np.abs(distant))
    limit = np.where(fading, 0, np.nansum(close, axis=0) / (~np.isnan(close)).sum(0))
    differs = kinked | ~np.isfinite(exact) | (np.abs(exact - limit) > 1e-6 * np.abs(limit) + width)
    matrix = np.where(steepening, np.nan, np.where(differs, limit, exact))
    gap = _range(near.value)
    jumps = (gap > 0.5 * _range(far.value)) & (gap > 10 * ROUNDING * np.fmax.reduce(near.terms))
    spread = np.nan_to_num(np.fmax.reduce(np.abs(close - matrix)))
    return Slope(matrix, spread, kinked | ~np.isfinite(matrix), jumps)
