"""Model-reference adaptive control by the Lyapunov rule, direct and indirect."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._errors import InputError
from ..adaptation import Modification, Network, confined, modified_rate
from ..loop import (
    Action,
    Controller,
    NonNegative,
    Positive,
    Real,
    Waveform,
    check_shape,
    has_angles,
    is_traced,
    rank,
    wrapped,
)
from ..plants._state_space import input_matrix, square_matrix

_State = dict[str, Array]
_FLOOR_LAYER = 0.1


class _Function(Network):
    function: Callable[[Array], Any] = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        return jnp.ravel(jnp.asarray(self.function(x), float))


def _as_network(features: Any) -> Network | None:
    if features is None or isinstance(features, Network):
        return features
    if not callable(features) or isinstance(features, type):
        raise InputError(f"features is {features!r}. Give a network, or a function of the state.")
    return _Function(features)


class _ModelReference(Controller):
    """What both laws share. The learnt parts of the state are blocks of one matrix, with a row
    for each input; with one input they are vectors.
    """

    model_a: Real
    model_b: Real
    eta: NonNegative = 1.0
    q: Real = 1.0
    b: Real | None = None
    features: Network | None = eqx.field(default=None, converter=_as_network)
    modifications: tuple[Modification, ...] = ()

    def __check_init__(self) -> None:
        name, (model_a, _, _), q = type(self).__name__, self._matrices(), self._q()
        if is_traced((model_a, q)):
            return
        poles = np.linalg.eigvals(model_a)
        if poles.real.max() >= 0:
            raise InputError(
                f"{name}'s model_a has poles at {poles.tolist()}. Give a stable model, "
                "with every pole in the left half-plane."
            )
        sizes = np.sqrt(np.abs(np.diag(q)))
        shares = np.asarray(q) / np.outer(sizes, sizes) if sizes.all() else np.zeros(q.shape)
        if not np.allclose(shares, shares.T) or np.linalg.eigvalsh(shares).min() <= 0:
            raise InputError(
                f"{name}'s q is {self.q.tolist()}. Give a symmetric, positive definite one."
            )

    def _matrices(self) -> tuple[Array, Array, Array]:
        name = type(self).__name__
        model_a = square_matrix(f"{name}'s model_a", self.model_a)
        model_b = input_matrix(f"{name}'s model_b", self.model_b, len(model_a))
        b = model_b if self.b is None else input_matrix(f"{name}'s b", self.b, len(model_a))
        return model_a, model_b, b

    def _q(self) -> Array:
        order = len(self._matrices()[0])
        check_shape(f"{type(self).__name__}'s q", self.q, (), (order,), (order, order))
        return self.q if self.q.ndim == 2 else self.q * jnp.eye(order)

    @property
    def lyapunov_matrix(self) -> Array:
        """P, where model_a' P + P model_a = -q. It follows both when they are swept or tuned."""
        model_a = self._matrices()[0]
        rows, columns = np.triu_indices(len(model_a))
        place = np.zeros(model_a.shape, int)
        place[rows, columns] = place[columns, rows] = np.arange(rows.size)
        # P model_a for each unknown of P in turn, by picking rows, which costs no arithmetic.
        basis = place == np.arange(rows.size)[:, None, None]
        half = jnp.where(basis.any(axis=2, keepdims=True), model_a[basis.argmax(axis=2)], 0)
        operator = (half[:, rows, columns] + half[:, columns, rows]).T
        return jnp.linalg.solve(operator, -self._q()[rows, columns])[place]

    @property
    @abc.abstractmethod
    def _learnt(self) -> tuple[str, ...]:
        """The names of the learnt blocks, from left to right."""

    def _features_at(self, x: Array) -> Array:
        return jnp.zeros_like(x, shape=0) if self.features is None else self.features(x)

    def _unwound(self, t: Array, x: Array, state: _State, r: Waveform) -> tuple[Array, Array]:
        """The outputs and the reference, with each angle within half a turn of the model's."""
        (model_a, model_b, _), model = self._matrices(), state["model"]
        wanted, count = r(t), model_b.shape[1]
        check_shape("reference", wanted, (1,), (count,), why="one for each column of model_b")
        wanted = jnp.broadcast_to(wanted, (count,))
        if not has_angles(r):
            return x, wanted
        # An entry of the reference is an angle only if the model acts on its error alone.
        paired = min(count, x.size)
        a, b, error = model_a[:, :paired], model_b[:, :paired], wanted[:paired] - model[:paired]
        follows = (jnp.abs(a + b) <= 1e-6 * jnp.abs(b)).all(axis=0)
        wanted = wanted.at[:paired].add(jnp.where(follows, wrapped(error, r) - error, 0))
        return model + wrapped(x - model, r), wanted

    def _first_state(self, x: Array, blocks: _State) -> _State:
        name, (model_a, _, b) = type(self).__name__, self._matrices()
        if len(model_a) != x.size:
            raise InputError(
                f"{name}'s model has {len(model_a)} state(s), but the plant has {x.size} measured "
                "output(s). Give a model with one state for each."
            )
        blocks = blocks | {"weights": jnp.zeros((b.shape[1], self._features_at(x).size))}
        learnt = {key: blocks[key][0] if b.shape[1] == 1 else blocks[key] for key in self._learnt}
        width = sum(block.shape[-1] for block in learnt.values())
        why = f"one number, or one for each column of {', '.join(learnt)}"
        check_shape(f"{name}'s eta", self.eta, (), (width,), why=why)
        return {"model": x, **learnt}

    def _joined(self, state: _State) -> Array:
        return jnp.hstack([jnp.atleast_2d(state[key]) for key in self._learnt])

    def _split(self, matrix: Array, like: _State) -> _State:
        ends = np.cumsum([like[key].shape[-1] for key in self._learnt])
        blocks = zip(self._learnt, jnp.split(matrix, ends[:-1], axis=1), strict=True)
        return {key: block.reshape(like[key].shape) for key, block in blocks}

    def _rates(self, x: Array, state: _State, wanted: Array, regressor: Array) -> _State:
        """The model's rate, and eta b'Pe regressor for the learnt blocks, modified."""
        model_a, model_b, b = self._matrices()
        error = x - state["model"]
        rate = modified_rate(
            self.modifications,
            self.eta * ((b.T @ self.lyapunov_matrix) @ error)[:, None] * regressor,
            weights=self._joined(state),
            error=error,
            features=regressor,
            gain=self.eta,
        )
        return {"model": model_a @ state["model"] + model_b @ wanted, **self._split(rate, state)}

    def next_state(
        self, t: Array, x: Array, state: _State, r: Waveform, sample_time: Array
    ) -> _State:
        stepped = super().next_state(t, x, state, r, sample_time)
        matrix = confined(self.modifications, self._joined(stepped), weights=self._joined(state))
        return {"model": stepped["model"], **self._split(matrix, state)}

    def tracking_error(self, t: Array, x: Array, state: _State, r: Waveform) -> Array:
        return wrapped(x - state["model"], r)


class DirectMRAC(_ModelReference):
    """Learns the gains that make x' = A x + b L (u + W* . f(x)) follow a reference model.

        xm' = model_a xm + model_b r      e = x - xm      s = b' P e
        u = feedback x + feedforward r - weights f(x)
        feedback' = -eta s x'     feedforward' = -eta s r'     weights' = eta s f(x)'

    A and the positive diagonal L are unknown. x is the measured outputs, so a first-order model
    needs only one. The model starts at the plant's start, and e is the loop's error. The state's
    parts are "model", "feedback", "feedforward" and "weights".

    **Arguments:**

    - `model_a`, `model_b`: the reference model, which must be stable.
    - `eta`: the learning rate, or one for each column of (feedback, feedforward, weights).
    - `q`: P solves model_a' P + P model_a = -q. One number, a diagonal or a matrix.
    - `b`: the plant's input matrix up to a positive factor. By default `model_b`.
    - `features`: f, a network or your own function of x. By default there is none.
    - `modifications`: they act on the learnt (feedback, feedforward, weights), side by side.
    - `feedback`, `feedforward`: the gains at the start. The weights start at zero.
    - `learn_gains`: if false, the two gains stay fixed and only the weights are learnt.
    """

    feedback: Real = 0.0
    feedforward: Real = 0.0
    learn_gains: bool = True

    def __check_init__(self) -> None:
        if not self._learnt:
            raise InputError("DirectMRAC has nothing to learn. Give features, or learn_gains=True.")

    @property
    def _learnt(self) -> tuple[str, ...]:
        weights = () if self.features is None else ("weights",)
        return ("feedback", "feedforward", *weights) if self.learn_gains else weights

    def _given_gains(self) -> _State:
        model_a, model_b, b = self._matrices()
        gains = {}
        for key, columns in (("feedback", len(model_a)), ("feedforward", model_b.shape[1])):
            gain, shape = getattr(self, key), (b.shape[1], columns)
            check_shape(f"DirectMRAC's {key}", gain, shape, (), *[(columns,)] * (shape[0] == 1))
            gains[key] = jnp.broadcast_to(gain, shape)
        return gains

    def initial_state(self, t: Array, x: Array, r: Waveform) -> _State:
        return self._first_state(x, self._given_gains())

    def law(self, t: Array, x: Array, state: _State, r: Waveform) -> Action:
        x, wanted = self._unwound(t, x, state, r)
        inputs = {"feedback": x, "feedforward": wanted, "weights": -self._features_at(x)}
        gains = self._given_gains() | {key: state[key] for key in self._learnt}
        u = sum(gain @ inputs[key] for key, gain in gains.items())
        regressor = -jnp.concatenate([inputs[key] for key in self._learnt])
        return Action(jnp.asarray(u), self._rates(x, state, wanted, regressor))


class IndirectMRAC(_ModelReference):
    """Learns how the plant differs from a nominal model, and computes its gains from that.

        estimate:  x' = (a + b delta_a) x + b ((1 + delta_b) u + weights f(x))
        (1 + delta_b) u = b+ ((model_a - a) x + model_b r) - delta_a x - weights f(x)
        delta_a' = eta s x'      delta_b' = eta s u      weights' = eta s f(x)'

    b+ is the pseudo-inverse of b; xm, e and s are as in `DirectMRAC`. This u turns the estimate
    into the reference model, so e is also the prediction error. The state's parts are "model",
    "delta_a", "delta_b" and "weights"; the last three start at zero, so leakage pulls towards the
    nominal model. The signals "a" and "b" are the estimated matrices.

    **Arguments:** those of `DirectMRAC` up to `modifications`, for the columns of (delta_a,
    delta_b, weights), and:

    - `a`, `b`: the nominal plant. By default, the reference model.
    - `least_effectiveness`: the floor on 1 + delta_b, by which the law divides. It must be below
      the true value.
    """

    a: Real | None = None
    least_effectiveness: Positive = 0.1

    def __check_init__(self) -> None:
        check_shape("IndirectMRAC's least_effectiveness", self.least_effectiveness, ())
        (model_a, model_b, b), a = self._matrices(), self._nominal_a()
        if is_traced((model_a, model_b, a, b, self.least_effectiveness)):
            return
        if float(self.least_effectiveness) >= 1:
            raise InputError(
                f"IndirectMRAC's least_effectiveness is {self.least_effectiveness:g}. Give a "
                "share of the nominal b, below 1."
            )
        change = np.where(np.isclose(model_a, a, rtol=1e-9, atol=0), 0, model_a - a)
        if not rank(np.hstack([b, change, model_b])) == rank(b) == b.shape[1]:
            raise InputError(
                "No gains turn IndirectMRAC's a and b into its model. Give a b with independent "
                "columns, whose span holds the columns of model_b and of model_a - a."
            )

    @property
    def _learnt(self) -> tuple[str, ...]:
        return ("delta_a", "delta_b", *(() if self.features is None else ("weights",)))

    def _nominal_a(self) -> Array:
        model_a = self._matrices()[0]
        a = model_a if self.a is None else jnp.atleast_2d(self.a)
        check_shape("IndirectMRAC's a", a, model_a.shape, why="that of model_a")
        return a

    def initial_state(self, t: Array, x: Array, r: Waveform) -> _State:
        b = self._matrices()[2]
        return self._first_state(
            x, {"delta_a": jnp.zeros(b.T.shape), "delta_b": jnp.zeros((b.shape[1], 1))}
        )

    def law(self, t: Array, x: Array, state: _State, r: Waveform) -> Action:
        (model_a, model_b, b), a = self._matrices(), self._nominal_a()
        x, wanted = self._unwound(t, x, state, r)
        features, floor = self._features_at(x), self.least_effectiveness
        delta_a, delta_b, weights = jnp.split(self._joined(state), [x.size, x.size + 1], axis=1)
        effectiveness = 1 + delta_b[:, 0]
        sizes = jnp.sum(b**2, axis=1)  # so that no state's units drown another's equation
        weighted = b.T / jnp.where(sizes > 0, sizes, 1)
        nominal = jnp.linalg.solve(weighted @ b, weighted @ jnp.hstack([model_a - a, model_b]))
        push = nominal @ jnp.concatenate([x, wanted]) - delta_a @ x - weights @ features
        u = push / jnp.maximum(effectiveness, floor)

        x_rows, feature_rows = (jnp.tile(v, (u.size, 1)) for v in (x, features))
        rate = self._rates(x, state, wanted, jnp.hstack([x_rows, u[:, None], feature_rows]))
        room = jnp.clip(((1 + state["delta_b"]) / floor - 1) / _FLOOR_LAYER, 0, 1)
        rate["delta_b"] += (room - 1) * jnp.minimum(rate["delta_b"], 0)
        return Action(u, rate, {"a": a + b @ delta_a, "b": b * effectiveness})

    def next_state(
        self, t: Array, x: Array, state: _State, r: Waveform, sample_time: Array
    ) -> _State:
        stepped = super().next_state(t, x, state, r, sample_time)
        return stepped | {"delta_b": jnp.maximum(stepped["delta_b"], self.least_effectiveness - 1)}
