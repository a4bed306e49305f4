import dataclasses

import matplotlib.path
import numpy as np
import pytest
import scipy.linalg
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from models import Lag, ReversedVanDerPol, SecondOrder

import adaptivectl as ac
from adaptivectl.controllers import SingleNeuron
from adaptivectl.papers._lyapunov import LyapunovEstimate, lyapunov_estimate
from adaptivectl.papers._neuron_design import (
    c_from_poles,
    routh_hurwitz,
    slow_model,
    smallest_learning_rate,
)
from adaptivectl.plants import CartPendulum, IntegratorChain

FIFTH = [1, 0.2, 0.1, 0.1, 0.2]
AXIS = np.linspace(-1, 1, 41)


def neuron_loop(c, plant=None, **rest):
    return ac.ClosedLoop(plant or IntegratorChain(len(c)), SingleNeuron(c, 10), **rest)


@settings(max_examples=100)
@given(st.lists(st.floats(0.02, 5), min_size=1, max_size=7))
def test_routh_hurwitz_agrees_with_the_roots(c):
    roots = np.roots([1, *(1 / np.array(c[::-1]))])
    assume(np.abs(roots.real).min() > 1e-6)
    test = routh_hurwitz(c)
    assert bool(test) == (roots.real < 0).all()
    if test.column[-1]:
        assert np.count_nonzero(np.diff(np.sign(test.column))) == (roots.real > 0).sum()


def test_the_boundary_is_not_hurwitz():
    assert not routh_hurwitz([0.07, 0.1, 0.7])
    assert routh_hurwitz([0.070000001, 0.1, 0.7])
    assert "Not Hurwitz" in repr(routh_hurwitz([0.1, 1, 1]))


def test_c_from_poles():
    np.testing.assert_allclose(c_from_poles([-1] * 5), FIFTH)
    np.testing.assert_allclose(c_from_poles(np.roots([1, 2, 2, 1])), [1, 0.5, 0.5])
    # On x'' = u - x - 0.6 x', a double pole at -2 needs the gains 4 - 1 and 4 - 0.6.
    c = c_from_poles([-2, -2], SecondOrder())
    np.testing.assert_allclose(1 / c, [3, 3.4])
    np.testing.assert_allclose(routh_hurwitz(c, SecondOrder()).polynomial, [1, 4, 4])


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (lambda: neuron_loop([1, 0.5, 0.5]), 4 / 3),
        (lambda: neuron_loop(FIFTH), 2.3947247),
        (lambda: neuron_loop([40, 5, 1, 1], CartPendulum()), 1.2259984),
        (lambda: neuron_loop([1]), 0),
        (lambda: neuron_loop([0.1], Lag(pole=-3)), 3),
    ],
)
@pytest.mark.slow
def test_smallest_learning_rate(loop, expected):
    assert smallest_learning_rate(loop()) == pytest.approx(expected, abs=1e-7)


@settings(max_examples=15)
@given(st.lists(st.floats(-3, -0.3), min_size=3, max_size=3), st.floats(0.001, 0.05))
@pytest.mark.thorough
def test_the_full_loop_turns_stable_at_that_rate(poles, lag):
    loop = neuron_loop(c_from_poles(poles), hardware=ac.Hardware(lag=lag))
    least = smallest_learning_rate(loop)
    stability = [
        ac.linearise(loop.with_parameters({"controller.eta": least * k}), np.zeros(3)).stability
        for k in (0.99, 1.01, 100)
    ]
    assert stability == ["unstable", "marginal", "marginal"]


@pytest.mark.thorough
def test_the_chain_approaches_the_slow_model_in_proportion_to_one_over_eta(chain):
    start, rates = [0.4, -0.2, 0.1], np.array([100, 1000, 10_000])
    options = {"t1": 3, "metrics": {"x": ac.metrics.final("x")}, "rtol": 1e-10, "atol": 1e-12}
    slow = ac.sweep(slow_model(chain), start, **options)["x"]
    companion = np.array([[0, 1, 0], [0, 0, 1], [-1, -2, -2]])
    np.testing.assert_allclose(slow[0], scipy.linalg.expm(3 * companion) @ start, atol=1e-9)
    full = ac.sweep(chain, start, over={"controller.eta": rates}, **options)["x"]
    gaps = np.linalg.norm(full - slow, axis=-1).ravel()
    np.testing.assert_allclose(gaps * rates, gaps[-1] * rates[-1], rtol=0.02)


@pytest.mark.parametrize(
    ("c", "level", "start", "ratio"),
    [
        ([1, 0.5, 0.5], 0.19186047, [0.4, -0.2, 0.1], 1.016),
        (FIFTH, 0.00928951, [0.1, -0.1, 0.1, 0.1, -0.2], 18.06),
    ],
)
def test_the_papers_ellipsoid(c, level, start, ratio):
    estimate = lyapunov_estimate(neuron_loop(c), q=1)
    assert estimate.level == pytest.approx(level, abs=1e-8)
    assert estimate.ratio(start) == pytest.approx(ratio, rel=5e-4)


def test_the_ellipsoid_follows_the_reference_and_touches_a_tighter_saturation(chain):
    loop = dataclasses.replace(chain, reference=2, hardware=ac.Hardware(saturation=0.5))
    estimate = lyapunov_estimate(loop, q=[1, 5, 2])
    k = np.array([1, 2, 2])
    towards = np.linalg.solve(estimate.P, k)
    assert estimate.ratio([2, 0, 0] + 0.5 * towards / (k @ towards)) == pytest.approx(1)


def test_coverage_and_failures_for_each_learning_rate(chain):
    rates = {"controller.eta": [0.5, 10]}
    sampled = ac.region_of_attraction(chain, ac.Grid(x1=AXIS, x2=AXIS), t1=60, over=rates)
    estimate = lyapunov_estimate(chain, q=1)
    check = estimate.check(sampled)
    plane = np.stack(np.meshgrid(AXIS, AXIS, [0], indexing="ij"), axis=-1).reshape(41, 41, 3)
    inside = np.einsum("...i,ij,...j", plane, estimate.P, plane) <= estimate.level
    converged = sampled["outcome"].data == ac.Outcome.CONVERGED
    np.testing.assert_allclose(
        check.coverage, (converged & inside).sum((1, 2)) / converged.sum((1, 2))
    )
    assert check.failures.sizes["run"] == (inside & ~converged).sum() == check.undecided[0] > 0
    assert (check.failures["controller.eta"] == 0.5).all()
    assert "coverage" in repr(check)
    assert estimate.check(sampled.sel(x1=0, x2=0).isel({"controller.eta": 1})).coverage == 1


def test_a_users_estimate_that_is_too_large_is_caught():
    loop = ac.ClosedLoop(ReversedVanDerPol())
    sampled = ac.region_of_attraction(loop, ac.Box(x1=(-3, 3), x2=(-3, 3), samples=20_000), t1=60)
    p = [[1.5, -0.5], [-0.5, 1]]
    sound = LyapunovEstimate(loop, p, 2.25)
    assert sound.volume == pytest.approx(np.pi * 2.25 / np.sqrt(1.25))
    check = sound.check(sampled)
    assert check.failures.sizes["run"] == 0
    assert check.coverage.item() == pytest.approx(sound.volume / 13.72222, abs=0.02)

    failures = LyapunovEstimate(loop, p, 5).check(sampled).failures
    deepest = [failures[name][0].item() for name in ("x1", "x2")]
    assert 2.25 < 5 * failures["ratio"][0] == 5 * failures["ratio"].min()
    assert ac.region_of_attraction(loop, deepest, t1=60)["outcome"] == ac.Outcome.DIVERGED


def test_the_outline_is_the_slice_over_a_grid_and_the_projection_over_a_box(chain):
    estimate = lyapunov_estimate(chain, q=1)
    sampled = ac.region_of_attraction(chain, ac.Grid(x1=AXIS, x2=AXIS, x3=[0.2, 3]), t1=30)
    (line,) = ac.plots.estimate_over_map(sampled.sel(x3=0.2), estimate, x="x2").axes[0].lines
    x2, x1 = line.get_data()
    np.testing.assert_allclose(estimate.ratio(np.column_stack([x1, x2, 0.2 + 0 * x1])), 1)
    (line,) = ac.plots.estimate_over_map(sampled.sel(x3=3), estimate).axes[0].lines
    assert not len(line.get_xdata())
    with pytest.raises(ac.InputError, match="several values of x3"):
        ac.plots.estimate_over_map(sampled, estimate)

    box = ac.Box(x1=(-1, 1), x2=(-1, 1), x3=(-1, 1), samples=5000)
    scattered = ac.region_of_attraction(chain, box, t1=30)
    (line,) = ac.plots.estimate_over_map(scattered, estimate).axes[0].lines
    points = box.rows(0, len(box))
    outline = matplotlib.path.Path(line.get_xydata())
    assert outline.contains_points(points[estimate.ratio(points) < 1, :2]).all()


@pytest.mark.parametrize("analyse", [lyapunov_estimate, smallest_learning_rate])
def test_a_c_that_is_not_hurwitz_runs_and_the_analysis_says_so(analyse):
    loop = neuron_loop([0.1, 1, 1])
    assert ac.sweep(loop, [0.1, 0, 0], t1=200)["outcome"] != ac.Outcome.CONVERGED
    with pytest.raises(ac.InputError, match="not Hurwitz"):
        analyse(loop)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: routh_hurwitz([1, 0]), "above zero"),
        (lambda: routh_hurwitz([]), "one for each state"),
        (lambda: routh_hurwitz([1], SecondOrder()), "c has shape"),
        (lambda: c_from_poles([-1, 1]), "negative real parts"),
        (lambda: c_from_poles([-1 + 1j, -2]), "conjugate"),
        (lambda: c_from_poles("fast"), "list of numbers"),
        (lambda: c_from_poles([-0.1, -0.1], SecondOrder()), "faster poles"),
        (lambda: slow_model(ac.ClosedLoop(Lag())), "SingleNeuron"),
        (lambda: smallest_learning_rate(neuron_loop([1], disturbance=0.5)), "does not rest"),
        (lambda: lyapunov_estimate(neuron_loop([1]), q=-1), "positive definite"),
        (lambda: LyapunovEstimate(ac.ClosedLoop(Lag()), np.eye(2), 1), "P has shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ac.InputError, match=message):
        call()
