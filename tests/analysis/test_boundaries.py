"""The nearest failing start, and maps that are simulated only near their boundaries."""

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lag, ReversedVanDerPol, SecondOrder, autonomous

import adaptivectl as ac
from adaptivectl import Outcome


class Ellipsoid(ac.Plant):
    """It converges where the norm of `shape @ (x - centre)` is below 1, and diverges elsewhere."""

    shape: ac.Real
    centre: ac.Real
    state_names = ("a", "b", "c", "d", "e")
    input_names = ()

    def dynamics(self, t, x, u):
        return (jnp.sum((self.shape @ (x - self.centre)) ** 2) - 1) * (x - self.centre)


@pytest.mark.thorough
def test_saturated_feedback_first_fails_at_distance_one():
    loop = ac.ClosedLoop(Lag(pole=-1), ac.controllers.StateFeedback([[3]], limit=1))
    nearest = ac.nearest_failure(loop, t1=30)
    assert nearest.distance == pytest.approx(1, abs=2e-4)
    assert nearest.start["x"] == nearest.distance * nearest.direction["x"]
    assert ac.simulate(loop, nearest.start, t1=30).outcome == Outcome.DIVERGED
    assert "DIVERGED" in repr(nearest)
    assert nearest.to_dataset()["start"].sel(state="x") == nearest.start["x"]

    short = ac.nearest_failure(loop, t1=30, max_distance=0.9)
    assert (short.distance, short.start) == (np.inf, None)
    assert "within 0.9" in repr(short)
    assert ac.nearest_failure(loop, t1=30, kicks={"x": 0.25}).distance == pytest.approx(4, abs=1e-3)


class Stage(ac.Plant):
    """It converges within `size` of `rest`, and diverges elsewhere."""

    size: float
    rest: float = 0.0
    state_names = ("x",)
    input_names = ()

    def dynamics(self, t, x, u):
        return (((x - self.rest) / self.size) ** 2 - 1) * (x - self.rest)


@pytest.mark.parametrize(("size", "rest"), [(1e-9, 0), (1e6, 1e5), (1e-3, 300)])
@pytest.mark.slow
def test_the_nearest_failure_is_found_at_any_size(size, rest):
    nearest = ac.nearest_failure(ac.ClosedLoop(Stage(size, rest), target=[rest]), t1=30)
    assert nearest.distance == pytest.approx(size, rel=1e-3, abs=0)


@pytest.mark.thorough
def test_a_declared_scale_is_a_distance_of_one():
    class Declared(Stage):
        scales = {"x": 1e-6}  # noqa: RUF012

    nearest = ac.nearest_failure(ac.ClosedLoop(Declared(3e-6)), t1=30)
    assert nearest.distance == pytest.approx(3, rel=1e-3)


@pytest.mark.thorough
def test_kicks_that_the_model_rounds_away_are_no_failures():
    loop = autonomous(lambda x: (1 - jnp.exp(x)) * (1 - x**2 / 4))
    assert ac.nearest_failure(loop, t1=60).distance == pytest.approx(2, rel=1e-3)


@pytest.mark.slow
def test_the_search_ends_where_nothing_fails_and_where_everything_does():
    assert ac.nearest_failure(ac.ClosedLoop(Lag()), t1=30).distance == np.inf
    assert ac.nearest_failure(ac.ClosedLoop(Lag(-0.1)), t1=30).distance < 1e-20
    hardening = autonomous(lambda x: jnp.array([x[1], -x[0] - x[0] ** 3 - x[1]]), 2)
    nearest = ac.nearest_failure(hardening, t1=80, directions=8)
    assert nearest.distance == np.inf
    assert 100 < nearest.attrs["max_distance"] < 1e6


@settings(max_examples=3)
@given(st.integers(0, 2**32))
@pytest.mark.thorough
def test_nearest_failure_is_the_shortest_axis_of_an_ellipsoid(seed):
    random = np.random.default_rng(seed)
    shape, centre = random.normal(size=(5, 5)), random.normal(size=5)
    loop = ac.ClosedLoop(Ellipsoid(shape, centre), target=centre)
    nearest = ac.nearest_failure(loop, t1=30)
    _, stretches, axes = np.linalg.svd(shape)
    assert nearest.distance == pytest.approx(1 / stretches[0], rel=5e-4)
    assert abs(axes[0] @ list(nearest.direction.values())) > 0.999
    assert nearest.run.outcome == Outcome.DIVERGED


@pytest.mark.thorough
def test_a_weight_can_be_kicked(chain):
    nearest = ac.nearest_failure(chain, t1=60, kicks=["x2", "w4"], escape=50)
    assert set(nearest.direction) == {"x2", "w4"}
    ball = ac.Ball(x2=0, w4=0, radius=0.99 * nearest.distance, samples=4096, sampling="sobol")
    assert ac.converged_share(chain, ball, t1=60, escape=50)["share"] > 0.999
    assert ac.simulate(chain, nearest.start, t1=60, escape=50).outcome != Outcome.CONVERGED


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kicks": "x1"}, "list of states"),
        ({"kicks": ["x7"]}, "Unknown state 'x7'"),
        ({"kicks": ["controller.eta"]}, "states only"),
        ({"kicks": {"x1": 0}}, "above zero"),
        ({"max_distance": np.inf}, "finite"),
    ],
)
def test_bad_kicks(chain, options, message):
    with pytest.raises(ac.InputError, match=message):
        ac.nearest_failure(chain, t1=1, **options)


@pytest.mark.slow
def test_refined_chain_map_agrees_with_the_full_one(chain):
    axis = np.linspace(-3, 3, 400)
    grid = ac.Grid(x1=axis, x2=axis)
    full = ac.region_of_attraction(chain, grid, t1=60, escape=50)
    refined = ac.refined_region(chain, grid, t1=60, escape=50)
    assert (refined["outcome"] == full["outcome"]).mean() > 0.9999
    inferred = refined["inferred"]
    assert refined.attrs["simulated"] == (~inferred).sum() < 0.12 * 400**2
    xr.testing.assert_equal(refined[list(full)].where(~inferred), full.where(~inferred))
    assert refined["settling_time"].where(inferred).isnull().all()


def test_refinement_of_any_shape_agrees_with_the_full_map():
    loop = ac.ClosedLoop(ReversedVanDerPol())
    grid = ac.Grid(x2=np.linspace(3, -3, 37), x1=np.linspace(-3, 4, 771))
    full = ac.region_of_attraction(loop, grid, t1=60)
    refined = ac.refined_region(loop, grid, t1=60, spot_checks=0)
    xr.testing.assert_equal(refined[["outcome", "reason"]], full[["outcome", "reason"]])


def test_spot_checks_find_and_mend_an_island_at_each_setting():
    class Islands(SecondOrder):
        def dynamics(self, t, x, u):
            return -x

        def limits(self, t, x):  # broken at the start, between the lines of the first grid
            outside = jnp.abs(x - jnp.array([2 + 4 * self.frequency, 6])).max() - 1.5
            return jnp.where((t == 0) & (outside < 0), -1, 1)

    loop, over = ac.ClosedLoop(Islands()), {"plant.frequency": [3, 9], "plant.damping": [1]}
    grid = ac.Grid({"hardware.seed": [0]}, position=np.arange(257), speed=np.arange(257))
    blind = ac.refined_region(loop, grid, t1=30, over=over, spot_checks=0)
    assert (blind["outcome"] == Outcome.CONVERGED).all()
    checked = ac.refined_region(loop, grid, t1=30, over=over, spot_checks=30_000)
    assert 0 < checked.attrs["spot_check_misses"] < 18
    diverged = (checked["outcome"] == Outcome.DIVERGED).squeeze().sum(["position", "speed"])
    assert diverged.values.tolist() == [9, 9]


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        (ac.Box(x1=(0, 1), x2=(0, 1)), "two axes"),
        (ac.Grid(x1=[0, 1], x2=[0, 1], x3=[0, 1]), "two axes"),
        (ac.Grid(x1=[0, 2, 1], x2=[0, 1]), "x1 is not in order"),
        (ac.Grid(x1=np.arange(1e6), x2=np.arange(1e6)), "GB"),
    ],
)
def test_bad_grids(chain, starts, message):
    with pytest.raises(ac.InputError, match=message):
        ac.refined_region(chain, starts, t1=1)
