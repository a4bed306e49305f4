import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adaptivectl as ac
from adaptivectl.adaptation import (
    ActorCritic,
    BoundEstimator,
    Channel,
    EffectivenessEstimator,
    GaussianNetwork,
    NetworkEstimator,
    Projection,
    SigmaModification,
)
from adaptivectl.controllers import DynamicSurface
from adaptivectl.plants import MorphingAircraft


class Cascade(ac.plants.NonAffinePlant):
    """It has an f1, and a g1 that varies with time and is not linear in x2, unlike the aircraft."""

    load: float = 0.0
    state_names = ("level", "flow")
    input_names = ("valve",)

    def f1(self, t, x1):
        return -0.5 * jnp.sin(x1)

    def g1(self, t, x1, x2):
        return (2 + jnp.sin(t)) * x2 + 0.2 * x2**3 + 0.1 * x1

    def f2(self, t, x1, x2):
        return x1 * x2

    def g2(self, t, x1, x2, u):
        return (2 + jnp.cos(x1 + t)) * u + 0.1 * u**3 - x2

    def uncertainty(self, t, x1, x2, u):
        return jnp.full(1, self.load), jnp.zeros(1)


FEATURES = GaussianNetwork.grid(-1, 2, 4)


def ending(law, load, *names, t1, hardware=None):
    loop = ac.ClosedLoop(Cascade(load), law, reference=1.0, hardware=hardware)
    wanted = {name: ac.metrics.final(name) for name in names}
    found = ac.sweep(loop, t1=t1, metrics=wanted, rtol=1e-9, atol=1e-11)
    return [found[name].values.squeeze() for name in names]


def test_with_a_true_model_the_last_surface_decays_at_its_designed_rate():
    law = DynamicSurface(Cascade(), power=1)
    (early,), (late,) = (ending(law, 0, "z3", t1=t1) for t1 in (0.1, 0.5))
    assert late / early == pytest.approx(np.exp(-(8 + 2.5) * 0.4), rel=1e-6)


def test_with_no_estimator_a_load_leaves_an_error():
    (error,) = ending(DynamicSurface(Cascade(), power=1), 0.6, "error", t1=30)
    assert error == pytest.approx(0.6 / 3, rel=0.03)


@pytest.mark.parametrize(
    "estimator",
    [
        NetworkEstimator(3, FEATURES),
        ActorCritic(FEATURES, 3, 0.1, error_gain=1, critic_modifications=[SigmaModification(1)]),
    ],
    ids=["network", "actor-critic"],
)
def test_an_estimator_learns_the_load(estimator):
    law = DynamicSurface(Cascade(), outer={"learner": estimator}, power=1)
    error, estimate = ending(law, 0.6, "error", "n1", t1=30)
    assert abs(error) < 2e-3
    assert estimate == pytest.approx(0.6, abs=5e-3)


@pytest.mark.thorough
def test_a_sampled_estimator_stays_inside_its_projection():
    bound = BoundEstimator(1000, modifications=[Projection(radius=0.2)])
    law = DynamicSurface(Cascade(), outer={"bound": bound}, power=1)
    (found,) = ending(law, 0.6, "outer_bound", t1=1, hardware=ac.Hardware(sample_time=1e-3))
    assert found == pytest.approx(0.2)


@pytest.mark.parametrize(
    "estimator",
    [BoundEstimator(3, 0.5), EffectivenessEstimator(3), NetworkEstimator(3, FEATURES)],
    ids=lambda estimator: type(estimator).__name__,
)
@settings(max_examples=10)
@given(seed=st.integers(0, 1000))
def test_learning_cancels_the_weight_error_in_the_lyapunov_function(estimator, seed):
    """V = |z|^2 / 2 + |W - ideal|^2 / (2 rate) is unchanged by z' = G (d - estimate)."""
    draw = np.random.default_rng(seed).standard_normal
    channel = Channel(*map(jnp.asarray, (draw(1), draw(2), draw((2, 2)), draw(2))))
    shape = jax.eval_shape(estimator.initial_state, channel).shape
    weights, ideal = jnp.asarray(draw(shape)), jnp.asarray(draw(shape))
    miss = estimator.estimate(channel, ideal) - estimator.estimate(channel, weights)
    learnt = np.sum((weights - ideal) * estimator.learn(channel, weights, jnp.zeros(1))) / 3
    assert channel.error @ channel.coupling @ miss + learnt == pytest.approx(0, abs=1e-12)


def aircraft_loop(law, reference=(0, 0, 0)):
    return ac.ClosedLoop(MorphingAircraft(), law, reference)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: aircraft_loop(DynamicSurface(MorphingAircraft()), None), "needs a reference"),
        (lambda: aircraft_loop(DynamicSurface(Cascade())), r"measures has shape \(6,\)"),
        (lambda: DynamicSurface(ac.plants.OmniRobot()), "Give a NonAffinePlant"),
        (lambda: DynamicSurface(Cascade(), [BoundEstimator(1)]), "estimators by name"),
        (lambda: DynamicSurface(Cascade(), gains=3), "gains has shape"),
        (lambda: NetworkEstimator(1, jnp.tanh), "subclass of Network"),
        (
            lambda: aircraft_loop(
                DynamicSurface(MorphingAircraft(), {"n": NetworkEstimator(1, FEATURES)})
            ),
            "input has shape",
        ),
        (lambda: MorphingAircraft(torque=1), "torque has shape"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ac.InputError, match=message):
        build()
