"""A jump in a plant's or a controller's state."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._errors import InputError


class Reset(NamedTuple):
    """As the number `when` falls through zero, the state becomes `to`.

    `to` is the whole state of the plant, or of the controller, whose `resets` lists it.
    """

    when: Any
    to: PyTree


def checked_resets(part: Any, resets: Any) -> list[tuple[Array, PyTree]]:
    label = f"{type(part).__name__}.resets"
    if isinstance(resets, Reset):
        resets = [resets]
    if not isinstance(resets, list | tuple) or not all(isinstance(r, Reset) for r in resets):
        raise InputError(f"{label} returned {resets!r}. Return a list of ac.Reset(when, to).")
    for when in (jnp.asarray(reset.when) for reset in resets):
        if when.size != 1 or when.dtype == bool:
            raise InputError(
                f"A `when` from {label} has type {when.dtype} and shape {when.shape}. Give one "
                "number that falls through zero, such as x[0] in place of x[0] < 0."
            )
    return [(jnp.asarray(when, float).reshape(()), to) for when, to in resets]
