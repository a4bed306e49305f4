"""One step of an integration method, for one trajectory, in plain JAX."""

import functools
from collections.abc import Callable, Sequence
from operator import mul
from typing import Any, NamedTuple, Protocol

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._system import frozen
from ._curves import bezier_handles

Field = Callable[[Array, Array], Array]

_DENSE_DEGREE = 7
# Accuracy alone keeps step * eigenvalue far below this; stability holds it at 3.5 or more.
_STIFF_STEP = 2.0


class Attempt(NamedTuple):
    """A step that error control has yet to accept.

    `slopes` are those of `dense` at its two ends, and `response` gives the change in `y` for one
    in the rates. Stability held the step back if the first row of `stiffness` is the larger.
    """

    y: Array
    error: Array
    rate: Any
    dense: Callable[[Any], Array]
    slopes: tuple[Array, Array]
    response: Callable[[Array], Array]
    stiffness: Array | None

    def slope_at(self, fraction: Any) -> Array:
        """That of `dense`, exactly."""
        here = jnp.asarray(fraction, self.y.dtype)
        return jax.jvp(self.dense, (here,), (jnp.ones_like(here),))[1]


def slopes_of(dense: Callable[[Any], Array], y0: Array, y1: Array) -> tuple[Array, Array]:
    """The slopes at a step's ends, where its rates are unknown or, being stiff, mislead."""
    early, late = bezier_handles(y0, dense(1 / 3), dense(2 / 3), y1)
    return 3 * (early - y0), 3 * (y1 - late)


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


class RungeKutta(NamedTuple):
    """An explicit pair whose last stage is the new state, and so the first of the next step.

    The first stage has no entry in `nodes` and `stages`. `interpolant` has each stage's weight
    within a step, as coefficients of f, f^2, ...
    """

    nodes: Sequence[float]
    stages: Sequence[Any]
    error_weights: np.ndarray
    interpolant: np.ndarray
    error_order: int

    def attempt(self, field: Field, t: Array, step: Array, y: Array, rate: Array) -> Attempt:
        rates, stage = [rate], y
        for node, weights in zip(self.nodes, self.stages, strict=True):
            before, stage = stage, combine(weights, rates, y, step)
            rates.append(field(t + float(node) * step, stage))

        def dense(fraction: Any) -> Array:
            return combine([_horner(row, fraction) for row in self.interpolant], rates, y, step)

        # The last two stages of the default pairs share their time, so their difference measures
        # the fastest eigenvalue.
        stiffness = jnp.stack([step * (rates[-1] - rates[-2]), _STIFF_STEP * (stage - before)])
        error = combine(self.error_weights, rates, scale=step)
        slopes, response = (step * rate, step * rates[-1]), functools.partial(mul, frozen(step))
        return Attempt(stage, error, rates[-1], dense, slopes, response, stiffness)


@functools.cache
def from_diffrax(solver: diffrax.AbstractERK) -> RungeKutta:
    """The pair in a diffrax solver's own tableau."""
    tableau: Any = solver.tableau
    nodes, stages, errors = tableau.c, tableau.a_lower, tableau.b_error
    interpolant = _dense_weights(solver)
    if not tableau.fsal:
        nodes, stages, errors = (*nodes, 1), (*stages, tableau.b_sol), np.append(errors, 0)
        interpolant = np.pad(interpolant, ((0, 1), (0, 0)))
    order = solver.error_order(diffrax.ODETerm(lambda t, y, args: y))
    return RungeKutta(nodes, stages, errors, interpolant, int(order))  # type: ignore[arg-type]


def _horner(coefficients: np.ndarray, x: Any) -> Any:
    return functools.reduce(lambda total, c: (total + float(c)) * x, coefficients[::-1], 0.0)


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
