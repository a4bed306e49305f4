"""Stops a program that XLA is running, which Ctrl-C alone would leave to run on."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ._supervision import Accuracy

_CELLS = _ALIGNMENT = 64


class Halt:
    """Bytes that a program reads at each step. On a CPU it shares them, and sees them change."""

    def __init__(self) -> None:
        memory = np.zeros(_CELLS + _ALIGNMENT, np.uint8)
        self._cells = memory[-memory.ctypes.data % _ALIGNMENT :][:_CELLS]

    def on(self, device: Any = None) -> jax.Array:
        return jax.device_put(self._cells, device, may_alias=True)

    def set(self) -> None:
        self._cells[:] = 1


@contextlib.contextmanager
def halting(accuracy: Accuracy, device: Any = None) -> Iterator[Accuracy]:
    """`accuracy`, for solves that must end if this block is left by an interrupt or an error."""
    halt = Halt()
    try:
        yield dataclasses.replace(accuracy, halt=halt.on(device))
    except BaseException:
        halt.set()
        raise
