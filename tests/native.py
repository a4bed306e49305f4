"""Runs a plain JAX function as native code."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adaptivectl.compiler import Kernel, Program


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
    kernel = Kernel(Program(iteration, jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)), target)
    job = kernel.job(eqx.filter(iteration, eqx.is_array), rows)
    job.work()
    return job.results()
