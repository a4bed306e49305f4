"""Keeps work off a GPU that was not asked for, whose memory JAX would take at the first array."""

import functools
from collections.abc import Callable

import jax


def on_host[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """`function`, whose arrays are made on the CPU unless it places them elsewhere."""

    @functools.wraps(function)
    def hosted(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return function(*args, **options)

    return hosted
