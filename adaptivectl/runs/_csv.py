"""Columns of numbers from CSV, as spreadsheets, MATLAB and NumPy save it."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from .._errors import InputError, unknown
from ..results._text import read_text
from ._starts import Points

if TYPE_CHECKING:
    from ..loop import ClosedLoop
    from ..loop.waveforms import Table

Others = Literal["refuse", "ignore", "keep"]

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_UNIT = re.compile(r"(.+?)\s*(?:\((.*)\)|\[(\D*)\])")
# A spreadsheet's errors, such as #DIV/0! and #N/A, are not comments.
_COMMENT = re.compile(r"%|#(?![^a-z ]+$)")
_TOP_ROWS = 100
_TIME_NAMES = ("t", "time", "times")
_SPELLINGS = {"sec": "s", "second": "s", "seconds": "s", "radian": "rad", "radians": "rad"}


class _Row(NamedTuple):
    line: int
    cells: list[str]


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


def _rows(text: str, names: Sequence[str]) -> tuple[list[_Row], str]:
    """The rows that hold anything, and their separator, which the last row of numbers shows."""
    lines = [line.strip(" ") for line in text.replace("\N{MINUS SIGN}", "-").splitlines()]
    last = next((s for s in reversed(lines) if re.search(r"\d", s) and s[0] not in "#%"), "")
    separator = next((mark for mark in ";\t|, " if mark in last), "\t")
    if separator == "," and _match(lines[0], names) and "," not in lines[0]:
        separator = "\t"  # one column, so its commas are decimal
    rows = []
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(_Row(reader.line_num, cells))
    return rows, separator


def _split_heading(rows: list[_Row], names: Sequence[str]) -> tuple[list[str] | None, list[_Row]]:
    """The heading, if there is one, and the rows below it. Titles and comments are dropped."""

    def below(first: int) -> list[_Row]:
        return [row for row in rows[first:] if not _COMMENT.match(row.cells[0])]

    def words(cells: list[str]) -> list[str]:  # NumPy writes its heading as a comment
        return cells[1:] if cells[0] in ("#", "%") else [cells[0].lstrip("#% "), *cells[1:]]

    def rank(cells: list[str]) -> tuple[int, int]:
        return sum(_match(cell, names) is not None for cell in cells), len(cells)

    leading = takewhile(lambda row: not all(map(_NUMBER.fullmatch, row.cells)), rows[:_TOP_ROWS])
    top = [words(row.cells) for row in leading]
    if top and rank(best := max(top, key=rank))[0]:
        return best, below(top.index(best) + 1)
    numbered = (row for row in below(0) if any(map(_NUMBER.fullmatch, row.cells)))
    first = rows.index(start) if (start := next(numbered, None)) else len(rows)
    # A word over each column is a heading though none is known, so it must not pass as a title.
    above = words(rows[first - 1].cells) if first else []
    return (above if start and len(above) == len(start.cells) else None), below(first)


def _numbers(rows: list[_Row], positions: Sequence[int], separator: str) -> np.ndarray:
    cells = [(line, row[k] if k < len(row) else "") for line, row in rows for k in positions]
    for line, cell in cells:
        if not _NUMBER.fullmatch(cell):
            what = f"{cell!r} is not a plain number" if cell else "a cell is empty"
            raise InputError(f"line {line}: {what}. Give a number, such as -1234.5.")
    points, commas = ([found for found in cells if mark in found[1]] for mark in ".,")
    if points and commas:
        raise InputError(
            f"line {commas[0][0]} has {commas[0][1]!r} and line {points[0][0]} has "
            f"{points[0][1]!r}. Use one decimal mark, and no thousands separator."
        )
    unusual = points if separator == ";" else commas
    if unusual and all(_GROUPED.fullmatch(cell) for _, cell in unusual):
        line, cell = unusual[0]
        raise InputError(
            f"line {line}: {cell!r} could have a decimal mark or a thousands separator. "
            f"Write {cell}0 or {re.sub('[.,]', '', cell)}."
        )
    return np.array([float(cell.replace(",", ".")) for _, cell in cells]).reshape(len(rows), -1)


def _check_unit(heading: str, wanted: str | None) -> None:
    unit = _name_and_unit(heading)[1].casefold()
    if unit and wanted and _SPELLINGS.get(unit, unit) != wanted.casefold():
        raise InputError(f"the column {heading!r} is not in {wanted}. Convert it to that unit.")


def _positions(
    heading: list[str], body: list[_Row], units: Mapping[str, str], others: Others
) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, cell in enumerate(heading):
        name = _match(cell, list(units))
        if name is None and others == "ignore":
            continue
        if not cell:
            column = [row.cells[position] for row in body if position < len(row.cells)]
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
        rows, separator = _rows(text, list(units))
        heading, body = _split_heading(rows, list(units))
        if not body:
            raise InputError("there are no rows of numbers. Give at least one.")
        width = len(heading or body[0].cells)
        for line, cells in body:
            if len(cells) > width:
                raise InputError(
                    f"line {line} has {len(cells)} cells, and the first row has {width}. With "
                    "decimal commas, separate the cells by semicolons."
                )
        if heading is None:
            return _numbers(body, range(width), separator)
        positions = _positions(heading, body, units, others)
        values = _numbers(body, list(positions.values()), separator)
    except (InputError, csv.Error) as error:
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
    path: str | os.PathLike[str], loop: "ClosedLoop", *, columns: Sequence[str] | None = None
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
) -> "Table":
    """A reference or a disturbance from a CSV file of times, in seconds, and values.

    `time` names the column of times, if its heading is not t or time. With several columns of
    values, `columns` names them in the order wanted. With no heading, the times come first.
    """
    from ..loop.waveforms import Table  # here, so that reading a file does not load JAX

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
