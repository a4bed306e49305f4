"""The smallest kick from the target that a loop does not recover from."""

import dataclasses
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree

from .._errors import InputError, positive_number, whole_number
from ..engine import Reason
from ..loop import ClosedLoop, Dynamics, Outcome, unedited
from ._plan import Plan, check_loop, column_for
from ._simulate import Run, simulate
from ._starts import Points
from ._sweep import Options, Sweep

_SHELL_GROWTH = 1.2
_ROUGH_BISECTIONS, _FINE_BISECTIONS = 8, 20
# The best few directions, this far apart in cosine, are each improved by a local search.
_SEARCHES, _APART = 4, 0.85
_TRIALS, _MOST_ROUNDS = 64, 100
_FIRST_SPREAD, _LAST_SPREAD, _NARROWING = 0.3, 2e-3, 0.6
# Two solvers disagree on the boundary itself, so the answer is moved out by one of these shares.
_MARGINS = (1e-4, 1e-3, 1e-5, 1e-2, 0.0)
_REPLAY_OPTIONS = ("tolerance", "escape", "rtol", "atol", "solver", "max_steps")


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
        start = ", ".join(f"{name} = {value:.6g}" for name, value in self.start.items())
        ending = (
            f"{Outcome(int(self.run.outcome)).name}: {Reason(int(self.run.reason)).description}"
        )
        return (
            f"Nearest failing start found, at distance {self.distance:.6g}\n  {start}\n  {ending}"
        )

    def to_dataset(self) -> xr.Dataset:
        found = xr.Dataset({"distance": self.distance}, attrs=self.attrs)
        if self.run is None or self.start is None or self.direction is None:
            return found
        return found.assign_coords(state=list(self.start)).assign(
            start=("state", list(self.start.values())),
            direction=("state", [self.direction.get(name, 0.0) for name in self.start]),
            outcome=np.int8(int(self.run.outcome)),
            reason=np.int8(int(self.run.reason)),
        )


@unedited()
def nearest_failure(
    loop: ClosedLoop,
    *,
    t1: float,
    kicks: Sequence[str] | Mapping[str, float] | None = None,
    max_distance: float = 100.0,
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
      dictionary gives each a scale, the kick that counts as a distance of 1.
    - `max_distance`: how far to look.
    - `directions`: how many starts a shell has, besides those on the axes. `seed` draws them.
    """
    check_loop(loop)
    reach = positive_number("max_distance", max_distance)
    count = whole_number("directions", directions)
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    scales = _scales(loop, kicks)
    rays = _Rays(loop, scales, reach, t1, options)
    smallest = min(float(rays.sweep.trial.tolerance or 1e-3) / max(scales.values()), reach)
    found = _search(rays, count, smallest, reach, random)

    attrs: dict[str, Any] = rays.sweep.record() | {
        "max_distance": reach,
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
    scales = kicks if isinstance(kicks, Mapping) else dict.fromkeys(kicks, 1.0)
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
    """Runs the loop from kicks, given as a distance along unit directions."""

    def __init__(
        self, loop: ClosedLoop, scales: dict[str, float], reach: float, t1: float, options: Options
    ) -> None:
        self.rest = _rest(loop, list(scales))
        self._centre = np.array(list(self.rest.values()))
        self._scales = np.eye(len(scales), len(self.rest)) * np.c_[list(scales.values())]
        self.dimension, self.runs = len(scales), 0
        axes = np.eye(self.dimension)
        farthest = dict(zip(self.rest, self.rows(reach, np.r_[axes, -axes]).T, strict=True))
        self.sweep = Sweep(Plan(loop, Points(farthest), None), t1, {}, options)

    def rows(self, distance: Any, directions: np.ndarray) -> np.ndarray:
        return np.asarray(self._centre + np.reshape(distance, (-1, 1)) * directions @ self._scales)

    def fail(self, distance: Any, directions: np.ndarray) -> np.ndarray:
        rows = self.rows(distance, directions)
        report, _ = self.sweep.batch.run(len(rows), lambda first, last: rows[first:last])
        self.runs += len(rows)
        return np.asarray(report["outcome"] != Outcome.CONVERGED)

    def bisect(self, failing: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Roughly where each ray begins to fail, given a distance at which it does."""
        low, high = np.zeros(len(directions)), failing
        for _ in range(_ROUGH_BISECTIONS):
            middle = (low + high) / 2
            fails = self.fail(middle, directions)
            low, high = np.where(fails, low, middle), np.where(fails, middle, high)
        return high

    def nearest(self, failing: float, directions: np.ndarray) -> tuple[float, np.ndarray]:
        """The best of several rays that fail at `failing`. Those that fall behind are dropped."""
        low = 0.0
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


def _search(
    rays: _Rays, count: int, radius: float, reach: float, random: np.random.Generator
) -> tuple[float, np.ndarray] | None:
    axes = np.eye(rays.dimension)
    if rays.fail(0.0, axes[:1]):
        return 0.0, axes[0]

    def failing_shell(radius: float) -> np.ndarray:
        drawn = _unit(random.normal(size=(count * (rays.dimension > 1), rays.dimension)))
        shell = np.concatenate([axes, -axes, drawn])
        return shell[rays.fail(radius, shell)]

    while not len(failing := failing_shell(radius)):
        if radius >= reach:
            return None
        radius = min(radius * _SHELL_GROWTH, reach)
    # The next shell finds boundaries that are as near, but were too narrow to be hit so far.
    further = min(radius * _SHELL_GROWTH, reach)
    beyond = failing_shell(further)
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
