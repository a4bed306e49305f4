"""Continuous stand-ins for what has no useful gradient: converging, and settling in time."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ...engine import Quintic, greater
from ...loop import Interval, Metric, Plant, Real, Snapshot, Windowed
from ...loop.measuring._response import Range
from ...loop.measuring._step_metrics import Overshoot, Response, SettlingTime, StepMetric

# How near a plant's limit, as a share of its usual margin, begins to count.
_NEAR_LIMIT = 0.3
# This power of time puts three quarters of the weight in the last tenth of the run.
_LATENESS = 12
# The value of L at which a run counts as half converged.
_HALF_AT = 1.5


class Straying(Metric):
    """The mean over the run of the error's logarithm, scaled from 0 at rest to 1 at `reach`.

        1 - (1 / t1) * integral of (1 - L(|e|) / L(reach)) dt,     L(e) = log(1 + e^2)

    Here e is the error times `weights`, so that 1 hardly counts in any element. The integrand
    fades to nothing at `reach` and at the plant's limits, whose usual `margins` are given. So a
    run that diverges is charged 1 for the rest of its time, and the value is continuous where the
    outcome changes.
    """

    plant: Plant
    weights: Real
    reach: Real
    margins: Real

    @property
    def most(self) -> Array:
        return jnp.log1p(self.reach**2)

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        # Capped before it is squared, since a run may be vast by its end.
        error = jnp.clip(now["error"].ravel() * self.weights, -2 * self.reach, 2 * self.reach)
        credit = jnp.maximum(1 - jnp.log1p(jnp.sum(error**2)) / self.most, 0.0)
        margins = jnp.ravel(jnp.asarray(self.plant.limits(now.t, now.x), float))
        near = _NEAR_LIMIT * self.margins
        shares = jnp.where(
            near > 0, jnp.maximum(margins, 0.0) / jnp.where(near > 0, near, 1), jnp.inf
        )
        return credit * jnp.prod(jnp.tanh(shares)) / t1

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
        half = _HALF_AT / self.straying.most
        return (1 + half) * late / (late + half)


class Unsettled(StepMetric):
    """The signal's largest distance from its final value after `deadline`, in settling bands.

    It is at most 1 just when the settling time is at most `deadline`. Unlike that time, it has
    a value for every run, and does not jump when a lobe of the response enters the band.
    """

    settling: SettlingTime
    deadline: Real

    @property
    def finds_final(self) -> bool:
        return self.settling.finds_final

    def for_window(self) -> Metric:
        return dataclasses.replace(self, settling=self.settling.for_window())

    def opened(self, response: Response, earlier: PyTree) -> PyTree:
        return self.settling.zero_time(response, earlier), Range(response.origin, response.origin)

    def followed(self, own: PyTree, response: Response, step: Interval) -> PyTree:
        curve = Quintic.through(lambda fraction: self.read(step.at(fraction)))
        return own[0], own[1].since(own[0] + self.deadline, curve, step)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        rest, _ = self.settling.outcome(tally.response)
        band = self.settling.width(tally.response.origin, rest.final)
        farthest = greater(tally.own[1].reach(rest.final).max(), rest.unrest)
        return farthest / jnp.where(band > 0, band, 1)


def continuous_limit(metric: Metric, most: float) -> tuple[Metric, float]:
    """A limit that is met whenever this one is, on a metric that has a useful gradient."""
    if isinstance(metric, SettlingTime):
        return Unsettled(metric.signal, metric.final, metric, most), 1.0
    if isinstance(metric, Overshoot):
        return dataclasses.replace(metric, must_settle=False), most
    if isinstance(metric, Windowed):
        inner, bound = continuous_limit(metric.metric, most)
        return dataclasses.replace(metric, metric=inner), bound
    return metric, most
