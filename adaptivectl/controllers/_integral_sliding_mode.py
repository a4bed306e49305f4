"""Sliding-mode laws for fully actuated plants.

They are from "Application of Improved Sliding Mode and Artificial Neural Networks in Robot
Control", whose numbers are the defaults.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._errors import InputError
from ..adaptation import GaussianNetwork, Momentum, Network, check_network
from ..loop import Action, Controller, NonNegative, Part, Positive, Waveform, check_shape, wrapped
from ..loop.waveforms import as_waveform
from ..plants import FullyActuatedPlant

State = dict[str, Array]


class _Tracking(NamedTuple):
    """The plant beside its path. `path` has the wanted pose, velocity and acceleration."""

    q: Array
    v: Array
    error: Array
    error_rate: Array
    path: tuple[Array, ...]

    @classmethod
    def of(cls, t: Array, x: Array, r: Waveform) -> "_Tracking":
        q, v = jnp.split(x, 2)
        path = tuple(r.derivative(t, order) for order in range(3))
        return cls(q, v, wrapped(q - path[0], r), v - path[1], path)


def _check_model(law: Any, *gains: str) -> None:
    name = type(law).__name__
    if not isinstance(law.model, FullyActuatedPlant):
        raise InputError(
            f"{name}'s model is a {type(law.model).__name__}. Give a FullyActuatedPlant, such as "
            "OmniRobot()."
        )
    axes = (len(law.model.input_names),)
    for gain in gains:
        if (value := getattr(law, gain)) is not None:
            check_shape(f"{name}'s {gain}", value, (), axes, why="one number, or one for each axis")


def _check_fits(law: Any, t: Array, x: Array, r: Waveform) -> None:
    name, axes = type(law).__name__, len(law.model.input_names)
    why = f"the coordinates and rates of {name}'s model"
    check_shape("What the plant measures", x, (2 * axes,), why=why)
    if r(t).shape != (axes,):
        raise InputError(
            f"{name} needs a reference of {axes} numbers, one for each coordinate. Give the loop "
            "one, as in reference=ac.plants.DeltoidPath()."
        )


class VelocityObserver(Part):
    """Teaches the coefficients a from measurements alone.

        R = gain (v - p)      p' = f(q, v, a) + B u + R      p(0) = v(0)
        E_k = R . F_k / (floor + |F_k|^2), where F_k is the derivative of f by a_k

    R is the acceleration that the model fails to explain, filtered. So the estimates also absorb
    disturbances and errors in B, and are not identified parameters.
    """

    gain: Positive = 100.0
    floor: Positive = 0.01

    def __check_init__(self) -> None:
        check_shape("VelocityObserver's gain", self.gain, ())
        check_shape("VelocityObserver's floor", self.floor, ())


class CoefficientNetworks(Part):
    """One network for each coefficient of a plant's drift, which it learns from zero.

    Network k reads (e, e', qd, qd', qd'') of one axis, and its output is the estimate of a_k.

    **Arguments:**

    - `observer`: what teaches the networks. With None it is the paper's teacher, the model's own
      coefficient minus the estimate, from which they can learn nothing but the model.
    - `network`: the features, of those five inputs. `learning`: the weight law.
    - `axes`: the axis that each network reads. By default, they take the axes in turn.
    """

    observer: VelocityObserver | None = eqx.field(default_factory=VelocityObserver)
    network: Network = eqx.field(
        default_factory=lambda: GaussianNetwork([-1.5, -1, -0.5, 0, 0.5, 1, 1.5], width=3)
    )
    learning: Momentum = eqx.field(default_factory=lambda: Momentum(rate=3, time_constant=0.01))
    axes: tuple[int, ...] | None = None

    def __check_init__(self) -> None:
        check_network("CoefficientNetworks", self.network)

    def features(self, model: FullyActuatedPlant, now: _Tracking) -> Array:
        """A row of features for each coefficient."""
        count, available = jnp.size(model.coefficients()), range(now.q.size)
        axes = [k % now.q.size for k in range(count)] if self.axes is None else self.axes
        if len(axes) != count or not set(axes) <= set(available):
            raise InputError(
                f"CoefficientNetworks' axes is {axes}. Give one of {tuple(available)} for each "
                f"of the model's {count} coefficients."
            )
        inputs = jnp.stack([now.error, now.error_rate, *now.path], axis=1)
        return jax.vmap(self.network)(jnp.stack([inputs[axis] for axis in axes]))


class _Pass(NamedTuple):
    """One evaluation of the law. The action's rate leaves out the weights, which `lesson`, the
    teaching errors and the features, is for.
    """

    action: Action
    lesson: tuple[Array, Array] | None


class IntegralSlidingMode(Controller):
    """Integral sliding mode with a smooth reaching law, for any `FullyActuatedPlant`.

        e = q - qd      z' = e      s = 2 e' + (slope + 2 alpha) e + alpha^2 z
        acc = qd'' - ((slope + 2 alpha) e' + alpha^2 e + eta tanh(s / boundary) + kappa s) / 2
        u = B^-1 (acc - f(q, q', a) - D)

    The reference is qd. The signals are the surface "s", and "coefficients", the a in use. The
    integral z starts and ends at zero, so the error has no net area: it always overshoots.

    **Arguments:**

    - `model`: the nominal plant, which gives f, B and a.
    - `networks`: they estimate a, in place of the model's.
    - `known_disturbance`: D, as a waveform. The paper's laws read it, which no real one can.
    - `slope` (the paper's lambda), `alpha`, `eta`, `kappa`: one number, or one for each axis.
    - `boundary`: likewise. None puts sign(s) in place of tanh.
    """

    model: FullyActuatedPlant
    networks: CoefficientNetworks | None = None
    known_disturbance: Waveform | None = eqx.field(default=None, converter=as_waveform)
    slope: Positive = 15.0
    alpha: NonNegative = 12.0
    eta: NonNegative = 200.0
    kappa: NonNegative = 15.0
    boundary: Positive | None = 0.15

    def __check_init__(self) -> None:
        _check_model(self, "slope", "alpha", "eta", "kappa", "boundary")
        if not isinstance(self.networks, CoefficientNetworks | None):
            raise InputError(
                f"IntegralSlidingMode's networks is {self.networks!r}. Give CoefficientNetworks()."
            )

    def initial_state(self, t: Array, x: Array, r: Waveform) -> State:
        _check_fits(self, t, x, r)
        now = _Tracking.of(t, x, r)
        state = {"integral": jnp.zeros_like(now.q)}
        if self.networks is not None:
            shape = self.networks.features(self.model, now).shape
            state |= self.networks.learning.initial_state(shape)
            if self.networks.observer is not None:
                state["predicted"] = now.v
        return state

    def law(self, t: Array, x: Array, state: State, r: Waveform) -> Action:
        action, lesson = self._pass(t, x, state, r)
        if self.networks is None or lesson is None:
            return action
        return action._replace(rate=action.rate | self.networks.learning.rates(state, *lesson))

    def next_state(
        self, t: Array, x: Array, state: State, r: Waveform, sample_time: Array
    ) -> PyTree:
        action, lesson = self._pass(t, x, state, r)
        stepped = {name: state[name] + sample_time * rate for name, rate in action.rate.items()}
        if self.networks is None or lesson is None:
            return stepped
        return stepped | self.networks.learning.step(state, *lesson, sample_time)

    def _pass(self, t: Array, x: Array, state: State, r: Waveform) -> _Pass:
        now, networks = _Tracking.of(t, x, r), self.networks
        damping, stiffness = self.slope + 2 * self.alpha, self.alpha**2
        surface = 2 * now.error_rate + damping * now.error + stiffness * state["integral"]
        switch = jnp.sign(surface) if self.boundary is None else jnp.tanh(surface / self.boundary)
        reaching = self.eta * switch + self.kappa * surface
        wanted = now.path[2] - (damping * now.error_rate + stiffness * now.error + reaching) / 2

        coefficients = nominal = jnp.asarray(self.model.coefficients(), float)
        if networks is not None:
            features = networks.features(self.model, now)
            coefficients = jnp.sum(state["weights"] * features, axis=1)
        push = wanted - self.model.drift(now.q, now.v, coefficients)
        if self.known_disturbance is not None:
            known = self.known_disturbance(t)
            check_shape("known_disturbance", known, push.shape, why="one number for each axis")
            push = push - known
        u = jnp.linalg.solve(self.model.input_matrix(now.q), push)

        rate, signals = {"integral": now.error}, {"s": surface, "coefficients": coefficients}
        if networks is None:
            return _Pass(Action(u, rate, signals), None)
        if networks.observer is None:
            return _Pass(Action(u, rate, signals), (nominal - coefficients, features))
        residual = networks.observer.gain * (now.v - state["predicted"])
        slopes = jax.jacfwd(lambda a: self.model.drift(now.q, now.v, a))(coefficients)
        error = residual @ slopes / (networks.observer.floor + jnp.sum(slopes**2, axis=0))
        rate["predicted"] = wanted + residual  # since u makes the model's acceleration `wanted`
        return _Pass(Action(u, rate, signals), (error, features))


class ReachingLaw(Controller):
    """Classical sliding mode for any `FullyActuatedPlant`.

        e = q - qd      s = e' + slope e      s' = -eta sign(s) - kappa s
        u = B^-1 (qd'' - slope e' - eta sign(s) - kappa s - f(q, q', a))

    With `kappa` zero it is the constant-rate law, and otherwise the exponential one. Each gain
    is one number, or one for each axis. The signal "s" is the surface.
    """

    model: FullyActuatedPlant
    slope: Positive = 15.0
    eta: NonNegative = 200.0
    kappa: NonNegative = 0.0

    def __check_init__(self) -> None:
        _check_model(self, "slope", "eta", "kappa")

    def law(self, t: Array, x: Array, state: None, r: Waveform) -> Action:
        _check_fits(self, t, x, r)
        now = _Tracking.of(t, x, r)
        surface = now.error_rate + self.slope * now.error
        reaching = self.eta * jnp.sign(surface) + self.kappa * surface
        wanted = now.path[2] - self.slope * now.error_rate - reaching
        drift = self.model.drift(now.q, now.v, self.model.coefficients())
        u = jnp.linalg.solve(self.model.input_matrix(now.q), wanted - drift)
        return Action(u, signals={"s": surface})
