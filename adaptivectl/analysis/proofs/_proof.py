"""A proved set of starts, and its saved form."""

import functools
import json
import math
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import xarray as xr

from ..._errors import InputError, numbers, unknown, whole_number
from ...compiler.targets.intervals import Tape
from ...results._results import versions
from ...results._storage import load
from ...results._tables import kind_of
from . import _claim
from ._argument import Argument, Obstacle, weight_ranges
from ._members import Members
from ._model import Model
from ._search import Budget, Question, search

_ROWS_AT_ONCE = 2**18
_SECONDS_FOR_A_BOUND = 5.0


class Proof:
    """What `prove_region` proved. Print it for the claim and its assumptions.

    **Attributes:** `level`, up to which the function is proved, or 0 if nothing is; `names`, of
    the loop's states and then of whatever is uncertain; `counterexample`, a value for each of them
    at which a higher level fails, or None; `weights`, the range that each weight stays in; `boxes`,
    how many were examined; `attrs`, which are saved with it.
    """

    def __init__(
        self, model: Model, argument: Argument, obstacle: Obstacle, attrs: dict[str, Any]
    ) -> None:
        self.model, self.argument, self.obstacle, self.attrs = model, argument, obstacle, attrs
        self.level, self.names, self.boxes = argument.level, model.names, int(attrs["boxes"])
        self.counterexample = obstacle.point
        self.weights = {model.names[k]: ends for k, ends in weight_ranges(model, argument).items()}

    @functools.cached_property
    def _members(self) -> Members:
        return Members(self.model, self.argument)

    @functools.cached_property
    def volume(self) -> float:
        """That of the plant's starts that are proved, within the box. It is a sampled figure."""
        return self._members.volume()

    @functools.cached_property
    def ultimate_bound(self) -> dict[str, float]:
        """Under a disturbance, the furthest that each state can be from rest in the limit."""
        model, core = self.model, self.argument.core
        if not (model.disturbances and self.level > 0):
            return {}
        frame, bounds = self.argument.frame(model), {}
        for position, k in enumerate(model.resting):
            if frame.squares is not None:
                bounds[model.names[k]] = frame.furthest(k, core)
                continue
            count, offset = len(model.resting), frame.offsets[position]
            low, high = frame.box(core)[:, None, :count]
            excess = core - frame.function
            question = Question(-(offset * offset), excess, frame.coordinates, low, high, count)
            square = -search(question, 0.0, Budget(_SECONDS_FOR_A_BOUND)).level
            bounds[model.names[k]] = math.nextafter(math.sqrt(square), math.inf)
        return bounds

    @property
    def claim(self) -> str:
        return _claim.claim(self.model, self.argument, self.ultimate_bound, self.volume)

    @property
    def assumptions(self) -> list[str]:
        return _claim.assumptions(self.model, self.argument)

    @property
    def reason(self) -> str:
        """Why the level is no higher."""
        return _claim.reason(self.model, self.argument, self.obstacle)

    def _states(self, points: Any) -> np.ndarray:
        """Points with a last axis for the loop's states, which is NaN for those not given."""
        states, plant = self.names[: len(self.model.rates)], self.model.plant_states
        if isinstance(points, Mapping):
            for name in (name for name in points if name not in states):
                raise unknown("state", name, states)
            for name in (name for name in states[:plant] if name not in points):
                raise InputError(f"points has no values for {name!r}. Give each plant state.")
            columns = (numbers(name, points[name]) if name in points else np.nan for name in states)
            return np.stack(np.broadcast_arrays(*columns), axis=-1)
        array = numbers("points", points)
        if plant == 1 and (array.ndim < 2):
            array = array[..., None]
        if not array.ndim or array.shape[-1] not in (plant, len(states)):
            raise InputError(f"points has shape {array.shape}. Give rows of {states[:plant]}.")
        missing = np.full((*array.shape[:-1], len(states) - array.shape[-1]), np.nan)
        return np.concatenate([array, missing], axis=-1)

    def contains(self, points: Any) -> np.ndarray:
        """Whether each start is proved. `points` has rows of the plant's states or of all the
        loop's, or is a dictionary of arrays by name. The controller's default to their start.
        """
        states = self._states(points)
        rows = states.reshape(-1, states.shape[-1])
        chunks = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        return np.concatenate(list(map(self._members, chunks))).reshape(states.shape[:-1])[()]

    def sample(self, count: int, seed: int = 0) -> np.ndarray:
        """`count` starts of the plant, spread evenly over the proved set."""
        count, seed = whole_number("count", count), whole_number("seed", seed, least=0)
        if not self.volume:
            raise InputError("This proof holds no start of the plant, so there is none to sample.")
        volume, draw = self._members.envelope()
        found = np.zeros((0, self.model.plant_states))
        while len(found) < count:
            wanted = int(min(1.1 * count * volume / self.volume + 64, 4 * _ROWS_AT_ONCE))
            points = draw(wanted, seed * 1000 + len(found))
            found, seed = np.vstack([found, points[self.contains(points)]]), seed + 1
        return found[:count]

    def plane(self, cells: int) -> dict[str, np.ndarray]:
        """The axes of a `Grid` across the box in the first two states, with the others at rest and
        the controller started as in the proof.
        """
        model = self.model
        axes = [np.linspace(*ends, cells) for ends in model.box.T[:2]]
        axes += [np.array([value]) for value in model.centre[2 : model.plant_states]]
        given = {name: np.array([value]) for name, value in json.loads(self.attrs["start"]).items()}
        return given | dict(zip(self.names, axes, strict=False))

    def function(self, points: Any) -> np.ndarray:
        """The Lyapunov function at each start. `points` are as for `contains`."""
        model, states = self.model, self._states(points)
        rows = np.tile(model.centre, (states[..., 0].size, 1))
        rows[:, : model.plant_states] = states.reshape(len(rows), -1)[:, : model.plant_states]
        own = Tape(model.starts, model.variables(range(len(self.names)))).at(rows).T
        given = states.reshape(own.shape)
        offsets = (np.where(np.isnan(given), own, given) - model.centre[: own.shape[1]])[
            :, model.resting
        ]
        tape = Tape([self.argument.function], model.variables(model.resting))
        return tape.at(offsets).reshape(states.shape[:-1])[()]

    def to_dataset(self) -> xr.Dataset:
        """The figures, with the equations and the argument in full, as text."""
        variables: dict[str, Any] = {"level": self.level, "volume": self.volume}
        variables["share_of_box"] = self.volume / np.ptp(self.model.box, axis=0).prod()
        point = None if self.counterexample is None else self.counterexample.tolist()
        record = {
            "model": self.model.written(),
            "argument": self.argument.written(),
            "obstacle": self.obstacle._replace(point=point),
        }
        variables |= {
            f"ultimate_bound_{name}": bound for name, bound in self.ultimate_bound.items()
        }
        words = {
            "claim": self.claim,
            "assumptions": " ".join(self.assumptions),
            "reason": self.reason,
        }
        attrs = {"kind": "proof", "versions": versions(), "certificate": json.dumps(record)}
        return xr.Dataset(variables, attrs=self.attrs | words | attrs)

    @classmethod
    def read(cls, proof: Any) -> "Self | Proof":
        """From a proof, its dataset or the path of its file. Reading checks nothing."""
        if isinstance(proof, Proof):
            return proof
        dataset = load(proof) if isinstance(proof, str | os.PathLike) else proof
        if kind_of(dataset) != "proof":
            raise InputError("This is not a proof. Give what prove_region returned, or its file.")
        try:
            record = json.loads(dataset.attrs["certificate"])
            model = Model.parsed(record["model"])
            argument = Argument.parsed(record["argument"], model.terms)
            condition, cause, point = record["obstacle"]
            obstacle = Obstacle(condition, cause, point and np.array(point))
            if float(dataset["level"]) != argument.level or model.rest is None:
                raise ValueError("its parts do not agree")
            return cls(model, argument, obstacle, dict(dataset.attrs))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"This proof is damaged: {error}. Prove it again.") from None

    def __repr__(self) -> str:
        share = self.volume / np.ptp(self.model.box, axis=0).prod()
        size = [f"The set has volume {self.volume:.6g}, which is {100 * share:.4g}% of the box."]
        assumed = ["It assumes:", *(f"- {each}" for each in self.assumptions)]
        proved = self.level > 0
        return "\n".join([self.claim, *size * proved, self.reason, *assumed * proved])
