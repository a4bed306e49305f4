"""Groups runs by what they settled on, and keeps the groups that prove to attract."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...loop import Dynamics
from ...runs._default_start import default_states
from ...runs._plan import Plan
from ...runs._starts import Points
from ...runs._survey import finished, typical
from ...runs._sweep import Options, Sweep
from ._orbits import Lap, Laps, Outline
from ._shapes import SETTLED, Shapes

# Two runs on one attractor may each be an allowance away from it.
_SAME = 2
# A group attracts if most of its nudged copies come back. The nudge is in allowances.
COPIES, MUST_RETURN, _NUDGE = 8, 6, 20
# For a narrow basin's sake the test is tried again, with its nudge and its margin both scaled down.
_SCALES = (1.0, 0.1)
# In units of a run's last motion: how far it may be from its end when attractors are told apart,
# and when it joins one, which a slow mode may keep it further from.
_SHARP, _LOOSE = 3, 100
# On a continuum, a round in a thousand passes by luck.
_ROUNDS = 3
_PERIODS_AGREE = 0.01
_GROUPS_AT_ONCE, _ROWS_AT_ONCE = 2**13, 2**12


class Attractor(NamedTuple):
    """`runs` are numbered as in the plan, and the first of them is the best settled. A reach
    within `margin` of `reach` is the same, and `size` is that of the first run. A cycle
    has the `crossings` of its `Laps`, and a motion that does not repeat has an `exponent`.
    """

    runs: np.ndarray
    kind: str
    period: float
    turns: np.ndarray
    reach: np.ndarray
    margin: np.ndarray
    size: np.ndarray
    crossings: float = 0
    exponent: float = np.nan


class Settled(NamedTuple):
    """A finished sweep, with each run's shape, its `Outline` and the `Visited` of its state."""

    sweep: Sweep
    options: Options
    shapes: Shapes
    outlines: np.ndarray
    visited: np.ndarray

    @property
    def t1(self) -> float:
        return float(self.sweep.trial.t1)


class _Test(NamedTuple):
    """The `allowances` of every run, the `scale` of the nudges, and whether the test is `sharp`."""

    allowances: np.ndarray
    scale: float
    sharp: bool


def find_attractors(settled: Settled, whole: np.ndarray) -> list[list[Attractor]]:
    """The attractors at each setting, from the runs that are `whole`.

    Runs are first told apart as sharply as they have settled, so that a long way to come hides
    nothing. What is left is tried coarsely, which allows for noise and for a dead zone.
    """
    shapes, samples = settled.shapes, len(settled.sweep.plan.starts)
    steady = (whole & (shapes.blur <= shapes.coarsest)).reshape(-1, samples)
    left = [np.flatnonzero(own) + setting * samples for setting, own in enumerate(steady)]
    usual = np.repeat([typical(shapes.size[runs]) for runs in left], samples, axis=0)

    def within(motions: float) -> np.ndarray:
        blur = shapes.coarsest if shapes.view.tolerance else motions * shapes.blur
        return shapes.allowances(np.minimum(blur, shapes.coarsest))

    loose = within(_LOOSE)
    at_rest = shapes._replace(size=np.maximum(shapes.size, usual)).allowances(shapes.coarsest)
    coarse = np.where(shapes.still[:, None], at_rest, loose)
    tests = [] if shapes.view.tolerance else [_Test(within(_SHARP), 1.0, sharp=True)]
    found: list[list[Attractor]] = [[] for _ in left]
    for test in (*tests, *(_Test(coarse, scale, sharp=False) for scale in _SCALES)):
        groups = [group for runs in left for group in _groups(runs, shapes, test.allowances)]
        for first in range(0, len(groups), _GROUPS_AT_ONCE):
            for new in _tested(settled, groups[first : first + _GROUPS_AT_ONCE], test):
                known = found[new.runs[0] // samples]
                if _nearest(known, new.reach[None], new.margin[None])[0] < 0:
                    known.append(new)
        for setting, known in enumerate(found):
            runs, allowed = left[setting], np.maximum(loose, test.allowances * (not test.sharp))
            runs = np.setdiff1d(runs, np.concatenate([runs[:0], *(a.runs for a in known)]))
            nearest = _nearest(known, shapes.reach[runs], allowed[runs])
            known[:] = [
                a._replace(runs=np.r_[a.runs, runs[nearest == k]]) for k, a in enumerate(known)
            ]
            # Beside an attractor, a coarse test would pass whatever the run rests on.
            left[setting] = runs[_nearest(known, shapes.reach[runs], coarse[runs]) < 0]
    return found


def _nearest(known: list[Attractor], reach: np.ndarray, allowances: np.ndarray) -> np.ndarray:
    """For each reach, the position of the nearest attractor that it could be on, or -1."""
    least, nearest = np.ones(len(reach)), np.full(len(reach), -1)
    for position, attractor in enumerate(known):
        allowed = np.maximum(_SAME * allowances, attractor.margin)
        gaps = abs(reach - attractor.reach).max(1) / np.where(allowed > 0, allowed, np.inf)
        nearer = gaps.max(1) <= least
        least[nearer], nearest[nearer] = gaps.max(1)[nearer], position
    return nearest


def _tested(settled: Settled, groups: list[np.ndarray], test: _Test) -> list[Attractor]:
    """The groups that pass every round of nudges."""
    passed = []
    for seed in range(_ROUNDS):
        if groups:
            copies = zip(groups, *_run_nudged(settled, groups, test, seed), strict=True)
            verdicts = (_confirmed(settled.shapes, *own, test=test) for own in copies)
            passed = [attractor for attractor in verdicts if attractor]
            groups = [attractor.runs for attractor in passed]
    return passed


def _groups(runs: np.ndarray, shapes: Shapes, allowances: np.ndarray) -> Iterator[np.ndarray]:
    """Each best-settled run that is left, with those whose outline is the same as its own.

    Runs that cannot be told from an earlier leader make no group.
    """
    from scipy.spatial import KDTree

    if not runs.size:
        return
    runs = runs[np.argsort(shapes.blur[runs], kind="stable")]
    reach, radii = shapes.reach[runs].reshape(len(runs), -1), np.tile(_SAME * allowances[runs], 2)
    units = np.where(radii.any(0), typical(radii), 1)
    reach, radii = (reach - reach[0]) / units, radii / units
    tree = KDTree(reach, balanced_tree=False)
    free, leads = np.ones(len(runs), bool), np.zeros(len(runs), bool)
    for leader in range(len(runs)):
        if free[leader]:
            near = np.sort(tree.query_ball_point(reach[leader], radii[leader].max(), p=np.inf))
            near = near[(abs(reach[near] - reach[leader]) <= radii[leader]).all(1)]
            if not leads[near].any():
                leads[leader] = True
                yield runs[near[free[near]]]
            free[near] = False


def nudged(
    settled: Settled, groups: list[np.ndarray], nudges: np.ndarray, *, wide: bool, seed: int
) -> Points:
    """Starts for `COPIES` of each group's runs, moved by about its `nudges` in each direction.

    With `wide`, the controller's state is moved too, by a share of its travel.
    """
    plan, visited = settled.sweep.plan, settled.visited
    loop = plan.loop
    names = states = loop.plant.state_names
    runs = np.concatenate([g[np.arange(COPIES) * len(g) // COPIES] for g in groups])
    columns = starts_of(plan, runs)
    sizes = np.repeat(settled.shapes.view.by_state(nudges), COPIES, axis=0)
    travel = wide * SETTLED * np.ptp(visited[runs], axis=1)
    dynamics = Dynamics(loop, Dynamics.default_start(loop))
    # An end state does not hold what is in a delay line.
    if not dynamics.recorded_fractions and dynamics.next_break(jnp.zeros(()), None) is None:
        names = (*states, *loop.controller_state_names)
        columns |= dict(zip(names, visited[runs, -1].astype(float).T, strict=True))
        sizes = np.hstack([sizes, travel[:, len(states) :]])
    else:  # going on from the end would replay a step or a fault, so the start is nudged
        sizes = np.maximum(sizes, _SCALES[-1] * travel[:, : len(states)])

    # Opposite pairs, so that what attracts from one side only cannot pass.
    moves = np.random.default_rng(seed).normal(size=(len(runs) // 2, len(names)))
    moves = sizes * np.stack([moves, -moves], axis=1).reshape(len(runs), -1)
    return Points(columns | {n: columns[n] + move for n, move in zip(names, moves.T, strict=True)})


def _run_nudged(
    settled: Settled, groups: list[Any], test: _Test, seed: int
) -> tuple[list[Shapes], np.ndarray]:
    """The shapes of copies of each group's runs, and their laps as (groups, copies, values)."""
    sweep, view = settled.sweep, settled.shapes.view
    nudges = test.scale * _NUDGE * test.allowances[[group[0] for group in groups]]
    # A sharp test must also fail where the plant's rest moves with the weights, however little.
    starts = nudged(settled, groups, nudges, wide=test.sharp, seed=seed)
    metrics = {"outline": Outline(view), "lap": Lap(view)}
    options = settled.options | {"progress": None}
    again = Sweep(Plan(sweep.plan.loop, starts, None), sweep.trial.t1, metrics, options)
    report = again.report(0, len(starts))
    outlines, laps = (report["metrics"][name] for name in metrics)
    outlines[~finished(report, sweep.trial.t1)] = np.nan
    copies = Shapes.of(view, outlines, 0)
    each = [copies(slice(first, first + COPIES)) for first in range(0, len(starts), COPIES)]
    return each, laps.reshape(len(groups), COPIES, -1)


def starts_of(plan: Plan, runs: np.ndarray) -> dict[str, Any]:
    """These runs' values by name: all the plant's states, and each element of what else varies."""
    distinct, repeats = np.unique(runs, return_inverse=True)
    blocks = np.split(distinct, np.flatnonzero(np.diff(distinct // _ROWS_AT_ONCE)) + 1)
    rows = np.vstack([plan.rows(b[0], b[-1] + 1)[b - b[0]] for b in blocks])[repeats]
    names = [
        column.name + "".join(f"[{k}]" for k in index)
        for column in plan.columns
        for index in np.ndindex(column.shape)
    ]
    columns = dict(zip(names, rows.T, strict=True))
    return default_states(plan.loop, columns, len(runs)) | columns


def _confirmed(
    shapes: Shapes, group: np.ndarray, copies: Shapes, laps: np.ndarray, *, test: _Test
) -> Attractor | None:
    view, reach, still = shapes.view, shapes.reach[group[0]], shapes.still[group[0]]
    margins = np.broadcast_to(test.allowances[group[0]], copies.reach[:, 0].shape)
    if still and not view.tolerance:  # a nudge may stir a state that the run itself left alone
        stirred = copies._replace(reach=np.zeros_like(copies.reach)).allowances(SETTLED)
        margins = np.maximum(margins, stirred)
    margins = _SAME * margins
    back = (abs(copies.reach - reach).max(1) <= test.scale * margins).all(axis=1)
    if back.sum() < MUST_RETURN:
        return None
    where = reach, margins[back].min(0), shapes.size[group[0]]
    if still or copies.still[back].all():
        return Attractor(group, "equilibrium", np.nan, np.zeros(len(view.angles)), *where)
    laps = laps[back & np.isfinite(laps[:, 0])]
    if len(laps) < MUST_RETURN:
        return None
    period, crossings, _, turns = Laps.of(laps[np.argsort(laps[:, 0])[len(laps) // 2]])
    if np.sum(abs(laps[:, 0] / period - 1) <= _PERIODS_AGREE) < MUST_RETURN:
        return None
    kind = "cycle"
    if view.period is not None:
        kind, period = "periodic response", float(view.period * np.round(period / view.period))
    return Attractor(group, "rotation" if any(turns) else kind, period, turns, *where, crossings)


def numbered(found: list[list[Attractor]]) -> list[dict[int, Attractor]]:
    """Each setting's attractors by label, with equilibria first and then the larger basins.

    An attractor takes the label of the nearest of its kind at an earlier setting.
    """
    from scipy.optimize import linear_sum_assignment

    latest: dict[int, Attractor] = {}
    labelled = []
    for attractors in found:
        ranked = sorted(attractors, key=lambda a: (a.kind != "equilibrium", -len(a.runs)))
        cost = np.array([[_gap(new, old) for old in latest.values()] for new in ranked])
        cost = cost.reshape(len(ranked), len(latest))
        pairs = zip(*linear_sum_assignment(np.minimum(cost, 1e12)), strict=True)
        earlier = {new: int(old) for new, old in pairs if np.isfinite(cost[new, old])}
        own = {}
        for position, attractor in enumerate(ranked):
            label = earlier.get(position, len(latest))
            latest[label] = own[label] = attractor
        labelled.append(own)
    return labelled


def _gap(a: Attractor, b: Attractor) -> float:
    alike = a.kind == b.kind and np.array_equal(a.turns, b.turns, equal_nan=True)
    change = (a.reach - b.reach)[:, : a.size.size] / (a.size + b.size)
    return float(np.linalg.norm(change)) if alike else np.inf
