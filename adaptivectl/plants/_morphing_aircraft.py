"""The attitude of an aircraft whose wings sweep back and forth."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._errors import unknown
from ..loop import NonNegative, Positive, Real, check_shape
from ._non_affine import NonAffinePlant

_DEGREE = math.pi / 180
_LARGEST_ANGLE = 85 * _DEGREE  # the model is singular at 90 degrees
_STALL_DEFLECTION = 0.35
# A wing's hinge, the distance from there to its centroid, and its inertias about that.
_HINGE_AHEAD, _HINGE_ASIDE, _HALF_SPAN = 0.1, 0.2, 0.5
_SPAN_INERTIA, _CHORD_INERTIA = 0.16, 1.0


def _case(climb: float, turn: float, path: float, inertia: float, moment: float) -> dict[str, Any]:
    return {
        "climb_rate": climb * _DEGREE,
        "turn_rate": turn * _DEGREE,
        "path_angle": path * _DEGREE,
        "inertia_error": inertia,
        "moment_error": moment,
        "torque": (0.2, 1.5, 1.5),
    }


_CASES = {
    1: _case(0.007, 0.01, 0, 0.01, 0.01),
    2: _case(0.01, 0.006, 0.03, 0.008, 0.006),
    3: _case(0.005, 0.008, 0.02, 0.004, 0.009) | {"ripple": 0.1},
    4: _case(0.007, 0.01, 0, 0.01, 0.01) | {"aerodynamic_error": 0.3, "gust": 0.02},
}
_VECTORS = ("body_inertia", "torque")


class MorphingAircraft(NonAffinePlant):
    """A reconstruction of the aircraft in "Finite-Time Adaptive Reinforcement Learning Control for
    a Class of Morphing Unmanned Aircraft with Mismatched Disturbances and Coupled Uncertainties".

    x1 is the angles of attack, sideslip and bank; x2 the rates of roll, yaw and pitch; u the
    deflections for those three. Body axes point forward, up and right. Units are SI. A run whose
    attack or sideslip passes 85 degrees has diverged. The signal "control_moment" is the model's.

    **Arguments that a controller knows:** `body_inertia`, `speed`, `density`, `wing_area`,
    `length` and `wing_mass`; the sweep, `mean_sweep` - `sweep_swing` cos(2 pi t / `sweep_period`).

    **Arguments that it does not**, all zero unless given here or by `case`:

    - `climb_rate`, `turn_rate`, `path_angle`: of the flight path.
    - `inertia_error`: the share by which the body's inertia is above the model's.
    - `moment_error`: the share by which the gyroscopic and morphing moment is below it.
    - `torque`: a disturbance. `ripple`: the depth at which it, the inertia error and the flight
      path's rates vary, at 1 rad/s.
    - `aerodynamic_error`: the share by which the airframe's moment is above the model's, and the
      controls' below it. `gust`: the size of a disturbance on the angles' rates.
    """

    body_inertia: Positive = (20.0, 150.0, 150.0)
    speed: Positive = 600.0
    density: Positive = 0.1948
    wing_area: Positive = 0.5
    length: Positive = 1.0
    wing_mass: NonNegative = 12.0
    mean_sweep: Real = 40 * _DEGREE
    sweep_swing: Real = 20 * _DEGREE
    sweep_period: Positive = 20.0
    climb_rate: Real = 0.0
    turn_rate: Real = 0.0
    path_angle: Real = 0.0
    inertia_error: Real = 0.0
    moment_error: Real = 0.0
    torque: Real = (0.0, 0.0, 0.0)
    ripple: Real = 0.0
    aerodynamic_error: Real = 0.0
    gust: Real = 0.0

    state_names = ("alpha", "beta", "gamma", "roll_rate", "yaw_rate", "pitch_rate")
    input_names = ("aileron", "rudder", "elevator")
    units: ClassVar[Mapping[str, str]] = dict.fromkeys(
        state_names[:3] + input_names, "rad"
    ) | dict.fromkeys(state_names[3:], "rad/s")

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            shape = (3,) if field.name in _VECTORS else ()
            check_shape(f"MorphingAircraft's {field.name}", getattr(self, field.name), shape)

    @classmethod
    def case(cls, number: int) -> Self:
        """Cases 1 to 3 are the paper's, whose uncertainties are tiny. Case 4 is a harder one."""
        if number not in _CASES:
            raise unknown("case", number, map(str, _CASES))
        return cls(**_CASES[number])

    def default_start(self) -> Array:
        return jnp.array([20 * _DEGREE, 5 * _DEGREE, -5 * _DEGREE, 0.1, 0.1, 0.1])

    def limits(self, t: Array, x: Array) -> Array:
        return jnp.concatenate([_LARGEST_ANGLE - x[:2], _LARGEST_ANGLE + x[:2]])

    def inertia(self, t: Array) -> Array:
        """The principal inertias of the body and both wings."""
        return self.body_inertia + self._wing_inertia(t)

    def g1(self, t: Array, x1: Array, x2: Array) -> Array:
        (alpha, beta, _), (roll, yaw, pitch) = x1, x2
        sin, cos = jnp.sin(alpha), jnp.cos(alpha)
        bank_rate = (cos * roll - sin * yaw) / jnp.cos(beta)
        return jnp.array([pitch - jnp.sin(beta) * bank_rate, sin * roll + cos * yaw, bank_rate])

    def f2(self, t: Array, x1: Array, x2: Array) -> Array:
        return -self._morphing_moment(t, x2, self.body_inertia) / self.inertia(t)

    def g2(self, t: Array, x1: Array, x2: Array, u: Array) -> Array:
        return (self._airframe_moment(t, x1, x2) + self._control_moment(t, x1, u)) / self.inertia(t)

    def uncertainty(self, t: Array, x1: Array, x2: Array, u: Array) -> tuple[Array, Array]:
        (sin_alpha, sin_beta, sin_bank), (cos_alpha, cos_beta, cos_bank) = jnp.sin(x1), jnp.cos(x1)
        sin, cos = jnp.sin(t), jnp.cos(t)
        by_sin, by_cos = 1 + self.ripple * sin, 1 + self.ripple * cos
        climb, turn = self.climb_rate * by_sin, self.turn_rate * by_cos
        level_turn = turn * jnp.cos(self.path_angle)
        up = climb * sin_bank + level_turn * cos_bank
        right = climb * cos_bank - level_turn * sin_bank
        bank_drift = right * sin_beta / cos_beta - turn * jnp.sin(self.path_angle)
        gust = self.gust * jnp.array([1 + sin / 2, cos / 2, sin * cos - 1])
        d1 = jnp.array([-right / cos_beta, -up, bank_drift]) + gust

        body = (1 + self.inertia_error * by_sin) * self.body_inertia
        lever = 2 * self.wing_mass * self._wing_centroid(t)[0] * self.speed
        bend = jnp.array([0, up * cos_beta, right * cos_alpha - up * sin_alpha * sin_beta])
        moment = (
            (1 + self.aerodynamic_error) * self._airframe_moment(t, x1, x2)
            + (1 - self.aerodynamic_error) * self._control_moment(t, x1, u)
            - (1 - self.moment_error) * self._morphing_moment(t, x2, body)
            - lever * bend
            + by_cos * self.torque
        )
        modelled = self.f2(t, x1, x2) + self.g2(t, x1, x2, u)
        return d1, moment / (body + self._wing_inertia(t)) - modelled

    def signals(self, t: Array, x: Array, u: Array) -> dict[str, Array]:
        return super().signals(t, x, u) | {"control_moment": self._control_moment(t, x[:3], u)}

    def _sweep(self, t: Array) -> tuple[Array, Array]:
        """The sine and cosine of the sweep angle."""
        angle = self.mean_sweep - self.sweep_swing * jnp.cos(2 * jnp.pi / self.sweep_period * t)
        return jnp.sin(angle), jnp.cos(angle)

    def _wing_centroid(self, t: Array) -> tuple[Array, Array]:
        sin, cos = self._sweep(t)
        return _HINGE_AHEAD - _HALF_SPAN * sin, _HINGE_ASIDE + _HALF_SPAN * cos

    def _wing_inertia(self, t: Array) -> Array:
        (sin, cos), (ahead, aside) = self._sweep(t), self._wing_centroid(t)
        roll = _SPAN_INERTIA * sin**2 + _CHORD_INERTIA * cos**2 + self.wing_mass * aside**2
        pitch = _SPAN_INERTIA * cos**2 + _CHORD_INERTIA * sin**2 + self.wing_mass * ahead**2
        return 2 * jnp.array([roll, roll + pitch, pitch])

    def _morphing_moment(self, t: Array, rates: Array, body: Array) -> Array:
        t = jnp.asarray(t, float)
        wings, growth = jax.jvp(self._wing_inertia, (t,), (jnp.ones_like(t),))
        return jnp.cross(rates, (body + wings) * rates) + growth * rates

    @property
    def _moment_scale(self) -> Array:
        return self.density * self.speed**2 * self.wing_area * self.length / 2

    def _airframe_moment(self, t: Array, x1: Array, x2: Array) -> Array:
        (alpha, beta, _), (sin, cos) = x1, self._sweep(t)
        roll, yaw, pitch = x2 * (self.length / self.speed)
        return self._moment_scale * jnp.array(
            [
                -(0.02 + 0.1 * alpha * sin) * beta - 0.8 * cos * roll,
                -0.2 * (1 - alpha**2) * beta - 4 * yaw,
                -(0.1 + 0.15 * sin) * alpha - 0.3 * alpha**3 - 4 * pitch,
            ]
        )

    def _control_moment(self, t: Array, x1: Array, u: Array) -> Array:
        (alpha, beta, _), (_, cos) = x1, self._sweep(t)
        roll, yaw, pitch = _STALL_DEFLECTION * jnp.arcsinh(u / _STALL_DEFLECTION)
        return self._moment_scale * jnp.array(
            [
                -0.04 * (1 + cos) * roll - 0.01 * yaw + 0.02 * yaw * pitch,
                -0.35 * jnp.cos(alpha) * yaw + 0.05 * beta * pitch,
                -0.45 * jnp.cos(alpha) * pitch,
            ]
        )
