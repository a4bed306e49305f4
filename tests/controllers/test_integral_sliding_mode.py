import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import adaptivectl as ac
from adaptivectl.controllers import CoefficientNetworks, IntegralSlidingMode, ReachingLaw
from adaptivectl.plants import DeltoidPath, OmniRobot


class Arm(ac.plants.FullyActuatedPlant):
    """One axis with two coefficients, unlike the robot."""

    gravity: float = 9.0
    friction: float = 1.0
    state_names = ("angle", "rate")
    input_names = ("torque",)

    def coefficients(self):
        return jnp.array([self.gravity, self.friction])

    def drift(self, q, v, a):
        return -a[0] * jnp.sin(q) - a[1] * v

    def input_matrix(self, q):
        return jnp.array([[2 + jnp.cos(q[0])]])


SWING = ac.waveforms.Sine(0.5, frequency=2, offset=0.8)


def test_with_a_true_model_the_error_obeys_the_designed_equation():
    loop = ac.ClosedLoop(Arm(), IntegralSlidingMode(Arm(), eta=0, kappa=4), SWING)
    found = ac.sweep(loop, t1=0.4, metrics={"e": ac.metrics.final()}, rtol=1e-10, atol=1e-12)
    # Of (z, e, s), with s' = -kappa s and s = 2 e' + 39 e + 144 z.
    matrix = np.array([[0, 1, 0], [-72, -19.5, 0.5], [0, 0, -4]])
    expected = expm(0.4 * matrix) @ [0, -0.8, 2 * -1 + 39 * -0.8]
    assert found["e"].item() == pytest.approx(expected[1], rel=1e-7)


@pytest.mark.slow
def test_the_networks_learn_a_plant_that_differs_from_the_model():
    def error(networks):
        law = IntegralSlidingMode(Arm(), networks)
        loop = ac.ClosedLoop(Arm(gravity=20, friction=4), law, SWING)
        return ac.sweep(loop, t1=10, metrics={"rms": ac.metrics.rms().between(5)})["rms"].item()

    assert error(CoefficientNetworks()) < error(None) / 5


def test_the_constant_rate_law_reaches_its_surface_on_time():
    law = ReachingLaw(Arm(), slope=5, eta=10)
    loop = ac.ClosedLoop(Arm(), law, SWING, hardware=ac.Hardware(sample_time=1e-4))
    found = ac.sweep(loop, t1=1, metrics={"time": ac.metrics.settling_time("s", band=0.1)})
    assert found["time"].item() == pytest.approx((1 + 5 * 0.8 - 0.1) / 10, abs=1e-3)


def test_a_switching_law_with_no_sample_time_slides_to_its_reference():
    found = ac.sweep(ac.ClosedLoop(Arm(), ReachingLaw(Arm()), SWING), t1=10)
    assert found["outcome"].item() == ac.Outcome.CONVERGED


def robot_loop(law):
    return ac.ClosedLoop(OmniRobot(), law, DeltoidPath())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ac.ClosedLoop(OmniRobot(), IntegralSlidingMode(OmniRobot())), "needs a reference"),
        (lambda: ac.ClosedLoop(OmniRobot(), ReachingLaw(OmniRobot())), "needs a reference"),
        (lambda: robot_loop(IntegralSlidingMode(Arm())), r"measures has shape \(6,\)"),
        (lambda: IntegralSlidingMode(ac.plants.IntegratorChain(2)), "Give a FullyActuatedPlant"),
        (lambda: IntegralSlidingMode(OmniRobot(), kappa=[1, 2]), "kappa has shape"),
        (lambda: IntegralSlidingMode(OmniRobot(), networks=True), "Give CoefficientNetworks"),
        (lambda: robot_loop(IntegralSlidingMode(OmniRobot(), None, 1.0)), "known_disturbance"),
        (
            lambda: robot_loop(IntegralSlidingMode(OmniRobot(), CoefficientNetworks(axes=[0, 3]))),
            "axes is",
        ),
        (lambda: ac.ClosedLoop(OmniRobot(disturbance=[1, 2])), "disturbance has shape"),
        (lambda: OmniRobot(mass=-1), "above zero"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ac.InputError, match=message):
        build()
