"""The coefficients of the polynomials that stand in for elementary functions."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

# Beyond the second figure, erfc is zero in any precision.
ERFC_CENTRE, ERFC_END = 4.0, 28.0


@functools.cache
def economised(term: Callable[[int], Fraction], low: float, high: float, count: int) -> list[float]:
    """`count` coefficients that stand in for the power series `term` on [low, high]."""
    coefficients = [term(k) for k in range(count + 20)]
    scale, shift = 2 / Fraction(high - low), -Fraction(high + low) / Fraction(high - low)
    chebyshev: list[list[Any]] = [[Fraction(1)], [shift, scale]]
    while len(chebyshev) < len(coefficients):
        last, before = [*chebyshev[-1], 0], [*chebyshev[-2], 0, 0]
        raised = [0, *chebyshev[-1]]
        chebyshev.append(
            [2 * (shift * a + scale * r) - b for a, r, b in zip(last, raised, before, strict=True)]
        )
    while len(coefficients) > count:
        *lower, leading = chebyshev[len(coefficients) - 1]
        excess = coefficients.pop() / leading
        coefficients = [c - excess * t for c, t in zip(coefficients, lower, strict=True)]
    return [float(c) for c in coefficients]


def exp_tail(k: int) -> Fraction:
    return Fraction(1, math.factorial(k + 2))


def sin_tail(k: int) -> Fraction:
    return Fraction((-1) ** (k + 1), math.factorial(2 * k + 3))


def asin_tail(k: int) -> Fraction:
    return Fraction(math.comb(2 * k + 2, k + 1), 4 ** (k + 1) * (2 * k + 3))


def atanh_tail(k: int) -> Fraction:
    return Fraction(1, 2 * k + 3)


def atan_tail(k: int) -> Fraction:
    return (-1) ** (k + 1) * atanh_tail(k)


def erf_over_x(k: int) -> Fraction:
    return Fraction((-1) ** k, math.factorial(k) * (2 * k + 1)) * Fraction(2 / math.sqrt(math.pi))


@functools.cache
def scaled_erfc(count: int) -> list[float]:
    """(1 + 2x) exp(x^2) erfc(x), which is nearly flat, in powers of (x - centre) / (x + centre)."""
    from scipy.special import erfcx

    place = np.cos(np.linspace(0, np.pi, 4001)[1:])
    x = ERFC_CENTRE * (1 + place) / (1 - place)
    wanted, fitted = (1 + 2 * x) * erfcx(x), np.zeros(count)
    for _ in range(2):  # the second pass fits the rounding of the first
        missing = wanted - np.polynomial.chebyshev.chebval(place, fitted)
        fitted += np.polynomial.chebyshev.chebfit(place, missing, count - 1)
    return list(np.polynomial.chebyshev.cheb2poly(fitted))
