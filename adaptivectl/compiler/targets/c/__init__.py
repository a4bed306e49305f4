"""The graph as C99 that a person can review."""

from ...graph._nodes import Level, Node, flat, needed
from ._function import Function, Place, local_names, places
from ._operations import Dialect
from ._reading import Reading
from ._syntax import (
    INDENT,
    Array,
    Names,
    block_comment,
    comment,
    identifier,
    initialiser,
    literal,
    plain_type,
    subscripts,
)
from ._tidying import Tidying, costly_shared

__all__ = [
    "INDENT",
    "Array",
    "Dialect",
    "Function",
    "Level",
    "Names",
    "Node",
    "Place",
    "Reading",
    "Tidying",
    "block_comment",
    "comment",
    "costly_shared",
    "flat",
    "identifier",
    "initialiser",
    "literal",
    "local_names",
    "needed",
    "places",
    "plain_type",
    "subscripts",
]
