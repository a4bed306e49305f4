"""The class of plants that integral sliding mode is designed for."""

import abc

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._errors import InputError
from ..loop import Plant, check_shape


class FullyActuatedPlant(Plant):
    """A mechanical system with one input for each coordinate: q'' = f(q, q', a) + B(q) u + D(t).

    Its state is (q, q'). The drift f is linear in some coefficients a, which a law may learn,
    and B is invertible. A subclass gives `state_names`, `input_names`, `coefficients`, `drift`
    and `input_matrix`, and may give `unknown_acceleration`.
    """

    def __check_init__(self) -> None:
        if len(self.state_names) != 2 * len(self.input_names):
            raise InputError(
                f"{type(self).__name__} has {len(self.state_names)} states and "
                f"{len(self.input_names)} inputs. Give a coordinate for each input, and then "
                "their rates."
            )

    @abc.abstractmethod
    def coefficients(self) -> Float[Array, " coefficients"]:
        """The true a."""

    @abc.abstractmethod
    def drift(self, q: Array, v: Array, a: Array) -> Float[Array, " inputs"]:
        """f, at the velocity v and for any coefficients a."""

    @abc.abstractmethod
    def input_matrix(self, q: Array) -> Float[Array, "inputs inputs"]:
        """B."""

    def unknown_acceleration(self, t: Array, q: Array, v: Array) -> Array:
        """D, which no controller reads."""
        return jnp.zeros_like(v)

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        q, v = jnp.split(x, 2)
        name, why = type(self).__name__, "one entry for each coordinate"
        drift, matrix = self.drift(q, v, self.coefficients()), self.input_matrix(q)
        check_shape(f"The result of {name}.drift", drift, v.shape, why=why)
        check_shape(f"The result of {name}.input_matrix", matrix, (v.size, v.size))
        return jnp.concatenate([v, drift + matrix @ u + self.unknown_acceleration(t, q, v)])
