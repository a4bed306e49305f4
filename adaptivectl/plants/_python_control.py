"""Linear systems from python-control, which is an optional dependency."""

import re
from collections.abc import Sequence
from typing import Any

from .._errors import InputError
from ..loop._closed_loop import nlsys_advice
from ._realisation import companion_form


def import_control() -> Any:
    try:
        import control
    except ModuleNotFoundError as error:
        raise InputError(
            "This needs python-control. Run `pip install 'adaptivectl[control]'`."
        ) from error
    return control


def realised(system: Any) -> tuple[Any, float | None]:
    """A python-control system in state-space form, and its sample time if it is discrete."""
    control = import_control()
    if isinstance(system, control.NonlinearIOSystem) and not isinstance(system, control.StateSpace):
        raise InputError(f"system is a python-control nlsys. {nlsys_advice(system)}")
    if not isinstance(system, control.StateSpace | control.TransferFunction):
        raise InputError(
            f"system is a {type(system).__name__}. Give a python-control StateSpace or "
            "TransferFunction."
        )
    if system.dt is True:
        raise InputError("system is discrete, with dt=True. Give it its sample time as dt.")
    sample_time = float(system.dt) if system.dt else None
    if isinstance(system, control.TransferFunction) and system.issiso():
        matrices = companion_form(system.num[0][0], system.den[0][0], discrete=bool(sample_time))
        names = {"inputs": system.input_labels, "outputs": system.output_labels}
        return control.ss(*matrices, dt=system.dt, **names), sample_time
    try:
        return control.ss(system), sample_time
    except (ValueError, NotImplementedError) as error:
        raise InputError(
            f"python-control cannot put system in state-space form: {error}. Give a proper "
            "transfer function (filter any derivative), or a StateSpace."
        ) from None


def chosen_names(labels: Sequence[str]) -> tuple[str, ...]:
    """The labels, or none if they are python-control's defaults, such as x[0]."""
    return () if all(re.fullmatch(r"[xuy]\[\d+\]", label) for label in labels) else tuple(labels)
