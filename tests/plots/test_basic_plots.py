import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import adaptivectl as ac
from adaptivectl.plots._style import OUTCOME_COLOURS

SETTINGS = {"t1": 60, "escape": 50}


def colour_at(ax, x, y):
    """What is really drawn at a point."""
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    across, up = ax.transData.transform((x, y)).round().astype(int)
    return mpl.colors.to_hex(np.asarray(canvas.buffer_rgba())[-up, across] / 255).upper()


@pytest.fixture(scope="module")
def run():
    return ac.load_study("ball-beam").run("simulate", t1=0.3)


@pytest.mark.parametrize("x1", [[3, 0, 1, 2], [3, 0, 0.2, 1]])
def test_each_cell_is_drawn_at_its_own_start(chain, x1):
    grid = ac.Grid(x1=x1, x2=[-2, 0.5, 3])
    result = ac.region_of_attraction(chain, grid, over={"controller.eta": [2, 50]}, **SETTINGS)
    before = dict(mpl.rcParams)
    figure = ac.plots.region_map(result)
    assert [ax.get_title().split("\n")[0] for ax in figure.axes[:2]] == [
        "controller.eta = 2",
        "controller.eta = 50",
    ]
    for x, y, outcome in ((3, 3, ac.Outcome.DIVERGED), (3, -2, ac.Outcome.CONVERGED)):
        assert result["outcome"][1].sel(x1=x, x2=y) == outcome
        grey = colour_at(figure.axes[1], x, y) == OUTCOME_COLOURS["DIVERGED"]
        assert grey == (outcome == ac.Outcome.DIVERGED)
    assert dict(mpl.rcParams) == before


def test_a_parameter_map_shows_the_worst_start(chain):
    over = {"controller.eta": np.geomspace(1, 100, 5), "controller.c[0]": [0.9, 1, 1.1]}
    result = ac.sweep(chain, [[0.1, 0, 0], [9, 9, 0]], over=over, **SETTINGS)
    ax = Figure().subplots()
    assert ac.plots.region_map(result, ax) is ax.figure
    assert (ax.get_xlabel(), ax.get_xscale()) == ("controller.eta", "log")
    assert ax.get_title() == "0.0% converged"
    shares = ac.plots.metric_curves(result, metrics=["converged"]).axes[0].lines
    assert [line.get_ydata()[-1] for line in shares] == [0.5] * 3


def test_curves_show_the_runs_that_have_no_value():
    loop = ac.ClosedLoop(
        ac.plants.StateSpace(a=1, b=1), ac.controllers.StateFeedback([[3]], limit=1)
    )
    over, metrics = {"controller.limit": [0.2, 1.5, 9]}, {"late_error": ac.metrics.ise()}
    result = ac.sweep(loop, [[0.1], [1.0], [2.0]], t1=30, over=over, metrics=metrics)
    ax = ac.plots.metric_curves(result, metrics=["late_error"]).axes[0]
    medians = ac.summary(result)["median late_error"]
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), medians)
    assert medians.isna().tolist() == [True, False, False]
    assert ax.collections[-1].get_offsets()[:, 0].tolist() == [0.2, 1.5]


def test_scattered_starts_are_points(chain):
    starts = ac.Box(x1=(-3, 3), x2=(-3, 3), samples=20)
    result = ac.region_of_attraction(chain, starts, over={"controller.eta": [2]}, **SETTINGS)
    points = ac.plots.region_map(result, x="x2", y="x1").axes[0].collections[0]
    np.testing.assert_array_equal(points.get_offsets(), starts.rows(0, 20)[:, ::-1])
    with pytest.raises(ac.InputError, match="Unknown axis 'x9'"):
        ac.plots.region_map(result, x="x9")


@pytest.mark.thorough
def test_a_trajectory_has_units_and_its_reference(run):
    ax = ac.plots.trajectory(run).axes[0]
    assert ax.get_ylabel() == "s (m)"
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), run["s"])
    assert set(ax.lines[1].get_ydata()) == {0.5}
    with pytest.raises(ac.InputError, match="Did you mean 'tau'"):
        ac.plots.trajectory(run, signals=["tua"])


@pytest.mark.slow
def test_names_stay_text_in_every_format(run, tmp_path):
    figure = ac.plots.overlay({r"$\nonsense$": run, "_hidden": run}, signals=["phi"])
    assert figure.legends[0].get_texts()[1].get_text() == "_hidden"
    for suffix, start in (("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")):
        assert ac.plots.save_figure(figure, tmp_path / f"a.{suffix}").read_bytes().startswith(start)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_the_animated_ball_ends_where_the_run_does(run, tmp_path):
    ax = Figure().subplots()
    path = ac.plots.save_animation(ac.plots.animate(run, ax), tmp_path / "ball.gif")
    with Image.open(path) as picture:
        assert picture.n_frames == 7
    s, phi = run.x[-1, :2]
    centre = ax.lines[2].get_xydata()[:-1].mean(axis=0)
    expected = np.array([1 - (1 - s) * np.cos(phi), (1 - s) * np.sin(phi)])
    np.testing.assert_allclose(centre, expected + 0.015 * np.array([np.sin(phi), np.cos(phi)]))
