"""Which nodes are the same calculation on different elements, and so can share a loop."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ...graph._nodes import Level, Node, needed
from ._operations import test_of
from ._origins import Origin

SHORTEST_LOOP = 3
_ASSOCIATIVE = frozenset(("add", "mul", "and", "or", "max", "min"))


class Likeness:
    """Looks at all that `roots` need, down to the `stored` nodes, whose arrays it is given.

    **Attributes:** `kinds`, a number for each node, which is equal where the calculations are;
    `operands`; `folds`, the long sums and the like, whose operands are all their terms; `uses`;
    `names`, for the results of statements that assign them to a variable.
    """

    def __init__(
        self, roots: list[Node], stored: Mapping[Node, Any], origins: Mapping[Node, Origin | None]
    ) -> None:
        self._stored, self._numbers = stored, dict[Any, int]()
        self.kinds: dict[Node, int] = {}
        self.operands: dict[Node, tuple[Node, ...]] = {}
        self.folds: set[Node] = set()
        computed = needed(roots, Level.SHARED, stored)[0]
        uses = collections.Counter([*roots, *(arg for node in computed for arg in node.args)])
        self._partial = {
            arg
            for node in computed
            if node.op in _ASSOCIATIVE
            for arg in node.args
            if arg.op == node.op and uses[arg] == 1 and arg not in stored
            if origins.get(arg) == origins.get(node)
        }
        for node in computed:
            self._classify(node)
        self.uses, unfinished = collections.Counter(roots), set[Node]()
        for node in reversed(computed):
            for operand in self.operands[node] if self.uses[node] else ():
                self.uses[operand] += 1
                if origins.get(operand) == origins.get(node):
                    unfinished.add(operand)
        origin_names = {node: origin.name for node in computed if (origin := origins.get(node))}
        self.names = {n: name for n, name in origin_names.items() if name and n not in unfinished}

    def kind(self, node: Node) -> int:
        if node not in self.kinds:
            self.kinds[node] = self._number(node.dtype, self._stored.get(node, "constant"))
        return self.kinds[node]

    def _number(self, *key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _classify(self, node: Node) -> None:
        operands: Any = node.args
        detail: Any = node.data
        if test := test_of(node):
            detail, *operands = test
        elif node.op == "result":
            ends = itertools.accumulate(array.size for array in node.args[0].data.variables)
            detail = next(end for end in ends if end > node.data)  # which says whose it is
        elif node.op == "lookup":
            detail, operands = node.args[1:], node.args[:1]
        elif node.op in _ASSOCIATIVE:
            operands = sorted(operands, key=lambda operand: self._rank(node.op, operand))
            terms = [] if node in self._partial else self._terms(node)
            if any(len(group) >= SHORTEST_LOOP for group in self.groups(terms)):
                self.folds.add(node)
                detail, operands = "fold", terms
        self.operands[node] = tuple(operands)
        self.kinds[node] = self._number(node.dtype, node.op, detail, *map(self.kind, operands))

    def _rank(self, op: str, operand: Node) -> tuple[int, ...]:
        """Operands go in the order that a person would write, which is the same in like nodes."""
        if operand.is_constant:
            return (1 if op == "mul" else 4,)
        place = 2 if operand not in self.operands else 0 if operand.op == op else 3
        return place, self.kind(operand), operand.index

    def _terms(self, node: Node) -> list[Node]:
        terms, stack = [], list(node.args)
        while stack:
            if (part := stack.pop()) in self._partial:
                stack += part.args
            else:
                terms.append(part)
        return sorted(terms, key=lambda term: (self.kind(term), term.index))

    def groups(self, terms: Iterable[Node]) -> list[list[int]]:
        """The positions in each run of like terms."""
        runs = itertools.groupby(enumerate(terms), key=lambda pair: self.kind(pair[1]))
        return [[position for position, _ in run] for _, run in runs]

    def private(self, roots: Iterable[Node]) -> set[Node]:
        """The nodes that nothing needs but `roots`."""
        stack, found = list(set(roots)), set[Node]()
        seen = collections.Counter[Node]()
        while stack:
            for operand in self.operands.get(stack.pop(), ()):
                seen[operand] += 1
                if seen[operand] == self.uses[operand]:
                    found.add(operand)
                    stack.append(operand)
        return found
