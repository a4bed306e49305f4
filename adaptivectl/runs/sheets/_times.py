"""A sheet's times in seconds, from numbers, counts, stamps or a period."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._errors import InputError, positive_number
from .._units import converted, is_time
from ._cells import CLOCK, DATE, NUMBER
from ._sheet import Column, Sheet

# Each usual heading of a column of times, with the unit that it implies.
TIME_NAMES = {
    **dict.fromkeys(("t", "time", "times", "timestamp", "x_value"), ""),
    **{f"{name}_{unit}": unit for name in ("t", "time") for unit in ("s", "ms", "us", "ns")},
    **{"seconds": "s", "millis": "ms", "micros": "us"},
}
_PERIODS, _STARTS = ("sample interval", "increment", "delta x", "sample period"), ("start", "x0")
# Whole numbers that begin beyond this are a counter's; any beyond the second are a calendar's.
_COUNTER, _CALENDAR = 1000, 1e8
# A spreadsheet writes the dates of this century as these numbers of days, with many decimals.
_SERIALS = 36_526, 73_050
_DAY = 86_400


class Timing(NamedTuple):
    """What a caller says of the times. With `first`, they lead a file that has no heading."""

    time: Column | None
    unit: str | None
    period: float | None
    first: bool = False


def read_times(sheet: Sheet, timing: Timing) -> tuple[np.ndarray, int | None]:
    """The times, and the column that they came from, if any."""
    if timing.unit is not None and not is_time(timing.unit):
        raise InputError(f"time_unit is {timing.unit!r}. Give one such as 's', 'ms' or 'us'.")
    column = _time_column(sheet) if timing.time is None else sheet.position(timing.time)
    if timing.period is not None:
        counted = timing.time is not None and column is not None
        counts = sheet.numbers([column or 0])[0] if counted else np.arange(len(sheet.rows))
        return counts * positive_number("period", timing.period), column
    period = _setting(sheet, _PERIODS) if timing.unit is None else None
    if period and not column and 0 in sheet.numeric and not _is_named_time(sheet, 0):
        (counts,) = sheet.numbers([0])
        start = _setting(sheet, _STARTS) or 0.0
        if (np.diff(counts) == 1).all():
            return start + counts * period, 0
        if np.allclose(np.diff(counts), period, rtol=0.5, atol=0):
            return counts, 0
        if column is None:
            return start + np.arange(len(counts)) * period, None
    if column is None and timing.first and not sheet.has_heading:
        column = 0
    if column is None:
        raise InputError(
            "it has no column 't' or 'time'. Give the column of times as `time`, or the seconds "
            "from row to row as `period`."
        )
    return _seconds(sheet, column, timing.unit), column


def _is_stamp(cell: str) -> bool:
    return bool(CLOCK.fullmatch(cell) or DATE.fullmatch(cell))


def _is_named_time(sheet: Sheet, column: int) -> bool:
    return is_time(sheet.units[column]) or sheet.heading[column].casefold() in (
        "t",
        "time",
        "times",
    )


def _time_column(sheet: Sheet) -> int | None:
    """One with a usual name, or else one of stamps, or else the first if its unit is of time."""
    for name in TIME_NAMES:
        # A capital T is usually a temperature, so it yields to any other name.
        found = sheet.find(name)
        if found is not None and not re.match(r"T\b", sheet.heading[found]):
            return found
    first = sheet.rows[0]
    stamps = [k for k, cell in enumerate(first.cells) if _is_stamp(cell) and ":" in cell]
    return stamps[0] if stamps else 0 if is_time(sheet.units[0]) else sheet.find("t")


def _setting(sheet: Sheet, keys: tuple[str, ...]) -> float | None:
    for cell, *rest in (sheet.settings[key] for key in keys if key in sheet.settings):
        if NUMBER.fullmatch(cell) and re.fullmatch(r"[^.,' ]*[.,]?[^.,' ]*", cell):
            unit = rest[0] if rest and not NUMBER.fullmatch(rest[0]) else ""
            return float(converted(keys[0], float(cell.replace(",", ".")), unit, "s"))
    return None


def _seconds(sheet: Sheet, column: int, unit: str | None) -> np.ndarray:
    if _is_stamp(sheet.rows[0].at(column)):
        return _since_first_stamp(sheet, column)
    (times,), name = sheet.numbers([column]), sheet.heading[column]
    unit = unit or sheet.units[column] or TIME_NAMES.get(name.casefold(), "")
    whole = all(row.at(column).isdigit() for row in sheet.rows)
    counter = whole and ("stamp" in name.casefold() or times[0] > _COUNTER)
    serial = (
        _SERIALS[0] < times[0] < _SERIALS[1] and max(len(r.at(column)) for r in sheet.rows) > 12
    )
    if (counter or serial) and not unit:
        raise InputError(
            f"the times begin {', '.join(row.at(column) for row in sheet.rows[:2])} and state no "
            "unit. Give `time_unit`, such as 's', 'ms', 'us' or 'day'."
        )
    label = f"the column {name or column!r}"
    seconds = converted(label, times, unit, "s")
    ticks = counter and unit != "s" and not sheet.units[column]
    if not (ticks or seconds[0] > _CALENDAR):
        return seconds
    if whole:  # which may have more digits than a float
        first = int(sheet.rows[0].at(column))
        times = np.array([int(row.at(column)) - first for row in sheet.rows], float)
    return converted(label, times - times[0], unit, "s")


def _since_first_stamp(sheet: Sheet, column: int) -> np.ndarray:
    cells = pd.Series([row.at(column).replace(",", ".") for row in sheet.rows])
    clock = bool(CLOCK.fullmatch(cells[0]))
    forms: list[Any] = [{"format": "ISO8601"}] if re.match(r"\d{4}-", cells[0]) else []
    orders = (False,) if clock or re.match(r"\d{4}", cells[0]) else (False, True)
    readings = []
    for form in forms or [{"format": "mixed", "dayfirst": order} for order in orders]:
        stamps = pd.to_datetime(
            cells.where(cells.map(_is_stamp)), utc=True, errors="coerce", **form
        )
        for k in np.flatnonzero(stamps.isna())[:1]:
            line = sheet.rows[k].line
            raise InputError(f"line {line}: {cells[k]!r} is not a time. Write it as the first is.")
        readings.append(((stamps - stamps[0]) / pd.Timedelta(1, "s")).to_numpy(float))
    if clock:  # which goes back to zero at midnight
        return np.unwrap(readings[0], period=_DAY)
    # With the day and the month swapped, a log that passes midnight leaps by a month.
    smooth = [t for t in readings if abs(np.diff(t)).max(initial=0) < 27 * _DAY]
    if not np.array_equal(readings[0], readings[-1]) and len(smooth) != 1:
        raise InputError(
            f"{cells[0]!r} could begin with the day or the month. Write the year first."
        )
    return (smooth or readings)[0]
