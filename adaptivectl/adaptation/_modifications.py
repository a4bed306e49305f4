"""Changes to a weight law that keep it safe under noise, disturbances and model error."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError
from ..loop import NonNegative, Part, Positive, Real, check_shape, continuous, is_traced, length


class Learning(NamedTuple):
    """What a modification sees of a law: one array of `weights`, the `error` that drives them,
    the `features` that they multiply, and the learning rate `gain`.
    """

    weights: Array
    error: Array
    features: Array
    gain: Any


class Modification(Part):
    """A change to the rate of a law's weights. A subclass gives `apply`.

    Modifications act in the order of their `stage`, however they are listed, so that none undoes
    another: normalisation, leakage and your own, the dead zone, and projection last.
    """

    stage: ClassVar[int] = 1

    @abc.abstractmethod
    def apply(self, rate: Array, learning: Learning) -> Array:
        """The modified rate."""

    def confine(self, stepped: Array, weights: Array) -> Array:
        """The weights one sample after `weights`, given where a step of the rate put them."""
        return stepped

    def _fitting(self, name: str, weights: Array) -> Array:
        """A field that is one number, or one for each weight."""
        value = getattr(self, name)
        shapes = dict.fromkeys([(), weights.shape, jnp.squeeze(weights).shape])
        label = f"{type(self).__name__}'s {name}"
        check_shape(label, value, *shapes, why="one number, or one for each weight")
        return value.reshape(weights.shape) if value.ndim else value


class Normalisation(Modification):
    """W' = rate / (1 + strength |features|^2), so that large signals do not speed learning up."""

    strength: NonNegative = 1.0

    stage = 0

    def apply(self, rate: Array, learning: Learning) -> Array:
        check_shape("Normalisation's strength", self.strength, ())
        return rate / (1 + self.strength * jnp.sum(learning.features**2))


class SigmaModification(Modification):
    """Leakage: W' = rate - sigma (W - centre).

    `sigma` is in 1/s, and the learning rate does not multiply it. The weights stay bounded, but
    an error remains unless `centre` is their ideal value.
    """

    sigma: NonNegative
    centre: Real = 0.0

    def apply(self, rate: Array, learning: Learning) -> Array:
        weights = learning.weights
        return rate - self._fitting("sigma", weights) * (weights - self._fitting("centre", weights))


class EModification(Modification):
    """W' = rate - kappa |error| (W - centre).

    The leakage fades with the error. The learning rate does not multiply `kappa`.
    """

    kappa: NonNegative
    centre: Real = 0.0

    def apply(self, rate: Array, learning: Learning) -> Array:
        weights = learning.weights
        leak = self._fitting("kappa", weights) * length(learning.error)
        return rate - leak * (weights - self._fitting("centre", weights))


class DeadZone(Modification):
    """Learning stops while |error| <= width.

        W' = rate clip((|error| / width - 1) / ramp, 0, 1)

    It is back at full rate from (1 + ramp) width. A hard switch would chatter.
    """

    width: NonNegative
    ramp: Positive = 0.1

    stage = 2

    def apply(self, rate: Array, learning: Learning) -> Array:
        for name in ("width", "ramp"):
            check_shape(f"DeadZone's {name}", getattr(self, name), ())
        width = jnp.where(self.width > 0, self.width, 1)
        share = jnp.clip((length(learning.error) / width - 1) / self.ramp, 0, 1)
        return jnp.where(self.width > 0, share, 1) * rate


@continuous  # where it is used, the rate has no jump
def _by_sign(value: Array, positive: Array, otherwise: Array | float) -> Array:
    return jnp.where(value > 0, positive, otherwise)


class Projection(Modification):
    """Keeps each weight from `lower` to `upper`, or else the norm of them all within `radius`.

    The outward part of the rate fades to zero across a layer just inside the bound.
    `layer` is its share of the radius, or of half the width between the bounds.
    The law's Lyapunov function still falls if the ideal weights lie inside that layer's inner
    edge. Weights that start outside the bound can move only inwards.
    """

    lower: Real | None = None
    upper: Real | None = None
    radius: Positive | None = None
    layer: Positive = 0.1

    stage = 3

    def __check_init__(self) -> None:
        ball = self.radius is not None
        if (self.lower is None) != ball or (self.upper is None) != ball:
            raise InputError("Projection needs one bound. Give lower and upper, or else radius.")
        check_shape("Projection's layer", self.layer, ())
        if not is_traced(self.layer) and float(self.layer) > 1:
            raise InputError(f"Projection's layer is {self.layer:g}. Give a share, at most 1.")
        if self.lower is None or self.upper is None:
            check_shape("Projection's radius", self.radius, ())
            return
        if self.lower.ndim and self.upper.ndim:
            check_shape("Projection's upper", self.upper, self.lower.shape, why="that of lower")
        if not is_traced(self) and (np.asarray(self.lower) >= np.asarray(self.upper)).any():
            raise InputError(
                f"Projection's lower is {self.lower.tolist()} and its upper is "
                f"{self.upper.tolist()}. Give each lower bound below its upper one."
            )

    def apply(self, rate: Array, learning: Learning) -> Array:
        weights = learning.weights
        if self.radius is None:
            lower, upper = self._fitting("lower", weights), self._fitting("upper", weights)
            room = _by_sign(rate, upper - weights, weights - lower)
            return rate * jnp.clip(room / (self.layer * (upper - lower) / 2), 0, 1)
        depth = jnp.clip(1 + (length(weights) / self.radius - 1) / self.layer, 0, 1)
        # Scaled by the gain, since the Lyapunov function measures the weights by its inverse.
        normal = learning.gain * weights
        scale = jnp.sum(normal * weights)
        outward = jnp.maximum(jnp.sum(rate * weights), 0) / _by_sign(scale, scale, 1.0)
        return rate - depth * outward * normal

    def confine(self, stepped: Array, weights: Array) -> Array:
        if self.radius is None:
            lower, upper = self._fitting("lower", weights), self._fitting("upper", weights)
            return jnp.clip(stepped, jnp.minimum(lower, weights), jnp.maximum(upper, weights))
        reach = jnp.maximum(self.radius, length(weights))
        return stepped * (reach / jnp.maximum(length(stepped), reach))


def modified_rate(
    modifications: Sequence[Modification],
    rate: PyTree,
    *,
    weights: PyTree,
    error: Array,
    features: Array,
    gain: Any = 1.0,
) -> PyTree:
    """The rate of a law's weights under `modifications`. With none, it is `rate` itself.

    **Arguments:** `rate` and `weights`, an array each, or matching trees whose arrays are modified
    one by one; `error`, whose norm the dead zone and e-modification use; `features`, whose norm
    normalisation uses; `gain`, the learning rate, which matters only if it differs by weight.
    """

    def modify(rate: Array, weights: Array) -> Array:
        for modification in _in_order(modifications):
            rate = modification.apply(rate, Learning(weights, error, features, gain))
        return rate

    return jax.tree.map(modify, rate, weights)


def confined(modifications: Sequence[Modification], stepped: PyTree, *, weights: PyTree) -> PyTree:
    """`stepped`, a sampled law's next weights, kept within the bounds of any projection.

    A law calls it in `next_state`, because one step can jump over the projection's layer.
    """

    def confine(stepped: Array, weights: Array) -> Array:
        for modification in _in_order(modifications):
            stepped = modification.confine(stepped, weights)
        return stepped

    return jax.tree.map(confine, stepped, weights)


def _in_order(modifications: Any) -> list[Modification]:
    listed = isinstance(modifications, tuple | list)
    if not listed or not all(isinstance(item, Modification) for item in modifications):
        raise InputError(
            f"modifications is {modifications!r}. Give a list of them, as in "
            "[ac.adaptation.SigmaModification(0.1)]."
        )
    return sorted(modifications, key=lambda modification: modification.stage)
