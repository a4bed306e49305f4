"""Reads from a traced function which results move with its inputs, and which might jump."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import PyTree

from ._program import CALLS, Program


class Trait(enum.Flag):
    """`MOVES`: it has a derivative. `JUMPS`: it lies behind a switch on something that does.
    `BENDS`: it lies behind a corner, which a division can turn into a jump, as in v / abs(v).
    """

    NONE = 0
    MOVES = enum.auto()
    JUMPS = enum.auto()
    BENDS = enum.auto()


# Any other operation is a switch if it turns a real number into a truth value or an integer.
_STAIRCASES = {"sign", "round", "floor", "ceil", "rem", "atan2", "call_hi_primitive"}
_CORNERS = {"abs", "max", "min", "sqrt", "pow"}
# Equality holds only for an instant, and the order of pivots does not change a solution.
_HARMLESS = {"eq", "ne", "is_finite", "lu"}
_AFFINE = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "custom_linear_solve"),
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "copy_p", "pad", "rev"),
    *("reshape", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
    *("dynamic_update_slice", "scatter", "scatter-add"),
}


def traits_of(function: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """A function from a `Trait` for each leaf of `args` to one for each leaf of the result."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    tree: Any = jax.tree.structure(shapes)
    return lambda *given: tree.unflatten(_propagate(closed.jaxpr, jax.tree.leaves(given)))


def _union(traits: Any) -> Trait:
    return functools.reduce(operator.or_, traits, Trait.NONE)


def _is_real(variable: Any) -> bool:
    return jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.inexact)


def _possible(variable: Any, trait: Trait) -> Trait:
    return trait if _is_real(variable) else trait & Trait.JUMPS


def _propagate(jaxpr: Any, given: Sequence[Trait]) -> list[Trait]:
    known = {v: _possible(v, trait) for v, trait in zip(jaxpr.invars, given, strict=True)}

    def read(atoms: Any) -> list[Trait]:
        return [
            Trait.NONE if isinstance(atom, core.Literal) else known.get(atom, Trait.NONE)
            for atom in atoms
        ]

    for equation in jaxpr.eqns:
        results = _results(equation, read(equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _divides(equation: Any, inputs: list[Trait]) -> bool:
    name = equation.primitive.name
    if name == "div":
        return Trait.MOVES in inputs[1]
    return name in ("rsqrt", "pow") or equation.params.get("y", 0) < 0


def _results(equation: Any, inputs: list[Trait]) -> list[Trait]:
    name, trait = equation.primitive.name, _union(inputs)
    bodies = [getattr(body, "jaxpr", body) for body in core.jaxprs_in_params(equation.params)]
    if name in CALLS:
        return _propagate(bodies[0], inputs)
    if name == "cond":
        sides = zip(*(_propagate(body, inputs[1:]) for body in bodies), strict=True)
        return [_union(side) | inputs[0] for side in sides]
    for body in bodies:  # in a loop, anything may reach anything
        trait |= _union(_propagate(body, [trait] * len(body.invars)))
    discrete = not all(map(_is_real, equation.outvars)) and not bodies and name not in _HARMLESS
    if Trait.MOVES in trait and (discrete or name in _STAIRCASES):
        trait |= Trait.JUMPS
    if Trait.BENDS in trait and _divides(equation, inputs):
        trait |= Trait.JUMPS
    if Trait.MOVES in trait and name in _CORNERS:
        trait |= Trait.BENDS
    return [_possible(variable, trait) for variable in equation.outvars]


def is_affine(function: Callable[[PyTree], PyTree], argument: PyTree) -> bool:
    """Whether the function's derivative is the same everywhere, to judge by its operations."""
    program = Program(function, argument)
    moving = set(range(len(jax.tree.leaves(argument))))
    for operation in program.operations:
        places = [place for place, number in enumerate(operation.inputs) if number in moving]
        if places:
            if not _keeps_affine(operation.name, places):
                return False
            moving.update(operation.outputs)
    return True


def _keeps_affine(name: str, places: list[int]) -> bool:
    if name in ("mul", "dot_general"):
        return len(places) == 1
    if name in ("div", "gather", "dynamic_slice"):
        return places == [0]
    return name in _AFFINE
