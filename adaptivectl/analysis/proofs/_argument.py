"""One Lyapunov argument, and the conditions that make it a proof.

Whatever is guessed elsewhere, a set counts as proved only by passing through `established`.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from ...compiler.targets.intervals import Term, Terms, ordered, rounded, substituted
from ._frame import Frame
from ._model import Model, Ranges
from ._search import NEGLIGIBLE, Budget, Finding, Question, search

# The thickness of the layer outside each face of the weights' box, as a share of its width.
_LAYER = 1e-9
_MOST_CASES_SPLIT = 3


class Drift(NamedTuple):
    """A weight travels towards `side`, -1 or 1, by at most `gain` times the function's value at
    the start or, with a `balance`, its square root. That suits a rate of first order.
    """

    weight: int
    side: int
    gain: float
    balance: float | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Argument:
    """The set on which `function`, of the distances from rest, is at most `level`.

    **Attributes:** `reach`, the box that the set is in; `weights`, a box for them, each face of
    which has a `Drift` or else must hold them in; `on_rays`, see `Frame.question_on_rays`;
    `leads_to`, a proved argument, within whose set nothing is asked; `core`, under a disturbance
    the level that runs end up below, sought up to `split`.
    """

    function: Term
    level: float
    reach: Ranges = dataclasses.field(default_factory=dict)
    weights: Ranges = dataclasses.field(default_factory=dict)
    drifts: tuple[Drift, ...] = ()
    on_rays: bool = False
    leads_to: "Argument | None" = None
    split: float = 0.0
    core: float = 0.0

    @property
    def chain(self) -> list["Argument"]:
        """Those that it rests on, and then itself."""
        return [*(self.leads_to.chain if self.leads_to else ()), self]

    def frame(self, model: Model) -> Frame:
        widened = {k: (_layer(ends, -1)[0], _layer(ends, 1)[1]) for k, ends in self.weights.items()}
        return Frame(model, self.function, self.reach, widened)

    def written(self) -> dict[str, Any]:
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        record |= {key: sorted(record[key].items()) for key in ("reach", "weights")}
        function = self.function.terms.written([self.function])
        return record | {
            "function": function,
            "leads_to": self.leads_to and self.leads_to.written(),
        }

    @classmethod
    def parsed(cls, record: dict[str, Any], terms: Terms) -> Self:
        fields: dict[str, Any] = record | {
            key: {k: tuple(v) for k, v in record[key]} for key in ("reach", "weights")
        }
        fields["drifts"] = tuple(Drift(*drift) for drift in record["drifts"])
        fields["leads_to"] = record["leads_to"] and cls.parsed(record["leads_to"], terms)
        (fields["function"],) = terms.parsed(record["function"])
        return cls(**fields)


def weight_ranges(model: Model, argument: Argument) -> Ranges:
    """Where the weights stay."""
    if not model.free or not argument.level > 0:
        return argument.weights
    frame = argument.frame(model)
    if frame.squares is None:
        return {k: model.ranges[k] for k in model.free}
    ranges = {}
    for k in model.free:
        (low, high), size = model.rest_range(k), frame.furthest(k, argument.level)
        ranges[k] = math.nextafter(low - size, -math.inf), math.nextafter(high + size, math.inf)
    return ranges


class Obstacle(NamedTuple):
    """Why the level is no higher: which `condition`, a `Finding`'s `cause`, and where it fails."""

    condition: str = "box"
    cause: str = "cap"
    point: np.ndarray | None = None


def _layer(ends: tuple[float, float], side: int) -> tuple[float, float]:
    face = ends[side > 0]
    step = side * max(_LAYER * (ends[1] - ends[0]), 4 * math.ulp(face))
    return (face + step, face + 2 * step) if side > 0 else (face + 2 * step, face + step)


def _worst_case(root: Term) -> Term:
    """`root`, as the largest of its values with each outermost switch set one way or the other.
    A projection's rate has a plain sign in each such case, but not across them.
    """
    tests = [term for term in ordered([root]) if term.op == "below" and term.needs][
        -_MOST_CASES_SPLIT:
    ]
    cases = []
    for choices in itertools.product((0, 1), repeat=len(tests)):
        values: dict[Term, Term] = {}
        for test, is_below in zip(tests, choices, strict=True):
            factor, tested = test.args[0].factors()
            values[test] = root.terms.number(is_below)
            values[tested] = tested.apply("min" if is_below == (factor > 0) else "max", 0)
        cases += substituted([root], values)
    for case in cases[1:]:
        cases[0] = cases[0].apply("max", case)
    return cases[0]


def _holding(frame: Frame, argument: Argument, face: tuple[int, int], level: float) -> Question:
    """No solution can cross a layer in which the rate never points outwards."""
    weight, side = face
    question = frame.question(_worst_case(side * frame.rates[weight]), level)
    column = frame.variables.index(frame.terms.variable(weight))
    question.low[:, column], question.high[:, column] = _layer(argument.weights[weight], side)
    return dataclasses.replace(question, strict=False)


def _travel(frame: Frame, drift: Drift) -> Term:
    """Where this is negative, the weight's rate is within `gain` times the rate of fall of the
    function, or of its root: 2 sqrt(V) |w'| is at most V / balance + balance w'^2.
    """
    rate = frame.rates[drift.weight]
    if drift.balance is None:
        return drift.side * rate + drift.gain * frame.change
    return (
        frame.function / drift.balance + drift.balance * (rate * rate) + drift.gain * frame.change
    )


def _affordable(model: Model, argument: Argument) -> float:
    """The highest level from which the weights, at their own start, cannot drift out of the box."""
    if not all(low <= model.centre[k] <= high for k, (low, high) in argument.weights.items()):
        return 0.0
    levels = [argument.level]
    for weight, side, gain, balance in argument.drifts:
        if not (gain > 0 and (balance is None or balance > 0)):
            return 0.0
        room = Fraction(argument.weights[weight][side > 0]) - Fraction(model.centre[weight])
        level = abs(room / Fraction(gain)) ** (1 if balance is None else 2)
        levels.append(rounded(level, -math.inf) if level < argument.level else math.inf)
    return min(levels)


def _conditions(frame: Frame, argument: Argument) -> Iterator[tuple[str, Any]]:
    """The name of each, and the question that settles it up to a level."""
    model = frame.model
    assert model.rest is not None
    for limit in frame.moved(model.offset(model.limits, model.rest.place)):
        yield "limits", lambda level, limit=limit: frame.question(-limit, level)
    if model.disturbances:
        yield (
            "decrease",
            lambda level: frame.question(frame.change, level, frame.function - argument.split),
        )
    elif (inner := argument.leads_to) is not None:
        (excuse,) = frame.moved([inner.function - inner.level])
        yield "decrease", lambda level: frame.question(frame.change, level, excuse)
    else:
        ask = frame.question_on_rays if argument.on_rays else frame.question_to_rest
        yield "decrease", lambda level: ask(frame.change, level)
    travels = dict.fromkeys(_travel(frame, drift) for drift in argument.drifts)
    for travel in travels:
        yield "drift", lambda level, travel=travel: frame.question_to_rest(travel, level)
    drifting = {(drift.weight, drift.side) for drift in argument.drifts}
    for face in itertools.product(model.weights, (-1, 1)):
        if face not in drifting:
            yield "holding", lambda level, face=face: _holding(frame, argument, face, level)


def established(
    model: Model, argument: Argument, budget: Budget, *, exact: bool = False
) -> tuple[Argument, Obstacle]:
    """`argument` with the highest level up to its own that is proved in time, which may be zero.
    With `exact`, no time goes into a lower one.
    """
    frame, obstacle = argument.frame(model), Obstacle()
    if frame.squares is None:
        edge = search(frame.edge(), argument.level, budget.share(0.3), exact=exact, least=0)
        level, obstacle = edge.level, Obstacle(cause="time" if edge.cause == "time" else "cap")
    else:
        level = min(argument.level, frame.highest_inside())
    if (affordable := _affordable(model, argument)) < level:
        level, obstacle = affordable, Obstacle("weights")
    core = 0.0
    if model.disturbances and level > 0:
        question = frame.question(frame.change, argument.split, argument.split - frame.function)
        question.function = -frame.function
        found = search(question, -argument.core, budget.share(1 if exact else 0.4), exact=exact)
        core = -found.level
        if core >= min(level, argument.split):
            level, obstacle = 0, _obstacle(frame, "decrease", found)
    conditions, least = list(_conditions(frame, argument)), max(core, NEGLIGIBLE * level, 0)
    for done, (name, ask) in enumerate(conditions):
        if level <= least:
            break
        share = budget.share(1 if exact or done == len(conditions) - 1 else 0.6)
        found = search(ask(level), level, share, exact=exact, least=least)
        if found.level < level:
            level, obstacle = found.level, _obstacle(frame, name, found)
    return dataclasses.replace(argument, level=level if level > least else 0.0, core=core), obstacle


def _obstacle(frame: Frame, name: str, found: Finding) -> Obstacle:
    return Obstacle(name, found.cause, None if found.point is None else frame.located(found.point))
