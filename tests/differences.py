"""The reference that gradients are tested against."""

import numpy as np

import adaptivectl as ac
from adaptivectl.loop import parameter


def central_differences(loop, starts, t1, cost, path, step=1e-5):
    """The derivative of the mean cost with respect to one number, from two tight sweeps."""
    value = float(parameter(loop, path))
    change = step * (abs(value) or 1)
    over = {path: [value - change, value + change]}
    table = ac.sweep(loop, starts, t1=t1, over=over, metrics={"cost": cost}, rtol=1e-12, atol=1e-14)
    return np.diff(table["cost"].mean("start", skipna=False)).item() / (2 * change)
