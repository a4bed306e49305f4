"""An ellipsoid that a Lyapunov function gives as a region of attraction, and its check."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import xarray as xr

from .._errors import InputError, numbers, positive_number
from ..controllers._lqr import weight_matrix
from ..loop import ClosedLoop, Dynamics, Outcome, check_shape, state_scales
from ..results._storage import as_dataset
from ..runs._plan import check_loop
from ._neuron_design import stable_slow_model


class EstimateCheck(NamedTuple):
    """A Lyapunov estimate against a sampled result.

    **Attributes:** `inside`, how many starts lie in the estimate; `coverage`, the share of the
    converged starts that do; `diverged`, `undecided` and `failed`, how many inside it ended so.
    These keep the dimensions of any swept parameters. `failures` lists each run that starts inside
    and does not converge, with its start, its `outcome` and its `ratio`, deepest first.
    """

    inside: xr.DataArray
    coverage: xr.DataArray
    diverged: xr.DataArray
    undecided: xr.DataArray
    failed: xr.DataArray
    failures: xr.Dataset

    def to_dataset(self) -> xr.Dataset:
        """The counts and the coverage."""
        found = {name: getattr(self, name) for name in self._fields[:-1]}
        return xr.Dataset(found, attrs={"kind": "estimate_check"})

    def __repr__(self) -> str:
        table = self.to_dataset()
        table = table if table.sizes else table.expand_dims("result")
        return (
            table.reset_coords(drop=True).to_dataframe().to_string(index="result" not in table.dims)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class LyapunovEstimate:
    """The ellipsoid (x - centre)' P (x - centre) <= level. Make one to check your own.

    **Arguments:** `loop`, which names the states and gives the start of those that a sampled
    result does not vary; `P`, positive definite; `level`; `centre`, by default the origin.
    """

    loop: ClosedLoop = dataclasses.field(repr=False)
    P: np.ndarray
    level: float
    centre: Any = None

    def __post_init__(self) -> None:
        check_loop(self.loop)
        size = len(self.loop.plant.state_names)
        centre = np.zeros(size) if self.centre is None else numbers("centre", self.centre)
        check_shape("centre", centre, (size,), why="one number for each state")
        object.__setattr__(self, "centre", centre)
        object.__setattr__(self, "P", weight_matrix("P", self.P, size))
        object.__setattr__(self, "level", positive_number("level", self.level))

    @property
    def volume(self) -> float:
        half = len(self.P) / 2
        ball = half * math.log(math.pi * self.level) - math.lgamma(half + 1)
        return math.exp(ball - np.linalg.slogdet(self.P)[1] / 2)

    def ratio(self, x: Any) -> np.ndarray:
        """The Lyapunov function over `level`, for one state or rows of them. It is <= 1 inside."""
        x = np.atleast_1d(numbers("x", x))
        check_shape("x", x, (*x.shape[:-1], len(self.P)), why="one number for each state")
        offset = x - self.centre
        return np.asarray(np.sum(offset @ self.P * offset, axis=-1) / self.level)

    def starts_in(self, result: xr.Dataset) -> Mapping[str, xr.DataArray]:
        """Each state's start in a sampled result: a coordinate, or else the plant's default."""
        names = self.loop.plant.state_names
        if "outcome" not in result or not set(names) & set(result.coords):
            raise InputError(
                f"result has no outcomes at starts of {tuple(names)}. Give a result of "
                "region_of_attraction or sweep for this loop."
            )
        default = np.asarray(Dynamics.default_start(self.loop))
        return {
            name: result[name] if name in result.coords else xr.DataArray(value)
            for name, value in zip(names, default, strict=True)
        }

    def check(self, result: xr.Dataset) -> EstimateCheck:
        """How much of a sampled region this covers, and which starts inside it do not converge.

        The coverage is of the starts sampled, so for a slice it is a share of that slice.
        """
        result = as_dataset(result)
        starts = xr.broadcast(*self.starts_in(result).values())
        dims = starts[0].dims
        ratio = xr.DataArray(self.ratio(np.stack(starts, axis=-1)), dims=dims)
        outcome = result["outcome"].drop_attrs()
        inside = (ratio <= 1).broadcast_like(outcome).transpose(*outcome.dims)
        counts = {code: (inside & (outcome == code)).sum(dims) for code in Outcome}
        converged = (outcome == Outcome.CONVERGED).sum(dims)

        runs = result[["outcome"]].assign(ratio=ratio)
        runs = runs if runs.sizes else runs.expand_dims("start")
        places = np.nonzero(np.atleast_1d(inside & (outcome != Outcome.CONVERGED)))
        picks = zip(runs["outcome"].dims, places, strict=True)
        failures = runs.isel({dim: xr.Variable("run", place) for dim, place in picks})
        return EstimateCheck(
            inside.sum(dims),
            counts[Outcome.CONVERGED] / converged.where(converged > 0),
            counts[Outcome.DIVERGED],
            counts[Outcome.UNDECIDED],
            counts[Outcome.FAILED],
            failures.sortby("ratio") if failures["ratio"].ndim else failures,
        )


def lyapunov_estimate(loop: ClosedLoop, q: Any = None) -> LyapunovEstimate:
    """The single-neuron paper's region: the largest x' P x <= level within |sum(x / c)| < 1.

    P solves A' P + P A = -q for the slow model's A, where `q` is a number, a diagonal or a
    matrix. By default each state is weighed against its declared scale or, with none, against
    its c. The ellipsoid is invariant for that linear model alone. It says nothing certain
    about a finite eta or a nonlinear plant, so `check` it against a sampled region.
    """
    model = stable_slow_model(loop)
    if loop.hardware.lag is not None:
        raise InputError(
            f"hardware.lag is {loop.hardware.lag}, and the estimate is for the plant's states "
            "alone. Estimate without the lag, and check that against samples with it."
        )
    weights = model.C[:-1] / np.asarray(loop.controller.c)[:, None]  # type: ignore[union-attr]
    gain = weights.sum(axis=0)
    if q is None:
        declared = np.asarray(state_scales(loop.plant))
        q = np.sum(weights**2, axis=0)
        q[declared > 0] = declared[declared > 0] ** -2
        if not q.all():
            raise InputError(
                f"The neuron does not see {loop.plant.state_names[q.argmin()]}, so c gives it no "
                "weight. Give q, or declare that state in the plant's scales."
            )
    q = weight_matrix("q", q, len(model.A))
    # In the units of q, since the solver does no scaling of its own.
    sizes = np.diag(q) ** -0.5
    a, areas = model.A * sizes / sizes[:, None], np.outer(sizes, sizes)
    a, (factors, _) = scipy.linalg.matrix_balance(a, permute=False, separate=True)
    areas, pace = areas * np.outer(factors, factors), np.abs(a).max()
    p = scipy.linalg.solve_continuous_lyapunov(a.T / pace, -q * areas / pace) / areas
    saturation = loop.hardware.saturation
    bound = 1.0 if saturation is None else min(1.0, saturation.item())
    return LyapunovEstimate(loop, p, bound**2 / (gain @ np.linalg.solve(p, gain)), model.x)
