"""A default start that depends on a parameter follows it in every verb."""

import jax.numpy as jnp
import numpy as np
import pytest

import adaptivectl as ac


class Charged(ac.Plant):
    """A capacitor's charge leaks away, so its ISE is (capacity * volts)^2 / (2 leak)."""

    volts: float = 2.0
    capacity: float = 1.0
    leak: float = 1.0
    state_names, input_names = ("charge",), ()

    def default_start(self):
        return jnp.array([self.capacity * self.volts])

    def dynamics(self, t, x, u):
        return -self.leak * x

    def limits(self, t, x):
        return 10 * self.capacity - x


LOOP, COST = ac.ClosedLoop(Charged()), ac.metrics.ise("charge")


@pytest.mark.parametrize("capacity", [1.0, 1e6])
@pytest.mark.slow
def test_sweeps_streams_and_replay_follow_it(capacity, tmp_path):
    loop, volts = ac.ClosedLoop(Charged(capacity=capacity)), np.array([1.0, 3.0])
    options = {"t1": 30, "metrics": {"cost": COST}}
    for result in (
        ac.sweep(loop, ac.Grid({"plant.volts": volts}), **options),
        ac.sweep(loop, over={"plant.volts": volts}, **options),
        ac.stream(loop, None, tmp_path, over={"plant.volts": volts}, **options),
    ):
        np.testing.assert_allclose(result["cost"].squeeze(), (capacity * volts) ** 2 / 2, 1e-5)
    assert ac.replay(loop, result, worst="cost").x[0, 0] == 3 * capacity


def test_a_start_that_stays_put_is_still_a_coordinate():
    assert ac.sweep(LOOP, t1=1, over={"plant.leak": [1, 2]})["charge"].item() == 2


def test_the_margin_is_where_the_start_breaks_its_limit():
    found = ac.margin(LOOP, None, t1=30, parameter="plant.volts", between=(1, 20))
    assert found.value == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("starts", [None, ac.Points({"plant.capacity": [3]})])
def test_a_parameters_derivative_is_the_same_beside_the_starts_own(starts):
    capacity = 1 if starts is None else 3
    _, slopes = ac.gradient(LOOP, starts, t1=30, cost=COST, wrt=["plant.volts", "start"])
    assert slopes["plant.volts"] == pytest.approx(2 * capacity**2, rel=1e-4)
    assert slopes["start"] == pytest.approx([2 * capacity], rel=1e-4)


def test_tuning_moves_it():
    bounds = {"plant.volts": (0.5, 4)}
    tuned = ac.tune(LOOP, t1=30, cost=COST, wrt="plant.volts", bounds=bounds)
    assert tuned.parameters["plant.volts"] == pytest.approx(0.5, rel=0.01)
    np.testing.assert_allclose(tuned.table["cost"], [2, 0.125], rtol=0.02)
