"""Points from boxes and balls, and intervals that cover as often as they say."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Cubic, Lag, ReversedVanDerPol
from scipy import stats

import adaptivectl as ac

VAN_DER_POL = ac.ClosedLoop(ReversedVanDerPol())
AREA, SHARE = 13.72222, 0.381173
SATURATED = ac.ClosedLoop(Lag(pole=-1), ac.controllers.StateFeedback([[3]], limit=1))
both_samplings = pytest.mark.parametrize("sampling", ["random", "sobol"])


def square(**options):
    return ac.Box(x1=(-3, 3), x2=(-3, 3), **options)


def covers(found, share):
    return bool(((found["share_low"] <= share) & (share <= found["share_high"])).all())


@settings(max_examples=30)
@given(st.sampled_from(["random", "sobol"]), st.lists(st.integers(0, 700), min_size=2, max_size=2))
def test_points_do_not_depend_on_chunks_or_on_their_number(sampling, bounds):
    first, last = min(bounds), max(bounds) + 1
    box = ac.Box(a=(0, 1), b=(-2, 5), c=(1, 1), samples=999, seed=4, sampling=sampling)
    ball = ac.Ball(a=1, b=2, c=3, radius=2, samples=999, seed=4, sampling=sampling)
    for starts in (box, ball):
        fewer = starts.redrawn(last, seed=4)
        np.testing.assert_array_equal(fewer.rows(first, last), starts.rows(0, 999)[first:last])


def test_sobol_points_are_scipys():
    box = ac.Box(a=(0, 1), b=(0, 1), c=(0, 1), samples=16 * 512, seed=7, sampling="sobol")
    points = box.rows(0, len(box))
    for scramble, source in enumerate(np.random.default_rng(7).spawn(16)):
        expected = stats.qmc.Sobol(3, bits=32, rng=source).random(512)
        np.testing.assert_allclose(points[scramble::16], expected, rtol=0, atol=2**-32)


@both_samplings
@pytest.mark.parametrize("dimension", [1, 2, 7])
def test_ball_is_uniform(dimension, sampling):
    centre = {f"x{k}": float(k) for k in range(dimension)}
    radius = {name: 1 + value for name, value in centre.items()}
    ball = ac.Ball(centre, radius=radius, samples=4096, sampling=sampling)
    unit = (ball.rows(0, 4096) - list(centre.values())) / list(radius.values())
    assert stats.kstest(np.linalg.norm(unit, axis=1) ** dimension, "uniform").pvalue > 0.01
    marginal = stats.beta((dimension + 1) / 2, (dimension + 1) / 2, loc=-1, scale=2)
    assert stats.kstest(unit[:, -1], marginal.cdf).pvalue > 0.01
    volume = {1: 2, 2: 2 * np.pi, 7: 5040 * 16 * np.pi**3 / 105}[dimension]
    assert ball.volume == pytest.approx(volume)


@both_samplings
@pytest.mark.slow
def test_interval_covers_the_van_der_pol_share_95_times_in_100(sampling):
    boxes = (square(samples=512, seed=seed, sampling=sampling) for seed in range(200))
    found = [ac.converged_share(VAN_DER_POL, box, t1=60) for box in boxes]
    assert 0.91 <= np.mean([covers(each, SHARE) for each in found]) <= 0.99


def test_random_interval_is_clopper_pearson_and_sobol_is_narrower():
    random, sobol = (
        ac.converged_share(VAN_DER_POL, square(samples=2**14, sampling=s), t1=60, confidence=0.99)
        for s in ("random", "sobol")
    )
    exact = stats.binomtest(round(random["share"].item() * 2**14), 2**14).proportion_ci(0.99)
    assert (random["share_low"], random["share_high"]) == pytest.approx(exact)
    assert sobol["share_high"] - sobol["share_low"] < 0.5 * (exact.high - exact.low)
    assert sobol["volume_low"] < AREA < sobol["volume_high"]
    assert random["share"] + random["diverged_share"] + random["undecided_share"] == 1


def test_volume_in_a_ball():
    ball = ac.Ball(x1=0, x2=0.5, radius=4, samples=2**14, sampling="sobol")
    found = ac.converged_share(VAN_DER_POL, ball, t1=60)
    assert found["volume_low"] < AREA < found["volume_high"] < AREA + 0.5


def test_sobol_interval_holds_where_scrambles_nearly_all_agree():
    share = 16.1 / 32  # each scramble of 32 points has 16 inside, and one in ten has 17
    bounds = (0, 1 / share)
    boxes = (ac.Box(x=bounds, samples=512, seed=seed, sampling="sobol") for seed in range(60))
    found = [ac.converged_share(ac.ClosedLoop(Cubic()), box, t1=30) for box in boxes]
    assert np.mean([covers(each, share) for each in found]) >= 0.92


@both_samplings
def test_all_or_none_converging_still_has_a_width(sampling):
    loop = ac.ClosedLoop(Cubic())
    inside, outside = (
        ac.converged_share(loop, ac.Box(x=bounds, samples=1000, sampling=sampling), t1=30)
        for bounds in ((-0.5, 0.5), (2, 3))
    )
    assert (inside["share_low"], inside["share_high"]) == pytest.approx((0.025**0.001, 1))
    assert (outside["share_low"], outside["share_high"]) == pytest.approx((0, 1 - 0.025**0.001))


@both_samplings
def test_sampling_to_a_width_keeps_the_coverage(sampling):
    boxes = (ac.Box(x=(-4, 4), samples=40, seed=seed, sampling=sampling) for seed in range(60))
    found = [ac.converged_share(SATURATED, box, t1=30, width=0.04) for box in boxes]
    assert max(each["share_high"] - each["share_low"] for each in found) <= 0.04
    assert np.mean([covers(each, 0.25) for each in found]) >= 0.9
    assert np.median([each.attrs["samples"] for each in found]) < 3000  # 1,800 at the least


def test_a_width_out_of_reach_is_reported():
    box = ac.Box(x=(-4, 4), samples=100)
    with pytest.warns(UserWarning, match="max_samples=3,000"):
        found = ac.converged_share(SATURATED, box, t1=30, width=1e-9, max_samples=3000)
    assert found.attrs["samples"] == 3000
    assert covers(found, 0.25)


def test_share_against_a_parameter_equals_that_of_a_saved_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr("adaptivectl.analysis.regions._shares._RUNS_AT_ONCE", 777)
    monkeypatch.setattr("adaptivectl.engine.backends._backends.Backend.block_rows", 777)
    box = ac.Box(x=(-4, 4), samples=1001, sampling="sobol")
    limits = np.array([0.5, 1, 2, 3])
    options = {"t1": 30, "over": {"controller.limit": limits}}
    curve = ac.converged_share(SATURATED, box, **options)
    assert curve["share"].dims == ("controller.limit",)
    assert covers(curve, limits / 4)
    path = ac.save(ac.region_of_attraction(SATURATED, box, **options), tmp_path / "map.nc")
    xr.testing.assert_equal(ac.share_of(ac.load(path)), curve)
    with pytest.raises(ac.InputError, match="lost some"):
        ac.share_of(ac.load(path).isel(start=slice(500)))


def test_initial_weights_vary_like_any_state(chain):
    shares = [
        ac.converged_share(chain, ac.Box(x1=(-1, 1), w4=w, samples=500), t1=60)["share"]
        for w in ((0, 0), (-30, 30))
    ]
    assert shares[0] > 0.95 and shares[1] < 0.5  # a large bias saturates the neuron for good


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: square(sampling="Sobel"), "Did you mean 'sobol'"),
        (lambda: square(samples=10**12, sampling="sobol"), "sampling='random'"),
        (lambda: ac.Ball(x=(0, 1), radius=1), "the centre"),
        (lambda: ac.Ball(x=0, radius=0), "radius is 0"),
        (lambda: ac.Ball(x=0, y=0, radius={"x": 1}), "one for each"),
        (lambda: ac.converged_share(VAN_DER_POL, ac.Grid(x1=[0]), t1=1), "Box or a Ball"),
        (lambda: ac.converged_share(VAN_DER_POL, square(), t1=1, confidence=95), "below 1"),
        (lambda: ac.converged_share(VAN_DER_POL, square(), t1=1, width=0), "width is 0"),
        (lambda: ac.share_of(ac.sweep(VAN_DER_POL, [[0, 0]], t1=1)), "Box or a Ball"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ac.InputError, match=message):
        call()
