"""Dynamic-surface control of a non-affine plant, with estimators plugged in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._errors import InputError
from ..adaptation import Channel, Estimator
from ..loop import Action, Controller, NonNegative, Positive, Waveform, check_shape, wrapped
from ..plants import NonAffinePlant

State = dict[str, Any]


class _Stage(NamedTuple):
    """One block of the plant: its estimated uncertainty and rate, and the command for its g."""

    channel: Channel
    estimate: Array
    rate: Array
    command: Array


class DynamicSurface(Controller):
    """The law of "Finite-Time Adaptive Reinforcement Learning Control for a Class of Morphing
    Unmanned Aircraft with Mismatched Disturbances and Coupled Uncertainties", for any
    `NonAffinePlant`. It steers x1 to the reference yd through g1, and g1 through g2.

        z1 = x1 - yd      z2 = g1 - x1d      z3 = g2 - x2d      P(z) = (z.z + eps^2)^(l - 1) z
        x1c = -k1 P(z1) - f1 - n1 + yd'                         x1d' = (x1c - x1d) / delta1
        x2c = G^-1 (-k2 P(z2) - nu2 z2 - r1 + x1d') - f2 - n2   x2d' = (x2c - x2d) / delta2
        u' = H^-1 (-k3 P(z3) - nu3 z3 - r2 + x2d')

    n1 and n2 estimate d1 and d2. G and H are the Jacobians of g1 by x2 and of g2 by u. r1 and r2
    are the rest of those functions' rates, with the estimates in place of d1 and d2. All come
    from autodiff. The filters start at their commands, and u at zero.

    The signals are "z2", "z3", "n1", "n2", and "input_rate", which is u'.

    **Arguments:**

    - `model`: the nominal plant.
    - `outer`, `inner`: estimators by name, whose sums are n1 and n2. With none, the law is fixed.
    - `gains`: k1, k2 and k3. `damping`: nu2 and nu3. `filter_times`: delta1 and delta2.
    - `power`: l. Below 1, small errors get more gain. `smoothing`: eps, which bounds that gain.
    """

    model: NonAffinePlant
    outer: Mapping[str, Estimator] = eqx.field(default_factory=dict)
    inner: Mapping[str, Estimator] = eqx.field(default_factory=dict)
    gains: Positive = (3.0, 5.0, 8.0)
    damping: NonNegative = (3.0, 2.5)
    filter_times: Positive = (0.02, 0.02)
    power: Positive = 0.9
    smoothing: Positive = 0.001

    def __check_init__(self) -> None:
        if not isinstance(self.model, NonAffinePlant):
            raise InputError(
                f"DynamicSurface's model is a {type(self.model).__name__}. Give a NonAffinePlant, "
                "such as MorphingAircraft()."
            )
        for side in ("outer", "inner"):
            given = getattr(self, side)
            if not isinstance(given, dict) or not all(
                isinstance(name, str) and isinstance(e, Estimator) for name, e in given.items()
            ):
                raise InputError(
                    f"DynamicSurface's {side} is {given!r}. Give estimators by name, as in "
                    "{'bound': ac.adaptation.BoundEstimator(rate=10)}."
                )
        shapes = {"gains": (3,), "damping": (2,), "filter_times": (2,)}
        for name in (*shapes, "power", "smoothing"):
            check_shape(f"DynamicSurface's {name}", getattr(self, name), shapes.get(name, ()))

    def initial_state(self, t: Array, x: Array, r: Waveform) -> State:
        size = len(self.model.input_names)
        check_shape("What the plant measures", x, (2 * size,), why="the state of the law's model")
        if r(t).shape != (size,):
            raise InputError(
                f"DynamicSurface needs a reference of {size} numbers, one for each of "
                f"{self.model.state_names[:size]}. Give the loop one, as in reference={[0] * size}."
            )
        state: State = {"control": jnp.zeros(size)}
        channel = self._outer_channel(t, x, r)
        state["outer"] = {name: e.initial_state(channel) for name, e in self.outer.items()}
        outer = self._outer_stage(t, x, state, r)
        state["x1d"] = outer.command
        channel = self._inner_channel(t, x, state)
        state["inner"] = {name: e.initial_state(channel) for name, e in self.inner.items()}
        state["x2d"] = self._inner_stage(t, x, state, outer, jnp.zeros(size)).command
        return state

    def law(self, t: Array, x: Array, state: State, r: Waveform) -> Action:
        (x1, x2), u, g2 = jnp.split(x, 2), state["control"], self.model.g2
        outer = self._outer_stage(t, x, state, r)
        x1d_rate = (outer.command - state["x1d"]) / self.filter_times[0]
        inner = self._inner_stage(t, x, state, outer, x1d_rate)
        x2d_rate = (inner.command - state["x2d"]) / self.filter_times[1]

        along = (jnp.ones_like(t), outer.rate, inner.rate)
        value, drift = jax.jvp(lambda t, x1, x2: g2(t, x1, x2, u), (t, x1, x2), along)
        error = value - state["x2d"]
        wanted = x2d_rate - self._feedback(2, error) - self.damping[1] * error - drift
        u_rate = jnp.linalg.solve(jax.jacfwd(g2, argnums=3)(t, x1, x2, u), wanted)

        rate = {"control": u_rate, "x1d": x1d_rate, "x2d": x2d_rate}
        x_rate = jnp.concatenate([outer.rate, inner.rate])
        for side, stage in (("outer", outer), ("inner", inner)):
            rate[side] = {
                name: e.learn(stage.channel, state[side][name], x_rate[: stage.channel.x.size])
                for name, e in getattr(self, side).items()
            }
        signals = {"z2": inner.channel.error, "z3": error, "input_rate": u_rate}
        return Action(u, rate, signals | {"n1": outer.estimate, "n2": inner.estimate})

    def next_state(
        self, t: Array, x: Array, state: State, r: Waveform, sample_time: Array
    ) -> PyTree:
        stepped = super().next_state(t, x, state, r, sample_time)
        for side in ("outer", "inner"):
            for name, estimator in getattr(self, side).items():
                stepped[side][name] = estimator.confine(stepped[side][name], state[side][name])
        return stepped

    def _feedback(self, stage: int, error: Array) -> Array:
        square = jnp.sum(error**2) + self.smoothing**2
        return self.gains[stage] * jnp.exp((self.power - 1) * jnp.log(square)) * error

    def _outer_channel(self, t: Array, x: Array, r: Waveform) -> Channel:
        x1, x2 = jnp.split(x, 2)
        effect = self.model.g1(t, x1, x2) - self.model.g1(t, x1, jnp.zeros_like(x2))
        return Channel(x1, wrapped(x1 - r(t), r), jnp.eye(x1.size), effect)

    def _inner_channel(self, t: Array, x: Array, state: State) -> Channel:
        (x1, x2), u, model = jnp.split(x, 2), state["control"], self.model
        coupling = jax.jacfwd(model.g1, argnums=2)(t, x1, x2)
        effect = model.g2(t, x1, x2, u) - model.g2(t, x1, x2, jnp.zeros_like(u))
        return Channel(x, model.g1(t, x1, x2) - state["x1d"], coupling, effect)

    def _outer_stage(self, t: Array, x: Array, state: State, r: Waveform) -> _Stage:
        (x1, x2), channel = jnp.split(x, 2), self._outer_channel(t, x, r)
        estimate = _total(self.outer, channel, state["outer"])
        drift = self.model.f1(t, x1) + estimate
        command = r.derivative(t) - self._feedback(0, channel.error) - drift
        return _Stage(channel, estimate, drift + self.model.g1(t, x1, x2), command)

    def _inner_stage(
        self, t: Array, x: Array, state: State, outer: _Stage, x1d_rate: Array
    ) -> _Stage:
        (x1, x2), channel, model = jnp.split(x, 2), self._inner_channel(t, x, state), self.model
        estimate, error = _total(self.inner, channel, state["inner"]), channel.error
        along = (jnp.ones_like(t), outer.rate)
        _, g1_drift = jax.jvp(lambda t, x1: model.g1(t, x1, x2), (t, x1), along)
        wanted = x1d_rate - self._feedback(1, error) - self.damping[0] * error - g1_drift
        drift = model.f2(t, x1, x2) + estimate
        command = jnp.linalg.solve(channel.coupling, wanted) - drift
        return _Stage(channel, estimate, drift + model.g2(t, x1, x2, state["control"]), command)


def _total(estimators: Mapping[str, Estimator], channel: Channel, states: State) -> Array:
    estimates = (estimators[name].estimate(channel, states[name]) for name in sorted(estimators))
    return sum(estimates, jnp.zeros_like(channel.effect))
