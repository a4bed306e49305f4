"""Proportional, integral and derivative control."""

from typing import Literal, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._errors import InputError, unknown
from ..loop import Action, Controller, Positive, Real, Waveform, check_shape
from ._state_feedback import control_error


class PID(Controller):
    """A parallel PID with a filtered derivative and back-calculation anti-windup, as in
    Astrom and Murray, "Feedback Systems".

        e = r - y       v = kp e + I + kd s / (filter_time s + 1) (-y)
        u = clip(v, -limit, limit)       I' = ki e + (u - v) / tracking_time

    y is the plant's first output. Gains given as lists make one PID for each leading output.

    **Arguments:**

    - `kp`, `ki`, `kd`: the gains. A term that is left out has no state.
    - `limit`: the bound on the command. Anti-windup knows of this bound alone, so set it to the
      hardware's saturation.
    - `tracking_time`: how fast the integral unwinds. By default kp / ki, or `filter_time` if
      that is longer.
    - `filter_time`: the derivative filter's time constant. The filter starts at rest. On sampled
      hardware it is a backward difference, which is stable at any sample time.
    - `derivative_on`: "output", or "error" to differentiate the reference too.
    """

    kp: Real
    ki: Real | None = None
    kd: Real | None = None
    limit: Positive | None = None
    tracking_time: Positive | None = None
    filter_time: Positive = 0.01
    derivative_on: Literal["output", "error"] = "output"

    def __check_init__(self) -> None:
        if self.derivative_on not in ("output", "error"):
            raise unknown("derivative_on", self.derivative_on, ("output", "error"))
        for name in ("kp", "ki", "kd", "limit", "tracking_time", "filter_time"):
            if (value := getattr(self, name)) is not None:
                why = "one number, or one for each loop"
                check_shape(f"PID's {name}", value, (), (self._loops,), why=why)

    @property
    def _loops(self) -> int:
        return max(gain.size for gain in (self.kp, self.ki, self.kd) if gain is not None)

    def _differentiated(self, x: Array, wanted: Array) -> Array:
        if self.derivative_on == "error":
            return control_error(x, wanted, self._loops)
        return -x[: self._loops]

    def initial_state(self, t: Array, x: Array, r: Waveform) -> dict[str, Array]:
        if self._loops > x.size:
            raise InputError(
                f"PID has gains for {self._loops} loops, but the plant has {x.size} output(s). "
                "Give at most one gain for each output."
            )
        state = {} if self.ki is None else {"integral": jnp.zeros(self._loops)}
        return state if self.kd is None else state | {"filter": self._differentiated(x, r(t))}

    def law(self, t: Array, x: Array, state: dict[str, Array], r: Waveform) -> Action:
        error, rate = control_error(x, r(t), self._loops), {}
        wanted = self.kp * error + state.get("integral", 0)
        if self.kd is not None:
            rate["filter"] = (self._differentiated(x, r(t)) - state["filter"]) / self.filter_time
            wanted = wanted + self.kd * rate["filter"]
        u = wanted if self.limit is None else jnp.clip(wanted, -self.limit, self.limit)
        if self.ki is not None:
            rate["integral"] = self.ki * error
            if self.limit is not None:
                rate["integral"] += self._unwinding_rate(jnp.abs(self.ki)) * (u - wanted)
        return Action(u, rate)

    def _unwinding_rate(self, ki: Array) -> Array:
        """Zero where ki is, since nothing would then take back what the integral lost."""
        if self.tracking_time is not None:
            return jnp.where(ki > 0, 1 / self.tracking_time, 0)
        return ki / jnp.where(ki > 0, jnp.maximum(jnp.abs(self.kp), ki * self.filter_time), 1)

    def sampled(self, sample_time: Array) -> Self:
        # Forward Euler with a time constant one sample longer is the backward difference.
        return eqx.tree_at(lambda pid: pid.filter_time, self, self.filter_time + sample_time)
