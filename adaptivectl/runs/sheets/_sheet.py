"""Finds the block of numbers among rows of text, and what the text says of its columns."""

import contextlib
import os
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import get_args

import numpy as np

from ..._errors import InputError, unknown
from ...results._text import read_text
from .._units import converted, is_unit, without_prefix
from ._cells import GAPS, NUMBER, Row, is_value, split
from ._numbers import Decimal, read_numbers

Column = str | int

_WITH_UNIT = re.compile(r"(.*?)\s*(?:\(((?:[^()]|\([^()]*\))*)\)|\[([^\d\[]*)\])")
_BRACKETED = re.compile(r"[(\[]")
_TOP_ROWS, _LAST_ROWS = 100, 20
_OF_TIME = re.compile(r"horizontal|time|^x")
_CHANNEL = ("source", "channel", "label")


def _name_and_unit(cell: str) -> tuple[str, str]:
    """("angle", "rad") from "angle (rad)" or "angle [rad]"."""
    match = _WITH_UNIT.fullmatch(cell)
    return (match[1], (match[2] or match[3] or "").strip()) if match else (cell, "")


def match(cell: str, names: Collection[str]) -> str | None:
    """The one of `names` that a heading stands for, in whatever letter case."""
    for text in (cell, _name_and_unit(cell)[0]):
        alike = [name for name in names if name.casefold() == text.casefold()]
        if text in names or len(alike) == 1:
            return text if text in names else alike[0]
    return None


def _is_word(cell: str) -> bool:
    """Whether it is text that no slip would make of a number."""
    return cell.lower() not in GAPS and cell[0] != "#" and not re.search(r"\d", cell)


@contextlib.contextmanager
def opened(
    path: str | os.PathLike[str], names: Collection[str], decimal: Decimal | None
) -> Iterator["Sheet"]:
    """The file's sheet. Within this, a complaint about the input names the file."""
    if decimal not in (None, *get_args(Decimal)):
        raise unknown("decimal mark", decimal, get_args(Decimal))
    text = read_text(path)
    try:
        yield Sheet(str(path), text, names, decimal)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class Sheet:
    """A table in a file. `names` are those to look for, which help to tell its heading.

    **Attributes:** `rows`; `heading`, with "" for a column that has none; `units`; `width`;
    `settings`, the cells beside each key in the text around the table, by that key in lower case.
    """

    def __init__(
        self, path: str, text: str, names: Collection[str], decimal: Decimal | None
    ) -> None:
        self._path, self._names, self._decimal = path, names, decimal
        rows, self._separator = split(text, lambda line: match(line, names) is not None)
        self._unfinished = text.count("\n") + 1  # the line that has no end, if it holds anything
        self.settings: dict[str, list[str]] = {}
        rows = self._without_side_notes(rows)
        plain = [row for row in rows if not row.is_comment]
        counted = ((sum(map(is_value, row.cells)), row) for row in plain[-_LAST_ROWS:])
        most, model = max(counted, default=(0, None))
        if not most or model is None:
            raise InputError("there are no rows of numbers. Give at least one.")
        self.numeric = [k for k, cell in enumerate(model.cells) if is_value(cell)]
        top = self._top(rows)
        heading, below = self._heading(top)
        self.rows = self._body([row for row in plain if row.line > below], heading is not None)
        self.has_heading = heading is not None
        first = self.rows[0].cells  # which may end in a gap
        self.width = max(_filled(first), min(len(first), _filled(model.cells)))
        self.width = self.width if heading is None else _filled(heading.cells)
        self.heading = [heading.at(k) if heading else "" for k in range(self.width)]
        self.units = [_name_and_unit(cell)[1] for cell in self.heading]
        self._ranged: set[int] = set()
        for row in takewhile(lambda row: row.line < (heading or self.rows[0]).line, rows):
            self._note(row.cells)
        if heading is not None:
            self._read_units([row for row in top if row.line > heading.line])
        self._apply_settings()
        for row in (row for row in self.rows if any(row.cells[self.width :])):
            raise InputError(
                f"line {row.line} has {_filled(row.cells)} cells, and the first row has "
                f"{self.width}. With decimal commas, separate the cells by semicolons."
            )

    def _note(self, cells: list[str]) -> None:
        if any(cells[1:]):
            self.settings[cells[0].casefold().rstrip(":").replace("_", " ")] = cells[1:]

    def _without_side_notes(self, rows: list[Row]) -> list[Row]:
        """Settings may stand to the left of the samples, each as a key, a value and a unit."""
        top = rows[:_TOP_ROWS]
        if not all(any(map(is_value, row.cells[3:])) for row in top[:2]):
            return rows
        keys = [row.at(0) for row in top if row.at(0)]
        if len(set(keys)) < len(keys) or any(map(is_value, [*keys, *(row.at(2) for row in top)])):
            return rows
        for row in top:
            self._note(row.cells[:3])
        return [Row(row.line, row.cells[3:]) for row in rows if any(row.cells[3:])]

    def _values_in(self, row: Row) -> int:
        return 0 if row.is_comment else sum(is_value(row.at(k)) for k in self.numeric)

    def _named(self, row: Row) -> int:
        return len({match(cell, self._names) for cell in self._words(row).cells} - {None})

    def _words(self, row: Row) -> Row:
        cells = row.cells  # NumPy writes its heading as a comment
        cells = cells[1:] if cells[0] in ("#", "%") else [cells[0].lstrip("#% "), *cells[1:]]
        joined: list[str] = []
        for cell in cells:  # a space between cells may also stand between a name and its unit
            if (
                self._separator == " "
                and joined
                and _BRACKETED.match(cell)
                and not _BRACKETED.search(joined[-1])
            ):
                cell = f"{joined.pop()} {cell}"
            joined.append(cell)
        return Row(row.line, joined)

    def _top(self, rows: list[Row]) -> list[Row]:
        """The last run of rows with no number, before the first that has them all."""

        def run_before(end: int) -> list[Row]:
            while end and self._values_in(rows[end - 1]):
                end -= 1
            before = (rows[k] for k in range(end - 1, max(end - _TOP_ROWS, 0) - 1, -1))
            return list(takewhile(lambda row: not self._values_in(row), before))[::-1]

        whole = len(self.numeric)
        first = next(k for k, row in enumerate(rows) if self._values_in(row) == whole)
        top = run_before(first)
        if not any(map(self._named, top)):  # a setting may have as many numbers as a sample
            for k, row in enumerate(rows[first : first + _TOP_ROWS], first):
                if not self._values_in(row) and self._named(row) > (whole > 1):
                    after = (j for j in range(k, len(rows)) if self._values_in(rows[j]))
                    return run_before(next(after, first))
        return top

    def _heading(self, top: list[Row]) -> tuple[Row | None, int]:
        """The row that names the columns, if any, and the last line above the samples."""

        def covers(row: Row) -> bool:
            cells = self._words(row)
            return all(cells.at(k) for k in self.numeric[len(self.numeric) > 1 :])

        ranks = {row.line: (self._named(row), covers(row)) for row in top}
        best = max(ranks.values(), default=(0, False))
        tied = [row for row in top if ranks[row.line] == best and any(best)]
        # Of two that are alike, the lower is the heading unless it holds the other's units.
        if len(tied) > 1 and not best[0] and self._unit_share(tied[-1]) > 0.5:
            tied.pop()
        if not tied:
            return None, top[-1].line if top else 0
        is_data = (r for r in top if r.line > tied[-1].line and self._is_blank_sample(r))
        return self._words(tied[-1]), next(is_data, Row(top[-1].line + 1, [])).line - 1

    def _is_blank_sample(self, row: Row) -> bool:
        """Whether it holds only gaps and errors, as opposed to units or further headings."""
        cells = [cell.strip("()[]") for k in self.numeric if (cell := row.at(k)).strip("-")]
        is_text = any(_is_word(cell) or is_unit(cell) for cell in cells)
        return bool(cells) and not is_text and not row.is_comment

    def _unit_share(self, row: Row) -> float:
        cells = [cell for k in self.numeric if (cell := self._words(row).at(k)).strip("-")]
        units = (cell[0] in "([" or is_unit(cell) for cell in cells)
        return sum(units) / max(len(cells), 1)

    def _body(self, rows: list[Row], has_heading: bool) -> list[Row]:
        """Without the settings above and the totals below, which begin with a word."""

        def is_text(row: Row) -> bool:
            return not self._values_in(row) or _is_word(row.at(self.numeric[0]))

        first, last = 0, len(rows)
        while not has_heading and is_text(rows[first]):
            first += 1
        while (
            last > first + 1
            and is_text(rows[last - 1])
            and any(map(_is_word, rows[last - 1].cells))
        ):
            last -= 1
            if self._values_in(rows[last]):
                self._warn(rows[last], "is not a sample")
        return rows[first:last]

    def _read_units(self, rows: list[Row]) -> None:
        """Under a heading, a number where the samples have none is a setting."""
        rows = [row for row in rows if row.line < self.rows[0].line]
        units = self._words(max(rows, key=self._unit_share, default=Row(0, [""])))
        for k, cell in enumerate(units.cells[: self.width]):
            if k not in self.numeric and NUMBER.fullmatch(cell):
                self._note([self.heading[k], cell])
                self.heading[k] = ""
            elif cell and (cell[0] in "([" or is_unit(cell)) and self._unit_share(units) >= 0.5:
                self.units[k] = cell[1:-1].strip() if cell[0] in "([" else cell
                self._ranged.add(k)

    def _apply_settings(self) -> None:
        """A row such as "Vertical Units,V,V" speaks of the columns after the first."""
        for key, cells in self.settings.items():
            if "unit" in key:
                columns = [0] if _OF_TIME.search(key) else range(1, self.width)
                for k, cell in zip(columns, cells, strict=False):
                    if is_unit(cell) and not self.units[k]:
                        self.units[k] = cell
                        self._ranged.add(k)
            elif key in _CHANNEL and not self.has_heading and self.width == 2:
                self.heading[1] = cells[0]

    def _warn(self, row: Row, why: str) -> None:
        warnings.warn(f"{self._path}: line {row.line} {why}, and was dropped.", stacklevel=4)

    def drop_unfinished_row(self) -> None:
        """A logger that is stopped may leave a part of its last line, which then has no end."""
        *others, last = self.rows[-_LAST_ROWS:]
        if last.line != self._unfinished or len(others) < 2:
            return
        column = _filled(others[-1].cells) - 1
        cell, above = last.at(column), [row.at(column) for row in others]
        decimals = [len(re.split("[.,]", each + ".")[1]) for each in (cell, *above)]
        fixed = len(set(decimals[1:])) == 1 and len(above) >= 5 and decimals[1] > 1
        mangled = all(map(is_value, above)) and not is_value(cell) and cell.lower() not in GAPS
        short = len(last.cells) <= column or not cell or (fixed and decimals[0] < decimals[1])
        if short or mangled:
            self._warn(self.rows.pop(), "was cut short")

    def find(self, name: str) -> int | None:
        """The column with this name, if there is one."""
        known = {*self._names, name}
        found = [k for k, cell in enumerate(self.heading) if match(cell, known) == name]
        found = [k for k in found if self.heading[k] == name and name == "t"] or found  # not T
        if len(found) > 1:
            raise InputError(f"two columns are called {name!r}. Remove one.")
        return found[0] if found else None

    def position(self, column: Column) -> int:
        if isinstance(column, str) and (found := self.find(column)) is not None:
            return found
        if isinstance(column, int | np.integer) and 0 <= column < self.width:
            return int(column)
        known = ", ".join(map(repr, filter(None, self.heading)))
        raise InputError(
            f"it has no column {column!r}. Give {f'one of {known}, or ' * bool(known)}"
            f"a position from 0 to {self.width - 1}."
        )

    def is_margin(self, column: int) -> bool:
        """Whether it is empty, or holds row numbers under no name."""
        cells = [row.at(column) for row in self.rows]
        numbered = self.has_heading and not column and not self.heading[0]
        return not any(cells) or (numbered and all(map(str.isdigit, cells)))

    def numbers(self, columns: Sequence[int], with_gaps: Collection[int] = ()) -> list[np.ndarray]:
        return read_numbers(self.rows, columns, self._separator, self._decimal, with_gaps)

    def in_unit(
        self, column: int, values: np.ndarray, wanted: str | None
    ) -> tuple[np.ndarray, str]:
        """A column's values in the `wanted` unit, and the unit that they are then in.

        An instrument picks the prefix of a unit by its range, so by default that is taken off.
        """
        unit = self.units[column]
        wanted = wanted or (without_prefix(unit) if column in self._ranged else unit)
        return converted(f"the column {self.heading[column]!r}", values, unit, wanted), wanted


def _filled(cells: list[str]) -> int:
    return max((k + 1 for k, cell in enumerate(cells) if cell), default=0)
