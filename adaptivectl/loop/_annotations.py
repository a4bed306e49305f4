"""Reads what a field's annotation means, however it is spelt."""

import builtins
import collections
import dataclasses
import enum
import numbers
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Final, Literal, NamedTuple, get_args, get_origin

import equinox as eqx
import numpy as np

# Annotations for a number or an array of them. The sign is checked, and kept by tuning.
Real = Annotated[Any, "Real"]
Positive = Annotated[Any, "Positive"]
NonNegative = Annotated[Any, "NonNegative"]

_KINDS = {"Real": Real, "Positive": Positive, "NonNegative": NonNegative}
_NOT_FIELDS = (ClassVar, dataclasses.KW_ONLY, eqx.AbstractVar, eqx.AbstractClassVar)
_DISCRETE = (numbers.Integral, np.bool_, str, enum.Enum)


class Meaning(NamedTuple):
    """`kind` is Real, Positive or NonNegative, if declared. `real` says that only numbers will
    do. `floats` and `whole` say whether those and integers are among what the field may hold.
    """

    static: bool
    kind: str | None
    optional: bool
    real: bool
    floats: bool
    whole: bool


class _Absent(type):
    """Stands for a name that is not defined yet, or only for a type checker."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Fallback()[name]

    def __getitem__(cls, _: Any) -> Any:
        return cls


class _Fallback(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        known = _KINDS | {each: getattr(typing, each) for each in typing.__all__ if each == name}
        return known[name] if name in known else _Absent(name, (), {})


def scope_of(cls: type) -> Mapping[str, Any]:
    """The names that the body of a class, which is being made, can see."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "builtins") != cls.__module__:
        frame = frame.f_back
    outer = (frame.f_locals, frame.f_globals) if frame else ()
    nested = {k: v for k, v in vars(cls).items() if isinstance(v, type) or get_origin(v)}
    return collections.ChainMap(nested, *outer, vars(builtins), _Fallback())


def resolved(annotation: Any, scope: Mapping[str, Any]) -> Any:
    """The type that an annotation names. It is text under `from __future__ import annotations`."""
    while isinstance(annotation, str | typing.ForwardRef):
        text: Any = getattr(annotation, "__forward_arg__", annotation)
        try:
            annotation = eval(text, {}, scope)
        except Exception:  # any text may be an annotation
            return Any
        if isinstance(annotation, str) and text.isidentifier():  # a variable, and not a type
            return Any
    return annotation


def is_field(annotation: Any) -> bool:
    outermost = get_origin(annotation) or annotation
    passing = isinstance(annotation, dataclasses.InitVar) or annotation is dataclasses.InitVar
    return not passing and not any(outermost is other for other in _NOT_FIELDS)


def meaning(annotation: Any, scope: Mapping[str, Any]) -> Meaning:
    def choices(node: Any) -> Iterator[Any]:
        """The members of a union, out of their aliases."""
        node = resolved(node, scope)
        origin, arguments = get_origin(node), get_args(node)
        if origin in (typing.Union, types.UnionType, Final):
            for argument in arguments:
                yield from choices(argument)
        elif origin is Annotated:
            marks = [mark for mark in arguments[1:] if isinstance(mark, str) and mark in _KINDS]
            yield from marks or choices(arguments[0])
        elif origin is None and (aliased := _aliased(node)) is not None:
            yield from choices(aliased)
        else:
            yield type(None) if node is None else node

    def elements(node: Any) -> list[Any]:
        """What a type holds, one level down."""
        inner = () if get_origin(node) is Literal else get_args(node)
        return [choice for each in inner if each is not ... for choice in choices(each)]

    def within(nodes: Sequence[Any], depth: int = 4) -> list[Any]:  # an alias may be recursive
        return [*nodes, *(e for n in nodes if depth for e in within(elements(n), depth - 1))]

    def structural(node: Any) -> bool:
        if get_origin(node) is tuple:
            return all(
                _is_a(each, _DISCRETE) or get_origin(each) is Literal for each in elements(node)
            )
        return _is_a(node, _DISCRETE)

    either = list(choices(annotation))
    given = [choice for choice in either if choice is not type(None)]
    listed = [n for n in given if not _is_a(get_origin(n), (Mapping, Callable))]
    mentioned = within(listed)
    literal = any(get_origin(choice) is Literal for choice in given)
    return Meaning(
        static=literal or all(map(structural, given)),
        kind=next((each for each in mentioned if isinstance(each, str) and each in _KINDS), None),
        optional=len(given) < len(either),
        real=all(choice in (float, numbers.Real) for choice in given),
        floats=any(_holds(each, (float, np.floating), "float") for each in mentioned),
        whole=any(_holds(each, (numbers.Integral, tuple), "int") for each in mentioned),
    )


def _aliased(node: Any) -> Any:
    """What a `type` statement or a `NewType` stands for."""
    return getattr(node, "__value__", None) or getattr(node, "__supertype__", None)


def _is_a(node: Any, classes: Any) -> bool:
    return isinstance(node, type) and issubclass(node, classes)


def _holds(node: Any, classes: Any, dtype: str) -> bool:
    """jaxtyping lists the `dtypes` that an array may have."""
    dtypes = getattr(node, "dtypes", None)
    if isinstance(dtypes, tuple):
        return any(dtype in str(each) for each in dtypes)
    return _is_a(get_origin(node) or node, classes)
