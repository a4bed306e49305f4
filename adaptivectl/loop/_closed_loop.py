"""A plant and a controller, joined."""

import math
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from .._errors import InputError
from ..engine import is_traced
from ._controller import Controller
from ._dynamics import Dynamics
from ._hardware import Hardware
from ._parameters import parameter, parameter_paths, replaced, with_field
from ._part import Part, Real, check_shape, describe
from ._plant import Plant
from ._snapshot import Snapshot, named_parts
from ._trim import Trim
from .revisions._revision import snapshot_shapes
from .waveforms import Waveform, as_waveform

_ITEMS_SHOWN = 6


class ClosedLoop(Part):
    """A plant under a controller: one ODE, whose state holds the plant's and the controller's.

    **Arguments:**

    - `plant`, `controller`: with no controller, the command is zero.
    - `reference`: what the controller is asked to follow, as a waveform, a function of time or a
      constant. The error is then the leading outputs minus it, one for each of its entries.
    - `target`: with no reference, the state that counts as converged. It defaults to the origin,
      and the controller is not told of it.
    - `disturbance`: added to the plant's input, after the actuator.
    - `hardware`: sampling, delay, sensors and actuators.
    - `trim`: an operating point from `ac.trim`, in which the whole loop starts. With no
      `reference` or `target`, the reference is that point's outputs.
    """

    plant: Plant
    controller: Controller | None = None
    reference: Waveform | None = eqx.field(default=None, converter=as_waveform)
    target: Real | None = None
    disturbance: Waveform | None = eqx.field(default=None, converter=as_waveform)
    hardware: Hardware = eqx.field(default=None, converter=lambda given: given or Hardware())
    trim: Trim | None = None

    def __check_init__(self) -> None:
        for name, kind in (("plant", Plant), ("controller", Controller), ("hardware", Hardware)):
            part = getattr(self, name)
            if not isinstance(part, kind) and not (part is None and kind is Controller):
                hint = "Add () to make one." if isinstance(part, type) else "Subclass it."
                if type(part).__module__.startswith("control."):
                    wrapper = "plants.StateSpace" if kind is Plant else "controllers.Linear"
                    hint = f"Use ac.{wrapper}.from_control(system)."
                    if hasattr(part, "updfcn") and not hasattr(part, "A"):
                        hint = nlsys_advice(part)
                raise InputError(f"{name} is {part!r}, not an instance of {kind.__name__}. {hint}")
        for period in self.fixed_sample_times:
            if self.hardware.sample_time is None:
                object.__setattr__(self, "hardware", replace(self.hardware, sample_time=period))
        self._check_sample_time()
        self._check_trim()
        if self.trim is not None and self.reference is None and self.target is None:
            object.__setattr__(self, "reference", as_waveform(self.trim.y))
        self.shapes()
        self._check_not_algebraic()

    def _check_trim(self) -> None:
        plant, trim = self.plant, self.trim
        if trim is None:
            return
        names = (*plant.state_names, *plant.input_names, *plant.output_names)
        if not isinstance(trim, Trim) or trim.names != names:
            raise InputError(f"trim is {trim!r}. Give what ac.trim returns for this plant.")
        self._check_settings()
        reached = self.hardware.demand(self.hardware.command_for(trim.u))
        if not is_traced(reached) and not np.allclose(reached, trim.u, rtol=1e-9, atol=0):
            raise InputError(
                f"The trim needs the input {trim.u.tolist()}, but the hardware's limits allow only "
                f"{reached.tolist()}. Widen them, or trim at another point."
            )

    def _check_not_algebraic(self) -> None:
        if self.plant.has_feedthrough and Dynamics(self, Dynamics.default_start(self)).is_algebraic:
            raise InputError(
                f"This is an algebraic loop: {type(self.plant).__name__}'s outputs depend directly "
                f"on its input, and {type(self.controller).__name__}'s command directly on those "
                "outputs. Give Hardware a lag, a delay or, for a continuous plant, a sample_time; "
                "or filter the measurement in the law."
            )

    @property
    def fixed_sample_times(self) -> list[float]:
        """The `fixed_sample_time` of each part that is valid at one sample time only."""
        periods = (getattr(p, "fixed_sample_time", None) for p in (self.plant, self.controller))
        return [period for period in periods if period is not None]

    def _check_sample_time(self) -> None:
        actual: Any = self.hardware.sample_time
        for period in self.fixed_sample_times:
            if not is_traced(actual) and not math.isclose(actual, period):
                raise InputError(
                    f"A discrete system in this loop has a sample time of {period:g}, but "
                    f"hardware.sample_time is {actual:g}. Give {period:g}, or discretise it again."
                )

    def shapes(self) -> Snapshot:
        """The shape of everything in a snapshot. Tracing the loop for them also checks it."""
        self._check_settings()
        return snapshot_shapes(self)

    def _check_settings(self) -> None:
        if self.target is not None:
            if self.reference is not None:
                raise InputError("target and reference are both set. Give only one of them.")
            states = (len(self.plant.state_names),)
            check_shape("target", self.target, states, why="one number for each state")
        self.hardware.check_usable(len(self.plant.output_names), len(self.plant.input_names))

    @property
    def controller_state_names(self) -> tuple[str, ...]:
        """A name for each number in the controller's state, such as w1, w2, ... for an array.

        A name that the plant uses too gets the prefix "controller_".
        """
        state = jax.eval_shape(
            lambda: Dynamics(self, Dynamics.default_start(self)).initial_controller_state()
        )
        names = (
            f"{name}{position + 1}" if part.ndim else name
            for name, part in named_parts(state).items()
            for position in range(part.size)
        )
        return tuple(f"controller_{n}" if n in self.plant.state_names else n for n in names)

    @property
    def parameters(self) -> dict[str, Array]:
        """Every number in the loop, by its dotted path."""
        return {path: parameter(self, path) for path in parameter_paths(self)}

    def with_parameters(self, values: Mapping[str, Any]) -> Self:
        """A copy with new values at these paths, as in {"controller.c[0]": 2}."""
        loop = self
        for path, value in values.items():
            loop = replaced(loop, path, value)
        loop._check_sample_time()
        if len(jax.tree.leaves(loop)) > len(jax.tree.leaves(self)):  # an optional number was set
            loop._check_settings()
        if not is_traced(loop):
            loop._check_not_algebraic()
        return loop

    def __repr__(self) -> str:
        defaults = describe(Hardware())
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        lines = []
        for name, part in parts.items():
            record = describe(part)
            if name == "hardware":
                record = {k: v for k, v in record.items() if k == "type" or v != defaults.get(k)}
            if record not in (None, {"type": "Hardware"}):
                lines.append(f"  {name}={_as_call(record)},")
        return "\n".join(["ClosedLoop(", *lines, ")"])

    def reserving(self, delay: Any, sample_time: Any) -> Self:
        """A copy whose hardware can hold the commands in transit for these two numbers."""
        return with_field(self, "hardware", self.hardware.reserving(delay, sample_time))


def nlsys_advice(system: Any) -> str:
    """The plant that stands for a nonlinear system of python-control's, as code."""
    states, inputs, outputs = (
        tuple(re.sub(r"\[(\d+)\]", lambda found: str(int(found[1]) + 1), label) for label in labels)
        for labels in (system.state_labels, system.input_labels, system.output_labels)
    )
    lines = [
        "class MyPlant(ac.Plant):",
        f"    state_names, input_names = {states!r}, {inputs!r}",
        f"    output_names = {outputs!r}",
        "    def dynamics(self, t, x, u): return updfcn(t, x, u, params)",
        "    def outputs(self, t, x, u): return outfcn(t, x, u, params)",
    ]
    return "\n".join(
        [
            "Its functions cannot be compiled until they use jax.numpy in place of NumPy. Then, "
            "with updfcn giving a rate in continuous time, the plant is:\n",
            *(lines if system.outfcn else lines[:2] + lines[3:4]),
            "\nMake a parameter a field, as in `mass: float = 1.0`, to sweep or tune it. For a "
            "law, subclass ac.Controller.",
        ]
    )


def _as_call(record: Any) -> str:
    """A described part as the call that would make it, with long arrays cut short."""
    if isinstance(record, dict):
        given = (f"{k}={_as_call(v)}" for k, v in record.items() if k != "type" and v != [])
        return f"{record.get('type', 'dict')}({', '.join(given)})"
    if isinstance(record, list):
        items = list(map(_as_call, record[:_ITEMS_SHOWN])) + ["..."] * (len(record) > _ITEMS_SHOWN)
        return f"[{', '.join(items)}]"
    return f"{record:.6g}" if isinstance(record, float) else repr(record)
