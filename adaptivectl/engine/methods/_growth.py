"""Keeps an implicit method from damping a mode that really grows.

A long implicit step wipes out any fast mode. Error control sees that only while the mode is large
enough to matter, so one that turns unstable after it has died away would never be heard from.
"""

from typing import Any

# A smaller real part than this share of the largest eigenvalue may be rounding.
_ROUNDING = 1e-12


def growing_pace(jacobians: Any, t1: Any, xp: Any) -> Any:
    """The largest modulus among the eigenvalues that would grow by a factor e in `t1`, or zero.

    A step no longer than its reciprocal follows them all. `xp` is NumPy, or JAX's.
    """
    poles = xp.linalg.eigvals(xp.where(xp.isfinite(jacobians), jacobians, 0))
    sizes = abs(poles)
    grows = (poles.real * t1 > 1) & (poles.real > _ROUNDING * sizes.max(-1, keepdims=True))
    return xp.where(grows, sizes, 0).max(-1)
