"""Groups runs by what they settled on, and keeps the groups that prove to attract."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..engine import Reason
from ..loop import Dynamics
from ._default_start import default_states
from ._orbits import Lap, Outline, Shape, View, allowances
from ._plan import Plan
from ._starts import Points
from ._sweep import Options, Sweep

# Two runs on one attractor may each be an allowance away from it.
_SAME = 2
# A group attracts if most of its nudged copies come back. The nudge is in allowances.
_COPIES, _MUST_RETURN, _NUDGE = 8, 6, 20
# For a narrow basin's sake the test is tried again, with its nudge and its margin both scaled down.
_SCALES = (1.0, 0.1)
# On a continuum, a round in a thousand passes by luck.
_ROUNDS = 3
_PERIODS_AGREE = 0.01
_GROUPS_AT_ONCE = 2**13


class Attractor(NamedTuple):
    """`runs` are numbered as in the plan, and the first of them is the best settled."""

    runs: np.ndarray
    kind: str
    period: float
    turns: np.ndarray
    reach: np.ndarray


class Settled(NamedTuple):
    """A finished sweep, with the outline and the last whole state of each of its runs."""

    sweep: Sweep
    options: Options
    view: View
    shape: Shape
    ends: np.ndarray


def find_attractors(settled: Settled, reasons: np.ndarray) -> list[list[Attractor]]:
    """The attractors at each setting."""
    samples, shape = len(settled.sweep.plan.starts), settled.shape
    steady = ((reasons == Reason.NONE) & (shape.drift <= 1)).reshape(-1, samples)
    groups = [
        group
        for setting, own in enumerate(steady)
        for group in _groups(np.flatnonzero(own) + setting * samples, shape, settled.view)
    ]
    found: list[list[Attractor]] = [[] for _ in steady]
    for first in range(0, len(groups), _GROUPS_AT_ONCE):
        some = {int(group[0]): group for group in groups[first : first + _GROUPS_AT_ONCE]}
        for scale in _SCALES:
            for attractor in _tested(settled, list(some.values()), scale):
                found[attractor.runs[0] // samples].append(attractor)
                del some[attractor.runs[0]]
    return found


def _tested(settled: Settled, groups: list[np.ndarray], scale: float) -> list[Attractor]:
    """The groups that pass every round of nudges."""
    passed = []
    for seed in range(_ROUNDS):
        if groups:
            copies = zip(groups, *_run_nudged(settled, groups, scale, seed), strict=True)
            verdicts = (_confirmed(settled, *own, scale=scale) for own in copies)
            passed = [attractor for attractor in verdicts if attractor]
            groups = [attractor.runs for attractor in passed]
    return passed


def _groups(runs: np.ndarray, shape: Shape, view: View) -> Iterator[np.ndarray]:
    """Each best-settled run that is left, with those whose outline is the same as its own."""
    from scipy.spatial import KDTree

    if not runs.size:
        return
    runs = runs[np.lexsort((shape.drift[runs], ~shape.still[runs]))]
    reach = shape.reach[runs]
    tree, radii = KDTree(reach, balanced_tree=False), _SAME * allowances(view, reach)
    free = np.ones(len(runs), bool)
    for leader in range(len(runs)):
        if free[leader]:
            near = np.sort(tree.query_ball_point(reach[leader], radii[leader].max(), p=np.inf))
            near = near[free[near] & (abs(reach[near] - reach[leader]) <= radii[leader]).all(1)]
            free[near] = False
            yield runs[near]


def _run_nudged(
    settled: Settled, groups: list[Any], scale: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The outline and the lap of copies of each group's runs, as (groups, copies, values)."""
    sweep, options, view, shape, ends = settled
    plan, loop, trial = sweep.plan, sweep.plan.loop, sweep.trial
    states = loop.plant.state_names
    runs = np.concatenate([g[np.arange(_COPIES) * len(g) // _COPIES] for g in groups])
    columns = _columns(plan, runs)
    if Dynamics(loop, Dynamics.default_start(loop)).next_break(jnp.zeros(()), None) is None:
        names = (*states, *loop.controller_state_names)
        columns |= dict(zip(names, ends[runs].astype(float).T, strict=True))
    else:  # going on from the end would replay a step or a fault, so the start is nudged
        columns = default_states(loop, columns, len(runs)) | columns

    # Opposite pairs, so that what attracts from one side only cannot pass.
    nudges = np.random.default_rng(seed).normal(size=(len(runs) // 2, len(states)))
    nudges = np.stack([nudges, -nudges], axis=1).reshape(len(runs), -1)
    nudges *= scale * _NUDGE * allowances(view, shape.reach[runs]).max(axis=1, keepdims=True)
    for name, nudge in zip(states, nudges.T, strict=True):
        columns[name] = columns[name] + nudge
    metrics = {"outline": Outline(view), "lap": Lap(view)}
    options = options | {"progress": None}
    again = Sweep(Plan(loop, Points(columns), None), trial.t1, metrics, options)
    report = again.report(0, len(runs))
    whole = (report["reason"] == Reason.NONE)[:, None]
    outlines, laps = (
        np.where(whole, report["metrics"][name], np.nan).reshape(len(groups), _COPIES, -1)
        for name in metrics
    )
    return outlines, laps


def _columns(plan: Plan, runs: np.ndarray) -> dict[str, Any]:
    """The rows of these runs by name, with a name for each element of a swept array."""
    distinct, repeats = np.unique(runs, return_inverse=True)
    rows = np.concatenate([plan.rows(run, run + 1) for run in distinct.tolist()])[repeats]
    names = [
        column.name + "".join(f"[{k}]" for k in index)
        for column in plan.columns
        for index in np.ndindex(column.shape)
    ]
    return dict(zip(names, rows.T, strict=True))


def _confirmed(
    settled: Settled, group: np.ndarray, outlines: np.ndarray, laps: np.ndarray, *, scale: float
) -> Attractor | None:
    shape, view = settled.shape, settled.view
    reach, copies = shape.reach[group[0]], Shape.of(outlines)
    back = (abs(copies.reach - reach) <= scale * _SAME * allowances(view, reach)).all(axis=1)
    if back.sum() < _MUST_RETURN:
        return None
    if shape.still[group[0]] or copies.still[back].all():
        return Attractor(group, "equilibrium", np.nan, np.zeros(laps.shape[1] - 1), reach)
    laps = laps[back & np.isfinite(laps[:, 0])]
    if len(laps) < _MUST_RETURN:
        return None
    period, *turns = laps[np.argsort(laps[:, 0])[len(laps) // 2]]
    if np.sum(abs(laps[:, 0] / period - 1) <= _PERIODS_AGREE) < _MUST_RETURN:
        return None
    kind = "cycle"
    if view.period is not None:
        kind, period = "periodic response", float(view.period * np.round(period / view.period))
    return Attractor(group, "rotation" if any(turns) else kind, period, np.array(turns), reach)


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
    alike = a.kind == b.kind and np.array_equal(a.turns, b.turns)
    return float(np.linalg.norm(a.reach - b.reach)) if alike else np.inf
