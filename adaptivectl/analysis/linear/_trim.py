"""The state and the input at which a plant runs steadily."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._errors import InputError, numbers, unknown
from ...compiler import coupling
from ...engine import on_host
from ...loop import ClosedLoop, Local, Plant, Trim, check_shape, state_scales
from ...loop._circuit import Circuit

_ITERATIONS = 60
# Each step is tried at these shares of its length, in turn.
_SHARES = 0.5 ** np.arange(30)
# Where the first guess leads nowhere, as zero does for a square law, others of these sizes follow.
_SIZES = (0.0, 1.0, -1.0, 1e-3, 1e3, 1e-6, 1e6)
_NEGLIGIBLE = (1e-14, 0.0, 1e-9)


@on_host
def trim(
    plant: Plant | ClosedLoop,
    /,
    hold: Mapping[str, float] | None = None,
    *,
    rates: Mapping[str, float] | None = None,
    guess: Mapping[str, float] | None = None,
    t: float = 0.0,
) -> Trim:
    """An operating point: a state and an input at which the plant runs steadily.

    A state that no rate depends on, such as distance travelled, drifts if it cannot rest. Where
    there are many such points, the one found is near the guess.

    **Arguments:**

    - `plant`: a plant, or a loop whose plant is meant.
    - `hold`: the values that some states, inputs or outputs must have, by name.
    - `rates`: those of states that are to change steadily, as height does in a climb.
    - `guess`: where the search begins, by name. By default, the default start and no input.
    - `t`: the time at which everything that varies is held.

    **Returns:** a `Trim`, with `x`, `u` and `y`, for `ClosedLoop(..., trim=point)`.
    """
    plant = plant.plant if isinstance(plant, ClosedLoop) else plant
    if not isinstance(plant, Plant):
        raise InputError(f"plant is a {type(plant).__name__}. Give a Plant or a ClosedLoop.")
    check_shape("t", numbers("t", t), ())
    circuit, time = Circuit(ClosedLoop(plant)).under(), jnp.asarray(t, float)
    states, outputs = tuple(plant.state_names), tuple(plant.output_names)
    names = (*states, *plant.input_names)
    hold = _by_name("hold", hold, (*names, *outputs))
    rates = _by_name("rates", rates, states)
    first = [*np.asarray(circuit.default_start()), *np.zeros(len(plant.input_names))]
    given = dict(zip(names, first, strict=True)) | _by_name("guess", guess, names) | hold
    start = np.array([given[name] for name in names])
    held = [name for name in hold if name not in names]
    wanted = np.array([*(rates.get(name, 0.0) for name in states), *map(hold.get, held)])

    def results(z: Array, *_: Any) -> Array:
        x, u = z[: len(states)], z[len(states) :]
        measured = circuit.outputs(time, x, u)[np.array([*map(outputs.index, held)], int)]
        return jnp.concatenate([circuit.rate(time, x, u), measured])

    look = jax.jit(lambda z: Local.of(lambda z: results(z) - wanted, z))
    scales = np.pad(np.asarray(state_scales(plant)), (0, len(plant.input_names)))
    search = _Search(look, plant, time, ~np.isin(names, list(hold)), scales)
    every, labels = np.ones(wanted.size, bool), [*(f"the rate of {n}" for n in states), *held]
    read = coupling(results, jnp.asarray(start), None, None).depends[: len(states)].any(axis=0)
    needed = every.copy()
    needed[: len(states)] = read[: len(states)] | np.isin(states, list(rates))
    # At rest if it can be, and else drifting.
    for equations in (every,) if needed.all() else (every, needed):
        if (z := search.run(start, equations)) is not None:
            x, u = np.split(z, [len(states)])
            return Trim(
                x, u, circuit.outputs(time, jnp.asarray(x), jnp.asarray(u)), (*names, *outputs)
            )
    z = search.descend(start, needed)[0]
    local = search.at(z)
    unmet = np.flatnonzero(needed & ~local.is_zero(z))
    faults = [f"{labels[k]} is off by {local.value[k]:.4g}" for k in unmet]
    raise InputError(
        f"No trim of {type(plant).__name__} was found with hold={hold}: at best, "
        f"{', '.join(faults) or 'it breaks its limits'}. Hold fewer values, give `rates` for "
        "states that keep changing, or give a nearer `guess`."
    )


def _by_name(label: str, given: Any, names: Sequence[str]) -> dict[str, float]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"{label} is {given!r}. Give a dictionary from names to numbers.")
    for name, value in (given or {}).items():
        if name not in names:
            raise unknown(f"name in {label}", name, dict.fromkeys(names))
        check_shape(f"{label}[{name!r}]", numbers(f"{label}[{name!r}]", value), ())
    return {name: float(value) for name, value in (given or {}).items()}


class _Search:
    """Damped Newton steps in the `free` numbers, which do not depend on the equations' units."""

    def __init__(
        self, look: Any, plant: Plant, t: Array, free: np.ndarray, scales: np.ndarray
    ) -> None:
        self._look, self._plant, self._t, self._free, self._scales = look, plant, t, free, scales

    def at(self, z: np.ndarray) -> Local:
        return Local(*map(np.asarray, self._look(z)))

    def run(self, start: np.ndarray, equations: np.ndarray) -> np.ndarray | None:
        blank = self._free & (start == 0)
        for size in _SIZES:
            first = np.where(blank, size * np.where(self._scales > 0, self._scales, 1), start)
            # A number that no equation reads keeps its guess.
            first = np.where((self.at(first).jacobian[equations] != 0).any(axis=0), first, start)
            z, reach = self.descend(first, equations)
            for share in _NEGLIGIBLE:
                tried = np.where(self._free & (abs(z) <= share * reach), 0, z)
                x = jnp.asarray(tried[: len(self._plant.state_names)])
                allowed = np.all(np.asarray(self._plant.limits(self._t, x)) >= 0)
                if allowed and self.at(tried).is_zero(tried)[equations].all():
                    return tried
        return None

    @np.errstate(all="ignore")
    def descend(self, z: np.ndarray, equations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the steps end, and for each number a size that its rounding is a share of."""
        reach, local = abs(z), self.at(z)
        known = np.where(self._scales > 0, self._scales, abs(z)) * self._free
        for _ in range(_ITERATIONS):
            slopes = np.nan_to_num(local.jacobian[equations], posinf=0, neginf=0) * self._free
            inverse, sizes = _inverse(slopes, known)
            step = -inverse @ local.value[equations]
            reach = np.fmax(reach, sizes * abs(step / sizes).max())
            if not np.isfinite(step).all() or (z + step == z).all():
                break
            # Deuflhard's test: the next Newton step, by this one's slopes, must be the shorter.
            for share in _SHARES:
                later = self.at(z + share * step)
                following = inverse @ later.value[equations]
                if np.linalg.norm(following / sizes) < np.linalg.norm(step / sizes):
                    z, local = z + share * step, later
                    break
            else:
                break
        return z, reach


def _inverse(slopes: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A pseudo-inverse that gives the least step, and the size that each column's is measured by.

    A size that is not `known` comes from the slopes, so that no choice of units matters.
    """
    present, given = slopes != 0, known > 0
    logs = np.log(abs(slopes), where=present, out=np.zeros_like(slopes))
    across = np.log(known, where=given, out=np.zeros_like(known))
    for _ in range(_ITERATIONS):  # Curtis and Reid's scaling, to logarithms that are least
        down = -(logs + across * present).sum(1) / np.maximum(present.sum(1), 1)
        found = -(logs + down[:, None] * present).sum(0) / np.maximum(present.sum(0), 1)
        across = np.where(given, across, found)
    sizes = np.exp(across)
    rows = abs(slopes * sizes).max(axis=1)
    rows = np.where(rows > 0, rows, np.inf)
    inverse = np.linalg.pinv(slopes * sizes / rows[:, None], rtol=1e-13)
    return (sizes * present.any(axis=0))[:, None] * inverse / rows, sizes
