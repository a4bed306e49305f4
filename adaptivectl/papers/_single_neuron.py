"""The single-neuron paper: its integrator chains here, and its cart-pendulum comparison."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ..controllers import SingleNeuron
from ..loop import ClosedLoop, Outcome, metrics
from ..plants import IntegratorChain
from ..plots import estimate_over_map, overlay, trajectory
from ..plots._style import panels, title
from ..runs._simulate import Run, simulate
from ..runs._starts import Grid
from ..runs._sweep import region_of_attraction
from ._cart_comparison import cart_comparison
from ._comparison import Claim, Comparison, Table
from ._lyapunov import lyapunov_estimate
from ._neuron_design import routh_hurwitz, slow_model, smallest_learning_rate

_TITLE = "Asymptotic Stabilization of Chain Integrator Systems via Adaptive Neural Control"
_DURATION = 100.0
_TOLERANCE = 1e-3
_TIMES = np.linspace(0, _DURATION, 10_001)
_BANDS = (0.02, 0.05)
_APPROXIMATE = 0.1  # the share allowed to a value that the paper marks as approximate


class _Example(NamedTuple):
    """`figures` numbers the paper's plots of the states, the input, the surface and the weights."""

    name: str
    section: str
    table: int
    figures: tuple[int, int, int | None, int]
    shown: float
    c: tuple[float, ...]
    eta: float
    start: tuple[float, ...]

    @property
    def loop(self) -> ClosedLoop:
        return ClosedLoop(IntegratorChain(len(self.c)), SingleNeuron(self.c, self.eta))


_CUBIC, _QUINTIC = (1, 0.5, 0.5), (1, 0.2, 0.1, 0.1, 0.2)
_EXAMPLES = (
    _Example("Example 1", "3.1", 1, (1, 3, 2, 4), 15, _CUBIC, 10, (0.4, -0.2, 0.1)),
    _Example("Example 2", "3.2", 2, (5, 7, 6, 8), 15, _CUBIC, 10, (0.8, 0.4, 0.2)),
    _Example("Example 3", "3.3", 3, (9, 11, 10, 12), 60, _CUBIC, 0.5, (0.4, -0.2, 0.1)),
    _Example(
        "Fifth order", "3.5", 6, (17, 19, None, 18), 25, _QUINTIC, 5, (0.1, -0.1, 0.1, 0.1, -0.2)
    ),
)
# The peak input, and the settling times of the state and the surface.
_TABLE_4 = {"Example 1": (0.18, 8, 1.5), "Example 2": (1, 10, 2), "Example 3": (0.46, 40, 35)}
_STARTS_INSIDE = {"Example 1": True, "Example 2": False, "Fifth order": True}


def reproduce() -> Comparison:
    runs = {
        e.name: simulate(e.loop, e.start, t1=_DURATION, ts=_TIMES, tolerance=_TOLERANCE)
        for e in _EXAMPLES
    }
    claims, figures, tables = [], {}, {}
    for example in _EXAMPLES:
        claims += _stability_claims(example, runs[example.name])
        numbers = [number for number in example.figures if number]
        stem = f"figures-{min(numbers):02}-{max(numbers):02}"
        figures[stem] = _responses(example, runs[example.name])
        tables[f"table-{example.table}"] = _settings(example)
    performance, tables["table-4"] = _performance(runs)
    cart = cart_comparison()
    region, region_figure, coverage = _region(_EXAMPLES[0])
    ours = {"slow-model": _beside_slow_model(runs), "region": region_figure}
    return Comparison(
        _TITLE,
        [*claims, *performance, *cart.claims, region],
        dict(sorted({**figures, **cart.figures}.items())) | ours,
        dict(sorted({**tables, **cart.tables}.items())) | {"region": coverage},
    )


def _stability_claims(example: _Example, run: Run) -> list[Claim]:
    source, name, outcome = f"Section {example.section}", example.name, Outcome(int(run.outcome))
    test = routh_hurwitz(example.c)
    claims = [
        Claim.that(
            source,
            f"{name}: the state",
            "converges",
            outcome.name.lower(),
            holds=outcome == Outcome.CONVERGED and test.is_stable,
            criterion=f"c is Hurwitz, and the norm stays below {_TOLERANCE} from "
            f"{0.9 * _DURATION:g} s",
            note=f"It does from {run.settling_time:.3g} s. Eta is {example.eta:g}, and the loop is "
            f"stable at zero weights above {smallest_learning_rate(run.loop):.4g}.",
        )
    ]
    if name in _STARTS_INSIDE:
        ratio = float(lyapunov_estimate(run.loop, q=1).ratio(example.start))
        effort = abs(np.sum(np.divide(example.start, example.c)))
        claims.append(
            Claim.that(
                source,
                f"{name}: the start and the region of eq. 27",
                "inside" if _STARTS_INSIDE[name] else "outside",
                "inside" if ratio <= 1 else "outside",
                holds=(ratio <= 1) == _STARTS_INSIDE[name],
                criterion="the same side of the ellipsoid for Q = I",
                note=f"x'Px is {ratio:.4g} times the level. The paper gives no Q, and tests only "
                f"abs(sum(x / c)), which is {effort:.3g}.",
            )
        )
    return claims


def _settings(example: _Example) -> Table:
    rows: list[tuple[str, object]] = [(f"c{k + 1}", value) for k, value in enumerate(example.c)]
    rows += [("eta", example.eta), ("epsilon", 1 / example.eta), ("initial weights", 0)]
    rows += [(f"x{k + 1}(0)", value) for k, value in enumerate(example.start)]
    return Table(f"Table {example.table}: {example.name.lower()}", ("Setting", "Value"), rows)


def _measured(run: Run, share: float, surface_band: float) -> dict[str, float]:
    wanted = {
        "input": metrics.peak("u"),
        "surface": metrics.peak("s"),
        "state settles": metrics.settling_time("x", share=share),
        "surface settles": metrics.settling_time("s", band=surface_band),
    }
    return {name: float(value) for name, value in run.measure(wanted).items()}


def _performance(runs: dict[str, Run]) -> tuple[list[Claim], Table]:
    claims, rows = [], []
    for name, (peak, *times) in _TABLE_4.items():
        peaks = _measured(runs[name], 1.0, 1.0)
        by_band = [_measured(runs[name], band, band * peaks["surface"]) for band in _BANDS]
        note = "The paper marks its value as approximate."
        quantity = f"{name}: peak input"
        claims.append(
            Claim.near("Table 4", quantity, peak, peaks["input"], share=_APPROXIMATE, note=note)
        )
        row = [name, peak, peaks["input"]]
        for what, published in zip(("state", "surface"), times, strict=True):
            ours = [measured[f"{what} settles"] for measured in by_band]
            row += [published, *ours]
            claims.append(
                Claim.incomparable(
                    "Table 4",
                    f"{name}: settling time of the {what} (s)",
                    published,
                    ", ".join(f"{t:.2f} ({b:.0%})" for t, b in zip(ours, _BANDS, strict=True)),
                    reason="The paper gives no band. Ours are shares of the "
                    + ("largest initial state." if what == "state" else "surface's peak."),
                )
            )
        rows.append(row)
    kinds = ("paper", *(f"{band:.0%} band" for band in _BANDS))
    columns = ["Example", "Peak input: paper", "Peak input: ours"]
    columns += [f"{what} settles (s): {kind}" for what in ("State", "Surface") for kind in kinds]
    return claims, Table("Table 4: the three examples", columns, rows)


def _responses(example: _Example, run: Run) -> Figure:
    figure, axes = panels(None, 4, columns=2, size=(4.8, 2.9))
    order = np.argsort([number or np.inf for number in example.figures]).argsort()
    axes = [axes[place] for place in order]
    trajectory(run, axes)
    subjects = ("states", "input", "sliding surface", "weights, the bias last")
    for each, number, subject in zip(axes, example.figures, subjects, strict=True):
        title(each, f"Figure {number}: {subject}" if number else f"Not in the paper: {subject}")
        each.set_xlim(0, 2 if number == 2 else example.shown)
    figure.suptitle(f"{example.name}: eta = {example.eta:g}, x(0) = {example.start}")
    return figure


def _beside_slow_model(runs: dict[str, Run]) -> Figure:
    fast, slow = _EXAMPLES[0], _EXAMPLES[2]
    shown = {
        "slow model": simulate(slow_model(fast.loop), fast.start, t1=_DURATION, ts=_TIMES),
        **{f"eta = {example.eta:g}": runs[example.name] for example in (fast, slow)},
    }
    figure = overlay(shown, signals=["x1", "u"])
    figure.axes[0].set_xlim(0, 20)
    figure.suptitle("Not in the paper: the slow model beside the full loop", fontsize="medium")
    return figure


def _region(example: _Example) -> tuple[Claim, Figure, Table]:
    axis, rates = np.linspace(-3, 3, 128), [2, 10, 50]
    sampled = region_of_attraction(
        example.loop, Grid(x1=axis, x2=axis), t1=60, over={"controller.eta": rates}, escape=50
    )
    estimate = lyapunov_estimate(example.loop, q=1)
    check = estimate.check(sampled)
    figure = estimate_over_map(sampled, estimate)
    figure.suptitle("Not in the paper: its estimate over a sampled map, at x3 = 0")
    failing = check.diverged + check.undecided + check.failed
    claim = Claim.that(
        "Eq. 27",
        "Starts in the ellipsoid, for Q = I and eta = 2, 10 and 50",
        "all converge",
        f"{int((check.inside - failing).sum())} of {int(check.inside.sum())} converge",
        holds=check.inside.all() and not failing.any(),
        criterion="every sampled start in it converges",
        note=f"It covers {float(check.coverage.max()):.1%} or less of the converged starts on a "
        "128 by 128 grid over [-3, 3] at x3 = 0. Samples are evidence, not proof.",
    )
    converged = (sampled["outcome"] == Outcome.CONVERGED).sum(("x1", "x2"))
    columns = ("Eta", "Converged starts", "Starts in the estimate", "Of those, not converged")
    rows = list(zip(rates, converged.data, check.inside.data, failing.data, strict=True))
    return claim, figure, Table("Not in the paper: the estimate against samples", columns, rows)
