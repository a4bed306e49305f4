"""Estimators of the unknown term d in one equation x' = (known) + d of a plant."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..loop import NonNegative, Part, Positive, Real, check_shape
from ._modifications import Modification, confined, modified_rate
from ._networks import Network, check_network


class Channel(NamedTuple):
    """What a law shows an estimator.

    **Attributes:** `x`, the states that d may depend on; `error`, the actual minus the wanted
    value z of what the law steers; `coupling`, the matrix G in z' = ... + G d; `effect`, the
    part of the known rate that is due to the equation's input.
    """

    x: Array
    error: Array
    coupling: Array
    effect: Array

    @property
    def sensitivity(self) -> Array:
        """G^T z: how much each entry of d adds to the rate of |z|^2 / 2."""
        return self.error @ self.coupling


class Estimator(Part):
    """An estimate of d, which the law subtracts. A subclass gives the three abstract methods."""

    @abc.abstractmethod
    def initial_state(self, channel: Channel) -> PyTree:
        """The state at the start: an array, or a dictionary of arrays."""

    @abc.abstractmethod
    def estimate(self, channel: Channel, state: PyTree) -> Array:
        """The estimate of d."""

    @abc.abstractmethod
    def learn(self, channel: Channel, state: PyTree, x_rate: Array) -> PyTree:
        """The rate of the state. `x_rate` is the law's best guess at the rate of `channel.x`."""

    def confine(self, stepped: PyTree, state: PyTree) -> PyTree:
        """The state one sample after `state`, given where a step of its rate put it."""
        return stepped


class _GradientEstimator(Estimator):
    """Weights that enter the estimate linearly, and follow the Lyapunov rule."""

    rate: NonNegative
    modifications: Sequence[Modification] = eqx.field(default=(), kw_only=True)

    def __check_init__(self) -> None:
        check_shape(f"{type(self).__name__}'s rate", self.rate, ())

    @abc.abstractmethod
    def features(self, channel: Channel) -> Array:
        """What the weights multiply."""

    def learn(self, channel: Channel, state: Array, x_rate: Array) -> Array:
        error = channel.sensitivity
        (push,) = jax.vjp(lambda weights: self.estimate(channel, weights), state)[1](error)
        features = self.features(channel)
        return modified_rate(
            self.modifications, self.rate * push, weights=state, error=error, features=features
        )

    def confine(self, stepped: Array, state: Array) -> Array:
        return confined(self.modifications, stepped, weights=state)


class BoundEstimator(_GradientEstimator):
    """Learns a bound D on the size of d, and opposes the error with a smoothed switch that tall.

        estimate = D tanh(G^T z / width)      D' = rate (G^T z) . tanh(G^T z / width)

    With no leakage among the `modifications`, D can only grow.
    """

    width: Positive = 0.01

    def initial_state(self, channel: Channel) -> Array:
        check_shape("BoundEstimator's width", self.width, (), channel.effect.shape)
        return jnp.zeros(())

    def features(self, channel: Channel) -> Array:
        return jnp.tanh(channel.sensitivity / self.width)

    def estimate(self, channel: Channel, state: Array) -> Array:
        return state * self.features(channel)


class EffectivenessEstimator(_GradientEstimator):
    """Learns the share F by which each entry of the input's effect b differs from the model's.

        estimate = F b      F' = rate b (G^T z)      entry by entry

    An actuator that has lost 30% has F = -0.3.
    """

    def initial_state(self, channel: Channel) -> Array:
        return jnp.zeros_like(channel.effect)

    def features(self, channel: Channel) -> Array:
        return channel.effect

    def estimate(self, channel: Channel, state: Array) -> Array:
        return state * channel.effect


class NetworkEstimator(_GradientEstimator):
    """Learns d as a function of x, with the features h of a `network`.

        estimate = W^T h(x)      W' = rate h (G^T z)^T

    W has a row for each feature, and a column for each entry of d.
    """

    network: Network

    def __check_init__(self) -> None:
        check_network("NetworkEstimator", self.network)

    def initial_state(self, channel: Channel) -> Array:
        return jnp.zeros((self.features(channel).size, channel.effect.size))

    def features(self, channel: Channel) -> Array:
        return self.network(channel.x)

    def estimate(self, channel: Channel, state: Array) -> Array:
        return self.features(channel) @ state


class ActorCritic(Estimator):
    """The actor and critic of "Finite-Time Adaptive Reinforcement Learning Control for a Class of
    Morphing Unmanned Aircraft with Mismatched Disturbances and Coupled Uncertainties".

    Both read the features h of `network`, whose rate is p. The critic learns the cost to go.

        estimate a = Wa^T h      Wa' = -actor_rate h (G^T (miss + critic_gain Wc . h))^T
        Wc' = -critic_rate (Wc . p + z . (cost_weight z)) p

    The actor's miss, G (a - d), cannot be measured. The paper puts G a in its place, as if d
    were zero. That actor sees the error only squared, and barely learns. Give an `error_gain`,
    and the miss is -error_gain z, which does teach it.

    `critic_gain` and `cost_weight` are one number, or one for each entry of z. The paper's
    leakage is a `SigmaModification` in `actor_modifications` and in `critic_modifications`.
    """

    network: Network
    actor_rate: NonNegative
    critic_rate: NonNegative
    error_gain: Positive | None = None
    critic_gain: Real = 1.0
    cost_weight: NonNegative = 1.0
    actor_modifications: Sequence[Modification] = ()
    critic_modifications: Sequence[Modification] = ()

    def __check_init__(self) -> None:
        check_network("ActorCritic", self.network)
        for name in ("actor_rate", "critic_rate", "error_gain"):
            if getattr(self, name) is not None:
                check_shape(f"ActorCritic's {name}", getattr(self, name), ())

    def initial_state(self, channel: Channel) -> dict[str, Array]:
        for name in ("critic_gain", "cost_weight"):
            check_shape(f"ActorCritic's {name}", getattr(self, name), (), channel.error.shape)
        count = self.network(channel.x).size
        return {"actor": jnp.zeros((count, channel.effect.size)), "critic": jnp.zeros(count)}

    def estimate(self, channel: Channel, state: dict[str, Array]) -> Array:
        return self.network(channel.x) @ state["actor"]

    def learn(self, channel: Channel, state: dict[str, Array], x_rate: Array) -> dict[str, Array]:
        features, feature_rates = jax.jvp(self.network, (channel.x,), (x_rate,))
        actor, critic = state["actor"], state["critic"]
        if self.error_gain is None:
            miss = channel.coupling @ (features @ actor)
        else:
            miss = -self.error_gain * channel.error
        actor_error = (miss + self.critic_gain * (critic @ features)) @ channel.coupling
        critic_error = critic @ feature_rates + jnp.sum(self.cost_weight * channel.error**2)
        return {
            "actor": modified_rate(
                self.actor_modifications,
                jnp.outer(features, -self.actor_rate * actor_error),
                weights=actor,
                error=actor_error,
                features=features,
            ),
            "critic": modified_rate(
                self.critic_modifications,
                -self.critic_rate * critic_error * feature_rates,
                weights=critic,
                error=critic_error,
                features=feature_rates,
            ),
        }

    def confine(self, stepped: dict[str, Array], state: dict[str, Array]) -> dict[str, Array]:
        own = {"actor": self.actor_modifications, "critic": self.critic_modifications}
        return {name: confined(own[name], stepped[name], weights=state[name]) for name in own}
