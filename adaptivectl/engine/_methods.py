"""One step of an integration method, for one trajectory, in plain JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Field = Callable[[Array, Array], Array]

_DENSE_DEGREE = 7
# Accuracy alone keeps step * eigenvalue far below this; stability holds it near 3.5.
_STIFF_STEP = 2.0


class Attempt(NamedTuple):
    """A step that error control has yet to accept."""

    y: Array
    error: Array
    rate: Array
    dense: Callable[[Any], Array]
    stiff: Array


class Method(Protocol):
    @property
    def error_order(self) -> int: ...

    def attempt(self, field: Field, t: Array, step: Array, y: Array, rate: Array) -> Attempt: ...


def combine(weights: Any, vectors: Sequence[Array], base: Any = 0.0, scale: Any = 1.0) -> Array:
    """base + scale * the weighted sum, as one chain of multiply-adds that skips constant zeros."""
    terms = [
        (scale * (w if isinstance(w, jax.Array) else float(w))) * vector
        for w, vector in zip(weights, vectors, strict=True)
        if isinstance(w, jax.Array) or w != 0
    ]
    return functools.reduce(jnp.add, terms, base)


class RungeKutta(eqx.Module):
    """An explicit Runge-Kutta pair, read from the tableau of a diffrax solver."""

    solver: diffrax.AbstractERK

    @property
    def error_order(self) -> int:
        return int(self.solver.error_order(diffrax.ODETerm(lambda t, y, args: y)))  # type: ignore[arg-type]

    def attempt(self, field: Field, t: Array, step: Array, y: Array, rate: Array) -> Attempt:
        tableau: Any = self.solver.tableau
        rates = [rate]
        for node, weights in zip(tableau.c, tableau.a_lower, strict=True):
            stage = combine(weights, rates, y, step)
            rates.append(field(t + float(node) * step, stage))
        if tableau.fsal:
            y1, rate1 = stage, rates[-1]
        else:
            y1 = combine(tableau.b_sol, rates, y, step)
            rate1 = field(t + step, y1)

        def dense(fraction: Any) -> Array:
            basis = _dense_weights(self.solver)
            weights = [_horner(row, fraction) for row in basis]
            return combine(weights, rates, y, step)

        # The last two stages of the default tableau share their time, so their difference
        # measures the fastest eigenvalue (Hairer and Wanner, Solving ODEs II, section IV.2).
        # Their gap comes from the rates, which are kept in any case.
        last, before = tableau.a_lower[-1], np.zeros(len(rates) - 1)
        before[:-1] = tableau.a_lower[-2] if len(rates) > 2 else 0
        gap = combine(last - before, rates[:-1])
        stiff = jnp.sum((rates[-1] - rates[-2]) ** 2) > _STIFF_STEP**2 * jnp.sum(gap**2)
        return Attempt(y1, combine(tableau.b_error, rates, scale=step), rate1, dense, stiff)


def _horner(coefficients: np.ndarray, x: Any) -> Any:
    return functools.reduce(lambda total, c: (total + float(c)) * x, coefficients[::-1], 0.0)


@functools.cache
def _dense_weights(solver: diffrax.AbstractERK) -> np.ndarray:
    """Each stage's weight in the solver's interpolant, as coefficients of f, f^2, ..."""
    tableau: Any = solver.tableau
    interpolant: Any = solver.interpolation_cls

    def weights(fraction: Array) -> Array:
        stages, end = jnp.eye(tableau.num_stages), jnp.asarray(tableau.b_sol)
        local = interpolant(t0=0.0, t1=1.0, y0=0 * end, y1=end, k=stages)
        return local.evaluate(fraction)

    fractions = np.linspace(0, 1, _DENSE_DEGREE + 1)[1:]
    with jax.core.eval_context(), jax.enable_x64(True):
        values = np.asarray(jax.jit(jax.vmap(weights))(fractions))
    for degree in range(1, _DENSE_DEGREE + 1):
        powers = fractions[:, None] ** np.arange(1, degree + 1)
        coefficients = np.linalg.lstsq(powers, values)[0]
        if np.allclose(powers @ coefficients, values, rtol=0, atol=1e-11):
            break
    return coefficients.T
