"""Numbers that sum up a run, on any named signal.

A signal is a name, such as "u", "x1", "error" or "error[0]", or your own function of a
`Snapshot`. For a vector, integrals and RMS take its Euclidean norm, total variation adds its
elements, and peaks and bands take its largest element. Wrap it in `norm` to use the norm there
too. Peaks and times are found inside the solver's steps.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._errors import InputError
from ..engine import Quintic, choose_lazily, greater, lesser, may_exceed
from ._metric import Crossing, Interval, Metric, Windowed
from ._norm import length
from ._part import Positive, Real, check_shape
from ._snapshot import Snapshot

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

Signal = str | Callable[[Snapshot], Any]


def _read(signal: Signal, now: Snapshot) -> Array:
    return jnp.asarray(now[signal] if isinstance(signal, str) else signal(now), float)


class _Norm(eqx.Module):
    signal: Signal = eqx.field(static=True)

    def __call__(self, now: Snapshot) -> Array:
        return length(_read(self.signal, now))


class _OfSignal(Metric):
    """By default the signal is integrated, only so that the solver's steps resolve it."""

    signal: Signal = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not (isinstance(self.signal, str) or callable(self.signal)):
            raise InputError(f"signal is {self.signal!r}. Give a name or a function of a snapshot.")

    def read(self, now: Snapshot) -> Array:
        return _read(self.signal, now).ravel()

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return self.read(now)


class Integral(_OfSignal):
    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return _read(self.signal, now)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(integral)


class IntegralOfSize(_OfSignal):
    squared: bool
    time_weighted: bool

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        size = jnp.sum(self.read(now) ** 2) if self.squared else length(self.read(now))
        return now.t * size if self.time_weighted else size

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.where(integral < 0, 0, integral)  # some Runge-Kutta weights are negative


class RootMeanSquare(_OfSignal):
    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return jnp.sum(self.read(now) ** 2), jnp.ones_like(now.t)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        square, duration = integral
        return jnp.where(square <= 0, 0, jnp.sqrt(jnp.where(square <= 0, 1, square) / duration))


class Final(_OfSignal):
    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return None

    def start(self, now: Snapshot) -> PyTree:
        return _read(self.signal, now)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        return self.start(step.at(1.0))

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(tally)


def _raised(most: Array, read: Callable[[Snapshot], Array], step: Interval) -> Array:
    """The highest of `most` and the signal in this step.

    The curve only says where to look, so the result is a value that the signal really took.
    """
    seen = [read(step.at(fraction)) for fraction in (0.0, 1 / 3, 2 / 3, 1.0)]
    curve = Quintic.through(lambda fraction: read(step.at(fraction)))
    crests = curve.crest()
    best = read(step.at(crests[jnp.argmax(curve(crests))]))
    highest = jnp.maximum(most, jnp.max(jnp.stack([*seen, best])))
    return choose_lazily(may_exceed(seen, most), highest, most)


class Extreme(_OfSignal):
    """The highest of the signal times each of `signs`, times the first of them."""

    signs: tuple[int, ...]

    def _signed(self, now: Snapshot) -> Array:
        return jnp.concatenate([sign * self.read(now) for sign in self.signs])

    def start(self, now: Snapshot) -> PyTree:
        return self._signed(now).max()

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        return _raised(tally, self._signed, step)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(self.signs[0] * tally)


class TotalVariation(_OfSignal):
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


class _OfResponse(_OfSignal):
    """A metric of a signal on its way from where it starts to `final`."""

    final: Real

    def gap(self, now: Snapshot) -> Array:
        value = self.read(now)
        check_shape("final", self.final, (), value.shape, why="that of the signal")
        return jnp.asarray(value - self.final)

    def scalar_gap(self, now: Snapshot) -> Array:
        if self.gap(now).size != 1:
            raise InputError(
                f"{self.signal!r} has {self.gap(now).size} elements, and rise time and overshoot "
                "need one. Name an element, as in 'error[0]'."
            )
        return self.gap(now)


class SettlingTime(_OfResponse):
    band: Positive | None
    share: Positive

    def _excess(self, now: Snapshot, band: Array) -> Array:
        return jnp.concatenate([self.gap(now), -self.gap(now)]) - band

    def start(self, now: Snapshot) -> PyTree:
        band = self.share * jnp.abs(self.gap(now)).max() if self.band is None else self.band
        excess = self._excess(now, band)
        return now.t, band, Crossing.none(excess, now.t), excess.max()

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        began, band, crossing, _ = tally
        curve = Quintic.through(lambda fraction: self._excess(step.at(fraction), band))
        return began, band, crossing.keep_last(curve, step), curve(1.0).max()

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        began, _, crossing, excess = tally
        return jnp.where(excess <= 0, crossing.last_time().max() - began, jnp.nan)


class RiseTime(_OfResponse):
    levels: Real

    def __check_init__(self) -> None:
        check_shape("levels", self.levels, (2,), why="the shares that the rise runs between")

    def start(self, now: Snapshot) -> PyTree:
        return self.scalar_gap(now), Crossing.none(self.levels, now.t)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        whole, crossing = tally
        curve = Quintic.through(lambda f: 1 - self.gap(step.at(f)) / whole - self.levels)
        return whole, crossing.keep_first(curve, step)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        whole, crossing = tally
        return jnp.where(whole[0] == 0, jnp.nan, jnp.diff(crossing.first_time())[0])


class Overshoot(_OfResponse):
    def start(self, now: Snapshot) -> PyTree:
        return self.scalar_gap(now), jnp.zeros_like(now.t)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        whole, most = tally
        return whole, _raised(most, lambda now: -self.gap(now) / whole, step)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        whole, most = tally
        return jnp.where(whole[0] == 0, jnp.nan, 100 * most)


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
    signal: Signal = "error", *, final: Any = 0.0, band: Any = None, share: Any = 0.02
) -> Metric:
    """The time from which the signal stays within `band` of `final`; NaN if it ends outside.

    With no `band`, it is `share` of the signal's distance from `final` at the start.
    """
    return SettlingTime(signal, final, band, share)


def rise_time(signal: Signal = "error", *, final: Any = 0.0, levels: Any = (0.1, 0.9)) -> Metric:
    """The time between first covering two shares of the way from the start to `final`.

    It is NaN if the signal never gets that far, or starts at `final`.
    """
    return RiseTime(signal, final, levels)


def overshoot(signal: Signal = "error", *, final: Any = 0.0) -> Metric:
    """How far the signal goes past `final`, in per cent of the way there from the start.

    It is NaN if the signal starts at `final`.
    """
    return Overshoot(signal, final)
