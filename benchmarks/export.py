"""The single neuron as C for a Cortex-M4, beside CasADi's C for the same step. Nothing is timed.

It needs arm-none-eabi-gcc with newlib, cppcheck, and qemu-system-arm.
"""

import collections
import shutil
import subprocess
import tempfile
from pathlib import Path

import casadi
import numpy as np
from harness import print_table

import adaptivectl as ac

C, ETA, SAMPLE_TIME = [1, 0.5, 0.5], 10, 0.01
GCC = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
# Turns the FPU on, and ends the emulator on a fault. Its output is by semihosting.
STARTUP = """
#include <stdlib.h>
void _start(void);
static void on_fault(void) { _Exit(134); }
static void on_reset(void)
{
    *(volatile unsigned *)0xE000ED88 |= 0xFu << 20;
    __asm volatile("dsb; isb");
    _start();
}
__attribute__((section(".vectors"), used))
static void (*const vectors[])(void) = {(void (*)(void))0x20400000, on_reset, on_fault, on_fault};
"""


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)


def write_casadi(folder):
    """The same step, in float, with its parameters as inputs. It has no test for NaN or clock."""
    w, x, c, eta = (casadi.SX.sym(name, n) for name, n in zip("wxce", (4, 3, 3, 1), strict=True))
    features = casadi.vertcat(x, 1)
    u = casadi.tanh(casadi.dot(w, features))
    rate = -eta * (casadi.sum1(x / c) + u) * (1 - u**2) * features
    step = casadi.Function("step", [w, x, c, eta], [u, w + SAMPLE_TIME * rate], {"cse": True})
    options = {"casadi_real": "float", "casadi_int": "int", "verbose": False}
    generator = casadi.CodeGenerator("peer.c", options)
    generator.add(step)
    generator.generate(f"{folder}/")
    return step


def check_same_law(loop, step):
    stepper, weights = ac.Stepper(loop), np.zeros(4)
    for x in np.random.default_rng(0).normal(size=(20, 3)):
        u, weights = step(weights, x, C, ETA)
        np.testing.assert_allclose(stepper.step(x), float(u), rtol=1e-9, atol=1e-12)


def size(folder, file):
    text, data = run(folder, "arm-none-eabi-size", file).stdout.splitlines()[1].split()[:2]
    return int(text) + int(data)


def sizes(folder, source, entries):
    """Of the object at two levels, and of what a firmware that calls `entries` would link."""
    found = []
    for level in ("-Os", "-O2"):
        run(folder, *GCC, level, "-c", source, "-o", "law.o")
        found.append(size(folder, "law.o"))
    kept = [f"-Wl,--undefined={name}" for name in entries]
    options = ["-Os", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    options += ["--specs=nano.specs", "-nostartfiles", f"-Wl,--entry={entries[0]}"]
    run(folder, *GCC, *options, *kept, source, "-lm", "-o", "law.elf")
    return [*found, size(folder, "law.elf")]


def misra(folder, source):
    options = ["--quiet", "--addon=misra", "--enable=style", "--platform=arm32-wchar_t4"]
    found = run(folder, "cppcheck", *options, "--template={id}", source).stderr.split()
    rules = collections.Counter(
        name.removeprefix("misra-c2012-") for name in found if "misra" in name
    )
    return rules.total(), ", ".join(f"{rule} ({n})" for rule, n in rules.most_common(4))


def on_the_board(folder):
    Path(folder, "startup.c").write_text(STARTUP)
    sources = ["startup.c", "controller.c", "controller_check.c"]
    options = ["-O2", "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"]
    run(folder, *GCC, *options, *sources, "-lm", "-o", "board.elf")
    quiet = ["-display", "none", "-monitor", "none", "-serial", "none"]
    done = run(
        folder,
        "qemu-system-arm",
        "-M",
        "mps2-an386",
        *quiet,
        "-semihosting",
        "-kernel",
        "board.elf",
    )
    return (done.stdout + done.stderr).strip()


def main():
    if missing := [t for t in (GCC[0], "cppcheck", "qemu-system-arm") if not shutil.which(t)]:
        print(f"Skipped: {', '.join(missing)} not found.")
        return
    neuron, hardware = ac.controllers.SingleNeuron(C, ETA), ac.Hardware(sample_time=SAMPLE_TIME)
    loop = ac.ClosedLoop(ac.plants.IntegratorChain(3), neuron, hardware=hardware)
    with tempfile.TemporaryDirectory() as folder:
        ac.export_c(loop, folder)
        check_same_law(loop, write_casadi(folder))
        ours = ["controller_step", "controller_init", "controller_defaults"]
        rows = [
            [name, *sizes(folder, source, entries), *misra(folder, source)]
            for name, source, entries in (
                ("adaptivectl", "controller.c", ours),
                (f"CasADi {casadi.__version__}", "peer.c", ["step"]),
            )
        ]
        versions = (
            run(folder, tool, "--version").stdout.splitlines()[0] for tool in (GCC[0], "cppcheck")
        )
        print("; ".join(versions), "\n")
        heads = ["Bytes, -Os", "Bytes, -O2", "Linked with libm", "Findings", "Commonest"]
        print_table(["Generator", *heads], rows)
        print("Emulated Cortex-M4:", on_the_board(folder))


if __name__ == "__main__":
    main()
