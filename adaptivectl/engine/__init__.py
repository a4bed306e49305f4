"""Integrates batches of ODEs. Knows nothing about control."""

from ..compiler import Census, Formula, Recipe
from ._backends import Rows, full_precision
from ._batch import Batch, Engine, Execution, Precision, Progress
from ._curves import Quintic, largest_size, may_exceed
from ._dependence import is_affine
from ._diffrax import solve
from ._gauge import resolution
from ._halt import interruptibly
from ._host import on_host
from ._rounding import term_sizes
from ._supervision import Accuracy, positive_scalar
from ._switches import Watched
from ._system import (
    Ending,
    Reason,
    Sizes,
    Span,
    System,
    choose,
    choose_lazily,
    frozen,
    greater,
    is_traced,
    lesser,
    random_shares,
)
from ._ties import postponed, timing_leaves

__all__ = [
    "Accuracy",
    "Batch",
    "Census",
    "Ending",
    "Engine",
    "Execution",
    "Formula",
    "Precision",
    "Progress",
    "Quintic",
    "Reason",
    "Recipe",
    "Rows",
    "Sizes",
    "Span",
    "System",
    "Watched",
    "choose",
    "choose_lazily",
    "frozen",
    "full_precision",
    "greater",
    "interruptibly",
    "is_affine",
    "is_traced",
    "largest_size",
    "lesser",
    "may_exceed",
    "on_host",
    "positive_scalar",
    "postponed",
    "random_shares",
    "resolution",
    "solve",
    "term_sizes",
    "timing_leaves",
]
