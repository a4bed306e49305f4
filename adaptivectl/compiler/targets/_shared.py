"""The values that all rows share, each in an 8-byte cell."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph._nodes import Node


def to_cells(array: np.ndarray, cell: Any = np.uint64) -> np.ndarray:
    array = np.ascontiguousarray(array)
    return array.view(f"u{array.itemsize}").astype(cell, copy=False)


class SharedCells:
    """Gives out cells as code asks for them. `nodes` says what each holds."""

    def __init__(self, inputs: list[Node]) -> None:
        self._inputs, self.nodes = inputs, list(inputs)
        self._cells = {node: cell for cell, node in enumerate(inputs)}
        self._tables: dict[tuple[Node, ...], int] = {}

    def cell(self, node: Node) -> int:
        if node not in self._cells:
            self._cells[node] = len(self.nodes)
            self.nodes.append(node)
        return self._cells[node]

    def table(self, nodes: tuple[Node, ...]) -> int:
        """The first of consecutive cells that hold `nodes`."""
        if nodes not in self._tables:
            first = self._cells.get(nodes[0], 0)
            if tuple(self.nodes[first : first + len(nodes)]) != nodes:
                first = len(self.nodes)
                self.nodes.extend(nodes)
            self._tables[nodes] = first
        return self._tables[nodes]

    def filler(self) -> Callable[[list[Any]], np.ndarray]:
        """From the inputs' arrays to the cells, with those of inputs and constants filled. So a
        table costs no code, however long it is.
        """
        constants = [node for node in dict.fromkeys(self.nodes) if node.is_constant]
        positions = {node: position for position, node in enumerate(self._inputs + constants)}
        fixed = np.array([*(to_cells(node.data).item() for node in constants), 0], np.uint64)
        sources = np.array([positions.get(node, 0) for node in self.nodes], np.intp)
        return functools.partial(_filled, fixed, sources)


def _filled(fixed: np.ndarray, sources: np.ndarray, arrays: list[Any]) -> np.ndarray:
    return np.concatenate([*(to_cells(a).ravel() for a in arrays), fixed])[sources]
