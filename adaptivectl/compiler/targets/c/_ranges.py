"""The least and the greatest value that each integer can take."""

import itertools
import operator
from typing import Any

import numpy as np

from ...graph._nodes import Node

_MONOTONE = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
_MONOTONE |= {"max": max, "min": min, "convert": int}
_NARROWEST_INT = np.iinfo(np.int16)


class Ranges:
    """Is told of each node after its arguments."""

    def __init__(self) -> None:
        self._known: dict[Node, tuple[int, int]] = {}

    def of(self, node: Node) -> tuple[int, int]:
        if node.is_constant:
            return int(node.data), int(node.data)
        return self._known.get(node) or _limits(node.dtype)

    def add(self, node: Node) -> None:
        if node.dtype.kind in "iu" and (found := self._result(node.op, node.args, node.dtype)):
            self._known[node] = found

    def is_small(self, op: str, args: Any, dtype: Any) -> bool:
        """Whether the operation comes out right whatever the width of C's int."""
        if dtype.kind not in "iu" or op not in ("add", "sub", "mul", "neg"):
            return False
        found = self._result(op, args, dtype)
        return bool(found and _NARROWEST_INT.min < found[0] <= found[1] < _NARROWEST_INT.max)

    def comparison(self, op: str, a: Node, b: Node) -> bool | None:
        """The outcome, if there can be only one. C compilers warn of those."""
        if a is b:
            return op != "lt"
        (a_low, a_high), (b_low, b_high) = self.of(a), self.of(b)
        if op == "eq":
            return False if a_high < b_low or b_high < a_low else None
        holds = getattr(operator, op)
        return True if holds(a_high, b_low) else None if holds(a_low, b_high) else False

    def _result(self, op: str, args: Any, dtype: Any) -> tuple[int, int] | None:
        """None if it is unknown, or might wrap round."""
        if op == "select":
            values = [*self.of(args[1]), *self.of(args[2])]
        elif op in _MONOTONE and args[0].dtype.kind != "f":
            values = list(itertools.starmap(_MONOTONE[op], itertools.product(*map(self.of, args))))
        else:
            return None
        low, high = _limits(dtype)
        return (min(values), max(values)) if low <= min(values) <= max(values) <= high else None


def _limits(dtype: Any) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
