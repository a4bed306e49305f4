"""The single-neuron paper's loops, against values from SciPy at rtol 1e-11."""

import numpy as np
import pytest
from differences import central_differences

import adaptivectl as ac
from adaptivectl.controllers import LQR, NestedSaturation, SingleNeuron, SlidingMode, StateFeedback

pytestmark = pytest.mark.thorough

CART = ac.plants.CartPendulum()
NEURON = SingleNeuron([40, 5, 1, 1], eta=50)
LEVELS = [0.99, 0.49, 0.214]
NESTED = NestedSaturation(LEVELS, gain=(14 * 2**1.5) ** -0.5)
EFFORT = ac.metrics.itse("u")
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def sliding(limit):
    return SlidingMode(CART, [1, 3, 3, 1], gain=2, layer=0.005, limit=limit)


def effort(loop, t1=60):
    table = ac.sweep(loop, t1=t1, metrics={"effort": EFFORT}, engine="native", **TIGHT)
    return table["effort"].item()


@pytest.mark.parametrize(
    ("controller", "reference", "published"),
    [
        (NEURON, 0.040019, 0.04001),
        (StateFeedback([1, 3, 4.2, 3], limit=1), 0.305984, 0.30598),
        (NESTED, 0.071115, 0.07111),
        (sliding(2), 0.803249, 0.80324),
    ],
)
def test_table_5(controller, reference, published):
    ours = effort(ac.ClosedLoop(CART, controller))
    assert ours == pytest.approx(reference, abs=1e-6)
    assert ours == pytest.approx(published, rel=5e-4)


@pytest.mark.parametrize(
    ("controller", "reference"),
    [
        (LQR(CART, limit=1), 0.296673),
        (NestedSaturation(LEVELS, gain=0.150), 0.071039),
        (sliding(1), 1.536905),
    ],
)
def test_the_other_readings_of_table_5(controller, reference):
    assert effort(ac.ClosedLoop(CART, controller)) == pytest.approx(reference, abs=1e-6)


@pytest.mark.parametrize(
    ("eta", "start", "peak", "state_times", "surface_times"),
    [
        (10, [0.4, -0.2, 0.1], 0.15438, (6.07, 4.40), (2.66, 0.99)),
        (10, [0.8, 0.4, 0.2], 0.97154, (9.88, 8.19), (1.90, 1.23)),
        (0.5, [0.4, -0.2, 0.1], 0.51480, (48.27, 42.32), (40.14, 34.09)),
    ],
)
def test_table_4(chain, eta, start, peak, state_times, surface_times):
    def measure(share, band):
        metrics = {
            "input": ac.metrics.peak("u"),
            "surface": ac.metrics.peak("s"),
            "state time": ac.metrics.settling_time("x", share=share),
            "surface time": ac.metrics.settling_time("s", band=band),
        }
        loop = chain.with_parameters({"controller.eta": eta})
        return ac.sweep(loop, start, t1=100, metrics=metrics).squeeze()

    peaks = measure(1, 1)
    assert peaks["input"].item() == pytest.approx(peak, abs=1e-5)
    for share, state, surface in zip((0.02, 0.05), state_times, surface_times, strict=True):
        times = measure(share, share * peaks["surface"].item())
        assert times["state time"].item() == pytest.approx(state, abs=0.006)
        assert times["surface time"].item() == pytest.approx(surface, abs=0.006)


def test_the_cart_map_runs_natively_and_agrees_with_diffrax():
    loop = ac.ClosedLoop(CART, NEURON)
    grid = ac.Grid(w1=np.linspace(-2, 2, 14), w2=np.linspace(-2, 2, 14))
    native, reference = (
        ac.region_of_attraction(loop, grid, t1=150, escape=100, engine=engine)
        for engine in ("lanes", "diffrax")
    )
    assert native.attrs["path"] == "native"
    assert 0.1 < (native["outcome"] == ac.Outcome.CONVERGED).mean() < 0.9
    np.testing.assert_array_equal(native["outcome"], reference["outcome"])


@pytest.mark.parametrize(
    ("controller", "paths"),
    [
        (NEURON, ["controller.c[1]", "controller.eta"]),
        (LQR(CART, limit=1), ["controller.gain[0, 2]", "controller.limit"]),
        (NESTED, ["controller.levels[2]", "controller.gain"]),
        (sliding(2), ["controller.surface[1]", "controller.gain"]),
    ],
)
def test_gradients_match_finite_differences(controller, paths):
    loop = ac.ClosedLoop(CART, controller)
    _, slopes = ac.gradient(loop, t1=20, cost=EFFORT, wrt=paths, **TIGHT)
    for path in paths:
        expected = central_differences(loop, None, 20, EFFORT, path, step=1e-3)
        assert slopes[path] == pytest.approx(expected, rel=1e-3)
