"""Keeps the derivative with respect to the time of a break right when breaks coincide.

A step ends on one break, and its end moves with that one alone. So these derivatives come from a
second run, in which each such time is later by a slightly different amount.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from .._system import System, frozen, typical_size

_GOLDEN_RATIO = (1 + 5**0.5) / 2


@eqx.filter_jit  # so that a model is read once
def timing_leaves(system: System) -> PyTree:
    """For each leaf of `system`, whether the time of a break depends on it."""
    if not system.has_breaks:
        return jax.tree.map(lambda _: False, system)
    leaves, tree = jax.tree.flatten(system)
    real = [index for index, leaf in enumerate(leaves) if eqx.is_inexact_array(leaf)]

    def next_break(arrays: list[Array], t: Array, memory: PyTree) -> Array:
        given = dict(enumerate(leaves)) | dict(zip(real, arrays, strict=True))
        return jax.tree.unflatten(tree, given.values()).next_break(t, memory)

    memory = jax.eval_shape(system.initial)[1]
    traced = jax.make_jaxpr(next_break)([leaves[index] for index in real], system.t1, memory)
    used = dict(zip(real, dce_jaxpr(traced.jaxpr, [True])[1], strict=False))
    marks = (used.get(i, False) and leaf is not system.t1 for i, leaf in enumerate(leaves))
    return jax.tree.unflatten(tree, marks)


def postponed(times: Array, t1: Array) -> Array:
    """Each number along the last axis, raised by its own tiny share."""
    least = 1e-8 + 2**14 * float(jnp.finfo(times.dtype).eps)
    shares = least * (1 + np.arange(times.shape[-1]) * _GOLDEN_RATIO % 1)
    return times + shares.astype(times.dtype) * typical_size(times, 0.01 * frozen(t1))


def untied(system: System, chosen: PyTree) -> System:
    """`system`, with the leaves whose entry in `chosen` is not None postponed."""
    marks = jax.tree.map(lambda _, entry: entry is not None, system, chosen)
    times, rest = eqx.partition(system, marks)
    flat, unravel = ravel_pytree(times)
    return eqx.combine(unravel(postponed(flat, system.t1)), rest)
