"""What a study may give for an argument, from its annotation. The callee checks the rest."""

import dataclasses
import functools
import operator
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic

from .._errors import InputError

# By the type of pydantic's error.
_WISHES = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "string_type": "text in quotes",
    "dict_type": "a table",
}


def _anything_but(kinds: Any, wish: str, *json_types: str) -> Any:
    def refuse(value: Any) -> Any:
        if isinstance(value, kinds):
            raise ValueError(wish)
        return value

    schema = pydantic.WithJsonSchema({"type": list(json_types)})
    return Annotated[Any, pydantic.AfterValidator(refuse), schema]


def _whole(value: Any) -> Any:
    """1e6 is how people write a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_PLAIN: dict[Any, Any] = {
    bool: pydantic.StrictBool,
    str: pydantic.StrictStr,
    int: Annotated[pydantic.StrictInt, pydantic.BeforeValidator(_whole)],
    float: _anything_but(bool | str | dict, "a number", "number", "array"),
}
_PART = _anything_but(
    bool | str | dict, "a table with a `type`", "number", "array", "string", "object"
)
_LONE = _anything_but(list | tuple, "", "number", "string")


def _accepted(kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, type(int | str)):
        choices = (_accepted(each) for each in arguments if each is not type(None))
        return functools.reduce(operator.or_, choices)
    if origin is Literal:
        return kind
    if origin in (Mapping, dict):
        return dict[str, _accepted(arguments[1])]  # type: ignore[misc]
    if origin in (Sequence, list):
        return _LONE | list[_accepted(arguments[0])]  # type: ignore[misc]
    return _PART if dataclasses.is_dataclass(kind) else _PLAIN.get(kind, Any)


@functools.cache
def adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_accepted(kind))


def _wish(fault: Any) -> str:
    context = fault.get("ctx", {})
    if "expected" in context:
        return f"one of {context['expected'].replace(' or ', ', ')}"
    return _WISHES.get(fault["type"]) or str(context.get("error", ""))


def checked(where: str, value: Any, kind: Any) -> Any:
    try:
        valid = adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        inner = [fault for fault in error.errors() if fault["input"] is not value]
        faults = [fault for fault in inner if fault["input"] is inner[0]["input"]] or error.errors()
        wish, given = (
            " or ".join(filter(None, dict.fromkeys(map(_wish, faults)))),
            faults[0]["input"],
        )
        shown = "a table" if isinstance(given, dict) else repr(given)
        raise InputError(f"{where} {'holds' if inner else 'is'} {shown}. Give {wish}.") from None
    return value if isinstance(value, tuple) else valid
