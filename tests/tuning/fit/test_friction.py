"""Fits through sticking and impacts, to logs that are made here in closed form."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import adaptivectl as ac


class Block(ac.Plant):
    mass: ac.Positive = 1.0
    friction: ac.Positive = 0.3
    state_names, input_names, output_names = ("x", "v"), ("force",), ("x",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], (u[0] - self.friction * jnp.sign(x[1])) / self.mass])

    def outputs(self, t, x):
        return x[:1]


def slid(mass, friction, forces, period):
    x, v, path = 0.0, 0.0, []
    for force in forces:
        path.append(x)
        left = period
        while left > 0 and (v or abs(force) > friction):
            rate = (force - friction * np.sign(v or force)) / mass
            stop = -v / rate if v * rate < 0 else np.inf
            time = min(stop, left)
            x, v = x + v * time + rate * time**2 / 2, 0.0 if stop <= left else v + rate * time
            left -= time
    return np.array(path)


def assert_as_scipy(fitted, exact, measured, truth):
    peer = scipy.optimize.least_squares(lambda p: exact(*p) - measured, truth, "3-point")
    scatter = 2 * peer.cost / (len(measured) - len(truth))
    errors = np.sqrt(np.diag(np.linalg.inv(peer.jac.T @ peer.jac)) * scatter)
    assert fitted.succeeded
    assert (abs(list(fitted.parameters.values()) - peer.x) < 0.05 * errors).all()
    np.testing.assert_allclose(list(fitted.standard_errors.values()), errors, rtol=0.01)


@pytest.mark.parametrize("samples", [400, 2500])
@pytest.mark.slow
def test_coulomb_friction_is_fitted_through_sticking(samples):
    random = np.random.default_rng(0)
    forces = np.repeat(random.normal(0, 1.2, samples // 10), 10)
    path = slid(2, 0.8, forces, 0.05)
    assert 0.15 < np.mean(np.diff(path) == 0) < 0.7
    measured = path + 0.005 * random.normal(size=samples)
    fitted = ac.fit(Block(), ac.Log(np.arange(samples) * 0.05, forces, measured, [0, 0]), "plant")
    assert_as_scipy(fitted, lambda *p: slid(*p, forces, 0.05), measured, [2, 0.8])


@pytest.mark.thorough
def test_a_restitution_is_fitted_through_bounces_to_rest():
    class Ball(ac.Plant):
        restitution: float = 0.5
        gravity: float = 8.0
        state_names, input_names = ("height", "speed"), ()

        def dynamics(self, t, x, u):
            return jnp.array([x[1], -self.gravity])

        def resets(self, t, x):
            return [ac.Reset(when=x[0], to=jnp.array([x[0], -self.restitution * x[1]]))]

    t = np.arange(300) * 0.01 + 0.003

    def bounced(restitution, gravity):
        speeds = np.sqrt(2 * gravity) * restitution ** np.arange(100)
        takeoffs = t[0] + (2 * (np.cumsum(speeds) - speeds) - speeds[0]) / gravity
        flight = np.searchsorted(takeoffs, t) - 1
        since = t - takeoffs[flight]
        return np.maximum(speeds[flight] * since - gravity * since**2 / 2, 0)

    measured = bounced(0.7, 9.81) + 0.005 * np.random.default_rng(0).normal(size=t.size)
    log = ac.Log(t, None, {"height": measured}, [1, 0])
    fitted = ac.fit(Ball(), log, "plant", bounds={"plant.restitution": (0, 1)})
    assert_as_scipy(fitted, bounced, measured, [0.7, 9.81])
