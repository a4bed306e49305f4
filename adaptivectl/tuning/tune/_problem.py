"""A tuning problem: runs any number of trial points as one batch, and scores each."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._errors import InputError, numbers, positive_number
from ...loop import Metric, Outcome
from ...runs._plan import Plan
from ...runs._sweep import Options, Sweep
from ..gradient._sensitivities import Measured, Mode, Sensitivities, checked_metric
from ._sizes import usual_sizes
from ._space import Space
from ._surrogates import Straying, Unconverged, continuous_limit

Limits = dict[str, tuple[Metric, float]]

# Without `max_steps`, a trial is given up when it takes this much longer than the first guesses.
_STEPS_FACTOR, _STEPS_LEAST = 20, 5000
# In tolerances: the errors that hardly count while starts are drawn in, and when a region is
# then refined; and the error at which `Straying` tops out, by default and at most.
_ROUGH_RADIUS, _FINE_RADIUS, _REACH, _FARTHEST = 100, 0.5, 1e6, 1e12
# The tolerance, if none is given, as a share of the error's usual size.
_TOLERANCE_SHARE = 1e-3
# A number is as good as zero if doubling it changes every metric by less than the first share. A
# large step in it is then one that changes some metric by about the second.
_IDLE, _LARGE_CHANGE = 1e-4, 0.5
_MOST_PROBES, _PROBE_SHRINKING = 12, 10
_REGION_RTOL = 1e-4


class Goal(NamedTuple):
    """What to minimise, over which share of the worst starts, and within which limits."""

    cost: Metric | Literal["region"]
    tail: float
    limits: Limits

    @classmethod
    def checked(cls, cost: Any, tail: Any, limits: Any) -> "Goal":
        if not (isinstance(cost, str) and cost == "region"):
            checked_metric("cost", cost)
        if positive_number("tail", tail) > 1:
            raise InputError(f"tail is {tail!r}. Give a share of the starts, at most 1.")
        if not isinstance(limits, Mapping | None) or not all(
            isinstance(pair, tuple | list) and len(pair) == 2 for pair in (limits or {}).values()
        ):
            raise InputError(
                f"limits is {limits!r}. Give names with a metric and the most that it may be, "
                "as in {'peak input': (ac.metrics.peak('u'), 0.8)}."
            )
        checked = {}
        for name, (metric, most) in (limits or {}).items():
            label = f"limits[{name!r}]"
            if numbers(label, most).ndim:
                raise InputError(f"{label} allows {most!r}. Give one number.")
            checked[name] = (checked_metric(label, metric), float(most))
        return cls(cost, float(tail), checked)

    @property
    def is_region(self) -> bool:
        return not isinstance(self.cost, Metric)

    def worst(self, costs: np.ndarray) -> np.ndarray:
        """The positions of the costs that the tail covers."""
        return np.argsort(-costs)[: math.ceil(round(self.tail * len(costs), 9)) or 1]


class Sloped(NamedTuple):
    """A value, or an array of them, with derivatives along the coordinates of a point."""

    value: Any
    slope: np.ndarray


class Score(NamedTuple):
    """How a point did. `cost` covers the starts that were not lost, and is infinite if none.

    `excess` has a row for each start and a column for each limit, and is above zero where that
    is broken: it is the relative excess, compressed when large.
    """

    point: np.ndarray
    cost: Sloped
    excess: Sloped
    straying: Sloped | None
    lost: np.ndarray
    converged: float
    why_lost: str

    @property
    def worst_excess(self) -> float:
        return float(self.excess.value.max(initial=0))


class Problem:
    """The runs that score a point: every start, with the tuned numbers at `positions`."""

    def __init__(
        self,
        plan: Plan,
        positions: np.ndarray,
        space: Space,
        goal: Goal,
        t1: float,
        mode: Mode,
        options: Options,
    ) -> None:
        self.space, self.goal = space, goal
        self._plan, self._positions, self._t1, self._mode = plan, positions, t1, mode
        self._options = options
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
        self._sensitivities = Sensitivities(
            self._plan, self._t1, self._metrics, self._positions, self._mode, self._options
        )

    @property
    def mode(self) -> str:
        return self._sensitivities.mode

    def _batch(self, points: Sequence[np.ndarray]) -> tuple[int, Any]:
        values = np.array([self.space.values(point) for point in points])

        def rows(first: int, last: int) -> np.ndarray:
            which, starts = np.divmod(np.arange(first, last), len(self._rows))
            block = self._rows[starts]
            block[:, self._positions] = values[which]
            return block

        return len(points) * len(self._rows), rows

    def find_units(self) -> None:
        """Give a unit to each number that is zero, or as good as zero, from what it changes."""
        space = self.space
        if not space.groups:
            return
        first = self._sensitivities.run(*self._batch([space.first]))
        options = self._options
        self._limit_steps(first)
        values = np.where(np.isfinite(first.values) & (first.values != 0), first.values, np.inf)
        slopes = np.where(np.isfinite(first.slopes), first.slopes, 0) / abs(values[..., None])
        for group in space.groups:
            effect = np.median(abs(slopes[..., group]).sum(-1).max(-1))
            if effect > 0 and effect * space.size(group) < _IDLE:
                downhill = np.where(slopes[:, 0, group].sum(0) > 0, -1, 1)
                self._probe(group, downhill, _LARGE_CHANGE / effect, values)
        self._options = options  # the other guesses may need more steps
        self._prepare()

    def _probe(self, group: np.ndarray, way: np.ndarray, unit: float, values: np.ndarray) -> None:
        """A slope may be small because a minimum is near, so the step is tried and cut down."""
        space = self.space
        for _ in range(_MOST_PROBES):
            if unit <= space.size(group):
                return
            space.set_unit(group, unit)
            point = space.first
            point[group] += way
            found = self._sensitivities.run(*self._batch([space.inside(point)])).values
            rises = np.where(np.isfinite(values), found / abs(values) - np.sign(values), 0).max(-1)
            if np.median(rises) <= 1:
                return
            unit /= _PROBE_SHRINKING
            space.set_unit(group, max(unit, space.size(group)))

    def _limit_steps(self, measured: Measured) -> None:
        if self._options.get("max_steps") is None:
            most = max(_STEPS_FACTOR * int(measured.steps.max()), _STEPS_LEAST)
            self._options = self._options | {"max_steps": most}
            self._prepare()

    def begin(
        self, guesses: Sequence[np.ndarray], wrt: Sequence[str], nearby: np.ndarray
    ) -> list[Score]:
        """Score the first guesses, refuse what cannot be tuned, and compile all that is needed."""
        measured = self._sensitivities.run(*self._batch(guesses), screen=True)
        self._limit_steps(measured)
        if measured.lost.any() and "straying" not in self._metrics:
            self.expect_losses()
            measured = self._sensitivities.run(*self._batch(guesses))
        self._check_effects(measured, wrt, nearby)
        scores = self._scores(guesses, measured)
        if not measured.slopes[:, 0].any() and not any(
            score.worst_excess or score.lost.any() for score in scores
        ):
            raise InputError(
                "cost has no useful gradient: its derivative is zero on every start. Use a cost "
                "that changes smoothly, such as ac.metrics.itse(), or give `guesses`."
            )
        return scores

    def _check_effects(self, measured: Measured, wrt: Sequence[str], nearby: np.ndarray) -> None:
        def idle(slopes: np.ndarray, names: Sequence[str]) -> list[str]:
            return [n for n in names if not slopes[..., self.space.indices("wrt", n)].any()]

        # A layer behind one whose weights are zero has no effect either, but only at first.
        if names := idle(measured.slopes, wrt):
            names = idle(self._sensitivities.run(*self._batch([nearby])).slopes, names)
        if names:
            flat = (
                "The cost has no useful gradient if it is flat, as a peak at time 0 is, or if "
                "the loop starts at rest; otherwise tune another parameter."
            )
            raise InputError(
                f"{', '.join(names)} has no effect on the cost or the limits, on any start. "
                + (flat if len(names) == len(wrt) else "Leave it out of wrt.")
            )

    def score(self, points: Sequence[np.ndarray]) -> list[Score]:
        return self._scores(points, self._sensitivities.run(*self._batch(points)))

    def allows(self, point: np.ndarray) -> bool:
        """Whether the loop's own checks accept these values."""
        try:
            self._plan.loop.with_parameters(self.space.parameters(point))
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
        steepness = ~ended[:, None] / (np.hypot(1, over) * units)
        return Score(
            point,
            mean(0, kept[self.goal.worst(values[kept, 0])]),
            Sloped(np.arcsinh(over), slopes[:, limits] * steepness[..., None]),
            mean(-1, np.arange(len(lost))) if "straying" in self._metrics else None,
            lost,
            float(np.mean(measured.outcome == Outcome.CONVERGED)),
            measured.why_lost() if lost.any() else "",
        )
