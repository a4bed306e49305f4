"""Derivatives with respect to the times of events that coincide."""

import jax
import numpy as np
import pytest
from models import Lag, SecondOrder

import adaptivectl as ac
from adaptivectl.loop.waveforms import Pulse, Step

ISE, FEEDBACK = ac.metrics.ise(), ac.controllers.StateFeedback([[2, 0.5]])
SAMPLED = ac.Hardware(sample_time=0.25, delay=0.5)
TWO_JUMPS = ac.ClosedLoop(SecondOrder(), FEEDBACK, Step(0.5, time=2), disturbance=Step(1, time=2))
BOTH_TIMES = ["reference.time", "disturbance.time"]
TIES = {
    "two waveforms": (TWO_JUMPS, ISE, BOTH_TIMES),
    "a window's edge": (TWO_JUMPS, ISE.between(2, 4), BOTH_TIMES),
    "a peak on the tie": (
        ac.ClosedLoop(Lag(), disturbance=Pulse(4, 1, 1) + Step(-1, time=2)),
        ac.metrics.peak("x").between(1.5),
        ["disturbance.terms[0].duration", "disturbance.terms[0].time", "disturbance.terms[1].time"],
    ),
    "the start": (
        ac.ClosedLoop(SecondOrder(), FEEDBACK, disturbance=Step(1)),
        ISE,
        ["disturbance.time"],
    ),
    "jump, sample and arrival": (
        ac.ClosedLoop(SecondOrder(), FEEDBACK, disturbance=Step(1, time=2), hardware=SAMPLED),
        ISE + ac.metrics.ise("u"),
        ["disturbance.time", "hardware.delay"],
    ),
}


def start_of(loop):
    return np.eye(len(loop.plant.state_names))[0]


def slope_just_after(loop, cost, path):
    value, step = float(loop.parameters[path]), 1e-6
    options = {"metrics": {"cost": cost}, "rtol": 1e-12, "atol": 1e-14}
    over = {path: [value + step, value + 2 * step]}
    table = ac.sweep(loop, start_of(loop), t1=5.1, over=over, **options)
    return np.diff(table["cost"].values.ravel()).item() / step


@pytest.mark.parametrize("name", TIES)
@pytest.mark.thorough
def test_each_time_gets_its_own_derivative(name):
    loop, cost, paths = TIES[name]
    for path in paths:
        _, grads = ac.gradient(loop, start_of(loop), t1=5.1, cost=cost, wrt=path)
        assert grads[path] == pytest.approx(slope_just_after(loop, cost, path), rel=1e-4, abs=1e-6)


@pytest.mark.thorough
def test_jax_grad_unties_them_too():
    def cost(times):
        loop = TWO_JUMPS.with_parameters(dict(zip(BOTH_TIMES, times, strict=True)))
        return ISE(ac.simulate(loop, [1, 0], t1=5.1))

    expected = [slope_just_after(TWO_JUMPS, ISE, path) for path in BOTH_TIMES]
    np.testing.assert_allclose(jax.jit(jax.grad(cost))(np.array([2.0, 2.0])), expected, rtol=1e-4)


@pytest.mark.thorough
def test_the_cost_and_other_derivatives_are_those_of_the_loop_as_given():
    # A step that is the least bit later would give this window another start.
    cost = ac.metrics.overshoot("error", final=-0.2).between(2)
    alone, both = (
        ac.gradient(TWO_JUMPS, [1, 0], t1=5.1, cost=cost, wrt=wrt)
        for wrt in ("reference.value", "reference")
    )
    assert both[0] == pytest.approx(alone[0], rel=1e-4)
    assert both[1]["reference.value"] == pytest.approx(alone[1]["reference.value"], rel=1e-3)
    assert alone[1]["reference.value"] != 0
