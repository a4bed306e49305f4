"""What `compiler.Lockstep` does, in XLA. Shared matrices multiply all lanes at once."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


class XlaLockstep:
    """An iteration on `lanes` rows side by side. A state holds the rows, and how many are real."""

    AXIS = "lanes"

    def __init__(
        self, iteration: Any, lanes: int, precision: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        numbers, self._rest = eqx.partition(iteration, eqx.is_array)
        self._tree, self.lanes, self._precision = jax.tree.structure(numbers), lanes, precision
        self._device = jax.local_devices(backend="cpu")[0]
        self._compiled: dict[Any, Any] = {}
        self._compiling = threading.Lock()
        with precision():
            entry = jax.tree.leaves(eqx.filter_eval_shape(iteration.no_entry))
        self.entry_bytes = lanes * sum(leaf.size * leaf.dtype.itemsize for leaf in entry)

    def shared_cells(self, arrays: list[np.ndarray]) -> Any:
        with self._precision():
            return jax.device_put(arrays, self._device)

    def _mapped(self, arrays: Any, name: str) -> Callable[..., Any]:
        iteration = eqx.combine(jax.tree.unflatten(self._tree, arrays), self._rest)
        return jax.vmap(getattr(iteration, name), axis_name=self.AXIS)

    def _call(self, function: Callable[..., Any], *args: Any, fixed: tuple[Any, ...] = ()) -> Any:
        key = function, fixed
        with self._precision(), jax.default_device(self._device):
            with self._compiling:
                if key not in self._compiled:
                    lowered = jax.jit(functools.partial(function, self, *fixed)).lower(*args)
                    self._compiled[key] = lowered.compile({"xla_cpu_prefer_vector_width": 512})
            return jax.block_until_ready(self._compiled[key](*args))

    def _open(self, arrays: Any, rows: Array) -> Any:
        return self._mapped(arrays, "start")(rows)

    def _record(self, most: int, arrays: Any, rows: Array, state: Any) -> Any:
        def done(state: Any) -> Array:
            return self._mapped(arrays, "done")(rows, state).all()  # type: ignore[no-any-return]

        def step(carry: Any) -> Any:
            state, (entries, length) = carry
            state = self._mapped(arrays, "step")(rows, state)
            entries = jax.tree.map(lambda all, one: all.at[length].set(one), entries, state[0])
            return state, (entries, length + 1)

        entries = jax.tree.map(lambda v: jnp.zeros((most, *v.shape), v.dtype), state[0])
        state, tape = jax.lax.while_loop(
            lambda carry: (carry[1][1] < most) & ~done(carry[0]), step, (state, (entries, 0))
        )
        return state, tape, done(state)

    def _replay(self, arrays: Any, rows: Array, state: Any, tape: Any) -> Any:
        entries, length = tape

        def step(turn: Array, rest: Any) -> Any:
            entry = jax.tree.map(lambda v: v[length - 1 - turn], entries)
            return self._mapped(arrays, "step")(rows, (entry, rest))[1]

        return state[0], jax.lax.fori_loop(0, length, step, state[1])

    def _close(self, arrays: Any, rows: Array, state: Any) -> Any:
        return self._mapped(arrays, "result")(rows, state)[1]

    def open(self, shared: Any, rows: np.ndarray) -> Any:
        padded = np.resize(rows, (self.lanes, rows.shape[1]))
        return len(rows), padded, self._call(XlaLockstep._open, shared, padded)

    def record(self, shared: Any, state: Any, most: int) -> tuple[Any, Any, bool]:
        later, tape, done = self._call(XlaLockstep._record, shared, *state[1:], fixed=(most,))
        return (*state[:2], later), tape, bool(done)

    def replay(self, shared: Any, state: Any, tape: Any) -> Any:
        return *state[:2], self._call(XlaLockstep._replay, shared, *state[1:], tape)

    def close(self, shared: Any, state: Any) -> PyTree:
        results = self._call(XlaLockstep._close, shared, *state[1:])
        return jax.tree.map(lambda values: np.asarray(values)[: state[0]], results)
