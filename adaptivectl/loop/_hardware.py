"""What lies between a law and its plant: sampling, delay, sensors and actuators."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._errors import InputError, whole_number
from ..engine import is_traced
from ._parameters import with_field
from ._part import NonNegative, Part, Positive, Real, check_shape
from ._random import sensor_noise

_LONGEST_QUEUE = 2**14
_SENSOR_FIELDS = ("noise", "bias", "quantisation")
_ACTUATOR_FIELDS: tuple[str, ...] = (
    "dead_zone",
    "saturation",
    "rate_limit",
    "lag",
    "effectiveness",
)
_ACTUATOR_FIELDS += ("minimum", "maximum")


def check_order(owner: str, minimum: Any, maximum: Any) -> None:
    if minimum is None or maximum is None or is_traced((minimum, maximum)):
        return
    low, high = np.asarray(minimum), np.asarray(maximum)
    if (low.shape == high.shape or not (low.ndim and high.ndim)) and (low > high).any():
        raise InputError(
            f"{owner}'s minimum is {low.tolist()}, and its maximum {high.tolist()}. Give a minimum "
            "that is not above the maximum."
        )


class Hardware(Part):
    """Imperfections that any controller can be run under. Each is absent unless given.

    A measurement is delayed, gets its bias and noise, and is then quantised. A command is delayed,
    and then passes the dead zone, the limits, the rate limit and lag, and any fault.
    Sensor numbers are one for all outputs or one for each; actuator numbers likewise for inputs.

    **Arguments:**

    - `sample_time`: the law runs once a sample, and its command is held until the next.
    - `delay`: from the law's command until it takes effect, with or without a sample time. Until
      the first arrives, the command is zero, or that of the loop's `trim`.
    - `sensor_delay`: how old a measurement is. Until then, the law sees the start.
    - `noise`: the standard deviation of Gaussian noise, drawn anew each sample.
    - `bias`, `quantisation`: the sensor's offset and its resolution.
    - `seed`: with the start, it fixes the noise.
    - `dead_zone`, `saturation`, `rate_limit`: each symmetric about zero.
    - `minimum`, `maximum`: limits on the actuator, of which the law is told, for its anti-windup.
    - `lag`: the time constant of a first-order actuator, which starts at rest.
    - `effectiveness`: the share of the input that is left from `fault_time` on.
    - `queue`: how many samples, or stretches of a continuous signal, can be in transit. It is
      worked out for you, unless a delay or the sample time is traced by JAX when this is made.
    """

    sample_time: Positive | None = None
    delay: NonNegative | None = None
    noise: NonNegative | None = None
    bias: Real | None = None
    quantisation: NonNegative | None = None
    seed: NonNegative = 0
    dead_zone: NonNegative | None = None
    saturation: Positive | None = None
    rate_limit: Positive | None = None
    lag: Positive | None = None
    effectiveness: Real | None = None
    fault_time: NonNegative = 0
    queue: int = 0
    minimum: Real | None = None
    maximum: Real | None = None
    sensor_delay: NonNegative | None = None

    def __check_init__(self) -> None:
        for name in ("sample_time", "delay", "sensor_delay", "seed", "fault_time"):
            if getattr(self, name) is not None:
                check_shape(f"Hardware's {name}", getattr(self, name), ())
        seed = 0 if is_traced(self.seed) else float(self.seed)
        if whole_number("Hardware's seed", seed, least=0) >= 2**31:
            raise InputError(f"Hardware's seed is {seed:g}. Give one below 2**31.")
        room = self.reserving(self.longest_delay, self.sample_time).queue
        object.__setattr__(self, "queue", room)
        check_order("Hardware", self.minimum, self.maximum)

    @property
    def longest_delay(self) -> Any:
        """The longer of `delay` and `sensor_delay`, or None if there is neither."""
        delays = [delay for delay in (self.delay, self.sensor_delay) if delay is not None]
        longer = jnp.maximum if is_traced(delays) else np.maximum
        return functools.reduce(longer, delays) if delays else None

    def reserving(self, delay: Any, sample_time: Any) -> "Hardware":
        """This hardware, with a queue that is also long enough for these two numbers."""
        if delay is None or sample_time is None or is_traced((delay, sample_time)):
            return self
        needed = math.floor(float(delay) / float(sample_time) + 1e-6) + 1
        if needed > _LONGEST_QUEUE:
            raise InputError(
                f"A delay of {float(delay):g} is {needed:,} samples of {float(sample_time):g}, "
                f"and the limit is {_LONGEST_QUEUE:,}. Give a longer sample_time."
            )
        # Powers of two, so that most new delays compile nothing.
        return with_field(self, "queue", max(self.queue, 4, 1 << (needed - 1).bit_length()))

    def check_usable(self, outputs: int, inputs: int) -> None:
        for names, count, what in (
            (_SENSOR_FIELDS, outputs, "output"),
            (_ACTUATOR_FIELDS, inputs, "input"),
        ):
            for name in names:
                if (value := getattr(self, name)) is not None:
                    why = f"one number, or one for each {what}"
                    check_shape(f"hardware.{name}", value, (), (count,), why=why)
        if self.sample_time is not None:
            if self.longest_delay is not None and not self.queue:
                raise InputError(
                    "A delay or hardware.sample_time is traced, so the number of samples "
                    "in transit is unknown. Give Hardware(queue=...), above delay / sample_time."
                )
            return
        needs_samples = ["noise", "quantisation"] + ["rate_limit"] * (self.lag is None)
        for name in needs_samples:
            if getattr(self, name) is not None:
                raise InputError(
                    f"hardware.{name} is set, but hardware.sample_time is not. Give a sample "
                    "time" + (" or a lag." if name == "rate_limit" else "; a short one if unsure.")
                )

    def sense(self, outputs: Array, start: Array, sample: Array | None) -> Array:
        """What the controller reads at sample number `sample` of the run from `start`."""
        if self.bias is not None:
            outputs = outputs + self.bias
        if self.noise is not None and sample is not None:
            outputs = outputs + self.noise * sensor_noise(self.seed, start, sample, outputs.size)
        if self.quantisation is not None:
            step = jnp.where(self.quantisation > 0, self.quantisation, 1)
            outputs = jnp.where(self.quantisation > 0, step * jnp.round(outputs / step), outputs)
        return outputs

    def demand(self, command: Array) -> Array:
        """The position that the actuator moves towards."""
        if self.dead_zone is not None:
            command = command - jnp.clip(command, -self.dead_zone, self.dead_zone)
        if self.saturation is not None:
            command = jnp.clip(command, -self.saturation, self.saturation)
        if self.minimum is not None or self.maximum is not None:
            command = jnp.clip(command, self.minimum, self.maximum)
        return command

    def command_for(self, position: Array) -> Array:
        """The command that asks for a `position` within the limits."""
        if self.dead_zone is None:
            return position
        return jnp.asarray(position + jnp.sign(position) * self.dead_zone)

    @property
    def command_limits(self) -> tuple[Array | None, Array | None]:
        """The commands that ask for `minimum` and `maximum`."""
        low, high = (v if v is None else self.command_for(v) for v in (self.minimum, self.maximum))
        return low, high

    def lag_rate(self, demand: Array, position: Array) -> Array:
        assert self.lag is not None
        rate = (demand - position) / self.lag
        return (
            rate if self.rate_limit is None else jnp.clip(rate, -self.rate_limit, self.rate_limit)
        )

    def ramp(self, demand: Array, origin: Array, elapsed: Array) -> Array:
        """The position of an actuator with a rate limit and no lag, while its demand is held."""
        assert self.rate_limit is not None
        reach = self.rate_limit * jnp.maximum(elapsed, 0)
        return jnp.clip(demand, origin - reach, origin + reach)

    def deliver(self, t: Array, position: Array) -> Array:
        if self.effectiveness is None:
            return position
        return jnp.where(t >= self.fault_time, self.effectiveness * position, position)
