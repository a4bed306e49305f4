"""A law run from Python, a sample at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from .._errors import InputError
from ..loop import ClosedLoop
from ..loop._controller import shaped_like
from ..loop._processor import Memory
from ._interface import Interface
from ._law import SAMPLE_TIME, Law, ReferenceSource
from ._program import Program


class Stepper:
    """The loop's controller, for a program of your own to call once a sample. It needs no C
    compiler, and is compiled when it is made, so that no step has to wait for that.

    **Arguments:** `loop`, which needs a sample time; `reference_from`, as for `export_c`.

    **Attributes:** `sample_time`; `sample`, the number of steps so far; `skipped`, how many of the
    latest in a row were not finite; `state`, the law's, which is None until the first step that
    is, and may be set.
    """

    def __init__(self, loop: ClosedLoop, *, reference_from: ReferenceSource = "caller") -> None:
        law = self._law = Law(loop, "float64", reference_from)
        self._loop, self._parameters, self.sample_time = loop, law.parameters, law.sample_time
        signals = Interface(Program(law), "law").signals if law.references else {}
        self._references = [signal.name for signal in signals.get("reference", ())]
        self._start, self._step = jax.jit(law.start), jax.jit(law.step)
        self.sample, self.skipped = 0, 0
        self._memory: Memory | None = None
        with law.in_precision():
            started = self._start(self._parameters, law.readings())
            self._command, self._blank = jax.device_get(started)
            self._step(self._parameters, np.float64(0), self._blank, law.readings())

    @property
    def state(self) -> PyTree:
        return self._memory and self._memory.state

    @state.setter
    def state(self, value: PyTree) -> None:
        state = jax.device_get(shaped_like("The state", value, self._blank.state))
        self._memory = (self._memory or self._blank)._replace(state=state)

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Change parameters from the next sample on, as in {"controller.eta": 5}."""
        loop = self._loop.with_parameters(values)
        changed = self._law.rounded(loop.parameters)
        for path in (changed.keys() - self._parameters.keys()) | (values.keys() & {SAMPLE_TIME}):
            raise InputError(f"{path} is a part of the law's structure. Make a new Stepper for it.")
        self._loop, self._parameters = loop, changed

    def step(self, measured: Any, reference: Any = ()) -> np.ndarray:
        """The command for these readings, which are ordered as in the exported C.

        If one of them, or a result, is NaN or infinite, the state stays as it was and the last
        command is repeated.
        """
        law = self._law
        measured = _vector("measured", measured, law.loop.plant.output_names)
        readings = law.readings(measured, _vector("reference", reference, self._references))
        with law.in_precision():
            memory = self._memory or jax.device_get(self._start(self._parameters, readings)[1])
            results = self._step(self._parameters, np.float64(self.sample), memory, readings)
        command, memory = jax.device_get(results)
        pairs = zip(jax.tree.leaves(memory), jax.tree.leaves(self._blank), strict=True)
        checked = [
            *readings,
            command,
            *(part for part, first in pairs if not np.isinf(first).any()),
        ]
        if all(np.isfinite(values).all() for values in checked):
            self._command, self._memory, self.skipped = command, memory, 0
        else:
            self.skipped += 1
        self.sample += 1
        return self._command.copy()


def _vector(label: str, value: Any, names: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.size != len(names):
        remedy = f"Give one number for each of {tuple(names)}." if names else "Leave it out."
        raise InputError(f"{label} is {value!r}. {remedy}")
    return array.ravel()
