"""Keeps compiled code between processes.

Object code is named after the whole program and the processor, and a kernel after its model's
fingerprint too. Users' code is traced anew in every process, so an edit is never served old code.
"""

import contextlib
import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import llvmlite
import platformdirs

from ._fingerprint import fingerprint
from ._machine import Target, host, object_code

_VARIABLE = "ADAPTIVECTL_CACHE"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_compiled_code() -> Path:
    """Keep native and XLA code on disk from now on, as the command line does.

    The folder is `ADAPTIVECTL_CACHE` if that is set, and the user's cache folder otherwise. It
    can be deleted at any time. **Returns:** the folder.
    """
    folder = Path(os.environ.get(_VARIABLE) or platformdirs.user_cache_dir("adaptivectl"))
    with contextlib.suppress(OSError):  # a read-only home only costs compile time
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ[_VARIABLE] = str(folder)
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", str(folder / "xla"))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    return folder


def cached_object_code(ir: str, target: Target) -> bytes:
    folder = os.environ.get(_VARIABLE)
    if not folder:
        return object_code(ir, target)
    key = hashlib.sha256(f"{llvmlite.__version__} {target} {ir}".encode()).hexdigest()
    entry = Path(folder, f"{key}.kernel")
    code = _read(entry)
    if code is None:
        _write(entry, code := object_code(ir, target))
    return code


def remembered[Made](make: Callable[..., Made], *arguments: Any) -> Made:
    """`make(*arguments)`, or what that gave in an earlier process, which spares all tracing."""
    folder = os.environ.get(_VARIABLE)
    key = folder and fingerprint((make, arguments, host()))
    if not (folder and key):
        return make(*arguments)
    entry = Path(folder, f"{key}.model")
    if stored := _read(entry):
        return pickle.loads(stored)  # type: ignore[no-any-return]
    made = make(*arguments)
    # That fails for what holds an XLA program, or a class that cannot be imported.
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        _write(entry, pickle.dumps(made))
    return made


def _read(entry: Path) -> bytes | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    return None


def _write(entry: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        # Where Windows denies access, `tempfile` may go on trying other names for hours.
        draft = entry.with_name(uuid.uuid4().hex)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(entry)
