"""A loop as one vector field at a fixed time, whose zeros are where it rests."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..._errors import InputError, numbers, unknown
from ...loop import (
    Action,
    ClosedLoop,
    Controller,
    Dynamics,
    Local,
    Plant,
    Real,
    Snapshot,
    State,
    Waveform,
    check_shape,
    in_batches,
    revision,
)
from ...loop._parameters import with_field
from ...runs._plan import as_starts, check_loop

_LONGEST_SCHEDULE = 1000
TIMING = ("sample_time", "delay", "sensor_delay")


class _Commanding(Controller):
    """Takes the law's place, to give `command` and to show what is measured."""

    command: Real

    def law(self, t: Array, x: Array, state: None, r: Waveform) -> Action:
        return Action(self.command, None, {"measured": x})


class Sides(NamedTuple):
    """What the plant and the law each do, when neither hears the other."""

    rate: Array
    measured: Array
    command: Array
    now: Snapshot


class Equations(eqx.Module):
    """z' = f(z), where z joins the states of the plant, the controller and the actuator.

    Dead time is left out, and a sampled law's rate is its change in a sample over the sample time.
    Neither moves a point of rest.
    """

    loop: ClosedLoop
    t: Array
    revision: int = eqx.field(static=True)

    @classmethod
    def checked(cls, loop: ClosedLoop | Plant, t: Any, *, any_timing: bool = False) -> Self:
        """Without `any_timing`, a loop is refused unless it moves by this field."""
        loop = ClosedLoop(loop) if isinstance(loop, Plant) else loop
        check_loop(loop)
        for name in () if any_timing else TIMING:
            if (value := getattr(loop.hardware, name)) is not None:
                raise InputError(
                    f"hardware.{name} is {value:g}, and this analysis is for only a continuous "
                    "loop with no dead time. Give the loop without it, as in "
                    "dataclasses.replace(loop, hardware=None)."
                )
        check_shape("t", numbers("t", t), ())
        known = revision(loop)
        # Stairs have no slope. The line through them is the model that is of use.
        loop = with_field(loop, "hardware", with_field(loop.hardware, "quantisation", None))
        return cls(loop, jnp.asarray(t, float), known)

    @property
    def is_timed(self) -> bool:
        """Whether the loop is sampled or has dead time."""
        return any(getattr(self.loop.hardware, name) is not None for name in TIMING)

    @property
    def _holds_command(self) -> bool:
        """Without its timing such a loop would be algebraic, so z ends with the command."""
        return self.is_timed and self.loop.plant.has_feedthrough

    @property
    def names(self) -> tuple[str, ...]:
        plant = self.loop.plant
        lagging = () if self.loop.hardware.lag is None else plant.input_names
        return (
            *plant.state_names,
            *self.loop.controller_state_names,
            *(f"actuator_{name}" for name in lagging),
            *(f"command_{name}" for name in plant.input_names if self._holds_command),
        )

    @property
    def in_law(self) -> np.ndarray:
        """For each state of the plant, the controller and the actuator, whether it is the law's."""
        state = eqx.filter_eval_shape(_first_state, self._dynamics)
        sizes = [sum(leaf.size for leaf in jax.tree.leaves(part)) for part in state]
        return np.repeat([name == "controller" for name in state._fields], sizes)

    @property
    def goal(self) -> np.ndarray:
        """The target, or else the origin with the reference in the states that it is for."""
        loop, names = self.loop, self.loop.plant.state_names
        if loop.target is not None:
            return np.asarray(loop.target)
        wanted = () if loop.reference is None else np.asarray(loop.reference(self.t))
        named = dict(zip(loop.plant.output_names, wanted, strict=False))
        return np.array([named.get(name, 0.0) for name in names])

    @property
    def centre(self) -> np.ndarray:
        """z at the goal."""
        return self.states_at(self.goal[None])[0]

    @property
    def _dynamics(self) -> Dynamics:
        return Dynamics(self.loop, Dynamics.default_start(self.loop), self.revision)

    def _parts(self, z: Array) -> tuple[State, Array]:
        """The state and, if z holds one, the command."""
        flat, unravel = ravel_pytree(_first_state(self._dynamics))
        return unravel(z[: flat.size]), z[flat.size :]

    def evaluate(self, z: Array) -> tuple[Array, Snapshot]:
        state, held = self._parts(z)
        if not self.is_timed:
            rate, now = self._dynamics.evaluate(self.t, state, None)
            return ravel_pytree(rate)[0], now
        sides = self.sides(z, *self.signals(z))
        if self._holds_command:
            return jnp.append(sides.rate, sides.command - held), sides.now
        return sides.rate, sides.now

    def signals(self, z: Array) -> tuple[Array, Array]:
        """The command and the measurement at z."""
        state, command = self._parts(z)
        if not self.is_timed:
            command = self.evaluate(z)[1].signals["command"]
        elif not self._holds_command:
            idle = jnp.zeros(len(self.loop.plant.input_names))
            measured = self._plant_side(state, idle)[1].signals["measured"]
            command = self._law_side(state.controller, measured, None)[1]
        return command, self._plant_side(state, command)[1].signals["measured"]

    def sides(self, z: Array, command: Array, measured: Array, phases: Any = None) -> Sides:
        """The plant under `command`, and the law that reads `measured` at these task `phases`."""
        state = self._parts(z)[0]
        rate, now = self._plant_side(state, command)
        own_rate, asked = self._law_side(state.controller, measured, phases)
        rates = ravel_pytree(rate._replace(controller=own_rate))[0]
        seen = dataclasses.replace(now, controller_state=state.controller)
        return Sides(rates, now.signals["measured"], asked, seen)

    def _plant_side(self, state: State, command: Array) -> tuple[State, Snapshot]:
        loop = with_field(with_field(self.loop, "controller", _Commanding(command)), "trim", None)
        dynamics = self._dynamics._replace(loop=loop)
        return dynamics.evaluate(self.t, state._replace(controller=None), None)

    def _law_side(self, state: PyTree, measured: Array, phases: Any) -> tuple[PyTree, Array]:
        period = self.loop.hardware.sample_time
        if period is None:
            action = self._dynamics.processor.act(self.t, measured, state)
            return action.rate, action.u
        action, memory = self._step(state, measured, phases)
        return jax.tree.map(lambda new, old: (new - old) / period, memory.state, state), action.u

    def _step(self, state: PyTree, measured: Array, phases: Any) -> tuple[Action, Any]:
        processor = self._dynamics.processor
        memory = processor.start(state)
        memory = memory if phases is None else memory._replace(phases=list(phases))
        action, _, memory = processor.step(self.t, measured, memory)
        return action, memory

    def schedule(self) -> list[np.ndarray]:
        """The phases of the law's tasks in each sample, until they repeat. Zero means due."""
        if self.loop.hardware.sample_time is None:
            return [np.zeros(0)]
        found = [0 * np.asarray(_next_phases(self, None))]
        while (phases := np.asarray(_next_phases(self, found[-1]))).any():
            if len(found) == _LONGEST_SCHEDULE:
                raise InputError(
                    f"The law's tasks take over {_LONGEST_SCHEDULE:,} samples to repeat. Give "
                    "them rates that divide one another."
                )
            found.append(phases)
        return found

    def states_at(self, starts: Any) -> np.ndarray:
        """z for each start. What it does not name is at its start, and actuators have settled."""
        starts, names = as_starts(self.loop, starts), self.names
        given = np.full((len(starts), len(names)), np.nan)
        for name, values in zip(starts.names, starts.rows(0, len(starts)).T, strict=True):
            if name not in names:
                raise unknown("state", name, names)
            given[:, names.index(name)] = values
        return in_batches(functools.partial(_completed, self), given)

    def completed(self, given: Array) -> Array:
        """One row of `states_at`, from a z with NaN for each state that is not named."""

        def filled(default: Array) -> Array:
            known = given[: default.size]
            return jnp.where(jnp.isnan(known), default, known)

        def whole(state: State) -> Array:
            flat = ravel_pytree(state)[0]
            return filled(jnp.pad(flat, (0, given.size - flat.size)))

        state = _first_state(self._dynamics._replace(start=filled(self._dynamics.start)))
        if state.actuator is not None:
            command = self.signals(whole(state))[0]
            state = state._replace(actuator=self.loop.hardware.demand(command))
        return whole(state)

    def look(self, z: np.ndarray) -> Local:
        """The rate and its Jacobian at each row of `z`."""
        return self.look_and_see(z)[0]

    def look_and_see(self, z: np.ndarray) -> tuple[Local, Snapshot]:
        return in_batches(functools.partial(_local, self), z)[:2]  # type: ignore[no-any-return]

    def is_on_a_reset(self, z: np.ndarray, doubt: Any = 0.0) -> bool:
        """Whether the least motion about z may make the state jump."""
        levels = _reset_levels(self, z)
        return levels is not None and bool(Local(*map(np.asarray, levels)).is_zero(z, doubt).any())

    def rests(self, z: np.ndarray) -> np.ndarray:
        """Whether each row of `z` is an equilibrium within the plant's limits."""
        local, _, allowed = in_batches(functools.partial(_local, self), z)
        return local.is_zero(z).all(axis=1) & allowed


def _first_state(dynamics: Dynamics) -> State:
    return dynamics.initial()[0]._replace(controller=dynamics.initial_controller_state())


@eqx.filter_jit
def _reset_levels(equations: Equations, z: Array) -> Local | None:
    hardware = with_field(equations.loop.hardware, "sample_time", None)  # to see the law's too
    dynamics = equations._dynamics._replace(loop=with_field(equations.loop, "hardware", hardware))

    def levels(z: Array) -> Array:
        found = dynamics.resets(equations.t, equations._parts(z)[0], None)
        return jnp.array([when for when, _ in found], float)

    return Local.of(levels, z) if levels(z).size else None


@eqx.filter_jit
def _next_phases(equations: Equations, phases: Any) -> Array:
    state = equations._dynamics.initial_controller_state()
    measured = jnp.zeros(len(equations.loop.plant.output_names))
    return jnp.asarray(equations._step(state, measured, phases)[1].phases, float)


_completed = eqx.filter_jit(eqx.filter_vmap(Equations.completed, in_axes=(None, 0)))


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0))
def _local(equations: Equations, z: Array) -> tuple[Local, Snapshot, Array]:
    plant = equations.loop.plant
    allowed = jnp.all(jnp.asarray(plant.limits(equations.t, z[: len(plant.state_names)])) >= 0)
    return Local.of(lambda z: equations.evaluate(z)[0], z), equations.evaluate(z)[1], allowed
