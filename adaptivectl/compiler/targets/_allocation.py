"""Finds scratch cells for the values that outlive their segment, and reuses them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..graph._nodes import Node
from ._schedule import Segment


class Layout(NamedTuple):
    """The cell of each such value, and the first cells of each call's parameters and results."""

    cells: dict[Node, int]
    frames: dict[Node, list[int]]


class _Request(NamedTuple):
    """Consecutive cells, from the segment `first` on, for the nodes at these offsets."""

    first: int
    size: int
    offsets: dict[Node, int]
    call: Node | None = None


def allocate(parts: Sequence[Segment], new_cells: Callable[[int], int]) -> Layout:
    """An argument is computed into its call's frame, and a result is read from there."""
    made = {node: index for index, part in enumerate(parts) for node in part.nodes}
    last_use: dict[Node, int] = {}
    results: dict[Node, dict[Node, int]] = defaultdict(dict)
    for index, part in enumerate(parts):
        for node in (*(arg for user in part.nodes for arg in user.args), *part.conditions):
            last_use[node] = index
            if node.op == "result":
                results[node.args[0]][node] = node.data

    homeless = {n: None for n, index in made.items() if last_use.get(n, 0) > index}
    requests = []
    for call, index in ((node, index) for node, index in made.items() if node.op == "call"):
        arguments = {arg: offset for offset, arg in enumerate(call.args) if arg in homeless}
        for node in arguments:
            del homeless[node]
        first = min((made[node] for node in arguments), default=index)
        requests.append(_Request(first, len(call.args), arguments, call))
        requests.append(_Request(index, len(call.data.results), results[call], call))
    requests += [_Request(made[node], 1, {node: 0}) for node in homeless]

    layout = Layout({}, defaultdict(list))
    free: dict[int, list[int]] = defaultdict(list)
    expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for first, size, offsets, owner in sorted(requests, key=lambda request: request.first):
        for index in [index for index in expiring if index < first]:
            for length, cell in expiring.pop(index):
                free[length].append(cell)
        cell = free[size].pop() if free[size] else new_cells(size)
        layout.cells.update({node: cell + offset for node, offset in offsets.items()})
        last = max((last_use[node] for node in offsets), default=first)
        if owner:
            layout.frames[owner].append(cell)
            last = max(last, made[owner])
        expiring[last].append((size, cell))
    return layout
