"""Sampled runs, from which a richer function than a quadratic is learnt."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...loop import ClosedLoop, Outcome, Plant, Real, metrics
from ...runs._sweep import sweep
from ._members import StartMap, spread
from ._model import Model
from ._quadratic import linear_part
from ._reading import Source

_SCOUTS = 2048
_ZOOMS = 16
# How far outside the box, in its half-widths, a run may go and still be followed.
_EXCURSION = 3.0
_TIME_CONSTANTS = 30
# A region that fills less of its box than this is too thin to learn from.
_LEAST_SHARE = 0.005


class _Scaled(Plant):
    """The resting states, as shares of `sizes` from rest, in units of the slowest time constant."""

    field: Callable[[Array], Array] = eqx.field(static=True)
    sizes: Real
    pace: Real

    input_names = ()

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(f"z{k}" for k in range(self.sizes.size))

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        return self.field(x * self.sizes) / (self.sizes * self.pace)


class Evidence(NamedTuple):
    """In distances from rest: a `box` that holds the runs that matter; `points` throughout it,
    with the `costs` of their runs, infinite if they leave it or do not converge; and `wanted`,
    starts in the user's box that converge.
    """

    box: np.ndarray
    points: np.ndarray
    costs: np.ndarray
    wanted: np.ndarray


def evidence(source: Source, model: Model, spans: np.ndarray, threads: int) -> Evidence | None:
    """`spans` are the half-widths of a set that is known to converge."""
    centre, resting = np.array(model.centre), np.array(model.resting)
    pace = -np.linalg.eigvals(linear_part(model)).real.max()

    def field(z: Array) -> Array:
        values = jnp.asarray(centre).at[resting].add(z)
        return source.equations_at(values).evaluate(values[: len(model.rates)])[0][resting]

    measured = {"cost": metrics.ise("state")}
    for k in range(len(resting)):
        measured |= {f"low{k}": metrics.minimum(f"z{k}"), f"high{k}": metrics.maximum(f"z{k}")}

    def run(points: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run's cost, and the corners of a box around it."""
        result = sweep(
            ClosedLoop(_Scaled(field, sizes, pace)),
            points / sizes,
            t1=_TIME_CONSTANTS * max(1, (sizes / spans).max() ** 0.5),
            metrics=measured,
            tolerance=0.1 * (spans / sizes).min(),
            escape=10 * _EXCURSION,
            rtol=1e-4,
            max_steps=2000,
            threads=threads,
        )
        ends = [[result[f"{end}{k}"].data for k in range(len(sizes))] for end in ("low", "high")]
        costs = np.where(result["outcome"].data == Outcome.CONVERGED, result["cost"].data, np.inf)
        return costs, np.transpose(ends, (2, 0, 1)) * sizes

    start_map, plant = StartMap.of(model), model.plant_states
    allowed = model.box - start_map.centre
    growth = 4.0
    for _ in range(_ZOOMS):
        box = np.clip(np.outer([-growth, growth], spans[:plant]), *allowed)
        starts = start_map.offset + spread(box, _SCOUTS * plant, 0) @ start_map.gain.T
        sizes = np.concatenate(
            [abs(box).max(axis=0), (abs(box) / spans[:plant]).max() * spans[plant:]]
        )
        sizes = np.maximum(sizes, abs(starts).max(axis=0))
        costs, ranges = run(starts, sizes)
        kept = np.isfinite(costs) & (abs(ranges) <= _EXCURSION * sizes).all(axis=(1, 2))
        if not kept.any():
            return None
        extent = np.array([starts[kept].min(axis=0), starts[kept].max(axis=0)])[:, :plant]
        if ((box == allowed) | (extent / box < 0.9)).all():
            break
        growth *= 3
    box = np.array([ranges[kept, 0].min(axis=0), ranges[kept, 1].max(axis=0)])
    box = np.array([np.minimum(box[0], -0.1 * sizes), np.maximum(box[1], 0.1 * sizes)])
    box += np.outer([-0.06, 0.06], np.ptp(box, axis=0))
    points = spread(box, 4 * _SCOUTS * len(resting), 1)
    costs, ranges = run(points, np.ptp(box, axis=0) / 2)
    stays = (ranges[:, 0] > box[0]).all(axis=1) & (ranges[:, 1] < box[1]).all(axis=1)
    costs = np.where(stays, costs, np.inf)
    enough = np.isfinite(costs).mean() > _LEAST_SHARE
    return Evidence(box, points, costs, starts[kept]) if enough else None
