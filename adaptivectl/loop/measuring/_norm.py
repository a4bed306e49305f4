"""The size of a signal, in a form that can be differentiated."""

import jax.numpy as jnp
from jaxtyping import Array


def length(vector: Array) -> Array:
    """The Euclidean norm. At zero its derivative is zero, where the plain one's is NaN."""
    if jnp.size(vector) == 1:
        return jnp.sum(jnp.where(vector == 0, 0, jnp.abs(vector)))
    square = jnp.sum(vector**2)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
