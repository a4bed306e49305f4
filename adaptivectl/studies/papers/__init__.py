"""Runs each paper's simulations, and compares the results with what it published."""

from ._comparison import Claim, Verdict
from ._reproduce import PAPERS, reproduce

__all__ = ["PAPERS", "Claim", "Verdict", "reproduce"]
