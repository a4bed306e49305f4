"""What tuning asks of the loop's linear model: its margins, and gains that make it stable."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._errors import InputError, positive_number, unknown
from ...analysis.linear._family import Family
from ...analysis.linear._margins import NO_MARGINS, Margins, growth_of, margins_of
from ...analysis.linear._timing import Model
from ...runs._plan import Plan
from ._evolution import generations
from ._space import Space
from ._units import Sizing

ROWS = {
    "gain": "gain margin",
    "phase": "phase margin",
    "delay": "delay margin",
    "sensitivity": "sensitivity peak",
}
# Each tuned number costs one more linear model for the slope of a margin.
MOST_NUMBERS = 100
_NUDGE = 1e-6
# The excess of a margin that is this far within its limit needs no slope. That of a loop with no
# equilibrium is the second.
_AMPLE, _NO_REST = -1.0, 100.0
# Gains are stable enough once the slowest mode decays at this share of the rate at which one grew.
_DECAY, _MOST_GENERATIONS, _MOST_PLANTS = 0.2, 150, 4


def checked_margins(margins: Any) -> dict[str, float]:
    if not isinstance(margins, Mapping | None):
        raise InputError(f"margins is {margins!r}. Give one such as {{'gain': 2, 'phase': 45}}.")
    checked = {}
    for name, value in (margins or {}).items():
        if name not in ROWS:
            raise unknown("margin", name, ROWS)
        label = f"margins[{name!r}]"
        checked[name] = positive_number(label, value)
        if name in ("gain", "sensitivity") and checked[name] <= 1:
            raise InputError(f"{label} is {value!r}. Give a factor above 1, such as 2 for 6 dB.")
        if name == "phase" and checked[name] >= 180:
            raise InputError(f"{label} is {value!r}. Give degrees, below 180.")
    return checked


def _room(name: str, value: float) -> float:
    """A margin on a scale that falls to zero as the loop loses its stability."""
    return float(np.log(value) if name == "gain" else 1 / value if name == "sensitivity" else value)


class Plants:
    """The linear loops at `t1`, for each set of parameters among the starts of a plan. The tuned
    numbers are at `positions` in its rows.
    """

    def __init__(self, plan: Plan, t1: float, positions: np.ndarray) -> None:
        columns = [c for c in plan.columns if c.kind == "parameter" and c.name != "hardware.seed"]
        kept = np.repeat([c in columns for c in plan.columns], [c.size for c in plan.columns])
        self._family, self._t1 = Family(plan.loop, columns, t1), t1
        self._rows = np.unique(plan.rows(0, plan.count)[:, kept], axis=0)
        self._positions = np.cumsum(kept)[positions] - 1
        self._inputs = len(plan.loop.plant.input_names)

    def _models(self, values: Sequence[np.ndarray], plants: np.ndarray) -> list[Model | None]:
        """For each of the tuned `values` in turn, the model of each of these `plants`."""
        rows = np.tile(self._rows[plants], (len(values), 1))
        rows[:, self._positions] = np.repeat(values, len(plants), axis=0)
        return self._family.broken(rows)

    def _margins(self, model: Model | None) -> Margins:
        return NO_MARGINS if model is None else margins_of(model, self._inputs)

    def worst(self, names: Sequence[str]) -> dict[str, float]:
        """Each margin of the plan's own loop, on the plant that has the least of it."""
        found = list(map(self._margins, self._family.broken(self._rows)))
        return {
            ROWS[name]: min((getattr(each, name) for each in found), key=lambda v: _room(name, v))
            for name in names
        }

    def _excess(self, wanted: Mapping[str, float], values: Any, plants: np.ndarray) -> np.ndarray:
        """With shape (values, plants, margins). It goes on rising with the rate of growth."""

        def excess(model: Model | None) -> list[float]:
            if (found := self._margins(model)).sensitivity == np.inf:
                beyond = np.arcsinh(max(growth_of(model), 0) * self._t1) if model else _NO_REST
                return [1 + beyond] * len(wanted)
            shares = (_room(k, getattr(found, k)) / _room(k, least) for k, least in wanted.items())
            return [max(1 - share, _AMPLE) for share in shares]

        found = list(map(excess, self._models(values, plants)))
        return np.arcsinh(found).reshape(len(values), len(plants), -1)

    def excess(
        self, wanted: Mapping[str, float], space: Space, point: np.ndarray, *, sloped: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """By what share each margin falls short on its worst plant, and the slopes of that."""
        here = self._excess(wanted, [space.values(point)], np.arange(len(self._rows)))[0]
        worst, slopes = here.max(axis=0), np.zeros((len(wanted), point.size))
        near = np.flatnonzero(worst > np.arcsinh(_AMPLE))
        if sloped and near.size:
            steps = _NUDGE * space.reach(point)
            steps = np.where(point + steps > space.high, -steps, steps)
            plants, which = np.unique(here.argmax(axis=0)[near], return_inverse=True)
            there = self._excess(wanted, list(map(space.values, point + np.diag(steps))), plants)
            slopes[near] = (there[:, which, near] - worst[near]).T / steps
        return worst, slopes

    def _growth(self, values: Sequence[np.ndarray]) -> np.ndarray:
        plants = np.unique(np.linspace(0, len(self._rows) - 1, _MOST_PLANTS).astype(int))
        rates = [np.inf if m is None else growth_of(m) for m in self._models(values, plants)]
        return np.reshape(rates, (len(values), -1)).max(axis=1)

    def stabilising(self, space: Space, random: np.random.Generator) -> np.ndarray | None:
        """Values that make the loop stable, if the first ones do not and any are found.

        The runs of an unstable loop are a poor guide, since hiding a mode from one start or
        putting off its escape also looks like progress. The poles have no such false minima.
        """

        def growth(points: Sequence[np.ndarray]) -> np.ndarray:
            return self._growth([space.values(point) for point in points])

        if not 1 / self._t1 < (first := growth([space.first])[0]) < np.inf:
            return None
        Sizing(space, lambda points: (growth(points)[:, None], None)).size_all()
        best, least = None, 0.0
        search = generations(space, space.first, random)
        with contextlib.suppress(StopIteration):
            points = next(search)
            for _ in range(_MOST_GENERATIONS):
                rates = growth(points)
                if rates.min() < least:
                    best, least = space.values(points[rates.argmin()]), rates.min()
                if least < -_DECAY * first:
                    break
                points = search.send([(rate,) for rate in rates])
        return best
