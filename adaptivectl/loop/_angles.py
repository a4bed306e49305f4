"""Errors in the plant's declared angles, taken the short way round."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .waveforms import Waveform


class _WithAngles(Waveform):
    """The reference that a law receives, which also says which outputs are angles."""

    _reference: Waveform
    _angles: tuple[bool, ...]

    @property
    def given(self) -> bool:  # type: ignore[override]
        return self._reference.given

    def at(self, t: Array) -> Array:
        return self._reference.at(t)

    def next_jump(self, t: Array) -> Array | None:
        return self._reference.next_jump(t)

    def derivative(self, t: Array | float, order: int = 1) -> Array:
        return self._reference.derivative(t, order)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_reference"), name)


def with_angles(reference: Waveform, angles: tuple[bool, ...]) -> Waveform:
    return _WithAngles(reference, angles) if any(angles) else reference


def has_angles(r: Waveform) -> bool:
    return isinstance(r, _WithAngles)


def short_way(error: Any, angles: np.ndarray) -> Array:
    """`error`, within half a turn of zero wherever `angles` is true."""
    if not angles.any():
        return error
    turns = jnp.round(jax.lax.stop_gradient(error) / (2 * jnp.pi))
    return jnp.where(angles, error - 2 * jnp.pi * turns, error)


def wrapped(error: Array, r: Waveform) -> Array:
    """An error in the leading outputs, with each declared angle's within half a turn of zero.

    `r` is the reference that the law was given.
    """
    return (
        short_way(error, np.array(r._angles[: error.size])) if isinstance(r, _WithAngles) else error
    )
