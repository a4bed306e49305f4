"""Ring buffers, and the reading of how results depend on arguments."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from native import on_gpus

from adaptivectl.compiler import Kernel, Program, Ring, Unsupported, coupling


class Echo(eqx.Module):
    """a[n] = 1 + n + a[n - lag] / 2 for a row of (lag, steps), and twice that beside it."""

    length: int = eqx.field(static=True)
    scale: float = eqx.field(static=True, default=1.0)

    def start(self, row):
        return 0 * row[0], jnp.zeros_like(row), Ring.of(row, self.length)

    def step(self, row, state):
        n, _, ring = state
        earlier = jnp.where(n >= row[0], ring.read(n - row[0]), 0)
        value = (1 + n) * jnp.array([1, 2], row.dtype) + earlier / 2
        written = ring.write(n, value)
        cells = jnp.where(n < row[1], written.cells, ring.cells)
        return n + 1, written.read(n), Ring(cells if self.scale == 1 else self.scale * cells)

    def done(self, row, state):
        return state[0] >= row[1]

    def result(self, row, state):
        return state[1]


def echo(lag, steps):
    return sum(
        (1 + n) / 2**k for k, n in enumerate(range(int(steps) - 1, -1, -int(lag)))
    ) * np.array([1, 2])


def rows_of(dtype):
    random = np.random.default_rng(0)
    return np.c_[random.integers(1, 33, 150), random.integers(1, 200, 150)].astype(dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_each_row_keeps_its_own_ring_as_lanes_refill_and_move(dtype):
    rows = rows_of(dtype)
    job = Kernel(Program(Echo(32), jax.ShapeDtypeStruct((2,), dtype))).job(None, rows)
    job.work()
    np.testing.assert_allclose(job.results(), [echo(*row) for row in rows], rtol=1e-6)


def test_a_gpu_thread_keeps_its_own_ring(gpu):
    rows = rows_of(np.float64)
    np.testing.assert_allclose(on_gpus(Echo(32), rows), [echo(*row) for row in rows])


def test_a_long_ring_takes_no_more_operations_than_a_short_one():
    programs = (Program(Echo(n), jax.ShapeDtypeStruct((2,), float)) for n in (4, 4096))
    short, long = (len(program.done_next.graph.nodes) for program in programs)
    assert long <= short + 2


def test_arithmetic_on_a_whole_ring_is_left_to_xla():
    with pytest.raises(Unsupported, match="ring buffer"):
        Program(Echo(4, scale=0.5), jax.ShapeDtypeStruct((2,), float))


def test_coupling_tells_constant_slopes_from_the_rest():
    def function(v, t, gain):
        unknown = jnp.linalg.eigvalsh(jnp.diag(v[1:]))[0]
        results = gain * v[0] - v[1] / gain, t * v[0], jnp.clip(v[1], -1, 1), jnp.sign(v[2] - t) > 0
        return jnp.array([*results, v[0] + unknown, 0 * v[2]], float)

    found = coupling(function, jnp.ones(3), jnp.ones(()), jnp.ones(()))
    assert np.argwhere(found.steady).tolist() == [[0, 0], [0, 1], [4, 0]]
    assert np.argwhere(found.switched).tolist() == [[2, 1]]
    assert np.argwhere(found.curved).tolist() == [[1, 0], [4, 1], [4, 2]]
    assert np.argwhere(found.depends & ~found.sloped).tolist() == [[3, 2]]
