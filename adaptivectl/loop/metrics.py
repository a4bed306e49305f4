"""Numbers that sum up a run, on any named signal.

A signal is a name, such as "u", "x1", "error" or "error[0]", or your own function of a
`Snapshot`. For a vector, integrals and RMS take its Euclidean norm, total variation adds its
elements, and peaks and bands take its largest element. Wrap it in `norm` to use the norm there
too. Peaks and times are found inside the solver's steps.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..engine import Quintic, greater, lesser
from ._snapshot import Snapshot
from .measuring._metric import Interval, Metric, OfSignal, Signal, Windowed, raised, read_signal
from .measuring._norm import length
from .measuring._step_metrics import Overshoot, RiseTime, SettlingTime

__all__ = [
    "Interval",
    "Metric",
    "final",
    "iae",
    "integral",
    "ise",
    "itae",
    "itse",
    "maximum",
    "minimum",
    "norm",
    "overshoot",
    "peak",
    "rise_time",
    "rms",
    "settling_time",
    "steady_error",
    "total_variation",
]


class _Norm(eqx.Module):
    signal: Signal = eqx.field(static=True)

    def __call__(self, now: Snapshot) -> Array:
        return length(read_signal(self.signal, now))


class Integral(OfSignal):
    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return read_signal(self.signal, now)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(integral)


class IntegralOfSize(OfSignal):
    squared: bool
    time_weighted: bool

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        size = jnp.sum(self.read(now) ** 2) if self.squared else length(self.read(now))
        return now.t * size if self.time_weighted else size

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.where(integral < 0, 0, integral)  # some Runge-Kutta weights are negative


class RootMeanSquare(OfSignal):
    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return jnp.sum(self.read(now) ** 2), jnp.ones_like(now.t)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        square, duration = integral
        return jnp.where(square <= 0, 0, jnp.sqrt(jnp.where(square <= 0, 1, square) / duration))


class Final(OfSignal):
    reads_within_steps = False

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return None

    def start(self, now: Snapshot) -> PyTree:
        return read_signal(self.signal, now)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        return self.start(step.at(1.0))

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(tally)


class Extreme(OfSignal):
    """The highest of the signal times each of `signs`, times the first of them."""

    signs: tuple[int, ...]

    def _signed(self, now: Snapshot) -> Array:
        return jnp.concatenate([sign * self.read(now) for sign in self.signs])

    def start(self, now: Snapshot) -> PyTree:
        return self._signed(now).max()

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        return raised(tally, self._signed, step)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(self.signs[0] * tally)


class TotalVariation(OfSignal):
    def start(self, now: Snapshot) -> PyTree:
        return jnp.zeros_like(now.t), self.read(now)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        total, last = tally
        curve = Quintic.through(lambda fraction: self.read(step.at(fraction)))
        turns = curve.crest(), curve.negated().crest()
        end = self.read(step.at(1.0))
        # The curve only says where to look: across a kink its own turns have false derivatives.
        read = jax.vmap(lambda fraction, k: self.read(step.at(fraction))[k])
        early, late = (read(f, jnp.arange(end.size)) for f in (lesser(*turns), greater(*turns)))
        path = jnp.stack([last, curve(0.0), early, late, end])
        return total + jnp.abs(jnp.diff(path, axis=0)).sum(), end

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(tally[0])


def norm(signal: Signal) -> Signal:
    """The Euclidean norm of a signal, as a signal."""
    return _Norm(signal)


def integral(signal: Signal) -> Metric:
    """The integral of the signal over time. Given a function, this is your own cost."""
    return Integral(signal)


def ise(signal: Signal = "error") -> Metric:
    """The integral of the squared norm."""
    return IntegralOfSize(signal, squared=True, time_weighted=False)


def iae(signal: Signal = "error") -> Metric:
    """The integral of the norm."""
    return IntegralOfSize(signal, squared=False, time_weighted=False)


def itse(signal: Signal = "error") -> Metric:
    """The integral of time times the squared norm."""
    return IntegralOfSize(signal, squared=True, time_weighted=True)


def itae(signal: Signal = "error") -> Metric:
    """The integral of time times the norm."""
    return IntegralOfSize(signal, squared=False, time_weighted=True)


def rms(signal: Signal = "error") -> Metric:
    """The root mean square of the norm."""
    return RootMeanSquare(signal)


def final(signal: Signal = "error") -> Metric:
    """The value at the end of the run. For a vector, it is a vector."""
    return Final(signal)


def peak(signal: Signal = "error") -> Metric:
    """The largest absolute value."""
    return Extreme(signal, (1, -1))


def maximum(signal: Signal) -> Metric:
    """The highest value."""
    return Extreme(signal, (1,))


def minimum(signal: Signal) -> Metric:
    """The lowest value."""
    return Extreme(signal, (-1,))


def steady_error(signal: Signal = "error") -> Metric:
    """The largest absolute value in the last tenth of the run."""
    return Windowed(peak(signal), 0.9, relative=True)


def total_variation(signal: Signal = "u") -> Metric:
    """The sum of all rises and falls, jumps included: a measure of chattering and wear."""
    return TotalVariation(signal)


def settling_time(
    signal: Signal = "error", *, final: Any = None, band: Any = None, share: Any = 0.02
) -> Metric:
    """The time from the step until the signal stays within `band` of its final value.

    The step is the last jump of the reference, or else the start. By default `final` is where the
    signal comes to rest, and `band` is `share` of the way there. A `band` given alone is about
    zero, or about an output's reference. It is NaN if the run has not settled or makes no step.
    """
    return SettlingTime(signal, final, None, band, share)


def rise_time(signal: Signal = "error", *, final: Any = None, levels: Any = (0.1, 0.9)) -> Metric:
    """The time between first covering two shares of the way from the step to the final value.

    The step and `final` are as for `settling_time`. It is NaN if the signal never gets that far,
    starts at its final value or, with no `final`, has not settled to 5%.
    """
    return RiseTime(signal, final, None, levels)


def overshoot(signal: Signal = "error", *, final: Any = None) -> Metric:
    """How far the signal goes past its final value, in per cent of the way there from the step.

    The step and `final` are as for `settling_time`. It is NaN if the signal starts at its final
    value or, with no `final`, has not settled to 5%.
    """
    return Overshoot(signal, final)
