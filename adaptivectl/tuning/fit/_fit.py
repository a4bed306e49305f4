"""Fits a plant to logged experiments."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..._errors import InputError, unknown, whole_number
from ...engine import Accuracy, Execution, Progress, on_host
from ...loop import ClosedLoop, Plant, parameter, parameter_paths, revision
from ...runs._simulate import RTOL
from ...runs._starts import Points
from ..gradient._paths import check_apart, expanded, listed
from ._experiment import Experiment, Model
from ._problem import Problem, flat_values, listed_logs, with_outputs_of
from ._result import Fitted
from ._search import search
from ._stretch import Subject

# The code for a step grows with the square of the parameters and states together.
_MOST_DIRECTIONS = 128
_MOST_GUESSES = 10_000


@on_host
def fit(
    plant: Plant | ClosedLoop,
    /,
    log: Any,
    wrt: str | Sequence[str],
    *,
    validation: Any = None,
    bounds: Mapping[str, Any] | None = None,
    guesses: Any = 16,
    seed: int = 0,
    rtol: float = RTOL,
    engine: Literal["lanes", "native", "xla"] = "lanes",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Fitted:
    """Find the numbers with which the simulated plant best follows what was measured.

    **Arguments:**

    - `plant`: holds the first guess. Of a loop, only the plant is used.
    - `log`: a `Log`, or a list of them.
    - `wrt`: parameter paths such as "plant.mass", or "plant" for all of them. A state's name fits
      its start in each log.
    - `validation`: other logs, which are not fitted, to `check` the result on.
    - `bounds`: (low, high) by those names. `Positive` and `NonNegative` numbers stay so.
    - `guesses`: how many to descend from, or a list of {name: value} to try as well as the plant's
      own values. Random ones are drawn by `seed`, within a factor of three or between the bounds.
    - `rtol`, `engine`, `threads`: as in `Options`. `progress` counts the guesses that are done.
    """
    plant = plant.plant if isinstance(plant, ClosedLoop) else plant
    if not isinstance(plant, Plant):
        raise InputError(f"plant is {plant!r}. Give an instance of a subclass of Plant.")
    if engine not in ("lanes", "native", "xla"):
        raise unknown("engine", engine, ("lanes", "native", "xla"))
    if not isinstance(guesses, list | tuple):
        guesses = whole_number("guesses", guesses)
        if guesses > _MOST_GUESSES:
            raise InputError(f"guesses is {guesses:,}. Give at most {_MOST_GUESSES:,}.")
    logs, (paths, states) = listed_logs(log), _named(plant, wrt)
    for name in bounds if isinstance(bounds, Mapping) else ():
        if name not in states and not str(name).startswith("plant"):
            raise unknown("fitted name in bounds", name, [*paths, *states])
    accuracy, execution = (
        Accuracy.checked(rtol, None, None, None),
        Execution(engine, threads=threads),
    )
    model = Model(plant, paths, (), plant.units, revision(plant), accuracy, execution)
    model = with_outputs_of(model, logs)
    problem = Problem([Experiment(model, each) for each in logs], states, bounds)
    problem.check_enough_data()
    others = None if validation is None else listed_logs(validation)
    solution = search(problem, guesses, whole_number("seed", seed, least=0), progress)
    if progress is not None:
        count = len(guesses) + 1 if isinstance(guesses, list | tuple) else guesses
        progress(count, count)
    return Fitted(solution, states, others)


def _named(plant: Plant, wrt: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The parameter paths and the states that `wrt` covers."""
    subject: Any = Subject(plant)
    names = dict.fromkeys(path for name in listed("wrt", wrt) for path in expanded(subject, name))
    states = tuple(name for name in names if name in plant.state_names)
    paths = tuple(name for name in names if name not in states)
    for path in paths:
        if not path.startswith("plant."):
            raise unknown("name in wrt", path, [*parameter_paths(subject), *plant.state_names])
        if parameter(subject, path) is None:
            raise InputError(f"wrt names {path!r}, which is not set. Give it a first guess.")
    if any("[" in path for path in paths):
        check_apart(subject, list(paths), Points({plant.state_names[0]: 0}))
    count = flat_values(plant, paths).size
    if count + len(plant.state_names) > _MOST_DIRECTIONS:
        raise InputError(
            f"wrt covers {count:,} numbers and the plant has {len(plant.state_names):,} states. "
            f"Together they may come to {_MOST_DIRECTIONS}."
        )
    return paths, states
