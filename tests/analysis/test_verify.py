import json

import numpy as np
import pytest
from models import Lag, SecondOrder
from scipy import stats

import adaptivectl as ac
from adaptivectl.cli import main

LAG = ac.ClosedLoop(Lag())
END = ac.metrics.final("x")


def lag(poles, *ends, kind=ac.Points, size=1.0, **options):
    """x(1) = size exp(-pole)."""
    starts = kind({"plant.pole": poles}, x=size)
    return ac.verify(LAG, starts, t1=1, limits={"end": (END, *ends)}, **options)


@pytest.fixture(scope="module")
def swings():
    box = ac.Box({"plant.damping": stats.uniform(0.3, 0.5)}, position=(1, 1), samples=2000)
    limits = {
        "overshoot": (ac.metrics.overshoot("position"), 10),
        "settling_time": (ac.metrics.settling_time("position"), 20),
    }
    return ac.verify(ac.ClosedLoop(SecondOrder()), box, t1=60, limits=limits)


def test_a_second_order_loop_overshoots_as_the_formula_says(swings):
    damping = swings.runs["plant.damping"].values
    exact = 100 * np.exp(-np.pi * damping / np.sqrt(1 - damping**2))
    row = swings.table.loc["overshoot"]
    assert row["failures"] == np.sum(exact > 10)
    assert row["worst"] == pytest.approx(exact.max(), rel=1e-4)
    assert row["at plant.damping"] == damping.min()
    interval = stats.binomtest(int(np.sum(exact <= 10)), 2000).proportion_ci()
    assert (row["pass_rate_low"], row["pass_rate_high"]) == pytest.approx(interval)
    assert swings.failed == ["overshoot"]
    assert not swings
    assert "Not passed: overshoot" in repr(swings)


@pytest.mark.slow
def test_a_saved_report_is_summarised_drawn_and_replayed(swings, tmp_path):
    loaded = ac.load(ac.save(swings, tmp_path / "report.nc"))
    assert ac.summary(loaded).equals(swings.table)
    assert "overshoot" in ac.save_csv(loaded, tmp_path / "runs.csv").read_text().split()[0]
    assert len(ac.plots.plot(loaded).axes) == 3
    run = ac.replay(swings.loop, loaded, worst="overshoot")
    assert run.loop.plant.damping == swings.table.loc["overshoot", "at plant.damping"]


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_the_worst_run_is_furthest_past_either_limit(size):
    for ends, pole, failures in [((0.4,), 0.5, 1), ((0.2, np.inf), 2, 1), ((0.3, 0.6), 2, 2)]:
        row = lag([1, 0.5, 2], *size * np.array(ends), size=size).table.loc["end"]
        assert (row["at plant.pole"], row["failures"]) == (pole, failures)
        assert row["worst"] == pytest.approx(size * np.exp(-pole), rel=1e-5)


@pytest.mark.parametrize(("require", "failures"), [("converged", 3), ("stable", 2), ("bounded", 1)])
def test_every_run_must_also_be_what_is_required(require, failures):
    report = lag([20, 1, -1, -50], 100, require=require)
    assert report.table["failures"].to_dict() == {require: failures, "end": 1}
    assert np.isnan(report.table.loc["end", "worst"])
    assert report.table.loc["end", "at plant.pole"] == -50


def test_a_pass_rate_is_met_only_with_confidence():
    def verdict(samples, **options):
        return lag(np.linspace(1, 2, samples), 1, pass_rate=0.99, **options).table["verdict"]["end"]

    assert [verdict(367), verdict(368), verdict(5, kind=ac.Grid)] == ["unsure", "pass", "pass"]


def test_each_setting_is_judged_by_itself():
    grid, over = ac.Grid(x=[1, 3, 2]), {"plant.pole": [1, 2]}
    report = ac.verify(LAG, grid, t1=1, limits={"x": (END, 0.5)}, over=over)
    rows = report.table.xs("x", level="requirement")
    assert rows["verdict"].tolist() == ["fail", "pass"]
    assert rows["worst"].tolist() == pytest.approx(3 * np.exp([-1, -2]), rel=1e-5)
    assert not report.passed
    assert len(ac.plots.plot(report).axes) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"limits": {"a": END}},
        {"limits": {"a": (1, END)}},
        {"limits": {"a": (END, 2, 1)}},
        {"limits": {"a": (END, np.nan)}},
        {"limits": {"stable": (END, 1)}},
        {"pass_rate": 95},
        {"require": "fast"},
    ],
)
def test_bad_input_is_refused(options):
    with pytest.raises(ac.InputError):
        ac.verify(LAG, t1=1, **options)


STUDY = """format = 1
t1 = 1
plant = { type = "StateSpace", a = [[-1]], b = [1] }
starts = { type = "Box", samples = 64, x1 = { type = "scipy.stats.norm", loc = 1, scale = 0.1 } }
verify.limits.end = [{ type = "final", signal = "x1" }, 0.6]
sensitivity.metrics.end = { type = "final", signal = "x1" }
"""


@pytest.mark.slow
def test_the_command_fails_with_its_requirements(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lag.toml").write_text(STUDY)

    def run(*arguments):
        return main([*arguments, "lag.toml", "--json"]), json.loads(capsys.readouterr().out)

    code, said = run("verify")
    assert (code, [row["verdict"] for row in said["summary"]]) == (0, ["pass", "pass"])
    code, said = run("verify", "--set", "limits.end[1]=0.4")
    assert (code, [row["verdict"] for row in said["summary"]]) == (4, ["pass", "fail"])
    assert said["files"][-1].endswith("worst.png")
    code, said = run("sensitivity")
    assert (code, said["summary"][0]["factor"]) == (0, "x1")
