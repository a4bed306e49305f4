"""A study as nested tables: reading it, finding its files and changing its values."""

import re
import tomllib
from collections.abc import Callable
from typing import Any

from .._errors import InputError
from ._vocabulary import OWN

FORMAT_VERSION = 1
LOOP_KEYS = ("plant", "controller", "reference", "target", "disturbance", "hardware")
_STEP = re.compile(r"[^.\[]+|\[-?\d+\]")

Document = dict[str, Any]


def read_document(text: str) -> Document:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = f"\n  {text.split(chr(10))[int(at[1]) - 1].strip()[:100]}" if at else ""
        raise InputError(
            f"This is not valid TOML: {error}. Numbers take a decimal point with a digit on each "
            f"side, text takes straight quotes, and spaces must be plain.{line}"
        ) from None
    version = document.get("format")
    if type(version) is not int or version < 1:
        raise InputError(f"A study must begin with the line: format = {FORMAT_VERSION}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"It has format version {version}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade adaptivectl."
        )
    return with_paths_joined(document)


def _is_plain_table(value: Any) -> bool:
    return isinstance(value, dict) and "type" not in value


def with_paths_joined(document: Document) -> Document:
    """TOML reads the key controller.eta as a table in a table. This makes it one key again."""

    def entries(key: str, value: Any) -> Document:
        if key.split(".")[0] in LOOP_KEYS and _is_plain_table(value) and value:
            return {
                k: v for name in value for k, v in entries(f"{key}.{name}", value[name]).items()
            }
        return {key: joined(value)}

    def joined(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {k: v for key, item in value.items() for k, v in entries(key, item).items()}

    return {key: joined(value) for key, value in document.items()}


def with_files(value: Any, move: Callable[[str], str], key: str = "") -> Any:
    """A copy of `value` with `move` applied to the path of each Python or CSV file."""
    if isinstance(value, dict):
        loads = str(value.get("type")).startswith("load_")
        return {k: with_files(v, move, k if loads or k != "path" else "") for k, v in value.items()}
    if isinstance(value, list):
        return [with_files(item, move) for item in value]
    if not isinstance(value, str) or key == "description":
        return value
    if own := OWN.fullmatch(value):
        return f"{move(own[1])}:{own[2]}"
    return move(value) if key == "path" or value.lower().endswith(".csv") else value


def reach(node: Any, path: str) -> tuple[Any, Any, list[str]]:
    """The deepest table or list that exists on `path`, the next key, and the steps beyond it."""
    steps = _STEP.findall(path)
    while True:
        key: Any = steps[0]
        taken = 1
        if isinstance(node, list):
            key = int(key[1:-1]) if key[0] == "[" else len(node)
            if not -len(node) <= key < len(node):
                raise InputError(f"{path} is outside a list of {len(node)}. Indices start at 0.")
        else:  # a key may itself be a dotted path
            spans = {".".join(steps[:n]).replace(".[", "["): n for n in range(len(steps), 0, -1)}
            key, taken = next(((k, n) for k, n in spans.items() if k in node), (key, 1))
        steps = steps[taken:]
        child = node[key] if isinstance(node, list) else node.get(key)
        if not steps or not isinstance(child, dict | list):
            return node, key, steps
        node = child


def put(document: Document, path: str, value: Any) -> None:
    node, key, beyond = reach(document, path)
    for step in reversed(".".join(beyond).replace(".[", "[").split(".") if beyond else []):
        value = {step: value}
    node[key] = value


def overlaps(path: str, other: str) -> bool:
    """Whether `other` is `path` or lies within it."""
    return other == path or other.startswith((f"{path}.", f"{path}["))
