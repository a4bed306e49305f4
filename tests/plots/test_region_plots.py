"""Slices, projections, share curves, basin maps and phase portraits show the right numbers."""

import matplotlib as mpl
import numpy as np
import pytest
from models import Lag, ReversedVanDerPol, autonomous

import adaptivectl as ac

# It converges inside the unit ball.
BALL = autonomous(lambda x: (x @ x - 1) * x, 3)
SATURATED = ac.ClosedLoop(Lag(pole=-1), ac.controllers.StateFeedback([[3]], limit=1))
PENDULUM = ac.ClosedLoop(ac.plants.DrivenPendulum(damping=0.1, torque=0.5))
PALE = [228, 228, 228, 255]


def pixels(ax):
    return np.asarray(ax.images[0].get_array())


def legend_of(owner):
    legend = owner.legends[0] if hasattr(owner, "legends") else owner.get_legend()
    return [text.get_text() for text in legend.get_texts()]


@pytest.fixture(scope="module")
def found():
    grid = ac.Grid(angle=np.linspace(-2 * np.pi, 0, 24), rate=np.linspace(-6, 6, 20))
    return ac.basins(PENDULUM, grid, t1=300, over={"plant.torque": [0.3, 0.5]})


def test_slices_of_a_ball_are_discs(tmp_path):
    axis = np.linspace(-1.5, 1.5, 31) + 1e-3
    cube = ac.stream(BALL, ac.Grid(x1=axis, x2=axis, x3=axis), tmp_path, t1=30)
    axes = ac.plots.slices(cube, through={"x3": 0.62}).axes[:3]
    assert [ax.get_title() for ax in axes] == ["x3 = 0.601", "x2 = 0.001", "x1 = 0.001"]
    areas = [(pixels(ax) != PALE).any(axis=-1).sum() * 0.1**2 for ax in axes]
    np.testing.assert_allclose(areas, np.pi * np.array([0.64, 1, 1]), rtol=0.04)


@pytest.mark.parametrize(
    "starts",
    [
        ac.Box(x1=(-1, 1), x2=(-1, 1), x3=(-2, 2), samples=2**14, sampling="sobol"),
        ac.Grid({name: np.linspace(-r, r, 20) for name, r in (("x1", 1), ("x2", 1), ("x3", 2))}),
    ],
    ids=["box", "grid"],
)
def test_projections_shade_the_share_behind_each_cell(starts):
    figure = ac.plots.projections(ac.region_of_attraction(BALL, starts, t1=30))
    labels = [(ax.get_xlabel(), ax.get_ylabel()) for ax in figure.axes[:3]]
    assert labels == [("x1", "x2"), ("x1", "x3"), ("x2", "x3")]
    shades = pixels(figure.axes[0]).astype(int)
    middle = len(shades) // 2
    assert shades[0, 0].tolist() == PALE
    half = np.array(mpl.colors.to_rgba("#8FD0F5")) * 255
    assert np.abs(shades[middle, middle] - half).max() < 35


def test_share_curve_draws_the_share_and_its_band():
    box, over = ac.Box(x=(-4, 4), samples=500), {"controller.limit": [3, 1, 2]}
    curve = ac.converged_share(SATURATED, box, t1=30, over=over)
    for result in (curve, ac.region_of_attraction(SATURATED, box, t1=30, over=over)):
        (ax,) = ac.plots.share_curve(result).axes
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), curve["share"].values[[1, 2, 0]])
        band = ax.collections[0].get_paths()[0].vertices[:, 1]
        assert (band.min(), band.max()) == (curve["share_low"].min(), curve["share_high"].max())
    assert len(ac.plots.share_curve(curve.isel({"controller.limit": 0})).axes[0].lines) == 1


@pytest.mark.thorough
def test_basin_map_and_shares_from_a_file(found, tmp_path):
    found = ac.load(ac.save(found, tmp_path / "basins.nc"))
    figure = ac.plots.basin_map(found)
    assert legend_of(figure) == ["0: equilibrium", "1: rotation", "equilibrium"]
    ax = figure.axes[1]
    np.testing.assert_array_equal(pixels(ax)[..., 0].T == 0, found["attractor"][1] == 0)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[np.pi / 6 - 2 * np.pi, 0]], atol=1e-3)
    assert ax.get_xlabel() == "angle (rad)"
    assert legend_of(ac.plots.share_curve(found).axes[0]) == ["0: equilibrium", "1: rotation"]
    assert len(ac.plots.slices(found).axes) == 3


@pytest.mark.thorough
def test_phase_portrait_follows_the_flow():
    loop = ac.ClosedLoop(ReversedVanDerPol())
    (ax,) = ac.plots.phase_portrait(loop, [[1, 0.5], [3, 0]], t1=30, x="x2").axes
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x2", "x1")
    np.testing.assert_allclose(ax.lines[0].get_xydata()[[0, -1]], [[0.5, 1], [0, 0]], atol=1e-3)
    assert legend_of(ax) == ["converged", "diverged"]
    assert ax.get_ylim()[1] < 4
    arrows = ax.collections[0]
    np.testing.assert_array_equal(np.sign(arrows.V), -np.sign(arrows.X))  # x1' = -x2


@pytest.mark.slow
def test_bad_input(found):
    cloud = ac.region_of_attraction(SATURATED, ac.Box(x=(0, 1), samples=5), t1=1)
    for call, message in [
        (lambda: ac.plots.slices(cloud), "projections"),
        (lambda: ac.plots.slices(found, through={"angel": 0}), "Did you mean 'angle'"),
        (lambda: ac.plots.projections(cloud), "from 2 to 6"),
        (lambda: ac.plots.projections(found, attractor=2), "Unknown attractor"),
        (lambda: ac.plots.basin_map(cloud), "what `basins` returned"),
        (lambda: ac.plots.phase_portrait(SATURATED, [[1]], t1=1), "only the state 'x'"),
        (lambda: ac.plots.phase_portrait(BALL, ac.Box(x1=(0, 1)), t1=1), "1,000 or fewer"),
    ]:
        with pytest.raises(ac.InputError, match=message):
            call()


def test_a_metric_shades_each_run_in_the_hue_of_its_outcome():
    over = {"plant.pole": np.linspace(0.1, 2, 20)}
    metrics = {"ise": ac.metrics.ise("x")}
    swept = ac.sweep(ac.ClosedLoop(Lag()), [1], t1=10, over=over, metrics=metrics)
    figure = ac.plots.region_map(swept, colour="ise")
    red, _, blue, _ = pixels(figure.axes[0])[0].T
    converged = swept["outcome"].values.ravel() == ac.Outcome.CONVERGED
    assert 0 < converged.sum() < 20
    assert np.array_equal(blue > red, converged)
    assert len(np.unique(red[~converged])) > 3
    assert len(figure.axes) == 3  # a bar for each hue
