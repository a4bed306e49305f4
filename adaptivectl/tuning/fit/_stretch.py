"""A plant driven through a stretch of a log, as a system for the engine.

Lanes store no trajectory, so a run tallies what least squares needs: each output's sum of squared
errors, whose derivative is the gradient, and the products of the errors' derivatives.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from ...engine import Ending, Event, Leeway, Span, Stop, System, choose, frozen
from ...loop import Dynamics, Plant, short_way
from ...loop._dynamics import _vector
from ...loop._hybrid import Hybrid, Switched, evaluate, held_in
from ...loop._parameters import parameter, replaced
from ...loop._resets import checked_resets

# A run's allowance of steps begins at what this many samples would earn.
_SAMPLES_IN_HAND = 50


class Page(NamedTuple):
    """Samples from a log, with an array for each column. `ramps` are the inputs' rates."""

    times: Any
    inputs: tuple[Any, ...]
    ramps: tuple[Any, ...]
    outputs: tuple[Any, ...]


class Row(NamedTuple):
    """One run, from sample `first` of the page to sample `last`.

    `values` are the parameters and then the start. Derivatives are taken by `nudges`, which are
    zero, and so are per `sizes`. The row that `opens` a log also scores its first sample, and
    adds the plant's default start where it is `defaulted`. `patience` is in steps a sample.
    """

    nudges: Any
    values: Any
    sizes: Any
    defaulted: Any
    first: Any
    last: Any
    opens: Any
    patience: Any


class _Held(NamedTuple):
    """The last sample passed, the time from the start to it and to the next, and its inputs."""

    passed: Array
    since: Array
    until: Array
    inputs: Array
    ramps: Array


class _Tally(NamedTuple):
    squares: Array
    products: Array
    passed: Array
    steps: Array
    fault: Array


class _Driven(NamedTuple):
    """The plant under its logged inputs from the time `origin`, in the form of a loop's
    `Dynamics`, so that it slides, sticks and bounces as it would in a loop.
    """

    plant: Plant
    origin: Array
    revision: int

    def evaluate(self, t: Array, x: Array, held: _Held) -> tuple[Array, None]:
        inputs = held.inputs + held.ramps * (t - held.since)
        rate = self.plant.dynamics(self.origin + t, x, inputs)
        return _vector(self.plant, "dynamics", rate, "state"), None

    def resets(self, t: Array, x: Array, held: _Held) -> list[tuple[Array, Array]]:
        found = checked_resets(self.plant, self.plant.resets(self.origin + t, x))
        return [(when, _vector(self.plant, "resets", to, "state")) for when, to in found]


class Subject(eqx.Module):
    """Gives a plant's numbers the paths that they have in a loop."""

    plant: Plant


class Stretch(System):
    """`measured` names the outputs in `page`. `t1` is beyond the page's end, and each run stops
    itself, since the engine would give even the shortest run of its own `t1` dozens of steps.
    """

    plant: Plant
    page: Page
    t1: Any
    paths: tuple[str, ...] = eqx.field(static=True)
    measured: tuple[str, ...] = eqx.field(static=True)
    revision: int = eqx.field(static=True)
    row: Row | None = None

    @property
    def has_breaks(self) -> bool:
        return True

    @property
    def jump_refusal(self) -> str:
        return "crosses a switch that its derivative cannot follow."

    @property
    def _states(self) -> int:
        return len(self.plant.state_names)

    def bind(self, row: Array) -> Self:
        subject = Subject(self.plant)
        shapes = [jnp.shape(parameter(subject, path)) for path in self.paths]
        ends = np.cumsum([0, *map(math.prod, shapes)])
        count = ends[-1] + self._states
        parts = jnp.split(frozen(row[count:]), [count, 2 * count, 2 * count + self._states])
        values = parts[0] + row[:count] * jnp.where(parts[1] > 0, parts[1], 1)
        for path, shape, begin, end in zip(self.paths, shapes, ends, ends[1:], strict=False):
            subject = replaced(subject, path, values[begin:end].reshape(shape))
        own = Row(None, values, parts[1], parts[2], *parts[3])
        return dataclasses.replace(self, plant=subject.plant, row=own)

    @property
    def _own(self) -> Row:
        # The engine asks an unbound system for its shapes.
        zeros, zero = jnp.zeros(self._states), jnp.zeros(())
        return self.row or Row(None, zeros, zeros, zeros, zero, zero, zero, zero)

    @property
    def _origin(self) -> Array:
        return _at([self.page.times], self._own.first)[0]

    def _held(self, index: Array) -> _Held:
        since, until = (_at([self.page.times], k)[0] - self._origin for k in (index, index + 1))
        return _Held(index, since, until, _at(self.page.inputs, index), _at(self.page.ramps, index))

    @property
    def _driven(self) -> Any:
        return _Driven(self.plant, self._origin, self.revision)

    def _hybrid(self, y: Any, memory: Any) -> Any:
        return Hybrid(self._driven, self.t1, y, frozen(held_in(memory)))

    @property
    def has_guards(self) -> bool:
        return bool(eqx.filter_eval_shape(_has_guards, self))

    def initial(self) -> tuple[Array, Any]:
        default = Dynamics.default_start(Subject(self.plant))  # type: ignore[arg-type]
        start = self._own.values[-self._states :] + jnp.where(self._own.defaulted > 0, default, 0)
        return start, self._hybrid(start, self._held(self._own.first)).start()

    def field(self, t: Array, y: Any, memory: Any) -> Array:
        if not isinstance(memory, Switched):  # then no event can move the time of a step
            t = frozen(t)
        return _with_finite_slope(evaluate(self._driven, t, y, frozen(memory))[0])

    def plain_field(self, t: Array, y: Array, memory: Any) -> Any:
        return self.watched(t, y, memory)[0]

    def watched(self, t: Array, y: Array, memory: Any) -> Any:
        return self._hybrid(y, memory).on_one_side(t, frozen(memory))

    def guards(self, t: Array, y: Array, memory: Switched, leeway: Leeway) -> Any:
        return self._hybrid(y, memory).guards(t, memory, leeway)

    def switch(self, event: Event, y: Array, memory: Switched) -> Any:
        return self._hybrid(y, memory).switch(event, memory)

    def settle(self, t: Array, y: Array, memory: Switched, leeway: Leeway) -> Any:
        return self._hybrid(y, memory).settle(t, memory, leeway)

    def scales(self, y: Array) -> Array:
        return self._own.sizes[-self._states :]

    def coupled(self, y: Array) -> bool:
        return True

    def next_break(self, t: Array, memory: Any) -> Array:
        return _held_in(memory).until

    def cross_break(self, t: Array, y: Array, memory: Any) -> tuple[Array, Any]:
        held: Any = _held_in(memory)
        held = choose(t >= held.until, self._held(held.passed + 1), held)
        return y, memory._replace(held=held) if isinstance(memory, Switched) else held

    def sample(self, t: Array, y: Array, memory: Any) -> Array:
        return self._seen(_held_in(memory).passed, y)

    def _seen(self, index: Array, x: Array) -> Array:
        plant, t = self.plant, _at([self.page.times], index)[0]
        known = dict(zip(plant.state_names, x, strict=True))
        u = _at(self.page.inputs, index)
        outputs = _vector(plant, "outputs", plant.measure(t, x, u), "output")
        known |= zip(plant.output_names, outputs, strict=True)
        if not known.keys() >= set(self.measured):
            known = plant.signals(t, x, u) | known
        return _with_finite_slope(jnp.stack([jnp.reshape(known[n], ()) for n in self.measured]))

    def _scored(self, tally: _Tally, x: Array, due: Array) -> _Tally:
        measured = _at(self.page.outputs, tally.passed)
        angles = np.isin(self.measured, self.plant.angles)
        errors = short_way(self._seen(tally.passed, x) - measured, angles)
        errors = jnp.where(due & ~jnp.isnan(measured), errors, 0)
        products = tally.products + _products(errors, tally.products.shape[1])
        return tally._replace(squares=tally.squares + errors**2, products=products)

    def start_tally(self, y: Array, memory: Any) -> _Tally:
        products, zero = jnp.zeros((len(self.measured), self._own.values.size)), jnp.zeros(())
        blank = _Tally(products[:, 0], products, _held_in(memory).passed, zero, zero)
        return self._scored(blank, y, self._own.opens > 0)

    def observe(self, tally: _Tally, span: Span) -> _Tally:
        due = span.t1 >= _held_in(span.memory).until
        moved = tally._replace(passed=frozen(tally.passed + due), steps=frozen(tally.steps + 1))
        if isinstance(span.memory, Switched):
            moved = moved._replace(fault=frozen(span.memory.modes.fault))
        return self._scored(moved, span.at(1.0)[1], due)

    def check(self, y: Array, tally: _Tally) -> Array:
        own = self._own
        slow = tally.steps > own.patience * (tally.passed - own.first + _SAMPLES_IN_HAND)
        reason = jnp.where(slow, Stop.STEP_LIMIT, tally.fault)
        return jnp.where(tally.passed >= own.last, Stop.LIMIT, reason).astype(jnp.int32)

    def report(self, ending: Ending) -> dict[str, Array]:
        tally = ending.tally
        return {
            "squares": tally.squares,
            "products": tally.products,
            "end": ending.y,
            "seen": self._seen(frozen(tally.passed), ending.y),
            "index": tally.passed.astype(jnp.int32),
            "steps": ending.steps,
            "reason": ending.reason,
        }


def _at(columns: Any, index: Array) -> Array:
    place = index.astype(jnp.int32)
    read = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jnp.array([read(column, place, keepdims=False) for column in columns], float)


def _held_in(memory: Any) -> _Held:
    return frozen(held_in(memory))  # type: ignore[return-value]


@eqx.filter_jit  # so that a model is read once
def _has_guards(stretch: Stretch) -> bool:
    return isinstance(stretch.initial()[1], Switched)


@jax.custom_jvp
def _with_finite_slope(value: Array) -> Array:
    """An empty tank's square root has no derivative, but the path through that instant does."""
    return value


_with_finite_slope.defjvps(lambda tangent, _, __: jnp.where(abs(tangent) < jnp.inf, tangent, 0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _products(errors: Array, directions: int) -> Array:
    """Zeros. As its derivative in each direction, it gives that of each error times those in all
    directions, which the engine maps side by side.
    """
    return jnp.zeros((errors.size, directions))


@_products.defjvp
def _(directions: int, primals: Any, tangents: Any) -> Any:
    in_all_directions = custom_vmap(lambda slopes: jnp.tile(slopes[:, None], directions))
    in_all_directions.def_vmap(lambda size, batched, slopes: (slopes.T, False))
    return _products(*primals, directions), tangents[0][:, None] * in_all_directions(*tangents)
