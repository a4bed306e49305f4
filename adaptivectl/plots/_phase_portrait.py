"""Trajectories in the plane of two states or signals."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .._errors import InputError, positive_number, whole_number
from ..loop import ClosedLoop, Dynamics, Outcome, State
from ..runs._angles import with_angles_found
from ..runs._plan import Plan
from ..runs._simulate import simulate
from ._style import OUTCOME_COLOURS, label, legend, panels

_MOST_TRAJECTORIES = 1000
_ARROWS = 21
_TIMES_PROBED = 16
_STILL_GROWING = 1.5
# A map's pale grey would not show as a line.
_LINE_COLOURS = OUTCOME_COLOURS | {"DIVERGED": "#777777"}


def phase_portrait(
    loop: ClosedLoop,
    starts: Any,
    ax: Any = None,
    *,
    t1: float,
    x: str | None = None,
    y: str | None = None,
    points: int = 2001,
    **options: Any,
) -> Figure:
    """Simulate each start and draw its path, coloured by its outcome. Angles wrap.

    Where the two axes are the loop's whole state, arrows show the direction of motion at time 0.
    On axes that already hold a map, the paths are black and the limits are kept.

    **Arguments:** `loop`, `starts` and `t1`, as for `sweep`; `ax`, the axes; `x` and `y`, states
    or signals, by default the first two states; `points`, how many to draw along a path;
    `options`, those of `simulate`.
    """
    t1, plan = positive_number("t1", t1), Plan(loop, starts, None)
    if plan.count > _MOST_TRAJECTORIES:
        raise InputError(f"There are {plan.count:,} starts. Give {_MOST_TRAJECTORIES:,} or fewer.")
    states = (*loop.plant.state_names, *loop.controller_state_names)
    spare = [name for name in states if name not in (x, y)]
    if len(spare) < [x, y].count(None):
        raise InputError(f"The loop has only the state {states[0]!r}. Name a signal as y.")
    names = [name or spare.pop(0) for name in (x, y)]
    ts = np.linspace(0, t1, whole_number("points", points, least=2))

    def path(loop: ClosedLoop, row: Array) -> tuple[Array, Array, Array]:
        run = simulate(
            loop, dict(zip(plan.starts.names, row, strict=True)), t1=t1, ts=ts, **options
        )
        own = [leaf.reshape(len(ts), -1) for leaf in jax.tree.leaves(run.controller_state)]
        whole = jnp.concatenate([run.x, *own], axis=1)
        by_name = dict(zip(states, whole.T, strict=True))
        values = [by_name[name] if name in by_name else run[name] for name in names]
        for name, value in zip(names, values, strict=True):
            if value.size != len(ts):
                raise InputError(f"{name!r} is a vector. Name one element, as in '{name}[0]'.")
        some = whole[:: -(-len(ts) // _TIMES_PROBED)]
        return jnp.stack([value.ravel() for value in values], axis=1), run.outcome, some

    def run_all(loop: ClosedLoop) -> Any:
        return map(np.array, jax.lax.map(functools.partial(path, loop), plan.rows(0, plan.count)))

    paths, outcomes, seen = run_all(loop)
    loop = with_angles_found(plan, t1, seen, outcomes)
    if loop is not plan.loop:  # a turn is no error, and no escape
        paths, outcomes, _ = run_all(loop)
    figure, (ax,) = panels(ax, size=(4.6, 4.2))
    wraps = np.isin(names, loop.plant.angles)
    if on_map := ax.has_data():
        ax.grid(False)
        limits = np.array([ax.get_xlim(), ax.get_ylim()])
        paths = _wrapped(paths, wraps, limits.mean(axis=1))
    else:
        paths = _wrapped(paths, wraps, np.zeros(2))
        limits = _limits(np.concatenate([paths[:, 0], *paths[_stay(paths, outcomes)]]))
        _draw_arrows(ax, loop, names, limits)
    _draw_paths(ax, paths, outcomes, wraps, on_map)
    ax.set(xlim=limits[0], ylim=limits[1])
    ax.set_xlabel(label(names[0], loop.plant.units))
    ax.set_ylabel(label(names[1], loop.plant.units))
    return figure


def _wrapped(paths: np.ndarray, wraps: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.where(wraps, (paths - centre + np.pi) % (2 * np.pi) - np.pi + centre, paths)


def _stay(paths: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Which paths to make room for: not those that escaped, or are still on their way out."""
    halves = np.array_split(np.abs(paths - paths[:, :1]), 2, axis=1)
    early, late = (half.max(axis=1) for half in halves)
    return (outcomes == Outcome.CONVERGED) | (late <= _STILL_GROWING * early).all(axis=1)


def _limits(points: np.ndarray) -> np.ndarray:
    points = points[np.isfinite(points).all(axis=1)]
    low, high = (points.min(axis=0), points.max(axis=0)) if len(points) else np.zeros((2, 2))
    margin = 0.08 * np.where(high > low, high - low, np.where(high, abs(high), 1))
    return np.column_stack([low - margin, high + margin])


def _draw_paths(
    ax: Axes, paths: np.ndarray, outcomes: np.ndarray, wraps: np.ndarray, on_map: bool
) -> None:
    for path, outcome in zip(paths, outcomes, strict=True):
        colour = "black" if on_map else _LINE_COLOURS[Outcome(outcome).name]
        seams = np.flatnonzero((np.abs(np.diff(path, axis=0))[:, wraps] > np.pi).any(axis=1))
        broken = np.insert(path, seams + 1, np.nan, axis=0)
        ax.plot(*broken.T, "o-", color=colour, linewidth=0.7, markevery=[0], markersize=2.5)
    if not on_map:
        shown = [Outcome(outcome).name for outcome in np.unique(outcomes)]
        keys = [Line2D([], [], color=_LINE_COLOURS[name], label=name.lower()) for name in shown]
        legend(ax, keys, loc="upper right")


def _rates(loop: ClosedLoop, points: Any) -> Array:
    def rate(x: Array) -> Array:
        return Dynamics(loop, x).field(jnp.zeros(()), State(x, None, None), None).x

    return jax.vmap(rate)(points)


def _draw_arrows(ax: Axes, loop: ClosedLoop, names: list[str], limits: np.ndarray) -> None:
    hardware, states = loop.hardware, loop.plant.state_names
    ideal = all(v is None for v in (hardware.sample_time, hardware.lag, hardware.longest_delay))
    if not ideal or loop.controller_state_names or sorted(names) != sorted(states):
        return
    order = [states.index(name) for name in names]
    mesh = np.meshgrid(*(np.linspace(low, high, _ARROWS + 2)[1:-1] for low, high in limits))
    places, spans = np.reshape(mesh, (2, -1)).T, np.diff(limits).ravel()
    rates = np.asarray(_rates(loop, places[:, order]))[:, order]
    # All as long as each other on the page.
    speeds = np.linalg.norm(rates / spans, axis=1, keepdims=True) * 1.6 * _ARROWS
    arrows = rates / np.where((speeds > 0) & np.isfinite(speeds), speeds, np.nan)
    ax.quiver(
        *places.T, *arrows.T, angles="xy", scale_units="xy", scale=1, color="0.8", pivot="mid"
    )
    ax.grid(False)
