"""A continuous loop's linear model about one point, by autodiff."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._errors import InputError, numbers
from ..loop import ClosedLoop, Dynamics, Plant, Real, Waveform, check_shape
from ..loop.waveforms import Constant
from ._rest import Equations, is_at_rest, settle
from ._simulate import Run
from ._starts import Points

_REFERENCE_DERIVATIVES = 4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Linearisation:
    """z' = A z + B v and y = C z + D v, for small changes about a point.

    **Attributes:**

    - `A`, `B`, `C`, `D`: NumPy matrices. `states`, `inputs` and `outputs` name z, v and y. The
      states are the plant's, then the controller's, then those of any lagging actuator.
    - `point`: the value of each state, by name. `x`, `controller_state` and `u` are the plant's
      state, the controller's and the input there, and `t` is the time.
    - `is_equilibrium`: whether the loop rests at the point.
    """

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    point: dict[str, float]
    x: np.ndarray
    controller_state: PyTree
    u: np.ndarray
    t: float
    is_equilibrium: bool

    @property
    def states(self) -> tuple[str, ...]:
        return tuple(self.point)

    @property
    def poles(self) -> np.ndarray:
        """The eigenvalues of `A`, from left to right."""
        return np.sort_complex(np.linalg.eigvals(self.A))

    @property
    def stability(self) -> Literal["stable", "unstable", "marginal"]:
        """The side of the rightmost pole. "marginal" is on the axis, where `A` cannot decide."""
        growth = self.poles[-1].real
        if abs(growth) <= self._rounding:
            return "marginal"
        return "stable" if growth < 0 else "unstable"

    @property
    def is_isolated(self) -> bool:
        """Whether no pole is zero, which rules out other equilibria arbitrarily near."""
        return bool((np.abs(self.poles) > self._rounding).all())

    @property
    def _rounding(self) -> float:
        return 1e-8 + 1e-13 * float(np.abs(self.poles).max())

    def __repr__(self) -> str:
        place = np.array2string(self.x, precision=6, suppress_small=True, separator=", ")
        kind = self.stability if self.is_equilibrium else "not an equilibrium"
        sizes = f"{len(self.point)} states, {len(self.inputs)} inputs, {len(self.outputs)} outputs"
        return f"Linearisation at x = {place}: {kind}; {sizes}"


class _Taylor(Waveform):
    """The polynomial whose value and derivatives at `time` are the rows of `derivatives`."""

    derivatives: Real
    time: Real

    def at(self, t: Array) -> Array:
        terms = enumerate(self.derivatives)
        return sum(row * (t - self.time) ** k / math.factorial(k) for k, row in terms)  # type: ignore[return-value]


@eqx.filter_jit
def _jacobians(equations: Equations, z: Any, broken: bool) -> Any:
    loop, t = equations.loop, equations.t
    rate, here = equations.evaluate(z)

    def response(z: Array, push: Array, nudge: Array) -> tuple[Array, Array]:
        if broken:  # cancel the change in the law's own input
            push = push - (equations.evaluate(z)[1].u - here.u)
        pushed = Constant(push) if loop.disturbance is None else loop.disturbance + Constant(push)
        changes: dict[str, Any] = {"disturbance": pushed}
        if loop.reference is not None:
            changes["reference"] = loop.reference + _Taylor(nudge, t)
        changed = dataclasses.replace(loop, **changes)
        rate, now = dataclasses.replace(equations, loop=changed).evaluate(z)
        if broken:
            return rate, -now.u
        return rate, now.outputs if loop.controller is None else jnp.append(now.outputs, now.u)

    references = 0 if loop.reference is None else loop.reference(t).size
    nudge = jnp.zeros((1 + _REFERENCE_DERIVATIVES, references))
    return jax.jacfwd(response, (0, 1, 2))(z, jnp.zeros_like(here.u), nudge), rate, here


def linearised(equations: Equations, z: np.ndarray, *, broken: bool = False) -> Linearisation:
    """The linear model about the whole state `z`."""
    loop, plant = equations.loop, equations.loop.plant
    matrices, rate, here = jax.device_get(_jacobians(equations, z, broken))
    (a, b, b_reference), (c, d, d_reference) = matrices
    inputs = outputs = tuple(plant.input_names)
    if not broken:
        outputs = (*plant.output_names, *(() if loop.controller is None else inputs))
        for order in range(1 + _REFERENCE_DERIVATIVES):
            to_rate, to_output = b_reference[:, order], d_reference[:, order]
            if order == 0 or to_rate.any() or to_output.any():
                b, d = np.hstack([b, to_rate]), np.hstack([d, to_output])
                suffix = f"_d{order}" if order else ""
                inputs += tuple(f"reference{k + 1}{suffix}" for k in range(to_rate.shape[1]))
    if not all(np.isfinite(matrix).all() for matrix in (a, b, c, d, rate)):
        raise InputError(
            f"The loop has no finite derivative at x = {here.x.tolist()}. Give another point, or "
            "smooth any norm, root or division that is singular there."
        )
    point = dict(zip(equations.names, z.tolist(), strict=True))
    place = point, here.x, here.controller_state, here.u, float(equations.t)
    return Linearisation(a, b, c, d, inputs, outputs, *place, bool(is_at_rest(z, rate, a)))


def _whole_state(equations: Equations, x: Any) -> np.ndarray:
    names = equations.loop.plant.state_names
    if x is None:
        found, at_rest = settle(equations, equations.states_at(equations.goal[None]))
        if not at_rest[0]:
            raise InputError(
                f"No equilibrium was found from x = {equations.goal.tolist()}. Give the point to "
                "linearise about as x, or search more widely with `equilibria`."
            )
        return found[0]
    if not isinstance(x, Mapping):
        vector = np.atleast_1d(numbers("x", x))
        check_shape("x", vector, (len(names),), why=f"one number for each of {tuple(names)}")
        x = dict(zip(names, vector, strict=True))
    for name, value in x.items():
        check_shape(f"x[{name!r}]", numbers(f"x[{name!r}]", value), ())
    default = dict(zip(names, np.asarray(Dynamics.default_start(equations.loop)), strict=True))
    return equations.states_at(Points({**default, **x}))[0]


def _end_of(run: Run, loop: ClosedLoop) -> dict[str, Any]:
    parts = [run.x, *jax.tree.leaves(run.controller_state)]
    values = np.concatenate([np.ravel(part[-1]) for part in parts])
    if not np.isfinite(values).all():
        raise InputError(f"x is a run that ended early, at t = {run.end_time:g}. Give a whole run.")
    names = (*loop.plant.state_names, *loop.controller_state_names)
    check_shape("The state of the run", values, (len(names),), why="that of this loop")
    return dict(zip(names, values, strict=True))


def linearise(
    loop: ClosedLoop | Plant, x: Any = None, *, t: float | None = None, broken: bool = False
) -> Linearisation:
    """The linear model of a continuous loop, or of a plant alone, about one point.

    Its inputs are a signal added to each of the plant's inputs, then the reference, if there is
    one ("reference1", ...), then any derivatives of it that the law uses ("reference1_d1", ...).
    Its outputs are the plant's outputs and, under a controller, the plant's inputs.

    **Arguments:**

    - `loop`: a closed loop, or a plant with its input at zero.
    - `x`: the plant's state; or a dictionary of states by name, as `Linearisation.point` is; or
      a `Run`, for its last sample. States that are not given are at their start. By default,
      the equilibrium that is found from the target or the reference.
    - `t`: the time at which everything that varies is held. By default 0, or the end of a `Run`.
    - `broken`: cut the loop at the plant's input, and give the loop transfer function L for
      margins. Its sign is that of negative feedback: the closed loop's poles make I + L singular.
    """
    if t is None:
        t = float(x.t[-1]) if isinstance(x, Run) else 0.0
    equations = Equations.checked(loop, t)
    if broken and equations.loop.controller is None:
        raise InputError("broken is set, but there is no loop to break. Give a controller.")
    if isinstance(x, Run):
        x = _end_of(x, equations.loop)
    return linearised(equations, _whole_state(equations, x), broken=bool(broken))
