"""How accurately to integrate, and when to give a run up. Both engines follow these rules."""

from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError, positive_number, whole_number
from ._system import Reason, greater

# No step is longer than this share of the run, so that a loop at rest still gets looked at.
LONGEST_STEP = 1 / 32

# Without `max_steps`, a run may take this many steps, plus the second figure in proportion to
# how far it has come. So a long run goes on, and one that would never end stops early.
_FREE_STEPS = 1e6
_STEPS_FOR_WHOLE_RUN = 1e9
_MOST_STEPS = 2**31 - 1

# Chattering shows as tiny steps that get nowhere: rejected, or moving the state by only a few
# tolerances although stability is not what holds them back. Each adds one to a debt, which
# useful steps and elapsed time pay off.
_IDLE_TOLERANCES = 30
_IDLE_STIFFNESS = 0.1
_DEBT_PAID_BY_STEP = 0.2
_DEBT_PAID_BY_WHOLE_RUN = 3e5
_MOST_DEBT = 2000


def is_traced(tree: PyTree) -> bool:
    """Whether JAX is tracing any of `tree`, so that its values cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def positive_scalar(name: str, value: Any, *, finite: bool = True) -> Any:
    """A checked number as an array, so that a new value compiles nothing. Tracers pass."""
    if is_traced(value):
        return value
    return np.float64(positive_number(name, value, finite=finite))


class Accuracy(eqx.Module):
    """Tolerances, solver and step budget. No solver means that the engine chooses."""

    rtol: Any
    atol: Any
    solver: diffrax.AbstractSolver | None
    free_steps: Any
    steps_for_whole_run: Any

    @classmethod
    def checked(cls, rtol: Any, atol: Any, solver: Any, max_steps: int | None) -> "Accuracy":
        if solver is not None and not isinstance(solver, diffrax.AbstractAdaptiveSolver):
            raise InputError(
                f"solver is {solver!r}. Give a diffrax solver that estimates its error, "
                "such as diffrax.Tsit5() or diffrax.Kvaerno5()."
            )
        budget = (_FREE_STEPS, _STEPS_FOR_WHOLE_RUN)
        if max_steps is not None:
            budget = (min(whole_number("max_steps", max_steps), _MOST_STEPS), 0.0)
        rtol, atol = positive_scalar("rtol", rtol), positive_scalar("atol", atol)
        return cls(rtol, atol, solver, *np.array(budget))

    def mean_square(self, change: Array, y0: Array, y1: Array) -> Array:
        """The squared size of a change, in tolerances."""
        weight = 1 / (self.atol + self.rtol * greater(jnp.abs(y0), jnp.abs(y1)))
        return jnp.sum((change * weight) ** 2) * (1 / change.size)

    def is_idle(self, y0: Array, y1: Array, squared_stiffness: Array) -> Array:
        still = self.mean_square(y1 - y0, y0, y1) < _IDLE_TOLERANCES**2
        return still & ~(squared_stiffness > _IDLE_STIFFNESS**2)

    def check_attainable(self, dtype: Any) -> None:
        least = 4 * float(np.finfo(dtype).eps)
        if not is_traced(self.rtol) and self.rtol < least:
            raise InputError(
                f"rtol is {self.rtol:g}, which {np.dtype(dtype).name} cannot meet. "
                f"Give {least:.1e} or more" + (", or use float64." if least > 1e-10 else ".")
            )


def squared_stiffness(step: Array, rate_change: Array, state_change: Array) -> Array:
    """The square of the step times the fastest eigenvalue, from the differences between the
    step's last two stages (Hairer and Wanner, Solving ODEs II, section IV.2).
    """
    tiny = jnp.finfo(state_change.dtype).tiny
    return step**2 * jnp.sum(rate_change**2) / (jnp.sum(state_change**2) + tiny)


class Watch(NamedTuple):
    """What is kept of a run's past steps, to tell whether it is getting anywhere."""

    steps: Array
    debt: Array
    reason: Array

    @classmethod
    def start(cls, reason: Array, dtype: Any) -> "Watch":
        return cls(jnp.int32(0), jnp.zeros((), dtype), reason)

    def after_step(
        self,
        accuracy: Accuracy,
        *,
        t: Array,
        t1: Array,
        accepted: Array,
        idle: Array,
        next_step: Array,
        finite: Array,
        verdict: Array,
    ) -> "Watch":
        """The watch once a step has been tried.

        **Arguments:** `t`, the time reached; `finite`, whether the step's error was;
        `verdict`, the system's own check.
        """
        steps = self.steps + 1
        debt = self.debt + jnp.where(accepted & ~idle, -_DEBT_PAID_BY_STEP, 1.0)
        debt = greater(debt - next_step * (_DEBT_PAID_BY_WHOLE_RUN / t1), 0.0)
        limits = jnp.finfo(t.dtype)
        stuck = next_step <= limits.eps * t + limits.eps**4 * t1
        allowed = accuracy.free_steps + t * (accuracy.steps_for_whole_run / t1)
        causes = (
            (steps.astype(t.dtype) >= allowed, Reason.STEP_LIMIT),
            (debt > _MOST_DEBT, Reason.CHATTERING),
            (stuck, Reason.STEP_TOO_SMALL),
            ((stuck | (debt > _MOST_DEBT)) & ~finite, Reason.NAN),
            (t >= t1, Reason.NONE),
        )
        reason = jnp.int32(Reason.NONE)
        for applies, cause in causes:
            reason = jnp.where(applies, jnp.int32(cause), reason)
        return Watch(steps, debt, jnp.where(accepted & (verdict != 0), verdict, reason))
