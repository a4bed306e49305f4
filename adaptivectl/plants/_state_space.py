"""A linear plant."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._errors import InputError
from ..loop import Plant, Real, check_shape
from ._python_control import chosen_names, realised


def square_matrix(label: str, value: Array) -> Array:
    """`value` as a square matrix. One number will do for one state."""
    matrix = jnp.atleast_2d(value)
    check_shape(label, matrix, (len(matrix),) * 2, why="(states, states)")
    return matrix


def input_matrix(label: str, value: Array, states: int) -> Array:
    """`value` with a row for each state. A flat list is the column of a single input."""
    matrix = value.reshape(-1, 1) if value.ndim < 2 else value
    check_shape(label, matrix, (states, matrix.shape[1]), why="(states, inputs)")
    return matrix


def output_matrix(label: str, value: Array, states: int) -> Array:
    """`value` with a column for each state. A flat list is the row of a single output."""
    matrix = jnp.atleast_2d(value)
    check_shape(label, matrix, (len(matrix), states), why="(outputs, states)")
    return matrix


def direct_matrix(label: str, value: Array, shape: tuple[int, int]) -> Array:
    """`value` with this shape. One number stands for the diagonal."""
    matrix = jnp.atleast_2d(value) if value.ndim else value * jnp.eye(*shape)
    check_shape(label, matrix, shape, why="(rows of c, columns of b)")
    return matrix


def _numbered(letter: str, count: int) -> tuple[str, ...]:
    if count == 1 and letter != "x":
        return (letter,)
    return tuple(f"{letter}{position + 1}" for position in range(count))


class StateSpace(Plant):
    """x' = a x + b u, y = c x + d u. The controller sees y or, with no `c`, the whole state.

    **Arguments:**

    - `a`, `b`, `c`: the matrices. For one input `b` may be a flat list, and `c` for one output.
    - `d`: the direct feedthrough, if there is any. One number stands for its diagonal.
    - `state_names`, `input_names`, `output_names`: by default x1, x2, ...; u, or u1, u2, ...;
      and y, or y1, y2, ....
    - `fixed_sample_time`: the only sample time at which the model holds, if there is one.
    """

    a: Real
    b: Real
    c: Real | None = None
    state_names: tuple[str, ...] = ()
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    fixed_sample_time: float | None = eqx.field(default=None, static=True)
    d: Real | None = None

    def __check_init__(self) -> None:
        a = square_matrix("StateSpace's a", self.a)
        b = input_matrix("StateSpace's b", self.b, len(a))
        c = None if self.c is None else output_matrix("StateSpace's c", self.c, len(a))
        states = self.state_names or _numbered("x", len(a))
        names = {
            "state_names": (states, len(a)),
            "input_names": (_numbered("u", b.shape[1]), b.shape[1]),
            "output_names": (states, len(a)) if c is None else (_numbered("y", len(c)), len(c)),
        }
        for field, (default, count) in names.items():
            given = getattr(self, field) or default
            if len(given) != count:
                raise InputError(f"StateSpace's {field} is {given!r}. Give {count} name(s).")
            object.__setattr__(self, field, given)
        shape = len(self.output_names), b.shape[1]
        d = None if self.d is None else direct_matrix("StateSpace's d", self.d, shape)
        for field, matrix in zip("abcd", (a, b, c, d), strict=True):
            object.__setattr__(self, field, matrix)

    @classmethod
    def from_control(cls, system: Any) -> Self:
        """The plant for a python-control `StateSpace` or `TransferFunction`.

        A discrete system becomes the continuous plant that equals it at the samples, and fixes the
        loop's sample time. Each negative real pole adds a state, which is zero at the samples.
        """
        system, sample_time = realised(system)
        if not system.nstates:
            raise InputError(
                f"system is the gain {system.D.tolist()}, and a plant needs a state. Put the "
                "sensor's lag in series with it, as in system * control.tf(1, [0.001, 1]), or one "
                "sample of delay if it is discrete."
            )
        a, b, c, states = system.A, system.B, system.C, chosen_names(system.state_labels)
        if sample_time is not None:
            from ._equivalent import continuous_equivalent  # it imports SciPy

            a, b = continuous_equivalent(a, b, sample_time)
            extra = len(a) - system.nstates
            c = np.pad(c, ((0, 0), (0, extra)))
            states = states or _numbered("x", system.nstates)
            states += tuple(f"extra{position + 1}" for position in range(extra))
        inputs, outputs = chosen_names(system.input_labels), chosen_names(system.output_labels)
        return cls(
            a, b, c, states, inputs, outputs, sample_time, system.D if np.any(system.D) else None
        )

    def dynamics(self, t: Array, x: Array, u: Array) -> Array:
        return self.a @ x + self.b @ u

    @property
    def has_feedthrough(self) -> bool:
        if type(self).outputs is not StateSpace.outputs:
            return super().has_feedthrough
        return self.d is not None

    def outputs(self, t: Array, x: Array, u: Any = None) -> Array:
        measured = x if self.c is None else self.c @ x
        return measured if self.d is None else measured + self.d @ u
