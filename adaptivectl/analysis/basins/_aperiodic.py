"""Finds the attractors whose motion never repeats: chaos, and tori.

The runs that are left, but stay in one place, are run again with a derivative and grouped by their
outlines. Nudged copies of a few from each group then run much longer, to show what it is.
"""

import warnings
from typing import NamedTuple

import diffrax
import numpy as np

from ...runs._plan import Plan
from ...runs._starts import Points
from ...runs._survey import typical
from ._attractors import COPIES, MUST_RETURN, Attractor, Settled, nudged, starts_of
from ._orbits import HALVES, Laps
from ._stretching import Stretched, stretched

_LONGER = 10
# A change that is not scaled back may use this share of the range of floating point. It is lost in
# the solver's error once it has shrunk by the second figure, in e-folds.
_HEADROOM, _LOST = 0.6, -12
# A torus nearly repeats after many turns, so a cycle that makes more than these is looked at again.
_TRUSTED_TURNS = 4
# A run stays in one place if its last two fifths share this much of their range.
_OVERLAP = 0.5
# In e-folds: a run seems chaotic above the first, and a long one is so above the second. The length
# of a change along a regular orbit swings with the speed, but by less.
_SEEMS_CHAOTIC, _CHAOTIC = 3.0, 10.0
# Growth must reach this share of what the attractor's exponent leads one to expect.
_LEAST_GROWTH = 0.25
# Volume is kept if it changes by less than this share of the growth.
_VOLUME_KEPT = 0.02
# Shares of an orbit's range: outlines within the first are alike, and a run in chaos may fall
# short by the second.
_ALIKE, _SHORTFALL = 0.1, 0.5
# The same for the nudge on a torus and in chaos, where it need only leave a symmetric subspace.
_NUDGE, _NUDGE_IN_CHAOS = 0.04, 1e-3
# On a torus the moments of copies agree to this share of the nudge, and those of a copy's own two
# halves to the second share of the range, which noise cannot.
_NUDGE_LEFT, _STEADY = 0.05, 1e-4
_LEAST_LAPS = 8
_GROUPS_A_ROUND, _MOST_COMPARED = 4, 256
_REST_BLURS = 10


class _Wanderers(NamedTuple):
    """Runs with their `reach` and `growth` in the last of `HALVES`, their last `level`, and the
    `unit` in each direction: the range, or more in one where the run is at rest.
    """

    runs: np.ndarray
    reach: np.ndarray
    unit: np.ndarray
    growth: np.ndarray
    level: np.ndarray

    def __call__(self, picks: np.ndarray) -> "_Wanderers":
        return _Wanderers(*(values[picks] for values in self))


def with_aperiodic(
    settled: Settled, whole: np.ndarray, found: list[list[Attractor]]
) -> list[list[Attractor]]:
    """The attractors at each setting: those `found` so far, with the chaotic and quasi-periodic."""
    open_ = whole & _stays(settled)
    for trusted in (a for own in found for a in own if a.crossings <= _TRUSTED_TURNS):
        open_[trusted.runs] = False
    if not open_.any():
        return found
    sizes = typical(np.ptp(settled.visited[open_], axis=1))
    try:
        left = _wanderers(settled, np.flatnonzero(open_), sizes)
    except (TypeError, ValueError, NotImplementedError) as error:
        warnings.warn(
            "Chaos and tori are left unresolved, since the model has no forward derivative: "
            + str(error).partition("\n")[0],
            stacklevel=5,
        )
        return found
    new: list[list[Attractor]] = [[] for _ in found]
    samples = len(settled.sweep.plan.starts)
    by_setting = np.split(
        np.arange(len(left.runs)), np.searchsorted(left.runs, samples * np.arange(1, len(found)))
    )
    free = {setting: left(own) for setting, own in enumerate(by_setting) if own.size}
    pending = dict(free)
    while groups := [(setting, g) for setting, own in pending.items() for g in _groups(own)]:
        copies, t1 = _long_copies(settled, [group for _, group in groups], sizes)
        advanced = set()
        for k, (setting, group) in enumerate(groups):
            attractor = _judged(settled, group, copies(slice(k * COPIES, (k + 1) * COPIES)), t1)
            if attractor and not any(_is_same(attractor, other) for other in new[setting]):
                new[setting].append(attractor)
                advanced.add(setting)
        pending = {
            setting: free[setting](_owners(settled, new[setting], free[setting]) < 0)
            for setting in sorted(advanced)
        }
    return [
        _joined(settled, old, own, free[setting]) if own else old
        for setting, (old, own) in enumerate(zip(found, new, strict=True))
    ]


def _stays(settled: Settled) -> np.ndarray:
    before, late = settled.outlines[:, 1], settled.outlines[:, 2:].max(axis=1)
    shared, either = np.minimum(before, late).sum(axis=1), np.maximum(before, late).sum(axis=1)
    rest = settled.shapes.allowances(settled.shapes.coarsest)
    return np.asarray((shared > _OVERLAP * either + rest).any(axis=1))


def _run(settled: Settled, starts: Points, t1: float, sizes: np.ndarray) -> Stretched:
    plan = Plan(settled.sweep.plan.loop, starts, None)
    # A very long run would be taken for a stiff one, for the few of its steps that stability holds.
    batch = settled.sweep.batch
    solver = None if batch.stiff_rows or batch.path == "diffrax" else diffrax.Tsit5()
    options = settled.options | {"progress": None, "solver": solver, "max_steps": None}
    if batch.path == "diffrax":  # which has no forward derivatives of a batch
        options["engine"] = "lanes"
    return stretched(plan, t1, settled.shapes.view, sizes, options)


def _wanderers(settled: Settled, runs: np.ndarray, sizes: np.ndarray) -> _Wanderers:
    again = _run(settled, Points(starts_of(settled.sweep.plan, runs)), settled.t1, sizes)
    reach, shapes = again.outline[:, 1:].max(axis=1), settled.shapes(runs)
    at_rest = _REST_BLURS * shapes.allowances(shapes.coarsest)
    unit = np.maximum(reach.sum(axis=1), at_rest)
    return _Wanderers(runs, reach, unit, again.growth[:, -1], again.level)(np.isfinite(again.level))


def _groups(left: _Wanderers) -> list[_Wanderers]:
    """The largest few sets of like runs, of those that seem chaotic and of the others."""
    groups = []
    for kind in (left.growth > _SEEMS_CHAOTIC, left.growth <= _SEEMS_CHAOTIC):
        picks = np.flatnonzero(kind)
        own = left(np.random.default_rng(0).permutation(picks)[:_MOST_COMPARED])
        gaps = abs(own.reach[:, None] - own.reach).max(axis=2) / own.unit[:, None]
        alike = gaps.max(axis=2) <= _ALIKE
        for _ in range(_GROUPS_A_ROUND):
            if alike.any():
                leader = alike.sum(axis=1).argmax()
                members = np.flatnonzero(alike[leader])
                groups.append(own(members[np.argsort(members != leader, kind="stable")]))
                alike[members], alike[:, members] = False, False
    return groups


def _nudge(group: _Wanderers) -> float:
    return _NUDGE_IN_CHAOS if group.growth[0] > _SEEMS_CHAOTIC else _NUDGE


def _long_copies(
    settled: Settled, groups: list[_Wanderers], sizes: np.ndarray
) -> tuple[Stretched, float]:
    """The copies of each group in turn, and how long they ran."""
    nudges = np.array([_nudge(group) * group.unit[0] for group in groups])
    starts = nudged(settled, [group.runs for group in groups], nudges, wide=False, seed=0)
    room = _HEADROOM * np.log(np.finfo(settled.outlines.dtype).max)
    t1 = settled.t1 * room / max(room / _LONGER, *(group.level.max() for group in groups))
    return _run(settled, starts, t1, sizes), t1


def _judged(settled: Settled, group: _Wanderers, copies: Stretched, t1: float) -> Attractor | None:
    """What most of the copies are on, if that is chaos or a torus that attracts."""
    unit, reach = group.unit[0], copies.outline[:, 1:].max(axis=1)
    stretching = copies.growth > np.maximum(_CHAOTIC, _LEAST_GROWTH * copies.growth[:, ::-1])
    if stretching.any():
        if (stretching[:, 0] & ~stretching[:, 1]).any():  # the chaos is a long transient
            return None
        keeps_volume = abs(copies.swelling) < _VOLUME_KEPT * copies.growth.sum(axis=1)
        kind, passed = "chaotic", stretching.all(axis=1) & ~keeps_volume
        alike = abs(reach[:, None] - reach).max(axis=2) <= _SHORTFALL * unit
    else:
        laps = Laps.of(copies.lap).in_step
        steady = abs(np.diff(copies.moments, axis=1)[:, 0]) <= _STEADY * unit
        kind, passed = "quasi-periodic", steady.all(axis=(1, 2)) & (laps < _LEAST_LAPS)
        late = copies.moments[:, -1]
        alike = abs(late[:, None] - late).max(axis=2) <= _NUDGE_LEFT * _nudge(group) * unit
    together = alike.all(axis=2) & passed & passed[:, None]
    back = together[together.sum(axis=1).argmax()]
    if back.sum() < MUST_RETURN:
        return None
    hull, states = reach[back].max(axis=0), len(settled.shapes.view.angles)
    growth = np.where(copies.level > _LOST, copies.growth.sum(axis=1), np.nan)[back].mean()
    return Attractor(
        group.runs[:1],
        kind,
        np.nan,
        np.full(states, np.nan),
        hull,
        _ALIKE * np.maximum(hull.sum(axis=0), unit),
        settled.shapes.size[group.runs[0]],
        exponent=float(growth / t1 / sum(end - begin for begin, end in HALVES)),
    )


def _is_same(a: Attractor, b: Attractor) -> bool:
    return a.kind == b.kind and bool((abs(a.reach - b.reach) <= a.margin + b.margin).all())


def _owners(settled: Settled, known: list[Attractor], left: _Wanderers) -> np.ndarray:
    """For each run, the position of the nearest attractor that it could be on, or -1."""
    span = settled.t1 * (HALVES[-1][1] - HALVES[-1][0])
    gaps = np.full((len(known), len(left.runs)), np.inf)
    for gap, attractor in zip(gaps, known, strict=True):
        short = (attractor.reach - left.reach) / attractor.margin
        if attractor.kind == "chaotic":
            fits = left.growth > _LEAST_GROWTH * attractor.exponent * span
            fits &= ((short >= -1) & (short <= _SHORTFALL / _ALIKE)).all(axis=(1, 2))
        else:
            fits = (left.growth < _CHAOTIC) & (abs(short) <= 1).all(axis=(1, 2))
        gap[fits] = abs(short[fits]).max(axis=(1, 2))
    return np.where(np.isfinite(gaps).any(axis=0), gaps.argmin(axis=0), -1)


def _joined(
    settled: Settled, old: list[Attractor], new: list[Attractor], free: _Wanderers
) -> list[Attractor]:
    """The new attractors with their runs, and the old ones that did not prove to be among them."""
    owners = _owners(settled, new, free)
    new = [a._replace(runs=free.runs[owners == k]) for k, a in enumerate(new) if k in owners]
    taken = free.runs[owners >= 0]
    kept = [a._replace(runs=a.runs[~np.isin(a.runs, taken)]) for a in old if a.runs[0] not in taken]
    return [*kept, *new]
