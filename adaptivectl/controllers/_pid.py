"""Proportional, integral and derivative control."""

import dataclasses
import functools
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError, unknown
from ..loop import Action, Controller, Positive, Real, Waveform, check_shape, is_traced, wrapped
from ..loop._hardware import check_order
from ._state_feedback import deviation

# How many times faster than the law's own zeros the derivative's filter is.
_FILTER_SPEED = 100
# The share of the limit by which a lone integral may pass it.
_LEEWAY = 1e-3


class PID(Controller):
    """A parallel PID with a filtered derivative and back-calculation anti-windup, as in
    Astrom and Murray, "Feedback Systems".

        e = r - y       v = kp e + I + kd s / (filter_time s + 1) (-y)
        u = clip(v, minimum, maximum)    I' = ki e + (u - v) / tracking_time

    y is the plant's first output. Gains given as lists make one PID for each leading output.

    **Arguments:**

    - `kp`, `ki`, `kd`: the gains. A term that is left out has no state.
    - `minimum`, `maximum`: bounds on the command, which anti-windup knows of. The hardware's
      bounds of those names are added to them.
    - `limit`: a bound on both sides. Set it to the hardware's `saturation`, if that is given.
    - `tracking_time`: how fast the integral unwinds. By default kp / ki, or the filter's time if
      that is longer.
    - `filter_time`: the derivative filter's time constant. By default a hundredth of kd / kp, or
      of sqrt(kd / ki) if that is shorter. On sampled hardware the filter is a backward
      difference, which is stable at any sample time.
    - `derivative_on`: "output", whose filter starts at rest; or "error", whose filter starts at
      zero, so that a step at time 0 kicks as a later one does.
    """

    kp: Real
    ki: Real | None = None
    kd: Real | None = None
    limit: Positive | None = None
    tracking_time: Positive | None = None
    filter_time: Positive | None = None
    derivative_on: Literal["output", "error"] = "output"
    minimum: Real | None = None
    maximum: Real | None = None

    def __check_init__(self) -> None:
        if self.derivative_on not in ("output", "error"):
            raise unknown("derivative_on", self.derivative_on, ("output", "error"))
        for name in (
            "kp",
            "ki",
            "kd",
            "limit",
            "tracking_time",
            "filter_time",
            "minimum",
            "maximum",
        ):
            if (value := getattr(self, name)) is not None:
                why = "one number, or one for each loop"
                check_shape(f"PID's {name}", value, (), (self._loops,), why=why)
        check_order("PID", self.minimum, self.maximum)
        gains = self.kp, 0 if self.ki is None else self.ki, 0 if self.kd is None else self.kd
        if self.filter_time is None and not is_traced(gains):
            kp, ki, kd = map(np.asarray, gains)
            if ((kd != 0) & (kp == 0) & (ki == 0)).any():
                raise InputError(
                    f"PID's kd is {kd.tolist()} where kp and ki are zero, which sets no time scale "
                    "for its filter. Give filter_time."
                )

    @property
    def _loops(self) -> int:
        return max(gain.size for gain in (self.kp, self.ki, self.kd) if gain is not None)

    @property
    def _lag(self) -> Array:
        """The filter's time constant. By default it is zero where there is no derivative."""
        if self.filter_time is not None:
            return jnp.asarray(self.filter_time)
        if self.kd is None:
            return jnp.zeros_like(self.kp)
        pace, product = jnp.abs(self.kp), jnp.abs(self.kd * (0 if self.ki is None else self.ki))
        pace = jnp.where(product > pace**2, jnp.sqrt(jnp.where(product > 0, product, 1)), pace)
        return jnp.abs(self.kd) / (_FILTER_SPEED * jnp.where(self.kd == 0, 1, pace))

    @property
    def _idle_lag(self) -> Array:
        """Where kd is zero the filter moves nothing, and serves only the gradient by kd."""
        ki = jnp.zeros_like(self.kp) if self.ki is None else self.ki
        timed = (self.kp != 0) & (ki != 0)
        return jnp.where(timed, jnp.abs(self.kp / jnp.where(timed, ki, 1)), 1) / _FILTER_SPEED

    def initial_state(self, t: Array, x: Array, r: Waveform) -> dict[str, Array]:
        if self._loops > x.size:
            raise InputError(
                f"PID has gains for {self._loops} loops, but the plant has {x.size} output(s). "
                "Give at most one gain for each output."
            )
        state = {} if self.ki is None else {"integral": jnp.zeros(self._loops)}
        if self.kd is not None:
            at_rest = self.derivative_on == "output"
            state["filter"] = -x[: self._loops] if at_rest else jnp.zeros(self._loops)
        return state

    def law(self, t: Array, x: Array, state: dict[str, Array], r: Waveform) -> Action:
        error, rate = -deviation(t, x, r)[: self._loops], {}
        wanted = self.kp * error + state.get("integral", 0)
        if self.kd is not None:
            differentiated = error if self.derivative_on == "error" else -x[: self._loops]
            lag = jnp.where(self._lag == 0, self._idle_lag, self._lag)
            rate["filter"] = wrapped(differentiated - state["filter"], r) / lag
            wanted = wanted + self.kd * rate["filter"]
        low = _tightest(jnp.maximum, self.minimum, None if self.limit is None else -self.limit)
        high = _tightest(jnp.minimum, self.maximum, self.limit)
        sizes = [abs(bound) for bound in (low, high) if bound is not None]
        u = jnp.clip(wanted, low, high) if sizes else wanted
        if self.ki is not None:
            rate["integral"] = self.ki * error
            if sizes:
                leeway = _LEEWAY * _tightest(jnp.maximum, *sizes)
                if len(sizes) == 1:  # a bound of zero has no size, so there the integral stops dead
                    beyond = jnp.where(u == wanted, 1, abs(u - wanted))
                    leeway = jnp.where(leeway > 0, leeway, beyond)
                rate["integral"] += self._unwinding(jnp.abs(self.ki), error / leeway) * (u - wanted)
        return Action(u, rate)

    def _unwinding(self, ki: Array, error_per_leeway: Array) -> Array:
        """1 / tracking_time, or zero where ki is: nothing would refill the integral."""
        if self.tracking_time is not None:
            return jnp.where(ki > 0, 1 / self.tracking_time, 0)
        gain = jnp.maximum(jnp.abs(self.kp), ki * self._lag)
        return ki * jnp.where(gain > 0, 1 / jnp.where(gain > 0, gain, 1), abs(error_per_leeway))

    def limited(self, minimum: Array | None, maximum: Array | None) -> Self:
        low = _tightest(jnp.maximum, self.minimum, minimum)
        high = _tightest(jnp.minimum, self.maximum, maximum)
        return dataclasses.replace(self, minimum=low, maximum=high)

    def holding(self, state: dict[str, Array], u: Array) -> dict[str, Array]:
        return state if self.ki is None else state | {"integral": u}

    def next_state(
        self, t: Array, x: Array, state: PyTree, r: Waveform, sample_time: Array
    ) -> PyTree:
        return self.euler_step(t, x, state, r, sample_time)

    def sampled(self, sample_time: Array) -> Self:
        # Forward Euler with a time constant one sample longer is the backward difference.
        return dataclasses.replace(self, filter_time=self._lag + sample_time)


def _tightest(pick: Any, *bounds: Array | None) -> Any:
    given = [bound for bound in bounds if bound is not None]
    return functools.reduce(pick, given) if given else None
