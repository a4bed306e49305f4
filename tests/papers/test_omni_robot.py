"""The robot's loops, against values from an independent coding of the same equations."""

import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.studies import omni_robot_loop

pytestmark = pytest.mark.thorough

TIGHT = {"rtol": 1e-11, "atol": 1e-13}
NOMINAL = [-7.604190, 0.848578, -2.050512]


def planar_error(now):
    return now["error"][:2]


ENDING = {
    "final": ac.metrics.final("state"),
    "estimates": ac.metrics.final("coefficients"),
    "rms": ac.metrics.rms(planar_error).between(3),
}
QUALITY = {
    "variation": (1 / 7) * ac.metrics.total_variation("u").between(3),
    "rms": ENDING["rms"],
    "rise": ac.metrics.rise_time("error[0]"),
    "settling": ac.metrics.settling_time("error[0]"),
    "overshoot": ac.metrics.overshoot("error[0]"),
}


def measured(loop, t1, metrics, **options):
    return ac.sweep(loop, t1=t1, metrics=metrics, engine="native", **options).squeeze()


@pytest.mark.parametrize(
    ("mismatch", "expected"),
    [
        (1, [-7.60419029, 0.84857772, -2.05051162, 0.14728003, 0.22311723]),
        (1.5, [-10.60348360, 0.78885278, -2.21982800, 0.13691411, 0.16102709]),
    ],
)
def test_coefficients(mismatch, expected):
    robot = ac.plants.OmniRobot(mismatch=mismatch)
    matrix = robot.input_matrix(np.zeros(3))
    found = [*robot.coefficients(), matrix[0, 2] / 2, matrix[2, 0]]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)


# fmt: off
STATES = [
    ("exact", 1, "deltoid", None, 0.1, [0.99112767, -0.00211403, 0.06719278], NOMINAL),
    ("published", 1, "deltoid", None, 0.1,
     [0.99097876, -0.00217177, 0.06720299], [-4.980148, 0.631326, -1.451869]),
    ("published", 1, "deltoid", None, 2,
     [-0.06365773, 0.43811058, 0.95105372], [-7.605710, 0.847275, -2.047327]),
    ("fixed", 1.5, "deltoid", None, 2, [-0.06366893, 0.43810849, 0.95105732], NOMINAL),
    ("measured", 1.5, "deltoid", None, 0.1,
     [0.99081557, -0.00220316, 0.06726081], [-7.527736, 0.569034, 0.331883]),
    ("measured", 1.5, "deltoid", None, 6,
     [-0.43633869, -0.70887506, -0.58778513], [-11.421107, 1.373342, -2.725515]),
    ("measured", 1.5, "lissajous", None, 2,
     [-0.29388312, 0.29389804, 0.95105408], [-11.159217, -0.475593, -1.306447]),
    ("published", 1, "deltoid", 1e-4, 0.1,
     [0.99099192, -0.00216568, 0.06719139], [-4.981841, 0.631500, -1.452317]),
    ("measured", 1.5, "deltoid", 1e-4, 2,
     [-0.06365742, 0.43811022, 0.95105408], [-11.122591, 0.566095, -1.306210]),
]
# fmt: on


@pytest.mark.parametrize(("law", "mismatch", "path", "sample_time", "t", "pose", "a"), STATES)
def test_pose_and_estimates(law, mismatch, path, sample_time, t, pose, a):
    hardware = ac.Hardware(sample_time=sample_time)
    loop = omni_robot_loop(law, path=path, mismatch=mismatch, hardware=hardware)
    # A run that ends on a sample has not taken it, so go a little further.
    found = measured(loop, t if sample_time is None else t + 1e-12, ENDING, **TIGHT)
    np.testing.assert_allclose(found["final"][:3], pose, rtol=0, atol=2e-8)
    np.testing.assert_allclose(found["estimates"], a, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("law", "path", "rms"),
    [
        ("fixed", "deltoid", 2.33343e-5),
        ("published", "deltoid", 2.27107e-5),
        ("measured", "deltoid", 2.09769e-6),
        ("fixed", "lissajous", 4.90601e-5),
        ("measured", "lissajous", 5.88450e-6),
    ],
)
def test_error_under_mismatch(law, path, rms):
    found = measured(omni_robot_loop(law, path=path, mismatch=1.5), 10, ENDING, **TIGHT)
    assert found["rms"] == pytest.approx(rms, rel=3e-4)  # the reference is a mean over a grid


@pytest.mark.parametrize(
    ("law", "variations", "rms", "rise", "settling", "overshoot"),
    [
        ("fixed", [21.2005, 21.2007], 4.53198e-6, 0.0761, 0.6869, 12.99),
        ("integral-sign", [1.34e7, 1.38e6], 9.9e-5, 0.0762, 0.6856, 13.12),
        ("constant-rate", [2.67e7, 2.78e6], 2.7e-4, 0.1493, 0.2668, 0.60),
        ("exponential", [2.78e7, 2.77e6], 4.5e-4, 0.1470, 0.2589, 0.58),
    ],
)
def test_sampled_laws(law, variations, rms, rise, settling, overshoot):
    loop = omni_robot_loop(law, hardware=ac.Hardware(sample_time=1e-4))
    table = measured(loop, 10, QUALITY, over={"hardware.sample_time": [1e-4, 1e-3, 2e-3]})
    share = 3e-4 if law == "fixed" else 0.05  # rounding can flip a switch
    np.testing.assert_allclose(table["variation"][:2], variations, rtol=share)
    assert table["rms"][0] == pytest.approx(rms, rel=share)
    assert table["rise"][0] == pytest.approx(rise, abs=1.5e-4)
    assert table["settling"][0] == pytest.approx(settling, abs=1.5e-4)
    assert table["overshoot"][0] == pytest.approx(overshoot, abs=0.006)
    if law == "fixed":
        assert table["variation"][2] == pytest.approx(5.6e5, rel=0.05)


def test_the_three_readings_of_the_noise():
    loop = omni_robot_loop(hardware=ac.Hardware(sample_time=1e-4, noise=0.0005))
    over = {"hardware.noise": [0.0005, 0.02236, 2.236], "hardware.seed": np.arange(16)}
    table = measured(loop, 10, QUALITY, over=over).mean("hardware.seed")
    np.testing.assert_allclose(table["rms"], [2.5e-5, 1.2e-3, 0.58], rtol=0.1)
    np.testing.assert_allclose(table["variation"], [1.3e6, 9.3e6, 7.7e7], rtol=0.05)


def test_the_native_map_agrees_with_diffrax():
    loop = omni_robot_loop("measured", hardware=ac.Hardware(saturation=60))
    starts = ac.Grid(x=[-30, 0.9, 3], vy=[0, 20])
    native, reference = (
        ac.region_of_attraction(loop, starts, t1=4, tolerance=1e-3, escape=25, engine=engine)
        for engine in ("native", "diffrax")
    )
    np.testing.assert_array_equal(native["outcome"], reference["outcome"])
    np.testing.assert_allclose(native["settling_time"], reference["settling_time"], atol=1e-3)
    assert {ac.Outcome.CONVERGED, ac.Outcome.DIVERGED} <= set(native["outcome"].values.flat)


def test_gradients_match_finite_differences():
    loop = omni_robot_loop("measured", mismatch=1.5)
    paths = ["controller.networks.learning.rate", "plant.mismatch"]
    cost = ac.metrics.itse("s")
    _, slopes = ac.gradient(loop, t1=0.5, cost=cost, wrt=paths, **TIGHT)
    for path in paths:
        value = loop.parameters[path]
        nudged = (loop.with_parameters({path: value * (1 + h)}) for h in (-1e-4, 1e-4))
        low, high = (float(measured(each, 0.5, {"cost": cost}, **TIGHT)["cost"]) for each in nudged)
        assert slopes[path] == pytest.approx(float((high - low) / (2e-4 * value)), rel=1e-4)


def test_unknown_names_get_the_nearest():
    with pytest.raises(ac.InputError, match="Did you mean 'measured'"):
        omni_robot_loop("measure")
    with pytest.raises(ac.InputError, match="Did you mean 'lissajous'"):
        omni_robot_loop(path="Lissajous")
