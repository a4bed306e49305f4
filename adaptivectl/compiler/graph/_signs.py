"""Follows the signs of eigenvectors and singular vectors, which are arbitrary.

Ours need not be LAPACK's. So that every engine gives the same answer, they must cancel.
"""

from collections.abc import Mapping
from typing import Any

# The vectors whose signs a value turns with. None is for a zero, which goes with any.
type Signs = frozenset[Any] | None

EVEN: Signs = frozenset()
REFUSED: Signs = frozenset({"refused"})
ARBITRARY_SIGN = "a result that depends on the sign of a vector from 'eigh' or 'svd'"


def _is_zero(node: Any, depth: int = 3) -> bool:
    """As written, but for NaN."""
    if not depth or node.op not in ("add", "mul"):
        return bool(node.equals(0))
    return (all if node.op == "add" else any)(_is_zero(arg, depth - 1) for arg in node.args)


def signs_after(node: Any, known: Mapping[Any, Signs]) -> Signs:
    """Those of `node`, of whose arguments some are `known` to have any."""
    given = [None if _is_zero(arg) else known.get(arg, EVEN) for arg in node.args]
    first, last = given[0], given[-1]
    if node.op == "mul" or (node.op == "div" and last is not None):
        return None if first is None or last is None else first ^ last
    if node.op == "abs":
        return EVEN
    keeps = node.op in ("add", "sub", "neg", "same", "select", "eq")
    if keeps or (node.op == "convert" and node.dtype.kind == "f"):
        terms = set(given[node.op == "select" :]) - {None}
        if len(terms) > 1:
            return REFUSED
        return EVEN if node.op == "eq" else next(iter(terms), None)
    return REFUSED if any(given) else EVEN
