"""What a metric is, and how metrics combine."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._errors import InputError
from ...engine import Quintic, choose, choose_lazily, is_traced, lesser, may_exceed
from .._parameters import with_field
from .._part import NonNegative, Part, Real
from .._snapshot import Snapshot
from ..waveforms import earliest, first_after


class Interval(NamedTuple):
    """One step of the solver. `at(fraction)` is the loop that far through it."""

    t0: Array
    t1: Array
    at: Callable[[Array | float], Snapshot]


class Metric(Part):
    """A number worked out as a run goes, so that no trajectory is stored.

    Metrics add and scale: `itse("u") + 0.01 * itse("x")`. Calling one on a run measures it.
    A subclass gives `value`, with `integrand` or with `start` and `observe`.
    """

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        """What to integrate over time. The solver holds the integral to its tolerances."""
        return None

    def start(self, now: Snapshot) -> PyTree:
        """The tally before the first step."""
        return None

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        """The tally after one more step."""
        return tally

    @abc.abstractmethod
    def value(self, integral: PyTree, tally: PyTree) -> Array:
        """The metric, from the integral and the tally at the end."""

    def next_jump(self, t: Array, t1: Array) -> Array | None:
        """As for a waveform: the next time that a step must land on."""
        return None

    def hindsight(self, tally: PyTree) -> PyTree:
        """What a second pass must know from its start: NaN where the run needs none."""
        return None

    def with_hindsight(self, hindsight: PyTree) -> "Metric":
        """This metric for the second pass."""
        return self

    def for_window(self) -> "Metric":
        """This metric as `between` measures it."""
        return self

    @property
    def reads_within_steps(self) -> bool:
        """Whether it picks moments, such as a peak's, where a jump has no plain derivative."""
        return type(self).observe != Metric.observe

    def between(self, begin: Any, end: Any = None) -> "Metric":
        """This metric over part of the run. Settling counts from `begin`."""
        return Windowed(self, begin, end)

    def __call__(self, run: Any) -> Array:
        return run.measure({"metric": self})["metric"]

    def __add__(self, other: "Metric") -> "Metric":
        return WeightedSum((self, other), [1, 1]) if isinstance(other, Metric) else NotImplemented

    def __sub__(self, other: "Metric") -> "Metric":
        return self + -1 * other

    def __mul__(self, weight: Any) -> "Metric":
        return NotImplemented if isinstance(weight, Metric) else WeightedSum((self,), [weight])

    __rmul__ = __mul__


Signal = str | Callable[[Snapshot], Any]


def read_signal(signal: Signal, now: Snapshot) -> Array:
    return jnp.asarray(now[signal] if isinstance(signal, str) else signal(now), float)


class OfSignal(Metric):
    """By default the signal is integrated, only so that the solver's steps resolve it."""

    signal: Signal = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not (isinstance(self.signal, str) or callable(self.signal)):
            raise InputError(f"signal is {self.signal!r}. Give a name or a function of a snapshot.")

    def read(self, now: Snapshot) -> Array:
        return read_signal(self.signal, now).ravel()

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return self.read(now)


def raised(most: Array, read: Callable[[Snapshot], Array], step: Interval) -> Array:
    """The highest of `most` and the signal in this step.

    The curve only says where to look, so the result is a value that the signal really took.
    """
    seen = [read(step.at(fraction)) for fraction in (0.0, 1 / 3, 2 / 3, 1.0)]
    curve = Quintic.through(lambda fraction: read(step.at(fraction)))
    crests = curve.crest()
    best = read(step.at(crests[jnp.argmax(curve(crests))]))
    highest = jnp.maximum(most, jnp.max(jnp.stack([*seen, best])))
    return choose_lazily(may_exceed(seen, most), highest, most)


class WeightedSum(Metric):
    terms: tuple[Metric, ...]
    weights: Real

    @property
    def reads_within_steps(self) -> bool:
        return any(term.reads_within_steps for term in self.terms)

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return tuple(term.integrand(now, t1) for term in self.terms)

    def start(self, now: Snapshot) -> PyTree:
        return tuple(term.start(now) for term in self.terms)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        return tuple(
            term.observe(own, step, t1) for term, own in zip(self.terms, tally, strict=True)
        )

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        parts = zip(self.weights, self.terms, integral, tally, strict=True)
        return functools.reduce(jnp.add, (w * term.value(*own) for w, term, *own in parts))

    def next_jump(self, t: Array, t1: Array) -> Array | None:
        return earliest(term.next_jump(t, t1) for term in self.terms)

    def hindsight(self, tally: PyTree) -> PyTree:
        return tuple(term.hindsight(own) for term, own in zip(self.terms, tally, strict=True))

    def with_hindsight(self, hindsight: PyTree) -> Metric:
        pairs = zip(self.terms, hindsight, strict=True)
        return with_field(self, "terms", tuple(term.with_hindsight(own) for term, own in pairs))

    def for_window(self) -> Metric:
        return with_field(self, "terms", tuple(term.for_window() for term in self.terms))


class Windowed(Metric):
    """`metric` from `begin` to `end`, which are shares of the run if `relative`.

    To that metric, the run ends with the window. It is NaN if the run ends before it begins.
    """

    metric: Metric
    begin: NonNegative
    end: NonNegative | None = None
    relative: bool = False

    def __check_init__(self) -> None:
        known = self.end is not None and not is_traced((self.begin, self.end))
        if known and np.asarray(self.end) <= np.asarray(self.begin):
            raise InputError(f"The window ends at {self.end}. Give a time after {self.begin}.")
        object.__setattr__(self, "metric", self.metric.for_window())

    @property
    def reads_within_steps(self) -> bool:
        return self.metric.reads_within_steps

    def _edges(self, t1: Array) -> tuple[Array, Array]:
        unit = t1 if self.relative else 1
        return self.begin * unit, t1 if self.end is None else lesser(self.end * unit, t1)

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        begin, end = self._edges(t1)
        inside = (now.t >= begin) & (now.t < end)
        return jax.tree.map(lambda v: jnp.where(inside, v, 0), self.metric.integrand(now, end))

    def start(self, now: Snapshot) -> PyTree:
        return jnp.zeros_like(now.t), self.metric.start(now)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        begin, end = self._edges(t1)
        opened, inner = tally
        inner = choose(opened == 0, self.metric.start(step.at(0.0)), inner)
        observed = jnp.ones_like(opened), self.metric.observe(inner, step, end)
        return choose((step.t0 >= begin) & (step.t0 < end), observed, tally)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.where(tally[0] == 0, jnp.nan, self.metric.value(integral, tally[1]))

    def next_jump(self, t: Array, t1: Array) -> Array | None:
        begin, end = self._edges(t1)
        return earliest([first_after(t, begin), first_after(t, end), self.metric.next_jump(t, end)])

    def hindsight(self, tally: PyTree) -> PyTree:
        return self.metric.hindsight(tally[1])

    def with_hindsight(self, hindsight: PyTree) -> Metric:
        return with_field(self, "metric", self.metric.with_hindsight(hindsight))


class Crossing(NamedTuple):
    """The step in which each element of a signal was last, or first, above zero.

    Only that step's curve is kept, so its root is found once, at the end.
    """

    curve: Quintic
    t0: Array
    duration: Array

    @classmethod
    def none(cls, like: Array, t: Array) -> "Crossing":
        zero = jnp.zeros_like(like)
        return cls(Quintic.constant(zero - 1), zero + t, zero)

    def keep_last(self, curve: Quintic, step: Interval) -> "Crossing":
        above = ~(curve.highest() <= 0)  # NaN counts as above
        return choose(above, Crossing(curve, step.t0, step.t1 - step.t0), self)

    def keep_first(self, curve: Quintic, step: Interval) -> "Crossing":
        return choose(self.duration > 0, self, self.keep_last(curve, step))

    def last_time(self) -> Array:
        return self.t0 + self.duration * self.curve.last_positive()

    def first_time(self) -> Array:
        time = self.t0 + self.duration * self.curve.first_positive()
        return jnp.where(self.duration > 0, time, jnp.nan)


def checked_metrics(metrics: Any) -> dict[str, Metric]:
    named = isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)
    if not named or not all(isinstance(metric, Metric) for metric in metrics.values()):
        raise InputError(
            f"metrics is {metrics!r}. Give names with metrics, as in "
            "{'effort': ac.metrics.itse('u')}."
        )
    return dict(metrics)
