"""The single-neuron paper's section 3.4: four controllers on the cart-pendulum."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from scipy.integrate import cumulative_trapezoid

from ..controllers import LQR, NestedSaturation, SingleNeuron, SlidingMode, StateFeedback
from ..loop import ClosedLoop, metrics
from ..plants import CartPendulum
from ..plots import overlay
from ..plots._style import panels, title
from ..runs._compare import compare
from ._comparison import Claim, Comparison, Table

_NEURON = "single neuron"
_DURATION, _SHOWN = 100.0, 50.0
_LQR_GAIN = (1, 3, 4.2, 3)
_SATURATION_GAIN = (14 * 2**1.5) ** -0.5
_TABLE_5 = {_NEURON: 0.04001, "LQR": 0.30598, "nested saturation": 0.07111, "sliding mode": 0.80324}
_IMPROVEMENTS = {"LQR": 86.92, "nested saturation": 43.73, "sliding mode": 95.02}
_NOTES = {
    "LQR": "It uses the printed gain, which is rounded.",
    "nested saturation": "It uses the gain's formula, not the 0.150 printed beside it.",
    "sliding mode": "It uses eq. 39's bound of 2.",
}


def cart_comparison() -> Comparison:
    plant = CartPendulum()
    controllers = {
        _NEURON: SingleNeuron(c=[40, 5, 1, 1], eta=50),
        "LQR": StateFeedback(_LQR_GAIN, limit=1),
        "nested saturation": NestedSaturation([0.99, 0.49, 0.214], gain=_SATURATION_GAIN),
        "sliding mode": SlidingMode(plant, [1, 3, 3, 1], gain=2, layer=0.005, limit=2),
    }
    measures = {
        "itse": metrics.itse("u"),
        "peak": metrics.peak("u"),
        "settles": metrics.settling_time("z1"),
        "highest z1": metrics.maximum("z1"),
        "swing of w1": -1 * metrics.minimum("w1"),
        "swing of u": metrics.maximum("u"),
    }
    times = np.linspace(0, _SHOWN, 10_001)
    runs = compare(
        ClosedLoop(plant), controllers=controllers, t1=_DURATION, ts=times, metrics=measures
    )
    ours = {name: runs[name].to_series().to_dict() for name in measures}
    rows = [
        (name, published, *(ours[measure][name] for measure in ("itse", "peak", "settles")))
        for name, published in _TABLE_5.items()
    ]
    columns = ("Controller", "ITSE: paper", "ITSE: ours", "Peak input", "z1 settles, 2% band (s)")
    return Comparison(
        "Section 3.4",
        [*_effort_claims(ours["itse"]), *_ranking_claims(ours), *_design_claims(plant, ours)],
        {"figures-13-16": _figure(runs)},
        {"table-5": Table("Table 5: four controllers on the cart-pendulum", columns, rows)},
    )


def _effort_claims(itse: dict[str, float]) -> list[Claim]:
    claims = [
        Claim.near(
            "Table 5", f"ITSE: {name}", value, itse[name], share=5e-4, note=_NOTES.get(name, "")
        )
        for name, value in _TABLE_5.items()
    ]
    for name, published in _IMPROVEMENTS.items():
        saving = 100 * (1 - itse[_NEURON] / itse[name])
        quantity = f"Saving in ITSE against {name} (%)"
        claims.append(Claim.near("Section 3.4", quantity, published, saving, share=5e-4))
    return claims


def _ranking_claims(ours: dict[str, dict[str, float]]) -> list[Claim]:
    claims = []
    for source, quantity, published, measure, place in (
        ("Figure 13", "Soonest to settle z1", "sliding mode", "settles", 0),
        ("Figure 13", "Last to settle z1", _NEURON, "settles", -1),
        ("Figure 13", "Lowest peak of z1", "sliding mode", "highest z1", 0),
        ("Figure 14", "Least swing of w1 past zero", _NEURON, "swing of w1", 0),
        # The paper does not say what it means by overshoot, so both readings are reported.
        ("Figure 15", "Least overshoot of the input, as its peak", _NEURON, "peak", 0),
        (
            "Figure 15",
            "Least overshoot of the input, as its swing past zero",
            _NEURON,
            "swing of u",
            0,
        ),
    ):
        values = {name: np.nan_to_num(value, nan=np.inf) for name, value in ours[measure].items()}
        ranked = sorted(values, key=values.__getitem__)
        listed = ", ".join(f"{name} {values[name]:.3g}" for name in ranked)
        claims.append(
            Claim.that(
                source,
                quantity,
                published,
                ranked[place],
                holds=ranked[place] == published,
                criterion="the same controller" + ", with a 2% band" * (measure == "settles"),
                note=f"In order: {listed}.",
            )
        )
    return claims


def _design_claims(plant: CartPendulum, ours: dict[str, dict[str, float]]) -> list[Claim]:
    exact = np.asarray(LQR(plant).gain[0])
    strongest = max(ours["peak"], key=ours["peak"].__getitem__)
    return [
        Claim.that(
            "Section 3.4",
            "LQR gain for Q = I and R = 1",
            ", ".join(f"{value:g}" for value in _LQR_GAIN),
            ", ".join(f"{value:.5g}" for value in exact),
            holds=all(
                round(value, 1 if printed % 1 else 0) == printed
                for value, printed in zip(exact, _LQR_GAIN, strict=True)
            ),
            criterion="equal when rounded to the digits printed",
        ),
        Claim.near(
            "Section 3.4",
            "Nested saturation gain, sqrt(1 / (14 * 2^1.5))",
            0.150,
            _SATURATION_GAIN,
            margin=5e-4,
        ),
        Claim.inside(
            "Section 3.4",
            "Peak input of the four, which are said to share one bound",
            (0, 1),
            ours["peak"][strongest],
            note=f"The peak is that of {strongest}.",
        ),
    ]


def _figure(runs: xr.Dataset) -> Figure:
    figure, axes = panels(None, 4, columns=2, size=(4.8, 2.9))
    effort = runs["u"].copy(data=cumulative_trapezoid(runs["u"] ** 2 * runs.t, runs.t, initial=0))
    overlay(runs.assign(ITSE=effort), axes, signals=["z1", "w1", "u", "ITSE"])
    subjects = ("state z1", "state w1", "input, first 10 s", "ITSE of the input so far")
    for number, (each, subject) in enumerate(zip(axes, subjects, strict=True), start=13):
        title(each, f"Figure {number}: {subject}")
    axes[2].set_xlim(0, 10)
    figure.suptitle("Four controllers on the cart-pendulum")
    return figure
