"""Which figures and remarks suit a result."""

import functools
from collections.abc import Callable
from typing import Any

import adaptivectl as ac

from .. import results

_UNDECIDED = {
    "FALLING": "is still falling. Try a longer t1",
    "RESTING": "is at rest away from zero",
    "OSCILLATING": "is oscillating. For a noisy loop, give a tolerance above late_error",
    "GROWING": "is growing",
}


def figures(result: Any, **choices: Any) -> dict[str, Callable[[], Any]]:
    """A function that draws each figure, by the suffix of its file."""
    from ..studies._calls import keys_of

    given = {name: value for name, value in choices.items() if value}
    names = {"": "region_map"} if "colour" in given else results.figures_for(result)
    drawings = {suffix: getattr(ac.plots, name) for suffix, name in names.items()}
    taken = {suffix: keys_of(draw).types.keys() & given for suffix, draw in drawings.items()}
    for name in given.keys() - set().union(*taken.values()):
        raise ac.InputError(f"This result's figures have no choice of {name}. Leave it out.")
    return {
        suffix: functools.partial(draw, result, **{name: given[name] for name in taken[suffix]})
        for suffix, draw in drawings.items()
    }


def notes(result: Any) -> list[str]:
    """How the result was made, and why any run failed or is undecided."""
    attrs, lines = result.attrs, []
    if "path" in attrs:
        why = f": {attrs['path_reason']}" if attrs["path"] != "native" else "."
        lines.append(f"Ran on the {attrs['path']} path{why}")
    if "spot_checks" in attrs:
        lines.append(
            f"Simulated {attrs['simulated']:,} of {result['outcome'].size:,} cells. "
            f"{attrs['spot_check_misses']:,} of {attrs['spot_checks']:,} spot checks missed."
        )
    if "reason" in result:
        import numpy as np

        reasons = result["reason"].values
        if results.kind_of(result) not in results.TRAJECTORIES:
            reasons = reasons[result["outcome"].values == ac.Outcome.FAILED]
        for code, count in zip(*np.unique(reasons[reasons != 0], return_counts=True), strict=True):
            lines.append(f"{count:,} run(s) ended early: {ac.Reason(code).description}.")
    judged = results.kind_of(result) != "basins"  # there, a rest elsewhere is an answer
    if judged and "late_trend" in result and "flag_meanings" in result["late_trend"].attrs:
        trends = result["late_trend"].values[result["outcome"].values == ac.Outcome.UNDECIDED]
        for name, why in _UNDECIDED.items():
            if count := int((trends == ac.Trend[name]).sum()):
                lines.append(f"{count:,} run(s) undecided: the error {why}.")
    return lines
