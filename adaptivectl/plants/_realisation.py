"""A transfer function as a state-space model whose states are about as large as its output."""

import numpy as np

from .._errors import InputError

# States that are within this factor of the right size are left as python-control has them.
_NEAR_ENOUGH = 16


def companion_form(
    numerator: np.ndarray, denominator: np.ndarray, *, discrete: bool
) -> tuple[np.ndarray, ...]:
    """A, B, C and D in controllable canonical form, with each state scaled by a power of two.

    SciPy's `tf2ss` gives the same form, but takes leading coefficients below 1e-14 for zero.
    """
    order = len(denominator) - 1
    if len(numerator) > len(denominator):
        raise InputError(
            f"system has {len(numerator) - 1} zero(s) and {order} pole(s). Give a proper transfer "
            "function (filter any derivative), or a StateSpace."
        )
    top = np.pad(numerator, (order + 1 - len(numerator), 0)) / denominator[0]
    bottom = denominator / denominator[0]
    a, b, c = np.eye(order, k=-1), np.eye(order, 1), top[1:] - top[0] * bottom[1:]
    a[:1] = -bottom[1:]
    sizes = np.ones(order)
    if c.any():
        if not discrete:  # each state is the integral of the last
            sizes = 1 / np.cumprod(_corner_frequencies(top, bottom))
        sizes = np.exp2(np.round(np.log2(sizes / np.abs(c * sizes).max())))
        if (np.abs(np.log(sizes)) <= np.log(_NEAR_ENOUGH)).all():
            sizes = np.ones(order)
    return a * sizes / sizes[:, None], b / sizes[:, None], (c * sizes)[None], top[:1, None]


def _corner_frequencies(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """The size of each pole, fastest first. An integrator counts as the slowest corner there is.

    A chain of integrators has none, and gets the frequency at which its gain is one.
    """
    poles, zeros = (np.abs(np.roots(polynomial)) for polynomial in (bottom, top))
    corners = np.concatenate([poles[poles > 0], zeros[zeros > 0]])
    lead = np.flatnonzero(top)[-1]
    slowest = corners.min() if corners.size else abs(top[lead]) ** (1 / lead)
    return np.sort(np.where(poles > 0, poles, slowest))[::-1]
