"""Nested saturations for a chain of integrators."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..loop import Controller, Positive, Waveform, check_shape
from ._state_feedback import deviation


class NestedSaturation(Controller):
    """Nested saturations, after Teel (1992), for a plant that is near a chain of n integrators.

        q_i = sum_j binomial(n - i, j) x_(i + j)
        u = -q_n - gain sat_1((q_(n-1) + sat_2(q_(n-2) + ... + sat_(n-1)(q_1))) / gain)

    sat_k clips to plus or minus `levels[k - 1]`. For n = 4 this is eq. 35 of "Asymptotic
    Stabilization of Chain Integrator Systems via Adaptive Neural Control". While nothing
    saturates, every pole of the chain is at -1. With a reference, x is measured from it.

    **Arguments:**

    - `levels`: n - 1 of them, outermost first. Teel's proof needs each below half of the last.
    - `gain`: it scales the outermost level.
    - `limit`: a bound on u. Without it, the term q_n is not bounded.
    """

    levels: Positive
    gain: Positive = 1.0
    limit: Positive | None = None

    def __check_init__(self) -> None:
        check_shape("NestedSaturation's gain", self.gain, ())
        if self.limit is not None:
            check_shape("NestedSaturation's limit", self.limit, ())

    def law(self, t: Array, x: Array, state: None, r: Waveform) -> Array:
        n, levels = x.size, jnp.atleast_1d(self.levels)
        check_shape("NestedSaturation's levels", levels, (n - 1,), why="one fewer than the states")
        binomials = [[0] * i + [math.comb(n - 1 - i, j) for j in range(n - i)] for i in range(n)]
        q = np.array(binomials, float) @ deviation(t, x, r)
        total = q[0]
        for depth in reversed(range(n - 1)):
            level = levels[depth] if depth else self.gain * levels[0]
            total = q[n - 1 - depth] + jnp.clip(total, -level, level)
        return -total if self.limit is None else jnp.clip(-total, -self.limit, self.limit)
