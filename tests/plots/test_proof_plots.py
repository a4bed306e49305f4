import numpy as np
import pytest
from provable import VAN_DER_POL_BOX, Unstable, system, van_der_pol

import adaptivectl as ac
from adaptivectl.cli import main

STUDY = """
format = 1
t1 = 20
plant = { type = "StateSpace", a = [[1]], b = [[1]] }
controller = { type = "StateFeedback", gain = [[3]], limit = 1 }
[prove]
within = { x1 = [-2, 2] }
function = "energy.py:square"
"""


def test_the_outline_is_the_level_set_over_the_map():
    loop, matrix = system(van_der_pol, 2), np.array([[1.5, -0.5], [-0.5, 1]])
    proof = ac.prove_region(loop, VAN_DER_POL_BOX, function=lambda x: x @ matrix @ x)
    sampled = ac.region_of_attraction(loop, ac.Grid(proof.plane(16)), t1=30)
    axes = ac.plots.proved_region(proof.to_dataset(), over=sampled).axes[0]
    outline = axes.collections[-1].get_paths()[0].vertices
    assert len(axes.images) == 1
    assert proof.function(outline) == pytest.approx(proof.level, rel=0.02)
    with pytest.raises(ac.InputError, match="x3"):
        ac.plots.plot(proof, x="x3")


def test_a_proof_of_nothing_is_drawn_as_such():
    proof = ac.prove_region(Unstable(), {"x": (-1, 1)}, function=lambda x: x @ x)
    assert ac.plots.plot(proof).axes[0].get_title() == "no start is proved"


def test_the_command_line_proves_draws_and_checks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(STUDY)
    (tmp_path / "energy.py").write_text("def square(x):\n    return x @ x\n")
    assert main(["prove", "mine.toml"]) == 0
    assert (tmp_path / "results" / "mine-prove.map.png").exists()
    assert main(["check", "results/mine-prove.nc"]) == 0
    assert "Confirmed. Every run that starts with x1 in [-2, 2]" in capsys.readouterr().out
    assert main(["prove", "mine.toml", "--set", "controller.gain=[[0.5]]"]) == 4
