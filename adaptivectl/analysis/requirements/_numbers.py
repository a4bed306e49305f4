"""A sweep whose metrics may have any name, read as single numbers."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ...loop import Metric


def labelled(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    """The metrics under names that no state or verdict has, such as "settling_time"."""
    return {f"metric.{name}": metric for name, metric in metrics.items()}


def elements(report: Mapping[str, Any], names: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    """For each element of each `labelled` metric: the metric's name, its own, and its values."""
    for name in names:
        values = report["metrics"][f"metric.{name}"]
        shape = values.shape[1:]
        for index in np.ndindex(shape):
            own = f"{name}{list(index)}" if np.prod(shape) > 1 else name
            yield name, own, np.where(report["reason"] == 0, values[:, *index], np.nan)
