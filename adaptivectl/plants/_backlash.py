"""The play in a gear train, for use within a plant."""

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import Part, Positive


class Backlash(Part):
    """A light load that stands still until its driver has crossed a gap of this whole `width`.

    Keep the load's position as a state, whose rate is `backlash(driver, speed, load)`.
    """

    width: Positive

    def __call__(self, driver: Array, speed: Array, load: Array) -> Array:
        """The load's speed, from the `driver`'s position and `speed` and the `load`'s position."""
        lead, half = driver - load, self.width / 2
        pushed = jnp.where(lead >= half, jnp.maximum(speed, 0), 0)
        return pushed + jnp.where(lead <= -half, jnp.minimum(speed, 0), 0)
