"""Leaves to XLA, once a batch, the work on shared values that is too hard or long to unroll.

A law may solve a Lyapunov equation in its own parameters, for example. The results become further
shared inputs of the kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from ._contents import LONG, contents
from ._nodes import Level, flat
from ._reductions import ARITHMETIC

_CUBIC_WORK = {"lu", "cholesky"}
_LARGEST_UNROLLED = 10
_MOST_VALUES_UNROLLED = 500


class _Origin(NamedTuple):
    """An array that is a result of `equation`, in `jaxpr`, on arrays with these keys."""

    jaxpr: Any
    equation: Any
    arguments: tuple[Any, ...]
    position: int


def _key(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, contents(array).nodes if array.size >= LONG else tuple(array.flat)


def _equations(equation: Any) -> Iterator[Any]:
    yield equation
    for body in core.jaxprs_in_params(equation.params):
        for inner in getattr(body, "jaxpr", body).eqns:
            yield from _equations(inner)


def is_hard(equation: Any, is_known: Callable[[str], bool]) -> bool:
    """Whether it holds an unknown primitive, or the factoring of a large matrix."""
    return any(
        not is_known(inner.primitive.name)
        or (
            inner.primitive.name in _CUBIC_WORK
            and inner.invars[0].aval.shape[-1] > _LARGEST_UNROLLED
        )
        for inner in _equations(equation)
    )


def is_long(equation: Any, args: Sequence[np.ndarray]) -> bool:
    """Whether it is arithmetic on a great many different values, such as a whole table."""
    return equation.primitive.name in ARITHMETIC and len(set(flat(args))) > _MOST_VALUES_UNROLLED


class Beforehand:
    """Remembers how each array of shared nodes came about, so that JAX can work it out.

    **Attributes:** `wanted`, the arrays of inputs that `compiled` gives the values of.
    """

    def __init__(self) -> None:
        self.wanted: list[np.ndarray] = []
        self._origins: dict[Any, _Origin | int] = {}

    def add_inputs(self, arrays: Sequence[np.ndarray]) -> None:
        self._origins.update({_key(array): index for index, array in enumerate(arrays)})

    def can_give(self, arrays: Sequence[np.ndarray]) -> bool:
        return all(
            array.size
            and array.flat[0].level <= Level.SHARED
            and (_key(array) in self._origins or all(node.is_constant for node in array.flat))
            for array in arrays
        )

    def record(
        self, jaxpr: Any, equation: Any, args: Sequence[np.ndarray], results: Sequence[np.ndarray]
    ) -> None:
        arguments = tuple(map(_key, args))
        for position, array in enumerate(results):
            if not all(node.is_constant for node in array.flat):
                self._origins.setdefault(_key(array), _Origin(jaxpr, equation, arguments, position))

    def compiled(self, inputs: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
        """A function from the values of the inputs to those of `wanted`."""
        if not self.wanted:
            return _nothing
        cpu = jax.local_devices(backend="cpu")[0]
        program = jax.jit(self._evaluate).lower(jax.device_put(list(inputs), cpu)).compile()
        return lambda values: list(program(jax.device_put(values, cpu)))

    def _evaluate(self, inputs: list[Any]) -> list[Any]:
        needed, stack = set(), list(map(_key, self.wanted))
        while stack:
            origin = self._origins.get(key := stack.pop())
            if origin is not None and key not in needed:
                needed.add(key)
                stack += getattr(origin, "arguments", ())

        values: dict[Any, Any] = {}

        def value(key: Any) -> Any:
            shape, nodes = key
            return values[key] if key in values else np.reshape([n.data for n in nodes], shape)

        for key, origin in self._origins.items():  # arguments come before their results
            if key in needed:
                values[key] = inputs[origin] if isinstance(origin, int) else _run(origin, value)
        return [values[_key(array)] for array in self.wanted]


def _nothing(values: list[Any]) -> list[Any]:
    return []


def _run(origin: _Origin, value: Callable[[Any], Any]) -> Any:
    jaxpr, equation, arguments, position = origin
    pairs = zip(equation.invars, arguments, strict=True)
    given = {atom: value(key) for atom, key in pairs if not isinstance(atom, core.Literal)}
    alone = jaxpr.replace(
        constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation]
    )
    return jax.core.eval_jaxpr(alone, [], *given.values())[position]
