"""A pass out that records each step, and a pass back through the record.

The pass back is the transpose of what forward sensitivities compute on the same steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ...compiler import as_derivative, sparse
from .._system import choose
from ._course import Course, Numbers, Trail, place_of


class _Entry(NamedTuple):
    """A step on the tape. Its `length` is zero if it was not taken."""

    length: Array
    part: list[Array]


class _Pass(eqx.Module):
    course: Course
    common: tuple[Array, ...]
    trail: Trail = eqx.field(static=True)

    def no_entry(self) -> _Entry:
        return _Entry(jnp.zeros_like(self.course.system.t1), self.trail.blank())


class Outward(_Pass):
    """Integrates. Its result has the report, and each cost's derivative by the last place."""

    def start(self, row: Array) -> Any:
        return self.no_entry(), self.course.start(Numbers(self.common, row))  # type: ignore[arg-type]

    def step(self, row: Array, state: Any) -> Any:
        numbers: Any = Numbers(self.common, row)
        old, going = state[1], ~self.done(row, state)
        new = choose(going, self.course.step(numbers, old), old)
        t, point, _ = old.position
        taken = going & ((new.position.t != t) | self.course.is_at_break(numbers, t, point))
        length = jnp.where(taken, old.watch.length, 0)
        return _Entry(length, self.trail.part(place_of(t, point))), new

    def done(self, row: Array, state: Any) -> Array:
        return self.course.done(Numbers(self.common, row), state[1])  # type: ignore[arg-type]

    def result(self, row: Array, state: Any) -> Any:
        (entry, lane), numbers = state, Numbers(self.common, row)
        t, point, rate = lane.position
        part, unravel = ravel_pytree(self.trail.part(place_of(t, point)))
        costs, pull = jax.vjp(lambda v: self.trail.costs(self.course, numbers, unravel(v)), part)
        seeds = [pull(sparse(unit))[0] for unit in np.eye(costs.size, dtype=costs.dtype)]
        return entry, (self.course.report(numbers, t, point, rate, lane.watch), jnp.stack(seeds))


class Homeward(_Pass):
    """Carries one cost's derivative back to the start. Its row is a run's own, and then that.

    The derivatives by the run's numbers are only summed, and take no part in a step's stages.
    """

    def _pull(self, function: Callable[..., Any], row: Array, *rest: Any) -> Any:
        """The transpose of `function(numbers, *rest)`, for the numbers that are chosen."""
        own = row[: row.size - self.trail.size]

        def of_chosen(chosen: Numbers, *rest: Any) -> Any:
            whole = own.at[np.array(self.course.chosen, int)].set(chosen.own)
            return function(chosen._replace(own=whole), *rest)

        return jax.vjp(of_chosen, self._chosen(own), *rest)[1]

    def _chosen(self, row: Array) -> Numbers:
        return Numbers(self.common, row[np.array(self.course.chosen, int)])

    def start(self, row: Array) -> Any:
        flat, unravel = ravel_pytree(self.trail.blank())
        sums = jax.tree.map(jnp.zeros_like, self._chosen(row))
        return self.no_entry(), (sums, unravel(row[row.size - flat.size :]))

    def step(self, row: Array, state: Any) -> Any:
        entry, (sums, later) = state[0], jax.tree.map(as_derivative, state[1])
        step = functools.partial(self.trail.step, self.course, entry.length)
        more, earlier = self._pull(step, row, entry.part)(later)
        passed = jax.tree.map(jnp.add, sums, more), earlier
        return entry, choose(entry.length > 0, passed, state[1])

    def done(self, row: Array, state: Any) -> Array:
        return jnp.bool_(False)

    def result(self, row: Array, state: Any) -> Any:
        entry, (sums, first) = state[0], jax.tree.map(as_derivative, state[1])
        (more,) = self._pull(lambda row: self.trail.part(self.course.first_place(row)), row)(first)
        return entry, ravel_pytree(jax.tree.map(jnp.add, sums, more))[0]
