"""A study's tables as calls. Keys and types are checked against the Python signatures."""

import contextlib
import dataclasses
import inspect
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from .._errors import InputError, unknown
from ._types import checked
from ._vocabulary import OWN, named

# Arguments that a study's runner supplies.
SUPPLIED = ("loop", "progress", "callback", "folder", "overwrite")


class Keys(NamedTuple):
    """What a function takes. `open` says that it also takes any other name."""

    types: dict[str, Any]
    required: list[str]
    open: bool


def keys_of(function: Callable[..., Any]) -> Keys:
    generated = dataclasses.is_dataclass(function) and function.__dataclass_params__.init  # type: ignore[attr-defined]
    fields = dataclasses.fields(function) if generated else ()  # type: ignore[arg-type]
    declared = {field.name: field.type for field in fields}
    kinds: dict[str, Any] = {}
    required, is_open = [], False
    for name, argument in inspect.signature(function).parameters.items():
        if typing.get_origin(argument.annotation) is typing.Unpack:
            kinds |= typing.get_args(argument.annotation)[0].__annotations__
        elif argument.kind is argument.VAR_KEYWORD:
            is_open = True
        elif argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
            kinds[name] = declared.get(name, argument.annotation)
            required += [name] * (argument.default is argument.empty)
    return Keys(kinds, required, is_open)


def check_keys(where: str, given: Collection[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known or key in SUPPLIED:
            choices = [name for name in known if name not in SUPPLIED]
            raise InputError(f"{where}{': ' * bool(where)}{unknown('key', key, choices)}")


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
    """Put the file or the key in front of any complaint about the input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


class Call(NamedTuple):
    """A table with a `type`, checked but not yet made."""

    where: str
    function: Callable[..., Any]
    arguments: dict[str, Any]


def parsed(value: Any, where: str) -> Any:
    """`value` with a `Call` for each table that has a `type`."""
    if isinstance(value, list):
        return [parsed(item, f"{where}[{k}]") for k, item in enumerate(value)]
    if isinstance(value, str) and OWN.fullmatch(value):
        with located(where):
            return named(value)
    if not isinstance(value, dict):
        return value
    items = {key: parsed(item, f"{where}.{key}") for key, item in value.items() if key != "type"}
    if "type" not in value:
        return items
    name = checked(f"{where}.type", value["type"], str)
    with located(where):
        function = named(name)
        if not callable(function):
            if items:
                raise InputError(f"{name} is not a class or a function. Give it no other keys.")
            return function
    keys = keys_of(function)
    if not keys.open:
        check_keys(where, items, keys.types)
    for key in keys.required:
        if key not in (*items, "loop"):
            raise InputError(f"{where}: {name} needs the key {key!r}. Add it.")
    if name == "Box":  # a saved study has its tables last, which must not change the draws
        items = dict(sorted(items.items(), key=lambda pair: isinstance(pair[1], Call)))
    return Call(where, function, items)


def made(value: Any, loop: Any = None) -> Any:
    """A parsed value with its calls made. A function that takes `loop` is given it."""
    if isinstance(value, dict):
        return {key: made(item, loop) for key, item in value.items()}
    if isinstance(value, list):
        items = [made(item, loop) for item in value]
        return tuple(items) if any(isinstance(item, Call) for item in value) else items
    if not isinstance(value, Call):
        return value
    kinds = keys_of(value.function).types
    arguments = {
        key: checked(f"{value.where}.{key}", item, kinds.get(key))
        for key, item in made(value.arguments, loop).items()
    }
    try:
        return value.function(**arguments, **({"loop": loop} if "loop" in kinds else {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"{value.where}: {error}") from error
