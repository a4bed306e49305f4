"""Recognises a law whose state would stand still in continuous time."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._dynamics import Dynamics, State
from .._wiring import Wiring
from ._probes import steps_by_itself

# Operations that give zero if every operand is zero, and if any is.
_ZERO_IF_ALL = {"add", "sub", "neg", "broadcast_in_dim", "concatenate", "stack", "reshape"}
_ZERO_IF_ALL |= {"convert_element_type", "copy", "squeeze", "slice", "transpose"}
_ZERO_IF_ANY = {"mul", "dot_general"}


def only_steps(loop: Wiring) -> bool:
    """Whether an unsampled law has its own `next_state`, and a rate that is zero as written."""
    law = loop.controller
    if law is None or loop.hardware.sample_time is not None or not steps_by_itself(law):
        return False

    def rates(loop: Wiring, t: jax.Array) -> list[jax.Array]:
        dynamics = Dynamics(loop, Dynamics.default_start(loop))
        state: State = jax.lax.optimization_barrier(dynamics.initial()[0])
        return [r for r in jax.tree.leaves(dynamics.field(t, state, None).controller) if r.size]

    closed = eqx.filter_make_jaxpr(rates)(loop, jnp.zeros(()))[0]
    zeros = _zeros(closed, [False] * len(closed.jaxpr.invars))
    return bool(zeros) and all(zeros)


def _zeros(closed: Any, given: Sequence[bool]) -> list[bool]:
    """Which results are zero, given which arguments are."""
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, given, strict=True))
    known.update(zip(jaxpr.constvars, map(_is_zero, closed.consts), strict=True))

    def read(atoms: Any) -> list[bool]:
        return [_is_zero(a.val) if isinstance(a, core.Literal) else known[a] for a in atoms]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, read(equation.invars)
        zero = (name in _ZERO_IF_ALL and all(operands)) or (name in _ZERO_IF_ANY and any(operands))
        results = [zero] * len(equation.outvars)
        if name == "jit":
            results = _zeros(equation.params["jaxpr"], operands)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _is_zero(constant: Any) -> bool:
    opaque = isinstance(constant, jax.core.Tracer) or (
        isinstance(constant, jax.Array) and not isinstance(constant.dtype, np.dtype)
    )
    return not opaque and not np.any(np.asarray(constant))
