"""Integrates batches of ODEs. Knows nothing about control."""

from ._backends import full_precision
from ._batch import Batch, Engine, Execution, Precision, Progress
from ._curves import Quintic, may_exceed
from ._diffrax import solve
from ._supervision import Accuracy, is_traced, positive_scalar
from ._switches import Watched
from ._system import Ending, Reason, Span, System, choose, choose_lazily, greater, lesser
from ._ties import postponed, timing_leaves

__all__ = [
    "Accuracy",
    "Batch",
    "Ending",
    "Engine",
    "Execution",
    "Precision",
    "Progress",
    "Quintic",
    "Reason",
    "Span",
    "System",
    "Watched",
    "choose",
    "choose_lazily",
    "full_precision",
    "greater",
    "is_traced",
    "lesser",
    "may_exceed",
    "positive_scalar",
    "postponed",
    "solve",
    "timing_leaves",
]
