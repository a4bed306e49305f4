"""Pickles a loop with the user's own code inside, for a machine that lacks the user's files."""

import contextlib
import dataclasses
import functools
import io
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle
import equinox as eqx

# What making a class sets up by itself.
_REMADE = {"_abc_impl", "__dict__", "__weakref__", "__dataclass_fields__", "__dataclass_params__"}


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    with contextlib.ExitStack() as registrations:
        _Pickler(buffer, registrations).dump(value)
    return buffer.getvalue()


@functools.cache
def _is_installed(name: str) -> bool:
    """Whether the module of this name is a library, as opposed to a user's own code."""
    if name.partition(".")[0] in {*sys.stdlib_module_names, "adaptivectl"}:
        return True
    if name == "__main__" or name not in sys.modules:
        return False
    file = Path(getattr(sys.modules[name], "__file__", None) or "")
    return file.suffix != ".py" or bool({"site-packages", "dist-packages"} & set(file.parts))


class _Pickler(cloudpickle.Pickler):
    """Sends by value whatever comes from a module that is not installed."""

    def __init__(self, file: io.BytesIO, registrations: contextlib.ExitStack) -> None:
        super().__init__(file)
        self._registrations = registrations

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self._send_by_value(value.__name__)
        elif isinstance(value, type | types.FunctionType) and value.__module__:
            self._send_by_value(value.__module__)
            importable = _is_installed(value.__module__) and "<locals>" not in value.__qualname__
            if isinstance(value, type) and issubclass(value, eqx.Module) and not importable:
                return _reduce_module_class(value)
        return super().reducer_override(value)

    def _send_by_value(self, name: str) -> None:
        known = name in cloudpickle.list_registry_pickle_by_value()
        if name in sys.modules and not known and not _is_installed(name):
            module = sys.modules[name]
            if module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)


def _reduce_module_class(cls: type) -> Any:
    """cloudpickle makes a class empty and fills it in later. Equinox fixes a class's fields when
    it is made, so its instances would arrive with none.
    """
    fields = {field.name: dict(field.metadata) for field in dataclasses.fields(cls)}
    contents = {name: value for name, value in vars(cls).items() if name not in _REMADE}
    return _new_class, (cls.__name__, cls.__bases__, fields), contents, None, None, _fill_class


def _new_class(name: str, bases: tuple[type, ...], fields: dict[str, Any]) -> type:
    body: dict[str, Any] = {key: dataclasses.field(metadata=own) for key, own in fields.items()}
    body["__annotations__"] = dict.fromkeys(fields, Any)
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))


def _fill_class(cls: type, contents: dict[str, Any]) -> None:
    if "__init__" in vars(cls):
        del cls.__init__  # type: ignore[misc]
    for name, value in contents.items():
        setattr(cls, name, value)
