"""White and coloured noise, against the statistics of the processes that they drive."""

import numpy as np
import pytest
import scipy.stats

import adaptivectl as ac
from adaptivectl.loop.waveforms import Noise

METRICS = {"end": ac.metrics.final("x"), "top": ac.metrics.maximum("x")}
ERRORS_ALLOWED = 3


class Drift(ac.Plant):
    decay: float = 0.0
    fall: float = 0.0
    state_names, input_names = ("x",), ("u",)

    def dynamics(self, t, x, u):
        return u - self.decay * x - self.fall


def paths(loop, t1, count, over=None, **options):
    over = (over or {}) | {"disturbance.seed": np.arange(count)}
    return ac.sweep(loop, t1=t1, over=over, metrics=METRICS, **options).squeeze("start")


def assert_mean(values, wanted):
    assert abs(np.mean(values) - wanted) < ERRORS_ALLOWED * scipy.stats.sem(values)


@pytest.mark.parametrize(("time", "size"), [(1, 1), (1e-6, 1e6), (1e6, 1e-6)])
def test_ornstein_uhlenbeck_has_its_mean_and_variance(time, size):
    loop = ac.ClosedLoop(Drift(1 / time), disturbance=Noise(0.5 * size / time**0.5))
    ends = paths(loop, 2 * time, 5000)["end"].values / size
    assert_mean(ends, 0)
    assert_mean(ends**2, 0.1227105451)


def test_a_plant_far_faster_than_the_run_still_has_its_variance():
    ends = paths(ac.ClosedLoop(Drift(100), disturbance=Noise(1)), 5, 500)["end"].values
    assert_mean(ends**2, 1 / 200)


def test_no_crossing_is_missed_between_draws():
    """Even with sixteen draws in all."""
    for noise in (Noise(1), Noise(1, interval=1 / 8)):
        table = paths(ac.ClosedLoop(Drift(fall=0.5), disturbance=noise), 2, 10_000)
        assert_mean(table["top"].values >= 1, 0.2625893241)


def test_the_escape_probability_has_its_slope():
    loop = ac.ClosedLoop(Drift(), disturbance=Noise(1))
    escaped = paths(loop, 2, 10_000, {"plant.fall": [0.45, 0.55]})["top"].values >= 1
    assert_mean(np.diff(1.0 * escaped, axis=0).ravel() / 0.1, -0.3678794412)


@pytest.mark.thorough
def test_the_variance_has_its_gradient():
    loop = ac.ClosedLoop(Drift(1), disturbance=Noise(0.5))
    seeds = ac.Points({"disturbance.seed": np.arange(5000)})
    cost = ac.metrics.final(lambda now: now["x"] ** 2)
    slopes = ac.gradient(loop, seeds, t1=2, cost=cost, wrt="plant.decay", per_start=True)[1]
    assert_mean(slopes["plant.decay"], -0.1135527257)


@pytest.mark.parametrize("decay", [0.5, 20])
def test_coloured_noise_through_a_lag_has_its_variance(decay):
    loop = ac.ClosedLoop(Drift(decay), disturbance=Noise(2, correlation_time=0.5))
    ends = paths(loop, 10 / decay + 0.3, 3000)["end"].values
    assert_mean(ends**2, 4 / (decay * (decay + 2)))


class Gusty(Drift):
    gust: ac.waveforms.Waveform = Noise([1, 2], correlation_time=0.5, seed=3)

    def dynamics(self, t, x, u):
        return super().dynamics(t, x, u + self.gust(t).sum())


@pytest.mark.thorough
def test_a_path_is_the_same_on_every_engine_and_for_any_steps(gpu):
    law, hardware = ac.controllers.StateFeedback([[0.5]]), ac.Hardware(delay=0.3)
    loop = ac.ClosedLoop(Gusty(0.2), law, disturbance=Noise(0.5), hardware=hardware)
    settings = [{}, {"rtol": 1e-10}, {"engine": "xla"}, {"engine": "diffrax"}, {"device": "gpu"}]
    first, *others = (paths(loop, 2, 3, **options)["end"].values for options in settings)
    np.testing.assert_allclose(others, [first] * len(others), rtol=1e-5)
    assert len(set(first)) == 3


@pytest.mark.thorough
def test_gradients_in_a_noises_own_numbers_match_differences(integrator):
    loop = ac.ClosedLoop(Drift(1), disturbance=Noise(2, correlation_time=0.47))
    wrt = {"disturbance.deviation": 2, "disturbance.correlation_time": 0.47}
    _, slopes = ac.gradient(loop, t1=2, cost=METRICS["end"], wrt=list(wrt), engine=integrator)
    for path, value in wrt.items():
        ends = paths(loop, 2, 1, {path: [value - 1e-6, value + 1e-6]})["end"].values.ravel()
        assert slopes[path] == pytest.approx(np.diff(ends).item() / 2e-6, rel=1e-4)


@pytest.mark.thorough
def test_a_run_shows_the_path_that_the_waveform_gives_alone():
    noise, times = Noise(2, correlation_time=0.5, seed=7), np.linspace(0.01, 2.01, 5)
    run = ac.simulate(ac.ClosedLoop(Drift(1), disturbance=noise), t1=2.01, ts=times)
    np.testing.assert_allclose(run["disturbance"], [noise(t) for t in times])


def test_white_noise_has_no_values_outside_a_run():
    with pytest.raises(ac.InputError, match="give it an interval"):
        ac.ClosedLoop(Drift(), disturbance=lambda t: 2 * Noise(1)(t))
