"""Each verb on one study, from Python and from the command line, cold and warm, small and large.

    python benchmarks/verbs.py [VERB ...]

The plant is a positioning stage in SI units that moves by micrometres. Each verb has a process of
its own and every core. Python's times leave out imports; the command line's include everything.
"""

import harness  # isort: skip
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.signal
from waits import command

import adaptivectl as ac

MODEL = """
import jax.numpy as jnp
import adaptivectl as ac

class Stage(ac.Plant):
    stiffness: float = 4e5
    damping: float = 120.0
    hardening: float = 1e8
    state_names, input_names, output_names = ("position", "speed"), ("force",), ("position",)

    def dynamics(self, t, x, u):
        spring = self.stiffness * x[0] * (1 + self.hardening * x[0] ** 2)
        return jnp.array([x[1], (u[0] - spring - self.damping * x[1]) / 0.2])

    def outputs(self, t, x):
        return x[:1]
"""
STUDY = """
format = 1
t1 = 0.2
plant = { type = "model.py:Stage" }
controller = { type = "PID", kp = 1e5, ki = 8e7, kd = 100 }
starts = { type = "Box", position = [-2e-5, 2e-5], speed = [-0.02, 0.02], samples = 128 }
prove.within = { position = [-1e-5, 1e-5], speed = [-0.01, 0.01] }
prove.seconds = 10
sweep.metrics.effort = { type = "ise", signal = "u" }
margin = { parameter = "hardware.delay", between = [0, 0.01] }
tune = { cost = { type = "itae", signal = "error" }, wrt = "controller.kp" }
verify.limits.force = [{ type = "peak", signal = "u" }, 10]
sensitivity.metrics.effort = { type = "ise", signal = "u" }

[fit]
wrt = ["plant.stiffness", "plant.damping"]
log = { type = "load_log", path = "1000.csv", inputs.force = "F", outputs.position = "x" }
"""
MANY = {"starts.samples": 16_384}
# What makes each verb's input large, and how large.
LARGE = {
    "simulate": ({"t1": 20}, "100 times as long"),
    "roa": (MANY, "16,384 starts"),
    "sweep": (MANY, "16,384 starts"),
    "basins": (MANY, "16,384 starts"),
    "verify": (MANY, "16,384 starts"),
    "sensitivity": (MANY, "16,384 starts"),
    "margin": ({"starts.samples": 128}, "128 starts"),
    "tune": ({"starts.samples": 1024}, "1,024 starts"),
    "fit": ({"fit.log.path": "100000.csv"}, "100,000 rows"),
    "trim": (None, ""),
    "prove": (None, ""),
    "export": (None, ""),
}
SETTINGS = {
    "margin": {"starts.samples": 2},
    "trim": {"trim.hold.position": 1e-5},
    "export": {"hardware.sample_time": 1e-4},
}


def write_study(folder):
    (folder / "model.py").write_text(MODEL)
    (folder / "stage.toml").write_text(STUDY)
    random = np.random.default_rng(0)
    for rows in (1000, 100_000):
        t, force = np.arange(rows) * 1e-4, np.repeat(random.normal(size=rows // 20), 20)
        position = scipy.signal.lsim(([1], [0.2, 90, 5e5]), force, t, interp=False)[1]
        table = np.c_[t, force, position + random.normal(0, 1e-7, rows)]
        np.savetxt(folder / f"{rows}.csv", table, delimiter=",", header="t,F,x", comments="")


def from_python(verb, folder):
    os.chdir(folder)
    study = ac.load_study("stage.toml").updated(SETTINGS.get(verb, {}))
    options = {"folder": folder / "c", "overwrite": True} if verb == "export" else {}
    study.arguments(verb, **options)  # which imports the verb
    large = [study.updated(LARGE[verb][0])] if LARGE[verb][0] else []
    runs = [lambda each=each: each.run(verb, **options) for each in (study, study, *large)]
    return [harness.timed(run)[1] for run in runs]


def row(verb, folder):
    seconds = json.loads(command(__file__, "--python", verb, folder))
    words = ["-m", "adaptivectl", verb, folder / "stage.toml", "--out", folder, "--overwrite"]
    words += [f"--set={key}={value}" for key, value in SETTINGS.get(verb, {}).items()]
    line = [harness.timed(lambda: command(*words, cache=folder / verb))[1] for _ in range(2)]
    large = f"{seconds[2]:.2f}, {LARGE[verb][1]}" if seconds[2:] else ""
    return f"`{verb}`", f"{seconds[0]:.1f}", f"{seconds[1]:.3f}", large, *map("{:.1f}".format, line)


def main():
    print(harness.machine(), end="\n\n")
    header = ["Verb", "Python, first (s)", "Again", "Large", "Command, empty cache", "Again"]
    with tempfile.TemporaryDirectory() as name:
        write_study(folder := Path(name))
        harness.print_table(header, (row(verb, folder) for verb in sys.argv[1:] or LARGE))


if __name__ == "__main__":
    if "--python" in sys.argv:
        print(json.dumps(from_python(sys.argv[2], Path(sys.argv[3]))))
    else:
        main()
