"""Section 4 of the morphing aircraft's paper: figures 2 to 8, and its table 2."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

import numpy as np
import xarray as xr
from jaxtyping import Array
from matplotlib.figure import Figure

from ..controllers import AircraftLaw
from ..loop import ClosedLoop, Snapshot, metrics
from ..plots._style import legend, panels
from ..runs._simulate import Run, simulate
from ..runs._sweep import sweep
from ._comparison import Claim, Comparison, Table
from ._vehicle_loops import morphing_aircraft_loop

_TITLE = (
    "Finite-Time Adaptive Reinforcement Learning Control for a Class of Morphing Unmanned "
    "Aircraft with Mismatched Disturbances and Coupled Uncertainties"
)
_DURATION, _STEADY_FROM = 20.0, 10.0
_SHOWN = np.linspace(0, _DURATION, 2001)
_PAPER_CASES = (1, 2, 3)
_ANGLES = ("attack", "sideslip", "bank")
_STAGES = ("outer", "inner")
# Table 2: steady errors and convergence times.
_RLAC = {"steady": (0.0038, 0.0024, 0.00087), "time": (0.79, 0.66, 0.82)}
_BASELINES: dict[AircraftLaw, dict[str, str]] = {
    "NNAC": {"steady": "0.007, 0.0023, 0.001", "time": "1.43, 4.19, 1.19"},
    "AFTC": {"steady": ">0.026, >0.025, >0.0026", "time": "5.81, >10, 1.9"},
}
_QUANTITIES = {"steady": "Steady error (rad)", "time": "Convergence time (s)"}
_DASHES = ("-", "--", "-.")

Results = Mapping[tuple[str, int], xr.Dataset]


def _miss(now: Snapshot) -> Array:
    return now["d2"] - now["n2"]


def _measure(loop: ClosedLoop) -> xr.Dataset:
    wanted = {
        "iae": metrics.iae(),
        "miss": metrics.rms(_miss).between(_STEADY_FROM),
        "uncertainty": metrics.rms("d2").between(_STEADY_FROM),
    }
    for k, angle in enumerate(_ANGLES):
        wanted[f"steady {angle}"] = metrics.peak(f"error[{k}]").between(_STEADY_FROM)
        wanted[f"time {angle}"] = metrics.settling_time(f"error[{k}]", final=0, share=0.1)
    return sweep(loop, t1=_DURATION, metrics=wanted).squeeze()


def _by_angle(found: xr.Dataset, key: str) -> np.ndarray:
    return np.array([found[f"{key} {angle}"] for angle in _ANGLES])


def _listed(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.3g}" if np.isfinite(value) else "never" for value in values)


def reproduce() -> Comparison:
    results = {
        (law, case): _measure(morphing_aircraft_loop(law, case=case))
        for law in get_args(AircraftLaw)
        for case in (*_PAPER_CASES, 4)
    }
    cases = {
        f"case {case}": simulate(morphing_aircraft_loop(case=case), t1=_DURATION, ts=_SHOWN)
        for case in _PAPER_CASES
    }
    laws = {"RLAC": cases["case 1"]} | {
        law: simulate(morphing_aircraft_loop(law), t1=_DURATION, ts=_SHOWN) for law in _BASELINES
    }
    figures = {
        "figure-02": _tracking(cases, "Figure 2. RLAC's tracking in the three cases"),
        "figure-03": _estimates(cases, "bound", "bound", "Figure 3. The disturbance bounds"),
        "figure-04": _estimates(
            cases, "learner_actor", "norm of the weights", "Figure 4. The actors' weights"
        ),
        "figure-05": _estimates(
            cases, "learner_critic", "norm of the weights", "Figure 5. The critics' weights"
        ),
        "figure-06": _control(laws["RLAC"]),
        "figure-07": _tracking(laws, "Figure 7. The three laws' tracking in case 1"),
        "figure-08": _total_error(laws),
    }
    claims = [
        *_accuracy_claims(results),
        _bounded_claim(cases.values()),
        *_ranking_claims(results),
        _learning_claim(results),
        _power_claim(results),
    ]
    return Comparison(_TITLE, claims, figures, {"table-2": _table(results)})


def _accuracy_claims(results: Results) -> list[Claim]:
    worst = {
        key: np.max([_by_angle(results["RLAC", case], key) for case in _PAPER_CASES], axis=0)
        for key in _QUANTITIES
    }
    claims = [
        Claim.that(
            "Figure 2",
            "RLAC's largest steady error in cases 1 to 3 (rad)",
            "under 0.001",
            worst["steady"].max(),
            holds=worst["steady"].max() < 0.001,
            criterion="under 0.001",
            note="The uncertainties of these cases are tiny. In our harder case 4 it is "
            f"{_by_angle(results['RLAC', 4], 'steady').max():.2g}.",
        )
    ]
    for key, quantity in _QUANTITIES.items():
        claims.append(
            Claim.that(
                "Table 2",
                f"{quantity} of RLAC in each angle, at worst over cases 1 to 3",
                _listed(_RLAC[key]),
                _listed(worst[key]),
                holds=(worst[key] <= _RLAC[key]).all(),
                criterion="no worse than published",
                note="They serve only as bounds: the aerodynamics and the reference are ours.",
            )
        )
        claims += [
            Claim.incomparable(
                "Table 2",
                f"{quantity} of {law} in each angle, case 1",
                published[key],
                _listed(_by_angle(results[law, 1], key)),
                reason=f"The paper gives neither the law nor the gains of {law}. Ours is tuned.",
            )
            for law, published in _BASELINES.items()
        ]
    return claims


def _size(run: Run, name: str) -> np.ndarray:
    return np.linalg.norm(np.reshape(np.asarray(run[name]), (len(_SHOWN), -1)), axis=1)


def _bounded_claim(runs: Iterable[Run]) -> Claim:
    parts = ("bound", "learner_actor", "learner_critic")
    sizes = np.array([_size(run, f"{s}_{p}") for run in runs for s in _STAGES for p in parts])
    late = _SHOWN >= _STEADY_FROM
    growth = np.max(sizes[:, late].max(axis=1) / sizes[:, ~late].max(axis=1))
    return Claim.that(
        "Figures 3 to 5",
        "Peak of any estimate in the last 10 s, over its peak in the first",
        "all bounded",
        growth,
        holds=growth <= 1,
        criterion="at most 1",
    )


def _ranking_claims(results: Results) -> list[Claim]:
    claims = []
    for key, quantity in _QUANTITIES.items():
        worst = {law: _by_angle(results[law, 1], key).max() for law in ("RLAC", *_BASELINES)}
        order = sorted(worst, key=worst.__getitem__)
        claims.append(
            Claim.that(
                "Figures 7 and 8",
                f"{quantity} in the worst angle, case 1, best law first",
                ", ".join(worst),
                ", ".join(f"{law} {worst[law]:.2g}" for law in order),
                holds=order == list(worst),
                criterion="the same order",
                note="The baselines are our own, and were tuned. RLAC has the paper's gains.",
            )
        )
    return claims


def _learning_claim(results: Results) -> Claim:
    share = {
        law: float(results[law, 4]["miss"] / results[law, 4]["uncertainty"])
        for law in ("RLAC", "RLAC-E")
    }
    change = [float(results["RLAC", c]["iae"] / results["FROZEN", c]["iae"]) - 1 for c in (1, 4)]
    return Claim.that(
        "Section 4",
        "Share of the unknown angular acceleration that RLAC's estimate misses, in our case 4",
        "quickly compensated",
        share["RLAC"],
        holds=share["RLAC"] < 0.5,
        criterion="under a half",
        note=f"The actor-critic changes the IAE by {change[0]:+.1%} in case 1 and {change[1]:+.1%} "
        f"in case 4. Taught by the tracking error (RLAC-E), it misses {share['RLAC-E']:.0%}.",
    )


def _power_claim(results: Results) -> Claim:
    raised = _measure(morphing_aircraft_loop().with_parameters({"controller.power": 1}))
    low, high = (_by_angle(found, "time").max() for found in (results["RLAC", 1], raised))
    return Claim.that(
        "Remark 7",
        "Convergence time (s) as the power l rises from 0.9 to 1",
        "falls",
        f"{low:.2f} to {high:.2f}",
        holds=high < low,
        criterion="falls",
        note="A power below 1 raises the gain on errors smaller than 1.",
    )


def _table(results: Results) -> Table:
    rows = [
        [law, case, *(_listed(_by_angle(found, key)) for key in _QUANTITIES), float(found["iae"])]
        for (law, case), found in results.items()
    ]
    caption = "Table 2, for attack, sideslip and bank. FROZEN, RLAC-E and case 4 are our additions"
    return Table(caption, ["Law", "Case", *_QUANTITIES.values(), "IAE (rad s)"], rows)


def _draw(ax: Any, curves: Mapping[str, Any], ylabel: str) -> list[Any]:
    ax.set(xlabel="time (s)", ylabel=ylabel)
    return [
        ax.plot(_SHOWN, values, linestyle=dashes, linewidth=1.2, label=name)[0]
        for dashes, (name, values) in zip(_DASHES, curves.items(), strict=True)
    ]


def _tracking(runs: Mapping[str, Run], caption: str) -> Figure:
    figure, axes = panels(None, 6, size=(3.7, 2.6))
    reference = np.degrees(next(iter(runs.values()))["reference"])
    for k, angle in enumerate(_ANGLES):
        angles = {name: np.degrees(run.x[:, k]) for name, run in runs.items()}
        lines = _draw(axes[k], angles, f"{angle} (degrees)")
        lines += axes[k].plot(_SHOWN, reference[:, k], ":", color="0.2", label="reference")
        errors = {name: run["error"][:, k] for name, run in runs.items()}
        _draw(axes[k + 3], errors, f"error in {angle} (rad)")
        axes[k + 3].set_yscale("symlog", linthresh=1e-4)
    legend(figure, lines)
    figure.suptitle(caption)
    return figure


def _estimates(runs: Mapping[str, Run], part: str, quantity: str, caption: str) -> Figure:
    figure, axes = panels(None, 2)
    for ax, stage in zip(axes, _STAGES, strict=True):
        sizes = {name: _size(run, f"{stage}_{part}") for name, run in runs.items()}
        lines = _draw(ax, sizes, f"{quantity}, {stage} stage")
    legend(figure, lines)
    figure.suptitle(caption)
    return figure


def _control(run: Run) -> Figure:
    figure, (moments, deflections) = panels(None, 2)
    turns = ("roll", "yaw", "pitch")
    _draw(moments, dict(zip(turns, run["control_moment"].T, strict=True)), "moment (N m)")
    angles = dict(zip(turns, np.degrees(run.u.T), strict=True))
    legend(figure, _draw(deflections, angles, "deflection (degrees)"))
    figure.suptitle("Figure 6. RLAC's control moments and deflections in case 1")
    return figure


def _total_error(runs: Mapping[str, Run]) -> Figure:
    figure, (ax,) = panels(None, size=(6.4, 3.6))
    errors = {name: _size(run, "error") + _size(run, "z2") for name, run in runs.items()}
    legend(ax, _draw(ax, errors, "|z1| + |z2| (rad and rad/s)"))
    ax.set_yscale("log")
    figure.suptitle("Figure 8. The three laws' tracking error in case 1")
    return figure
