"""Two PD loops in cascade, each helped by a network, for a tilt that drives a position."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._errors import InputError
from ..adaptation import Modification, Network, RandomSigmoidNetwork, confined, modified_rate
from ..loop import (
    Action,
    Controller,
    NonNegative,
    Positive,
    Waveform,
    check_shape,
    is_traced,
    wrapped,
)

_STAGES = ("outer", "inner")
_NETWORK_INPUTS = 8


def _default_network() -> Network:
    """Ten units with the weights sin(1), sin(4), sin(9), ..., which need no random generator."""
    return RandomSigmoidNetwork(np.sin(np.arange(1, 91) ** 2).reshape(10, 1 + _NETWORK_INPUTS))


class TwoStageNeural(Controller):
    """The law of Burghardt and Hendzel, "Adaptive Neural Network Control of Underactuated System"
    (2012), for any plant whose one input turns an angle that in turn accelerates a position.

    The plant's outputs must be (position, angle, position's rate, angle's rate), and a positive
    input and a positive angle must each accelerate forwards. The reference is the position's.
    With q = (position, angle) and q_d = (reference, z1), each stage i has

        e = q_d - q      r = e' + slope e      v = q_d' + slope e      h = network(v, v', q, q')
        force_i = W_i . h + gain_i r_i         W_i' = learning_rate_i h r_i

    The input is the inner force. The outer one asks for the angle arcsin(force / `weight`), which
    a critically damped third-order filter turns into z1 and its two derivatives.

    Its state is "filter", "outer" and "inner", all zero at the start. Its signals are "pd" and
    "network", the two parts of each force, "wanted_angle" (z1) and "angle_error".

    **Arguments** (the defaults suit the default `BallAndBeam`):

    - `gain`, `slope`, `learning_rate`: pairs, outer then inner. Zero rates leave PD control.
    - `weight`: the nominal force on the position for each unit of sin(angle), m g for a ball.
    - `filter_frequency`: in radians a second.
    - `sine_limit`: the bound on the sine of the angle asked for, below 1. Learning goes on at it.
    - `network`: a map from 8 inputs to the features that both stages share.
    - `modifications`: applied to each stage's weights, with that stage's r as the error.
    """

    gain: Positive = (0.3, 3.0)
    slope: Positive = (0.8, 8.0)
    learning_rate: NonNegative = (0.001, 5.0)
    weight: Positive = 5 / 7 * 0.1329 * 9.81
    filter_frequency: Positive = 20.0
    sine_limit: Positive = 0.25
    network: Network = eqx.field(default_factory=_default_network)
    modifications: tuple[Modification, ...] = ()

    def __check_init__(self) -> None:
        for name in ("gain", "slope", "learning_rate"):
            why = "the outer stage's, then the inner's"
            check_shape(f"TwoStageNeural's {name}", getattr(self, name), (2,), why=why)
        for name in ("weight", "filter_frequency", "sine_limit"):
            check_shape(f"TwoStageNeural's {name}", getattr(self, name), ())
        if not is_traced(self.sine_limit) and float(self.sine_limit) >= 1:
            raise InputError(f"TwoStageNeural's sine_limit is {self.sine_limit}. Give one below 1.")
        if not callable(self.network):
            raise InputError(
                f"TwoStageNeural's network is a {type(self.network).__name__}. Give one such as "
                f"ac.adaptation.RandomSigmoidNetwork.seeded({_NETWORK_INPUTS}, 10)."
            )

    def initial_state(self, t: Array, x: Array, r: Waveform) -> dict[str, Array]:
        why = "a position, an angle, and their rates"
        check_shape("What TwoStageNeural measures", x, (4,), why=why)
        if not r.given:
            raise InputError("TwoStageNeural has no reference. Give the loop the wanted position.")
        check_shape("TwoStageNeural's reference", r(t), (1,), why="the position alone")
        weights = jnp.zeros_like(self.network(jnp.zeros(_NETWORK_INPUTS)))
        return {"filter": jnp.zeros(3), "outer": weights, "inner": weights}

    def law(self, t: Array, x: Array, state: dict[str, Array], r: Waveform) -> Action:
        z = state["filter"]
        wanted = [jnp.append(r.derivative(t, order), z[order]) for order in range(3)]
        error, error_rate = wrapped(wanted[0] - x[:2], r), wanted[1] - x[2:]
        surface = error_rate + self.slope * error
        v, v_rate = wanted[1] + self.slope * error, wanted[2] + self.slope * error_rate
        features = self.network(jnp.concatenate([v, v_rate, x]))

        pd = self.gain * surface
        learnt = jnp.array([jnp.sum(state[stage] * features) for stage in _STAGES])
        outer, inner = pd + learnt
        angle = jnp.arcsin(jnp.clip(outer / self.weight, -self.sine_limit, self.sine_limit))
        w = self.filter_frequency
        rate = {"filter": jnp.append(z[1:], w**3 * (angle - z[0]) - 3 * w**2 * z[1] - 3 * w * z[2])}
        for stage, gain, own in zip(_STAGES, self.learning_rate, surface, strict=True):
            rate[stage] = modified_rate(
                self.modifications,
                gain * own * features,
                weights=state[stage],
                error=own,
                features=features,
            )
        signals = {"pd": pd, "network": learnt, "wanted_angle": z[0], "angle_error": error[1]}
        return Action(inner, rate, signals)

    def next_state(
        self, t: Array, x: Array, state: dict[str, Array], r: Waveform, sample_time: Array
    ) -> dict[str, Array]:
        stepped = self.euler_step(t, x, state, r, sample_time)
        kept = {k: confined(self.modifications, stepped[k], weights=state[k]) for k in _STAGES}
        return {**stepped, **kept}
