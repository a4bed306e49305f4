"""The rolling oscillation of a slender delta wing at a high angle of attack."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from ..adaptation import WingRockFeatures
from ..loop import Plant, Real, check_shape


class WingRock(Plant):
    """The usual benchmark for adaptation to a matched nonlinearity.

        roll' = rate
        rate' = u + weights . (1, roll, rate, |roll| rate, |rate| rate, roll^3)

    The roll angle does not wrap, since the moment is not periodic in it.
    """

    weights: Real = (0.8, 0.2314, 0.6918, -0.6245, 0.0095, 0.0214)

    state_names = ("roll", "rate")
    input_names = ("aileron",)
    units: ClassVar[Mapping[str, str]] = {"roll": "rad", "rate": "rad/s", "aileron": "rad/s²"}

    def __check_init__(self) -> None:
        check_shape("WingRock's weights", self.weights, (6,))

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        return jnp.stack([x[1], u[0] + self.weights @ WingRockFeatures()(x)])
