"""A traced function as one flat list of operations, to be read or run again in part."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from ...compiler import scan_layout

CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
# A loop of more operations in all than this stays one operation.
_MOST_UNROLLED = 1000


class Operation(NamedTuple):
    """`run` takes the values numbered `inputs` to a list of those numbered `outputs`."""

    name: str
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    run: Callable[..., Sequence[Any]]


class Program:
    """`function` of `arguments`, with calls and short loops inlined, and all branches run.

    Values are numbered, the arguments first. What `function` closes over is a constant, and has
    no derivative unless `differentiable`. An equation that is to stay `whole` is not inlined.

    **Attributes:** `operations`, those that the `results` need; `types`, the shape and type of
    each value; `constants`, by number.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        differentiable: bool = False,
        whole: Callable[[Any], bool] = lambda equation: False,
    ) -> None:
        self._stays_whole = whole
        closed = jax.make_jaxpr(function)(*arguments)
        self.types: list[Any] = list(closed.in_avals)
        self.constants: dict[int, Any] = {}
        self.operations: list[Operation] = []
        consts = closed.consts if differentiable else jax.lax.stop_gradient(closed.consts)
        self.results = self._inline(closed, range(len(self.types)), consts)
        self.operations = self.leading_to(self.results)

    def leading_to(self, values: Iterable[int]) -> list[Operation]:
        wanted, found = set(values), []
        for operation in reversed(self.operations):
            if wanted.intersection(operation.outputs):
                wanted.update(operation.inputs)
                found.append(operation)
        return found[::-1]

    def values(self, wanted: Sequence[int], *arguments: Any) -> list[Any]:
        """The values numbered `wanted`, with no more work than they need."""
        known = self.constants | dict(enumerate(arguments))
        for operation in self.leading_to(wanted):
            results = operation.run(*(known[number] for number in operation.inputs))
            known.update(zip(operation.outputs, results, strict=True))
        return [known[number] for number in wanted]

    def is_real(self, number: int) -> bool:
        return jnp.issubdtype(getattr(self.types[number], "dtype", bool), jnp.floating)

    def _constant(self, value: Any, kind: Any) -> int:
        self.constants[len(self.types)] = value
        self.types.append(kind)
        return len(self.types) - 1

    def _add(self, name: str, params: Any, inputs: Any, types: Sequence[Any], run: Any) -> Any:
        outputs = tuple(range(len(self.types), len(self.types) + len(types)))
        self.types += types
        self.operations.append(Operation(name, params, tuple(inputs), outputs, run))
        return outputs

    def _inline(self, body: Any, inputs: Iterable[int], consts: Any = None) -> list[int]:
        consts = getattr(body, "consts", ()) if consts is None else consts
        jaxpr = getattr(body, "jaxpr", body)
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, consts, strict=True):
            numbers[variable] = self._constant(value, variable.aval)

        def read(atom: Any) -> int:
            literal = isinstance(atom, core.Literal)
            return self._constant(atom.val, atom.aval) if literal else numbers[atom]

        for equation in jaxpr.eqns:
            outputs = self._equation(jaxpr, equation, list(map(read, equation.invars)))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, jaxpr: Any, equation: Any, inputs: list[int]) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        types = [variable.aval for variable in equation.outvars]
        if name in CALLS and not self._stays_whole(equation):
            return self._inline(next(iter(core.jaxprs_in_params(params))), inputs, _consts(params))
        if name == "cond" and not equation.effects and params.get("branches_platforms") is None:
            sides = [self._inline(branch, inputs[1:]) for branch in params["branches"]]
            return [
                self._add("select_n", {}, (inputs[0], *cases), [kind], _select)[0]
                for kind, *cases in zip(types, *sides, strict=True)
            ]
        if name == "scan" and _is_worth_unrolling(equation):
            return self._unrolled(params, inputs, types)
        return self._add(name, params, inputs, types, _alone(jaxpr, equation))

    def _unrolled(self, params: Any, inputs: list[int], types: list[Any]) -> list[int]:
        body, length = params["jaxpr"], params["length"]
        fixed, carried = scan_layout(body, [self.types[number] for number in inputs], types)
        carry, outputs = inputs[fixed : fixed + carried], {}
        for turn in range(length)[:: -1 if params["reverse"] else 1]:
            scanned = zip(inputs[fixed + carried :], body.in_avals[fixed + carried :], strict=True)
            pick = functools.partial(_pick, turn)
            slices = [self._add("slice", {}, [n], [kind], pick)[0] for n, kind in scanned]
            results = self._inline(body, [*inputs[:fixed], *carry, *slices])
            carry, outputs[turn] = results[:carried], results[carried:]
        columns = zip(types[carried:], *(outputs[turn] for turn in range(length)), strict=True)
        return carry + [self._add("stack", {}, own, [kind], _stack)[0] for kind, *own in columns]


def has_own_derivative(equation: Any) -> bool:
    """Whether inlining it would lose a rule for its derivative."""
    return equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")


def _is_worth_unrolling(scan: Any) -> bool:
    """A loop that gives only whole numbers is a search, whose result says all there is to see."""
    real = any(jnp.issubdtype(v.aval.dtype, jnp.floating) for v in scan.outvars)
    size = scan.params["length"] * len(scan.params["jaxpr"].jaxpr.eqns)
    return real and not scan.effects and 0 < size <= _MOST_UNROLLED


def _pick(turn: int, values: Any) -> list[Any]:
    return [jnp.asarray(values)[turn]]


def _stack(*values: Any) -> list[Any]:
    return [jnp.stack(values)]


def _consts(params: Mapping[str, Any]) -> Any:
    return next((p.consts for p in params.values() if hasattr(p, "consts")), ())


def _select(which: Any, *cases: Any) -> list[Any]:
    return [jax.lax.select_n(which, *cases)]


def _alone(jaxpr: Any, equation: Any) -> Callable[..., Sequence[Any]]:
    def run(*values: Any) -> Sequence[Any]:
        pairs = zip(equation.invars, values, strict=True)
        given = {atom: value for atom, value in pairs if not isinstance(atom, core.Literal)}
        alone = jaxpr.replace(
            constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation]
        )
        return jax.core.eval_jaxpr(alone, [], *given.values())

    return run
