"""The single neuron's slow model, u = -sum(x / c), and what follows from it."""

import dataclasses
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from .._errors import InputError, numbers
from ..analysis.linear._linearise import Linearisation, linearise
from ..analysis.linear._rest import Equations
from ..controllers import SingleNeuron, StateFeedback
from ..loop import ClosedLoop, Plant, check_shape, rank
from ..runs._plan import check_loop

_HIGHEST_ORDER = 50


class RouthHurwitz(NamedTuple):
    """The Routh-Hurwitz test of a slow model. It is true if that model is stable.

    **Attributes:** `polynomial`, highest power first; `column`, the first column of its Routh
    array, cut short at a zero; `poles`; `is_stable`.
    """

    polynomial: np.ndarray
    column: np.ndarray
    poles: np.ndarray
    is_stable: bool

    def __bool__(self) -> bool:
        return self.is_stable

    def __repr__(self) -> str:
        verdict = "Hurwitz" if self.is_stable else "Not Hurwitz: the slow model is not stable"
        column = ", ".join(f"{entry:.4g}" for entry in self.column)
        return f"{verdict}. Routh column {column}; rightmost pole {self.poles[-1]:.4g}."


def routh_hurwitz(c: Any, plant: Plant | None = None) -> RouthHurwitz:
    """Test whether `c` gives a stable slow model, on a chain of integrators or on `plant`.

    For a chain the polynomial is z^n + z^(n-1) / c_n + ... + 1 / c_1, and the test is exact.
    A plant is linearised at the origin.
    """
    c = _listed("c", numbers("c", c))
    if (c <= 0).any():
        raise InputError(f"c is {c.tolist()}. Give numbers above zero.")
    if plant is None:
        # The decimals as typed, so that a design on the boundary is not rounded off it.
        polynomial = [Fraction(1), *(1 / Fraction(str(value)) for value in c[::-1])]
    else:
        a, b = _plant_matrices(plant, "c", c)
        polynomial = [Fraction(value) for value in np.poly(a - np.outer(b, 1 / c))]
    upper: list[Fraction] = polynomial[0::2]
    lower: list[Fraction] = polynomial[1::2]
    column = [upper[0]]
    while lower:
        column.append(lower[0])
        if not lower[0]:
            break
        pairs = zip(upper[1:], [*lower[1:], Fraction(0)], strict=False)
        upper, lower = lower, [above - upper[0] / lower[0] * below for above, below in pairs]
    coefficients = np.array(polynomial, float)
    poles = np.sort_complex(np.roots(coefficients))
    return RouthHurwitz(coefficients, np.array(column, float), poles, min(column) > 0)


def c_from_poles(poles: Any, plant: Plant | None = None) -> np.ndarray:
    """The `c` that gives the slow model these poles, on a chain of integrators or on `plant`."""
    given = poles
    try:
        poles = np.asarray(poles, complex)
    except (TypeError, ValueError):
        raise InputError(f"poles is {given!r}. Give a list of numbers.") from None
    poles = _listed("poles", poles)
    if not (np.isfinite(poles).all() and (poles.real < 0).all()):
        raise InputError(f"poles is {given!r}. Give finite poles with negative real parts.")
    polynomial = np.poly(poles)
    if (np.abs(polynomial.imag) > 1e-9 * np.abs(polynomial.real)).any():
        raise InputError(f"poles is {given!r}. Give each complex pole with its conjugate.")
    gain = polynomial.real[:0:-1]
    if plant is not None:
        gain = _ackermann(*_plant_matrices(plant, "poles", poles), polynomial.real)
    if (gain <= 0).any():
        raise InputError(
            f"These poles need the gains {gain.tolist()}, and 1 / c must be above zero. Give "
            "faster poles, or change the sign of the states whose gains are negative."
        )
    return 1 / gain


def _listed(name: str, values: np.ndarray) -> np.ndarray:
    values = np.atleast_1d(values)
    if values.ndim > 1 or not 1 <= values.size <= _HIGHEST_ORDER:
        raise InputError(
            f"{name} has shape {values.shape}. Give one for each state, {_HIGHEST_ORDER} at most."
        )
    return values


def _plant_matrices(plant: Plant, name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(plant, Plant) or len(plant.input_names) != 1:
        raise InputError(f"plant is {plant!r}. Give an instance of a Plant with one input.")
    check_shape(name, values, (len(plant.state_names),), why="one number for each state")
    model = _at_goal(ClosedLoop(plant))
    check_shape("The plant's output matrix", model.C, model.A.shape, why="the whole state")
    if rank(model.C) < len(model.A):
        raise InputError("The plant's outputs do not show its whole state. Give one whose do.")
    # In the coordinates of the outputs, which are what the neuron weighs.
    return model.C @ model.A @ np.linalg.inv(model.C), model.C @ model.B[:, 0]


def _ackermann(a: np.ndarray, b: np.ndarray, polynomial: np.ndarray) -> np.ndarray:
    """The gain that places the poles. SciPy's `place_poles` refuses repeated ones."""
    powers = np.array([np.linalg.matrix_power(a, k) for k in range(len(a) + 1)])
    reachable = (powers[:-1] @ b).T
    if rank(reachable) < len(a):
        raise InputError("The plant's input does not reach every state, so no c places its poles.")
    return np.linalg.solve(reachable, np.tensordot(polynomial[::-1], powers, 1))[-1]


def slow_model(loop: ClosedLoop) -> ClosedLoop:
    """The loop with its neuron replaced by u = -sum(x / c), which it approaches as eta grows.

    That input is not bounded, so the two agree only while it stays within plus or minus 1.
    """
    check_loop(loop)
    if not isinstance(loop.controller, SingleNeuron):
        raise InputError(
            f"The loop's controller is {type(loop.controller).__name__}. Give a loop under a "
            "SingleNeuron."
        )
    return dataclasses.replace(loop, controller=StateFeedback(1 / loop.controller.c))


def _at_goal(loop: ClosedLoop, *, broken: bool = False) -> Linearisation:
    goal = Equations.checked(loop, 0.0).goal
    model = linearise(loop, goal, broken=broken)
    if not model.is_equilibrium or np.abs(model.u).max() > 1e-9:
        raise InputError(
            f"The loop does not rest at x = {goal.tolist()} with zero input, which this analysis "
            "assumes. Shift the plant's state and input so that it does, or use `equilibria`."
        )
    return model


def stable_slow_model(loop: ClosedLoop) -> Linearisation:
    """The slow model's linearisation at the goal, refused unless it is stable."""
    model = _at_goal(slow_model(loop))
    if not model.is_smooth:
        raise InputError(
            f"The loop has a kink or a jump at x = {model.x.tolist()}, so no linear model "
            "describes it. Smooth that, or sample the region with `region_of_attraction`."
        )
    if model.stability != "stable":
        raise InputError(
            f"controller.c is {loop.controller.c.tolist()}, which is not Hurwitz: the slow model "  # type: ignore[union-attr]
            f"has a pole at {model.poles[-1]:.4g}. Give another, such as one from `c_from_poles`."
        )
    return model


def smallest_learning_rate(loop: ClosedLoop) -> float:
    """The eta above which the loop is stable when linearised at zero weights. It may be 0.

    Only the bias learns there, which puts the lag eta / (z + eta) into the slow model. So the
    polynomial is z a(z) + eta p(z), where a is the plant's and p is the slow model's. Below this
    rate the loop bursts, and may still converge once its weights have learnt a stabilising gain.
    """
    closed = Polynomial(np.poly(stable_slow_model(loop).A)[::-1])
    opened = Polynomial(np.poly(_at_goal(slow_model(loop), broken=True).A)[::-1])
    # A pole crosses the axis at z = j w where -z a(z) / p(z) is real, at that value of eta.
    z = Polynomial([0, 1])
    odd = (z * opened * closed(-z)).coef[1::2]
    odd = np.trim_zeros(odd, "f")
    squares = Polynomial(odd).roots() if odd.size else np.zeros(0)
    real = (np.abs(squares.imag) <= 1e-7 * np.abs(squares)) & (squares.real < 0)
    crossings = 1j * np.sqrt(-squares[real].real)
    return float(np.max((-crossings * opened(crossings) / closed(crossings)).real, initial=0.0))
