"""Every shipped law's C compiles without a warning, and does what the simulation does."""

import re
import subprocess

import jax
import numpy as np
import pytest
from exporting import SHIPPED, Compiled, build, in_closed_loop, shipped_parts

import adaptivectl as ac

QUICK = ("PID",)
LONG = [name for name in SHIPPED if name.startswith(("robot", "aircraft"))]


def cases(quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.thorough) for n in SHIPPED]


@pytest.mark.slow
def test_no_shipped_law_is_left_out():
    def kinds(part):
        own = jax.tree.leaves(part, lambda p: p is not part and isinstance(p, ac.Part))
        return {type(part)}.union(*(kinds(p) for p in own if isinstance(p, ac.Part)))

    covered = set().union(*(kinds(make()[0].controller) for make in SHIPPED.values()))
    assert shipped_parts() - covered == set(), "add a loop for each to SHIPPED"


@pytest.mark.parametrize("name", cases({*SHIPPED} - {*LONG} | {"robot measured"}))
def test_float32_compiles_clean_and_needs_only_math(name, tmp_path):
    law = Compiled(SHIPPED[name]()[0], tmp_path, "float32")
    code = re.sub(r"/\*.*?\*/", "", law.header + law.code, flags=re.DOTALL)
    assert re.findall(r"#include (.*)", code) == ['"controller.h"', "<math.h>"]
    assert "double" not in code
    assert re.findall(r"(?<![\w.])\d+\.\d+(?![\def])", code) == []
    assert re.findall(r"static (?!const|void|\w[\w ]* \w+\().*", code) == []


@pytest.mark.parametrize("name", cases(QUICK))
@pytest.mark.slow
def test_closed_loop_matches_simulate(name, tmp_path, record_property):
    (loop, x0), samples = SHIPPED[name](), 100
    law = Compiled(loop, tmp_path, level=2)

    def command(t, measured):
        if t == 0:
            law.init(measured, law.reference_at(t))
        return law.step(measured, law.reference_at(t))

    states, commands = in_closed_loop(loop, x0, samples, command)
    ts = np.arange(2 * samples) * float(loop.hardware.sample_time) / 2
    run = ac.simulate(loop, x0, t1=ts[-1], ts=ts, rtol=1e-13, atol=1e-15)
    pairs = (states, run.x[::2]), (commands, run.signals["command"][1::2])
    error = max(np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs)
    record_property("error", float(error))
    assert np.ptp(commands, axis=0).all()
    assert error < 1e-12


@pytest.mark.thorough
@pytest.mark.parametrize("name", SHIPPED)
def test_float32_passes_its_own_check(name, tmp_path, record_property):
    exported = ac.export_c(SHIPPED[name]()[0], tmp_path)
    build(tmp_path, "-O2", "controller.c", "controller_check.c", "-o", "check")
    expected = exported._vectors.command
    shares = expected.tolerance / np.abs(expected.value).max(axis=0)
    record_property("error", (exported.rounding, float(shares.max())))
    assert np.median(shares) < 1e-2
    assert subprocess.run([tmp_path / "check"]).returncode == 0
