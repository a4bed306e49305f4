"""A declared angle is steered the short way round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl import controllers as c
from adaptivectl.loop import Dynamics


class Boat(ac.Plant):
    state_names = ("heading", "rate")
    input_names = ("turn",)
    angles = ("heading",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], u[0] - x[1]])


class Compass(Boat):
    def outputs(self, t, x):
        return jnp.array([jnp.arctan2(jnp.sin(x[0]), jnp.cos(x[0])), x[1]])


class Beam(ac.plants.BallAndBeam):
    angles = ("phi",)


class Aircraft(ac.plants.MorphingAircraft):
    angles = ac.plants.MorphingAircraft.state_names[:3]


MODEL = {"model_a": [[0, 1], [-4, -4]], "model_b": [0, 4]}
LAWS = [
    c.PID(1, 0.1, 1, derivative_on="error"),
    c.StateFeedback([1, 1]),
    c.LQR(Boat()),
    c.Linear(-1, 1, 1, 1),
    c.NestedSaturation([0.5]),
    c.SingleNeuron([1, 1], 1),
    c.SlidingMode(Boat(), [1, 1], 1, 0.1),
    c.DirectMRAC(**MODEL, feedforward=1),
    c.IndirectMRAC(**MODEL),
]
LOOPS = [
    *((Boat(), law, [3.0], 0) for law in LAWS),
    (ac.plants.OmniRobot(), c.omni_robot_law("fixed"), [0, 0, 3.0], 2),
    (ac.plants.OmniRobot(), c.omni_robot_law("exponential"), [0, 0, 3.0], 2),
    (Aircraft(), c.morphing_aircraft_law("FROZEN"), [0.1, 0, 0.1], 2),
]


@jax.jit
def first_rates(loop, x):
    dynamics = Dynamics(loop, x)
    return dynamics.field(jnp.zeros(()), *dynamics.initial())


@pytest.mark.parametrize(("plant", "law", "wanted", "k"), LOOPS, ids=lambda v: type(v).__name__)
def test_a_turn_of_the_reference_changes_nothing(plant, law, wanted, k):
    x = np.array(plant.default_start()) + 0.1
    turned = np.add(wanted, 2 * np.pi * np.eye(len(wanted))[k])
    rates = (first_rates(ac.ClosedLoop(plant, law, reference=r), x) for r in (wanted, turned))
    for ours, theirs in zip(*map(jax.tree.leaves, rates), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)


def test_the_two_stage_law_wraps_its_angle():
    loop = ac.ClosedLoop(Beam(), c.TwoStageNeural(), reference=0.5)
    level, turned = (first_rates(loop, np.array([0.2, phi, 0, 0])).x for phi in (0, 2 * np.pi))
    np.testing.assert_allclose(level, turned, atol=1e-9)


@pytest.mark.parametrize("sample_time", [None, 0.01])
def test_a_heading_turns_the_short_way_past_the_end_of_its_sensor(sample_time):
    hardware = ac.Hardware(sample_time=sample_time)
    loop = ac.ClosedLoop(Compass(), c.PID(1, kd=2), reference=3.0, hardware=hardware)
    wanted = {"travel": ac.metrics.iae("rate"), "push": ac.metrics.peak("turn")}
    table = ac.sweep(loop, [-3, 0], t1=40, metrics=wanted)
    assert [table[name].item() for name in wanted] == pytest.approx([2 * np.pi - 6] * 2, rel=1e-3)


def test_your_own_law_sees_its_reference_as_given():
    class Own(ac.Controller):
        def law(self, t, x, state, r):
            return r.value + c.wrapped(r(t) - x[:1], r)

    loop = ac.ClosedLoop(Boat(), Own(), reference=ac.waveforms.Step(3.0))
    assert first_rates(loop, np.array([-3.0, 0])).x[1] == pytest.approx(9 - 2 * np.pi)
