"""Splits text into rows of cells, and tells what kind of thing a cell holds."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

from ..._errors import InputError

NUMBER = re.compile(r"[+-]?(\d+([.,' ]\d+)*[.,]?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
CLOCK = re.compile(r"\d\d?:\d\d:\d\d([.,]\d+)?( ?[AP]M)?", re.ASCII)
DATE = re.compile(
    r"\d{1,4}([-/.]\d\d?[-/.]|[- ][A-Z][a-z]{2,8}[- ])\d{1,4}([ T]\d\d?:\d\d.*)?", re.ASCII
)
GAPS = frozenset({"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "-", "--"})
# A spreadsheet's errors, such as #DIV/0! and #N/A, are not comments.
_COMMENT = re.compile(r"%|#(?![^a-z ]+$)")
_LABELLED = re.compile(r"(?:^|(?<=[\s,;|]))([^\W\d][\w.\[\]()/%°]*) ?[:=] *([^\s,;|]*)")
_PLAIN_SIGNS = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}’", "-  '")  # noqa: RUF001
_LINES_SAMPLED = 5


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def is_comment(self) -> bool:
        return bool(_COMMENT.match(self.cells[0]))


def is_value(cell: str) -> bool:
    return any(kind.fullmatch(cell) for kind in (NUMBER, CLOCK, DATE))


def split(text: str, is_name: Callable[[str], bool]) -> tuple[list[Row], str]:
    """The rows that hold anything, and their separator, which the last lines of numbers show."""
    lines = [line.strip(" ") for line in text.translate(_PLAIN_SIGNS).split("\n")]
    numeric = (s for s in reversed(lines) if re.search(r"\d", s) and s[0] not in "#%")
    sample = [line for line, _ in zip(numeric, range(_LINES_SAMPLED), strict=False)]

    def mostly(test: Callable[[str], object]) -> bool:
        return 2 * sum(map(bool, map(test, sample))) >= max(len(sample), 1)

    if mostly(_only_pairs) and _only_pairs(sample[len(sample) // 2]):
        return _labelled(lines), ","
    bare = {line: re.sub(r'"[^"]*"', "", line) for line in sample}
    separator = next((m for m in ";\t|, " if mostly(lambda s: m in bare[s])), "\t")  # noqa: B023
    if separator in ", " and is_name(lines[0]) and "," not in lines[0]:
        separator = "\t"  # one column, so its commas and spaces are within numbers
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}. Check its quotation marks.") from None
    return [row for row in rows if any(row.cells)], separator


def _only_pairs(line: str) -> bool:
    """Whether it is as "u:0.5,y:1.2" is, with no number that lacks a label."""
    rest = re.split(r"[\s,;|]+", _LABELLED.sub("", line))
    return bool(_LABELLED.search(line)) and not any(map(NUMBER.fullmatch, rest))


def _labelled(lines: list[str]) -> list[Row]:
    """The labels that recur become a heading. A line with none of them is a message."""
    pairs = [dict(_LABELLED.findall(line)) for line in lines]
    counts: dict[str, int] = {}
    for label, cell in (pair for found in pairs for pair in found.items()):
        counts[label] = counts.get(label, 0) + is_value(cell)
    least = max(min(2, max(counts.values())), max(counts.values()) // 1000)
    labels = [label for label, count in counts.items() if count >= least]
    rows = (Row(k, [found.get(label, "") for label in labels]) for k, found in enumerate(pairs, 1))
    return [Row(0, labels), *(row for row in rows if any(row.cells))]
