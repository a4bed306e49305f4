"""Unrolls a JAX function into a graph of scalar operations."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from . import _indexing, _linear_algebra  # noqa: F401  (they register their rules)
from ._beforehand import Beforehand, is_hard, is_long
from ._contents import contents, is_still_table
from ._decompositions import DECOMPOSITIONS
from ._nodes import MOST_NODES, Graph, Level, Node, Routine, Unsupported, flat, needed
from ._products import check_worth_compiling
from ._rules import RULES, apply_rule, check_understood, constants, each
from ._sparsity import spread

_SUBROUTINE = "adaptivectl_subroutine"
# A shorter subroutine is inlined: it runs faster, and costs little to compile.
_SHORTEST_ROUTINE = 500
_LONGEST_SCAN = 1000

# Primitives that only wrap a jaxpr, and the parameter that holds it.
_WRAPPERS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}
# Primitives with a method of their own, and the parameters that it accounts for.
_CONTROL_FLOW = {
    "cond": {"branches", "branches_platforms"},
    "platform_index": {"platforms"},
    "custom_linear_solve": {"const_lengths", "jaxprs"},
    "call_hi_primitive": {"_prim"},
    "scan": {"jaxpr", "length", "reverse", "num_consts", "num_carry", "linear", "ft_in", "ft_out"},
}


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that is called many times, to be traced once and, if long, emitted once."""

    def named(*args: Any) -> Any:
        return function(*args)

    named.__name__ = _SUBROUTINE
    return jax.jit(named)


def scan_layout(body: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[int, int]:
    """How many of a scan's inputs are fixed, and how many after those are carried.

    The rest are scanned, and have one more axis than the body's.
    """
    scanned = sum(x.ndim > v.aval.ndim for x, v in zip(inputs, body.jaxpr.invars, strict=True))
    carried = sum(x.ndim == v.aval.ndim for x, v in zip(outputs, body.jaxpr.outvars, strict=True))
    return len(inputs) - scanned - carried, carried


class Lowering:
    """Evaluates jaxprs on arrays of nodes, all in one graph. Only if it `decomposes` does it take
    `eigh` and `svd`, whose iterations are neither exact nor fit to be read.
    """

    def __init__(
        self, graph: Graph, *, only_if_faster: bool = False, decomposes: bool = False
    ) -> None:
        self._only_if_faster, self._decomposes = only_if_faster, decomposes
        self.graph, self.beforehand = graph, Beforehand()
        self._left: dict[Any, list[np.ndarray]] = {}
        self._routines: dict[Any, tuple[Any, list[Node], list[np.ndarray], Routine | None]] = {}

    def inputs(self, like: Any, level: Level) -> np.ndarray:
        """An array of new inputs with the shape and type of `like`."""
        return each(lambda _: self.graph.input(like.dtype, level), np.zeros(like.shape))

    def rings(self, like: Any) -> np.ndarray:
        """As `inputs`, for the cells of ring buffers, which lie along the last axis."""
        rings = self.inputs(np.empty((*like.shape[:-1], 1), like.dtype), Level.STEP)
        self.graph.rings.update(rings.flat)
        return np.broadcast_to(rings, like.shape)

    def call(self, closed: Any, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The results of a traced function. What they do not depend on is never looked at."""
        jaxpr, used = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
        with np.errstate(all="ignore"):  # NumPy would report the NaN that a literal folds to
            return self._run(jaxpr, list(itertools.compress(args, used)), closed.consts)

    def _run(self, jaxpr: Any, args: Sequence[np.ndarray], consts: Any = None) -> list[np.ndarray]:
        consts = getattr(jaxpr, "consts", ()) if consts is None else consts
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        pairs = zip(consts, jaxpr.constvars, strict=True)
        return self.run(jaxpr, args, [constants(self.graph, c, v.aval.dtype) for c, v in pairs])

    def run(
        self, jaxpr: Any, args: Sequence[np.ndarray], consts: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """The results of an open jaxpr, whose constants are given as nodes too."""
        values = dict(zip([*jaxpr.invars, *jaxpr.constvars], [*args, *consts], strict=True))

        def read(atom: Any) -> np.ndarray:
            if isinstance(atom, core.Literal):
                return constants(self.graph, atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._results(jaxpr, equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _results(self, jaxpr: Any, equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        shapes = [variable.aval for variable in equation.outvars]
        for shape in shapes:
            _check_fits(shape, equation.primitive.name)
        if not equation.effects and not any(shape.size for shape in shapes):
            return [np.empty(shape.shape, object) for shape in shapes]
        shared = not equation.effects and self.beforehand.can_give(args)
        if shared and (is_hard(equation, self._is_known) or is_long(equation, args)):
            results = self._left_to_xla(equation, args, shapes)
        else:
            results = self._apply(equation, args)
            results = results if isinstance(results, list) else [results]
            results = [self._shaped(*pair) for pair in zip(results, shapes, strict=True)]
        if shared:
            self.beforehand.record(jaxpr, equation, args, results)
        return results

    def _is_known(self, name: str) -> bool:
        return name in RULES or name in _WRAPPERS or name in _CONTROL_FLOW

    def _left_to_xla(self, equation: Any, args: list[np.ndarray], shapes: Any) -> list[np.ndarray]:
        sizes = (array.shape for array in args)
        key = (equation.primitive, *equation.params.items(), *sizes, *flat(args))
        if key not in self._left:
            self._left[key] = [self.inputs(shape, Level.SHARED) for shape in shapes]
            self.beforehand.wanted += [array for array in self._left[key] if array.size]
        return self._left[key]

    def _shaped(self, result: Any, aval: Any) -> np.ndarray:
        array = np.asarray(result, object)
        array = array if array.shape == aval.shape else array.reshape(aval.shape)
        if array.size and not isinstance(array.flat[0], Node):
            return constants(self.graph, array, aval.dtype)
        if array.size and array.flat[0].dtype != aval.dtype:
            return each(lambda node: node.to(aval.dtype), array)
        return array

    def _apply(self, equation: Any, args: list[np.ndarray]) -> Any:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general" and self._only_if_faster:
            check_worth_compiling(self.graph, *args)
        if name in RULES:
            return apply_rule(self.graph, name, spread(self.graph, args), params)
        if name in DECOMPOSITIONS and self._decomposes:
            return apply_rule(self.graph, name, args, params, DECOMPOSITIONS)
        if name == "jit" and params["name"] == _SUBROUTINE:
            return self._subroutine(params["jaxpr"], args)
        if name in _WRAPPERS:
            return self._run(params[_WRAPPERS[name]], args)
        if name not in _CONTROL_FLOW:
            raise Unsupported(f"the JAX primitive {name!r}")
        check_understood(name, params, _CONTROL_FLOW[name])
        return getattr(self, f"_on_{name}")(equation, args)

    def _on_cond(self, equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        branches, which = equation.params["branches"], args[0].item()
        if which.is_constant:
            return self._run(branches[int(which.data)], args[1:])
        chosen = self._run(branches[0], args[1:])
        for index, branch in enumerate(branches[1:], start=1):
            condition, results = which.eq(index), self._run(branch, args[1:])
            # Selects that carry the same number are one branch, which the schedule may skip.
            select = functools.partial(self._branch_select, len(self.graph.nodes), condition)
            chosen = [each(select, *pair) for pair in zip(results, chosen, strict=True)]
        return chosen

    def _branch_select(self, identity: int, *args: Node) -> Node:
        return self.graph.apply("select", args, args[1].dtype, identity)

    def _on_platform_index(self, equation: Any, args: list[np.ndarray]) -> int:
        platforms = equation.params["platforms"]
        return next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)

    def _on_custom_linear_solve(self, equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        lengths = equation.params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        own = args[first : first + lengths.solve]
        return self._run(equation.params["jaxprs"].solve, own + args[sum(lengths) :])

    def _on_call_hi_primitive(self, equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
        primitive = equation.params["_prim"]
        expanded = jax.make_jaxpr(lambda *xs: primitive.expand(*primitive.in_tree.unflatten(xs)))
        return self.call(expanded(*shapes), args)

    def _on_scan(self, equation: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        if not 0 < length <= _LONGEST_SCAN:
            raise Unsupported(f"a scan of {length:,} steps")
        fixed, carried = scan_layout(body, args, [v.aval for v in equation.outvars])
        carry, outputs = args[fixed : fixed + carried], {}
        for index in range(length)[:: -1 if equation.params["reverse"] else 1]:
            slices = [x[index, ...] for x in args[fixed + carried :]]
            results = self._run(body, [*args[:fixed], *carry, *slices])
            carry, outputs[index] = results[:carried], results[carried:]
        return [*carry, *map(np.stack, zip(*(outputs[i] for i in range(length)), strict=True))]

    def _subroutine(self, jaxpr: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        """Values that hold still during a row are built in; only the others are passed."""
        tables = [is_still_table(array) and contents(array).nodes for array in args]
        nodes = flat(array for array, table in zip(args, tables, strict=True) if not table)
        if any(node in self.graph.rings and node.op != "input" for node in nodes):
            return self._run(jaxpr, args)
        actual = list(filter(self._is_passed, nodes))
        built_in = (n in self.graph.derivatives if self._is_passed(n) else n for n in nodes)
        key = (id(jaxpr), *tables, *built_in)
        if key not in self._routines:
            self._routines[key] = self._define(jaxpr, args)
        _, formal, results, routine = self._routines[key]
        if routine is None:
            return self._run(jaxpr, args)
        passed = dict(zip(formal, actual, strict=True))
        arguments = tuple(passed[parameter] for parameter in routine.parameters)
        received = dict(zip(routine.results, self.graph.call(routine, arguments), strict=True))
        self.graph.derivatives.update(received[n] for n in received if n in self.graph.derivatives)
        known = passed | received

        def returned(node: Node) -> Node:
            if node in known or node.level < Level.STEP:
                return known.get(node, node)
            return known[node.args[0]] * known[node.args[1]]

        return [each(returned, array) for array in results]

    def _is_passed(self, node: Node) -> bool:
        return node.level == Level.STEP and node not in self.graph.rings

    def _define(self, jaxpr: Any, args: list[np.ndarray]) -> Any:
        formal: list[Node] = []

        def parameter(node: Node) -> Node:
            if not self._is_passed(node):
                return node
            formal.append(self.graph.input(node.dtype, Level.STEP))
            if node in self.graph.derivatives:
                self.graph.derivatives.add(formal[-1])
            return formal[-1]

        results = self._run(jaxpr, [a if is_still_table(a) else each(parameter, a) for a in args])
        varying = dict.fromkeys(n for n in flat(results) if n.level == Level.STEP)
        if any(node in self.graph.rings or self.graph.signs.get(node) for node in varying):
            return jaxpr, formal, results, None
        varying = _without_outer_products(varying)
        computed, read = needed(varying, Level.STEP)
        routine = Routine(tuple(n for n in read if n.level == Level.STEP), tuple(varying))
        # The jaxpr is kept so that its id stays its own.
        return jaxpr, formal, results, routine if len(computed) >= _SHORTEST_ROUTINE else None


def _without_outer_products(results: dict[Node, None]) -> dict[Node, None]:
    """A routine's results, with many products of a few factors left to its caller. So the
    derivative by a matrix is summed over calls without being stored for each.
    """
    derivatives = (node for node in results if node in node.graph.derivatives)
    products = {n for n in derivatives if n.op == "mul" and all(a.level == n.level for a in n.args)}
    factors = dict.fromkeys(arg for node in results if node in products for arg in node.args)
    if 2 * len(factors) >= len(products):
        return results
    rest = (node for node in results if node not in products)
    return dict.fromkeys([*rest, *(node for node in factors if node.op != "input")])


def _check_fits(aval: Any, name: str) -> None:
    if str(getattr(aval, "dtype", aval)) not in _TYPES:
        raise Unsupported(f"values of type {getattr(aval, 'dtype', aval)} (from {name!r})")
    if aval.size > MOST_NODES:
        raise Unsupported(f"an array of {aval.size:,} elements")


_TYPES = {"bool", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
