"""Linear state feedback."""

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import Controller, Positive, Real, Waveform, check_shape
from ..loop import wrapped as wrapped


def difference(x: Array, wanted: Array) -> Array:
    """`x`, with `wanted` taken from its leading entries."""
    return jnp.concatenate([x[: wanted.size] - wanted[: x.size], x[wanted.size :]])


def deviation(t: Array, x: Array, r: Waveform) -> Array:
    """The outputs, measured from the reference. Those past its end are wanted zero."""
    return wrapped(difference(x, r(t)), r)


class StateFeedback(Controller):
    """u = -gain @ x, clipped to plus or minus `limit`. With a reference, x is measured from it.

    **Arguments:** `gain`, of shape (inputs, states); `limit`, one number or one for each input.
    """

    gain: Real
    limit: Positive | None = None

    def law(self, t: Array, x: Array, state: None, r: Waveform) -> Array:
        gain = jnp.atleast_2d(self.gain)
        check_shape("StateFeedback's gain", gain, (len(gain), x.size), why="(inputs, states)")
        u = -gain @ deviation(t, x, r)
        if self.limit is None:
            return u
        check_shape("StateFeedback's limit", self.limit, (), u.shape)
        return jnp.clip(u, -self.limit, self.limit)
