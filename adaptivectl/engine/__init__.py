"""Integrates batches of ODEs. Knows nothing about control."""

from ..compiler import Census, Formula, Recipe
from ._diffrax import solve
from ._gauge import resolution
from ._rounding import term_sizes
from ._supervision import Accuracy, positive_scalar
from ._system import (
    Ending,
    Event,
    Leeway,
    Passed,
    Sizes,
    Span,
    Stop,
    System,
    choose,
    choose_lazily,
    frozen,
    greater,
    is_traced,
    lesser,
    random_shares,
)
from .adjoint._course import Reversible
from .backends._backends import Rows, full_precision
from .backends._batch import Batch, Engine, Execution, Precision, Progress
from .backends._halt import interruptibly
from .backends._host import on_host
from .backends._reversal import Reversal
from .derivatives._switches import Watched
from .derivatives._ties import postponed, timing_leaves
from .events._dependence import is_affine
from .events._surfaces import guarded
from .methods._curves import Quintic, largest_size, may_exceed
from .switching._log import Change, Events
from .switching._modes import Modes, Switching
from .switching._motion import Model, one_side
from .switching._sites import continuous
