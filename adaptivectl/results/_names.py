"""Keeps the names in a result that come from a user's model apart from our own."""

import re
from collections.abc import Container
from typing import Any

from ..loop import ClosedLoop

VERDICT = ("outcome", "reason", "settling_time", "late_trend", "late_error", "end_time")
ELEMENT_AXIS = re.compile(r".*\.axis\d+")

# The variables of a map.
_OURS = {"outcome", "reason", "settling_time", "late_trend", "late_error", "end_time", "steps"}
_OURS |= {"inferred"}


def coordinate_name(name: str) -> str:
    """The name under which a result holds the starts of the state `name`."""
    return f"start_{name}" if name in _OURS else name


def length_name(varied: Container[Any]) -> str:
    """The coordinate that holds the length of each of a margin's runs."""
    return "run_t1" if "t1" in varied else "t1"


def is_path(name: str) -> bool:
    """Whether this names a parameter. A state's name may have a dot in it too."""
    root, *rest = re.split(r"[.\[]", name)
    return root == "target" or (bool(rest) and root in ClosedLoop.__dataclass_fields__)
