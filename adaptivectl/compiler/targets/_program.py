"""An iteration over independent rows, as the graph that each target writes its code from."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..graph._lowering import Lowering
from ..graph._nodes import Graph, Level, Node, Unsupported, flat, needed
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
    long over and run no faster than XLA does.

    **Attributes:** `first`, the value at the start of each node that a row must hold; `following`,
    the value after a step of those that change; `done_first`, `done_next`; `results`;
    `columns`; `cell_bytes`, enough for any of a row's values.
    """

    def __init__(
        self, iteration: Iteration, row: jax.ShapeDtypeStruct, *, only_if_faster: bool = False
    ) -> None:
        arrays, rest = eqx.partition(iteration, eqx.is_array)

        def trace(method: str, *state: Any) -> tuple[Any, Any]:
            def function(arrays: PyTree, *args: Any) -> Any:
                return getattr(eqx.combine(arrays, rest), method)(*args)

            return jax.make_jaxpr(function, return_shape=True)(arrays, row, *state)

        start, shapes = trace("start")
        step, done = trace("step", shapes)[0], trace("done", shapes)[0]
        result, self.result_shapes = trace("result", shapes)
        self.row = row
        with any_failure_as_unsupported():
            lowering = Lowering(Graph(FUNCTIONS), only_if_faster=only_if_faster)
            methods = start, step, done, result
            self._lower(lowering, jax.tree.leaves(arrays), jax.tree.leaves(shapes), methods)

    def _lower(self, lowering: Lowering, arrays: Any, shapes: Any, methods: Any) -> None:
        start, step, done, result = methods
        shared = [lowering.inputs(array, Level.SHARED) for array in arrays]
        lowering.beforehand.add_inputs(shared)
        columns = lowering.inputs(self.row, Level.ROW)
        state = [lowering.inputs(shape, Level.STEP) for shape in shapes]

        def lower(traced: Any, state: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
            return lowering.call(traced, [*shared, columns, *state])

        started, stepped = lower(start), lower(step, state)
        first, following = (
            dict(zip(flat(state), flat(values), strict=True)) for values in (started, stepped)
        )
        self.done_first, self.done_next = (lower(done, s)[0].item() for s in (started, stepped))
        self.results, self.columns = flat(lower(result, state)), flat([columns])
        kept = self._kept(following)
        self.first = {node: first.get(node, node) for node in kept}
        self.following = {n: following[n] for n in kept if following.get(n, n) is not n}
        own = (node for node in lowering.graph.nodes if node.level >= Level.ROW)
        self.cell_bytes = max(4, self.row.dtype.itemsize, *(node.dtype.itemsize for node in own))
        self.shared = SharedCells(flat(shared + lowering.beforehand.wanted))
        self.further_inputs = lowering.beforehand.compiled(arrays)

    def _kept(self, following: dict[Node, Node]) -> list[Node]:
        """What a lane must hold: the state that matters, and what is worked out once a row."""
        kept: dict[Node, None] = {}
        roots = [self.done_next, *self.results]
        while roots:
            computed, read = needed(roots, Level.STEP)
            for routine in dict.fromkeys(node.data for node in computed if node.op == "call"):
                read += [n for n in needed(routine.results, Level.STEP)[1] if n.level < Level.STEP]
            found = [node for node in read if node.level >= Level.ROW and node not in kept]
            kept |= dict.fromkeys(found)
            roots = [following[node] for node in found if node in following]
        return list(kept)
