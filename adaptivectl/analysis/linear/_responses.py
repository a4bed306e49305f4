"""The slopes of a loop by its states and its inputs: whole, or with the plant and the law apart."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...loop import Local, Real, Slope, Snapshot, Waveform, in_batches
from ...loop.waveforms import Constant
from ._rest import TIMING, Equations
from ._timing import Halves

REFERENCE_DERIVATIVES = 4


class _Taylor(Waveform):
    """The polynomial whose value and derivatives at `time` are the rows of `derivatives`."""

    derivatives: Real
    time: Real

    def at(self, t: Array) -> Array:
        terms = enumerate(self.derivatives)
        return sum(row * (t - self.time) ** k / math.factorial(k) for k, row in terms)  # type: ignore[return-value]


def input_count(equations: Equations) -> int:
    """A push on each of the plant's inputs, and then the terms of the reference."""
    loop = equations.loop
    references = 0 if loop.reference is None else loop.reference(equations.t).size
    return len(loop.plant.input_names) + (1 + REFERENCE_DERIVATIVES) * references


def _driven(equations: Equations, inputs: Array) -> Equations:
    loop = equations.loop
    push, nudge = jnp.split(inputs, [len(loop.plant.input_names)])
    pushed = Constant(push) if loop.disturbance is None else loop.disturbance + Constant(push)
    changes: dict[str, Any] = {"disturbance": pushed}
    if loop.reference is not None:
        terms = nudge.reshape(1 + REFERENCE_DERIVATIVES, -1)
        changes["reference"] = loop.reference + _Taylor(terms, equations.t)
    return dataclasses.replace(equations, loop=dataclasses.replace(loop, **changes))


def _outputs(equations: Equations, now: Snapshot) -> Array:
    return now.outputs if equations.loop.controller is None else jnp.append(now.outputs, now.u)


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, None, None, 0))
def joined_local(equations: Equations, broken: bool, size: int, point: Array) -> Local:
    """The rates and the outputs, of the state and the inputs."""
    here = equations.evaluate(point[:size])[1]

    def response(point: Array) -> Array:
        z, inputs = jnp.split(point, [size])
        if broken:  # cancel the change in the law's own input
            inputs = inputs.at[: here.u.size].add(here.u - equations.evaluate(z)[1].u)
        rate, now = _driven(equations, inputs).evaluate(z)
        return jnp.append(rate, -now.u if broken else _outputs(equations, now))

    return Local.of(response, point)


def apart(equations: Equations, phases: Array, point: Array) -> Array:
    """What `Halves` has the slopes of. The inputs may be left off the `point`."""
    plant, size = equations.loop.plant, equations.in_law.size
    ends = np.cumsum([size, len(plant.input_names), len(plant.output_names)])
    z, command, measured, inputs = jnp.split(point, ends)
    driven = _driven(equations, inputs) if inputs.size else equations
    sides = driven.sides(z, command, measured, phases)
    outputs = _outputs(equations, sides.now)
    return jnp.concatenate([sides.rate, sides.command, sides.measured, outputs])


def with_signals(equations: Equations, z: Array) -> Array:
    """The state, the command and the measurement."""
    return jnp.concatenate([z[: equations.in_law.size], *equations.signals(z)])


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, None, 0))
def _apart_local(equations: Equations, phases: Array, point: Array) -> Local:
    return Local.of(functools.partial(apart, equations, phases), point)


def layout(equations: Equations) -> tuple[np.ndarray, Any, Any, bool]:
    """The fields of `Halves` that do not depend on the parameters."""
    plant = equations.loop.plant
    is_discrete = getattr(plant, "fixed_sample_time", None) is not None
    return equations.in_law, plant.input_names, plant.output_names, is_discrete


def times(equations: Equations) -> Array:
    """The sample time and the two dead times, with zero for none."""
    given = (getattr(equations.loop.hardware, name) for name in TIMING)
    return jnp.array([0.0 if time is None else time for time in given], float)


def by_sample[T](schedule: Sequence[np.ndarray], function: Callable[[np.ndarray], T]) -> list[T]:
    """`function` of each sample's phases. Samples with the same tasks due share one call."""
    patterns = [tuple(phases == 0) for phases in schedule]
    found = {
        due: function(each) for due, each in dict(zip(patterns, schedule, strict=True)).items()
    }
    return [found[due] for due in patterns]


def halves_at(
    equations: Equations, z: np.ndarray, doubt: Any = 0.0
) -> tuple[Halves, np.ndarray, bool]:
    """The halves about `z`, how far each slope may be off, and whether the loop is smooth there."""
    signals = functools.partial(eqx.filter_jit(with_signals), equations)
    point, extra = np.asarray(signals(z)), input_count(equations)
    doubt, size = abs(np.asarray(signals(z + doubt)) - point), point.size
    point, doubt = np.pad(point, (0, extra)), np.pad(doubt, (0, extra))

    def slope(phases: np.ndarray) -> Slope:
        look = functools.partial(in_batches, functools.partial(_apart_local, equations, phases))
        return Slope.at(look, point, np.arange(point.size) < size, doubt)

    slopes, spreads, kinked, jumps = map(
        np.array, zip(*by_sample(equations.schedule(), slope), strict=True)
    )
    halves = Halves(slopes, *layout(equations), *times(equations).tolist())
    return halves, spreads, not (kinked[:, :size, :size].any() or jumps[:, :size].any())
