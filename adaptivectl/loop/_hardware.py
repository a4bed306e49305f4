"""What lies between a law and its plant: sampling, delay, sensors and actuators."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from jaxtyping import Array

from .._errors import InputError, whole_number
from ..engine import is_traced
from ._parameters import with_field
from ._part import NonNegative, Part, Positive, Real, check_shape

_LONGEST_QUEUE = 2**14
_SENSOR_FIELDS = ("noise", "bias", "quantisation")
_ACTUATOR_FIELDS = ("dead_zone", "saturation", "rate_limit", "lag", "effectiveness")


class Hardware(Part):
    """Imperfections that any controller can be run under. Each is absent unless given.

    A measurement gets its bias and noise, and is then quantised. A command is delayed, and then
    passes the dead zone, the saturation, the rate limit and lag, and the loss of effectiveness.
    Sensor numbers are one for all outputs or one for each; actuator numbers likewise for inputs.

    **Arguments:**

    - `sample_time`: the law runs once a sample, and its command is held until the next.
    - `delay`: from a sample until its command takes effect; any fraction of a sample.
      The input is zero until the first command arrives.
    - `noise`: the standard deviation of Gaussian noise, drawn anew each sample.
    - `bias`, `quantisation`: the sensor's offset and its resolution.
    - `seed`: with the start, it fixes the noise.
    - `dead_zone`, `saturation`, `rate_limit`: each symmetric about zero.
    - `lag`: the time constant of a first-order actuator, which starts at zero.
    - `effectiveness`: the share of the input that is left from `fault_time` on.
    - `queue`: how many commands can be in transit. It is worked out for you, unless the delay
      or the sample time is traced by JAX when this object is made.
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

    def __check_init__(self) -> None:
        for name in ("sample_time", "delay", "seed", "fault_time"):
            if getattr(self, name) is not None:
                check_shape(f"Hardware's {name}", getattr(self, name), ())
        seed = 0 if is_traced(self.seed) else float(self.seed)
        if whole_number("Hardware's seed", seed, least=0) >= 2**31:
            raise InputError(f"Hardware's seed is {seed:g}. Give one below 2**31.")
        object.__setattr__(self, "queue", self.reserving(self.delay, self.sample_time).queue)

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
            if self.delay is not None and not self.queue:
                raise InputError(
                    "hardware.delay or hardware.sample_time is traced, so the number of commands "
                    "in transit is unknown. Give Hardware(queue=...), above delay / sample_time."
                )
            return
        needs_samples = ["delay", "noise", "quantisation"] + ["rate_limit"] * (self.lag is None)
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
            outputs = outputs + self.noise * _normal(self.seed, start, sample, outputs.size)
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
        return command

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


def _normal(seed: Array, start: Array, sample: Array, count: int) -> Array:
    """Standard normal numbers that depend on nothing but the arguments.

    So a run gets the same noise wherever it falls in a batch, and each start gets its own.
    """

    def scramble(*words: Any) -> Any:
        # Under `vmap`, JAX's primitive needs all four words batched if one is, so each gets a
        # zero that depends on them all.
        zero = 0 * sum(jnp.uint32(word) for word in words)
        return threefry2x32_p.bind(*(zero + jnp.uint32(word) for word in words))

    seed, start, sample = jax.lax.stop_gradient((seed, start, sample))
    rounded = jnp.where(start == 0, 0, start).astype(jnp.float32)
    bits = jax.lax.bitcast_convert_type(rounded, jnp.uint32)
    key = [w.sum(dtype=jnp.uint32) for w in scramble(seed, 0, bits, np.arange(start.size))]
    words = scramble(*key, sample, np.arange((count + 1) // 2))
    first, second = ((word.astype(start.dtype) + 0.5) * 2.0**-32 for word in words)
    radius, angle = jnp.sqrt(-2 * jnp.log(first)), 2 * jnp.pi * second
    return jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)])[:count]
