"""Ring buffers, which native code reads and writes in place, in a time that their length does not
change.

In the graph, every cell along a ring is one and the same node, which stands for the whole ring.
So a choice between two rings is one node, and what a step has done to a ring can be read off.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ._nodes import BOOL, Level, Node, Unsupported


class Ring(NamedTuple):
    """The last `length` of a numbered series of vectors, as part of an iteration's state.

    Only `step` can use it, and an entry that no step has written may hold anything.
    """

    cells: Float[Array, "width length"]

    @classmethod
    def of(cls, like: Array, least_length: int) -> "Ring":
        length = 1 << (max(least_length, 2) - 1).bit_length()
        return cls(jnp.zeros_like(like, shape=(like.size, length)))

    @property
    def length(self) -> int:
        return self.cells.shape[-1]

    def _slot(self, number: Array) -> Array:
        return (number.astype(jnp.int32) & (self.length - 1)).astype(jnp.uint32)

    def read(self, number: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(self.cells, self._slot(number), 1, keepdims=False)

    def write(self, number: Array, vector: Array) -> "Ring":
        return Ring(jax.lax.dynamic_update_index_in_dim(self.cells, vector, self._slot(number), 1))


def is_ring(part: Any) -> bool:
    return isinstance(part, Ring)


def without_rings(tree: PyTree) -> PyTree:
    """`tree`, with None for each ring."""
    return jax.tree.map(lambda part: None if is_ring(part) else part, tree, is_leaf=is_ring)


def in_rings(tree: PyTree) -> list[bool]:
    """For each leaf of `tree`, whether it is the cells of a ring."""
    return list(map(is_ring, jax.tree.leaves(tree, is_leaf=is_ring)))


def fetched(ring: Node, index: Node) -> Node:
    """An entry, which comes from memory unless this step has written it."""
    if ring.op == "written":
        earlier, place, value = ring.args
        return index.eq(place).select(value, fetched(earlier, index))
    if ring.op == "select":
        return ring.args[0].select(*(fetched(side, index) for side in ring.args[1:]))
    if ring.op == "same":
        return fetched(ring.args[0], index)
    if ring not in ring.graph.rings or index.level < Level.STEP:
        raise Unsupported("a ring buffer that is replaced, or read at a fixed place")
    entry = ring.graph.apply("fetch", (index,), ring.dtype, ring)
    if ring in ring.graph.derivatives:
        ring.graph.derivatives.add(entry)
    return entry


def written(ring: Node, index: Node, value: Node) -> Node:
    return ring.graph.apply("written", (ring, index, value))


def writes(ring: Node, later: Node, when: Node | None = None) -> list[tuple[Node, Node, Node]]:
    """The condition, index and value of each write that makes `ring` into `later`, in order."""
    when = when or ring.graph.constant(True, BOOL)
    if later is ring:
        return []
    if later.op == "written":
        return [*writes(ring, later.args[0], when), (when, later.args[1], later.args[2])]
    if later.op == "select":
        condition, yes, no = later.args
        return writes(ring, yes, when & condition) + writes(ring, no, when & ~condition)
    if later.op == "same":
        return writes(ring, later.args[0], when)
    raise Unsupported("a ring buffer that is replaced")
