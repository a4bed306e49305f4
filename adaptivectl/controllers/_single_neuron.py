"""One neuron that learns to hold a sliding surface."""

import jax.numpy as jnp
from jaxtyping import Array

from ..adaptation import Modification, confined, modified_rate
from ..loop import Action, Controller, Positive, Waveform, check_shape
from ._state_feedback import deviation


class SingleNeuron(Controller):
    """The adaptive law of "Asymptotic Stabilization of Chain Integrator Systems via Adaptive
    Neural Control", for any plant with one input.

        X = (x, 1)      u = tanh(W . X)      s = sum(x / c) + u
        W' = -eta s (1 - u^2) X              W(0) = 0

    With a reference, x is measured from it. The signal "s" is the surface.

    **Arguments:** `c`, one number for each state; `eta`, the learning rate; `modifications` of the
    weight law, whose error is s.
    """

    c: Positive
    eta: Positive
    modifications: tuple[Modification, ...] = ()

    def __check_init__(self) -> None:
        check_shape("SingleNeuron's eta", self.eta, ())

    def initial_state(self, t: Array, x: Array, r: Waveform) -> Array:
        check_shape("SingleNeuron's c", self.c, x.shape, why="one number for each state")
        return jnp.zeros(x.size + 1)

    def law(self, t: Array, x: Array, state: Array, r: Waveform) -> Action:
        x = deviation(t, x, r)
        features = jnp.append(x, 1.0)
        u = jnp.tanh(jnp.sum(state * features))
        surface = jnp.sum(x * (1 / self.c)) + u
        rate = -self.eta * surface * (1 - u**2) * features
        rate = modified_rate(
            self.modifications, rate, weights=state, error=surface, features=features
        )
        return Action(u, rate, {"s": surface})

    def next_state(
        self, t: Array, x: Array, state: Array, r: Waveform, sample_time: Array
    ) -> Array:
        stepped = self.euler_step(t, x, state, r, sample_time)
        return confined(self.modifications, stepped, weights=state)
