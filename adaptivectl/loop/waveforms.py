"""Functions of time, for references and disturbances. Solvers land on their jumps."""

import abc
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._errors import InputError, unknown
from ..engine import is_traced, lesser
from ._part import NonNegative, Part, Positive, Real, check_shape
from ._random import Draw

__all__ = ["Constant", "Function", "Noise", "Pulse", "Sine", "Step", "Sum", "Table", "Waveform"]

DRAWS_PER_TIME_CONSTANT = 16


class Waveform(Part):
    """A vector that depends on time. A subclass gives `at` and, if it jumps, `next_jump`.

    Waveforms add. One that is a field of a plant or a controller has its jumps honoured too.
    `given` is False only for the zero that a law receives when its loop has no reference.
    """

    given: ClassVar[bool] = True

    @abc.abstractmethod
    def at(self, t: Array) -> Array:
        """The value, a number or a vector. At a jump, it is the value after."""

    def next_jump(self, t: Array) -> Array | None:
        """The first time after `t` at which the value or its slope jumps: infinity if no more
        are to come, and None if it never does.
        """
        return None

    def __call__(self, t: Array | float) -> Array:
        """The value, as a vector."""
        return jnp.atleast_1d(jnp.asarray(self.at(jnp.asarray(t, float)), float))

    def derivative(self, t: Array | float, order: int = 1) -> Array:
        """A derivative with respect to time, by autodiff."""
        if order == 0:
            return self(t)
        t = jnp.asarray(t, float)
        return jax.jvp(lambda t: self.derivative(t, order - 1), (t,), (jnp.ones_like(t),))[1]

    def __add__(self, other: "Waveform") -> "Sum":
        return Sum((self, other))


def first_after(t: Array, times: Any) -> Array:
    """The least of `times` that is after `t`, or infinity."""
    times = jnp.asarray(times, float)
    return jnp.min(jnp.where(times > t, times, jnp.inf))


def earliest(times: Iterable[Array | None]) -> Array | None:
    given = [time for time in times if time is not None]
    return functools.reduce(lesser, given) if given else None


class Constant(Waveform):
    """`value` at all times."""

    value: Real

    def at(self, t: Array) -> Array:
        return jnp.asarray(self.value)


class Step(Waveform):
    """`before` until `time`, and `value` from then on."""

    value: Real = 1.0
    time: NonNegative = 0.0
    before: Real = 0.0

    def at(self, t: Array) -> Array:
        return jnp.where(t >= self.time, self.value, self.before)

    def next_jump(self, t: Array) -> Array:
        return first_after(t, self.time)


class Pulse(Waveform):
    """`value` for `duration` from `time` on, and zero otherwise."""

    value: Real
    time: NonNegative
    duration: Positive

    def at(self, t: Array) -> Array:
        return jnp.where((t >= self.time) & (t < self.time + self.duration), self.value, 0)

    def next_jump(self, t: Array) -> Array:
        return lesser(first_after(t, self.time), first_after(t, self.time + self.duration))


class Sine(Waveform):
    """offset + amplitude sin(frequency t + phase), with `frequency` in radians a second."""

    amplitude: Real = 1.0
    frequency: Real = 1.0
    phase: Real = 0.0
    offset: Real = 0.0

    def at(self, t: Array) -> Array:
        return self.offset + self.amplitude * jnp.sin(self.frequency * t + self.phase)


class Function(Waveform):
    """Your own `function(t)`, written in `jax.numpy`. List the times of any `jumps`."""

    function: Callable[[Array], Any] = eqx.field(static=True)
    jumps: Real | None = None

    def at(self, t: Array) -> Array:
        return jnp.asarray(self.function(t))

    def next_jump(self, t: Array) -> Array | None:
        return None if self.jumps is None or not self.jumps.size else first_after(t, self.jumps)


class Table(Waveform):
    """`values` at `times`, joined by lines or held. Outside the table, the end values hold.

    `values` has one row for each time, and may have several columns. A repeated time is a jump.
    """

    times: Real
    values: Real
    interpolation: Literal["linear", "hold"] = "linear"

    def __check_init__(self) -> None:
        if self.interpolation not in ("linear", "hold"):
            raise unknown("interpolation", self.interpolation, ("linear", "hold"))
        if self.times.ndim != 1 or self.times.size < 2:
            raise InputError(f"Table's times has shape {self.times.shape}. List two or more.")
        shape = (self.times.size, *self.values.shape[1:2])
        check_shape("Table's values", self.values, shape, why="one row for each time")
        if not is_traced(self.times):
            times = np.asarray(self.times)
            for row in np.flatnonzero(np.diff(times) < 0)[:1]:
                raise InputError(
                    f"Table's times go from {times[row]:g} to {times[row + 1]:g} at index "
                    f"{row + 1}. Give times that increase."
                )

    def _passed(self, t: Array) -> Array:
        return jnp.searchsorted(self.times, t, side="right")

    def at(self, t: Array) -> Array:
        passed, last = self._passed(t), self.times.size - 1
        left, right = jnp.clip(passed - 1, 0, last), jnp.clip(passed, 0, last)
        if self.interpolation == "hold":
            return jnp.asarray(self.values[left])
        width = jnp.where(left == right, 1, self.times[right] - self.times[left])
        share = (t - self.times[left]) / width
        return jnp.asarray(self.values[left] + share * (self.values[right] - self.values[left]))

    def next_jump(self, t: Array) -> Array:
        return first_after(t, self.times[jnp.minimum(self._passed(t), self.times.size - 1)])


class Noise(Waveform):
    """Gaussian noise of mean zero, for a disturbance, a reference, or a field of a plant.

    **Arguments:**

    - `deviation`: the standard deviation; for white noise, that of its integral over unit time. A
      list gives as many independent signals.
    - `correlation_time`: over which the correlation falls to 1/e. With none, the noise is white.
    - `seed`: fixes the path. Give each noise in a loop its own, unless they are to be the same.
    - `interval`: the time between draws. By default it is short beside the correlation time, the
      loop's fastest mode, its sample time and, for white noise, the run.
    """

    deviation: NonNegative
    correlation_time: Positive | None = None
    seed: NonNegative = 0
    interval: Positive | None = None

    def __check_init__(self) -> None:
        check_shape("Noise's deviation", self.deviation, (), (self.deviation.size,))
        for name in ("correlation_time", "seed", "interval"):
            if getattr(self, name) is not None:
                check_shape(f"Noise's {name}", getattr(self, name), ())
        if not is_traced(self.seed) and float(self.seed) >= 2**32:
            raise InputError(f"Noise's seed is {float(self.seed):g}. Give one below 2**32.")

    def at(self, t: Array) -> Array:
        """Outside a run, the path is drawn from its start for each call."""
        memory: Any = self.correlation_time
        interval: Any = self.interval
        if interval is None and memory is None:
            raise InputError(
                "White noise takes its interval from a run, so it has values only as a loop's "
                "disturbance or in a field of its plant. Put it there, or give it an interval."
            )
        piece = Draw.piece(
            memory / DRAWS_PER_TIME_CONSTANT if interval is None else interval, memory
        )
        draw = jax.lax.while_loop(
            lambda draw: (draw.number + 1) * piece <= t,
            lambda draw: draw.following(piece, memory),
            Draw.first(self.seed, self.deviation.size, piece, memory),
        )
        return jnp.asarray(self.deviation * draw.level)


class Sum(Waveform):
    """The sum of several waveforms. `a + b` makes one."""

    terms: tuple[Waveform, ...]

    def at(self, t: Array) -> Array:
        return functools.reduce(jnp.add, (term(t) for term in self.terms))

    def next_jump(self, t: Array) -> Array | None:
        return earliest(term.next_jump(t) for term in self.terms)

    def __add__(self, other: Waveform) -> "Sum":
        return Sum((*self.terms, other))


def as_waveform(value: Any) -> Waveform | None:
    """A waveform from one, from a function of time, or from a constant."""
    if value is None or isinstance(value, Waveform):
        return value
    return Function(value) if callable(value) else Constant(value)
