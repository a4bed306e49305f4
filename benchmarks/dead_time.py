"""The cost of a step against the length of a delay, sampled and continuous."""

import harness  # isort: skip
import adaptivectl as ac

STARTS = ac.Box(x1=(-1, 1), samples=500)
PLANT, LAW = ac.plants.StateSpace(a=-1, b=1), ac.controllers.StateFeedback([[0.5]])
SINE = ac.waveforms.Sine(frequency=3)
CASES = {
    "Sampled, no delay": ac.Hardware(sample_time=0.01),
    **{f"Sampled, {n:,} samples": ac.Hardware(0.01, delay=0.01 * n) for n in (2, 100, 10_000)},
    **{f"Continuous, {delay} s": ac.Hardware(delay=delay) for delay in (1, 50)},
}


def job(hardware):
    loop = ac.ClosedLoop(PLANT, LAW, reference=SINE, hardware=hardware)
    return lambda: ac.sweep(loop, STARTS, t1=200, threads=1)["steps"].sum().item()


timings = harness.race({name: job(hardware) for name, hardware in CASES.items()}, rounds=3)
print(harness.machine())
harness.print_table(
    ["Delay", "Steps a run", "ns a step"],
    [
        [name, f"{t.result / len(STARTS):,.0f}", f"{1e9 * t.best / t.result:.0f}"]
        for name, t in timings.items()
    ],
)
