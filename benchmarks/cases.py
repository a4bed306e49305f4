"""The loops that the suite times: those that ship, and others written as a user would."""

from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

import adaptivectl as ac


class SpinningPendulum(ac.Plant):
    """Heavy in trigonometry: a driven pendulum on a spinning, shaking pivot."""

    spin: float = 1.2
    state_names = ("angle", "rate")
    input_names = ("torque",)

    def dynamics(self, t, x, u):
        gravity = (1 + 0.2 * jnp.cos(2 * t)) * jnp.sin(x[0])
        whirl = self.spin**2 * jnp.sin(x[0]) * jnp.cos(x[0])
        friction = 0.3 * jnp.arctan(2 * x[1])
        return jnp.array([x[1], u[0] * jnp.cos(0.5 * x[0]) + whirl - gravity - friction])


class SineCanceller(ac.Controller):
    rate: float = 2.0

    def initial_state(self, t, x, r):
        return jnp.zeros(3)

    def law(self, t, x, state, r):
        features, surface = jnp.sin(jnp.arange(1, 4) * x[0]), x[1] + x[0]
        return ac.Action(-2 * surface - state @ features, self.rate * surface * features)


class Duffing(ac.Plant):
    state_names = ("position", "speed")
    input_names = ("force",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], x[0] - x[0] ** 3 - 0.2 * x[1] + u[0]])


class RadialBasisLaw(ac.Controller):
    """Fifty Gaussian neurons, with leakage."""

    centres: ac.Real
    width: float = 0.8
    rate: float = 5.0

    def initial_state(self, t, x, r):
        return jnp.zeros(len(self.centres))

    def law(self, t, x, state, r):
        features = jnp.exp(-jnp.sum((x - self.centres) ** 2, axis=1) / (2 * self.width**2))
        surface = x[1] + 2 * x[0]
        rate = self.rate * (surface * features - 0.01 * state)
        return ac.Action(-3 * surface - state @ features, rate)


class TwoLinkArm(ac.Plant):
    inertia: ac.Real = (3.3, 1.0, 1.0)
    state_names = ("shoulder", "elbow", "shoulder_rate", "elbow_rate")
    input_names = ("shoulder_torque", "elbow_torque")

    def dynamics(self, t, x, u):
        (a, b, c), rates = self.inertia, x[2:]
        coupling = c + b * jnp.cos(x[1])
        mass = jnp.array([[a + 2 * b * jnp.cos(x[1]), coupling], [coupling, c]])
        spin = b * jnp.sin(x[1]) * jnp.array([-x[3] * (2 * x[2] + x[3]), x[2] ** 2])
        weight = 5 * jnp.cos(x[0] + x[1]) + jnp.array([10 * jnp.cos(x[0]), 0])
        return jnp.concatenate([rates, jnp.linalg.solve(mass, u - spin - weight)])


class GravityLearner(ac.Controller):
    rate: float = 4.0

    def initial_state(self, t, x, r):
        return jnp.zeros(2)

    def law(self, t, x, state, r):
        outer = jnp.cos(x[0] + x[1])
        regressor = jnp.array([[jnp.cos(x[0]), outer], [0, outer]])
        surface = x[2:] + 2 * x[:2]
        return ac.Action(regressor @ state - 10 * surface, -self.rate * regressor.T @ surface)


class TwoLayerLaw(ac.Controller):
    """Feedback, plus a fixed network with two hidden layers."""

    first: ac.Real
    second: ac.Real
    last: ac.Real

    def law(self, t, x, state, r):
        hidden = jnp.tanh(self.second @ jnp.tanh(self.first @ x))
        return ac.Action(self.last @ hidden - 3 * (x[1] + 2 * x[0]))


class TabulatedForce(Duffing):
    """A force read from a square table that covers both states from -3 to 3."""

    forces: ac.Real

    def dynamics(self, t, x, u):
        force = map_coordinates(self.forces, (x + 3) * ((len(self.forces) - 1) / 6), order=1)
        return jnp.array([x[1], u[0] - force])


@dataclass
class Case:
    """Starts are uniform within `spread` of the default. Gradients are with respect to `gain`."""

    loop: ac.ClosedLoop
    t1: float
    spread: list
    gain: str
    escape: float = 1e3

    def starts(self, count):
        centre = np.asarray(self.loop.plant.default_start())
        return centre + np.random.default_rng(0).uniform(-1, 1, (count, len(centre))) * self.spread


def chain(eta=10):
    neuron = ac.controllers.SingleNeuron(c=[1, 0.5, 0.5], eta=eta)
    return ac.ClosedLoop(ac.plants.IntegratorChain(order=3), neuron)


def cart():
    neuron = ac.controllers.SingleNeuron(c=[40, 5, 1, 1], eta=50)
    loop = ac.ClosedLoop(ac.plants.CartPendulum(), neuron)
    return Case(loop, 30, [0.25, 0.05, 0.1, 0.05], "controller.eta")


def ball_and_beam():
    loop = ac.ClosedLoop(ac.plants.BallAndBeam(), ac.controllers.TwoStageNeural(), reference=0.5)
    return Case(loop, 8, [0.005, 0.01, 0.005, 0.01], "reference.value")


def radial_basis(*counts):
    axes = (np.linspace(-2, 2, count) for count in counts)
    centres = np.reshape(np.meshgrid(*axes), (2, -1)).T
    law = RadialBasisLaw(centres, rate=250 / len(centres))
    return Case(ac.ClosedLoop(Duffing(), law), 20, [2, 2], "controller.rate")


def two_layers(width):
    normal = np.random.default_rng(0).normal
    law = TwoLayerLaw(*(normal(size=(b, a)) / a**0.5 for a, b in pairwise((2, width, width, 1))))
    return Case(ac.ClosedLoop(Duffing(), law), 20, [1, 1], "controller.last")


def tabulated(size):
    axis = np.linspace(-3, 3, size)
    plant = TabulatedForce(np.sin(axis)[:, None] + np.tanh(axis))
    loop = ac.ClosedLoop(plant, ac.controllers.StateFeedback([[2, 1]]))
    return Case(loop, 20, [1.5, 1.5], "controller.gain")


def logged(rows):
    times = np.linspace(0, 20, rows)
    log = ac.waveforms.Table(times, np.sin(times) + np.random.default_rng(0).normal(0, 0.1, rows))
    loop = ac.ClosedLoop(Duffing(), ac.controllers.StateFeedback([[3, 2]]), disturbance=log)
    return Case(loop, 20, [1, 1], "controller.gain")


CASES = {
    "chain": lambda: Case(chain(), 60, [1, 1, 0.3], "controller.eta", escape=50),
    "cart-pendulum": cart,
    "ball and beam": ball_and_beam,
    "robot": lambda: Case(ac.studies.omni_robot_loop("measured"), 2, [0.1] * 6, "plant.mismatch"),
    "aircraft": lambda: Case(
        ac.studies.morphing_aircraft_loop(), 2, [0.02] * 6, "reference.frequency"
    ),
    "wing rock": lambda: Case(ac.load_study("wing-rock").loop, 20, [1, 1], "controller.eta"),
    "trigonometric": lambda: Case(
        ac.ClosedLoop(SpinningPendulum(), SineCanceller()), 20, [1.5, 1], "controller.rate"
    ),
    "50 neurons": lambda: radial_basis(10, 5),
    "two-link arm": lambda: Case(
        ac.ClosedLoop(TwoLinkArm(), GravityLearner()), 15, [1] * 4, "controller.rate"
    ),
}
# Timed as maps alone, and against only these peers, to keep the suite short.
LARGE_CASES = {
    "400 neurons": (lambda: radial_basis(20, 20), ("heyoka", "lax.map", "vmap")),
    "2,000 neurons": (lambda: radial_basis(50, 40), ("heyoka", "lax.map", "vmap")),
    "two layers of 128": (lambda: two_layers(128), ("lax.map", "vmap")),
    "100 by 100 table": (lambda: tabulated(100), ("lax.map", "vmap")),
    "2,000-row log": (lambda: logged(2000), ("lax.map", "vmap")),
}
