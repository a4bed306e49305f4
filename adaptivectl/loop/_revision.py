"""Notices when users' code changes under a running process, as it does in a notebook.

Compiled code is found again by a loop's classes. Those stay the same when a constant or a helper
that a model reads is redefined, so what the code can reach is part of the key too.
"""

import dataclasses
import functools
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

_WRAPPED = ("method", "fget", "__func__", "__wrapped__")


def revision(*parts: Any) -> int:
    """A number that changes with the users' code in `parts`, and with the globals it reads."""
    return hash(tuple(_marks(parts, {}, frozenset(), numbers=False)))


@functools.cache
def is_installed(name: str) -> bool:
    """Whether the module of this name is a library, as opposed to a user's own code."""
    if name.partition(".")[0] in {*sys.stdlib_module_names, "adaptivectl"}:
        return True
    if name == "__main__" or name not in sys.modules:
        return False
    file = Path(getattr(sys.modules[name], "__file__", None) or "")
    return file.suffix != ".py" or bool({"site-packages", "dist-packages"} & set(file.parts))


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    nested = (_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return frozenset(code.co_names).union(*nested)


def _marks(
    value: Any, seen: dict[int, Any], names: frozenset[str], *, numbers: bool
) -> Iterator[Any]:
    """`names` are those that the referring code uses. A loop's own `numbers` are left out, since
    they are arguments of the compiled code; all others are built into it.
    """
    if isinstance(value, float | int | str | np.generic | np.ndarray | jax.Array):
        if numbers:
            yield id(value) if isinstance(value, jax.Array) else np.asarray(value).tobytes()
        return
    if value is None or id(value) in seen:
        return
    seen[id(value)] = value  # kept alive, so that its id is not reused
    children: Any = ()
    if isinstance(value, list | tuple | dict):
        children = value.values() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        children, numbers = [value.func, value.args, value.keywords], True
    elif isinstance(value, types.FunctionType):
        if not is_installed(str(value.__module__)):
            yield value.__code__
            names, numbers = _names(value.__code__), True
            children = [value.__globals__.get(name) for name in sorted(names)]
            children += [value.__defaults__, *map(_contents, value.__closure__ or ())]
    elif isinstance(value, types.ModuleType):
        del seen[id(value)]  # other code may read other names from it
        if not is_installed(value.__name__):
            read = (vars(value).get(name) for name in sorted(names))
            children = [item for item in read if not isinstance(item, types.ModuleType)]
    elif isinstance(value, type):
        own = [vars(base) for base in value.__mro__ if not is_installed(base.__module__)]
        children = [
            v for members in own for k, v in members.items() if k == "__call__" or k[:2] != "__"
        ]
        numbers = True
    elif dataclasses.is_dataclass(value):
        children = [type(value), *(getattr(value, f.name) for f in dataclasses.fields(value))]
    else:  # a wrapped method or function, or an object that holds settings
        members = getattr(value, "__dict__", {})
        children = [members[name] for name in sorted(names & members.keys())]
        children += [type(value), *(getattr(value, name, None) for name in _WRAPPED)]
    for child in children:
        yield from _marks(child, seen, names, numbers=numbers)


def _contents(cell: types.CellType) -> Any:
    return cell.cell_contents if cell != types.CellType() else None
