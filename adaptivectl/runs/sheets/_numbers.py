"""Cells as numbers, whichever marks they have for decimals and thousands."""

import re
from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from ..._errors import InputError
from ._cells import GAPS, NUMBER, Row

Decimal = Literal[".", ","]

# Cells that differ only in their digits have one shape, so a long column has few to examine.
_SHAPE = str.maketrans("23456789", "1" * 8)
_EITHER = re.compile(r"[+-]?1\d{0,2}[.,]\d{3}")
_FORMS = {
    mark: re.compile(
        rf"[+-]?(\d*|1\d{{0,2}}([{other}' ])\d{{3}}(\2\d{{3}})*)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def read_numbers(
    rows: Sequence[Row],
    columns: Sequence[int],
    separator: str,
    decimal: Decimal | None = None,
    with_gaps: Collection[int] = (),
) -> list[np.ndarray]:
    """An array for each of `columns`. Only those `with_gaps` may have empty cells."""
    shapes: dict[str, tuple[int, str]] = {}
    texts = []
    for column in columns:
        cells = [row.at(column) for row in rows]
        seen = {cell.translate(_SHAPE): k for k, cell in reversed(list(enumerate(cells)))}
        gaps = {shape for shape in seen if shape.lower() in GAPS and column in with_gaps}
        for shape, k in sorted(seen.items(), key=lambda item: item[1]):
            if shape not in gaps and not NUMBER.fullmatch(shape):
                raise _not_a_number(rows[k].line, cells[k])
            if shape not in gaps:
                shapes.setdefault(shape, (rows[k].line, cells[k]))
        for row in (row for row in rows if len(row.cells) <= column) if gaps else ():
            raise InputError(f"line {row.line} is cut short. For a gap, leave an empty cell.")
        texts.append(["nan" if cell in gaps else cell for cell in cells])
    mark = decimal or _decimal_mark(shapes, separator)
    for shape, (line, cell) in shapes.items():
        if not _FORMS[mark].fullmatch(shape):
            raise _not_a_number(line, cell)
    plain = str.maketrans({".": None, ",": None, "'": None, " ": None, mark: "."})
    return [np.array("\n".join(cells).translate(plain).split("\n"), float) for cells in texts]


def _not_a_number(line: int, cell: str) -> InputError:
    what = f"{cell!r} is not a plain number" if cell else "a cell is empty"
    return InputError(f"line {line}: {what}. Give a number, such as -1234.5.")


def _decimal_mark(shapes: dict[str, tuple[int, str]], separator: str) -> str:
    """The mark that some cell needs. Failing that, the usual one beside this separator."""
    needed: dict[str, tuple[int, str]] = {}
    for shape, place in shapes.items():
        possible = [mark for mark, form in _FORMS.items() if form.fullmatch(shape)]
        if len(possible) == 1:
            needed.setdefault(possible[0], place)
    if len(needed) > 1:
        raise InputError(
            f"line {needed[','][0]} has {needed[','][1]!r} and line {needed['.'][0]} has "
            f"{needed['.'][1]!r}. Use one decimal mark."
        )
    if needed:
        return next(iter(needed))
    usual, unusual = ",." if separator == ";" else ".,"
    for shape, (line, cell) in shapes.items():
        if unusual in shape and _EITHER.fullmatch(shape):
            raise InputError(
                f"line {line}: {cell!r} could have a decimal mark or a thousands separator. "
                "Give decimal='.' or decimal=','."
            )
    return usual
