"""A run of a loop, with its verdict and metrics, as a system for the engines."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ...engine import Ending, Event, Events, Leeway, Passed, Sizes, Span, System, frozen
from .._closed_loop import ClosedLoop
from .._dynamics import Dynamics, Held, State
from .._hybrid import Hybrid, Memory, Switched, evaluate, held_in
from .._parameters import replaced
from .._plant import state_scales
from .._snapshot import Snapshot
from ..measuring._metric import Interval, Metric
from ..revisions._revision import revision
from ..waveforms import earliest
from ._reason import Reason
from ._verdict import Record, Verdict, blurred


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


_state = operator.attrgetter("state")


class _Tally(NamedTuple):
    verdict: Record
    metrics: dict[str, PyTree]
    events: Events | None
    fault: Array | None


class Trial(System):
    """A loop run to `t1`. A row fills in `columns`; all else is the loop's own or its default.

    Its report holds the verdict, `steps` and `metrics`. `tolerance` and `escape` are None unless
    given. The metrics of a run that ended early cover the part that was run. The report
    lists the first `events_listed` events.
    """

    loop: ClosedLoop
    metrics: dict[str, Metric]
    t1: Any
    tolerance: Any
    escape: Any
    columns: tuple[Column, ...] = eqx.field(static=True)
    row: Array | None = None
    revision: int = eqx.field(static=True, default=0)
    events_listed: int = eqx.field(static=True, default=0)
    passes_rows: bool = eqx.field(static=True, default=False)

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
        if Dynamics(self.loop, self.t1).holds or self.has_guards:
            return True
        return eqx.filter_eval_shape(Trial.next_break, self, self.t1, None) is not None

    @property
    def is_rough(self) -> bool:
        return self.passes_rows

    @property
    def has_guards(self) -> bool:
        return bool(eqx.filter_eval_shape(_has_guards, self))

    def _hybrid(self, y: _Flow, memory: Memory) -> Hybrid:
        return Hybrid(self.dynamics, self.t1, y.state, held_in(memory))

    def initial(self) -> tuple[_Flow, Memory]:
        y, held = self._first()
        return y, self._hybrid(y, held).start()

    def _first(self) -> tuple[_Flow, Held | None]:
        dynamics, t = self.dynamics, jnp.zeros_like(self.t1)
        flat, unravel = ravel_pytree(_first_controller_state(dynamics))
        own = unravel(self._overridden(flat, "controller_state"))
        state, held = dynamics.initial(own, self.t1)
        integrals = jax.eval_shape(self.field, t, _Flow(state, {}), held).integrals
        return self.cross_break(t, _Flow(state, jax.tree.map(jnp.zeros_like, integrals)), held)

    def field(self, t: Array, y: _Flow, memory: Memory) -> _Flow:
        return self._flow(*evaluate(self.dynamics, t, y.state, memory))

    def plain_field(self, t: Array, y: _Flow, memory: Memory) -> _Flow:
        return self._flow(*self._hybrid(y, memory).on_one_side(t, memory)[:2])

    def _flow(self, rate: State, now: Snapshot) -> _Flow:
        return _Flow(rate, {name: m.integrand(now, self.t1) for name, m in self.metrics.items()})

    def next_break(self, t: Array, memory: Memory) -> Any:
        edges = (metric.next_jump(t, self.t1) for metric in self.metrics.values())
        never = jnp.full_like(t, jnp.inf) if isinstance(memory, Switched) else None
        return earliest([self.dynamics.next_break(t, held_in(memory)), *edges, never])

    def cross_break(self, t: Array, y: _Flow, memory: Memory) -> tuple[_Flow, Any]:
        if (held := held_in(memory)) is None:
            return y, memory
        held = self.dynamics.tick(t, y.state, held)
        return y, memory._replace(held=held) if isinstance(memory, Switched) else held

    @property
    def recorded_fractions(self) -> tuple[float, ...]:
        return Dynamics(self.loop, self.t1).recorded_fractions

    def record(self, memory: Memory, ys: Sequence[_Flow], passed: Passed) -> Memory:
        states, passed = [y.state for y in ys], passed._replace(blur=passed.blur.state)
        held = self.dynamics.record(held_in(memory), states, passed)
        return memory._replace(held=held) if isinstance(memory, Switched) else held

    def guards(self, t: Array, y: _Flow, memory: Switched, leeway: Leeway) -> Array:
        return self._hybrid(y, memory).guards(t, memory, leeway.narrowed(_state))

    def switch(self, event: Event, y: _Flow, memory: Switched) -> tuple[_Flow, Switched]:
        event = event.narrowed(_state)
        state, memory = self._hybrid(y, memory).switch(event, memory)
        return y._replace(state=state), memory

    def settle(self, t: Array, y: _Flow, memory: Switched, leeway: Leeway) -> Any:
        leeway = leeway.narrowed(_state)
        state, memory, noise = self._hybrid(y, memory).settle(t, memory, leeway)
        return y._replace(state=state), memory, _Flow(noise, jax.tree.map(jnp.zeros_like, y[1]))

    def sample(self, t: Array, y: _Flow, memory: Memory) -> Snapshot:
        return evaluate(self.dynamics, t, y.state, memory)[1]

    def watched(self, t: Array, y: _Flow, memory: Memory) -> PyTree:
        loop = self.dynamics.quiet
        reference = loop.reference and loop.reference(t)
        rate, now, feeds = self._hybrid(y, memory).on_one_side(t, memory)
        return self._flow(rate, now), reference, loop.plant.limits(t, y.state.x), feeds

    @property
    def reads_within_steps(self) -> bool:
        return any(metric.reads_within_steps for metric in self.metrics.values())

    @property
    def jump_refusal(self) -> str:
        return (
            "crosses a switch that its derivative cannot follow: a quantiser's step, a jump in a "
            "sampled law or a table, two stairs at once, or a stair under a metric of peaks or "
            "times. Replace it by a smooth function such as tanh(s / width), or leave out "
            "hardware.quantisation, for the gradient; or compare values with `sweep`."
        )

    def scales(self, y: _Flow) -> _Flow | None:
        if not isinstance(self.loop.plant.scales, Mapping) or not self.loop.plant.scales:
            return None
        zeros = jax.tree.map(jnp.zeros_like, y)
        return zeros._replace(state=zeros.state._replace(x=state_scales(self.loop.plant)))

    def coupled(self, y: _Flow) -> _Flow:
        return _Flow(jax.tree.map(lambda _: True, y.state), jax.tree.map(lambda _: False, y[1]))

    @property
    def _verdict(self) -> Verdict:
        def view(t: Array, state: State, held: Memory) -> Snapshot:
            return evaluate(self.dynamics, t, state, held)[1]

        return Verdict(self.dynamics, view, self.t1, self.tolerance, self.escape)

    def start_tally(self, y: _Flow, memory: Memory) -> _Tally:
        now, scales = self.sample(jnp.zeros_like(self.t1), y, memory), self.scales(y)
        tallies = {name: metric.start(now) for name, metric in self.metrics.items()}
        record = self._verdict.start(y.state, memory, scales and scales.state)
        if not isinstance(memory, Switched):
            return _Tally(record, tallies, None, _fault(memory))
        events = Events.none(self.events_listed, now.t) if self.events_listed else None
        return _Tally(record, tallies, events, _fault(memory))

    def observe(self, tally: _Tally, span: Span) -> _Tally:
        step = Interval(
            span.t0, span.t1, _remembered(lambda f: self.sample(*span.at(f), span.memory))
        )
        tallies = {n: m.observe(tally.metrics[n], step, self.t1) for n, m in self.metrics.items()}
        t, y = span.at(1.0)
        record = self._verdict.after(
            tally.verdict,
            step,
            [self.sample(*handle, span.memory) for handle in span.handles],
            self._verdict.view(t, blurred(y.state, span.sizes.blur.state), span.memory),
            span.sizes.peak.state,
            y.state,
            may_jump=self.has_breaks,
        )
        if not isinstance(span.memory, Switched):
            return _Tally(record, tallies, None, _fault(span.memory))
        modes, events = frozen(span.memory.modes), tally.events
        if events is not None:
            events = events.adding(span.t0, modes.change, modes.surface)
        return _Tally(record, tallies, events, _fault(span.memory))

    def check(self, y: _Flow, tally: _Tally) -> Array:
        reason = self._verdict.check(y.state, tally.verdict)
        if tally.fault is None:
            return reason
        return jnp.where(reason == 0, tally.fault.astype(reason.dtype), reason)

    def report(self, ending: Ending) -> dict[str, Any]:
        tally, (y, memory) = ending.tally, self.initial()
        verdict = self._verdict.report(
            tally.verdict,
            (y.state, memory),
            (ending.t, ending.y.state, ending.memory),
            ending.rate.state,
            Sizes(*(sizes.state for sizes in ending.sizes)),
            ending.reason,
        )
        if tally.events is not None:
            verdict["events"] = tally.events
        return verdict | {
            "steps": ending.steps,
            "may_have_jumped": ending.may_have_jumped,
            "metrics": {
                name: metric.value(ending.y.integrals[name], tally.metrics[name])
                for name, metric in self.metrics.items()
            },
        }


_first_controller_state = eqx.filter_jit(Dynamics.initial_controller_state)  # traced once


@eqx.filter_jit  # so that a model is read once
def _has_guards(trial: Trial) -> bool:
    y, held = trial._first()
    return trial._hybrid(y, held).has_surfaces


def _fault(memory: Memory) -> Array | None:
    """The `Reason` to stop that the memory shows, if it can show one."""
    fault = frozen(memory.modes.fault) if isinstance(memory, Switched) else None
    if (overfull := Dynamics.is_overfull(held_in(memory))) is None:
        return fault
    return jnp.where(overfull, Reason.DELAY_LINE_FULL, jnp.zeros(()) if fault is None else fault)


def _remembered(at: Callable[[Any], Snapshot]) -> Callable[[Any], Snapshot]:
    seen: dict[float, Snapshot] = {}

    def lookup(fraction: Array | float) -> Snapshot:
        if not isinstance(fraction, float):
            return at(fraction)
        if fraction not in seen:
            seen[fraction] = at(fraction)
        return seen[fraction]

    return lookup
