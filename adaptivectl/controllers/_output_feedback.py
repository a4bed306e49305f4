"""Model-reference adaptive control from one measured output."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._errors import InputError, numbers, whole_number
from ..adaptation import Modification, confined, modified_rate
from ..loop import (
    Action,
    Controller,
    NonNegative,
    Positive,
    Real,
    Waveform,
    check_shape,
    is_traced,
    wrapped,
)

_State = dict[str, Array]


class _Design(NamedTuple):
    """Monic polynomials in s / `pace`, highest power first, so that none has units."""

    pace: Array
    zeros: Array
    poles: Array
    filter: Array
    lead: Array
    per_input: Array
    per_reference: Array


def _monic(polynomial: Any, pace: Any) -> Any:
    return polynomial / polynomial[0] / pace ** np.arange(len(polynomial))


def _chain_rate(monic: Array, state: Array, signal: Array) -> Array:
    """The rate of (..., s, 1) `signal` / `monic`(s)."""
    return jnp.append(signal - monic[1:] @ state, state)[: state.size]


def _chain_at_rest(monic: Array, signal: Array) -> Array:
    return jnp.append(jnp.zeros(monic.size - 1), signal / monic[-1])[1:]


def _is_strictly_positive_real(top: np.ndarray, bottom: np.ndarray) -> bool:
    """For a stable `bottom` of one degree more: whether Re top(jw) bottom(-jw) stays above zero."""
    product = np.convolve(top[::-1], bottom[::-1] * (-1) ** np.arange(bottom.size))[::2]
    real = (product * (-1) ** np.arange(product.size))[::-1]  # a polynomial in w^2
    roots = np.roots(real)
    return bool(real[0] > 1e-12 and not ((roots.real >= 0) & np.isclose(roots.imag, 0)).any())


class OutputFeedbackMRAC(Controller):
    """Makes the first output y of an unknown linear plant follow ym = numerator / denominator r.

    The plant must have stable zeros, at most `order` poles, and the model's relative degree d,
    which is one or two. With w the geometric mean of the sizes of the model's poles, k its
    high-frequency gain, and v = plant_gain u / w^d the input in the units of y:

        omega = (F v, F y, y, k r / w^d)      F = (z^(order - 2), ..., z, 1) / L(z),   z = s / w
        d = 1:   v = gains . omega                          phi = omega
        d = 2:   v = gains . omega + gains' . phi / lead    phi = lead / (s + lead) omega
        gains' = -eta w (y - ym) phi / amplitude^2

    L has the model's zeros, and its other roots at -filter_pole. The model starts at rest at the
    plant's output, and y - ym is the loop's error. The state's parts are "gains", which have no
    units, "model", "input_filter", "output_filter" and, if d is 2, "regressor".

    **Arguments:**

    - `numerator`, `denominator`: the reference model, highest power first. It must be strictly
      positive real, after multiplying by s + lead if d is 2.
    - `plant_gain`: a guess at the plant's high-frequency gain, which is the jump in the d-th
      derivative of y for a unit step in u. Its sign must be right. Its size only scales learning.
    - `amplitude`: the usual size of y. Learning speeds up with the square of y over it.
    - `order`: a bound on the plant's order. By default, the model's.
    - `eta`: the learning rate, or one for each of the 2 `order` gains. It has no units.
    - `filter_pole`: by default w.
    - `lead`: by default half of the most that the model allows at high frequencies.
    - `gains`: those at the start, such as `matching_gains` gives. By default, only the reference
      is passed on.
    - `modifications`: they act on `gains`, and see omega over `amplitude` as the features.
    """

    numerator: Real
    denominator: Real
    plant_gain: Real
    amplitude: Positive
    order: int = 0
    eta: NonNegative = 1.0
    filter_pole: Positive | None = None
    lead: Positive | None = None
    gains: Real | None = None
    modifications: tuple[Modification, ...] = ()

    def __check_init__(self) -> None:
        for name in ("numerator", "denominator"):
            value = jnp.atleast_1d(getattr(self, name))
            check_shape(f"OutputFeedbackMRAC's {name}", value, (value.size,), why="a flat list")
            object.__setattr__(self, name, value)
        if self._degree not in (1, 2) or not self.numerator.size:
            raise InputError(
                f"OutputFeedbackMRAC's numerator has {self.numerator.size} coefficient(s) and its "
                f"denominator {self.denominator.size}. Give a model of relative degree one or two."
            )
        least = self.denominator.size - 1
        order = whole_number("OutputFeedbackMRAC's order", self.order or least, least=least)
        object.__setattr__(self, "order", order)
        for name in ("plant_gain", "amplitude", "filter_pole", "lead"):
            if (value := getattr(self, name)) is not None:
                check_shape(f"OutputFeedbackMRAC's {name}", value, ())
        why = "one for each gain, of which there are twice the order"
        check_shape("OutputFeedbackMRAC's eta", self.eta, (), (2 * order,), why=why)
        if self.gains is not None:
            check_shape("OutputFeedbackMRAC's gains", self.gains, (2 * order,), why=why)
        if not is_traced(self):
            self._check_model()

    def _check_model(self) -> None:
        if not np.asarray(self.plant_gain):
            raise InputError("OutputFeedbackMRAC's plant_gain is 0. Give a guess, with its sign.")
        top, bottom = np.asarray(self.numerator), np.asarray(self.denominator)
        for name, polynomial in (("numerator", top), ("denominator", bottom)):
            if not polynomial[0] or (np.roots(polynomial).real >= 0).any():
                raise InputError(
                    f"OutputFeedbackMRAC's {name} is {polynomial.tolist()}. Give one that does not "
                    "begin with zero, and whose roots are all in the left half-plane."
                )
        pace = (bottom[-1] / bottom[0]) ** (1 / (bottom.size - 1))
        top, bottom, remedy = _monic(top, pace), _monic(bottom, pace), ""
        if self._degree == 2:
            lead = _half_room(top, bottom) if self.lead is None else np.asarray(self.lead) / pace
            top = np.convolve(top, [1, lead])
            remedy = f", with lead = {lead * pace:.4g},"
        if (top <= 0).any() or not _is_strictly_positive_real(top, bottom):
            raise InputError(
                f"OutputFeedbackMRAC's model{remedy} is not strictly positive real, so learning "
                "may be unstable. Give a model with no zeros, or with real zeros between its poles"
                + (", or a smaller lead." if remedy else ".")
            )

    @property
    def _degree(self) -> int:
        return int(self.denominator.size - self.numerator.size)

    def _design(self) -> _Design:
        top, bottom = self.numerator, self.denominator
        pace = (bottom[-1] / bottom[0]) ** (1 / (bottom.size - 1))
        zeros, poles = _monic(top, pace), _monic(bottom, pace)
        pole, polynomial = 1.0 if self.filter_pole is None else self.filter_pole / pace, zeros
        for _ in range(self.order - zeros.size):
            polynomial = jnp.append(polynomial, 0) + pole * jnp.append(0, polynomial)
        lead = pace * _half_room(zeros, poles) if self.lead is None else self.lead
        gains = (gain / pace**self._degree for gain in (self.plant_gain, top[0] / bottom[0]))
        return _Design(pace, zeros, poles, polynomial, lead, *gains)

    def matching_gains(self, numerator: Any, denominator: Any) -> np.ndarray:
        """The gains that turn the plant with this transfer function into the model."""
        top, bottom = (
            np.trim_zeros(numbers(name, value).ravel(), "f")
            for name, value in (("numerator", numerator), ("denominator", denominator))
        )
        spare = self.order + 1 - bottom.size
        if not top.size or bottom.size - top.size != self._degree or spare < 0:
            raise InputError(
                f"The plant {top.tolist()} / {bottom.tolist()} cannot match the model. Give one of "
                f"relative degree {self._degree}, and of order {self.order} at most."
            )
        design = _Design(*map(np.asarray, self._design()))
        share = top[0] / bottom[0] / float(self.plant_gain)
        common = np.poly([-1] * spare)
        zeros, poles = (np.convolve(_monic(p, design.pace), common) for p in (top, bottom))
        # (L - gains_v . powers) poles - share zeros (gains_y . powers + gain L) = wanted
        wanted = np.convolve(zeros, design.poles)
        wanted = np.convolve(wanted, np.polydiv(design.filter, design.zeros)[0])
        powers, zeros = np.eye(self.order)[1:], np.pad(zeros, (self._degree, 0))
        columns = [np.convolve(power, poles) for power in powers]
        columns += [np.convolve(power, zeros) for power in (*powers, design.filter)]
        right = np.convolve(design.filter, poles) - wanted
        gains = np.append(np.linalg.lstsq(np.transpose(columns), right)[0], 1)
        gains[self.order - 1 :] /= share
        return gains

    def initial_state(self, t: Array, x: Array, r: Waveform) -> _State:
        design, count = self._design(), 2 * self.order
        state = {
            "gains": jnp.eye(count)[-1] if self.gains is None else self.gains,
            "model": _chain_at_rest(design.poles, x[0] * design.poles[-1] / design.zeros[-1]),
            "input_filter": jnp.zeros(self.order - 1),
            "output_filter": _chain_at_rest(design.filter, x[0]),
        }
        return state | ({"regressor": jnp.zeros(count)} if self._degree == 2 else {})

    def _model_output(self, state: _State) -> Array:
        return self._design().zeros @ state["model"][self._degree - 1 :]

    def tracking_error(self, t: Array, x: Array, state: _State, r: Waveform) -> Array:
        return wrapped(x[:1] - self._model_output(state), r)

    def law(self, t: Array, x: Array, state: _State, r: Waveform) -> Action:
        design, wanted, model = self._design(), r(t), self._model_output(state)
        check_shape("reference", wanted, (1,), why="OutputFeedbackMRAC follows one number")
        # The reference is an angle too only if the model's steady gain is one.
        follows = jnp.abs(self.numerator[-1] / self.denominator[-1] - 1) <= 1e-6
        wanted = jnp.where(
            follows, wanted + (wrapped(wanted - model, r) - (wanted - model)), wanted
        )
        error = self.tracking_error(t, x, state, r)
        y, drive = model + error, design.per_reference * wanted
        omega = phi = jnp.concatenate([state["input_filter"], state["output_filter"], y, drive])
        rate = {}
        if self._degree == 2:
            phi = state["regressor"]
            rate["regressor"] = design.lead * (omega - phi)
        gain, features = self.eta * design.pace, phi / self.amplitude
        rate["gains"] = modified_rate(
            self.modifications,
            -gain * (error / self.amplitude) * features,
            weights=state["gains"],
            error=error,
            features=features,
            gain=gain,
        )
        v = state["gains"] @ omega
        if self._degree == 2:
            v += rate["gains"] @ phi / design.lead
        for name, polynomial, signal in (
            ("model", design.poles, drive[0]),
            ("input_filter", design.filter, v),
            ("output_filter", design.filter, y[0]),
        ):
            rate[name] = design.pace * _chain_rate(polynomial, state[name], signal)
        return Action(v / design.per_input, rate, {"model_output": model})

    def next_state(
        self, t: Array, x: Array, state: _State, r: Waveform, sample_time: Array
    ) -> _State:
        stepped = super().next_state(t, x, state, r, sample_time)
        kept = confined(self.modifications, stepped["gains"], weights=state["gains"])
        return stepped | {"gains": kept}  # type: ignore[no-any-return]


def _half_room(zeros: Any, poles: Any) -> Any:
    """Half of the lead at which (s + lead) zeros / poles stops being positive real far out."""
    return (poles[1] - (zeros[1] if zeros.size > 1 else 0)) / 2
