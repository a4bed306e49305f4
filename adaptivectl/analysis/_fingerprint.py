"""Digests of everything that decides a sweep's answers, to tell whether two are the same."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..engine import Ending, Span
from ..loop import Trial
from ._results import versions
from ._starts import Grid, Sampled, Starts
from ._sweep import Sweep

_ROWS_AT_ONCE = 2**20


def fingerprint(sweep: Sweep) -> dict[str, str]:
    """A digest for each thing that may differ, under the name that a message gives it."""
    trial, accuracy, plan, execution = sweep.trial, sweep.accuracy, sweep.plan, sweep.execution
    limits = (trial.t1, trial.tolerance, trial.escape)
    solver = (type(accuracy.solver).__name__, *jax.tree.leaves(accuracy))
    return {
        "the code or structure of the loop and metrics": _digest(_program(trial, plan.rows(0, 1))),
        "the loop's parameters": _digest(_arrays(trial.loop)),
        "the metrics": _digest([*trial.metrics, *_arrays(trial.metrics)]),
        "the starts": _digest(_starts(plan.starts)),
        "over": _digest([*plan.over, *plan.over.values()]),
        "t1, tolerance or escape": _digest(limits),
        "the solver's options": _digest([*solver, execution.engine, execution.precision]),
        "the installed versions": _digest([versions()]),
    }


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    return "; ".join(name for name, digest in ours.items() if theirs.get(name) != digest)


def _digest(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        if isinstance(item, jax.Array) and jnp.issubdtype(item.dtype, jax.dtypes.prng_key):
            item = jax.random.key_data(item)
        array = np.asarray(item.encode() if isinstance(item, str) else item)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _arrays(tree: Any) -> list[Any]:
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def _starts(starts: Starts) -> Iterable[Any]:
    yield json.dumps(starts.sizes) + json.dumps(starts.names)
    if isinstance(starts, Grid):
        yield from starts.axes.values()
    elif isinstance(starts, Sampled):
        yield repr(starts)
    else:
        for first in range(0, len(starts), _ROWS_AT_ONCE):
            yield starts.rows(first, min(first + _ROWS_AT_ONCE, len(starts)))


def _program(trial: Trial, rows: np.ndarray) -> list[Any]:
    """What the trial computes, with its constants.

    Unlike source text, this follows helper functions and globals, and ignores comments.
    """
    arrays, rest = eqx.partition(trial, eqx.is_array)

    def everything(arrays: Any, row: jax.Array, t: jax.Array) -> Any:
        # With jit off, no earlier trace of the model can stand in for what it is now.
        with jax.disable_jit():
            system = eqx.combine(arrays, rest).bind(row)
            y, memory = system.initial()
            span = Span(jnp.zeros_like(t), t, lambda fraction: (fraction * t, y), memory)
            tally = system.observe(system.start_tally(y, memory), span)
            ending = Ending(t, y, memory, tally, system.check(y, tally), jnp.int32(0))
            breaks = system.next_break(t, memory), system.cross_break(t, y, memory)
            return system.field(t, y, memory), breaks, ending, system.report(ending)

    arguments = (arrays, rows[0], trial.t1 / np.pi)
    traced = jax.jit(everything).trace(*arguments)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    parts = [text, *traced.jaxpr.consts]
    if "callback" in text:  # Python that JAX cannot see into is known by what it returns
        values = jax.tree.leaves(jax.jit(everything)(*arguments))
        parts += [f"{value:.9g}" for leaf in values for value in np.ravel(leaf).tolist()]
    return parts
