"""Checks of shares, basins, refinement and streaming that are too long for the test suite.

Run `python benchmarks/scale.py NAME...`, with names from CHECKS. With none, all are run.
"""

import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import adaptivectl as ac

VAN_DER_POL_SHARE = 0.381173


class ReversedVanDerPol(ac.Plant):
    state_names = ("x1", "x2")
    input_names = ()

    def dynamics(self, t, x, u):
        return jnp.array([-x[1], x[0] + (x[0] ** 2 - 1) * x[1]])


class Cubic(ac.Plant):
    state_names = ("x",)
    input_names = ()

    def dynamics(self, t, x, u):
        return x**3 - x


def square(**options):
    return ac.Box(x1=(-3, 3), x2=(-3, 3), **options)


def pendulum():
    """The share that comes to rest, beside the bSTAB toolbox's from 10,000 random starts."""
    published = {0.11: 1, 0.16: 0.483, 0.31: 0.2756, 0.5: 0.152, 0.71: 0.0653}
    loop = ac.ClosedLoop(ac.plants.DrivenPendulum())
    bounds = dict(zip(loop.plant.state_names, [(-np.pi, np.pi), (-10, 10)], strict=True))
    box = ac.Box(bounds, samples=2**14, sampling="sobol")
    found = ac.basins(loop, box, t1=1000, over={"plant.torque": list(published)})
    table = found.sel(label=0)[["share", "share_low", "share_high", "unresolved_share"]]
    print("attractors:", found["kind"].values)
    print(table.to_dataframe().assign(published=list(published.values())))


def coverage(seeds=1000):
    """How often the 95% interval covers the Van der Pol share."""
    loop = ac.ClosedLoop(ReversedVanDerPol())
    for sampling in ("random", "sobol"):
        for samples, width in ((1024, None), (256, 0.05)):
            boxes = (square(samples=samples, seed=s, sampling=sampling) for s in range(seeds))
            found = [ac.converged_share(loop, box, t1=60, width=width) for box in boxes]
            low, high = (np.array([f[end] for f in found]) for end in ("share_low", "share_high"))
            covered = np.mean((low <= VAN_DER_POL_SHARE) & (high >= VAN_DER_POL_SHARE))
            used = np.mean([f.attrs["samples"] for f in found])
            print(
                f"{sampling}, width={width}: covers {covered:.1%} of {seeds} seeds, "
                f"{np.mean(high - low):.4f} wide, from {used:.0f} starts"
            )


def refinement():
    """The chain's 2048 by 2048 map, refined and in full."""
    neuron = ac.controllers.SingleNeuron(c=[1, 0.5, 0.5], eta=10)
    loop, axis = ac.ClosedLoop(ac.plants.IntegratorChain(3), neuron), np.linspace(-3, 3, 2048)
    ac.region_of_attraction(loop, ac.Grid(x1=[0], x2=[0]), t1=60)  # compiles for both
    maps, times = [], []
    for verb in (ac.refined_region, ac.region_of_attraction):
        began = time.perf_counter()
        maps.append(verb(loop, ac.Grid(x1=axis, x2=axis), t1=60, escape=50))
        times.append(time.perf_counter() - began)
    refined, full = maps
    print(
        f"{int((refined['outcome'] != full['outcome']).sum())} of {2048**2:,} cells differ; "
        f"{refined.attrs['simulated'] / 2048**2:.1%} simulated; "
        f"{times[0]:.2f} s against {times[1]:.2f} s"
    )


def van_der_pol_run():
    return ac.ClosedLoop(ReversedVanDerPol()), square(samples=10**6, sampling="sobol")


def stream_van_der_pol(folder, **options):
    return ac.stream(*van_der_pol_run(), folder, t1=60, chunk=4096, **options)


def chunks_in(folder):
    return len(list(Path(folder).glob("chunk-*")))


def kills(count=20):
    """A run that is killed at random moments, each after it has begun to write again."""
    chance, here = random.Random(0), Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", f"import scale; scale.stream_van_der_pol({folder!r})"]
        written = [0]
        for _ in range(count):
            with subprocess.Popen(command, cwd=here) as process:
                while chunks_in(folder) == written[-1] and process.poll() is None:
                    time.sleep(0.001)
                time.sleep(chance.uniform(0, 0.015))
                process.kill()
            assert process.returncode == -signal.SIGKILL, "the run ended before it was killed"
            written.append(chunks_in(folder))
        same = stream_van_der_pol(folder).equals(ac.sweep(*van_der_pol_run(), t1=60))
        print(f"killed with {written[1:]} of {chunks_in(folder)} chunks written; equal: {same}")


def cluster():
    """Two Dask workers, one of which is killed halfway."""
    from distributed import LocalCluster

    workers = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with workers, tempfile.TemporaryDirectory() as folder:
        doomed = [workers.workers[0].pid]

        def kill_one(done, total):
            if done > total / 2 and doomed:
                os.kill(doomed.pop(), signal.SIGKILL)

        result = stream_van_der_pol(folder, client=workers.scheduler_address, progress=kill_one)
        print(f"killed: {not doomed}; equal: {result.equals(ac.sweep(*van_der_pol_run(), t1=60))}")


def hundred_million():
    """Time and peak memory against the number of starts. It needs 3 GB of disk."""
    loop, options = ac.ClosedLoop(Cubic()), {"t1": 8, "tolerance": 0.05, "escape": 3, "rtol": 1e-3}
    ac.sweep(loop, ac.Box(x=(-2, 2)), **options)
    for samples in (10**6, 10**7, 10**8):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            result = ac.stream(loop, ac.Box(x=(-2, 2), samples=samples), folder, **options)
            seconds = time.perf_counter() - began
            share = ac.share_of(result)["share"].item()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{samples:,} starts: {seconds:.2f} s, peak {peak:.2f} GB, share {share:.5f}")


CHECKS = {f.__name__: f for f in (hundred_million, pendulum, coverage, refinement, kills, cluster)}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        print(f"{name}: {CHECKS[name].__doc__}", flush=True)
        CHECKS[name]()
