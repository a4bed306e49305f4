"""Starts, waveforms and logs from files of numbers."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from .._errors import InputError, unknown
from ..loop import ClosedLoop
from ..loop.waveforms import Table
from ._log import Interpolation, Log, rows_in_force
from ._starts import Points
from .sheets._numbers import Decimal
from .sheets._sheet import Column, Sheet, match, opened
from .sheets._times import TIME_NAMES, Timing, read_times


def load_starts(
    path: str | os.PathLike[str],
    loop: ClosedLoop,
    *,
    columns: Sequence[str] | None = None,
    decimal: Decimal | None = None,
) -> Points:
    """Starts from a CSV file with a row for each, converted to any units that the plant declares.

    The heading names states or parameter paths, in any order. With no heading, the columns are
    the plant's states. `columns` picks some by name, or names those of a file with no heading.
    """
    plant, picked = loop.plant, _listed(columns)
    elements = (
        f"{name}{list(index) if index else ''}"
        for name, value in loop.parameters.items()
        for index in np.ndindex(value.shape)
    )
    names = picked or [*plant.state_names, *loop.controller_state_names, *elements]
    with opened(path, names, decimal) as sheet:
        if not sheet.has_heading:
            names = picked or list(plant.state_names)
            if sheet.width != len(names):
                raise InputError(
                    f"it has {sheet.width} column(s) and no heading. Give a column for each "
                    f"of {', '.join(names)}, or a heading that names the columns."
                )
            return Points(dict(zip(names, sheet.numbers(range(sheet.width)), strict=True)))
        for column, cell in enumerate(() if picked else sheet.heading):
            if match(cell, names) is None and (cell or not sheet.is_margin(column)):
                raise InputError(f"{unknown('column', cell, names)} To skip some, give `columns`.")
        places = {n: sheet.position(n) for n in names if picked or sheet.find(n) is not None}
        return Points(_signals(sheet, places, plant.units)[0])


def load_table(
    path: str | os.PathLike[str],
    *,
    time: Column | None = None,
    columns: Sequence[Column] | None = None,
    interpolation: Literal["linear", "hold"] = "linear",
    time_unit: str | None = None,
    period: float | None = None,
    units: Mapping[str, str] | None = None,
    decimal: Decimal | None = None,
) -> Table:
    """A reference or a disturbance from a file of times and values.

    With several columns of values, `columns` gives them in the order wanted. With no heading and
    no `period`, the times come first. `units` is by column, and the rest are as for `load_log`.
    """
    picked = _listed(columns)
    with opened(path, _names([time, *picked]), decimal) as sheet:
        sheet.drop_unfinished_row()
        times, used = read_times(sheet, Timing(time, time_unit, period, first=True))
        rest = [k for k in range(sheet.width) if k != used and not sheet.is_margin(k)]
        if not sheet.has_heading and all(isinstance(column, str) for column in picked):
            if not rest or (picked and len(rest) != len(picked)):
                raise InputError(
                    f"it has {sheet.width} column(s). Give times, then each value; or, for a file "
                    "with no times, the seconds from row to row as `period`."
                )
            places = dict(zip(picked or rest, rest, strict=True))
        elif picked:
            places = {column: sheet.position(column) for column in picked}
        elif len(rest) == 1:
            places = {match(sheet.heading[rest[0]], units or ()) or "": rest[0]}
        else:
            found = [sheet.heading[k] for k in rest]
            raise InputError(f"it has the values {found}. Give their order as `columns`.")
        signals = _signals(sheet, places, _checked_units(units, places))[0]
        values = np.column_stack([signals[column] for column in picked or places])
        kept = rows_in_force(times, interpolation)
        return Table(times[kept], values[kept], interpolation)


def load_log(
    path: str | os.PathLike[str],
    *,
    inputs: Mapping[str, Column] | Sequence[str] | None = None,
    outputs: Mapping[str, Column] | Sequence[str] | None = None,
    time: Column | None = None,
    time_unit: str | None = None,
    period: float | None = None,
    units: Mapping[str, str] | None = None,
    decimal: Decimal | None = None,
    start: Any = None,
    interpolation: Interpolation = "hold",
) -> Log:
    """An experiment from a file, as a scope, a logger or a spreadsheet saved it.

    **Arguments:**

    - `inputs`, `outputs`: from each of the plant's names to its column, which is a heading or a
      position from 0. A list serves where the headings are the plant's names.
    - `time`: the column of times, counts or stamps, if it has no usual name.
    - `time_unit`: that of the times, such as "us", if the file does not say.
    - `period`: the seconds from row to row or, with `time`, from count to count.
    - `units`: by the plant's names, those to convert to.
    - `decimal`: "." or ",", where the numbers could be read with either.
    - `start`, `interpolation`: as for `Log`.
    """
    given, measured = (
        dict(named) if isinstance(named, Mapping) else {name: name for name in _listed(named)}
        for named in (inputs, outputs)
    )
    for name in given.keys() & measured.keys():
        raise InputError(f"{name!r} is among both inputs and outputs. Give it as one of them.")
    wanted = given | measured
    with opened(path, _names([time, *wanted.values()]), decimal) as sheet:
        sheet.drop_unfinished_row()
        times, _ = read_times(sheet, Timing(time, time_unit, period))
        if not measured or not all(isinstance(name, str) for name in wanted):
            last = sheet.heading[sheet.numeric[-1]] or sheet.numeric[-1]
            raise InputError(f"name the plant's signals, as in outputs={{'y': {last!r}}}.")
        places = {name: sheet.position(column) for name, column in wanted.items()}
        signals, found = _signals(sheet, places, _checked_units(units, places), measured)
        u, y = ({name: signals[name] for name in names} for names in (given, measured))
        return Log(times, u, y, start, interpolation, units=found)


def _listed(columns: Any) -> list[Any]:
    return [] if columns is None else [columns] if isinstance(columns, str | int) else list(columns)


def _names(columns: Sequence[Column | None]) -> list[str]:
    """What to look for in a heading. A name that is asked for is not also taken for the time."""
    asked = [column for column in columns if isinstance(column, str)]
    return [*asked, *(name for name in TIME_NAMES if match(name, asked) is None or name == "t")]


def _checked_units(units: Mapping[str, str] | None, places: Mapping[Any, int]) -> Mapping[str, str]:
    for name in (units or {}).keys() - places.keys():
        raise unknown("name in units", name, map(str, places))
    return units or {}


def _signals(
    sheet: Sheet,
    places: Mapping[Any, int],
    units: Mapping[str, str],
    with_gaps: Collection[str] = (),
) -> tuple[dict[Any, np.ndarray], dict[Any, str]]:
    """The values at each of `places`, in the `units` wanted, and the units that they are in."""
    columns = sheet.numbers(list(places.values()), {places[name] for name in with_gaps})
    found = {
        name: sheet.in_unit(place, values, units.get(name))
        for (name, place), values in zip(places.items(), columns, strict=True)
    }
    return {n: v for n, (v, _) in found.items()}, {
        n: unit for n, (_, unit) in found.items() if unit
    }
