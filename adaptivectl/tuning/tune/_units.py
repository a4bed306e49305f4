"""Sizes each tuned number that is zero, or as good as zero, by what it changes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._space import Space

# From points to the metrics of each run of each, and their slopes if there are any.
Measure = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, np.ndarray | None]]

# A number is as good as zero if doubling it changes every metric by less than the first share. A
# large step in it is then one that changes some metric by about the second.
_IDLE, _LARGE_CHANGE = 1e-4, 0.5
_MOST_PROBES, _PROBE_SHRINKING = 12, 10
# With no slope to go by, steps climb through these sizes, and the last rung is then bisected.
_LOWEST, _HIGHEST, _RUNG, _BISECTIONS = 1e-24, 1e24, 1e3, 4
# How far the numbers that have a unit move, to show the effects of those that need them.
_WAKING_STEP = 0.3


class Sizing:
    def __init__(self, space: Space, measure: Measure) -> None:
        self._space, self._measure = space, measure
        self._values = space.values(space.first)

    def size_all(self) -> None:
        """A derivative gain does nothing until another moves the plant, so it is sized later."""
        space, waiting = self._space, self._space.groups
        for _ in range(2):
            ways = list(map(self._look(), waiting))
            point = space.at(self._values)
            for group, way in zip(waiting, ways, strict=True):
                point[group] += 0 if way is None else _WAKING_STEP * way
            waiting = [group for group, way in zip(waiting, ways, strict=True) if way is None]
            if not waiting or np.array_equal(point, space.at(self._values)):
                return
            self._values = space.values(point)

    def _look(self) -> Callable[[np.ndarray], Any]:
        """Measures the metrics here, and returns the way to size a group by them."""
        values, slopes = self._measure([self._space.at(self._values)])
        self._metrics = np.where(np.isfinite(values) & (values != 0), values, np.inf)
        if slopes is None:
            return self._by_trial
        shares = np.where(np.isfinite(slopes), slopes, 0) / abs(self._metrics[..., None])
        return lambda group: self._by_slope(group, shares[..., group])

    def _changes(self, group: np.ndarray, steps: Sequence[np.ndarray | float]) -> np.ndarray:
        """The share by which each metric of each run rises, after each step in `group`."""
        moved = np.tile(self._values, (len(steps), 1))
        moved[:, group] += np.reshape(steps, (len(steps), -1))
        found = self._measure([self._space.at(values) for values in moved])[0]
        found, metrics = found.reshape(len(steps), *self._metrics.shape), self._metrics
        with np.errstate(invalid="ignore"):
            return np.where(np.isfinite(metrics), found / abs(metrics) - np.sign(metrics), 0)

    def _by_slope(self, group: np.ndarray, slopes: np.ndarray) -> np.ndarray | float | None:
        """Returns the way downhill if it has set a unit, and None if it saw no effect."""
        size, effect = self._space.size(group), np.median(abs(slopes).sum(-1).max(-1))
        if not effect > 0:
            return None
        if effect * size >= _IDLE:
            return 0.0
        way, unit = np.where(slopes.sum((0, 1)) > 0, -1, 1), _LARGE_CHANGE / effect
        # A slope may be small because a minimum is near, so the step is tried and cut down.
        for _ in range(_MOST_PROBES):
            if unit <= size:
                return 0.0
            if np.median(self._changes(group, [way * unit])[0].max(-1)) <= 1:
                break
            unit /= _PROBE_SHRINKING
        self._space.set_unit(group, unit)
        return way

    def _by_trial(self, group: np.ndarray) -> float | None:
        def change(step: float) -> float:
            shares = np.nan_to_num(abs(self._changes(group, [step, -step])), nan=np.inf)
            return float(np.median(shares.max((0, 2))))

        size = self._space.size(group)
        seen = {(step := size or _LOWEST): change(step)}
        if size and seen[size] >= _IDLE:
            return 0.0
        # A minute value may be a shock in itself, as it is where it sets a filter's time constant.
        while seen[step] >= _IDLE and step < _HIGHEST:
            seen = {(step := step * _RUNG): change(step)}
        while seen[step] < _LARGE_CHANGE and step < _HIGHEST:
            seen[step] = change(step := step * _RUNG)
        if not min(seen.values()) < _IDLE <= max(seen.values()):
            return None
        enough = min(_LARGE_CHANGE, max(seen.values()) / 2)  # the effect may level off
        high = min(step for step, share in seen.items() if share >= enough)
        low = high / _RUNG
        for _ in range(_BISECTIONS):
            middle = np.sqrt(low * high)
            low, high = (low, middle) if change(middle) >= enough else (middle, high)
        self._space.set_unit(group, high)
        return 1.0
