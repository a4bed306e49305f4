"""Integrates batches of ODEs. Knows nothing about control."""

from ._batch import Batch, Engine, Execution, Precision, Progress
from ._cubic import Cubic
from ._diffrax import solve
from ._supervision import Accuracy, is_traced, positive_scalar
from ._switches import Watched
from ._system import Ending, Reason, Span, System, choose, greater, lesser

__all__ = [
    "Accuracy",
    "Batch",
    "Cubic",
    "Ending",
    "Engine",
    "Execution",
    "Precision",
    "Progress",
    "Reason",
    "Span",
    "System",
    "Watched",
    "choose",
    "greater",
    "is_traced",
    "lesser",
    "positive_scalar",
    "solve",
]
