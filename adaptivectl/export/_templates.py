"""The parts of the exported files that are the same for every law."""

import string
from pathlib import Path
from typing import Any


def filled(template: str, /, **values: Any) -> str:
    text = (Path(__file__).with_name("templates") / f"{template}.in").read_text(encoding="utf-8")
    return string.Template(text).substitute(values)
