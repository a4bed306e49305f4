"""Proved regions on two cores, finding the function included. It takes up to four minutes.

Then a million starts in each set are simulated. Name cases to run only those.
"""

import sys
from pathlib import Path

import harness

harness.use_cores(2)
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np  # noqa: E402
import provable  # noqa: E402

import adaptivectl as ac  # noqa: E402

STARTS = 1_000_000


def failures(loop, proof, t1, start):
    starts = dict(zip(proof.names, proof.sample(STARTS).T, strict=False))
    starts |= {name: np.full(STARTS, value) for name, value in start.items()}
    outcome = ac.region_of_attraction(loop, ac.Points(starts), t1=t1)["outcome"]
    return int((outcome != ac.Outcome.CONVERGED).sum())


def share_of_area(area):
    return lambda proof: f"{proof.volume / area:.1%} of the region"


def radius(proof):
    """The function is a multiple of the squared length."""
    found = np.sqrt(proof.level / proof.function(np.eye(10)).max())
    return f"radius {found:.2f}, {found / 22.5:.1%} of 22.5"


def sampled_share(loop, box, start, t1):
    def share(proof):
        ranges = {name: box[name] for name in loop.plant.state_names}
        starts = ac.Box(ranges, samples=4096)
        fixed = {name: np.full(len(starts), value) for name, value in start.items()}
        points = dict(zip(starts.names, starts.rows(0, len(starts)).T, strict=True)) | fixed
        outcome = ac.region_of_attraction(loop, ac.Points(points), t1=t1, escape=1000)["outcome"]
        region = float((outcome == ac.Outcome.CONVERGED).mean()) * starts.volume
        text = f"{100 * proof.volume / region:.3g}% of the sampled region"
        if isinstance(loop.controller, ac.controllers.SingleNeuron):
            estimate = ac.analysis.lyapunov_estimate(loop, q=1)
            text += f"; the paper's estimate is {100 * estimate.volume / region:.2g}%"
        return text

    return share


def cases():
    """Each has a loop, a box, the controller's start, seconds, a run's length and a measure."""
    plain = {
        "van-der-pol": (
            provable.van_der_pol,
            provable.VAN_DER_POL_BOX,
            60,
            share_of_area(13.72222),
        ),
        "two-machines": (
            provable.two_machines,
            provable.TWO_MACHINES_BOX,
            60,
            share_of_area(9.93971),
        ),
        "ten-states": (provable.ten_states, provable.cube(30, 10), 60, radius),
    }
    for name, (field, box, seconds, measure) in plain.items():
        yield name, provable.system(field, len(box)), box, {}, seconds, 80, measure
    rocking = ac.load_study("wing-rock").loop
    scalar = ac.ClosedLoop(provable.Unstable(), provable.ModelReference())
    adaptive = {
        "model-reference": (scalar, {"x": (-3, 3)}, {}),
        "wing-rock": (rocking, {"roll": (-4, 4), "rate": (-4, 4)}, {}),
        "neuron": (ac.load_study("chain").loop, provable.cube(3, 3), {}),
    }
    for name, (loop, box, start) in adaptive.items():
        yield name, loop, box, start, 40, 60, sampled_share(loop, box, start, 60)


if __name__ == "__main__":
    print(harness.machine(), "\n")
    rows = []
    for name, loop, box, start, seconds, t1, measure in cases():
        if name in sys.argv[1:] or not sys.argv[1:]:
            proof, spent = harness.timed(
                lambda: ac.prove_region(loop, box, start=start, seconds=seconds)  # noqa: B023
            )
            lost = failures(loop, proof, t1, start) if proof.volume else "no starts"
            rows.append([name, measure(proof), f"{spent:.1f}", f"{proof.boxes:,}", lost])
    header = ["System", "Proved", "Seconds", "Boxes", "Of a million starts, not converged"]
    harness.print_table(header, rows)
