"""The curve of the best compromises between two costs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..._errors import InputError, whole_number
from ...engine import on_host
from ...loop import ClosedLoop, Metric, unedited
from ...runs._plan import as_starts, check_loop
from ..gradient._sensitivities import checked_metric
from ._goal import Goal
from ._judging import Judge
from ._tune import tune

# The weights' ratio runs from one over this to this.
_WIDEST_RATIO = 30.0
_SIZING_ITERATIONS = 8


@unedited()
@on_host
def trade_off(
    loop: ClosedLoop,
    starts: Any = None,
    *,
    t1: float,
    costs: Mapping[str, Metric],
    wrt: str | Sequence[str],
    points: int = 7,
    **settings: Any,
) -> xr.Dataset:
    """Tune for several weighted sums of two costs, each relative to its value before tuning.

    **Arguments:** `costs`, two names with their metrics; `points`, how many sums; `settings`,
    and the rest, as for `tune`.

    **Returns:** a dataset along `weight`, the first cost's share of the sum. It holds each
    cost's mean over the tuning starts, `succeeded`, and the tuned values by path. Each cost's
    attribute `before` is its value for `loop`. Ctrl-C keeps the points that were finished.
    """
    check_loop(loop)
    if not isinstance(costs, Mapping) or len(costs) != 2 or {"weight", "succeeded"} & {*costs}:
        raise InputError(
            f"costs is {costs!r}. Give two metrics, named other than 'weight' and 'succeeded'."
        )
    first, second = (checked_metric(f"costs[{name!r}]", cost) for name, cost in costs.items())
    for name in settings.keys() & {"cost", "metrics"}:
        raise InputError(f"trade_off takes no {name!r}. Give both metrics in `costs`.")
    options: Any = {k: v for k, v in settings.items() if k not in tune.__annotations__}
    judge = Judge(Goal("region", 1.0, {}), costs, t1, options)
    before = judge.measure(loop, as_starts(loop, starts))
    units = np.abs([before[name] for name in costs])
    if not (usable := (units > 0) & (units < np.inf)).all():
        # A cost that is zero or infinite is sized a few steps on, where the loop is at work.
        brief: Any = settings | {"iterations": _SIZING_ITERATIONS, "callback": None}
        lead = first if units[0] else second
        moved = tune(loop, starts, t1=t1, cost=lead, wrt=wrt, metrics=costs, **brief).training
        units = np.where(usable, units, np.abs([moved[name].item(1) for name in costs]))
        units = np.where((units > 0) & (units < np.inf), units, 1.0)
    ratios = np.geomspace(1 / _WIDEST_RATIO, _WIDEST_RATIO, whole_number("points", points, least=2))
    weights, results = ratios / (1 + ratios), []
    try:
        for weight in weights.tolist():
            cost = weight / units[0] * first + (1 - weight) / units[1] * second
            tuned = tune(loop, starts, t1=t1, cost=cost, wrt=wrt, metrics=costs, **settings)
            if tuned.interrupted:
                raise KeyboardInterrupt
            results.append(tuned)
    except KeyboardInterrupt:
        if not results:
            raise

    variables: dict[str, Any] = {
        name: ("weight", [r.training[name].item(1) for r in results], {"before": before[name]})
        for name in costs
    }
    variables["succeeded"] = ("weight", [r.succeeded for r in results])
    for path in results[0].parameters:
        dims = ("weight", *results[0].history[path].dims[2:])
        variables[path] = (dims, [r.parameters[path] for r in results])
    return xr.Dataset(
        variables, {"weight": weights[: len(results)]}, {"kind": "trade_off", "t1": float(t1)}
    )
