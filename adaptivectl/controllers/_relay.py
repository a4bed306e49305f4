"""On-off control."""

import jax.numpy as jnp
from jaxtyping import Array

from ..loop import Action, Controller, Positive, Real, Reset, Waveform, check_shape
from ._state_feedback import deviation


class Relay(Controller):
    """A relay with hysteresis on the first output, as in a thermostat.

    The command becomes `high` when that output falls to `hysteresis` below the reference, and
    `low` when it rises to as far above. It starts `high` unless the output is above the
    reference. The state "on" is 1 while it is `high`, and otherwise 0.
    """

    high: Real
    low: Real
    hysteresis: Positive

    def __check_init__(self) -> None:
        check_shape("Relay's hysteresis", self.hysteresis, ())

    def initial_state(self, t: Array, x: Array, r: Waveform) -> dict[str, Array]:
        return {"on": jnp.where(deviation(t, x, r)[0] <= 0, 1.0, 0.0)}

    def law(self, t: Array, x: Array, state: dict[str, Array], r: Waveform) -> Action:
        on = state["on"]
        return Action(on * self.high + (1 - on) * self.low, {"on": 0.0})

    def resets(self, t: Array, x: Array, state: dict[str, Array], r: Waveform) -> list[Reset]:
        on = state["on"]
        return [Reset(self.hysteresis - (2 * on - 1) * deviation(t, x, r)[0], {"on": 1 - on})]
