"""A loop's switches and resets, as the engine's modes."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ..engine import Event, Leeway, Model, Modes, Switching, guarded, one_side
from ._dynamics import Dynamics, Held, State
from ._snapshot import Snapshot


class Switched(NamedTuple):
    """What is kept between events by a loop that has switches or resets."""

    held: Held | None
    modes: Modes


type Memory = Switched | Held | None


def held_in(memory: Memory) -> Held | None:
    return memory.held if isinstance(memory, Switched) else memory


@eqx.filter_jit  # so that the user's model is traced once, however often a step looks at it
def _as_written(dynamics: Dynamics, t: Array, state: State, held: Held | None) -> Any:
    return dynamics.evaluate(t, state, held)


def _flat(state: State) -> Array:
    return ravel_pytree(state)[0]


class _Equations(Model):
    """`like` gives only the state's shapes."""

    dynamics: Dynamics
    held: Held | None
    like: State

    def state(self, y: Array) -> State:
        return ravel_pytree(jax.tree.map(jnp.zeros_like, self.like))[1](y)  # type: ignore[no-any-return]

    def results(self, t: Array, y: Array) -> list[Array]:
        rate, now = _as_written(self.dynamics, t, self.state(y), self.held)
        return [_flat(rate), *jax.tree.leaves(now)]

    def snapshot(self, t: Array, results: list[Array]) -> Snapshot:
        shapes = eqx.filter_eval_shape(_as_written, self.dynamics, t, self.like, self.held)[1]
        return jax.tree.unflatten(jax.tree.structure(shapes), results[1:])  # type: ignore[no-any-return]

    def resets(self, t: Array, y: Array) -> tuple[Array, Array]:
        found = self.dynamics.resets(t, self.state(y), self.held)
        if not found:
            return y[:0], y[None][:0]
        return jnp.stack([when for when, _ in found]), jnp.stack([_flat(to) for _, to in found])


class Hybrid:
    """The engine's rules for modes, on a loop that is in this `state`."""

    def __init__(self, dynamics: Dynamics, t1: Array, state: State, held: Held | None) -> None:
        self._model = _Equations(dynamics, held, jax.tree.map(jnp.zeros_like, state))
        self._t1, self._state, self._y = t1, state, _flat(state)

    @property
    def _rules(self) -> Switching:
        return Switching.of(self._model, self._t1, self._y)

    @property
    def has_surfaces(self) -> bool:
        return self._rules.layout.count > 0

    def start(self) -> Memory:
        held = self._model.held
        return Switched(held, self._rules.start(self._y)) if self.has_surfaces else held

    def blended(self, t: Array, modes: Modes) -> tuple[State, Snapshot]:
        found = self._rules.motion(t, self._y, modes.stance)
        return self._model.state(found.rate), self._model.snapshot(t, found.results)

    def on_one_side(self, t: Array, memory: Memory) -> tuple[State, Snapshot, Array | None]:
        """The rate and the snapshot with no surface showing as a switch, and the levels."""
        model = self._model
        if not isinstance(memory, Switched):
            rate, now = _as_written(model.dynamics, t, self._state, memory)
            return rate, now, None
        results, levels = one_side(model, t, self._y, memory.modes.stance)
        stance = memory.modes.stance
        clearance = guarded(jnp.where(stance.on, 1, stance.mode * levels))
        return model.state(results[0]), model.snapshot(t, results), clearance

    def guards(self, t: Array, memory: Switched, leeway: Leeway) -> Array:
        return self._rules.guards(t, self._y, memory.modes, leeway.narrowed(_flat))

    def switch(self, event: Event, memory: Switched) -> tuple[State, Switched]:
        event = event.narrowed(_flat)
        y, modes = self._rules.switch(event, self._y, memory.modes)
        return self._model.state(y), memory._replace(modes=modes)

    def settle(self, t: Array, memory: Switched, leeway: Leeway) -> tuple[State, Switched, State]:
        leeway = leeway.narrowed(_flat)
        y, modes, noise = self._rules.settle(t, self._y, memory.modes, leeway)
        return self._model.state(y), memory._replace(modes=modes), self._model.state(noise)


def evaluate(dynamics: Dynamics, t: Array, state: State, memory: Memory) -> tuple[State, Snapshot]:
    """The rate of the state, and everything that can be seen. On a surface, both are blends."""
    if not isinstance(memory, Switched):
        return _as_written(dynamics, t, state, memory)  # type: ignore[no-any-return]
    return Hybrid(dynamics, t, state, memory.held).blended(t, memory.modes)
