"""Names, without tracing it, everything that a model's compiled code can depend on."""

import dataclasses
import enum
import functools
import hashlib
import importlib
import sys
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = ("jax", "jaxlib", "equinox", "diffrax", "numpy", "llvmlite")
_PLAIN = (type(None), bool, int, float, str, bytes, range, slice, types.EllipsisType)
_LOADED = time.time()


class _Unknown(Exception):
    """Something of which only a trace can tell."""


def fingerprint(model: Any) -> str | None:
    """The same in every process for the same model, or None if that cannot be vouched for.

    Arrays that are leaves count by their shapes. Users' code may read anything, so it is taken
    only within a part that has a `revision`, which is a digest of a new trace of that code.
    """
    try:
        marks = [_sources(), _settings(), *_marks(model, leaf=True, traced=False)]
    except (_Unknown, RecursionError, OSError):
        return None
    return hashlib.sha256(repr(marks).encode()).hexdigest()


def _settings() -> Any:
    versions = [importlib.import_module(name).__version__ for name in _LIBRARIES]
    return sys.version, versions, sorted(jax.config.values.items())


@functools.cache
def _sources() -> str:
    total = hashlib.sha256()
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    # A file that changed under this process may not be the one that it runs.
    if not files or any(file.stat().st_mtime > _LOADED for file in files):
        raise _Unknown
    for file in files:
        total.update(file.read_bytes())
    return total.hexdigest()


def _home(definition: Any) -> str:
    module = getattr(definition, "__globals__", {}).get("__name__", definition.__module__)
    return str(module).partition(".")[0]


def _marks(node: Any, *, leaf: bool, traced: bool) -> Iterator[Any]:
    """`leaf` is whether an array here is an argument, and `traced` whether a revision covers it."""
    children: Any = ()
    if type(node) in _PLAIN or isinstance(node, np.dtype | jax.ShapeDtypeStruct):
        yield repr(node)
    elif eqx.is_array(node):
        yield str(node.dtype), node.shape, None if leaf else np.asarray(node).tobytes()
    elif isinstance(node, types.FunctionType):
        yield node.__qualname__, _home(node), _code(node.__code__)
        if _home(node) != _PACKAGE and not traced:
            raise _Unknown
        if _home(node) == _PACKAGE:
            cells = [cell.cell_contents for cell in node.__closure__ or ()]
            children, leaf = (node.__defaults__, node.__kwdefaults__, cells), False
    elif isinstance(node, enum.Enum):
        yield _class(type(node), traced), node.name
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        yield _class(type(node), traced)
        traced = traced or (_home(type(node)) == _PACKAGE and bool(getattr(node, "revision", 0)))
        for field in dataclasses.fields(node):
            own = leaf and isinstance(node, eqx.Module) and not field.metadata.get("static")
            yield field.name
            yield from _marks(getattr(node, field.name, None), leaf=own, traced=traced)
    elif isinstance(node, list | tuple | dict):
        yield _class(type(node), traced), len(node)
        children = node.items() if isinstance(node, dict) else node
    else:
        raise _Unknown
    for child in children:
        yield from _marks(child, leaf=leaf, traced=traced)


def _class(kind: type, traced: bool) -> list[Any]:
    """Its name, with the code and the plain values in it and in its bases."""
    found: list[Any] = []
    for base in kind.__mro__:
        found.append((base.__module__, base.__qualname__))
        if _home(base) in _LIBRARIES or _home(base) in sys.stdlib_module_names:
            continue
        if _home(base) != _PACKAGE and not traced:
            raise _Unknown
        for name, member in vars(base).items():
            if name[:2] == "__" and name != "__call__":
                continue
            function = getattr(member, "fget", member)
            if isinstance(function, types.FunctionType):
                found.append((name, _code(function.__code__)))
            elif type(member) in _PLAIN:
                found.append((name, member))
    return found


def _code(code: Any) -> Any:
    if isinstance(code, types.CodeType):
        return code.co_code, code.co_names, list(map(_code, code.co_consts))
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code
