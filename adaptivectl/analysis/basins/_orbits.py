"""Metrics that tell what a run has settled on, from the plant's state alone.

An adaptive loop's weights can end anywhere on a continuum while its plant ends on one attractor.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ...engine import Quintic, choose, greater
from ...loop import Interval, Metric, NonNegative, Part, Positive, Snapshot

# Outlines are taken between these shares of the run. The last three are compared.
_WINDOWS = ((0.0, 0.6), (0.6, 0.8), (0.8, 0.9), (0.9, 1.0))
# Averages are taken between these, and compared. The second spans the last three above.
HALVES = ((0.2, 0.6), (0.6, 1.0))
_OBLIQUE_DIRECTIONS = 2
_GAUSS = np.polynomial.legendre.leggauss(3)
# Laps are in step if their lengths agree to this share.
_IN_STEP = 1e-3


class View(Part):
    """The plant's state in coordinates that repeat when its motion does.

    An angle is its cosine and sine, and so is the phase of a forcing `period`. `weights` bring
    the states to like sizes where they are mixed. A difference means nothing if it is within
    `tolerance`, which is zero unless given, plus a `share` of the orbit's range.
    """

    period: Positive | None
    tolerance: NonNegative
    share: Positive
    weights: NonNegative
    angles: tuple[bool, ...]

    @property
    def size(self) -> int:
        """How many of the coordinates are the plant's."""
        return len(self.angles) + sum(self.angles)

    def circles(self, now: Snapshot) -> list[Array]:
        phases = [now.x[k] for k in np.flatnonzero(self.angles)]
        phases += [] if self.period is None else [2 * jnp.pi / self.period * now.t]
        return [wave(phase) for phase in phases for wave in (jnp.cos, jnp.sin)]

    def __call__(self, now: Snapshot) -> Array:
        plain = [now.x[k] for k, wraps in enumerate(self.angles) if not wraps]
        return jnp.stack([*plain, *self.circles(now)])

    def weighting(self) -> Array:
        """The weight of each coordinate."""
        plain = [self.weights[k] for k, wraps in enumerate(self.angles) if not wraps]
        circles = 2 * (sum(self.angles) + (self.period is not None))
        return jnp.stack([*plain, *[jnp.ones_like(self.weights[0])] * circles])

    def obliques(self) -> Array:
        """Directions, as rows. Any will do that no symmetry favours."""
        weights = self.weighting()
        rows = np.random.default_rng(0).uniform(0.5, 1, (_OBLIQUE_DIRECTIONS, weights.size))
        rows[1:, ::2] *= -1
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(weights.dtype) * weights

    def project(self, now: Snapshot) -> Array:
        """The plant's own coordinates, and then those along the `obliques`."""
        point = self(now)
        return jnp.concatenate([point[: self.size], self.obliques() @ point])

    def by_state(self, values: np.ndarray) -> np.ndarray:
        """From a size for each of the plant's coordinates, one for each of its states."""
        angles, sizes = np.array(self.angles), np.empty((len(values), len(self.angles)))
        plain, circles = np.split(values[:, : self.size], [np.sum(~angles)], axis=1)
        sizes[:, ~angles], sizes[:, angles] = plain, np.hypot(circles[:, ::2], circles[:, 1::2])
        return sizes


class Outline(Metric):
    """How far the orbit reaches along fixed directions and against them, in each window.

    Unlike a mean, this is the same over any window that holds a whole period. The oblique
    directions tell apart orbits that fill the same box, such as two swings in and out of phase.
    """

    view: View

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        # Only so that the solver's steps resolve them. In float32 it would chase their rounding.
        return self.view.circles(now) if now.t.dtype == jnp.float64 else None

    def start(self, now: Snapshot) -> PyTree:
        return tuple(jnp.full_like(jnp.tile(self.view.project(now), 2), -jnp.inf) for _ in _WINDOWS)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        # As an angle grows its tolerance loosens, until one curve cannot follow a step's turn.
        pieces = 2 if any(self.view.angles) else 1

        def within(piece: int) -> Array:
            curve = Quintic.through(lambda f: self.view.project(step.at((piece + f) / pieces)))
            return jnp.concatenate([curve.highest(), curve.negated().highest()])

        reach = functools.reduce(greater, map(within, range(pieces)))
        return tuple(
            jnp.where((step.t1 > begin * t1) & (step.t1 <= end * t1), greater(reach, most), most)
            for most, (begin, end) in zip(tally, _WINDOWS, strict=True)
        )

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.stack(tally).reshape(len(_WINDOWS), 2, -1)


class Moments(Metric):
    """The orbit's mean and deviation along each direction of an `Outline`, in each of `HALVES`.

    Time is weighted by a smooth bump. On a torus they then converge faster than any power of the
    window's length, and in noise or chaos no faster than plain averages.
    """

    view: View

    def start(self, now: Snapshot) -> PyTree:
        point = self.view.project(now)
        return point, jnp.zeros_like(point, shape=(len(HALVES), 3, point.size))

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        origin, sums = tally  # measuring from a point of the orbit loses no digits to an offset
        for node, weight in zip(*(values.tolist() for values in _GAUSS), strict=True):
            now = step.at((1 + node) / 2)
            offset = self.view.project(now) - origin
            bumps = jnp.stack([_bump((now.t / t1 - a) / (b - a)) for a, b in HALVES])
            powers = jnp.stack([jnp.ones_like(offset), offset, offset**2])
            sums += weight * (step.t1 - step.t0) / t1 * bumps[:, None, None] * powers
        early = step.t1 < HALVES[0][0] * t1
        return jnp.where(early, self.view.project(step.at(1.0)), origin), sums

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        origin, sums = tally
        mean, square = sums[:, 1] / sums[:, 0], sums[:, 2] / sums[:, 0]
        return jnp.stack([origin + mean, jnp.sqrt(greater(square - mean**2, 0.0))], axis=1)


def _bump(share: Array) -> Array:
    inside = share * (1 - share)
    return jnp.where(inside > 0, jnp.exp(-1 / greater(inside, 1e-3)), 0)


class Laps(NamedTuple):
    """The `period` in which the plant came back to where it was, the `turns` that each state made
    in it, and how many `crossings` of a plane it took. Then how many laps there were if all were
    `in_step` with the first, or else zero.
    """

    period: Any
    crossings: Any
    in_step: Any
    turns: Any

    @classmethod
    def of(cls, values: np.ndarray) -> "Laps":
        """From the values of a `Lap`."""
        return cls(values[..., 0], values[..., 1], values[..., 2], values[..., 3:])


class _Lap(NamedTuple):
    began: Array
    origin: Array
    heading: Array
    x: Array
    farthest: Array
    crossings: Array
    last: Array
    in_step: Array
    value: Array


class Lap(Metric):
    """The `Laps` from where the plant was late in the run. They are NaN if it never comes back."""

    view: View

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return None

    def start(self, now: Snapshot) -> PyTree:
        point, zero = self.view(now), jnp.zeros_like(now.t)
        unknown = jnp.full_like(now.x, jnp.nan, shape=2 + now.x.size)
        return _Lap(zero, point, jnp.zeros_like(point), now.x, zero, zero, zero, zero, unknown)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        def offset(fraction: Array | float) -> Array:
            return self.view(step.at(fraction)) - tally.origin

        # The orbit is back when it crosses the plane that it left by, at the same place.
        weights, size = self.view.weighting(), self.view.size
        ahead = Quintic.through(lambda fraction: jnp.sum(offset(fraction) * tally.heading))
        fraction = ahead.first_positive()
        farthest = greater(jnp.abs(offset(1.0) * weights)[:size].max(), tally.farthest)
        ranges = jnp.where(np.arange(weights.size) < size, farthest, greater(farthest, 2.0))
        allowed = self.view.tolerance + self.view.share * ranges
        near = jnp.abs(offset(fraction) * weights) <= 2 * allowed
        crossed = (step.t0 > tally.began) & (ahead(0.0) <= 0) & (ahead(1.0) > 0)
        lap = step.t0 + fraction * (step.t1 - step.t0) - tally.began
        turns = jnp.round((step.at(fraction).x - tally.x) / (2 * jnp.pi))
        crossings, back = tally.crossings + crossed, crossed & near.all()
        turns = jnp.where(np.array(self.view.angles), turns, 0)
        value = jnp.concatenate([jnp.stack([lap, crossings]), turns])
        value = jnp.where(back & jnp.isnan(tally.value[0]), value, tally.value)
        late = (jnp.where(back, lap, step.t0 - tally.began) - tally.last) / value[0] - 1
        strays = jnp.where(back, abs(late), late) > _IN_STEP
        in_step = jnp.where(strays, -jnp.inf, tally.in_step + back)
        last = jnp.where(back, lap, tally.last)

        now = step.at(1.0)
        heading = (self.view(now) - self.view(step.at(2 / 3))) * weights * weights
        waiting = self.start(now)._replace(began=step.t1, heading=heading)
        timing = tally._replace(
            farthest=farthest, crossings=crossings, last=last, in_step=in_step, value=value
        )
        return choose(step.t0 < _WINDOWS[1][0] * t1, waiting, timing)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        in_step = greater(tally.in_step, 0.0)[None]
        return jnp.concatenate([tally.value[:2], in_step, tally.value[2:]])


def whole_state(now: Snapshot) -> Array:
    """The plant's state and then the controller's, as a signal."""
    return ravel_pytree((now.x, now.controller_state))[0]
