"""What an array of nodes holds. A long table is gone through once, however often it is read."""

from typing import NamedTuple

import numpy as np

from ._nodes import Level, Node

LONG = 64


class Contents(NamedTuple):
    """**Attributes:** `nodes`, in order; `distinct`; `varying`, the places of those that are not
    shared; `is_of_a_row`, whether they are consecutive columns.
    """

    nodes: tuple[Node, ...]
    distinct: frozenset[Node]
    varying: list[int]
    is_of_a_row: bool


def contents(array: np.ndarray) -> Contents:
    """Of an operand, which no rule changes."""
    if array.size < LONG:
        return _gone_through(array)
    known = array.flat[0].graph.contents
    key = array.__array_interface__["data"], array.shape, array.strides
    if key not in known:
        known[key] = _gone_through(array), array  # which is kept so that its address stays its own
    return known[key][0]  # type: ignore[no-any-return]


def _gone_through(array: np.ndarray) -> Contents:
    nodes = tuple(array.flat)
    varying = [place for place, node in enumerate(nodes) if node.level > Level.SHARED]
    is_of_a_row = all(
        node.op == "input" and node.level == Level.ROW and node.index == nodes[0].index + place
        for place, node in enumerate(nodes)
    )
    return Contents(nodes, frozenset(nodes), varying, is_of_a_row)


def is_still_table(array: np.ndarray) -> bool:
    """Whether it is long, and made of shared values or of a row's columns."""
    return array.size >= LONG and (not (held := contents(array)).varying or held.is_of_a_row)
