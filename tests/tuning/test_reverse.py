"""Reverse mode in lanes, against closed forms, forward sensitivities and diffrax."""

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag, SecondOrder

import adaptivectl as ac
from adaptivectl.engine.backends import _reversal
from adaptivectl.tuning.gradient import _reverse, _sensitivities

ISE = ac.metrics.ise("x")
FEEDBACK = ac.controllers.StateFeedback([[2.0, 0.5]], limit=0.7)


@pytest.fixture
def no_diffrax(monkeypatch):
    for module in (_reverse, _sensitivities):
        monkeypatch.setattr(module, "in_diffrax", lambda *_: pytest.fail("It left the lanes."))


def flat(grads):
    return np.concatenate([np.ravel(slope) for slope in grads.values()])


def lag_slopes(pole, gain, starts, t1, **options):
    loop = ac.ClosedLoop(Lag(pole), ac.controllers.StateFeedback([[gain]]))
    wrt = ["controller", "plant.pole", "start"]
    value, grads = ac.gradient(
        loop, starts, t1=t1, cost=ISE, wrt=wrt, mode="reverse", per_start=True, **options
    )
    return np.column_stack([value, *(slope.reshape(-1) for slope in grads.values())])


def exact_lag_slopes(pole, gain, starts):
    cost = starts**2 / (2 * (pole + gain))
    return np.column_stack([cost, -cost / (pole + gain), -cost / (pole + gain), 2 * cost / starts])


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.floats(0.2, 5),
    st.floats(0.1, 50),
    st.integers(1, 70),
    st.sampled_from([1e-6, 1, 1e6]),
    st.sampled_from([1e-6, 1, 1e6]),
)
def test_closed_form_in_any_units_and_for_any_number_of_starts(pole, gain, count, size, pace):
    given = pole * pace, gain * pace, size * np.geomspace(0.01, 10, count)
    np.testing.assert_allclose(lag_slopes(*given, 100 / pace), exact_lag_slopes(*given), rtol=1e-4)


def test_a_run_too_long_for_the_tape_gives_the_same_numbers(monkeypatch, no_diffrax):
    starts = np.linspace(1, 2, 7)
    whole = lag_slopes(1, 40, starts, 300)
    monkeypatch.setattr(_reversal, "TAPE_BYTES", 5000)
    np.testing.assert_array_equal(lag_slopes(1, 40, starts, 300), whole)


def test_a_run_at_rest_has_steps_short_enough_for_its_derivative(no_diffrax):
    class Pushed(ac.Plant):
        push: float = 0.0
        state_names, input_names = ("x",), ()

        def dynamics(self, t, x, u):
            return self.push - 300 * x

    cost = ac.metrics.integral("x") + ac.metrics.final("x")
    loop = ac.ClosedLoop(Pushed())
    _, grads = ac.gradient(loop, [0], t1=10, cost=cost, wrt=["plant", "x"], mode="reverse")
    np.testing.assert_allclose(flat(grads), [(11 - 1 / 300) / 300, 1 / 300], rtol=1e-5)


class Neural(ac.Controller):
    network: eqx.nn.MLP

    def law(self, t, x, state, r):
        return self.network(x)


def neural(width, depth):
    network = eqx.nn.MLP(2, 1, width, depth, jnp.tanh, key=jax.random.key(0))
    return ac.ClosedLoop(SecondOrder(), Neural(network))


def test_a_network_runs_in_lanes_and_matches_a_central_difference(no_diffrax):
    loop, starts = neural(20, 2), np.random.default_rng(0).uniform(-1, 1, (30, 2))
    _, grads = ac.gradient(loop, starts, t1=5, cost=ISE, wrt="controller")
    way = {path: np.random.default_rng(1).normal(size=g.shape) for path, g in grads.items()}

    def cost(step):
        moved = {path: ac.loop.parameter(loop, path) + step * way[path] for path in way}
        return ac.gradient(loop.with_parameters(moved), starts, t1=5, cost=ISE, wrt="controller")[0]

    assert flat(grads) @ flat(way) == pytest.approx((cost(1e-4) - cost(-1e-4)) / 2e-4, rel=1e-5)


@pytest.mark.thorough
def test_a_large_network_in_xla_matches_diffrax():
    loop, starts = neural(48, 2), np.random.default_rng(0).uniform(-1, 1, (40, 2))
    lanes, reference = (
        flat(ac.gradient(loop, starts, t1=5, cost=ISE, wrt="controller", per_start=True, **each)[1])
        for each in ({}, {"engine": "diffrax", "rtol": 1e-9})
    )
    np.testing.assert_allclose(lanes, reference, rtol=1e-5, atol=1e-7 * abs(reference).max())


STEP = ac.waveforms.Step(1, time=2)
SAMPLED = ac.Hardware(sample_time=0.1, lag=0.05)
PEAKS = ac.metrics.peak("speed") + ac.metrics.total_variation("u") + ac.metrics.rms().between(2, 7)
CASES = {
    "a step on a sample": (
        ac.ClosedLoop(SecondOrder(), FEEDBACK, disturbance=STEP, hardware=SAMPLED),
        ISE,
        ["disturbance.time", "hardware.sample_time", "hardware.lag", "controller.gain[0]"],
    ),
    "peaks and a window": (
        ac.ClosedLoop(SecondOrder(), FEEDBACK, disturbance=STEP),
        PEAKS,
        ["plant.damping", "controller.gain", "speed"],
    ),
    "noise": (
        ac.ClosedLoop(SecondOrder(), FEEDBACK, disturbance=ac.waveforms.Noise(0.5, 1.0, seed=0)),
        ISE,
        ["disturbance.deviation", "plant.damping"],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thorough
def test_it_matches_forward_mode(name, no_diffrax):
    loop, cost, wrt = CASES[name]
    starts = ac.Grid({"plant.frequency": [1, 3]}, position=[-0.4, 0.1, 1])
    options = {"t1": 8, "cost": cost, "wrt": wrt, "per_start": True, "rtol": 1e-10}
    forward, reverse = (
        flat(ac.gradient(loop, starts, mode=mode, **options)[1]) for mode in ("forward", "reverse")
    )
    np.testing.assert_allclose(reverse, forward, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("options", [{"engine": "xla"}, {"precision": "float32", "rtol": 1e-5}])
@pytest.mark.thorough
def test_other_backends_and_precisions(options, monkeypatch, no_diffrax):
    monkeypatch.setattr(_reversal, "TAPE_BYTES", 20_000)
    starts = np.linspace(1, 2, 37)
    found = lag_slopes(1, 9, starts, 30, **options)
    np.testing.assert_allclose(found, exact_lag_slopes(1, 9, starts), rtol=1e-3)


@pytest.mark.thorough
def test_tuning_with_limits_and_guesses_takes_the_same_steps_in_either_mode(no_diffrax):
    loop, starts = ac.ClosedLoop(SecondOrder(), FEEDBACK), [[1, 0], [0.2, -1], [-0.5, 0.5]]
    options = {"limits": {"effort": (ac.metrics.ise("u"), 0.2)}, "guesses": 3, "iterations": 4}
    forward, reverse = (
        ac.tune(loop, starts, t1=8, cost=ISE, wrt="controller.gain", mode=mode, **options)
        for mode in ("forward", "reverse")
    )
    np.testing.assert_allclose(flat(reverse.parameters), flat(forward.parameters), rtol=1e-3)


@pytest.mark.thorough
def test_a_tangent_of_nan_is_no_lost_run():
    class Fills(ac.Plant):
        inflow: float = 2.0
        state_names, input_names = ("level", "drained"), ()

        def dynamics(self, t, x, u):
            return jnp.array([self.inflow, jnp.sqrt(x[0])])

    loop, cost = ac.ClosedLoop(Fills()), ac.metrics.final("drained")
    _, grads = ac.gradient(loop, [0, 0], t1=1, cost=cost, wrt="plant", mode="reverse")
    assert grads["plant.inflow"] == pytest.approx(1 / (3 * 2**0.5), rel=1e-4)


@pytest.mark.parametrize(
    ("change", "cost", "obstacle"),
    [
        ({"hardware.delay": 0.1}, ISE, "a dead time"),
        ({}, ac.metrics.settling_time("position"), "a step metric"),
    ],
)
def test_insisting_on_lanes_names_what_they_cannot_take(change, cost, obstacle):
    loop = ac.ClosedLoop(SecondOrder(), FEEDBACK).with_parameters(change)
    with pytest.raises(ac.InputError, match=obstacle):
        ac.gradient(loop, [1, 0], t1=1, cost=cost, wrt="plant", mode="reverse", engine="native")


@pytest.mark.thorough
def test_a_model_that_the_compiler_refuses_goes_through_diffrax():
    @jax.custom_jvp
    def outside(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    outside.defjvps(lambda tangent, _, x: jnp.cos(x) * tangent)

    class Calls(ac.Plant):
        pole: float = 1.0
        state_names, input_names = ("x",), ()

        def dynamics(self, t, x, u):
            return -self.pole * outside(x)

    loop, cost = ac.ClosedLoop(Calls()), ac.metrics.final("x")
    value, grads = ac.gradient(loop, [1], t1=1, cost=cost, wrt="plant", mode="reverse")
    assert grads["plant.pole"] == pytest.approx(-np.sin(value), rel=1e-5)


@pytest.mark.thorough
def test_a_start_of_many_states(no_diffrax):
    class Many(ac.Plant):
        poles: jax.Array
        state_names, input_names = tuple(f"x{k}" for k in range(600)), ()

        def dynamics(self, t, x, u):
            return -self.poles * x

    poles, start = np.linspace(1, 5, 600), np.cos(np.arange(600)) + 2
    loop = ac.ClosedLoop(Many(jnp.asarray(poles)))
    _, grads = ac.gradient(loop, start, t1=20, cost=ISE, wrt="plant")
    np.testing.assert_allclose(grads["plant.poles"], -(start**2) / (2 * poles**2), rtol=1e-5)
