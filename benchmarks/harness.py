"""Side-by-side timing. Import this first: it pins the process to one core."""

import itertools
import os
import platform
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CORES = sorted(os.sched_getaffinity(0))


def use_cores(count):
    """Pin this thread, and every thread that it starts from now on."""
    os.sched_setaffinity(0, CORES[:count])


use_cores(1)


@dataclass
class Timing:
    """`first` is the first call, with whatever it compiles; `best` is the fastest later one."""

    result: Any
    first: float
    later: list = field(default_factory=list)

    @property
    def best(self):
        return min(self.later or [self.first])

    @property
    def compile(self):
        return max(self.first - self.best, 0)


def timed(function):
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def race(methods, rounds=7, budget=5.0):
    """Time each named function, taking turns so that a noisy spell falls on all alike.

    A function must build and compile on its first call, and return finished NumPy values. Each
    is timed warm at least once, and then until it has had `rounds` or `budget` seconds.
    """
    timings = {name: Timing(*timed(function)) for name, function in methods.items()}
    for _ in range(rounds):
        for name, function in methods.items():
            if sum(timings[name].later) < budget:
                timings[name].later.append(timed(function)[1])
    return timings


def print_table(header, rows):
    """A Markdown table, ready for the performance page."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def machine():
    import jax

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    return f"{name}, Python {platform.python_version()}, JAX {jax.__version__}"
