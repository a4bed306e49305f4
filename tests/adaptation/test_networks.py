import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import norm

import adaptivectl as ac
from adaptivectl.adaptation import GaussianNetwork, RandomSigmoidNetwork

points = st.lists(st.floats(-5, 5), min_size=2, max_size=2).map(np.array)


@settings(max_examples=20)
@given(points)
def test_gaussian_features_are_scaled_normal_densities(x):
    centres, width = np.array([[0, 1], [2, -1], [0.5, 0.5]]), np.array([0.7, 2])
    expected = np.prod(norm.pdf(x, centres, width) / norm.pdf(0, 0, width), axis=1)
    np.testing.assert_allclose(GaussianNetwork(centres, width)(x), expected, rtol=1e-12)
    np.testing.assert_allclose(GaussianNetwork(centres, width, constant=True)(x), [1, *expected])


def test_a_plain_list_of_centres_lies_on_the_diagonal():
    x = [0.3, -0.2]
    whole = GaussianNetwork([[-1, -1], [2, 2]], 3)
    np.testing.assert_allclose(GaussianNetwork([-1, 2], 3)(x), whole(x))


def test_grids_and_stars():
    grid = GaussianNetwork.grid([0, -1], [1, 1], [2, 3])
    assert grid.centres.tolist() == [[0, -1], [0, 0], [0, 1], [1, -1], [1, 0], [1, 1]]
    assert grid.width.tolist() == [1, 1]
    star = GaussianNetwork.star([1, 0], [0.5, 2])
    assert star.centres.tolist() == [[1, 0], [1.5, 0], [1, 2], [0.5, 0], [1, -2]]


@settings(max_examples=20)
@given(points, st.integers(0, 2**31))
def test_sigmoid_features(x, seed):
    network = RandomSigmoidNetwork.seeded(2, 4, seed=seed, slope=1.5)
    layer = np.random.default_rng(seed).uniform(-1, 1, (4, 3))
    expected = [1, *(2 * expit(1.5 * layer @ [1, *x]) - 1)]
    np.testing.assert_allclose(network(x), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianNetwork([], 1), "centres has shape"),
        (lambda: GaussianNetwork([0], 0), "width is 0"),
        (lambda: GaussianNetwork([[0, 0]], 1)([1.0]), r"input has shape \(1,\)"),
        (lambda: GaussianNetwork([0], [1, 1])([1.0]), "width has shape"),
        (lambda: GaussianNetwork.grid(1, 0, 3), "below high"),
        (lambda: GaussianNetwork.grid([0, 0], [1, 1, 1], 3), "low has shape"),
        (lambda: GaussianNetwork.grid([0] * 12, 1, 10), "the limit is"),
        (lambda: RandomSigmoidNetwork([1, 2]), "first_layer has shape"),
        (lambda: RandomSigmoidNetwork.seeded(2, 3)([1, 2, 3]), "input has shape"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ac.InputError, match=message):
        build()
