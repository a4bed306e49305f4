"""Second-order sliding-mode control, whose command has no jump."""

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import Action, Controller, Positive, Real, Waveform, check_shape
from ._state_feedback import deviation


class SuperTwisting(Controller):
    """Brings s and its rate to zero in a finite time, where s' is the command plus a disturbance.

        s = surface @ x      u = -gain sqrt(|s|) sign(s) + v      v' = -integral_gain sign(s)

    It stays there while the disturbance changes more slowly than `integral_gain`. With a
    reference, x is measured from it. The state "integral" is v, and the signal "surface" is s.

    **Arguments:** `surface`, of shape (inputs, outputs); `gain` and `integral_gain`, each one
    number or one for each input.
    """

    surface: Real
    gain: Positive
    integral_gain: Positive

    def __check_init__(self) -> None:
        for name in ("gain", "integral_gain"):
            label = f"{type(self).__name__}'s {name}"
            check_shape(label, getattr(self, name), (), self._zeros.shape)

    @property
    def _zeros(self) -> Array:
        return jnp.zeros_like(jnp.atleast_2d(self.surface)[:, 0])

    def initial_state(self, t: Array, x: Array, r: Waveform) -> dict[str, Array]:
        return {"integral": self._zeros}

    def law(self, t: Array, x: Array, state: dict[str, Array], r: Waveform) -> Action:
        return self._scaled(t, x, state["integral"], r, 1.0)

    def _scaled(self, t: Array, x: Array, integral: Array, r: Waveform, scale: Real) -> Action:
        surface = jnp.atleast_2d(self.surface)
        label = f"{type(self).__name__}'s surface"
        check_shape(label, surface, (len(surface), x.size), why="(inputs, outputs)")
        s = surface @ deviation(t, x, r)
        u = integral - self.gain * jnp.sqrt(scale) * jnp.sqrt(abs(s)) * jnp.sign(s)
        return Action(u, {"integral": -self.integral_gain * scale * jnp.sign(s)}, {"surface": s})


class AdaptiveSuperTwisting(SuperTwisting):
    """`SuperTwisting` for a disturbance whose bound is not known.

    The gains are multiplied by sqrt(c) and by c. The state "scale" is c, which starts at 1 and
    grows at `rate` while |s| is above `width`. Set that above the noise in s, or c never stops.
    """

    rate: Positive
    width: Positive

    def initial_state(self, t: Array, x: Array, r: Waveform) -> dict[str, Array]:
        return {"integral": self._zeros, "scale": self._zeros + 1}

    def law(self, t: Array, x: Array, state: dict[str, Array], r: Waveform) -> Action:
        action = self._scaled(t, x, state["integral"], r, state["scale"])
        growth = jnp.where(abs(action.signals["surface"]) > self.width, self.rate, 0)
        return action._replace(rate=action.rate | {"scale": growth})
