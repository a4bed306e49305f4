"""Arguments in, tables and files out. Nothing heavy is imported until a verb runs."""

from collections.abc import Sequence

from ._verbs import app

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    try:
        app(arguments, prog_name="adaptivectl")
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0
