"""A log matched to a plant, and runs of that plant through any stretches of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._errors import InputError, unknown
from ...engine import Accuracy, Batch, Execution
from ...loop import Plant, check_shape
from ...runs._log import Log
from ...runs._units import converted
from ._stretch import Page, Row, Stretch

# Code is compiled for a page of this many intervals, and so serves a log of any length.
PAGE = 2048


class Model(NamedTuple):
    """The plant, the `paths` of its fitted numbers, what is `measured`, and how it is run."""

    plant: Plant
    paths: tuple[str, ...]
    measured: tuple[str, ...]
    units: Mapping[str, str]
    revision: int
    accuracy: Accuracy
    execution: Execution

    @property
    def angles(self) -> np.ndarray:
        return np.isin(self.measured, self.plant.angles)


class Runs(NamedTuple):
    """What stretches gave. Derivatives are by the parameters and then the start, on the last axes.

    For each output: the sum of its `squares` of error, and half the `gradient` and the
    Gauss-Newton `curvature` of that. At the last sample: the state, `end`, and the outputs, `seen`.
    """

    arrived: np.ndarray
    squares: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    end: np.ndarray
    end_slopes: np.ndarray
    seen: np.ndarray
    seen_slopes: np.ndarray
    steps: np.ndarray
    index: np.ndarray
    reason: np.ndarray


class _Batch(Batch):
    def _redo_stiff(self, block: Any, result: Any, crew: Any) -> None:
        """A stray guess is not worth compiling the implicit method for."""
        if (result.too_stiff & np.isinf(block.rows[:, -1])).any():
            super()._redo_stiff(block, result, crew)


def output_names(plant: Plant, log: Log) -> tuple[str, ...]:
    """The plant's name for each of the log's outputs."""
    if log.output_names is None:
        _check_count("outputs", log.outputs, plant.output_names)
        return tuple(plant.output_names)
    known = dict.fromkeys([*plant.output_names, *plant.state_names])
    if not known.keys() >= set(log.output_names):
        x, u = (jnp.zeros(len(names)) for names in (plant.state_names, plant.input_names))
        signals = jax.eval_shape(lambda: plant.signals(jnp.zeros(()), x, u))
        known |= {name: None for name, signal in signals.items() if signal.size == 1}
    for name in log.output_names:
        if name not in known:
            raise unknown("output", name, known)
    return log.output_names


def _check_count(label: str, columns: np.ndarray, names: Sequence[str]) -> None:
    if columns.shape[1] != len(names):
        raise InputError(
            f"The log's {label} has {columns.shape[1]} column(s), and the plant's are "
            f"{tuple(names)}. Give one for each, or name them in a dictionary."
        )


def _by_name(model: Model, log: Log, names: Sequence[str], columns: np.ndarray) -> dict[str, Any]:
    return {
        name: converted(f"The log's {name}", column, log.units.get(name, ""), model.units.get(name))
        for name, column in zip(names, columns.T, strict=True)
    }


def _inputs(model: Model, log: Log) -> np.ndarray:
    wanted = model.plant.input_names
    if log.input_names is None:
        _check_count("inputs", log.inputs, wanted)
        return log.inputs
    given = _by_name(model, log, log.input_names, log.inputs)
    for name in given.keys() - set(wanted):
        raise unknown("input", name, wanted)
    for name in set(wanted) - given.keys():
        raise InputError(f"The log has no input {name!r}. Give it, if only as a constant.")
    return np.reshape([given[name] for name in wanted], (len(wanted), len(log))).T


def _given_start(plant: Plant, start: Any) -> np.ndarray:
    states = plant.state_names
    if start is not None and not isinstance(start, Mapping):
        check_shape("The log's start", start, (len(states),), why=f"one for each of {states}")
        return start
    for name, value in (start or {}).items():
        if name not in states:
            raise unknown("state in the log's start", name, states)
        check_shape(f"The log's start[{name!r}]", value, ())
    return np.array([(start or {}).get(name, np.nan) for name in states], float)


class Experiment:
    """**Attributes:** `t`; `outputs`, with a column for each that the model measures; `given`, the
    log's start, with NaN for a state that it leaves out; `sizes`, the states' typical sizes or
    zeros; `last`, the index of the last sample.
    """

    def __init__(self, model: Model, log: Log) -> None:
        self.model, self.given = model, _given_start(model.plant, log.start)
        self.sizes = np.zeros(self.given.size)
        measured = _by_name(model, log, output_names(model.plant, log), log.outputs)
        gap = np.full(len(log), np.nan)
        outputs = np.column_stack([measured.get(name, gap) for name in model.measured])
        inputs, steps = _inputs(model, log), np.diff(log.t)
        kept = np.append(steps > 0, True)
        ramps = np.zeros_like(inputs)
        if log.interpolation == "linear":
            ramps[:-1] = np.diff(inputs, axis=0) / np.where(steps > 0, steps, 1)[:, None]
        self.t, self.outputs = log.t[kept], outputs[kept]
        self._inputs, self._ramps, self.last = inputs[kept], ramps[kept], len(self.t) - 1
        self._batches: dict[int, Batch] = {}

    def edges(self, length: int = PAGE) -> np.ndarray:
        """The samples that divide the log into stretches of this length, which divides a page."""
        return np.append(np.arange(0, self.last, length), self.last)

    def batch(self, page: int, columns: int = 0, directions: int = 0) -> Batch:
        if page not in self._batches:
            model = self.model
            rows = np.minimum(page * PAGE + np.arange(PAGE + 2), self.last)
            tables = (tuple(table[rows].T) for table in (self._inputs, self._ramps, self.outputs))
            times = self.t[rows]
            system = Stretch(
                model.plant,
                Page(times, *tables),
                np.asarray(2 * (times[-1] - times[0])),
                model.paths,
                model.measured,
                model.revision,
            )
            wrt = tuple(range(directions))
            self._batches[page] = _Batch(system, columns, model.accuracy, model.execution, wrt)
        return self._batches[page]

    def run(
        self, parameters: Any, starts: np.ndarray, first: Any, last: Any, patience: Any = np.inf
    ) -> Runs:
        """A run for each row of `starts`, in which NaN stands for the plant's default.

        The other arguments may be shared. Stretches are in order, and each lies within a page.
        """
        count, defaulted = len(starts), np.isnan(starts)
        parameters = np.broadcast_to(parameters, (count, np.shape(parameters)[-1]))
        values = np.hstack([parameters, np.where(defaulted, 0, starts)])
        sizes = abs(values)
        sizes[:, -self.sizes.size :] += self.sizes
        first, last, patience = (np.full(count, each) for each in (first, last, patience))
        pages = first // PAGE
        places = first - pages * PAGE, last - pages * PAGE
        rows = np.column_stack(
            Row(0 * sizes, values, sizes, defaulted, *places, first == 0, patience)
        )

        def on_page(page: int, block: np.ndarray) -> Any:
            batch = self.batch(page, block.shape[1], values.shape[1])
            return batch.run(len(block), lambda begin, end: block[begin:end])

        numbers, begins = np.unique(pages, return_index=True)
        parts = list(map(on_page, numbers.tolist(), np.split(rows, begins[1:])))
        report, slopes = jax.tree.map(lambda *each: np.concatenate(each), *parts)
        per = 1 / np.where(sizes > 0, sizes, 1)[:, None]
        curvature = slopes["products"] * per[..., None] * per[:, None]
        finite = np.isfinite(curvature.sum((1, 2, 3)) + report["squares"].sum(1))
        return Runs(
            (report["index"] == places[1]) & finite & np.isfinite(report["end"].sum(1)),
            report["squares"],
            slopes["squares"] * per / 2,
            curvature,
            report["end"],
            slopes["end"] * per,
            report["seen"],
            slopes["seen"] * per,
            report["steps"],
            report["index"] + pages * PAGE,
            report["reason"],
        )
