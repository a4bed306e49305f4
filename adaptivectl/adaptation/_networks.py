"""Fixed maps from an input to features. A law that uses one learns the output weights."""

import abc
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._errors import InputError, numbers, whole_number
from ..loop import Part, Positive, Real, check_shape

_MOST_FEATURES = 100_000


class Network(Part):
    """A map from an input vector to a vector of features. A subclass gives `__call__`."""

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " features"]:
        """The features at `x`."""


class GaussianNetwork(Network):
    """Radial basis functions: h_j = exp(-|(x - centres[j]) / width|^2 / 2).

    **Arguments:**

    - `centres`: of shape (features, inputs). A plain list gives one number for each feature,
      which is its centre in every input.
    - `width`: the standard deviation, as one number or one for each input.
    - `constant`: whether a constant 1 goes before the other features.
    """

    centres: Real
    width: Positive
    constant: bool = False

    def __check_init__(self) -> None:
        if self.centres.ndim not in (1, 2) or not self.centres.size:
            raise InputError(
                f"GaussianNetwork's centres has shape {self.centres.shape}. Give shape "
                "(features, inputs) or (features,)."
            )

    @classmethod
    def grid(
        cls, low: Any, high: Any, count: Any, *, width: Any = None, constant: bool = False
    ) -> Self:
        """Centres on a grid, with `count` of them from `low` to `high` along each input.

        Each argument is one number, or one for each input. `width` defaults to the spacing.
        """
        low, high, count = _per_input(low=low, high=high, count=count)
        counts = [whole_number("count", n, least=2) for n in count.tolist()]
        if (low >= high).any():
            raise InputError(f"low is {low.tolist()}. Give numbers below high, {high.tolist()}.")
        _check_count(count.prod())
        axes = np.meshgrid(*map(np.linspace, low, high, counts), indexing="ij")
        centres = np.stack(axes, axis=-1).reshape(-1, low.size)
        return cls(centres, (high - low) / (count - 1) if width is None else width, constant)

    @classmethod
    def star(cls, middle: Any, width: Any, *, constant: bool = False) -> Self:
        """2 n + 1 centres for n inputs: `middle`, one `width` up each axis, one down each."""
        middle, width = _per_input(middle=middle, width=width)
        steps = np.diag(width)
        return cls(np.vstack([middle, middle + steps, middle - steps]), width, constant)

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " features"]:
        x = jnp.atleast_1d(jnp.asarray(x, float))
        centres = self.centres.reshape(len(self.centres), -1)
        inputs = x.size if self.centres.ndim == 1 else centres.shape[1]
        check_shape("GaussianNetwork's input", x, (inputs,), why="that of one of its centres")
        check_shape("GaussianNetwork's width", self.width, (), x.shape, why="one for each input")
        features = jnp.exp(-0.5 * jnp.sum(((x - centres) * (1 / self.width)) ** 2, axis=1))
        return _after_one(features) if self.constant else features


class RandomSigmoidNetwork(Network):
    """A hidden layer of bipolar sigmoids whose weights V are never trained.

        h_0 = 1      h_j = 2 / (1 + exp(-slope V[j] . (1, x))) - 1

    **Arguments:**

    - `first_layer`: V, of shape (units, 1 + inputs), with the biases in the first column.
      `seeded` draws one.
    - `slope`: the steepness of the sigmoids.
    - `constant`: whether h_0 is among the features.
    """

    first_layer: Real
    slope: Positive = 1.0
    constant: bool = True

    def __check_init__(self) -> None:
        check_shape("RandomSigmoidNetwork's slope", self.slope, ())
        if self.first_layer.ndim != 2 or not self.first_layer.size:
            raise InputError(
                f"RandomSigmoidNetwork's first_layer has shape {self.first_layer.shape}. Give "
                "shape (units, 1 + inputs)."
            )

    @classmethod
    def seeded(
        cls, inputs: int, units: int, *, seed: int = 0, slope: Any = 1.0, constant: bool = True
    ) -> Self:
        """A first layer whose entries are independent and uniform on [-1, 1]."""
        shape = whole_number("units", units), 1 + whole_number("inputs", inputs)
        _check_count(shape[0])
        generator = np.random.default_rng(whole_number("seed", seed, least=0))
        return cls(generator.uniform(-1, 1, shape), slope, constant)

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " features"]:
        x = jnp.atleast_1d(jnp.asarray(x, float))
        inputs = (self.first_layer.shape[1] - 1,)
        why = "one fewer than the columns of first_layer"
        check_shape("RandomSigmoidNetwork's input", x, inputs, why=why)
        features = jnp.tanh(0.5 * self.slope * (self.first_layer @ _after_one(x)))
        return _after_one(features) if self.constant else features


def check_network(owner: str, network: Any) -> None:
    if not isinstance(network, Network):
        raise InputError(
            f"{owner}'s network is {network!r}. Give a GaussianNetwork, a RandomSigmoidNetwork or "
            "your own subclass of Network."
        )


def _after_one(vector: Array) -> Array:
    return jnp.concatenate([jnp.ones_like(vector, shape=1), vector])


def _per_input(**given: Any) -> tuple[np.ndarray, ...]:
    """The arguments as vectors of one length."""
    arrays = {name: np.atleast_1d(numbers(name, value)) for name, value in given.items()}
    inputs = max(1, *(array.size for array in arrays.values()))
    for name, array in arrays.items():
        check_shape(name, array, (1,), (inputs,), why="one number, or one for each input")
    return tuple(np.broadcast_arrays(*arrays.values()))


def _check_count(features: float) -> None:
    if features > _MOST_FEATURES:
        raise InputError(
            f"The network would have {features:,.0f} features, and the limit is "
            f"{_MOST_FEATURES:,}. Ask for fewer."
        )
