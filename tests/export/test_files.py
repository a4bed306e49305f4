"""The files that the verbs write: the checking program, the FMU and the saved result."""

import shutil
import subprocess
import zipfile

import fmpy
import numpy as np
import pytest
from exporting import SHIPPED, build, in_closed_loop, sampled
from fmpy.validation import validate_fmu

import adaptivectl as ac
from adaptivectl.cli import main

STUDY = """
format = 1
hardware.sample_time = 0.01
plant = { type = "IntegratorChain", order = 3 }
controller = { type = "SingleNeuron", c = [1, 0.5, 0.5], eta = 10 }
export = { name = "neuron", vectors = 50 }
"""


@pytest.fixture(scope="module")
def loop():
    return SHIPPED["neuron"]()[0]


@pytest.fixture(scope="module")
def exported(loop, tmp_path_factory):
    return ac.export_c(loop, tmp_path_factory.mktemp("c"), vectors=50)


def check(folder, *options):
    build(folder, *options, "controller.c", "controller_check.c", "-o", "check")
    return subprocess.run([folder / "check"], capture_output=True, text=True)


@pytest.mark.slow
def test_the_check_passes(exported):
    done = check(exported.files[0].parent, "-O2")
    assert done.returncode == 0
    assert "all 50 samples agree" in done.stdout
    assert 1e-9 < exported.rounding < 1e-5
    assert exported.parameters == {"controller.c": "c", "controller.eta": "eta"}


@pytest.mark.parametrize(
    ("right", "wrong"), [(".eta = 10.0f", ".eta = 10.01f"), ("tanhf(", "sinf(")]
)
def test_the_check_finds_a_small_fault(exported, tmp_path, right, wrong):
    folder = shutil.copytree(exported.files[0].parent, tmp_path / "c")
    code = (folder / "controller.c").read_text()
    assert right in code
    (folder / "controller.c").write_text(code.replace(right, wrong))
    done = check(folder)
    assert done.returncode == 1
    assert "FAILED" in done.stdout


def test_fast_math_does_not_compile(exported):
    with pytest.raises(AssertionError, match="would remove the test for NaN"):
        check(exported.files[0].parent, "-ffast-math")


def test_the_vectors_are_saved_and_drawn(exported, tmp_path):
    saved = ac.load(ac.save(exported, tmp_path / "vectors.nc"))
    assert saved.sizes == {"t": 50}
    assert ac.summary(saved)["peak"]["command.u"] == np.abs(saved["command.u"]).max() > 0
    assert len(ac.plots.plot(saved).axes) == 4


def test_files_are_kept_unless_overwritten(loop, tmp_path):
    (tmp_path / "controller.c").write_text("mine")
    with pytest.raises(ac.InputError, match=r"controller\.c exists"):
        ac.export_c(loop, tmp_path, vectors=50)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"name": "my law"}, "name is 'my law'.*'my_law'"),
        ({"precision": "float16"}, "Unknown precision"),
        ({"reference_from": None}, "Unknown reference_from"),
        ({"fixed": ["controller.etta"]}, "Did you mean 'controller.eta'"),
        ({"fixed": "controller.eta"}, "Give a list"),
        ({"vectors": 0}, "vectors is 0"),
        ({"vectors": 10**9}, "the limit is 100,000"),
        ({"x0": {"w1": 1}}, "x0 sets 'w1'"),
    ],
)
def test_bad_arguments(loop, tmp_path, options, complaint):
    with pytest.raises(ac.InputError, match=complaint):
        ac.export_c(loop, tmp_path, **options)


def test_loops_that_cannot_be_exported(loop, chain, tmp_path):
    for given, complaint in (
        (chain, "hardware.sample_time is not set"),
        (sampled(loop.plant, None), "no law"),
        (loop.controller, "loop is a SingleNeuron"),
        (loop.with_parameters({"controller.eta": 1e-50}), "controller.eta .* float32 cannot hold"),
    ):
        with pytest.raises(ac.InputError, match=complaint):
            ac.export_c(given, tmp_path)


@pytest.fixture(scope="module")
def fmu(tmp_path_factory):
    loop, x0 = SHIPPED["direct"]()
    return loop, x0, str(ac.export_fmu(loop, tmp_path_factory.mktemp("fmu") / "wing rock.fmu"))


def test_fmpy_validates_the_fmu(fmu):
    assert validate_fmu(fmu[2]) == []
    variables = {v.name: v for v in fmpy.read_model_description(fmu[2]).modelVariables}
    assert variables["measured.rate"].unit == fmu[0].plant.units["rate"]
    assert "sources/wing_rock.c" in zipfile.ZipFile(fmu[2]).namelist()


@pytest.mark.parametrize("interval", [0.001, 0.01, 0.03])
def test_fmpy_runs_the_fmu_at_its_own_sample_time(fmu, interval):
    loop, x0, path = fmu
    start = {"measured.roll": x0[0], "measured.rate": x0[1], "reference.roll": 0.5}
    options = {"start_values": start | {"parameters.eta": 5}, "output_interval": interval}
    result = fmpy.simulate_fmu(path, stop_time=0.3, **options)
    stepper = ac.Stepper(loop.with_parameters({"controller.eta": 5}))
    expected = np.ravel([stepper.step(x0, 0.5) for _ in range(30)])
    last = np.maximum(np.ceil(result["time"] / 0.01 - 1e-9) - 1, 0).astype(int)
    np.testing.assert_allclose(result["command.aileron"], expected[last], rtol=1e-12)


def test_the_fmu_closes_the_loop_with_no_delay(fmu, tmp_path):
    loop, x0, path = fmu
    description = fmpy.read_model_description(path)
    slave = fmpy.instantiate_fmu(fmpy.extract(path, tmp_path), description)
    slave.setupExperiment(startTime=0)
    slave.enterInitializationMode()
    slave.exitInitializationMode()
    stepper = ac.Stepper(loop)

    def command(t, measured):
        slave.setReal([0, 1, 2], [*measured, 0.5])
        u = slave.getReal([3])
        slave.doStep(t, 0.01)
        return np.array(u)

    ours = in_closed_loop(loop, x0, 20, command)[1]
    slave.freeInstance()
    expected = in_closed_loop(loop, x0, 20, lambda t, y: stepper.step(y, 0.5))[1]
    np.testing.assert_allclose(ours, expected, rtol=1e-12)


def test_an_fmu_needs_a_compiler(loop, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    with pytest.raises(ac.InputError, match="Install GCC or Clang"):
        ac.export_fmu(loop, tmp_path / "law.fmu")


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.toml").write_text(STUDY)
    assert main(["export", "own.toml", "--fmu"]) == 0
    written = {path.name for path in (tmp_path / "results").rglob("*.*")}
    sources = {"neuron.h", "neuron.c", "neuron_vectors.h", "neuron_check.c", "neuron.fmu"}
    assert written == sources | {"own-export.nc", "own-export.png"}
