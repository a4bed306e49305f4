"""Linear models of loops with sampling, dead time and slower tasks."""

import control
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lag, SecondOrder, TwoRates

import adaptivectl as ac
from adaptivectl.controllers import PID, Linear, StateFeedback
from adaptivectl.plants import StateSpace

PLANT, LEAD = control.tf([2], [1, 2, 1, 0]), control.tf([0.6, 0.3], [0.2, 1])


def two_rates(gain):
    mass = StateSpace([[0, 1], [0, 0]], [0, 1])
    return ac.ClosedLoop(mass, TwoRates(gain), hardware=ac.Hardware(0.1))


def integrator(gain, **hardware):
    return ac.ClosedLoop(Lag(0), StateFeedback([[gain]]), hardware=ac.Hardware(**hardware))


def as_sampled(law, period):
    """The held equivalent, whose state is read half a sample ahead."""
    held, direct = control.tf(control.ss(law).sample(period)), control.ss(law).D.item()
    return control.minreal(
        (held - direct) * control.tf([1, 1], [2], period) + direct, verbose=False
    )


def lead_loop(law=LEAD, **hardware):
    parts = StateSpace.from_control(PLANT), Linear.from_control(law)
    return ac.ClosedLoop(*parts, reference=0, hardware=ac.Hardware(**hardware))


def check_margins(margins, around):
    gain, phase, distance, _, crossover, _ = control.stability_margins(around)
    found = margins.gain_range[1], margins.phase, margins.crossover, margins.delay
    assert found == pytest.approx((gain, phase, crossover, np.radians(phase) / crossover), rel=1e-5)
    assert margins.sensitivity == pytest.approx(1 / distance, rel=1e-5)


@pytest.mark.thorough
def test_continuous_margins_are_python_controls():
    check_margins(ac.linearise(lead_loop()).margins, PLANT * LEAD)


@pytest.mark.filterwarnings("ignore:stability_margins")
def test_a_sampled_loop_is_python_controls():
    loop = lead_loop(sample_time=0.25, delay=0.25, sensor_delay=0.25)
    around = PLANT.sample(0.25) * as_sampled(LEAD, 0.25) * control.tf(1, [1, 0, 0], 0.25)
    model, points = ac.linearise(loop), np.exp([0.1j, 0.7j, 3j])
    assert (model.sample_time, model.stability) == (0.25, "stable")
    assert model.states[-2:] == ("delay1_u", "sensor_delay1_y")
    np.testing.assert_allclose(np.poly(model.poles), np.poly(around.feedback().poles()), atol=1e-9)
    np.testing.assert_allclose(
        ac.to_control(ac.linearise(loop, broken=True))(points), around(points)
    )
    # The reference is not delayed, as the measurement is.
    followed = ac.to_control(model)["y", "reference1"](points)
    np.testing.assert_allclose(followed, points * around.feedback()(points))
    check_margins(model.margins, around)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("direct", "hardware"),
    [
        (None, {"delay": 0.13, "sensor_delay": 0.26, "lag": 0.05}),
        (0.3, {"delay": 0.13, "sensor_delay": 0.02}),
        (0.3, {"delay": 0.07, "sensor_delay": 0.18}),
        (0.3, {}),
    ],
)
def test_the_model_steps_as_the_loop_does_with_fractions_of_a_sample(direct, hardware):
    plant = StateSpace([[0, 1], [-1, -1]], [0, 1], [1, 0], d=direct)
    step, hardware = ac.waveforms.Step(1, time=0.45), ac.Hardware(0.1, **hardware)
    loop = ac.ClosedLoop(plant, PID(1, 0.5, 0.1), reference=step, hardware=hardware)
    model = ac.linearise(loop)
    z, expected = np.zeros(len(model.A)), []
    for sample in range(40):
        expected.append(z[:2])
        z = model.A @ z + model.B[:, 1] * (sample >= 5)
    run = ac.simulate(loop, t1=4, ts=0.1 * np.arange(40), rtol=1e-9)
    np.testing.assert_allclose(run.x, expected, atol=1e-7)


@pytest.mark.thorough
def test_a_discrete_plant_with_feedthrough_is_python_controls():
    class Summing(ac.Controller):
        def initial_state(self, t, x, r):
            return 0.0

        def law(self, t, x, state, r):
            return ac.Action(state, -3 * x[0])

    plant, law = control.tf([0.5, 0.1], [1, -0.8], 0.1), control.tf([0.3], [1, -1], 0.1)
    model = ac.linearise(ac.ClosedLoop(StateSpace.from_control(plant), Summing()))
    np.testing.assert_allclose(np.poly(model.poles), np.poly((plant * law).feedback().poles()))


@settings(max_examples=10)
@given(st.floats(0.4, 1.55), st.sampled_from([1e-6, 1, 1e6]), st.floats(0.1, 0.9))
def test_an_integrator_with_dead_time_has_its_closed_forms(gain, time, share):
    loop = integrator(gain / time, delay=share * time, sensor_delay=(1 - share) * time)
    model = ac.linearise(loop)
    roots = [scipy.special.lambertw(-gain, branch) / time for branch in (1, 0)]
    np.testing.assert_allclose(model.poles[[-3, -1]], roots, rtol=1e-8)
    assert (model.stability, model.sample_time) == ("stable", None)
    lag = np.pi / 2 - gain
    expected = np.pi / 2 / gain, np.degrees(lag), lag / gain * time
    assert (model.margins.gain, model.margins.phase, model.margins.delay) == pytest.approx(expected)


def test_dead_time_makes_it_unstable_at_the_known_gain():
    def at(gain):
        return ac.linearise(integrator(gain, delay=0.5, sensor_delay=0.5))

    assert [at(np.pi / 2 * k).stability for k in (0.99999, 1.00001, 3)] == ["stable"] + 2 * [
        "unstable"
    ]
    assert 2 * np.pi / at(np.pi / 2).poles[-1].imag == pytest.approx(4)
    assert at(1.6).margins[:3] == (1, (1, 1), 0)


@pytest.mark.thorough
def test_a_resonance_far_above_the_dead_times_pace_is_seen():
    # L = k exp(-s) / ((s / w)^2 + 0.02 s / w + 1) peaks at 50 k, where the lag is pi / 2 + w.
    def at(gain, frequency):
        plant, law = SecondOrder(frequency, 0.01), StateFeedback([[gain, 0]])
        return ac.linearise(ac.ClosedLoop(plant, law, hardware=ac.Hardware(delay=1)))

    assert at(0.01, 20.5 * np.pi).margins.gain == pytest.approx(2)
    assert at(0.021, 20.5 * np.pi).stability == "unstable"
    assert at(0.021, 21.5 * np.pi).stability == "stable"


def test_two_rates_repeat_as_the_closed_form_does():
    model = ac.linearise(two_rates(2.0))
    assert model.sample_time == pytest.approx(0.5)
    np.testing.assert_allclose(model.A[:2, :2], [[1 - 227 / 320, 93 / 640], [-31 / 16, 1 / 32]])
    verdicts = [ac.linearise(two_rates(620 / 83 * k)).stability for k in (0.9999, 1.0001)]
    assert verdicts == ["stable", "unstable"]


@pytest.mark.thorough
def test_the_gain_margin_of_two_rates_is_where_a_stronger_plant_is_unstable():
    most = ac.linearise(two_rates(2.0)).margins.gain_range[1]
    stronger = two_rates(2.0).with_parameters({"plant.b": [[0], [most]]})
    assert abs(ac.linearise(stronger).poles[-1]) == pytest.approx(1)


def test_an_unstable_plant_has_a_least_gain_too():
    # x <- a x + (a - 1) u, where a = exp(h), is stable for gains from 1 to (a + 1) / (a - 1).
    hardware = ac.Hardware(0.1, quantisation=0.01, noise=0.1)
    loop = ac.ClosedLoop(Lag(-1), StateFeedback([[3]]), hardware=hardware)
    margins = ac.linearise(loop).margins
    assert margins.gain_range == pytest.approx((1 / 3, 1 / np.tanh(0.05) / 3))
    assert margins.gain == pytest.approx(3)


def test_each_input_is_broken_with_the_others_closed():
    # A spinning body's margins are an integrator's at each input, as its loops' coupling cancels.
    plant = StateSpace([[0, 10], [-10, 0]], np.eye(2), [[1, 10], [-10, 1]])
    margins = ac.linearise(ac.ClosedLoop(plant, StateFeedback(np.eye(2)))).margins
    assert (margins.phase, margins.crossover, margins.delay) == pytest.approx((90, 1, np.pi / 2))
    assert (margins.gain, margins.sensitivity) == (np.inf, pytest.approx(1))


@pytest.mark.parametrize(
    "sample_time", [None, *(pytest.param(h, marks=pytest.mark.thorough) for h in (1e-5, 0.05))]
)
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), time=st.sampled_from([1e-6, 1, 1e6]))
def test_random_loops_lose_stability_just_at_their_margins(sample_time, seed, time):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(4, 4)), random.normal(size=(4, 1))
    poles = -(10 ** random.uniform(-1.5, 0, 2)) + 1j * random.uniform(0.1, 2, 2)
    gain = control.place(a, b, [*poles, *poles.conj()])
    units = 10 ** random.uniform(-6, 6, (4, 1))
    plant = StateSpace(units * a / units.T / time, units * b / time)
    hardware = ac.Hardware(sample_time and sample_time * time)
    margins = ac.linearise(
        ac.ClosedLoop(plant, StateFeedback(gain / units.T), hardware=hardware)
    ).margins

    def is_stable(factor):
        if sample_time is None:
            return np.linalg.eigvals(a - factor * b @ gain).real.max() < 0
        held = control.ss(a, b, gain, 0).sample(sample_time)
        return abs(np.linalg.eigvals(held.A - factor * held.B @ gain)).max() < 1

    assert is_stable(1) == (margins.gain > 1)
    edges = [np.log(edge) for edge in margins.gain_range if 0 < edge < np.inf]
    edges += [1j * np.radians(margins.phase)] * (margins.phase < np.inf)
    for edge in edges if margins.gain > 1 else ():
        assert all(is_stable(np.exp(share * edge)) for share in np.linspace(0, 0.999, 12))
        assert not is_stable(np.exp(1.001 * edge))


@pytest.mark.thorough
def test_free_weights_do_not_spoil_the_margins():
    law = ac.controllers.DirectMRAC(-2, 2, eta=1, feedback=-1, feedforward=2)
    model = ac.linearise(ac.ClosedLoop(Lag(), law, reference=1), [1])
    assert model.stability == "marginal"
    # The two gains together integrate the error, at eta (x^2 + r^2) b P = 1: L = 1 / s.
    assert model.margins.phase == pytest.approx(90)


def test_a_sampled_loops_equilibria_are_judged_as_sampled():
    class Well(Lag):
        def dynamics(self, t, x, u):
            return u + 3 * x - x**3

    loop = ac.ClosedLoop(Well(), StateFeedback([[2]]), hardware=ac.Hardware(0.1))
    found = sorted(ac.equilibria(loop), key=lambda at: at.x[0])
    assert [at.x[0] for at in found] == pytest.approx([-1, 0, 1])
    assert [at.stability for at in found] == ["stable", "unstable", "stable"]
    assert found[0].poles == pytest.approx([0.8])


def test_a_sampled_switch_has_no_margins():
    class Relay(ac.Controller):
        def law(self, t, x, state, r):
            return -jnp.sign(x)

    model = ac.linearise(ac.ClosedLoop(Lag(), Relay(), hardware=ac.Hardware(0.1)))
    assert model.stability == "undetermined"
    with pytest.raises(ac.InputError, match="no linear margins"):
        _ = model.margins


def test_a_reset_at_the_point_leaves_it_undetermined():
    class Kicked(Lag):
        level: float = 0.0

        def resets(self, t, x):
            return [ac.Reset(when=x[0] - self.level, to=x + 1)]

    assert [ac.linearise(Kicked(level=at)).stability for at in (0, -1)] == [
        "undetermined",
        "stable",
    ]


@pytest.mark.thorough
def test_a_loop_in_trim_with_dead_time_and_feedthrough():
    # L = (0.5 + 1 / (s + 1)) exp(-s), and the law's offset holds the plant at 2.
    plant = StateSpace(-1, 1, 1, d=0.5)
    point = ac.trim(plant, hold={"x1": 2})
    hardware = ac.Hardware(delay=1)
    model = ac.linearise(ac.ClosedLoop(plant, PID(1), reference=3, hardware=hardware, trim=point))
    assert (model.x.item(), model.u.item()) == pytest.approx((2, 2))
    s = model.poles[np.abs(model.poles) < 7]
    np.testing.assert_allclose((0.5 + 1 / (s + 1)) * np.exp(-s), -np.ones(3))
    assert model.margins.crossover == pytest.approx(np.sqrt(5 / 3))


@pytest.mark.thorough
def test_hundreds_of_samples_in_transit():
    # x <- x - k h x(n samples ago) is stable up to k h = 2 sin(pi / (4 n + 2)).
    model = ac.linearise(integrator(0.2, sample_time=0.01, delay=3))
    assert (len(model.states), model.stability) == (301, "stable")
    assert model.margins.gain == pytest.approx(2 * np.sin(np.pi / 1202) / 0.002)


def test_a_queue_too_long_for_a_matrix_is_refused():
    with pytest.raises(ac.InputError, match="leave out sample_time"):
        ac.linearise(integrator(0.1, sample_time=1e-3, delay=5))
