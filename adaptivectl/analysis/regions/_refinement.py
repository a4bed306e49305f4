"""A fine two-dimensional map, simulated only near the boundaries between its outcomes."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np
import xarray as xr

from ..._errors import InputError, whole_number
from ...engine import on_host
from ...loop import ClosedLoop, Reason, Trend
from ...results._results import variables
from ...runs._plan import Plan
from ...runs._starts import Grid
from ...runs._sweep import Options, Sweep, check_fits

# The first grid has at least this many cells along each axis.
_COARSEST = 64
_NEIGHBOURS = np.array([step for step in itertools.product((-1, 0, 1), repeat=2) if any(step)])
_WORKING_BYTES_PER_CELL = 16

Simulate = Callable[[np.ndarray], np.ndarray]


@on_host
def refined_region(
    loop: ClosedLoop,
    starts: Grid,
    *,
    t1: float,
    over: Mapping[str, Any] | None = None,
    spot_checks: int = 1000,
    seed: int = 0,
    **options: Unpack[Options],
) -> xr.Dataset:
    """`region_of_attraction` on a two-dimensional grid, from a few per cent of the runs.

    A coarse grid is halved again and again. Every cell that touches a different outcome is
    simulated, and the others are inferred. An island that slips through the first grid, whose
    spacing is at most a 64th of each axis, can be missed.

    **Arguments:**

    - `loop`, `t1`, `over`, `options`: as for `region_of_attraction`.
    - `starts`: a `Grid` with two axes in order. Any others must have one value.
    - `spot_checks`: how many inferred cells to simulate, drawn with `seed`. A wrong one is
      mended with all of its island, and then twice as many are drawn, until none is wrong.

    **Returns:** the dataset of `region_of_attraction`, with `inferred`. Where that is true, times
    and `late_error` are NaN, `late_trend` is `NONE` and `steps` is 0. The attributes `simulated`,
    `spot_checks` and `spot_check_misses` are counts of cells.
    """
    plan = Plan(loop, starts, over)
    shape = _map_shape(plan)
    spot_checks = whole_number("spot_checks", spot_checks, least=0)
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    check_fits(plan.count, _WORKING_BYTES_PER_CELL)
    runs = _Runs(Sweep(plan, t1, {}, options), [*plan.over.values(), *starts.axes.values()])

    strides = [2 ** max(0, ((size - 1) // _COARSEST).bit_length() - 1) for size in shape[1:]]
    level = _Level(shape, strides, runs.simulate, None)
    while max(strides) > 1:
        strides = [max(1, stride // 2) for stride in strides]
        level = _Level(shape, strides, runs.simulate, level)

    checked = missed = 0
    while spot_checks and not level.known.all():
        inferred = np.flatnonzero(~level.known)
        cells = random.choice(inferred, min(spot_checks, inferred.size), replace=False)
        wrong = level.correct(cells)
        level.follow(wrong)
        checked, missed = checked + cells.size, missed + wrong.size
        spot_checks *= 2 if wrong.size else 0
    counts = {"simulated": runs.count, "spot_checks": checked, "spot_check_misses": missed}
    return runs.dataset(level.labels.ravel(), ~level.known.ravel()).assign_attrs(counts)


def _map_shape(plan: Plan) -> tuple[int, int, int]:
    """The number of settings, and the lengths of the two axes."""
    axes = plan.starts.axes if isinstance(plan.starts, Grid) else {}
    long = {name: values for name, values in axes.items() if len(values) > 1}
    if len(long) != 2:
        raise InputError(
            f"starts is {plan.starts!r}. Give a Grid in which two axes have several values, and "
            "put further parameters in `over`."
        )
    for name, values in long.items():
        if not ((np.diff(values) > 0).all() or (np.diff(values) < 0).all()):
            raise InputError(f"Grid's {name} is not in order. Give values that rise, or that fall.")
    rows, columns = map(len, long.values())
    return plan.count // (rows * columns), rows, columns


class _Runs:
    """Simulates cells, numbered as in the plan, and keeps their reports."""

    def __init__(self, sweep: Sweep, axes: list[np.ndarray]) -> None:
        self._sweep, self._axes = sweep, axes
        self._reports: list[tuple[np.ndarray, Any]] = []
        self._progress = sweep.progress or (lambda done, total: None)
        self.count = 0

    def simulate(self, cells: np.ndarray) -> np.ndarray:
        """Each cell's label: its outcome and reason as one number."""

        def rows(first: int, last: int) -> np.ndarray:
            positions = np.unravel_index(cells[first:last], list(map(len, self._axes)))
            return np.column_stack([v[p] for v, p in zip(self._axes, positions, strict=True)])

        total = self._sweep.plan.count
        report, _ = self._sweep.batch.run(
            cells.size, rows, lambda done, _: self._progress(self.count + done, total)
        )
        self._reports.append((cells, report))
        self.count += cells.size
        return np.asarray(report["outcome"] * len(Reason) + report["reason"])

    def dataset(self, labels: np.ndarray, inferred: np.ndarray) -> xr.Dataset:
        plan, like = self._sweep.plan, self._reports[0][1]
        blanks: dict[str, Any] = dict.fromkeys(("settling_time", "late_error", "end_time"), np.nan)
        blanks |= {"late_trend": Trend.NONE, "steps": 0}
        whole: dict[str, Any] = {
            k: np.full(plan.count, v, like[k].dtype) for k, v in blanks.items()
        }
        for cells, report in self._reports:
            for name in blanks:
                whole[name][cells] = report[name]
        outcome = labels // len(Reason)
        whole |= {"outcome": outcome, "reason": labels - outcome * len(Reason), "metrics": {}}
        arrays = variables(whole, plan.sizes)
        arrays["inferred"] = xr.Variable(tuple(plan.sizes), inferred.reshape(arrays["steps"].shape))
        self._progress(plan.count, plan.count)
        return xr.Dataset(arrays, plan.coordinates(), self._sweep.record())


class _Level:
    """The map at every `strides`-th cell, and the last, with its boundaries simulated.

    **Attributes:** `labels`, of shape (settings, rows, columns); `known`, which were simulated.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: list[int],
        simulate: Simulate,
        coarse: "_Level | None",
    ) -> None:
        self._shape, self._simulate = shape, simulate
        self._lines: list[np.ndarray] = [
            np.union1d(np.arange(0, size, stride), size - 1)
            for size, stride in zip(shape[1:], strides, strict=True)
        ]
        if coarse is None:
            self.labels = np.zeros((shape[0], *map(len, self._lines)), np.int8)
            self.known = np.zeros(self.labels.shape, bool)
            self.correct(np.arange(self.labels.size))
            return
        self.labels, self.known = coarse.labels, coarse.known
        for axis, (fine, rough) in enumerate(zip(self._lines, coarse._lines, strict=True), 1):
            nearest = np.searchsorted(rough, fine)
            shared = np.expand_dims(rough[nearest] == fine, 2 - axis)
            self.labels = self.labels.take(nearest, axis)
            self.known = self.known.take(nearest, axis) & shared
        self.follow(self.correct(np.flatnonzero(_on_boundary(self.labels) & ~self.known)))

    def correct(self, cells: np.ndarray) -> np.ndarray:
        """Simulate these cells of the level, and return those whose label was wrong."""
        if not cells.size:
            return cells
        setting, row, column = where = np.unravel_index(cells, self.labels.shape)
        in_map = setting, self._lines[0][row], self._lines[1][column]
        labels = self._simulate(np.asarray(np.ravel_multi_index(in_map, self._shape)))
        wrong = labels != self.labels[where]
        self.labels[where], self.known[where] = labels, True
        return cells[wrong]

    def follow(self, changed: np.ndarray) -> None:
        """Simulate the neighbours that now lie on a boundary, and theirs, until none is left."""
        while changed.size:
            setting, row, column = np.unravel_index(changed[:, None], self.labels.shape)
            around = (setting, row + _NEIGHBOURS[:, 0], column + _NEIGHBOURS[:, 1])
            cells = np.asarray(np.ravel_multi_index(around, self.labels.shape, mode="clip"))
            differs = self.labels.take(cells) != self.labels.take(changed)[:, None]
            changed = self.correct(np.unique(cells[differs & ~self.known.take(cells)]))


def _on_boundary(labels: np.ndarray) -> np.ndarray:
    """Whether any of a cell's eight neighbours has another label."""
    padded = np.pad(labels, ((0, 0), (1, 1), (1, 1)), mode="edge")
    _, rows, columns = labels.shape
    found = np.zeros(labels.shape, bool)
    for down, right in _NEIGHBOURS + 1:
        found |= padded[:, down : down + rows, right : right + columns] != labels
    return found
