"""Exported laws with slower tasks, exact filters, and a start in trim."""

import subprocess

import numpy as np
import pytest
from exporting import Compiled, build, sampled

import adaptivectl as ac
from adaptivectl.plants import IntegratorChain, StateSpace


class Cascade(ac.Controller):
    lag: float = 0.01

    def initial_state(self, t, x, r):
        return {"speed": 0.0, "filter": [0.0, 0.0]}

    def tasks(self, t, x, state, r):
        return [ac.Task(every=5, to={"speed": -x[0]})]

    def law(self, t, x, state, r):
        first, second = state["filter"]
        rate = [(x[1] - first) / self.lag, (first - second) / self.lag]
        return ac.Action(2 * (state["speed"] - second), {"speed": 0.0, "filter": rate})


@pytest.mark.thorough
def test_tasks_and_filters_run_in_c_as_they_do_in_the_loop(tmp_path):
    loop = sampled(IntegratorChain(2), Cascade(), sample_time=0.1)
    run = ac.simulate(loop, [1, 0], t1=2, ts=np.arange(20) / 10 + 0.05)
    law = Compiled(loop, tmp_path / "law").init(run["measured"][0])
    np.testing.assert_allclose(list(map(law.step, run["measured"])), run["command"], atol=1e-12)
    ac.export_c(loop, tmp_path / "whole", vectors=20)
    build(tmp_path / "whole", *(tmp_path / "whole").glob("*.c"), "-o", "check")
    assert subprocess.run(tmp_path / "whole" / "check", capture_output=True).returncode == 0


@pytest.mark.thorough
def test_an_exported_law_starts_in_trim_and_knows_the_limits(tmp_path):
    plant, hardware = StateSpace(a=-1, b=2), ac.Hardware(sample_time=0.1, minimum=0, maximum=4)
    point = ac.trim(plant, hold={"x1": 6})
    loop = ac.ClosedLoop(plant, ac.controllers.PID(1, 1), hardware=hardware, trim=point)
    law = Compiled(loop, tmp_path).init([6], [6])
    assert [law.step([y], [6]).item() for y in (6, 0, 12)] == pytest.approx([3, 4, 0])
