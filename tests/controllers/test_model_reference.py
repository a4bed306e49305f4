import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import adaptivectl as ac
from adaptivectl.adaptation import (
    GaussianNetwork,
    Projection,
    RandomSigmoidNetwork,
    SigmaModification,
    WingRockFeatures,
)
from adaptivectl.controllers import DirectMRAC, IndirectMRAC
from adaptivectl.loop.waveforms import Sine
from adaptivectl.plants import StateSpace, WingRock

SINES = Sine(1, 0.7) + Sine(1, 2.3) + Sine(0.5, 4.1)
FIRST_ORDER = StateSpace(a=-1, b=0.5)
ROLL = {"model_a": [[0, 1], [-4, -2]], "model_b": [0, 4], "b": [0, 1]}


def ends(loop, *names, starts=None, **options):
    metrics = {f"last_{name}": ac.metrics.final(name) for name in names}
    table = ac.sweep(loop, starts, metrics=metrics, engine="native", **options)
    return [table[name].values.squeeze() for name in metrics]


def rohrs(*modifications):
    plant = StateSpace([[-1, 2, 0], [0, 0, 1], [0, -229, -30]], [0, 0, 229], [1, 0, 0])
    law = DirectMRAC(-3, 3, q=2, feedback=-0.65, feedforward=1.14, modifications=modifications)
    return ac.ClosedLoop(plant, law, reference=Sine(1.85, 16.1, offset=0.3))


def test_direct_gains_tend_to_the_matching_ones():
    loop = ac.ClosedLoop(FIRST_ORDER, DirectMRAC(-2, 2, eta=10), reference=SINES)
    gains = ends(loop, "feedforward", "feedback", t1=200)
    np.testing.assert_allclose(gains, [4, -2], atol=1e-4)


@pytest.mark.thorough
def test_indirect_estimates_tend_to_the_plant():
    loop = ac.ClosedLoop(FIRST_ORDER, IndirectMRAC(-2, 2, eta=2), reference=SINES)
    np.testing.assert_allclose(ends(loop, "a", "b", t1=400), [-1, 0.5], atol=1e-4)


@pytest.mark.parametrize("sample_time", [None, 0.05])
@pytest.mark.slow
def test_indirect_effectiveness_keeps_its_floor(sample_time):
    law = IndirectMRAC(-2, 2, eta=2, least_effectiveness=0.5)
    hardware = ac.Hardware(sample_time=sample_time)
    loop = ac.ClosedLoop(FIRST_ORDER, law, reference=SINES, hardware=hardware)
    least = ac.sweep(loop, t1=50, metrics={"least": ac.metrics.minimum("b")})["least"].item()
    assert 0.999 < least < 1.1


@pytest.mark.parametrize("law", [DirectMRAC, IndirectMRAC])
@pytest.mark.thorough
def test_two_inputs_follow_the_model(law):
    plant = StateSpace([[0.5, 1], [-1, 0.2]], np.diag([0.6, 1.5]))
    reference = Sine([1, 1], [0.7, 1.3]) + Sine([1, 1], [2.3, 3.1])
    loop = ac.ClosedLoop(plant, law(-2 * np.eye(2), 2 * np.eye(2), eta=5), reference=reference)
    if law is DirectMRAC:
        name, expected = "feedback", np.linalg.solve(plant.b, -2 * np.eye(2) - plant.a)
    else:
        name, expected = "a", plant.a
    np.testing.assert_allclose(ends(loop, name, t1=500)[0], expected, atol=1e-3)


def test_rohrs_feedback_gain_drifts_until_the_loop_is_unstable():
    gains = [ends(rohrs(), "feedback", t1=t1, rtol=1e-10, atol=1e-12)[0] for t1 in (10, 15, 20)]
    np.testing.assert_allclose(gains, [-1.699451, -3.414544, -12.639370], atol=1e-6)
    assert ac.sweep(rohrs(), t1=60)["outcome"].item() == ac.Outcome.DIVERGED


def test_rohrs_loop_is_unstable_below_a_gain_of_17_03():
    loop = rohrs().with_parameters({"controller.eta": 0, "reference.amplitude": 0})
    loop = loop.with_parameters({"reference.offset": 0})
    found = ac.margin(loop, [1, 0, 0], t1=30, parameter="controller.feedback", between=(-1, -30))
    assert found.value == pytest.approx(-17.03, rel=5e-3)


@pytest.mark.parametrize("remedy", [SigmaModification(0.2), Projection(-5, 5)], ids=type)
@pytest.mark.slow
def test_leakage_or_projection_bounds_rohrs_loop(remedy):
    metrics = {"gain": ac.metrics.peak("feedback"), "size": ac.metrics.peak("y")}
    table = ac.sweep(rohrs(remedy), t1=500, metrics=metrics)
    assert table["gain"].item() < 5.001
    assert table["size"].item() < 3


@pytest.mark.thorough
def test_wing_rock_lyapunov_function_never_rises():
    law = DirectMRAC(
        **ROLL,
        eta=10,
        features=WingRockFeatures(),
        feedback=[-4, -2],
        feedforward=4,
        learn_gains=False,
    )
    loop = ac.ClosedLoop(WingRock(), law, reference=SINES)
    run = ac.simulate(loop, {"roll": 1, "model1": 0}, t1=30, rtol=1e-9, atol=1e-11)
    p = scipy.linalg.solve_continuous_lyapunov(np.transpose(ROLL["model_a"]), -np.eye(2))
    ideal = np.array([0.8, 0.2314, 0.6918, -0.6245, 0.0095, 0.0214])
    error, miss = np.asarray(run["error"]), np.asarray(run["weights"]) - ideal
    lyapunov = np.einsum("ti,ij,tj->t", error, p, error) + (miss**2).sum(axis=1) / 10
    assert (np.diff(lyapunov) <= 1e-10).all()
    lost = run.measure({"lost": ac.metrics.ise()})["lost"]
    assert lyapunov[0] - lyapunov[-1] == pytest.approx(float(lost), rel=1e-6)


@pytest.mark.parametrize(
    ("law", "features"),
    [
        (DirectMRAC, GaussianNetwork.grid([-2, -2], [2, 2], 3, constant=True)),
        (IndirectMRAC, RandomSigmoidNetwork.seeded(2, 5)),
        (DirectMRAC, lambda x: [1, jnp.abs(x[0]) * x[1]]),
    ],
    ids=["radial", "hidden", "own"],
)
@pytest.mark.thorough
def test_features_cut_the_wing_rock_error(law, features):
    def late_error(features):
        loop = ac.ClosedLoop(WingRock(), law(**ROLL, eta=20, features=features), reference=SINES)
        metrics = {"late": ac.metrics.steady_error()}
        return ac.sweep(loop, t1=100, metrics=metrics, engine="native")["late"].item()

    assert late_error(features) < 0.6 * late_error(None)


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.integers(0, 10**6))
def test_lyapunov_matrix_solves_its_equation(seed):
    spin, root = np.random.default_rng(seed).normal(size=(2, 3, 3))
    model_a = spin - (np.linalg.eigvals(spin).real.max() + 0.5) * np.eye(3)
    q = root @ root.T + np.eye(3)
    expected = scipy.linalg.solve_continuous_lyapunov(model_a.T, -q)
    law = DirectMRAC(model_a, [0, 0, 1], q=q)
    np.testing.assert_allclose(law.lyapunov_matrix, expected, rtol=1e-8)


@pytest.mark.thorough
def test_a_model_of_order_twelve_runs_natively():
    model = np.eye(12, k=1) - np.diag(np.linspace(1, 3, 12))
    b = np.eye(12)[:, -1:]
    loop = ac.ClosedLoop(StateSpace(model + 0.2 * b, b), DirectMRAC(model, b), reference=SINES)
    (feedback,) = ends(loop, "feedback", t1=5)
    expected = ac.simulate(loop, t1=5)["feedback"][-1].squeeze()
    np.testing.assert_allclose(feedback, expected, rtol=1e-4, atol=1e-7)
    assert np.abs(feedback).max() > 1e-3


def test_sweeping_the_model_redesigns_the_law():
    def loop(pole):
        return ac.ClosedLoop(FIRST_ORDER, DirectMRAC(pole, 2), reference=SINES)

    (swept,) = ends(loop(-2), "feedback", t1=5, over={"controller.model_a": [-1, -5]})
    alone = [ends(loop(pole), "feedback", t1=5)[0] for pole in (-1, -5)]
    np.testing.assert_allclose(swept, alone, rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DirectMRAC(1, 1), "stable model"),
        (lambda: DirectMRAC(-1, 1, q=-1), "positive definite"),
        (lambda: DirectMRAC(-1, [1, 1]), "model_b has shape"),
        (lambda: DirectMRAC(-1, 1, eta=[1, 2, 3]), "each column of feedback, feedforward"),
        (lambda: DirectMRAC(-1, 1, feedback=[1, 2]), "feedback has shape"),
        (lambda: DirectMRAC(-1, 1, features="rbf"), "Give a network"),
        (lambda: DirectMRAC(-1, 1, learn_gains=False), "nothing to learn"),
        (lambda: DirectMRAC(**ROLL), "one state for each"),
        (lambda: IndirectMRAC(**ROLL, a=np.eye(2)), "No gains turn"),
        (lambda: IndirectMRAC(-1, 1, least_effectiveness=2), "below 1"),
    ],
)
def test_bad_designs_are_refused(make, message):
    with pytest.raises(ac.InputError, match=message):
        ac.ClosedLoop(FIRST_ORDER, make())
