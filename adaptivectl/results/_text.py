"""Reads a user's text file, with nothing heavy imported."""

import os
from pathlib import Path

from .._errors import InputError


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text. Save it again with that encoding. Windows PowerShell's > "
            "writes UTF-16, so make a study with `adaptivectl show STUDY --out FILE`."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
