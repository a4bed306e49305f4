"""Structural zeros, which keep derivatives sparse while the values beside them stay exact."""

from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from ._contents import contents, is_still_table
from ._nodes import Graph, Node
from ._rules import each, rule

_SPARSE, _DERIVATIVE = "adaptivectl_sparse", "adaptivectl_derivative"


@jax.custom_jvp
def sparse(x: Array) -> Array:
    """`x`, whose literal zeros stand for absent terms, as in the seed of a derivative.

    Native code never multiplies by them, or by a literal zero that meets them in an operation,
    so there they make no NaN of infinity.
    """
    return checkpoint_name(x, _SPARSE)


sparse.defjvps(lambda tangent, _, __: sparse(tangent))


def as_derivative(x: Array) -> Array:
    """`x`, a part of an iteration's state from which a step computes derivatives alone.

    A literal zero that meets it in an operation, or meets what comes of it, is taken as `sparse`.
    """
    return checkpoint_name(x, _DERIVATIVE) if eqx.is_inexact_array(x) else x


def _structural(node: Node) -> Node:
    return node.graph.structural_zeros.get(node.dtype, node) if node.equals(0) else node


@rule("name")
def _name(graph: Graph, x: np.ndarray, *, name: str) -> np.ndarray:
    if name == _DERIVATIVE:
        graph.derivatives.update(node for node in x.flat if node.op == "input")
    return each(_structural, x) if name == _SPARSE else x


def spread(graph: Graph, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """JAX pads a derivative with literal zeros. Those beside a derivative become structural."""
    zeros = set(graph.structural_zeros.values())

    def is_plain(x: np.ndarray) -> bool:
        if is_still_table(x):
            return zeros.isdisjoint(contents(x).distinct)
        return zeros.isdisjoint(x.flat) and graph.derivatives.isdisjoint(x.flat)

    if all(map(is_plain, operands)):
        return list(operands)
    return [x if id(x) in graph.masks else each(_structural, x) for x in operands]
