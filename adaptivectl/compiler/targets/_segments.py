"""Cuts a long computation into segments, each short enough to run as a tight loop."""

import numpy as np

from ..graph._nodes import Level
from ._interleave import interleaved
from ._schedule import Segment, Write, scheduled


def segments(writes: list[Write], level: Level, length: int) -> list[Segment]:
    """All that `writes` need, in runs of about `length`, cut where few values are live."""
    runs = scheduled(writes, level)
    order = [node for run in runs for node in run.nodes]
    last_use = {arg: index for index, node in enumerate(order) for arg in node.args}
    change = np.zeros(len(order) + 2, int)
    for index, node in enumerate(order):
        change[index + 1] += 1
        change[last_use.get(node, index) + 1] -= 1
    live = np.cumsum(change)

    parts, begin, window = [], 0, 2 * length // 3
    for run in runs:
        end = begin + len(run.nodes)
        while begin < end:
            cut, first = end, begin + window
            if end - begin > 1.5 * length:
                cut = first + int(np.argmin(live[first : first + window]))
            parts.append(Segment(interleaved(order[begin:cut]), run.conditions))
            begin = cut
    return parts
