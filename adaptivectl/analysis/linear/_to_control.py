"""A linear model, handed to python-control."""

from typing import Any

import numpy as np

from ..._errors import InputError
from ...plants._python_control import import_control
from ._linearise import Linearisation


def to_control(linear: Linearisation) -> Any:
    """A linearisation as a python-control `StateSpace`, with its names.

    For Bode plots and margins, give it `linearise(loop, broken=True)`. States that nothing moves,
    such as weights that have stopped learning, are left out: they do not change the response, and
    their poles at zero upset python-control's margins.
    """
    if not isinstance(linear, Linearisation):
        raise InputError(f"linear is a {type(linear).__name__}. Give what `linearise` returns.")
    still = np.eye(len(linear.A)) if linear.sample_time else 0
    moving = np.flatnonzero((still != linear.A).any(axis=1) | linear.B.any(axis=1))
    return import_control().ss(
        linear.A[np.ix_(moving, moving)],
        linear.B[moving],
        linear.C[:, moving],
        linear.D,
        dt=linear.sample_time or 0,
        states=_labels([linear.states[position] for position in moving]),
        inputs=_labels(linear.inputs),
        outputs=_labels(linear.outputs),
    )


def _labels(names: Any) -> list[str]:
    """python-control allows no dots, and merges equal names, so a repeat gets a prime."""
    labels: list[str] = []
    for name in names:
        label = name.replace(".", "_")
        labels.append(label + "'" * labels.count(label))
    return labels
