"""An inverted pendulum on a cart, in normal form."""

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import Plant


class CartPendulum(Plant):
    """An inverted pendulum on a cart, as a chain of four integrators with a nonlinear term.

        z1' = z2      z2' = w1 + w1 w2^2 / (1 + w1^2)^(3/2)      w1' = w2      w2' = u

    It is eq. 34 of "Asymptotic Stabilization of Chain Integrator Systems via Adaptive Neural
    Control". The coordinates have no units: z1 stands for the cart's position and w1 for the
    pendulum's tilt. The default start is that paper's, (0.5, 0, 0.2, 0).
    """

    state_names = ("z1", "z2", "w1", "w2")
    input_names = ("u",)

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        _, z2, w1, w2 = x
        square = 1 + w1**2
        return jnp.array([z2, w1 + w1 * w2**2 / (square * jnp.sqrt(square)), w2, u[0]])

    def default_start(self) -> Array:
        return jnp.array([0.5, 0.0, 0.2, 0.0])
