"""Gradient learning with momentum."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import NonNegative, Part, Positive, check_shape
from ._modifications import Modification, confined, modified_rate


class Momentum(Part):
    """The heavy-ball law for weights W, with an error E for each row and features h.

        W' = Y      time_constant Y' = rate E h - Y

    Sampled every Ts, it is back-propagation's momentum rule, which central differences link to
    the law above. With T the time constant, the increment Ts Y keeps a share delta of the last:

        delta = (2 T - Ts) / (2 T + Ts)      Y <- (1 - delta) rate E h + delta Y      W <- W + Ts Y

    E is the wanted output minus the network's. `modifications` act on W' = Y, so that momentum
    cannot carry the weights past a projection. The state is {"weights": W, "weight_rates": Y}.
    """

    rate: NonNegative
    time_constant: Positive
    modifications: Sequence[Modification] = ()

    def __check_init__(self) -> None:
        check_shape("Momentum's rate", self.rate, ())
        check_shape("Momentum's time_constant", self.time_constant, ())

    def initial_state(self, shape: tuple[int, ...]) -> dict[str, Array]:
        """Weights of this shape, at zero and at rest."""
        return {"weights": jnp.zeros(shape), "weight_rates": jnp.zeros(shape)}

    def rates(self, state: dict[str, Array], error: Array, features: Array) -> dict[str, Array]:
        """The rate of the state. `features` is one vector, or one for each row of the weights."""
        velocity = state["weight_rates"]
        return {
            "weights": self._modified(velocity, state, error, features),
            "weight_rates": (self._push(error, features) - velocity) / self.time_constant,
        }

    def step(
        self, state: dict[str, Array], error: Array, features: Array, sample_time: Array
    ) -> dict[str, Array]:
        """The state one sample later."""
        kept = (2 * self.time_constant - sample_time) / (2 * self.time_constant + sample_time)
        velocity = (1 - kept) * self._push(error, features) + kept * state["weight_rates"]
        stepped = state["weights"] + sample_time * self._modified(velocity, state, error, features)
        weights = confined(self.modifications, stepped, weights=state["weights"])
        return {"weights": weights, "weight_rates": velocity}

    def _push(self, error: Array, features: Array) -> Array:
        return jnp.expand_dims(self.rate * error, -1) * features

    def _modified(
        self, velocity: Array, state: dict[str, Array], error: Array, features: Array
    ) -> Array:
        return modified_rate(
            self.modifications, velocity, weights=state["weights"], error=error, features=features
        )
