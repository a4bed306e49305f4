"""One side of a `Box`: a range, or a SciPy distribution."""

from typing import Any

import numpy as np

from .._errors import InputError, numbers

_QUARTILES = np.array([0.25, 0.5, 0.75])
# The quantiles at 0 and 1 may be infinite.
_EDGE = np.finfo(float).epsneg


class Distribution:
    """A distribution of one number, from either of SciPy's interfaces."""

    def __init__(self, label: str, given: Any) -> None:
        self._quantile = given.icdf if hasattr(given, "icdf") else given.ppf
        self._name = getattr(getattr(given, "dist", given), "name", type(given).__name__)
        try:
            usable = np.ndim(self(0.5)) == 0 and np.isfinite(self(_QUARTILES)).all()
        except TypeError:  # a family whose parameters are still to be given
            usable = False
        if not usable:
            raise InputError(
                f"{label} is a distribution with no single finite median. Give it one valid "
                "number for each parameter, as in scipy.stats.norm(1, 0.1)."
            )

    def __call__(self, shares: Any) -> np.ndarray:
        """The values below which these shares of it lie."""
        return np.asarray(self._quantile(np.clip(shares, _EDGE, 1 - _EDGE)), float)

    def __repr__(self) -> str:
        return f"{self._name} with quartiles {self(_QUARTILES).tolist()}"


Side = tuple[float, float] | Distribution


def checked_side(label: str, given: Any) -> Side:
    if hasattr(given, "icdf") or hasattr(given, "ppf"):
        return Distribution(label, given)
    if hasattr(given, "rvs"):
        raise InputError(
            f"{label} is a distribution of several numbers. Draw from it, and give the columns "
            "to Points."
        )
    pair = numbers(label, given)
    if pair.shape != (2,) or pair[0] > pair[1]:
        raise InputError(
            f"{label} is {given!r}. Give (low, high), in that order, or a SciPy distribution."
        )
    return float(pair[0]), float(pair[1])
