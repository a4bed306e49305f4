"""A logged experiment: what went into a plant, and what was measured."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

from .._errors import InputError, numbers, unknown

Interpolation = Literal["hold", "linear"]


class Log:
    """Samples of a plant's inputs and outputs, with time as the first axis.

    **Arguments:**

    - `t`: times in seconds, evenly spaced or not. One that is repeated marks a jump.
    - `inputs`, `outputs`: an array with a column for each of the plant's, in its order, or a
      dictionary of columns by the plant's names. By name, an output may also be a state or one of
      the plant's signals. NaN in an output is a gap.
    - `start`: the state at the first time, as an array or as a dictionary of some states.
    - `interpolation`: whether an input is held until its next sample, or joined to it by a line.
    - `units`: those of the named columns. `fit` converts them to any that the plant declares.

    **Attributes:** those, with `inputs` and `outputs` as arrays of shape (times, columns);
    `input_names` and `output_names`, which are None for columns given in order.
    """

    def __init__(
        self,
        t: Any,
        inputs: Any = None,
        outputs: Any = None,
        start: Any = None,
        interpolation: Interpolation = "hold",
        *,
        units: Mapping[str, str] | None = None,
    ) -> None:
        if interpolation not in get_args(Interpolation):
            raise unknown("interpolation", interpolation, get_args(Interpolation))
        t = numbers("t", t)
        if t.ndim != 1 or t.size < 2 or t[0] == t[-1]:
            raise InputError(f"t has shape {t.shape}. Give a flat list of two or more times.")
        kept = rows_in_force(t, interpolation)
        self.input_names, given = _columns("inputs", inputs, t.size)
        self.output_names, measured = _columns("outputs", outputs, t.size)
        self.t, self.inputs, self.outputs = t[kept], given[kept], measured[kept]
        if np.isnan(self.outputs).all():
            raise InputError("outputs holds no measurement. Give at least one column of them.")
        if isinstance(start, Mapping):
            start = {name: numbers(f"start[{name!r}]", value) for name, value in start.items()}
        elif start is not None:
            start = np.atleast_1d(numbers("start", start))
        self.start, self.interpolation, self.units = start, interpolation, dict(units or {})
        names = [*(self.input_names or ()), *(self.output_names or ())]
        for name in self.units.keys() - set(names):
            raise unknown("column in units", name, names)

    def __len__(self) -> int:
        return len(self.t)

    def __repr__(self) -> str:
        def listed(names: tuple[str, ...] | None, values: np.ndarray) -> str:
            shown = (f"{n} ({self.units[n]})" if self.units.get(n) else n for n in names or ())
            return ", ".join(shown) or str(values.shape[1])

        gaps = int(np.isnan(self.outputs).sum())
        return (
            f"Log({len(self):,} samples from {self.t[0]:g} to {self.t[-1]:g} s; "
            f"inputs: {listed(self.input_names, self.inputs)}; "
            f"outputs: {listed(self.output_names, self.outputs)}{f'; gaps: {gaps:,}' * bool(gaps)})"
        )


def rows_in_force(t: np.ndarray, interpolation: str) -> np.ndarray:
    """Which rows matter. The earlier row at a repeated time does only as the end of a line."""
    steps = np.diff(t)
    for row in np.flatnonzero(steps < 0)[:1]:
        raise InputError(
            f"The times go from {t[row]:g} to {t[row + 1]:g} at index {row + 1}. "
            "Give times that increase."
        )
    for row in np.flatnonzero((steps[1:] == 0) & (steps[:-1] == 0))[:1]:
        raise InputError(
            f"The time {t[row]:g} comes three times from index {row}, and a jump has two rows. "
            "Give finer times or, for evenly spaced rows of a file, their `period`."
        )
    return np.append((steps > 0) | (interpolation == "linear"), True)


def _columns(label: str, given: Any, count: int) -> tuple[tuple[str, ...] | None, np.ndarray]:
    def checked(name: str, values: Any, most_axes: int) -> np.ndarray:
        array = np.asarray(values, float) if np.asarray(values).dtype == bool else values
        if label == "outputs" and np.asarray(array).dtype.kind == "f":
            gaps = np.isnan(np.asarray(array))
            array = np.where(gaps, np.nan, numbers(name, np.where(gaps, 0, array)))
        else:
            array = numbers(name, array)
        array = np.full(count, array) if not array.ndim else array
        if len(array) != count or array.ndim > 2 or (most_axes == 1 and array.size != count):
            raise InputError(
                f"{name} has shape {array.shape}. Give a row for each of {count} times."
            )
        return array.reshape(count, array.size // count)

    if given is None:
        return None, np.zeros((count, 0))
    if not isinstance(given, Mapping):
        return None, checked(label, given, 2)
    columns = [checked(f"{label}[{name!r}]", values, 1) for name, values in given.items()]
    return tuple(given), np.hstack([np.zeros((count, 0)), *columns])
