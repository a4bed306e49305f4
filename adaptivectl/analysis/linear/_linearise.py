"""A loop's linear model about one point, by autodiff."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PyTree

from ..._errors import InputError, numbers
from ...loop import ROUNDING, ClosedLoop, Dynamics, Plant, Slope, check_shape, in_batches
from ...runs._simulate import Run
from ...runs._starts import Points
from ._margins import Margins, margins_of
from ._responses import REFERENCE_DERIVATIVES, halves_at, input_count, joined_local
from ._rest import Equations
from ._search import only_rounds_to_rest, settle
from ._sizes import lengths, typical_sizes
from ._timing import Halves, Model, split_model

# The share of its largest size to which a state is known at the end of a run.
_RUN_ACCURACY = 1e-6


class NoEquilibriumError(InputError):
    """There is no point to linearise about, unless one is given."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Linearisation:
    """z' = A z + B v and y = C z + D v, for small changes about a point. With a `sample_time`,
    A z + B v is instead the next z.

    **Attributes:**

    - `A`, `B`, `C`, `D`: NumPy matrices. `states`, `inputs` and `outputs` name z, v and y. The
      states are the plant's, the controller's, those of any lagging actuator, and then those of
      any dead time.
    - `sample_time`: the loop's or, if its law has slower tasks, the time in which they repeat.
    - `point`: the value of each state, by name. `x`, `controller_state` and `u` are the plant's
      state, the controller's and the input there, and `t` is the time.
    - `is_equilibrium`: whether the loop rests at the point.
    - `is_smooth`: whether its rates have a derivative there, and no reset is about to fire. At a
      kink or a jump, the matrices hold the mean of the slopes around the point.
    """

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray
    states: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    point: dict[str, float]
    x: np.ndarray
    controller_state: PyTree
    u: np.ndarray
    t: float
    sample_time: float | None
    is_equilibrium: bool
    is_smooth: bool
    _spread: Any
    _equations: Equations

    @property
    def poles(self) -> np.ndarray:
        """The eigenvalues of `A`, from left to right or, if sampled, from the origin outwards."""
        poles = np.sort_complex(_eigenvalues(self.A))
        return poles[np.argsort(abs(poles), kind="stable")] if self.sample_time else poles

    @functools.cached_property
    def margins(self) -> Margins:
        """The loop's gain, phase and delay margins at this point, and its sensitivity peak."""
        _check_breakable("margins", self._equations.loop)
        z = np.array(list(self.point.values()))
        halves, _, smooth = halves_at(self._equations, z)
        if not smooth or self._equations.is_on_a_reset(z):
            raise InputError(
                f"The loop has a kink or a jump at x = {self.x.tolist()}, so it has no linear "
                "margins. Smooth that, or measure them by simulation with `margin`."
            )
        return margins_of(halves.broken(), len(halves.commands))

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

        Each entry is changed by its own error, so the outcome does not depend on the units. If
        sampled, they are given as logarithms.
        """
        noise = np.random.default_rng(0).uniform(-2, 2, (4, *self.A.shape))
        changes = noise * (self._spread + ROUNDING / 10 * np.abs(self.A))
        poles = _eigenvalues(self.A + np.concatenate([0 * changes[:1], changes, -changes]))
        return np.log(poles + 1e-300j) if self.sample_time else poles

    def __repr__(self) -> str:
        place = np.array2string(self.x, separator=", ", formatter={"float": "{:.6g}".format})
        kind = self.stability if self.is_equilibrium else "not an equilibrium"
        sizes = f"{len(self.states)} states, {len(self.inputs)} inputs, {len(self.outputs)} outputs"
        sampled = f"; sampled every {self.sample_time:g}" if self.sample_time else ""
        return f"Linearisation at x = {place}: {kind}; {sizes}{sampled}"


def _eigenvalues(matrices: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrices).all():
        return np.full(matrices.shape[:-1], np.nan, complex)
    return np.linalg.eigvals(matrices)


def _is_clear_of_zero(values: np.ndarray) -> bool:
    """Whether the first is much farther from zero than from the others."""
    return bool(abs(values[0]) > 2 * np.abs(values - values[0]).max())


def _doubt(z: np.ndarray, rate: np.ndarray, a: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """How far an equilibrium may be from `z`, with room for a multiple root."""
    try:
        distance = np.abs(np.linalg.inv(a)) @ (np.abs(rate) + ROUNDING * terms)
    except np.linalg.LinAlgError:
        return np.zeros_like(z)
    return np.asarray(np.fmin(4 * distance, 1e-3 * np.abs(z) * np.isfinite(distance)))


def _untimed(
    equations: Equations, z: np.ndarray, broken: bool, doubt: Any
) -> tuple[Model, np.ndarray, bool]:
    """The model, how far each entry of its A may be off, and whether the loop is smooth."""
    size, extra = z.size, input_count(equations)
    look = functools.partial(in_batches, functools.partial(joined_local, equations, broken, size))
    slope = Slope.at(
        look, np.pad(z, (0, extra)), np.arange(size + extra) < size, np.pad(doubt, (0, extra))
    )
    smooth = not (slope.kinked[:size, :size].any() or slope.jumps[:size].any())
    return split_model(*np.vsplit(slope.matrix, [size])), slope.spread[:size, :size], smooth


def _timed(
    equations: Equations, z: np.ndarray, broken: bool, doubt: Any
) -> tuple[Model, np.ndarray, bool]:
    halves, spreads, smooth = halves_at(equations, z, doubt)
    if not np.isfinite(halves.slopes).all():
        raise _no_derivative(z[: equations.goal.size])
    join = Halves.broken if broken else Halves.closed
    model, noise = join(halves), np.random.default_rng(0).choice([-1, 1], spreads.shape[1:])
    other = join(halves._replace(slopes=halves.slopes + noise * spreads * (halves.slopes != 0)))
    return model, abs(other.a - model.a) if other.a.shape == model.a.shape else 0 * model.a, smooth


def _no_derivative(x: np.ndarray) -> InputError:
    return InputError(
        f"The loop has no finite derivative at x = {x.tolist()}. Give another point, or smooth any "
        "root or division that is singular there."
    )


def linearised(
    equations: Equations, z: np.ndarray, *, broken: bool = False, doubt: Any = 0.0
) -> tuple[Linearisation, np.ndarray]:
    """The linear model about the whole state `z`, and the `doubt` that there is in that state."""
    loop, names = equations.loop, equations.names
    own, here = jax.tree.map(lambda part: part[0], equations.look_and_see(z[None]))
    rests = bool(own.is_zero(z, doubt).all())
    with np.errstate(all="ignore"):
        doubt = doubt + (_doubt(z, *own) if rests and not broken else np.zeros(z.size))
    model, spread, smooth = (_timed if equations.is_timed else _untimed)(
        equations, z, broken, doubt
    )
    inputs = outputs = tuple(loop.plant.input_names)
    kept = list(range(len(model.d) if broken else len(inputs)))
    if len(kept) > len(inputs):
        samples = range(len(kept) // len(inputs))
        inputs = outputs = tuple(f"{name}_{k}" for k in samples for name in inputs)
    if not broken:
        outputs = (*loop.plant.output_names, *(() if loop.controller is None else inputs))
        terms = np.arange(len(kept), input_count(equations)).reshape(1 + REFERENCE_DERIVATIVES, -1)
        for order, columns in enumerate(terms):
            if order == 0 or model.b[:, columns].any() or model.d[:, columns].any():
                suffix = f"_d{order}" if order else ""
                inputs += tuple(f"reference{k + 1}{suffix}" for k in range(columns.size))
                kept += columns.tolist()
    return Linearisation(
        model.a,
        model.b[:, kept],
        model.c,
        model.d[:, kept],
        states=names[: len(model.a) - len(model.added)] + model.added,
        inputs=inputs,
        outputs=outputs,
        point=dict(zip(names, z.tolist(), strict=True)),
        x=here.x,
        controller_state=here.controller_state,
        u=here.u,
        t=float(equations.t),
        sample_time=model.period,
        is_equilibrium=rests,
        is_smooth=smooth and not equations.is_on_a_reset(z, doubt),
        _spread=spread,
        _equations=equations,
    ), doubt


def _check_breakable(asked: str, loop: ClosedLoop) -> None:
    if loop.controller is None or not loop.plant.input_names:
        raise InputError(f"{asked} is asked for, but there is no loop to break. Give a controller.")


def _whole_state(equations: Equations, x: Any) -> np.ndarray:
    names = equations.loop.plant.state_names
    if x is None:
        sizes = typical_sizes(equations, lengths(equations))
        found, at_rest = settle(equations, equations.centre[None], sizes)
        if not at_rest[0] or only_rounds_to_rest(equations, found, sizes)[0]:
            raise NoEquilibriumError(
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
    """The linear model of a loop, or of a plant alone, about one point.

    Its inputs are a signal added to each of the plant's inputs, then the reference, if there is
    one ("reference1", ...), then any derivatives of it that the law uses ("reference1_d1", ...).
    Its outputs are the plant's outputs and, under a controller, the plant's inputs.

    A sampled loop gives a discrete model, which is exact for inputs that are held. Dead time in a
    continuous loop becomes a Pade model, of an order that covers the loop's frequencies.

    **Arguments:**

    - `loop`: a closed loop, or a plant with its input at zero.
    - `x`: the plant's state; or a dictionary of states by name, as `Linearisation.point` is; or
      a `Run`, for its last sample. States that are not given are at their start. By default,
      the equilibrium that is found from the target or the reference.
    - `t`: the time at which everything that varies is held. By default 0, or the end of a `Run`.
    - `broken`: cut the loop at the plant's input, and give the loop transfer function L for
      margins. Its sign is that of negative feedback: the closed loop's poles make I + L singular.
      A loop with sampling or dead time is cut at the law's command.
    """
    if t is None:
        t = float(x.t[-1]) if isinstance(x, Run) else 0.0
    equations = Equations.checked(loop, t, any_timing=True)
    if broken:
        _check_breakable("broken", equations.loop)
    x, peaks = _end_of(x, equations.loop) if isinstance(x, Run) else (x, np.zeros(0))
    z = _whole_state(equations, x)
    doubt = _RUN_ACCURACY * np.pad(peaks, (0, z.size - peaks.size))
    model, _ = linearised(equations, z, broken=bool(broken), doubt=doubt)
    if not all(np.isfinite(matrix).all() for matrix in (model.A, model.B, model.C, model.D)):
        raise _no_derivative(model.x)
    return model
