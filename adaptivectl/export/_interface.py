"""The names and units of what an exported law takes, keeps and gives."""

import re
from typing import Any, NamedTuple

import numpy as np

from .._errors import InputError
from ..compiler.targets.c import Names, identifier
from ..loop import parameter_sign
from ._program import Program

# The members of the state that are not the law's.
_BOOKKEEPING = ("sample", "skipped", "waiting", "command", "derived")
_SIGNS = {"Positive": "above zero", "NonNegative": "zero or more"}


class Signal(NamedTuple):
    """An entry of `measured`, `reference` or `command`."""

    name: str
    unit: str


class Member(NamedTuple):
    """A member of a struct. `label` is its name in Python, and `nodes` stand for its values."""

    name: str
    label: str
    unit: str
    nodes: np.ndarray
    remark: str = ""


class Interface:
    """**Attributes:** `name`; `signals`, by argument; the members of `parameters` and `state`."""

    def __init__(self, program: Program, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise InputError(
                f"name is {name!r}, which C does not allow. Give letters, digits and underscores, "
                f"as in {identifier(str(name))!r}."
            )
        self.name, self.program, loop = name, program, program.law.loop
        plant, count = loop.plant, program.law.references

        def signals(names: Any) -> list[Signal]:
            return [Signal(name, str(plant.units.get(name, ""))) for name in names]

        measured = signals(plant.output_names)
        followed = (measured + signals(f"entry_{k + 1}" for k in range(len(measured), count)))[
            :count
        ]
        orders = range(program.reference.size // max(count, 1))
        self.signals = {
            "measured": measured,
            "reference": [_derivative(signal, order) for order in orders for signal in followed],
            "command": signals(plant.input_names),
        }
        units = getattr(loop.controller, "units", {})
        units = units if isinstance(units, dict) else {}
        names, self.parameters = Names(), list[Member]()
        for path, nodes in program.parameters.items():
            own, sign = path.removeprefix("controller."), parameter_sign(loop, path)
            remark = _SIGNS.get(sign or "", "")
            self.parameters.append(
                Member(names.new(own), path, str(units.get(own, "")), nodes, remark)
            )
        names = Names(_BOOKKEEPING)
        self.state = [
            Member(names.new(label), label, str(units.get(label, "")), nodes)
            for label, nodes in program.state.items()
        ]


def _derivative(signal: Signal, order: int) -> Signal:
    if not order:
        return signal
    unit = signal.unit if signal.unit.isalpha() else f"({signal.unit})"
    per = "/s" + str(order) * (order > 1)
    return Signal(f"{signal.name}_derivative_{order}", unit + per if signal.unit else "")
