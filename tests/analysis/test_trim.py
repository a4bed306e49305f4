"""Operating points, loops that start in them, and one-sided limits."""

import jax.numpy as jnp
import numpy as np
import pytest
from tiers import each_integrator
from typer.testing import CliRunner

import adaptivectl as ac
from adaptivectl import Hardware
from adaptivectl.cli._app import app
from adaptivectl.controllers import PID, Linear, StateFeedback
from adaptivectl.loop import Dynamics


class Car(ac.Plant):
    """`length` and `force` are the units."""

    length: float = 1.0
    force: float = 1.0
    state_names, input_names, output_names = ("distance", "speed"), ("thrust",), ("speed",)

    def dynamics(self, t, x, u):
        net = u[0] * self.force - 0.4 * (x[1] * self.length) ** 2 - 140
        return jnp.array([x[1], net / 1000 / self.length])

    def outputs(self, t, x):
        return x[1:]


class Tank(ac.Plant):
    state_names, input_names, output_names = ("level",), ("pump",), ("pressure",)

    def dynamics(self, t, x, u):
        return u**2 - 0.5 * jnp.sqrt(x)

    def outputs(self, t, x):
        return 10 * x


@pytest.mark.parametrize(
    ("length", "force"), [(1e-6, 1e6), pytest.param(1e6, 1e-6, marks=pytest.mark.thorough)]
)
def test_a_car_trims_in_any_units_while_its_distance_drifts(length, force):
    point = ac.trim(Car(length, force), hold={"speed": 30 / length})
    np.testing.assert_allclose([*point.x * length, *point.u * force], [0, 30, 500], rtol=1e-12)
    point = ac.trim(Car(length, force), hold={"thrust": 500 / force})
    assert point["speed"] * length == pytest.approx(30, rel=1e-12)


@pytest.mark.thorough
def test_a_trim_rests_if_it_can_and_stays_near_its_guess():
    robot = ac.trim(ac.load_study("omni-robot").loop.plant, hold={"x": 0.1})
    assert robot.x[3:].tolist() == [0, 0, 0]
    aircraft = ac.trim(ac.load_study("morphing-aircraft").loop.plant, hold={"alpha": 0.38})
    assert abs(aircraft.x).max() < 0.5


def test_an_output_can_be_held_and_a_rate_given():
    assert ac.trim(Tank(), hold={"pressure": 40})["pump"] == pytest.approx(1)
    assert ac.trim(Tank(), hold={"pressure": 40}, guess={"pump": -3})["pump"] == pytest.approx(-1)
    assert ac.trim(Car(), hold={"speed": 30}, rates={"speed": 1})["thrust"] == pytest.approx(1500)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hold": {"speed": 30, "thrust": 0}}, "the rate of speed is off by -0.5"),
        ({"hold": {"sped": 30}}, "Did you mean 'speed'"),
        ({"hold": {"speed": np.nan}}, "finite"),
        ({"hold": [30]}, "dictionary"),
    ],
)
def test_a_bad_trim_is_refused(options, message):
    with pytest.raises(ac.InputError, match=message):
        ac.trim(Car(), **options)


class OwnPi(ac.Controller):
    ki: float = 50.0

    def initial_state(self, t, x, r):
        return {"filtered": 0.0, "sum": 0.0}

    def law(self, t, x, state, r):
        error = r(t)[0] - state["filtered"]
        rate = {"filtered": 10 * (x[0] - state["filtered"]), "sum": error}
        return ac.Action(300 * error + self.ki * state["sum"], rate)


@pytest.fixture(scope="module")
def cruise():
    return ac.trim(Car(), hold={"speed": 30})


LAWS = {
    "pid": (PID(300, 50, 10), {"integral": [500], "filter": [-30]}),
    "own": (OwnPi(), {"filtered": 30, "sum": 10}),
    "lead": (Linear(-1, 1, -100, 300), {"z": [0]}),
    "gain": (StateFeedback([[300]]), None),
}


@pytest.mark.parametrize(
    "name", [n if n == "own" else pytest.param(n, marks=pytest.mark.thorough) for n in LAWS]
)
def test_a_law_starts_at_rest_and_gives_the_trim_input(cruise, name):
    law, wanted = LAWS[name]
    dynamics = Dynamics(ac.ClosedLoop(Car(), law, trim=cruise), cruise.x)
    state, _ = dynamics.initial()
    for key, value in (wanted or {}).items():
        np.testing.assert_allclose(state.controller[key], value, atol=1e-7)
    assert dynamics.snapshot(jnp.zeros(()), state, None).u == pytest.approx(500, rel=1e-12)


@pytest.mark.thorough
@pytest.mark.parametrize("timing", [{}, {"sample_time": 0.1}], ids=str)
def test_a_loop_in_trim_stays_there_whatever_its_gain(cruise, timing, integrator):
    hardware = Hardware(delay=0.7, sensor_delay=0.25, lag=0.5, dead_zone=20, minimum=100, **timing)
    loop = ac.ClosedLoop(Car(), OwnPi(), hardware=hardware, trim=cruise)
    over, metrics = {"controller.ki": [1, 50]}, {"peak": ac.metrics.peak("error")}
    table = ac.sweep(loop, t1=20, over=over, metrics=metrics, engine=integrator)
    assert (table["peak"] < 1e-9).all()
    assert (table["outcome"] == ac.Outcome.CONVERGED).all()


def test_a_trim_must_suit_the_plant_and_its_limits(cruise):
    with pytest.raises(ac.InputError, match="limits allow only"):
        ac.ClosedLoop(Car(), PID(1), hardware=Hardware(maximum=400), trim=cruise)
    with pytest.raises(ac.InputError, match="for this plant"):
        ac.ClosedLoop(Tank(), PID(1), trim=cruise)
    with pytest.raises(ac.InputError, match="not above the maximum"):
        Hardware(minimum=1, maximum=0)


@each_integrator
def test_the_integral_does_not_wind_up_against_a_one_sided_limit(integrator):
    """While the heater is off, the integral tends to the limit, at the rate ki / kp."""
    heater = ac.plants.StateSpace(a=-0.01, b=1)
    loop = ac.ClosedLoop(heater, PID(2, 1), reference=0, hardware=Hardware(minimum=0, maximum=1))
    start = ac.Points({"x1": [5], "integral1": [1]})
    metrics = {"heat": ac.metrics.final("x1"), "integral": ac.metrics.final("integral")}
    table = ac.sweep(loop, start, t1=4, metrics=metrics, engine=integrator)
    assert table["integral"].item() == pytest.approx(np.exp(-2), rel=1e-5)
    assert table["heat"].item() == pytest.approx(5 * np.exp(-0.04))


@pytest.mark.thorough
def test_a_law_without_an_integrator_uses_the_whole_range_about_trim(cruise):
    hardware, metrics = Hardware(minimum=0, maximum=800), {"u": ac.metrics.final("thrust")}
    loop = ac.ClosedLoop(Car(), PID(1000), reference=30, hardware=hardware, trim=cruise)
    table = ac.sweep(loop, [[0, 20], [0, 40]], t1=0.1, metrics=metrics)
    np.testing.assert_allclose(table["u"], [800, 0], atol=1e-9)


def test_a_study_starts_in_trim_and_saves_the_point(tmp_path):
    path = tmp_path / "heater.toml"
    path.write_text(
        'format = 1\nplant = { type = "StateSpace", a = -1, b = 2 }\n[trim]\nhold = { x1 = 6 }\n'
    )
    assert ac.load_study(path).loop.trim.u == pytest.approx(3)
    arguments = ["trim", str(path), "--set", "trim.hold.x1=8", "--out", str(tmp_path)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert ac.load(tmp_path / "heater-trim.nc")["value"].sel(name="u") == pytest.approx(4)
