"""Finds the runs with a jump whose movement their derivative would miss.

`across_jump` mends the derivative where the field crosses one surface. That leaves a jump at a
break, one inside a loop or a callback, two at once, and one that a tally
may land on. A model is first read for switches. Only if it has one is it run again, with each step
bisected to tell a real jump from a continuous kink.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..._errors import InputError
from ...compiler import in_rings, subroutine, without_rings
from .._gauge import resolution
from .._system import (
    Ending,
    Event,
    Leeway,
    Span,
    Stop,
    System,
    Wrapper,
    choose,
    lesser,
    random_shares,
)
from ..events._dependence import Trait, traits_of
from ..events._lookout import HIGHEST_STAIR
from ..events._surfaces import Kind, Surfaces
from ._crossing import between, flips, jump_levels
from ._guard import random_direction

# A change that survives the last few halvings of a step is a jump. That of a kink falls by 64.
_HALVINGS, _LAST_HALVINGS = 20, 6
# A jump at the very start of a step is a known break, or a start that rests on the switch.
_FIRST_FRACTION = 1e-6
_SAME_DELAY = 0.01


class _Suspects(NamedTuple):
    """Whether to look within steps and across breaks, and which leaves of memory can move."""

    steps: bool
    breaks: bool
    moving: tuple[bool, ...]


def _suspects(nudged: Callable[[Array], System]) -> _Suspects:
    """`nudged(size)` is the system, with everything that is differentiated moved by `size`."""

    def each(trait: Trait, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda _: trait, tree)

    def jumps(traits: PyTree) -> bool:
        return any(Trait.JUMPS in trait for trait in jax.tree.leaves(traits))

    zero = jnp.zeros(())
    y, memory = jax.eval_shape(lambda size: nudged(size).initial(), zero)
    field = traits_of(lambda size, *at: nudged(size).plain_field(*at), zero, zero, y, memory)
    cross = traits_of(lambda size, *at: nudged(size).cross_break(*at), zero, zero, y, memory)
    given, held = (Trait.MOVES, Trait.NONE, each(Trait.MOVES, y)), each(Trait.NONE, memory)
    for _ in jax.tree.leaves(memory):  # each break can pass the movement on to one more leaf
        held = jax.tree.map(lambda trait: trait & Trait.MOVES, cross(*given, held)[1])
    # What is in a ring was looked at as it went in.
    pairs = zip(jax.tree.leaves(held), in_rings(memory), strict=True)
    moving = tuple(bool(trait) and not in_ring for trait, in_ring in pairs)
    recorded = eqx.filter_eval_shape(lambda size: bool(nudged(size).recorded_fractions), zero)
    steps = jumps(field(*given, each(Trait.MOVES, memory) if recorded else held))
    return _Suspects(steps, jumps(cross(*given, held)) or (steps and any(moving)), moving)


class _Probe(NamedTuple):
    """A weighted sum of all elements, so that the search itself works on single numbers."""

    fraction: Array
    value: Array
    slope: Array


def _bisect(along: Callable[[Array, Array], PyTree], like: Array) -> tuple[Array, list[Array]]:
    """The size of each element's jump between the fractions 0 and 1, and its two sides.

    `along` takes a fraction, and a share by which to change the state there.
    """
    noise, zero = np.sqrt(jnp.finfo(like.dtype).eps).item(), jnp.zeros_like(like)

    @subroutine
    def pushed(fraction: Array, *direction: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda *at: ravel_pytree(along(*at))[0], (fraction, zero), direction)

    def evaluate(fraction: Array, weights: Array) -> tuple[Array, _Probe]:
        flat = pushed(fraction, zero + 1, zero)
        terms = (weights * each for each in flat)
        sums = (jnp.where(jnp.isfinite(each), each, 0).sum() for each in terms)
        return flat[0], _Probe(fraction, *sums)

    ends = jnp.full_like(like, _FIRST_FRACTION), jnp.ones_like(like)
    ones = jnp.ones_like(jax.eval_shape(lambda: ravel_pytree(along(like, zero))[0]))
    size = sum(jnp.abs(evaluate(end, ones)[0]) for end in ends)
    weights = random_direction(ones) / jnp.where(size > 0, size, jnp.inf)

    def unexplained(a: _Probe, b: _Probe) -> Array:
        return jnp.abs(b.value - a.value - (b.fraction - a.fraction) * (a.slope + b.slope) / 2)

    def halve(_: Any, sides: tuple[_Probe, ...]) -> tuple[_Probe, ...]:
        low, high = sides
        middle = evaluate((low.fraction + high.fraction) / 2, weights)[1]
        left = unexplained(low, middle) > unexplained(middle, high)
        return choose(left, (low, middle), (middle, high))

    def change(sides: tuple[_Probe, ...]) -> Array:
        low, high = (evaluate(side.fraction, weights)[0] for side in sides)
        return jnp.abs(high - low)

    wide = jax.lax.fori_loop(0, _HALVINGS, halve, tuple(evaluate(f, weights)[1] for f in ends))
    narrow = jax.lax.fori_loop(0, _LAST_HALVINGS, halve, wide)
    left = change(narrow)
    shaken = (pushed(side.fraction, zero, zero + resolution(like.dtype))[1] for side in narrow)
    rounding = noise * size + sum(jnp.where(jnp.isfinite(v), abs(v), 0) for v in shaken)
    jumps = jnp.where((left > change(wide) / 2) & (left > rounding), left, 0)
    return jumps, [side.fraction for side in narrow]


def _fine_stairs(along: Callable[[Array, Array], PyTree], like: Array) -> Array:
    """Whether `along` climbs stairs that are too fine for bisection to find."""
    zero, one = jnp.zeros_like(like), jnp.ones_like(like)
    surfaces = Surfaces(lambda fraction, _: ravel_pytree(along(fraction, zero))[0], zero, zero)
    if Kind.STAIRS not in surfaces.sources:
        return jnp.bool_(False)
    first, last = (surfaces.by_kind(fraction, zero)[Kind.STAIRS] for fraction in (zero, one))
    return ((abs(first) > HIGHEST_STAIR) & (abs(last - first) > 1)).any()


def _changed(tree: PyTree, share: Array) -> PyTree:
    random = np.random.default_rng(0)
    return jax.tree.map(lambda v: v + v * (share * random_shares(random, v)), tree)


def _nudge(like: Array) -> float:
    """Far more than a bisected step, and far less than any real change."""
    return float(jnp.finfo(like.dtype).eps) ** 0.4


class _Tally(NamedTuple):
    """`past` has `y` and the moving memory at the last two breaks, which span a whole sample
    even where a delay puts another break inside it.
    """

    inner: PyTree
    first_jump: Array
    past: tuple[PyTree, PyTree]


class Watched(Wrapper):
    """`system`, reporting the `reason` for its end and the time of its `first_jump`.

    In `nudged` the differentiated parameters are slightly changed: by `bind`, if they are the
    positions `wrt` of a row.
    """

    nudged: System
    suspects: _Suspects = eqx.field(static=True)
    wrt: tuple[int, ...] = eqx.field(static=True, default=())

    @classmethod
    def if_suspect(cls, system: System, columns: int, wrt: tuple[int, ...]) -> Self | None:
        """The watched system, or None if no switch in it depends on what is differentiated."""
        suspects = _row_suspects(system, columns, wrt)
        return cls(system, system, _Suspects(*suspects), wrt) if any(suspects[:2]) else None

    def refuse_jumps(self, reports: PyTree, starts: int) -> None:
        """Raise if one of a batch's runs met a jump. A run that diverged has no derivative."""
        diverged = np.isin(reports["reason"], (Stop.ESCAPED, Stop.LIMIT))
        for run in np.flatnonzero(np.isfinite(reports["first_jump"]) & ~diverged)[:1]:
            time, start = reports["first_jump"][run], run % starts
            where = f"at t = {time:.4g}, start {start}"
            raise InputError(f"The gradient is refused: {where} {self.system.jump_refusal}")

    def bind(self, row: Array) -> Self:
        moved = row + _nudge(row) * random_direction(row) * np.isin(range(row.size), self.wrt)
        return type(self)(self.system.bind(row), self.system.bind(moved), self.suspects)

    def initial(self) -> tuple[PyTree, PyTree]:
        return self.system.initial()

    def field(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        return self.system.field(t, y, memory)

    def watched(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        return self.system.watched(t, y, memory)

    def guards(self, t: Array, y: PyTree, memory: PyTree, leeway: Leeway) -> Array:
        return self.system.guards(t, y, memory, leeway)

    def switch(self, event: Event, y: PyTree, memory: PyTree) -> tuple[PyTree, PyTree]:
        return self.system.switch(event, y, memory)

    def settle(self, t: Array, y: PyTree, memory: PyTree, leeway: Leeway) -> Any:
        return self.system.settle(t, y, memory, leeway)

    def scales(self, y: PyTree) -> PyTree:
        return self.system.scales(y)

    def coupled(self, y: PyTree) -> PyTree:
        return self.system.coupled(y)

    def next_break(self, t: Array, memory: PyTree) -> Array:
        return self.system.next_break(t, memory)

    def cross_break(self, t: Array, y: PyTree, memory: PyTree) -> tuple[PyTree, PyTree]:
        return self.system.cross_break(t, y, memory)

    def start_tally(self, y: PyTree, memory: PyTree) -> _Tally:
        point = self._moving(y, memory) if self.suspects.breaks else None
        never = jnp.full_like(self.t1, jnp.inf)
        return _Tally(self.system.start_tally(y, memory), never, (point, point))

    def observe(self, tally: _Tally, span: Span) -> _Tally:
        jumped, past = jnp.bool_(False), tally.past
        if self.suspects.steps:
            jumped |= self._jumps_within(span)
        if self.suspects.breaks:
            point = self._moving(span.at(1.0)[1], span.memory)
            at_break = span.t1 >= self.system.next_break(span.t0, span.memory)
            jumped |= self._jumps_since(past[0], point, span)
            past = choose(at_break, (past[1], point), past)
        first_jump = lesser(jnp.where(jumped, span.t1, jnp.inf), tally.first_jump)
        return _Tally(self.system.observe(tally.inner, span), first_jump, past)

    def _jumps_within(self, span: Span) -> Array:
        path = functools.partial(between, span.at(0.0), span.at(1.0))

        def rate(fraction: Array, share: Array) -> PyTree:
            t, y = _changed(path(fraction), share)
            return self.system.plain_field(t, y, span.memory)

        jumps, (low, high) = _bisect(rate, span.t1)
        ends = span.at(0.0)[1], span.at(1.0)[1]
        shift = random_direction(jax.tree.map(lambda a, b: abs(a) + abs(b - a), *ends))

        def nudged(fraction: Array) -> Array:
            t, y = path(fraction)
            y = jax.tree.map(lambda v, d: v + _nudge(t) * d, y, shift)
            return ravel_pytree(self.nudged.plain_field(t, y, span.memory))[0]

        # A jump that stays put when all else is nudged is fixed in time, and does no harm.
        moves = (jnp.abs(nudged(high) - nudged(low)) < jumps / 2).any()
        if not self.system.reads_within_steps:
            moves &= ~self._is_one_surface(span.at(0.0), span.at(1.0), shift, span.memory)
        return moves | _fine_stairs(rate, span.t1)

    def _is_one_surface(self, near: Any, far: Any, shift: PyTree, memory: PyTree) -> Array:
        """Whether a known surface lies between these points, and any others move as it does."""
        (t, y), unravel = near, ravel_pytree(near[1])[1]
        start, end = ((point[0], ravel_pytree(point[1])[0]) for point in (near, far))

        def levels(system: System) -> Any:
            def field(t: Array, y: Array) -> Array:
                return ravel_pytree(system.plain_field(t, unravel(y), memory))[0]

            return jump_levels(Surfaces(field, *start, differentiated=True), start)

        if (own := levels(self.system)) is None:
            return jnp.bool_(False)
        crossed = flips(own(*start), own(*end))
        moved = levels(self.nudged)(t, start[1] + _nudge(t) * ravel_pytree(shift)[0]) - own(*start)
        delays = (
            moved
            / jax.jvp(own, start, (jnp.ones_like(t), ravel_pytree(self.field(t, y, memory))[0]))[1]
        )
        least, most = (jnp.where(crossed, sign * delays, jnp.inf).min() * sign for sign in (1, -1))
        return crossed.any() & (most - least <= _SAME_DELAY * abs(most))

    def _jumps_since(self, then: PyTree, now: PyTree, span: Span) -> Array:
        """Whether what follows a break jumps, as the state goes in a line from then to now."""
        leaves = jax.tree.leaves(span.memory)
        tree = jax.tree.structure(span.memory)

        def following(fraction: Array, share: Array) -> PyTree:
            y, moving = _changed(between(then, now, fraction), share)
            memory = jax.tree.unflatten(tree, eqx.combine(moving, leaves))
            rate = self.system.plain_field(span.at(1.0)[0], y, memory)
            return rate, without_rings(self.system.cross_break(span.t1, y, memory))

        return (_bisect(following, span.t1)[0] > 0).any() | _fine_stairs(following, span.t1)

    def _moving(self, y: PyTree, memory: PyTree) -> PyTree:
        return y, eqx.filter(jax.tree.leaves(memory), list(self.suspects.moving))

    def check(self, y: PyTree, tally: _Tally) -> Array:
        return self.system.check(y, tally.inner)

    def report(self, ending: Ending) -> PyTree:
        return {"reason": ending.reason, "first_jump": ending.tally.first_jump}

    def sample(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        return self.system.sample(t, y, memory)


@eqx.filter_jit  # so that a model is read once
def _row_suspects(system: System, columns: int, wrt: tuple[int, ...]) -> _Suspects:
    return _suspects(lambda size: system.bind(size + jnp.zeros(columns)))


def refusing_jumps(system: System, tangents: PyTree, run: Callable[[System], PyTree]) -> System:
    """`system`, made to raise when it is used if its run meets a jump. `run` gives a report.

    The leaves that are differentiated are those whose entry in `tangents` is not None.
    """
    arrays, rest = eqx.partition(system, eqx.is_inexact_array)
    fixed = eqx.combine(jax.lax.stop_gradient(arrays), rest)
    direction = random_direction(fixed, tangents)

    def nudged(size: Any) -> System:
        return eqx.apply_updates(fixed, jax.tree.map(lambda d: size * d, direction))

    suspects = _suspects(nudged)
    if not (suspects.steps or suspects.breaks):
        return system
    report = run(Watched(fixed, nudged(_nudge(fixed.t1)), suspects))
    jumped = jnp.isfinite(report["first_jump"])
    return eqx.error_if(system, jumped, f"The gradient is refused: the run {system.jump_refusal}")
