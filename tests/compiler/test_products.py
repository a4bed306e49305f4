"""Products with a large shared matrix, which native code loops over, against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from native import Once, natively

import adaptivectl  # noqa: F401  (float64)
from adaptivectl.compiler import Program, sparse, subroutine


def drawn(seed, dtype=np.float64):
    random = np.random.default_rng(seed)
    height, width = random.integers(16, 50, 2)
    shapes = (random.integers(1, 70), width), (height, width)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def twice_in_a_routine(x, matrix):
    layer = subroutine(lambda v: jnp.tanh(matrix @ v) @ matrix)
    return layer(layer(x) / 10)


def with_a_sparse_derivative(x, matrix):
    seed = sparse(jnp.eye(x.size, dtype=x.dtype)[3])
    return jnp.concatenate(jax.jvp(lambda v: matrix @ jnp.sin(v), (x,), (seed,)))


USES = {
    "plain": lambda x, matrix: matrix @ x,
    "repeats and constants": lambda x, matrix: matrix @ x.at[:3].set(x[4]).at[5].set(2),
    "columns": lambda x, matrix: matrix @ jnp.stack([x, x**2], 1),
    "from the left": lambda x, matrix: jnp.stack([x, -x]) @ matrix.T,
    "batched": lambda x, m: jnp.einsum("bij,bj->bi", jnp.stack([m, 2 * m]), jnp.stack([x, x**2])),
    "in a branch": lambda x, m: jax.lax.cond(x[0] > 0, lambda: m @ x, lambda: m[:, 0]),
    "pulled back": lambda x, matrix: jax.grad(lambda v: jnp.tanh(matrix @ v).sum())(x),
    "in a routine": twice_in_a_routine,
    "sparse": with_a_sparse_derivative,
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(USES)))
def test_a_product_is_a_loop_and_gives_xlas_answer(seed, name):
    dtype = (np.float64, np.float32)[seed % 2]
    (rows, matrix), use = drawn(seed, dtype), USES[name]
    expected = jax.vmap(use, (0, None))(rows, matrix)
    np.testing.assert_allclose(
        natively(use, rows, matrix), expected, atol=2e3 * np.finfo(dtype).eps
    )
    row = jax.ShapeDtypeStruct(rows.shape[1:], dtype)
    assert Program(Once(use, (matrix,)), row, for_processor=True).done_next.graph.products


def test_a_narrow_product_in_wide_cells_keeps_nan_and_infinity():
    rows, matrix = drawn(20)
    rows, matrix = np.tile(rows[:1], (3, 1)), matrix.astype(np.float32)
    rows[0, 0], rows[1, 1], matrix[0, 1] = np.nan, np.inf, 0

    def use(x):
        return matrix @ x.astype(np.float32)

    np.testing.assert_allclose(natively(use, rows), jax.vmap(use)(rows), atol=1e-5)
