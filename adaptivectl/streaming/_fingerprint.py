"""Digests of everything that decides a sweep's answers, to tell whether two are the same."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..loop import digest
from ..results._results import versions
from ..runs._starts import Grid, Sampled, Starts
from ..runs._sweep import Sweep

_ROWS_AT_ONCE = 2**20
# A distribution's description does not tell it from every other.
_DRAWS_COMPARED = 2**12


def fingerprint(sweep: Sweep) -> dict[str, str]:
    """A digest for each thing that may differ, under the name that a message gives it."""
    trial, accuracy, plan, execution = sweep.trial, sweep.accuracy, sweep.plan, sweep.execution
    limits = map(str, (trial.t1, trial.tolerance, trial.escape))
    solver = (type(accuracy.solver).__name__, *jax.tree.leaves(accuracy))
    return {
        "the code or structure of the loop and metrics": digest([trial.revision]),
        "the loop's parameters": digest(_arrays(trial.loop)),
        "the metrics": digest([*trial.metrics, *_arrays(trial.metrics)]),
        "the starts": digest(_starts(plan.starts)),
        "over": digest([*plan.over, *plan.over.values()]),
        "t1, tolerance or escape": digest(limits),
        "the solver's options": digest([*solver, execution.engine, execution.precision]),
        "the installed versions": digest([versions(), _own_source()]),
    }


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    return "; ".join(name for name, own in ours.items() if theirs.get(name) != own)


@functools.cache
def _own_source() -> str:
    """Shipped parts are not traced, and a checkout changes with no new version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest(np.frombuffer(file.read_bytes(), np.uint8) for file in files)


def _arrays(tree: Any) -> list[Any]:
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def _starts(starts: Starts) -> Iterable[Any]:
    yield json.dumps(starts.sizes) + json.dumps(starts.names)
    if isinstance(starts, Grid):
        yield from starts.axes.values()
    elif isinstance(starts, Sampled):
        yield from (repr(starts), starts.rows(0, min(len(starts), _DRAWS_COMPARED)))
    else:
        for first in range(0, len(starts), _ROWS_AT_ONCE):
            yield starts.rows(first, min(first + _ROWS_AT_ONCE, len(starts)))
