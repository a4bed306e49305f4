"""When a sampled loop measures, computes and acts, and what is in transit meanwhile."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..compiler import Ring
from ..engine import choose
from ._hardware import Hardware
from ._processor import Memory


class _Queue(NamedTuple):
    """Vectors numbered from 0, of which `total` have come."""

    total: Array
    newest: Array
    ring: Ring

    def get(self, number: Array) -> Array:
        lost = self.total - number > self.ring.length
        stored = jnp.where(lost, jnp.nan, self.ring.read(number))
        return jnp.where(number >= self.total - 1, self.newest, stored)

    def pushed(self, due: Array, vector: Array) -> "_Queue":
        # The ring gets an entry a step late, so that it is not needed before the first step.
        ring = self.ring.write(self.total - 1, self.newest)
        return _Queue(*choose(due, (self.total + 1, vector), self[:2]), ring)


class Sample(NamedTuple):
    """The last sample's `command`, the `state` that the law saw, and its `signals`."""

    command: Array
    state: PyTree
    signals: dict[str, Array]
    memory: Memory


class Arrival(NamedTuple):
    """The last command to reach the actuator, when it did, and where the actuator then stood."""

    total: Array
    command: Array
    time: Array
    origin: Array

    def position(self, hardware: Hardware, t: Array) -> Array:
        """Where an actuator with no lag is."""
        demand = hardware.demand(self.command)
        if hardware.rate_limit is None or hardware.lag is not None:
            return demand
        return hardware.ramp(demand, self.origin, t - self.time)

    def after(self, hardware: Hardware, due: Array, t: Array, command: Array) -> "Arrival":
        return choose(due, Arrival(self.total + 1, command, t, self.position(hardware, t)), self)


class Sampling(NamedTuple):
    """What a sampled loop holds, after `total` samples.

    `commands` and `readings` are those in transit. Readings up to number `first_reading` were due
    before the run began, and are its `first_outputs`.
    """

    total: Array
    last: Sample
    arrived: Arrival
    commands: _Queue | None = None
    readings: _Queue | None = None
    first_reading: Array | None = None
    first_outputs: Array | None = None

    @classmethod
    def start(cls, hardware: Hardware, blank: Sample, outputs: Array) -> Self:
        """Before the first sample, with the command in `blank` on its way all along."""
        zero, idle = jnp.zeros_like(outputs, shape=()), blank.command
        held = cls(zero, blank, Arrival(zero, idle, zero, hardware.demand(idle)))
        if hardware.delay is not None:
            held = held._replace(commands=_Queue(zero, idle, Ring.of(idle, hardware.queue)))
        if hardware.sensor_delay is None:
            return held
        samples = jax.lax.stop_gradient(hardware.sensor_delay / hardware.sample_time)
        first = jnp.floor(nudged(samples))
        readings = _Queue(first + 1, outputs, Ring.of(outputs, hardware.queue + 1))
        return held._replace(readings=readings, first_reading=first, first_outputs=outputs)

    def next_break(self, hardware: Hardware) -> Array:
        due = self.total * hardware.sample_time
        for time in (self._arrival_time(hardware), self._reading_time(hardware)):
            if time is not None:
                due = jnp.where(nudged(time) < due, time, due)
        return due

    def _arrival_time(self, hardware: Hardware) -> Array | None:
        return self.commands and self.arrived.total * hardware.sample_time + hardware.delay

    def _reading_time(self, hardware: Hardware) -> Array | None:
        return self.readings and self.readings.total * hardware.sample_time - hardware.sensor_delay

    def tick(
        self,
        hardware: Hardware,
        t: Array,
        measure: Callable[[Arrival], Array],
        compute: Callable[[Array], Sample],
    ) -> Self:
        """With the arrival, the reading and the sample that are due at `t`, if any.

        `measure` gives the plant's outputs under an arrival, and `compute` a sample from them.
        """
        now, arrived, commands, readings = nudged(t), self.arrived, self.commands, self.readings
        due = arriving = now >= self.total * hardware.sample_time
        acting = arrived
        if commands is not None:
            arriving = now >= self._arrival_time(hardware)
            waits, waiting = arrived.total < self.total, commands.get(arrived.total)
            acting = arrived.after(hardware, arriving & waits, t, waiting)
        outputs = measure(acting)
        if readings is not None:
            # The time is a difference, so its rounding is that of the delay.
            reading = nudged(t + hardware.sensor_delay) >= readings.total * hardware.sample_time
            earlier = jnp.where(
                self.total <= self.first_reading, self.first_outputs, readings.get(self.total)
            )
            fresh, readings = self.total >= readings.total, readings.pushed(reading, outputs)
            outputs = jnp.where(fresh, outputs, earlier)
        total, last = choose(due, (self.total + 1, compute(outputs)), (self.total, self.last))
        command = last.command
        if commands is not None:
            commands, command = commands.pushed(due, command), jnp.where(waits, waiting, command)
            arriving &= waits | due
        arrived = arrived.after(hardware, arriving, t, command)
        return self._replace(
            total=total, last=last, arrived=arrived, commands=commands, readings=readings
        )


def nudged(t: Array) -> Array:
    """Just after `t`, so that times which differ only by rounding total as one."""
    return t * (1 + 4 * jnp.finfo(t.dtype).eps)
