"""The GPU tests, and then the GPU kernel against its peers at equal measured error.

    python benchmarks/gpu.py [--out FOLDER] [--assemble] [--no-tests] [ROW ...]

Error is measured as in `suite.py`. Rows compile side by side, and are then timed one at a time.
`--assemble` needs ptxas and no GPU, and prints what each kernel asks of an H100.
"""

import os

import harness

harness.use_cores(len(harness.CORES))
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

# ruff: noqa: E402
import argparse
import dataclasses
import functools
import importlib.util
import multiprocessing
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import equinox as eqx
import gpu_peers
import jax
import numpy as np
import peers
from cases import CASES
from equations import Equations
from suite import EFFORT, SAMPLE, SLACK, ours

import adaptivectl as ac
from adaptivectl.compiler import Program, gpus
from adaptivectl.compiler.targets._machine import GPU, object_code
from adaptivectl.compiler.targets._schedule import effort
from adaptivectl.compiler.targets.ptx._code import Code
from adaptivectl.engine.backends._batch import Problem
from adaptivectl.runs._plan import Plan
from adaptivectl.runs._sweep import Sweep

# The case, the task, and the number of starts.
ROWS = {
    "map": ("chain", "map", 1024**2),
    "metric": ("chain", "metric", 1024**2),
    "gradient": ("chain", "gradient", 512**2),
    "aircraft": ("aircraft", "map", 256**2),
}
RTOLS = {"float64": 1e-6, "float32": 1e-5}
PEER_RTOLS = {"float64": 10.0 ** -np.arange(3, 11), "float32": [1e-3, 1e-4, 1e-5, 1e-6]}
MAP_SIZES = 10 ** np.arange(4, 9)
# The slower methods get this share of the starts, which is still enough to keep them busy.
SHARES = {"XLA path": 4, "vmap(diffeqsolve)": 4, "CPU, all cores": 4}
LONGEST_COMPILE, KERNEL = 130, "adaptivectl"
ROOT = Path(__file__).parents[1]


def starts_of(row, case, count):
    if row != "map":
        return case.starts(count)
    axis = np.linspace(-3, 3, round(count**0.5))
    return ac.Grid(x1=axis, x2=axis)


class Row:
    """Each method returns the number of its starts, its error, its rtol and a run to time."""

    def __init__(self, row, precision):
        name, self.task, self.count = ROWS[row]
        self.row, self.precision, self.case = row, precision, CASES[name]()
        self.sample = self.case.starts(SAMPLE)
        self.exact = ours(self.case, self.task, self.sample, True, 1e-11).reshape(SAMPLE, -1)
        self.our_error = self.error(self.run(self.sample, answer=True))

    def run(self, starts, **options):
        options |= {"rtol": RTOLS[self.precision], "precision": self.precision}
        return ours(self.case, self.task, starts, **options)

    def error(self, values):
        gaps = np.linalg.norm(np.reshape(values, self.exact.shape) - self.exact, axis=1)
        return float(np.nanpercentile(gaps / np.linalg.norm(self.exact, axis=1), 90))

    def own(self, count, **options):
        starts = starts_of(self.row, self.case, count)
        self.run(starts_of(self.row, self.case, SAMPLE), **options)
        return count, self.our_error, RTOLS[self.precision], lambda: self.run(starts, **options)

    def peer(self, count, make):
        def cast(leaf):
            return np.asarray(leaf, self.precision) if eqx.is_inexact_array(leaf) else leaf

        starts, case = starts_of(self.row, self.case, count), self.case
        if self.row == "map":
            starts = np.pad(starts.rows(0, count), ((0, 0), (0, 1)))
        precise = functools.partial(jax.enable_x64, self.precision == "float64")
        with precise():
            case = dataclasses.replace(case, loop=jax.tree.map(cast, case.loop))
            equations = Equations(case, self.task)
            solve = make(equations)
            y0, tiled = (
                np.asarray(equations.initials(cast(each)))
                for each in (starts, np.resize(self.sample, starts.shape))
            )
            horizon = case.t1 / (10 if self.task == "map" else 1)
            for rtol in PEER_RTOLS[self.precision]:
                error = self.error(solve(tiled, horizon, rtol)[:SAMPLE, equations.answer])
                if error <= SLACK * self.our_error:
                    break

        def run():
            with precise():
                return solve(y0, case.t1, rtol)

        return count, error, rtol, run

    def methods(self):
        numba = functools.partial(gpu_peers.with_numba_cuda, precision=self.precision)
        vmap = functools.partial(peers.with_diffrax, mapping="vmap")
        methods = {
            KERNEL: functools.partial(self.own, device="gpu", engine="native"),
            "Numba CUDA": functools.partial(self.peer, make=numba),
            "XLA path": functools.partial(self.own, device="gpu", engine="xla"),
            "vmap(diffeqsolve)": functools.partial(self.peer, make=vmap),
            "CPU, all cores": self.own,
        }
        if self.precision == "float64" and importlib.util.find_spec("warp"):
            fused = functools.partial(peers.with_gradsolve, device="cuda")
            methods["gradsolve"] = functools.partial(self.peer, make=fused)
        return methods


def best_seconds(run):
    return harness.race({"": run}, rounds=3, budget=1)[""].best


def measure(row, precision, parent):
    """In a process of its own: compile, wait for a turn, and send each line of the table."""
    deadline, ready = time.monotonic() + LONGEST_COMPILE, {}
    work = Row(row, precision)

    def prepare(name, method):
        try:
            ready[name] = method(work.count // SHARES.get(name, 1))
        except Exception as error:  # a peer that is absent or cannot take the model
            ready[name] = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:100]}"

    methods = work.methods()
    threads = [threading.Thread(target=prepare, args=m, daemon=True) for m in methods.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    parent.send("compiled")
    parent.recv()
    rates, label = {}, f"{row}, {precision}"
    for name in methods:
        found = ready.get(name, f"not compiled in {LONGEST_COMPILE} s")
        if isinstance(found, str):
            parent.send((label, name, "", "", "", found, ""))
            continue
        count, error, rtol, run = found
        rates[name] = count / best_seconds(run)
        ratio = f"{rates[KERNEL] / rates[name]:.2f}" if KERNEL in rates else ""
        figures = f"{count:,}", f"{rtol:.0e}", f"{error:.0e}", f"{rates[name]:,.0f}"
        parent.send((label, name, *figures, ratio))
    for size in MAP_SIZES if row == "map" and KERNEL in rates else ():
        grid = starts_of(row, work.case, size)
        rate = len(grid) / best_seconds(functools.partial(work.run, grid, device="gpu"))
        parent.send((label, KERNEL, f"{len(grid):,}", "", "", f"{rate:,.0f}", ""))
    parent.send(None)
    os._exit(0)  # a peer may still be compiling


def race(rows, write):
    context, workers = multiprocessing.get_context("spawn"), []
    for job in rows:
        own, theirs = context.Pipe()
        context.Process(target=measure, args=(*job, theirs), daemon=True).start()
        theirs.close()
        workers.append(own)
    for worker in workers:
        worker.recv()
    for worker in workers:
        worker.send("go")
        for line in iter(worker.recv, None):
            write(line)


def assembled(row, precision):
    name, task, _ = ROWS[row]
    case, differentiated = CASES[name](), task == "gradient"
    over = {case.gain: [case.loop.parameters[case.gain]]} if differentiated else None
    plan = Plan(case.loop, starts_of(row, case, 1), over)
    metrics = {} if task == "map" else {"effort": EFFORT}
    sweep = Sweep(plan, case.t1, metrics, {"escape": case.escape})
    lanes = Problem(sweep.trial, sweep.accuracy, precision).lanes((0,) * differentiated, False)
    with jax.enable_x64(precision == "float64"):
        program = Program(lanes, jax.ShapeDtypeStruct((plan.width,), precision))
    code = Code(program)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_bytes(object_code(code.ir, GPU))
        command = ["ptxas", "-v", "-arch=sm_90", "k.ptx", "-o", "k.cubin"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers = re.search(r"Used (\d+) registers", log)[1]
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    operations = effort([program.done_next, *program.following.values()]).operations
    return (
        f"{row}, {precision}",
        registers,
        f"{spills:,}",
        f"{code.thread_bytes:,}",
        f"{operations:,}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks"))
    parser.add_argument("--assemble", action="store_true")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    jobs = [(row, precision) for row in arguments.rows for precision in RTOLS]
    if arguments.assemble:
        header = "Kernel", "Registers", "Bytes spilled", "Bytes a thread", "Instructions a step"
        harness.print_table(header, [assembled(*job) for job in jobs])
        return
    cards, cores = ", ".join(gpu.name for gpu in gpus()), len(harness.CORES)
    if not arguments.no_tests:
        pytest = [sys.executable, "-m", "pytest", "-q", "-n", str(min(cores, 12)), "-m", "gpu"]
        subprocess.run(pytest, cwd=ROOT, check=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (arguments.out / "gpu.md").open("w") as table:

        def write(line):
            for file in (sys.stdout, table):
                text = line if isinstance(line, str) else f"| {' | '.join(line)} |"
                print(text, file=file, flush=True)

        write(f"{cards}; {cores} cores of {harness.machine()}\n")
        write(("Row", "Method", "Starts", "rtol", "Error", "Starts a second", "Faster by"))
        write(("---",) * 7)
        at_once = max(cores // 2, 2)
        for first in range(0, len(jobs), at_once):
            race(jobs[first : first + at_once], write)


if __name__ == "__main__":
    main()
