"""Ways to take one step downhill. Each yields trial points, and is sent their scores.

So the searches from several guesses, each at its own stage, share one batch of runs.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..._errors import InputError
from ._problem import Problem, Score, Sloped
from ._search import Merit, Step, Stepper

_LBFGS = optax.scale_by_lbfgs(memory_size=20)
_FIRST_STEP, _LONGEST_STEP, _SHORTEST_STEP = 0.3, 2.0, 1e-6
# A first step is at most this many times the last, for a start that is far too large.
_MOST_GROWTH = 100
_MOST_TRIALS = 16
_DECREASE, _CURVATURE = 1e-4, 0.9
# An optax step that raises the merit by more than this, about a factor of e, is backed out of.
_MOST_RISE = 1.0
# Many optimisers begin with steps that are all but zero.
_WARM_UP = 30


def stepper_for(optimiser: Any) -> Callable[[Problem], Stepper]:
    if optimiser is None:
        return QuasiNewton
    if not isinstance(optimiser, optax.GradientTransformation):
        raise InputError(f"optimiser is {optimiser!r}. Give one such as optax.adam(0.05).")
    return lambda problem: Optax(problem, optimiser)


@eqx.filter_jit
def _update(optimiser: Any, state: Any, point: Any, merit: Sloped, value_fn: Any) -> Any:
    extras = {"value": merit.value, "grad": merit.slope, "value_fn": value_fn}
    return optax.with_extra_args_support(optimiser).update(merit.slope, state, point, **extras)


class QuasiNewton:
    """L-BFGS, projected on the bounds, with a weak Wolfe search, which copes with peaks."""

    patience = 3

    def __init__(self, problem: Problem) -> None:
        self._space = problem.space
        self._state: Any = None
        self._free: Any = None
        self._zoom = 1.0

    def restart(self) -> None:
        self._state = None

    def step(self, here: Score, merit: Merit) -> Step:
        start = merit(here)
        free = ~self._blocked(here.point, -start.slope)
        if not np.array_equal(free, self._free):
            self._state, self._free = None, free
        while start.slope[free].any():
            fresh = self._state is None
            direction = self._direction(here.point, start.slope * free) * free
            found = None
            if direction @ start.slope < 0:
                found = yield from self._search(here, start, direction, merit, fresh)
            if (
                found is None
                or (merit(found).slope - start.slope) @ (found.point - here.point) <= 0
            ):
                self.restart()
            if found is not None or fresh:
                return found
        return None

    def _blocked(self, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return np.where(direction < 0, point <= self._space.low, point >= self._space.high)

    def _direction(self, point: np.ndarray, slope: np.ndarray) -> np.ndarray:
        state = _LBFGS.init(jnp.asarray(point)) if self._state is None else self._state
        uphill, self._state = _update(_LBFGS, state, point, Sloped(None, slope), None)
        direction = -np.asarray(uphill, float)
        return np.where(self._blocked(point, direction), 0, direction)

    def _search(
        self, here: Score, start: Sloped, direction: np.ndarray, merit: Merit, fresh: bool
    ) -> Step:
        length = np.max(np.abs(direction) / self._space.reach(here.point))
        longest = _LONGEST_STEP / length
        size = self._zoom * _FIRST_STEP / length if fresh else min(1.0, longest)
        short, long, found = 0.0, np.inf, None
        for _ in range(_MOST_TRIALS):
            trial = yield self._space.inside(here.point + size * direction)
            reached, moved = merit(trial), trial.point - here.point
            expected = start.slope @ moved
            if not reached.value < start.value + _DECREASE * min(expected, 0):
                long = size
            else:
                short, found = size, trial
                clipped = self._blocked(trial.point, direction)[direction != 0].any()
                if reached.slope @ moved >= _CURVATURE * expected or size >= longest or clipped:
                    break
            if (long - short) * length < self._zoom * _SHORTEST_STEP or short > 0.9 * long:
                break
            size = min(3 * size, longest) if long == np.inf else short + 0.4 * (long - short)
        self._zoom = min(_MOST_GROWTH * short * length, 1.0) or self._zoom
        return found


class _Oracle:
    """The merit as a JAX function, for an optimiser that does a line search of its own."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.merit: Any = None
        self.used = False
        self.error: BaseException | None = None

    def __call__(self, point: Any) -> Any:
        def evaluate(point: Any) -> Any:
            return jax.pure_callback(self._on_host, (point[0], point), point)

        def push(points: Any, tangents: Any) -> Any:
            value, slope = evaluate(*points)
            return value, jnp.vdot(slope, *tangents)

        function: Any = jax.custom_jvp(lambda point: evaluate(point)[0])
        function.defjvp(push)
        return function(point)

    def _on_host(self, traced: Any) -> tuple[np.ndarray, np.ndarray]:
        self.used, point = True, np.asarray(traced)
        value, slope = np.inf, np.zeros_like(point)
        try:
            if self.error is None and np.isfinite(point).all():
                value, slope = self.merit(*self._problem.score([self._problem.space.inside(point)]))
        except BaseException as error:  # JAX would hide its type, even that of Ctrl-C
            self.error = error
        return np.asarray(value, point.dtype), np.asarray(slope, point.dtype)


class Optax:
    """A user's optimiser. Its step is shortened while it leads into instability."""

    def __init__(self, problem: Problem, optimiser: optax.GradientTransformation) -> None:
        self._space, self._optimiser, self._oracle = problem.space, optimiser, _Oracle(problem)
        self._state: Any = None

    @property
    def patience(self) -> int:
        return QuasiNewton.patience if self._oracle.used else _WARM_UP

    def restart(self) -> None:
        if self._oracle.used:  # momentum outlives a change of merit, but a curvature does not
            self._state = None

    def step(self, here: Score, merit: Merit) -> Step:
        start, update = merit(here), self._update(here, merit)
        if not np.isfinite(update).all():
            return None
        update /= max(1.0, np.max(np.abs(update) / self._space.reach(here.point)) / _LONGEST_STEP)
        for halvings in range(_MOST_TRIALS):
            trial = yield self._space.inside(here.point + update / 2**halvings)
            if merit(trial).value < start.value + _MOST_RISE:
                return trial
        return None

    def _update(self, here: Score, merit: Merit) -> np.ndarray:
        if self._state is None:
            self._state = self._optimiser.init(jnp.asarray(here.point))
        self._oracle.merit = merit
        # A type that changed from weak to strong would compile the update again.
        state = jax.tree.map(_strongly_typed, self._state)
        start = Sloped(*map(np.asarray, merit(here)))
        update, self._state = _update(self._optimiser, state, here.point, start, self._oracle)
        update = np.array(update, float)
        if self._oracle.error is not None:
            raise self._oracle.error
        return update


def _strongly_typed(leaf: Any) -> Any:
    return leaf.astype(leaf.dtype) if isinstance(leaf, jax.Array) and leaf.weak_type else leaf
