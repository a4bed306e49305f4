"""Metrics that tell what a run has settled on, from the plant's state alone.

An adaptive loop's weights can end anywhere on a continuum while its plant ends on one attractor.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ...engine import Quintic, choose, greater
from ...loop import Interval, Metric, NonNegative, Part, Positive, Snapshot

# Outlines are taken between these shares of the run. The last three are compared.
_WINDOWS = ((0.0, 0.6), (0.6, 0.8), (0.8, 0.9), (0.9, 1.0))
_OBLIQUE_DIRECTIONS = 2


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

    def _project(self, now: Snapshot) -> Array:
        point = self.view(now)
        return jnp.concatenate([point[: self.view.size], self.view.obliques() @ point])

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        # Only so that the solver's steps resolve them. In float32 it would chase their rounding.
        return self.view.circles(now) if now.t.dtype == jnp.float64 else None

    def start(self, now: Snapshot) -> PyTree:
        return tuple(jnp.full_like(jnp.tile(self._project(now), 2), -jnp.inf) for _ in _WINDOWS)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        # As an angle grows its tolerance loosens, until one curve cannot follow a step's turn.
        pieces = 2 if any(self.view.angles) else 1

        def within(piece: int) -> Array:
            curve = Quintic.through(lambda f: self._project(step.at((piece + f) / pieces)))
            return jnp.concatenate([curve.highest(), curve.negated().highest()])

        reach = functools.reduce(greater, map(within, range(pieces)))
        return tuple(
            jnp.where((step.t1 > begin * t1) & (step.t1 <= end * t1), greater(reach, most), most)
            for most, (begin, end) in zip(tally, _WINDOWS, strict=True)
        )

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.stack(tally).reshape(len(_WINDOWS), 2, -1)


class _Lap(NamedTuple):
    began: Array
    origin: Array
    heading: Array
    x: Array
    farthest: Array
    value: Array


class Lap(Metric):
    """The time that the plant takes to come back to where it was late in the run, and then the
    turns that each state has made. All are NaN if it never does.
    """

    view: View

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return None

    def start(self, now: Snapshot) -> PyTree:
        point, zero = self.view(now), jnp.zeros_like(now.t)
        unknown = jnp.full_like(now.x, jnp.nan, shape=1 + now.x.size)
        return _Lap(zero, point, jnp.zeros_like(point), now.x, zero, unknown)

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
        value = jnp.append(lap, jnp.where(np.array(self.view.angles), turns, 0))
        value = jnp.where(crossed & near.all() & jnp.isnan(tally.value[0]), value, tally.value)

        now = step.at(1.0)
        heading = (self.view(now) - self.view(step.at(2 / 3))) * weights * weights
        waiting = self.start(now)._replace(began=step.t1, heading=heading)
        timing = tally._replace(farthest=farthest, value=value)
        return choose(step.t0 < _WINDOWS[1][0] * t1, waiting, timing)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(tally.value)


def whole_state(now: Snapshot) -> Array:
    """The plant's state and then the controller's, as a signal."""
    return ravel_pytree((now.x, now.controller_state))[0]
