"""How large the error and the plant's margins are on the tuning starts, before any runaway."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ...engine import choose, greater, lesser
from ...loop import Interval, Metric, Plant, Reason, Snapshot, Trend
from ...runs._plan import Plan
from ...runs._survey import survey, typical
from ...runs._sweep import Options, Sweep

# A run is taken to be leaving once its error has grown this much, or this share of it has passed.
_GROWN, _EARLY = 10, 0.01


class _Seen(NamedTuple):
    first: Array
    early: Array
    whole: Array
    until: Array


class _Peaks(Metric):
    """The peak of each element of the error and of each margin: early in the motion, and in all."""

    plant: Plant

    def _sizes(self, now: Snapshot) -> Array:
        margins = jnp.asarray(self.plant.limits(now.t, now.x), float)
        return abs(jnp.concatenate([now["error"].ravel(), margins.ravel()]))

    def start(self, now: Snapshot) -> PyTree:
        sizes = self._sizes(now)
        return _Seen(abs(now["error"].ravel()), sizes, sizes, jnp.full_like(now.t, jnp.inf))

    def observe(self, tally: PyTree, step: Interval, t1: Array) -> PyTree:
        sizes = self._sizes(step.at(1.0))
        error = sizes[: tally.first.size]
        until = jnp.where(error.any(), lesser(step.t1 + _EARLY * t1, tally.until), tally.until)
        grown = ((tally.first > 0) & (error > _GROWN * tally.first)).any()
        whole = greater(sizes, tally.whole)
        early = choose(step.t0 < tally.until, whole, tally.early)
        return _Seen(tally.first, early, whole, jnp.where(grown, step.t0, until))

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.stack([tally.early, tally.whole])


def usual_sizes(plan: Plan, t1: float, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """A size for each element of the error, and for each margin. Zero where none is seen."""
    plant = plan.loop.plant
    report = survey(Sweep(plan, t1, {"peaks": _Peaks(plant)}, options))
    stayed = (report["reason"] == Reason.NONE) & (report["late_trend"] != Trend.GROWING)
    early, whole = np.moveaxis(report["metrics"]["peaks"], 1, 0)
    sizes = typical(np.where(stayed[:, None], whole, early))
    errors = len(sizes) - np.size(plant.limits(jnp.zeros(()), jnp.asarray(plant.default_start())))
    return sizes[:errors], sizes[errors:]
