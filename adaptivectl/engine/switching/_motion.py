"""The field in given modes: on a surface, the blend of its two sides that keeps the state there.

Each switch is a surface, and so is each reset, on which a body comes to rest as its impacts crowd
together. The blend is `middle + weights @ pushes`, with one weight for each surface that is held.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._system import choose_lazily, frozen
from ._sites import Sites

# A step that runs past the end of sliding stays smooth until a weight is this large.
_OVERRUN = 4.0


class Mode(enum.IntEnum):
    """`SLIDING` holds a level at zero, and `TANGENT` its rate too, where a switch reaches only the
    second derivative. A run that starts on a surface that does not hold it is `ON` until it moves.
    """

    BELOW = -1
    SLIDING = 0
    ABOVE = 1
    TANGENT = 2
    ON = 3


class Model(eqx.Module):
    """A hybrid ODE on a flat state, as its author wrote it."""

    def results(self, t: Array, y: Array) -> Sequence[Array]:
        """The rate of `y`, and then anything else that is to be blended as it is."""
        raise NotImplementedError

    def resets(self, t: Array, y: Array) -> tuple[Array, Array]:
        """For each reset, the level that fires it by falling through zero, and the new `y`."""
        raise NotImplementedError


class Stance(NamedTuple):
    """For each surface its `mode`, and the `pace` at which it was met, which is a scale for the
    rate of its constraint. A level that leaves zero with no speed has its root made `blunt`, or
    that would be infinitely stiff. For each reset, the direction of its last `impulse`.
    """

    mode: Array
    pace: Array
    blunt: Array
    impulse: Array

    @property
    def held(self) -> Array:
        return (self.mode == Mode.SLIDING) | (self.mode == Mode.TANGENT)

    @property
    def on(self) -> Array:
        return abs(self.mode) != 1

    @property
    def side(self) -> Array:
        return jnp.where(self.on, 0, self.mode)


class Constraints(NamedTuple):
    """What each surface holds at zero, which is its level or else that level's rate.

    Its rate is `drift + response @ weights`, and `play` is its change along the probes. Where a
    level's rate is held, `lifts` are the directions in which the pushes move the level itself.
    """

    value: Array
    drift: Array
    response: Array
    play: Array
    pushes: Array
    lifts: Array


class Motion(NamedTuple):
    """`rate` is that of the state, and `speed` that of each level. `play` is the levels' change
    along the probes, and `scale` a size for each row of the constraints' response.
    """

    results: list[Array]
    rate: Array
    level: Array
    speed: Array
    play: Array
    weights: Array
    scale: Array
    constraints: Constraints


def negligible(like: Array) -> float:
    """A pivot is zero if it is under this share of its row."""
    return float(jnp.finfo(like.dtype).eps) ** 0.58


def solve(response: Array, wanted: Array, held: Array, scale: Array, *, lenient: bool) -> Array:
    """The weights of the surfaces that are `held`. One that has no effect of its own gets none if
    `lenient`, and otherwise one so large, if any is wanted, that the surface is let go.
    """
    count = len(wanted)
    least = negligible(wanted) * scale + float(jnp.finfo(wanted.dtype).tiny) ** 0.4
    matrix = jnp.where(held[:, None] & held, response, -np.eye(count, dtype=wanted.dtype))
    rows = jnp.column_stack([matrix, jnp.where(held, wanted, 0)])
    for k in range(count):
        weak = held[k] & (abs(rows[k, 0]) <= least[k])
        row = rows[k, 1:] / jnp.where(weak, -least[k], rows[k, 0])
        row = jnp.where(weak, 0, row) if lenient else row
        rows = jnp.where((np.arange(count) == k)[:, None], row, rows[:, 1:] - rows[:, :1] * row)
    return rows[:, 0]


def _along(function: Callable[..., Any], t: Array, y: Array, directions: Array) -> Any:
    """The function's value, and its change along each direction. Time goes with the first."""
    times = (np.arange(len(directions)) == 0).astype(y.dtype)
    push = functools.partial(jax.jvp, function, (t, y))
    return jax.vmap(push, out_axes=(None, 0))((times, directions))


class _Reader:
    """One model in one stance."""

    def __init__(self, model: Model, t: Array, y: Array, stance: Stance, on: Array) -> None:
        self.model, self.stance, self.sites = model, stance, Sites(model.results, t, y)
        count = self.sites.count
        self.on, self.blunt, held = on[:count], frozen(stance.blunt), stance.held[:count]
        # The held switches flip one after another, so that the differences add up to the whole.
        flips = np.where(np.arange(count + 1)[:, None] > np.arange(count), -1, 1).astype(y.dtype)
        self.chain = jnp.where(held, flips, stance.side[:count])

    def levels(self, t: Array, y: Array) -> Array:
        own = self.sites.run(t, y, self.chain[0], self.on, blunt=self.blunt)[1]
        return jnp.concatenate([own, self.model.resets(t, y)[0]])

    def sides(self, t: Array, y: Array) -> tuple[list[Array], list[Array | None]]:
        """The middle of each result and, if it varies, half its jump at each switch."""
        run = functools.partial(self.sites.run, t, y, on=self.on, blunt=self.blunt)
        first, base = run(self.chain[0])
        if not self.sites.count:
            return first, [None] * len(first)
        others = jax.vmap(lambda sides: run(sides, base=base)[0])(self.chain[1:])
        middles, halves = [], []
        for own, rest, varies in zip(first, others, self.sites.varies, strict=True):
            middles.append((own + rest[-1]) * 0.5 if varies else own)
            before = jnp.concatenate([jnp.asarray(own)[None], rest[:-1]])
            halves.append((before - rest) * 0.5 if varies else None)
        return middles, halves

    def impulses(self, t: Array, y: Array) -> Array:
        """The direction in which each reset now acts, found from that in which it last did."""
        last = frozen(self.stance.impulse)
        if not len(last):
            return last
        moved = _along(lambda _, y: self.model.resets(t, y)[1], t, y, last)[1]
        return jnp.stack([moved[k, k] for k in range(len(last))]) - last

    def tangent(self, t: Array, y: Array, directions: Array, first: Constraints) -> Constraints:
        """`first`, with the rows of the surfaces that hold their level's rate."""

        def speed(t: Array, y: Array) -> tuple[Array, Array]:
            middle = self.sides(t, y)[0][0]
            return jax.jvp(self.levels, (t, y), (jnp.ones_like(t), middle))[1], middle

        (value, _), (changes, lifts) = _along(speed, t, y, directions)
        second = _constraints(value, changes, first.pushes)
        chosen = self.stance.mode == Mode.TANGENT
        rows = (jnp.where(chosen, b.T, a.T).T for a, b in zip(first[:4], second[:4], strict=True))
        value, drift, response, play = rows
        # An impulse has no size of its own, so it is given the one at which a weight is about 1.
        resting = chosen & (np.arange(len(chosen)) >= self.sites.count)
        size = jnp.where(resting, -self.stance.pace / jnp.where(resting, response.diagonal(), 1), 1)
        pushes, lifts = (v * size[:, None] for v in (first.pushes, lifts[1 : 1 + len(chosen)]))
        return Constraints(value, drift, response * size, play, pushes, lifts)


def _constraints(value: Array, changes: Array, pushes: Array) -> Constraints:
    response, probed = changes[1 : 1 + len(value)].T, changes[1 + len(value) :]
    play = frozen(abs(probed).sum(0))
    return Constraints(value, changes[0], response, play, pushes, jnp.zeros_like(pushes))


@eqx.filter_jit  # so that a model is read once, however often a step looks at it
def motion(model: Model, t: Array, y: Array, stance: Stance, on: Array, probes: Array) -> Motion:
    """`on` marks the levels that count as zero. `probes` are changes in `y` that mean nothing."""
    reader = _Reader(model, t, y, stance, on)
    (middles, halves), count = reader.sides(t, y), reader.sites.count
    switches = jnp.zeros_like(y, shape=(count, y.size)) if halves[0] is None else halves[0]
    pushes = jnp.concatenate([switches, reader.impulses(t, y)])
    directions = jnp.concatenate([middles[0][None], pushes, probes])
    levels, changes = _along(reader.levels, t, y, directions)
    first = _constraints(levels, changes, pushes)
    tangent = stance.mode == Mode.TANGENT
    found = jax.lax.cond(
        tangent.any(), lambda: reader.tangent(t, y, directions, first), lambda: first
    )
    scale = frozen(jnp.where(stance.held, abs(found.response), 0).sum(1) + stance.pace)
    weights = solve(found.response, -found.drift, stance.held, scale, lenient=False)
    # A step may run on past the end of sliding, but nothing that is shown may.
    shown = jnp.clip(weights[:count], -1, 1)
    results = [
        middle if half is None else middle + jnp.tensordot(shown, half, 1)
        for middle, half in zip(middles, halves, strict=True)
    ]
    bounded = jnp.concatenate([jnp.clip(weights[:count], -_OVERRUN, _OVERRUN), weights[count:]])
    rate, speed = middles[0] + bounded @ found.pushes, first.drift + first.response @ weights
    # A stage of a step is a little off the constraint, which must not move the level.
    lifted = rate + solve(found.response, -found.value, tangent, scale, lenient=True) @ found.lifts
    rate = choose_lazily(tangent.any(), lifted, rate)
    return Motion(results, rate, first.value, speed, first.play, weights, scale, found)


@eqx.filter_jit
def one_side(model: Model, t: Array, y: Array, stance: Stance) -> tuple[list[Array], Array]:
    """The results on one side of each held surface, and the levels. It shows no switch."""
    reader = _Reader(model, t, y, stance, stance.on)
    results, levels = reader.sites.run(t, y, reader.chain[0], reader.on)
    return results, jnp.concatenate([levels, model.resets(t, y)[0]])


class Layout(eqx.Module):
    """What is fixed about a model's surfaces: see `Sites`. Its resets come after its switches."""

    switches: int = eqx.field(static=True)
    resets: int = eqx.field(static=True)
    _together: tuple[tuple[bool, ...], ...] = eqx.field(static=True)
    _holds: tuple[bool, ...] = eqx.field(static=True)

    @property
    def count(self) -> int:
        return self.switches + self.resets

    @property
    def together(self) -> np.ndarray:
        whole = np.eye(self.count, dtype=bool)
        whole[: self.switches, : self.switches] = self._together
        return whole

    @property
    def is_round(self) -> np.ndarray:
        return self.together.sum(1) > 1

    @property
    def is_reset(self) -> np.ndarray:
        return np.arange(self.count) >= self.switches

    @property
    def holds(self) -> np.ndarray:
        return np.array([*self._holds, *[False] * self.resets])

    def squares(self, values: Array) -> Array:
        """For each surface, the square of its value, or of the norm of the vector it is in."""
        if not self.is_round.any():
            return values**2
        return jnp.where(self.together, values**2, 0).sum(1)


@eqx.filter_jit
def _layout(model: Model, t: Array, y: Array) -> Layout:
    sites = Sites(model.results, t, y)
    together, holds = tuple(map(tuple, sites.together.tolist())), tuple(sites.holds.tolist())
    return Layout(sites.count, len(model.resets(t, y)[0]), together, holds)


def layout_of(model: Model, t: Array, y: Array) -> Layout:
    return eqx.filter_eval_shape(_layout, model, t, y)  # type: ignore[no-any-return]
