"""Structural zeros, which keep derivatives sparse while the values beside them stay exact."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from ._graph import Graph, Node
from ._rules import each, rule

_MARK = "adaptivectl_sparse"


@jax.custom_jvp
def sparse(x: Array) -> Array:
    """`x`, whose literal zeros stand for absent terms, as in the seed of a derivative.

    Native code never multiplies by them, or by a literal zero that meets them in an operation,
    so there they make no NaN of infinity.
    """
    return checkpoint_name(x, _MARK)


sparse.defjvps(lambda tangent, _, __: sparse(tangent))


def _structural(node: Node) -> Node:
    return node.graph.structural_zeros.get(node.dtype, node) if node.equals(0) else node


@rule("name")
def _name(graph: Graph, x: np.ndarray, *, name: str) -> np.ndarray:
    return each(_structural, x) if name == _MARK else x


def spread(graph: Graph, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """JAX pads a derivative with literal zeros. Beside a structural zero, they become such."""
    zeros = set(graph.structural_zeros.values())
    if all(zeros.isdisjoint(array.flat) for array in operands):
        return list(operands)
    return [each(_structural, array) for array in operands]
