"""Problems with switches whose answers are known in closed form, or from piecewise integration."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp

import adaptivectl as ac

sign = jnp.sign


class Free(ac.Plant):
    """x' = rate(t, x, *p), with the resets that `jumps(t, x, *p)` lists."""

    p: ac.Real
    rate: Callable = eqx.field(static=True)
    order: int = eqx.field(static=True)
    jumps: Callable | None = eqx.field(static=True, default=None)
    input_names = ()

    @property
    def state_names(self):
        return tuple(f"x{k + 1}" for k in range(self.order))

    def dynamics(self, t, x, u):
        return jnp.array(self.rate(t, x, *self.p))

    def resets(self, t, x):
        return self.jumps(t, x, *self.p) if self.jumps else []


def free(rate, order, p=(0.0,), jumps=None):
    return ac.ClosedLoop(Free(list(p), rate, order, jumps))


class Relay(ac.Controller):
    k: float = 2.0

    def law(self, t, x, state, r):
        return -self.k * sign(x[0] + x[1])


def servo(amplitude=0.0):
    push = ac.waveforms.Sine(amplitude=amplitude, frequency=1.0)
    return ac.ClosedLoop(ac.plants.IntegratorChain(order=2), Relay(), disturbance=push)


def crossing(t, x, _):
    return [2 - sign(x[0])]


def arrival(t, x, _):
    return [-sign(x[0])]


def super_twisting(t, x, k):
    return [-k * jnp.sqrt(abs(x[0])) * sign(x[0]) + x[1] + 0.5 * jnp.sin(t), -1.1 * sign(x[0])]


def twisting(t, x, p):
    return [x[1], -p * sign(x[0]) - sign(x[1])]


def falling(t, x, e):
    return [x[1], -9.81]


def bounce(t, x, e):
    return [ac.Reset(when=x[0], to=jnp.array([x[0], -e * x[1]]))]


def coulomb(t, x, f):
    return [x[1], -x[0] - f * sign(x[1])]


def belt(t, x, f, s, b):
    slip = x[1] - b
    return [x[1], -x[0] - jnp.where(slip == 0, s, f) * sign(slip)]


def belt_by_balance(t, x, f, s, b):
    return [x[1], -x[0] - jnp.where(x[1] == b, jnp.clip(-x[0], -s, s), f * sign(x[1] - b))]


def belt_by_cases(t, x, f, s, b):
    stuck = (x[1] == b) & (abs(x[0]) <= s)
    return [x[1], jnp.where(stuck, 0, -x[0] - f * sign(x[1] - b))]


def relay(t, x, a):
    return [-a * x[0] - sign(x[2]), x[0] - a * x[1], x[1] - a * x[2]]


def heated(t, x, band):
    return [3 * x[1] - x[0], 0.0]


def thermostat(t, x, band):
    off, on = x.at[1].set(0), x.at[1].set(1)
    return [ac.Reset(1 + band - x[0], off), ac.Reset(x[0] - (1 - band), on)]


def two_surfaces(t, x, k):
    u = -k * sign(x[:2])
    return [x[2] + u[0] + u[1] / 2, x[2] - u[0] / 2 + u[1], u[0] - x[2]]


def unit_vector(t, x, b, k):
    s = x[:2]
    u = -k * s / jnp.linalg.norm(s)
    return [b + u[0], u[1], x[0]]


def three_masses(t, x, f):
    q, v = x[:3], x[3:]
    springs = jnp.array([-2 * q[0] + q[1], q[0] - 2 * q[1] + q[2], q[1] - q[2]])
    push = jnp.array([0, 0, 10]) * jnp.cos(jnp.pi * t)
    return [*v, *(springs - v - f * sign(v) + push)]
