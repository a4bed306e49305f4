"""Reading and writing by index. An index known only at run time becomes a chain of selects,
unless it is into a shared table, a row's columns or a ring buffer.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._contents import LONG, Contents, contents
from ._nodes import BOOL, I32, I64, Graph, Node, Unsupported
from ._reductions import fold
from ._rings import fetched, written
from ._rules import RULES, add, constants, each, maximum, minimum, multiply, rank, rule

# From this length on, a shared table is read from memory and not selected from.
_SHORTEST_TABLE = 8
# XLA would have finished before a longer chain of selects had been compiled.
_LONGEST_CHAIN = 2000


def _widened(index: Node) -> Node:
    """A narrow type might not hold the length of the axis."""
    return index.to(I32) if index.dtype.itemsize < 4 else index


def _clamped(index: Node, last: int) -> Node:
    return minimum(maximum(index, index.like(0)), index.like(last))


def _is_ring(array: np.ndarray) -> bool:
    return array.flat[0] in array.flat[0].graph.rings


def _fixed(index: Sequence[Node]) -> tuple[int, ...]:
    if not all(i.is_constant for i in index):
        raise Unsupported("a ring buffer that is chosen by an index")
    return tuple(int(i.data) for i in index)


def _flat_index(array: np.ndarray, index: Sequence[Node]) -> Node:
    whole = I64 if any(i.dtype.itemsize == 8 for i in index) else I32
    place = index[0].to(whole)
    for i, size in zip(index[1:], array.shape[1:], strict=True):
        place = place * size + i.to(whole)
    return place


def _looked_up(table: tuple[Node, ...], place: Node) -> Node:
    return place.graph.apply("lookup", (place,), table[0].dtype, table)


def _patched(held: Contents, place: Node) -> Node:
    """An entry of a table that is shared, but for a few."""
    table, varying = list(held.nodes), set(held.varying)
    filler = next(node for k, node in enumerate(table) if k not in varying)
    for k in held.varying:
        table[k] = filler
    chosen = filler if len(set(table)) == 1 else _looked_up(tuple(table), place)
    for k in held.varying:
        chosen = place.eq(k).select(held.nodes[k], chosen)
    return chosen


def _read(array: np.ndarray, index: Sequence[Node]) -> Node:
    """The element at an index that is within bounds."""
    if _is_ring(array):
        return fetched(array[(*_fixed(index[:-1]), 0)], index[-1])
    array = array[(*(int(i.data) if i.is_constant else slice(None) for i in index), ...)]
    index = [i for i in index if not i.is_constant]
    if not index or len((held := contents(array)).distinct) == 1:
        return array.flat[0]
    if array.size >= _SHORTEST_TABLE and not held.varying:
        return _looked_up(held.nodes, _flat_index(array, index))
    if array.size >= LONG and held.is_of_a_row and index[0].graph.for_processor:
        first = held.nodes[0]
        return first.graph.apply("column", (_flat_index(array, index).to(I32), first), first.dtype)
    if array.size >= LONG and len(held.varying) < array.size / 2:
        return _patched(held, _flat_index(array, index))
    if array.size > _LONGEST_CHAIN and index[0].graph.for_processor:
        raise Unsupported(f"an index into {array.size:,} values that each run works out")
    chosen, *options = (_read(array[k, ...], index[1:]) for k in range(len(array)))
    for position, option in enumerate(options, start=1):
        chosen = index[0].eq(position).select(option, chosen)
    return chosen


def _write(
    array: np.ndarray, index: Sequence[Node], valid: Node, change: Callable[..., Node]
) -> None:
    if _is_ring(array):
        cells = array[_fixed(index[:-1])]
        ring, slot = cells[0], index[-1]
        cells[:] = valid.select(written(ring, slot, change(fetched(ring, slot))), ring)
        return
    ranges = [
        [int(i.data)] if i.is_constant else range(size)
        for i, size in zip(index, array.shape, strict=True)
    ]
    for choice in np.ndindex(*map(len, ranges)):
        place = tuple(options[k] for options, k in zip(ranges, choice, strict=True))
        hit = fold(operator.and_, [valid, *map(Node.eq, index, place)])
        array[place] = hit.select(change(array[place]), array[place])


def _window_starts(shape: Sequence[int], sizes: Sequence[int], starts: Any) -> list[Node]:
    return [_clamped(s, n - size) for s, n, size in zip(starts, shape, sizes, strict=True)]


@rule("dynamic_slice")
def _dynamic_slice(graph: Graph, x: np.ndarray, *starts: Any, slice_sizes: Any) -> np.ndarray:
    corner = _window_starts(x.shape, slice_sizes, [_widened(s.item()) for s in starts])
    result = np.empty(slice_sizes, object)
    for offset in np.ndindex(*slice_sizes):
        result[offset] = _read(x, list(map(operator.add, corner, offset)))
    return result


@rule("dynamic_update_slice")
def _dynamic_update_slice(graph: Graph, x: np.ndarray, update: Any, *starts: Any) -> np.ndarray:
    corner = _window_starts(x.shape, update.shape, [_widened(s.item()) for s in starts])
    result, always = x.copy(), graph.constant(True, BOOL)
    for offset, value in np.ndenumerate(update):
        _write(result, list(map(operator.add, corner, offset)), always, lambda _: value)  # noqa: B023
    return result


def _addresses(
    graph: Graph, shape: Sequence[int], indices: np.ndarray, sizes: Sequence[int], numbers: Any
) -> Any:
    """For each element that a gather or scatter moves: its place, its operand index, and
    whether its window lies inside the operand. The terms are those of the StableHLO spec.
    """
    window_dims, collapsed, index_map, operand_batching, index_batching = numbers
    spanned = [d for d in range(len(shape)) if d not in collapsed and d not in operand_batching]
    indices, batch_shape = each(_widened, indices), indices.shape[:-1]
    batch_dims = [d for d in range(len(batch_shape) + len(window_dims)) if d not in window_dims]
    like = (indices.flat[0] if indices.size else graph.constant(0, I32)).like
    for batch in np.ndindex(*batch_shape):
        starts = dict(zip(index_map, indices[batch], strict=True))
        starts |= {d: like(batch[b]) for d, b in zip(operand_batching, index_batching, strict=True)}
        asked = [starts.get(d, like(0)) for d in range(len(shape))]
        corner = _window_starts(shape, sizes, asked)
        inside = fold(operator.and_, list(map(Node.eq, asked, corner)))
        for window in np.ndindex(*(sizes[d] for d in spanned)):
            offsets = dict(zip(spanned, window, strict=True))
            place = sorted(zip([*batch_dims, *window_dims], [*batch, *window], strict=True))
            index = [start + offsets.get(d, 0) for d, start in enumerate(corner)]
            yield tuple(position for _, position in place), index, inside


@rule("gather")
def _gather(
    graph: Graph,
    x: np.ndarray,
    indices: np.ndarray,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
) -> np.ndarray:
    values = {}
    for place, index, inside in _addresses(graph, x.shape, indices, slice_sizes, dimension_numbers):
        value = _read(x, index)
        values[place] = inside.select(value, fill_value) if mode.name == "FILL_OR_DROP" else value
    return np.array([values[place] for place in sorted(values)], object)


def _replace(old: Node, new: Node) -> Node:
    return new


def _scatter(
    combine: Callable[[Node, Node], Node],
    graph: Graph,
    x: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    update_consts: Any,
) -> np.ndarray:
    if combine is _replace and update_jaxpr is not None:
        raise Unsupported("`.at[].apply`")
    window_dims, inserted, _map, batching, _ = dimension_numbers
    window = iter(updates.shape[d] for d in window_dims)
    sizes = [1 if d in inserted or d in batching else next(window) for d in range(x.ndim)]
    result = x.copy()
    for place, index, inside in _addresses(graph, x.shape, indices, sizes, dimension_numbers):
        valid = inside | (mode.name == "CLIP")
        _write(result, index, valid, lambda old: combine(old, updates[place]))  # noqa: B023
    return result


for _name, _combine in {
    "scatter": _replace,
    "scatter-add": add,
    "scatter-sub": operator.sub,
    "scatter-mul": multiply,
    "scatter-min": minimum,
    "scatter-max": maximum,
}.items():
    RULES[_name] = functools.partial(_scatter, _combine)


@rule("sort")
def _sort(graph: Graph, *arrays: np.ndarray, dimension: int, num_keys: int) -> Any:
    """Insertion sort as a network of swaps, which is stable."""
    moved = [np.moveaxis(array, dimension, 0).copy() for array in arrays]
    for end in range(1, len(moved[0])):
        for k in range(end, 0, -1):
            swap: Any = graph.constant(False, BOOL)
            for keys in moved[:num_keys][::-1]:
                swap = each(_comes_first, keys[k], keys[k - 1], swap)
            for array in moved:
                pair = array[[k, k - 1]]
                array[[k - 1, k]] = each(Node.select, swap, pair, pair[::-1])
    return [np.moveaxis(array, 0, dimension) for array in moved]


def _comes_first(a: Node, b: Node, on_a_tie: Node) -> Node:
    """NaN sorts last, and ties with NaN."""
    tie = a.eq(b) | (a.is_nan() & b.is_nan())
    return (a < b) | (b.is_nan() & ~a.is_nan()) | (tie & on_a_tie)


@rule("top_k")
def _top_k(graph: Graph, x: np.ndarray, *, k: int, axis: int = -1) -> list[np.ndarray]:
    places = constants(graph, np.indices(x.shape)[axis], I32)
    _, *ranked = _sort(graph, each(lambda n: ~rank(n), x), x, places, dimension=axis, num_keys=1)
    return [array.take(range(k), axis) for array in ranked]
