"""The regressor of the wing-rock benchmark."""

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import check_shape
from ._networks import Network


class WingRockFeatures(Network):
    """(1, roll, rate, |roll| rate, |rate| rate, roll^3): the terms of `plants.WingRock`."""

    def __call__(self, x: Array) -> Array:
        check_shape("WingRockFeatures' input", x, (2,), why="the roll angle and its rate")
        roll, rate = x
        return jnp.stack(
            [jnp.ones_like(roll), roll, rate, jnp.abs(roll) * rate, jnp.abs(rate) * rate, roll**3]
        )
