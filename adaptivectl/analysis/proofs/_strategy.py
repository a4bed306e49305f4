"""Which arguments to try, in the time allowed."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from ..._errors import InputError
from ...compiler.targets.intervals import Tape, Term
from ._argument import Argument, Obstacle, established
from ._classical import classical
from ._exact import quadratic_matrix
from ._members import Members, StartMap, spread
from ._model import Model
from ._network import Fit
from ._quadratic import covering_level, first_matrix, quadratic
from ._reading import Source
from ._roles import at_rest, with_free_weights
from ._runs import evidence
from ._search import Budget
from ._tuning import Tuner

# From easy to hard: the room that the bounds on the weights' drift leave, and the share that is
# asked for of the level that samples then allow.
_ATTEMPTS = [*((2.0, share) for share in (0.01, 0.1, 0.25, 0.5, 1)), (1.3, 1), (1.1, 1), (1.002, 1)]
_TUNING_MARGIN = 1.5
_SAMPLES_TO_TUNE, _SAMPLES_TO_PLAN = 192, 1536
_MOST_STATES_FOR_A_NETWORK = 4

Proved = tuple[Argument, Obstacle]


def with_function(model: Model, function: Term, budget: Budget) -> Proved:
    argument = Argument(function, math.inf, model.reach())
    if model.disturbances:
        return _bounded(model, argument, budget)
    if not model.weights:
        return _settling(model, argument, budget)
    tuner = Tuner(model, function, _SAMPLES_TO_PLAN)
    sizes = np.array([np.ptp(model.ranges.get(k, (0, 1))) for k in model.resting])
    matrix = tuner.own_matrix(sizes)
    frame = dataclasses.replace(argument, weights=dict.fromkeys(model.weights, (0, 0))).frame(model)
    cap = covering_level(model, matrix) if frame.squares is None else frame.highest_inside()
    return _adapting(model, dataclasses.replace(argument, level=cap), tuner, matrix, budget)


def without_function(source: Source, budget: Budget) -> tuple[Model, Argument, Obstacle]:
    found = []
    model = with_free_weights(source.model, source.errors)
    if model is not None and (textbook := classical(model)) is not None:
        model, function = textbook
        matrix = quadratic_matrix(function, model.variables(model.resting))
        assert matrix is not None
        reach = {k: ends for k, ends in model.reach().items() if k in model.free}
        argument = Argument(function, covering_level(model, matrix.astype(float)), reach)
        found.append((model, *established(model, argument, budget.share(0.5))))
        if found[0][1].level == argument.level:
            return found[0]
    try:
        model = at_rest(source.model, source.errors)
        found.append((model, *_towards_rest(source, model, budget)))
    except InputError:
        if not (found and Members(*found[0][:2]).volume()):
            raise
    return max(found[::-1], key=lambda each: len(found) > 1 and Members(*each[:2]).volume())


def _towards_rest(source: Source, model: Model, budget: Budget) -> Proved:
    matrix = first_matrix(model)
    tuner = Tuner(model, None, _SAMPLES_TO_TUNE)
    starts_away = StartMap.of(model).section(matrix).least > 0
    if model.weights or starts_away or (model.uncertain and tuner.decay(matrix) <= 0):
        matrix = tuner.improved(matrix, _TUNING_MARGIN, budget.share(0.4))
    argument = Argument(quadratic(model, matrix), covering_level(model, matrix))
    if model.disturbances:
        return _bounded(model, argument, budget)
    if model.weights:
        return _adapting(model, argument, Tuner(model, None, _SAMPLES_TO_PLAN), matrix, budget)
    goes_on = len(model.resting) <= _MOST_STATES_FOR_A_NETWORK
    best = _settling(model, argument, budget.share(0.25 if goes_on else 1))
    if goes_on and 0 < best[0].level < argument.level and not best[0].on_rays:
        return _last(best, _networks(source, model, best[0], budget))
    return best


def _settling(model: Model, argument: Argument, budget: Budget) -> Proved:
    """For a loop all of whose states come to rest."""
    proved, obstacle = established(model, argument, budget)
    if proved.level > 0 or obstacle.cause != "undecided" or model.free:
        return proved, obstacle
    on_rays = established(model, dataclasses.replace(argument, on_rays=True), budget.share(0.5))
    return on_rays if on_rays[0].level > 0 or on_rays[1].point is not None else (proved, obstacle)


def _adapting(
    model: Model, argument: Argument, tuner: Tuner, matrix: np.ndarray, budget: Budget
) -> Proved:
    highest = functools.cache(lambda margin: tuner.highest(matrix, argument.level, margin))

    def attempts() -> Iterator[Proved]:
        level = 0.0
        for margin, share in _ATTEMPTS:
            if (plan := highest(margin)) is not None and share < 1:
                plan = tuner.plan(matrix, share * plan.level, margin)
            if plan is None or plan.level <= level:
                continue
            planned = dataclasses.replace(argument, **plan._asdict())
            proved, obstacle = established(model, planned, budget)
            if proved.level == plan.level < argument.level:
                obstacle = Obstacle("weights", "time" if share < 1 else "cap")
            if proved.level >= level:
                level = proved.level
                yield proved, obstacle
            if proved.level < plan.level and obstacle.cause == "time":
                return

    still = {k: (model.centre[k],) * 2 for k in model.weights}
    nothing = dataclasses.replace(argument, level=0.0, weights=still)
    return _last((nothing, Obstacle("decrease", "undecided")), attempts())


def _bounded(model: Model, argument: Argument, budget: Budget) -> Proved:
    """Under a disturbance the function falls in a band of levels, which samples find first."""
    argument = dataclasses.replace(argument, weights={k: model.ranges[k] for k in model.weights})
    frame, moving = argument.frame(model), len(model.resting)
    cap = min(argument.level, frame.highest_inside()) if frame.squares is not None else math.inf
    low, high = frame.box(cap)
    points = spread((low, high), 2**16, 0)
    points[::2, moving:] = np.where(points[::2] > (low + high) / 2, high, low)[:, moving:]
    points[:, :moving] *= np.random.default_rng(0).random((len(points), 1))
    levels, rates = Tape([frame.function, frame.change], frame.variables).at(points)
    if frame.squares is None:
        faces = frame.faces(0).mean(axis=0)
        cap = np.nanmin(Tape([frame.function], frame.variables).at(faces))
    failures = np.sqrt(np.sort([0, *levels[~(rates < 0) & (levels > 0) & (levels < cap)], cap]))
    widest = np.diff(failures).argmax()
    split = float(failures[widest : widest + 2].mean() ** 2)
    return established(model, dataclasses.replace(argument, split=split), budget)


def _networks(source: Source, model: Model, inner: Argument, budget: Budget) -> Iterator[Proved]:
    """Arguments that lead into the set of `inner`, each of which proves more than the last."""
    frame, plant = inner.frame(model), model.plant_states
    spans = np.array([frame.furthest(k, inner.level) for k in model.resting])
    if budget.left <= 0 or (runs := evidence(source, model, spans, budget.threads)) is None:
        return
    probes = spread(np.clip(runs.box[:, :plant] + model.centre[:plant], *model.box), 2**15, 2)
    share = Members(model, inner).of_plant(probes).mean()
    fit = Fit(model, inner, runs, budget.threads)
    for argument in fit.arguments(budget):
        proved, obstacle = established(model, argument, budget.share(0.5))
        if obstacle.point is not None:
            fit.avoid((obstacle.point - model.centre)[model.resting])
        if (found := Members(model, proved, budget.threads).of_plant(probes).mean()) > share:
            share = found
            yield proved, obstacle
        if budget.left <= 0 or share == 1:
            return


def _last(first: Proved, better: Iterator[Proved]) -> Proved:
    """The best so far, even on Ctrl-C."""
    best = first
    with contextlib.suppress(KeyboardInterrupt):
        while (found := next(better, None)) is not None:
            best = found
    return best
