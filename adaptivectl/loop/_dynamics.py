"""The equations of a closed loop, continuous or sampled."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from .._errors import InputError
from ..engine import Passed, greater, is_affine
from ._circuit import Circuit
from ._circuit import _vector as _vector
from ._continuous import Continuous
from ._controller import Action, Controller
from ._delay_line import FRACTIONS
from ._noise import Path, fastest_rate, noises_in
from ._processor import Memory, Processor
from ._resets import checked_resets
from ._sampling import Arrival, Sample, Sampling, nudged
from ._snapshot import Names, Snapshot
from ._state import Held as Held
from ._state import State as State
from ._state import noise_levels
from ._wiring import Wiring
from .waveforms import DRAWS_PER_TIME_CONSTANT, earliest


class Dynamics(NamedTuple):
    """A loop's equations for the run from `start`. `revision` keeps out stale traces.

    Where `held` is None, the law runs continuously, with no dead time and no noise.
    """

    loop: Wiring
    start: Array
    revision: int = 0

    @staticmethod
    def default_start(loop: Wiring) -> Array:
        return Circuit(loop).default_start()

    @property
    def is_sampled(self) -> bool:
        return self.loop.hardware.sample_time is not None

    @property
    def is_noisy(self) -> bool:
        hardware = self.loop.hardware
        sensed = hardware.noise is not None or hardware.quantisation is not None
        return sensed or bool(noises_in(self.loop))

    @property
    def holds(self) -> bool:
        """Whether `initial` gives a `Held`."""
        return self.is_sampled or bool(self.recorded_fractions or noises_in(self.loop))

    @property
    def is_linear(self) -> bool:
        """Whether the rates, with the law run continuously, are affine in the state."""
        return bool(eqx.filter_eval_shape(_is_linear, self))

    @property
    def is_algebraic(self) -> bool:
        """Whether some input of the plant depends on itself at the same instant."""
        circuit = self._circuit()
        if not circuit.closes_at_once or (self.is_sampled and not circuit.is_discrete):
            return False
        state = State(self.start, self.initial_controller_state(), None)
        return self._continuous.feeds_back_at_once(state)

    @property
    def quiet(self) -> Wiring:
        """The loop, with each noise at its mean."""
        return self._circuit().loop

    @property
    def processor(self) -> Processor:
        """The law as it runs."""
        return self._circuit().processor

    def _circuit(self, held: Held | None = None) -> Circuit:
        return Circuit(self.loop, self.revision).under(noise_levels(held))

    @property
    def _continuous(self) -> Continuous:
        return Continuous(self._circuit(), self.start)

    def initial_controller_state(self) -> PyTree:
        if self.loop.controller is None:
            return None
        circuit, t = self._circuit(), jnp.zeros_like(self.start, shape=())
        outputs = circuit.outputs(t, self.start, circuit.first_input(t))
        return circuit.processor.initial_state(t, self.loop.hardware.sense(outputs, self.start, t))

    def initial(self, controller_state: PyTree = None, t1: Any = 1.0) -> tuple[State, Held | None]:
        """The state at time 0 of a run to `t1`. A sampled loop has yet to take its first sample."""
        if controller_state is None:
            controller_state = self.initial_controller_state()
        hardware, circuit = self.loop.hardware, self._circuit()
        t = jnp.zeros_like(self.start, shape=())
        idle = circuit.idle(t)
        actuator = None if hardware.lag is None else hardware.demand(idle)
        state = State(self.start, None if self.is_sampled else controller_state, actuator)
        if not self.holds:
            return state, None
        pace = functools.cache(lambda: self._pace(state))
        noise = [Path.start(each, t + t1, pace) for each in noises_in(self.loop)]
        held = Held(None, (None, None), noise)
        if not self.is_sampled:
            lines = self._continuous.first_lines(t, state, noise_levels(held))
            return state, held._replace(lines=lines)
        outputs = circuit.outputs(t, self.start, circuit.first_input(t))
        memory = circuit.processor.start(controller_state)
        shapes = eqx.filter_eval_shape(_sample, circuit, self.start, t, t, outputs, memory).signals
        blank = Sample(idle, controller_state, jax.tree.map(jnp.zeros_like, shapes), memory)
        return state, held._replace(sampling=Sampling.start(hardware, blank, outputs))

    def _pace(self, state: State) -> Array:
        """The fastest rate in the loop at its start."""
        t, (y, unravel) = jnp.zeros_like(self.start, shape=()), ravel_pytree(state)
        if not self.is_sampled:
            return fastest_rate(lambda y: ravel_pytree(self.field(t, unravel(y), None))[0], y)
        circuit = self._circuit()
        own = fastest_rate(lambda x: circuit.rate(t, x, circuit.first_input(t)), self.start)
        period: Any = self.loop.hardware.sample_time
        return greater(own, 1 / (DRAWS_PER_TIME_CONSTANT * period))

    def field(self, t: Array, state: State, held: Held | None) -> State:
        """The rate of the state."""
        return self.evaluate(t, state, held)[0]

    def snapshot(self, t: Array, state: State, held: Held | None) -> Snapshot:
        return self.evaluate(t, state, held)[1]

    def evaluate(self, t: Array, state: State, held: Held | None) -> tuple[State, Snapshot]:
        """The rate of the state, and everything that can be seen."""
        circuit = self._circuit(held)
        plant, hardware = circuit.loop.plant, circuit.loop.hardware
        if held is None or held.sampling is None:
            controller_state = state.controller
            _, action, arrived, _ = self._continuous.signals(t, state, held)
            position = demand = hardware.demand(arrived)
        else:
            last, arrival = held.sampling.last, held.sampling.arrived
            controller_state, action = last.state, Action(last.command, None, last.signals)
            demand, position = hardware.demand(arrival.command), arrival.position(hardware, t)
        slew = None
        if state.actuator is not None:
            position, slew = state.actuator, hardware.lag_rate(demand, state.actuator)
        u = hardware.deliver(t, position)
        total = circuit.disturbed(t, u)

        outputs = circuit.outputs(t, state.x, total)
        error = circuit.error(t, state.x, outputs, controller_state)
        signals = {"error": error, "command": action.u}
        for name in ("reference", "disturbance"):
            if (waveform := getattr(circuit.loop, name)) is not None:
                signals[name] = waveform(t)
        signals |= {k: jnp.asarray(v, float) for k, v in plant.signals(t, state.x, total).items()}
        if clashes := set(action.signals) & {"error", "command", "state", "input", "output"}:
            raise InputError(f"The signal name {min(clashes)!r} is taken. Give yours another.")
        names = Names(*map(tuple, (plant.state_names, plant.input_names, plant.output_names)))
        seen = Snapshot(
            t, state.x, u, outputs, controller_state, {**signals, **action.signals}, names
        )
        return State(circuit.rate(t, state.x, total), action.rate, slew), seen

    def resets(self, t: Array, state: State, held: Held | None) -> list[tuple[Array, State]]:
        """Each reset's level, and the state after it. A sampled law's wait for its samples."""
        circuit = self._circuit(held)
        plant, law = circuit.loop.plant, circuit.loop.controller
        found = [
            (when, state._replace(x=_vector(plant, "resets", to, "state")))
            for when, to in checked_resets(plant, plant.resets(t, state.x))
        ]
        if law is not None and not self.is_sampled and type(law).resets is not Controller.resets:
            seen = self._continuous.signals(t, state, held).seen
            own = circuit.processor.resets(t, seen, state.controller)
            found += [(when, state._replace(controller=to)) for when, to in own]
        return found

    def next_break(self, t: Array, held: Held | None) -> Array | None:
        """The first sample, arrival, draw or jump after `t`. None if this loop never has any."""
        jump = Circuit(self.loop).next_jump(t)
        if held is None:
            return jump
        lines = zip(held.lines, self._continuous.delays, strict=True)
        due: Any = earliest(
            [
                *map(Path.next_draw, held.noise, noises_in(self.loop)),
                *(line and line.next_break(delay) for line, delay in lines),
                held.sampling and held.sampling.next_break(self.loop.hardware),
            ]
        )
        # Within rounding of each other, one step ends on both.
        return due if jump is None else jnp.where(jump <= nudged(due), jump, due)

    def tick(self, t: Array, state: State, held: Held) -> Held:
        """Take the sample, the arrival and the draws that are due at `t`, if any."""
        hardware, now, sampling = self.loop.hardware, nudged(t), held.sampling
        paths = zip(held.noise, noises_in(self.loop), strict=True)
        lines = zip(held.lines, self._continuous.delays, strict=True)
        before, after = (line and line.at(now, delay) for line, delay in lines)
        held = Held(sampling, (before, after), [path.at(noise, now) for path, noise in paths])
        if sampling is None:
            return held
        circuit = self._circuit(held)

        def measure(arrival: Arrival) -> Array:
            position = arrival.position(hardware, t) if state.actuator is None else state.actuator
            return circuit.outputs(now, state.x, circuit.acting(now, position))

        def compute(outputs: Array) -> Sample:
            def respond(u: Array | None) -> tuple[Sample, Array]:
                own = outputs if u is None else circuit.outputs(now, state.x, u)
                sample = _sample(
                    circuit, self.start, now, sampling.total, own, sampling.last.memory
                )
                return sample, sample.command

            # A discrete plant's output at a sample is that under the sample's own command.
            if circuit.is_discrete and hardware.longest_delay is None:
                return circuit.settled(now, state.actuator, respond)
            return respond(None)[0]

        return held._replace(sampling=sampling.tick(hardware, t, measure, compute))

    @property
    def recorded_fractions(self) -> tuple[float, ...]:
        """The shares of each step at which `record` needs the state, if it is needed."""
        return () if self.is_sampled or self.loop.hardware.longest_delay is None else FRACTIONS

    def record(self, held: Any, states: Sequence[State], passed: Passed) -> Held:
        """With a step in the delay lines."""
        return self._continuous.record(held, states, passed)

    @staticmethod
    def is_overfull(held: Held | None) -> Array | None:
        """Whether a delay line has no room for more of the past. None if there is no line."""
        full = [line.is_overfull for line in (held.lines if held else ()) if line is not None]
        return functools.reduce(jnp.logical_or, full) if full else None


def _sample(
    circuit: Circuit, start: Array, t: Array, number: Array, outputs: Array, memory: Memory
) -> Sample:
    seen = circuit.loop.hardware.sense(outputs, start, number)
    action, used, memory = circuit.processor.step(t, seen, memory)
    return Sample(action.u, used, {"measured": seen, **action.signals}, memory)


@eqx.filter_jit  # so that a model is read once
def _is_linear(dynamics: Dynamics) -> bool:
    state = dynamics.initial()[0]._replace(controller=dynamics.initial_controller_state())
    t = jnp.zeros_like(dynamics.start, shape=())
    return is_affine(lambda state: dynamics.field(t, state, None), state)
