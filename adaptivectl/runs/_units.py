"""Conversions between units that are written as text."""

import functools
from typing import Any

import numpy as np

from .._errors import InputError

_LONGEST = 30


@functools.cache
def _registry() -> Any:
    import pint  # which takes a while, and most files need no conversion

    return pint.UnitRegistry()


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    """The unit, or None. Instruments write "Volts" for what Pint knows as "volts"."""
    for spelling in (text, text.lower()) if 0 < len(text) <= _LONGEST else ():
        try:
            return _registry().Unit(spelling)
        except Exception:  # Pint's parser raises whatever its input provokes
            continue
    return None


def is_unit(text: str) -> bool:
    return _parsed(text) is not None


def _root(text: str) -> Any:
    """Unlike dimensions, root units tell hertz from radians a second."""
    unit = _parsed(text)
    return None if unit is None else _registry().get_root_units(unit)[1]


def is_time(text: str) -> bool:
    return text == "s" or (bool(text) and _root(text) == _root("s"))


def converted(label: str, values: Any, unit: str, wanted: str | None) -> Any:
    """`values` in the `wanted` unit. They stay as they are unless both units are declared."""
    if not unit or not wanted or unit == wanted:
        return values
    if _root(unit) is not None and _root(unit) == _root(wanted):
        return np.asarray(_registry().convert(values, _parsed(unit), _parsed(wanted)))
    if unit.casefold() == wanted.casefold():
        return values
    raise InputError(
        f"{label} is in {unit}, which cannot be converted to {wanted}. Correct one of the two."
    )


def without_prefix(text: str) -> str:
    """ "V" for "mV". The kilogram, and any unit made of several, stay as they are."""
    if not is_unit(text) or not text.isalpha():
        return text
    prefix, name, _ = next(iter(_registry().parse_unit_name(str(_parsed(text)))), ("", "", ""))
    return _registry().get_symbol(name) if prefix and name != "gram" else text
