"""What a study's `type` can name: the library's parts, and the user's own."""

import hashlib
import importlib
import re
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import InputError, unknown

OWN = re.compile(r"(.+\.py):([\w.]+)")
_PARTS = ("plants", "controllers", "adaptation", "loop.waveforms", "loop.metrics")
_OTHERS = {
    "adaptivectl": ("Grid", "Box", "Ball", "Points", "load_starts", "load_table", "load_log"),
    "adaptivectl.loop": ("Hardware",),
    "adaptivectl.loop.measuring._metric": ("WeightedSum", "Windowed"),
    __name__: ("linspace", "geomspace"),
}
_LIBRARIES = ("diffrax", "optax", "scipy.stats")
_LONGEST_AXIS = 10**8


def _length(num: int) -> int:
    if not 1 <= num <= _LONGEST_AXIS:
        raise InputError(f"num is {num:,}. Give from 1 to {_LONGEST_AXIS:,} values.")
    return num


def linspace(start: float, stop: float, num: int, endpoint: bool = True) -> np.ndarray:
    return np.linspace(start, stop, _length(num), endpoint)


def geomspace(start: float, stop: float, num: int) -> np.ndarray:
    if np.any(np.multiply(start, stop) <= 0):
        raise InputError(f"It runs from {start} to {stop}. Give ends of one sign, and not zero.")
    return np.geomspace(start, stop, _length(num))


def known_types() -> dict[str, str]:
    """The module of each name that needs no prefix."""
    modules = [f"adaptivectl.{name}" for name in _PARTS]
    listed = {module: importlib.import_module(module).__all__ for module in modules} | _OTHERS
    return {name: module for module, names in listed.items() for name in names}


def _own_module(path: Path) -> types.ModuleType:
    """The user's file, run once for each version of its text."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Put it beside the study.")
    source = path.read_bytes()
    name = f"study_model_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        sys.path.insert(0, str(path.parent))
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(str(path.parent))
    return sys.modules[name]


def _member(owner: Any, name: str, kind: str) -> Any:
    if name.startswith("_") or not hasattr(owner, name):
        public = (n for n in dir(owner) if n[0] != "_" and callable(getattr(owner, n, None)))
        raise unknown(kind, name, public)
    return getattr(owner, name)


def named(name: str) -> Any:
    """The object called, for example, "PID", "diffrax.Dopri5" or "model.py:Pendulum"."""
    if own := OWN.fullmatch(name):
        found = _own_module(Path(own[1]))
        for part in own[2].split("."):
            found = _member(found, part, f"name in {Path(own[1]).name}:")
        return found
    library, _, member = name.rpartition(".")
    if library in _LIBRARIES:
        return _member(importlib.import_module(library), member, f"name in {library}:")
    first, _, member = name.partition(".")
    homes = known_types()
    if first not in homes:
        advice = f'For a class of your own, write "FILE.py:{first}".'
        raise InputError(f"{unknown('type', name, homes)} {advice}")
    found = getattr(importlib.import_module(homes[first]), first)
    return _member(found, member, f"method of {first}:") if member else found
