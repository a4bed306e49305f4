"""What a processor does at each sample, as functions of plain arrays.

They run the very `Processor` that the simulation does.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._errors import InputError, unknown
from ..compiler import coupling
from ..loop import ClosedLoop, Waveform, is_traced
from ..loop._circuit import Circuit
from ..loop._parameters import with_field
from ..loop._processor import Memory
from ..loop._sampling import nudged
from ..loop.waveforms import Constant, Noise
from ..runs._plan import check_loop

Precision = Literal["float32", "float64"]
ReferenceSource = Literal["caller", "loop"]

SAMPLE_TIME = "hardware.sample_time"
# The reference and its derivatives, as many as a law may read.
MOST_ORDERS = 8
BUILD_IT_IN = 'Give reference_from="loop", which makes the loop\'s reference a part of the law.'


class Readings(NamedTuple):
    """What the caller gives at a sample. `reference` has a row for each order of derivative.

    `probe` is zero. A result depends on it only if the law reads the reference at another time.
    """

    measured: Any
    reference: Any
    probe: Any


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _derivative(moves: Any, order: int, rows: Array, probe: Array, elapsed: Array) -> Array:
    if order >= MOST_ORDERS:
        raise InputError(
            f"The law reads derivative {order} of the reference, and a caller can supply up to "
            f"{MOST_ORDERS - 1}. {BUILD_IT_IN}"
        )
    return rows[order] + jnp.where(moves(order), probe * elapsed, 0)


@_derivative.defjvp
def _derivative_in_time(moves: Any, order: int, at: Any, along: Any) -> tuple[Array, Array]:
    return _derivative(moves, order, *at), _derivative(moves, order + 1, *at) * along[2]


class _Supplied(Waveform):
    """A reference that is known only at `now`, with its derivatives.

    It depends on time wherever the loop's own does, which `moves(order)` says. The default
    `next_state` looks at that, and must choose the step that it chose in the simulation.
    """

    _now: Array
    _rows: Array
    _probe: Array
    _moves: Callable[[int], np.ndarray] = eqx.field(static=True)

    def at(self, t: Array) -> Array:
        return _derivative(self._moves, 0, self._rows, self._probe, t - self._now)

    def next_jump(self, t: Array) -> Array:
        return self._probe


def _moving_entries(reference: Waveform, order: int) -> np.ndarray:
    def derivative(t: Array, _: None, waveform: Waveform) -> Array:
        return waveform.derivative(t[0], order)

    arrays, rest = eqx.partition(reference, eqx.is_inexact_array)
    arrays = jax.tree.map(lambda array: np.asarray(array, jnp.result_type(float)), arrays)
    return coupling(derivative, jnp.zeros(1), None, eqx.combine(arrays, rest)).depends[:, 0]


def _without_noise(reference: Waveform) -> Waveform:
    def silent(part: Any) -> Any:
        return Constant(np.zeros(part.deviation.shape)) if isinstance(part, Noise) else part

    return jax.tree.map(silent, reference, is_leaf=lambda part: isinstance(part, Noise))


def named_memory(memory: Memory) -> dict[str, Any]:
    """The law's state by the path of each array, and then whatever else the processor keeps."""
    own = jax.tree.leaves_with_path(memory.state)
    named = {jax.tree_util.keystr(p, simple=True, separator=".") or "w": leaf for p, leaf in own}
    others = jax.tree.leaves_with_path(memory._replace(state=None))
    return named | {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in others}


class Law:
    """A loop's controller, at the loop's sample time.

    **Attributes:** `loop`; `real`, the type of its numbers; `sample_time`; `parameters`, the
    loop's by path; `references`, how many entries of the reference the caller supplies.
    """

    def __init__(
        self, loop: ClosedLoop, precision: Precision, reference_from: ReferenceSource
    ) -> None:
        check_loop(loop)
        for name, value, kind in (
            ("precision", precision, Precision),
            ("reference_from", reference_from, ReferenceSource),
        ):
            if not isinstance(value, str) or value not in get_args(kind):
                raise unknown(name, value, get_args(kind))
        if loop.controller is None or not loop.plant.input_names:
            raise InputError(
                "loop has no law to run. Give it a controller, and a plant with inputs."
            )
        if loop.hardware.sample_time is None:
            raise InputError(
                "hardware.sample_time is not set, and a processor runs a law in samples. Give the "
                "loop hardware=ac.Hardware(sample_time=...), and check it at that sample time."
            )
        if is_traced(loop):
            raise InputError("loop is traced by JAX. Call this outside jit, vmap and grad.")
        self.references = 0
        if reference_from == "caller" and loop.reference is not None:
            reference = _without_noise(loop.reference)
            loop = with_field(loop, "reference", reference)
            self.references = jax.eval_shape(lambda: reference(0.0)).size
            self._moves = functools.cache(functools.partial(_moving_entries, reference))
        self.loop, self.real = loop, np.dtype(precision)
        self.sample_time = np.asarray(loop.hardware.sample_time, float).item()
        self.parameters = self.rounded(loop.parameters)

    @property
    def name(self) -> str:
        return type(self.loop.controller).__name__

    def rounded(self, parameters: Mapping[str, Any]) -> dict[str, np.ndarray]:
        with np.errstate(over="ignore"):
            arrays = {path: v for path, v in parameters.items() if eqx.is_inexact_array(v)}
            return {path: np.asarray(value).astype(self.real) for path, value in arrays.items()}

    def in_precision(self) -> Any:
        """The context in which to trace `start` and `step`."""
        return jax.enable_x64(self.real == np.float64)

    def readings(self, measured: Any = 0, reference: Any = ()) -> Readings:
        """`reference` is the values, then their first derivatives, and so on."""
        rows = np.zeros((MOST_ORDERS, self.references), self.real)
        rows.flat[: np.size(reference)] = reference
        outputs = len(self.loop.plant.output_names)
        return Readings(np.full(outputs, measured, self.real), rows, self.real.type(0))

    def time(self, number: Any, sample_time: Any) -> Array:
        """The time that the law is told at a sample."""
        return nudged(jnp.asarray(number * sample_time))

    def start(self, parameters: Mapping[str, Any], readings: Readings) -> tuple[Array, Memory]:
        """The command and the memory from before the first sample."""
        now = jnp.zeros_like(readings.probe)
        circuit = self._circuit(parameters, now, readings)
        processor = circuit.processor
        return circuit.idle(now), processor.start(processor.initial_state(now, readings.measured))

    def step(
        self, parameters: Mapping[str, Any], number: Any, memory: Memory, readings: Readings
    ) -> tuple[Array, Memory]:
        """The command at sample `number`, and the memory for the next."""
        now = self.time(number, parameters[SAMPLE_TIME])
        processor = self._circuit(parameters, now, readings).processor
        action, _, memory = processor.step(now, readings.measured, memory)
        return action.u, memory

    def _circuit(self, parameters: Mapping[str, Any], now: Array, given: Readings) -> Circuit:
        loop = self.loop.with_parameters(parameters)
        if self.references:
            supplied = _Supplied(now, given.reference, given.probe, self._moves)
            loop = with_field(loop, "reference", supplied)
        return Circuit(loop)

    def traced(self) -> tuple[Any, Any, Memory]:
        """`start` and `step` as jaxprs, and the shapes of the memory."""
        readings, paths = self.readings(), list(self.parameters)

        def by_position(function: Any) -> Any:
            return lambda values, *rest: function(dict(zip(paths, values, strict=True)), *rest)

        values = list(self.parameters.values())
        try:
            with self.in_precision():
                start, (_, memory) = jax.make_jaxpr(by_position(self.start), return_shape=True)(
                    values, readings
                )
                step = jax.make_jaxpr(by_position(self.step))(
                    values, readings.probe, memory, readings
                )
        except AttributeError as error:
            if not isinstance(error.obj, _Supplied):
                raise
            raise InputError(
                f"{self.name} reads r.{error.name}, and a caller supplies only the reference's "
                f"values and derivatives. {BUILD_IT_IN}"
            ) from None
        return start, step, memory
