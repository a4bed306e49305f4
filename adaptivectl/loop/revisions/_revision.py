"""Tells whether a model still computes what it did, as it may not after an edit in a notebook.

Compiled code, results and streams all know a model by the digest of its traced code.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._errors import InputError
from .._dynamics import Dynamics
from .._plant import Plant
from .._snapshot import Snapshot, check_plant_names
from .._wiring import Wiring
from ..measuring._metric import Metric
from ._digest import Traced, digest
from ._probes import Outline, probe, probe_arguments, probe_metrics
from ._stepping import only_steps

_DIGITS = 16
_MOST_REMEMBERED = 1024

# JAX keeps no trace from one value of this to another.
_epoch = jax.make_user_context()
# The models, each with a digest, that a second trace has confirmed.
_confirmed: set[Any] = set()
# The models in which JAX reuses its trace of a function, and so would not see an edit to it.
_hiding: set[Any] = set()
# Within `unedited`: each model's digest, with its parts, which keeps their ids from being reused.
_settled = contextvars.ContextVar[dict[Any, tuple[str, Any]] | None]("settled", default=None)


def revision(model: Wiring | Plant, metrics: Mapping[str, Metric] | None = None) -> int:
    """A number that changes with what the model and the metrics compute, but not with their
    parameters. It costs one trace of the users' code in them.
    """
    own = _of_model(model)
    if isinstance(model, Plant):
        return int(own, 16) << 4 * _DIGITS
    now, needs_samples = _examined(_Known(own, model))
    if needs_samples:
        raise InputError(
            f"{type(model.controller).__name__}'s state moves only in next_state, which runs once "
            "a sample, and hardware.sample_time is not set. Give the loop "
            "Hardware(sample_time=...), or return the state's rate from `law`."
        )
    return int(own + _identified(probe_metrics, dict(metrics or {}), now, now, now.t), 16)


@contextlib.contextmanager
def unedited() -> Iterator[None]:
    """Within this, or a verb that it decorates, a model is traced once for all of its batches."""
    known = _settled.get()
    token = _settled.set({} if known is None else known)
    try:
        yield
    finally:
        _settled.reset(token)


def loop_revision(revision: int) -> str:
    """The part of a revision that does not depend on the metrics, as a result records it."""
    return f"{revision >> 4 * _DIGITS:0{_DIGITS}x}"


def snapshot_shapes(loop: Wiring, revision: int | None = None) -> Snapshot:
    """The shape of everything in a snapshot. Given the loop's revision, it traces nothing."""
    own = _of_model(loop) if revision is None else loop_revision(revision)
    return _examined(_Known(own, loop)).shapes


def _of_model(model: Wiring | Plant) -> str:
    return _identified(probe, model, *probe_arguments(model))


def _identified(calls: Callable[..., Any], model: Any, *arguments: Any) -> str:
    outline = Outline(model)
    marks = digest(outline.marks)
    if not outline.foreign:
        return marks[:_DIGITS]
    known = _settled.get()
    known = {} if known is None else known
    key = (marks, *(type(p) if isinstance(p, eqx.Module) else id(p) for p in outline.foreign))
    if key not in known:
        kind = (marks, *(getattr(part, "__code__", type(part)) for part in outline.foreign))
        known[key] = _traced(kind, calls, model, *arguments), outline.foreign
    return digest([marks, known[key][0]])[:_DIGITS]


def _traced(kind: Any, calls: Callable[..., Any], *arguments: Any) -> str:
    """The digest of a trace, which a second one confirms if it is new for this kind of model."""

    def trace() -> Traced:
        return Traced(calls, *arguments)

    def trace_anew() -> Traced:
        with _catching_model_slips(), _epoch(object() if kind in _hiding else None):
            return trace()

    first = trace_anew()
    if (kind, first.digest) not in _confirmed:
        second = trace()  # as the engines will
        if kind not in _hiding and second.inner and second.inner & trace().inner:
            _hiding.add(kind)
            first = trace_anew()
        if first.digest != second.digest and kind in _hiding:
            jax.clear_caches()
            _confirmed.clear()
            second = trace()
        if first.digest != second.digest:
            raise InputError(
                "The model computes something else each time it is called. Its code runs only "
                "while it is compiled, so random noise from NumPy or `random`, or a reading of "
                "the clock, would become one constant. For sensor noise give Hardware(noise=...), "
                "and for a disturbance draw the samples first and give a waveforms.Table."
            )
        if len(_confirmed) >= _MOST_REMEMBERED:
            _confirmed.clear()
        _confirmed.add((kind, first.digest))
    return first.digest


@dataclasses.dataclass(frozen=True)
class _Known:
    digest: str
    loop: Wiring = dataclasses.field(compare=False)


class _Findings(NamedTuple):
    shapes: Snapshot
    needs_samples: bool


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _examined(known: _Known) -> _Findings:
    """Tracing a whole loop also checks that its parts fit together."""
    loop = vars(known).pop("loop")  # so that the cache holds no arrays
    check_plant_names(loop.plant)

    def first_snapshot(loop: Wiring) -> Snapshot:
        dynamics = Dynamics(loop, Dynamics.default_start(loop))
        return dynamics.snapshot(jnp.zeros(()), *dynamics.initial())

    with _catching_model_slips():
        return _Findings(eqx.filter_eval_shape(first_snapshot, loop), only_steps(loop))


@contextlib.contextmanager
def _catching_model_slips() -> Iterator[None]:
    # Left to itself, JAX reads x[5] of a shorter array as its last element.
    checked_before = jax.config.jax_check_static_indices
    jax.config.update("jax_check_static_indices", True)
    try:
        yield
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        error.add_note(
            "In a plant or a law, use jax.numpy in place of numpy and math, and "
            "jnp.where(condition, a, b) in place of `if`."
        )
        raise
    finally:
        jax.config.update("jax_check_static_indices", checked_before)
