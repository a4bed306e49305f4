"""Stops a program that XLA is running, which Ctrl-C alone would leave to run on."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .._supervision import Accuracy

_CELLS = _ALIGNMENT = 64
_POLL_SECONDS = 0.1
# What a caller may have set for its own thread alone.
_SETTINGS: dict[str, Any] = {
    name: getattr(jax, name)
    for name in (
        "enable_x64",
        "default_device",
        "default_matmul_precision",
        "disable_jit",
        "debug_nans",
    )
}


class Halt:
    """Bytes that a program reads at each step. On a CPU it shares them, and sees them change."""

    def __init__(self) -> None:
        memory = np.zeros(_CELLS + _ALIGNMENT, np.uint8)
        self._cells = memory[-memory.ctypes.data % _ALIGNMENT :][:_CELLS]

    def on(self, device: Any = None) -> jax.Array:
        return jax.device_put(self._cells, device, may_alias=True)

    def set(self) -> None:
        self._cells[:] = 1


def interruptibly[Result](
    work: Callable[[Accuracy], Result], accuracy: Accuracy, device: Any = None
) -> Result:
    """`work(accuracy)`, on another thread, since Python hears of Ctrl-C only on the main one and
    XLA may keep the thread that calls it.
    """
    with jax.core.eval_context():
        untraced = core.get_opaque_trace_state()
    if core.get_opaque_trace_state() != untraced:  # a trace belongs to its thread
        return work(accuracy)
    halt, outcome = Halt(), Future[Result]()
    settings = [setting(getattr(jax.config, f"jax_{name}")) for name, setting in _SETTINGS.items()]

    def run() -> None:
        try:
            with contextlib.ExitStack() as stack:
                for setting in settings:
                    stack.enter_context(setting)
                haltable = dataclasses.replace(accuracy, halt=halt.on(device))
                outcome.set_result(jax.block_until_ready(work(haltable)))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run)
    try:
        thread.start()
        while thread.is_alive():
            thread.join(_POLL_SECONDS)
    finally:
        halt.set()
    return outcome.result()
