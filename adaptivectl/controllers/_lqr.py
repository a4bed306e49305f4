"""The linear-quadratic regulator of a plant's linearisation."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array

from .._errors import InputError, numbers
from ..loop import (
    ClosedLoop,
    Controller,
    Local,
    Plant,
    Positive,
    Real,
    Slope,
    Waveform,
    balancing,
    check_shape,
    in_batches,
    rank,
    revision,
    wrapped,
)

_TRIM_STEPS = 30


class LQR(Controller):
    """u = self.u - gain @ (x - self.x), clipped to plus or minus `limit`.

    The gain minimises the integral of dx' q dx + du' r du for the plant's linearisation, and is
    worked out once, here: sweeps and tuning reach `gain`, not `q` and `r`. A reference takes the
    place of the leading entries of `x`. For a gain that you already have, use `StateFeedback`.

    **Arguments:**

    - `model`: the nominal plant. Its whole state must be measured.
    - `q`, `r`: the weights, each a number, a diagonal or a matrix.
    - `x`: the state to hold. By default, the origin. Give it to the loop as its `target` too.
    - `u`: a first guess at the input that holds `x`, which is then solved for. By default, zero.
    - `limit`: one number, or one for each input.
    """

    gain: Real
    x: Real
    u: Real
    limit: Positive | None

    def __init__(
        self,
        model: Plant,
        q: Real = 1.0,
        r: Real = 1.0,
        *,
        x: Real | None = None,
        u: Real | None = None,
        limit: Positive | None = None,
    ) -> None:
        if not isinstance(model, Plant) or not model.input_names:
            raise InputError(f"LQR's model is {model!r}. Give an instance of a Plant with inputs.")
        if tuple(model.output_names) != tuple(model.state_names):
            raise InputError(
                f"LQR's model measures {tuple(model.output_names)}. Give one whose outputs are its "
                f"states, {tuple(model.state_names)}."
            )
        ClosedLoop(model)  # checks the plant's equations
        self.x = _vector("x", x, model.state_names)
        q = weight_matrix("LQR's q", q, len(model.state_names), definite=False)
        # Inputs in these units each cost one.
        per_cost = np.linalg.inv(
            np.linalg.cholesky(weight_matrix("LQR's r", r, len(model.input_names)))
        ).T
        self.u, a, b = _trimmed(model, self.x, _vector("u", u, model.input_names), per_cost)
        self.gain = per_cost @ _optimal_gain(a, b @ per_cost, q)
        self.limit = limit

    def law(self, t: Array, x: Array, state: None, r: Waveform) -> Array:
        check_shape("What LQR measures", x, self.x.shape, why="its model's state")
        wanted = jnp.concatenate([r(t), self.x[r(t).size :]])[: x.size] if r.given else self.x
        u = jnp.asarray(self.u - self.gain @ wrapped(x - wanted, r))
        if self.limit is None:
            return u
        check_shape("LQR's limit", self.limit, (), u.shape)
        return jnp.clip(u, -self.limit, self.limit)


def _vector(name: str, value: Any, names: tuple[str, ...]) -> np.ndarray:
    vector = np.zeros(len(names)) if value is None else np.atleast_1d(numbers(name, value))
    check_shape(f"LQR's {name}", vector, (len(names),), why=f"one for each of {tuple(names)}")
    return vector


def weight_matrix(name: str, value: Any, size: int, *, definite: bool = True) -> np.ndarray:
    """The symmetric matrix of a quadratic form, from a number, a diagonal or a matrix."""
    given = numbers(name, value)
    check_shape(name, given, (), (size,), (size, size))
    matrix = given if given.ndim == 2 else given * np.eye(size)
    matrix = (matrix + matrix.T) / 2
    sizes = np.sqrt(np.abs(np.diag(matrix)))
    unweighted, sizes = sizes == 0, np.where(sizes > 0, sizes, 1)
    least = np.linalg.eigvalsh(matrix / np.outer(sizes, sizes))[0]
    if matrix[unweighted].any() or (least <= 0 if definite else least < -1e-12):
        kind = "definite" if definite else "semidefinite"
        raise InputError(f"{name} is {given.tolist()}. Give a positive {kind} matrix.")
    return matrix


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, None, 0))
def _local(model: Plant, revision: int, point: Array) -> Local:
    def rate(point: Array) -> Array:
        x, u = jnp.split(point, [len(model.state_names)])
        return jnp.atleast_1d(jnp.asarray(model.dynamics(jnp.zeros(()), x, u), float))

    return Local.of(rate, point)


def _trimmed(
    model: Plant, x: np.ndarray, u: np.ndarray, per_cost: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The input that holds the plant at `x`, by Gauss-Newton steps, with A and B there.

    Where many do, it is the nearest to `u` by its cost.
    """
    look = functools.partial(in_batches, functools.partial(_local, model, revision(model)))
    for _ in range(_TRIM_STEPS):
        point = np.append(np.asarray(x), u)
        rate, _, terms = (part[0] for part in look(point[None]))
        a, b = np.hsplit(Slope.at(look, point).matrix, [x.size])
        if not all(np.isfinite(part).all() for part in (rate, a, b)):
            break
        # Only spare inputs need the units of their cost.
        basis = np.diag(balancing(b)[1]) if rank(b) == u.size else per_cost
        reach, effort = np.abs(b @ basis).sum(axis=1), np.abs(np.linalg.solve(basis, u)).max()
        needed = np.abs(rate[reach > 0]) / reach[reach > 0]
        units = terms + reach * (effort or needed.max(initial=0))
        units = np.where(units > 0, units, 1)
        correction = np.linalg.lstsq(b @ basis / units[:, None], rate / units)[0]
        if (np.abs(b @ basis @ correction) <= 1e-12 * units).all():
            # Loose enough for a state that was typed to a few digits.
            if (np.abs(rate) <= 1e-4 * terms + 1e-12 * units * (reach > 0)).all():
                return u, a, b
            break
        u = u - basis @ correction
    raise InputError(
        f"No input was found that holds {type(model).__name__} at x = {x.tolist()}, with finite "
        f"derivatives: its rate there is {rate.tolist()}. Give LQR an equilibrium as x."
    )


def _optimal_gain(a: np.ndarray, b: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The gain for inputs of unit cost. The Riccati equation is solved in units of its own."""
    hamiltonian = np.block([[a, b @ b.T], [q, a.T]])
    pace = np.abs(np.linalg.eigvals(np.abs(hamiltonian))).max() or 1.0
    np.fill_diagonal(hamiltonian, 0)  # which scaling cannot change, and would stop it short
    factors = scipy.linalg.matrix_balance(hamiltonian, permute=False, separate=True)[1][0]
    sizes = np.sqrt(factors[: len(a)] / factors[len(a) :])
    a, b = a * sizes / sizes[:, None] / pace, b / sizes[:, None] / np.sqrt(pace)
    q = q * np.outer(sizes, sizes) / pace
    try:
        gain = b.T @ scipy.linalg.solve_continuous_are(a, b, q, np.eye(b.shape[1]))
        poles = np.linalg.eigvals(a - b @ gain)
        if poles.real.max() < -1e-12 * np.abs(poles).max():
            return np.asarray(gain * np.sqrt(pace) / sizes)
    except np.linalg.LinAlgError:
        pass
    raise InputError(
        "LQR has no stabilising gain. Give a model whose inputs reach every mode that is not "
        "stable, and a q that weights every mode on the imaginary axis."
    )
