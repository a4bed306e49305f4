"""A continuous loop's linear model about one point, by autodiff."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._errors import InputError, numbers
from ...loop import (
    ROUNDING,
    ClosedLoop,
    Dynamics,
    Local,
    Plant,
    Real,
    Slope,
    Snapshot,
    Waveform,
    check_shape,
    in_batches,
)
from ...loop.waveforms import Constant
from ...runs._simulate import Run
from ...runs._starts import Points
from ._rest import Equations
from ._search import only_rounds_to_rest, settle
from ._sizes import lengths, typical_sizes

_REFERENCE_DERIVATIVES = 4
# The share of its largest size to which a state is known at the end of a run.
_RUN_ACCURACY = 1e-6


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Linearisation:
    """z' = A z + B v and y = C z + D v, for small changes about a point.

    **Attributes:**

    - `A`, `B`, `C`, `D`: NumPy matrices. `states`, `inputs` and `outputs` name z, v and y. The
      states are the plant's, then the controller's, then those of any lagging actuator.
    - `point`: the value of each state, by name. `x`, `controller_state` and `u` are the plant's
      state, the controller's and the input there, and `t` is the time.
    - `is_equilibrium`: whether the loop rests at the point.
    - `is_smooth`: whether its rates have a derivative there. At a kink or a jump, the matrices
      hold the mean of the slopes around the point.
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
    is_smooth: bool = True
    _spread: Any = 0.0

    @property
    def states(self) -> tuple[str, ...]:
        return tuple(self.point)

    @property
    def poles(self) -> np.ndarray:
        """The eigenvalues of `A`, from left to right."""
        return np.sort_complex(_eigenvalues(self.A))

    @property
    def stability(self) -> Literal["stable", "unstable", "marginal", "undetermined"]:
        """The side of the rightmost pole. "marginal" is on the axis, where `A` cannot decide, and
        "undetermined" is at a kink or a jump, where it does not describe the loop.
        """
        if not self.is_smooth:
            return "undetermined"
        poles = self._possible_poles
        growth = np.where(abs(poles.real) > ROUNDING * abs(poles), poles.real, 0).max(axis=1)
        if not _is_clear_of_zero(growth):
            return "marginal"
        return "stable" if growth[0] < 0 else "unstable"

    @property
    def is_isolated(self) -> bool:
        """Whether no pole is zero, which rules out other equilibria arbitrarily near."""
        return _is_clear_of_zero(np.abs(self._possible_poles).min(axis=1))

    @functools.cached_property
    def _possible_poles(self) -> np.ndarray:
        """The poles of `A`, then those of matrices that rounding or the point's error allow.

        Each entry is changed by its own error, so the outcome does not depend on the units.
        """
        noise = np.random.default_rng(0).uniform(-2, 2, (4, *self.A.shape))
        changes = noise * (self._spread + ROUNDING / 10 * np.abs(self.A))
        return _eigenvalues(self.A + np.concatenate([0 * changes[:1], changes, -changes]))

    def __repr__(self) -> str:
        place = np.array2string(self.x, separator=", ", formatter={"float": "{:.6g}".format})
        kind = self.stability if self.is_equilibrium else "not an equilibrium"
        sizes = f"{len(self.point)} states, {len(self.inputs)} inputs, {len(self.outputs)} outputs"
        return f"Linearisation at x = {place}: {kind}; {sizes}"


def _eigenvalues(matrices: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrices).all():
        return np.full(matrices.shape[:-1], np.nan, complex)
    return np.linalg.eigvals(matrices)


def _is_clear_of_zero(values: np.ndarray) -> bool:
    """Whether the first is much farther from zero than from the others."""
    return bool(abs(values[0]) > 2 * np.abs(values - values[0]).max())


class _Taylor(Waveform):
    """The polynomial whose value and derivatives at `time` are the rows of `derivatives`."""

    derivatives: Real
    time: Real

    def at(self, t: Array) -> Array:
        terms = enumerate(self.derivatives)
        return sum(row * (t - self.time) ** k / math.factorial(k) for k, row in terms)  # type: ignore[return-value]


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, None, None, 0))
def _local(equations: Equations, broken: bool, size: int, point: Array) -> tuple[Local, Snapshot]:
    """The rates and the outputs, of the state, a push on each input and the reference's terms."""
    loop, t = equations.loop, equations.t
    here = equations.evaluate(point[:size])[1]

    def response(point: Array) -> Array:
        z, push, nudge = jnp.split(point, [size, size + here.u.size])
        if broken:  # cancel the change in the law's own input
            push = push - (equations.evaluate(z)[1].u - here.u)
        pushed = Constant(push) if loop.disturbance is None else loop.disturbance + Constant(push)
        changes: dict[str, Any] = {"disturbance": pushed}
        if loop.reference is not None:
            terms = nudge.reshape(1 + _REFERENCE_DERIVATIVES, -1)
            changes["reference"] = loop.reference + _Taylor(terms, t)
        changed = dataclasses.replace(loop, **changes)
        rate, now = dataclasses.replace(equations, loop=changed).evaluate(z)
        if broken:
            return jnp.append(rate, -now.u)
        return jnp.concatenate([rate, now.outputs, *([] if loop.controller is None else [now.u])])

    return Local.of(response, point), here


def _doubt(z: np.ndarray, rate: np.ndarray, a: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """How far an equilibrium may be from `z`, with room for a multiple root."""
    try:
        distance = np.abs(np.linalg.inv(a)) @ (np.abs(rate) + ROUNDING * terms)
    except np.linalg.LinAlgError:
        return np.zeros_like(z)
    return np.asarray(np.fmin(4 * distance, 1e-3 * np.abs(z) * np.isfinite(distance)))


def linearised(
    equations: Equations, z: np.ndarray, *, broken: bool = False, doubt: Any = 0.0
) -> tuple[Linearisation, np.ndarray]:
    """The linear model about the whole state `z`, and the `doubt` that there is in that state."""
    loop, plant, size = equations.loop, equations.loop.plant, z.size
    references = 0 if loop.reference is None else loop.reference(equations.t).size
    extra = len(plant.input_names) + (1 + _REFERENCE_DERIVATIVES) * references
    look = functools.partial(in_batches, functools.partial(_local, equations, broken, size))
    point, is_state = np.pad(z, (0, extra)), np.arange(size + extra) < size
    (value, exact, terms), here = jax.tree.map(lambda part: part[0], look(point[None]))
    own = Local(value[:size], exact[:size, :size], terms[:size])
    rests = bool(own.is_zero(z, doubt).all())
    with np.errstate(all="ignore"):
        doubt = doubt + (_doubt(z, *own) if rests and not broken else np.zeros(size))
    slope = Slope.at(lambda rows: look(rows)[0], point, is_state, np.pad(doubt, (0, extra)))
    blocks = (
        np.hsplit(rows, [size, size + here.u.size]) for rows in np.vsplit(slope.matrix, [size])
    )
    (a, b, b_reference), (c, d, d_reference) = blocks
    b_reference, d_reference = (
        block.reshape(len(block), 1 + _REFERENCE_DERIVATIVES, references)
        for block in (b_reference, d_reference)
    )
    inputs = outputs = tuple(plant.input_names)
    if not broken:
        outputs = (*plant.output_names, *(() if loop.controller is None else inputs))
        for order in range(1 + _REFERENCE_DERIVATIVES):
            to_rate, to_output = b_reference[:, order], d_reference[:, order]
            if order == 0 or to_rate.any() or to_output.any():
                b, d = np.hstack([b, to_rate]), np.hstack([d, to_output])
                suffix = f"_d{order}" if order else ""
                inputs += tuple(f"reference{k + 1}{suffix}" for k in range(to_rate.shape[1]))
    place = dict(zip(equations.names, z.tolist(), strict=True)), here.x, here.controller_state
    smooth = not (slope.kinked[:size, :size].any() or slope.jumps[:size].any())
    verdict = rests, smooth, slope.spread[:size, :size]
    return Linearisation(
        a, b, c, d, inputs, outputs, *place, here.u, float(equations.t), *verdict
    ), doubt


def _whole_state(equations: Equations, x: Any) -> np.ndarray:
    names = equations.loop.plant.state_names
    if x is None:
        sizes = typical_sizes(equations, lengths(equations))
        found, at_rest = settle(equations, equations.centre[None], sizes)
        if not at_rest[0] or only_rounds_to_rest(equations, found, sizes)[0]:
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


def _end_of(run: Run, loop: ClosedLoop) -> tuple[dict[str, Any], np.ndarray]:
    """The last value of each state, and the largest size that it had."""
    parts = [run.x, *jax.tree.leaves(run.controller_state)]
    history = np.hstack([np.reshape(part, (len(part), -1)) for part in parts])
    values = history[-1]
    if not np.isfinite(values).all():
        raise InputError(f"x is a run that ended early, at t = {run.end_time:g}. Give a whole run.")
    names = (*loop.plant.state_names, *loop.controller_state_names)
    check_shape("The state of the run", values, (len(names),), why="that of this loop")
    return dict(zip(names, values, strict=True)), np.abs(history).max(axis=0)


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
    x, peaks = _end_of(x, equations.loop) if isinstance(x, Run) else (x, np.zeros(0))
    z = _whole_state(equations, x)
    doubt = _RUN_ACCURACY * np.pad(peaks, (0, z.size - peaks.size))
    model, _ = linearised(equations, z, broken=bool(broken), doubt=doubt)
    if not all(np.isfinite(matrix).all() for matrix in (model.A, model.B, model.C, model.D)):
        raise InputError(
            f"The loop has no finite derivative at x = {model.x.tolist()}. Give another point, or "
            "smooth any root or division that is singular there."
        )
    return model
