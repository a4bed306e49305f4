"""What a proof says, in words."""

import decimal

import numpy as np

from ...compiler.targets.intervals import ordered
from ._argument import Argument, Obstacle, weight_ranges
from ._model import Model, Ranges

_FAILURES = {
    "decrease": "the function does not fall",
    "limits": "the plant reaches a limit",
    "drift": "a weight moves faster than its bound",
    "holding": "a weight can leave its range",
}


def _digits(value: float, rounding: str) -> str:
    """Rounded in the direction that keeps a statement true."""
    context = decimal.Context(prec=7, rounding=rounding)
    return f"{float(context.create_decimal(repr(float(value)))):.7g}"


def _listed(model: Model, ranges: Ranges, *, outwards: bool) -> str:
    modes = (decimal.ROUND_FLOOR, decimal.ROUND_CEILING)[:: 1 if outwards else -1]
    return ", ".join(
        f"{model.names[k]} in [{_digits(low, modes[0])}, {_digits(high, modes[1])}]"
        for k, (low, high) in ranges.items()
    )


def _at(model: Model, values: np.ndarray | list[float], positions: list[int] | range) -> str:
    return ", ".join(f"{model.names[k]} = {values[k] + 0:.7g}" for k in positions)


def _fate(model: Model, bounds: dict[str, float]) -> str:
    assert model.rest is not None
    place = _at(model, model.centre, model.resting[: model.settling])
    if model.disturbances:
        sizes = ", ".join(f"{_digits(b, decimal.ROUND_CEILING)} in {n}" for n, b in bounds.items())
        return f"stays bounded, and in the limit is no further from {place} than {sizes}"
    if not model.rest.unknown:
        return f"tends to {place}"
    ranges = {k: model.rest_range(k) for k in model.resting}
    return f"tends to an equilibrium with {_listed(model, ranges, outwards=True)}"


def claim(model: Model, argument: Argument, bounds: dict[str, float], volume: float) -> str:
    if not argument.level > 0:
        return "Nothing is proved."
    box = {k: model.ranges[k] for k in range(model.plant_states)}
    sets = f"the function is at most {_digits(argument.level, decimal.ROUND_FLOOR)}"
    if argument.leads_to is not None:
        sets += (
            f" or the quadratic is at most {_digits(argument.leads_to.level, decimal.ROUND_FLOOR)}"
        )
    start = f", and {_at(model, model.centre, model.weights)}" if model.weights else ""
    text = f"Every run that starts with {_listed(model, box, outwards=False)}{start}"
    text += f", where {sets}, {_fate(model, bounds)}."
    if weights := weight_ranges(model, argument):
        text += f" The weights keep {_listed(model, weights, outwards=True)}"
        text += (
            ", to within two billionths of each width."
            if len(argument.drifts) < 2 * len(model.weights)
            else "."
        )
    if model.limits:
        text += " The plant keeps within its limits."
    if not volume:
        text += (
            " But the law starts too far from rest for any start of the plant to be in that set."
        )
    return text


def assumptions(model: Model, argument: Argument) -> list[str]:
    said = ["The loop is exactly its equations, in real arithmetic."]
    parameters = {k: ends for k, ends in model.uncertain.items() if k not in model.disturbances}
    if parameters:
        said.append(
            f"Parameters are constant, with any {_listed(model, parameters, outwards=False)}."
        )
    if model.disturbances:
        pushes = _listed(model, {k: model.ranges[k] for k in model.disturbances}, outwards=False)
        said.append(f"At all times, the {pushes}.")
    if len(model.rates) > model.plant_states:
        said.append("The loop's other states start where it, or `start`, puts them.")
    if 0 not in argument.reach or argument.leads_to is not None:
        said.append("The equations also hold outside the box of starts, which a run may leave.")
    if any(term.op in ("below", "floor") for term in ordered(model.rates)):
        said.append("On a switch, solutions are Filippov's.")
    return said


def reason(model: Model, argument: Argument, obstacle: Obstacle) -> str:
    """Why the level is no higher."""
    if obstacle.cause == "time":
        return "Time ran out. More `seconds` may prove more."
    if obstacle.condition == "none":
        return "No higher level was tried for this loop."
    if obstacle.condition == "box":
        return "The set is as large as the box allows."
    if obstacle.condition == "weights":
        return "Any higher, and the weights could drift to where the argument fails."
    failure = _FAILURES[obstacle.condition]
    if obstacle.point is None or obstacle.cause == "undecided":
        where = "next to rest" if not argument.level > 0 else "just above this level"
        return f"It could not be ruled out that {failure} {where}."
    varied = sorted({*model.resting, *model.weights, *model.uncertain})
    return f"At {_at(model, obstacle.point, varied)}, {failure}."
