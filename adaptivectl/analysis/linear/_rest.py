"""A continuous loop as one vector field at a fixed time."""

import functools
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ..._errors import InputError, numbers, unknown
from ...loop import ClosedLoop, Dynamics, Local, Plant, Snapshot, check_shape, in_batches, revision
from ...runs._plan import as_starts, check_loop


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

    @property
    def centre(self) -> np.ndarray:
        """z at the goal."""
        return self.states_at(self.goal[None])[0]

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
        return in_batches(functools.partial(_completed, self), given)

    def look(self, z: np.ndarray) -> Local:
        """The rate and its Jacobian at each row of `z`."""
        return in_batches(functools.partial(_local, self), z)[0]

    def rests(self, z: np.ndarray) -> np.ndarray:
        """Whether each row of `z` is an equilibrium within the plant's limits."""
        local, allowed = in_batches(functools.partial(_local, self), z)
        return local.is_zero(z).all(axis=1) & allowed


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
def _local(equations: Equations, z: Array) -> tuple[Local, Array]:
    plant = equations.loop.plant
    allowed = jnp.all(jnp.asarray(plant.limits(equations.t, z[: len(plant.state_names)])) >= 0)
    return Local.of(lambda z: equations.evaluate(z)[0], z), allowed
