"""The main benchmark: the chain's 128 by 128 map at eta = 10, against every peer."""

import os
import subprocess
import sys
import tempfile

import harness  # isort: skip
import jax.numpy as jnp
import numpy as np
import peers
from cases import Case, chain
from equations import Equations

import adaptivectl as ac

AXIS = np.linspace(-3, 3, 128)
T1, ESCAPE, TOLERANCE, RTOL = 60, 50, 1e-3, 1e-6


class OwnChain(ac.Plant):
    state_names = ("x1", "x2", "x3")
    input_names = ("u",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], x[2], u[0]])


class OwnNeuron(ac.Controller):
    c: ac.Positive
    eta: float

    def initial_state(self, t, x, r):
        return jnp.zeros(4)

    def law(self, t, x, weights, r):
        features = jnp.append(x, 1.0)
        u = jnp.tanh(weights @ features)
        return ac.Action(u, -self.eta * (jnp.sum(x / self.c) + u) * (1 - u**2) * features)


def ours(loop, cores=1, **options):
    def run():
        harness.use_cores(cores)
        grid = ac.Grid(x1=AXIS, x2=AXIS)
        roa = ac.region_of_attraction(loop, grid, t1=T1, **({"escape": ESCAPE} | options))
        harness.use_cores(1)
        return roa["outcome"].values.ravel()

    return run


def labelled(solve, y0):
    def run():
        norms = np.linalg.norm(solve(y0, T1, RTOL)[:, :3], axis=1)
        settled = np.where(norms <= TOLERANCE, ac.Outcome.CONVERGED, ac.Outcome.UNDECIDED)
        return np.where(norms <= ESCAPE, settled, ac.Outcome.DIVERGED)

    return run


def command_line_seconds():
    """`adaptivectl roa chain` with an empty cache and again, and what merely importing takes."""
    floor = (
        "import jax, diffrax, xarray, io, matplotlib.figure as f; f.Figure().savefig(io.BytesIO())"
    )
    harness.use_cores(len(harness.CORES))
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"ADAPTIVECTL_CACHE": f"{folder}/cache"}
        roa = [f"{sys.prefix}/bin/adaptivectl", "roa", "chain", "--out", folder, "--overwrite"]

        def command(*words):
            return lambda: subprocess.run(words, env=env, check=True, capture_output=True)

        grid, over = ac.Grid(x1=AXIS, x2=AXIS), {"controller.eta": [2, 10, 50]}
        loop = chain()
        times = harness.race(
            {
                "roa": command(*roa),
                "imports": command(sys.executable, "-c", floor),
                "map": lambda: ac.region_of_attraction(loop, grid, t1=T1, over=over, escape=ESCAPE),
            },
            budget=10,
        )
    return times["roa"].first, *(timing.best for timing in times.values())


def main():
    equations = Equations(Case(chain(), T1, [], "controller.eta", ESCAPE), "map")
    y0 = np.zeros((AXIS.size**2, 7))
    y0[:, :2] = np.reshape(np.meshgrid(AXIS, AXIS, indexing="ij"), (2, -1)).T
    sample = np.random.default_rng(0).choice(len(y0), 200, replace=False)
    methods = {
        "adaptivectl": ours(chain()),
        "adaptivectl, a user's own copy": ours(
            ac.ClosedLoop(OwnChain(), OwnNeuron([1, 0.5, 0.5], 10))
        ),
        "adaptivectl, no `escape` given": ours(chain(), escape=None),
        "adaptivectl, two cores": ours(chain(), cores=2),
        "adaptivectl, XLA path": ours(chain(), engine="xla"),
        **{
            f"heyoka, batches of {width}": labelled(peers.with_heyoka(equations, width), y0)
            for width in (8, 16, 32)
        },
        "Numba": labelled(peers.with_numba(equations), y0),
        "lax.map(diffeqsolve)": labelled(peers.with_diffrax(equations), y0),
        "vmap(diffeqsolve)": labelled(peers.with_diffrax(equations, "vmap"), y0),
        "SciPy, 200 starts": labelled(peers.with_scipy(equations), y0[sample]),
        "python-control, 200 starts": labelled(peers.with_python_control(equations), y0[sample]),
    }
    timings = harness.race(methods, rounds=20, budget=4)
    tight = ours(chain(), engine="diffrax", rtol=1e-11)()

    def row(name, timing):
        labels, reference = timing.result, tight if len(timing.result) == len(y0) else tight[sample]
        rate = len(labels) / timing.best
        ratio = len(y0) / timings["adaptivectl"].best / rate
        if "escape" in name:  # it asks another question of the runs that do not converge
            labels, reference = labels == ac.Outcome.CONVERGED, reference == ac.Outcome.CONVERGED
        wrong = (labels != reference).sum()
        return name, f"{rate:,.0f}", f"{ratio:.2f}", f"{timing.compile:.1f}", wrong

    print(harness.machine(), end="\n\n")
    header = (
        "Method",
        "Starts a second",
        "adaptivectl is faster by",
        "Compile (s)",
        "Wrong labels",
    )
    harness.print_table(header, [row(*item) for item in timings.items()])
    header = ("`roa chain`, empty cache", "Again", "Imports alone", "Integration", "vmap, warm")
    seconds = (*command_line_seconds(), timings["vmap(diffeqsolve)"].best)
    harness.print_table(header, [[f"{value:.2f} s" for value in seconds]])


if __name__ == "__main__":
    main()
