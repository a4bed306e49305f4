"""A tuning problem: runs any number of trial points as one batch, and scores each."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._errors import InputError
from ...engine import Rows
from ...loop import Metric, Outcome
from ...runs._plan import Plan
from ...runs._sweep import Options, Sweep
from ..gradient._sensitivities import Measured, Sensitivities, stacked
from ._goal import Goal
from ._robustness import MOST_NUMBERS, Plants
from ._sizes import usual_sizes
from ._space import Space
from ._surrogates import Straying, Unconverged, continuous_limit
from ._units import Sizing

# Without `max_steps`, a trial is given up when it takes this much longer than the first guesses.
_STEPS_FACTOR, _STEPS_LEAST = 20, 5000
# In tolerances: the errors that hardly count while starts are drawn in, and when a region is
# then refined; and the error at which `Straying` tops out, by default and at most.
_ROUGH_RADIUS, _FINE_RADIUS, _REACH, _FARTHEST = 100, 0.5, 1e6, 1e12
# The tolerance, if none is given, as a share of the error's usual size.
_TOLERANCE_SHARE = 1e-3
# Runs have been won back when their errors stay within about this many times their usual size.
_CALM = 3
_REGION_RTOL = 1e-4
# Where a derivative is zero, these large steps show whether the metrics move by this share anyway.
_STRIDES, _FELT = (0.7, -0.7, 3, -3), 1e-3

DERIVATIVE_FREE = "derivative-free"


class Sloped(NamedTuple):
    """A value, or an array of them, with derivatives along the coordinates of a point."""

    value: Any
    slope: np.ndarray


class Score(NamedTuple):
    """How a point did, which stands for these `values`. `cost` covers the starts that were not
    lost, and is infinite if none.

    `excess` has an entry for each limit on each start, and then for each margin, and is above zero
    where that is broken: it is the relative excess, compressed when large.
    """

    point: np.ndarray
    values: np.ndarray
    cost: Sloped
    excess: Sloped
    straying: Sloped | None
    lost: np.ndarray
    converged: float
    why_lost: str

    @property
    def worst_excess(self) -> float:
        return float(self.excess.value.max(initial=0))


class _Values(NamedTuple):
    """Plain runs, in the place of `Sensitivities`. Their slopes are zero."""

    sweep: Sweep
    names: tuple[str, ...]
    numbers: int
    mode: str = DERIVATIVE_FREE

    def run(self, count: int, rows: Rows, *, screen: bool = False) -> Measured:
        report = self.sweep.batch.run(count, rows)[0]
        values = stacked(report["metrics"], self.names, (count,), np).astype(float)
        slopes = np.zeros((*values.shape, self.numbers))
        return Measured(values, slopes, *(report[name] for name in Measured._fields[2:]))


class Problem:
    """The runs that score a point: every start, with the tuned numbers at `positions`.

    **Attributes:** `no_gradient`, why the runs carry no derivatives, or else "".
    """

    def __init__(
        self,
        plan: Plan,
        positions: np.ndarray,
        space: Space,
        goal: Goal,
        t1: float,
        mode: Any,
        options: Options,
    ) -> None:
        self.space, self.goal = space, goal
        self._plan, self._positions, self._t1, self._mode = plan, positions, t1, mode
        self._options = options
        self.no_gradient = "that was asked for" if mode == DERIVATIVE_FREE else ""
        self._rows = plan.rows(0, plan.count)
        self._trial = Sweep(plan, t1, {}, options).trial
        if goal.is_region:  # a share needs few digits
            tolerance = self._trial.tolerance
            atol = None if tolerance is None else _TOLERANCE_SHARE * float(tolerance)
            self._options = {"rtol": _REGION_RTOL, "atol": atol} | options
        limits = {
            f"limits[{name!r}]": continuous_limit(metric, most)
            for name, (metric, most) in goal.limits.items()
        }
        self._most = np.array([most for _, most in limits.values()])
        self._units = np.zeros_like(self._most)
        cost = (
            goal.cost
            if isinstance(goal.cost, Metric)
            else Unconverged(self._straying(_FINE_RADIUS))
        )
        self._metrics = {"cost": cost} | {name: metric for name, (metric, _) in limits.items()}
        self._prepare()
        if goal.is_region:
            self.expect_losses()

    @functools.cached_property
    def _sizes(self) -> tuple[np.ndarray, np.ndarray]:
        return usual_sizes(self._plan, self._t1, self._options)

    def _straying(self, radius: float) -> Straying:
        (errors, margins), given, escape = self._sizes, self._trial.tolerance, self._trial.escape
        tolerances = _TOLERANCE_SHARE * errors if given is None else np.full(errors.shape, given)
        weights = 1 / np.where(tolerances > 0, tolerances, np.inf)
        reach = _REACH
        if escape is not None and tolerances.any():
            reach = min(float(escape) / tolerances.max(), _FARTHEST)
        return Straying(self._plan.loop.plant, weights / radius, reach / radius, margins)

    def expect_losses(self) -> None:
        """Also measure how far each run strays, which is what wins a lost start back."""
        self._metrics["straying"] = self._straying(_ROUGH_RADIUS)
        self._prepare()

    def _prepare(self) -> None:
        plan, t1, metrics, options = self._plan, self._t1, self._metrics, self._options
        self._runs: Sensitivities | _Values = (
            _Values(Sweep(plan, t1, metrics, options), tuple(metrics), self._positions.size)
            if self.no_gradient
            else Sensitivities(plan, t1, metrics, self._positions, self._mode, options)
        )

    def _give_up_gradients(self, reason: str) -> None:
        self.no_gradient = reason
        self._prepare()

    @property
    def mode(self) -> str:
        return self._runs.mode

    def _batch(self, points: Sequence[np.ndarray]) -> tuple[int, Any]:
        values = np.array([self.space.values(point) for point in points])

        def rows(first: int, last: int) -> np.ndarray:
            which, starts = np.divmod(np.arange(first, last), len(self._rows))
            block = self._rows[starts]
            block[:, self._positions] = values[which]
            return block

        return len(points) * len(self._rows), rows

    def measure(self, points: Sequence[np.ndarray]) -> Measured:
        return self._runs.run(*self._batch(points))

    def screened(self, points: Sequence[np.ndarray]) -> Measured:
        """As `measure`. If a run has a jump that its derivative misses, no later run has one."""
        try:
            return self._runs.run(*self._batch(points), screen=True)
        except InputError:  # a fault that is not the derivative's is raised again below
            self._give_up_gradients("a run crosses a jump that no gradient can follow")
        return self.measure(points)

    def find_units(self, random: np.random.Generator) -> Score | None:
        """Give a unit to each number that is zero, or as good as zero, from what it changes.

        If zeros leave the loop unstable, it first moves to stable values. It then returns the
        score of those that it left.
        """
        space, left = self.space, None
        if not space.groups:
            return None
        first, options = self.screened([space.first]), self._options
        self._limit_steps(first)
        if first.lost.any() and "straying" not in self._metrics:
            self.expect_losses()
        if (first.outcome != Outcome.CONVERGED).any() and not all(map(space.size, space.groups)):
            here = self.score([space.first])[0]
            if (values := self.stable_values(here, random)) is not None:
                space.sized_by_effect |= here.values == 0
                space.move_to(values)
                left = here
        self._size()
        self._options = options  # the other guesses may need more steps
        self._prepare()
        return left

    def _size(self) -> None:
        def measure(points: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
            found = self.measure(points)
            if "straying" in self._metrics:
                # The cost of a run that blows up changes by half at the least touch. How far it
                # strays, which is the last metric, changes only with its rate of growth.
                found.values[found.lost, :-1] = np.nan
            return found.values, None if self.no_gradient else found.slopes

        Sizing(self.space, measure).size_all()

    def resized(self, values: np.ndarray) -> Score:
        """The score of these values, in new units that suit them. Other points no longer hold."""
        self.space.move_to(values)
        self._size()
        return self.score([self.space.first])[0]

    @functools.cached_property
    def _plants(self) -> Plants:
        return Plants(self._plan, self._t1, self._positions)

    def stable_values(self, here: Score, random: np.random.Generator) -> np.ndarray | None:
        """Values that make the linearised loop stable and lose no more starts, if `here` leaves
        it unstable and any are found.
        """
        if here.point.size > MOST_NUMBERS or self._mode == DERIVATIVE_FREE:
            return None
        space = self.space.copy()
        space.move_to(here.values)
        try:
            values = self._plants.stabilising(space, random)
        except InputError:  # a loop with no linear model is left to its runs
            return None
        if values is None or not self.allows(values):
            return None
        before, after = np.split(self.measure([here.point, self.space.at(values)]).lost, 2)
        return values if after.sum() <= before.sum() else None

    def _limit_steps(self, measured: Measured) -> None:
        if self._options.get("max_steps") is None:
            most = max(_STEPS_FACTOR * int(measured.steps.max()), _STEPS_LEAST)
            self._options = self._options | {"max_steps": most}
            self._prepare()

    def begin(
        self, guesses: Sequence[np.ndarray], wrt: Sequence[str], nearby: np.ndarray
    ) -> list[Score]:
        """Score the first guesses, refuse what cannot be tuned, and compile all that is needed."""
        measured = self.screened(guesses)
        self._limit_steps(measured)
        if measured.lost.any() and "straying" not in self._metrics:
            self.expect_losses()
            measured = self.measure(guesses)
        self._check_effects(measured, wrt, nearby)
        scores = self._scores(guesses, measured)
        if self.no_gradient or measured.slopes[:, 0].any():
            return scores
        if any(score.worst_excess or score.lost.any() for score in scores):
            return scores
        if not self._is_felt(guesses[0], np.arange(nearby.size), slice(1)):
            raise InputError(
                "cost has no useful gradient: its derivative is zero on every start. Use a cost "
                "that changes smoothly, such as ac.metrics.itse(), or give `guesses`."
            )
        self._give_up_gradients("the cost's derivative is zero")
        return scores

    def _is_felt(self, point: np.ndarray, moved: np.ndarray, columns: slice = slice(None)) -> bool:
        """Whether a large step in these numbers changes a metric."""
        step = np.isin(np.arange(point.size), moved) * self.space.reach(point)
        points = [self.space.inside(point + stride * step) for stride in (0, *_STRIDES)]
        here, *there = np.split(self.measure(points).values[:, columns], len(points))
        return not np.allclose(there, here, rtol=_FELT, atol=0, equal_nan=True)

    def _check_effects(self, measured: Measured, wrt: Sequence[str], nearby: np.ndarray) -> None:
        def idle(slopes: np.ndarray, names: Sequence[str]) -> list[str]:
            return [n for n in names if not slopes[..., self.space.indices("wrt", n)].any()]

        if not (names := idle(measured.slopes, wrt)):
            return
        # A layer behind one whose weights are zero has no effect either, but only at first.
        flat = idle(self.screened([nearby]).slopes, names)
        if names := [n for n in flat if not self._is_felt(nearby, self.space.indices("wrt", n))]:
            cause = (
                "The cost has no useful gradient if it is flat, as a peak at time 0 is, or if "
                "the loop starts at rest; otherwise tune another parameter."
            )
            raise InputError(
                f"{', '.join(names)} has no effect on the cost or the limits, on any start. "
                + (cause if len(names) == len(wrt) else "Leave it out of wrt.")
            )
        if flat and not self.no_gradient:
            self._give_up_gradients(f"the derivative by {flat[0]} is zero, though it has an effect")

    def score(self, points: Sequence[np.ndarray]) -> list[Score]:
        return self._scores(points, self.measure(points))

    def has_recovered(self, score: Score) -> bool:
        """A run may grow a billionfold without being lost, and its cost is then no guide."""
        straying: Any = self._metrics["straying"]
        calm = np.log1p((_CALM / _TOLERANCE_SHARE / _ROUGH_RADIUS) ** 2) / float(straying.most)
        return not score.lost.any() and score.straying is not None and score.straying.value <= calm

    def allows(self, values: np.ndarray) -> bool:
        """Whether the loop's own checks accept these values."""
        try:
            self._plan.loop.with_parameters(self.space.by_path(values))
        except ValueError:
            return False
        return True

    def _scores(self, points: Sequence[np.ndarray], measured: Measured) -> list[Score]:
        parts = zip(*(np.split(array, len(points)) for array in measured), strict=True)
        return [self._score(p, Measured(*part)) for p, part in zip(points, parts, strict=True)]

    def _limit_units(self, over: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """What each limit's excess is a share of, which is fixed once the metric is seen to vary.

        A limit's own size is no measure if it is zero, or if the metric varies by less, as
        300 K may.
        """
        varies = np.maximum(abs(over).max(0), abs(slopes).sum(-1).max(0, initial=0))
        size = np.where(self._most, np.minimum(abs(self._most), varies), varies)
        self._units = np.where(self._units > 0, self._units, size)
        return np.where(self._units > 0, self._units, np.inf)

    def _score(self, point: np.ndarray, measured: Measured) -> Score:
        ended, limits = measured.lost, slice(1, 1 + len(self._most))
        values = measured.values
        slopes = np.where(np.isfinite(measured.slopes), measured.slopes, 0)
        slopes *= self.space.stretch(point)

        def mean(column: int, runs: np.ndarray) -> Sloped:
            if not runs.size:
                return Sloped(np.inf, np.zeros_like(point))
            costs = np.nan_to_num(values[runs, column], nan=1)  # only `Straying` can be NaN here
            return Sloped(float(costs.mean()), slopes[runs, column].mean(0))

        lost = np.zeros_like(ended) if self.goal.is_region else ended
        kept = np.flatnonzero(~lost)
        over = np.where(ended[:, None], 0, values[:, limits] - self._most)
        units = self._limit_units(over, slopes[~ended, limits])
        over = np.where(ended[:, None], -1, over / units)
        steepness = slopes[:, limits] * (~ended[:, None] / (np.hypot(1, over) * units))[..., None]
        excess = Sloped(np.arcsinh(over).ravel(), steepness.reshape(-1, point.size))
        if margins := self.goal.margins:
            sloped = not self.no_gradient
            shortfall = self._plants.excess(margins, self.space, point, sloped=sloped)
            excess = Sloped(*map(np.concatenate, zip(excess, shortfall, strict=True)))
        return Score(
            point,
            self.space.values(point),
            mean(0, kept[self.goal.worst(values[kept, 0])]),
            excess,
            mean(-1, np.arange(len(lost))) if "straying" in self._metrics else None,
            lost,
            float(np.mean(measured.outcome == Outcome.CONVERGED)),
            measured.why_lost() if lost.any() else "",
        )
