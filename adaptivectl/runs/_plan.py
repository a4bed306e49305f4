"""Turns a loop, starts and swept parameters into checked rows for the engines."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._errors import InputError, numbers, unknown
from ..engine import Formula, Recipe, positive_scalar
from ..loop import (
    ClosedLoop,
    Column,
    Trial,
    checked_metrics,
    parameter,
    parameter_paths,
    revision,
)
from ..results._names import coordinate_name
from ._default_start import DefaultStart, WithDefaults
from ._starts import Points, Starts, axis


def check_loop(loop: Any) -> None:
    if not isinstance(loop, ClosedLoop):
        raise InputError(f"loop is a {type(loop).__name__}. Give ClosedLoop(plant, controller).")


def column_for(loop: ClosedLoop, name: str, shape: tuple[int, ...] = ()) -> Column:
    """The column for a state of the plant or the controller, or for a parameter path."""
    if name in loop.plant.state_names:
        return Column(name, "state", loop.plant.state_names.index(name))
    if "." in str(name) or str(name).partition("[")[0] == "target":
        parameter(loop, name)
        return Column(name, "parameter", shape=shape)
    own = loop.controller_state_names
    if name not in own:
        raise unknown("state", name, [*loop.plant.state_names, *own, *parameter_paths(loop)])
    return Column(name, "controller_state", own.index(name))


def make_trial(
    loop: ClosedLoop,
    columns: Sequence[Column],
    metrics: Any,
    *,
    t1: Any,
    tolerance: Any,
    escape: Any,
) -> Trial:
    metrics = checked_metrics(metrics)
    return Trial(
        loop,
        metrics,
        positive_scalar("t1", t1),
        None if tolerance is None else positive_scalar("tolerance", tolerance),
        None if escape is None else positive_scalar("escape", escape, finite=False),
        tuple(columns),
        revision=revision(loop, metrics),
    )


def as_starts(loop: ClosedLoop, starts: Any, varied: Iterable[str] = ()) -> Starts:
    """A set of starts from one, from an array of shape (starts, states), or from None."""
    if starts is None or isinstance(starts, DefaultStart):
        return DefaultStart(loop, varied)
    if isinstance(starts, Starts):
        return starts
    if isinstance(starts, Mapping):
        raise InputError("starts is a dictionary. Wrap it in Grid, Box or Points.")
    names = loop.plant.state_names
    array = numbers("starts", starts)
    if array.ndim == 1:
        array = array[:, None] if len(names) == 1 else array[None]
    if array.ndim != 2 or array.shape[1] != len(names) or not len(array):
        raise InputError(
            f"starts has shape {np.shape(starts)}. Give shape (starts, {len(names)}): at least "
            f"one row, with a column for each of {tuple(names)}."
        )
    return Points(dict(zip(names, array.T, strict=True)))


def _changed(loop: ClosedLoop, values: Mapping[str, Any]) -> ClosedLoop:
    """As `with_parameters`, without checking again the arrays that the loop already has."""

    def has(path: str) -> bool:
        own = parameter(loop, path)
        return isinstance(own, jax.Array) and np.array_equal(own, values[path])

    new = {path: value for path, value in values.items() if not has(path)}
    return loop.with_parameters(new) if new else loop


class Plan:
    """Every run of a batch: each combination of the values in `over`, from each start.

    Runs are numbered in the order of `sizes`, whose last dimension varies fastest.

    **Attributes:** `given`, the caller's loop; `loop`, one with room for every swept value;
    `starts`; `over`; `columns`, what the numbers of a row stand for; `sizes`, the dimensions of
    the result; `count`.
    """

    def __init__(self, loop: ClosedLoop, starts: Any, over: Mapping[str, Any] | None) -> None:
        check_loop(loop)
        if over is not None and not isinstance(over, Mapping):
            raise InputError(f"over is {over!r}. Give a dictionary from paths to their values.")
        self.over = {path: axis(f"over[{path!r}]", values) for path, values in (over or {}).items()}
        for path in self.over:
            parameter(loop, path)
        self.starts = as_starts(loop, starts, self.over)
        for path in self.over.keys() & self.starts.names:
            raise InputError(f"{path!r} is in both starts and over. Keep it in one.")
        defaults = self.starts.defaults if isinstance(self.starts, WithDefaults) else ()
        self.columns = (
            *(column_for(loop, path, values.shape[1:]) for path, values in self.over.items()),
            *(
                column_for(loop, name)._replace(default=name in defaults)
                for name in self.starts.names
            ),
        )
        self.sizes = {path: len(values) for path, values in self.over.items()}
        self.sizes |= {coordinate_name(name): size for name, size in self.starts.sizes.items()}
        self.count = math.prod(self.sizes.values())
        self._extremes = self.starts.extremes()
        self.given, self.loop = loop, self._with_room(loop)

    def _with_room(self, loop: ClosedLoop) -> ClosedLoop:
        """Check the least and the greatest value of each parameter, and set optional ones."""
        values = self.over | dict(zip(self.starts.names, self._extremes.T, strict=True))
        swept = {c.name: values[c.name] for c in self.columns if c.kind == "parameter"}
        if not swept:
            return loop
        low = _changed(loop, {path: v.min(axis=0) for path, v in swept.items()})
        high = _changed(low, {path: v.max(axis=0) for path, v in swept.items()})
        return low.reserving(high.hardware.longest_delay, low.hardware.sample_time)

    @property
    def width(self) -> int:
        """How many numbers a row has."""
        return sum(column.size for column in self.columns)

    def rows(self, first: int, last: int) -> np.ndarray:
        """Rows `first` to `last` - 1."""
        per_setting = len(self.starts)
        settings, positions = np.divmod(np.arange(first, last), per_setting)
        begin, length = first % per_setting, min(last - first, per_setting)
        starts = self.starts.rows(begin, min(begin + length, per_setting))
        if not self.over:
            return starts
        if len(starts) < length:
            starts = np.concatenate([starts, self.starts.rows(0, length - len(starts))])
        choices = np.unravel_index(settings, [len(values) for values in self.over.values()])
        swept = [v[c].reshape(len(c), -1) for v, c in zip(self.over.values(), choices, strict=True)]
        return np.column_stack([*swept, starts[(positions - begin) % per_setting]])

    def recipe(self) -> Recipe | None:
        """How a GPU can make the rows, if it can."""
        own, stride = self.starts.formulas(), self.count
        if own is None:
            return None
        swept = []
        for values in self.over.values():
            stride //= len(values)
            swept += [Formula.listed(v, stride) for v in values.reshape(len(values), -1).T]
        return Recipe([*swept, *own])

    def coordinates(self) -> dict[str, Any]:
        """The coordinates of a result."""
        coordinates, units = {}, self.loop.plant.units
        for name, given in self.starts.coordinates().items():
            dims, values = given if isinstance(given, tuple) else (coordinate_name(name), given)
            unit = {"units": units[name]} if name in units else {}
            coordinates[coordinate_name(name)] = (dims, values, unit)
        return self.setting_coordinates() | coordinates

    def setting_coordinates(self) -> dict[str, Any]:
        """The coordinates of `over`. A swept array gets a dimension for each of its axes."""
        coordinates: dict[str, Any] = {}
        for path, values in self.over.items():
            if values.ndim == 1:
                coordinates[path] = values
            else:
                dims = (path, *(f"{path}.axis{k}" for k in range(values.ndim - 1)))
                coordinates[f"{path}.values"] = (dims, values)
        return coordinates

    def trial(self, metrics: Any, *, t1: Any, tolerance: Any, escape: Any) -> Trial:
        return make_trial(
            self.loop, self.columns, metrics, t1=t1, tolerance=tolerance, escape=escape
        )
