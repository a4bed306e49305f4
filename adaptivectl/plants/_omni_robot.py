"""A robot on three omnidirectional wheels, and the paths that it follows."""

import math
from collections.abc import Mapping
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..loop import NonNegative, Positive, Real, Waveform, check_shape
from ..loop.waveforms import as_waveform
from ._fully_actuated import FullyActuatedPlant


class OmniRobot(FullyActuatedPlant):
    """The robot of "Application of Improved Sliding Mode and Artificial Neural Networks in Robot
    Control", with its eq. 1 corrected. The pose is (x, y, phi), and its rate (vx, vy, w).

        f = (a1 vx - a2 w vy, a1 vy + a2 w vx, a3 w)

    **Arguments**, in SI units:

    - `mass`, `inertia`: of the body. `arm`: from its centre to a wheel.
    - `drive_gain`, `friction`, `wheel_inertia`, `wheel_radius`: of each wheel.
    - `mismatch`: a factor on the mass, the inertia and the friction.
    - `disturbance`: a waveform, added to the three accelerations.
    - `start`: the pose at which a run starts, at rest.
    """

    mass: Positive = 9.4
    inertia: Positive = 11.25
    arm: Positive = 0.178
    drive_gain: Positive = 0.448
    friction: NonNegative = 0.1889
    wheel_inertia: NonNegative = 0.02108
    wheel_radius: Positive = 0.0245
    mismatch: Positive = 1.0
    disturbance: Waveform | None = eqx.field(default=None, converter=as_waveform)
    start: Real = (0.0, 0.0, 0.0)

    state_names = ("x", "y", "phi", "vx", "vy", "w")
    input_names = ("u1", "u2", "u3")
    angles = ("phi",)
    units: ClassVar[Mapping[str, str]] = dict(
        zip(state_names, ("m", "m", "rad", "m/s", "m/s", "rad/s"), strict=True)
    )

    def __check_init__(self) -> None:
        check_shape("OmniRobot's start", self.start, (3,), why="x, y and phi")
        body = ("mass", "inertia", "arm", "mismatch")
        for name in (*body, "drive_gain", "friction", "wheel_inertia", "wheel_radius"):
            check_shape(f"OmniRobot's {name}", getattr(self, name), ())

    def _inertias(self) -> tuple[Array, Array]:
        """Against sliding and against turning, as the wheels feel them."""
        wheels, body = 3 * self.wheel_inertia, self.mismatch * self.wheel_radius**2
        return wheels + 2 * self.mass * body, wheels * self.arm**2 + self.inertia * body

    def coefficients(self) -> Array:
        sliding, turning = self._inertias()
        drag = -3 * self.mismatch * self.friction
        return jnp.array(
            [drag / sliding, 3 * self.wheel_inertia / sliding, drag * self.arm**2 / turning]
        )

    def drift(self, q: Array, v: Array, a: Array) -> Array:
        vx, vy, w = v
        return jnp.array([a[0] * vx - a[1] * w * vy, a[0] * vy + a[1] * w * vx, a[2] * w])

    def input_matrix(self, q: Array) -> Array:
        sliding, turning = self._inertias()
        drive = self.drive_gain * self.wheel_radius
        b1, b2 = drive / sliding, drive * self.arm / turning
        sin, cos, root = b1 * jnp.sin(q[2]), b1 * jnp.cos(q[2]), math.sqrt(3)
        return jnp.array(
            [
                [-root * sin - cos, root * sin - cos, 2 * cos],
                [root * cos - sin, -root * cos - sin, 2 * sin],
                [b2, b2, b2],
            ]
        )

    def unknown_acceleration(self, t: Array, q: Array, v: Array) -> Array:
        if self.disturbance is None:
            return jnp.zeros_like(v)
        push = self.disturbance(t)
        check_shape("OmniRobot's disturbance", push, (3,), why="one for each of x, y and phi")
        return push

    def default_start(self) -> Array:
        return jnp.concatenate([self.start, jnp.zeros_like(self.start)])


class DeltoidPath(Waveform):
    """A pose that traces a curve with three cusps, `size` from its centre, while it turns.

        (size (2 cos h + cos 2h) / 3, size (2 sin h - sin 2h) / 3, turn sin h)

    Here h = 2 pi t / period.
    """

    size: Real = 1.0
    period: Positive = 10.0
    turn: Real = 1.0

    def at(self, t: Array) -> Array:
        phase = 2 * jnp.pi / self.period * t
        sin, cos, third = jnp.sin(phase), jnp.cos(phase), self.size / 3
        x, y = 2 * cos + 2 * cos**2 - 1, 2 * sin * (1 - cos)
        return jnp.array([third * x, third * y, self.turn * sin])


class LissajousPath(Waveform):
    """A pose that traces a Lissajous figure while it turns.

        (size sin(lobes[0] h), size sin(lobes[1] h), turn sin h)

    Here h = 2 pi t / period.
    """

    size: Real = 0.5
    period: Positive = 10.0
    turn: Real = 1.0
    lobes: Real = (3.0, 2.0)

    def __check_init__(self) -> None:
        check_shape("LissajousPath's lobes", self.lobes, (2,), why="those in x and in y")

    def at(self, t: Array) -> Array:
        phase = 2 * jnp.pi / self.period * t
        return jnp.append(self.size * jnp.sin(self.lobes * phase), self.turn * jnp.sin(phase))
