"""Runs a plain JAX function as native code."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adaptivectl.compiler import GpuJob, GpuKernel, Kernel, Program, gpus


class Once(eqx.Module):
    """An iteration of one step, which applies `function` to the row."""

    function: Callable
    shared: tuple = ()

    def start(self, row):
        shapes = jax.eval_shape(self.function, row, *self.shared)
        return row, jax.tree.map(jnp.zeros_like, shapes), False

    def step(self, row, state):
        return state[0], self.function(state[0], *self.shared), True

    def done(self, row, state):
        return state[2]

    def result(self, row, state):
        return state[1]


def flushed(x):
    """XLA and native code take a subnormal number for zero, and NumPy does not."""
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def natively(function, rows, *shared, target=None):
    iteration = Once(function, shared)
    row = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
    kernel = Kernel(Program(iteration, row, for_processor=True), target)
    job = kernel.job(eqx.filter(iteration, eqx.is_array), rows)
    job.work()
    return job.results()


def on_gpus(iteration, rows):
    kernel = GpuKernel(Program(iteration, jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)), gpus())
    job = GpuJob(kernel, eqx.filter(iteration, eqx.is_array), len(rows), lambda a, b: rows[a:b])
    for future in job.futures:
        future.result()
    return job.results()


def whole_range(seed, dtype=np.float64):
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    any_bits = np.frombuffer(random.bytes(20_000 * limits.bits // 8), dtype)
    scaled = random.uniform(-1, 1, 60_000) * 10 ** random.uniform(-3, 3, 60_000)
    near_one = random.choice([-1, 1], 2000) * (1 + random.normal(size=2000) * 1e-6)
    quarter_turns = np.floor(10 ** random.uniform(0, 12, 4000)) * (np.pi / 2)
    top, least = np.log(limits.max), limits.tiny
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -3, 0.5, 1.3 * least]
    edges += [top - 0.1, top + 0.5, np.log(least) + 0.4]
    return flushed(np.concatenate([any_bits, scaled, near_one, quarter_turns, edges], dtype=dtype))


def rounded(function, *args):
    with np.errstate(all="ignore"):
        return function(*(x.astype(np.float64) for x in args)).astype(args[0].dtype)


def assert_within_ulps(actual, expected, ulps):
    expected = flushed(expected)
    finite = np.isfinite(expected) & (expected != 0)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]))
    error = np.abs(actual[finite] - expected[finite]) / np.spacing(np.abs(expected[finite]))
    assert (error <= np.broadcast_to(ulps, finite.shape)[finite]).all(), error.max()
