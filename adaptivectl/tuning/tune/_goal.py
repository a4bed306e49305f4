"""What tuning is asked for."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._errors import InputError, numbers, positive_number
from ...loop import Metric
from ..gradient._sensitivities import checked_metric
from ._robustness import ROWS, checked_margins

Limits = dict[str, tuple[Metric, float]]


class Goal(NamedTuple):
    """What to minimise, over which share of the worst starts, within which limits and margins."""

    cost: Metric | Literal["region"]
    tail: float
    limits: Limits
    margins: Mapping[str, float] = {}

    @classmethod
    def checked(cls, cost: Any, tail: Any, limits: Any, margins: Any) -> "Goal":
        if not (isinstance(cost, str) and cost == "region"):
            checked_metric("cost", cost)
        if positive_number("tail", tail) > 1:
            raise InputError(f"tail is {tail!r}. Give a share of the starts, at most 1.")
        if not isinstance(limits, Mapping | None) or not all(
            isinstance(pair, tuple | list) and len(pair) == 2 for pair in (limits or {}).values()
        ):
            raise InputError(
                f"limits is {limits!r}. Give names with a metric and the most that it may be, "
                "as in {'peak input': (ac.metrics.peak('u'), 0.8)}."
            )
        checked = {}
        for name, (metric, most) in (limits or {}).items():
            label = f"limits[{name!r}]"
            if numbers(label, most).ndim:
                raise InputError(f"{label} allows {most!r}. Give one number.")
            checked[name] = (checked_metric(label, metric), float(most))
        return cls(cost, float(tail), checked, checked_margins(margins))

    @property
    def thresholds(self) -> dict[str, tuple[str, float]]:
        """For each row of the table that has one: "limit" with its most, or "least" with that."""
        limits = {name: ("limit", most) for name, (_, most) in self.limits.items()}
        return limits | {
            ROWS[name]: ("limit" if name == "sensitivity" else "least", value)
            for name, value in self.margins.items()
        }

    @property
    def is_region(self) -> bool:
        return not isinstance(self.cost, Metric)

    def worst(self, costs: np.ndarray) -> np.ndarray:
        """The positions of the costs that the tail covers."""
        return np.argsort(-costs)[: math.ceil(round(self.tail * len(costs), 9)) or 1]
