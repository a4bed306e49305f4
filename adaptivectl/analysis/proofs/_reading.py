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
from ...compiler.targets.intervals import Tape, Term, Terms, ordered, substituted
from ...loop import ClosedLoop, Dynamics, Plant, check_shape, parameter, parameter_paths, waveforms
from ...runs._plan import check_loop
from ..linear._rest import Equations
from ._model import Model, Ranges

_MOST_STATES = 40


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

    def __init__(self, loop: ClosedLoop | Plant, within: Any, disturbance: Any, start: Any) -> None:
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
        self.model, self.errors = self._read(start)

    def equations_at(self, values: Array, t: Any = 0.0) -> Equations:
        given = values[len(self.states) :]
        loop = self.loop.with_parameters(dict(zip(self.paths, given, strict=False)))
        if self.pushes:
            push: waveforms.Waveform = waveforms.Constant(given[len(self.paths) :])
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

    def _read(self, start: Mapping[str, Any] | None) -> tuple[Model, list[Term]]:
        """The model, with every moving state as resting and centred at its start; and the error."""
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
            substituted([guard], fixed)[0],
            limits,
            starts,
            resting=[k for k in range(count) if inputs[k] not in fixed],
            weights=[],
            centre=[],
            ranges=self.ranges,
            disturbances=list(range(len(self.names) - len(self.pushes), len(self.names))),
        )
        first = np.array([np.mean(model.ranges.get(k, 0)) for k in range(len(model.names))])
        first[: model.plant_states] = self.equations.goal
        first[:count] = Tape(starts, inputs[:-1]).at(first[None])[:, 0]
        first[: model.plant_states] = self.equations.goal
        return dataclasses.replace(model, centre=first.tolist()), errors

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
