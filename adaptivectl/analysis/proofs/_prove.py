"""Proves a region of attraction, and checks a proof again."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._errors import InputError, positive_number
from ...compiler.targets.intervals import Tape, Term, derivative, ordered, substituted
from ...engine import Execution, Progress, on_host
from ...loop import ClosedLoop, Plant, check_shape, describe
from ._argument import Obstacle, established
from ._exact import factored, quadratic_matrix
from ._members import spread
from ._model import Model
from ._proof import Proof
from ._reading import Source, read
from ._search import Budget
from ._strategy import with_function, without_function

# A function's value or slope at rest is taken for rounding, if it is below this share of its size.
_ROUNDING = 1e-13


def _budget(seconds: float, threads: int | None, progress: Progress | None) -> Budget:
    return Budget(
        positive_number("seconds", seconds), Execution(threads=threads).thread_count, progress
    )


def _as_term(model: Model, function: Any) -> Term:
    """The user's function, of the distances from rest."""
    if not callable(function):
        raise InputError(
            f"function is {function!r}. Give a function of the state, such as lambda x: x @ x."
        )
    names = tuple(model.names[k] for k in model.resting)

    def scalar(x: Array) -> Array:
        value = jnp.asarray(function(x), float)
        check_shape("The result of function", value, (), (1,), why="one number")
        return value

    z = model.variables(model.resting)
    places = [x + model.centre[k] for k, x in zip(model.resting, z, strict=True)]
    try:
        (value,), (guard,) = read("function", scalar, places)
    except TypeError as error:
        raise InputError(f"function fails on a vector of {names}: {error}") from error
    for name in (names[k] for k, x in enumerate(z) if not value.needs & x.needs):
        raise InputError(
            f"function does not depend on {name!r}. It must be positive in all of {names}."
        )
    slopes = [derivative(value, k) for k in model.resting]
    at_rest = substituted([value, *slopes], dict.fromkeys(z, model.terms.zero))
    sizes = np.array([np.ptp(model.ranges.get(k, 0)) / 2 for k in model.resting])
    typical = np.nanmax(abs(Tape([value], z).at(spread(-sizes, sizes, 64, 0))), initial=0)
    errors = abs(Tape(at_rest, z).at(0 * sizes[None])[:, 0]) * [1, *sizes]
    if not errors[0] <= _ROUNDING * typical:
        raise InputError(
            f"function is {errors[0]:g} in size where the loop rests. Give one that is zero there."
        )
    value -= at_rest[0]
    if (errors[1:] <= _ROUNDING * typical).all() and not any(map(_is_on_a_kink, at_rest[1:])):
        value -= model.terms.dot(at_rest[1:], z)
    matrix = quadratic_matrix(value + guard, z)
    if matrix is None or factored(matrix) is None:
        for name in (names[position] for position, size in enumerate(sizes) if not size):
            raise InputError(
                f"within has no range for {name!r}, which this function needs. Give one."
            )
    return value + guard


def _is_on_a_kink(slope: Term) -> bool:
    return any(term.op == "below" for term in ordered([slope]))


@on_host
def prove_region(
    loop: ClosedLoop | Plant,
    within: Mapping[str, Any],
    *,
    function: Callable[[Array], Any] | None = None,
    disturbance_bound: Any = None,
    start: Mapping[str, float] | None = None,
    seconds: float = 60.0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Proof:
    """Prove, by interval arithmetic, that the loop converges from a set of starts.

    **Arguments:**

    - `loop`: a continuous loop whose equations do not depend on time.
    - `within`: a range for each of the plant's states. It may also give the range that a weight
      must stay in, or that of an uncertain parameter, by its path.
    - `function`: your own Lyapunov function, of a vector of the states that come to rest: the
      plant's, and then the controller's other than its weights. Its largest level inside the box
      is proved. By default a function is found.
    - `disturbance_bound`: on an unknown signal that is added to each input. The proof is then of an
      ultimate bound.
    - `start`: values for the controller's states, such as learnt weights, in place of its own.
    - `seconds`: the time allowed. When it runs out, or on Ctrl-C, the set is a smaller one.
    - `threads`: by default, one for each core.
    - `progress`: called now and then with the seconds spent, and those allowed.
    """
    budget = _budget(seconds, threads, progress)
    source = Source(loop, within, disturbance_bound)
    model = source.model(start)
    if function is None:
        argument, obstacle = without_function(source, model, budget)
    else:
        argument, obstacle = with_function(model, _as_term(model, function), budget)
    if progress is not None:
        progress(math.ceil(seconds), math.ceil(seconds))
    attrs = {"loop": json.dumps(describe(source.loop)), "boxes": budget.boxes}
    return Proof(
        model, argument, obstacle, attrs | {"start": json.dumps(describe(dict(start or {})))}
    )


@on_host
def check_proof(
    proof: Any,
    loop: ClosedLoop | Plant | None = None,
    *,
    seconds: float = 600.0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Proof:
    """Go through every condition of a proof again, and raise `InputError` unless all hold.

    `proof` is a `Proof`, its dataset or the path of its file, which holds the loop's equations.
    With `loop`, that loop's equations are used instead, and so a changed loop can be tried.
    """
    budget, proof = _budget(seconds, threads, progress), Proof.read(proof)
    model, argument = proof.model, proof.argument
    if loop is not None:
        model = _for_loop(proof, loop)
        argument = argument.parsed(argument.written(), model.terms)
    for step in (step for step in argument.chain if step.level > 0):
        found, obstacle = established(model, step, budget, exact=True)
        if found.level < step.level or found.core > step.core:
            why = Proof(model, step, obstacle, {"boxes": 0}).reason
            raise InputError(f"The proof was not confirmed at level {step.level:g}. {why}")
    attrs = proof.attrs | {"boxes": budget.boxes}
    if loop is not None:
        attrs["loop"] = json.dumps(describe(loop))
    return Proof(model, argument, proof.obstacle if loop is None else Obstacle("none"), attrs)


def _for_loop(proof: Proof, loop: ClosedLoop | Plant) -> Model:
    old = proof.model
    within = {
        old.names[k]: ends for k, ends in sorted(old.ranges.items()) if k not in old.disturbances
    }
    bounds = [old.ranges[k][1] for k in old.disturbances] or None
    model = Source(loop, within, bounds).model(json.loads(proof.attrs["start"]))
    if (model.names, model.resting, model.weights) != (old.names, old.resting, old.weights):
        raise InputError(
            f"The proof is of a loop with other states or weights: {old.names}. Give that loop."
        )
    return model
