"""The graph read as real arithmetic, and enclosed over boxes by native code."""

from ._calculus import Expansion, derivative, mean_value, substituted
from ._polynomials import collected, monomials, multiplied_out
from ._reading import read
from ._slopes import Slopes, along_rays
from ._tape import Tape
from ._terms import Term, Terms, ordered, rounded

__all__ = [
    "Expansion",
    "Slopes",
    "Tape",
    "Term",
    "Terms",
    "along_rays",
    "collected",
    "derivative",
    "mean_value",
    "monomials",
    "multiplied_out",
    "ordered",
    "read",
    "rounded",
    "substituted",
]
