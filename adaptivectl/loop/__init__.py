"""What a loop is: its parts, its hardware, its signals and what is measured of them."""

from ..engine import Change, Events, continuous, is_traced
from ._angles import has_angles, short_way, wrapped
from ._balancing import balancing, rank
from ._closed_loop import ClosedLoop
from ._controller import Action, Controller, Task
from ._dynamics import Dynamics, State
from ._hardware import Hardware
from ._parameters import parameter, parameter_paths, parameter_sign, replaced
from ._part import NonNegative, Part, Positive, Real, check_shape, describe
from ._plant import Plant, state_scales
from ._resets import Reset
from ._slopes import ROUNDING, Local, Slope, beside, in_batches
from ._snapshot import Snapshot
from ._trim import Trim
from .judging._course import Trend
from .judging._hindsight import TrialBatch, needs_hindsight, trial_report
from .judging._long_tables import with_fewer_stops
from .judging._reason import Reason
from .judging._trial import Column, Trial
from .judging._verdict import Outcome
from .measuring._metric import Interval, Windowed, checked_metrics
from .measuring._norm import length
from .metrics import Metric
from .revisions._digest import digest
from .revisions._revision import loop_revision, revision, snapshot_shapes, unedited
from .waveforms import Waveform
