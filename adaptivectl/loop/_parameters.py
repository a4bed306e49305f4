"""Dotted paths to the numbers in a loop, such as `controller.eta` and `controller.c[0]`."""

import copy
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._errors import InputError, unknown
from ..engine import is_traced
from ._part import check_shape, checked_array

_INDEXED = re.compile(r"(.*?)((?:\[ *-?\d+ *(?:, *-?\d+ *)*\])+)")


class _Slot(NamedTuple):
    """A field that a path can name. `kind` is its annotation: Real, Positive or NonNegative."""

    keys: tuple[Any, ...]
    value: Any
    kind: str | None


def _children(node: Any, path: str) -> Iterator[tuple[str, Any, Any, str | None]]:
    """The path, key, value and kind of each."""
    if dataclasses.is_dataclass(node):
        for field in dataclasses.fields(node):
            name = f"{path}.{field.name}".lstrip(".")
            yield name, field.name, getattr(node, field.name), field.metadata.get("kind")
    elif isinstance(node, dict):
        yield from ((f"{path}.{key}", key, child, None) for key, child in node.items())
    elif isinstance(node, list | tuple):
        yield from ((f"{path}[{key}]", key, child, None) for key, child in enumerate(node))


def _slots(
    node: Any, towards: str = "", path: str = "", keys: tuple[Any, ...] = ()
) -> Iterator[Any]:
    """Every slot with its path, or only those on the way `towards` one path."""
    for name, key, child, kind in _children(node, path):
        if towards and not towards.startswith(name):
            continue
        if eqx.is_array_like(child) or (child is None and kind):
            yield name, _Slot((*keys, key), child, kind)
        else:
            yield from _slots(child, towards, name, (*keys, key))


def _is_real(value: Any) -> bool:
    return value is None or jnp.issubdtype(jnp.result_type(value), jnp.floating)


def parameter_paths(tree: Any) -> list[str]:
    """The path of every real number or array in `tree`."""
    return [path for path, s in _slots(tree) if s.value is not None and _is_real(s.value)]


def split_index(text: str) -> tuple[str, tuple[int, ...]]:
    """("a", (0, 1)) from "a[0, 1]" or "a[0][1]"."""
    match = _INDEXED.fullmatch(text)
    return (match[1], tuple(map(int, re.findall(r"-?\d+", match[2])))) if match else (text, ())


def check_index(label: str, index: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if len(index) > len(shape) or any(not -n <= i < n for i, n in zip(index, shape, strict=False)):
        raise InputError(f"{label!r} is outside an array of shape {shape}. Indices start at 0.")


def _find(tree: Any, path: str) -> tuple[_Slot, tuple[int, ...]]:
    slots = dict(_slots(tree, str(path)))
    name, index = split_index(path) if isinstance(path, str) else (path, ())
    while name not in slots and index:
        name, index = f"{name}[{index[0]}]", index[1:]
    if name not in slots:
        raise unknown("parameter path", path, (p for p, s in _slots(tree) if _is_real(s.value)))
    slot = slots[name]
    if not _is_real(slot.value):
        raise InputError(
            f"{path} is {slot.value!r}, an integer, which sets the model's structure and cannot "
            "vary. Build one loop for each value or, if it is a quantity, annotate it `float`."
        )
    check_index(path, index, np.shape(slot.value))
    return slot, index


def parameter(tree: Any, path: str) -> Any:
    """The value at `path`. It is None for an optional number that is not set."""
    slot, index = _find(tree, path)
    return slot.value[index] if index else slot.value


def parameter_sign(tree: Any, path: str) -> str | None:
    """ "Positive" or "NonNegative", if the field at `path` is annotated so."""
    kind = _find(tree, path)[0].kind
    return None if kind == "Real" else kind


def replaced(tree: Any, path: str, value: Any) -> Any:
    """`tree` with `value` at `path`. A value that is not traced is checked as a new part is."""
    slot, index = _find(tree, path)
    check = not is_traced((value, slot.value))
    value = checked_array(path, slot.kind, value) if check else jnp.asarray(value, float)
    if slot.value is not None:
        shape = np.shape(slot.value)[len(index) :]
        check_shape(path, value, shape)
    if index and check:
        whole = np.array(slot.value)
        whole[index] = value
        value = checked_array(path, slot.kind, whole)
    elif index:
        value = jnp.asarray(slot.value).at[index].set(value)
    first, *rest = slot.keys
    return with_field(tree, first, _replaced(getattr(tree, first), rest, value, check))


def _replaced(node: Any, keys: list[Any], value: Any, check: bool) -> Any:
    if not keys:
        return value
    key, *rest = keys
    if not dataclasses.is_dataclass(node):
        items = dict(node) if isinstance(node, dict) else list(node)
        items[key] = _replaced(node[key], rest, value, check)
        return getattr(type(node), "_make", type(node))(items)
    node = with_field(node, key, _replaced(getattr(node, key), rest, value, check))
    if check and not is_traced(node):
        for cls in type(node).__mro__:
            vars(cls).get("__check_init__", lambda _: None)(node)
    return node


def with_field[Module](module: Module, name: str, value: Any) -> Module:
    """A copy with one field changed. Unlike `eqx.tree_at`, it reaches static fields too."""
    changed = copy.copy(module)
    object.__setattr__(changed, name, value)
    return changed
