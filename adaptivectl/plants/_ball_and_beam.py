"""A ball that rolls on a beam, which is hinged and driven at one end."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..loop import NonNegative, Plant, Positive, check_shape


class BallAndBeam(Plant):
    """M(q) q'' + C(q, q') q' + G(q) = (0, tau), with q = (s, phi).

    The ball's position `s` is measured from the beam's free end. A positive `phi` lifts that end,
    and so makes `s` grow. The ball rolls without slipping, and there is no friction. A run has
    diverged once the ball leaves 0 <= s <= `length`. The signal "energy" is the total energy.

    The model and its defaults are those of Burghardt and Hendzel, "Adaptive Neural Network Control
    of Underactuated System" (2012), with the corrections in docs/systems/ball-beam.md.

    **Arguments:** `a1`, 7/5 of the ball's mass (kg); `a2` and `a3`, the beam's inertia (kg m^2)
    and its first moment of mass (kg m) about the hinge; `length`; the ball's `radius`; `gravity`.
    """

    a1: Positive = 0.1329
    a2: Positive = 0.0951
    a3: NonNegative = 0.0433
    length: Positive = 1.0
    radius: NonNegative = 0.015
    gravity: NonNegative = 9.81

    state_names = ("s", "phi", "s_rate", "phi_rate")
    input_names = ("tau",)
    units: ClassVar[Mapping[str, str]] = {
        "s": "m",
        "phi": "rad",
        "s_rate": "m/s",
        "phi_rate": "rad/s",
        "tau": "N m",
        "energy": "J",
    }

    def __check_init__(self) -> None:
        for name in ("a1", "a2", "a3", "length", "radius", "gravity"):
            check_shape(f"BallAndBeam's {name}", getattr(self, name), ())

    @property
    def ball_mass(self) -> Array:
        return jnp.asarray(5 / 7 * self.a1)

    def mass_matrix(self, x: Float[Array, "4"]) -> Float[Array, "2 2"]:
        """M."""
        coupling = self.a1 * self.radius
        about_hinge = coupling * self.radius + self._swung_inertia(x)
        return jnp.array([[self.a1, coupling], [coupling, about_hinge]])

    def coriolis_matrix(self, x: Float[Array, "4"]) -> Float[Array, "2 2"]:
        """C, in the form that makes M' - 2 C skew-symmetric."""
        s, _, s_rate, phi_rate = x
        moment = self.ball_mass * (self.length - s)
        return jnp.array([[0.0, moment * phi_rate], [-moment * phi_rate, -moment * s_rate]])

    def gravity_load(self, x: Float[Array, "4"]) -> Float[Array, "2"]:
        """G. At rest on a level beam, its second entry is the torque that holds the beam."""
        along = -self.ball_mass * jnp.sin(x[1])
        about_hinge = self._moment(x) * jnp.cos(x[1]) + self.radius * along
        return jnp.asarray(self.gravity * jnp.array([along, about_hinge]))

    def energy(self, x: Float[Array, "4"]) -> Array:
        """Kinetic plus potential energy, with heights measured from the hinge."""
        height = self._moment(x) * jnp.sin(x[1]) + self.ball_mass * self.radius * jnp.cos(x[1])
        return jnp.asarray(x[2:] @ self.mass_matrix(x) @ x[2:] / 2 + self.gravity * height)

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        load = self.coriolis_matrix(x) @ x[2:] + self.gravity_load(x)
        force, torque = -load[0], u[0] - load[1]
        # M q'' = (force, torque), solved by elimination.
        turning = (torque - self.radius * force) / self._swung_inertia(x)
        return jnp.array([x[2], x[3], force / self.a1 - self.radius * turning, turning])

    def default_start(self) -> Array:
        return jnp.array([0.02, 0.0, 0.0, 0.0])

    def limits(self, t: Array, x: Array) -> Array:
        return jnp.array([x[0], self.length - x[0]])

    def signals(self, t: Array, x: Array, u: Array) -> dict[str, Array]:
        return {"energy": self.energy(x)}

    def _swung_inertia(self, x: Array) -> Array:
        return jnp.asarray(self.a2 + self.ball_mass * (self.length - x[0]) ** 2)

    def _moment(self, x: Array) -> Array:
        return jnp.asarray(self.a3 + self.ball_mass * (self.length - x[0]))
