"""What a fit is to find: the plant's numbers and the logs' starts, as one point."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from ..._errors import InputError
from ...loop import Plant, parameter, state_scales
from ...loop._parameters import replaced
from ...runs._log import Log
from ..tune._space import Space
from ._experiment import Experiment, Model, output_names
from ._stretch import Subject

# Random guesses lie within this factor of the given one.
_SPREAD = 3.0


class _Unknowns(eqx.Module):
    plant: Plant
    start: dict[str, np.ndarray]


def listed_logs(log: Any) -> list[Log]:
    logs = list(log) if isinstance(log, list | tuple) else [log]
    if not logs or not all(isinstance(each, Log) for each in logs):
        raise InputError(f"log is {log!r}. Give a Log or a list of them. load_log reads a file.")
    return logs


def with_outputs_of(model: Model, logs: Sequence[Log]) -> Model:
    """The model, measuring also what these logs do. A unit that it lacks is the first log's."""
    names = (name for log in logs for name in output_names(model.plant, log))
    units = {name: unit for log in logs[::-1] for name, unit in log.units.items() if unit}
    measured = tuple(dict.fromkeys([*model.measured, *names]))
    return model._replace(measured=measured, units=units | dict(model.units))


def flat_values(plant: Plant, paths: Sequence[str]) -> np.ndarray:
    holder = Subject(plant)
    return np.concatenate([np.zeros(0), *(np.ravel(parameter(holder, path)) for path in paths)])


def states_shown(experiment: Experiment) -> tuple[np.ndarray, np.ndarray]:
    """The log's start, with defaults filled in; and at every sample each state that an output
    depends on alone, as that output shows it. Other states are NaN.
    """
    model = experiment.model
    parameters = flat_values(model.plant, model.paths)
    run = experiment.run(parameters, experiment.given[None], 0, 0)
    start, slopes = run.end[0], run.seen_slopes[0][:, parameters.size :]
    shown = np.full((len(experiment.t), start.size), np.nan)
    outputs = zip(experiment.outputs.T, model.angles, run.seen[0], slopes, strict=True)
    for measured, is_angle, seen, row in outputs:
        known = ~np.isnan(measured)
        if np.count_nonzero(row) == 1 and known.any() and np.isfinite(seen):
            state = np.flatnonzero(row)[0]
            values = np.unwrap(measured[known]) if is_angle else measured[known]
            filled = np.interp(experiment.t, experiment.t[known], values)
            shown[:, state] = start[state] + (filled - seen) / row[state]
    return start, shown


class Problem:
    """A point holds the model's parameters, and then the starts that are `free`.

    A start is free if its state is among `states`, or if it is measured and neither the log nor
    the plant says what it is. If `held` is given, the parameters stay as they are, and so do the
    starts of the states that it names.

    **Attributes:** `space`, the point's coordinates; `first`, the given guess; `low`, `high`, the
    bounds; `free`, by log and state; `shown`, from `states_shown`; `counts` and `variances` of each
    output's samples.
    """

    def __init__(
        self,
        experiments: Sequence[Experiment],
        states: Collection[str],
        bounds: Mapping[str, Any] | None,
        held: Collection[str] | None = None,
    ) -> None:
        self.experiments, self.bounds, self._held = experiments, bounds, held
        self.model: Model = experiments[0].model
        plant = self.model.plant
        self.parameter_count = flat_values(plant, self.model.paths).size
        starts, self.shown = zip(*map(states_shown, experiments), strict=True)
        self._given = np.array([experiment.given for experiment in experiments])
        at_first = np.array([shown[0] for shown in self.shown])
        unsaid = np.isnan(self._given) & ~np.isnan(at_first)
        unsaid &= type(plant).default_start is Plant.default_start
        self.free = unsaid | np.isin(plant.state_names, list(states))
        self.guessed_starts, self._measured = np.where(unsaid, at_first, starts), unsaid[self.free]

        lone = len(experiments) == 1
        names = [
            plant.state_names[state] + ("" if lone else f"[{log}]")
            for log, state in np.argwhere(self.free)
        ]
        columns = self.guessed_starts[0] if lone else self.guessed_starts.T
        unknowns: Any = _Unknowns(plant, dict(zip(plant.state_names, columns, strict=True)))
        paths = [*self.model.paths, *(f"start.{name}" for name in names)]
        self.space = Space(unknowns, paths, self._as_paths(bounds), None)
        declared = np.asarray(state_scales(plant)) if plant.scales else 0
        for experiment, start, shown in zip(experiments, starts, self.shown, strict=True):
            experiment.sizes = np.fmax(np.fmax(abs(start), declared), abs(shown).max(0))
        sizes = np.array([experiment.sizes for experiment in experiments])[self.free]
        for place, size in enumerate(sizes, self.parameter_count):
            self.space.set_unit(np.array([place]), size or 1.0)
        self._sized = np.append(np.zeros(self.parameter_count), sizes) > 0
        self._place_bounds()

        outputs = np.vstack([experiment.outputs for experiment in experiments])
        known = np.ma.masked_invalid(outputs)
        self.counts, self.variances = known.count(0), known.var(0).filled(0)
        # However far an angle turns, its errors are no worse than those of a random one.
        self.variances[self.model.angles] = self.variances[self.model.angles].clip(max=np.pi**2 / 3)
        # No output is taken to be known more closely than it is integrated.
        sizes = np.where(self.variances > 0, self.variances, (known**2).mean(0).filled(0))
        self._least_variances = self.model.accuracy.rtol**2 * np.where(sizes > 0, sizes, 1)

    def _place_bounds(self) -> None:
        self.first = self.space.first
        starts = np.isin(self.model.plant.state_names, list(self._held or ())) & self.free
        held = np.append(np.full(self.parameter_count, self._held is not None), starts[self.free])
        self.low, self.high = np.where(held, self.first, [self.space.low, self.space.high])

    def _as_paths(self, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        states = self.model.plant.state_names
        return {f"start.{name}" if name in states else name: v for name, v in values.items()}

    def with_all_starts_free(self) -> "Problem":
        held = None if self._held is None else ()
        return Problem(self.experiments, self.model.plant.state_names, self.bounds, held)

    def starts(self, values: np.ndarray) -> np.ndarray:
        """Each log's start for these `values` of a point, or of many. NaN stands for a default."""
        starts = np.tile(self._given, (*values.shape[:-1], 1, 1))
        starts[..., self.free] = values[..., self.parameter_count :]
        return starts

    def slopes(self, log: int) -> np.ndarray:
        """The derivative of the parameters and one log's start, by the values of a point."""
        count, identity = self.parameter_count, np.eye(self.low.size)
        of_starts = np.zeros((*self.free.shape, len(identity)))
        of_starts[self.free] = identity[count:]
        return np.vstack([identity[:count], of_starts[log]])

    def places(self, states: Sequence[str]) -> dict[str, np.ndarray]:
        """Where each of the model's paths, and each of these states, is in a point."""
        paths = self._as_paths({name: name for name in (*self.model.paths, *states)})
        return {name: self.space.indices("wrt", path) for path, name in paths.items()}

    def plant_at(self, point: np.ndarray) -> Plant:
        subject, values = Subject(self.model.plant), self.space.parameters(point)
        for path in self.model.paths:
            subject = replaced(subject, path, values[path])
        return subject.plant

    def point_like(self, other: "Problem", point: np.ndarray) -> np.ndarray:
        """The point nearest to one of `other`, which has other starts free."""
        values = other.space.values(point)
        starts = np.where(other.free, other.starts(values), self.guessed_starts)
        return self._point(np.append(values[: self.parameter_count], starts[self.free]))

    def _point(self, values: np.ndarray) -> np.ndarray:
        return np.clip(self.space._point(values), self.low, self.high)

    def noise(self, squares: np.ndarray) -> np.ndarray:
        """The variance of each output's errors, from their sum of `squares`."""
        return squares / np.maximum(self.counts, 1) + self._least_variances

    def unexplained(self, squares: np.ndarray) -> float:
        """The largest share of any output's variance that is left in its errors."""
        varies = self.variances > 0
        return float((squares[varies] / (self.variances * self.counts)[varies]).max(initial=0))

    def misfit(self, squares: np.ndarray) -> np.ndarray:
        """Minus twice the log-likelihood, with each output's noise unknown. It has no units, and
        a change of 1 is worth a standard error.
        """
        return np.log(self.noise(squares)) @ self.counts

    @property
    def lacks_units(self) -> bool:
        return not (self._sized | (self.space.values(self.first) != 0)).all()

    def set_missing_units(self, curvature: np.ndarray) -> None:
        """A number that begins at zero has, for a unit, what moves the outputs by their spread."""
        weights = 1 / self.noise(self.variances * self.counts)
        pull = np.sqrt(np.einsum("o,oii->i", weights, curvature) / self.counts.sum())
        for group in self.space.groups:
            unsized = not self._sized[group].any() and not self.space.size(group)
            if unsized and 0 < pull[group].max() < np.inf:
                self.space.set_unit(group, 1 / pull[group].max())
        self._place_bounds()

    def guesses(self, guesses: Any, seed: int) -> np.ndarray:
        """The plant's own values, and then those listed or as many more at random."""
        random = np.random.default_rng(seed)
        if isinstance(guesses, list | tuple):
            return np.array(self.space.guesses(list(map(self._as_paths, guesses)), random))
        first = self.first
        draws = random.uniform(-1, 1, (guesses, first.size))
        values = self.space.values(first)
        points = self._point(values * _SPREAD**draws) + np.where(values == 0, draws, 0)
        # Where both bounds are given, every other guess may lie anywhere between them.
        boxed = np.isfinite(self.high - self.low) & (self.low > np.log(1e-300))
        low, high = (np.where(boxed, bound, 0) for bound in (self.low, self.high))
        points[1::2, boxed] = (low + (high - low) * (draws[1::2] + 1) / 2)[:, boxed]
        measured = self.parameter_count + np.flatnonzero(self._measured)
        points[0], points[:, measured] = first, first[measured]
        return np.clip(points, self.low, self.high)

    def check_enough_data(self) -> None:
        if self.counts.sum() <= self.low.size:
            raise InputError(
                f"The logs hold {self.counts.sum()} measurement(s) for {self.low.size} unknowns. "
                "Give more data, or fewer names in wrt."
            )
