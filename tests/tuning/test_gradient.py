import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import central_differences
from models import Lag, SecondOrder

import adaptivectl as ac

COST = ac.metrics.itse("u") + 0.01 * ac.metrics.itse("x")
GAINS = ["controller.c", "controller.eta"]
VALUES = np.array([40, 5, 1, 1, 50.0])
STARTS = np.random.default_rng(0).uniform(-0.5, 0.5, (256, 4)) * [1, 0.2, 0.4, 0.2]
ISE = ac.metrics.ise("x")


@pytest.fixture(scope="module")
def cart():
    neuron = ac.controllers.SingleNeuron(c=VALUES[:4], eta=VALUES[4])
    return ac.ClosedLoop(ac.plants.CartPendulum(), neuron)


def by_logarithm(loop, starts, **options):
    value, grads = ac.gradient(loop, starts, t1=30, cost=COST, wrt=GAINS, **options)
    return value, np.concatenate([grads[GAINS[0]], grads[GAINS[1]][..., None]], -1) * VALUES


@pytest.fixture(scope="module")
def reference(cart):
    return by_logarithm(cart, STARTS, per_start=True, rtol=1e-11, atol=1e-13)[1]


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.thorough
def test_cart_pendulum_matches_the_published_gradients(cart, reference, mode):
    _, single = by_logarithm(cart, [0.5, 0, 0.2, 0], mode=mode)
    np.testing.assert_allclose(
        single, [0.898736, 0.553823, -0.311517, -1.130374, -0.000923], 0, 1e-6
    )
    value, mean = by_logarithm(cart, STARTS, mode=mode)
    assert value == pytest.approx(0.214727, abs=1e-6)
    np.testing.assert_allclose(mean, [0.223477, 0.246364, -0.141514, -0.268035, -0.000547], 0, 1e-6)
    _, each = by_logarithm(cart, STARTS, mode=mode, per_start=True)
    np.testing.assert_allclose(each, reference, rtol=1e-4)


@pytest.mark.thorough
def test_jax_grad_of_simulate_is_right_from_every_start(cart, reference):
    def cost(logarithms, start):
        gains = jnp.exp(logarithms)
        loop = cart.with_parameters({"controller.c": gains[:4], "controller.eta": gains[4]})
        return COST(ac.simulate(loop, start, t1=30, ts=[30.0]))

    slope = jax.jit(jax.grad(cost))
    each = [slope(np.log(VALUES), start) for start in STARTS]
    np.testing.assert_allclose(each, reference, rtol=1e-4)


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.floats(0.2, 5), st.floats(0, 50), st.floats(0.01, 10))
def test_gain_plant_and_start_match_the_closed_form(pole, gain, start):
    loop = ac.ClosedLoop(Lag(pole), ac.controllers.StateFeedback([[gain]]))
    wrt = ["controller", "plant.pole", "start"]
    value, grads = ac.gradient(loop, [start], t1=100, cost=ISE, wrt=wrt)
    cost = start**2 / (2 * (pole + gain))
    found = [value, grads["controller.gain"][0, 0], grads["plant.pole"], grads["start"][0]]
    expected = [cost, -cost / (pole + gain), -cost / (pole + gain), 2 * cost / start]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-8)


def test_controller_state_that_depends_on_the_start_and_the_gains():
    class Remembers(ac.Controller):
        share: float = 0.5

        def initial_state(self, t, x, r):
            return self.share * x

        def law(self, t, x, state, r):
            return ac.Action(state, 0 * state)

    # x settles on share * x(0) / pole, and the start is left to its default of zero in one call.
    loop, final = ac.ClosedLoop(Lag(2), Remembers()), ac.metrics.final("x")
    starts = ac.Grid({"plant.pole": [1, 4]}, x=[1, 2, 3])
    wrt = ["x", "controller.share", "plant.pole"]
    value, grads = ac.gradient(loop, starts, t1=40, cost=final, wrt=wrt, per_start=True)
    x, pole = np.meshgrid([1, 2, 3], [1, 4], indexing="ij")
    expected = [0.5 * x / pole, 0.5 / pole, x / pole, -0.5 * x / pole**2]
    np.testing.assert_allclose([value, *grads.values()], expected, rtol=1e-5)
    _, grads = ac.gradient(loop, ac.Points({"plant.pole": 4}), t1=40, cost=final, wrt="x")
    assert grads["x"] == pytest.approx(0.125, rel=1e-5)


@pytest.mark.thorough
def test_peaks_and_times_match_finite_differences():
    loop, metrics = ac.ClosedLoop(SecondOrder()), ac.metrics
    cost = metrics.overshoot("position") + metrics.settling_time("position")
    cost += metrics.peak("speed") + metrics.iae("position").between(2, 7)
    _, grads = ac.gradient(loop, [1, 0], t1=30, cost=cost, wrt="plant")
    for path in ("plant.frequency", "plant.damping"):
        expected = central_differences(loop, [1, 0], 30, cost, path)
        np.testing.assert_allclose(grads[path], expected, rtol=2e-3)


@pytest.mark.thorough
def test_a_disturbance_that_falls_on_a_sample_and_the_wear_of_a_saturating_input():
    feedback, step = ac.controllers.StateFeedback([[2, 0]], limit=0.7), ac.waveforms.Step(1, time=2)
    loop = ac.ClosedLoop(SecondOrder(), feedback, disturbance=step)
    sampled = loop.with_parameters({"hardware.sample_time": 0.1})
    for each, cost in ((sampled, ISE), (loop, ac.metrics.total_variation("u"))):
        _, grads = ac.gradient(each, [1, 0], t1=8, cost=cost, wrt="disturbance.time")
        expected = central_differences(each, [1, 0], 8, cost, "disturbance.time")
        assert grads["disturbance.time"] == pytest.approx(expected, rel=1e-3)


class Runaway(ac.Plant):
    pole: float = 1.0
    state_names = ("x",)
    input_names = ()

    def dynamics(self, t, x, u):
        return -self.pole * x + x**3 + 0 * jnp.sqrt(x + 5)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.thorough
def test_a_lost_start_leaves_the_others_unchanged(mode):
    def run(starts, **options):
        loop = ac.ClosedLoop(Runaway())
        return ac.gradient(loop, starts, t1=10, cost=ISE, wrt="plant.pole", mode=mode, **options)

    _, alone = run([0.3, 0.8], per_start=True)
    values, mixed = run([0.3, 2, -6, 0.8], per_start=True)
    np.testing.assert_array_equal(mixed["plant.pole"][[0, 3]], alone["plant.pole"])
    assert np.isnan([values[1:3], mixed["plant.pole"][1:3]]).all()
    with pytest.warns(RuntimeWarning, match="2 of 4 starts.*escape"):
        value, mean = run([0.3, 2, -6, 0.8])
    assert (value, mean["plant.pole"]) == (np.inf, alone["plant.pole"].mean())


@pytest.mark.thorough
def test_a_network_goes_through_reverse_mode_and_agrees_with_forward():
    class Neural(ac.Controller):
        network: eqx.nn.MLP

        def law(self, t, x, state, r):
            return self.network(x)

    network = eqx.nn.MLP(1, 1, 12, 1, jnp.tanh, key=jax.random.key(0))
    loop, bias = ac.ClosedLoop(Lag(), Neural(network)), "controller.network.layers[0].bias"
    _, grads = ac.gradient(loop, [1], t1=5, cost=ISE, wrt="controller.network")
    _, forward = ac.gradient(loop, [1], t1=5, cost=ISE, wrt=f"{bias}[3]")
    assert sum(slope.size for slope in grads.values()) == 37
    assert grads[bias][3] == pytest.approx(forward[f"{bias}[3]"], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wrt": "controller.etta"}, "Did you mean 'controller.eta'"),
        ({"wrt": "plant.order"}, "an integer"),
        ({"wrt": []}, "Give paths"),
        ({"wrt": "hardware.lag"}, "not set"),
        ({"wrt": ["controller.c", "controller.c[1]"]}, "overlap"),
        ({"wrt": "w1"}, "starts does not"),
        ({"cost": lambda run: 0}, "ac.metrics.integral"),
        ({"cost": ac.metrics.final("x")}, r"shape \(3,\).*one number"),
        ({"mode": "backward"}, "Unknown mode"),
        ({"mode": "forward", "engine": "diffrax"}, "cannot run"),
    ],
)
def test_bad_input(chain, change, message):
    with pytest.raises(ac.InputError, match=message):
        ac.gradient(chain, **({"t1": 1, "cost": ISE, "wrt": "controller.eta"} | change))
