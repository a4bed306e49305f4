"""Gradients through the standard laws, against central differences."""

import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.adaptation import (
    DeadZone,
    EModification,
    Normalisation,
    Projection,
    SigmaModification,
    WingRockFeatures,
)
from adaptivectl.controllers import PID, DirectMRAC, IndirectMRAC, Linear, SingleNeuron
from adaptivectl.loop import parameter
from adaptivectl.plants import StateSpace, WingRock

ROLL = {"model_a": [[0, 1], [-4, -2]], "model_b": [0, 4], "b": [0, 1], "eta": 5}
LAG = StateSpace(a=-1, b=0.5)
SAFE = Normalisation(), SigmaModification(0.1), DeadZone(0.05), Projection(-0.5, 0.5)
CASES = {
    "e-modification from zero error and zero weights": (
        WingRock(),
        DirectMRAC(**ROLL, features=WingRockFeatures(), modifications=[EModification(0.5)]),
        ["eta", "model_a[1, 0]", "modifications[0].kappa"],
    ),
    "indirect": (
        LAG,
        IndirectMRAC(-2, 2, b=2, modifications=[Projection(radius=0.5)]),
        ["eta", "b"],
    ),
    "saturating PID": (LAG, PID(6, 4, 0.2, limit=2.5), ["kp", "ki", "kd", "limit"]),
    "linear": (LAG, Linear(-1, 1, 2, 3), ["a[0, 0]", "d[0, 0]"]),
    "modified neuron": (
        LAG,
        SingleNeuron([1], 3, SAFE),
        ["eta", "modifications[1].sigma", "modifications[2].width", "modifications[3].lower"],
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough
def test_gradient_matches_finite_differences(case):
    plant, law, names = CASES[case]
    loop = ac.ClosedLoop(plant, law, reference=ac.waveforms.Sine(1, 1.3, 1))
    paths = [f"controller.{name}" for name in names]
    cost, options = ac.metrics.ise() + ac.metrics.ise("input"), {"t1": 5, "rtol": 1e-11}
    _, slopes = ac.gradient(loop, cost=cost, wrt=paths, engine="native", **options)

    here = np.array([parameter(loop, path) for path in paths])
    nudged = here + 1e-3 * np.abs(here) * np.vstack([np.eye(here.size), -np.eye(here.size)])
    points = ac.Points(dict(zip(paths, nudged.T, strict=True)))
    costs = ac.sweep(loop, points, metrics={"cost": cost}, atol=1e-13, **options)["cost"].values
    differences = np.subtract(*costs.reshape(2, -1)) / (2e-3 * np.abs(here))
    np.testing.assert_allclose([slopes[path] for path in paths], differences, rtol=1e-3)
