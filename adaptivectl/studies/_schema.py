"""The study format as a JSON Schema, from the signatures that a study is checked against."""

from collections.abc import Mapping
from typing import Any

from ..loop import ClosedLoop
from ._calls import SUPPLIED, keys_of
from ._document import FORMAT_VERSION, LOOP_KEYS
from ._study import VERBS, verb_keys
from ._types import adapter
from ._vocabulary import known_types, named

_VALUE = {"$ref": "#/definitions/value"}
_CALL = {"type": "object", "required": ["type"]}


def _table(
    kinds: Mapping[str, Any], own: Mapping[str, Any], *, closed: bool = True
) -> dict[str, Any]:
    def entry(kind: Any) -> dict[str, Any]:
        plain = adapter(kind).json_schema()
        return {"anyOf": [plain, _CALL], "allOf": [_VALUE]} if plain else _VALUE

    entries = {key: entry(kind) for key, kind in kinds.items() if key not in SUPPLIED}
    return {"type": "object", "properties": entries | {**own}, "additionalProperties": not closed}


def study_schema() -> dict[str, Any]:
    """With it, an editor completes and checks a study's keys and types."""
    parts = {name: keys_of(named(name)) for name in known_types() if callable(named(name))}
    each = [
        {
            "if": {"properties": {"type": {"const": name}}},
            "then": _table(keys.types, {"type": {}}, closed=not keys.open),
        }
        for name, keys in parts.items()
    ]
    names = {"anyOf": [{"enum": list(parts)}, {"type": "string", "pattern": "[.]"}]}
    value = {
        "if": _CALL,
        "then": {"properties": {"type": names}, "allOf": each},
        "else": {"items": _VALUE, "additionalProperties": _VALUE},
    }
    shared = {key: kind for verb in VERBS for key, kind in verb_keys(verb).items()}
    shared |= {key: keys_of(ClosedLoop).types[key] for key in LOOP_KEYS}
    own = {
        "format": {"const": FORMAT_VERSION},
        "description": {"type": "string"},
        "parameters": {"type": "object"},
        "hardware": _table(keys_of(named("Hardware")).types, {"type": {}}),
    }
    study = _table(shared, own | {verb: _table(verb_keys(verb), {}) for verb in VERBS})
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "required": ["format", "plant"]}
    return head | study | {"definitions": {"value": value}}
