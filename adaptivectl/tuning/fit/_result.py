"""What fitting gives back."""

import functools
import json
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special
import xarray as xr

from ..._errors import InputError, whole_number
from ...loop import describe
from ...results._results import versions
from ...runs._log import Log
from ...runs._starts import Points
from ._experiment import Experiment
from ._problem import Problem, listed_logs, with_outputs_of
from ._search import search
from ._single import Solution
from ._uncertainty import Spread, Trace, spread, traces

_CONFIDENCE = 0.95
# Residuals that make the standard errors this much wider are remarked on.
_CORRELATED = 1.5
_POOR = 0.25
_REDRAWS = 100


class Checked:
    """How closely a plant follows some logs.

    **Attributes:** `rmse`, over every measurement; `rmse_by_output`; `starts`, the state from which
    each log was run.
    """

    def __init__(self, solution: Solution) -> None:
        self._solution, self._problem = solution, solution.problem
        self._model = solution.problem.model
        squares, counts = solution.squares, self._problem.counts
        self.rmse = float(np.sqrt(squares.sum() / counts.sum()))
        each = zip(self._model.measured, squares, counts, strict=True)
        self.rmse_by_output = {name: float(np.sqrt(s / count)) for name, s, count in each if count}

    @functools.cached_property
    def _traces(self) -> list[Trace]:
        return traces(self._solution)

    @property
    def starts(self) -> list[dict[str, float]]:
        states = self._model.plant.state_names
        return [dict(zip(states, trace.start.tolist(), strict=True)) for trace in self._traces]

    def to_dataset(self) -> xr.Dataset:
        """`measured`, `fitted` and `residual` at each sample of each output, and each `rmse`."""
        model, experiments = self._model, self._problem.experiments
        series = {
            "measured": [experiment.outputs for experiment in experiments],
            "fitted": [trace.outputs for trace in self._traces],
            "residual": [trace.residuals for trace in self._traces],
        }
        logs = np.repeat(range(len(experiments)), [len(e.t) for e in experiments])
        return xr.Dataset(
            {name: (("sample", "output"), np.vstack(parts)) for name, parts in series.items()}
            | {"rmse": ("output", [self.rmse_by_output.get(n, np.nan) for n in model.measured])},
            {
                "log": ("sample", logs),
                "t": ("sample", np.concatenate([e.t for e in experiments]), {"units": "s"}),
                "output": list(model.measured),
                "unit": ("output", [model.units.get(name, "") for name in model.measured]),
            },
            {
                "kind": "fit",
                "plant": json.dumps(describe(model.plant)),
                "log_starts": json.dumps(self.starts),
                "message": self.message,
                "rtol": float(model.accuracy.rtol),
                "path": experiments[0].batch(0).path,
                "path_reason": experiments[0].batch(0).path_reason,
                "versions": versions(),
            },
        )

    def _remarks(self) -> list[str]:
        each = (
            f"{rmse:.6g} {self._model.units.get(name, '')}".strip() + f" in {name}"
            for name, rmse in self.rmse_by_output.items()
        )
        remarks = [f"RMSE {', '.join(each)}."]
        if (share := self._problem.unexplained(self._solution.squares)) > _POOR:
            remarks.append(f"That leaves {share:.0%} of an output's variance unexplained.")
        if self._solution.gaps is not None:
            remarks.append(
                "The plant is unstable, so it was run in stretches, from a fitted start."
            )
        return remarks

    @property
    def message(self) -> str:
        """The error, and whatever bears on how far to trust it."""
        return " ".join(self._remarks())

    def __repr__(self) -> str:
        return textwrap.fill(self.message, 100)


class Fitted(Checked):
    """A fitted plant, and how far to trust it.

    **Attributes:**

    - `plant`: the plant with its fitted numbers.
    - `parameters`, `standard_errors`, `intervals`: by the names in `wrt`. An interval is
      (low, high), at 95%. With several logs, a state has a value for each.
    - `undetermined`: the names that the data cannot fix. Their standard errors are infinite.
    - `rmse`, `rmse_by_output`; `starts`, the state from which each log was run.
    - `validation`: the `check` on the logs that were given for it, or None.
    - `succeeded`: whether the search reached a minimum. `message` says more.
    """

    def __init__(
        self, solution: Solution, states: Sequence[str], validation: Sequence[Log] | None
    ) -> None:
        super().__init__(solution)
        problem = self._problem
        self._states, self.succeeded = states, solution.settled
        self.plant = problem.plant_at(solution.point)
        self._model = self._model._replace(plant=self.plant)
        self._places = problem.places(states)
        self._labels = {
            f"{name}{list(index) if index else ''}": int(place)
            for name, where in self._places.items()
            for index, place in np.ndenumerate(where)
        }
        self.parameters = self._by_name(problem.space.values(solution.point))
        self.validation = None if validation is None else self.check(validation)

    @functools.cached_property
    def _spread(self) -> Spread:
        return spread(self._solution, self._traces)

    @functools.cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        """What is known of each number in the point."""
        problem, point, found = self._problem, self._solution.point, self._spread
        deviation, plain = (
            np.where(found.determined, np.sqrt(np.diag(covariance)), np.inf)
            for covariance in (found.covariance, found.independent)
        )
        reach = deviation * scipy.special.stdtrit(found.freedom, (1 + _CONFIDENCE) / 2)
        values, stretch = problem.space.values, problem.space.stretch(point)
        with np.errstate(over="ignore"):
            return {
                "value": values(point),
                "standard_error": deviation * stretch,
                "low": values(point - reach),
                "high": values(point + reach),
                "determined": found.determined,
                "at_bound": (point <= problem.low) | (point >= problem.high),
                "standard_error_if_independent": plain * stretch,
                "guess": values(problem.first),
            }

    def _by_name(self, column: np.ndarray) -> dict[str, Any]:
        return {name: column[where] for name, where in self._places.items()}

    def _those(self, marks: np.ndarray) -> tuple[str, ...]:
        return tuple(label for label, place in self._labels.items() if marks[place])

    @property
    def standard_errors(self) -> dict[str, Any]:
        return self._by_name(self._columns["standard_error"])

    @property
    def intervals(self) -> dict[str, tuple[Any, Any]]:
        low, high = (self._by_name(self._columns[end]) for end in ("low", "high"))
        return {name: (low[name], high[name]) for name in low}

    @property
    def undetermined(self) -> tuple[str, ...]:
        return self._those(~self._columns["determined"])

    def check(self, log: Log | Sequence[Log], *, refit_start: bool = False) -> Checked:
        """How closely the fitted plant follows another log, or several.

        A state in `wrt` starts where that log says, or else where it did in the first fitted log.
        With `refit_start`, those starts are fitted to the new log.
        """
        logs, states = listed_logs(log), self.plant.state_names
        experiments = [Experiment(with_outputs_of(self._model, logs), each) for each in logs]
        fitted = np.where(np.isin(states, self._states), self._traces[0].start, np.nan)
        for experiment in experiments:
            experiment.given = np.where(np.isnan(experiment.given), fitted, experiment.given)
        free, held = (self._states, ()) if refit_start else ((), self._states)
        bounds = {name: pair for name, pair in (self._problem.bounds or {}).items() if name in free}
        return Checked(search(Problem(experiments, self._states, bounds, held), 1, 0))

    def draws(self, samples: int = 500, *, seed: int = 0) -> Points:
        """Plausible values of the fitted parameters, as starts for any batched verb.

        Parameters that cannot be told apart are not moved along the directions that the data do
        not see, since the plant responds alike all along those.
        """
        samples, problem = whole_number("samples", samples), self._problem
        random = np.random.default_rng(whole_number("seed", seed, least=0))
        if not (count := problem.parameter_count):
            raise InputError("Only starts were fitted, so there is nothing to draw.")
        covariance = self._spread.covariance[:count, :count]
        sizes = np.sqrt(np.diag(covariance))
        per = np.divide(1, sizes, out=np.zeros(count), where=sizes > 0)
        variances, axes = np.linalg.eigh(covariance * per * per[:, None])
        root = sizes[:, None] * axes * np.sqrt(np.maximum(variances, 0))
        points, outside = np.tile(self._solution.point, (samples, 1)), np.ones(samples, bool)
        for _ in range(_REDRAWS):
            moves = random.standard_normal((outside.sum(), count)) @ root.T
            points[outside, :count] = self._solution.point[:count] + moves
            outside = ((points < problem.low) | (points > problem.high)).any(1)
        values = problem.space.values(points)
        return Points({name: values[:, k] for name, k in self._labels.items() if k < count})

    def to_dataset(self) -> xr.Dataset:
        """The fit at each sample, with each parameter's value, uncertainty and correlations."""
        places, labels = list(self._labels.values()), list(self._labels)
        covariance = self._spread.covariance[np.ix_(places, places)]
        sizes = np.sqrt(np.diag(covariance))
        sizes = np.where(self._columns["determined"][places] & (sizes > 0), sizes, np.nan)
        table = {key: ("parameter", values[places]) for key, values in self._columns.items()}
        correlation = ("parameter", "other"), covariance / sizes / sizes[:, None]
        dataset = super().to_dataset().assign(table | {"correlation": correlation})
        dataset = dataset.assign_coords(parameter=labels, other=labels)
        if self.validation is not None:
            errors = self.validation.rmse_by_output
            dataset["validation_rmse"] = (
                "output",
                [errors.get(n, np.nan) for n in self._model.measured],
            )
        return dataset.assign_attrs(succeeded=int(self.succeeded))

    def _remarks(self) -> list[str]:
        remarks, columns, misfits = super()._remarks(), self._columns, self._solution.misfits
        if self.validation is not None:
            remarks.insert(1, f"In validation, {self.validation._remarks()[0]}")
        if not self.succeeded:
            remarks.append("The search stopped short of a minimum: fit again from this plant.")
        elif misfits.size > 1:
            agreeing = (misfits < misfits.min() + 1).sum()
            remarks.append(f"{agreeing} of {misfits.size} guesses reached this minimum.")
        if len(self.undetermined) > self._spread.unseen:
            remarks.append(
                f"The data cannot tell apart {', '.join(self.undetermined)}: "
                f"fix {self._spread.unseen} of them, or measure more."
            )
        elif self.undetermined:
            remarks.append(f"The data cannot determine {', '.join(self.undetermined)}.")
        if at_bound := self._those(columns["at_bound"]):
            remarks.append(f"At a bound: {', '.join(at_bound)}.")
        known = columns["determined"] & (columns["standard_error"] > 0)
        wider = columns["standard_error"][known] / columns["standard_error_if_independent"][known]
        if wider.max(initial=0) > _CORRELATED:
            remarks.append(f"Correlated residuals widen the errors up to {wider.max():.2g} times.")
        return remarks

    def __repr__(self) -> str:
        width = max(map(len, self._labels))
        lines = [
            super().__repr__(),
            f"{'':{width + 2}}{'value':>13}{'std. error':>12}  95% interval",
        ]
        shown = np.column_stack(
            [self._columns[k] for k in ("value", "standard_error", "low", "high")]
        )
        for label, place in self._labels.items():
            value, error, low, high = shown[place]
            rest = (
                f"{error:>12.3g}  {low:.6g} to {high:.6g}" if error < np.inf else "  undetermined"
            )
            lines.append(f"  {label:<{width}}{value:>13.6g}{rest}")
        return "\n".join(lines)
