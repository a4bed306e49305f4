"""A fitted plant against its logs."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .._errors import InputError
from ..results._storage import as_dataset
from ..results._tables import kind_of
from ._style import COLOURS, label, legend, panels, title

_MOST_LOGS = 4
# More points than this are drawn as a picture, even in a PDF.
_MOST_AS_VECTORS = 5000


def fit_and_residuals(fitted: Any, ax: Any = None) -> Figure:
    """Draw each output as measured and as fitted, above what is left over.

    **Arguments:** `fitted`, from `fit`, its `check` or `load`; `ax`, two axes for each output of
    each log, row by row. The first four logs are drawn, side by side.
    """
    result = as_dataset(fitted)
    if kind_of(result) != "fit":
        raise InputError("fitted holds no fit. Give what fit, or its check, returned.")
    logs, outputs = np.unique(result["log"])[:_MOST_LOGS], result.sizes["output"]
    size = (6.4 if len(logs) == 1 else 4.2, 1.9)
    figure, axes = panels(ax, 2 * outputs * len(logs), columns=len(logs), size=size, sharex="col")
    grid = np.reshape(np.array(axes, object), (outputs, 2, len(logs)))
    for column, log in enumerate(logs):
        for row, (above, below) in enumerate(grid[..., column]):
            own = result.isel(sample=result["log"].values == log, output=row)
            t, unit = own["t"].values, own["unit"].item()
            dots: Any = {"linestyle": "", "marker": ".", "markersize": 2.5, "color": "0.45"}
            dots["rasterized"] = len(t) > _MOST_AS_VECTORS
            above.plot(t, own["measured"].values, label="measured", **dots)
            above.plot(t, own["fitted"].values, "-", color=COLOURS[1], label="model")
            above.set_ylabel(label(own["output"].item(), unit))
            below.axhline(0, color=COLOURS[1], linewidth=0.8)
            below.plot(t, own["residual"].values, **dots)
            below.set_ylabel(label("residual", unit))
        grid[-1, 1, column].set_xlabel("time (s)")
        if len(logs) > 1:
            title(grid[0, 0, column], f"log {log}")
    legend(figure if ax is None else axes[0], axes[0].lines[-2:])
    return figure
