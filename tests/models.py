"""Small plants with known answers, written as a user would write them."""

import jax.numpy as jnp

import adaptivectl as ac


class Lag(ac.Plant):
    pole: float = 1.0
    state_names = ("x",)
    input_names = ("u",)

    def dynamics(self, t, x, u):
        return u - self.pole * x


class SecondOrder(ac.Plant):
    frequency: float = 1.0
    damping: float = 0.3
    state_names = ("position", "speed")
    input_names = ("u",)

    def dynamics(self, t, x, u):
        w = self.frequency
        return jnp.array([x[1], w**2 * (u[0] - x[0]) - 2 * self.damping * w * x[1]])


class Cubic(ac.Plant):
    state_names = ("x",)
    input_names = ()

    def dynamics(self, t, x, u):
        return -x + x**3


class ReversedVanDerPol(ac.Plant):
    state_names = ("x1", "x2")
    input_names = ()

    def dynamics(self, t, x, u):
        return jnp.array([-x[1], x[0] + (x[0] ** 2 - 1) * x[1]])


def autonomous(field, states=1):
    """The loop x' = field(x)."""

    class Autonomous(ac.Plant):
        state_names = tuple(f"x{k + 1}" for k in range(states))
        input_names = ()

        def dynamics(self, t, x, u):
            return field(x)

    return ac.ClosedLoop(Autonomous())


def unforced(field, states=1, **loop):
    """The loop x' = field(t, x), where `field` returns a list."""

    class Unforced(ac.Plant):
        state_names = tuple(f"x{k + 1}" for k in range(states))
        input_names = ()

        def dynamics(self, t, x, u):
            return jnp.array(field(t, x))

    return ac.ClosedLoop(Unforced(), **loop)


class TwoRates(ac.Controller):
    """A speed loop at every sample, under a position loop at every fifth."""

    gain: float = 2.0

    def initial_state(self, t, x, r):
        return {"speed": 0.0}

    def tasks(self, t, x, state, r):
        return [ac.Task(every=5, to={"speed": -self.gain * x[0]})]

    def law(self, t, x, state, r):
        return ac.Action(5 * (state["speed"] - x[1]), {"speed": 0.0})
