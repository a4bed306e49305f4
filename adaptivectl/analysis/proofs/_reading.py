"""Reads a loop for a proof, and refuses by name what cannot be proved."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ..._errors import InputError, numbers, unknown
from ...compiler import Unsupported
from ...compiler.targets import intervals
from ...compiler.targets.intervals import Tape, Term, Terms, derivative, ordered, substituted
from ...loop import ClosedLoop, Dynamics, Plant, check_shape, parameter, parameter_paths, waveforms
from ...runs._plan import check_loop
from ..linear._rest import Equations
from ._model import Model, Ranges

_MOST_STATES = 40
_NEWTON_STEPS = 40
# A rest this near to the goal, as a share of the box, is taken to be meant for it.
_NEAR = 1e-7


def read(label: str, function: Callable[[Array], Any], inputs: Sequence[Term]) -> Any:
    try:
        with jax.enable_x64(True):
            return intervals.read(function, inputs)
    except Unsupported as error:
        raise InputError(
            f"{label} uses {error}, which interval arithmetic cannot follow. Write it with "
            "arithmetic, elementary functions, clip and where; a table is a sum of clipped ramps."
        ) from None


def _check_provable(loop: ClosedLoop) -> None:
    for name in (field.name for field in dataclasses.fields(loop.hardware)):
        value = getattr(loop.hardware, name)
        if name.endswith(("sample_time", "delay")) and value is not None:
            raise InputError(
                f"hardware.{name} is {value}, and a proof needs a continuous loop with no delay. "
                "Prove the loop without it, and see how much it can take with `margin`."
            )

    def memory_and_resets() -> tuple[bool, bool]:
        dynamics = Dynamics(loop, Dynamics.default_start(loop))
        state, held = dynamics.initial()
        return held is not None, bool(dynamics.resets(jnp.zeros(()), state, held))

    has_memory, has_resets = eqx.filter_eval_shape(memory_and_resets)
    if has_memory:
        raise InputError(
            "The loop holds Noise, which has no bound. Take it out, and give disturbance_bound."
        )
    if has_resets:
        raise InputError(
            "The plant or the law has resets, and a proof needs a state that never jumps. Sample "
            "this loop with region_of_attraction."
        )


def _range(name: str, given: Any) -> tuple[float, float]:
    ends = numbers(f"within[{name!r}]", given)
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise InputError(f"within[{name!r}] is {given!r}. Give (low, high), with low below high.")
    return float(ends[0]), float(ends[1])


class Source:
    """A loop as a JAX function of one vector, in the order of a model's variables."""

    def __init__(self, loop: ClosedLoop | Plant, within: Any, disturbance: Any) -> None:
        self.loop = loop = ClosedLoop(loop) if isinstance(loop, Plant) else loop
        check_loop(loop)
        _check_provable(loop)
        self.equations = Equations.checked(loop, 0.0)
        self.states, plant = self.equations.names, loop.plant
        if len(self.states) > _MOST_STATES:
            raise InputError(
                f"The loop has {len(self.states)} states, and a proof takes up to {_MOST_STATES}. "
                "Give a smaller model, or sample it with converged_share."
            )
        if not isinstance(within, Mapping):
            raise InputError(f"within is {within!r}. Give ranges by name, as in {{'x1': (-3, 3)}}.")
        self.paths = [name for name in within if name not in self.states]
        for path in self.paths:
            if "." not in str(path):
                raise unknown("state", path, [*self.states, *parameter_paths(loop)])
            if path.startswith("hardware.") and parameter(loop, path) is None:
                raise InputError(f"within has {path}, which the loop lacks. Give the loop a value.")
            check_shape(path, parameter(loop, path), (), why="name one element, as in c[0]")
        for name in (name for name in plant.state_names if name not in within):
            raise InputError(f"within has no range for {name!r}. Give one for each plant state.")
        ranges = {name: _range(name, given) for name, given in within.items()}
        self.pushes: list[str] = []
        if disturbance is not None:
            bounds, inputs = numbers("disturbance_bound", disturbance), (len(plant.input_names),)
            check_shape(
                "disturbance_bound", bounds, (), inputs, why="one bound, or one for each input"
            )
            if (bounds < 0).any() or not plant.input_names:
                raise InputError(
                    f"disturbance_bound is {disturbance!r}, for the inputs {plant.input_names}. "
                    "Give a bound of zero or more, for a plant with an input."
                )
            self.pushes = [f"disturbance in {name}" for name in plant.input_names]
            sizes = np.broadcast_to(bounds, inputs).tolist()
            ranges |= {name: (-size, size) for name, size in zip(self.pushes, sizes, strict=True)}
        self.names = (*self.states, *self.paths, *self.pushes)
        self.ranges: Ranges = {self.names.index(name): ends for name, ends in ranges.items()}

    def equations_at(self, values: Array, t: Any = 0.0) -> Equations:
        given = values[len(self.states) :]
        loop = self.loop.with_parameters(dict(zip(self.paths, given, strict=False)))
        if self.pushes:
            push = waveforms.Constant(given[len(self.paths) :])
            push = push if loop.disturbance is None else loop.disturbance + push
            loop = eqx.tree_at(
                lambda loop: loop.disturbance, loop, push, is_leaf=lambda x: x is None
            )
        return Equations(loop, jnp.asarray(t, float), self.equations.revision)

    def _everything(self, values: Array) -> list[Array]:
        """The rates, the starts, the limits and the error. The last of `values` is the time."""
        equations = self.equations_at(values[:-1], values[-1])
        loop, x = equations.loop, values[: len(self.loop.plant.state_names)]
        rate, now = equations.evaluate(values[: len(self.states)])
        start = ravel_pytree(Dynamics(loop, x, equations.revision).initial()[0])[0]
        return [
            rate,
            start,
            jnp.ravel(jnp.asarray(loop.plant.limits(equations.t, x), float)),
            now.signals["error"],
        ]

    def model(self, start: Mapping[str, Any] | None) -> Model:
        terms, count = Terms(), len(self.states)
        inputs = list(map(terms.variable, range(len(self.names) + 1)))
        sizes: list[int] = []

        def joined(values: Array) -> Array:
            parts = self._everything(values)
            sizes[:] = np.cumsum([part.size for part in parts])
            return jnp.concatenate(parts)

        values, guards = read("The loop", joined, inputs)
        guard = terms.total(dict.fromkeys(guards[:count]))
        guarded = [value + each for value, each in zip(values, guards, strict=True)]
        rates, starts, limits = (
            values[:count],
            guarded[count : sizes[1]],
            guarded[sizes[1] : sizes[2]],
        )
        if any(term.depends_on([len(self.names)]) for term in (*rates, guard, *limits)):
            raise InputError(
                "The loop's equations depend on time, through its reference, its disturbance, a "
                "fault or the model itself. Make those constant; a disturbance that varies can be "
                "replaced by disturbance_bound."
            )
        errors = substituted(values[sizes[2] :], {inputs[-1]: terms.zero})
        self._apply(start, starts)
        fixed = _fixed(rates, starts, [k for k in range(count) if k not in self.ranges])
        model = Model(
            self.names,
            len(self.loop.plant.state_names),
            substituted(rates, fixed),
            *substituted([guard], fixed),
            limits,
            starts,
            resting=[k for k in range(count) if inputs[k] not in fixed],
            weights=[],
            centre=[],
            ranges=self.ranges,
            disturbances=list(range(len(self.names) - len(self.pushes), len(self.names))),
        )
        return _at_rest(model, self.equations.goal, errors)

    def _apply(self, start: Mapping[str, Any] | None, starts: list[Term]) -> None:
        if start is not None and not isinstance(start, Mapping):
            raise InputError(f"start is {start!r}. Give values by name, as in {{'w1': -2}}.")
        own = self.states[len(self.loop.plant.state_names) :]
        for name, value in (start or {}).items():
            if name not in own:
                raise unknown("state of the controller", name, own)
            check_shape(f"start[{name!r}]", numbers(f"start[{name!r}]", value), ())
            starts[self.states.index(name)] = starts[0].terms.number(float(value))


def _fixed(rates: list[Term], starts: list[Term], candidates: list[int]) -> dict[Term, Term]:
    """The states that never leave their start, such as a reference model at rest."""
    terms = rates[0].terms
    kept = [k for k in candidates if starts[k].is_number]
    while True:
        values = {terms.variable(k): starts[k] for k in kept}
        # A root lets a solution leave a state at which its rate is zero.
        roots = [t for t in ordered(rates[k] for k in kept) if t.op in ("sqrt", "cbrt", "pow")]
        still = [
            k
            for k, rate in zip(kept, substituted([rates[k] for k in kept], values), strict=True)
            if rate.is_zero and not any(root.depends_on(kept) for root in roots)
        ]
        if still == kept:
            return values
        kept = still


def jacobian(
    model: Model, point: Sequence[float], rates: Sequence[Term] | None = None
) -> np.ndarray:
    """That of the rates by the states: at a kink the mean of both sides, and at a jump NaN."""
    rates, states = rates or model.rates, range(len(model.rates))
    entries = [derivative(rate, k) for rate in rates for k in states]
    tape = Tape(entries, model.variables(range(len(model.names))))
    return tape.at(np.array([point])).reshape(len(rates), len(states))


def _at_rest(model: Model, goal: np.ndarray, errors: list[Term]) -> Model:
    """The model with its weights told from its other states, and the place where those rest."""
    variables, plant = model.variables(range(len(model.names))), model.plant_states
    first = np.array([np.mean(model.ranges.get(k, 0)) for k in range(len(model.names))])
    first[:plant] = goal
    first[: len(model.starts)] = Tape(model.starts, variables).at(first[None])[:, 0]
    first[:plant] = goal
    # A weight has no effect at rest. Under a disturbance, so is any state given a box to stay in.
    effects = jacobian(model, first).any(axis=0)
    weights = [
        k
        for k in model.resting[plant:]
        if not effects[k] or (model.disturbances and k in model.ranges)
    ]
    resting = [k for k in model.resting if k not in weights]
    centre = _newton(model, first, resting)
    widths = np.ptp(model.box, axis=0)
    centre[:plant] = np.where(abs(centre[:plant] - goal) <= _NEAR * widths, goal, centre[:plant])
    misses = abs(Tape(errors, variables).at(centre[None])[:, 0])
    allowed = _NEAR * abs(np.nan_to_num(jacobian(model, centre, errors)[:, :plant])) @ widths
    if (misses > allowed).any() and not model.disturbances:
        place = ", ".join(
            f"{n} = {v:.12g}" for n, v in zip(model.names, centre[:plant], strict=False)
        )
        raise InputError(
            f"The loop does not rest where its error is zero, but at {place}. Give that as its "
            "target, or give disturbance_bound=0 to prove a bound on the error."
        )
    model = dataclasses.replace(model, resting=resting, weights=weights, centre=centre.tolist())
    _check_rest(model)
    return model


def _newton(model: Model, first: np.ndarray, resting: list[int]) -> np.ndarray:
    tape, point = Tape(model.rates, model.variables(range(len(first)))), first.copy()
    pulls = np.ones(len(resting))
    for _ in range(_NEWTON_STEPS):
        rates = tape.at(point[None])[resting, 0]
        matrix = jacobian(model, point)[np.ix_(resting, resting)]
        if not (rates.any() and np.isfinite(matrix).all() and np.isfinite(rates).all()):
            break
        pulls = np.linalg.norm(matrix, axis=0)
        pulls = np.where(pulls > 0, pulls, 1)
        rows = np.linalg.norm(matrix / pulls, axis=1)
        rows = np.where(rows > 0, rows, 1)
        point[resting] -= np.linalg.lstsq(matrix / pulls / rows[:, None], rates / rows)[0] / pulls
    # What has moved by rounding alone goes back, since only an exact rest can carry weights.
    moves = abs(point - first)[resting] * pulls
    point[resting] = np.where(moves <= 1e-14 * moves.max(), first[resting], point[resting])
    return point


def _check_rest(model: Model) -> None:
    if model.rest is None:
        weights = [model.names[k] for k in model.weights]
        varied = [model.names[k] for k in model.uncertain]
        raise InputError(
            "The loop cannot be shown to rest at one point near its goal"
            + f" whatever the values of {', '.join(weights + varied)}" * bool(weights + varied)
            + ". Check its target, and that its weights stop there. Where it has no such rest, "
            "give disturbance_bound, even of 0, to prove a bound on the error."
        )
    for k, (low, high) in model.reach().items():
        if not low < 0 < high:
            raise InputError(
                f"within[{model.names[k]!r}] is {model.ranges[k]}, but the loop rests at "
                f"{model.centre[k]:g}. Give a range with that inside it."
            )
    for k in model.weights:
        if k not in model.ranges and model.disturbances:
            raise InputError(
                f"within has no range for the weight {model.names[k]!r}. Under a disturbance, give "
                "a range that a projection or leakage keeps it in."
            )
        if k in model.ranges and not model.ranges[k][0] <= model.centre[k] <= model.ranges[k][1]:
            raise InputError(
                f"within[{model.names[k]!r}] is {model.ranges[k]}, but that weight starts at "
                f"{model.centre[k]:g}. Widen the range, or give its value in `start`."
            )
