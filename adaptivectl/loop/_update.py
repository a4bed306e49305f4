"""One sample's step of a state that is written as a rate.

Forward Euler makes a stable filter unstable once the sample is twice its time constant, and an
undamped one at any sample time. So wherever the rate's slope in the state is constant, the step
is exact for a held input: z + h phi(h A) z', where phi(X) = (exp(X) - 1) / X.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..compiler import coupling, sparse
from ..engine import frozen

# Enough for nine digits of any mode that a sample resolves. A faster one is still damped.
_DOUBLINGS = 12

Rate = Callable[[Array, PyTree, PyTree], Array]


def mean_rate(rate: Rate, state: Array, inputs: PyTree, parameters: PyTree, period: Array) -> Array:
    """The mean of `rate(state, inputs, parameters)` over a `period`, with the inputs held."""
    result = rate(state, inputs, parameters)
    found = coupling(rate, state, inputs, parameters)
    if not found.steady.any():
        return result
    point, inputs = frozen((state, inputs))
    groups = _apart(found.steady, found.sloped)
    seeds = np.equal.outer(np.arange(groups.max() + 1), groups).astype(state.dtype)
    # With sparse seeds, native code sees that these slopes hold still, and finds them once.
    slopes = jax.vmap(lambda d: jax.jvp(lambda z: rate(z, inputs, parameters), (point,), (d,))[1])(
        sparse(jnp.asarray(seeds))
    )
    for members in _blocks(found.steady):
        rows = members[:, :, None]
        block = jnp.where(
            found.steady[rows, members[:, None]], slopes[groups[members][:, None], rows], 0
        )
        shares = jax.vmap(mean_growth)(period * jnp.where(jnp.isfinite(block), block, 0))
        result = result.at[members].set(jnp.einsum("bij,bj->bi", shares, result[members]))
    return result


@jax.jit
def mean_growth(matrix: Array) -> Array:
    """The mean of exp(s matrix) for s from 0 to 1. No norm is taken, so units do not matter."""
    if len(matrix) == 1:
        small = abs(matrix) < jnp.finfo(matrix.dtype).eps ** 0.4
        series = 1 + matrix * (1 / 2 + matrix / 6)
        return jnp.where(small, series, jnp.expm1(matrix) / jnp.where(small, 1, matrix))
    part, one = matrix * 2.0**-_DOUBLINGS, jnp.eye(len(matrix), dtype=matrix.dtype)
    mean = jnp.linalg.solve(one - part / 2 + part @ part / 12, one)  # Pade's, which is A-stable

    def double(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        mean, change = pair
        return (mean + mean @ change / 2, 2 * change + change @ change), None

    return jax.lax.scan(double, (mean, part @ mean), length=_DOUBLINGS)[0][0]


def _apart(wanted: np.ndarray, present: np.ndarray) -> np.ndarray:
    """A group for each column, or -1, such that one derivative finds a group's `wanted` entries."""
    clash = wanted.T.astype(float) @ present > 0
    groups = np.full(len(clash), -1)
    for column in np.flatnonzero(wanted.any(axis=0)):
        taken = groups[clash[column] | clash[:, column]]
        groups[column] = np.setdiff1d(np.arange(len(groups)), taken)[0]
    return groups


def _blocks(links: np.ndarray) -> list[np.ndarray]:
    """The sets of states that are linked, as an array with a row for each set of one size."""
    sets: list[set[int]] = []
    for pair in np.argwhere(links).tolist():
        joined = functools.reduce(set.union, (s for s in sets if s & {*pair}), {*pair})
        sets = [*(s for s in sets if not s & joined), joined]
    sizes = sorted({len(each) for each in sets})
    return [np.array([sorted(s) for s in sets if len(s) == size]) for size in sizes]
