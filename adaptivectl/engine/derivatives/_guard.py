"""Keeps derivatives through an adaptive solver right.

Once a state has settled, the solver's step grows to its stability limit and beyond, where a
derivative that nothing monitors grows without bound. So one tangent, in a fixed random
direction, is integrated beside the state and held to the same tolerances.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._system import (
    Ending,
    Event,
    Leeway,
    Passed,
    Sizes,
    Span,
    System,
    Wrapper,
    frozen,
    random_shares,
    typical_size,
)

_primal = operator.itemgetter(0)


class Guarded(Wrapper):
    """`system`, with `y` and `memory` each paired with a tangent."""

    direction: PyTree

    @classmethod
    def along(cls, system: System, tangents: PyTree) -> "Guarded":
        """Guard the leaves of `system` whose entry in `tangents` is not None."""
        return cls(system, random_direction(system, tangents))

    def bind(self, row: Array) -> Self:
        return type(self)(self.system.bind(row), self.direction)

    def _push(self, function: Callable[..., Any], *pairs: tuple[PyTree, PyTree]) -> PyTree:
        """The tangent of `function(system, *primals)`. It is never itself differentiated."""
        arrays, rest = eqx.partition(self.system, eqx.is_inexact_array)
        system = eqx.combine(jax.lax.stop_gradient(arrays), rest)
        primals, tangents = zip(
            (system, self.direction), *jax.lax.stop_gradient(pairs), strict=True
        )
        values, pushed = eqx.filter_jvp(function, primals, tangents)
        return jax.tree.map(
            _finite_or_zero,
            pushed,
            values,
            is_leaf=lambda v: v is None,
        )

    def initial(self) -> tuple[PyTree, PyTree]:
        y, memory = self.system.initial()
        dy, dmemory = self._push(lambda system: system.initial())
        return (y, dy), (memory, dmemory)

    def field(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        at = jax.lax.stop_gradient(t)
        tangent = self._push(lambda system, y, memory: system.field(at, y, memory), y, memory)
        return self.system.field(t, y[0], memory[0]), tangent

    def plain_field(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        return self.system.plain_field(t, y[0], memory[0]), jax.tree.map(jnp.zeros_like, y[1])

    def watched(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        return self.system.watched(t, y[0], memory[0])

    def scales(self, y: PyTree) -> PyTree:
        scales = self.system.scales(y[0])
        return None if scales is None else (scales, scales)

    def coupled(self, y: PyTree) -> PyTree:
        # A small tangent still moves the time of a slow crossing by much.
        own = self.system.coupled(y[0])
        return own, jax.tree.map(lambda own: own and self.has_guards, own)

    def next_break(self, t: Array, memory: PyTree) -> Array:
        return self.system.next_break(t, memory[0])

    def _jumped(self, jump: Callable[..., Any], y: PyTree, memory: PyTree, *given: Any) -> Any:
        """The results of `jump(system, y, memory, *given)`, each paired with its tangent."""
        fixed = jax.lax.stop_gradient(given)
        tangents = self._push(lambda *own: jump(*own, *fixed), y, memory)
        return tuple(zip(jump(self.system, y[0], memory[0], *given), tangents, strict=True))

    def cross_break(self, t: Array, y: PyTree, memory: PyTree) -> tuple[PyTree, PyTree]:
        return self._jumped(lambda system, y, m, t: system.cross_break(t, y, m), y, memory, t)

    def guards(self, t: Array, y: PyTree, memory: PyTree, leeway: Leeway) -> Array:
        return self.system.guards(t, y[0], memory[0], leeway.narrowed(_primal))

    def switch(self, event: Event, y: PyTree, memory: PyTree) -> tuple[PyTree, PyTree]:
        own = event.narrowed(_primal)
        return self._jumped(lambda system, y, m, own: system.switch(own, y, m), y, memory, own)

    def settle(self, t: Array, y: PyTree, memory: PyTree, leeway: Leeway) -> Any:
        def jump(system: System, y: PyTree, memory: PyTree, t: Array, own: Leeway) -> Any:
            return system.settle(t, y, memory, own)

        y, memory, (noise, _) = self._jumped(jump, y, memory, t, leeway.narrowed(_primal))
        return y, memory, (noise, noise)

    def record(self, memory: PyTree, ys: Sequence[PyTree], passed: Passed) -> PyTree:
        passed, (own, tangents) = passed._replace(blur=passed.blur[0]), zip(*ys, strict=True)
        fixed = frozen(passed)
        pushed = self._push(lambda system, *a: system.record(*a, fixed), memory, (own, tangents))
        return self.system.record(memory[0], own, passed), pushed

    def start_tally(self, y: PyTree, memory: PyTree) -> PyTree:
        return self.system.start_tally(y[0], memory[0])

    def observe(self, tally: PyTree, span: Span) -> PyTree:
        def at(fraction: Array | float) -> tuple[Array, PyTree]:
            t, y = span.at(fraction)
            return t, y[0]

        handles, sizes = [(t, y[0]) for t, y in span.handles], _primal_sizes(span.sizes)
        return self.system.observe(tally, Span(*span[:2], at, span.memory[0], handles, sizes))

    def check(self, y: PyTree, tally: PyTree) -> Array:
        return self.system.check(y[0], tally)

    def report(self, ending: Ending) -> PyTree:
        own = {name: getattr(ending, name)[0] for name in ("y", "rate", "memory")}
        return self.system.report(ending._replace(**own, sizes=_primal_sizes(ending.sizes)))

    def sample(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        return self.system.sample(t, y[0], memory[0])


def _primal_sizes(sizes: Sizes) -> Sizes:
    return Sizes(sizes.peak[0], sizes.blur[0])


def random_direction(tree: PyTree, chosen: PyTree = None) -> PyTree:
    """A fixed random change of about the size of each number in `tree`, and never near zero.

    With `chosen`, it covers only the leaves whose entry there is not None.
    """
    random = np.random.default_rng(0)

    def direction(entry: Any, leaf: Any) -> Any:
        if entry is None:
            return None
        size = typical_size(leaf)
        return size * random_shares(random, size)

    entries = tree if chosen is None else chosen
    return jax.tree.map(direction, entries, tree, is_leaf=lambda v: v is None)


def _finite_or_zero(tangent: Array | None, value: Array | None) -> Array | None:
    if tangent is None:
        return None if value is None else jnp.zeros_like(value)
    return jnp.where(jnp.isfinite(tangent), tangent, 0)
