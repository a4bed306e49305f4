"""The attractors of a loop, found without being told, and the starts that reach each."""

import enum
import json
import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import xarray as xr

from ..._errors import InputError, positive_number
from ...engine import Census, on_host
from ...loop import ClosedLoop, Outcome, state_scales, unedited
from ...results._results import variables
from ...runs._angles import with_angles_found
from ...runs._plan import Plan
from ...runs._sampling import SCRAMBLES
from ...runs._simulate import RTOL
from ...runs._starts import Sampled
from ...runs._survey import Visited, finished, kept, survey, typical
from ...runs._sweep import Options, Sweep, check_fits
from ..regions._intervals import checked_confidence, interval
from ._aperiodic import with_aperiodic
from ._attractors import Attractor, Settled, find_attractors, numbered
from ._orbits import Outline, View, whole_state
from ._shapes import Shapes, least_sizes, travel

_FEWEST_PERIODS = 10
_WORKING_BYTES_PER_STATE = 500
# Orbits are the same to this share of their range, plus the solver's error in units of rtol.
_SHARE_OF_RANGE, _SOLVER_SLACK = 2e-3, 10
_OWN_NAMES = {"attractor", "label", "state", "kind", "period", "point", "minimum", "maximum"}
_OWN_NAMES |= {"turns", "lyapunov_exponent", "share", "share_low", "share_high"}
_OWN_NAMES |= {"unresolved_share", "diverged_share", "failed_share"}


class NoAttractor(enum.IntEnum):
    """The labels of starts that reached no attractor. Attractors are numbered from 0."""

    UNRESOLVED = -1
    DIVERGED = -2
    FAILED = -3


@unedited()
@on_host
def basins(
    loop: ClosedLoop,
    starts: Any,
    *,
    t1: float,
    over: Mapping[str, Any] | None = None,
    period: float | None = None,
    confidence: float = 0.95,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Find the loop's attractors, label each start with the one it reaches, and give the shares.

    Attractors are told apart by the plant's motion, so weights may end anywhere: as sharply as
    the runs have settled, or to within `tolerance` if that is given. One counts only if nudged
    runs come back to it. It is an equilibrium, a motion that repeats, a torus or chaos. A start
    that is still on its way at `t1`, or ends on a saddle or a continuum, is unresolved. A state in
    which the loop is 2 pi periodic is an angle, declared or not.

    **Arguments:**

    - `loop`, `starts`, `over`, `options`: as for `sweep`.
    - `t1`: long enough to settle in its first 80%, and at least five periods of any cycle.
    - `period`: that of the forcing, if there is one. `t1` is rounded up to a multiple of it.
    - `confidence`: that of the intervals, which are given for a `Box` or a `Ball`.

    **Returns:** a dataset. For each start: `attractor`, a label or a `NoAttractor`, and `outcome`,
    `reason` and `late_trend`. Along `label`: `share`, `share_low`, `share_high`, `kind`, `period`
    or else the largest `lyapunov_exponent`, and for each `state`, a `point` on the attractor, its
    `minimum` and `maximum`, and its `turns` in a period. Then `unresolved_share`,
    `diverged_share` and `failed_share`.
    """
    t1, confidence = positive_number("t1", t1), checked_confidence(confidence)
    if period is not None:
        period = positive_number("period", period)
        periods = math.ceil(t1 / period - 1e-9)
        if periods < _FEWEST_PERIODS:
            raise InputError(
                f"t1 is {t1:g}, too short to see a response of period {period:g} repeat. "
                f"Give {_FEWEST_PERIODS * period:g} or more."
            )
        t1 = periods * period
    plan = Plan(loop, starts, over)
    names = loop.plant.state_names
    check_fits(plan.count, _WORKING_BYTES_PER_STATE * (len(names) + 1))
    for name in _OWN_NAMES.intersection(plan.starts.names):
        raise InputError(f"The state name {name!r} is taken in the result. Give it another.")
    sweep, view = _prepared(plan, t1, period, options)
    plan, report = sweep.plan, sweep.report(0, plan.count)
    whole, visited = finished(report, t1), report["metrics"]["visited"]
    with np.errstate(invalid="ignore", over="ignore"):  # a window may be empty, or a run vast
        outlines = report["metrics"]["outline"]
        settled = Settled(sweep, options, _shapes(plan, view, outlines, whole), outlines, visited)
        found = numbered(with_aperiodic(settled, whole, find_attractors(settled, whole)))

    labels = np.full(plan.count, NoAttractor.UNRESOLVED, np.int32)
    labels[report["outcome"] == Outcome.DIVERGED] = NoAttractor.DIVERGED
    labels[report["outcome"] == Outcome.FAILED] = NoAttractor.FAILED
    for attractors in found:
        for label, attractor in attractors.items():
            labels[attractor.runs] = label
    count = max(0, int(labels.max()) + 1)
    runs = variables(report | {"metrics": {}}, plan.sizes)
    arrays = {
        "attractor": (tuple(plan.sizes), labels.reshape(runs["outcome"].shape)),
        **{name: runs[name] for name in ("outcome", "reason", "late_trend")},
        **_shares(plan, labels, count, confidence),
        **_descriptions(plan, found, count, visited[:, -1], view),
    }
    coordinates = plan.coordinates()
    attrs = sweep.record() | {"angles": json.dumps(plan.loop.plant.angles), "metrics": "{}"}
    attrs |= {"kind": "basins", "confidence": confidence}
    attrs |= {} if period is None else {"forcing_period": period}
    return xr.Dataset(
        arrays, coordinates | {"label": np.arange(count), "state": list(names)}, attrs
    )


def _prepared(plan: Plan, t1: float, period: float | None, options: Options) -> tuple[Sweep, View]:
    """The sweep to run, with the angles and the weights that a few runs show."""
    names, tolerance = plan.loop.plant.state_names, options.get("tolerance")
    tolerance = 0.0 if tolerance is None else positive_number("tolerance", tolerance)
    slack = _SOLVER_SLACK * positive_number("rtol", options.get("rtol", RTOL))
    share = (tolerance or _SHARE_OF_RANGE) + slack

    def outlining(plan: Plan, weights: np.ndarray) -> tuple[Sweep, View]:
        angles = tuple(name in plan.loop.plant.angles for name in names)
        view = View(period, tolerance, share, weights, angles)
        metrics = {"outline": Outline(view), "visited": Visited(whole_state)}
        return Sweep(plan, t1, metrics, options), view

    weights = np.ones(len(names))
    report = survey(outlining(plan, weights)[0])
    seen = report["metrics"]["visited"], report["outcome"]
    if not tolerance:
        sizes = typical(np.ptp(kept(*seen), axis=1))[: len(names)]
        weights = np.divide(1, sizes, out=np.zeros(len(names)), where=sizes > 0)
    loop = with_angles_found(plan, t1, *seen)
    return outlining(Plan(loop, plan.starts, plan.over), weights)


def _shapes(plan: Plan, view: View, outlines: np.ndarray, whole: np.ndarray) -> Shapes:
    travels = np.where(whole[:, None], travel(view, outlines), 0)
    least = [least_sizes(own) for own in travels.reshape(-1, len(plan.starts), view.size)]
    declared = np.asarray(state_scales(plan.loop.plant))[~np.array(view.angles)]
    declared = np.pad(declared, (0, view.size - declared.size))
    return Shapes.of(view, outlines, np.repeat(np.maximum(least, declared), len(plan.starts), 0))


def _by_setting(plan: Plan, values: np.ndarray, *dims: str) -> tuple[Any, np.ndarray]:
    shape = (*map(len, plan.over.values()), *values.shape[1:])
    return (*plan.over, *dims), values.reshape(shape)


def _shares(plan: Plan, labels: np.ndarray, count: int, confidence: float) -> dict[str, Any]:
    samples, others = len(plan.starts), len(NoAttractor)
    counts = Census(count + others, samples, SCRAMBLES).of(labels.ravel() + others, 0)
    shares = counts.sum(axis=-1) / samples
    by_label = {"share": shares[:, others:]}
    if isinstance(plan.starts, Sampled):
        bounds = interval(counts[:, others:], samples, plan.starts.sampling, confidence)
        by_label |= {"share_low": bounds[0], "share_high": bounds[1]}
    return {name: _by_setting(plan, values, "label") for name, values in by_label.items()} | {
        f"{code.name.lower()}_share": _by_setting(plan, shares[:, others + code])
        for code in NoAttractor
    }


def _descriptions(
    plan: Plan, found: list[dict[int, Attractor]], count: int, ends: np.ndarray, view: View
) -> dict[str, Any]:
    angles, plain = np.array(view.angles), len(view.angles) - sum(view.angles)
    kinds = np.full(count, "", object)
    periods, exponents = np.full((2, len(found), count), np.nan)
    point, low, high, turns = np.full((4, len(found), count, len(angles)), np.nan)
    for setting, attractors in enumerate(found):
        for label, attractor in attractors.items():
            at, x = (setting, label), ends[attractor.runs[0], : len(angles)]
            kinds[label], periods[at], turns[at] = attractor.kind, attractor.period, attractor.turns
            exponents[at] = attractor.exponent
            point[at] = np.where(angles, (x + np.pi) % (2 * np.pi) - np.pi, x)
            along, against = attractor.reach[:, :plain]
            low[at][~angles], high[at][~angles] = -against, along
    by_state = {"point": point, "minimum": low, "maximum": high, "turns": turns + 0.0}
    return {
        "kind": ("label", kinds.astype(str)),
        "period": (*_by_setting(plan, periods, "label"), {"units": "s"}),
        "lyapunov_exponent": (*_by_setting(plan, exponents, "label"), {"units": "1/s"}),
        **{name: _by_setting(plan, values, "label", "state") for name, values in by_state.items()},
    }
