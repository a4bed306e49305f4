"""How accurately to integrate, and when to give a run up. Both engines follow these rules."""

from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._errors import InputError, positive_number, whole_number
from ._system import Stop, choose, greater, is_traced, lesser

# No step is longer than this share of the run, so that a system at rest still gets looked at.
LONGEST_STEP = 1 / 32
# Events alone shorten no step below this share.
_LEAST_NEAR_EVENTS = 1e-6

# A PI controller: unlike a plain I controller it does not keep overshooting the stability
# limit, where a settled run spends most of its time. Gains are divided by the error order.
_SAFETY = 0.93
_GAIN_ON_ERROR = 0.9
_GAIN_ON_LAST_ERROR = 0.25
_LOG2_SHRINK, _LOG2_GROW = -2.5, 3.0
# A far smaller error, as in the first few steps, says nothing about the trend.
_LOG2_LEAST_LAST_ERROR = -10.0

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
_SMOOTH_ERROR = 1e-2
_DEBT_FOR_SMOOTH_PROBE, _DEBT_FOR_SHORT_PROBE, _DEBT_FOR_ROUGH_PROBE = -16.0, 20.0, 60.0


def positive_scalar(name: str, value: Any, *, finite: bool = True) -> Any:
    """A checked number as an array, so that a new value compiles nothing. Tracers pass."""
    if is_traced(value):
        return value
    return np.float64(positive_number(name, value, finite=finite))


class Accuracy(eqx.Module):
    """Tolerances, solver and step budget. The engine chooses an `atol` or a solver that is None."""

    rtol: Any
    atol: Any
    solver: diffrax.AbstractSolver | None
    free_steps: Any
    steps_for_whole_run: Any
    halt: Any = None

    @classmethod
    def checked(cls, rtol: Any, atol: Any, solver: Any, max_steps: int | None) -> "Accuracy":
        if solver is not None and not isinstance(solver, diffrax.AbstractAdaptiveSolver):
            raise InputError(
                f"solver is {solver!r}. Give a diffrax solver that estimates its error, "
                "such as diffrax.Tsit5() or diffrax.Kvaerno5()."
            )
        if solver is not None and solver.term_structure is not diffrax.AbstractTerm:
            raise InputError(
                f"solver is {type(solver).__name__}, which needs the equations split into parts. "
                "Give one for a plain ODE, such as diffrax.Tsit5() or diffrax.Kvaerno5()."
            )
        budget = (_FREE_STEPS, _STEPS_FOR_WHOLE_RUN)
        if max_steps is not None:
            budget = (min(whole_number("max_steps", max_steps), _MOST_STEPS), 0.0)
        atol = None if atol is None else positive_scalar("atol", atol)
        return cls(positive_scalar("rtol", rtol), atol, solver, *np.array(budget))

    def check_attainable(self, dtype: Any) -> None:
        least = 4 * float(np.finfo(dtype).eps)
        if not is_traced(self.rtol) and self.rtol < least:
            raise InputError(
                f"rtol is {self.rtol:g}, which {np.dtype(dtype).name} cannot meet. "
                f"Give {least:.1e} or more" + (", or use float64." if least > 1e-10 else ".")
            )


class Marks(NamedTuple):
    """How a step did. It passes if neither its mean square `error` nor its `crowding`, its length
    over the longest that hides nothing, is above 1. `aim` is the error that the next step is
    chosen by. `roughness` is its error near a switch, with
    no allowance made for that. `jumps` is 1 if it may have crossed a jump. If it ran past an
    event, it fails, and `reach` is the finite length to try in its place.
    """

    error: Array
    aim: Array
    crowding: Array
    roughness: Array
    jumps: Array
    reach: Array | None

    def times(self, factor: Array | float) -> "Marks":
        return self._replace(error=factor * self.error, aim=factor * self.aim)


class Watch(NamedTuple):
    """What is kept of a run's past steps, to choose the next and to tell if it is getting anywhere.

    `step` is the one to try next. `held_step` is the one to go back to after a probe, and zero at
    other times. `missed` says that the last step's error was too large, and `jumps` counts the
    steps that may have crossed one. `reach` is that of the last step's marks.
    """

    step: Array
    log_error: Array
    missed: Array
    jumps: Array
    steps: Array
    debt: Array
    held_step: Array
    reason: Array
    reach: Array | None

    @classmethod
    def start(cls, reason: Array, step: Array, *, has_guards: bool) -> "Watch":
        zero = jnp.zeros_like(step)
        reach = zero + jnp.inf if has_guards else None
        return cls(step, zero, jnp.bool_(False), zero, jnp.int32(0), zero, zero, reason, reach)

    @property
    def length(self) -> Array:
        """That of the next step."""
        return self.step if self.reach is None else lesser(self.reach, self.step)

    def accepts(self, marks: Marks) -> Array:
        passes = (marks.error <= 1) & (self._crowding(marks) <= 1)
        return passes if marks.reach is None else passes & (marks.reach == jnp.inf)

    def _crowding(self, marks: Marks) -> Array:
        """A probe for chattering must not be steered round the switch."""
        return jnp.where(self.held_step > 0, 0, marks.crowding)

    def after_step(
        self,
        accuracy: Accuracy,
        *,
        t: Array,
        t1: Array,
        tried: Array,
        marks: Marks,
        order: float,
        verdict: Array,
        has_breaks: bool,
    ) -> "Watch":
        """The watch once a step has been tried.

        **Arguments:** `t`, the time reached; `tried`, the step's length; `order`, that of its
        error; `verdict`, the system's own check of an accepted step.
        """
        error, aim, _, roughness, jumps, reach = marks
        log_error = _rough_log2(greater(1e-12, aim))  # NaN gives a large number
        per_order = 0.5 / order  # a half, because the error is squared
        exponent = jnp.where(
            error <= 1,
            (_GAIN_ON_LAST_ERROR * self.log_error - _GAIN_ON_ERROR * log_error) * per_order,
            -log_error * per_order,
        )
        exponent = lesser(greater(exponent, _LOG2_SHRINK), _LOG2_GROW)
        # Rounding in time can lengthen a tiny step, and must not undo its shrinking.
        length = _SAFETY * lesser(tried, self.step)
        step = length * _rough_exp2(exponent)
        accepted, crowding = self.accepts(marks), self._crowding(marks)
        step = jnp.where(step * crowding > length, length / crowding, step)
        if has_breaks:  # a step cut short by a break says little about the next one
            step = jnp.where(accepted & (tried < 0.99 * self.step), greater(step, self.step), step)
        if reach is not None:  # a step far longer than its event's distance places that poorly
            nearer = greater(greater(self.step * 0.25, 4 * reach), _LEAST_NEAR_EVENTS * t1)
            kept = jnp.where(error <= 1, self.step, step)
            step = jnp.where(reach < jnp.inf, lesser(nearer, kept), step)
        log_error = jnp.where(accepted, greater(log_error, _LOG2_LEAST_LAST_ERROR), self.log_error)
        proposed = self._replace(
            step=step,
            log_error=log_error,
            missed=~(error <= 1),
            jumps=self.jumps + jumps,
            reach=reach,
        )
        return proposed._supervised(accuracy, t, t1, error, roughness, verdict)

    def _supervised(
        self,
        accuracy: Accuracy,
        t: Array,
        t1: Array,
        error: Array,
        roughness: Array,
        verdict: Array,
    ) -> "Watch":
        steps = self.steps + 1
        next_step = lesser(self.step, LONGEST_STEP * t1)
        debt = greater(self.debt + 1 - next_step * (_DEBT_PAID_BY_WHOLE_RUN / t1), 0.0)
        limits = jnp.finfo(t.dtype)
        shortest = 2 * limits.eps * t + limits.eps**4 * t1
        stuck = next_step <= shortest
        spent = steps.astype(t.dtype) >= accuracy.free_steps + t * (
            accuracy.steps_for_whole_run / t1
        )
        if accuracy.halt is not None:  # another cell at each step, so that no read is hoisted
            spent |= accuracy.halt[steps % accuracy.halt.size] > 0

        def examine() -> tuple[Array, ...]:
            probing = self.held_step > 0
            # Closing in on a lone switch takes a run of rough steps too, but ever shorter ones.
            closing_in = next_step < _PROBE_SHARE * self.held_step
            change = jnp.where(closing_in, _DEBT_FOR_SHORT_PROBE, _DEBT_FOR_ROUGH_PROBE)
            smooth = (error < jnp.inf) & (roughness < _SMOOTH_ERROR**2)
            change = jnp.where(smooth, _DEBT_FOR_SMOOTH_PROBE, change)
            owed = jnp.where(probing, self.debt + change, debt)
            held = jnp.where(probing, self.held_step, jnp.where(debt > _DEBT_LIMIT, next_step, 0))
            probe = greater(_PROBE_SHARE * held, 4 * shortest)
            step = jnp.where(held > 0, lesser(next_step, probe), next_step)
            step, held = choose(probing & (owed <= 0), (held, jnp.zeros_like(held)), (step, held))
            chattering = owed > 2 * _DEBT_LIMIT
            reason = verdict
            for applies, cause in (
                ((chattering | stuck) & ~(error < jnp.inf), Stop.NAN),
                (stuck, Stop.STEP_TOO_SMALL),
                (chattering, Stop.CHATTERING),
                (spent, Stop.STEP_LIMIT),
            ):
                reason = jnp.where(applies & (reason == 0) & (t < t1), jnp.int32(cause), reason)
            return step, owed, held, reason

        unusual = stuck | spent | (debt > _DEBT_LIMIT) | (self.held_step > 0)
        usual = next_step, debt, self.held_step, verdict
        step, debt, held, reason = jax.lax.cond(unusual, examine, lambda: usual)
        return self._replace(step=step, steps=steps, debt=debt, held_step=held, reason=reason)


def _float_format(x: Array) -> tuple[int, float, Any]:
    """How many bits come before the mantissa, a number whose mantissa is the exponent's bias in
    fixed point, and the unsigned type of the same size.
    """
    limits = jnp.finfo(x.dtype)
    leading = limits.bits - limits.nmant
    return leading, 2.0**leading + limits.maxexp - 1, jnp.dtype(f"uint{limits.bits}")


def _rough_log2(x: Array) -> Array:
    """Read in fixed point, a float is a piecewise linear logarithm: enough for a step size."""
    leading, offset, unsigned = _float_format(x)
    exponent = np.array(2**leading, x.dtype).view(unsigned)
    return ((x.view(unsigned) >> leading) | exponent).view(x.dtype) - offset


def _rough_exp2(x: Array) -> Array:
    leading, offset, unsigned = _float_format(x)
    return ((x + offset).view(unsigned) << leading).view(x.dtype)
