"""Tuning where the gradient is missing or no guide: across jumps, and from zero gains."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from models import Lag

import adaptivectl as ac
from adaptivectl.controllers import PID, StateFeedback
from adaptivectl.plants import StateSpace

GAIN = "controller.gain"


def quadratic(unit=1.0):
    return ac.metrics.ise("x") + unit**-2 * ac.metrics.ise("u")


def quantised(gain, unit=1.0):
    hardware = ac.Hardware(sample_time=0.1, quantisation=0.02)
    return ac.ClosedLoop(StateSpace(-1, 1 / unit), StateFeedback([[gain]]), hardware=hardware)


@pytest.mark.slow
def test_a_quantised_loop_is_tuned_as_well_as_a_fine_sweep():
    options = {"t1": 10, "starts": [0.5, 1, 2]}
    tuned = ac.tune(quantised(5.0), cost=quadratic(), wrt=GAIN, **options)
    over = {f"{GAIN}[0, 0]": np.linspace(0, 1, 500)}
    swept = ac.sweep(quantised(5.0), over=over, metrics={"cost": quadratic()}, **options)
    assert tuned.cost == pytest.approx(swept["cost"].mean("start").min().item(), rel=1e-4)
    assert tuned.history.attrs["mode"] == "derivative-free"
    assert "without derivatives" in tuned.message


@pytest.mark.thorough
def test_a_quantised_loop_is_tuned_from_zero_within_a_limit_in_any_units():
    for unit in (1e-6, 1e6):
        limits = {"peak": (ac.metrics.peak("u"), 0.25 * unit)}
        loop = quantised(0.0, unit)
        tuned = ac.tune(loop, [1], t1=10, cost=quadratic(unit), wrt=GAIN, limits=limits)
        assert 0.249 < tuned.parameters[GAIN].item() / unit <= 0.25


@pytest.mark.thorough
def test_a_quantiser_that_zero_gains_never_move_is_noticed_soon():
    hardware = ac.Hardware(sample_time=0.1, quantisation=0.01)
    loop = ac.ClosedLoop(Lag(), PID(0, 0), reference=1, hardware=hardware)
    tuned = ac.tune(loop, t1=10, cost=ac.metrics.iae(), wrt="controller", iterations=8)
    assert tuned.history.attrs["mode"] == "derivative-free"


@pytest.mark.thorough
def test_a_cost_whose_derivative_is_zero_everywhere_is_still_lowered():
    class Notched(StateFeedback):
        def law(self, t, x, state, r):
            return -jnp.round(4 * self.gain[0]) / 4 * x

    # The cost is (1 + k^2) / (2 (1 + k)), and of the quarters a half is best.
    tuned = ac.tune(ac.ClosedLoop(Lag(), Notched([[3.0]])), [1], t1=20, cost=quadratic(), wrt=GAIN)
    assert tuned.cost == pytest.approx(5 / 12, rel=1e-5)


@pytest.mark.thorough
def test_a_jump_that_only_the_tuned_loop_crosses_is_noticed():
    class Tripping(StateFeedback):
        def law(self, t, x, state, r):
            u = -self.gain[0] * x
            return jnp.where(abs(u) > 1, jnp.sign(u) * 0.5, u)

    loop = ac.ClosedLoop(Lag(), Tripping([[0.3]]), hardware=ac.Hardware(0.1))
    tuned = ac.tune(loop, [1], t1=5, cost=ac.metrics.ise("x"), wrt=GAIN, guesses=1)
    over, metrics = {f"{GAIN}[0, 0]": np.linspace(0, 3, 301)}, {"cost": ac.metrics.ise("x")}
    least = ac.sweep(loop, [1], t1=5, over=over, metrics=metrics)["cost"].min()
    assert tuned.cost <= least * 1.001


@pytest.mark.thorough
def test_an_unstable_loop_is_recovered_without_derivatives_within_bounds():
    loop, settings = ac.ClosedLoop(Lag(-1), StateFeedback([[-2.0]])), {"mode": "derivative-free"}
    tuned = ac.tune(
        loop, [1], t1=40, cost=quadratic(), wrt=GAIN, bounds={GAIN: (-3, 2)}, **settings
    )
    assert 1.99 < tuned.parameters[GAIN].item() <= 2
    assert tuned.succeeded


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(12))
def test_random_plants_reach_their_riccati_cost_from_zero_gains(seed):
    random, unit = np.random.default_rng(seed), [1, 1e-6, 1e6][seed % 3]
    a, b, starts = random.normal(size=(3, 3)), random.normal(size=(3, 1)), np.eye(3)[: 1 + seed % 2]
    p = scipy.linalg.solve_continuous_are(a, b, np.eye(3), np.eye(1))
    loop = ac.ClosedLoop(StateSpace(a, b / unit), StateFeedback(np.zeros((1, 3))))
    tuned = ac.tune(loop, starts, t1=30, cost=quadratic(unit), wrt=GAIN, held_out=starts)
    assert tuned.cost <= 1.001 * np.mean(np.diag(p)[: len(starts)])


@pytest.mark.thorough
@pytest.mark.parametrize("a", [[[0, 1], [0, 0]], [[0, 1], [1, -0.1]]], ids=["mass", "unstable"])
def test_a_pid_from_zero_gains_does_as_well_as_from_good_ones_in_any_units(a):
    def cost(unit, *gains):
        plant = StateSpace(a, [0, 1 / unit], [1, 0])
        loop = ac.ClosedLoop(plant, PID(*(unit * gain for gain in gains)), reference=1)
        metric = ac.metrics.ise("error") + 0.1 * unit**-2 * ac.metrics.ise("u")
        return ac.tune(loop, t1=20, cost=metric, wrt="controller").cost

    best = cost(1, 4, 1, 3)
    assert [cost(unit, 0, 0, 0) for unit in (1e-6, 1e6)] == pytest.approx([best] * 2, rel=1e-2)
