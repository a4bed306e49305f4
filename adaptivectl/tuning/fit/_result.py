"""What fitting gives back."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special
import xarray as xr

from ..._errors import whole_number
from ...loop import describe
from ...results._results import versions
from ...runs._log import Log
from ...runs._starts import Points
from ._experiment import Experiment
from ._problem import Problem, listed_logs, with_outputs_of
from ._search import search
from ._single import Solution
from ._uncertainty import Trace, spread, traces

_CONFIDENCE = 0.95
# Residuals that make the standard errors this much wider are remarked on.
_CORRELATED = 1.5
_REDRAWS = 100


class Checked:
    """How closely a plant follows some logs.

    **Attributes:** `rmse`, over every measurement; `rmse_by_output`; `starts`, the state from which
    each log was run.
    """

    def __init__(self, solution: Solution) -> None:
        self._solution, self._problem, self._model = solution, solution.problem, solution.problem.model
        self._traces: list[Trace] = traces(solution)
        squares, counts = solution.squares, self._problem.counts
        self.rmse = float(np.sqrt(squares.sum() / counts.sum()))
        each = zip(self._model.measured, squares, counts, strict=True)
        self.rmse_by_output = {name: float(np.sqrt(s / count)) for name, s, count in each if count}
        states = self._model.plant.state_names
        self.starts = [dict(zip(states, t.start.tolist(), strict=True)) for t in self._traces]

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
        if self._solution.gaps is not None:
            remarks.append("The plant is unstable, so it was run in stretches, from a fitted start.")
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
    - `parameters`, `standard_errors`, `intervals`: by the names in `wrt`. An interval is (low, high),
      at 95%. With several logs, a state has a value for each.
    - `undetermined`: the names that the data cannot fix. Their standard errors are infinite.
    - `rmse`, `rmse_by_output`; `starts`, the state from which each log was run.
    - `succeeded`: whether the search reached a minimum. `message` says more.
    """

    def __init__(self, solution: Solution, states: Sequence[str]) -> None:
        super().__init__(solution)
        problem, point, space = self._problem, solution.point, solution.problem.space
        self._states, self.succeeded = states, solution.settled
        self._spread = found = spread(solution, self._traces)
        self.plant = problem.plant_at(point)
        self._model = self._model._replace(plant=self.plant)

        def deviations(covariance: np.ndarray) -> np.ndarray:
            return np.where(found.determined, np.sqrt(np.diag(covariance)), np.inf)

        reach = deviations(found.covariance) * scipy.special.stdtrit(found.freedom, 0.5 + _CONFIDENCE / 2)
        with np.errstate(over="ignore"):
            columns = {
                "value": space.values(point),
                "standard_error": deviations(found.covariance) * space.stretch(point),
                "low": space.values(point - reach),
                "high": space.values(point + reach),
                "determined": found.determined,
                "at_bound": (point <= problem.low) | (point >= problem.high),
                "standard_error_if_independent": deviations(found.independent) * space.stretch(point),
                "guess": space.values(space.first),
            }
        places = problem.places(states)
        self._labels = {
            f"{name}{list(index) if index else ''}": int(place)
            for name, where in places.items()
            for index, place in np.ndenumerate(where)
        }
        self._columns = {key: v[list(self._labels.values())] for key, v in columns.items()}

        def by_name(key: str) -> dict[str, Any]:
            return {name: columns[key][where] for name, where in places.items()}

        self.parameters, self.standard_errors = by_name("value"), by_name("standard_error")
        self.intervals = {name: (low, by_name("high")[name]) for name, low in by_name("low").items()}
        self.undetermined = self._those(~self._columns["determined"])

    def _those(self, marks: np.ndarray) -> tuple[str, ...]:
        return tuple(label for label, mark in zip(self._labels, marks, strict=True) if mark)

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
        free = self._states if refit_start else ()
        bounds = {name: pair for name, pair in (self._problem.bounds or {}).items() if name in free}
        return Checked(search(Problem(experiments, free, bounds, settled=True), 1, 0, lambda: None))

    def draws(self, samples: int = 500, *, seed: int = 0) -> Points:
        """Plausible values of the fitted parameters, as starts for any batched verb.

        Parameters that cannot be told apart are not moved along the directions that the data do
        not see, since the plant responds alike all along those.
        """
        samples, problem = whole_number("samples", samples), self._problem
        random = np.random.default_rng(whole_number("seed", seed, least=0))
        count = problem.parameter_count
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
        sizes = np.where(self._columns["determined"] & (sizes > 0), sizes, np.nan)
        table = {key: ("parameter", values) for key, values in self._columns.items()}
        correlation = ("parameter", "other"), covariance / sizes / sizes[:, None]
        dataset = super().to_dataset().assign(table | {"correlation": correlation})
        dataset = dataset.assign_coords(parameter=labels, other=labels)
        return dataset.assign_attrs(succeeded=int(self.succeeded))

    def _remarks(self) -> list[str]:
        remarks, columns, misfits = super()._remarks(), self._columns, self._solution.misfits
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
            remarks.append(
                f"The residuals are correlated, which widens the errors up to {wider.max():.2g} times."
            )
        return remarks

    def __repr__(self) -> str:
        width = max(map(len, self._labels))
        lines = [super().__repr__(), f"{'':{width + 2}}{'value':>13}{'std. error':>12}  95% interval"]
        shown = (self._columns[key] for key in ("value", "standard_error", "low", "high"))
        for label, value, error, low, high in zip(self._labels, *shown, strict=True):
            rest = f"{error:>12.3g}  {low:.6g} to {high:.6g}" if error < np.inf else "  undetermined"
            lines.append(f"  {label:<{width}}{value:>13.6g}{rest}")
        return "\n".join(lines)
