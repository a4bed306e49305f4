"""A law as it runs: what a processor does in one sample, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._errors import InputError, unknown, whole_number
from ..engine import choose, is_traced
from ._controller import Action, Controller, Task, as_state, shaped_like
from ._part import check_shape
from ._resets import checked_resets
from .waveforms import Waveform


class Memory(NamedTuple):
    """What a processor keeps for its next sample: the law's `state`; for each task the number
    of samples since it ran, which is zero when it is due; and for each reset 1 if it can fire.
    """

    state: PyTree
    phases: list[Array]
    armed: list[Array]


class Processor(NamedTuple):
    """A law with its reference, for a plant with so many `inputs`.

    In a loop that starts in trim, `shift` is added to each leaf of the law's start, and `offset`
    to its command.
    """

    controller: Controller | None
    reference: Waveform
    sample_time: Any
    inputs: int
    outputs: int
    shift: PyTree = None
    offset: Array | None = None

    def initial_state(self, t: Array, measured: Array) -> PyTree:
        if self.controller is None:
            return None
        state = as_state(self.controller.initial_state(t, measured, self.reference))
        return state if self.shift is None else jax.tree.map(jnp.add, state, self.shift)

    def act(self, t: Array, measured: Array, state: PyTree) -> Action:
        """The law in continuous time."""
        action = Action(jnp.zeros_like(measured, shape=self.inputs))
        if self.controller is not None:
            action = self.controller.act(t, measured, state, self.reference)
            label = f"The command from {type(self.controller).__name__}"
            why = "one number for each of the plant's inputs"
            check_shape(label, action.u, (self.inputs,), why=why)
        return action if self.offset is None else action._replace(u=action.u + self.offset)

    def start(self, state: PyTree) -> Memory:
        """The memory before the first sample, given the law's start."""
        zero = jnp.zeros_like(self.sample_time)
        running, given = self._running, (zero, jnp.zeros_like(zero, shape=self.outputs), state)
        tasks, resets = running.tasks(*given), running.resets(*given)
        return Memory(state, [zero] * len(tasks), [zero] * len(resets))

    def step(self, t: Array, measured: Array, memory: Memory) -> tuple[Action, PyTree, Memory]:
        """One sample: the action, the state that the law saw, and the memory for the next."""
        running = self._running
        state, armed = running._after_resets(t, measured, memory.state, memory.armed)
        state, phases = running.after_tasks(t, measured, state, memory.phases)
        action, following = running.act(t, measured, state), None
        if (law := running.controller) is not None:
            following = law.next_state(t, measured, state, self.reference, self.sample_time)
            following = shaped_like(f"{type(law).__name__}.next_state", following, state)
        return action, state, Memory(following, phases, armed)

    @property
    def _running(self) -> "Processor":
        law = self.controller
        return self._replace(controller=law and law.sampled(self.sample_time))

    def resets(self, t: Array, measured: Array, state: PyTree) -> list[tuple[Array, PyTree]]:
        """Each reset's level, and the law's state after it."""
        if (law := self.controller) is None:
            return []
        label = f"A `to` from {type(law).__name__}.resets"
        found = checked_resets(law, law.resets(t, measured, state, self.reference))
        return [(when, shaped_like(label, to, state)) for when, to in found]

    def _after_resets(
        self, t: Array, measured: Array, state: PyTree, armed: list[Array]
    ) -> tuple[PyTree, list[Array]]:
        """A reset fires at the first sample that finds its level has fallen below zero."""
        for position, ready in enumerate(armed):
            when, to = self.resets(t, measured, state)[position]
            state = choose((ready > 0.5) & (when < 0), to, state)
        levels = self.resets(t, measured, state)
        return state, [(when >= 0).astype(when.dtype) for when, _ in levels]

    def tasks(self, t: Array, measured: Array, state: PyTree) -> list[Task]:
        law = self.controller
        tasks = [] if law is None else law.tasks(t, measured, state, self.reference)
        if isinstance(tasks, Task) or not all(isinstance(task, Task) for task in tasks):
            raise InputError(f"{type(law).__name__}.tasks must return a list of Task.")
        return list(tasks)

    def after_tasks(
        self, t: Array, measured: Array, state: PyTree, phases: list[Any]
    ) -> tuple[PyTree, list[Array]]:
        """The state once the tasks that are due have run in turn, and their next phases."""
        label, later = f"A task of {type(self.controller).__name__}", []
        for position, phase in enumerate(phases):
            every, to = self.tasks(t, measured, state)[position]
            if not is_traced(every):
                whole_number(f"{label}: every", every)
            check_shape(f"{label}: every", every, ())
            if isinstance(state, dict) and isinstance(to, dict):
                for name in to.keys() - state.keys():
                    raise unknown("part of the controller's state", name, state)
                to = state | to
            state = choose(phase == 0, shaped_like(label, to, state), state)
            later.append(jnp.where(phase + 1.5 > every, 0, phase + 1))
        return state, later
