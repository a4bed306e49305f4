"""Chooses between single and multiple shooting."""

from typing import Any

import numpy as np

from ..._errors import InputError
from ...engine import Progress, Stop
from ...loop import Reason
from ._experiment import Runs
from ._multiple import draw_together
from ._problem import Problem
from ._single import Solution, descend, shoot

# A fit that leaves more than this share of an output's variance may be in the wrong valley.
_UNEXPLAINED = 0.1
# Where errors grow by more than this, one run cannot be expected to follow a log.
_UNSTABLE = 1e3
# The guess and the samples to a stretch, in each attempt at multiple shooting.
_ATTEMPTS = ((0, 16), (0, 4), (1, 16), (2, 16), (3, 16))
# In misfit: more than chance would give.
_CLEARLY = 10.0


def search(problem: Problem, guesses: Any, seed: int, progress: Progress | None = None) -> Solution:
    """The best fit from one run through each log or, for an unstable plant, from many."""
    with np.errstate(all="ignore"):  # a guess may overflow, and is then passed over
        if problem.lacks_units:
            problem.set_missing_units(shoot(problem, problem.first[None]).curvature[0])
        points = problem.guesses(guesses, seed)
        best, loose, confirmed = descend(problem, points, progress), None, 0
        for guess, length in (attempt for attempt in _ATTEMPTS if attempt[0] < len(points)):
            if best is not None and (_convincing(best) or confirmed == 2):
                break
            loose = loose or _loosened(problem)
            found = draw_together(loose, loose.point_like(problem, points[guess]), length)
            if found is None:
                continue
            pieced, growth = found
            whole = descend(problem, problem.point_like(loose, pieced.point)[None])
            if best and whole and growth <= _UNSTABLE and abs(whole.misfit - best.misfit) < 1:
                confirmed += 1  # so what is left unexplained may well be noise
            best = _better(best, whole, 0.01)
            if growth > _UNSTABLE:
                best = _better(best, pieced, _CLEARLY + 2 * (loose.free.sum() - problem.free.sum()))
        if best is None:
            raise InputError(_why_not(problem))
    return best


def _loosened(problem: Problem) -> Problem:
    """An unstable plant would have to be bent to follow a log from a start that is slightly off."""
    loose = problem.with_all_starts_free()
    if loose.lacks_units:
        values, count = loose.space.values(loose.first), loose.parameter_count
        curvature = 0
        for log, experiment in enumerate(loose.experiments):
            opening = experiment.edges(_ATTEMPTS[0][1])
            runs = experiment.run(values[:count], loose.starts(values)[log][None], 0, opening[1])
            curvature += loose.slopes(log).T @ runs.curvature[0] @ loose.slopes(log)
        loose.set_missing_units(curvature * loose.counts.max() / opening[1])
    return loose


def _better(best: Solution | None, other: Solution | None, margin: float) -> Solution | None:
    if best is None or other is None:
        return best or other
    return other if other.misfit < best.misfit - margin else best


def _convincing(solution: Solution) -> bool:
    return solution.settled and solution.problem.unexplained(solution.squares) <= _UNEXPLAINED


def _why_not(problem: Problem) -> str:
    failures = []

    def note(log: int, starts: Any, slopes: Any, runs: Runs) -> None:
        if not runs.arrived[0]:
            stopped = runs.reason[0] not in (Stop.NONE, Stop.LIMIT)
            why = Reason(runs.reason[0]).description if stopped else "its outputs are not finite"
            failures.append(f"at t = {problem.experiments[log].t[runs.index[0]]:g}, {why}")

    shoot(problem, problem.first[None], each=note)
    return (
        f"The plant cannot be run through the log from any guess. From its own values, "
        f"{failures[0] if failures else 'its derivatives overflow'}. "
        "Check the model, its first values and the log's start."
    )
