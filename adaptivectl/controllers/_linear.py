"""A linear compensator, continuous or discrete."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._errors import InputError, positive_number
from ..loop import Action, Controller, Real, Waveform
from ..loop._parameters import with_field
from ..loop._update import mean_growth
from ..plants._python_control import realised
from ..plants._state_space import direct_matrix, input_matrix, output_matrix, square_matrix
from ._state_feedback import deviation


class Linear(Controller):
    """z' = a z + b e, u = c z + d e, where e = r - y: unity negative feedback.

    y is the plant's leading outputs, one for each column of `b`, and z starts at zero.

    **Arguments:** `a`, `b`, `c`, `d`, the matrices, where one number for `d` is its diagonal;
    `fixed_sample_time`, which makes it discrete, z <- a z + b e, and is the loop's sample time.
    """

    a: Real
    b: Real
    c: Real
    d: Real = 0.0
    fixed_sample_time: float | None = eqx.field(default=None, static=True)

    def __check_init__(self) -> None:
        a = square_matrix("Linear's a", self.a)
        b = input_matrix("Linear's b", self.b, len(a))
        c = output_matrix("Linear's c", self.c, len(a))
        d = direct_matrix("Linear's d", self.d, (len(c), b.shape[1]))
        for field, matrix in zip("abcd", (a, b, c, d), strict=True):
            object.__setattr__(self, field, matrix)
        if self.fixed_sample_time is not None:
            positive_number("Linear's fixed_sample_time", self.fixed_sample_time)

    @classmethod
    def from_control(cls, system: Any) -> Self:
        """The controller for a python-control `StateSpace` or `TransferFunction` from e to u."""
        system, sample_time = realised(system)
        return cls(system.A, system.B, system.C, system.D, sample_time)

    def initial_state(self, t: Array, x: Array, r: Waveform) -> dict[str, Array]:
        if self.b.shape[1] > x.size:
            raise InputError(
                f"Linear takes {self.b.shape[1]} errors, but the plant has {x.size} output(s). "
                "Give b and d at most one column for each output."
            )
        return {"z": jnp.zeros(len(self.a))}

    def law(self, t: Array, x: Array, state: dict[str, Array], r: Waveform) -> Action:
        z, error = state["z"], -deviation(t, x, r)[: self.b.shape[1]]
        rate = self.a @ z + self.b @ error
        if self.fixed_sample_time is not None:  # the mean rate over a sample
            rate = (rate - z) / self.fixed_sample_time
        return Action(self.c @ z + self.d @ error, {"z": rate})

    def sampled(self, sample_time: Array) -> Self:
        """A held error reaches z half a sample late, which upsets a lead's balance with `d`. So
        the command reads the mean of z and of its next value.
        """
        if self.fixed_sample_time is not None:
            return self
        ahead = self.c @ mean_growth(sample_time * self.a) * (sample_time / 2)
        law = with_field(self, "c", self.c + ahead @ self.a)
        return with_field(law, "d", self.d + ahead @ self.b)

    def next_state(
        self, t: Array, x: Array, state: dict[str, Array], r: Waveform, sample_time: Array
    ) -> dict[str, Array]:
        rate = self.act(t, x, state, r).rate["z"]
        if self.fixed_sample_time is None:  # as the default does, but for any number of states
            rate = mean_growth(sample_time * self.a) @ rate
        return {"z": state["z"] + sample_time * rate}
