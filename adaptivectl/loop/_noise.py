"""Gives each `Noise` in a loop its values through a run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..engine import choose_lazily, frozen, random_shares
from ._part import Real
from ._random import Draw
from .waveforms import DRAWS_PER_TIME_CONSTANT, Noise

_LEAST_WHITE_DRAWS = 256
_MOST_HALVINGS = 12
# Turns of the power method, of which the first few only lose the start's units.
_TURNS, _TURNS_UNCOUNTED = 12, 4


class _Drawn(Noise):
    level: Real = 0.0

    def at(self, t: Array) -> Array:
        return jnp.asarray(self.deviation * self.level)


def noises_in(tree: PyTree) -> list[Noise]:
    return list(filter(_is_noise, jax.tree.leaves(tree, is_leaf=_is_noise)))


def _is_noise(part: Any) -> bool:
    return isinstance(part, Noise)


def with_levels[Tree](tree: Tree, levels: Sequence[Array] = ()) -> Tree:
    """`tree`, with each noise held at its level, in deviations. By default that is zero."""
    if not (noises := noises_in(tree)):
        return tree
    given = iter(levels or [np.zeros(noise.deviation.size) for noise in noises])

    def held(part: Any) -> Any:
        if not _is_noise(part):
            return part
        return _Drawn(part.deviation, part.correlation_time, part.seed, part.interval, next(given))

    return jax.tree.map(held, tree, is_leaf=_is_noise)


class Path(NamedTuple):
    """Where a noise has got to. Its draws are `spacing` times its own time apart."""

    draw: Draw
    spacing: Array

    @classmethod
    def start(cls, noise: Noise, t1: Array, pace: Callable[[], Array]) -> "Path":
        """`pace()` is the loop's fastest rate, which the draws must keep well ahead of."""
        spacing = jnp.ones_like(t1)
        if noise.interval is None:
            white = noise.correlation_time is None
            spacing = t1 / _LEAST_WHITE_DRAWS if white else spacing / DRAWS_PER_TIME_CONSTANT
            excess = spacing * _own_time(noise) * pace() * DRAWS_PER_TIME_CONSTANT
            # By halves, so that most changes to a parameter leave the path as it is.
            halvings = (excess > 1.01 * 2.0 ** np.arange(_MOST_HALVINGS)).sum()
            spacing = frozen(spacing) * 0.5 ** halvings.astype(t1.dtype)
        piece = _piece(noise, spacing)
        return cls(
            Draw.first(noise.seed, noise.deviation.size, piece, noise.correlation_time), spacing
        )

    def next_draw(self, noise: Noise) -> Array:
        return (self.draw.number + 1) * _piece(noise, self.spacing)

    def at(self, noise: Noise, t: Array) -> "Path":
        following = self.draw.following(_piece(noise, self.spacing), noise.correlation_time)
        return self._replace(draw=choose_lazily(t >= self.next_draw(noise), following, self.draw))


def _own_time(noise: Noise) -> Any:
    return next(time for time in (noise.interval, noise.correlation_time, 1.0) if time is not None)


def _piece(noise: Noise, spacing: Array) -> Array:
    return Draw.piece(spacing * _own_time(noise), noise.correlation_time)


def fastest_rate(field: Callable[[Array], Array], y: Array) -> Array:
    """About the size of the largest eigenvalue of the field's Jacobian, by the power method."""
    y = frozen(y)

    def turn(direction: Array) -> tuple[Array, Array]:
        pushed = frozen(jax.jvp(field, (y,), (direction,))[1])
        pushed = jnp.where(jnp.isfinite(pushed), pushed, 0)
        size = abs(pushed).max()
        return pushed / jnp.where(size > 0, size, 1), jnp.log(size)

    start = jnp.asarray(random_shares(np.random.default_rng(0), y))
    growth = jax.lax.scan(lambda direction, _: turn(direction), start, length=_TURNS)[1]
    return jnp.exp(growth[_TURNS_UNCOUNTED:].mean())
