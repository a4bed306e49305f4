"""A run that measures how fast it parts from its neighbours, by the engine's forward derivative."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ...compiler import in_rings
from ...engine import Ending, Leeway, Span, frozen, greater, random_shares
from ...loop import Metric, NonNegative, Snapshot, Trial
from ...loop._hybrid import Switched
from ...loop.waveforms import first_after
from ...runs._plan import Plan
from ...runs._survey import finished
from ...runs._sweep import Options, Sweep
from ._orbits import HALVES, Lap, Moments, Outline, View, whole_state

# The divergence takes one more derivative of the field for each state.
_MOST_DIVERGENCE_STATES = 32


class Stretch(Metric):
    """For each of `HALVES`, a number whose derivative `Stretching` makes the growth of a small
    change, in e-folds; one for the e-folds by which that change is longer than it began; and the
    e-folds by which volume grew.

    `sizes` bring the numbers of `whole_state` to like sizes. One of zero is left out.
    """

    sizes: NonNegative

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return jnp.zeros_like(now.t, shape=len(HALVES) + 2)

    def value(self, integral: PyTree, tally: PyTree) -> Array:
        return jnp.asarray(integral)

    def next_jump(self, t: Array, t1: Array) -> Array:
        return first_after(t, jnp.stack([begin * t1 for begin, _ in HALVES]))


@jax.custom_jvp
def _renormalised(tree: PyTree, gauge: Array) -> tuple[PyTree, Array]:
    """`tree` and zero. The derivative of the first is divided by the length of `gauge`'s, and that
    of the second is the logarithm of that length. So no derivative overflows, or is lost.
    """
    return tree, jnp.zeros_like(gauge, shape=())


@_renormalised.defjvp
def _(primals: Any, tangents: Any) -> Any:
    tree, gauge = tangents
    length = greater(abs(gauge).max(), jnp.finfo(gauge.dtype).tiny)
    return _renormalised(*primals), (jax.tree.map(lambda v: v / length, tree), jnp.log(length))


class Stretching(Trial):
    """A trial with a `Stretch`, to be differentiated along the start of the plant's first state.

    This is Benettin's method, with the change scaled back to unit length after every step.
    A step cannot rewrite all that is in transit through a dead time, so there the change is left
    to grow.
    """

    @property
    def _sizes(self) -> Any:
        return self.metrics["stretch"].sizes  # type: ignore[attr-defined]

    def _overridden(self, vector: Array, kind: str) -> Array:
        """Every state is changed, since one alone might lie in a part that feeds no other."""
        vector = frozen(super()._overridden(vector, kind))
        if self.row is None:
            return vector
        seed = next(v for column, v in self._values(self.row, "state") if not column.position)
        spread = random_shares(np.random.default_rng(0), self._sizes) * self._sizes
        own = jnp.split(spread, [len(self.loop.plant.state_names)])[kind != "state"]
        return vector + own * (seed - frozen(seed))

    def cross_break(self, t: Array, y: Any, memory: Any) -> tuple[Any, Any]:
        y, memory = super().cross_break(t, y, memory)
        return (y, memory) if isinstance(memory, Switched) else self._scaled_back(t, y, memory)

    def settle(self, t: Array, y: Any, memory: Any, leeway: Leeway) -> Any:
        y, memory, noise = super().settle(t, y, memory, leeway)
        # After an event the time has a derivative too. Only the change at a fixed time is scaled.
        rate = frozen(super().field(t, y, memory).state)

        def moved(y: Any, by: Array) -> Any:
            return y._replace(state=jax.tree.map(lambda v, own: v + own * by, y.state, rate))

        y, memory = self._scaled_back(frozen(t), moved(y, frozen(t) - t), memory)
        return moved(y, t - frozen(t)), memory, noise

    def _scaled_back(self, t: Array, y: Any, memory: Any) -> tuple[Any, Any]:
        weights = jnp.where(self._sizes > 0, 1 / self._sizes, 0)
        gauge = weights * whole_state(self.sample(t, y, memory))
        state, so_far = y.state, y.integrals["stretch"]
        if any(in_rings(memory)):
            level = _renormalised((), gauge)[1]
            growth = level - so_far[-2]
        else:
            (state, memory), growth = _renormalised((state, memory), gauge)
            level = frozen(growth)
        within = [(t > begin * self.t1) & (t <= end * self.t1) for begin, end in HALVES]
        grown = jnp.hstack(
            [so_far[:-2] + jnp.where(jnp.stack(within), growth, 0), level, so_far[-1]]
        )
        integrals = frozen(y.integrals) | {"stretch": grown}
        return y._replace(state=state, integrals=integrals), memory

    def field(self, t: Array, y: Any, memory: Any) -> Any:
        rate = super().field(t, y, memory)
        integrals = frozen(rate.integrals)
        if self._has_divergence(memory):
            flat, unravel = ravel_pytree(frozen(y.state))
            dynamics, now = frozen((self.dynamics, t))
            slopes = jax.jacfwd(lambda v: ravel_pytree(dynamics.field(now, unravel(v), None))[0])
            integrals["stretch"] = integrals["stretch"].at[-1].set(jnp.trace(slopes(flat)))
        return rate._replace(integrals=integrals)

    def _has_divergence(self, memory: Any) -> bool:
        return memory is None and bool(self._sizes.size <= _MOST_DIVERGENCE_STATES)

    def observe(self, tally: Any, span: Span) -> Any:
        fixed = span._replace(at=lambda fraction: frozen(span.at(fraction)))
        return frozen(super().observe(tally, fixed))

    def report(self, ending: Ending) -> dict[str, Any]:
        report = super().report(ending)
        known = ~ending.may_have_jumped & self._has_divergence(ending.memory)
        return report | {"swelling": jnp.where(known, report["metrics"]["stretch"][-1], jnp.nan)}


class Stretched(NamedTuple):
    """For each run: its `Outline`, `Moments` and `Lap`; the `growth` of a small change in each of
    `HALVES`; its `level` at the end, which is zero if it was scaled back; and the `swelling` of
    volume, or NaN. The last three are in e-folds.

    A run that ended early has NaN.
    """

    outline: np.ndarray
    moments: np.ndarray
    lap: np.ndarray
    growth: np.ndarray
    level: np.ndarray
    swelling: np.ndarray

    def __call__(self, runs: Any) -> "Stretched":
        return Stretched(*(values[runs] for values in self))


def stretched(plan: Plan, t1: float, view: View, sizes: np.ndarray, options: Options) -> Stretched:
    """The plan's starts must name the plant's first state, and be all that it varies."""
    metrics = {"outline": Outline(view), "moments": Moments(view), "lap": Lap(view)}
    column = plan.starts.names.index(plan.loop.plant.state_names[0])
    sweep = Sweep(plan, t1, metrics | {"stretch": Stretch(sizes)}, options, (column,))
    fields = dataclasses.fields(sweep.trial)
    sweep.trial = Stretching(**{field.name: getattr(sweep.trial, field.name) for field in fields})
    report, slopes = sweep.batch.run(plan.count, plan.rows)
    # The engine takes a derivative per relative change, and then divides by the number's size.
    size = abs(plan.rows(0, plan.count)[:, [column]])
    folds = slopes["metrics"]["stretch"][..., 0] * np.where(size > 0, size, 1)
    found = [report["metrics"][name] for name in metrics]
    found += [folds[:, :-2], folds[:, -2], report["swelling"]]
    for values in found:
        values[~finished(report, t1)] = np.nan
    return Stretched(*found)
