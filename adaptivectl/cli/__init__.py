"""Arguments in, tables and files out. Nothing heavy is imported until a verb runs."""

import atexit
import gc
import io
import sys
from collections.abc import Sequence

from . import _verbs  # noqa: F401  (they register themselves)
from ._app import app

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    if arguments is None:
        # The process is ours. Looking for garbage among JAX's objects, while importing and again
        # at exit, would take a fifth of a short command's time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        # Windows would give a file or a pipe its legacy code page, which lacks most letters.
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(arguments, prog_name="adaptivectl")
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0
