"""What differs between operating systems. `emulated.py` runs these on Windows and on Arm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import adaptivectl as ac
from adaptivectl.cli import main
from adaptivectl.cli._job import Output

MODEL = """import adaptivectl as ac

class Cubic(ac.Plant):
    state_names, input_names = ("θ",), ()

    def dynamics(self, t, x, u):
        return x**3 - x
"""
STUDY = """format = 1
description = "θ → 0 from within ±1"
t1 = 20
plant.type = "model.py:Cubic"
starts = { type = "Grid", "θ" = [-1.01, -0.99, 0.5, 0.99, 1.01] }
"""
RESULT = xr.Dataset({"answer": 42})


@pytest.fixture
def study(tmp_path):
    (tmp_path / "model.py").write_text(MODEL, encoding="utf-8")
    (tmp_path / "cubic.toml").write_text(STUDY, encoding="utf-8")
    return tmp_path / "cubic.toml"


def test_a_study_is_mapped_natively_into_a_folder_on_any_drive(study, tmp_path, capsys):
    out = Path(os.environ.get("ADAPTIVECTL_TEST_OTHER_DRIVE", tmp_path), "maps")
    assert main(["roa", str(study), "--out", str(out), "--json", "--overwrite"]) == 0
    saved, figure = json.loads(capsys.readouterr().out)["files"]
    result = ac.load(saved)
    assert result.attrs["path"] == "native"
    assert np.array_equal(result["outcome"] == ac.Outcome.CONVERGED, abs(result["θ"]) < 1)
    assert Path(figure).read_bytes().startswith(b"\x89PNG")
    assert ac.studies.Study(result.attrs["study"], saved, out).loop.plant.state_names == ("θ",)


def test_a_result_is_kept_when_the_file_to_replace_is_open(tmp_path, monkeypatch):
    path, replace = ac.save(RESULT, tmp_path / "a.nc"), Path.replace

    def as_on_windows(self, target):
        if target == path:
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    if os.name != "nt":
        monkeypatch.setattr(Path, "replace", as_on_windows)
    with path.open("rb"), pytest.warns(UserWarning, match="may have it open"):
        kept = ac.save(RESULT + 1, path, overwrite=True)
    assert sorted(tmp_path.iterdir()) == [kept, path]
    assert (ac.load(path)["answer"], ac.load(kept)["answer"]) == (42, 43)


def test_names_that_differ_only_in_case_are_kept_apart(tmp_path):
    (tmp_path / "Chain-ROA.nc").touch()
    assert Output(tmp_path).free_stem("chain-roa").name == "chain-roa-2"


def test_redirected_output_is_utf8_whatever_the_code_page(study):
    command = [sys.executable, "-m", "adaptivectl", "show", study]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    shown = subprocess.run(
        command, input=b"", capture_output=True, env=environment, cwd=study.parent
    )
    assert shown.stdout.decode().splitlines() == STUDY.splitlines(), shown.stderr


def test_a_study_from_powershell_is_refused_with_the_cause(study):
    study.write_text(STUDY, encoding="utf-16")
    with pytest.raises(ac.InputError, match=r"PowerShell.*--out"):
        ac.load_study(study)


def test_a_job_beyond_the_memory_is_refused(chain):
    with pytest.raises(ac.InputError, match="GB"):
        ac.sweep(chain, ac.Box(x1=(0, 1), samples=10**13), t1=1)
