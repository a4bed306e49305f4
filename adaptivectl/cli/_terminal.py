"""What the user sees: tables on stdout; progress, warnings and errors on stderr."""

import contextlib
import enum
import os
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from .. import results
from .._errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 40
_SECONDS_BETWEEN_LINES = 5
_DEBUG = "ADAPTIVECTL_TRACEBACK"


class Exit(enum.IntEnum):
    DONE = 0
    BROKEN = 1
    BAD_INPUT = 2
    MODEL_ERROR = 3
    NOT_ACHIEVED = 4
    INTERRUPTED = 130


def remark(text: object) -> None:
    print(text, file=sys.stderr)


def _cells(values: Sequence[Any]) -> list[str]:
    """A column's values as text."""
    numbers = [value for value in values if isinstance(value, float)]
    show = results.telling_format(numbers) if numbers else str

    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return f"{value:,}" if type(value) is int else str(value)
        whole = 1e4 <= value < 1e9 and "e" in show(value)
        return "-" if value != value else f"{value:,.0f}" if whole else show(value)

    return list(map(cell, values))


def print_table(columns: list[str], rows: list[list[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if len(rows) > _MOST_ROWS:
        rows = [*rows[: _MOST_ROWS // 2], ["..."] * len(columns), *rows[-_MOST_ROWS // 2 :]]
    cells = list(zip(*map(_cells, zip(*rows, strict=True)), strict=True))
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False)
    for name, first, *column in zip(columns, rows[0], *cells, strict=True):
        # A heading wraps between its words. Nothing is ever cut short to fit the terminal.
        width = max(Text(text).cell_len for text in (*name.split(), *column))
        table.add_column(
            Text(name), justify="left" if isinstance(first, str) else "right", width=width
        )
    for row in cells:
        table.add_row(*map(Text, row))
    Console(width=10_000).print(table)


def records(frame: "pd.DataFrame") -> list[dict[str, Any]]:
    return frame.reset_index(drop=frame.index.names == [None]).to_dict("records")


class Reporter:
    """A progress callback. `show(done, total, status)` is what displays it."""

    def __init__(self, show: Callable[[int, int, str], None]) -> None:
        self._show, self._status = show, ""

    def __call__(self, done: int, total: int) -> None:
        self._show(done, total, self._status)

    def status(self, text: object) -> None:
        self._status = f" ({text})"


@contextlib.contextmanager
def progress_bar(label: str, *, quiet: bool) -> Iterator[Reporter]:
    """A bar on a terminal. A log gets a line now and then in its place."""
    if quiet or not sys.stderr.isatty():
        last, shown = time.monotonic(), None

        def log(done: int, total: int, status: str) -> None:
            nonlocal last, shown
            due = done == total or time.monotonic() - last > _SECONDS_BETWEEN_LINES
            if due and not quiet and shown != (done, total):
                remark(f"{label}: {done:,} of {total:,}{status}")
                last, shown = time.monotonic(), (done, total)

        yield Reporter(log)
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield Reporter(
            lambda done, total, status: bar.update(
                task, completed=done, total=total, description=label + status
            )
        )


def _is_own(file: Path) -> bool:
    homes = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return file.is_absolute() and not installed and not any(map(file.is_relative_to, homes))


def _own_lines(error: BaseException | None) -> list[str]:
    """Where the user's own code was when the error, or one that led to it, was raised."""
    while error is not None:
        if isinstance(error, SyntaxError):
            return traceback.format_exception_only(error)[:-1]
        frames = traceback.extract_tb(error.__traceback__)
        if own := [frame for frame in frames if _is_own(Path(frame.filename))]:
            return traceback.format_list(own[-5:])
        error = error.__cause__
    return []


def _explain(error: Exception) -> Exit:
    lines = _own_lines(error)
    # After the first line, JAX adds pages about its own internals.
    message = f"{type(error).__name__}: {error}".splitlines()[0]
    if type(error).__name__.startswith(("Tracer", "Concretization")):
        message += "\nIn a model, use jax.numpy in place of math or NumPy, and jnp.where for `if`."
    if isinstance(error, InputError):
        message = str(error).replace("overwrite=True", "--overwrite")
        remark(f"error: {message}\n{''.join(lines)}".rstrip())
        return Exit.MODEL_ERROR if lines else Exit.BAD_INPUT
    if lines:
        remark(f"error in your model:\n{''.join(lines)}{message}")
        return Exit.MODEL_ERROR
    remark(f"error: {message}\nSet {_DEBUG}=1 to see where it arose.")
    return Exit.BROKEN


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn any error into a message and an exit code, and any warning into a line."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: remark(f"warning: {message}")
            yield
    except (typer.Exit, BrokenPipeError):
        raise
    except KeyboardInterrupt:
        remark("interrupted")
        raise typer.Exit(Exit.INTERRUPTED) from None
    except Exception as error:
        if os.environ.get(_DEBUG):
            raise
        raise typer.Exit(_explain(error)) from None
