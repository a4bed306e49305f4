"""The share of a box or ball that converges, with its confidence interval."""

import math
import operator
import warnings
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import xarray as xr

from ..._errors import InputError, positive_number, whole_number
from ...engine import Census, on_host
from ...loop import ClosedLoop, Outcome, unedited
from ...results._memory import check_room
from ...runs._plan import Plan
from ...runs._sampling import SCRAMBLES
from ...runs._starts import Sampled
from ...runs._sweep import Options, Sweep
from ._intervals import checked_confidence, interval

_RUNS_AT_ONCE = 2**20
# Each round that may end the sampling spends this share of the risk of a miss that is left.
_RISK_SPENT = 0.9
# Rounds are this much larger than their forecast, so that one is nearly always enough.
_MARGIN = {"random": 1.2, "sobol": 2.0}
# A forecast of more than the first factor is too rough, so a round larger by the second checks it.
_LONGEST_FORECAST, _SCOUTING_GROWTH = 16, 4


@unedited()
@on_host
def converged_share(
    loop: ClosedLoop,
    starts: Sampled,
    *,
    t1: float,
    over: Mapping[str, Any] | None = None,
    confidence: float = 0.95,
    width: float | None = None,
    max_samples: int = 10**8,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Estimate the share and the volume of a `Box` or `Ball` from which the loop converges.

    Only counts are kept, so memory does not grow with the number of samples.

    **Arguments:**

    - `loop`, `t1`, `over`, `options`: as for `sweep`. Every setting in `over` gets the same points.
    - `starts`: a `Box` or a `Ball`.
    - `confidence`: how often the interval covers the true share.
    - `width`: sample until `share_high - share_low` is at most this, at every setting. The
      `samples` of `starts` are then a pilot, and the answer comes from fresh points.
    - `max_samples`: the most points that `width` may call for.

    **Returns:** a dataset with a dimension for each path in `over`. It holds `share` and `volume`,
    their bounds `share_low`, `share_high`, `volume_low` and `volume_high`, and `diverged_share`,
    `undecided_share` and `failed_share`. The interval is for the sampling error alone.
    """
    if not isinstance(starts, Sampled):
        raise InputError(
            f"starts is a {type(starts).__name__}. Give a Box or a Ball: an interval holds only "
            "for points drawn at random."
        )
    confidence, most = checked_confidence(confidence), whole_number("max_samples", max_samples)
    width = None if width is None else positive_number("width", width)

    def count(points: Sampled) -> tuple[np.ndarray, Sweep]:
        sweep = Sweep(Plan(loop, points, over), t1, {}, options)
        settings = sweep.plan.count // len(points)
        remedy = "Put fewer values in `over`, or use `stream` and `share_of`."
        check_room(f"{settings:,} shares", 2 * 8 * len(Outcome) * SCRAMBLES * settings, remedy)
        return _count_outcomes(sweep), sweep

    def widest(level: float) -> float:
        hits = counts[..., Outcome.CONVERGED, :]
        low, high = interval(hits, len(sweep.plan.starts), starts.sampling, level)
        return float(np.max(high - low))

    counts, sweep = count(starts)
    level, risk, seeds = confidence, 1 - confidence, np.random.default_rng(starts.seed).spawn(1)[0]
    # Stopping at the first narrow interval would favour those that are narrow by luck. So a
    # round's size is settled before its points are drawn, and the rounds share the risk.
    while width is not None:
        level, last = 1 - _RISK_SPENT * risk, len(sweep.plan.starts)
        growth = max(1.0, _MARGIN[starts.sampling] * (widest(level) / max(width, 1 / most)) ** 2)
        scouting = growth > _LONGEST_FORECAST
        samples = min(math.ceil(last * (_SCOUTING_GROWTH if scouting else growth)), most)
        counts, sweep = count(starts.redrawn(samples, int(seeds.integers(2**31))))
        if samples == most and widest(level) > width:
            warnings.warn(
                f"The interval is still {widest(level):.2g} wide at max_samples={most:,}, not "
                f"{width:g}. Raise max_samples, or use sampling='sobol'.",
                stacklevel=2,
            )
        if samples == most or (not scouting and widest(level) <= width):
            break
        risk *= 1 if scouting else 1 - _RISK_SPENT

    plan = sweep.plan
    attrs = sweep.record() | {"confidence": confidence}
    return _summary(counts, tuple(plan.over), plan.setting_coordinates(), attrs, level)


def _census(samples: int) -> Census:
    return Census(len(Outcome), samples, SCRAMBLES, operator.itemgetter("outcome"))


def _count_outcomes(sweep: Sweep) -> np.ndarray:
    """Counts with shape (*settings, outcomes, scrambles)."""
    plan, census = sweep.plan, _census(len(sweep.plan.starts))
    counts = sweep.batch.tally(census, plan.count, plan.rows, sweep.progress, sweep.recipe)
    return counts.reshape(*map(len, plan.over.values()), *counts.shape[1:])


def share_of(result: xr.Dataset, *, confidence: float = 0.95) -> xr.Dataset:
    """What `converged_share` gives, from runs that are already made from a `Box` or `Ball`.

    `result` comes from `region_of_attraction`, `sweep` or `stream`, with all of its starts: a
    selection of them is no longer a uniform sample.
    """
    confidence = checked_confidence(confidence)
    if "sampling" not in getattr(result, "attrs", {}) or "outcome" not in result:
        raise InputError(
            "result holds no outcomes from a Box or a Ball, so no interval holds for it. For a "
            "plain share, use (result['outcome'] == ac.Outcome.CONVERGED).mean()."
        )
    samples = result.attrs["samples"]
    if result["outcome"].sizes.get("start") != samples:
        raise InputError(f"result has lost some of its {samples:,} starts. Give all of them.")
    outcome = result["outcome"].variable
    dims = tuple(str(dim) for dim in outcome.dims if dim != "start")
    counts = np.zeros((*(outcome.sizes[d] for d in dims), len(Outcome), SCRAMBLES), np.int64)
    for setting in np.ndindex(counts.shape[:-2]):
        own = outcome.isel(dict(zip(dims, setting, strict=True)))
        for first in range(0, samples, _RUNS_AT_ONCE):
            counts[setting] += _census(samples).of(own[first:][:_RUNS_AT_ONCE].values, first)[0]
    attrs = result.attrs | {"confidence": confidence}
    return _summary(counts, dims, result.drop_dims("start").coords, attrs, confidence)


def _summary(
    counts: np.ndarray, dims: tuple[str, ...], coordinates: Any, attrs: Any, level: float
) -> xr.Dataset:
    samples = int(attrs["samples"])
    shares = counts.sum(axis=-1) / samples
    low, high = interval(counts[..., Outcome.CONVERGED, :], samples, attrs["sampling"], level)
    estimates = {"": shares[..., Outcome.CONVERGED], "_low": low, "_high": high}
    arrays = {
        **{f"share{end}": value for end, value in estimates.items()},
        **{f"volume{end}": value * attrs["volume"] for end, value in estimates.items()},
        **{f"{o.name.lower()}_share": shares[..., o] for o in Outcome if o != Outcome.CONVERGED},
    }
    variables = {name: (dims, value) for name, value in arrays.items()}
    return xr.Dataset(variables, coordinates, attrs | {"kind": "shares"})
