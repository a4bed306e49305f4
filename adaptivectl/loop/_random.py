"""Random numbers that depend on nothing but their arguments, and so not on a batch or a solver."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from jaxtyping import Array

# A cell of white noise is a leg to its lowest point, one to its highest, and one to its end.
_LEGS = 3


def _scramble(*words: Any) -> Any:
    # Under `vmap`, JAX's primitive needs all four words batched if one is, so each gets a
    # zero that depends on them all.
    zero = 0 * sum(jnp.uint32(word) for word in words)
    return threefry2x32_p.bind(*(zero + jnp.uint32(word) for word in words))


def _uniform(key: Any, number: Array, places: np.ndarray) -> list[Array]:
    """Two numbers between 0 and 1 for each of `places`."""
    words = _scramble(*key, jax.lax.stop_gradient(number), places)
    return [(word.astype(number.dtype) + 0.5) * 2.0**-32 for word in words]


def _normal(key: Any, number: Array, count: int) -> Array:
    first, second = _uniform(key, number, np.arange((count + 1) // 2))
    radius, angle = jnp.sqrt(-2 * jnp.log(first)), 2 * jnp.pi * second
    return jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)])[:count]


def sensor_noise(seed: Array, start: Array, sample: Array, count: int) -> Array:
    """Standard normal numbers for one sample. Each start gets its own."""
    seed, start = jax.lax.stop_gradient((seed, start))
    rounded = jnp.where(start == 0, 0, start).astype(jnp.float32)
    bits = jax.lax.bitcast_convert_type(rounded, jnp.uint32)
    key = [w.sum(dtype=jnp.uint32) for w in _scramble(seed, 0, bits, np.arange(start.size))]
    return _normal(key, jnp.asarray(sample, start.dtype), count)


class Draw(NamedTuple):
    """Piece `number` of a path of noise, through which it has this `level` for a deviation of 1."""

    seed: Array
    number: Array
    level: Array

    @classmethod
    def first(cls, seed: Array, count: int, piece: Array, correlation_time: Any) -> "Draw":
        zero = jnp.zeros_like(piece)
        blank = cls(jax.lax.stop_gradient(seed) + zero, zero - 1, jnp.zeros_like(zero, shape=count))
        if correlation_time is None:
            return blank.following(piece, None)
        return cls(blank.seed, zero, _normal(blank._key, zero, count))

    @staticmethod
    def piece(interval: Array, correlation_time: Any) -> Array:
        """How long a level lasts, given the time between draws."""
        return interval / _LEGS if correlation_time is None else interval

    @property
    def _key(self) -> tuple[Array, Array]:
        whole = jnp.floor(self.seed)
        return whole, (self.seed - whole) * 2.0**31

    def following(self, piece: Array, correlation_time: Any) -> "Draw":
        number, count = self.number + 1, self.level.size
        if correlation_time is None:
            level = _white_rise(self._key, number, count) * jnp.sqrt(_LEGS / piece)
        else:  # exact for an Ornstein-Uhlenbeck process
            fade = piece / correlation_time
            fresh = jnp.sqrt(-jnp.expm1(-2 * fade)) * _normal(self._key, number, count)
            level = jnp.exp(-fade) * self.level + fresh
        return Draw(self.seed, number, level)


def _white_rise(key: Any, number: Array, count: int) -> Array:
    """How far a Wiener process, in cells of unit time, rises in leg `number`.

    A straight line across each cell would miss the crossings of a level within it, an error that
    falls only as the root of the cell's length. So the path visits the cell's extremes, each drawn
    from its distribution for a Brownian bridge: P(max > m) = exp(-2 m (m - end)).
    """
    cell = jnp.floor((number + 0.5) / _LEGS)
    end = _normal(key, cell, count)
    chances = _uniform(key, cell, count + np.arange(count))
    above, below = (jnp.sqrt(end**2 - 2 * jnp.log(chance)) for chance in chances)
    high, low = (end + above) / 2, (end - below) / 2
    first, second = jnp.where(end > 0, low, high), jnp.where(end > 0, high, low)
    leg = number - _LEGS * cell
    return jnp.where(leg == 0, first, jnp.where(leg == 1, second - first, end - second))
