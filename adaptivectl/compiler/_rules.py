"""JAX's elementwise, reshaping and reducing primitives, on NumPy arrays of scalar nodes.

A rule takes the graph, the operands and the primitive's parameters, and returns its results.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _elementary
from ._graph import BOOL, F64, Graph, Node, Unsupported

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """`function` of each element, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def constants(graph: Graph, values: Any, dtype: Any) -> np.ndarray:
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        raise Unsupported(f"values of type {dtype}")
    return each(lambda value: graph.constant(value, dtype), np.asarray(values, dtype))


def maximum(a: Node, b: Node) -> Node:
    return _extreme(a, b, operator.gt)


def minimum(a: Node, b: Node) -> Node:
    return _extreme(a, b, operator.lt)


def _extreme(a: Node, b: Node, beats: Callable[[Node, Node], Node]) -> Node:
    if a.level > b.level:
        a, b = b, a  # so that the test for NaN is folded or hoisted, if either can be
    return (beats(a, b) | a.is_nan() if a.dtype.kind == "f" else beats(a, b)).select(a, b)


def _in_float64(function: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *args: function(*(arg.to(F64) for arg in args)).to(args[0].dtype)


def _sign(x: Node) -> Node:
    return (x > 0).select(1, (x < 0).select(x.like(0) - 1, x))


def _remainder(a: Node, b: Node) -> Node:
    return _in_float64(_elementary.fmod)(a, b) if a.dtype.kind == "f" else a - (a / b) * b


def _shift_right(kind: str, x: Node, count: Node) -> Node:
    typed = np.dtype(f"{kind}{x.dtype.itemsize}")
    return (x.bits_as(typed) >> count.bits_as(typed)).bits_as(x.dtype)


def _select(which: Node, *cases: Node) -> Node:
    chosen = cases[0]
    for index, case in enumerate(cases[1:], start=1):
        chosen = (which if which.dtype == BOOL else which.eq(index)).select(case, chosen)
    return chosen


_ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **{name: operator.methodcaller("apply", name) for name in ("sqrt", "floor", "ceil")},
    **{name: _in_float64(function) for name, function in _elementary.FUNCTIONS.items()},
    "add_any": operator.add,
    "div": operator.truediv,
    "rem": _remainder,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right_logical": functools.partial(_shift_right, "u"),
    "shift_right_arithmetic": functools.partial(_shift_right, "i"),
    "eq": Node.eq,
    "ne": lambda a, b: ~a.eq(b),
    # What `searchsorted` compares with: NaN sorts last.
    "lt_to": lambda a, b: (a < b) | (b.is_nan() & ~a.is_nan()),
    "le_to": lambda a, b: (a <= b) | b.is_nan(),
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "sign": _sign,
    "select_n": _select,
    "is_finite": lambda x: abs(x) < math.inf,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": lambda x, *c: functools.reduce(lambda total, a: total * x + a, c[::-1]),
}
for _name, _function in _ELEMENTWISE.items():
    RULES[_name] = lambda graph, *arrays, _function=_function, **_: each(_function, *arrays)


@rule("pow")
def _pow(graph: Graph, base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    def power(x: Node, y: Node) -> Node:
        if y.is_constant and abs(y.data) <= 8 and (2 * y.data) % 1 == 0:
            if y.data % 1 == 0:
                return _integer_power(x, int(y.data))
            if y.data > 0:
                return _integer_power(x, int(y.data)) * x.apply("sqrt")
        return _ELEMENTWISE["pow"](x, y)

    return each(power, base, exponent)


def _integer_power(x: Node, y: int) -> Node:
    if y <= 0:
        return 1 / _integer_power(x, -y) if y else x.like(1)
    return _integer_power(x * x, y // 2) * (x if y % 2 else 1) if y > 1 else x


@rule("integer_pow")
def _integer_pow(graph: Graph, x: np.ndarray, *, y: int) -> np.ndarray:
    return each(lambda node: _integer_power(node, y), x)


@rule("round")
def _round(graph: Graph, x: np.ndarray, *, rounding_method: Any) -> np.ndarray:
    def away_from_zero(node: Node) -> Node:
        whole = node.apply("trunc")
        return (abs(node - whole) >= 0.5).select(whole + _sign(node), whole)

    to_even = rounding_method.name == "TO_NEAREST_EVEN"
    return each(operator.methodcaller("apply", "rint") if to_even else away_from_zero, x)


@rule("convert_element_type")
def _convert(graph: Graph, x: np.ndarray, *, new_dtype: Any, **_: Any) -> np.ndarray:
    def convert(node: Node) -> Node:
        if new_dtype == BOOL and node.dtype != BOOL:
            return ~node.eq(0)
        if node.dtype.kind == "f" and new_dtype.kind in "iu":
            # Out of range is undefined in LLVM, and saturates in XLA.
            limits = np.iinfo(new_dtype)
            inside = (node > limits.min) & (node < limits.max)
            edge = (node > 0).select(limits.max, graph.constant(0, new_dtype))
            edge = (node < 0).select(limits.min, edge)
            return inside.select(node.to(new_dtype), edge)
        return node.to(new_dtype)

    return each(convert, x)


@rule("bitcast_convert_type")
def _bitcast(graph: Graph, x: np.ndarray, *, new_dtype: Any) -> np.ndarray:
    if x.size and x.flat[0].dtype.itemsize != new_dtype.itemsize:
        raise Unsupported("a bit cast between types of different size")
    return each(lambda node: node.bits_as(new_dtype), x)


@rule("threefry2x32")
def _threefry(graph: Graph, *words: np.ndarray, **_: Any) -> list[np.ndarray]:
    """The Threefry-2x32 generator of Salmon et al. (2011), with 20 rounds."""
    first, second, x, y = words
    keys = (first, second, each(lambda a, b: a ^ b ^ 0x1BD11BDA, first, second))
    x, y = each(operator.add, x, first), each(operator.add, y, second)
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = each(operator.add, x, y)
            y = each(lambda a, b, turn: ((b << turn) | (b >> (32 - turn))) ^ a, x, y, turn)
        x = each(operator.add, x, keys[group % 3])
        y = each(lambda a, key, n: a + (key + n), y, keys[(group + 1) % 3], group)
    return [x, y]


@rule("copy", "copy_p", "stop_gradient", "optimization_barrier", "name", "device_put")
def _identity(graph: Graph, *arrays: np.ndarray, **_: Any) -> list[np.ndarray]:
    return list(arrays)


@rule("broadcast_in_dim")
def _broadcast(
    graph: Graph, x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any
) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@rule("iota")
def _iota(graph: Graph, *, dtype: Any, shape: Any, dimension: int, **_: Any) -> np.ndarray:
    return constants(graph, np.indices(shape)[dimension], dtype)


@rule("slice")
def _slice(
    graph: Graph, x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


@rule("pad")
def _pad(graph: Graph, x: np.ndarray, filler: np.ndarray, *, padding_config: Any) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        size = low + high + len(x) + gap * max(len(x) - 1, 0)
        places = low + (gap + 1) * np.arange(len(x))
        kept = (places >= 0) & (places < size)
        padded = np.full((size, *x.shape[1:]), filler.item(), object)
        padded[places[kept]] = x[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


RULES |= {
    "reshape": lambda _, x, *, new_sizes, dimensions, **__: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "squeeze": lambda _, x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda _, x, *, permutation: x.transpose(permutation),
    "rev": lambda _, x, *, dimensions: np.flip(x, tuple(dimensions)),
    "concatenate": lambda _, *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda _, *xs, axis: np.stack(xs, axis),
    "unstack": lambda _, x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda _, x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "tile": lambda _, x, *, reps: np.tile(x, reps),
}


def fold(combine: Callable[[Node, Node], Node], nodes: Sequence[Node]) -> Node:
    """Combine in short chains, which fuse into multiply-adds, and the chains pairwise."""
    if len(nodes) <= 5:
        return functools.reduce(combine, nodes)
    return combine(fold(combine, nodes[: len(nodes) // 2]), fold(combine, nodes[len(nodes) // 2 :]))


def along(axes: Sequence[int], x: np.ndarray, function: Callable[[Any], Any]) -> np.ndarray:
    """`function` of each flattened slice of `x` over `axes`."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    result = np.empty([x.shape[axis] for axis in kept], object)
    moved = x.transpose([*kept, *axes])
    for index in np.ndindex(result.shape):
        result[index] = function(moved[(*index, ...)].ravel())
    return result


def _reduction(combine: Callable[[Node, Node], Node], empty: Any) -> Rule:
    # The value of an empty reduction is a plain number, which the caller gives its type.
    return lambda _, x, *, axes, **__: along(
        axes, x, lambda v: fold(combine, v) if v.size else empty
    )


def _cumulative(combine: Callable[[Node, Node], Node]) -> Rule:
    def scan(graph: Graph, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        turn = (lambda array: np.flip(array, axis)) if reverse else (lambda array: array)
        return turn(np.frompyfunc(combine, 2, 1).accumulate(turn(x), axis))

    return scan


def _position_of(beats: Callable[[Node, Node], Node]) -> Rule:
    def search(graph: Graph, x: np.ndarray, *, axes: Any, index_dtype: Any) -> np.ndarray:
        def position(nodes: np.ndarray) -> Node:
            best, where = nodes[0], graph.constant(0, np.dtype(index_dtype))
            for index, node in enumerate(nodes[1:], start=1):
                better = beats(node, best) | (node.is_nan() & ~best.is_nan())
                best, where = better.select(node, best), better.select(index, where)
            return where

        return along(axes, x, position)

    return search


_REDUCTIONS = {
    "reduce_sum": _reduction(operator.add, 0),
    "reduce_prod": _reduction(operator.mul, 1),
    "reduce_max": _reduction(maximum, -math.inf),
    "reduce_min": _reduction(minimum, math.inf),
    "reduce_and": _reduction(operator.and_, True),
    "reduce_or": _reduction(operator.or_, False),
    "cumsum": _cumulative(operator.add),
    "cumprod": _cumulative(operator.mul),
    "cummax": _cumulative(maximum),
    "cummin": _cumulative(minimum),
    "argmax": _position_of(operator.gt),
    "argmin": _position_of(operator.lt),
}
RULES |= _REDUCTIONS

# These take an operation for each element. Moving or picking elements takes none.
ARITHMETIC = {*_ELEMENTWISE, *_REDUCTIONS, "integer_pow", "round", "dot_general", "sort"}
