"""The class of plants that dynamic-surface control is designed for."""

import abc

import jax.numpy as jnp
from jaxtyping import Array

from .._errors import InputError
from ..loop import Plant, check_shape


class NonAffinePlant(Plant):
    """A cascade of two blocks, in which neither x2 nor u need enter linearly.

        x1' = f1(t, x1) + g1(t, x1, x2) + d1      x2' = f2(t, x1, x2) + g2(t, x1, x2, u) + d2

    Its state is (x1, x2), and x1, x2 and u have the same size. The Jacobians of g1 by x2 and of
    g2 by u must be invertible. A subclass gives `state_names`, `input_names`, `g1` and `g2`, and
    may give `f1`, `f2` and `uncertainty`. A controller reads all but the last, which is recorded
    as the signals "d1" and "d2".
    """

    def __check_init__(self) -> None:
        if len(self.state_names) != 2 * len(self.input_names):
            raise InputError(
                f"{type(self).__name__} has {len(self.state_names)} states and "
                f"{len(self.input_names)} inputs. Give two states for each input: x1, then x2."
            )

    def f1(self, t: Array, x1: Array) -> Array:
        return jnp.zeros_like(x1)

    @abc.abstractmethod
    def g1(self, t: Array, x1: Array, x2: Array) -> Array:
        """The part of x1' that x2 steers."""

    def f2(self, t: Array, x1: Array, x2: Array) -> Array:
        return jnp.zeros_like(x2)

    @abc.abstractmethod
    def g2(self, t: Array, x1: Array, x2: Array, u: Array) -> Array:
        """The part of x2' that u steers."""

    def uncertainty(self, t: Array, x1: Array, x2: Array, u: Array) -> tuple[Array, Array]:
        """d1 and d2: disturbances, and whatever else the model leaves out."""
        return jnp.zeros_like(x1), jnp.zeros_like(x2)

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        x1, x2 = jnp.split(x, 2)
        known = {
            "f1": self.f1(t, x1),
            "g1": self.g1(t, x1, x2),
            "f2": self.f2(t, x1, x2),
            "g2": self.g2(t, x1, x2, u),
        }
        for name, term in known.items():
            label = f"The result of {type(self).__name__}.{name}"
            check_shape(label, term, u.shape, why="one entry for each input")
        d1, d2 = self.uncertainty(t, x1, x2, u)
        return jnp.concatenate([known["f1"] + known["g1"] + d1, known["f2"] + known["g2"] + d2])

    def signals(self, t: Array, x: Array, u: Array) -> dict[str, Array]:
        x1, x2 = jnp.split(x, 2)
        d1, d2 = self.uncertainty(t, x1, x2, u)
        return {"d1": d1, "d2": d2}
