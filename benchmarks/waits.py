"""Where users wait: first calls, a second command, long tables and decompositions.

With `--reproduce`, it also times `adaptivectl reproduce`, which takes some minutes.
"""

import harness  # isort: skip
import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import adaptivectl as ac

harness.use_cores(len(harness.CORES))  # before JAX starts its threads

LAG = ac.plants.StateSpace(a=-1, b=1)
CHAIN = ac.ClosedLoop(ac.plants.IntegratorChain(3), ac.controllers.SingleNeuron([1, 0.5, 0.5], 10))
STARTS = ac.Box(x1=(-1, 1), samples=200)
END = {"end": ac.metrics.final("x1")}
IMPORTS = (
    "import jax, diffrax, xarray, io, matplotlib.figure as f; f.Figure().savefig(io.BytesIO())"
)


class Allocator(ac.Controller):
    """Shares a demand among three actuators, whose effects depend on the state."""

    def law(self, t, y, state, r):
        effects = jnp.array([[1, y[0], 0.5], [y[1], 2, y[0]]])
        gain = jnp.linalg.eigvalsh(effects @ effects.T)[0]
        return -gain * jnp.linalg.pinv(effects) @ y


class Sign(ac.Controller):
    def law(self, t, y, state, r):
        return -jnp.sign(y)


def logged(rows):
    times = np.linspace(0, 50, rows)
    return ac.ClosedLoop(LAG, disturbance=ac.waveforms.Table(times, np.sin(times)))


def with_long_table():
    return ac.sweep(logged(50_000), STARTS, t1=50, metrics=END)


def with_swept_table():
    loop = logged(10_001)
    over = {"disturbance.values": np.outer([1, 2, 3, 4], loop.disturbance.values)}
    return ac.sweep(loop, t1=50, over=over, metrics=END)


def allocating(engine="lanes"):
    plant = ac.plants.StateSpace(a=np.zeros((2, 2)), b=[[1, 0, 0.5], [0, 2, 0]])
    return ac.sweep(ac.ClosedLoop(plant, Allocator()), STARTS, t1=10, metrics=END, engine=engine)


def through_a_delay():
    def cost(gain):
        law = ac.controllers.StateFeedback(gain)
        loop = ac.ClosedLoop(LAG, law, hardware=ac.Hardware(delay=1.0))
        return (ac.simulate(loop, [1.0], t1=10).x ** 2).sum()

    return np.asarray(jax.grad(cost)(jnp.array([[0.5]])))


def sliding():
    return np.asarray(ac.simulate(ac.ClosedLoop(LAG, Sign()), [1.0], t1=5).x)


def aircraft_in_reverse():
    loop, options = ac.studies.morphing_aircraft_loop(), {"t1": 2, "mode": "reverse"}
    return ac.gradient(loop, cost=ac.metrics.itse("u"), wrt="reference.frequency", **options)


FIRST_CALLS = {
    "A map of the chain": (5, lambda: ac.region_of_attraction(CHAIN, STARTS, t1=60, escape=50)),
    "Its gradient": (
        5,
        lambda: ac.gradient(CHAIN, STARTS, t1=20, cost=ac.metrics.itse("u"), wrt="controller.eta"),
    ),
    "A table of 50,000 rows": (5, with_long_table),
    "A swept table of 10,001 rows": (10, with_swept_table),
    "`pinv` and `eigh` in a law": (5, allocating),
    "`jax.grad` of `simulate` through a delay": (10, through_a_delay),
    "`simulate` of the chain": (5, lambda: np.asarray(ac.simulate(CHAIN, [1, 0, 0], t1=20).x)),
    "`simulate` of a loop that slides": (5, sliding),
    "The aircraft in reverse mode": (10, aircraft_in_reverse),
}


def command(*words, cache=""):
    env = os.environ | {"ADAPTIVECTL_CACHE": cache}
    return subprocess.run([sys.executable, *words], env=env, check=True, capture_output=True).stdout


def first_calls():
    """Each in a new process, with no cache. Imports are not counted."""
    rows = [
        [name, f"{float(command(__file__, '--first', name)):.1f}", target]
        for name, (target, _) in FIRST_CALLS.items()
    ]
    harness.print_table(["First call", "Seconds", "Target"], rows)


def second_command(folder):
    axis, roa = np.linspace(-3, 3, 128), ("roa", "chain", "--out", folder, "--overwrite")
    grid, over = ac.Grid(x1=axis, x2=axis), {"controller.eta": [2, 10, 50]}
    methods = {
        "roa": lambda: command("-m", "adaptivectl", *roa, cache=f"{folder}/cache"),
        "imports": lambda: command("-c", IMPORTS),
        "map": lambda: ac.region_of_attraction(CHAIN, grid, t1=60, over=over, escape=50),
    }
    timings = harness.race(methods, rounds=3, budget=15)
    again, imports, integration = (timing.best for timing in timings.values())
    row = (timings["roa"].first, again, imports, integration, again / (imports + integration))
    harness.print_table(
        ["`roa chain`, empty cache (s)", "Again", "Imports alone", "Integration", "Ratio"],
        [[f"{value:.2f}" for value in row]],
    )


def warm_calls():
    methods = {
        "A table of 50,000 rows": with_long_table,
        "`pinv` and `eigh` in a law": allocating,
        "The same, through XLA": lambda: allocating("xla"),
    }
    harness.print_table(
        ["200 starts", "Path", "Steps a run", "Time (ms)"],
        [
            [name, t.result.path, f"{t.result['steps'].mean().item():,.0f}", f"{1e3 * t.best:.1f}"]
            for name, t in harness.race(methods).items()
        ],
    )


def main():
    print(harness.machine(), end="\n\n")
    first_calls()
    with tempfile.TemporaryDirectory() as folder:
        second_command(folder)
        if "--reproduce" in sys.argv:
            words = ("-m", "adaptivectl", "reproduce", "--out", folder)
            _, seconds = harness.timed(lambda: command(*words, cache=f"{folder}/new"))
            print(f"`adaptivectl reproduce`, with an empty cache: {seconds:.0f} s\n")
    harness.use_cores(1)
    warm_calls()


if __name__ == "__main__":
    if "--first" in sys.argv:
        _ = ac.sweep, ac.gradient, ac.simulate
        print(harness.timed(FIRST_CALLS[sys.argv[-1]][1])[1])
    else:
        main()
