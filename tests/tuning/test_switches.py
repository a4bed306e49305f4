"""A gradient through a kink or across a switch is right, and one that cannot be is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import central_differences
from models import Lag, SecondOrder, unforced

import adaptivectl as ac

COST = ac.metrics.ise("x")
REFUSED = "gradient is refused.*switch"


def driven(law, hardware=None):
    """An oscillator under u = law(gain, t, x)."""

    class Law(ac.Controller):
        gain: float = 0.8

        def law(self, t, x, state, r):
            return law(self.gain, t, x)

    return ac.ClosedLoop(SecondOrder(), Law(), hardware=hardware)


def slope(loop, wrt="controller.gain", **options):
    return ac.gradient(loop, [1, 0], t1=8, cost=COST, wrt=wrt, **options)[1][wrt]


JUMPS = {
    "sign": lambda k, t, x: 0.1 * k * jnp.sign(x[0]),
    "floor": lambda k, t, x: 0.02 * jnp.floor(k * x[0] / 0.21),
    "small step on a slope": lambda k, t, x: -k * x[1] + jnp.where(x[0] > 0.5, 1e-4, 0),
    "time set by the parameter": lambda k, t, x: jnp.where(t > k, 1.0, 0),
    "branch": lambda k, t, x: jax.lax.cond(x[0] > 0.5, lambda: -k, lambda: 0 * k),
}
KINKS = {
    "dead zone": lambda k, t, x: -k * jnp.where(abs(x[1]) > 0.1, x[1] - 0.1 * jnp.sign(x[1]), 0),
    "signed root": lambda k, t, x: 0.1 * k * jnp.sign(x[0]) * jnp.abs(x[0]) ** 0.9,
    "switch never reached": lambda k, t, x: jnp.where(x[0] > 2, 1, -k * x[1]),
    "switch in time": lambda k, t, x: jnp.where(t > 2, k, 0) + jnp.where(x[0] > 0, x[0], 0) / 2,
}


@pytest.mark.parametrize("name", JUMPS)
@pytest.mark.slow
def test_a_jump_is_right(name):
    loop = driven(JUMPS[name])
    expected = central_differences(loop, [1, 0], 8, COST, "controller.gain")
    np.testing.assert_allclose(slope(loop), expected, rtol=2e-4)


SIGNS = {
    "over its size": lambda v: v / abs(v),
    "under its size": lambda v: abs(v) / v,
    "over a root": lambda v: v / jnp.sqrt(v * v),
    "times a power": lambda v: v * jnp.maximum(v, -v) ** -1,
}


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "forward") for name in SIGNS), ("over its size", "reverse")]
)
@pytest.mark.thorough
def test_a_sign_written_as_a_ratio_is_right_in_any_units(name, mode):
    # The state meets zero at a third of its first distance, and then moves at a third the speed.
    units = np.array([1e-7, 1, 1e7])
    loop = unforced(lambda t, x: [x[1] * (2 - SIGNS[name](x[0])), 0 * x[1]], 2)
    options = {"cost": ac.metrics.final("x1"), "wrt": "x1", "mode": mode, "per_start": True}
    ends, slopes = ac.gradient(loop, np.c_[-units, units], t1=2, **options)
    np.testing.assert_allclose(ends / units, 5 / 3, rtol=1e-5)
    np.testing.assert_allclose(slopes["x1"], 1 / 3, rtol=1e-5)


@pytest.mark.slow
def test_dry_friction_takes_the_same_from_each_swing():
    class Block(ac.Plant):
        friction: float = 0.12
        state_names, input_names = ("x", "v"), ()

        def dynamics(self, t, x, u):
            return jnp.array([x[1], -x[0] - self.friction * jnp.sign(x[1])])

    # In its third swing, x = friction + (1 - 5 friction) cos t.
    options = {"t1": 8, "cost": ac.metrics.final("x"), "wrt": ["plant.friction", "x"]}
    _, slopes = ac.gradient(ac.ClosedLoop(Block()), [1, -1e-9], **options)
    expected = [1 - 5 * np.cos(8), np.cos(8)]
    np.testing.assert_allclose(list(slopes.values()), expected, rtol=1e-4)


@pytest.mark.slow
def test_two_switches_at_once_and_a_peak_on_a_switch_are_right():
    loop = unforced(lambda t, x: [2 - jnp.sign(x[0]), 2 - jnp.sign(x[1]), -jnp.sign(x[0])], 3)
    options = {"t1": 2, "wrt": "start"}
    _, together = ac.gradient(loop, [-1, -1, 0], cost=ac.metrics.final("x2"), **options)
    np.testing.assert_allclose(together["start"], [0, 1 / 3, 0], atol=1e-6)
    # x3 rises until x1 is zero, which takes a third of its distance.
    _, highest = ac.gradient(loop, [-1, -2, 0], cost=ac.metrics.maximum("x3"), **options)
    np.testing.assert_allclose(highest["start"], [-1 / 3, 0, 1], atol=1e-6)


@pytest.mark.thorough
def test_two_stairs_at_once_are_refused():
    loop = unforced(lambda t, x: [2 - jnp.floor(x[0]), 2 - jnp.floor(x[1])], 2)
    with pytest.raises(ac.InputError, match=REFUSED):
        ac.gradient(loop, [-0.5, -0.5], cost=ac.metrics.final("x2"), t1=0.4, wrt="start")


@pytest.mark.parametrize("name", KINKS)
@pytest.mark.thorough
def test_a_kink_is_right(name):
    loop = driven(KINKS[name])
    expected = central_differences(loop, [1, 0], 8, COST, "controller.gain", step=1e-3)
    np.testing.assert_allclose(slope(loop), expected, rtol=2e-4)


@pytest.mark.parametrize("resolution", [0.1, 1e-6, 1e-12])
@pytest.mark.thorough
def test_a_quantiser_is_refused_however_fine(resolution):
    hardware = ac.Hardware(sample_time=0.05, delay=0.07, quantisation=resolution)
    loop = ac.ClosedLoop(SecondOrder(), ac.controllers.StateFeedback([[1, 1]]), hardware=hardware)
    with pytest.raises(ac.InputError, match=REFUSED):
        slope(loop, "plant.damping")


@pytest.mark.slow
def test_a_sampled_switch_on_the_controllers_own_state_is_refused():
    class Counter(ac.Controller):
        rate: float = 1.0

        def initial_state(self, t, x, r):
            return 0.0

        def law(self, t, x, state, r):
            return ac.Action(jnp.round(state), self.rate)

    loop = ac.ClosedLoop(SecondOrder(), Counter(), hardware=ac.Hardware(0.05, delay=0.02))
    with pytest.raises(ac.InputError, match=REFUSED):
        slope(loop, "controller.rate")


def test_a_cost_that_counts_time_past_a_threshold_is_right():
    cost = ac.metrics.integral(lambda now: jnp.where(now["x"] > 0.5, 1.0, 0))
    time, slopes = ac.gradient(ac.ClosedLoop(Lag()), [1], t1=2, cost=cost, wrt="plant.pole")
    np.testing.assert_allclose([time, slopes["plant.pole"]], [np.log(2), -np.log(2)], rtol=1e-5)


def test_a_continuous_where_in_a_cost_is_no_jump():
    excess = ac.metrics.integral(lambda now: jnp.where(now["x"] > 300, now["x"] - 300, 0))
    cost = excess + 0 * ac.metrics.peak("x")
    loop = ac.ClosedLoop(Lag(), disturbance=299.99)
    _, slopes = ac.gradient(
        loop, 300 + np.arange(1, 33) / 8, t1=20, cost=cost, wrt="x", per_start=True
    )
    np.testing.assert_allclose(slopes["x"], 1 - 0.01 / (0.01 + np.arange(1, 33) / 8), rtol=1e-4)


@pytest.mark.thorough
def test_known_jumps_and_sampled_kinks_are_right():
    hardware = ac.Hardware(0.1, delay=0.23, noise=0.01, dead_zone=0.05, saturation=0.5, lag=0.1)
    loop = ac.ClosedLoop(
        SecondOrder(),
        driven(KINKS["dead zone"]).controller,
        disturbance=ac.waveforms.Step(1, time=2.05),
        hardware=hardware,
    )
    paths = ["controller.gain", "hardware.delay", "hardware.saturation", "disturbance.time"]
    _, grads = ac.gradient(loop, [1, 0], t1=8, cost=COST, wrt=paths)
    for path in paths:
        expected = central_differences(loop, [1, 0], 8, COST, path)
        np.testing.assert_allclose(grads[path], expected, rtol=1e-4, err_msg=path)


@pytest.mark.thorough
def test_jax_grad_is_refused_only_for_the_runs_that_cross():
    # A jump inside a long loop is out of sight.
    loop = driven(
        lambda k, t, x: jax.lax.fori_loop(0, 400, lambda _, u: jnp.where(x[0] > 2, 1, u), -k * x[1])
    )

    @jax.jit
    @jax.grad
    def derivative(gain, start):
        run = ac.simulate(loop.with_parameters({"controller.gain": gain}), start, t1=8, ts=[2.0])
        return run.x[0, 0]

    expected = central_differences(loop, [1, 0], 2, ac.metrics.final("position"), "controller.gain")
    np.testing.assert_allclose(derivative(0.8, jnp.array([1.0, 0])), expected, rtol=1e-5)
    with pytest.raises((RuntimeError, ValueError), match=REFUSED):
        derivative(0.8, jnp.array([3.0, 0])).block_until_ready()
