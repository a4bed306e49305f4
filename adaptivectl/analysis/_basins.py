"""The attractors of a loop, found without being told, and the starts that reach each."""

import enum
import json
import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import xarray as xr

from .._errors import InputError, positive_number
from ..loop import ClosedLoop, Outcome, unedited
from ..loop.metrics import final
from ._angles import with_angles_found
from ._attractors import Attractor, Settled, find_attractors, numbered
from ._intervals import checked_confidence, interval, tally
from ._orbits import Outline, Shape, View, whole_state
from ._plan import Plan
from ._results import variables
from ._simulate import RTOL
from ._starts import Sampled
from ._sweep import Options, Sweep, check_fits

_FEWEST_PERIODS = 10
_WORKING_BYTES_PER_STATE = 200
_OWN_NAMES = {"attractor", "label", "state", "kind", "period", "point", "minimum", "maximum"}
_OWN_NAMES |= {"turns", "share", "share_low", "share_high"}
_OWN_NAMES |= {"unresolved_share", "diverged_share", "failed_share"}


class NoAttractor(enum.IntEnum):
    """The labels of starts that reached no attractor. Attractors are numbered from 0."""

    UNRESOLVED = -1
    DIVERGED = -2
    FAILED = -3


@unedited()
def basins(
    loop: ClosedLoop,
    starts: Any,
    *,
    t1: float,
    period: float | None = None,
    over: Mapping[str, Any] | None = None,
    confidence: float = 0.95,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Find the loop's attractors, label each start with the one it reaches, and give the shares.

    Attractors are told apart by the plant's motion, to within `tolerance`, so weights may end
    anywhere. One counts only if its motion repeats and nudged runs come back to it. A start that
    is still on its way at `t1`, or ends on a saddle, a continuum, a torus or in chaos, is
    unresolved. A state in which the loop is 2 pi periodic is an angle, declared or not.

    **Arguments:**

    - `loop`, `starts`, `over`, `options`: as for `sweep`.
    - `t1`: long enough to settle in its first 80%, and at least five periods of any cycle.
    - `period`: that of the forcing, if there is one. `t1` is rounded up to a multiple of it.
    - `confidence`: that of the intervals, which are given for a `Box` or a `Ball`.

    **Returns:** a dataset. For each start: `attractor`, a label or a `NoAttractor`, and `outcome`
    and `reason`. Along `label`: `share`, `share_low`, `share_high`, `kind` and `period`, and for
    each `state`, a `point` on the attractor, its `minimum` and `maximum`, and its `turns` in a
    period. Then `unresolved_share`, `diverged_share` and `failed_share`.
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
    plan = Plan(with_angles_found(plan, t1), plan.starts, over)
    angles = tuple(name in plan.loop.plant.angles for name in names)
    tolerance = positive_number("tolerance", options.get("tolerance") or 1e-3)
    view = View(period, tolerance, positive_number("rtol", options.get("rtol", RTOL)), angles)
    sweep = Sweep(plan, t1, {"outline": Outline(view), "end": final(whole_state)}, options)
    report = sweep.report(0, plan.count)
    shape, ends = Shape.of(report["metrics"]["outline"]), report["metrics"]["end"]
    found = numbered(find_attractors(Settled(sweep, options, view, shape, ends), report["reason"]))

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
        **{name: runs[name] for name in ("outcome", "reason")},
        **_shares(plan, labels, count, confidence),
        **_descriptions(plan, found, count, ends, view),
    }
    coordinates = plan.coordinates()
    attrs = sweep.record() | {"angles": json.dumps(plan.loop.plant.angles), "metrics": "{}"}
    attrs |= {"confidence": confidence} | ({} if period is None else {"forcing_period": period})
    return xr.Dataset(
        arrays, coordinates | {"label": np.arange(count), "state": list(names)}, attrs
    )


def _by_setting(plan: Plan, values: np.ndarray, *dims: str) -> tuple[Any, np.ndarray]:
    shape = (*map(len, plan.over.values()), *values.shape[1:])
    return (*plan.over, *dims), values.reshape(shape)


def _shares(plan: Plan, labels: np.ndarray, count: int, confidence: float) -> dict[str, Any]:
    samples, others = len(plan.starts), len(NoAttractor)
    counts = np.array([tally(own + others, count + others) for own in labels.reshape(-1, samples)])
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
    kinds, periods = np.full(count, "", object), np.full((len(found), count), np.nan)
    point, low, high, turns = np.full((4, len(found), count, len(angles)), np.nan)
    for setting, attractors in enumerate(found):
        for label, attractor in attractors.items():
            at, x = (setting, label), ends[attractor.runs[0], : len(angles)]
            kinds[label], periods[at], turns[at] = attractor.kind, attractor.period, attractor.turns
            point[at] = np.where(angles, (x + np.pi) % (2 * np.pi) - np.pi, x)
            along, against = attractor.reach.reshape(2, -1)[:, :plain]
            low[at][~angles], high[at][~angles] = -against, along
    by_state = {"point": point, "minimum": low, "maximum": high, "turns": turns + 0.0}
    return {
        "kind": ("label", kinds.astype(str)),
        "period": (*_by_setting(plan, periods, "label"), {"units": "s"}),
        **{name: _by_setting(plan, values, "label", "state") for name, values in by_state.items()},
    }
