"""What a processor does at each sample, as functions of plain arrays.

They run the simulation's own code, with the sensors taken out.
"""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError, unknown
from ..loop import ClosedLoop, Dynamics, Waveform, is_traced
from ..loop._dynamics import _nudged
from ..loop._parameters import with_field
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _derivative(order: int, rows: Array, probe: Array, elapsed: Array) -> Array:
    if order >= MOST_ORDERS:
        raise InputError(
            f"The law reads derivative {order} of the reference, and a caller can supply up to "
            f"{MOST_ORDERS - 1}. {BUILD_IT_IN}"
        )
    return rows[order] + probe * elapsed


@_derivative.defjvp
def _derivative_in_time(order: int, at: Any, along: Any) -> tuple[Array, Array]:
    return _derivative(order, *at), _derivative(order + 1, *at) * along[2]


class _Supplied(Waveform):
    """A reference that is known only at `now`, with its derivatives."""

    _now: Array
    _rows: Array
    _probe: Array

    def at(self, t: Array) -> Array:
        return _derivative(0, self._rows, self._probe, t - self._now)

    def next_jump(self, t: Array) -> Array:
        return self._probe


class _Processor(Dynamics):
    """Is given the measurement wherever the simulation has the plant's state."""

    def _sensed(self, t: Array, x: Array, sample: Array | None) -> Array:
        return x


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
        self.loop, self.real = loop, np.dtype(precision)
        self.sample_time = float(loop.hardware.sample_time)
        self.parameters = self.rounded(loop.parameters)
        supplied = reference_from == "caller" and loop.reference is not None
        self.references = loop.shapes().signals["reference"].size if supplied else 0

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
        return _nudged(jnp.asarray(number * sample_time))

    def start(self, parameters: Mapping[str, Any], readings: Readings) -> PyTree:
        """The state before the first sample."""
        now = jnp.zeros_like(readings.probe)
        return self._processor(parameters, now, readings).initial_controller_state()

    def step(
        self, parameters: Mapping[str, Any], number: Any, state: PyTree, readings: Readings
    ) -> tuple[Array, PyTree]:
        """The command at sample `number`, and the state for the next."""
        now = self.time(number, parameters[SAMPLE_TIME])
        processor = self._processor(parameters, now, readings)
        held: Any = processor.initial(state)[1]
        last = held.sampled._replace(number=number)
        sampled = processor._sample(now, readings.measured, last)
        return sampled.queue[0], sampled.next_state

    def _processor(self, parameters: Mapping[str, Any], now: Array, given: Readings) -> _Processor:
        loop = self.loop.with_parameters(parameters)
        if self.references:
            loop = with_field(loop, "reference", _Supplied(now, given.reference, given.probe))
        return _Processor(loop, given.measured)

    def traced(self) -> tuple[Any, Any, PyTree]:
        """`start` and `step` as jaxprs, and the shapes of the state."""
        readings, paths = self.readings(), list(self.parameters)

        def by_position(function: Any) -> Any:
            return lambda values, *rest: function(dict(zip(paths, values, strict=True)), *rest)

        values = list(self.parameters.values())
        try:
            with self.in_precision():
                start, state = jax.make_jaxpr(by_position(self.start), return_shape=True)(
                    values, readings
                )
                step = jax.make_jaxpr(by_position(self.step))(
                    values, readings.probe, state, readings
                )
        except AttributeError as error:
            if not isinstance(error.obj, _Supplied):
                raise
            raise InputError(
                f"{self.name} reads r.{error.name}, and a caller supplies only the reference's "
                f"values and derivatives. {BUILD_IT_IN}"
            ) from None
        return start, step, state
