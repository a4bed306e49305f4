"""Dry and viscous friction, for use within a plant."""

import jax.numpy as jnp
from jaxtyping import Array

from .._errors import InputError
from ..loop import NonNegative, Part, Positive


class Friction(Part):
    """`friction(speed)` is the force to subtract. At rest, it is whatever holds the body still.

        size = coulomb + (static - coulomb) exp(-(v / stribeck_speed)^2)
        friction(v) = size sign(v) + viscous v

    **Arguments:**

    - `coulomb`: the force while it slips.
    - `static`: the most that it holds at rest. By default, `coulomb`.
    - `stribeck_speed`: that over which the one fades to the other. By default it drops at once.
    - `viscous`: the force for each unit of speed.

    Each is one number, or one for each element of the speed.
    """

    coulomb: NonNegative
    static: NonNegative | None = None
    stribeck_speed: Positive | None = None
    viscous: NonNegative = 0

    def __check_init__(self) -> None:
        if self.stribeck_speed is not None and self.static is None:
            raise InputError("Friction's stribeck_speed is set, but static is not. Give both.")

    def __call__(self, speed: Array) -> Array:
        size = self.coulomb
        if self.static is not None and self.stribeck_speed is None:
            size = jnp.where(speed == 0, self.static, size)
        elif self.static is not None:
            size = size + (self.static - size) * jnp.exp(-((speed / self.stribeck_speed) ** 2))
        return size * jnp.sign(speed) + self.viscous * speed
