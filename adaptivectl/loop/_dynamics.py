"""The equations of a closed loop, continuous or sampled."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError
from ..engine import choose, is_affine
from ._angles import short_way, with_angles
from ._controller import Action, as_state, shaped_like
from ._part import check_shape
from ._resets import checked_resets
from ._snapshot import Names, Snapshot
from ._wiring import Wiring
from .waveforms import Waveform, earliest, first_after


class _NoReference(Waveform):
    given = False

    def at(self, t: Array) -> Array:
        return jnp.zeros_like(t)


class State(NamedTuple):
    """What changes continuously. A sampled controller's state is in `Held` instead."""

    x: Array
    controller: PyTree
    actuator: Array | None


class _Sampled(NamedTuple):
    """What the processor holds after a sample. `queue` has its commands, newest first."""

    number: Array
    state: PyTree
    next_state: PyTree
    signals: dict[str, Array]
    queue: Array


class _Arrived(NamedTuple):
    """The last command to reach the actuator, when it did, and where the actuator then stood."""

    number: Array
    command: Array
    time: Array
    origin: Array


class Held(NamedTuple):
    """What a sampled loop holds between samples."""

    sampled: _Sampled
    arrived: _Arrived


class Dynamics(NamedTuple):
    """A loop's equations for the run from `start`. `revision` keeps out stale traces."""

    loop: Wiring
    start: Array
    revision: int = 0

    @staticmethod
    def default_start(loop: Wiring) -> Array:
        return _vector(loop.plant, "default_start", loop.plant.default_start(), "state")

    @property
    def is_sampled(self) -> bool:
        return self.loop.hardware.sample_time is not None

    @property
    def is_linear(self) -> bool:
        """Whether the rates, with the law run continuously, are affine in the state."""
        return bool(eqx.filter_eval_shape(_is_linear, self))

    def initial_controller_state(self) -> PyTree:
        if self.loop.controller is None:
            return None
        t = jnp.zeros_like(self.start, shape=())
        seen = self._sensed(t, self.start, t)
        return as_state(self.loop.controller.initial_state(t, seen, self._reference))

    def initial(self, controller_state: PyTree = None) -> tuple[State, Held | None]:
        """The state at time 0. A sampled loop has yet to take its first sample."""
        if controller_state is None:
            controller_state = self.initial_controller_state()
        zero = jnp.zeros_like(self.start, shape=())
        idle = jnp.zeros_like(self.start, shape=len(self.loop.plant.input_names))
        actuator = None if self.loop.hardware.lag is None else idle
        if not self.is_sampled:
            return State(self.start, controller_state, actuator), None
        length = 1 if self.loop.hardware.delay is None else self.loop.hardware.queue
        blank = _Sampled(zero, controller_state, controller_state, {}, jnp.tile(idle, (length, 1)))
        shapes = jax.eval_shape(self._sample, zero, self.start, blank).signals
        blank = blank._replace(signals=jax.tree.map(jnp.zeros_like, shapes))
        return State(self.start, None, actuator), Held(blank, _Arrived(zero, idle, zero, idle))

    def field(self, t: Array, state: State, held: Held | None) -> State:
        """The rate of the state."""
        return self.evaluate(t, state, held)[0]

    def snapshot(self, t: Array, state: State, held: Held | None) -> Snapshot:
        return self.evaluate(t, state, held)[1]

    def evaluate(self, t: Array, state: State, held: Held | None) -> tuple[State, Snapshot]:
        """The rate of the state, and everything that can be seen."""
        plant, hardware = self.loop.plant, self.loop.hardware
        if held is None:
            controller_state = state.controller
            action = self._act(
                self.loop.controller, t, self._sensed(t, state.x, None), controller_state
            )
            demand = position = hardware.demand(action.u)
        else:
            controller_state = held.sampled.state
            action = Action(held.sampled.queue[0], None, held.sampled.signals)
            demand, position = (
                hardware.demand(held.arrived.command),
                self._position(t, held.arrived),
            )
        slew = None
        if state.actuator is not None:
            position, slew = state.actuator, hardware.lag_rate(demand, state.actuator)
        u = total = hardware.deliver(t, position)

        outputs = self._outputs(t, state.x)
        signals = {"error": self._error(t, state.x, outputs, controller_state), "command": action.u}
        if self.loop.reference is not None:
            signals["reference"] = self.loop.reference(t)
        if self.loop.disturbance is not None:
            push = signals["disturbance"] = self.loop.disturbance(t)
            check_shape(
                "disturbance", push, u.shape, why="one number for each of the plant's inputs"
            )
            total = u + push
        signals |= {k: jnp.asarray(v, float) for k, v in plant.signals(t, state.x, total).items()}
        if clashes := set(action.signals) & {"error", "command", "state", "input", "output"}:
            raise InputError(f"The signal name {min(clashes)!r} is taken. Give yours another.")
        rate = _vector(plant, "dynamics", plant.dynamics(t, state.x, total), "state")
        names = Names(*map(tuple, (plant.state_names, plant.input_names, plant.output_names)))
        seen = Snapshot(
            t, state.x, u, outputs, controller_state, {**signals, **action.signals}, names
        )
        return State(rate, action.rate, slew), seen

    def resets(self, t: Array, state: State, held: Held | None) -> list[tuple[Array, State]]:
        """Each reset's level, and the state after it. A sampled law's wait for its samples."""
        plant, law = self.loop.plant, self.loop.controller
        found = [
            (when, state._replace(x=_vector(plant, "resets", to, "state")))
            for when, to in checked_resets(plant, plant.resets(t, state.x))
        ]
        if law is not None and not self.is_sampled:
            own = law.resets(t, self._sensed(t, state.x, None), state.controller, self._reference)
            label = f"A `to` from {type(law).__name__}.resets"
            found += [
                (when, state._replace(controller=shaped_like(label, to, state.controller)))
                for when, to in checked_resets(law, own)
            ]
        return found

    def next_break(self, t: Array, held: Held | None) -> Array | None:
        """The first sample, arrival or jump after `t`. None if this loop never has any."""
        hardware = self.loop.hardware
        parts = jax.tree.leaves(self.loop, is_leaf=lambda part: isinstance(part, Waveform))
        times = [part.next_jump(t) for part in parts if isinstance(part, Waveform)]
        if hardware.effectiveness is not None:
            times.append(first_after(t, hardware.fault_time))
        if held is not None:
            due = held.sampled.number * self._period
            if hardware.delay is not None:
                arrival = self._arrival_time(held.arrived)
                due = jnp.where(_nudged(arrival) < due, arrival, due)
            if (jump := earliest(times)) is not None:
                # Within rounding of each other, one step ends on both.
                return jnp.where(jump <= _nudged(due), jump, due)
            return due
        return earliest(times)

    def tick(self, t: Array, state: State, held: Held) -> Held:
        """Take the sample and the arrival that are due at `t`, if any."""
        hardware, now = self.loop.hardware, _nudged(t)
        due = now >= held.sampled.number * self._period
        sampled = choose(due, self._sample(now, state.x, held.sampled), held.sampled)
        command = sampled.queue[0]
        if hardware.delay is not None:
            arrival = self._arrival_time(held.arrived)
            due = (now >= arrival) & (held.arrived.number < sampled.number)
            age = (sampled.number - 1 - held.arrived.number).astype(jnp.int32)
            command = sampled.queue.at[age].get(mode="fill", wrap_negative_indices=False)
        arrived = _Arrived(held.arrived.number + 1, command, t, self._position(t, held.arrived))
        return Held(sampled, choose(due, arrived, held.arrived))

    @property
    def _period(self) -> Any:
        return self.loop.hardware.sample_time

    @property
    def _reference(self) -> Waveform:
        plant = self.loop.plant
        angles = tuple(name in plant.angles for name in plant.output_names)
        return with_angles(self.loop.reference or _NoReference(), angles)

    def _outputs(self, t: Array, x: Array) -> Array:
        return _vector(self.loop.plant, "outputs", self.loop.plant.outputs(t, x), "output")

    def _sensed(self, t: Array, x: Array, sample: Array | None) -> Array:
        return self.loop.hardware.sense(self._outputs(t, x), self.start, sample)

    def _act(self, controller: Any, t: Array, seen: Array, controller_state: PyTree) -> Action:
        inputs = (len(self.loop.plant.input_names),)
        if controller is None:
            return Action(jnp.zeros_like(seen, shape=inputs))
        action = controller.act(t, seen, controller_state, self._reference)
        label = f"The command from {type(controller).__name__}"
        check_shape(label, action.u, inputs, why="one number for each of the plant's inputs")
        return action

    def _sample(self, t: Array, x: Array, last: _Sampled) -> _Sampled:
        controller, state = self.loop.controller, last.next_state
        seen = self._sensed(t, x, last.number)
        controller = controller and controller.sampled(self._period)
        action, following = self._act(controller, t, seen, state), None
        if controller is not None:
            following = controller.next_state(t, seen, state, self._reference, self._period)
            following = shaped_like(f"{type(controller).__name__}.next_state", following, state)
        queue = jnp.concatenate([action.u[None], last.queue[:-1]])
        return _Sampled(
            last.number + 1, state, following, {"measured": seen, **action.signals}, queue
        )

    def _arrival_time(self, last: _Arrived) -> Array:
        return last.number * self._period + self.loop.hardware.delay

    def _position(self, t: Array, last: _Arrived) -> Array:
        hardware = self.loop.hardware
        demand = hardware.demand(last.command)
        if hardware.rate_limit is None or hardware.lag is not None:
            return demand
        return hardware.ramp(demand, last.origin, t - last.time)

    def _error(self, t: Array, x: Array, outputs: Array, controller_state: PyTree) -> Array:
        loop, plant = self.loop, self.loop.plant
        if loop.controller is not None:
            own = loop.controller.tracking_error(t, outputs, controller_state, self._reference)
            if own is not None:
                return jnp.atleast_1d(own)
        if loop.reference is None:
            error, names = x if loop.target is None else x - loop.target, plant.state_names
        else:
            wanted = loop.reference(t)
            if wanted.ndim > 1 or wanted.size > outputs.size:
                raise InputError(
                    f"reference has shape {wanted.shape}. Give at most {outputs.size} numbers, "
                    f"for the leading ones of {plant.output_names}."
                )
            error, names = outputs[: wanted.size] - wanted, plant.output_names[: wanted.size]
        return short_way(error, np.isin(names, plant.angles))


@eqx.filter_jit  # so that a model is read once
def _is_linear(dynamics: Dynamics) -> bool:
    state = dynamics.initial()[0]._replace(controller=dynamics.initial_controller_state())
    t = jnp.zeros_like(dynamics.start, shape=())
    return is_affine(lambda state: dynamics.field(t, state, None), state)


def _vector(plant: Any, method: str, value: Any, per: str) -> Array:
    vector = jnp.atleast_1d(jnp.asarray(value, float))
    names = getattr(plant, f"{per}_names")
    label = f"The result of {type(plant).__name__}.{method}"
    check_shape(label, vector, (len(names),), why=f"one number for each of {tuple(names)}")
    return vector


def _nudged(t: Array) -> Array:
    """Just after `t`, so that times which differ only by rounding count as one."""
    return t * (1 + 4 * jnp.finfo(t.dtype).eps)
