"""The way from a plant's state to its actuator, under a law that is not sampled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..compiler import coupling
from ..engine import Passed, choose
from ._circuit import Circuit
from ._controller import Action
from ._delay_line import FRACTIONS, DelayLine
from ._state import Held, State, noise_levels


class _Source(NamedTuple):
    """All that the outputs depend on, besides time. `u` is None if they do not depend on it.

    A delay line holds this, and not the outputs or the command. So it holds only what the solver
    controls the error of, and the solver still sees each switch in a sensor or a law.
    """

    x: Array
    u: Array | None
    levels: tuple[Array, ...]


class Signals(NamedTuple):
    """What the law has `seen`, its `action`, the command that has `arrived` at the actuator, and
    what is `entering` each delay line.
    """

    seen: Array
    action: Action
    arrived: Array
    entering: tuple[PyTree, PyTree]


class Continuous(NamedTuple):
    circuit: Circuit
    start: Array

    @property
    def delays(self) -> tuple[Any, Any]:
        hardware = self.circuit.loop.hardware
        return hardware.sensor_delay, hardware.delay

    def _entering(self, state: State, u: Any, levels: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        """What would go into each line, if the first had no delay."""
        source = _Source(state.x, u if self.circuit.loop.plant.has_feedthrough else None, levels)
        return source, (source, state.controller, levels)

    def first_lines(self, t: Array, state: State, levels: tuple[Array, ...]) -> Any:
        entering = self._entering(state, self.circuit.under(levels).first_input(t), levels)
        room = self.circuit.loop.hardware.queue
        return tuple(
            None if delay is None else DelayLine.start(ravel_pytree(values)[0], room)
            for delay, values in zip(self.delays, entering, strict=True)
        )

    def signals(self, t: Array, state: State, held: Held | None) -> Signals:
        def respond(u: Array | None) -> tuple[Signals, Array]:
            found = self._once_round(t, state, held, u)
            return found, found.arrived

        return self.circuit.under(noise_levels(held)).settled(t, state.actuator, respond)

    def _once_round(self, t: Array, state: State, held: Held | None, u: Array | None) -> Signals:
        """Given the plant's input, where its outputs need that."""
        hardware, levels = self.circuit.loop.hardware, noise_levels(held)
        before, after = (None, None) if held is None else held.lines
        age, delay = self.delays

        def act(t: Array, sensed: _Source, own: PyTree, levels: Any) -> tuple[Array, Action]:
            when = t if before is None else jnp.maximum(t - age, 0)
            outputs = self.circuit.under(sensed.levels).outputs(when, sensed.x, sensed.u)
            seen = hardware.sense(outputs, self.start, None)
            return seen, self.circuit.under(levels).processor.act(t, seen, own)

        sensed = source = self._entering(state, u, levels)[0]
        if before is not None:
            sensed = _delayed(before, age, t, source)[1]
        given = sensed, state.controller, levels
        seen, action = act(t, *given)
        arrived = action.u
        if after is not None:
            then, earlier = _delayed(after, delay, t, given)
            waiting = ~after.has_begun & (delay > 0)
            arrived = jnp.where(waiting, self.circuit.idle(t), act(then, *earlier)[1].u)
        return Signals(seen, action, arrived, (source, given))

    def feeds_back_at_once(self, state: State) -> bool:
        """Whether some input of the plant depends on itself, through its outputs and the law."""

        def round_trip(u: Array, moving: tuple[Array, State], _: None) -> Array:
            return self._once_round(*moving, None, u).arrived

        t = jnp.zeros_like(self.start, shape=())
        reach = links = coupling(round_trip, self.circuit.idle(t), (t, state), None).depends
        for _ in links:
            reach = reach @ links
        return bool(reach.any())

    def record(self, held: Held, states: Sequence[State], passed: Passed) -> Held:
        """With a step in the delay lines, given the state at each of `FRACTIONS`."""
        t0, t1 = passed.t0, passed.t1
        points = zip((t0 + fraction * (t1 - t0) for fraction in FRACTIONS), states, strict=True)
        entering = zip(*(_entering_at(self, *point, held) for point in points), strict=True)
        exact = tuple(map(jnp.zeros_like, noise_levels(held)))
        blurs = self._entering(passed.blur, jnp.zeros_like(self.circuit.idle(t0)), exact)

        def recorded(line: DelayLine | None, delay: Any, values: Any, blur: PyTree) -> Any:
            if line is None:
                return None
            values = jnp.stack([ravel_pytree(each)[0] for each in values])
            jump = self.circuit.next_jump(line.newest.t0)
            return line.recording(values, passed._replace(blur=ravel_pytree(blur)[0]), delay, jump)

        before, after = map(recorded, held.lines, self.delays, entering, blurs)
        return held._replace(lines=(before, after))


def _delayed[Tree](line: DelayLine, delay: Array, t: Array, now: Tree) -> tuple[Array, Tree]:
    then, values = line.output(t, delay)
    return choose(delay > 0, (then, ravel_pytree(now)[1](values)), (t, now))


@eqx.filter_jit  # so that the user's model is traced once for all points of a step
def _entering_at(continuous: Continuous, t: Array, state: State, held: Held) -> PyTree:
    return continuous.signals(t, state, held).entering
