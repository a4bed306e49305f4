"""Loops whose regions of attraction are known, for the tests and the benchmark of proofs."""

import jax.numpy as jnp
import numpy as np

import adaptivectl as ac


def system(field, size):
    """A loop with no input, whose states are x1, x2 and so on."""

    class System(ac.Plant):
        state_names, input_names = tuple(f"x{k + 1}" for k in range(size)), ()

        def dynamics(self, t, x, u):
            return jnp.asarray(field(x))

    return ac.ClosedLoop(System())


def cube(radius, size):
    return {f"x{k + 1}": (-radius, radius) for k in range(size)}


def van_der_pol(x):
    """In reversed time. The region is the inside of its cycle, of area 13.72222."""
    return [-x[1], x[0] - (1 - x[0] ** 2) * x[1]]


def two_machines(x):
    """The region has an area of 9.93971 within `TWO_MACHINES_BOX`."""
    return [x[1], -x[1] / 2 - jnp.sin(x[0] + np.pi / 3) + np.sin(np.pi / 3)]


def ten_states(x):
    """The length of x falls in the open ball of radius 22.5."""
    turned = jnp.stack([x[1::2], -x[::2]], axis=1).ravel() / 2 - x
    couplings = 0.1 * jnp.array([-(x[8] ** 2), -(x[0] ** 2), x[6] ** 2, x[1] ** 2])
    return turned.at[np.array([0, 2, 4, 9])].add(couplings)


VAN_DER_POL_BOX = {"x1": (-2.5, 2.5), "x2": (-3.5, 3.5)}
TWO_MACHINES_BOX = {"x1": (-2, 3), "x2": (-3, 1.5)}


class Unstable(ac.Plant):
    pole: float = 1.0
    state_names, input_names = ("x",), ("u",)

    def dynamics(self, t, x, u):
        return self.pole * x + u


class ModelReference(ac.Controller):
    """From k = 3, with no disturbance, k ends at 1 + sqrt(4 + x^2)."""

    modifications: tuple = ()

    def initial_state(self, t, x, r):
        return {"k": 3.0, "m": 0.0}

    def law(self, t, x, state, r):
        error = x[0] - state["m"]
        rate = ac.adaptation.modified_rate(
            self.modifications, x[0] * error, weights=state["k"], error=error, features=x
        )
        return ac.Action(-state["k"] * x, {"k": rate, "m": -state["m"]})
