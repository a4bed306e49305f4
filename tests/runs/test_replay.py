import diffrax
import numpy as np
import pytest
from models import Lag

import adaptivectl as ac
from adaptivectl.controllers import SingleNeuron, StateFeedback

NOISY = ac.ClosedLoop(
    Lag(), SingleNeuron([1], 2), hardware=ac.Hardware(sample_time=0.05, noise=0.02, seed=3)
)
METRICS = {"end": ac.metrics.final("x"), "peak": ac.metrics.peak("x")}


@pytest.fixture(scope="module")
def table():
    starts = ac.Box({"plant.pole": (-0.2, 1)}, x=(-1, 1), w1=(-1, 0), samples=20)
    over = {"controller.c": [[1], [2]], "hardware.delay": [0, 0.33]}
    return ac.sweep(NOISY, starts, t1=5, over=over, metrics=METRICS)


@pytest.mark.thorough
def test_a_run_comes_back_with_its_parameters_start_and_noise(table, tmp_path):
    loaded = ac.load(ac.save(table, tmp_path / "table.nc"))
    point = loaded.isel({"start": 7, "controller.c": 1}).sel({"hardware.delay": 0.33})
    assert float(ac.replay(NOISY, point).x[-1, 0]) == pytest.approx(point["end"].item(), abs=1e-7)


@pytest.mark.slow
def test_the_worst_run_is_the_one_with_the_largest_metric(table):
    peak = np.abs(ac.replay(NOISY, table, worst="peak").x).max()
    assert float(peak) == pytest.approx(table["peak"].max().item(), rel=1e-4)


@pytest.mark.slow
def test_a_run_that_diverged_is_worse_than_any_that_did_not():
    loop, starts = ac.ClosedLoop(Lag()), ac.Grid({"plant.pole": [1, -3, -2, -0.1]}, x=[1, 2])
    table = ac.sweep(loop, starts, t1=5, metrics=METRICS, escape=50, solver=diffrax.Dopri5())
    run = ac.replay(loop, table, worst="peak")
    assert (float(run.loop.plant.pole), float(run.x[0, 0])) == (-3, 2)
    assert run.outcome == ac.Outcome.DIVERGED


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (NOISY.with_parameters({"controller.eta": 3}), "controller.eta is 3.0, but .* 2.0"),
        (NOISY.with_parameters({"hardware.seed": 4}), "hardware.seed is 4"),
        (NOISY.with_parameters({"hardware.lag": 1}), "hardware.lag is 1"),
        (ac.ClosedLoop(Lag(), StateFeedback([[1]])), "not the recorded one"),
    ],
    ids=["gain", "seed", "lag", "law"],
)
def test_another_loop_is_refused(table, loop, message):
    with pytest.raises(ac.InputError, match=message):
        ac.replay(loop, table, worst="peak")


def test_anything_but_one_recorded_run_is_refused(table):
    one = {"start": 7, "controller.c": 1, "hardware.delay": 0}
    for result, options, message in [
        (table.isel(start=0), {}, "just one run"),
        (table.isel(one, drop=True), {}, "drop=True"),
        (table["peak"].isel(one), {}, "whole dataset"),
        (table, {"worst": "peek"}, "Did you mean 'peak'"),
    ]:
        with pytest.raises(ac.InputError, match=message):
            ac.replay(NOISY, result, **options)
