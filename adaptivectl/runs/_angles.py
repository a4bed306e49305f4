"""Finds the angles that a plant does not declare."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ..loop import ClosedLoop, Dynamics, Hardware, Plant, State, Trial
from ._plan import Plan
from ._survey import kept, picked_rows, typical

_PROBES = 48
_TURNS = (1, -1, 7, -100)


def with_angles_found(plan: Plan, t1: float, seen: np.ndarray, outcomes: np.ndarray) -> ClosedLoop:
    """The plan's loop, with every state declared an angle whose rates repeat when it gains 2 pi.

    The rates are the closed loop's: a pendulum under linear feedback has no such state. Nor does
    a state count on which nothing depends, such as a cart's position.

    The rates are probed around `seen`, whole states with shape (runs, times, states), from runs
    that had these `outcomes`.
    """
    plant, random = plan.loop.plant, np.random.default_rng(0)
    trial, rows = plan.trial({}, t1=t1, tolerance=None, escape=None), picked_rows(plan, _PROBES)
    states, own = len(plant.state_names), len(plan.loop.controller_state_names)
    seen = kept(seen, outcomes)
    centres = seen[tuple(random.integers(seen.shape[:2], size=(_PROBES, 2)).T)]
    # Small probes too, since a saturated law hides what it depends on.
    spread = np.logspace(-3, 0, _PROBES)[:, None] * typical(np.ptp(seen, axis=1))
    probes = centres + spread * random.normal(size=centres.shape)
    shifts = np.array([0, 1, *(2 * np.pi * np.array(_TURNS))])
    moved = probes[:, None, None] + shifts[:, None, None] * np.eye(states, states + own)
    rates = np.asarray(_rates(trial, rows, random.uniform(0, trial.t1, _PROBES), moved))
    size = np.abs(np.nan_to_num(rates[:, :2], posinf=0, neginf=0)).max(axis=(0, 1))
    same = np.isclose(rates, rates[:, :1], 1e-9, 1e-9 * size, equal_nan=True).all(axis=(0, 3))
    found = np.compress(~same[1] & same[2:].all(axis=0), plant.state_names).tolist()
    angles = tuple(dict.fromkeys((*plant.angles, *found)))
    if len(angles) == len(plant.angles):
        return plan.loop
    return eqx.tree_at(lambda loop: loop.plant, plan.loop, _declaring(plant, angles))


@eqx.filter_jit
def _rates(trial: Trial, rows: Any, times: Any, states: Any) -> Array:
    def rate(row: Array, t: Array, state: Array) -> Array:
        ideal = eqx.tree_at(lambda loop: loop.hardware, trial.bind(row).loop, Hardware())
        x, own = jnp.split(state, [len(ideal.plant.state_names)])
        dynamics = Dynamics(ideal, Dynamics.default_start(ideal))
        _, unravel = ravel_pytree(dynamics.initial_controller_state())
        return ravel_pytree(dynamics.field(t, State(x, unravel(own), None), None))[0]

    for_each = functools.partial(jax.vmap, in_axes=(None, None, 0))
    return jax.vmap(for_each(for_each(rate)))(rows, times, states)


@functools.lru_cache(maxsize=64)  # a new class would be compiled again
def _subclass(cls: type, angles: tuple[str, ...]) -> type:
    names = {"__qualname__": cls.__qualname__, "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), names | {"angles": angles})


def _declaring(plant: Plant, angles: tuple[str, ...]) -> Any:
    copy: Any = object.__new__(_subclass(type(plant), angles))
    for field in dataclasses.fields(plant):
        value = angles if field.name == "angles" else getattr(plant, field.name)
        object.__setattr__(copy, field.name, value)
    return copy
