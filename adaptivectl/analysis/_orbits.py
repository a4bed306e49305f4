"""Metrics that tell what a run has settled on, from the plant's state alone.

An adaptive loop's weights can end anywhere on a continuum while its plant ends on one attractor.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..engine import Quintic, choose, greater
from ..loop import Interval, Metric, Part, Positive, Snapshot

# Outlines are taken between these shares of the run, and compared.
_WINDOWS = ((0.6, 0.8), (0.8, 0.9), (0.9, 1.0))
_OBLIQUE_DIRECTIONS = 2
# The solver's own error, in units of rtol times the size of the state.
_SOLVER_SLACK = 10


class View(Part):
    """The plant's state in coordinates that repeat when its motion does.

    An angle is its cosine and sine, and so is the phase of a forcing `period`.
    """

    period: Positive | None
    tolerance: Positive
    rtol: Positive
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

    def allowance(self, extent: Any, magnitude: Any) -> Any:
        """The difference that means nothing, in a coordinate with this range and size."""
        return self.tolerance * (1 + extent) + _SOLVER_SLACK * self.rtol * magnitude


class Shape(NamedTuple):
    """An `Outline`'s value, by name. Any leading axes are kept.

    **Attributes:** `drift`, the change between two windows, in allowances; `still`, whether the
    plant is at rest; `reach`, the orbit's reach along each direction and then against each.
    """

    drift: Any
    still: Any
    reach: Any

    @classmethod
    def of(cls, values: np.ndarray) -> "Shape":
        return cls(values[..., 0], values[..., 1] == 1, values[..., 2:])


def allowances(view: View, reach: Any) -> Any:
    """The allowance for each entry of `reach`."""
    half = reach.shape[-1] // 2
    opposite = reach[..., np.roll(np.arange(2 * half), half)]
    return view.allowance(reach + opposite, abs(reach))


class Outline(Metric):
    """How far the orbit reaches along fixed directions, late in the run.

    Unlike a mean, this is the same over any window that holds a whole period. The oblique
    directions tell apart orbits that fill the same box, such as two swings in and out of phase.
    """

    view: View

    def _project(self, now: Snapshot) -> Array:
        point = self.view(now)
        # Any directions will do that no symmetry favours.
        oblique = np.random.default_rng(0).uniform(0.5, 1, (_OBLIQUE_DIRECTIONS, point.size))
        oblique[1:, ::2] *= -1
        oblique /= np.linalg.norm(oblique, axis=1, keepdims=True)
        return jnp.concatenate([point[: self.view.size], oblique.astype(point.dtype) @ point])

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
        def compared(before: Array, after: Array) -> tuple[Array, Array]:
            return jnp.max(jnp.abs(after - before) / allowances(self.view, after)), after

        early, middle, late = tally
        high, against = (side[: self.view.size] for side in late.reshape(2, -1))
        motion = jnp.max((high + against) / (2 * self.view.allowance(0, jnp.abs(high))))
        # Tenths need less time to settle. Fifths hold a longer period.
        tenths, fifths = compared(middle, late), compared(early, greater(middle, late))
        moving = choose(tenths[0] <= 1, tenths, fifths)
        drift, reach = choose(motion <= 1, (motion, late), moving)
        return jnp.concatenate([jnp.stack([drift, (motion <= 1).astype(drift.dtype)]), reach])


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
        ahead = Quintic.through(lambda fraction: jnp.sum(offset(fraction) * tally.heading))
        fraction = ahead.first_positive()
        farthest = greater(jnp.abs(offset(1.0)).max(), tally.farthest)
        near = jnp.abs(offset(fraction)) <= 2 * self.view.allowance(farthest, jnp.abs(tally.origin))
        crossed = (step.t0 > tally.began) & (ahead(0.0) <= 0) & (ahead(1.0) > 0)
        lap = step.t0 + fraction * (step.t1 - step.t0) - tally.began
        turns = jnp.round((step.at(fraction).x - tally.x) / (2 * jnp.pi))
        value = jnp.append(lap, jnp.where(np.array(self.view.angles), turns, 0))
        value = jnp.where(crossed & near.all() & jnp.isnan(tally.value[0]), value, tally.value)

        now = step.at(1.0)
        heading = self.view(now) - self.view(step.at(2 / 3))
        waiting = self.start(now)._replace(began=step.t1, heading=heading)
        timing = tally._replace(farthest=farthest, value=value)
        return choose(step.t0 < _WINDOWS[0][0] * t1, waiting, timing)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(tally.value)


def whole_state(now: Snapshot) -> Array:
    """The plant's state and then the controller's, as a signal."""
    return ravel_pytree((now.x, now.controller_state))[0]
