"""How far one parameter can go before the loop stops converging."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np
import xarray as xr

from .._errors import InputError, numbers, positive_number
from ..engine import on_host
from ..loop import ClosedLoop, Dynamics, Outcome, Trend, check_shape, revision, unedited
from ..loop import parameter as value_at
from ..results._kinds import summary
from ..results._names import length_name
from ..results._tables import telling_format
from ..runs._plan import Plan, check_loop
from ..runs._starts import Points, Starts
from ..runs._sweep import Options, sweep

_SCANNED = 32
_ZOOMED = 8
_MOST_ZOOMS = 12
_SCOUTS = 4
_STRETCH = 4
_LONGEST = _STRETCH**5
_LONGEST_IF_NONE_CONVERGES = _STRETCH**2
_FINEST = 1e-9
_LENGTH = {"long_name": "length of the run", "units": "s"}
_LOST = (Outcome.DIVERGED, Outcome.FAILED)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Margin:
    """Where a loop first stops converging, on the way through a range of one parameter.

    **Attributes:**

    - `value`: the last value at which every start converged. NaN if the range holds no boundary.
    - `bracket`: the last value that converged and the first that did not. The first is NaN if
      the range fails from its beginning, and the second if it converges throughout.
    - `beyond`: the worst outcome at that second value, or None.
    - `settled`: whether longer runs are not expected to move the boundary. If false, the true
      margin may be wider.
    - `monotonic`: false if some value past the boundary was seen to converge again.
    - `runs`: the sweep over the values tried, each with its run length `t1`. `replay` takes it.
    """

    parameter: str
    bracket: tuple[float, float]
    beyond: Outcome | None
    settled: bool
    monotonic: bool
    runs: xr.Dataset

    @property
    def value(self) -> float:
        return math.nan if self.beyond is None else self.bracket[0]

    def __repr__(self) -> str:
        (last, first), t1 = self.bracket, self.runs.attrs["t1"]
        show = telling_format(self.bracket, noise=0)
        if self.beyond is None:
            text = f"none found: every start converges at each value tried, as far as {show(last)}"
        elif math.isnan(last):
            text = f"none found: a run is {self.beyond.name} at the first value, {show(first)}"
        else:
            text = f"{show(last)} (a run is {self.beyond.name} at {show(first)})"
        lines = [f"Margin of {self.parameter}, from runs as long as t = {t1:g}: {text}"]
        if not self.settled:
            remedy = "`t1` or `tolerance`" if math.isnan(last) else "`longest`"
            lines.append(f"Not settled: longer runs may converge further. Raise {remedy}.")
        if not self.monotonic:
            lines.append("Not monotonic: some values further on converge. See `runs`.")
        return "\n  ".join(lines)

    def to_dataset(self) -> xr.Dataset:
        """`runs`, with the findings among its attributes."""
        return self.runs.assign_attrs(kind="margin", parameter=self.parameter, **self._findings())

    def _findings(self) -> dict[str, float]:
        return {
            "margin": self.value,
            "last_converged": self.bracket[0],
            "first_not_converged": self.bracket[1],
            "settled": int(self.settled),
            "monotonic": int(self.monotonic),
        }


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Margins:
    """A `Margin` for each combination of the values in `over`.

    **Attributes:** `value`, `settled` and `monotonic`, as arrays with a dimension for each path,
    and `bracket`, a pair of them; `each`, the `Margin`s themselves, in an array of that shape.
    """

    parameter: str
    each: np.ndarray
    _table: xr.Dataset

    value = property(lambda self: self._table["margin"])
    settled = property(lambda self: self._table["settled"] == 1)
    monotonic = property(lambda self: self._table["monotonic"] == 1)

    @property
    def bracket(self) -> tuple[xr.DataArray, xr.DataArray]:
        return self._table["last_converged"], self._table["first_not_converged"]

    def __repr__(self) -> str:
        return f"Margins of {self.parameter}:\n{summary(self._table)!r}"

    def to_dataset(self) -> xr.Dataset:
        """The findings, without the runs."""
        return self._table


def _gathered(found: list[Margin], plan: Plan) -> Margins:
    parameter = found[0].parameter
    dims = tuple(path for path in plan.over if path != parameter)
    each = np.array(found, object).reshape([plan.sizes[dim] for dim in dims])
    findings = [one._findings() for one in found]
    table = {k: (dims, np.reshape([own[k] for own in findings], each.shape)) for k in findings[0]}
    longest = max((one.runs.attrs for one in found), key=lambda record: record["t1"])
    dataset = xr.Dataset(table, plan.setting_coordinates(), longest | {"parameter": parameter})
    return Margins(parameter, each, dataset.drop_vars(parameter).assign_attrs(kind="margins"))


def _outcomes(runs: xr.Dataset, parameter: str) -> np.ndarray:
    """A row of outcomes for each value."""
    return runs["outcome"].values.reshape(runs.sizes[parameter], -1)


def _hopeless(runs: xr.Dataset, parameter: str, *, linear: bool) -> np.ndarray:
    """For each value, whether a run was lost, or a linear loop grew to the end of the longest runs.

    Any other loop may be in a burst, as an adaptive one is until it has learnt a better gain.
    """
    lengths = next(c for c in runs.coords.values() if c.attrs == _LENGTH).values
    outcomes = _outcomes(runs, parameter)
    trends = runs["late_trend"].values.reshape(outcomes.shape)
    growing = ((outcomes == Outcome.UNDECIDED) & (trends == Trend.GROWING)).any(axis=1)
    # If nothing converges, the runs may be too short to show more than a first swing.
    telling = linear & (lengths == lengths.max()) & (outcomes[0] == Outcome.CONVERGED).all()
    return np.asarray(np.isin(outcomes, _LOST).any(axis=1) | (growing & telling))


def _read(runs: xr.Dataset, parameter: str, *, linear: bool) -> Margin:
    """The first boundary in `runs`, which are in the order of the search."""
    values = np.r_[runs[parameter].values, np.nan]
    outcomes = _outcomes(runs, parameter)
    converged = (outcomes == Outcome.CONVERGED).all(axis=1)
    first = int(np.argmin(np.r_[converged, False]))
    worst_first = (*_LOST, Outcome.UNDECIDED)
    beyond = next((o for o in worst_first if (outcomes[first : first + 1] == o).any()), None)
    bracket = float(values[first - 1]), float(values[first])
    settled = beyond is None or bool(_hopeless(runs, parameter, linear=linear)[first])
    monotonic = not converged[first:].any()
    return Margin(parameter, bracket, beyond, settled, monotonic, runs)


def _picked(starts: Starts, numbers: np.ndarray) -> Points:
    rows = np.vstack([starts.rows(number, number + 1) for number in numbers])
    return Points(dict(zip(starts.names, rows.T, strict=True)))


def _spaced(begin: float, end: float, count: int) -> np.ndarray:
    spans_a_decade = begin * end > 0 and not 0.1 < end / begin < 10
    return np.geomspace(begin, end, count) if spans_a_decade else np.linspace(begin, end, count)


@dataclasses.dataclass(frozen=True)
class _Search:
    """`run` takes values, a run length, and the numbers of some starts, or None for all."""

    run: Callable[[np.ndarray, float, np.ndarray | None], xr.Dataset]
    parameter: str
    ends: np.ndarray
    resolution: float
    linear: bool
    among: np.ndarray | None = None

    def first(self, t1: float) -> Margin:
        scan = _spaced(self.ends[0], self.ends[1], _SCANNED)
        return self._closed_in(self._with(None, scan, t1), t1)

    def again(self, found: Margin, t1: float) -> Margin:
        """Search with longer runs, from the last value that converged to the next that cannot."""
        runs = found.runs
        values = runs[self.parameter].values
        edge = int(np.flatnonzero(values == found.bracket[1])[0])
        lost = _hopeless(runs, self.parameter, linear=self.linear)
        begin, end = max(edge - 1, 0), edge + int(np.argmax(np.r_[lost[edge:-1], True]))
        kept = runs.drop_isel({self.parameter: np.arange(begin, end + 1)})
        window = _spaced(values[begin], values[end], 2 * _ZOOMED)
        failing = runs.isel({self.parameter: edge})
        if failing["outcome"].size > 2 * _SCOUTS:
            window = self._scouted(failing, window, t1)
        return self._closed_in(self._with(kept, window, t1), t1)

    def _scouted(self, failing: xr.Dataset, window: np.ndarray, t1: float) -> np.ndarray:
        """The values worth running from every start: those on either side of each change that the
        hardest few starts show. If others fail sooner, the search closes in on that with all.
        """
        outcomes, errors = (failing[name].values.ravel() for name in ("outcome", "late_error"))
        hardest = np.lexsort((errors, outcomes != Outcome.CONVERGED))[-_SCOUTS:]  # NaN is last
        few = dataclasses.replace(self, among=hardest)
        runs = few._closed_in(few._with(None, window, t1), t1).runs
        converged = (_outcomes(runs, self.parameter) == Outcome.CONVERGED).all(axis=1)
        changes = np.diff(converged) | np.diff(_hopeless(runs, self.parameter, linear=self.linear))
        return np.asarray(runs[self.parameter])[np.r_[True, changes] | np.r_[changes, True]]

    def half_resolution(self, value: float) -> float:
        """A share of the value or, if that is less, of the range: 300 K may be far from zero."""
        return self.resolution / 2 * min(abs(value), float(np.ptp(self.ends)))

    def _closed_in(self, found: Margin, t1: float) -> Margin:
        for _ in range(_MOST_ZOOMS):
            last, first = found.bracket
            if not abs(first - last) > self.half_resolution(last):
                break
            found = self._with(found.runs, _spaced(last, first, _ZOOMED + 2)[1:-1], t1)
        return found

    def _with(self, earlier: xr.Dataset | None, values: np.ndarray, t1: float) -> Margin:
        values = np.unique(values)
        runs = self.run(values, t1, self.among)
        runs.coords[length_name(runs.coords)] = (self.parameter, np.full(values.size, t1), _LENGTH)
        if earlier is not None:
            options: Any = {"data_vars": "all", "coords": "minimal", "compat": "override"}
            runs = xr.concat([runs, earlier], self.parameter, **options)
        ordered = runs.sortby(self.parameter, ascending=bool(self.ends[0] < self.ends[1]))
        return _read(ordered, self.parameter, linear=self.linear)


@unedited()
@on_host
def margin(
    loop: ClosedLoop,
    starts: Any = None,
    *,
    t1: float,
    parameter: str,
    between: tuple[float, float],
    over: Mapping[str, Any] | None = None,
    resolution: float = 5e-3,
    longest: float | None = None,
    **options: Unpack[Options],
) -> Any:
    """The furthest value of a parameter up to which the loop converges from every start.

    Near a stability boundary the error decays slowly, so a run of fixed length is undecided and
    would understate the margin. While such a run bounds it, those values are searched again with
    runs four times as long, until the boundary is known to `resolution`. A linear loop that is
    growing needs no longer run.

    It is evidence, not proof: a narrow failing band can lie between the 32 values first scanned.

    **Arguments:**

    - `loop`, `starts`, `options`: as for `sweep`.
    - `t1`: how long the first runs last. The loop should converge in this time at `between[0]`.
    - `parameter`: the path of one number, such as "hardware.delay".
    - `between`: the value to begin at, where the loop works, and the one to go towards. For a
      lower margin, give the larger first.
    - `over`: values for other parameters, as for `sweep`. Each combination gets its own margin.
    - `resolution`: the accuracy wanted, as a share of the margin or, if less, of the range.
    - `longest`: a cap on the length of the runs. By default 1024 `t1`.

    **Returns:** a `Margin` or, with `over`, `Margins`.
    """
    check_loop(loop)
    if (current := value_at(loop, parameter)) is not None:
        check_shape(parameter, current, (), why=f"name one element, as in '{parameter}[0]'")
    ends = numbers("between", between)
    if ends.shape != (2,) or ends[0] == ends[1]:
        raise InputError(f"between is {between!r}. Give two different values, the safe one first.")
    if not _FINEST <= positive_number("resolution", resolution) < 1:
        raise InputError(f"resolution is {resolution!r}. Give a share from {_FINEST:g} to below 1.")
    t1 = positive_number("t1", t1)
    longest = _LONGEST * t1 if longest is None else positive_number("longest", longest)
    if longest < t1:
        raise InputError(f"longest is {longest:g}. Give at least t1, which is {t1:g}.")

    plan = Plan(loop, starts, {**over, parameter: ends} if isinstance(over, Mapping) else over)
    others = {path: values for path, values in plan.over.items() if path != parameter}

    linear = Dynamics(plan.loop, np.zeros(len(loop.plant.state_names)), revision(loop)).is_linear

    def at(setting: dict[str, np.ndarray]) -> Margin:
        def run(values: np.ndarray, t1: float, among: np.ndarray | None) -> xr.Dataset:
            own = starts if among is None else _picked(plan.starts, among)
            return sweep(loop, own, t1=t1, over={parameter: values} | setting, **options)

        return _settled(_Search(run, parameter, ends, resolution, linear), t1, longest)

    settings = itertools.product(*(values[:, None] for values in others.values()))
    found = [at(dict(zip(others, setting, strict=True))) for setting in settings]
    return _gathered(found, plan) if others else found[0]


def _settled(search: _Search, t1: float, longest: float) -> Margin:
    found, patience = search.first(t1), _LONGEST_IF_NONE_CONVERGES * t1
    while not found.settled and t1 < longest and not (math.isnan(found.value) and t1 >= patience):
        before, stretch = found.value, min(_STRETCH, longest / t1)
        t1 = min(_STRETCH * t1, longest)
        found = search.again(found, t1)
        # The shortfall goes as 1 / t1. It gets half of the resolution, and the bracket the rest.
        allowed = (stretch - 1) * search.half_resolution(found.value)
        if stretch >= 2 and abs(found.value - before) <= allowed:
            return dataclasses.replace(found, settled=True)
    return found
