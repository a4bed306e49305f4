"""The ball-and-beam paper. It gives no gains, so the controller's are ours."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..controllers import TwoStageNeural
from ..loop import ClosedLoop, Outcome, metrics
from ..loop.waveforms import Constant
from ..plants import BallAndBeam
from ..plots import overlay
from ..plots._style import legend, panels, title
from ..runs._simulate import Run, simulate
from ._comparison import Claim, Comparison, Table

_TITLE = "Burghardt and Hendzel, Adaptive Neural Network Control of Underactuated System (2012)"
_TARGET, _DURATION = 0.5, 8.0
_BAND = 0.02 * (_TARGET - 0.02)
_FULL = "PD and network"
_LEARNING_RATES = {_FULL: (0.001, 5), "PD only": (0, 0), "one learning rate": (5, 5)}
# Each panel of figure 4, with the range of its axis in the paper.
_PANELS = {
    "a": ("position and angle", (-0.2, 0.6)),
    "b": ("errors", (-0.2, 0.6)),
    "c": ("PD terms", (-2, 3)),
    "d": ("network outputs", (-0.4, 1.2)),
    "e": ("outer weights", (-0.6, 0.6)),
    "f": ("inner weights", (-0.8, 1.2)),
}


def reproduce() -> Comparison:
    runs = {
        name: simulate(
            ClosedLoop(BallAndBeam(), TwoStageNeural(learning_rate=rates), Constant(_TARGET)),
            t1=_DURATION,
            ts=np.linspace(0, _DURATION, 8001),
        )
        for name, rates in _LEARNING_RATES.items()
    }
    curves = _curves(runs[_FULL])
    variants = overlay(runs, signals=["s", "phi", "tau"])
    variants.suptitle("Not in the paper: what the network adds", fontsize="medium")
    return Comparison(
        _TITLE,
        _claims(runs, curves),
        {"figure-04": _figure(runs[_FULL], curves), "variants": variants},
        {"variants": _table(runs)},
    )


def _curves(run: Run) -> dict[str, dict[str, Any]]:
    """What each panel of figure 4 shows, scaled as the paper scales it."""
    pd, network = np.asarray(run["pd"]).T, np.asarray(run["network"]).T
    return {
        "a": {"s (m)": run["s"], "5 phi (rad)": 5 * run["phi"], "target (m)": run["reference"]},
        "b": {"position error (m)": -run["error"], "angle error (rad)": run["angle_error"]},
        "c": {"5 outer PD (N)": 5 * pd[0], "inner PD (N m)": pd[1]},
        "d": {"1000 outer output (N)": 1000 * network[0], "inner output (N m)": network[1]},
        "e": {"1000 outer weights (N)": 1000 * run["outer"]},
        "f": {"inner weights (N m)": run["inner"]},
    }


def _claims(runs: dict[str, Run], curves: dict[str, dict[str, Any]]) -> list[Claim]:
    ends = {name: float(run["s"][-1]) for name, run in runs.items()}
    note = f"The margin is 2% of the step. PD control alone ends at {ends['PD only']:.3g} m."
    claims = [
        Claim.near("Section 4", "s at 8 s (m)", _TARGET, ends[_FULL], margin=_BAND, note=note),
    ]
    note = "The range is the plot's axis, so this compares size only, and with our gains."
    for letter, (subject, axis) in _PANELS.items():
        values = np.concatenate([np.ravel(curve) for curve in curves[letter].values()])
        span = values.min(), values.max()
        claims.append(
            Claim.inside(f"Figure 4{letter}", f"Range of the {subject}", axis, span, note=note)
        )
    return [
        *claims,
        Claim.incomparable(
            "Figure 4",
            "The curves themselves",
            "plots only",
            "figure-04.png",
            reason="The paper gives no gains, learning rates, network size or first layer.",
        ),
        Claim.incomparable(
            "Figure 5",
            "The experiment",
            "plots only",
            "none",
            reason="It was measured on a rig, whose motor and friction the paper does not model.",
        ),
    ]


def _table(runs: dict[str, Run]) -> Table:
    measures = {
        "Settles, 2% band (s)": metrics.settling_time(band=_BAND),
        "s at 8 s (m)": metrics.final("s"),
        "Peak angle (rad)": metrics.peak("phi"),
        "Peak torque (N m)": metrics.peak("tau"),
    }
    rows = []
    for name, run in runs.items():
        ball = (
            f"falls off at {run.end_time:.2g} s" if run.outcome == Outcome.DIVERGED else "stays on"
        )
        rows.append((name, *_LEARNING_RATES[name], ball, *run.measure(measures).values()))
    columns = ("Controller", "Outer learning rate", "Inner learning rate", "Ball", *measures)
    return Table("Not in the paper: what the network adds", columns, rows)


def _figure(run: Run, curves: dict[str, dict[str, Any]]) -> Figure:
    figure, axes = panels(None, len(_PANELS), columns=2, size=(4.8, 2.5))
    for each, (letter, (subject, axis)) in zip(axes, _PANELS.items(), strict=True):
        lines = [
            each.plot(run.t, values, linewidth=1.2, label=name)[0]
            for name, values in curves[letter].items()
        ]
        each.axhspan(*axis, color="0.5", alpha=0.08, linewidth=0)
        each.set(xlabel="time (s)", xlim=(0, _DURATION))
        title(each, f"{letter}) {subject}")
        if len(lines) > 1:
            legend(each, lines, loc="best")
        else:
            each.set_ylabel(next(iter(curves[letter])))
    figure.suptitle("Figure 4, with our gains. The paper's axis ranges are shaded")
    return figure
