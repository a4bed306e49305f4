"""JAX's elementwise and reshaping primitives, on NumPy arrays of scalar nodes.

A rule takes the graph, the operands and those of the primitive's parameters that it names, and
returns its results.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from ._nodes import BOOL, Graph, Level, Node, Unsupported

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


# Parameters that say where, how fast or how closely to compute, or repeat the result's type.
_WITHOUT_EFFECT = frozenset(
    {"sharding", "out_sharding", "devices", "srcs", "copy_semantics", "weak_type", "unroll"}
    | {"indices_are_sorted", "unique_indices", "is_stable", "conjugate_a", "accuracy"}
)


def check_understood(name: str, params: Mapping[str, Any], understood: Container[str]) -> None:
    """A parameter that a later JAX adds may change the result, unless it is left unset."""
    for key, value in params.items():
        if key not in understood and key not in _WITHOUT_EFFECT and value is not None:
            raise Unsupported(f"the JAX primitive {name!r} with {key}={value!r}")


@functools.cache
def _named_by(function: Rule) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)


def apply_rule(
    graph: Graph,
    name: str,
    args: Sequence[Any],
    params: Mapping[str, Any],
    rules: Mapping[str, Rule] = RULES,
) -> Any:
    named = _named_by(rules[name])
    check_understood(name, params, named)
    return rules[name](graph, *args, **{key: params[key] for key in named & params.keys()})


def each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """`function` of each element, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def constants(graph: Graph, values: Any, dtype: Any) -> np.ndarray:
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        raise Unsupported(f"values of type {dtype}")
    array = each(lambda value: graph.constant(value, dtype), np.asarray(values, dtype))
    if dtype == BOOL:
        graph.literal_truths[id(array)] = array
    return array


def maximum(a: Node, b: Node) -> Node:
    return _extreme("max", operator.gt, a, b)


def minimum(a: Node, b: Node) -> Node:
    return _extreme("min", operator.lt, a, b)


def _extreme(op: str, beats: Callable[[Node, Node], Node], a: Node, b: Node) -> Node:
    if a.level > b.level:
        a, b = b, a  # so that the test for NaN is folded or hoisted, if either can be
    if a.is_constant and a.equals(0) and a.dtype.kind == "f":
        if np.signbit(a.data) == (op == "min"):
            return (beats(a, b) | b.eq(0)).select(a, b)  # this zero beats the other one
    elif not a.is_constant and (a.may_be_minus_zero() or b.may_be_minus_zero()):
        return a.apply(op, b)
    return (beats(a, b) | a.is_nan()).select(a, b)


def _function(name: str, x: Node, *others: Node) -> Node:
    return x.graph.function(name, x, *(other.to(x.dtype) for other in others))


def _sign(x: Node) -> Node:
    return (x > 0).select(1, (x < 0).select(x.like(0) - 1, x))


def _divide(a: Node, b: Node) -> Node:
    if a.dtype.kind != "f":
        quotient = b.eq(-1).select(-a, a / b) if a.dtype.kind == "i" else a / b
        return b.eq(0).select(~a.like(0), quotient)
    if b.is_constant:
        # XLA too multiplies by the reciprocal of a literal.
        underflows = 1 / np.finfo(b.dtype).tiny < abs(b.data) < math.inf
        return a / b if underflows or a.is_constant else a * (1 / b)
    if b.level < a.level == Level.STEP:
        # The reciprocal moves out of the loop. The product remembers what it stands for.
        return a.graph.apply("mul", (a, 1 / b), data=(a, b))
    return a / b


def _unrounded(x: Node) -> Node:
    """`x` for a use that jumps, where 49 times the reciprocal of 49 must not fall short of 1."""
    return x.data[0] / x.data[1] if x.op == "mul" and x.data else x


def _jumping(function: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *args: function(*map(_unrounded, args))


def _remainder(a: Node, b: Node) -> Node:
    return _function("fmod", a, b) if a.dtype.kind == "f" else a - _divide(a, b) * b


def _bits(kind: str, x: Node) -> Node:
    return x.bits_as(np.dtype(f"{kind}{x.dtype.itemsize}"))


def _shift(op: str, kind: str, x: Node, count: Node) -> Node:
    """A count beyond the width is undefined in LLVM, and shifts every bit out in XLA."""
    value, width = _bits(kind, x), 8 * x.dtype.itemsize
    beyond = value >> (width - 1) if kind == "i" else value.like(0)
    shifted = value.apply(op, _bits(kind, count))
    return (_bits("u", count) < width).select(shifted, beyond).bits_as(x.dtype)


def rank(x: Node) -> Node:
    """An integer in the total order of floats, where -0 is below 0 and NaN is beyond infinity."""
    if x.dtype.kind != "f":
        return x
    bits = _bits("i", x)
    return (bits < 0).select(bits ^ np.iinfo(bits.dtype).max, bits)


def _next_after(x: Node, goal: Node) -> Node:
    bits = _bits("i", x)
    moved = ((x < goal) ^ (bits < 0)).select(bits + 1, bits - 1).bits_as(x.dtype)
    least = (goal < 0).select(np.iinfo(bits.dtype).min + 1, bits.like(1)).bits_as(x.dtype)
    moved = x.eq(0).select(least, moved)
    return (x.is_nan() | goal.is_nan()).select(math.nan, x.eq(goal).select(goal, moved))


def _select(which: Node, *cases: Node) -> Node:
    chosen = cases[0]
    for index, case in enumerate(cases[1:], start=1):
        chosen = (which if which.dtype == BOOL else which >= index).select(case, chosen)
    return chosen


_FUNCTIONS = (
    *("exp", "expm1", "exp2", "log", "log2", "log1p", "logistic", "cbrt", "pow", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: getattr(operator, name) for name in ("sub", "neg", "abs", "xor")},
    **{name: _jumping(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    **{name: _jumping(operator.methodcaller("apply", name)) for name in ("floor", "ceil")},
    **{name: functools.partial(_function, name) for name in _FUNCTIONS},
    "sqrt": lambda x: x.apply("sqrt"),
    "div": _divide,
    "rem": _remainder,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": functools.partial(_shift, "shl", "u"),
    "shift_right_logical": functools.partial(_shift, "shr", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "shr", "i"),
    "eq": _jumping(Node.eq),
    "ne": _jumping(lambda a, b: ~a.eq(b)),
    "eq_to": lambda a, b: rank(a).eq(rank(b)),
    "lt_to": lambda a, b: rank(a) < rank(b),
    "le_to": lambda a, b: rank(a) <= rank(b),
    "nextafter": _next_after,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "sign": _sign,
    "select_n": _select,
    "is_finite": lambda x: abs(x) < math.inf,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "fma": lambda a, b, c: a.apply("fma", b, c),
    "polynomial": lambda x, *c: functools.reduce(lambda total, a: total * x + a, c[::-1]),
}


def _elementwise(function: Callable[..., Node]) -> Rule:
    return lambda _, *arrays: each(function, *arrays)


RULES |= {name: _elementwise(function) for name, function in ELEMENTWISE.items()}


def add(a: Node, b: Node) -> Node:
    return a | b if a.dtype == BOOL else a + b


def multiply(a: Node, b: Node) -> Node:
    return a & b if a.dtype == BOOL else a * b


@rule("add", "add_any")
def _add(graph: Graph, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    for zeros, other in ((a, b), (b, a)):
        if zeros.flat[0].equals(0) and len(set(zeros.flat)) == 1:  # XLA drops it, even from -0
            return np.broadcast_arrays(other, zeros)[0]
    return each(add, a, b)


@rule("mul")
def _mul(graph: Graph, *factors: np.ndarray, out_dtype: Any = None) -> np.ndarray:
    if out_dtype is not None:
        factors = tuple(converted(graph, x, new_dtype=np.dtype(out_dtype)) for x in factors)
    return masked_product(graph, *factors)


def masked_product(graph: Graph, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """XLA takes a product with a mask of its own shape for a choice, so `(x > 0) * sqrt(x)` is
    never NaN.
    """
    for mask, other in ((a, b), (b, a)):
        if id(mask) in graph.masks and mask.size == np.broadcast(a, b).size:
            if mask.ndim >= other.ndim and all(node.equals(1) for node in other.flat):
                return mask
            return each(lambda true, node: true.select(node, 0), graph.masks[id(mask)][1], other)
    return each(multiply, a, b)


@rule("fmuladd")
def _fmuladd(graph: Graph, *arrays: np.ndarray, native_dtypes: Any = None) -> np.ndarray:
    return each(lambda a, b, c: a * b + c, *arrays)


@rule("pow")
def _pow(graph: Graph, base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    def power(x: Node, y: Node) -> Node:
        if y.is_constant and abs(float(y.data)) <= 8 and (2 * y.data) % 1 == 0:
            if y.data % 1 == 0:
                return _integer_power(1 / x if y.data < 0 else x, abs(int(y.data)))
            if y.data > 0:
                root = abs(_integer_power(x, int(y.data)) * x.apply("sqrt"))
                return x.eq(-math.inf).select(math.inf, root)
        return ELEMENTWISE["pow"](x, y)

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
    return each(_jumping(operator.methodcaller("apply", "rint") if to_even else away_from_zero), x)


@rule("convert_element_type")
def converted(graph: Graph, x: np.ndarray, *, new_dtype: Any) -> np.ndarray:
    def convert(node: Node) -> Node:
        if new_dtype == BOOL and node.dtype != BOOL:
            return ~node.eq(0)
        if node.dtype.kind == "f" and new_dtype.kind in "iu":
            # Out of range is undefined in LLVM, and saturates in XLA.
            node, limits = _unrounded(node), np.iinfo(new_dtype)
            inside = (node > limits.min) & (node < limits.max)
            edge = (node > 0).select(limits.max, graph.constant(0, new_dtype))
            edge = (node < 0).select(limits.min, edge)
            return inside.select(node.to(new_dtype), edge)
        return node.to(new_dtype)

    if x.size and x.flat[0].dtype == new_dtype:
        return x
    result = each(convert, x)
    if x.size and x.flat[0].dtype == BOOL and id(x) not in graph.literal_truths:
        graph.masks[id(result)] = result, x
    return result


@rule("bitcast_convert_type")
def _bitcast(graph: Graph, x: np.ndarray, *, new_dtype: Any) -> np.ndarray:
    if x.size and x.flat[0].dtype.itemsize != new_dtype.itemsize:
        raise Unsupported("a bit cast between types of different size")
    return each(lambda node: node.bits_as(new_dtype), x)


@rule("threefry2x32")
def _threefry(graph: Graph, *words: np.ndarray) -> list[np.ndarray]:
    """JAX's Threefry-2x32 generator, with 20 rounds."""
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


@rule("copy", "stop_gradient", "device_put", "stage")
def _identity(graph: Graph, *arrays: np.ndarray) -> list[np.ndarray]:
    return list(arrays)


@rule("optimization_barrier")
def _barrier(graph: Graph, *arrays: np.ndarray) -> list[np.ndarray]:
    """What is worked out from these is not shared with any repeat of it elsewhere."""

    def distinct(node: Node) -> Node:
        identity = len(graph.nodes)
        return graph.apply("same", (node,), data=identity) if node.level == Level.STEP else node

    return [each(distinct, array) for array in arrays]


@rule("broadcast_in_dim")
def _broadcast(graph: Graph, x: np.ndarray, *, shape: Any, broadcast_dimensions: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@rule("iota")
def _iota(graph: Graph, *, dtype: Any, shape: Any, dimension: int) -> np.ndarray:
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
    "reshape": lambda _, x, *, new_sizes, dimensions: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "squeeze": lambda _, x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda _, x, *, permutation: x.transpose(permutation),
    "rev": lambda _, x, *, dimensions: np.flip(x, tuple(dimensions)),
    "concatenate": lambda _, *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda _, *xs, axis: np.stack(xs, axis),
    "unstack": lambda _, x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda _, x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "empty": lambda graph, *, shape, dtype: constants(graph, np.zeros(shape), np.dtype(dtype)),
    "tile": lambda _, x, *, reps: np.tile(x, reps),
}
