"""Products with a large matrix that all rows share, which are not unrolled."""

import numpy as np

from ._contents import contents
from ._nodes import Graph, Level, Node, Routine, Unsupported

# A smaller matrix is faster unrolled.
_SHORTEST_SIDE, _FEWEST_ENTRIES = 8, 256
# Beyond these many entries, XLA gains more by multiplying many lanes at once.
_MOST_UNROLLED, _MOST_LOOPED = 12_000, 70_000


def loops_over(graph: Graph, matrices: np.ndarray, vectors: np.ndarray) -> bool:
    """Whether their product is left to a loop. Each has the axes (batch, own, summed)."""
    _, height, width = matrices.shape
    if min(height, width) < _SHORTEST_SIDE or height * width < _FEWEST_ENTRIES:
        return False
    return (
        _is_dense_and_shared(graph, matrices)
        and vectors.size > 0
        and graph.signs.keys().isdisjoint(vectors.flat)
        and all(any(n.level > Level.SHARED for n in v) for v in vectors.reshape(-1, width))
    )


def _is_dense_and_shared(graph: Graph, matrix: np.ndarray) -> bool:
    held = contents(matrix)
    return (
        graph.for_processor
        and matrix.flat[0].dtype.kind == "f"
        and not held.varying
        and held.distinct.isdisjoint(graph.structural_zeros.values())
        and 3 * _nonzero_entries(matrix) > matrix.size
    )


def looped_product(graph: Graph, matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """With the axes (batch, the matrix's own, the vectors' own)."""
    result = np.empty((*matrices.shape[:2], vectors.shape[1]), object)
    for batch, column in np.ndindex(vectors.shape[:2]):
        present = np.array([not node.is_structural_zero for node in vectors[batch, column]])
        arguments = tuple(vectors[batch, column, present])
        received = graph.call(_routine(graph, matrices[batch][:, present]), arguments)
        if not graph.derivatives.isdisjoint(arguments):
            graph.derivatives.update(received)
        result[batch, :, column] = received
    return result


def _routine(graph: Graph, matrix: np.ndarray) -> Routine:
    def blanks(count: int) -> tuple[Node, ...]:
        return tuple(graph.input(matrix.flat[0].dtype, Level.STEP) for _ in range(count))

    entries, (height, width) = tuple(matrix.flat), matrix.shape
    if (entries, height) not in graph.products:
        graph.products[entries, height] = Routine(blanks(width), blanks(height), entries)
    return graph.products[entries, height]


def check_worth_compiling(graph: Graph, *factors: np.ndarray) -> None:
    """Raises `Unsupported` for a product that XLA does as fast."""
    for matrix, other in (factors, factors[::-1]):
        if matrix.size > _MOST_UNROLLED and contents(other).varying:
            most = _MOST_LOOPED if _is_dense_and_shared(graph, matrix) else _MOST_UNROLLED
            if (entries := _nonzero_entries(matrix)) > most:
                raise Unsupported(f"a matrix of {entries:,} entries any faster than XLA does")


def _nonzero_entries(matrix: np.ndarray) -> int:
    """Among those that are shared."""
    return sum(node.level <= Level.SHARED and not node.equals(0) for node in matrix.flat)
