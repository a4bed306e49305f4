"""An operating point, and how a law is made to hold it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from .._errors import unknown
from ..compiler import coupling
from ..engine import frozen
from ._part import Part, Real, check_shape
from ._processor import Processor

_MOST_STATES_SOLVED = 24
_BALANCING_SWEEPS = 3


class Trim(Part):
    """An operating point of a plant, as `trim` finds it. `point[name]` gives any one number.

    **Attributes:** `x`, the state; `u`, the input; `y`, the outputs; `names`, those of all three,
    in that order.
    """

    x: Real
    u: Real
    y: Real
    names: tuple[str, ...]

    def __check_init__(self) -> None:
        check_shape(
            "Trim's names", np.array(self.names), (self.x.size + self.u.size + self.y.size,)
        )

    def _named(self) -> dict[str, Any]:
        values = np.concatenate([self.x, self.u, self.y]).tolist()
        return dict(zip(self.names, values, strict=True))

    def __getitem__(self, name: str) -> float:
        if name not in self.names:
            raise unknown("state, input or output", name, self._named())
        return float(self._named()[name])

    def to_dataset(self) -> Any:
        """The point as an `xarray.Dataset`."""
        import xarray as xr  # here, as it is slow to load

        named = self._named()
        values = {"value": ("name", list(named.values()))}
        return xr.Dataset(values, {"name": list(named)}, {"kind": "trim"})

    def __repr__(self) -> str:
        return f"Trim({', '.join(f'{k}={v:.6g}' for k, v in self._named().items())})"


def holding(processor: Processor, outputs: Array, command: Array) -> tuple[PyTree, Array]:
    """The shift of the law's start, and the offset, that make it rest and give `command`.

    Integrators take up the command, filters come to rest, and the offset is what is left. A state
    that the command is not linear in, such as an adaptive gain, stays where the law starts it.
    """
    law, t = processor.controller, jnp.zeros_like(outputs, shape=())
    first = processor.initial_state(t, outputs)
    if law is None:
        return None, command
    state, unravel = ravel_pytree(law.holding(first, command))
    state = state.astype(t.dtype)

    def residual(state: Array, point: Any, parts: Any) -> Array:
        (t, outputs), own = point, processor._replace(controller=parts[0], reference=parts[1])
        due = [0] * len(own.tasks(t, outputs, unravel(state)))
        used = own.after_tasks(t, outputs, unravel(state), due)[0]
        action = own.act(t, outputs, used)
        drift = ravel_pytree(action.rate)[0] + (ravel_pytree(used)[0] - state)
        return jnp.concatenate([drift, action.u - parts[2]])

    given = (t, outputs), (law, processor.reference, command)
    if state.size:
        found = coupling(residual, state, *given)
        state = _solved(lambda z: residual(z, *given), state, found)
    shift = jax.tree.map(jnp.subtract, unravel(state), first)
    return shift, -residual(state, *given)[state.size :]


def _solved(residual: Any, state: Array, found: Any) -> Array:
    """Gauss-Newton steps, in which coming to rest outweighs giving the command."""
    size = state.size
    free = np.flatnonzero(found.sloped.any(axis=0) & ~found.curved[size:].any(axis=0))
    if not 0 < free.size <= _MOST_STATES_SOLVED:
        return state
    rows = np.concatenate([free, np.arange(size, len(found.sloped))])
    slopes = frozen(jax.jacfwd(lambda part: residual(state.at[free].set(part))[rows])(state[free]))
    slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)

    def inverse_root(sizes: Array) -> Array:
        return 1 / jnp.sqrt(jnp.where(sizes > 0, sizes, 1))

    # Ruiz's scaling, so that no choice of units hides an equation or a state.
    across, down = jnp.ones_like(slopes[0]), jnp.ones_like(slopes[:, 0])
    for _ in range(_BALANCING_SWEEPS):
        sizes = abs(down[:, None] * slopes * across)
        down, across = down * inverse_root(sizes.max(1)), across * inverse_root(sizes.max(0))
    down = down * inverse_root(abs(down[:, None] * slopes * across).max(1)) ** 2
    eps = float(jnp.finfo(state.dtype).eps)
    for command_weight in (eps**0.2, 0.0):
        weights = down * np.where(rows < size, 1, command_weight).astype(state.dtype)
        scaled = weights[:, None] * slopes * across
        normal = scaled.T @ scaled + eps**0.8 * jnp.eye(free.size, dtype=state.dtype)
        gain = across[:, None] * jnp.linalg.solve(normal, scaled.T * weights)
        for _ in range(2):
            state = state.at[free].add(-gain @ residual(state)[rows])
    return state
