"""Proves a region of attraction, and checks a proof again."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from ..._errors import InputError, positive_number
from ...engine import Execution, Progress, on_host
from ...loop import ClosedLoop, Plant, describe
from ._argument import Obstacle, established
from ._function import as_term, takes_weights
from ._model import Model
from ._proof import Proof
from ._reading import Source
from ._roles import at_rest, with_free_weights
from ._search import Budget
from ._strategy import with_function, without_function


def _budget(seconds: float, threads: int | None, progress: Progress | None) -> Budget:
    return Budget(
        positive_number("seconds", seconds), Execution(threads=threads).thread_count, progress
    )


def _model(source: Source, with_weights: bool) -> Model:
    if not with_weights:
        return at_rest(source.model, source.errors)
    if (model := with_free_weights(source.model, source.errors)) is None:
        raise InputError(
            "function takes weights, which needs a law that has some, an error that is zero at the "
            "goal, and no disturbance_bound. Give a function of one argument."
        )
    return model


@on_host
def prove_region(
    loop: ClosedLoop | Plant,
    within: Mapping[str, Any],
    *,
    function: Callable[..., Any] | None = None,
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
      plant's, and then the controller's other than its weights. It may take the weights as a
      second vector. Its largest level inside the box is proved. By default a function is found.
    - `disturbance_bound`: on an unknown signal that is added to each input. The proof is then of an
      ultimate bound.
    - `start`: values for the controller's states, such as learnt weights, in place of its own.
    - `seconds`: the time allowed. When it runs out, or on Ctrl-C, the set is a smaller one.
    - `threads`: by default, one for each core.
    - `progress`: called now and then with the seconds spent, and those allowed.
    """
    budget = _budget(seconds, threads, progress)
    source = Source(loop, within, disturbance_bound, start)
    if function is None:
        model, argument, obstacle = without_function(source, budget)
    else:
        model, term = as_term(_model(source, takes_weights(function)), function)
        argument, obstacle = with_function(model, term, budget)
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
    model = _model(Source(loop, within, bounds, json.loads(proof.attrs["start"])), bool(old.free))
    if any(
        getattr(model, key) != getattr(old, key) for key in ("names", "resting", "weights", "free")
    ):
        raise InputError(
            f"The proof is of a loop with other states or weights: {old.names}. Give that loop."
        )
    return model.with_ideal(model.terms.parsed(old.terms.written(old.ideal))) if old.free else model
