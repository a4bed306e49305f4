"""The plant's default start, which may depend on the plant's parameters."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from .._errors import numbers
from ..loop import ClosedLoop, Dynamics, Plant, parameter
from ._starts import Points, Starts


class DefaultStart(Starts):
    """One start. It names no state if a varied parameter moves it, so each run finds its own."""

    def __init__(self, loop: ClosedLoop, varied: Iterable[str] = ()) -> None:
        self.names, self._row = (), np.zeros((1, 0))
        if not _moves(loop, [path for path in varied if path.startswith("plant.")]):
            self.names = tuple(loop.plant.state_names)
            self._row = numbers("default_start()", Dynamics.default_start(loop))[None]

    @property
    def sizes(self) -> dict[str, int]:
        return {"start": 1}

    def rows(self, first: int, last: int) -> np.ndarray:
        return self._row[first:last].copy()

    def extremes(self) -> np.ndarray:
        return self.rows(0, 1)

    def __repr__(self) -> str:
        return "the default start"


class WithDefaults(Points):
    """Starts in which the states named in `defaults` are written out at their defaults.

    Such a state has a derivative of its own, and still moves with the parameters that set it.
    """

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        super().__init__({**given, **defaults})
        self.defaults = tuple(defaults)


def default_states(loop: ClosedLoop, columns: Mapping[str, Any], runs: int) -> dict[str, Any]:
    """Each state's default start in each run, given a column for everything that varies."""
    varied = {name: values for name, values in columns.items() if name.startswith("plant.")}

    def start(values: dict[str, jax.Array]) -> jax.Array:
        return Dynamics.default_start(loop.with_parameters(values))

    whole = np.asarray(jax.vmap(start, axis_size=runs)(varied))
    return dict(zip(loop.plant.state_names, whole.T, strict=True))


def _moves(loop: ClosedLoop, paths: Sequence[str]) -> bool:
    if not paths or type(loop.plant).default_start is Plant.default_start:
        return False
    values = [parameter(loop, path) for path in paths]
    if any(value is None for value in values):  # an optional number, which may switch code on
        return True

    def start(*given: jax.Array) -> jax.Array:
        return Dynamics.default_start(loop.with_parameters(dict(zip(paths, given, strict=True))))

    return any(dce_jaxpr(jax.make_jaxpr(start)(*values).jaxpr, [True])[1])
