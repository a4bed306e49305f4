"""Time against starts, horizon and saved points, and memory against starts and samples."""

import resource

import harness  # isort: skip
import numpy as np
from cases import chain

import adaptivectl as ac

LOOP = chain()
SAMPLED = LOOP.with_parameters({"hardware.sample_time": 0.01, "hardware.noise": 0.01})


def box(samples):
    return ac.Box(x1=(-1, 1), x2=(-1, 1), samples=samples)


def saving(points):
    ts = np.linspace(0, 60, points)
    return np.asarray(ac.simulate(LOOP, [0.4, -0.2, 0.1], t1=60, ts=ts).x)


JOBS = {
    "Starts": (16_384, lambda n: ac.region_of_attraction(LOOP, box(n), t1=60)),
    "Horizon": (600, lambda t1: ac.region_of_attraction(LOOP, box(1000), t1=t1)),
    "Horizon, sampled": (60, lambda t1: ac.region_of_attraction(SAMPLED, box(1000), t1=t1)),
    "Saved points": (10_000, saving),
    "Saved points, beyond the caches": (500_000, saving),
}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory():
    ac.sweep(SAMPLED, box(100), t1=10)
    before = peak_megabytes()
    ac.sweep(SAMPLED, box(100), t1=10_000)
    print(f"A million samples a run, against a thousand: {peak_megabytes() - before:.0f} MB more")
    harness.use_cores(len(harness.CORES))
    grid = ac.Grid(x1=np.linspace(-3, 3, 2000), x2=np.linspace(-3, 3, 1000))
    roa, seconds = harness.timed(lambda: ac.region_of_attraction(LOOP, grid, t1=60, escape=50))
    result, peak = roa.nbytes / 2**20, peak_megabytes()
    print(f"Two million starts: {seconds:.1f} s, result {result:.0f} MB, peak {peak:.0f} MB\n")
    harness.use_cores(1)


def row(name, size, job):
    small, large = harness.race(
        {1: lambda: job(size), 10: lambda: job(10 * size)}, budget=2
    ).values()
    return name, f"{size:,}", f"{small.best * 1e3:.0f}", f"{large.best / small.best:.1f}"


if __name__ == "__main__":
    memory()
    header = ("Quantity", "Size", "Time (ms)", "Ten times the size takes")
    harness.print_table(header, [row(name, *job) for name, job in JOBS.items()])
