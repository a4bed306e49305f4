"""A scan that stays a loop in C, as the `data` of a node whose operation is "repeat".

That node's arguments are the first values of `variables`. A "result" of it, whose `data` is a
position, is the last value of one.
"""

import dataclasses

import numpy as np

from ...graph._nodes import Node, flat


@dataclasses.dataclass(frozen=True, eq=False)
class Repetition:
    """On each of `count` turns, the leading `variables` take the values `following`."""

    count: int
    variables: list[np.ndarray]
    following: list[np.ndarray]

    @property
    def nodes(self) -> list[Node]:
        return flat([*self.variables, *self.following])

    def shaped(self, nodes: list[Node]) -> list[np.ndarray]:
        """`nodes` in arrays like the variables."""
        ends = np.cumsum([array.size for array in self.variables])[:-1]
        parts = np.split(np.array(nodes), ends)
        return [part.reshape(like.shape) for part, like in zip(parts, self.variables, strict=True)]

    def results(self, node: Node) -> list[np.ndarray]:
        """The last values of the variables."""
        types = enumerate(variable.dtype for variable in flat(self.variables))
        return self.shaped([node.graph.apply("result", (node,), dtype, k) for k, dtype in types])
