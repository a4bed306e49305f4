"""A run of a loop, with its verdict and metrics, as a system for the engines."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..engine import Ending, Quintic, Reason, Span, System, choose_lazily, greater, may_exceed
from ._closed_loop import ClosedLoop
from ._dynamics import Dynamics, Held, State
from ._metric import Crossing, Interval, Metric
from ._parameters import replaced
from ._revision import revision
from ._snapshot import Snapshot
from .waveforms import earliest

_SETTLED_BY = 0.9


class Outcome(enum.IntEnum):
    """How a run ended.

    - `CONVERGED`: the error's norm stayed within `tolerance` for the last tenth of the run.
    - `DIVERGED`: the plant's state norm passed `escape`, or the plant broke one of its limits.
    - `UNDECIDED`: neither. A limit cycle, another equilibrium, or too short a run.
    - `FAILED`: the solver gave up or met NaN. The `Reason` says which.
    """

    CONVERGED = 0
    DIVERGED = 1
    UNDECIDED = 2
    FAILED = 3


class Column(NamedTuple):
    """A quantity that differs from run to run, and takes `size` numbers of each row.

    `position` is a state's place in the plant's state, or in the controller's flattened state.
    A `default` column holds the state's default start, and keeps the derivatives of that.
    """

    name: str
    kind: Literal["state", "controller_state", "parameter"]
    position: int = 0
    shape: tuple[int, ...] = ()
    default: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Flow(NamedTuple):
    state: State
    integrals: dict[str, PyTree]


class _Tally(NamedTuple):
    """The error was last outside the tolerance at the end of a step, or within `crossing`."""

    last_outside: Array
    crossing: Crossing
    least_margin: Array
    metrics: dict[str, PyTree]


class Trial(System):
    """A loop run to `t1`. A row fills in `columns`; all else is the loop's own or its default.

    Its report holds `outcome`, `reason`, `settling_time`, `end_time`, `steps` and `metrics`.
    The metrics of a run that ended early cover the part that was run.
    """

    loop: ClosedLoop
    metrics: dict[str, Metric]
    t1: Any
    tolerance: Any
    escape: Any
    columns: tuple[Column, ...] = eqx.field(static=True)
    row: Array | None = None
    revision: int = eqx.field(static=True, default=0)

    def measuring(self, metrics: dict[str, Metric]) -> Self:
        """This trial with these metrics, and with its users' code as that stands now."""
        return dataclasses.replace(self, metrics=metrics, revision=revision(self.loop, metrics))

    def bind(self, row: Array) -> Self:
        loop = self.loop
        for column, value in self._values(row, "parameter"):
            loop = replaced(loop, column.name, value)
        return dataclasses.replace(self, loop=loop, row=row)

    def _values(self, row: Array | None, kind: str) -> list[tuple[Column, Array]]:
        ends = np.cumsum([column.size for column in self.columns]).tolist()
        return [
            (column, row[end - column.size : end].reshape(column.shape))
            for column, end in zip(self.columns, ends, strict=True)
            if column.kind == kind and row is not None
        ]

    def _overridden(self, vector: Array, kind: str) -> Array:
        given = {column.position: value for column, value in self._values(self.row, kind)}
        if not given:
            return vector
        for k in (c.position for c in self.columns if c.default and c.kind == kind):
            given[k] += vector[k] - jax.lax.stop_gradient(vector[k])
        return jnp.stack([given[i] if i in given else vector[i] for i in range(vector.size)])

    @property
    def dynamics(self) -> Dynamics:
        start = self._overridden(Dynamics.default_start(self.loop), "state")
        return Dynamics(self.loop, start, self.revision)

    @property
    def has_breaks(self) -> bool:
        if self.loop.hardware.sample_time is not None:
            return True
        return eqx.filter_eval_shape(Trial.next_break, self, self.t1, None) is not None

    def initial(self) -> tuple[_Flow, Held | None]:
        dynamics, t = self.dynamics, jnp.zeros_like(self.t1)
        flat, unravel = ravel_pytree(dynamics.initial_controller_state())
        state, held = dynamics.initial(unravel(self._overridden(flat, "controller_state")))
        integrals = jax.eval_shape(self.field, t, _Flow(state, {}), held).integrals
        return self.cross_break(t, _Flow(state, jax.tree.map(jnp.zeros_like, integrals)), held)

    def field(self, t: Array, y: _Flow, memory: Held | None) -> _Flow:
        rate, now = _evaluate(self.dynamics, t, y.state, memory)
        return _Flow(rate, {name: m.integrand(now, self.t1) for name, m in self.metrics.items()})

    def next_break(self, t: Array, memory: Held | None) -> Any:
        edges = (metric.next_jump(t, self.t1) for metric in self.metrics.values())
        return earliest([self.dynamics.next_break(t, memory), *edges])

    def cross_break(self, t: Array, y: _Flow, memory: Held | None) -> tuple[_Flow, Held | None]:
        return y, None if memory is None else self.dynamics.tick(t, y.state, memory)

    def sample(self, t: Array, y: _Flow, memory: Held | None) -> Snapshot:
        return _evaluate(self.dynamics, t, y.state, memory)[1]

    def start_tally(self, y: _Flow, memory: Held | None) -> _Tally:
        now = self.sample(jnp.zeros_like(self.t1), y, memory)
        tallies = {name: metric.start(now) for name, metric in self.metrics.items()}
        return _Tally(now.t, Crossing.none(now.t, now.t), self._margins(now), tallies)

    def observe(self, tally: _Tally, span: Span) -> _Tally:
        step = Interval(
            span.t0, span.t1, _remembered(lambda f: self.sample(*span.at(f), span.memory))
        )
        tallies = {n: m.observe(tally.metrics[n], step, self.t1) for n, m in self.metrics.items()}
        return self._watched(tally, span, step)._replace(metrics=tallies)

    def _watched(self, tally: _Tally, span: Span, step: Interval) -> _Tally:
        """Only a step whose outline comes near the tolerance, or a limit, is looked into."""
        inner = [self.sample(*handle, span.memory) for handle in span.handles or ()]
        outline = [step.at(0.0), *(inner or map(step.at, (1 / 3, 2 / 3))), step.at(1.0)]
        excesses = list(map(self._excess, outline))
        ends_inside = excesses[-1] <= 0
        near = ends_inside & may_exceed(excesses, 0.0)

        step = Interval(*jax.lax.stop_gradient((step.t0, step.t1)), step.at)
        excess = Quintic.through(lambda fraction: self._excess(step.at(fraction)))
        crossing, margin = tally.crossing.keep_last(excess, step), tally.least_margin
        if margin.size:
            near |= may_exceed([-self._margins(now) for now in outline], 0.0)
            margin = -Quintic.through(lambda f: -self._margins(step.at(f))).highest()
        found = choose_lazily(near, (crossing, margin), (tally.crossing, tally.least_margin))
        return _Tally(jnp.where(ends_inside, tally.last_outside, step.t1), found[0], found[1], {})

    def _excess(self, now: Snapshot) -> Array:
        """Above zero where the error is outside the tolerance. A verdict has no derivative."""
        return jax.lax.stop_gradient(jnp.sum(now["error"] ** 2) - self.tolerance**2)

    def _margins(self, now: Snapshot) -> Array:
        margins = jnp.asarray(self.loop.plant.limits(now.t, now.x), float)
        return jax.lax.stop_gradient(margins.ravel())

    def check(self, y: _Flow, tally: _Tally) -> Array:
        plant = self.loop.plant
        x = jnp.where(np.isin(plant.state_names, plant.angles), 0, y.state.x)
        reason = jnp.where(jnp.sum(x**2) > self.escape**2, Reason.ESCAPED, Reason.NONE)
        return jnp.where((tally.least_margin < 0).any(), Reason.LIMIT, reason).astype(jnp.int32)

    def report(self, ending: Ending) -> dict[str, Any]:
        reason, tally = ending.reason, ending.tally
        settled = jax.lax.stop_gradient(greater(tally.last_outside, tally.crossing.last_time()))
        outcome = jnp.where(settled <= _SETTLED_BY * self.t1, Outcome.CONVERGED, Outcome.UNDECIDED)
        outcome = jnp.where(reason == Reason.NONE, outcome, Outcome.FAILED)
        diverged = (reason == Reason.ESCAPED) | (reason == Reason.LIMIT)
        outcome = jnp.where(diverged, Outcome.DIVERGED, outcome)
        return {
            "outcome": outcome.astype(jnp.int8),
            "reason": reason.astype(jnp.int8),
            "settling_time": jnp.where(outcome == Outcome.CONVERGED, settled, jnp.nan),
            "end_time": jax.lax.stop_gradient(ending.t),
            "steps": ending.steps,
            "metrics": {
                name: metric.value(ending.y.integrals[name], tally.metrics[name])
                for name, metric in self.metrics.items()
            },
        }


@eqx.filter_jit  # so that the user's model is traced once, however often a step looks at it
def _evaluate(dynamics: Dynamics, t: Array, state: State, held: Held | None) -> Any:
    return dynamics.evaluate(t, state, held)


def _remembered(at: Callable[[Any], Snapshot]) -> Callable[[Any], Snapshot]:
    seen: dict[float, Snapshot] = {}

    def lookup(fraction: Array | float) -> Snapshot:
        if not isinstance(fraction, float):
            return at(fraction)
        if fraction not in seen:
            seen[fraction] = at(fraction)
        return seen[fraction]

    return lookup
