"""A loop's equations as terms, with the part that each variable plays in a proof."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from ...compiler.targets.intervals import Tape, Term, Terms, derivative, rounded, substituted

Ranges = dict[int, tuple[float, float]]
_INFLATIONS = 12


class Rest(NamedTuple):
    """Where the loop rests. `unknown` encloses each state's value there that is no exact float, by
    the variable that stands for it. `rates` are in the distances from there.
    """

    place: dict[int, Term]
    unknown: Ranges
    rates: list[Term]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The variables are the states, then the uncertain parameters, then any disturbances.

    **Attributes:** `plant_states`, how many of the states are the plant's; `rates`; `guard`,
    undefined wherever a rate is; `limits`; `starts`, of each state, given the plant's; `resting`,
    the states that are to come to rest, near `centre`; `weights`, those that need only stay in a
    box. The other states never leave their start. `ranges` are those that the user gave.

    For a function of the weights too, those are `free` instead: the last of `resting`, which are
    measured from their `ideal` values but need not reach them.
    """

    names: tuple[str, ...]
    plant_states: int
    rates: list[Term]
    guard: Term
    limits: list[Term]
    starts: list[Term]
    resting: list[int]
    weights: list[int]
    centre: list[float]
    ranges: Ranges
    disturbances: list[int]
    free: list[int] = dataclasses.field(default_factory=list)
    ideal: list[Term] = dataclasses.field(default_factory=list)

    @property
    def settling(self) -> int:
        """How many of `resting` are to converge."""
        return len(self.resting) - len(self.free)

    def with_ideal(self, ideal: list[Term]) -> Self:
        centre = np.array(self.centre)
        centre[self.free] = Tape(ideal, self.variables(range(len(centre)))).at(centre[None])[:, 0]
        return dataclasses.replace(self, ideal=ideal, centre=centre.tolist())

    @property
    def terms(self) -> Terms:
        return self.guard.terms

    @property
    def uncertain(self) -> Ranges:
        """The ranges of the parameters and the disturbances."""
        return {k: self.ranges[k] for k in range(len(self.rates), len(self.names))}

    @property
    def box(self) -> np.ndarray:
        """The lower and the upper corner of the plant's starts."""
        return np.array([self.ranges[k] for k in range(self.plant_states)]).T

    def variables(self, positions: Any) -> list[Term]:
        return list(map(self.terms.variable, positions))

    @functools.cached_property
    def rest(self) -> Rest | None:
        """None if the loop cannot be shown to rest near `centre`."""
        if self.disturbances or self.free:  # these arguments need no equilibrium
            return self._rest_with({})
        own = [k for k in self.resting if k >= self.plant_states]
        for unknown in ([], [k for k in own if self.centre[k]], own, self.resting):
            if (found := self._solved(unknown)) is not None:
                return found
        # On a switch, the rates take every value between those on its two sides.
        variables = self.variables(range(len(self.names)))
        low, high = Tape(self.rates, variables)(*[np.array([self.centre])] * 2)
        if self.weights or not ((low <= 0) & (high >= 0)).all():
            return None
        return self._rest_with({})

    def _rest_with(self, unknown: Ranges) -> Rest:
        place = {k: self.terms.number(self.centre[k]) for k in self.resting}
        place |= {k - len(self.names): self.terms.variable(k) for k in unknown}
        place |= dict(zip(self.free, self.ideal, strict=True))
        return Rest(place, unknown, self.offset(self.rates, place))

    def offset(self, roots: Sequence[Term], place: dict[int, Any]) -> list[Term]:
        """`roots`, with each resting state's variable standing for its distance from `place`."""
        variables = zip(self.resting, self.variables(self.resting), strict=True)
        return substituted(roots, {x: x + place[k] for k, x in variables})

    def _solved(self, unknown: list[int]) -> Rest | None:
        """The rest, if it is at `centre` but for the states in `unknown`."""
        stand_ins = [k + len(self.names) for k in unknown]
        rest = self._rest_with(dict.fromkeys(stand_ins, (0.0, 0.0)))
        there = substituted(
            rest.rates, dict.fromkeys(self.variables(self.resting), self.terms.zero)
        )
        equations = [rate for rate in there if not rate.is_zero]
        if len(equations) != len(unknown) or any(e.depends_on(self.weights) for e in equations):
            return None
        if not unknown:
            return rest
        box = _root_enclosure(
            equations, stand_ins, [self.centre[k] for k in unknown], self.uncertain
        )
        if box is None:
            return None
        # This changes nothing at the true root, which is among the values that a proof covers.
        rates = [rate - residue for rate, residue in zip(rest.rates, there, strict=True)]
        return rest._replace(unknown=box, rates=rates)

    def rest_range(self, state: int) -> tuple[float, float]:
        assert self.rest is not None
        if state in self.free and not (ideal := self.rest.place[state]).is_zero:
            ends = np.reshape(list(self.uncertain.values()), (-1, 2)).T[:, None]
            low, high = Tape([ideal], self.variables(self.uncertain))(*ends)
            return low.item(), high.item()
        return self.rest.unknown.get(state + len(self.names), (self.centre[state],) * 2)

    def reach(self) -> Ranges:
        """How far each resting state that has a range can be from rest, and stay within it."""
        reach = {}
        for k in (k for k in self.resting if k in self.ranges):
            pairs = zip(self.ranges[k], self.rest_range(k), (math.inf, -math.inf), strict=True)
            low, high = (rounded(Fraction(a) - Fraction(b), side) for a, b, side in pairs)
            reach[k] = low, high
        return reach

    def written(self) -> dict[str, Any]:
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        record["guard"], record["ranges"] = [self.guard], sorted(self.ranges.items())
        return record | {key: self.terms.written(record[key]) for key in _FORMULAS}

    @classmethod
    def parsed(cls, record: dict[str, Any]) -> Self:
        terms = Terms()
        fields: dict[str, Any] = record | {key: terms.parsed(record[key]) for key in _FORMULAS}
        fields["ranges"] = {k: tuple(ends) for k, ends in record["ranges"]}
        fields |= {"names": tuple(record["names"]), "guard": fields["guard"][0]}
        return cls(**fields)


_FORMULAS = ("rates", "guard", "limits", "starts", "ideal")


def _root_enclosure(
    equations: list[Term], unknowns: list[int], guess: list[float], others: Ranges
) -> Ranges | None:
    """A box with a root in it for every value of `others`, by Krawczyk's test: one that a
    simplified Newton step maps into itself.
    """
    terms, count = equations[0].terms, len(unknowns)
    variables = list(map(terms.variable, [*unknowns, *others]))
    ends = np.reshape(list(others.values()), (-1, 2)).T
    jacobian = [[derivative(equation, k) for equation in equations] for k in unknowns]
    middle = np.concatenate([guess, ends.mean(axis=0)])[None]
    matrix = Tape([e for column in jacobian for e in column], variables).at(middle)
    try:
        inverse = np.linalg.inv(matrix.reshape(count, count).T)
    except np.linalg.LinAlgError:
        return None
    if not np.isfinite(inverse).all():
        return None
    there = substituted(equations, dict(zip(variables, map(terms.number, guess), strict=False)))
    steps = [x - value for x, value in zip(variables, guess, strict=False)]
    images = []
    for k, row in enumerate(inverse):
        residues = [int(j == k) - terms.dot(row, column) for j, column in enumerate(jacobian)]
        images.append(terms.dot(residues, steps) - terms.dot(row, there) + guess[k])
    tape = Tape([*images, terms.total(e.apply("defined") for e in equations)], variables)
    low, high = np.array([guess, guess])
    for _ in range(_INFLATIONS):
        corners = (np.concatenate(pair)[None] for pair in zip((low, high), ends, strict=True))
        lower, upper = (each[:, 0] for each in tape(*corners))
        if np.isnan(lower).any():
            break
        if (lower[:-1] >= low).all() and (upper[:-1] <= high).all():
            return {
                k: (float(a), float(b)) for k, a, b in zip(unknowns, lower, upper, strict=False)
            }
        low, high = np.minimum(lower[:-1], guess), np.maximum(upper[:-1], guess)
        low, high = low - (high - low) / 4, high + (high - low) / 4
    return None
