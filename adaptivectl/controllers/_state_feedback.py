"""Linear state feedback."""

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import Controller, Positive, Real, Waveform, check_shape


def deviation(x: Array, wanted: Array) -> Array:
    """The state, with the reference taken from its leading entries."""
    return jnp.concatenate([x[: wanted.size] - wanted[: x.size], x[wanted.size :]])


def control_error(outputs: Array, wanted: Array, count: int) -> Array:
    """r - y for the first `count` outputs. Those past the end of the reference are wanted zero."""
    return -deviation(outputs, wanted)[:count]


class StateFeedback(Controller):
    """u = -gain @ x, clipped to plus or minus `limit`. With a reference, x is measured from it.

    **Arguments:** `gain`, of shape (inputs, states); `limit`, one number or one for each input.
    """

    gain: Real
    limit: Positive | None = None

    def law(self, t: Array, x: Array, state: None, r: Waveform) -> Array:
        gain = jnp.atleast_2d(self.gain)
        check_shape("StateFeedback's gain", gain, (len(gain), x.size), why="(inputs, states)")
        u = -gain @ deviation(x, r(t))
        if self.limit is None:
            return u
        check_shape("StateFeedback's limit", self.limit, (), u.shape)
        return jnp.clip(u, -self.limit, self.limit)
