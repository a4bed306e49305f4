"""The smallest kick from the target that a loop does not recover from."""

import dataclasses
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree

from ..._errors import InputError, positive_number, whole_number
from ...engine import on_host
from ...loop import ClosedLoop, Dynamics, Outcome, Reason, Trend, state_scales, unedited
from ...runs._plan import Plan, check_loop, column_for
from ...runs._simulate import Run, simulate
from ...runs._starts import Points
from ...runs._sweep import Options, Sweep

_SHELL_GROWTH = 1.2
# Kicks are tried from far below any quantity in any units to far above, in steps of ten.
_VAST = {"float64": 1e30, "float32": 1e12}
_RUNG, _RUNG_DIRECTIONS = 10.0, 8
# The rungs that must converge above kicks that go unanswered, and the most that those may vary.
_FELT_RUNGS, _SOLVER_NUMBNESS = 6, 1e4
# While settling times agree to this share of the run, the loop is as linear as at the least kick.
_SAME_TIME = 1e-3
# Without `max_distance`, the search ends where runs take this many times the steps of small kicks.
_STEPS_FACTOR, _STEPS_LEAST = 30, 10_000
_ROUGH_BISECTIONS, _FINE_BISECTIONS = 8, 20
# The best few directions, this far apart in cosine, are each improved by a local search.
_SEARCHES, _APART = 4, 0.85
_TRIALS, _MOST_ROUNDS = 64, 100
_FIRST_SPREAD, _LAST_SPREAD, _NARROWING = 0.3, 2e-3, 0.6
# Two solvers disagree on the boundary itself, so the answer is moved out by one of these shares.
_MARGINS = (1e-4, 1e-3, 1e-5, 1e-2, 0.0)
_REPLAY_OPTIONS = ("tolerance", "escape", "rtol", "atol", "solver", "max_steps")

# Each one's radius, directions and report.
Shells = Iterator[tuple[float, np.ndarray, dict[str, np.ndarray]]]


@dataclasses.dataclass(frozen=True)
class NearestFailure:
    """The nearest start found that does not converge. A nearer one may have been missed.

    **Attributes:** `distance`, in the units of the kicks' scales, and infinite if none was found;
    `direction`, a unit vector in those units, by name; `start`, to give `simulate` as `x0`;
    `run`, that replay; `attrs`, the record of the search.
    """

    distance: float
    direction: dict[str, float] | None
    start: dict[str, float] | None
    run: Run | None
    attrs: dict[str, Any]

    def __repr__(self) -> str:
        if self.run is None or self.start is None:
            reach, runs = self.attrs["max_distance"], self.attrs["runs"]
            return f"No failing start found within {reach:g} of the target, in {runs:,} runs."
        start = ", ".join(f"{name} = {value:.10g}" for name, value in self.start.items())
        outcome, why = Outcome(int(self.run.outcome)), Reason(int(self.run.reason)).description
        if outcome == Outcome.UNDECIDED:
            why = f"the error is {Trend(int(self.run.late_trend)).name.lower()} at the end"
        ending = f"{outcome.name}: {why}"
        return (
            f"Nearest failing start found, at distance {self.distance:.6g}\n  {start}\n  {ending}"
        )

    def to_dataset(self) -> xr.Dataset:
        found = xr.Dataset(
            {"distance": self.distance}, attrs=self.attrs | {"kind": "nearest_failure"}
        )
        if self.run is None or self.start is None or self.direction is None:
            return found
        return found.assign_coords(state=list(self.start)).assign(
            start=("state", list(self.start.values())),
            direction=("state", [self.direction.get(name, 0.0) for name in self.start]),
            outcome=np.int8(int(self.run.outcome)),
            reason=np.int8(int(self.run.reason)),
        )


@unedited()
@on_host
def nearest_failure(
    loop: ClosedLoop,
    *,
    t1: float,
    kicks: Sequence[str] | Mapping[str, float] | None = None,
    max_distance: float | None = None,
    directions: int = 256,
    seed: int = 0,
    **options: Unpack[Options],
) -> NearestFailure:
    """Search for the smallest kick from the target after which the loop does not converge.

    Shells of starts grow until one fails, and the best directions are then improved locally. A
    loop that follows a reference is kicked from its plant's default start.

    **Arguments:**

    - `loop`, `t1`, `options`: as for `region_of_attraction`. An undecided run counts as failing.
    - `kicks`: the states to kick, of the plant or the controller. By default, the plant's. A
      dictionary gives each a scale, the kick that counts as a distance of 1. Otherwise that is the
      scale that the plant declares, or one of the state's own units.
    - `max_distance`: how far to look. By default, until the runs become too fast to follow.
    - `directions`: how many starts a shell has, besides those on the axes. `seed` draws them.
    """
    check_loop(loop)
    reach = None if max_distance is None else positive_number("max_distance", max_distance)
    count = whole_number("directions", directions)
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    scales = _scales(loop, kicks)
    rays = _Rays(loop, scales, reach, t1, options)
    found = _search(rays, count, random)

    attrs: dict[str, Any] = rays.sweep.record() | {
        "max_distance": rays.reach,
        "kicks": json.dumps(scales),
    }
    attrs = {k: v for k, v in attrs.items() if k != "starts"} | {"runs": rays.runs}
    if found is None:
        return NearestFailure(math.inf, None, None, None, attrs)
    distance, direction = found
    replay: Any = {name: options.get(name) for name in _REPLAY_OPTIONS if name in options}
    for margin in _MARGINS:
        row = rays.rows(distance * (1 + margin), direction[None])[0]
        start = dict(zip(rays.rest, row.tolist(), strict=True))
        run = simulate(loop, start, t1=t1, **replay)
        if run.outcome != Outcome.CONVERGED and rays.fail(distance * (1 + margin), direction[None]):
            break
    else:
        warnings.warn(
            "The start that failed converges when `simulate` replays it, so its outcome turns on "
            "the solver's error. Tighten rtol and atol.",
            stacklevel=2,
        )
    by_name = dict(zip(scales, direction.tolist(), strict=True))
    return NearestFailure(float(distance * (1 + margin)), by_name, start, run, attrs)


def _scales(loop: ClosedLoop, kicks: Any) -> dict[str, float]:
    kicks = loop.plant.state_names if kicks is None else kicks
    if isinstance(kicks, str) or not isinstance(kicks, Sequence | Mapping) or not kicks:
        raise InputError(f"kicks is {kicks!r}. Give a list of states, or a scale for each by name.")
    declared = dict(zip(loop.plant.state_names, state_scales(loop.plant).tolist(), strict=True))
    scales = kicks if isinstance(kicks, Mapping) else {k: declared.get(k) or 1.0 for k in kicks}
    for name in scales:
        if column_for(loop, name).kind == "parameter":
            raise InputError(f"kicks names the parameter {name!r}. Give states only.")
    return {name: positive_number(f"kicks[{name!r}]", scale) for name, scale in scales.items()}


def _rest(loop: ClosedLoop, kicked: list[str]) -> dict[str, float]:
    """Where each kicked state, and then each other state of the plant, is before the kick."""
    x: Any = Dynamics.default_start(loop)
    if loop.reference is None:
        x = np.zeros(x.shape) if loop.target is None else loop.target
    own = ravel_pytree(Dynamics(loop, x).initial_controller_state())[0]
    plant = dict(zip(loop.plant.state_names, x.tolist(), strict=True))
    values = dict(zip(loop.controller_state_names, own.tolist(), strict=True)) | plant
    return {name: values[name] for name in (*kicked, *plant)}


class _Rays:
    """Runs the loop from kicks, given as a distance along unit directions.

    **Attributes:** `least` and `reach`, the distances between which to search; `numb`, an error
    too small for the loop to answer.
    """

    def __init__(
        self, loop: ClosedLoop, scales: dict[str, float], reach: Any, t1: float, options: Options
    ) -> None:
        self.rest = _rest(loop, list(scales))
        self._centre, sizes = np.array(list(self.rest.values())), np.array(list(scales.values()))
        self._scales = np.eye(len(scales), len(self.rest)) * sizes[:, None]
        self.dimension, self.runs, self.numb = len(scales), 0, -np.inf
        self.sweep = Sweep(Plan(loop, Points(self.rest), None), t1, {}, options)
        precision, tolerance = self.sweep.execution.precision, self.sweep.trial.tolerance
        vast = _VAST[precision]
        # A state cannot be seen to recover from a kick that is close to its own rounding.
        self._rounding = np.finfo(precision).eps ** 0.6 * abs(self._centre)
        felt = np.maximum(self._rounding[: sizes.size], 1 / vast)
        self.reach = float(reach or vast / sizes.max())
        least = (felt if tolerance is None else tolerance) / sizes
        self.least = min(float(least.min()), self.reach)
        self._most_steps = None if reach is None else np.inf

    def rows(self, distance: Any, directions: np.ndarray) -> np.ndarray:
        kicks = np.reshape(distance, (-1, 1)) * directions @ self._scales
        return np.asarray(self._centre + np.where(abs(kicks) < self._rounding / 2, 0, kicks))

    def report(self, distance: Any, directions: np.ndarray) -> dict[str, np.ndarray]:
        rows = self.rows(distance, directions)
        self.runs += len(rows)
        return self.sweep.batch.run(len(rows), lambda first, last: rows[first:last])[0]  # type: ignore[no-any-return]

    def fail(self, distance: Any, directions: np.ndarray) -> np.ndarray:
        return self.failed(self.report(distance, directions))

    def failed(self, report: dict[str, np.ndarray]) -> np.ndarray:
        return (report["outcome"] != Outcome.CONVERGED) & ~(report["late_error"] <= self.numb)

    def outwards(self, radius: float, growth: float, shell: Callable[[], np.ndarray]) -> Shells:
        """Ever larger shells, as far as `reach`. That is cut short where the runs get too long."""
        while True:
            directions = shell()
            report = self.report(radius, directions)
            yield radius, directions, report
            steps = int(report["steps"].max())
            self._most_steps = self._most_steps or max(_STEPS_FACTOR * steps, _STEPS_LEAST)
            if radius >= self.reach or steps > self._most_steps:
                self.reach = radius
                return
            radius = min(radius * growth, self.reach)

    def bisect(self, failing: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Roughly where each ray begins to fail, given a distance at which it does."""
        low, high = np.full(len(directions), self.least), failing
        for _ in range(_ROUGH_BISECTIONS):
            middle = (low + high) / 2
            fails = self.fail(middle, directions)
            low, high = np.where(fails, low, middle), np.where(fails, middle, high)
        return high

    def nearest(self, failing: float, directions: np.ndarray) -> tuple[float, np.ndarray]:
        """The best of several rays that fail at `failing`. Those that fall behind are dropped."""
        low = self.least
        for _ in range(_FINE_BISECTIONS):
            middle = (low + failing) / 2
            fails = self.fail(middle, directions)
            if fails.any():
                failing, directions = middle, directions[fails]
            else:
                low = middle
        return failing, directions[0]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def _pass_over_numbness(rays: _Rays, rungs: Shells, numb: float) -> None:
    """Move `least` up to the kicks that converge, and `numb` to where smaller ones were left."""
    felt, most = 0, np.inf
    for radius, _, report in rungs:
        left = report["late_error"][report["outcome"] != Outcome.CONVERGED]
        if not (left <= most).all() or felt == _FELT_RUNGS:
            return
        numb = left.max(initial=numb)
        if not left.size:
            if not felt:  # just above the model's rounding, the solver's own adds to it
                rays.least, most = radius, _SOLVER_NUMBNESS * numb
            felt, rays.numb = felt + 1, _RUNG * numb


def _first_radius(rays: _Rays, shell: np.ndarray) -> float:
    """Where to begin, which is just short of the kicks whose size begins to matter.

    The least kicks may be lost in a dead zone or in the model's own rounding. That is no failure,
    if they leave the loop at rest where they put it and larger ones converge.
    """
    rungs = rays.outwards(rays.least, _RUNG, lambda: shell)
    radius, _, first = next(rungs)
    if (fails := rays.failed(first)).any():
        larger = rays.report(_RUNG * radius, shell[fails])["late_error"]
        in_proportion = np.allclose(larger / _RUNG, first["late_error"][fails], 0.1, 0)
        if in_proportion and (first["late_trend"][fails] == Trend.RESTING).all():
            _pass_over_numbness(rays, rungs, first["late_error"].max())
        return rays.least
    allowed = _SAME_TIME * float(rays.sweep.trial.t1)
    for further, _, report in rungs:
        if not (abs(report["settling_time"] - first["settling_time"]) <= allowed).all():
            return max(radius / _RUNG, rays.least)
        radius = further
    return radius


def _search(rays: _Rays, count: int, random: np.random.Generator) -> Any:
    """The distance and the direction of the nearest failure found, or None."""
    axes = np.eye(rays.dimension)
    if rays.fail(0.0, axes[:1]):
        return 0.0, axes[0]

    def shell(count: int = count) -> np.ndarray:
        drawn = _unit(random.normal(size=(count * (rays.dimension > 1), rays.dimension)))
        return np.concatenate([axes, -axes, drawn])

    shells = rays.outwards(_first_radius(rays, shell(_RUNG_DIRECTIONS)), _SHELL_GROWTH, shell)
    failures = ((r, own[rays.failed(report)]) for r, own, report in shells)
    radius, failing = next(((r, own) for r, own in failures if len(own)), (None, axes))
    if radius is None:
        return None
    if radius == rays.least:
        return radius, failing[0]
    # The next shell finds boundaries that are as near, but were too narrow to be hit so far.
    further, beyond = next(failures, (radius, failing[:0]))
    candidates = np.concatenate([failing, beyond])
    distances = rays.bisect(np.repeat([radius, further], [len(failing), len(beyond)]), candidates)
    results: list[tuple[float, np.ndarray]] = []
    while len(candidates) and len(results) < _SEARCHES:
        best = np.argmin(distances)
        results.append(_improve(rays, distances[best], candidates[best], random))
        apart = candidates @ candidates[best] < _APART
        candidates, distances = candidates[apart], distances[apart]
    return min(results, key=lambda result: result[0])


def _improve(
    rays: _Rays, distance: float, direction: np.ndarray, random: np.random.Generator
) -> tuple[float, np.ndarray]:
    """Try directions around the best so far, and look more closely when none is much better."""
    distance, direction = rays.nearest(distance, direction[None])
    spread = _FIRST_SPREAD
    for _ in range(_MOST_ROUNDS * (rays.dimension > 1)):
        steps = random.normal(size=(_TRIALS, rays.dimension)) * spread / math.sqrt(rays.dimension)
        trials, before = _unit(direction + steps), distance
        fails = rays.fail(distance, trials)
        if fails.any():
            distance, direction = rays.nearest(distance, trials[fails])
        if distance > before * (1 - 0.1 * spread**2):
            spread *= _NARROWING
        if spread < _LAST_SPREAD:
            break
    return distance, direction
