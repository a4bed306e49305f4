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

from ...engine import Ending, Span, Stop, System, choose, frozen
from ...loop import Dynamics, Plant, short_way
from ...loop._dynamics import _vector
from ...loop._parameters import parameter, replaced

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

    index: Array
    since: Array
    until: Array
    inputs: Array
    ramps: Array


class _Tally(NamedTuple):
    squares: Array
    products: Array
    index: Array
    steps: Array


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

    def initial(self) -> tuple[Array, _Held]:
        default = Dynamics.default_start(Subject(self.plant))  # type: ignore[arg-type]
        start = self._own.values[-self._states :] + jnp.where(self._own.defaulted > 0, default, 0)
        return start, self._held(self._own.first)

    def field(self, t: Array, y: Array, memory: _Held) -> Array:
        t, held = frozen((t, memory))
        inputs = held.inputs + held.ramps * (t - held.since)
        return _rate(self.plant, self._origin + t, y, inputs, self.revision)

    def scales(self, y: Array) -> Array:
        return self._own.sizes[-self._states :]

    def coupled(self, y: Array) -> bool:
        return True

    def next_break(self, t: Array, memory: _Held) -> Array:
        return frozen(memory.until)

    def cross_break(self, t: Array, y: Array, memory: _Held) -> tuple[Array, _Held]:
        held = frozen(memory)
        return y, choose(t >= held.until, self._held(held.index + 1), held)

    def sample(self, t: Array, y: Array, memory: _Held) -> Array:
        return self._seen(memory.index, y)

    def _seen(self, index: Array, x: Array) -> Array:
        plant, t = self.plant, _at([self.page.times], index)[0]
        known = dict(zip(plant.state_names, x, strict=True))
        outputs = _vector(plant, "outputs", plant.outputs(t, x), "output")
        known |= zip(plant.output_names, outputs, strict=True)
        if not known.keys() >= set(self.measured):
            known = plant.signals(t, x, _at(self.page.inputs, index)) | known
        return _with_finite_slope(jnp.stack([jnp.reshape(known[n], ()) for n in self.measured]))

    def _scored(self, tally: _Tally, x: Array, due: Array) -> _Tally:
        measured = _at(self.page.outputs, tally.index)
        angles = np.isin(self.measured, self.plant.angles)
        errors = short_way(self._seen(tally.index, x) - measured, angles)
        errors = jnp.where(due & ~jnp.isnan(measured), errors, 0)
        products = tally.products + _products(errors, tally.products.shape[1])
        return tally._replace(squares=tally.squares + errors**2, products=products)

    def start_tally(self, y: Array, memory: _Held) -> _Tally:
        shape = len(self.measured), self._own.values.size
        blank = _Tally(jnp.zeros(shape[0]), jnp.zeros(shape), memory.index, jnp.zeros(()))
        return self._scored(blank, y, self._own.opens > 0)

    def observe(self, tally: _Tally, span: Span) -> _Tally:
        due = span.t1 >= span.memory.until
        moved = tally._replace(index=frozen(tally.index + due), steps=frozen(tally.steps + 1))
        return self._scored(moved, span.at(1.0)[1], due)

    def check(self, y: Array, tally: _Tally) -> Array:
        own = self._own
        slow = tally.steps > own.patience * (tally.index - own.first + _SAMPLES_IN_HAND)
        reason = jnp.where(slow, Stop.STEP_LIMIT, Stop.NONE)
        return jnp.where(tally.index >= own.last, Stop.LIMIT, reason).astype(jnp.int32)

    def report(self, ending: Ending) -> dict[str, Array]:
        tally = ending.tally
        return {
            "squares": tally.squares,
            "products": tally.products,
            "end": ending.y,
            "seen": self._seen(frozen(tally.index), ending.y),
            "index": tally.index.astype(jnp.int32),
            "steps": ending.steps,
            "reason": ending.reason,
        }


def _at(columns: Any, index: Array) -> Array:
    place = index.astype(jnp.int32)
    read = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jnp.array([read(column, place, keepdims=False) for column in columns], float)


@eqx.filter_jit  # so that the user's model is traced once, however often a step looks at it
def _rate(plant: Plant, t: Array, x: Array, u: Array, revision: int) -> Array:
    return _with_finite_slope(_vector(plant, "dynamics", plant.dynamics(t, x, u), "state"))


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
