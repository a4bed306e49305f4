"""The gradient of a cost over a set of starts."""

import warnings
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from ...engine import on_host
from ...loop import ClosedLoop, Metric
from ...runs._sweep import Options
from ._paths import plan_for
from ._sensitivities import Mode, Sensitivities, checked_metric


@on_host
def gradient(
    loop: ClosedLoop,
    starts: Any = None,
    *,
    t1: float,
    cost: Metric,
    wrt: str | Sequence[str],
    mode: Mode = "auto",
    per_start: bool = False,
    **options: Unpack[Options],
) -> tuple[Any, dict[str, np.ndarray]]:
    """The mean cost over the starts, and its derivatives, held to the solver's tolerances.

    **Arguments:**

    - `loop`, `starts`, `t1`, `options`: as for `sweep`.
    - `cost`: a metric that gives one number.
    - `wrt`: parameter paths; prefixes, such as "controller.network" for all of its weights;
      states, for their value at the start; or "start", for the plant's whole start.
    - `mode`: "forward" carries a sensitivity for each number, and "reverse" costs the same for
      any number of them. "auto" is forward for up to 32.
    - `per_start`: give each start's cost and derivatives, with the starts' dimensions first.

    **Returns:** the cost, and a dictionary from each full path to its derivative.

    A start that diverges or fails has no cost. It makes the mean infinite and raises a
    `RuntimeWarning`, and the derivatives are then the mean over the other starts. With
    `per_start`, its entries are NaN. A run with a jump that its derivative cannot follow, such
    as a quantiser's step, raises `InputError`.
    """
    plan, places = plan_for(loop, starts, wrt)
    positions = np.unique(np.concatenate([place.ravel() for place in places.values()]))
    metrics = {"cost": checked_metric("cost", cost)}
    sensitivities = Sensitivities(plan, t1, metrics, positions, mode, options)
    measured = sensitivities.run(plan.count, plan.rows, options.get("progress"), screen=True)
    lost, values, slopes = measured.lost, measured.values[:, 0], measured.slopes[:, 0]

    value: Any
    if per_start:
        values[lost], slopes[lost] = np.nan, np.nan
        sizes = tuple(plan.starts.sizes.values())
        value, slopes = values.reshape(sizes), slopes.reshape(*sizes, -1)
    elif lost.any():
        warnings.warn(
            f"{lost.sum()} of {lost.size} starts have no cost, so the mean is infinite and the "
            f"gradient covers only the others. For the first, {measured.why_lost()}. "
            "per_start=True shows which they are.",
            RuntimeWarning,
            stacklevel=2,
        )
        value, slopes = np.inf, slopes[0] * np.nan if lost.all() else slopes[~lost].mean(0)
    else:
        value, slopes = float(values.mean()), slopes.mean(0)
    return value, {
        name: slopes.take(np.searchsorted(positions, place), axis=-1)
        for name, place in places.items()
    }
