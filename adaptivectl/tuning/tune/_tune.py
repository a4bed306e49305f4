"""Tunes a loop's parameters by gradient descent or, where there is no gradient, by evolution."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
import xarray as xr

from ..._errors import InputError, unknown, whole_number
from ...analysis.linear._linearise import NoEquilibriumError, linearise
from ...engine import on_host
from ...loop import ClosedLoop, Metric, unedited
from ...results._tables import telling_format
from ...runs._plan import as_starts
from ...runs._sweep import Options
from ..gradient._paths import check_apart, listed, plan_for
from ..gradient._sensitivities import Mode
from ._campaign import Campaign
from ._goal import Goal
from ._judging import Judge
from ._problem import Problem, Score
from ._result import Iteration, Tuned, is_met
from ._robustness import MOST_NUMBERS
from ._space import Space

if TYPE_CHECKING:
    import optax

_ERROR_GROWTH = 10


@unedited()
@on_host
def tune(
    loop: ClosedLoop,
    starts: Any = None,
    *,
    t1: float,
    cost: Metric | Literal["region"],
    wrt: str | Sequence[str],
    limits: Mapping[str, tuple[Metric, float]] | None = None,
    margins: Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
    positive: Sequence[str] = (),
    tail: float = 1.0,
    guesses: int | Sequence[Mapping[str, Any]] = 1,
    held_out: Any = None,
    metrics: Mapping[str, Metric] | None = None,
    optimiser: "optax.GradientTransformation | None" = None,
    iterations: int = 200,
    mode: Mode | Literal["derivative-free"] = "auto",
    seed: int = 0,
    callback: Callable[[Iteration], None] | None = None,
    **options: Unpack[Options],
) -> Tuned:
    """Find the values of `wrt` that give the lowest cost over the starts.

    No step that loses a start is accepted. Ctrl-C ends the search and keeps the best so far.

    **Arguments:**

    - `loop`, `starts`, `t1`, `options`: as for `sweep`. Uncertain plant parameters go in
      `starts`. The option `progress` counts iterations.
    - `cost`: a metric that gives one number, or "region" for the most starts converged.
    - `wrt`: parameter paths, or prefixes such as "controller.network".
    - `limits`: names with a metric and the most that it may be on any start, as in
      {"peak input": (ac.metrics.peak("u"), 0.8)}.
    - `margins`: the least "gain" (a factor), "phase" (in degrees) and "delay" margins, and the
      greatest "sensitivity" peak, of `linearise(loop, t=t1)` for every plant among the starts.
    - `bounds`: {path: (low, high)}. A value that begins outside is moved in.
    - `positive`: paths to keep above zero, besides the fields that are annotated `Positive`.
    - `tail`: the share of the starts, worst first, that the cost is the mean of.
    - `guesses`: how many searches to run in one batch: one from the loop's values, and the rest
      from random ones near them. Or a list of further guesses, each as {path: value}.
    - `held_out`: the starts of the before-and-after table. By default, new ones like `starts`.
    - `metrics`: further rows for that table.
    - `optimiser`: any optax optimiser. The default is L-BFGS, which needs no learning rate.
    - `iterations`: the most batches of runs to spend.
    - `mode`: as for `gradient`, or "derivative-free". Where the runs have no gradient, as with a
      quantiser, the search goes on without one by itself.
    - `seed`: for the random guesses, a search without derivatives, and the held-out starts.
    - `callback`: called with an `Iteration` after each one; `print` shows live progress.

    **Returns:** a `Tuned`, whose `loop` is the best one seen.
    """
    from ._steppers import stepper_for  # optax is slow to import, and most commands never need it

    for name in options.keys() - Options.__annotations__.keys():
        raise unknown("option", name, [*tune.__annotations__, *Options.__annotations__])
    goal, names = Goal.checked(cost, tail, limits, margins), listed("wrt", wrt)
    iterations, seed = whole_number("iterations", iterations), whole_number("seed", seed, least=0)
    stepper = stepper_for(optimiser)
    plan, places = plan_for(loop, starts, names)
    for name in places.keys() - plan.over.keys():
        raise InputError(f"wrt names {name!r}, which the starts set. Tune only parameters.")
    space, random = Space(loop, list(places), bounds, positive), np.random.default_rng(seed)
    space.guesses(guesses, np.random.default_rng(seed))  # refuses bad ones before anything runs
    positions = np.concatenate([place.ravel() for place in places.values()])
    problem = Problem(plan, positions, space, goal, t1, mode, options)

    if goal.margins:
        _check_has_margins(loop, t1, positions.size)
    judge = Judge(goal, metrics, t1, options, names)
    if held_out is not None:
        check_apart(loop, list(places), held_out := as_starts(loop, held_out))
    before = judge.measure(loop, plan.starts)
    if before["lost"] or guesses != 1:  # saves compiling twice
        problem.expect_losses()
    left = problem.find_units(random)
    points = space.guesses(guesses, random)
    firsts = problem.begin(points, names, space.near(points[0], random))
    campaign = Campaign(problem, stepper, random, firsts, left)
    ending = campaign.run(iterations, callback, options.get("progress"))

    best = campaign.best
    tuned = loop.with_parameters(space.by_path(best.values))
    held_out = judge.unseen(tuned, plan.starts, seed) if held_out is None else held_out
    training = judge.table([before, judge.measure(tuned, plan.starts)])
    table = judge.table([judge.measure(each, held_out) for each in (loop, tuned)])
    met = {name: is_met(training[name]) for name in goal.thresholds}
    faults = _faults(goal, best, training, table) + [
        f"{path} moved by a factor of over 10,000; if that is not usable, give it `bounds`."
        for path in space.runaways(best.values)
    ]
    method = [f"It searched without derivatives, since {problem.no_gradient}."]
    method *= bool(problem.no_gradient)
    return Tuned(
        loop=tuned,
        original=loop,
        parameters=space.by_path(best.values),
        cost=np.inf if best.lost.any() else best.cost.value,
        met=met,
        succeeded=all(met.values()) and not best.lost.any() and _useful(goal, training),
        interrupted=ending == "Interrupted",
        message=" ".join([f"{ending} after {campaign.iterations} iterations.", *method, *faults]),
        history=campaign.history(),
        table=table,
        training=training,
        starts=plan.starts,
        held_out=held_out,
        t1=float(t1),
        options=options,
    )


def _check_has_margins(loop: ClosedLoop, t1: float, count: int) -> None:
    if count > MOST_NUMBERS:
        raise InputError(
            f"wrt covers {count:,} numbers. With margins, tune at most {MOST_NUMBERS} of them."
        )
    try:
        model = linearise(loop, t=t1)
    except NoEquilibriumError:  # other gains may have one
        model = linearise(loop, {}, t=t1)
    _ = model.margins  # refused if there is no loop, or if it has a kink


def _useful(goal: Goal, training: xr.Dataset) -> bool:
    """A lower cost is no success if starts stopped converging to pay for it."""
    before, after = training["converged"].values
    return bool(after > 0 if goal.is_region else after >= before)


def _faults(goal: Goal, best: Score, training: xr.Dataset, table: xr.Dataset) -> list[str]:
    """All that the user must know before using the tuned loop."""
    faults = []
    remedy = "Try other `guesses`, wider bounds or smaller starts."
    if best.lost.any():
        faults.append(
            f"It could not recover {best.lost.sum()} of {best.lost.size} starts: for the first, "
            f"{best.why_lost}. {remedy}"
        )
    elif goal.is_region and not _useful(goal, training):
        faults.append(f"It could not make any start converge by t1. {remedy}")
    elif table["lost"].item(1) and not goal.is_region:
        faults.append(f"{table['lost'].item(1):.1%} of the held-out starts are lost.")
    for name, (_, bound) in goal.thresholds.items():
        tuning, held_out = training[name].item(1), table[name].item(1)
        show = telling_format([tuning, held_out, bound], noise=0)
        if not is_met(training[name]):
            faults.append(f"The limit {name!r} is not met: {show(tuning)} against {bound:.10g}.")
        elif not is_met(table[name]):
            faults.append(f"The limit {name!r} holds, but held-out starts reach {show(held_out)}.")
    before, after = training["converged"].values
    remedy = "Add the error to the cost, or a limit on the settling time."
    first, last = training["final error"].values
    if after < before:
        faults.append(f"Fewer starts converge by t1: {after:.1%} against {before:.1%}. {remedy}")
    elif after < 1 and last > _ERROR_GROWTH * first and not training["lost"].any():
        faults.append(f"The final error grew from {first:.3g} to {last:.3g}. {remedy}")
    return faults
