"""Integrates batches of ODEs. Knows nothing about control."""

from ..compiler import Census, Formula, Recipe
from ._diffrax import solve
from ._gauge import resolution
from ._rounding import term_sizes
from ._supervision import Accuracy, positive_scalar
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
from .backends._backends import Rows, full_precision
from .backends._batch import Batch, Engine, Execution, Precision, Progress
from .backends._halt import interruptibly
from .backends._host import on_host
from .derivatives._switches import Watched
from .derivatives._ties import postponed, timing_leaves
from .events._dependence import is_affine
from .methods._curves import Quintic, largest_size, may_exceed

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
