import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lag

import adaptivectl as ac
from adaptivectl.adaptation import Momentum, Projection


class LearnsOne(ac.Controller):
    """One weight, whose feature is 1 and whose wanted value is 1."""

    learning: Momentum

    def initial_state(self, t, x, r):
        return self.learning.initial_state((1,))

    def law(self, t, x, state, r):
        return ac.Action(0.0, self.learning.rates(state, 1 - state["weights"][0], jnp.ones(1)))

    def next_state(self, t, x, state, r, sample_time):
        return self.learning.step(state, 1 - state["weights"][0], jnp.ones(1), sample_time)


def highest_weight(learning, sample_time=None):
    loop = ac.ClosedLoop(Lag(), LearnsOne(learning), hardware=ac.Hardware(sample_time=sample_time))
    return ac.sweep(loop, t1=5, metrics={"top": ac.metrics.maximum("weights")})["top"].item()


@pytest.mark.parametrize("sample_time", [None, 0.01])
def test_the_heavy_ball_overshoots_as_a_second_order_system(sample_time):
    damping = 1 / (2 * np.sqrt(4 * 0.5))
    expected = 1 + np.exp(-np.pi * damping / np.sqrt(1 - damping**2))
    assert highest_weight(Momentum(4, 0.5), sample_time) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sample_time", [None, 0.1])
def test_momentum_cannot_carry_a_weight_past_a_projection(sample_time):
    learning = Momentum(4, 0.5, [Projection(lower=-1, upper=0.8)])
    assert highest_weight(learning, sample_time) == pytest.approx(0.8, abs=1e-5)


@settings(max_examples=20)
@given(st.floats(1e-4, 0.1), st.integers(0, 1000))
def test_the_sampled_rule_is_back_propagation_with_momentum(period, seed):
    generator, learning = np.random.default_rng(seed), Momentum(3, 0.01)
    delta = (0.02 - period) / (0.02 + period)
    state, weights, increment = learning.initial_state((2, 3)), 0, 0
    for _ in range(3):
        error, features = generator.normal(size=2), generator.normal(size=3)
        state = learning.step(state, error, features, period)
        increment = 3 * (1 - delta) * period * np.outer(error, features) + delta * increment
        weights = weights + increment
    np.testing.assert_allclose(state["weights"], weights, atol=1e-14)
