"""Random loops give the same answers with every state, the input and time in other units.

UNITS_SAMPLES=10 runs ten times as many.
"""

import os
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl import metrics

MORE = int(os.environ.get("UNITS_SAMPLES", "1"))
GAIN, RATE = "controller.gain", "controller.rate"


class Units(NamedTuple):
    """The number that stands for 1 of each state, of the controller's, of the input and of time."""

    x: np.ndarray = np.ones(2)
    z: float = 1.0
    u: float = 1.0
    t: float = 1.0

    @classmethod
    def random(cls, random):
        sizes = 10 ** random.uniform(-9, 9, 5)
        return cls(sizes[:2], *sizes[2:])


class Spring(ac.Plant):
    """Its units are parameters, so that it is compiled once for all of them."""

    stiffness: ac.Real
    damping: ac.Real
    cubic: ac.Real
    quadratic: ac.Real
    x_unit: ac.Real
    u_unit: ac.Real
    t_unit: ac.Real
    state_names = ("a", "b")
    input_names = ("u",)

    def dynamics(self, t, x, u):
        a, b = x / self.x_unit
        friction = (self.damping + self.quadratic * a**2) * b
        force = u[0] / self.u_unit - self.stiffness * a - self.cubic * a**3 - friction
        return jnp.array([b, force]) * self.x_unit / self.t_unit


class LinearSpring(Spring):
    def dynamics(self, t, x, u):
        a, b = x / self.x_unit
        force = u[0] / self.u_unit - self.stiffness * a - self.damping * b
        return jnp.array([b, force]) * self.x_unit / self.t_unit


class Integrating(ac.Controller):
    gain: ac.Real
    rate: ac.Real
    weight: ac.Real
    leak: ac.Real

    def initial_state(self, t, x, r):
        return 0.0

    def law(self, t, x, z, r):
        return ac.Action(-self.gain @ x - self.weight * z, self.rate * x[0] - self.leak * z)


def loop_in(units, plant, stiffness, damping, cubic=0.0, quadratic=0.0, **law):
    gain, rate, leak = law.get("gain", [0, 0]), law.get("rate", 0.1), law.get("leak", 0.0)
    return ac.ClosedLoop(
        plant(stiffness, damping, cubic, quadratic, units.x, units.u, units.t),
        Integrating(
            np.array(gain) * units.u / units.x,
            rate * units.z / units.x[0] / units.t,
            units.u / units.z,
            leak / units.t,
        ),
    )


def in_both_units(seed, answer):
    """`answer(units, random)` in units of 1 and in random ones, from the same random numbers."""
    other = Units.random(np.random.default_rng([1, seed]))
    return [answer(units, np.random.default_rng(seed)) for units in (Units(), other)]


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * MORE))


def either(seed):
    return Spring if seed % 2 else LinearSpring


@seeds(40)
@pytest.mark.thorough
def test_labels_and_step_metrics(seed):
    steps = {
        "overshoot": metrics.overshoot("a"),
        "rise": metrics.rise_time("a"),
        "settling": metrics.settling_time("a"),
    }

    def answer(units, random):
        terms = random.uniform([-0.5, -0.3, -0.5, -0.1], [2, 2, 0.5, 0.3])
        loop = loop_in(units, either(seed), *terms, rate=random.uniform(0, 0.6))
        starts = random.normal(size=(64, 2)) * 10 ** random.uniform(-3, 0.5, (64, 1))
        runs = ac.sweep(loop, starts * units.x, t1=60 * units.t, metrics=steps)
        times = [runs[name] / units.t for name in ("rise", "settling")]
        return runs["outcome"].values, np.array([runs["overshoot"], *times])

    (labels, values), (other_labels, other_values) = in_both_units(seed, answer)
    np.testing.assert_array_equal(other_labels, labels)
    np.testing.assert_allclose(other_values, values, rtol=1e-3, atol=1e-3)


@seeds(8)
@pytest.mark.slow
def test_margins_are_those_of_routh(seed):
    def answer(units, random):
        stiffness, damping = random.uniform(1, 2, 2)
        loop = loop_in(units, either(seed), stiffness, damping, cubic=0.1, rate=1.0)
        unit = units.z / units.x[0] / units.t
        search = {"parameter": RATE, "between": (0.5 * unit, 6 * unit)}
        found = ac.margin(loop, 0.1 * units.x, t1=100 * units.t, **search)
        return found.value / unit / (stiffness * damping)

    usual, other = in_both_units(seed, answer)
    assert other == pytest.approx(usual, rel=1e-6)
    assert usual == pytest.approx(1, rel=0.01)


@seeds(12)
@pytest.mark.slow
def test_attractors(seed):
    def answer(units, random):
        # Two wells, or a cycle.
        stiffness, damping = [(-1, 0.5), (1, -0.5)][seed % 2] * random.uniform(0.7, 1.4, 2)
        loop = loop_in(units, Spring, stiffness, damping, 1.0, 0.3, leak=1.0)
        found = ac.basins(loop, random.uniform(-2, 2, (64, 2)) * units.x, t1=150 * units.t)
        sizes = np.c_[found["maximum"] / units.x, found["period"] / units.t]
        return found["attractor"].values, found["kind"].values.tolist(), sizes

    usual, other = in_both_units(seed, answer)
    assert usual[1] == other[1] == [["equilibrium"] * 2, ["cycle"]][seed % 2]
    assert usual[0].min() == 0
    # Basins of equal shares may come in either order.
    np.testing.assert_allclose(other[2][other[0]], usual[2][usual[0]], atol=1e-3)


def quadratic_cost(units):
    return (metrics.ise("a") * units.x[0] ** -2 + metrics.ise("u") * units.u**-2) * (1 / units.t)


@seeds(16)
@pytest.mark.slow
def test_scaled_gradients(seed):
    def answer(units, random):
        terms, gain = random.uniform(0.5, 2, 4), random.uniform(0, 1, 2)
        loop = loop_in(units, either(seed), *terms, gain=gain)
        starts, cost = random.normal(size=(4, 2)) * units.x, quadratic_cost(units)
        value, slopes = ac.gradient(loop, starts, t1=40 * units.t, cost=cost, wrt=[GAIN, "start"])
        return np.r_[value, slopes[GAIN] * units.u / units.x, slopes["start"] * units.x]

    usual, other = in_both_units(seed, answer)
    np.testing.assert_allclose(other, usual, rtol=1e-4, atol=1e-6)


@seeds(6)
@pytest.mark.thorough
def test_tuned_designs(seed):
    def answer(units, random):
        # From gains of zero, on a plant that may need them to be stable.
        terms = random.uniform([0.5, -0.6, 0, 0], [2, 0.6, 0.5, 0])
        loop = loop_in(units, Spring, *terms, leak=1.0)
        starts = random.normal(size=(4, 2)) * units.x
        tuned = ac.tune(loop, starts, t1=40 * units.t, cost=quadratic_cost(units), wrt=GAIN)
        assert tuned.succeeded
        return np.r_[tuned.parameters[GAIN] * units.x / units.u, tuned.table["cost"].item(1)]

    usual, other = in_both_units(seed, answer)
    np.testing.assert_allclose(other, usual, rtol=1e-2, atol=1e-3)
