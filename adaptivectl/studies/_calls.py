"""A study's tables as calls. Keys and types are checked against the Python signatures."""

import contextlib
import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .._errors import InputError, unknown
from ._vocabulary import OWN, named

# Arguments that a study's runner supplies.
SUPPLIED = ("loop", "progress", "callback", "folder", "overwrite")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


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


def _wanted(value: Any, kind: Any) -> str | None:
    """What `value` should have been, if it plainly is not a `kind`. The callee checks the rest."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        wishes = [_wanted(value, each) for each in arguments if each is not type(None)]
        return " or ".join(dict.fromkeys(wishes)) if all(wishes) else None  # type: ignore[arg-type]
    if origin is Literal:
        return None if value in arguments else f"one of {', '.join(map(repr, arguments))}"
    if kind is float and not isinstance(value, bool | str | dict):
        return None  # a field annotated so may also hold an array
    if isinstance(kind, type) and kind in _WORDS:
        return None if type(value) is kind else _WORDS[kind]
    if origin in (Mapping, dict) and arguments:
        if not isinstance(value, dict):
            return "a table"
        wish = next(filter(None, (_wanted(v, arguments[1]) for v in value.values())), None)
        return wish and f"a table, each of whose entries is {wish}"
    if origin in (Sequence, list) and arguments and isinstance(value, list | tuple):
        wish = next(filter(None, (_wanted(v, arguments[0]) for v in value)), None)
        return wish and f"a list, each of whose entries is {wish}"
    if dataclasses.is_dataclass(kind) and isinstance(value, dict | str | bool):
        return "a table with a `type`"
    return None


def checked(where: str, value: Any, kind: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and kind in (int, int | None):
        return int(value)  # 1e6 is how people write a count
    if wish := _wanted(value, kind):
        shown = "a table" if isinstance(value, dict) else repr(value)
        raise InputError(f"{where} is {shown}. Give {wish}.")
    return value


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
