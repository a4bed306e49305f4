"""Test vectors: what the law read and gave in a simulated run, and how near a copy must be."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._errors import InputError, whole_number
from ..loop import Dynamics, state_scales
from ..runs._simulate import Run, simulate
from ._law import Law, Readings, named_memory
from ._program import Program

_MOST_VECTORS = 100_000
# Of the plant's scales, by which to move a default start at which the law would do nothing.
_KICKS = (0.0, 1e-1, 1e-4, 1e-7)
# The tolerance is `_MARGIN` times the worst of `_TRIALS` replays, in each of which all numbers
# are off by up to `_ROUNDINGS` roundings.
_TRIALS, _ROUNDINGS, _MARGIN = 16, 4, 8


class Expected(NamedTuple):
    value: np.ndarray
    tolerance: np.ndarray


class Vectors(NamedTuple):
    """The first axis is the sample. `state` is the law's after the last, by name.

    `rounding` is how far each command moved when the run's readings were replayed in the law's
    own precision.
    """

    run: Run
    measured: np.ndarray
    reference: np.ndarray
    command: Expected
    state: dict[str, Expected]
    rounding: np.ndarray


def record(program: Program, x0: Any, count: int) -> Vectors:
    law = program.law
    if (count := whole_number("vectors", count)) > _MOST_VECTORS:
        raise InputError(
            f"vectors is {count:,}, and the limit is {_MOST_VECTORS:,}. Ask for fewer."
        )
    for name in set(x0 if isinstance(x0, Mapping) else ()) - set(law.loop.plant.state_names):
        raise InputError(
            f"x0 sets {name!r}. The exported law starts itself, so give only the plant's "
            f"states, {law.loop.plant.state_names}."
        )
    run = _lively_run(law, x0, count)
    if (count := _lasted(run)) < 1:
        raise InputError(f"The run for the test vectors ended at once. Give another x0.\n{run}")
    measured, commands = (np.asarray(run.signals[key])[:count] for key in ("measured", "command"))
    reference = _references(program, count)
    replayed, last = _replays(law, measured, reference)
    if not np.isfinite(replayed[0]).all():
        raise InputError(
            f"{law.name} overflows in {law.real}, on the readings of a simulated run. Give "
            'precision="float64", other units or fewer vectors.'
        )

    def expected(wanted: np.ndarray, spread: np.ndarray, size: Any) -> Expected:
        limits = np.finfo(law.real)
        tolerance = _MARGIN * (spread + _ROUNDINGS * limits.eps * size)
        return Expected(wanted.astype(law.real), np.fmin(tolerance, limits.max).astype(law.real))

    errors, state = _distance(replayed, commands), {}
    spread = np.maximum.accumulate(errors.max(axis=0))
    for name in program.state:
        first = last[name][0]
        size = np.abs(first[np.isfinite(first)]).max(initial=0)
        state[name] = expected(first, _distance(last[name], first).max(axis=0), size)
    command = expected(commands, spread, np.abs(commands).max(axis=0))
    return Vectors(
        run, measured.astype(law.real), reference.astype(law.real), command, state, errors[0]
    )


def _distance(values: Any, wanted: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.where(np.asarray(values) == wanted, 0, np.abs(np.asarray(values) - wanted))


def _lasted(run: Run) -> int:
    """How many samples have a finite command."""
    return int(np.isfinite(run.signals["command"]).all(axis=1).cumprod().sum())


def _lively_run(law: Law, x0: Any, count: int) -> Run:
    """A run that is saved between its samples, where what the processor holds is not in doubt."""
    ts = (np.arange(count) + 0.5) * law.sample_time

    def run(start: Any) -> Run:
        return simulate(law.loop, start, t1=ts[-1], ts=ts, escape=np.inf)

    if x0 is not None:
        return run(x0)
    start, scales = np.asarray(Dynamics.default_start(law.loop)), state_scales(law.loop.plant)
    kick = np.where(scales > 0, scales, np.where(start != 0, np.abs(start), 1))
    kick = kick * np.cos(np.arange(start.size))  # unequal, so that swapped readings show
    best = None
    for share in _KICKS:
        tried = run(start + share * kick)
        lasted = _lasted(tried)
        lively = np.unique(tried.signals["command"][:lasted], axis=0).shape[0] > 1
        if (lively or count == 1) and lasted == count:
            return tried
        if best is None or (lively, lasted) > best[0]:
            best = (lively, lasted), tried
    assert best is not None
    return best[1]


def _references(program: Program, count: int) -> np.ndarray:
    law, reference = program.law, program.law.loop.reference
    if reference is None or not law.references:
        return np.zeros((count, 0))
    orders = range(program.reference.size // law.references)

    def at(number: Any) -> Any:
        now = law.time(number, law.loop.hardware.sample_time)
        return jnp.concatenate([reference.derivative(now, order) for order in orders])

    return np.asarray(jax.jit(jax.vmap(at))(np.arange(count, dtype=float)))


def _replays(law: Law, measured: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, Any]:
    """The commands and the last state of each trial. The first has no errors added."""
    generator, size = np.random.default_rng(0), _ROUNDINGS * np.finfo(law.real).eps
    samples = [law.readings(*pair) for pair in zip(measured, reference, strict=True)]
    readings = jax.tree.map(lambda *values: np.stack(values), *samples)

    def factors(value: Any) -> np.ndarray:
        errors = generator.uniform(-size, size, (_TRIALS, *value.shape))
        errors[0] = 0
        return (1 + errors).astype(law.real)

    def replay(errors: Any, parameters: Any, readings: Readings) -> Any:
        parameters, readings = jax.tree.map(_off, (parameters, readings), errors[:2])

        def sample(memory: Any, given: Any) -> Any:
            number, now, factor = given
            command, memory = law.step(parameters, number, memory, now)
            return jax.tree.map(lambda value: _off(value, factor), memory), command

        _, memory = law.start(parameters, jax.tree.map(lambda values: values[0], readings))
        numbers = np.arange(len(measured), dtype=law.real)
        memory, commands = jax.lax.scan(sample, memory, (numbers, readings, errors[2]))
        return commands, named_memory(memory)

    errors = jax.tree.map(factors, (law.parameters, readings, np.ones(len(measured))))
    trials = jax.jit(jax.vmap(replay, in_axes=(0, None, None)))
    with law.in_precision():
        return jax.device_get(trials(errors, law.parameters, readings))


def _off(value: Any, factor: Any) -> Any:
    """A whole number may be a count or a mode, which a law compares exactly."""
    return jnp.where(value == jnp.round(value), value, value * factor)
