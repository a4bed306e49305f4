"""A chain of integrators."""

import jax.numpy as jnp
from jaxtyping import Array

from .._errors import whole_number
from ..loop import Plant


class IntegratorChain(Plant):
    """x1' = x2, ..., xn' = u, where n is `order`."""

    order: int = 3

    input_names = ("u",)

    def __post_init__(self) -> None:
        self.order = whole_number("IntegratorChain's order", self.order)

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(f"x{position + 1}" for position in range(self.order))

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        return jnp.concatenate([x[1:], u])
