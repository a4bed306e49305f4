"""A run whose steps suit its derivatives, and the map from each step's start to its end.

One tangent in a random direction holds the steps to the tolerances. `derivatives/_guard.py` says
why they need that.
"""

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from ...compiler import as_derivative, sparse, subroutine
from .._gauge import Gauge
from .._lanes import Lanes
from .._leg import Leg, Point, first_point
from .._supervision import Watch
from .._system import System, frozen, lesser
from ..derivatives._guard import random_direction


class Numbers(NamedTuple):
    """What sets a run: arrays that are `common` to a batch, and the run's `own` row."""

    common: tuple[Array, ...]
    own: Array


class Reversible(System):
    """A system whose `bind` takes `Numbers`. It has no guards and no ring buffers."""

    @abc.abstractmethod
    def costs(self, report: PyTree) -> Array:
        """The numbers to differentiate, which depend on the last `y` and tally alone."""


class Course(Lanes):
    """Lanes that carry one tangent, which moves all that is common and the `chosen` of a row."""

    system: Reversible
    chosen: tuple[int, ...] = eqx.field(static=True, default=())

    def _differentiate(
        self, function: Callable[[Any, Any], Any], row: Any, position: Any, tangents: Any
    ) -> tuple[Any, Any]:
        common, own = random_direction(row)
        own = sparse(jnp.where(np.isin(range(own.size), self.chosen), own, 0))

        def push(tangent: Any) -> Any:
            return jax.jvp(function, (row, position), (Numbers(common, own), tangent))

        tangents = jax.tree.map(as_derivative, tangents)
        return jax.vmap(push, out_axes=(None, 0), axis_size=1)(tangents)

    def _leg(self, row: Any, t: Array, point: Point) -> Leg:
        return super()._leg(row, t, point)._replace(differentiated=True)

    def _too_stiff(self, lane: Any) -> Array:
        return jnp.bool_(False)

    def is_at_break(self, row: Any, t: Array, point: Point) -> Array:
        """Whether the next step has no length, and so passes although time stands still."""
        return self._leg(row, t, point).end <= t

    def report(self, row: Any, t: Array, point: Point, rate: Array, watch: Watch) -> PyTree:
        leg = self._leg(row, t, point)
        return leg.system.report(leg.ending(self.accuracy, t, point, rate, watch))

    def costs(self, row: Any, t: Array, point: Point) -> Array:
        watch = Watch.start(jnp.int32(0), t, has_guards=False)
        return self.system.costs(self.report(row, t, point, point.y, watch))

    def first_place(self, row: Any) -> list[Array]:
        system = self._bound(row)
        return place_of(jnp.zeros_like(system.t1), first_point(system)[0])

    def next_place(self, row: Any, step: Array, t: Array, point: Point) -> list[Array]:
        """Where a step that is known to pass leads."""
        t = t if self.system.has_breaks else frozen(t)
        leg = self._leg(row, t, point)
        field, t_next = subroutine(leg.field), lesser(t + step, leg.end)
        attempt = self.method.attempt(field, t, t_next - t, point.y, field(t, point.y))
        return place_of(t_next, leg.conclude(self.accuracy, point, t, t_next, attempt))


def place_of(t: Array, point: Point) -> list[Array]:
    """The arrays through which a derivative can pass from one step to the next."""
    return jax.tree.leaves((t, point.y, point.memory, point.tally))


class Trail:
    """The part of a run's place that its costs depend on, and its step and costs on that part.

    The rest, such as the verdict's tally, is neither recorded nor carried back.
    """

    def __init__(self, course: Course, row: Numbers) -> None:
        arrays, rest = eqx.partition(course, eqx.is_array)

        def blank(course: Course, row: Numbers) -> Any:
            system = course.system.bind(row)  # type: ignore[arg-type]
            return system.t1, first_point(system)[0]

        t, point = eqx.filter_eval_shape(blank, course, row)
        self._shapes = place_of(t, point)
        structure = jax.tree.structure((0, 0, *point[1:3]))

        def at(place: list[Array]) -> tuple[Array, Point]:
            t, y, memory, tally = jax.tree.unflatten(structure, place)
            return t, Point(y, memory, tally, Gauge.start(y), None)

        def step(place: list[Array], arrays: Any, row: Numbers, length: Array) -> list[Array]:
            return eqx.combine(arrays, rest).next_place(row, length, *at(place))  # type: ignore[no-any-return]

        def costs(place: list[Array], arrays: Any, row: Numbers) -> Array:
            return eqx.combine(arrays, rest).costs(row, *at(place))  # type: ignore[no-any-return]

        self._costs = jax.make_jaxpr(costs)(self._shapes, arrays, row)
        self._step = jax.make_jaxpr(step)(self._shapes, arrays, row, t)
        self._kept = [False] * len(self._shapes)
        needed = dce_jaxpr(self._costs.jaxpr, [True])[1]
        while (more := list(map(max, self._kept, needed))) != self._kept:
            self._kept = more
            needed = dce_jaxpr(self._step.jaxpr, more)[1]
        self.size = sum(shape.size for shape in self.part(self._shapes))

    def part(self, place: Sequence[Any]) -> list[Any]:
        return list(itertools.compress(place, self._kept))

    def blank(self) -> list[Array]:
        return [jnp.zeros(shape.shape, shape.dtype) for shape in self.part(self._shapes)]

    def _run(self, traced: Any, wanted: list[bool], part: list[Array], *given: Any) -> list[Array]:
        jaxpr, used = dce_jaxpr(traced.jaxpr, wanted)
        kept = iter(part)
        place = [next(kept) if is_kept else None for is_kept in self._kept]
        inputs = place + jax.tree.leaves(eqx.filter(given, eqx.is_array))
        return jax.core.eval_jaxpr(jaxpr, traced.consts, *itertools.compress(inputs, used))

    def step(self, course: Course, length: Array, row: Numbers, part: list[Array]) -> list[Array]:
        return self._run(self._step, self._kept, part, course, row, length)

    def costs(self, course: Course, row: Numbers, part: list[Array]) -> Array:
        return self._run(self._costs, [True], part, course, row)[0]
