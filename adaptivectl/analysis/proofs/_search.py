"""Branch and bound for the lowest level of a function at which a condition fails."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.targets.intervals import Expansion, Tape, Term, derivative, mean_value

# How near to a failure a level is brought: at first, and once that has taken this many boxes.
_FINE, _COARSE, _PATIENCE = 1e-8, 1e-3, 2_000_000
# A level is lowered by this share, so that a search with other boxes can confirm it.
_ROOM = 1e-9
# A level this far below the one that was tried is taken for none.
NEGLIGIBLE = 1e-18
_NARROWEST = 2.0**-46
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 256, 2**16
_MOST_NUMBERS_HELD = 40_000_000
_LEAST_PRIORITY = 1 / 16


@dataclasses.dataclass
class Budget:
    """The time that is left, and the threads to spend it on. `boxes` counts those examined."""

    seconds: float
    threads: int = 1
    progress: Callable[[int, int], None] | None = None
    boxes: int = 0
    interrupted: bool = False
    whole: "Budget | None" = None
    began: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def left(self) -> float:
        if self.whole is not None and self.whole.left <= 0:
            return 0.0
        spent = time.monotonic() - self.began
        if self.progress is not None:
            self.progress(min(int(spent), math.ceil(self.seconds) - 1), math.ceil(self.seconds))
        return 0.0 if self.interrupted else self.seconds - spent

    def share(self, fraction: float) -> "Budget":
        return Budget(fraction * self.left, self.threads, whole=self)

    def record(self, boxes: int = 0, *, interrupted: bool = False) -> None:
        self.boxes += boxes
        self.interrupted |= interrupted
        if self.whole is not None:
            self.whole.record(boxes, interrupted=interrupted)


@dataclasses.dataclass
class Question:
    """Up to which level of `function` is `condition` below zero, in the boxes `low` to `high`?

    **Attributes:** `guard`, undefined wherever the model is; `excuse`, below zero where nothing
    is asked; `definite`, below zero only where the condition holds at every point but the origin
    of the first `moving` variables; `sensitive`, the terms that splitting should tighten;
    `strict`, false if a condition of zero holds too; `second_formula` for the condition;
    `remainder`, the condition less its quadratic part; `unsplit`, how many of the last variables
    have ranges that are mere rounding.
    """

    function: Term
    condition: Term
    variables: Sequence[Term]
    low: np.ndarray
    high: np.ndarray
    moving: int
    guard: Term | None = None
    excuse: Term | None = None
    definite: Term | None = None
    sensitive: Sequence[Term] = ()
    strict: bool = True
    second_formula: Term | None = None
    remainder: Term | None = None
    unsplit: int = 0


class Finding(NamedTuple):
    """The condition holds wherever the function is at most `level`. It fails at `point`, if one
    was found. `cause` is what stopped the level: "cap", "failure", "undecided" or "time".
    """

    level: float
    point: np.ndarray | None
    cause: str


class _Judge:
    """Bounds each box, and looks for a failure at its middle."""

    def __init__(self, question: Question, negligible: float, threads: int) -> None:
        self._question, self._negligible, variables = question, negligible, question.variables
        terms = question.function.terms
        guard = question.guard or terms.zero
        function = Expansion.of(question.function, variables)
        condition = Expansion.of(question.condition + guard, variables)
        bound = level = question.function.apply("both", function.enclosure(variables))
        # Where the condition fails, function - m * condition is no higher than the function for
        # any m >= 0. The best m cancels one of its slopes, and makes the bound of second order.
        for rise, rate in zip(
            function.gradient[: question.moving], condition.gradient, strict=False
        ):
            if not (rise.is_zero or rate.is_zero):
                multiplier = (rise.apply("middle") / rate.apply("middle")).apply("max", 0)
                lower = function.minus(multiplier.apply("middle"), condition).enclosure(variables)
                bound = bound.apply("both", (lower + guard).apply("max", level))
        worst = (question.condition + guard).apply("both", condition.enclosure(variables))
        if question.second_formula is not None:
            worst = worst.apply("both", question.second_formula)
        excuse = question.excuse or terms.one
        outputs = [bound, worst, mean_value(excuse, variables), (question.definite or 1) + guard]
        outputs += [function.middle, condition.middle, Expansion.of(excuse, variables).middle]
        self._tape = Tape([*outputs, level], variables, threads)

    def __call__(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each box: a level below which nothing in it fails; the level of its middle, if that
        does fail; and whether it is too low, or too blurred by rounding, to be worth splitting.
        Every comparison is false of NaN, which stands for the unknown.
        """
        lower, upper = self._tape(low, high)
        bound, _, _, _, level_low, rate, excused, lowest = lower
        _, worst, excuse, definite, level, _, _, highest = upper
        strict, moving = self._question.strict, self._question.moving
        holds = (worst < 0 if strict else worst <= 0) | (excuse < 0) | (definite < 0)
        fails = ~(rate < 0 if strict else rate <= 0) & ~(excused < 0) & ~np.isnan(level)
        if self._question.definite is not None:
            fails &= (low[:, :moving] != -high[:, :moving]).any(axis=1)
        bounds = np.where(holds, np.inf, np.fmax(bound, -np.inf))
        hopeless = (highest - lowest < 4 * (level - level_low)) | (
            np.maximum(-lowest, highest) <= self._negligible
        )
        return bounds, np.where(fails, level, np.inf), hopeless


class _Splitter:
    """Chooses the side of each box to halve."""

    def __init__(self, question: Question, threads: int) -> None:
        low, high = question.low.min(axis=0), question.high.max(axis=0)
        self._widths, self._moving = np.where(high > low, high - low, np.inf), question.moving
        self._narrowest = _NARROWEST * np.maximum(-low, high)
        self._priorities = self._looseness(question, low, high)
        self._priorities[len(low) - question.unsplit :] = 0
        self._bends = None
        if question.remainder is not None and self._moving > 2:
            slopes = [derivative(question.remainder, x.value) for x in question.variables]
            self._bends = Tape(slopes[: self._moving], question.variables, threads)

    def _looseness(self, question: Question, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """How much each side's width loosens the enclosures, at some sample points."""
        sides, widths = len(low), high - low
        places = low + widths * np.random.default_rng(0).uniform(0.2, 0.8, (32, 1, sides))
        steps = np.vstack([np.diag(widths) / 8, np.zeros(sides)])
        boxes = [(places + sign * steps).reshape(-1, sides) for sign in (-1, 1)]
        plain = question.function if question.condition.is_number else question.condition
        lower, upper = Tape(question.sensitive or [plain], question.variables)(*boxes)
        spread = np.nan_to_num(upper - lower).sum(axis=0).reshape(-1, sides + 1).mean(axis=0)
        spread = np.maximum(spread[:-1] - 2 * spread[-1], 0)  # the last is rounding alone
        measured = [question.function.needs & x.needs > 0 for x in question.variables]
        # A side that seems not to matter is still split in the end.
        least = np.where(measured, _LEAST_PRIORITY, _LEAST_PRIORITY**4)
        return np.asarray(np.maximum(spread / (spread.max() or 1), least))

    def __call__(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """-1 for a box that is too narrow to split."""
        moving = slice(self._moving)
        priorities = np.tile(self._priorities, (len(low), 1))
        if self._bends is not None:
            # The quadratic part is bounded well at any width, so only the rest calls for a split.
            bends = abs(np.nan_to_num(self._bends.at(np.where(-low > high, low, high)).T))
            bends *= self._widths[moving]
            bends /= np.maximum(bends.max(axis=1, keepdims=True), np.finfo(float).tiny)
            loose = self._priorities[moving]
            priorities[:, moving] = np.maximum(bends * loose.max(), loose / 4)
        claims = np.where(high - low > self._narrowest, (high - low) / self._widths * priorities, 0)
        return np.where(claims.any(axis=1), claims.argmax(axis=1), -1)


class _Search:
    """Splits the boxes with the lowest bounds first, so that it can stop at any time."""

    def __init__(
        self, question: Question, cap: float, budget: Budget, exact: bool, least: float
    ) -> None:
        negligible = NEGLIGIBLE * cap if 0 < cap < math.inf else 0
        self._judge, self._budget, self._exact = (
            _Judge(question, negligible, budget.threads),
            budget,
            exact,
        )
        self._question, self._sides = question, _Splitter(question, budget.threads)
        self._cap, self._least, self._examined = cap, least, 0
        # The lowest failure, and the lowest bound of any box that was put aside.
        self._failure, self._aside, self._stuck = math.inf, math.inf, math.inf
        self._point: np.ndarray | None = None
        self._boxes, self._bounds = np.zeros((0, 2, len(question.variables))), np.zeros(0)
        self._add(np.stack([question.low, question.high], axis=1), -math.inf)

    def _add(self, boxes: np.ndarray, inherited: np.ndarray | float) -> None:
        bounds, failures, hopeless = self._judge(boxes[:, 0], boxes[:, 1])
        bounds = np.maximum(bounds, inherited)
        self._examined += len(boxes)
        self._budget.record(len(boxes))
        if len(boxes) and failures.min() < self._failure:
            self._failure, self._point = failures.min(), boxes[failures.argmin()].mean(axis=0)
            self._look_inwards(self._point)
        self._stuck = bounds[hopeless].min(initial=self._stuck)
        kept = bounds <= self._cap
        self._boxes = np.concatenate([self._boxes, boxes[kept]])
        self._bounds = np.concatenate([self._bounds, bounds[kept]])

    def _look_inwards(self, point: np.ndarray) -> None:
        """A failure often reaches right to the origin, and then nothing can be proved."""
        if self._question.definite is not None:
            points = np.tile(point, (32, 1))
            points[:, : self._question.moving] *= 0.5 ** np.arange(0, 64, 2)[:, None]
            failures = self._judge(points, points)[1]
            if failures.min() <= self._least:
                self._failure = failures.min()

    def _taken(self) -> tuple[np.ndarray, np.ndarray]:
        """The boxes to split next. Those that are too high to matter are put aside."""
        ceiling = min(self._failure, self._stuck)
        if ceiling <= self._cap:
            ceiling -= abs(ceiling) * (_FINE if self._examined < _PATIENCE else _COARSE)
            ceiling = -math.inf if self._exact else ceiling
        if self._boxes.size > _MOST_NUMBERS_HELD:
            ceiling = self._stuck = min(ceiling, float(np.median(self._bounds)))
        wanted = self._bounds < ceiling
        self._aside = self._bounds[~wanted].min(initial=self._aside)
        places = np.flatnonzero(wanted)
        count = min(max(len(places) // 4, _FEWEST_AT_ONCE), max(_MOST_AT_ONCE, len(places) // 16))
        if count < len(places):
            places = places[np.argpartition(self._bounds[places], count)]
        taken = self._boxes[places[:count]], self._bounds[places[:count]]
        self._boxes, self._bounds = self._boxes[places[count:]], self._bounds[places[count:]]
        return taken

    def _split(self, boxes: np.ndarray, bounds: np.ndarray) -> None:
        side = self._sides(boxes[:, 0], boxes[:, 1])
        stuck = side < 0
        self._stuck = bounds[stuck].min(initial=self._stuck)
        boxes, bounds, side = boxes[~stuck], bounds[~stuck], side[~stuck]
        rows, halves = np.arange(len(boxes)), np.stack([boxes, boxes])
        middles = (boxes[rows, 0, side] + boxes[rows, 1, side]) / 2
        halves[0, rows, 1, side] = halves[1, rows, 0, side] = middles
        self._add(halves.reshape(-1, *boxes.shape[1:]), np.tile(bounds, 2))

    def _finding(self, cause: str) -> Finding:
        lowest = float(self._bounds.min(initial=min(self._aside, self._stuck)))
        if lowest > self._cap:
            return Finding(self._cap, None, "cap")
        level = math.nextafter(lowest - abs(lowest) * _ROOM, -math.inf)
        return Finding(level, self._point if self._failure <= self._cap else None, cause)

    def _is_open(self) -> bool:
        return len(self._bounds) > 0 and min(self._failure, self._stuck) > self._least

    def run(self) -> Finding:
        found = self._finding("time")
        try:
            while self._is_open() and self._budget.left > 0:
                self._split(*self._taken())
                found = self._finding("time")
        except KeyboardInterrupt:  # boxes may have been lost, so the last finding stands
            self._budget.record(interrupted=True)
            return found
        if self._is_open():
            return found
        explained = self._failure <= self._stuck + _COARSE * abs(self._stuck)
        return self._finding("failure" if explained else "undecided")


def search(
    question: Question, cap: float, budget: Budget, *, exact: bool = False, least: float = -math.inf
) -> Finding:
    """The highest level up to `cap` that can be proved in time. With `exact`, only `cap` itself is
    of interest. The search gives up once the level is known to be `least` or less.
    """
    return _Search(question, cap, budget, exact, least).run()
