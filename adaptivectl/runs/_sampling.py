"""Uniform points in the unit cube and ball. Any of them can be made without those before it."""

import functools
from typing import Literal

import numpy as np

from ..engine import Formula

Sampling = Literal["random", "sobol"]

# Sobol points are not independent, so only the spread between independent scrambles tells their
# error. Point i belongs to scramble i % SCRAMBLES.
SCRAMBLES = 16
_BITS = 32
_NUMBERS_AT_ONCE = 2**20
MOST_SOBOL_POINTS = SCRAMBLES * 2 ** (_BITS - 1)


def unit_cube(sampling: Sampling, seed: int, dimension: int, first: int, last: int) -> np.ndarray:
    """Points `first` to `last` - 1."""
    first, last = int(first), int(last)
    if sampling == "sobol":
        return _sobol(seed, dimension, first, last)
    source = np.random.PCG64(seed).advance(first * dimension)  # a double takes one draw
    return np.random.Generator(source).random((last - first, dimension))


def cube_range(sampling: Sampling, seed: int, dimension: int, samples: int) -> np.ndarray:
    """A row with the least value in each column of `unit_cube`, and one with the greatest."""
    step, ends = _NUMBERS_AT_ONCE // dimension, []
    for first in range(0, samples, step):
        cube = unit_cube(sampling, seed, dimension, first, min(first + step, samples))
        ends += [cube.min(axis=0), cube.max(axis=0)]
    return np.array([np.min(ends, axis=0), np.max(ends, axis=0)])


def cube_formulas(sampling: Sampling, seed: int, dimension: int, samples: int) -> list[Formula]:
    """The columns of `unit_cube`, for a GPU to make."""
    if sampling == "sobol":
        shift, directions = _generators(seed, dimension, (samples // SCRAMBLES).bit_length())
        return [Formula.sobol(shift[:, k], directions[..., k], samples) for k in range(dimension)]
    sources = (np.random.PCG64(seed).advance(k) for k in range(dimension))
    return [Formula.random(source, dimension, samples) for source in sources]


def unit_ball(sampling: Sampling, seed: int, dimension: int, first: int, last: int) -> np.ndarray:
    """Points `first` to `last` - 1.

    A normal vector's length is mapped to that of a uniform one. Unlike drawing a direction and
    a radius, this takes no further dimension, which would thin out Sobol points.
    """
    from scipy.special import chdtr, ndtri

    cube = unit_cube(sampling, seed, dimension, first, last)
    normal = ndtri(np.maximum(cube, np.finfo(float).eps))
    square = np.maximum(np.sum(normal**2, axis=1, keepdims=True), np.finfo(float).tiny)
    return normal * (chdtr(dimension, square) ** (1 / dimension) / np.sqrt(square))


def _sobol(seed: int, dimension: int, first: int, last: int) -> np.ndarray:
    """SciPy's points. Its own way to skip ahead visits every point, for every chunk."""
    begin, end = first // SCRAMBLES, last // SCRAMBLES + 1
    shift, directions = _generators(seed, dimension, (end - 1).bit_length())
    gray = begin ^ (begin >> 1)
    bits = [bit for bit in range(gray.bit_length()) if gray >> bit & 1]
    start = shift ^ np.bitwise_xor.reduce(directions[bits])
    # Each point differs from the one before by the direction of its position's lowest set bit.
    positions = np.arange(begin + 1, end)
    changes = directions[np.bitwise_count((positions & -positions) - 1)]
    points = np.bitwise_xor.accumulate(np.concatenate([start[None], changes]))
    wanted = points.reshape(-1, dimension)[first - begin * SCRAMBLES : last - begin * SCRAMBLES]
    return (wanted + 0.5) / 2**_BITS


@functools.lru_cache(maxsize=32)
def _generators(seed: int, dimension: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Each scramble's first point and its first `bits` direction numbers, as integers."""
    from scipy.stats import qmc

    points = np.empty((bits + 1, SCRAMBLES, dimension), np.uint32)
    for scramble, source in enumerate(np.random.default_rng(seed).spawn(SCRAMBLES)):
        engine = qmc.Sobol(dimension, bits=_BITS, rng=source)
        points[0, scramble] = engine.random(1)[0] * 2**_BITS
        for bit in range(bits):
            # The point whose Gray code has this bit alone.
            engine.fast_forward(2 ** (bit + 1) - 1 - engine.num_generated)
            points[bit + 1, scramble] = engine.random(1)[0] * 2**_BITS
    return points[0], points[1:] ^ points[0]
