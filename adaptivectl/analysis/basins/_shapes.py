"""Reads from their outlines whether runs have settled, and how precisely.

A difference in a coordinate is measured against the orbit's range in it, and against how far the
run came along it. Neither depends on the coordinate's unit or on where its zero is.
"""

from typing import Any, NamedTuple

import numpy as np

from ...engine import resolution
from ...runs._survey import typical
from ._orbits import View

# A run has settled when what is left of its way is this share of how far it came.
SETTLED = 1e-3
# An orbit repeats if its range is this many times its change.
_REPEATS = 100
# A run that starts at rest shows no sizes, so each is at least this share of the usual one.
_LEAST_SIZE = 0.01
_ROUNDINGS = 10


class Shapes(NamedTuple):
    """For each run: `reach`, of the orbit along each direction and against it; `size`, how far
    it came in each of the plant's coordinates; whether it is `still`; and `blur`, the share of
    its size by which it was changing at the end.
    """

    view: View
    reach: np.ndarray
    size: np.ndarray
    still: np.ndarray
    blur: np.ndarray

    @classmethod
    def of(cls, view: View, outlines: np.ndarray, least: Any) -> "Shapes":
        """`least` is the least size of each coordinate."""
        _, early, middle, late = np.moveaxis(outlines, 1, 0)
        size = np.maximum(travel(view, outlines), least)
        # With no size at all, only a vanishing nudge is sure to be a small one.
        size = np.maximum(size, np.finfo(late.dtype).tiny ** 0.25).astype(float)
        shapes = cls(view, late, np.ones_like(size) if view.tolerance else size, *[np.empty(0)] * 2)

        def excess(change: np.ndarray, allowed: np.ndarray) -> np.ndarray:
            sizes = shapes._along(shapes.size, 0)
            return np.asarray(((change - allowed) / np.where(sizes > 0, sizes, np.inf)).max(-1))

        def drift(before: np.ndarray, after: np.ndarray) -> np.ndarray:
            allowed = shapes._replace(reach=after).allowances(0.0)
            return np.maximum(excess(abs(after - before).max(1), allowed), 0)

        swing = (late.sum(1) / 2 - _rounding(late))[:, : view.size] / shapes.size
        swing = np.maximum(swing.max(-1), 0)
        # Tenths need less time to settle. Fifths hold a longer period.
        fifth = np.maximum(middle, late)
        tenths, fifths = drift(middle, late), drift(early, fifth)
        change = np.fmin(tenths, fifths)
        # The rounding in one coordinate reaches the others.
        finest = (_rounding(late)[:, : view.size] / size).max(-1)
        finest = np.clip(
            finest, _ROUNDINGS * resolution(late.dtype), np.finfo(late.dtype).eps ** 0.55
        )
        still = swing <= (view.tolerance or _REPEATS * np.maximum(change, finest))
        reach = np.where((still | (tenths <= fifths))[:, None, None], late, fifth)
        # The solver's error on a moving orbit reaches the coordinates that rest on it, too.
        blur = np.where(still, swing, np.maximum(change, view.share / _REPEATS * swing))
        return cls(view, reach, shapes.size, still, np.maximum(blur, finest))

    def __call__(self, runs: Any) -> "Shapes":
        return Shapes(self.view, *(values[runs] for values in self[1:]))

    @property
    def coarsest(self) -> float:
        """The largest blur of a run that has settled."""
        return float(self.view.tolerance or SETTLED)

    def allowances(self, blur: Any) -> np.ndarray:
        """The difference in each reach that means nothing, at this share of each run's size."""
        view = self.view
        extent = self.reach.sum(1)[:, : view.size]
        own = view.share * extent + np.reshape(blur, (-1, 1)) * self.size
        return self._along(own + _rounding(self.reach)[:, : view.size], 2 * view.share)

    def _along(self, values: np.ndarray, phase: Any) -> np.ndarray:
        """From a difference in each coordinate, the most that it makes in each direction."""
        obliques = abs(np.asarray(self.view.obliques()))
        plant, forcing = np.split(obliques, [self.view.size], axis=1)
        return np.hstack([values, values @ plant.T + phase * forcing.sum(1)])


def travel(view: View, outlines: np.ndarray) -> np.ndarray:
    """The farthest that each run was from the middle of its last orbit, in each coordinate."""
    late, whole = outlines[:, -1, :, : view.size], outlines[..., : view.size].max(1)
    return np.asarray((whole - (late - late[:, ::-1]) / 2).max(1))


def least_sizes(travels: np.ndarray) -> np.ndarray:
    return _LEAST_SIZE * typical(travels)


def _rounding(reach: np.ndarray) -> np.ndarray:
    return np.asarray(_ROUNDINGS * resolution(reach.dtype) * abs(reach).max(1))
