"""Native code against NumPy and XLA."""

import functools
import math
import platform
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry2x32_p
from native import Once, assert_within_ulps, natively, rounded, whole_range

import adaptivectl  # noqa: F401  (float64)
from adaptivectl.compiler import Kernel, Program, Unsupported, subroutine
from adaptivectl.compiler.targets._machine import Target, host, object_code
from adaptivectl.compiler.targets.simd._kernel import Code

PRECISIONS = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def assert_same_as_xla(function, rows, *shared, target=None):
    expected = jax.jit(jax.vmap(lambda row: function(row, *shared)))(rows)
    actual = natively(function, rows, *shared, target=target)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "expm1",
        "exp2",
        "log",
        "log2",
        "log1p",
        "cbrt",
        "sin",
        "cos",
        "tan",
        "arcsin",
        "arccos",
        "arctan",
        "sinh",
        "cosh",
        "tanh",
        "arcsinh",
        "arccosh",
        "arctanh",
        "sqrt",
        "floor",
        "ceil",
        "round",
    ],
)
@PRECISIONS
def test_elementary_function_is_within_four_ulps_of_numpy(name, dtype):
    x = whole_range(0, dtype)
    actual = natively(lambda r: getattr(jnp, name)(r[0]), x[:, None])
    assert_within_ulps(actual, rounded(getattr(np, name), x), 4)


@pytest.mark.parametrize("name", ["arctan2", "fmod", "power"])
@PRECISIONS
def test_function_of_two_arguments_is_close_to_numpy(name, dtype):
    x, y = whole_range(1, dtype), whole_range(2, dtype)
    edges = np.array(np.meshgrid(x[-14:], y[-14:])).reshape(2, -1)
    x, y = np.concatenate([[x, y], edges], axis=1)
    ulps = 4 + np.where(np.isnan(y), 0, np.abs(y)) / 2 if name == "power" else 4
    operation = {"arctan2": jax.lax.atan2, "fmod": jax.lax.rem, "power": jax.lax.pow}[name]
    actual = natively(lambda r: operation(*r), np.column_stack([x, y]))
    assert_within_ulps(actual, rounded(getattr(np, name), x, y), ulps)


@PRECISIONS
def test_logistic_and_erf_are_close_to_scipy_and_the_c_library(dtype):
    x, functions = whole_range(3, dtype), (jax.lax.logistic, jax.lax.erf, jax.lax.erfc)
    logistic, erf, erfc = natively(lambda r: [f(r[0]) for f in functions], x[:, None])
    assert_within_ulps(logistic, rounded(scipy.special.expit, x), 4)
    assert_within_ulps(erf, rounded(np.vectorize(math.erf), x), 4)
    assert_within_ulps(erfc, rounded(np.vectorize(math.erfc), x), 8)


def matrix(x):
    return jnp.outer(x, jnp.sin(x[::-1])) + jnp.diag(2 + x[1] * x) + jnp.eye(4)[::-1]


def positive_definite(x):
    return matrix(x) @ matrix(x).T + jnp.eye(4)


@jax.custom_vjp
def with_custom_vjp(x):
    return 2 * x


with_custom_vjp.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
network = eqx.nn.MLP(4, 4, 6, 2, jax.nn.gelu, key=jax.random.key(0))

# Each takes a vector of four to a vector of four.
SMOOTH = {
    "arithmetic": lambda x: x * x[::-1] - x / (2 + x[0] ** 2) + (1.5 + jnp.sin(x)) ** -3,
    "powers": lambda x: (1 + x**2) ** 0.3 + 2.0 ** jnp.cos(x) + (1 + x**2) ** 1.5,
    "trigonometry": lambda x: jnp.sin(x) * jnp.cos(x[2]) + jnp.arctan2(x, 2.0) + jnp.sinc(x),
    "activations": lambda x: jax.nn.softplus(x) + jax.nn.sigmoid(x) + jax.nn.softmax(x),
    "kinks": lambda x: jax.nn.relu(x) + jax.nn.elu(x) + jnp.clip(x, -0.4, x[0] ** 2) + abs(x),
    "slices": lambda x: jnp.concatenate([x[2:], x[::3]]) + jnp.roll(x, 1) + jnp.pad(x[:2], 1),
    "at": lambda x: x.at[1].set(x[3]).at[::2].add(x[1:3]).at[np.array([0, 0, 9])].add(1.0),
    "stacks": lambda x: jnp.stack([x, x**2], 1).reshape(2, 4).mean(0) + jnp.tile(x[:2], 2),
    "reductions": lambda x: x.sum() + x.prod() * x + x.max() - x.min() + jnp.cumsum(x) + x.var(),
    "norms": lambda x: x / jnp.linalg.norm(x) + jnp.linalg.norm(x, 1) + jnp.hypot(x, 1),
    "products": lambda x: matrix(x) @ x + jnp.einsum("ij,kj,k", matrix(x), matrix(x), x),
    "cross": lambda x: jnp.append(jnp.cross(x[:3], x[1:]), jnp.trace(jnp.triu(matrix(x)))),
    "solve": lambda x: jnp.linalg.solve(positive_definite(x)[::-1], x),
    "inverse": lambda x: jnp.linalg.inv(positive_definite(x))[0] * jnp.linalg.det(matrix(x)),
    "cholesky": lambda x: jax.scipy.linalg.solve(positive_definite(x), x, assume_a="pos"),
    "network": network,
    "polynomial": lambda x: jnp.polyval(x, x[::-1]),
    "loop": lambda x: jax.lax.fori_loop(0, 3, lambda i, v: jnp.sin(v) + x[i], x),
    "scan": lambda x: jax.lax.scan(lambda c, v: (c + v, c * v), 1.0, x, reverse=True)[1],
    "checkpoint": jax.checkpoint(jnp.tanh),
}
OTHER = {
    "comparisons": lambda x: jnp.where((x > 0.2) & ~(x >= x[0]) | (x == 0), x, jnp.sign(x)),
    "cond": lambda x: jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    "switch": lambda x: jax.lax.switch(jnp.argmin(x), [jnp.sin, jnp.cos, jnp.exp], x),
    "moving index": lambda x: x.at[jnp.argmax(x)].add(x[jnp.argmin(x)]) + x[jnp.argsort(x)],
    "rounding": lambda x: (
        jnp.mod(x, 0.7) + jnp.floor(x) + (3 * x).astype(int) // 2 + x.astype(int) % 3
    ),
    "interpolation": lambda x: jnp.interp(x, jnp.linspace(-1, 1, 20), jnp.arange(20.0) ** 2),
    "custom vjp": with_custom_vjp,
    "reverse mode": jax.grad(lambda x: jnp.linalg.solve(positive_definite(x), x)[1:].sum()),
}
ROWS = np.random.default_rng(0).normal(size=(70, 4))


@pytest.mark.parametrize("name", SMOOTH | OTHER)
def test_operation_gives_what_xla_gives(name):
    assert_same_as_xla((SMOOTH | OTHER)[name], ROWS)


@st.composite
def programs(draw):
    first, second, third = (SMOOTH[draw(st.sampled_from(sorted(SMOOTH)))] for _ in range(3))
    last = OTHER[draw(st.sampled_from(sorted(OTHER)))]

    def inner(x):
        return first(jnp.tanh(second(x)) + 0.3 * x)

    derive = draw(
        st.sampled_from(
            [
                inner,
                lambda x: jax.jvp(inner, (x,), (x[::-1],))[1],
                lambda x: jax.jacfwd(inner)(x) @ x,
            ]
        )
    )
    return lambda x: derive(x) + third(x) * last(x)


@settings(max_examples=15)
@given(programs())
@pytest.mark.thorough
def test_random_composition_gives_what_xla_gives(program):
    assert_same_as_xla(program, ROWS)


def test_shared_arrays_subroutines_and_tables(monkeypatch):
    monkeypatch.setattr("adaptivectl.compiler.graph._lowering._SHORTEST_ROUTINE", 10)

    def function(x, table, gain):
        field = subroutine(lambda v: jnp.linalg.solve(positive_definite(v), jnp.sin(v / gain)) + x)
        index = (5 * abs(x[0])).astype(int)
        return field(field(x)) + table[index] + jnp.exp(table)[index] + table[gain.astype(int)]

    assert_same_as_xla(function, ROWS, jnp.linspace(0, 1, 30), jnp.array(2.5))


def read_tables(x, table):
    """Reads with moving indices: from a parameter, its columns, a constant and derived values."""
    fixed = np.sqrt(np.arange(table.size)).reshape(table.shape)
    i, j, k = (abs(x[:3]) * 9).astype(int)
    steady = jnp.searchsorted(jnp.abs(table[:, 0, 0]).cumsum(), 1.0, method="scan_unrolled")
    return (
        table[i, j, k],
        table[i, 1, j] + table[:, j, 0].sum(),
        table[steady, i, k],
        jnp.asarray(fixed)[k, j, i],
        (jnp.tanh(table) / table.max())[j, i, k],
        (table > 0)[i, j, 0],
    )


@settings(max_examples=4)
@given(st.tuples(*[st.integers(2, 12)] * 3))
@example((12, 12, 12))
def test_tables_of_any_shape_give_what_xla_gives(shape):
    assert_same_as_xla(read_tables, ROWS, jnp.asarray(np.random.default_rng(0).normal(size=shape)))


def test_a_longer_table_takes_no_more_code():
    def lines(size):
        iteration = Once(read_tables, (np.ones((8, size, size)),))
        return Code(Program(iteration, jax.ShapeDtypeStruct((4,), float)), host()).ir.count("\n")

    assert lines(40) < 1.1 * lines(10)


def test_hard_work_on_shared_arrays_alone_is_done_beforehand_for_each_job():
    def function(x, matrix):
        square = matrix @ matrix.T + jnp.eye(12)
        solved = jnp.linalg.solve(square, jnp.linalg.eigvalsh(square))
        turned = jax.scipy.linalg.expm(0.1 * matrix[:4, :4] * jnp.tanh(solved[:4]))
        return turned @ x + jax.lax.lgamma(square[0, 0])

    first, second = np.random.default_rng(0).normal(size=(2, 12, 12))
    kernel = Kernel(Program(Once(function, (first,)), jax.ShapeDtypeStruct((4,), float)))
    job = kernel.job([second], ROWS)
    job.work()
    expected = jax.jit(jax.vmap(function, (0, None)))(ROWS, second)
    np.testing.assert_allclose(job.results(), expected, rtol=1e-10)
    with pytest.raises(Unsupported, match="eigh"):
        natively(lambda x, matrix: jnp.linalg.eigvalsh(matrix + x[0]), ROWS, first)


def test_threefry_gives_the_bits_of_jax():
    words = np.random.default_rng(0).integers(0, 2**32, (50, 4), np.uint32)
    assert_same_as_xla(lambda row: threefry2x32_p.bind(*row), words)


def test_nan_is_not_assumed_away():
    rows = np.array([[np.nan, 1.0], [1.0, np.nan], [np.inf, 1.0], [0.0, 1.0]])
    assert_same_as_xla(
        lambda r: (jnp.maximum(*r), r.min(), jnp.isfinite(r), r[0].astype(int)), rows
    )


def test_unknown_primitive_is_named():
    with pytest.raises(Unsupported, match="lgamma"):
        natively(jax.lax.lgamma, ROWS)


def sample_program(x):
    return SMOOTH["trigonometry"](x) + SMOOTH["solve"](x) + OTHER["interpolation"](x)


AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma")


@pytest.mark.parametrize(
    ("target", "magic"),
    [
        (AVX2, b"\x7fELF"),
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), b"\x7fELF"),
        (Target("arm64-apple-darwin", "apple-m1", "+neon"), b"\xcf\xfa\xed\xfe"),
    ],
    ids=["avx2", "arm", "apple"],
)
@pytest.mark.parametrize("most_nodes", [0, 10**6], ids=["as a large program", "as a small one"])
def test_code_compiles_for_other_processors(target, magic, most_nodes, monkeypatch):
    monkeypatch.setattr(
        "adaptivectl.compiler.targets.simd._kernel._MOST_NODES_REORDERED", most_nodes
    )
    program = Code(Program(Once(sample_program), jax.ShapeDtypeStruct((4,), float)), target)
    code = object_code(program.ir, target)
    # On Windows, llvmlite makes ELF for every target, since its loader takes nothing else.
    assert code.startswith(b"\x7fELF" if platform.system() == "Windows" else magic)
    assert b".eh_frame" not in code


@pytest.mark.skipif(
    "+avx2" not in host().features or platform.system() != "Linux", reason="needs AVX2 on Linux"
)
def test_avx2_code_runs():
    assert_same_as_xla(sample_program, ROWS, target=AVX2)
    x = whole_range(0)
    actual = natively(lambda r: (jnp.exp(r[0]), jnp.sin(r[0])), x[:, None], target=AVX2)
    with np.errstate(all="ignore"):
        for values, expected in zip(actual, (np.exp(x), np.sin(x)), strict=True):
            assert_within_ulps(values, expected, 4)


class Countdown(eqx.Module):
    """Takes as many steps as its row says, and adds up their numbers."""

    def start(self, row):
        return row[0], jnp.zeros(())

    def step(self, row, state):
        return state[0] - 1, state[1] + state[0]

    def done(self, row, state):
        return state[0] <= 0

    def result(self, row, state):
        return state[1]


@pytest.fixture(scope="module")
def countdown():
    return Kernel(Program(Countdown(), jax.ShapeDtypeStruct((1,), float)))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=200), st.integers(0, 60))
def test_every_row_is_run_once_however_the_work_is_paused(countdown, lengths, steps):
    counts = np.array(lengths, float)
    job = countdown.job((), counts[:, None])
    with mock.patch(
        "adaptivectl.compiler.targets.simd._kernel._BRIEF_WORK", steps * countdown.work_cells
    ):
        rest = job.work(briefly=True)
    assert rest or max(lengths) < steps
    if rest:
        rest()
    assert job.rows_done() == len(lengths)
    np.testing.assert_array_equal(job.results(), counts * (counts + 1) / 2)


class Shuffle(eqx.Module):
    """Three vectors that read, replace and keep one another, as each of `moves` says."""

    moves: tuple = eqx.field(static=True)

    def start(self, row):
        return [row, row[::-1], jnp.cos(row)], jnp.floor(3 * abs(row[0]))

    def step(self, row, state):
        old, left = state
        field = subroutine(lambda v: jnp.sin(jnp.roll(v, 1) + row).at[0].set(v[2]))
        new = []
        for own, (kind, source, judge) in zip(old, self.moves, strict=True):
            known = [*old, *new]
            other, rare = known[source % len(known)], known[judge % len(known)][1] > 0.7
            fresh = {"copy": other, "call": field(field(other))}.get(kind, jnp.tanh(other + own))
            if kind in ("lazy", "nested"):
                fresh = jax.lax.cond(rare, lambda f, _: f, lambda _, o: o, fresh, own)
            new.append(jnp.where(other[0] > 0, fresh, own) if kind == "nested" else fresh)
        return new, left - 1

    def done(self, row, state):
        return state[1] < 0

    def result(self, row, state):
        return state[0]


MOVES = st.tuples(
    st.sampled_from(["copy", "call", "lazy", "nested"]), st.integers(0, 4), st.integers(0, 4)
)


@settings(max_examples=20)
@given(st.tuples(MOVES, MOVES, MOVES))
@pytest.mark.thorough
def test_state_is_replaced_in_place_only_after_it_has_been_read(moves):
    iteration = Shuffle(moves)

    def run(row):
        def going(state):
            return ~iteration.done(row, state)

        step = functools.partial(iteration.step, row)
        return iteration.result(row, jax.lax.while_loop(going, step, iteration.start(row)))

    with mock.patch("adaptivectl.compiler.graph._lowering._SHORTEST_ROUTINE", 10):
        job = Kernel(Program(iteration, jax.ShapeDtypeStruct((4,), float))).job((), ROWS)
    job.work()
    np.testing.assert_allclose(job.results(), jax.jit(jax.vmap(run))(ROWS), atol=1e-10)
