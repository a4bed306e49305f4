"""The part of a derivative that autodiff misses where a step crosses a jump in the field.

If a change makes the crossing later, the field of the near side acts for that much longer, and
that of the far side for that much less.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._errors import InputError
from .._system import choose, frozen, underived
from ..events._surfaces import Kind, Surfaces

Field = Callable[[Array, Array], Array]
_SECANT_STEPS = 3
# The two sides are read this far from the surface, as a share of the step.
_CLEARANCE = 1e-5
_STEEPER_BY = 4.0


@jax.custom_jvp
def derivative_of(value: Array) -> Array:
    """Zero, with the derivative that `value` has."""
    return jnp.zeros_like(value)


@derivative_of.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return jnp.zeros_like(primals[0]), _first_order_only(primals[0]) * tangents[0]


@jax.custom_jvp
def _first_order_only(value: Array) -> Array:
    return jnp.ones_like(value)


@_first_order_only.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise InputError(
        "A second derivative cannot follow a switch, or the time of an event, that moves. Take "
        "differences of the first derivative, or smooth the switch, as with tanh(s / width)."
    )


def between(first: PyTree, last: PyTree, fraction: Array) -> PyTree:
    return jax.tree.map(lambda a, b: a + fraction * (b - a), first, last)


def jump_levels(surfaces: Surfaces, start: tuple[Array, Array]) -> Field | None:
    """A function that is zero on each surface where the field may jump, near this `start`."""
    if not {Kind.JUMP, Kind.STAIRS} & surfaces.sources.keys():
        return None

    def levels(t: Array, y: Array) -> Array:
        here = surfaces.by_kind(t, y)
        parts = [here[Kind.JUMP]] if Kind.JUMP in here else []
        if Kind.STAIRS in here:
            foot = jnp.floor(frozen(surfaces.by_kind(*start)[Kind.STAIRS]))
            parts += [here[Kind.STAIRS] - (foot + k) for k in (0, 1)]
        return jnp.concatenate(parts)

    return levels


def flips(before: Array, after: Array) -> Array:
    """A run that begins on a surface, or a break that is one, does not cross it."""
    return (before != 0) & (jnp.sign(before) * after <= 0)


def across_jump(field: Field, start: tuple[Array, Array], end: tuple[Array, Array]) -> Array:
    """The state at `end`, whose derivative takes in the jump, if any, on the way from `start`."""
    levels = jump_levels(Surfaces(field, *start, differentiated=True), start)
    if levels is None:
        return end[1]
    chord = functools.partial(between, *frozen((start, end)))
    crossed = underived(lambda: flips(levels(*start), levels(*end)))

    def along(fraction: Array) -> Array:
        return field(*chord(fraction))

    def level(t: Array, y: Array) -> Array:
        first = crossed & (jnp.cumsum(crossed) == 1)  # any others are the same surface
        return jnp.where(first, levels(t, y), 0).sum()

    def change_per_level() -> tuple[Array, Array]:
        near, far = _sides(lambda fraction: level(*chord(fraction)), start[0])
        sides = (jax.jvp(along, (f,), (jnp.ones_like(f),)) for f in (near, far))
        rates, slopes = zip(*sides, strict=True)
        # A surface need not be a jump: what the slopes on either side explain is none.
        smooth = _STEEPER_BY * (far - near) * (abs(slopes[0]) + abs(slopes[1]))
        jump = rates[1] - rates[0] - (far - near) / 2 * (slopes[0] + slopes[1])
        jump = jnp.where(abs(jump) <= smooth, 0, jump)
        per_level = jump / jax.jvp(level, chord(near), (jnp.ones_like(near), rates[0]))[1]
        # The rest of the step carries the change on.
        t, y = chord(far)
        per_level += (end[0] - t) * jax.jvp(functools.partial(field, t), (y,), (per_level,))[1]
        return jnp.where(jnp.isfinite(per_level), per_level, 0), near

    def correction() -> Array:
        per_level, near = underived(change_per_level)
        return per_level * derivative_of(level(*between(start, end, near)))

    return end[1] + jax.lax.cond(crossed.any(), correction, lambda: jnp.zeros_like(end[1]))


def _sides(level: Callable[[Array], Array], like: Array) -> Any:
    """Fractions just before and just after the zero of `level`, or else 0 and 1."""
    ends = jnp.zeros_like(like), jnp.ones_like(like)
    points = [(fraction, level(fraction)) for fraction in ends]
    for _ in range(_SECANT_STEPS):
        (a, at_a), (b, at_b) = points[-2:]
        root = jnp.clip(jnp.where(at_a == at_b, b, b - at_b * (b - a) / (at_b - at_a)), 0, 1)
        points.append((root, level(root)))
    sides = root - _CLEARANCE, root + _CLEARANCE
    return choose(level(sides[0]) * jnp.sign(level(sides[1])) < 0, sides, ends)
