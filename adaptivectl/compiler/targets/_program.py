"""An iteration over independent rows, as the graph that each target writes its code from."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import equinox as eqx
import jax
import numpy as np
from jax.extend import core
from jaxtyping import Array, PyTree

from ..graph._lowering import Lowering
from ..graph._nodes import Graph, Level, Node, Unsupported, flat, needed
from ..graph._rings import in_rings, writes
from ..graph._signs import ARBITRARY_SIGN
from ._elementary import FUNCTIONS
from ._shared import SharedCells


class Iteration(Protocol):
    """For each row: `start`, then `step` until `done`, then `result`. A pytree, whose arrays
    are shared by all rows and can change without recompiling.
    """

    def start(self, row: Array) -> Any: ...
    def step(self, row: Array, state: Any) -> Any: ...
    def done(self, row: Array, state: Any) -> Array: ...
    def result(self, row: Array, state: Any) -> Any: ...


@contextlib.contextmanager
def any_failure_as_unsupported() -> Iterator[None]:
    """JAX has traced the model by now, so XLA can run what fails here."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"this model ({type(error).__name__}: {error})") from error


class Program:
    """Raises `Unsupported` for what the compiler cannot take or, with `only_if_faster`, would take
    long over and run no faster than XLA does. One `for_processor` cannot run on a GPU.

    **Attributes:** `first`, the value at the start of each node that a row must hold; `following`,
    the value after a step of those that change; `done_first`, `done_next`; `results`;
    `columns`; `cell_bytes`, enough for any of a row's values; `rings`, the first cell of each ring
    buffer among a row's `ring_cells`; `puts`, the writes to those, to be made after each step.
    """

    def __init__(
        self,
        iteration: Iteration,
        row: jax.ShapeDtypeStruct,
        *,
        only_if_faster: bool = False,
        for_processor: bool = False,
    ) -> None:
        arrays, rest = eqx.partition(iteration, eqx.is_array)

        def trace(method: str, *state: Any) -> tuple[Any, Any]:
            def function(arrays: PyTree, *args: Any) -> Any:
                return getattr(eqx.combine(arrays, rest), method)(*args)

            return jax.make_jaxpr(function, return_shape=True)(arrays, row, *state)

        start, shapes = trace("start")
        self._in_rings = in_rings(shapes)
        step, done = trace("step", shapes)[0], trace("done", shapes)[0]
        result, self.result_shapes = trace("result", shapes)
        self.row = row
        with any_failure_as_unsupported():
            lowering = Lowering(Graph(FUNCTIONS), only_if_faster=only_if_faster, decomposes=True)
            lowering.graph.for_processor = for_processor
            methods = start, step, done, result
            self._lower(lowering, jax.tree.leaves(arrays), jax.tree.leaves(shapes), methods)

    def _lower(self, lowering: Lowering, arrays: Any, shapes: Any, methods: Any) -> None:
        start, step, done, result = methods
        shared = [lowering.inputs(array, Level.SHARED) for array in arrays]
        lowering.beforehand.add_inputs(shared)
        columns = lowering.inputs(self.row, Level.ROW)
        state = [
            lowering.rings(shape) if is_ring else lowering.inputs(shape, Level.STEP)
            for shape, is_ring in zip(shapes, self._in_rings, strict=True)
        ]

        def lower(traced: Any, state: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
            return lowering.call(traced, [*shared, columns, *state])

        # What `start` puts in a ring is left out.
        outputs = zip(start.jaxpr.outvars, self._in_rings, strict=True)
        plain = start.jaxpr.replace(outvars=[v for v, is_ring in outputs if not is_ring])
        values = iter(lower(core.ClosedJaxpr(plain, start.consts)))
        started = [
            s if ring else next(values) for s, ring in zip(state, self._in_rings, strict=True)
        ]
        stepped = lower(step, state)
        first, following = (
            dict(zip(flat(state), flat(values), strict=True)) for values in (started, stepped)
        )
        self.done_first, self.done_next = (lower(done, s)[0].item() for s in (started, stepped))
        self.results, self.columns = flat(lower(result, state)), flat([columns])
        given = [*first.values(), *following.values(), *self.results]
        if any(map(lowering.graph.signs.get, given)):
            raise Unsupported(ARBITRARY_SIGN)
        lengths = {
            node: array.shape[-1] for array in state if array.ndim for node in array[..., :1].flat
        }
        puts = _puts(first, following)
        kept, rings = self._kept(following, puts)
        # A spare cell keeps rings of the same length out of one set of the cache.
        *places, self.ring_cells = itertools.accumulate((lengths[r] + 1 for r in rings), initial=0)
        self.rings = dict(zip(rings, places, strict=True))
        self.puts = [put for ring in rings for put in puts[ring]]
        self.first = {node: first.get(node, node) for node in kept}
        self.following = {n: following[n] for n in kept if following.get(n, n) is not n}
        own = (node for node in lowering.graph.nodes if node.level >= Level.ROW)
        self.cell_bytes = max(4, self.row.dtype.itemsize, *(node.dtype.itemsize for node in own))
        self.shared = SharedCells(flat(shared + lowering.beforehand.wanted))
        self.further_inputs = lowering.beforehand.compiled(arrays)

    def _kept(
        self, following: dict[Node, Node], puts: dict[Node, list[Node]]
    ) -> tuple[list[Node], list[Node]]:
        """What a lane must hold: the state that matters, with what is worked out once a row; and
        the rings that are read.
        """
        if _inputs(self.results)[1]:
            raise Unsupported("a result that reads a ring buffer")
        kept: dict[Node, None] = {}
        rings: dict[Node, None] = {}
        roots = [self.done_next, *self.results]
        while roots:
            read, fetched = _inputs(roots)
            read += [arg for ring in fetched for put in puts[ring] for arg in put.args]
            found = [node for node in read if node.level >= Level.ROW and node not in kept]
            kept, rings = kept | dict.fromkeys(found), rings | dict.fromkeys(fetched)
            roots = [following[node] for node in found if node in following]
        if not puts.keys().isdisjoint(kept):
            raise Unsupported("a copy of a whole ring buffer")
        return list(kept), list(rings)


def _inputs(roots: list[Node]) -> tuple[list[Node], list[Node]]:
    """The values that a step reads for `roots`, and the rings."""
    computed, read = needed(roots, Level.STEP)
    for routine in dict.fromkeys(node.data for node in computed if node.op == "call"):
        within, passed = needed(routine.results, Level.STEP)
        computed, read = computed + within, read + [n for n in passed if n.level < Level.STEP]
    return read, [node.data for node in computed if node.op == "fetch"]


def _puts(first: dict[Node, Node], following: dict[Node, Node]) -> dict[Node, list[Node]]:
    """The writes to each ring. Their operands join the state, so that they can wait until the
    step has done all of its reading.
    """

    @functools.cache
    def holder(value: Node) -> Node:
        cell = value.graph.input(value.dtype, Level.STEP)
        first[cell], following[cell] = value.like(0), value
        return cell

    return {
        ring: [
            ring.graph.apply("put", tuple(map(holder, write)), ring.dtype, ring)
            for write in writes(ring, later)
        ]
        for ring, later in list(following.items())
        if ring in ring.graph.rings
    }
