"""Reads from a function how each number of its result depends on each of its argument."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ._lowering import Lowering
from ._nodes import F64, Graph, Level, Node, Unsupported, flat, needed
from ._rules import constants, each

_LINEAR = {"add", "sub", "neg", "same", "convert"}
_CORNERS = {"select", "max", "min", "abs"}
_STAIRS = {"floor", "ceil", "trunc", "rint"}


class Coupling(NamedTuple):
    """Truth values, with a row for each result and a column for each argument.

    **Attributes:** `depends`, in any way; `sloped`, with a derivative, which may be `switched`
    between constant values or `curved`.
    """

    depends: Any
    sloped: Any
    switched: Any
    curved: Any

    @property
    def steady(self) -> Any:
        """Where the derivative is the same at every point."""
        return self.sloped & ~self.switched & ~self.curved


def coupling(
    function: Callable[[Array, PyTree, PyTree], Array], vector: Array, moving: PyTree, fixed: PyTree
) -> Coupling:
    """That of `function(vector, moving, fixed)` to `vector`, whatever the arrays' values.

    A derivative that depends on `fixed` alone is constant. A zero that the function closes over
    cuts a path.
    """
    arrays, rest = eqx.partition(fixed, eqx.is_inexact_array)
    closed = jax.make_jaxpr(lambda v, m, f: function(v, m, eqx.combine(f, rest)))(
        vector, moving, arrays
    )
    shape = closed.out_avals[0].size, vector.size
    try:
        arguments, results = _lowered(closed, 1 + len(jax.tree.leaves(moving)))
    except Unsupported:  # too large to read
        return Coupling(*np.ones((4, *shape), bool))
    # Until the end, each field is an integer with a bit for each argument.
    known = {node: Coupling(1 << k, 1 << k, 0, 0) for k, node in enumerate(arguments)}
    apart = Coupling(0, 0, 0, 0)
    for node in needed(results, Level.STEP)[0]:
        known[node] = _through(node, [known.get(arg, apart) for arg in node.args])
    bits = [
        [[mask >> k & 1 for k in range(vector.size)] for mask in known.get(node, apart)]
        for node in results
    ]
    return Coupling(*np.array(bits, bool).reshape(shape[0], 4, shape[1]).swapaxes(0, 1))


def _lowered(closed: Any, moving: int) -> tuple[list[Node], list[Node]]:
    lowering = _Tolerant(Graph())
    inputs = [
        lowering.inputs(aval, Level.STEP if position < moving else Level.SHARED)
        for position, aval in enumerate(closed.in_avals)
    ]

    def given(value: Any, aval: Any) -> np.ndarray:
        if isinstance(value, jax.core.Tracer) or _plain_type(aval) != aval.dtype:
            return lowering.inputs(np.empty(aval.shape, _plain_type(aval)), Level.SHARED)
        return constants(lowering.graph, value, aval.dtype)

    jaxpr = closed.jaxpr
    consts = [given(c, v.aval) for c, v in zip(closed.consts, jaxpr.constvars, strict=True)]
    with np.errstate(all="ignore"):
        return flat(inputs[:1]), flat(lowering.run(jaxpr, inputs, consts))


def _plain_type(aval: Any) -> np.dtype:
    plain = isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biu"
    return aval.dtype if plain or aval.dtype == np.float32 else F64  # type: ignore[no-any-return]


class _Tolerant(Lowering):
    """Takes what it cannot unroll for a function of which nothing is known."""

    def _results(self, jaxpr: Any, equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        try:
            return super()._results(jaxpr, equation, args)
        except Unsupported:
            operands = (self.graph.input(F64, Level.SHARED), *flat(args))
            whole = self.graph.apply("unknown", operands, F64)

            def element(dtype: Any) -> Node:
                return self.graph.apply("unknown", (whole,), dtype, len(self.graph.nodes))

            avals = [variable.aval for variable in equation.outvars]
            return [each(element, np.full(aval.shape, _plain_type(aval), object)) for aval in avals]


def _through(node: Node, given: list[Coupling]) -> Coupling:
    if node.op == "mul" and any(arg.equals(0) for arg in node.args):
        return Coupling(0, 0, 0, 0)
    depends = sloped = switched = curved = 0
    for each_one in given:
        depends, sloped = depends | each_one.depends, sloped | each_one.sloped
        switched, curved = switched | each_one.switched, curved | each_one.curved
    if node.dtype.kind != "f" or node.op in _STAIRS:
        return Coupling(depends, 0, 0, 0)
    still = [arg.level < Level.STEP for arg in node.args]
    linear = {"mul": any(still), "div": still[-1], "select": still[0]}.get(node.op)
    if linear or node.op in _LINEAR:
        return Coupling(depends, sloped, switched, curved)
    if node.op in _CORNERS:
        return Coupling(depends, sloped, sloped, curved)
    return Coupling(depends, sloped, switched, sloped)
