import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import adaptivectl as ac
from adaptivectl.cli import main
from adaptivectl.cli._app import app

SMALL = ["--set", "starts.x1.num=9", "--set", "starts.x2.num=9"]
MODEL = """import jax.numpy as jnp
import adaptivectl as ac

class Runaway(ac.Plant):
    state_names = ("x",)
    input_names = ("u",)

    def dynamics(self, t, x, u):
        print("chatter")
        return x + u
"""
STUDY = """format = 1
t1 = 20
x0 = [1]
starts = [[1], [-2]]
plant = { type = "model.py:Runaway" }
controller = { type = "StateFeedback", gain = [[5]] }

[tune]
wrt = "controller.gain"
cost = { type = "WeightedSum", weights = [1, 1], terms = [
    { type = "ise", signal = "x" }, { type = "ise", signal = "u" },
] }

[compare.controllers]
"[bold]soft" = { type = "StateFeedback", gain = [[2]] }
hard = { type = "StateFeedback", gain = [[3]] }
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and returns its stdout, or its stderr if it fails."""
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)
    Path("own.toml").write_text(STUDY)

    def run(*arguments, code=0):
        capsys.readouterr()
        returned, (out, err) = main(arguments), capsys.readouterr()
        assert returned == code, err
        assert "Traceback" not in err
        return json.loads(out) if "--json" in arguments and out else err if code else out

    return run


def survives(report):
    """The saved result, which must also be drawn again from its file, and exported."""
    path = next(name for name in report["files"] if name.endswith(".nc"))
    assert all(Path(name).exists() for name in report["files"])
    assert main(["plot", path, "--csv", "--out", "again", "--format", "svg"]) == 0
    result = ac.load(path)
    xr.testing.assert_identical(ac.load(ac.save(result, "copy.nc", overwrite=True)), result)
    return result


def test_help_and_list_import_no_jax():
    script = (
        "import sys; from adaptivectl.cli import main\n"
        "for line in ('--help', 'roa --help', 'list', 'show chain'):\n"
        "    assert not main(line.split())\n"
        "assert not {'jax', 'matplotlib', 'xarray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.slow
def test_a_map_imports_nothing_heavy_that_it_does_not_use(tmp_path):
    script = (
        "import sys; from adaptivectl.cli import main\n"
        f"assert not main({['roa', 'chain', *SMALL]})\n"
        "assert not {'distributed', 'matplotlib.pyplot', 'optax', 'control'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, cwd=tmp_path)


def test_every_verb_has_an_example(cli):
    for command in app.registered_commands:
        name = command.name or command.callback.__name__
        assert f"  adaptivectl {name}" in cli(name, "--help").partition("Example:")[2]


def test_roa_gives_what_python_gives_and_show_reruns_it(cli, chain):
    report = cli("roa", "chain", *SMALL, "--json")
    Path("mine.toml").write_text(cli("show", "results/chain-roa.nc"))
    rerun = cli("roa", "mine.toml", "--json")
    axis, over = np.linspace(-3, 3, 9), {"controller.eta": [2, 10, 50]}
    direct = ac.region_of_attraction(chain, ac.Grid(x1=axis, x2=axis), t1=60, escape=50, over=over)
    xr.testing.assert_equal(survives(report), direct)
    xr.testing.assert_equal(ac.load(rerun["files"][0]), direct)
    counts = (direct["outcome"] == ac.Outcome.CONVERGED).sum(["x1", "x2"]).values.tolist()
    assert [row["converged"] for row in report["summary"]] == counts


def test_a_rerun_keeps_the_earlier_result(cli):
    cli("roa", "own.toml")
    first = Path("results/own-roa.nc").read_bytes()
    assert "own-roa-2.nc" in cli("roa", "own.toml", "--set", "t1=30")
    assert Path("results/own-roa.nc").read_bytes() == first
    cli("roa", "own.toml", "--set", "t1=40", "--overwrite")
    assert ac.load("results/own-roa.nc").attrs["t1"] == 40


@pytest.mark.thorough
def test_simulate_and_compare(cli):
    measured = ["--set", 'metrics.size={type="ise"}', "--set", "controller.gain=[[2]]"]
    run = survives(cli("simulate", "own.toml", *measured, "--json"))
    np.testing.assert_allclose(run["x"], np.exp(-run.t), atol=1e-5)
    assert run["size"] == pytest.approx(0.5, rel=1e-5)
    table = cli("compare", "own.toml")
    assert [line.split()[-3] for line in table.splitlines() if "CONV" in line] == ["0.5", "0.25"]
    assert "[bold]soft" in table


@pytest.mark.slow
def test_tune_writes_a_study_that_other_verbs_run(cli):
    survives(cli("tune", "own.toml", "--json"))
    gain = ac.load_study("results/own-tune.toml").loop.controller.gain
    assert gain[0, 0] == pytest.approx(1 + np.sqrt(2), rel=1e-2)  # the Riccati equation's answer
    assert "wrote" in cli("roa", "results/own-tune.toml")


def test_margin_finds_where_the_gain_is_too_low(cli):
    search = ["margin", "own.toml", "--set", "parameter=controller.gain[0][0]", "--json"]
    found = survives(cli(*search, "--set", "between=[5, 0.6]"))
    assert found.attrs["margin"] == pytest.approx(1, rel=0.01)
    rows = cli(
        *search, "--set", "between=[5, 0.6]", "--set", "over.hardware.effectiveness=[1, 0.5]"
    )["summary"]
    assert [row["margin"] for row in rows] == pytest.approx([1, 2], rel=0.01)
    assert "none found" in cli(*search, "--set", "between=[5, 4]", code=4)["notes"][0]


@pytest.mark.thorough
def test_the_other_ways_to_map(cli):
    limited = ["own.toml", "--set", "controller.limit=1", "--json"]  # so that |x| < 1 converges
    grid = ["--set", 'starts={type="Grid", x={type="linspace", start=-2, stop=2, num=40}}']
    share = survives(cli("roa", *limited, *grid, "--share"))
    assert share["share_low"] < 0.505 and share["share_high"] > 0.495
    assert survives(cli("roa", *limited, "--nearest-failure"))["distance"] == pytest.approx(1, 0.01)
    streamed = survives(cli("roa", *limited, *grid, "--stream"))
    assert (streamed["outcome"] == ac.Outcome.CONVERGED).sum() == 20
    found = cli("basins", *limited, *grid)
    assert [(row["kind"], row["share"]) for row in found["summary"]][1] == ("diverged", 0.5)
    survives(found)
    assert "inferred" in survives(cli("roa", "chain", *SMALL, "--refine", "--json"))


def test_sweep_writes_every_run_as_csv(cli):
    over = ["--set", "over.controller.gain[0][0]=[2, 3]", "--set", 'metrics.size={type="ise"}']
    survives(cli("sweep", "own.toml", *over, "--csv", "--json"))
    sizes = np.loadtxt("results/own-sweep.csv", delimiter=",", skiprows=1, usecols=-1)
    np.testing.assert_allclose(sizes, [0.5, 2, 0.25, 1], rtol=1e-5)


def test_bench_writes_json(cli, monkeypatch):
    one_setup = [{"device": "cpu", "engine": "lanes", "precision": "float64"}]
    monkeypatch.setattr("adaptivectl.runs._bench._setups", lambda: one_setup)  # less to compile
    survives(cli("bench", "own.toml", "--set", "sizes=[2]", "--json"))
    written = json.loads(Path("results/own-bench.json").read_text())
    assert min(written["data_vars"]["throughput"]["data"])[0] > 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("roa chian", "Did you mean 'chain'"),
        ("roa absent.toml", "Cannot read absent.toml"),
        ("roa chain --set controller.etta=1", "Did you mean 'controller.eta'"),
        ("roa chain --set tl=1", "Unknown key 'tl'"),
        ("roa chain --set t1=long", "t1 is 'long'"),
        ("roa chain --set t1", "KEY=VALUE"),
        ("roa chain --set controller.c=[1,", "not valid TOML"),
        ("roa chain --set controller.c[7]=1", "outside"),
        ("roa chain --set x0=[1,2,3]", "would change nothing"),
        ("roa chain --set starts=absent.csv", "Cannot read"),
        ("roa chain --share --refine", "only one"),
        ("roa chain --out own.toml/inside", "Cannot write"),
        ("simulate chain --animate", "has no animation"),
        ("basins chain --set t1=-1", "above zero"),
        ("tune ball-beam", "needs the key 'cost'"),
        ("plot own.toml", "not a result"),
        ("reproduce neuron", "Did you mean 'single-neuron'"),
        ("show chain --out own.toml", "exists"),
    ],
)
def test_bad_input_gets_a_message(cli, command, message):
    assert message in cli(*command.split(), code=2)
    assert not list(Path().glob("results/*"))


@pytest.mark.parametrize("mistake", ["x + v", "x +", "jnp.ones(2) @ x", "x if x > 0 else u"])
def test_an_error_in_the_model_shows_its_line(cli, mistake):
    Path("model.py").write_text(MODEL.replace("x + u", mistake))
    message = cli("roa", "own.toml", code=3)
    assert 'model.py", line 10' in message and f"return {mistake}" in message
    assert "site-packages" not in message


def test_ctrl_c_ends_quietly(cli):
    Path("model.py").write_text(MODEL.replace("return x + u", "raise KeyboardInterrupt"))
    assert cli("roa", "own.toml", code=130).endswith("interrupted\n")


def test_undecided_runs_are_explained(cli):
    Path("model.py").write_text(MODEL.replace("x + u", "1 - x"))
    assert "undecided: the error is at rest" in cli("roa", "own.toml", "--json")["notes"][-1]


def test_a_map_on_which_every_run_failed_is_not_a_success(cli):
    Path("model.py").write_text(MODEL.replace("x + u", "jnp.sqrt(x - 9)"))
    assert "NaN" in cli("roa", "own.toml", "--json", code=4)["notes"][-1]
