"""Finds the users' code in a model, and calls each piece of it once."""

import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._errors import InputError
from .._circuit import Circuit
from .._controller import Controller, as_state
from .._hardware import Hardware
from .._noise import with_levels
from .._plant import Plant
from .._snapshot import Snapshot, check_signal_names
from .._wiring import Wiring
from ..measuring._metric import Interval, Metric
from ..waveforms import Waveform
from ._digest import is_argument, shape_of

_PACKAGE = f"{__name__.partition('.')[0]}."
_DECLARED = ("state_names", "input_names", "output_names", "angles")


class Outline:
    """What can be told of a model without running it.

    **Attributes:** `marks`, its shipped classes, its settings and the shapes of its arrays;
    `foreign`, everything in it that is not ours, and so may have been edited.
    """

    def __init__(self, model: Any) -> None:
        self.marks: list[Any] = []
        self.foreign: list[Any] = []
        self._read(model)

    def _read(self, node: Any) -> None:
        if isinstance(node, bool | int | float | str | None):
            self.marks.append(node)
        elif is_argument(node):
            shape = shape_of(node)
            self.marks.append((shape.shape, shape.dtype.name))
        elif isinstance(node, list | tuple | dict):
            self.marks.append([len(node)])
            for child in sorted(node.items(), key=_by_key) if isinstance(node, dict) else node:
                self._read(child)
        else:
            if _is_ours(node):
                self.marks.append(getattr(node, "__qualname__", type(node).__qualname__))
            else:
                self.foreign.append(node)
            if isinstance(node, Plant):
                self.marks += [tuple(getattr(node, name)) for name in _DECLARED]
            for child in _fields(node):
                self._read(child)


def _by_key(item: tuple[Any, Any]) -> str:
    return str(item[0])


def _fields(node: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        for field in dataclasses.fields(node):
            # The queue's length is room that a batch reserves, and changes no answer.
            if not (field.name == "queue" and isinstance(node, Hardware)):
                yield getattr(node, field.name, None)


def _is_ours(node: Any) -> bool:
    """Whether this is a shipped function, or of a shipped class with no method replaced."""
    if isinstance(node, types.FunctionType):
        return _written_here(node) and not node.__closure__
    if not (type(node).__module__.startswith(_PACKAGE) and dataclasses.is_dataclass(node)):
        return False
    return all(
        _written_here(function)
        for base in type(node).__mro__
        if base.__module__.startswith(_PACKAGE)
        for name, member in vars(base).items()
        if name[:2] != "__" or name == "__call__"
        if isinstance(function := getattr(member, "fget", member), types.FunctionType)
    )


def _written_here(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith(_PACKAGE)


def _holds_foreign(part: Any) -> bool:
    return bool(Outline(part).foreign)


def probe_arguments(model: Wiring | Plant) -> tuple[Any, ...]:
    """The shapes of a time, a state, an input and a measurement."""
    plant = model if isinstance(model, Plant) else model.plant
    names = (plant.state_names, plant.input_names, plant.output_names)
    shapes = [(), *((len(each),) for each in names)]
    return tuple(jax.ShapeDtypeStruct(shape, float) for shape in shapes)


def probe(model: Wiring | Plant, t: Array, x: Array, u: Array, seen: Array) -> Any:
    """The result of every method that may run users' code."""
    model = with_levels(model)
    if isinstance(model, Plant):
        return _of_plant(model, t, x, u)
    found: dict[str, Any] = {}
    taken = () if model.reference is None else ("reference",)
    if _holds_foreign(model.plant):
        found["plant"] = _of_plant(model.plant, t, x, u)
        check_signal_names(model.plant, found["plant"]["signals"], taken)
    if model.controller is not None and _holds_foreign(model.controller):
        found["controller"] = _of_controller(model, model.controller, t, u, seen)
        signals = getattr(found["controller"]["law"], "signals", {})
        check_signal_names(model.controller, signals, taken)
    if _holds_foreign(model.hardware):
        found["hardware"] = _of_hardware(model.hardware, t, x, u, seen)
    for name in ("reference", "disturbance"):
        if _holds_foreign(waveform := getattr(model, name)):
            found[name] = waveform.at(t)
    parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, Waveform))
    waveforms = (part for part in parts if isinstance(part, Waveform) and _holds_foreign(part))
    return found, [waveform.next_jump(t) for waveform in waveforms]


def _of_plant(plant: Plant, t: Array, x: Array, u: Array) -> dict[str, Any]:
    return {
        "dynamics": plant.dynamics(t, x, u),
        "signals": dict(plant.signals(t, x, u)),
        "outputs": plant.measure(t, x, u),
        "resets": plant.resets(t, x),
        "limits": plant.limits(t, x),
        "default_start": plant.default_start(),
        "scales": dict(scales) if isinstance(scales := plant.scales, Mapping) else None,
    }


def _of_controller(
    loop: Wiring, controller: Controller, t: Array, u: Array, seen: Array
) -> dict[str, Any]:
    r, period = Circuit(loop).reference, loop.hardware.sample_time
    first = as_state(controller.initial_state(t, seen, r))
    # A state that is known while tracing would let a law do what no run lets it.
    state = jax.lax.optimization_barrier(first)
    limits = loop.hardware.command_limits
    running = controller.limited(*limits) if jax.tree.leaves(limits) else controller
    running = running if period is None else running.sampled(period)
    found: dict[str, Any] = {
        "law": running.law(t, seen, state, r),
        "resets": controller.resets(t, seen, state, r),
        "tracking_error": controller.tracking_error(t, seen, state, r),
    }
    rate = getattr(found["law"], "rate", None)
    tasks = running.tasks(t, seen, state, r)
    if state is not None and rate is None and steps_by_itself(running):
        raise InputError(
            f"{type(running).__name__}.law returns no rate. If the state moves only in "
            "next_state, return an Action with zero rates, and give Hardware(sample_time=...)."
        )
    if period is not None and steps_by_itself(running):
        found["next_state"] = running.next_state(t, seen, state, r, period)
    if tasks:
        found["tasks"] = tasks
        if period is None:
            raise InputError(
                f"{type(running).__name__} has tasks, which count samples, and "
                "hardware.sample_time is not set. Give the loop Hardware(sample_time=...)."
            )
    if loop.trim is not None:
        found["holding"] = controller.holding(state, u)
    return found | {"initial_state": first}


def steps_by_itself(controller: Controller) -> bool:
    return type(controller).next_state is not Controller.next_state


def _of_hardware(hardware: Hardware, t: Array, x: Array, u: Array, seen: Array) -> Any:
    return (
        hardware.sense(seen, x, None if hardware.sample_time is None else t),
        hardware.demand(u),
        hardware.deliver(t, u),
        None if hardware.lag is None else hardware.lag_rate(u, -u),
        None if hardware.rate_limit is None else hardware.ramp(u, -u, t),
    )


def probe_metrics(
    metrics: Mapping[str, Metric], now: Snapshot, later: Snapshot, t1: Array
) -> list[Any]:
    """As `probe`. Within a shipped metric, only a user's signal or metric is called."""

    def at(fraction: Any) -> Snapshot:
        return jax.tree.map(lambda a, b: jnp.where(fraction < 1, a, b), now, later)

    def results(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return list(map(results, node))
        if not _holds_foreign(node) or isinstance(node, Plant):  # which is the loop's own
            return None
        if isinstance(node, Waveform):
            return node.at(now.t), node.next_jump(now.t)
        if _is_ours(node):
            return results(list(_fields(node)))
        if not isinstance(node, Metric):
            return node(now) if callable(node) else None
        rate, first = node.integrand(now, t1), node.start(now)
        integral, tally = jax.lax.optimization_barrier((rate, first))
        tally = node.observe(tally, Interval(now.t, later.t, at), t1)
        return rate, first, tally, node.value(integral, tally), node.next_jump(now.t, t1)

    return [results(metrics[name]) for name in sorted(metrics)]
