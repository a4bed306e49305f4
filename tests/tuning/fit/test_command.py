import json

import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.cli import main

MODEL = """import adaptivectl as ac

class Heater(ac.Plant):
    lag: ac.Positive = 1.0
    state_names, input_names = ("heat",), ("power",)

    def dynamics(self, t, x, u):
        return (u - x) / self.lag
"""
LOG = '{ type = "load_log", path = "run.lvm", inputs = { power = "A" }, outputs = { heat = 2 } }'
STUDY = f"""format = 1
plant = {{ type = "model.py:Heater" }}

[fit]
wrt = ["plant.lag", "heat"]
bounds = {{ plant.lag = [0.1, 10] }}
log = {LOG}
validation = [{LOG}]
"""


def test_the_command_writes_the_fitted_study_and_its_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (rig := tmp_path / "rig").mkdir()
    rows = (f"{t},1,{1 - 0.5 * np.exp(-t / 3):.3f}\n" for t in range(20))
    (rig / "run.lvm").write_text("time,A,B\n" + "".join(rows))
    (rig / "model.py").write_text(MODEL)
    (rig / "own.toml").write_text(STUDY)
    assert main(["fit", "rig/own.toml", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["value"] for row in report["summary"]] == pytest.approx([3, 0.5], rel=2e-3)
    study = ac.load_study("results/own-fit.toml")
    assert study.loop.plant.lag == pytest.approx(3, rel=2e-3)
    assert len(study.arguments("fit")["log"]) == 20
    draws = ac.load_starts("results/own-fit.draws.csv", study.loop)
    assert draws.columns["plant.lag"] == pytest.approx(3, rel=1e-2)
    assert (tmp_path / "results/own-fit.validation.png").exists()
