"""Columns of numbers from CSV, as spreadsheets, MATLAB and NumPy save it."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal

import numpy as np
import pandas as pd

from .._errors import InputError, unknown
from ..loop import ClosedLoop
from ..loop.waveforms import Table
from ..results._text import read_text
from ._starts import Points

Others = Literal["refuse", "ignore", "keep"]

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_UNIT = re.compile(r"(.+?)\s*(?:\((.*)\)|\[(\D*)\])")
# A spreadsheet's errors, such as #DIV/0! and #N/A, are not comments.
_COMMENT = re.compile(r"%|#(?![^a-z ]+$)")
_TOP_ROWS = 100
_TIME_NAMES = ("t", "time", "times")
_SPELLINGS = {"sec": "s", "second": "s", "seconds": "s", "radian": "rad", "radians": "rad"}


def _name_and_unit(cell: str) -> tuple[str, str]:
    """("angle", "rad") from "angle (rad)" or "angle [rad]"."""
    match = _WITH_UNIT.fullmatch(cell)
    return (match[1], (match[2] or match[3] or "").strip()) if match else (cell, "")


def _match(cell: str, names: Sequence[str]) -> str | None:
    """The one of `names` that a heading stands for, in whatever letter case."""
    for text in (cell, _name_and_unit(cell)[0]):
        alike = [name for name in names if name.casefold() == text.casefold()]
        if text in names or len(alike) == 1:
            return text if text in names else alike[0]
    return None


def _cells(text: str, names: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """The lines that hold anything, by their numbers, and the separator of the last numbers."""
    lines = [line.strip(" ") for line in text.replace("\N{MINUS SIGN}", "-").splitlines()] or [""]
    last = next((s for s in reversed(lines) if re.search(r"\d", s) and s[0] not in "#%"), "")
    separator = next((mark for mark in ";\t|, " if mark in last), "\t")
    if separator == "," and _match(lines[0], names) and "," not in lines[0]:
        separator = "\t"  # one column, so its commas are decimal
    cells = pd.read_csv(
        io.StringIO("\n".join(lines)),
        sep=separator,
        names=range(max(line.count(separator) for line in lines) + 1),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    ).apply(lambda column: column.str.strip())
    return cells.set_axis(cells.index + 1)[(cells != "").any(axis=1).values], separator


def _rows(cells: pd.DataFrame) -> Iterator[list[str]]:
    for row in cells.itertuples(index=False):
        yield list(row[: np.flatnonzero(list(map(bool, row)))[-1] + 1])


def _split_heading(cells: pd.DataFrame, names: Sequence[str]) -> tuple[Any, pd.DataFrame]:
    """The heading, if there is one, and the rows below it. Titles and comments are dropped."""
    kept = cells[~cells[0].str.match(_COMMENT)]

    def words(row: list[str]) -> list[str]:  # NumPy writes its heading as a comment
        return row[1:] if row[0] in ("#", "%") else [row[0].lstrip("#% "), *row[1:]]

    def rank(row: list[str]) -> tuple[int, int]:
        return sum(_match(cell, names) is not None for cell in row), len(row)

    leading = takewhile(lambda row: not all(map(_NUMBER.fullmatch, row)), _rows(cells[:_TOP_ROWS]))
    top = list(map(words, leading))
    if top and rank(best := max(top, key=rank))[0]:
        return best, kept[kept.index > cells.index[top.index(best)]]
    for line, row in zip(kept.index, _rows(kept), strict=True):
        if any(map(_NUMBER.fullmatch, row)):
            # A word over each column is a heading though none is known, and not a title.
            above = next(map(words, _rows(cells[cells.index < line][-1:])), [])
            return (above if len(above) == len(row) else None), kept[kept.index >= line]
    return None, kept[:0]


def _numbers(table: pd.DataFrame, separator: str) -> np.ndarray:
    cells = pd.Series(table.values.ravel(), table.index.repeat(table.shape[1]), dtype=str)
    for line, cell in cells[~cells.str.fullmatch(_NUMBER)].items():
        what = f"{cell!r} is not a plain number" if cell else "a cell is empty"
        raise InputError(f"line {line}: {what}. Give a number, such as -1234.5.")
    points, commas = (cells[cells.str.contains(mark, regex=False)] for mark in ".,")
    if points.size and commas.size:
        raise InputError(
            f"line {commas.index[0]} has {commas.iloc[0]!r} and line {points.index[0]} has "
            f"{points.iloc[0]!r}. Use one decimal mark, and no thousands separator."
        )
    unusual = points if separator == ";" else commas
    if unusual.size and unusual.str.fullmatch(_GROUPED).all():
        line, cell = next(unusual.items())
        raise InputError(
            f"line {line}: {cell!r} could have a decimal mark or a thousands separator. "
            f"Write {cell}0 or {re.sub('[.,]', '', cell)}."
        )
    return cells.str.replace(",", ".").to_numpy(float).reshape(table.shape)


def _check_unit(heading: str, wanted: str | None) -> None:
    unit = _name_and_unit(heading)[1].casefold()
    if unit and wanted and _SPELLINGS.get(unit, unit) != wanted.casefold():
        raise InputError(f"the column {heading!r} is not in {wanted}. Convert it to that unit.")


def _positions(
    heading: list[str], body: pd.DataFrame, units: Mapping[str, str], others: Others
) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, cell in enumerate(heading):
        name = _match(cell, list(units))
        if name is None and others == "ignore":
            continue
        if not cell:
            column = body[position]
            if not any(column) or (position == 0 and all(map(str.isdigit, column))):
                continue  # a margin, or row numbers
        if name is None and others == "refuse":
            raise InputError(f"{unknown('column', cell, units)} To skip some, give `columns`.")
        if (name or cell) in positions:
            raise InputError(f"two columns are called {name or cell!r}. Remove one.")
        _check_unit(cell, units.get(name or ""))
        positions[name or cell] = position
    return positions


def read_columns(
    path: str | os.PathLike[str], units: Mapping[str, str], others: Others = "refuse"
) -> dict[str, np.ndarray] | np.ndarray:
    """A file's columns by name or, if it has no heading, as one array.

    `units` holds the names to look for, each with its unit or "". `others` is for the rest.
    """
    text = read_text(path)
    try:
        cells, separator = _cells(text, list(units))
        heading, body = _split_heading(cells, list(units))
        if body.empty:
            raise InputError("there are no rows of numbers. Give at least one.")
        width = len(heading or next(_rows(body)))
        long = body[(body.iloc[:, width:] != "").any(axis=1)]
        if len(long):
            raise InputError(
                f"line {long.index[0]} has {len(next(_rows(long)))} cells, and the first row has "
                f"{width}. With decimal commas, separate the cells by semicolons."
            )
        if heading is None:
            return _numbers(body.iloc[:, :width], separator)
        positions = _positions(heading, body, units, others)
        values = _numbers(body[list(positions.values())], separator)
    except (InputError, pd.errors.ParserError) as error:
        raise InputError(f"{path}: {error}") from None
    return dict(zip(positions, values.T, strict=True))


def _picked(path: object, found: Any, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The columns called `names`. With no heading, those are all the columns, in order."""
    if isinstance(found, np.ndarray):
        if found.shape[1] != len(names):
            raise InputError(
                f"{path} has {found.shape[1]} column(s) and no heading. Give a column for each "
                f"of {', '.join(names)}, or a heading that names the columns."
            )
        return dict(zip(names, found.T, strict=True))
    for name in names:
        if name not in found:
            raise InputError(f"{path} has no column {name!r}. Name one so in the heading.")
    return {name: found[name] for name in names}


def load_starts(
    path: str | os.PathLike[str], loop: ClosedLoop, *, columns: Sequence[str] | None = None
) -> Points:
    """Starts from a CSV file with a row for each.

    The heading names states or parameter paths, in any order. With no heading, the columns are
    the plant's states. `columns` picks some by name, or names those of a file with no heading.
    """
    plant = loop.plant
    elements = (
        f"{name}{list(index) if index else ''}"
        for name, value in loop.parameters.items()
        for index in np.ndindex(value.shape)
    )
    names = columns or [*plant.state_names, *loop.controller_state_names, *elements]
    units = {name: plant.units.get(name, "") for name in names}
    found = read_columns(path, units, "ignore" if columns else "refuse")
    if isinstance(found, dict) and not columns:
        return Points(_picked(path, found, [name for name in names if name in found]))
    return Points(_picked(path, found, columns or plant.state_names))


def load_table(
    path: str | os.PathLike[str],
    *,
    time: str | None = None,
    columns: Sequence[str] | None = None,
    interpolation: Literal["linear", "hold"] = "linear",
) -> Table:
    """A reference or a disturbance from a CSV file of times, in seconds, and values.

    `time` names the column of times, if its heading is not t or time. With several columns of
    values, `columns` names them in the order wanted. With no heading, the times come first.
    """
    units = dict.fromkeys([time] if time else _TIME_NAMES, "s")
    found = read_columns(
        path, units | dict.fromkeys(columns or (), ""), "ignore" if columns else "keep"
    )
    if isinstance(found, dict):
        time = next((name for name in units if name in found), time or "t")
        rest = columns or [name for name in found if name != time]
        found = np.column_stack(list(_picked(path, found, [time, *rest]).values()))
        if len(rest) > 1 and not columns:
            raise InputError(f"{path} has the values {rest}. Give their order as `columns`.")
    if found.shape[1] < 2 or (columns and found.shape[1] != len(columns) + 1):
        raise InputError(f"{path} has {found.shape[1]} column(s). Give times, then each value.")
    try:
        return Table(found[:, 0], found[:, 1:], interpolation)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
