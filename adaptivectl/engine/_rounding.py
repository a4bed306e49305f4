"""How much of a field's value is rounding.

Where large terms cancel, what is left is noise, and no step is short enough to follow it. So each
term of each sum is changed by a tiny random share, and autodiff carries the changes to the result.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ._system import random_shares
from .events._program import Operation, Program

_SUMS = {"add", "sub", "add_any", "dot_general", "reduce_sum", "cumsum"}


def rounding_in(
    field: Callable[[Array, Array], Array], t: Array, y: Array, doubt: Array, seed: Array
) -> Array:
    """A generous size for the noise in each rate, given a further `doubt` in `y`.

    Random changes can cancel by chance, so each new positive `seed` draws others.
    """
    share, mix = _share(t), jnp.sin(1e3 * jnp.log(seed))
    program, random = Program(field, t, y, whole=_has_forward_rule), np.random.default_rng(0)

    def shares(like: Any) -> Any:
        return random_shares(random, like) + mix * random_shares(random, like)

    values = program.constants | {0: t, 1: y}
    changes = {0: share * t, 1: (doubt + share * jnp.abs(y)) * shares(y)}
    for operation in program.operations:
        given = [values[number] for number in operation.inputs]
        moved = {k: changes[n] for k, n in enumerate(operation.inputs) if n in changes}
        if operation.name in _SUMS:
            moved = {k: d + given[k] * (share * shares(d)) for k, d in moved.items()}
        results, pushed = _push(operation, given, moved)
        values.update(zip(operation.outputs, results, strict=True))
        outputs = zip(operation.outputs, pushed, strict=False)
        changes.update({number: d for number, d in outputs if program.is_real(number)})
    size = jnp.abs(changes.get(program.results[0], jnp.zeros_like(values[program.results[0]])))
    return jnp.where(size < jnp.inf, size, 0)


def term_sizes(function: Callable[[Array], Array], y: Array) -> Array:
    """About how large the terms are that add up to each entry of `function(y)`."""
    zero = jnp.zeros_like(y, shape=())
    return rounding_in(lambda _, y: function(y), zero, y, zero, zero + 1) / _share(y)


def _has_forward_rule(equation: Any) -> bool:
    """A function with a rule for reverse mode alone is differentiated as it is written."""
    return bool(equation.primitive.name == "custom_jvp_call")


def _share(like: Array) -> float:
    return math.pow(jnp.finfo(like.dtype).eps, 0.8)


def _push(operation: Operation, given: list[Any], moved: dict[int, Any]) -> tuple[Any, Any]:
    """The results, and their changes if the operation has a derivative."""
    if moved:
        varied = functools.partial(_run_with, operation, given)
        try:
            return jax.jvp(varied, ({k: given[k] for k in moved},), (moved,))
        except (NotImplementedError, TypeError, ValueError):  # a callback, for one, has none
            pass
    return operation.run(*given), ()


def _run_with(operation: Operation, given: list[Any], changed: dict[int, Any]) -> Any:
    return operation.run(*(changed.get(k, value) for k, value in enumerate(given)))
