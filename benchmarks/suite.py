"""Every case as a map, a metric sweep and a gradient, against the peers at equal measured error.

    python benchmarks/suite.py [--out FOLDER] [CASE ...]

Error is the 90th percentile, over a sample of starts, of the relative error in what the task is
after, against a run at rtol 1e-11. A map's final state is zero whatever the method, so for maps
it is taken a tenth of the way through. adaptivectl runs at its default tolerances. Each peer gets
the loosest tolerance at which its error is within three times ours.
"""

import argparse
import functools
import json
import resource
import subprocess
import sys
from pathlib import Path

import harness  # isort: skip
import numpy as np
import peers
from cases import CASES, LARGE_CASES
from equations import Equations
from matplotlib.figure import Figure

import adaptivectl as ac

TASKS = ("map", "metric", "gradient")
SIZES = (1, 100, 10_000, 1_000_000)
TOLERANCES = 10.0 ** -np.arange(3, 11)
SAMPLE, SLACK, LONGEST_RUN, PEER_RUN = 16, 3, 5.0, 0.3
EFFORT = ac.metrics.itse("u")
PEERS = {
    "heyoka": peers.with_heyoka,
    "Numba": peers.with_numba,
    "lax.map": peers.with_diffrax,
    "CasADi": peers.with_casadi,
}
# These trail the others by far, and are slow to run, so they are timed on maps alone.
MAP_PEERS = {
    "vmap": functools.partial(peers.with_diffrax, mapping="vmap"),
    "SciPy": peers.with_scipy,
    "gradsolve": peers.with_gradsolve,
}


def ours(case, task, starts, answer=False, rtol=1e-6, **options):
    options |= {"t1": case.t1, "escape": case.escape, "rtol": rtol}
    if task == "gradient":
        options |= {"cost": EFFORT, "wrt": [case.gain], "per_start": True}
        return np.asarray(ac.gradient(case.loop, starts, **options)[1][case.gain])
    if task == "map" and not answer:
        return ac.region_of_attraction(case.loop, starts, **options)
    # Within a whole run: a shorter one would be given shorter steps, and flatter our error.
    metric = EFFORT if task == "metric" else ac.metrics.final("state").between(0, case.t1 / 10)
    return ac.sweep(case.loop, starts, metrics={"answer": metric}, **options)["answer"].values


def time_ours(case, task):
    first = harness.timed(lambda: ours(case, task, case.starts(1)))[1]
    seconds = {}
    for size in SIZES:
        if size > 100 and size * seconds[last := max(seconds)] / last > LONGEST_RUN * (
            3 if last == 100 else 1
        ):
            break
        run = functools.partial(ours, case, task, case.starts(size))
        once = harness.timed(run)[1]
        seconds[size] = once if once > 1 else harness.race({"": run}, budget=0.5)[""].best
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"cold": first, "seconds": seconds, "megabytes": megabytes}


def tasks_of(name):
    return TASKS if name in CASES else TASKS[:1]


def measure(name, task):
    makers = PEERS | MAP_PEERS if task == "map" else PEERS
    make_case, names = LARGE_CASES.get(name) or (CASES[name], makers)
    case = make_case()
    record = {"case": name, "task": task, **time_ours(case, task), "curves": {}, "diffrax": {}}
    equations, starts = Equations(case, task), case.starts(10_000)
    y0, horizon = np.asarray(equations.initials(starts)), case.t1 / (10 if task == "map" else 1)
    solvers = {peer: solve for peer in names if (solve := makers[peer](equations))}
    exact = solvers["lax.map"](y0[:SAMPLE], horizon, 1e-11)[:, equations.answer]

    def error(values):
        gaps = np.linalg.norm(np.reshape(values, exact.shape) - exact, axis=1)
        return float(np.nanpercentile(gaps / np.linalg.norm(exact, axis=1), 90))

    def rate(solve, rtol):
        """A rate, and a run that takes about PEER_RUN. Powers of four spare JAX compilations."""
        once = harness.race({"": lambda: solve(y0[:SAMPLE], case.t1, rtol)}, rounds=1)[""].best
        count = min(SAMPLE * 4 ** max(0, int(np.log(PEER_RUN / once) / np.log(4))), 4096)
        return count, lambda: solve(y0[:count], case.t1, rtol)

    our_error = error(ours(case, task, starts[:SAMPLE], answer=True))
    count = 10_000 if 10_000 in record["seconds"] else 1000
    runs = {"adaptivectl": (count, lambda: ours(case, task, starts[:count]))}
    for peer, solve in solvers.items():
        curve = record["curves"][peer] = []
        for rtol in TOLERANCES:
            values = solve(y0[:SAMPLE], horizon, rtol)[:, equations.answer]
            whole = functools.partial(solve, y0[:SAMPLE], case.t1, rtol)
            seconds = harness.race({"": whole}, rounds=1)[""].best
            curve.append((rtol, error(values), seconds / SAMPLE))
            if curve[-1][1] <= SLACK * our_error:
                break
        runs[peer] = rate(solve, rtol)
        for size in SIZES[:2] * (peer == "lax.map"):
            small = functools.partial(solve, y0[:size], case.t1, rtol)
            record["diffrax"][size] = harness.race({"": small}, budget=0.3)[""].best

    curve = record["curves"]["adaptivectl"] = []
    for rtol in TOLERANCES[:5]:
        seconds = harness.timed(functools.partial(ours, case, task, starts[:500], rtol=rtol))[1]
        curve.append((rtol, error(ours(case, task, starts[:SAMPLE], True, rtol)), seconds / 500))
    timings = harness.race({peer: run for peer, (_, run) in runs.items()}, rounds=3, budget=0.5)
    rates = {peer: runs[peer][0] / timing.best for peer, timing in timings.items()}
    return record | {"error": our_error, "rates": rates}


def table_row(record):
    rates, seconds = dict(record["rates"]), record["seconds"]
    own, fastest = rates.pop("adaptivectl"), max(rates, key=rates.get)
    return (
        f"{record['case']}, {record['task']}",
        f"{record['error']:.0e}",
        f"{record['cold']:.1f}",
        *(f"{seconds[str(n)] * 1e3:,.1f}" if str(n) in seconds else "" for n in SIZES),
        f"{record['megabytes']:.0f}",
        f"**{own / rates[fastest]:.2f}** {fastest}",
        ", ".join(f"{record['diffrax'][n] / seconds[n]:.1f}" for n in ("1", "100")),
    )


def draw(records, path):
    names = list(dict.fromkeys(record["case"] for record in records))
    figure = Figure(figsize=(11, 2.3 * len(names)), layout="constrained")
    axes = figure.subplots(len(names), len(TASKS), squeeze=False)
    for record in records:
        ax = axes[names.index(record["case"]), TASKS.index(record["task"])]
        for colour, peer in enumerate(["adaptivectl", *PEERS, *MAP_PEERS]):
            if peer in record["curves"]:
                ax.loglog(
                    *np.transpose(record["curves"][peer])[1:],
                    "o-",
                    ms=3,
                    c=f"C{colour}",
                    label=peer,
                )
        ax.set_title(f"{record['case']}, {record['task']}", fontsize="medium")
    figure.supxlabel("relative error")
    figure.supylabel("seconds a run")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=8)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES | LARGE_CASES))
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks"))
    parser.add_argument("--task", choices=TASKS, help="measure one row in this process")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.task:
        (name,) = arguments.cases
        record = json.dumps(measure(name, arguments.task))
        (arguments.out / f"{name} {arguments.task}.json").write_text(record)
        return
    # Each row has a process of its own, so that its cold time and its memory are its own.
    for name in arguments.cases:
        for task in tasks_of(name):
            subprocess.run(
                [sys.executable, __file__, name, "--task", task, "--out", arguments.out], check=True
            )
    rows = (f"{name} {task}" for name in CASES | LARGE_CASES for task in tasks_of(name))
    files = (arguments.out / f"{row}.json" for row in rows)
    records = [json.loads(file.read_text()) for file in files if file.exists()]
    sizes = (f"{size:,} (ms)" for size in SIZES)
    header = (
        "Row",
        "Error",
        "Cold (s)",
        *sizes,
        "MB",
        "Over the fastest peer",
        "Over diffrax at 1, 100",
    )
    print(harness.machine(), end="\n\n")
    harness.print_table(header, map(table_row, records))
    if drawn := [record for record in records if record["case"] in CASES]:
        draw(drawn, arguments.out / "work-precision.png")


if __name__ == "__main__":
    main()
