"""A damped pendulum under a steady torque, which either comes to rest or rotates."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import NonNegative, Plant, Real, check_shape


class DrivenPendulum(Plant):
    """angle'' = -damping angle' + torque + u - sin(angle), with the angle zero when hanging.

    It is the usual test of basin stability. With no input and a torque
    below 1, it has a stable rest at arcsin(torque).
    """

    damping: NonNegative = 0.1
    torque: Real = 0.5

    state_names = ("angle", "rate")
    input_names = ("u",)
    angles = ("angle",)
    units: ClassVar[Mapping[str, str]] = {"angle": "rad", "rate": "rad/s"}

    def __check_init__(self) -> None:
        for name in ("damping", "torque"):
            check_shape(f"DrivenPendulum's {name}", getattr(self, name), ())

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        return jnp.array([x[1], self.torque + u[0] - self.damping * x[1] - jnp.sin(x[0])])
