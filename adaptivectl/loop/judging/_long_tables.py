"""Lets steps pass over those rows of a long table at which nothing happens.

The table's values stay as they are. The solver lands only on the ends of stretches that are smooth
to within its tolerance, and error control sets the steps between.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...engine import is_traced, lesser
from ..waveforms import Table
from ._trial import Trial

_SHORTEST_TABLE, _SHORTEST_STRETCH = 256, 16
_DEGREE = 5
# In units of `rtol`: the share of a stretch's size by which it may be rough, and of its motion.
_SIZE_SHARE, _MOTION_SHARE = 4.0, 250.0


class _Smooth(Table):
    """`stops` are the times to land on, filled up with infinity."""

    stops: Any = eqx.field(default=None)

    def next_jump(self, t: Array) -> Array:
        return jnp.asarray(self.stops)[jnp.searchsorted(self.stops, t, side="right")]

    def _passed(self, t: Array) -> Array:
        # The lookout lets a step cross one result of a search, and cannot follow a number through
        # its bits. So it sees the search for a stop, and not that for a row.
        unwatched = t.view(f"i{t.dtype.itemsize}").view(t.dtype)
        return super()._passed(lesser(unwatched, self.next_jump(t)))


def with_fewer_stops(trial: Trial, rtol: Any) -> Trial:
    """Every row still counts where the trial varies the table, uses its slope or has events."""
    tables = _tables(trial)
    if not any(map(_is_long, tables)) or is_traced((trial, rtol)) or trial.has_guards:
        return trial
    exact = _needing_every_row(trial)

    def smooth(place: int, table: Table) -> Table:
        if place in exact or not _is_long(table):
            return table
        return _Smooth(table.times, table.values, table.interpolation, _stops(table, float(rtol)))

    if all(place in exact or not _is_long(table) for place, table in enumerate(tables)):
        return trial
    return dataclasses.replace(_with_tables(trial, smooth), passes_rows=True)


def _is_table(part: Any) -> bool:
    return type(part) is Table


def _is_long(table: Table) -> bool:
    return table.times.size >= _SHORTEST_TABLE


def _tables(trial: Trial) -> list[Table]:
    return list(filter(_is_table, jax.tree.leaves(trial.loop, is_leaf=_is_table)))


def _with_tables(trial: Trial, change: Callable[[int, Table], Table]) -> Trial:
    parts, tree = jax.tree.flatten(trial.loop, is_leaf=_is_table)
    changed = (change(place, table) for place, table in enumerate(_tables(trial)))
    parts = [next(changed) if _is_table(part) else part for part in parts]
    return dataclasses.replace(trial, loop=jax.tree.unflatten(tree, parts))


class _Observed(Table):
    """Calls `differentiated` if its slope is taken."""

    differentiated: Any = eqx.field(static=True, default=None)

    def at(self, t: Array) -> Array:
        same = jax.custom_jvp(lambda t: t)
        same.defjvps(lambda tangent, *_: self.differentiated() or tangent)
        return super().at(same(t))


@eqx.filter_jit  # so that a model is read once
def _needing_every_row(trial: Trial) -> frozenset[int]:
    """The places of tables that a row changes, or whose slope, which jumps, is in the field."""
    bound = trial.bind(jnp.zeros(sum(column.size for column in trial.columns)))
    pairs = enumerate(zip(_tables(trial), _tables(bound), strict=True))
    found = {place for place, (given, used) in pairs if given is not used}

    def observed(place: int, table: Table) -> Table:
        return _Observed(table.times, table.values, table.interpolation, lambda: found.add(place))

    jax.eval_shape(_with_tables(bound, observed).field, trial.t1, *jax.eval_shape(bound.initial))
    return frozenset(found)


def _stops(table: Table, rtol: float) -> np.ndarray:
    """The ends of the longest smooth halves, quarters and so on, and every row outside those."""
    times, values = np.asarray(table.times), np.asarray(table.values)
    share = 0 if table.interpolation == "hold" else rtol
    kept = _rows_kept(times.tobytes(), values.tobytes(), times.dtype, share)
    return np.pad(times[kept], (0, 1 + np.sum(~kept)), constant_values=np.inf)


@functools.lru_cache(maxsize=8)
@np.errstate(all="ignore")  # a repeated time gives NaN, which is not smooth
def _rows_kept(time_bytes: bytes, value_bytes: bytes, dtype: Any, share: float) -> np.ndarray:
    times = np.frombuffer(time_bytes, dtype).astype(float)
    columns = np.frombuffer(value_bytes, dtype).reshape(len(times), -1).T.astype(float, order="C")
    widths, last = np.diff(times), len(times) - 1
    # How far the straight lines at each row lie from a curve through it.
    bends = abs(np.diff(np.diff(columns) / widths))
    ripple = np.pad(bends * np.maximum(widths[1:], widths[:-1]) / 8, ((0, 0), (1, 1)))

    def are_smooth(rows: np.ndarray) -> np.ndarray:
        t, v = times[rows] - times[rows[:, :1]], columns[:, rows]
        size, motion = abs(v).max(axis=-1), np.ptp(v, axis=-1)
        if not share:
            return np.all(motion == 0, axis=0)
        allowed = share * np.minimum(_SIZE_SHARE * size, _MOTION_SHARE * motion)
        allowed += 4 * np.finfo(dtype).eps * size
        smooth = (ripple[:, rows[:, 1:-1]].max(axis=-1) <= allowed).all(axis=0) & (t[:, -1] > 0)
        misfit = _misfit(2 * t[smooth] / t[smooth, -1:] - 1, v[:, smooth] - v[:, smooth, :1])
        smooth[smooth] = (misfit <= allowed[:, smooth]).all(axis=0)
        return np.asarray(smooth)

    kept = np.ones(len(times), bool)
    firsts, length = np.zeros(1, int), 2 ** (last - 1).bit_length()
    while length >= _SHORTEST_STRETCH and firsts.size:
        rows = np.minimum(firsts[:, None] + np.arange(length + 1), last)
        smooth = are_smooth(rows)
        kept[rows[smooth, 1:-1]] = False
        length //= 2
        firsts = np.concatenate([firsts[~smooth], firsts[~smooth] + length])
        firsts = firsts[firsts < last]
    kept[last] = True
    return kept


def _misfit(places: np.ndarray, values: np.ndarray) -> Any:
    """The furthest that each stretch's values lie from a polynomial fitted to some of them."""
    some = slice(None, None, max(1, places.shape[-1] // 64))
    inverse = np.linalg.pinv(np.polynomial.polynomial.polyvander(places[:, some], _DEGREE))
    terms = np.einsum("skr,csr->kcs", inverse, values[..., some])[..., None]
    return abs(values - np.polynomial.polynomial.polyval(places, terms, tensor=False)).max(axis=-1)
