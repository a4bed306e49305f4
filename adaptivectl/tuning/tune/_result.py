"""What tuning gives back."""

import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ...loop import ClosedLoop, describe, parameter
from ...results._tables import telling_format
from ...runs._starts import Starts
from ...runs._sweep import Options

_NUMBERS_SHOWN = 8


class Iteration(NamedTuple):
    """The best point so far. `lost` is a share of the starts, and `cost` covers the others.
    `excess` is the most by which a limit is broken, as a share of that limit or, if that is less,
    of how much its metric varies.
    """

    number: int
    cost: float
    lost: float
    excess: float
    parameters: dict[str, np.ndarray]

    def __str__(self) -> str:
        lost = f", {self.lost:.1%} of starts lost" if self.lost else ""
        broken = f", a limit broken by {self.excess:.1%}" if self.excess else ""
        return f"iteration {self.number}: cost {self.cost:.6g}{lost}{broken}"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tuned:
    """The best loop that tuning saw, and how it compares with the `original`.

    **Attributes:**

    - `loop`, `parameters`: the tuned loop, and its tuned values by path.
    - `cost`: its cost on the tuning starts; infinite if it loses any.
    - `met`: whether each limit and margin holds on every tuning start.
    - `succeeded`: whether every limit is met, no start is lost, and no fewer starts converge.
      `message` says more.
    - `interrupted`: whether Ctrl-C ended the search.
    - `history`: each guess's `cost`, `lost`, `excess`, `converged` and parameters, by iteration.
    - `table`: the loop "before" and "after", measured on the `held_out` starts.
    - `training`: the same on the tuning `starts`.
    """

    loop: ClosedLoop
    original: ClosedLoop
    parameters: dict[str, np.ndarray]
    cost: float
    met: dict[str, bool]
    succeeded: bool
    interrupted: bool
    message: str
    history: xr.Dataset
    table: xr.Dataset
    training: xr.Dataset
    starts: Starts
    held_out: Starts
    t1: float
    options: Options

    def to_dataset(self) -> xr.Dataset:
        """The history, with the tables as `held_out` and `training`, and the tuned values."""
        tables = {"held_out": self.table, "training": self.training}
        names = [name for name in self.table.data_vars if name in self.training]
        return self.history.assign(
            {key: table[names].to_dataarray("measure") for key, table in tables.items()}
        ).assign_attrs(
            kind="tuning",
            loop=json.dumps(describe(self.loop)),
            original=json.dumps(describe(self.original)),
            tuned=json.dumps(describe(self.parameters)),
            met=json.dumps(self.met),
            message=self.message,
            succeeded=int(self.succeeded),
            starts=repr(self.starts),
            held_out_starts=repr(self.held_out),
            t1=self.t1,
        )

    def __repr__(self) -> str:
        changes = [
            f"  {path}: {_shown(parameter(self.original, path))} -> {_shown(value)}"
            for path, value in self.parameters.items()
        ]
        heading = f"On {len(self.held_out):,} held-out starts"
        rows = {heading: ("before", "after", "")}
        for name, pair in self.table.data_vars.items():
            before, after = map(telling_format(pair.values, least=5), pair.values)
            rows[f"  {name}"] = (before, after, _verdict(pair))
        width = max(map(len, rows))
        table = [
            f"{k:<{width}} {a:>11} {b:>11}  {note}".rstrip() for k, (a, b, note) in rows.items()
        ]
        return "\n".join([self.message, *changes, *table])


def is_met(row: xr.DataArray) -> bool:
    """Whether the tuned loop keeps to the threshold of this row of a table."""
    return bool(row.attrs.get("least", -np.inf) <= row.item(1) <= row.attrs.get("limit", np.inf))


def _verdict(row: xr.DataArray) -> str:
    outcome = "met" if is_met(row) else "NOT MET"
    return "".join(f"{kind} {bound:.10g}: {outcome}" for kind, bound in row.attrs.items())


def _shown(values: Any) -> str:
    array = np.asarray(values)
    if array.size > _NUMBERS_SHOWN:
        return f"{array.size:,} numbers of RMS {np.sqrt(np.mean(array**2)):.4g}"
    text = np.array2string(array, separator=", ", formatter={"float_kind": "{:.4g}".format})
    return text.replace("\n", "")
