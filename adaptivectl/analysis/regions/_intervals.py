"""Confidence intervals for a share of random or Sobol points."""

from typing import Any

import numpy as np

from ..._errors import InputError, positive_number
from ...runs._sampling import SCRAMBLES

# Counts are whole numbers, so every scramble can give the same one by luck. This much is added
# to their sum of squares, which keeps the interval honest when they do.
_LEAST_SCATTER = 2.0


def checked_confidence(confidence: Any) -> float:
    if positive_number("confidence", confidence) >= 1:
        raise InputError(f"confidence is {confidence!r}. Give a number below 1, such as 0.95.")
    return float(confidence)


def interval(
    hits: np.ndarray, samples: int, sampling: str, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """The bounds on a share, from its `hits` in each scramble, along the last axis.

    For random points it is Clopper and Pearson's interval. For Sobol points it is the same at
    the number of random points that would be as precise:
    Student's interval over the scrambles, but sound near 0 and 1 too.
    """
    from scipy import special

    tail = (1 - confidence) / 2
    share = hits.sum(axis=-1) / samples
    size = np.full_like(share, samples)
    if sampling == "sobol" and samples > SCRAMBLES:
        sizes = (samples - np.arange(SCRAMBLES) + SCRAMBLES - 1) // SCRAMBLES
        scatter = np.sum((hits - share[..., None] * sizes) ** 2, axis=-1) + _LEAST_SCATTER
        variance = scatter * SCRAMBLES / (SCRAMBLES - 1) / float(samples) ** 2
        variance *= (special.stdtrit(SCRAMBLES - 1, tail) / special.ndtri(tail)) ** 2
        size = np.where((share > 0) & (share < 1), share * (1 - share) / variance, size)
    yes, no = share * size, (1 - share) * size
    return (
        np.where(yes > 0, special.betaincinv(yes, no + 1, tail), 0.0),
        np.where(no > 0, 1 - special.betaincinv(no, yes + 1, tail), 1.0),
    )
