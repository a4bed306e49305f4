"""The search from one guess: win back any lost starts, then lower the cost within the limits."""

import abc
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

import numpy as np

from ._evolution import Generations, generations
from ._problem import Problem, Score, Sloped

# What is being minimised. It is infinite for a point that must not be accepted.
Merit = Callable[[Score], Sloped]
Trials = Generator[np.ndarray, Score, Any]
Step = Generator[np.ndarray, Score, Score | None]

# A descent has converged when its last few steps together change the merit by less than this.
_STILL = 1e-5
# Recovery ends after this many steps that win back no more starts, or trials that win back none.
_RECOVERY_PATIENCE, _RECOVERY_TRIALS = 20, 20
# The merit is the cost's logarithm down to this share of its value at the start of a stage. So
# the huge cost of a barely stable loop is tamed, and a cost of zero or less is still allowed.
_LINEAR_BELOW = 1e-2
# Nor is it logarithmic below this share of the first cost, where a cost is as good as zero.
_NEGLIGIBLE = 1e-10

_FIRST_REGION_STEPS = 30
# On a plateau, or with starts still lost, evolution begins again with a wider spread.
_WIDENINGS = (1, 3, 9)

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


class Searching(abc.ABC):
    """**Attributes:** `here`, the point last accepted; `best`, the best one seen; `trials`, the
    points that it wants scored next, of which there are none once it has ended.
    """

    trials: list[np.ndarray]

    def __init__(self, problem: Problem, first: Score) -> None:
        self._problem = problem
        self.here = self.best = self._checked(first)

    def rank(self, score: Score) -> tuple[float, ...]:
        """Lower is better: no cost makes up for a broken limit, and nothing for a lost start."""
        if score.lost.all():
            return score.lost.sum(), _straying(score).value, 0, np.inf
        share = score.converged if self._problem.goal.is_region else 0
        return score.lost.sum(), score.worst_excess, -share, score.cost.value

    def _checked(self, score: Score) -> Score:
        """A point that the loop's own checks refuse is worse than any other."""
        if self._problem.allows(score.values):
            return score
        everything = np.ones_like(score.lost)
        return score._replace(cost=_never(score), straying=_never(score), lost=everything)

    def tell(self, scores: Sequence[Score]) -> None:
        scores = [self._checked(score) for score in scores]
        self.best = min([self.best, *scores], key=self.rank)
        self.trials = self._next(scores)

    @abc.abstractmethod
    def _next(self, scores: Sequence[Score]) -> list[np.ndarray]: ...


class Evolution(Searching):
    """Needs no gradient. Each generation is one batch of runs."""

    def __init__(self, problem: Problem, first: Score, random: np.random.Generator) -> None:
        super().__init__(problem, first)
        self._generations = self._run(random)
        self.trials = next(self._generations)

    def _run(self, random: np.random.Generator) -> Generations:
        for widening in _WIDENINGS:
            count = yield from generations(self._problem.space, self.best.point, random, widening)
            if count > 1 and not self.best.lost.any():
                break
        return count

    def _key(self, score: Score) -> tuple[float, ...]:
        """Among points that lose starts, those that stray least are nearest to winning them."""
        if score.lost.any() and score.straying is not None:
            return 1, score.straying.value, 0, 0
        return self.rank(score)

    def _next(self, scores: Sequence[Score]) -> list[np.ndarray]:
        self.here = self.best
        try:
            return self._generations.send([self._key(score) for score in scores])
        except StopIteration:
            return []


class Descent(Searching):
    """Follows the gradient, one trial at a time. Unless `patient`, it soon gives up on winning
    back a first start.
    """

    def __init__(self, problem: Problem, first: Score, stepper: Stepper, *, patient: bool) -> None:
        super().__init__(problem, first)
        self._patient = patient
        self._stepper, self._trials, self._told = stepper, self._run(), 0
        self.trials = self._next([None])

    def _next(self, scores: Sequence[Any]) -> list[np.ndarray]:
        self._told += 1
        try:
            return [self._trials.send(*scores)]
        except StopIteration:
            return []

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
            if self.best.lost.all():
                return not self._patient and self._told > _RECOVERY_TRIALS
            return stuck or self._problem.has_recovered(self.best)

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
        slope = slope / np.hypot(unit, cost) + penalty * over @ score.excess.slope
        # A start that is won back adds to the mean, but is progress whatever it costs.
        return Sloped(value + 1e3 * score.lost.sum(), slope)


def _straying(score: Score) -> Sloped:
    return score.straying or _never(score)


def _never(score: Score) -> Sloped:
    return Sloped(np.inf, np.zeros_like(score.point))
