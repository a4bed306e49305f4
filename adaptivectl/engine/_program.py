"""A traced function as one flat list of operations, to be read or run again in part."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}


class Operation(NamedTuple):
    """`run` takes the values numbered `inputs` to a list of those numbered `outputs`."""

    name: str
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    run: Callable[..., Sequence[Any]]


class Program:
    """`function` of flat `arguments`, with calls inlined and every side of a branch run.

    Values are numbered, the arguments first. What `function` closes over is a constant, and has
    no derivative unless `differentiable`.

    **Attributes:** `operations`, those that the `results` need; `types`, the shape and type of
    each value; `constants`, by number.
    """

    def __init__(
        self, function: Callable[..., Any], *arguments: Any, differentiable: bool = False
    ) -> None:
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
        if name in CALLS:
            return self._inline(next(iter(core.jaxprs_in_params(params))), inputs, _consts(params))
        if name == "cond" and not equation.effects and params.get("branches_platforms") is None:
            sides = [self._inline(branch, inputs[1:]) for branch in params["branches"]]
            return [
                self._add("select_n", {}, (inputs[0], *cases), [kind], _select)[0]
                for kind, *cases in zip(types, *sides, strict=True)
            ]
        return self._add(name, params, inputs, types, _alone(jaxpr, equation))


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
