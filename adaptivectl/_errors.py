"""The error for bad input, and the checks that every layer shares."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np

_NAMES_LISTED = 12


class InputError(ValueError):
    """An argument, model or file that cannot be used. The message says how to mend it."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one that is."""
    names = list(choices)
    by_lower_case = {choice.lower(): choice for choice in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.4)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(names[:_NAMES_LISTED]) + (", ..." if len(names) > _NAMES_LISTED else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Choices: {listed or 'none'}.")


def numbers(name: str, value: Any, *, finite: bool = True) -> np.ndarray:
    """`value` as a float64 array, refused if it is ragged, not real or not finite."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} is ragged: {value!r}. Give rows of equal length.") from None
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold real numbers, but is {value!r}.")
    array = array.astype(float, copy=False)
    bad = ~np.isfinite(array) if finite else np.isnan(array)
    if bad.any():
        index = tuple(np.argwhere(bad)[0].tolist())
        where = str(list(index)) if index else ""
        raise InputError(f"{name}{where} is {array[index]}. Give a finite number.")
    return array


def positive_number(name: str, value: Any, *, finite: bool = True) -> float:
    array = numbers(name, value, finite=finite)
    if array.ndim or array <= 0:
        raise InputError(f"{name} is {value!r}. Give one number above zero.")
    return float(array)


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    array = numbers(name, value)
    if array.ndim or array < least or array % 1:
        raise InputError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value)
