"""Sliding-mode control on a linear surface."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._errors import InputError
from ..loop import (
    Action,
    Controller,
    NonNegative,
    Plant,
    Positive,
    Real,
    Waveform,
    check_shape,
    is_traced,
    rank,
)
from ._state_feedback import deviation, difference


class SlidingMode(Controller):
    """Equivalent control with a smoothed switch, for a plant x' = f(t, x) + g(t, x) u.

        s = surface @ x      u = -inverse(surface @ g) (surface @ f + gain tanh(s / layer))

    So s' = -gain tanh(s / layer) while the model is right and u is within `limit`. These are
    eq. 36 to 39 of "Asymptotic Stabilization of Chain Integrator Systems via Adaptive Neural
    Control". With a reference, x is measured from it. The signal "surface" is s.

    **Arguments:**

    - `model`: the nominal plant, which gives f and g. Its whole state must be measured.
    - `surface`: of shape (inputs, states).
    - `gain`, `layer`, `limit`: one number, or one for each input. A layer of zero gives the sign
      law.
    """

    model: Plant
    surface: Real
    gain: Positive
    layer: NonNegative
    limit: Positive | None = None

    def __check_init__(self) -> None:
        if not isinstance(self.model, Plant):
            raise InputError(f"SlidingMode's model is {self.model!r}. Give an instance of a Plant.")
        shape = len(self.model.input_names), len(self.model.state_names)
        surface = jnp.atleast_2d(self.surface)
        check_shape("SlidingMode's surface", surface, shape, why="(inputs, states)")
        for name in ("gain", "layer", "limit"):
            if getattr(self, name) is not None:
                check_shape(f"SlidingMode's {name}", getattr(self, name), (), shape[:1])
        start = jnp.asarray(self.model.default_start(), float)
        authority = surface @ self._affine_parts(jnp.zeros(()), start)[1]
        if not is_traced(authority) and rank(authority) < shape[0]:
            raise InputError(
                f"SlidingMode's surface is {self.surface.tolist()}, and the input does not steer "
                "it at the model's default start. Give weight to the states that the input drives."
            )

    def _affine_parts(self, t: Array, x: Array) -> tuple[Array, Array]:
        def rate(u: Array) -> Array:
            return jnp.atleast_1d(jnp.asarray(self.model.dynamics(t, x, u), float))

        idle = jnp.zeros_like(x, shape=len(self.model.input_names))
        return rate(idle), jax.jacfwd(rate)(idle)

    def law(self, t: Array, x: Array, state: None, r: Waveform) -> Action:
        surface = jnp.atleast_2d(self.surface)
        check_shape("What SlidingMode measures", x, surface.shape[1:], why="its model's state")
        s = surface @ deviation(t, x, r)
        smooth = jnp.tanh(s / jnp.where(self.layer > 0, self.layer, 1))
        sharp = jnp.sign(jnp.where(self.layer > 0, 1, s))  # so that a smooth law meets no surface
        switch = self.gain * jnp.where(self.layer > 0, smooth, sharp)
        f, g = self._affine_parts(t, x)
        drift, authority = surface @ difference(f, r.derivative(t)), surface @ g
        if authority.size == 1:  # a division compiles sooner than a factorisation
            u = -(drift + switch) / authority[0]
        else:
            u = -jnp.linalg.solve(authority, drift + switch)
        if self.limit is not None:
            u = jnp.clip(u, -self.limit, self.limit)
        return Action(u, signals={"surface": s})
