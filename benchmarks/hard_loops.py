"""The chain where it is stiff, and where it is sampled with noise."""

import functools

import harness  # isort: skip
import diffrax
import numba
import numpy as np
import optimistix
import peers
from cases import Case, chain
from equations import Equations

import adaptivectl as ac

END = {"end": ac.metrics.final("x")}


def stiff(eta):
    """A 48 by 48 map. The error is the 90th percentile in the state at t = 6."""
    axis = np.linspace(-3, 3, 48)
    y0 = np.zeros((axis.size**2, 7))
    y0[:, :2] = np.reshape(np.meshgrid(axis, axis), (2, -1)).T
    sample = y0[np.random.default_rng(0).choice(len(y0), 32, replace=False)]
    loop = chain(eta)
    equations = Equations(Case(loop, 60, [], "controller.eta", escape=50), "map")
    newton = optimistix.Newton(
        1e-6, 1e-8, optimistix.rms_norm
    )  # faster here than the default chord
    solvers = {
        "LSODA": peers.with_scipy(equations),
        "CVODES": peers.with_casadi(equations, stiff=True),
        "Kvaerno5": peers.with_diffrax(equations, solver=diffrax.Kvaerno5(root_finder=newton)),
    }
    exact = solvers["LSODA"](sample, 6, 1e-12)[:, :3]

    def error(ends):
        gaps = np.linalg.norm(ends[:, :3] - exact, axis=1) / np.linalg.norm(exact, axis=1)
        return f"{np.nanpercentile(gaps, 90):.0e}"

    methods = {name: functools.partial(solve, sample, 60, 1e-6) for name, solve in solvers.items()}
    methods["ours"] = lambda: ac.region_of_attraction(loop, y0[:, :3], t1=60, escape=50)
    timings = harness.race(methods, budget=2)
    own = len(y0) / timings["ours"].best
    failed = int((timings["ours"].result["outcome"] == ac.Outcome.FAILED).sum())
    ends = ac.sweep(loop, sample[:, :3], t1=6, escape=50, metrics=END)["end"].values
    rows = [(f"{eta:,}", f"adaptivectl ({failed} failed)", f"{own:,.0f}", "", error(ends))]
    for name, solve in solvers.items():
        rate = len(sample) / timings[name].best
        rows.append(("", name, f"{rate:,.0f}", f"{own / rate:.0f}", error(solve(sample, 6, 1e-6))))
    return rows


@numba.njit(fastmath=True)
def numba_sampled(starts, random, samples, h, noise):
    """The ISE of u. The plant takes one classical Runge-Kutta step a sample."""
    costs = np.empty(len(starts))
    for run in range(len(starts)):
        a, b, c = starts[run]
        w1 = w2 = w3 = w4 = cost = 0.0
        for _ in range(samples):
            p = a + noise * random.standard_normal()
            q = b + noise * random.standard_normal()
            r = c + noise * random.standard_normal()
            u = np.tanh(w1 * p + w2 * q + w3 * r + w4)
            change = -10 * h * (p + 2 * q + 2 * r + u) * (1 - u * u)
            w1, w2, w3, w4 = w1 + change * p, w2 + change * q, w3 + change * r, w4 + change
            c2, c4 = c + h / 2 * u, c + h * u
            b2, b3, b4 = b + h / 2 * c, b + h / 2 * c2, b + h * c2
            a += h / 6 * (b + 2 * b2 + 2 * b3 + b4)
            b += h / 6 * (c + 4 * c2 + c4)
            c, cost = c4, cost + h * u * u
        costs[run] = cost
    return costs


def sampled():
    starts = np.random.default_rng(0).uniform(-0.3, 0.3, (2048, 3))
    loop = chain().with_parameters({"hardware.sample_time": 0.01, "hardware.noise": 0.01})
    metrics = {"cost": ac.metrics.ise("u")}
    timings = harness.race(
        {
            "adaptivectl": lambda: ac.sweep(loop, starts, t1=20, metrics=metrics)["cost"].values,
            "Numba": lambda: numba_sampled(starts, np.random.default_rng(1), 2000, 0.01, 0.01),
        }
    )
    own = timings["adaptivectl"].best
    return [
        (name, f"{t.best / 2048 / 2000 * 1e9:.1f}", f"{t.best / own:.2f}", f"{t.result.mean():.4f}")
        for name, t in timings.items()
    ]


if __name__ == "__main__":
    header = ("eta", "Method", "Starts a second", "adaptivectl is faster by", "Error")
    harness.print_table(header, stiff(1000) + stiff(10_000))
    harness.print_table(
        ("Method", "ns a sample", "adaptivectl is faster by", "Mean cost"), sampled()
    )
