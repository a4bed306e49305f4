"""The parts of a loop, called with their results checked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError
from ..engine import is_traced
from ._angles import short_way, with_angles
from ._noise import with_levels
from ._part import check_shape
from ._processor import Processor
from ._trim import holding
from ._wiring import Wiring
from .waveforms import Constant, Waveform, earliest, first_after


class _NoReference(Waveform):
    given = False

    def at(self, t: Array) -> Array:
        return jnp.zeros_like(t)


class Circuit(NamedTuple):
    """`revision` is the loop's, or 0 if that is not known."""

    loop: Wiring
    revision: int = 0

    def under(self, levels: Sequence[Array] = ()) -> "Circuit":
        """With each noise held at its level, which by default is zero."""
        return self._replace(loop=with_levels(self.loop, levels))

    def default_start(self) -> Array:
        plant, trim = self.loop.plant, getattr(self.loop, "trim", None)  # a plant alone will do
        start = plant.default_start() if trim is None else trim.x
        return _vector(plant, "default_start", start, "state")

    def rate(self, t: Array, x: Array, u: Array) -> Array:
        return _vector(self.loop.plant, "dynamics", self.loop.plant.dynamics(t, x, u), "state")

    def outputs(self, t: Array, x: Array, u: Any) -> Array:
        return _vector(self.loop.plant, "outputs", self.loop.plant.measure(t, x, u), "output")

    def disturbed(self, t: Array, u: Array) -> Array:
        if self.loop.disturbance is None:
            return u
        push = self.loop.disturbance(t)
        check_shape("disturbance", push, u.shape, why="one number for each of the plant's inputs")
        return u + push

    def acting(self, t: Array, position: Array) -> Array:
        """The plant's whole input, with the actuator at `position`."""
        return self.disturbed(t, self.loop.hardware.deliver(t, position))

    def idle(self, t: Array) -> Array:
        """The command from before the run."""
        if self.loop.trim is None:
            return jnp.zeros_like(t, shape=len(self.loop.plant.input_names))
        return self.loop.hardware.command_for(self.loop.trim.u)

    def first_input(self, t: Array) -> Array:
        return self.acting(t, self.loop.hardware.demand(self.idle(t)))

    @property
    def is_discrete(self) -> bool:
        return getattr(self.loop.plant, "fixed_sample_time", None) is not None

    @property
    def closes_at_once(self) -> bool:
        """Whether a command may reach the measurement with no lag and no dead time between."""
        hardware = self.loop.hardware
        delays = (d for d in (hardware.delay, hardware.sensor_delay) if d is not None)
        delayed = any(is_traced(delay) or float(delay) > 0 for delay in delays)
        return self.loop.plant.has_feedthrough and hardware.lag is None and not delayed

    def settled[Found](
        self, t: Array, actuator: Array | None, respond: Callable[[Any], tuple[Found, Array]]
    ) -> Found:
        """What `respond` finds, given the plant's input under the command that it also returns.

        In a loop that is not algebraic, each pass round it settles at least one more input.
        """
        if not self.loop.plant.has_feedthrough:
            return respond(None)[0]
        if actuator is not None:
            return respond(self.acting(t, actuator))[0]
        u = self.first_input(t)
        for _ in self.loop.plant.input_names:
            u = self.acting(t, self.loop.hardware.demand(respond(u)[1]))
        return respond(u)[0]

    @property
    def reference(self) -> Waveform:
        """The one that a law receives."""
        return self._with_angles(self.loop.reference or _NoReference())

    def _with_angles(self, reference: Waveform) -> Waveform:
        plant = self.loop.plant
        return with_angles(reference, tuple(name in plant.angles for name in plant.output_names))

    @property
    def processor(self) -> Processor:
        loop, law = self.loop, self.loop.controller
        sizes = len(loop.plant.input_names), len(loop.plant.output_names)
        processor = Processor(law, self.reference, loop.hardware.sample_time, *sizes)
        limits = loop.hardware.command_limits
        if loop.trim is not None:
            t, met = jnp.zeros_like(loop.trim.y, shape=()), processor
            if loop.reference is not None:  # so that a step at time 0 is one
                wanted = Constant(loop.trim.y[: loop.reference(t).size])
                met = processor._replace(reference=self._with_angles(wanted))
            # A trace may be kept only under a revision, which an edit to the law changes.
            hold = _holding if self.revision else eqx.filter_jit(lambda *given: holding(*given[:3]))
            shift, offset = hold(met, loop.trim.y, self.idle(t), self.revision)
            processor = processor._replace(shift=shift, offset=offset)
            limits = jax.tree.map(lambda limit: limit - offset, limits)
        if law is None or not jax.tree.leaves(limits):
            return processor
        return processor._replace(controller=law.limited(*limits))

    def next_jump(self, t: Array) -> Array | None:
        """The first jump after `t` in a waveform or the hardware. None if they never have any."""
        parts = jax.tree.leaves(self.loop, is_leaf=lambda part: isinstance(part, Waveform))
        times = [part.next_jump(t) for part in parts if isinstance(part, Waveform)]
        if self.loop.hardware.effectiveness is not None:
            times.append(first_after(t, self.loop.hardware.fault_time))
        return earliest(times)

    def error(self, t: Array, x: Array, outputs: Array, controller_state: PyTree) -> Array:
        loop, plant = self.loop, self.loop.plant
        if loop.controller is not None:
            own = loop.controller.tracking_error(t, outputs, controller_state, self.reference)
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


@eqx.filter_jit
def _holding(processor: Processor, outputs: Array, command: Array, revision: int) -> Any:
    return holding(processor, outputs, command)


def _vector(plant: Any, method: str, value: Any, per: str) -> Array:
    vector = jnp.atleast_1d(jnp.asarray(value, float))
    names = getattr(plant, f"{per}_names")
    label = f"The result of {type(plant).__name__}.{method}"
    check_shape(label, vector, (len(names),), why=f"one number for each of {tuple(names)}")
    return vector
