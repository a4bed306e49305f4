"""A continuous loop as one vector field at a fixed time, and the search for its zeros."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._errors import InputError, numbers, unknown
from ..loop import ClosedLoop, Dynamics, Plant, Snapshot, check_shape, revision
from ._plan import as_starts, check_loop

_ITERATIONS = 200
_PATIENCE = 20  # iterations in which the squared residual must halve
_CHUNK = 128
_BATCH = 8  # one size, so that one compilation serves any number of starts


class Equations(eqx.Module):
    """z' = f(z), where z joins the states of the plant, the controller and the actuator."""

    loop: ClosedLoop
    t: Array
    revision: int = eqx.field(static=True)

    @classmethod
    def checked(cls, loop: ClosedLoop | Plant, t: Any) -> Self:
        loop = ClosedLoop(loop) if isinstance(loop, Plant) else loop
        check_loop(loop)
        if loop.hardware.sample_time is not None:
            raise InputError(
                f"hardware.sample_time is {loop.hardware.sample_time:g}, and only a continuous "
                "loop has a vector field to linearise or solve. Give the loop without sampling, "
                "as in dataclasses.replace(loop, hardware=None)."
            )
        check_shape("t", numbers("t", t), ())
        return cls(loop, jnp.asarray(t, float), revision(loop))

    @property
    def names(self) -> tuple[str, ...]:
        plant = self.loop.plant
        lagging = () if self.loop.hardware.lag is None else plant.input_names
        return (
            *plant.state_names,
            *self.loop.controller_state_names,
            *(f"actuator_{name}" for name in lagging),
        )

    @property
    def goal(self) -> np.ndarray:
        """The target, or else the origin with the reference in the states that it is for."""
        loop, names = self.loop, self.loop.plant.state_names
        if loop.target is not None:
            return np.asarray(loop.target)
        wanted = () if loop.reference is None else np.asarray(loop.reference(self.t))
        named = dict(zip(loop.plant.output_names, wanted, strict=False))
        return np.array([named.get(name, 0.0) for name in names])

    def evaluate(self, z: Array) -> tuple[Array, Snapshot]:
        dynamics = Dynamics(self.loop, Dynamics.default_start(self.loop), self.revision)
        unravel = ravel_pytree(dynamics.initial()[0])[1]
        rate, now = dynamics.evaluate(self.t, unravel(z), None)
        return ravel_pytree(rate)[0], now

    def states_at(self, starts: Any) -> np.ndarray:
        """z for each start. What it does not name is at its start, and actuators have settled."""
        starts, names = as_starts(self.loop, starts), self.names
        given = np.full((len(starts), len(names)), np.nan)
        for name, values in zip(starts.names, starts.rows(0, len(starts)).T, strict=True):
            if name not in names:
                raise unknown("state", name, names)
            given[:, names.index(name)] = values
        return _in_batches(_completed, self, given)


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0))
def _completed(equations: Equations, given: Array) -> Array:
    def filled(default: Array) -> Array:
        known = given[: default.size]
        return jnp.where(jnp.isnan(known), default, known)

    loop = equations.loop
    state, _ = Dynamics(loop, filled(Dynamics.default_start(loop)), equations.revision).initial()
    if state.actuator is not None:
        command = equations.evaluate(filled(ravel_pytree(state)[0]))[1].signals["command"]
        state = state._replace(actuator=loop.hardware.demand(command))
    return filled(ravel_pytree(state)[0])


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0))
def _local(equations: Equations, z: Array) -> tuple[Array, Array, Array]:
    """The rate, its Jacobian, and whether the plant is within its limits."""
    rate, now = equations.evaluate(z)
    allowed = jnp.all(jnp.asarray(equations.loop.plant.limits(now.t, now.x)) >= 0)
    return rate, jax.jacfwd(lambda z: equations.evaluate(z)[0])(z), allowed


def _in_batches(function: Any, equations: Equations, rows: np.ndarray) -> Any:
    padded = np.resize(rows, (-(-len(rows) // _BATCH), _BATCH, rows.shape[1]))
    results = [function(equations, batch) for batch in padded]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *results)


def is_at_rest(z: np.ndarray, rate: np.ndarray, jacobian: np.ndarray, digits: int = 9) -> Any:
    """Whether a change past the state's first `digits` explains each rate.

    A plain bound on the rates would depend on their units, and would take a flat tail for a zero.
    """
    reach = np.einsum("...ij,...j->...i", np.abs(jacobian), 1 + np.abs(z))
    return (np.abs(rate) <= 10.0**-digits * np.nan_to_num(reach, posinf=0)).all(axis=-1)


def rests(equations: Equations, z: np.ndarray) -> np.ndarray:
    """Whether each row of `z` is an equilibrium within the plant's limits."""
    rate, jacobian, allowed = _in_batches(_local, equations, z)
    return is_at_rest(z, rate, jacobian) & allowed


def settle(equations: Equations, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where a search for an equilibrium ends from each row of `z`, and whether it found one."""
    z, at_rest = z.copy(), np.zeros(len(z), bool)
    # The second pass takes its units anew, which a multiple root needs as its slope fades.
    for _ in range(2):
        rows = np.flatnonzero(~at_rest)
        for first in range(0, len(rows), _CHUNK):
            chunk = rows[first : first + _CHUNK]
            with np.errstate(all="ignore"):
                z[chunk] = _descend(equations, z[chunk])
                at_rest[chunk] = rests(equations, z[chunk])
    return z, at_rest


def _descend(equations: Equations, z: np.ndarray) -> np.ndarray:
    """Levenberg-Marquardt, damped by the squared residual (Yamashita and Fukushima, 2001).

    An adaptive loop's equilibria form a continuum, so its Jacobian is singular at each. This
    damping still converges fast there, and hardly moves the weights that the equations leave free.
    """
    rate, jacobian, _ = _in_batches(_local, equations, z)
    # Each equation in its own units, since a fast filter's dwarf a slow weight's.
    units = np.hypot(np.linalg.norm(jacobian, axis=2), rate)
    largest = units.max(axis=1, keepdims=True)
    units = np.where(units > 1e-14 * largest, units, largest)
    rate, jacobian = rate / units, jacobian / units[..., None]
    square = np.sum(rate**2, axis=1)
    caution, earlier = np.ones(len(z)), square.copy()
    active = np.flatnonzero(square > 0)
    for iteration in range(1, _ITERATIONS):
        if not active.size:
            break
        trial = z[active] + _step(rate[active], jacobian[active], (caution * square)[active])
        new_rate, new_jacobian, _ = _in_batches(_local, equations, trial)
        new_rate, new_jacobian = new_rate / units[active], new_jacobian / units[active, :, None]
        better = np.sum(new_rate**2, axis=1) < square[active]
        moved = active[better]
        z[moved], rate[moved] = trial[better], new_rate[better]
        jacobian[moved], square[moved] = new_jacobian[better], np.sum(rate[moved] ** 2, axis=1)
        caution[active] *= np.where(better, 0.25, 8)
        active = active[~is_at_rest(z[active], rate[active], jacobian[active], digits=14)]
        if iteration % _PATIENCE == 0:
            active, earlier = active[square[active] < earlier[active] / 2], square.copy()
    return z


def _step(rate: np.ndarray, jacobian: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """The steps that minimise |rate + jacobian step|^2 + damping |step|^2."""
    # A state that the loop cannot move, such as a weight with no learning rate, stays put.
    movable = jacobian.any(axis=2) | (rate != 0)
    slopes = np.nan_to_num(jacobian, posinf=0, neginf=0) * movable[:, None]
    size = rate.shape[1]
    brake = np.maximum(np.sqrt(damping), 1e-12)[:, None, None] * np.eye(size, size + 1)
    stacked = np.concatenate([np.dstack([slopes, -rate]), brake], axis=1)
    triangle = np.linalg.qr(stacked, mode="r")[:, :size]
    return np.linalg.solve(triangle[..., :size], triangle[..., size:])[..., 0] * movable
