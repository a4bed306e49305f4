"""The linear loops of many sets of parameters at once, each about its own equilibrium."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...loop import ClosedLoop, Column, Snapshot, beside, in_batches
from ...loop._parameters import replaced
from ._responses import apart, by_sample, layout, times, with_signals
from ._rest import Equations
from ._search import settle
from ._sizes import lengths, typical_sizes
from ._timing import Halves, Model

# The size of a parameter to the search for rest: no share of this can be mistaken for one's value.
_UNSIZED = 1e-100


class _Varying(Equations):
    """Equations whose z ends with a row of parameters, as states that nothing moves."""

    columns: tuple[Column, ...] = eqx.field(static=True)
    origin: np.ndarray

    @property
    def centre(self) -> np.ndarray:
        return np.pad(self.origin, (0, sum(column.size for column in self.columns)))

    def bound(self, z: Array) -> tuple[Equations, Array]:
        loop, ends = self.loop, np.cumsum([self.origin.size, *(c.size for c in self.columns)])
        own, *values, _ = jnp.split(z, ends)
        for column, value in zip(self.columns, values, strict=True):
            loop = replaced(loop, column.name, jax.lax.stop_gradient(value).reshape(column.shape))
        return Equations(loop, self.t, self.revision), own

    def evaluate(self, z: Array) -> tuple[Array, Snapshot]:
        equations, own = self.bound(z)
        rate, now = equations.evaluate(own)
        return jnp.pad(rate, (0, z.size - own.size)), now


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, None, 0))
def _slopes(varying: _Varying, phases: Array, z: Array) -> tuple[Array, Array]:
    equations, own = varying.bound(z)
    function = functools.partial(apart, equations, phases)
    return jax.jacfwd(function)(with_signals(equations, own)), times(equations)


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0))
def _first_guess(varying: _Varying, z: Array) -> Array:
    """The plant at the goal, and the law at the start that these parameters give it."""
    equations, own = varying.bound(z)
    plant = jnp.arange(own.size) < len(equations.loop.plant.state_names)
    return z.at[: own.size].set(equations.completed(jnp.where(plant, own, jnp.nan)))


class Family:
    """`loop` with other values for the parameters in `columns`, and all else held at time `t`."""

    def __init__(self, loop: ClosedLoop, columns: Sequence[Column], t: float) -> None:
        equations = Equations.checked(loop, t, any_timing=True)
        fields = equations.loop, equations.t, equations.revision
        self._varying = _Varying(*fields, tuple(columns), equations.centre)
        self._sizes = typical_sizes(equations, lengths(equations))
        self._schedule, self._layout = equations.schedule(), layout(equations)

    def broken(self, rows: np.ndarray) -> list[Model | None]:
        """L for each row of parameters. None where no equilibrium or no derivative is found."""
        varying, size = self._varying, self._sizes.size
        z = np.hstack([np.tile(varying.origin, (len(rows), 1)), rows])
        z = in_batches(functools.partial(_first_guess, varying), z)
        sizes = np.pad(self._sizes, (0, rows.shape[1]), constant_values=_UNSIZED)
        at_rest = varying.rests(z)
        z[~at_rest], at_rest[~at_rest] = settle(varying, z[~at_rest], sizes)
        slopes, timing = self._slopes(z)
        if (singular := ~np.isfinite(slopes).all(axis=(1, 2, 3)) & at_rest).any():
            z[:, :size] = beside(z[:, :size])
            slopes[singular] = self._slopes(z[singular])[0]
        usable = at_rest & np.isfinite(slopes).all(axis=(1, 2, 3))
        return [
            Halves(own, *self._layout, *when).broken() if found else None
            for own, when, found in zip(slopes, timing.tolist(), usable, strict=True)
        ]

    def _slopes(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def at(phases: np.ndarray) -> Any:
            return in_batches(functools.partial(_slopes, self._varying, phases), z)

        slopes, timing = zip(*by_sample(self._schedule, at), strict=True)
        return np.stack(slopes, axis=1), timing[0]
