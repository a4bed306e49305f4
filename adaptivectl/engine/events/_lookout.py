"""Tells whether a step could have passed over something that none of its stages saw.

Error control sees a lone switch, since the field differs at the step's two ends. It misses a band
between two switches, and a smooth pulse between two stages. The argument of each function in the
field is far smoother than the field itself, so four points along the step bound it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._system import choose, greater, lesser
from ..methods._curves import bezier_handles
from ._surfaces import Kind, Source, Surfaces

# A switch may be crossed only this early in a step. Later, the error estimate has blind spots.
_EARLY = 0.12
# How far an argument may move in a step, and the exponent beyond which nothing is left to see.
_EXPONENT_STEP, _PHASE_STEP, _ARC_STEP, _SATURATED = 2.0, 3.0, 2.0, 40.0
# A cubic through four points of an even power misses its turn by under this share of its range.
_POWER_MARGIN = 1 / 64
# Stairs in the state this far from their foot are a fine quantiser, and count as a slope.
HIGHEST_STAIR = 2.0**12
_RETREAT = 0.25


class Sight(NamedTuple):
    """What was seen of a step.

    **Attributes:** `crowding`, its length over the longest that hides nothing; `crossed`, whether
    it crossed a switch; `jumped`, whether it met one at which the field may jump;
    `near`, whether one may be within its reach.
    """

    crowding: Array
    crossed: Array
    jumped: Array
    near: Array


class _Path(NamedTuple):
    """Quantities across a step: their values at its ends and thirds, and bounds on the rest."""

    first: Array
    early: Array
    late: Array
    last: Array
    low: Array
    high: Array

    @classmethod
    def through(cls, values: Sequence[Array]) -> "_Path":
        hull = (values[0], *bezier_handles(*values), values[-1])
        bounds = (functools.reduce(pick, hull) for pick in (lesser, greater))
        return cls(*values, *bounds)

    @property
    def width(self) -> Array:
        return self.high - self.low

    @property
    def flips(self) -> Array:
        return (self.first < 0) != (self.last < 0)

    @property
    def zero(self) -> Array:
        """About where it first crosses zero, given that it `flips`."""
        values, passed = self[:4], 2.0
        before, after = values[2:]
        for third in (1, 0):
            crosses = (self.first < 0) != (values[third + 1] < 0)
            found = float(third), values[third], values[third + 1]
            passed, before, after = choose(crosses, found, (passed, before, after))
        return (passed + before / (before - after)) * (1 / 3)

    @property
    def straddles(self) -> Array:
        return (self.low < 0) & (self.high >= 0)

    @property
    def least(self) -> Array:
        """The least size that it may take."""
        return greater(greater(self.low, -self.high), 0.0)

    def widened(self, share: Array | float) -> "_Path":
        margin = share * self.width
        return self._replace(low=self.low - margin, high=self.high + margin)

    def shifted(self, by: Array) -> "_Path":
        return _Path(*(value - by for value in self))


def look(
    surfaces: Surfaces,
    at: Callable[[float], tuple[Array, Array]],
    blur: Array,
    brief: Array,
) -> Sight:
    """`at(fraction)` is the time and the state within the step. A change of `blur` in the state
    means nothing, and a `brief` step is too short to divide.
    """
    t, y = at(1.0)
    never, opaque = jnp.bool_(False), jnp.bool_(surfaces.is_opaque)
    if not surfaces.sources:
        return Sight(jnp.zeros_like(t), never, never, opaque)
    samples = [surfaces.by_kind(*at(fraction)) for fraction in (0.0, 1 / 3, 2 / 3, 1.0)]
    paths = {kind: _Path.through([own[kind] for own in samples]) for kind in surfaces.sources}
    fine = never
    if Kind.STAIRS in paths:
        stairs = paths[Kind.STAIRS]
        fine = surfaces.behind(Kind.STAIRS, Source.STATE) & (abs(stairs.first) > HIGHEST_STAIR)
        paths[Kind.STAIRS] = _Path(*(jnp.where(fine, 0.5, value) for value in stairs))
        fine &= stairs.width > 1
    zeros = list(_zeros(paths))
    flipped = _any([path.flips for _, path in zeros])
    if Kind.INDEX in paths:
        flipped |= (paths[Kind.INDEX].width > 0).any()

    def margin(kind: Kind) -> Array:
        """Past a switch a quantity has a corner, which can reach as far again as its range."""
        steep = surfaces.behind(kind, Source.STEEP_POWER) * _POWER_MARGIN
        return jnp.where(surfaces.behind(kind, Source.SWITCH) & flipped, 1, steep.astype(t.dtype))

    def crowding(clear: Callable[[Kind], Array]) -> Array:
        """Only quantities that are `clear` of the blur count."""
        parts = [
            jnp.where(clear(kind), _CROWDING[kind](path.widened(margin(kind))), 0)
            for kind, path in paths.items()
            if kind in _CROWDING
        ]
        dips = [clear(k) & ~p.flips & p.widened(margin(k)).straddles for k, p in zeros]
        if Kind.GUARDED in paths:
            path, share = paths[Kind.GUARDED], margin(Kind.GUARDED)
            turns = (share >= 1) | ((share > 0) & (path.low < lesser(path.first, path.last)))
            dips.append(clear(Kind.GUARDED) & turns & ~path.flips & path.widened(share).straddles)
        parts.append(jnp.where(_any(dips), 1 / _RETREAT, jnp.zeros_like(t)))
        return functools.reduce(greater, [_highest(part) for part in parts])

    def examine() -> Array:
        moved = surfaces.by_kind(t, y + blur)

        def clear(kind: Kind) -> Array:
            return paths[kind].width > jnp.abs(moved[kind] - paths[kind].last)

        flips = [(path, clear(kind) & path.flips) for kind, path in zeros]
        return greater(crowding(clear), _crowded_flips(flips, t))

    usual = crowding(lambda _: jnp.bool_(True))
    found = jax.lax.cond((usual > 1) | flipped, examine, lambda: usual)
    jumps = [path.straddles & _may_jump(surfaces, paths, kind) for kind, path in zeros]
    near = _any([path.widened(16.0).straddles for _, path in zeros])
    jumped = _any([fine, *jumps])
    return Sight(
        jnp.where(brief, 0, lesser(found, 1 / _RETREAT**2)), flipped, jumped, near | opaque
    )


def _may_jump(surfaces: Surfaces, paths: dict[Kind, _Path], kind: Kind) -> Any:
    """A corner under a division is a jump only where a divisor all but vanishes."""
    if kind is not Kind.JUMP or Kind.CORNERED not in paths:
        return kind is not Kind.KINK
    divisors = paths[Kind.CORNERED]
    return ~surfaces.behind(kind, Source.CORNER) | ~(divisors.least > divisors.width).all()


def _zeros(paths: dict[Kind, _Path]) -> Iterator[tuple[Kind, _Path]]:
    """The switches, as quantities that are zero on them. Stairs have one on either side."""
    for kind, path in paths.items():
        if kind is Kind.STAIRS:
            yield from ((kind, path.shifted(jnp.floor(path.first) + k)) for k in (0, 1))
        elif kind in (Kind.JUMP, Kind.KINK):
            yield kind, path


def _crowded_flips(flips: list[tuple[_Path, Array]], like: Array) -> Array:
    """A step must end before a switch that it would cross late, and between any two."""
    if not flips:
        return jnp.zeros_like(like)
    fractions = jnp.concatenate([path.zero for path, _ in flips])
    crossed = jnp.concatenate([mask for _, mask in flips])
    first, last = jnp.where(crossed, fractions, 1).min(), jnp.where(crossed, fractions, 0).max()
    apart = last - first > jnp.finfo(like.dtype).eps ** 0.6  # or else they are one switch
    ends = jnp.where(first > _EARLY, lesser(first, 0.999), lesser((first + last) / 2, 0.5))
    return jnp.where(crossed.any() & (apart | (first > _EARLY)), 1 / ends, 0)


def _exponent(path: _Path) -> Array:
    low, high = (lesser(greater(v, -_SATURATED), _SATURATED) for v in (path.low, path.high))
    return (high - low) * (1 / _EXPONENT_STEP)


def _divisor(path: _Path) -> Array:
    dips = path.least < _RETREAT * lesser(abs(path.first), abs(path.last))
    return jnp.where(dips & ~path.flips, 1 / _RETREAT, jnp.zeros_like(path.first))


_CROWDING: dict[Kind, Callable[[_Path], Array]] = {
    Kind.EXPONENT: _exponent,
    Kind.PHASE: lambda path: path.width * (1 / _PHASE_STEP),
    Kind.ARC: lambda path: path.width / (_ARC_STEP * (1 + path.least)),
    Kind.DIVISOR: _divisor,
    Kind.STAIRS: lambda path: abs(path.last - path.first),
    Kind.INDEX: lambda path: greater(abs(path.last - path.first) - 1, 0.0) * 2,
}


def _any(masks: Sequence[Array]) -> Array:
    return functools.reduce(jnp.logical_or, (mask.any() for mask in masks), jnp.bool_(False))


def _highest(values: Array) -> Array:
    """NaN counts as zero: a side of a `where` that is not taken may hold one."""
    return jnp.max(greater(values, 0.0), initial=0)
