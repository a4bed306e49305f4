"""A table of requirements, checked over many starts or uncertain plants."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Unpack, get_args

import numpy as np
import xarray as xr

from ..._errors import InputError, numbers, positive_number, unknown
from ...engine import Census, on_host
from ...loop import ClosedLoop, Metric, Outcome, Trend
from ...results._kinds import summary
from ...results._results import variables
from ...runs._plan import Plan
from ...runs._replay import replay
from ...runs._sampling import SCRAMBLES
from ...runs._simulate import Run
from ...runs._starts import Grid
from ...runs._sweep import Options, Sweep
from ...runs._worst import excess, worst_runs
from ..regions._intervals import checked_confidence, interval
from ._numbers import elements, labelled

Require = Literal["converged", "stable", "bounded"]

_OWN_NAMES = {"requirement", "varied", "verdict", "least", "most", "failures", "without_value"}
_OWN_NAMES |= {"pass_rate", "pass_rate_low", "pass_rate_high", "worst", "worst_start"}


class _Limit(NamedTuple):
    metric: Metric
    least: float
    most: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """What `verify` found. It prints as a table, and is true only if it `passed`.

    **Attributes:** `passed`; `failed`, the names of the requirements that did not pass; `table`,
    a row for each requirement; `runs`, the sweep, with a variable for each requirement.
    """

    loop: ClosedLoop
    _found: xr.Dataset

    @property
    def failed(self) -> list[str]:
        missed = (self._found["verdict"] != "pass").transpose("requirement", ...)
        return [str(row["requirement"].item()) for row in missed if row.any()]

    @property
    def passed(self) -> bool:
        return not self.failed

    @property
    def table(self) -> Any:
        return summary(self._found)

    @property
    def runs(self) -> xr.Dataset:
        return self._found.drop_dims(["requirement", "varied"]).assign_attrs(kind="sweep")

    def replay(self, name: str | None = None, **options: Any) -> Run:
        """The worst run for this requirement, by default the first that did not pass, or else
        the first limit. `options` are those of `replay`.
        """
        held = json.loads(self._found.attrs["requirements"])
        name = (self.failed or list(held)[1:] or list(held))[0] if name is None else name
        if name not in held:
            raise unknown("requirement", name, held)
        return replay(self.loop, self._found, worst=name, **options)

    @property
    def message(self) -> str:
        """The verdict in words."""
        found, runs = self._found, self._found["outcome"].size
        wanted = found.attrs["required_pass_rate"]
        lines = [
            f"Not passed: {', '.join(self.failed)}." if self.failed else "Passed.",
            f"Checked in {runs:,} run(s), of which "
            f"{'all' if wanted == 1 else f'{100 * wanted:g}%'} must meet each requirement.",
        ]
        if (found["verdict"] == "unsure").any():
            lines.append("`unsure`: the interval reaches below that share. Give more samples.")
        if found["without_value"].any():
            lines.append(
                "A run with no value fails: it ended early, or has not settled. If it is merely "
                "slow, give a longer t1."
            )
        return " ".join(lines)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{self.table!r}\n{self.message}"

    def to_dataset(self) -> xr.Dataset:
        return self._found


@on_host
def verify(
    loop: ClosedLoop,
    starts: Any = None,
    *,
    t1: float,
    limits: Mapping[str, Any] | None = None,
    require: Require = "stable",
    pass_rate: float = 1.0,
    confidence: float = 0.95,
    over: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Verification:
    """Check requirements in every run, and give each one's pass rate and worst case.

    **Arguments:**

    - `loop`, `starts`, `t1`, `options`: as for `sweep`. Parameter paths among the starts make
      the plant uncertain.
    - `limits`: names with a metric and the most that it may be, as in
      {"overshoot": (ac.metrics.overshoot(), 10)}, or with (metric, least, most). A run in which
      the metric has no value fails.
    - `require`: what each run must also be. "converged"; "stable", which allows a steady error,
      noise or an oscillation, but no growth at the end; or "bounded", which only means that it
      neither diverged nor failed.
    - `pass_rate`: the share of runs that must meet each requirement. Below 1, it is the lower
      end of the interval that must reach it.
    - `confidence`: that of the intervals. They take listed points for independent draws. A
      `Grid` has none.
    - `over`: as for `sweep`. Each setting is judged by itself, and all must pass.
    """
    checked, confidence = _checked_limits(limits), checked_confidence(confidence)
    if require not in get_args(Require):
        raise unknown("require", require, get_args(Require))
    if require in checked:
        raise InputError(f"The name {require!r} is taken in the table. Give that limit another.")
    if positive_number("pass_rate", pass_rate) > 1:
        raise InputError(f"pass_rate is {pass_rate!r}. Give a share, at most 1, such as 0.99.")
    plan = Plan(loop, starts, over)
    for name in _OWN_NAMES.intersection(plan.starts.names):
        raise InputError(f"The state name {name!r} is taken in the result. Give it another.")
    sweep = Sweep(plan, t1, labelled({k: limit.metric for k, limit in checked.items()}), options)
    sweep.check_fits()
    runs, held = _runs(sweep, sweep.report(0, plan.count), checked, require)
    rows = [_row(plan, runs, name, float(pass_rate), confidence) for name in held.values()]
    table = xr.concat(rows, "requirement").transpose(*plan.over, "requirement", "varied")
    found = runs.assign({name: table[name].variable for name in table})
    attrs = {"kind": "verification", "requirements": json.dumps(held), "confidence": confidence}
    attrs["required_pass_rate"] = float(pass_rate)
    attrs["passed"] = int((table["verdict"] == "pass").all())
    coordinates = {"requirement": list(held), "varied": np.array(plan.starts.names, str)}
    return Verification(loop, found.assign_coords(coordinates).assign_attrs(attrs))


def _checked_limits(limits: Any) -> dict[str, _Limit]:
    remedy = (
        "Give a name with (metric, most) or (metric, least, most), as in "
        "{'overshoot': (ac.metrics.overshoot(), 10)}."
    )
    if not isinstance(limits, Mapping | None):
        raise InputError(f"limits is {limits!r}. {remedy}")
    checked = {}
    for name, given in (limits or {}).items():
        label = f"limits[{name!r}]"
        shaped = isinstance(name, str) and isinstance(given, tuple | list) and len(given) in (2, 3)
        if not shaped or not isinstance(given[0], Metric):
            raise InputError(f"{label} is {given!r}. {remedy}")
        ends = numbers(label, given[1:], finite=False)
        if ends.ndim > 1 or ends[0] > ends[-1] or not np.isfinite(ends).any():
            raise InputError(
                f"{label} allows {list(given[1:])}. Give one finite number, or the least and "
                "then the most."
            )
        checked[name] = _Limit(given[0], *[-np.inf, *ends.tolist()][-2:])
    return checked


def _runs(
    sweep: Sweep, report: dict[str, Any], limits: dict[str, _Limit], require: Require
) -> tuple[xr.Dataset, dict[str, str]]:
    """The sweep with a variable for each requirement, and the name of each one's variable."""
    plan, outcome = sweep.plan, report["outcome"]
    bounded = ~np.isin(outcome, (Outcome.DIVERGED, Outcome.FAILED))
    met = {
        "converged": outcome == Outcome.CONVERGED,
        "stable": bounded & (report["late_trend"] != Trend.GROWING),
        "bounded": bounded,
    }
    measured = {str(require): (met[require].astype(float), 1.0, 1.0)}
    for name, own, values in elements(report, limits):
        measured[own] = (values, *limits[name][1:])
    runs = xr.Dataset(variables(report | {"metrics": {}}, plan.sizes), plan.coordinates())
    taken = {*runs.variables, *runs.dims, *plan.starts.names, *_OWN_NAMES}
    held = {name: f"metric.{name}" if name in taken else name for name in measured}
    for name, (values, least, most) in measured.items():
        shaped = values.reshape(runs["outcome"].shape)
        runs[held[name]] = (tuple(plan.sizes), shaped, {"least": least, "most": most})
    return runs.assign_attrs(sweep.record()), held


def _row(plan: Plan, runs: xr.Dataset, name: str, wanted: float, confidence: float) -> xr.Dataset:
    """One requirement's findings at each setting."""
    values, samples, settings = runs[name], len(plan.starts), tuple(plan.over)
    across, shape = values.dims[len(settings) :], values.shape[: len(settings)]
    met = (excess(values).values <= 0).ravel().astype(np.int8)
    hits = Census(2, samples, SCRAMBLES).of(met, 0)[:, 1].reshape(*shape, SCRAMBLES)
    rate = hits.sum(axis=-1) / samples
    low, high = interval(hits, samples, getattr(plan.starts, "sampling", "random"), confidence)
    if isinstance(plan.starts, Grid) or samples == 1:
        low = high = np.full(shape, np.nan)
    unsure = (wanted < 1) & (low < wanted)
    worst = worst_runs(runs, name, across)
    places = np.ravel_multi_index([worst[dim].values for dim in across], values.shape[len(shape) :])
    starts = [plan.starts.rows(place, place + 1) for place in np.ravel(places).tolist()]
    columns = {
        "verdict": np.where(rate < wanted, "fail", np.where(unsure, "unsure", "pass")),
        **{end: np.full(shape, values.attrs[end]) for end in ("least", "most")},
        "worst": values.variable.isel(worst).values,
        "failures": samples - hits.sum(axis=-1),
        "without_value": values.isnull().sum(across).values,
        "pass_rate": rate,
        "pass_rate_low": low,
        "pass_rate_high": high,
    }
    row = xr.Dataset({key: (settings, column) for key, column in columns.items()})
    where = np.reshape(starts, (*shape, len(plan.starts.names)))
    return row.assign(worst_start=((*settings, "varied"), where))
