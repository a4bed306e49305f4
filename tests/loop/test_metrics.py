import control
import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag, SecondOrder

import adaptivectl as ac
from adaptivectl import metrics as m
from adaptivectl import waveforms as w


def test_step_metrics_agree_with_python_control(integrator):
    dampings = [0.1, 0.3, 0.7, 1.5]
    metrics = {
        "RiseTime": m.rise_time("position", final=1),
        "SettlingTime": m.settling_time("position", final=1),
        "Overshoot": m.overshoot("position", final=1),
        "Peak": m.peak("position"),
    }
    loop = ac.ClosedLoop(SecondOrder(frequency=2), disturbance=1.0)
    table = ac.sweep(
        loop, t1=30, over={"plant.damping": dampings}, metrics=metrics, engine=integrator
    )
    for index, damping in enumerate(dampings):
        system = control.tf(4, [1, 4 * damping, 4])
        info = control.step_info(system, np.linspace(0, 30, 30_001))
        for name in metrics:
            assert table[name][index].item() == pytest.approx(info[name], abs=1.5e-3), name


def test_metrics_of_a_decay_match_their_closed_forms(integrator):
    expected = {
        m.ise("x"): 1 / 4,
        m.iae("x"): 1 / 2,
        m.itse("x"): 1 / 16,
        m.itae("x"): 1 / 4,
        m.rms("x"): np.sqrt(1 / 40),
        m.total_variation("x"): 1,
        m.integral(lambda now: now["x"] ** 3): 1 / 6,
        m.maximum("x"): 1,
    }
    pairs = [
        *expected.items(),
        (m.rms("x").between(1, 2), np.sqrt((np.exp(-4) - np.exp(-8)) / 4)),
        (m.minimum("x").between(0, 1), np.exp(-2)),
        (m.settling_time("x").between(1), np.log(50) / 2),
        (m.settling_time(m.norm("x"), band=0.1), np.log(10) / 2),
        (m.steady_error(lambda now: now.t - 10), 1),
        (m.ise("x") - 3 * m.itse("x"), 1 / 16),
    ]
    metrics = {f"m{k}": metric for k, (metric, _) in enumerate(pairs)}
    table = ac.sweep(ac.ClosedLoop(Lag(2)), [1], t1=10, metrics=metrics, engine=integrator)
    np.testing.assert_allclose([table[k].item() for k in metrics], [v for _, v in pairs], rtol=2e-5)


@pytest.mark.slow
def test_peaks_and_times_do_not_depend_on_steps_or_saved_times():
    metrics = {
        "peak": m.peak("speed"),
        "travel": m.total_variation("position"),
        "rise": m.rise_time("position", final=0),
    }
    loop = ac.ClosedLoop(SecondOrder(damping=0))
    exact = {"peak": 1, "travel": 8, "rise": np.arccos(0.1) - np.arccos(0.9)}
    for rtol in (1e-6, 3e-7, 1e-9):
        run = ac.simulate(loop, [1, 0], t1=4 * np.pi, ts=[0.0], rtol=rtol)
        assert run.measure(metrics) == pytest.approx(exact, rel=2e-5)


def test_a_clipped_peak_never_passes_its_limit():
    loop = ac.ClosedLoop(SecondOrder(damping=0), ac.controllers.StateFeedback([[0, 5]], limit=0.3))
    assert ac.sweep(loop, [3, 0], t1=20, metrics={"peak": m.peak("u")})["peak"].item() == 0.3


def test_total_variation_counts_jumps_and_unsettled_is_nan():
    loop = ac.ClosedLoop(Lag(), disturbance=w.Pulse(2, time=1, duration=1))
    metrics = {"jumps": m.total_variation("disturbance"), "never": m.settling_time("x", band=1e-3)}
    table = ac.sweep(loop, t1=3, metrics=metrics)
    assert table["jumps"].item() == pytest.approx(4)
    assert np.isnan(table["never"].item())


@pytest.mark.parametrize(
    "pulse",
    [
        w.Pulse(1, time=5, duration=0.01),
        w.Step(1, time=5) + w.Step(-1, time=5.01),
        w.Table(np.r_[np.arange(0, 5.1, 0.5), 5.01], np.r_[np.zeros(10), 1, 0], "hold"),
        w.Function(lambda t: (t >= 5) & (t < 5.01), jumps=[5, 5.01]),
    ],
    ids=lambda pulse: type(pulse).__name__,
)
def test_a_pulse_is_not_stepped_over(pulse, integrator):
    loop = ac.ClosedLoop(Lag(), disturbance=pulse)
    table = ac.sweep(loop, t1=10, metrics={"peak": m.peak("x")}, engine=integrator)
    assert table["peak"].item() == pytest.approx(1 - np.exp(-0.01), rel=1e-8)
    assert table.attrs["path"] == integrator


def test_waveform_values_and_derivatives():
    table = w.Table([0, 1, 3], [[0, 1], [2, 1], [0, 5]])
    values = [table(t) for t in (-1, 0.5, 2, 4)]
    np.testing.assert_allclose(values, [[0, 1], [1, 1], [1, 3], [0, 5]])
    np.testing.assert_allclose(table.derivative(2.0), [-1, 2])
    wave = w.Sine(2, 3) + w.Function(lambda t: jnp.exp(-t))
    assert wave.derivative(0.4, 2)[0] == pytest.approx(-18 * np.sin(1.2) + np.exp(-0.4))
    with pytest.raises(ac.InputError, match="Give times that increase"):
        w.Table([0, 2, 1], [0, 1, 2])


def test_unknown_signal_suggests_the_nearest(chain):
    with pytest.raises(ac.InputError, match="Did you mean 'error'"):
        ac.sweep(chain, t1=1, metrics={"cost": m.ise("eror")})
