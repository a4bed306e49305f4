"""Native `eigh`, `svd` and `pinv` against LAPACK."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import autonomous
from native import natively

import adaptivectl as ac
from adaptivectl.compiler import Unsupported


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def matrices(height, width, *, symmetric=False, count=500):
    """Random, graded, clustered and singular ones, from 1e-200 to 1e200, and their sizes."""
    random, shape = np.random.default_rng(0), (count, min(height, width))
    values = np.concatenate(
        [
            random.normal(size=shape),
            10 ** random.uniform(-16, 0, shape),
            random.integers(-1, 2, shape) + 10 ** random.uniform(-16, -1, shape),
            random.integers(0, 2, shape),
        ]
    )
    left, right = (
        np.linalg.qr(random.normal(size=(len(values), size, shape[1]))).Q
        for size in (height, width)
    )
    found = (left * values[:, None]) @ (left if symmetric else right).mT
    found[:2] = np.eye(height, width), np.ones((height, width))
    found *= 10 ** random.uniform(-200, 200, (len(found), 1, 1))
    return found, abs(found).max(axis=(1, 2), keepdims=True) + 1e-300


def of_each(function, stack):
    return natively(
        lambda row: function(row.reshape(stack.shape[1:])), stack.reshape(len(stack), -1)
    )


def assert_small(error):
    assert abs(error).max() < 3e-14


@pytest.mark.parametrize("size", [1, 2, 3, thorough(4), thorough(5), thorough(6)])
def test_eigh_is_as_close_as_rounding_allows(size):
    def parts(a):
        values, vectors = jnp.linalg.eigh(a)
        return values, (vectors * values) @ vectors.T, vectors @ vectors.T

    stack, sizes = matrices(size, size, symmetric=True)
    values, rebuilt, unit = of_each(parts, stack)
    assert_small((values - np.linalg.eigvalsh(stack)) / sizes[:, 0])
    assert_small((rebuilt - stack) / sizes)
    assert_small(unit - np.eye(size))


@pytest.mark.parametrize(
    "shape", [(1, 3), (2, 2), (2, 3), (4, 3), *(thorough((n, n)) for n in (3, 4, 5, 6))], ids=str
)
def test_svd_is_as_close_as_rounding_allows(shape):
    def parts(a):
        left, values, right = jnp.linalg.svd(a, full_matrices=False)
        return values, (left * values) @ right, left @ right

    stack, sizes = matrices(*shape)
    values, rebuilt, turn = of_each(parts, stack)
    assert_small((values - np.linalg.svdvals(stack)) / sizes[:, 0])
    assert_small((rebuilt - stack) / sizes)
    assert_small(np.linalg.svdvals(turn) - 1)


def test_pinv_and_its_derivative_agree_with_jax_at_any_rank():
    def inverse(a):
        return jax.jvp(jnp.linalg.pinv, (a,), (a * a,))

    stack = np.random.default_rng(0).normal(size=(20, 2, 3))
    stack[0], stack[1, 0], stack[2, 1], stack[3, 0, 0] = 0, 0, 2 * stack[2, 0], np.nan
    expected = jax.jit(jax.vmap(inverse))(stack)
    np.testing.assert_allclose(of_each(inverse, stack), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "use", [lambda v: v[0, 0], lambda v: v[0, 0] * v[0, 1], lambda v: v[0, 0] > 0]
)
def test_a_result_that_turns_with_the_sign_of_a_vector_is_left_to_lapack(use):
    with pytest.raises(Unsupported, match="sign of a vector"):
        of_each(lambda a: use(jnp.linalg.eigh(a)[1]), np.ones((1, 2, 2)))


def test_a_loop_with_pinv_and_eigh_runs_natively():
    def field(x):
        jacobian = jnp.array([[1, x[0], 0.5], [x[1], 2, x[0]]])
        values, vectors = jnp.linalg.eigh(jacobian @ jacobian.T)
        root = vectors @ jnp.diag(values**-0.5) @ vectors.T
        return -root @ jacobian @ jacobian.T @ root @ jacobian @ jnp.linalg.pinv(jacobian) @ x

    end = {"end": ac.metrics.final("x1")}
    result = ac.sweep(autonomous(field, 2), [[1.0, -2.0]], t1=2, metrics=end, engine="native")
    assert result["end"].item() == pytest.approx(np.exp(-2), rel=1e-6)
