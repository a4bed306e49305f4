"""Delays before and after the law, continuous and sampled."""

import control
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from models import SecondOrder
from tiers import each_engine

import adaptivectl as ac
from adaptivectl import Hardware, Outcome
from adaptivectl.controllers import PID, StateFeedback
from adaptivectl.plants import StateSpace

INTEGRATOR = ac.plants.IntegratorChain(1)
END = {"end": ac.metrics.final("x1")}
GAIN = "controller.gain[0, 0]"


def delayed(**hardware):
    return ac.ClosedLoop(INTEGRATOR, StateFeedback([[1]]), hardware=Hardware(**hardware))


@pytest.mark.parametrize(
    "engine", ["native", *(pytest.param(e, marks=pytest.mark.thorough) for e in ("xla", "diffrax"))]
)
def test_delayed_integrator_follows_the_method_of_steps(engine):
    """x(3) = 1 - 3k + k^2 (3 - d)^2 / 2 - k^3 (3 - 2d)^3 / 6, for a delay d near 1."""
    wrt = [GAIN, "hardware.sensor_delay"]
    end, slopes = ac.gradient(
        delayed(sensor_delay=1), [1], t1=3, cost=END["end"], wrt=wrt, engine=engine
    )
    assert [end, *slopes.values()] == pytest.approx([-1 / 6, 1 / 2, -1], rel=1e-6)


def test_a_gpu_gives_the_same_delayed_runs(gpu):
    gains = np.linspace(0.5, 1.5, 70)
    table = ac.sweep(
        delayed(sensor_delay=1), [1], t1=3, over={GAIN: gains}, metrics=END, device="gpu"
    )
    exact = 1 - 3 * gains + 2 * gains**2 - gains**3 / 6
    np.testing.assert_allclose(table["end"].values.ravel(), exact, atol=1e-6)
    assert table.attrs["path"] == "native"


@pytest.mark.parametrize(("time", "size"), [(1, 1), (1e-6, 1e6), (1e6, 1e-6)])
def test_delayed_integrator_decays_only_below_half_pi(time, size):
    over = {GAIN: np.pi / 2 * np.array([0.98, 1.02]) / time}
    table = ac.sweep(delayed(sensor_delay=time), [size], t1=1200 * time, over=over, metrics=END)
    assert table["outcome"].values.ravel().tolist() == [Outcome.CONVERGED, Outcome.DIVERGED]


@pytest.mark.thorough
def test_the_continuous_delay_margin_is_half_pi():
    found = ac.margin(delayed(), [1], t1=30, parameter="hardware.delay", between=(0, 3))
    assert found.value == pytest.approx(np.pi / 2, rel=0.005)


def by_steps(field, start, t1, delays):
    """SciPy's solution, one shortest delay at a time. `field(t, y, past)` may call `past(t)`."""
    pieces, length = [], min(delays)

    def past(t):
        if t <= 0 or not pieces:
            return np.array(start)
        return pieces[min(int(t / length), len(pieces) - 1)](t)

    while (t := len(pieces) * length) < t1:
        options = {"args": (past,), "dense_output": True, "rtol": 1e-11, "atol": 1e-13}
        pieces.append(
            scipy.integrate.solve_ivp(field, (t, t + length), past(t), "DOP853", **options).sol
        )
    return past(t1)


@pytest.mark.thorough
def test_both_delays_under_a_limited_pi_law_agree_with_scipy(integrator):
    """The plant is ten times faster than the delays, and the reference steps between them."""
    sensor, actuator, step = 0.5, 1.5, 1.0

    def error(t, past):
        return (t >= step) - past(t - sensor)[0]

    def field(t, y, past):
        then = t - actuator
        u = np.clip(0.4 * error(then, past) + past(then)[2], -1.05, 1.05) * (then >= 0)
        return [y[1], 25 * (u - y[0]) - 3 * y[1], 0.4 * error(t, past)]

    plant = StateSpace([[0, 1], [-25, -3]], [0, 25])
    hardware = Hardware(sensor_delay=sensor, delay=actuator, saturation=1.05)
    loop = ac.ClosedLoop(plant, PID(0.4, 0.4), ac.waveforms.Step(time=step), hardware=hardware)
    end = ac.sweep(loop, [0.3, 0], t1=13.2, metrics=END, engine=integrator)["end"].item()
    assert end == pytest.approx(by_steps(field, [0.3, 0, 0], 13.2, [sensor])[0], rel=1e-5)


@pytest.mark.thorough
def test_two_delays_do_not_cut_a_settled_run_into_ever_finer_steps():
    hardware = Hardware(delay=0.7, sensor_delay=0.31)
    loop = ac.ClosedLoop(StateSpace(a=-1, b=1), PID(0.5, 0.4), reference=1, hardware=hardware)
    table = ac.sweep(loop, t1=5000)
    assert table["outcome"] == Outcome.CONVERGED
    assert table["steps"] < 10 * 5000 / 0.31


@pytest.mark.thorough
def test_a_run_that_never_moves_still_has_its_derivative():
    """A change in the start rings fifty times within the delay, and arrives integrated."""
    plant = StateSpace([[0, 1, 0], [-1, 0, 0], [0, 0, 0]], [0, 0, 1])
    loop = ac.ClosedLoop(plant, StateFeedback([[-1, 0, 0]]), hardware=Hardware(delay=300))
    _, slopes = ac.gradient(loop, t1=400, cost=ac.metrics.final("x3"), wrt="x1")
    assert slopes["x1"] == pytest.approx(np.sin(100), rel=1e-4)


class Relay(ac.Controller):
    height: float = 1.0

    def law(self, t, x, state, r):
        return -self.height * jnp.sign(x)


@pytest.mark.thorough
@pytest.mark.parametrize("where", ["delay", "sensor_delay"])
def test_a_delayed_relay_has_the_right_gradient(where, integrator):
    """From a, x falls at h through zero to -h d, rises to h d, and falls again."""
    loop = ac.ClosedLoop(INTEGRATOR, Relay(), hardware=Hardware(**{where: 0.4}))
    late = where == "delay"  # the input is then zero at first
    wrt = ["x1", "controller.height", f"hardware.{where}"]
    t1 = 2.5 + 0.4 * late
    end, slopes = ac.gradient(loop, [1], t1=t1, cost=END["end"], wrt=wrt, engine=integrator)
    # x = a + 4 h d - h (t - late d)
    assert [end, *slopes.values()] == pytest.approx([0.1, 1, -0.9, 4 + late], abs=2e-5)


@pytest.mark.thorough
def test_a_delay_of_zero_is_none_and_a_short_one_is_not():
    table = ac.sweep(delayed(), [1], t1=2, over={"hardware.delay": [0, 0.01]}, metrics=END)
    exact = by_steps(lambda t, y, past: -past(t - 0.01) * (t >= 0.01), [1.0], 2, [0.01])[0]
    np.testing.assert_allclose(table["end"].values.ravel(), [np.exp(-2), exact], rtol=1e-6)


@pytest.mark.thorough
def test_a_full_delay_line_fails_by_name_and_a_longer_queue_mends_it():
    plant = StateSpace([[0, 1, 0], [-1, 0, 0], [0, 0, 0]], [0, 0, 1])
    law, wanted = StateFeedback([[-1, 0, 0]]), np.sin(3)

    def run(**room):
        loop = ac.ClosedLoop(plant, law, hardware=Hardware(delay=2000, **room))
        return ac.sweep(loop, [1, 0, 0], t1=2003, metrics={"end": ac.metrics.final("x3")})

    assert run()["reason"].item() == ac.Reason.DELAY_LINE_FULL
    assert run(queue=16384)["end"].item() == pytest.approx(wanted, rel=1e-5)


def sampled_by_hand(period, gain, sensor, actuator, samples):
    """The state at each sample, on a grid of 0.01 that all the delays fall on."""
    plant = control.ss([[0, 1], [-1, -0.6]], [[0], [1]], np.eye(2), 0).sample(0.01)
    period, sensor, actuator = (round(100 * time) for time in (period, sensor, actuator))
    states = [np.array([1.0, 0])]
    for now in range(samples * period):
        sample = (now - actuator) // period
        u = -gain @ states[max(sample * period - sensor, 0)] if sample >= 0 else np.zeros(1)
        states.append(plant.A @ states[-1] + plant.B @ u)
    return np.array(states[::period])


@each_engine
def test_sampled_delays_equal_the_exact_discretisation(engine):
    gain, delays = np.array([[0.3, 0.2]]), [0, 0.03, 0.1, 0.3, 0.47, 3.3]
    loop = ac.ClosedLoop(SecondOrder(), StateFeedback(gain), hardware=Hardware(sample_time=0.1))
    over, end = (
        {"hardware.sensor_delay": delays, "hardware.delay": delays},
        ac.metrics.final("state"),
    )
    table = ac.sweep(loop, [1, 0], t1=9, over=over, metrics={"end": end}, engine=engine)
    exact = [[sampled_by_hand(0.1, gain, s, a, 90)[-1] for a in delays] for s in delays]
    np.testing.assert_allclose(table["end"].values[:, :, 0], exact, atol=1e-7)
    assert table.attrs["path"] == engine


@pytest.mark.thorough
def test_gradients_through_long_sampled_delays_match_differences(integrator):
    hardware = Hardware(sample_time=0.01, sensor_delay=0.304, delay=0.512)
    loop = ac.ClosedLoop(SecondOrder(), StateFeedback([[0.3, 0.2]]), hardware=hardware)
    wrt, cost = [GAIN, "hardware.sensor_delay", "hardware.delay"], ac.metrics.ise("state")
    _, slopes = ac.gradient(loop, [1, 0], t1=3.005, cost=cost, wrt=wrt, engine=integrator)
    for path, value in zip(wrt, (0.3, 0.304, 0.512), strict=True):
        over = {path: [value - 1e-5, value + 1e-5]}
        costs = ac.sweep(loop, [1, 0], t1=3.005, over=over, metrics={"cost": cost})["cost"]
        assert slopes[path] == pytest.approx(np.diff(costs.values.ravel()).item() / 2e-5, rel=1e-4)
