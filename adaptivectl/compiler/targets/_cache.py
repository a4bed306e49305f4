"""Keeps compiled code between processes.

An entry is named after the whole program and the processor. The model is traced anew in every
process, so an edited one is a different program and can never be served old code.
"""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import jax
import llvmlite
import platformdirs

from ._machine import Target, object_code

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
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            return code
    code = object_code(ir, target)
    with contextlib.suppress(OSError):
        # Where Windows denies access, `tempfile` may go on trying other names for hours.
        draft = Path(folder, uuid.uuid4().hex)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(entry)
    return code
