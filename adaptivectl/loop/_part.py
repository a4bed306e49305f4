"""The base of everything in a loop: a module whose numbers are JAX arrays."""

import dataclasses
import functools
import inspect
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._errors import InputError, numbers
from ..engine import is_traced, on_host
from ._annotations import (
    Meaning,
    NonNegative,
    Positive,
    Real,
    is_field,
    meaning,
    resolved,
    scope_of,
)

__all__ = ["NonNegative", "Part", "Positive", "Real", "check_shape", "checked_array", "describe"]


class Part(eqx.Module):
    """An equinox module whose fields need no converters.

    A number, or a list of them, becomes a floating JAX array, so that it can be swept or tuned
    without recompiling. A field annotated `int`, `bool` or `str` is structure: it is static.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # To a dataclass, `mass = 2` in a subclass is not a new default, and would be ignored.
        inherited = {field.name: field.type for field in dataclasses.fields(cls)}
        overridden = {
            name: annotation
            for name, annotation in inherited.items()
            if name in vars(cls) and not inspect.isdatadescriptor(vars(cls)[name])
        }
        scope = scope_of(cls)
        annotations = overridden | inspect.get_annotations(cls)
        cls.__annotations__ = {name: resolved(each, scope) for name, each in annotations.items()}
        for name, annotation in cls.__annotations__.items():
            default = cls.__dict__.get(name, dataclasses.MISSING)
            if not isinstance(default, dataclasses.Field) and is_field(annotation):
                label = f"{cls.__name__}'s {name}"
                setattr(cls, name, _field(label, meaning(annotation, scope), default))


def _field(label: str, declared: Meaning, default: Any) -> Any:
    if declared.static:
        return eqx.field(default=default, static=True, converter=_hashable)
    convert = functools.partial(_to_array, label, declared)
    given: dict[str, Any] = {"default": default}
    if type(default).__hash__ is None:  # dataclasses refuse a list or an array as a default
        given = {"default_factory": lambda: default}
    return eqx.field(converter=convert, metadata={"kind": declared.kind}, **given)


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _to_array(label: str, declared: Meaning, value: Any) -> Any:
    if value is None and (declared.kind is None or declared.optional):
        return None
    if not (declared.kind or declared.real or _is_quantity(value, declared)):
        return value
    if is_traced(value):
        return jnp.asarray(value, float)
    return checked_array(label, declared.kind, value)


def _is_quantity(value: Any, declared: Meaning) -> bool:
    """Whether a value of no declared kind is numbers, and not indices or something else."""
    if not isinstance(value, int | float | list | tuple | np.ndarray | np.generic | jax.Array):
        return False
    leaves = jax.tree.leaves(value, is_leaf=lambda v: not isinstance(v, list | tuple))
    if not leaves or not all(map(eqx.is_array_like, leaves)):
        return False
    if isinstance(value, list | tuple) and len({np.shape(item) for item in value}) > 1:
        return False
    types = [jnp.result_type(leaf) for leaf in leaves]
    if any(jnp.issubdtype(dtype, jnp.floating) for dtype in types):
        return True
    whole = all(jnp.issubdtype(dtype, jnp.integer) for dtype in types)
    return whole and (declared.floats or not (eqx.is_array(value) or declared.whole))


@on_host
def checked_array(label: str, kind: str | None, value: Any) -> jax.Array:
    """`value` as a floating array, refused if it is not of the declared kind."""
    array = numbers(label, value, finite=kind is not None)
    if kind == "Positive" and (array <= 0).any():
        raise InputError(f"{label} is {array.tolist()}. Give numbers above zero.")
    if kind == "NonNegative" and (array < 0).any():
        raise InputError(f"{label} is {array.tolist()}. Give zero or more.")
    with jax.ensure_compile_time_eval():
        return jnp.array(array, float)


def check_shape(label: str, value: Any, *shapes: tuple[int, ...], why: str = "") -> None:
    """Refuse `value` unless it has one of `shapes`. `why` ends the message's last sentence."""
    if jnp.shape(value) not in shapes:
        wanted = " or ".join(map(str, shapes))
        reason = f": {why}" if why else ""
        raise InputError(f"{label} has shape {jnp.shape(value)}. Give shape {wanted}{reason}.")


def describe(value: Any) -> Any:
    """A part as plain dictionaries, lists and numbers, for the record in a result."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        given = {name: describe(field) for name, field in fields.items() if field is not None}
        return {"type": type(value).__qualname__, **given}
    if isinstance(value, dict):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if is_traced(value):
        return "traced"
    if eqx.is_array(value) and isinstance(value.dtype, np.dtype):
        return np.asarray(value).tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)
