"""Runs the searches from every guess, and then carries the best one on where it needs that."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ._problem import Problem, Score
from ._result import Iteration
from ._search import Descent, Evolution, Searching, Stepper

# A search in new units is followed by another only if it gained more than this share.
_WORTHWHILE = 1e-3


def _summary(score: Score) -> tuple[float, float, float]:
    return score.cost.value, float(score.lost.mean()), float(np.sinh(score.worst_excess))


class Campaign:
    def __init__(
        self,
        problem: Problem,
        stepper: Callable[[Problem], Stepper],
        random: np.random.Generator,
        firsts: Sequence[Score],
        kept: Score | None,
    ) -> None:
        """`kept` is a point to beat, from which no search begins."""
        self._problem, self._stepper, self._random = problem, stepper, random
        self._kept, self._has_stabilised = kept, kept is not None
        self._searches = {guess: self._search(first) for guess, first in enumerate(firsts)}
        self._rows = [self._accepted()]
        self._before: tuple[float, ...] | None = None

    @property
    def _winner(self) -> int:
        return min(self._searches, key=lambda k: self._searches[k].rank(self._searches[k].best))

    @property
    def best(self) -> Score:
        search = self._searches[self._winner]
        return min(filter(None, (search.best, self._kept)), key=search.rank)

    @property
    def iterations(self) -> int:
        return len(self._rows) - 1

    def _search(self, first: Score) -> Searching:
        if self._problem.no_gradient:
            return Evolution(self._problem, first, self._random)
        stepper = self._stepper(self._problem)
        return Descent(self._problem, first, stepper, patient=self._has_stabilised)

    def _accepted(self) -> dict[int, Any]:
        parameters = self._problem.space.by_path
        return {
            guess: ((*_summary(s.here), s.here.converged), parameters(s.here.values))
            for guess, s in self._searches.items()
        }

    def run(self, iterations: int, callback: Any, progress: Any) -> str:
        """Returns how it ended."""
        try:
            while any(search.trials for search in self._searches.values()) or self._carry_on():
                if self.iterations >= iterations:
                    return "Stopped at the limit"
                self._iterate()
                if callback is not None:
                    values = self._problem.space.by_path(self.best.values)
                    callback(Iteration(self.iterations, *_summary(self.best), values))
                if progress is not None:
                    progress(self.iterations, iterations)
        except KeyboardInterrupt:
            return "Interrupted"
        return "Finished"

    def _iterate(self) -> None:
        going = [search for search in self._searches.values() if search.trials]
        scores = iter(self._problem.score([point for search in going for point in search.trials]))
        for search in going:
            search.tell([next(scores) for _ in search.trials])
        self._rows.append(self._rows[-1] | self._accepted())
        # Zero gains cross no quantiser's step, but the first that do anything will.
        if self.iterations.bit_count() == 1 and not self._problem.no_gradient:
            self._problem.screened([search.here.point for search in going])
            if self._problem.no_gradient:
                self._searches = {k: self._search(s.best) for k, s in self._searches.items()}

    def _carry_on(self) -> bool:
        """Start another search from the best point, if one may do better than the last."""
        problem, last = self._problem, self._searches[self._winner]
        best, had_gradient = last.best, not problem.no_gradient
        if had_gradient:  # a jump may be crossed here that the first guess never reached
            problem.screened([best.point])
        rank, values = last.rank(best), None
        if best.lost.any() and not self._has_stabilised:
            self._has_stabilised, values = True, problem.stable_values(best, self._random)
            if values is None and best.lost.all() and had_gradient:
                values = best.values
        gained = self._before is None or not np.allclose(rank, self._before, _WORTHWHILE, 0)
        # Units that were read off at zero gains say little about the loop that is now here.
        stale = problem.space.sized_by_effect.any() and gained
        if values is None and not stale and not (had_gradient and problem.no_gradient):
            return False
        self._before, self._kept = rank, self.best
        first = problem.resized(best.values if values is None else values)
        self._searches = {self._winner: (following := self._search(first))}
        return bool(following.trials)

    def history(self) -> xr.Dataset:
        dims, rows = ("iteration", "guess"), [list(row.values()) for row in self._rows]
        figures = np.moveaxis(np.array([[each for each, _ in row] for row in rows]), -1, 0)
        names = ("cost", "lost", "excess", "converged")
        variables: dict[str, Any] = {n: (dims, v) for n, v in zip(names, figures, strict=True)}
        for path, like in rows[0][0][1].items():
            axes = (f"{path}.axis{k}" for k in range(like.ndim))
            variables[path] = ((*dims, *axes), [[each[path] for _, each in row] for row in rows])
        coordinates = dict(zip(dims, map(np.arange, figures.shape[1:]), strict=True))
        attributes = {"mode": self._problem.mode, "best_guess": self._winner}
        return xr.Dataset(variables, coordinates, attributes)
