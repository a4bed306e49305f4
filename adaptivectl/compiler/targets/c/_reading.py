"""Traced functions as one graph, with the origin of each node."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from ...graph._beforehand import is_hard
from ...graph._lowering import Lowering, scan_layout
from ...graph._nodes import BOOL, Graph, Level, Node, Unsupported, flat, needed
from ...graph._rules import constants
from ._origins import Origin, origin_of
from ._repetition import Repetition

# JAX keeps the traces of these, so the origins within them may be those of an earlier call.
_KEPT_TRACES = ("jit", "custom_jvp_call", "custom_vjp_call")
# A scan of fewer operations than this in all is written out.
_SHORTEST_REPETITION = 100


class _Located(Unsupported):
    """Its message already says where."""


class Reading(Lowering):
    """**Attributes:** `parameters`, an array of nodes for each of those given, which are constants
    at the positions in `fixed`; `origins`.
    """

    def __init__(self, parameters: Sequence[Any], fixed: Container[int]) -> None:
        super().__init__(Graph())
        self._values = list(parameters)
        self.parameters = [
            constants(self.graph, value, value.dtype)
            if k in fixed
            else self.inputs(value, Level.SHARED)
            for k, value in enumerate(parameters)
        ]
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

    def _on_scan(self, equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        """One that only iterates, with no array to go along, stays a loop."""
        body, count, outputs = equation.params["jaxpr"], equation.params["length"], equation.outvars
        fixed, carried = scan_layout(body, args, [variable.aval for variable in outputs])
        iterates = carried == len(outputs) == len(args) - fixed and all(a.size for a in args)
        if iterates and count > 2 and needed(flat(args), Level.SHARED)[1]:
            variables = [self.inputs(atom.aval, Level.STEP) for atom in equation.invars]
            following = self._run(body, variables)
            if count * len(needed(flat(following), Level.STEP)[0]) >= _SHORTEST_REPETITION:
                loop = Repetition(count, variables[fixed:] + variables[:fixed], following)
                node = self.graph.apply(
                    "repeat", tuple(flat(args[fixed:] + args[:fixed])), BOOL, loop
                )
                return loop.results(node)[:carried]
        return super()._on_scan(equation, args)

    def _subroutine(self, jaxpr: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        return self._run(jaxpr, args)
