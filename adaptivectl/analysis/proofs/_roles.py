"""Tells a loop's weights from its other states, and finds where those rest."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..._errors import InputError
from ...compiler.targets.intervals import Tape, Term, derivative, substituted
from ._model import Model

_NEWTON_STEPS = 40
# A rest this near to the goal, as a share of the box, is taken to be meant for it.
_NEAR = 1e-7


def jacobian(
    model: Model, point: Sequence[float], rates: Sequence[Term] | None = None
) -> np.ndarray:
    """That of the rates by the states: at a kink the mean of both sides, and at a jump NaN."""
    rates, states = rates or model.rates, range(len(model.rates))
    entries = [derivative(rate, k) for rate in rates for k in states]
    tape = Tape(entries, model.variables(range(len(model.names))))
    return tape.at(np.array([point])).reshape(len(rates), len(states))


def _have_effect(model: Model, rows: Sequence[int]) -> np.ndarray:
    """For each state, whether those rates change with it alone, at the model's centre."""
    effects = jacobian(model, model.centre)[rows].any(axis=0)
    variables = model.variables(range(len(model.rates)))
    values = dict(zip(variables, map(model.terms.number, model.centre), strict=False))
    for k in np.flatnonzero(effects).tolist():  # the slope across a switch is unknown
        others = {x: value for x, value in values.items() if x is not variables[k]}
        rates = substituted([model.rates[row] for row in rows], others)
        effects[k] = any(rate.depends_on([k]) for rate in rates)
    return np.asarray(effects)


def _is_at_goal(model: Model, point: np.ndarray, errors: list[Term]) -> bool:
    misses = abs(Tape(errors, model.variables(range(len(point)))).at(point[None])[:, 0])
    slopes = np.nan_to_num(jacobian(model, point, errors)[:, : model.plant_states])
    return not (misses > _NEAR * abs(slopes) @ np.ptp(model.box, axis=0)).any()


def with_free_weights(model: Model, errors: list[Term]) -> Model | None:
    """For a function of the weights too. These are then the controller's states on which none of
    its rates depends at the goal, a bias among them. None if there are none.
    """
    own, centre = model.resting[model.plant_states :], np.array(model.centre)
    effects = _have_effect(model, own)
    free = [k for k in own if not effects[k] and not any(e.depends_on([k]) for e in errors)]
    if not free or model.disturbances or not _is_at_goal(model, centre, errors):
        return None
    resting = [k for k in model.resting if k not in free] + free
    model = dataclasses.replace(model, resting=resting, free=free)
    return model.with_ideal([model.terms.zero] * len(free))


def at_rest(model: Model, errors: list[Term]) -> Model:
    """For a function of the states that come to rest."""
    first, plant = np.array(model.centre), model.plant_states
    goal = first[:plant]
    # A weight has no effect at rest. Under a disturbance, so is any state given a box to stay in.
    effects = _have_effect(model, range(len(model.rates)))
    weights = [
        k
        for k in model.resting[plant:]
        if not effects[k] or (model.disturbances and k in model.ranges)
    ]
    resting = [k for k in model.resting if k not in weights]
    centre = _newton(model, first, resting)
    widths = np.ptp(model.box, axis=0)
    centre[:plant] = np.where(abs(centre[:plant] - goal) <= _NEAR * widths, goal, centre[:plant])
    if not (model.disturbances or _is_at_goal(model, centre, errors)):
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
