"""Reverse mode: in lanes where they can take the loop, and through diffrax otherwise."""

import dataclasses
import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._errors import InputError
from ...compiler import in_rings
from ...engine import (
    Accuracy,
    Progress,
    Reversal,
    Reversible,
    Rows,
    full_precision,
    interruptibly,
)
from ...loop import Column, Reason, Trial, needs_hindsight, replaced, trial_report
from ...runs._sweep import Sweep

_ROWS_PER_GPU_CALL = 256


def obstacle_to_lanes(sweep: Sweep) -> str | None:
    """What keeps reverse mode out of lanes, if anything does."""
    solver, execution = sweep.accuracy.solver, sweep.execution
    if execution.engine == "diffrax":
        return "engine='diffrax'"
    if execution.device != "cpu":
        return "a GPU"
    if solver is not None and not isinstance(solver, diffrax.AbstractERK):
        return "an implicit solver"
    return _obstacle_in(sweep.trial)


@eqx.filter_jit  # so that a model is read once
def _obstacle_in(trial: Trial) -> str | None:
    if trial.has_guards:
        return "switches or resets"
    if any(in_rings(jax.eval_shape(trial.initial)[1])):
        return "a dead time"
    if needs_hindsight(trial):
        return "a step metric"
    return None


class _Sharing(Trial, Reversible):
    """A trial in which the `common` parameters are given apart from the row."""

    common: tuple[Column, ...] = eqx.field(static=True, default=())

    @classmethod
    def of(cls, trial: Trial, common: int) -> Self:
        fields = {field.name: getattr(trial, field.name) for field in dataclasses.fields(trial)}
        fields["columns"] = trial.columns[common:]
        return cls(**fields, common=trial.columns[:common])

    def bind(self, row: Any) -> Self:
        loop = self.loop
        for column, value in zip(self.common, row.common, strict=True):
            loop = replaced(loop, column.name, value)
        return Trial.bind(dataclasses.replace(self, loop=loop), row.own)  # type: ignore[return-value]

    def costs(self, report: PyTree) -> Array:
        return stacked(report["metrics"], sorted(self.metrics), (), jnp)  # type: ignore[no-any-return]


def in_lanes(
    sweep: Sweep, wrt: tuple[int, ...], count: int, rows: Rows, progress: Progress | None
) -> tuple[Any, Any]:
    """Reports and derivatives. The parameters that the plan's starts do not vary are shared."""
    system = _Sharing.of(sweep.trial, len(sweep.plan.over))
    shapes, shared = [c.shape for c in system.common], sum(c.size for c in system.common)
    chosen = tuple(sorted(position - shared for position in wrt if position >= shared))
    columns = sweep.plan.width - shared
    reversal = Reversal(system, shapes, columns, chosen, sweep.accuracy, sweep.execution)
    if reversal.is_refused:
        return in_diffrax(sweep, wrt, count, rows, progress)
    table = rows(0, count)
    report, slopes = reversal.run(table, progress)
    slopes = slopes[..., np.searchsorted(np.r_[:shared, shared + np.array(chosen, int)], wrt)]
    by_name = dict(zip(sorted(system.metrics), slopes.swapaxes(0, 1), strict=True))
    results = report, {"metrics": by_name}

    # The NaN may be the guarding tangent's alone, as at the root of a state that starts at zero.
    again = np.flatnonzero(report["reason"] == Reason.NAN)
    if again.size and sweep.execution.engine == "lanes":
        redone = in_diffrax(sweep, wrt, again.size, lambda a, b: table[again[a:b]], None)
        for whole, part in zip(*map(jax.tree.leaves, (results, redone)), strict=True):
            whole[again] = part
    return results


def in_diffrax(
    sweep: Sweep, wrt: tuple[int, ...], count: int, rows: Rows, progress: Progress | None
) -> tuple[Any, Any]:
    """Each run is differentiated alone, so that one which diverges cannot touch another."""
    execution = sweep.execution
    sweep.accuracy.check_attainable(execution.precision)
    device = execution.devices("the derivatives are taken in reverse mode")[0]
    size = 1 if execution.device == "cpu" else _ROWS_PER_GPU_CALL

    def cast(leaf: Any) -> Any:
        return np.asarray(leaf, execution.precision) if eqx.is_inexact_array(leaf) else leaf

    trial, accuracy = jax.tree.map(cast, (sweep.trial, sweep.accuracy))

    def piece(accuracy: Accuracy, first: int) -> PyTree:
        block = cast(rows(first, min(first + size, count)))
        padded: Any = np.resize(block, (size, block.shape[1]))
        with (
            jax.enable_x64(execution.precision == "float64"),
            jax.default_device(device),
            full_precision(execution.device),
        ):
            results = _pull_back(trial, accuracy, padded, wrt)
        return jax.tree.map(lambda values: np.asarray(values)[: len(block)], results)

    def whole(accuracy: Accuracy) -> list[PyTree]:
        pieces = [piece(accuracy, 0)]  # compiles, before the threads could each do so
        with ThreadPoolExecutor(execution.thread_count) as pool:
            for result in pool.map(functools.partial(piece, accuracy), range(size, count, size)):
                pieces.append(result)
                if np.asarray(accuracy.halt).any():
                    break
                if progress is not None:
                    progress(min(len(pieces) * size, count), count)
        return pieces

    pieces = interruptibly(whole, accuracy, device)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)


def stacked(metrics: Mapping[str, Any], names: Any, runs: tuple[int, ...], xp: Any) -> Any:
    """The named metrics along a last axis, refused unless each is one number for each run."""
    for name in names:
        if metrics[name].size != np.prod(runs):
            raise InputError(
                f"{name} has shape {metrics[name].shape[len(runs) :]}, and must be one number. "
                "Name one element of the signal, or wrap it in ac.metrics.norm."
            )
    return xp.stack([metrics[name].reshape(runs) for name in names], -1)


@eqx.filter_jit
def _pull_back(trial: Trial, accuracy: Accuracy, rows: Array, wrt: tuple[int, ...]) -> PyTree:
    names, positions = tuple(trial.metrics), np.array(wrt)

    def measure(row: Array, numbers: Array) -> tuple[Array, PyTree]:
        system = trial.bind(row.at[positions].set(numbers))
        report = trial_report(system, accuracy, screened=True)
        return stacked(report["metrics"], names, (), jnp), report

    def one(row: Array) -> PyTree:
        _, pull, report = jax.vjp(functools.partial(measure, row), row[positions], has_aux=True)
        (slopes,) = jax.lax.map(pull, jnp.eye(len(names), dtype=row.dtype))
        return report, {"metrics": dict(zip(names, slopes, strict=True))}

    return jax.lax.map(one, rows) if len(rows) == 1 else jax.vmap(one)(rows)
