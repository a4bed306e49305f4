import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.adaptation import (
    DeadZone,
    EModification,
    Normalisation,
    Projection,
    SigmaModification,
    modified_rate,
)
from adaptivectl.controllers import SingleNeuron

RATE, WEIGHTS = jnp.array([1.0, -2.0]), jnp.array([3.0, 4.0])
SEEN = {"weights": WEIGHTS, "error": jnp.array([0.3, 0.4]), "features": jnp.array([1.0, 2.0])}


def neuron(*modifications, **hardware):
    law = SingleNeuron([1, 0.5, 0.5], 10, modifications)
    return ac.ClosedLoop(ac.plants.IntegratorChain(3), law, hardware=ac.Hardware(**hardware))


@pytest.mark.parametrize(
    ("modifications", "expected"),
    [
        ([SigmaModification(0.5, centre=[1, 0])], [0, -4]),
        ([EModification(2)], [-2, -6]),
        ([Normalisation(0.2)], [0.5, -1]),
        ([DeadZone(0.5)], [0, 0]),
        ([DeadZone(0.4, ramp=0.5)], [0.5, -1]),
        ([DeadZone(0)], [1, -2]),
        ([Projection([-1, 4], [3, 9])], [0, 0]),
        ([Projection([3, -9], [9, 4])], [1, -2]),
        ([DeadZone(1), SigmaModification(1)], [0, 0]),
        ([SigmaModification(1), Normalisation(0.2)], [-2.5, -5]),
    ],
)
def test_each_follows_its_equation(modifications, expected):
    np.testing.assert_allclose(modified_rate(modifications, RATE, **SEEN), expected, atol=1e-12)


def test_no_modification_adds_no_operation():
    assert not jax.make_jaxpr(lambda rate: modified_rate((), rate, **SEEN))(RATE).eqns


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.integers(0, 10**6), st.booleans())
def test_projection_never_raises_the_lyapunov_function(seed, ball):
    random = np.random.default_rng(seed)
    rate, gain = random.normal(size=3), random.uniform(0.1, 10, 3)
    ideal, weights = random.uniform(-1, 1, (2, 3))
    size = np.linalg.norm if ball else lambda v: np.abs(v).max()
    ideal, edge = 0.9 * ideal / size(ideal), weights / size(weights)
    projection = Projection(radius=1) if ball else Projection(-1, 1)

    def projected(weights):
        seen = SEEN | {"weights": jnp.asarray(weights), "gain": gain}
        return np.asarray(modified_rate([projection], jnp.asarray(rate), **seen))

    weights = edge * random.uniform(0.85, 1)
    assert (weights - ideal) @ ((projected(weights) - rate) / gain) <= 1e-12
    assert size(edge + 1e-6 * projected(edge)) <= 1 + 1e-9


@pytest.mark.parametrize("sample_time", [None, 0.05])
@pytest.mark.parametrize("ball", [False, True])
@pytest.mark.thorough
def test_projection_bounds_the_neurons_weights(ball, sample_time):
    loop = neuron(Projection(radius=1) if ball else Projection(-1, 1), sample_time=sample_time)
    metrics = {"most": ac.metrics.peak(ac.metrics.norm("w") if ball else "w")}
    starts = ac.Box(x1=(-3, 3), x2=(-1, 1), samples=64)
    most = ac.sweep(loop, starts, t1=3, metrics=metrics, engine="native")["most"].max().item()
    assert 0.99 < most <= 1 + (1e-3 if sample_time is None else 1e-12)


@pytest.mark.parametrize("size", [1, 2])
def test_e_modification_has_a_finite_gradient_at_zero(size):
    def rate(error, weights):
        seen = {"weights": weights, "error": error, "features": weights}
        parts = [EModification(0.1), DeadZone(0), Projection(radius=1)]
        return modified_rate(parts, error[0] + 0 * weights, **seen).sum()

    by_error, by_weights = jax.grad(rate, (0, 1))(jnp.zeros(size), jnp.zeros(2))
    np.testing.assert_array_equal(by_error, [2, 0][:size])
    np.testing.assert_array_equal(by_weights, 0)


@pytest.mark.thorough
def test_all_of_them_run_natively_and_agree_with_the_reference_engine():
    parts = Normalisation(), SigmaModification(0.01), EModification(0.1), DeadZone(1e-3)
    options = {"t1": 5, "metrics": {"end": ac.metrics.final("w")}, "rtol": 1e-9}
    native, reference = (
        ac.sweep(neuron(*parts), [0.4, -0.2, 0.1], engine=engine, **options)["end"]
        for engine in ("native", "diffrax")
    )
    np.testing.assert_allclose(native, reference, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Projection(), "Give lower and upper"),
        (lambda: Projection(-1, 1, radius=1), "Give lower and upper"),
        (lambda: Projection(1, -1), "below its upper"),
        (lambda: Projection(radius=1, layer=2), "at most 1"),
        (lambda: SigmaModification(-1), "zero or more"),
        (lambda: SigmaModification([1, 2]), "one for each weight"),
        (lambda: DeadZone, "Give a list of them"),
    ],
)
def test_bad_modifications_are_refused(make, message):
    with pytest.raises(ac.InputError, match=message):
        neuron(make())
