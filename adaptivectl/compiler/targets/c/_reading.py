"""Traced functions as one graph, with the origin of each node."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph._beforehand import is_hard
from ...graph._lowering import Lowering
from ...graph._nodes import Graph, Level, Node, Unsupported, flat, needed
from ._origins import Origin, origin_of

# JAX keeps the traces of these, so the origins within them may be those of an earlier call.
_KEPT_TRACES = ("jit", "custom_jvp_call", "custom_vjp_call")


class _Located(Unsupported):
    """Its message already says where."""


class Reading(Lowering):
    """**Attributes:** `parameters`, an array of inputs for each of those given; `origins`."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        super().__init__(Graph())
        self._values = list(parameters)
        self.parameters = [self.inputs(value, Level.SHARED) for value in parameters]
        self.beforehand.add_inputs(self.parameters)
        self.origins: dict[Node, Origin | None] = {}
        self._inherited: Origin | None = None
        self._consumed: set[Node] = set()

    def worked_out(self) -> tuple[dict[Node, Any], list[int]]:
        """The values of the work on parameters that C cannot do, such as `eigh`, and the
        positions of the parameters that it read, which can therefore no longer change.
        """
        values = self.beforehand.compiled(self._values)(self._values)
        pairs = zip(self.beforehand.wanted, values, strict=True)
        known = {n: v for a, values in pairs for n, v in zip(a.flat, np.ravel(values), strict=True)}
        used = [k for k, a in enumerate(self.parameters) if not self._consumed.isdisjoint(a.flat)]
        return known, used

    def _results(self, jaxpr: Any, equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        outer, first = self._inherited, len(self.graph.nodes)
        origin = outer or origin_of(equation)
        self._inherited = origin if equation.primitive.name in _KEPT_TRACES else outer
        try:
            results = super()._results(jaxpr, equation, args)
        except Unsupported as error:
            if origin is None or isinstance(error, _Located):
                raise
            raise _Located(f"{error} ({origin})") from None
        finally:
            self._inherited = outer
        for node in self.graph.nodes[first:]:
            self.origins.setdefault(node, origin)
        return results

    def _left_to_xla(self, equation: Any, args: list[np.ndarray], shapes: Any) -> list[np.ndarray]:
        if is_hard(equation, self._is_known):
            self._consumed.update(needed(flat(args), Level.SHARED)[1])
            return super()._left_to_xla(equation, args, shapes)
        # Work that is merely long becomes a loop, and its parameters stay free to change.
        results = self._apply(equation, args)
        results = results if isinstance(results, list) else [results]
        return [self._shaped(*pair) for pair in zip(results, shapes, strict=True)]

    def _subroutine(self, jaxpr: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        return self._run(jaxpr, args)
