"""The continuous system whose zero-order-hold discretisation is a given discrete one."""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from .._errors import InputError

_VANISHED = 1e-12
_EXACT = 1e-10
_WIDEST_SWING = 1e3


def continuous_equivalent(
    a: np.ndarray, b: np.ndarray, sample_time: float
) -> tuple[np.ndarray, np.ndarray]:
    """The matrices of x' = A x + B u, which under a held input steps as x <- a x + b u.

    They are a logarithm of [[a, b], [0, I]]. A pole at zero has none, and becomes a mode that dies
    out within a sample. A negative pole has no real one: it becomes half a turn each sample,
    through an extra state. Extra states come last, and are zero at every sample.
    """
    states, inputs = b.shape
    sizes = _sizes(a, b)
    step = np.block([[a, b], [np.zeros((inputs, states)), np.eye(inputs)]]) * sizes / sizes[:, None]
    identity = np.eye(len(step))
    dead, _ = _projector(step, lambda pole: abs(pole) <= _VANISHED)
    flipped, basis = _projector(step, _is_negative)
    if (np.abs(np.linalg.eigvals(basis.T @ step @ basis)) >= 1).any():
        raise InputError(
            "system has a real pole at or below -1, which no continuous plant can follow under "
            "feedback. Give the continuous plant, or one discretised at a shorter sample time."
        )
    tame = step @ (identity - dead - 2 * flipped) + dead
    logarithm = scipy.linalg.logm(tame).real + 1.25 * np.log(_VANISHED) * dead
    whole = np.block(
        [
            [logarithm, -np.pi * basis],
            [np.pi * basis.T @ flipped, basis.T @ logarithm @ basis],
        ]
    )
    scale = np.abs(step).max()
    miss = np.abs(scipy.linalg.expm(whole)[: len(step), : len(step)] - step).max()
    swing = np.abs(scipy.linalg.expm(whole / 2)).max()
    if not (miss <= _EXACT * scale and swing <= _WIDEST_SWING * scale):
        raise InputError(
            "system has repeated poles at or near z = 0, which no continuous plant has. If they "
            "are a dead time of n samples, take it out of the system and give "
            "Hardware(delay=n * dt). If zeros cancel them, give system.minreal(). Otherwise give "
            "the continuous plant."
        )
    kept = np.r_[:states, len(step) : len(whole)]
    sizes = np.pad(sizes, (0, len(whole) - len(step)), constant_values=sizes[:states].max())
    rates = (whole * sizes[:, None] / sizes)[kept] / sample_time
    return rates[:, kept], rates[:, states : len(step)]


def _sizes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Units for the states and the inputs: how far a pulse moves each state, and that pulse."""
    pulse = np.abs([np.linalg.matrix_power(a, k) @ b for k in range(len(a))]).max(axis=0)
    states = np.where(pulse.any(axis=1), pulse.max(axis=1, initial=0), 1)
    shares = (pulse / states[:, None]).max(axis=0)
    return np.append(states, 1 / np.where(shares > 0, shares, 1))


def _is_negative(pole: complex) -> bool:
    # With room for rounding, which splits a repeated pole into a complex pair.
    return abs(pole) > _VANISHED and abs(pole.imag) < -0.01 * pole.real


def _projector(
    matrix: np.ndarray, chosen: Callable[[complex], bool]
) -> tuple[np.ndarray, np.ndarray]:
    """The projection on the chosen modes along the others, and an orthonormal basis of them."""
    form, vectors, count = scipy.linalg.schur(matrix, sort=lambda re, im: chosen(complex(re, im)))
    basis = vectors[:, :count]
    if not count:
        return np.zeros_like(matrix), basis
    coupling = scipy.linalg.solve_sylvester(
        form[:count, :count], -form[count:, count:], form[:count, count:]
    )
    return basis @ np.hstack([np.eye(count), coupling]) @ vectors.T, basis
