"""Continuous stand-ins for what has no useful gradient: converging, and settling in time."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..engine import Quintic, greater, lesser
from ..loop import Interval, Metric, Plant, Real, Snapshot, Windowed
from ..loop.metrics import SettlingTime

# How near a plant's limit, as a share of the margin at its default start, begins to count.
_NEAR_LIMIT = 0.3
# This power of time puts three quarters of the weight in the last tenth of the run.
_LATENESS = 12
# The value of L at which a run counts as half converged.
_HALF_AT = 1.5


class Straying(Metric):
    """The mean over the run of the error's logarithm, scaled from 0 at rest to 1 at `escape`.

        1 - (1 / t1) * integral of (1 - L(|error|) / L(escape)) dt,     L(e) = log(1 + e^2 / r^2)

    The integrand fades to nothing at `escape` and at the plant's limits. So a run that diverges
    is charged 1 for the rest of its time, and the value is continuous where the outcome changes.
    """

    plant: Plant
    radius: Real
    escape: Real

    def size(self, square: Array) -> Array:
        return jnp.log1p(square / self.radius**2)

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        size = self.size(jnp.sum(now["error"] ** 2))
        credit = greater(1 - size / self.size(self.escape**2), 0.0)
        margins, usual = (
            jnp.ravel(jnp.asarray(self.plant.limits(now.t, x), float))
            for x in (now.x, jnp.asarray(self.plant.default_start(), float))
        )
        near = _NEAR_LIMIT * jnp.where(usual > 0, usual, 1)
        return credit * jnp.prod(jnp.tanh(greater(margins, 0.0) / near)) / t1

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return 1 - jnp.asarray(integral)


class Unconverged(Metric):
    """Near 0 for a run that converges, and rising smoothly to 1 for one that diverges.

    It is `straying` weighted towards the end of the run, and squashed so that a run which is
    far from converging counts little more than one which just fails to.
    """

    straying: Straying

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return (_LATENESS + 1) * (now.t / t1) ** _LATENESS * self.straying.integrand(now, t1)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        late = greater(1 - integral, 0.0)
        half = _HALF_AT / self.straying.size(self.straying.escape**2)
        return (1 + half) * late / (late + half)


class Unsettled(Metric):
    """The signal's largest distance from its final value after `deadline`, in settling bands.

    It is at most 1 just when the settling time is at most `deadline`. Unlike that time, it has
    a value for every run, and does not jump when a lobe of the response enters the band.
    """

    settling: SettlingTime
    deadline: Real
    end: Real

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return self.settling.integrand(now, t1)

    def start(self, now: Snapshot) -> PyTree:
        began, band, *_ = self.settling.start(now)
        return lesser(began + self.deadline, self.end), band, jnp.zeros_like(band)

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        due, band, most = tally
        gap = Quintic.through(lambda fraction: self.settling.gap(step.at(fraction)))
        early = lesser(greater(due - step.t0, 0.0) / (step.t1 - step.t0), 1.0)
        late = Quintic.through(lambda fraction: gap(early + fraction * (1 - early)))
        farthest = greater(late.highest(), late.negated().highest())
        bands = jnp.max(farthest / jnp.where(band > 0, band, 1))
        return due, band, jnp.where(step.t1 >= due, greater(most, bands), most)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.max(tally[2])


def continuous_limit(metric: Metric, most: float, t1: Any) -> tuple[Metric, float]:
    """A limit that is met whenever this one is, on a metric that has a useful gradient."""
    if isinstance(metric, SettlingTime):
        return Unsettled(metric, most, t1), 1.0
    if isinstance(metric, Windowed) and isinstance(metric.metric, SettlingTime):
        end = t1 if metric.end is None else min(t1, metric.end * (t1 if metric.relative else 1))
        inner, bands = continuous_limit(metric.metric, most, end)
        return eqx.tree_at(lambda window: window.metric, metric, inner), bands
    return metric, most
