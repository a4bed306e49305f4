"""How accurately to integrate, and when to give a run up. Both engines follow these rules."""

from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError, positive_number, whole_number
from ._system import Reason, choose, greater, lesser

# No step is longer than this share of the run, so that a loop at rest still gets looked at.
_LONGEST_STEP = 1 / 32

# Without `max_steps`, a run may take this many steps, plus the second figure in proportion to
# how far it has come. So a long run goes on, and one that would never end stops early.
_FREE_STEPS = 1e6
_STEPS_FOR_WHOLE_RUN = 1e9
_MOST_STEPS = 2**31 - 1

# Each step adds one to a debt, which elapsed time pays off. A run whose debt reaches the limit
# is probed with far shorter steps. The error of a smooth model, however fast or stiff, all but
# vanishes with them; that of one chattering on a switch shrinks only in proportion.
_DEBT_PAID_BY_WHOLE_RUN = 1e5
_DEBT_LIMIT = 2000
_PROBE_SHARE = 1 / 16
_SMOOTH_ERROR = 4e-3
_DEBT_FOR_SMOOTH_PROBE, _DEBT_FOR_SHORT_PROBE, _DEBT_FOR_ROUGH_PROBE = -16.0, 20.0, 60.0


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
        allowed = self.atol + self.rtol * greater(jnp.abs(y0), jnp.abs(y1))
        return jnp.sum((change / allowed) ** 2) * (1 / change.size)

    def check_attainable(self, dtype: Any) -> None:
        least = 4 * float(np.finfo(dtype).eps)
        if not is_traced(self.rtol) and self.rtol < least:
            raise InputError(
                f"rtol is {self.rtol:g}, which {np.dtype(dtype).name} cannot meet. "
                f"Give {least:.1e} or more" + (", or use float64." if least > 1e-10 else ".")
            )


class Watch(NamedTuple):
    """What is kept of a run's past steps, to tell whether it is getting anywhere.

    `held_step` is the step to go back to after a probe, and zero at other times.
    """

    steps: Array
    debt: Array
    held_step: Array
    reason: Array

    @classmethod
    def start(cls, reason: Array, dtype: Any) -> "Watch":
        return cls(jnp.int32(0), jnp.zeros((), dtype), jnp.zeros((), dtype), reason)

    def after_step(
        self,
        accuracy: Accuracy,
        *,
        t: Array,
        t1: Array,
        error: Array,
        next_step: Array,
        verdict: Array,
    ) -> tuple["Watch", Array]:
        """The watch once a step has been tried, and the step to try next.

        **Arguments:** `t`, the time reached; `error`, the step's mean square error; `next_step`,
        what error control proposes; `verdict`, the system's own check of an accepted step.
        """
        steps = self.steps + 1
        next_step = lesser(next_step, _LONGEST_STEP * t1)
        debt = greater(self.debt + 1 - next_step * (_DEBT_PAID_BY_WHOLE_RUN / t1), 0.0)
        limits = jnp.finfo(t.dtype)
        shortest = 2 * limits.eps * t + limits.eps**4 * t1
        stuck = next_step <= shortest
        spent = steps.astype(t.dtype) >= accuracy.free_steps + t * (
            accuracy.steps_for_whole_run / t1
        )

        def examine() -> tuple[Watch, Array]:
            probing = self.held_step > 0
            # Closing in on a lone switch takes a run of rough steps too, but ever shorter ones.
            closing_in = next_step < _PROBE_SHARE * self.held_step
            change = jnp.where(closing_in, _DEBT_FOR_SHORT_PROBE, _DEBT_FOR_ROUGH_PROBE)
            change = jnp.where(error < _SMOOTH_ERROR**2, _DEBT_FOR_SMOOTH_PROBE, change)
            owed = jnp.where(probing, self.debt + change, debt)
            held = jnp.where(probing, self.held_step, jnp.where(debt > _DEBT_LIMIT, next_step, 0))
            probe = greater(_PROBE_SHARE * held, 4 * shortest)
            step = jnp.where(held > 0, lesser(next_step, probe), next_step)
            step, held = choose(probing & (owed <= 0), (held, jnp.zeros_like(held)), (step, held))
            chattering = owed > 2 * _DEBT_LIMIT
            reason = verdict
            for applies, cause in (
                ((chattering | stuck) & ~(error < jnp.inf), Reason.NAN),
                (stuck, Reason.STEP_TOO_SMALL),
                (chattering, Reason.CHATTERING),
                (spent, Reason.STEP_LIMIT),
            ):
                reason = jnp.where(applies & (reason == 0) & (t < t1), jnp.int32(cause), reason)
            return Watch(steps, owed, held, reason), step

        unusual = stuck | spent | (debt > _DEBT_LIMIT) | (self.held_step > 0)
        usual = Watch(steps, debt, self.held_step, verdict), next_step
        return jax.lax.cond(unusual, examine, lambda: usual)
