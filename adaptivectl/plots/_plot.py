"""The usual figure of any result."""

from typing import Any

from matplotlib.figure import Figure

from .. import plots
from .._errors import InputError
from ..results._kinds import figures_for
from ..results._storage import as_dataset


def plot(result: Any, ax: Any = None, **choices: Any) -> Figure:
    """Draw what any verb returned, as the command line does. `choices` go to the function that
    suits it, such as `region_map` or `trajectory`.
    """
    dataset = as_dataset(result)
    if not (name := figures_for(dataset).get("")):
        raise InputError("This result has nothing to draw. Print it, or use `summary`.")
    return getattr(plots, name)(dataset, ax=ax, **choices)  # type: ignore[no-any-return]
