"""The user's own Lyapunov function, as a term."""

import inspect
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._errors import InputError
from ...compiler.targets.intervals import Tape, Term, derivative, ordered, substituted
from ...loop import check_shape
from ._exact import factored, lowest_point, quadratic_matrix
from ._members import spread
from ._model import Model
from ._reading import read

# A function's value or slope at rest is taken for rounding, if it is below this share of its size.
_ROUNDING = 1e-13


def takes_weights(function: Any) -> bool:
    if not callable(function):
        raise InputError(
            f"function is {function!r}. Give a function of the state, such as lambda x: x @ x."
        )
    given = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in given) == 2


def as_term(model: Model, function: Any) -> tuple[Model, Term]:
    """The function of the distances from rest, and the model with any ideal weights it implies."""
    names, count = tuple(model.names[k] for k in model.resting), model.settling

    def scalar(x: Array) -> Array:
        value = jnp.asarray(function(x[:count], x[count:]) if model.free else function(x), float)
        check_shape("The result of function", value, (), (1,), why="one number")
        return value

    z = model.variables(model.resting)
    places = [x + model.centre[k] for k, x in zip(model.resting, z, strict=True)]
    try:
        (value,), (guard,) = read("function", scalar, places)
    except TypeError as error:
        wanted = (
            f"vectors of {names[:count]} and {names[count:]}"
            if model.free
            else f"a vector of {names}"
        )
        raise InputError(f"function fails on {wanted}: {error}") from error
    for name in (names[k] for k, x in enumerate(z) if not value.needs & x.needs):
        raise InputError(
            f"function does not depend on {name!r}. It must be positive in all of {names}."
        )
    if not model.free:
        value = _zero_at_rest(model, value)
    elif (lowest := lowest_point(value, z)) is not None:
        (value,) = substituted(
            [value], {x: x + s for x, s in zip(z[count:], lowest[count:], strict=True)}
        )
        model = model.with_ideal(list(map(model.terms.number, lowest[count:])))
    matrix = quadratic_matrix(value + guard, z)
    if matrix is None or factored(matrix) is None:
        for name in (model.names[k] for k in model.resting if k not in model.ranges):
            raise InputError(
                f"within has no range for {name!r}, which this function needs. Give one."
            )
    return model, value + guard


def _zero_at_rest(model: Model, value: Term) -> Term:
    z = model.variables(model.resting)
    slopes = [derivative(value, k) for k in model.resting]
    at_rest = substituted([value, *slopes], dict.fromkeys(z, model.terms.zero))
    sizes = np.array([np.ptp(model.ranges.get(k, 0)) / 2 for k in model.resting])
    typical = np.nanmax(abs(Tape([value], z).at(spread((-sizes, sizes), 64, 0))), initial=0)
    errors = abs(Tape(at_rest, z).at(0 * sizes[None])[:, 0]) * [1, *sizes]
    if not errors[0] <= _ROUNDING * typical:
        hint = " To use the weights too, take them as a second argument." * bool(model.weights)
        raise InputError(
            f"function is {errors[0]:g} in size where the loop rests. Give one that is zero "
            f"there.{hint}"
        )
    on_a_kink = any(term.op == "below" for term in ordered(at_rest[1:]))
    if (errors[1:] <= _ROUNDING * typical).all() and not on_a_kink:
        value -= model.terms.dot(at_rest[1:], z)
    return value - at_rest[0]
