"""The search from one guess: win back any lost starts, then lower the cost within the limits."""

import functools
from collections.abc import Callable, Generator
from typing import Any, Protocol

import numpy as np

from ._problem import Problem, Score, Sloped

# What is being minimised. It is infinite for a point that must not be accepted.
Merit = Callable[[Score], Sloped]
Trials = Generator[np.ndarray, Score, Any]
Step = Generator[np.ndarray, Score, Score | None]

# A descent has converged when its last few steps together change the merit by less than this.
_STILL = 1e-5
# Once some starts finish, recovery ends after this many steps that win back no more.
_RECOVERY_PATIENCE = 20
# The merit is the cost's logarithm down to this share of its value at the start of a stage. So
# the huge cost of a barely stable loop is tamed, and a cost of zero or less is still allowed.
_LINEAR_BELOW = 1e-2
# Nor is it logarithmic below this share of the first cost, where a cost is as good as zero.
_NEGLIGIBLE = 1e-10

_FIRST_REGION_STEPS = 30

# Limits are aimed at from this far inside, so that the points on the way in meet them.
_MARGIN = 1e-3
_STEPS_BETWEEN_MULTIPLIERS = 12
_FIRST_PENALTY, _PENALTY_GROWTH, _LAST_PENALTY = 10.0, 5.0, 1e8


class Stepper(Protocol):
    @property
    def patience(self) -> int:
        """How many steps must get nowhere before the descent counts as converged."""

    def restart(self) -> None:
        """The merit has changed."""

    def step(self, here: Score, merit: Merit) -> Step:
        """Returns the point that was accepted, or None if there is no way down."""


class Search:
    """**Attributes:** `here`, the point last accepted; `best`, the best one seen; `trial`, the
    point that it wants scored next, or None once it has ended.
    """

    def __init__(self, problem: Problem, first: Score, stepper: Stepper) -> None:
        self._problem, self._stepper = problem, stepper
        self.here = self.best = self._checked(first)
        self._trials = self._run()
        self.trial = next(self._trials, None)

    def rank(self, score: Score) -> tuple[float, ...]:
        """Lower is better: no cost makes up for a broken limit, and nothing for a lost start."""
        share = score.converged if self._problem.goal.is_region else 0
        return score.lost.sum(), score.worst_excess, -share, score.cost.value

    def _checked(self, score: Score) -> Score:
        """A point that the loop's own checks refuse is worse than any other."""
        if self._problem.allows(score.point):
            return score
        everything = np.ones_like(score.lost)
        return score._replace(cost=_never(score), straying=_never(score), lost=everything)

    def tell(self, score: Score) -> None:
        score = self._checked(score)
        if self.rank(score) < self.rank(self.best):
            self.best = score
        try:
            self.trial = self._trials.send(score)
        except StopIteration:
            self.trial = None

    def _run(self) -> Trials:
        if self.here.lost.any():
            yield from self._recover()
        elif self._problem.goal.is_region:
            # The cost hardly sees a start that is far from converging, so draw those in first.
            yield from self._descend(_straying, lambda steps: steps >= _FIRST_REGION_STEPS)
        if not self.here.lost.all():
            yield from self._improve()

    def _descend(self, merit: Merit, enough: Callable[[int], bool]) -> Trials:
        """Step until `enough(steps)`. Returns whether it converged first."""
        self._stepper.restart()
        values = [merit(self.here).value]
        while not enough(len(values) - 1):
            found = yield from self._stepper.step(self.here, merit)
            if found is None:
                return True
            self.here = found
            values.append(merit(found).value)
            recent = values[-self._stepper.patience - 1 :]
            if len(recent) > self._stepper.patience and np.ptp(recent) < _STILL:
                return True
        return False

    def _recover(self) -> Trials:
        losses: list[int] = []

        def enough(steps: int) -> bool:
            losses.append(self.best.lost.sum())
            stuck = steps >= _RECOVERY_PATIENCE and losses[-1] == losses[-_RECOVERY_PATIENCE]
            return not losses[-1] or (stuck and not self.best.lost.all())

        yield from self._descend(_straying, enough)
        self.here = self.best

    def _improve(self) -> Trials:
        """The augmented Lagrangian method, with a multiplier for each limit on each start."""
        multipliers, penalty = np.zeros_like(self.here.excess.value), _FIRST_PENALTY
        limited, last_miss = bool(multipliers.size), np.inf
        least = _NEGLIGIBLE * abs(self.here.cost.value)
        while penalty <= _LAST_PENALTY:
            cost, slope = self.here.cost
            # A cost that is zero and flat has nothing to say until it has moved.
            unit = max(_LINEAR_BELOW * abs(cost), least) or float(np.linalg.norm(slope)) or np.inf
            merit = functools.partial(self._merit, unit, multipliers / penalty, penalty)
            converged = yield from self._descend(
                merit, lambda steps: limited and steps >= _STEPS_BETWEEN_MULTIPLIERS
            )
            updated = np.maximum(multipliers + penalty * (self.here.excess.value + _MARGIN), 0)
            miss = np.abs(updated - multipliers).max(initial=0) / penalty
            rescale = unit > least > 0 and abs(self.here.cost.value) < unit
            if converged and miss < _MARGIN / 2 and not rescale:
                return
            if self.here.worst_excess > 0 and miss > last_miss / 4:
                penalty *= _PENALTY_GROWTH
            elif converged and miss >= last_miss and not rescale:
                return
            multipliers, last_miss = updated, miss

    def _merit(self, unit: float, shifts: np.ndarray, penalty: float, score: Score) -> Sloped:
        if (score.lost & ~self.here.lost).any():
            return _never(score)
        cost, slope = score.cost
        over = np.maximum(score.excess.value + _MARGIN + shifts, 0)
        value = np.arcsinh(cost / unit) + penalty / 2 * np.sum(over**2)
        slope = slope / np.hypot(unit, cost) + penalty * np.tensordot(over, score.excess.slope)
        # A start that is won back adds to the mean, but is progress whatever it costs.
        return Sloped(value + 1e3 * score.lost.sum(), slope)


def _straying(score: Score) -> Sloped:
    return score.straying or _never(score)


def _never(score: Score) -> Sloped:
    return Sloped(np.inf, np.zeros_like(score.point))
