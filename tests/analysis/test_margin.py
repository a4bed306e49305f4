import control
import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag

import adaptivectl as ac
from adaptivectl import Hardware, Outcome
from adaptivectl.controllers import Linear, StateFeedback

HELD = ac.ClosedLoop(
    ac.plants.IntegratorChain(1), StateFeedback([[1]]), hardware=Hardware(sample_time=0.1)
)
DECAY = ac.ClosedLoop(Lag())


class Banded(ac.Plant):
    """Unstable for `knob` from 1 to 2."""

    knob: float = 0.0
    state_names = ("x",)
    input_names = ()

    def dynamics(self, t, x, u):
        return -(self.knob - 1) * (self.knob - 2) * x


class Pitchfork(ac.Plant):
    """For a `knob` above 1 it settles away from the origin, and never diverges."""

    knob: float = 0.0
    state_names = ("x",)
    input_names = ()

    def dynamics(self, t, x, u):
        return (self.knob - 1) * x - jnp.power(x, 3)


@pytest.mark.thorough
def test_delay_margin_agrees_with_python_control():
    plant, lead, h = control.tf(4, [1, 2, 1, 0]), control.tf([0.5, 0.2], [0.2, 1]), 0.02
    lead = lead.sample(h, "tustin")
    loop = ac.ClosedLoop(ac.plants.StateSpace.from_control(plant), Linear.from_control(lead))
    found = ac.margin(loop, [0, 0, 1], t1=60, parameter="hardware.delay", between=(0, 1.2))
    frequencies = np.geomspace(0.05, 50, 2000)
    _, phase, _, crossover = control.margin(control.frd(plant.sample(h) * lead, frequencies))
    assert found.value == pytest.approx(np.radians(phase) / crossover, rel=0.005)
    assert found.settled
    assert found.monotonic


@hypothesis.settings(max_examples=5)
@hypothesis.given(st.floats(0.5, 20))
def test_longest_sample_time_is_two_over_the_gain(gain):
    loop = HELD.with_parameters({"controller.gain[0, 0]": gain})
    found = ac.margin(loop, [1, -2], t1=30, parameter="hardware.sample_time", between=(0.02, 5))
    assert 2 / gain * (1 - 5e-3) < found.value < 2 / gain


def test_the_first_boundary_from_either_end_is_found_and_the_band_reported():
    for between, expected in [((0, 3), 1), ((3, 0), 2)]:
        found = ac.margin(
            ac.ClosedLoop(Banded()), [1], t1=30, parameter="plant.knob", between=between
        )
        assert found.value == pytest.approx(expected, rel=5e-3)
        assert not found.monotonic
        assert "Not monotonic" in repr(found)


def test_a_growing_run_bounds_the_margin_without_longer_runs():
    class Sudden(Banded):
        def dynamics(self, t, x, u):
            return jnp.where(self.knob < 300.001, -1, 0.05) * x

    search = {"parameter": "plant.knob", "between": (300, 300.01)}
    found = ac.margin(ac.ClosedLoop(Sudden()), [1], t1=30, **search)
    assert (found.beyond, found.settled) == (Outcome.UNDECIDED, True)
    assert found.runs["t1"].max() == 30
    assert found.value == pytest.approx(300.001, abs=5e-5)
    assert "300.001" in repr(found)


def test_an_adaptive_burst_does_not_bound_the_margin(chain):
    search = {"parameter": "hardware.sample_time", "between": (0.01, 1), "escape": 50}
    found = ac.margin(chain, [0.4, -0.2, 0.1], t1=60, **search)
    assert 0.35 < found.value < 0.39  # from 0.27 it is still growing at t1


def test_runs_that_stay_undecided_bound_the_margin():
    options = {"t1": 30, "parameter": "plant.knob", "between": (0, 2)}
    found = ac.margin(ac.ClosedLoop(Pitchfork()), [1], **options)
    assert found.value == pytest.approx(1, rel=5e-3)
    assert (found.beyond, found.settled) == (Outcome.UNDECIDED, True)
    short = ac.margin(ac.ClosedLoop(Pitchfork()), [1], longest=30, **options)
    assert short.value < 0.8
    assert "Not settled" in repr(short)


@pytest.mark.parametrize(
    ("between", "bracket"), [((1, 5), (5, np.nan)), ((-1, -5), (np.nan, -1))], ids=str
)
def test_a_range_with_no_boundary_gives_no_margin(between, bracket):
    found = ac.margin(DECAY, [1], t1=20, parameter="plant.pole", between=between)
    assert np.isnan(found.value)
    np.testing.assert_array_equal(found.bracket, bracket)
    assert "none found" in repr(found)


@pytest.mark.slow
def test_a_margin_is_saved_with_runs_that_can_be_replayed(tmp_path):
    starts = ac.Box(x1=(1, 2), samples=3)
    found = ac.margin(HELD, starts, t1=30, parameter="hardware.sample_time", between=(0.1, 5))
    loaded = ac.load(ac.save(found, tmp_path / "margin.nc"))
    assert loaded.attrs["margin"] == found.value
    for value in (0.1, found.value):
        point = loaded.sel({"hardware.sample_time": value}).isel(start=0)
        run = ac.replay(HELD, point)
        assert (run.outcome, run.t[-1]) == (Outcome.CONVERGED, point["t1"].item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameter": "hardware.dealy"}, "Did you mean 'hardware.delay'"),
        ({"parameter": "controller.gain"}, "name one element"),
        ({"between": (1, 1)}, "two different values"),
        ({"between": (0, -1)}, "zero or more"),
        ({"resolution": 2}, "resolution is 2"),
        ({"longest": 1}, "at least t1"),
    ],
)
def test_bad_searches_are_refused(options, message):
    with pytest.raises(ac.InputError, match=message):
        ac.margin(
            HELD, [1], **{"t1": 9, "parameter": "hardware.delay", "between": (0, 1)} | options
        )


@pytest.mark.thorough
def test_over_gives_a_margin_for_each_value(tmp_path):
    # x' = (1 - b k) x is stable for k above 1 / b.
    loop = ac.ClosedLoop(ac.plants.StateSpace(a=1, b=1), ac.controllers.StateFeedback([[5]]))
    search = {"t1": 50, "parameter": "controller.gain[0, 0]", "between": (5, 0)}
    found = ac.margin(loop, [1], over={"plant.b[0, 0]": [0.5, 4]}, **search)
    np.testing.assert_allclose(found.value, [2, 0.25], rtol=0.01)
    table = ac.summary(ac.load(ac.save(found, tmp_path / "margins.nc")))
    assert table["margin"].to_dict() == dict(zip([0.5, 4], found.value.values, strict=True))
    assert ac.replay(loop, found.each[1].runs, worst="steps").loop.plant.b.item() == 4


def test_the_margin_of_many_starts_holds_for_those_that_looked_easy():
    class Limited(ac.Plant):
        knob: float = 0.0
        limit: float = 1.0
        state_names, input_names = ("x",), ()

        def dynamics(self, t, x, u):
            return (self.knob - self.limit) * x

    # The start that fails first has by far the least error.
    starts = ac.Points({"plant.limit": np.linspace(1, 1.1, 40), "x": np.geomspace(1e-20, 1e20, 40)})
    loop = ac.ClosedLoop(Limited())
    found = ac.margin(loop, starts, t1=10, parameter="plant.knob", between=(0, 2))
    assert found.value == pytest.approx(1, rel=0.005)
    assert found.settled and found.runs.sizes["start"] == 40
    assert (found.runs["outcome"].sel({"plant.knob": found.value}) == Outcome.CONVERGED).all()
