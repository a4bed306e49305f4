"""Native code against JAX, value for value: NaN, infinity and the sign of zero included."""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from native import Once, flushed, natively

import adaptivectl  # noqa: F401  (float64)
from adaptivectl.compiler import Program, as_derivative, sparse, subroutine
from adaptivectl.compiler.targets._machine import host
from adaptivectl.compiler.targets.simd._kernel import Code

# Each seed is a program of about 150 operations. Raise it for a longer search.
SEEDS = int(os.environ.get("ADAPTIVECTL_TEST_SEEDS", "2"))
OPERATIONS, ROWS = 150, 120
CANCELLING = {"sum", "cumsum", "dot", "masked sum"}


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


# By the kinds of their operands and result, each a vector of three: real, whole or truth.
CATALOGUE = {
    "r r": named(lax, "neg abs sign floor ceil round sqrt rsqrt square cbrt exp expm1 exp2 log")
    | named(lax, "log1p logistic sin cos tan asin acos atan tanh asinh acosh atanh erf erfc")
    | named(jnp, "log2 log10 rint trunc sort cumsum cumprod flip sinh cosh reciprocal")
    | named(lax, "cummax cummin")
    | {f"to the {y}": lambda x, y=y: x**y for y in (0, 3, -2, 0.0, 0.5, 1.5, -2.0, -0.5, 0.3)}
    | {"relu": jax.nn.relu, "largest": lambda x: lax.top_k(jnp.nan_to_num(x), 3)[0]}
    | {
        name: lambda x, reduce=reduce: jnp.full(3, reduce(x))
        for name, reduce in named(jnp, "sum prod max min").items()
    },
    "rr r": named(lax, "add sub mul div rem pow atan2 max min")
    | named(jnp, "subtract multiply divide mod")
    | {"masked": lambda x, y: (x > 0) * y, "masked sum": lambda x, y: jnp.full(3, (x > 0) @ y)}
    | {"dot": lambda x, y: jnp.full(3, x @ y)},
    "rrr r": {"clamp": lax.clamp, "either": lambda x, y, z: jnp.where(x > y, x * z, y + z)},
    "trr r": {"where": jnp.where, "cond": lambda c, x, y: lax.cond(c[0], lambda: x, lambda: y)},
    "rw r": {
        "take": lambda x, i: x[i],
        "take or fill": lambda x, i: x.at[i].get(mode="fill"),
        "window": lambda x, i: jnp.resize(lax.dynamic_slice(x, i[:1], (2,)), 3),
    },
    "rwr r": {
        "set": lambda x, i, y: x.at[i[0]].set(y[0]),
        "add at": lambda x, i, y: x.at[i[0]].add(y[0], mode="clip"),
        "max at": lambda x, i, y: x.at[i].max(y),
        "update": lambda x, i, y: lax.dynamic_update_slice(x, y[:2], i[:1]),
    },
    "r t": named(jnp, "isnan isinf isfinite") | {"as truth": lambda x: x.astype(bool)},
    "rr t": named(lax, "lt le gt ge eq ne"),
    "r w": {
        "argsort": jnp.argsort,
        "argmax": lambda x: jnp.full(3, jnp.argmax(x)),
        "argmin": lambda x: jnp.full(3, jnp.argmin(x)),
        "as whole": lambda x: x,
    },
    "rr w": {
        "lexsort": lambda x, y: jnp.lexsort((x, y)),
        "search": lambda x, y: jnp.searchsorted(jnp.sort(x), y, method="compare_all"),
    },
    "w w": named(jnp, "negative abs sign invert sort cumsum") | {"cube": lambda i: i**3},
    "ww w": named(lax, "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor")
    | named(lax, "shift_left shift_right_logical shift_right_arithmetic")
    | named(jnp, "floor_divide mod outer")
    | {"dot": lambda i, j: jnp.full(3, i @ j)},
    "ww t": named(lax, "lt ge eq"),
    "w r": {"as real": lambda i: i},
    "t r": {"as minus one": lambda c: -c.astype(float)},
    "tt t": named(jnp, "logical_and logical_xor add multiply maximum less")
    | {"dot": lambda c, d: jnp.full(3, c @ d)},
}
ENTRIES = [(*kinds.split(), name, f) for kinds, all in CATALOGUE.items() for name, f in all.items()]
TYPES = [("float64", "int64"), ("float32", "int32"), ("float64", "uint8"), ("float64", "int8")]


def drawn(random, dtype, shape):
    """Ordinary numbers, mixed with those at which rules break."""
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind == "f":
        root = 1e160 if dtype.itemsize == 8 else 1e20
        sizes = [0, 0, 0, 1, 1, 2, 0.5, 49, np.inf, np.nan, root, 1 / root, root**1.8, root**-1.8]
        special = random.choice(sizes, shape) * random.choice([-1, 1], shape)
        ordinary = random.normal(0, 2, shape)
    else:
        limits = np.iinfo(dtype)
        special = random.choice([0, 1, -1, limits.min, limits.max, limits.bits], shape)
        ordinary = random.integers(-4, 8, shape)
    return np.where(random.random(shape) < 0.6, special, ordinary).astype(dtype)


class Operation(NamedTuple):
    name: str
    function: object
    operands: list[int]


@functools.cache
def typed(function, dtype):
    return jax.jit(lambda *operands: function(*operands).ravel()[:3].astype(dtype))


@functools.cache
def for_rows(function):
    return jax.jit(jax.vmap(function))


def agree(ours, theirs, slack=0):
    if ours.dtype.kind != "f":
        return ours == theirs
    # A subnormal remainder comes from the C library, and is zero to every later operation.
    ours, theirs = map(flushed, (ours, theirs))
    with np.errstate(all="ignore"):
        allowed = 64 * np.finfo(ours.dtype).eps * (np.abs(theirs) + slack)
        close = np.isfinite(theirs) & (ours != theirs) & (np.abs(ours - theirs) <= allowed)
    same = (ours == theirs) & (np.signbit(ours) == np.signbit(theirs))
    return same | close | (np.isnan(ours) & np.isnan(theirs))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_operation_of_a_random_program_gives_what_jax_gives(seed):
    """The program is compiled whole, over literals, shared values and values that change. JAX
    redoes each operation on the operands that native code had, so that no rounding builds up.
    """
    random = np.random.default_rng(seed)
    types = dict(zip("rwt", map(np.dtype, (*TYPES[seed % len(TYPES)], bool)), strict=True))
    kinds = list("rrrrwwt" * 3)
    sources = [drawn(random, types[kind], (ROWS, 3)) for kind in kinds]
    literals, shared = ([values[0] for values in sources[k : k + 7]] for k in (0, 7))
    literals[0] = np.full(3, literals[0][0])
    operations = []
    for index in random.integers(len(ENTRIES), size=OPERATIONS):
        takes, gives, name, function = ENTRIES[index]
        # Half of the operands are sources, or nearly everything would be NaN.
        among = [kinds[: random.choice([len(sources), len(kinds)])] for _ in takes]
        operands = [
            random.choice(np.flatnonzero(np.array(known) == kind))
            for kind, known in zip(takes, among, strict=True)
        ]
        operations.append(Operation(name, typed(function, types[gives]), operands))
        kinds.append(gives)

    def program(row, *shared):
        own = [
            cells.astype(f"u{types[kind].itemsize}").view(types[kind]) if kind != "t" else cells > 0
            for cells, kind in zip(row.reshape(-1, 3), kinds[14:21], strict=True)
        ]
        values = [*map(jnp.asarray, literals), *shared, *own]
        for _, function, operands in operations:
            values.append(function(*(values[k] for k in operands)))
        return values

    rows = np.hstack([v.view(f"u{v.itemsize}").astype(np.uint64) for v in sources[14:]])
    values = natively(program, rows, *shared)
    for (name, function, operands), ours in zip(operations, values[len(sources) :], strict=True):
        given = [values[k] for k in operands]
        check(name, function, given, ours)


def check(name, function, given, ours):
    with np.errstate(all="ignore"):
        terms = given[1:] if name == "masked sum" else given
        sizes = functools.reduce(np.multiply, (np.abs(v.astype(float)) for v in terms))
        slack = np.nan_to_num(sizes, posinf=0).sum(1, keepdims=True) if name in CANCELLING else 0
    theirs = np.asarray(for_rows(function)(*given))
    right = agree(ours, theirs, slack)
    if name == "dot" and ours.dtype.kind == "f":
        # A product overflows only if it is not fused with its sum, which either may choose.
        overflows = np.isfinite(given).all(0) & (sizes > np.finfo(ours.dtype).max)
        right |= overflows.any(1, keepdims=True) & ~np.isfinite(ours) & ~np.isfinite(theirs)
    if not right.all():
        # XLA has rewrites of its own for a literal, such as dropping a sum with zero.
        fixed = [v[0] if v.tobytes() == v[:1].tobytes() * len(v) else None for v in given]

        def with_literals(*operands):
            return function(*(v if f is None else f for v, f in zip(operands, fixed, strict=True)))

        right |= agree(ours, np.asarray(jax.jit(jax.vmap(with_literals))(*given)), slack)
    row = np.argmin(right.all(1))
    assert right.all(), f"{name}{[v[row] for v in given]} is {theirs[row]}, not {ours[row]}"


NAN, INF = np.nan, np.inf
BANDED = np.eye(12) - 2 * np.eye(12, k=1) + np.eye(12, k=-5)
SPIKES = np.where(np.eye(12), [NAN, INF, -INF] * 4, -0.0)
FAULTY_MATRICES = [
    [[1, 2], [2, 1]],
    [[1, 1], [1, 1]],
    [[0, 0], [0, 0]],
    [[1, 2], [2, 4]],
    [[1, 0], [0, NAN]],
    [[INF, 1], [1, 1]],
    [[4, 1], [1, 3]],
]
# A function of a row and of the shared number 49, and rows for it.
CASES = {
    "zero times": (lambda x, _: (0 * x, 0 / x, jnp.arctan2(0 * x, -1)), [[-1, 0, INF, NAN]]),
    "sum with some zeros": (lambda x, _: x + np.array([0, 1.0]), [[-0.0, -0.0]]),
    "factors": (lambda x, p: x * p**100 * p**100 * 1e200 * 1e-200, [[0, 1e-300, 1e-200]]),
    "whole quotient": (lambda x, p: (jnp.floor(x / p), x / p >= 1), [[49, 98]]),
    "whole division": (lambda x, _: (7 // x.astype(int), 7 % x.astype(int)), [[0, -1, 2]]),
    "sparse matrix": (lambda x, _: (BANDED @ x, x @ BANDED), [*SPIKES, np.full(12, -0.0)]),
    "mask": (
        lambda x, _: ((x > 0) * jnp.sqrt(x), (x > 0) * 1.0 * x, (x > 0) @ x, (x[0] > 0) * x),
        [[-1, 2, NAN], [3, -INF, -0.0]],
    ),
    "fixed mask": (lambda x, _: (jnp.eye(2) * x, np.eye(2, dtype=bool) * x), [[[1, INF], [-1, 1]]]),
    "whole slice": (lambda x, _: jnp.empty(2).at[:].set(x), [[1, 2]]),
    "boolean product": (lambda x, _: (jnp.outer(x, x) > 0) @ (x > 0), [[1, 1], [1, -1]]),
    "wide product": (
        lambda x, _: jnp.dot(*[x.astype(jnp.int8)] * 2, preferred_element_type=jnp.int32),
        [[100, -100]],
    ),
    "cholesky": (lambda x, _: jnp.linalg.cholesky(x), FAULTY_MATRICES),
    "solve": (lambda x, _: (jnp.linalg.solve(x, x[0] + 1), jnp.linalg.inv(x)), FAULTY_MATRICES),
    "subnormal": (lambda x, _: (x * 1e-10, x > 0, jnp.log(x)), [[1e-300, 1e-310]]),
    "powers of two": (lambda x, _: jnp.floor(jnp.log2(jnp.exp2(x))), [np.arange(-60, 60)]),
    "neighbours": (
        lambda x, _: jnp.nextafter(x[:, None], x).view(int) * (x[:, None] + x < INF),
        [[0, -0.0, 1, -2, -INF, NAN]],
    ),
    "ranks": (
        lambda x, _: (lax.top_k(x, 3), lax.cumlogsumexp(x), jnp.searchsorted(jnp.sort(x), x)),
        [[1, -INF, 1, 3], [-INF, -INF, INF, NAN], [-0.0, 0, -0.0, -1]],
    ),
    "narrow index": (
        lambda x, _: lax.dynamic_slice(jnp.arange(300.0), (x[0].astype(jnp.uint8),), (2,)),
        [[255], [7]],
    ),
    "empty arrays": (
        lambda x, _: (
            (x[:0].sum(), x[:0].prod(), x[:0] @ x[:0], (x[:0] > 0).all(), x[:0].max(initial=1)),
            (jnp.cumsum(x[:0]), jnp.sort(x[:0]), x[np.zeros(0, int)], x.at[:0].set(1)),
            (
                jnp.linalg.solve(jnp.zeros((0, 0)), x[:0]),
                jnp.pad(x[:0], 1),
                jnp.zeros((2, 0)) @ x[:0],
            ),
        ),
        [[1, 2]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_edge_case_gives_what_jax_gives(name):
    function, rows = CASES[name]
    rows, shared = np.array(rows, float), jnp.array(49.0)
    expected = jax.jit(lambda rows, p: lax.map(lambda row: function(row, p), rows))(rows, shared)
    for ours, theirs in zip(
        *map(jax.tree.leaves, (natively(function, rows, shared), expected)), strict=True
    ):
        assert ours.shape == theirs.shape
        assert agree(ours, np.asarray(theirs)).all(), (ours, theirs)


def test_the_caller_keeps_its_subnormal_numbers():
    natively(lambda x, p: x * jnp.sqrt(p), np.ones((1, 1)), jnp.array(2.0))
    assert np.float64(1e-300) * 1e-10 > 0


def test_only_a_zero_marked_as_sparse_vanishes_beside_infinity():
    def function(x):
        seed = jnp.array([1.0, 0.0])
        return [jax.jvp(lambda v: v @ v + 0 * v[1], (x,), (s,)) for s in (sparse(seed), seed)]

    (value, marked), (_, plain) = natively(function, np.array([[3.0, INF]]))
    np.testing.assert_array_equal([value, marked, plain], [[NAN], [6], [NAN]])


def test_padding_of_a_derivative_vanishes_but_a_zero_in_the_value_does_not(monkeypatch):
    monkeypatch.setattr("adaptivectl.compiler.graph._lowering._SHORTEST_ROUTINE", 1)

    def function(x):
        model = subroutine(lambda v: (jnp.sum(jnp.append(v, 1.0) * x[1:3]), 0 * v * x[2]))
        return jax.jvp(model, (x[0],), (as_derivative(x[3]),))

    (_, product), (slope, _) = natively(function, np.array([[2.0, 5.0, INF, 3.0]]))
    np.testing.assert_array_equal([product, slope], [[NAN], [15]])


def test_a_sparse_matrix_costs_in_proportion_to_its_entries():
    def lines(size):
        matrix = np.eye(size, k=1) - 2 * np.eye(size) + np.eye(size, k=-1)
        row = jax.ShapeDtypeStruct((size,), float)
        return Code(Program(Once(lambda x: matrix @ x), row), host()).ir.count("\n")

    assert lines(128) < 5 * lines(32)
