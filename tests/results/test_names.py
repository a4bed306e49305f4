"""A user's name works everywhere, or is refused before the run."""

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from models import Lag

import adaptivectl as ac
from adaptivectl.cli._views import figures

AWKWARD = ("throughput", "attractor", "held_out", "margin", "t", "run", "u/v", "u_per_v", "", ".")


def decaying(*names, **members):
    body = {"state_names": names, "input_names": (), "dynamics": lambda self, t, x, u: -x}
    return type("Decaying", (ac.Plant,), body | members)()


def test_a_metric_may_have_the_name_of_another_verbs_variable(tmp_path):
    metrics = dict.fromkeys(AWKWARD, ac.metrics.ise("x")) | {"a/b": ac.metrics.final("state")}
    result = ac.sweep(ac.ClosedLoop(Lag()), [1, 2, 3], t1=20, metrics=metrics)
    xr.testing.assert_identical(ac.load(ac.save(result, tmp_path / "result.nc")), result)
    medians = ac.summary(result)[[f"median {name}" for name in AWKWARD]]
    np.testing.assert_allclose(medians, 2, rtol=1e-5)
    assert ac.summary(result.isel(start=0))["run"].item() == pytest.approx(0.5)
    assert ac.save_csv(result, tmp_path / "result.csv").read_text().count("\n") == 4
    assert figures(result)[""].func is ac.plots.metric_curves


@pytest.mark.parametrize("name", ["steps", "x", "start", "end.axis0"])
def test_a_metric_that_would_replace_something_is_refused(name):
    with pytest.raises(ac.InputError, match=f"{name!r} is taken"):
        ac.sweep(ac.ClosedLoop(Lag()), t1=1, metrics={name: ac.metrics.ise()})


@pytest.mark.slow
def test_a_state_may_have_any_name_in_a_result(tmp_path):
    names = ("steps", "outcome", "t", "t1", "arm.angle", "dx/dt", "attractor")
    loop = ac.ClosedLoop(decaying(*names))
    grid, box = (
        ac.Grid(dict.fromkeys(names, (3, 4))),
        ac.Box(dict.fromkeys(names, (3, 4)), samples=8),
    )
    for starts in (grid, box):
        result = ac.sweep(loop, starts, t1=20)
        xr.testing.assert_identical(
            ac.load(ac.save(result, tmp_path / "a.nc", overwrite=True)), result
        )
        xr.testing.assert_equal(ac.stream(loop, starts, tmp_path, t1=20, overwrite=True), result)
        assert ac.summary(result)["converged"].tolist() == [len(starts)]
    run = ac.replay(loop, result.isel(start=5))
    assert (run.t[-1], run["steps"][0]) == (20, result["start_steps"][5])


@pytest.mark.slow
def test_a_comparison_measures_the_input_whatever_the_states_are_called():
    loop = ac.ClosedLoop(decaying("controller", "input", input_names=("u",)))
    laws = {"sum": ac.controllers.StateFeedback([[1, 1]])}
    found = ac.compare(loop, [1, 2], controllers=laws, t1=1)
    assert (found["input_peak"].item(), found["state.controller"][0, 0]) == (3, 1)


class Remembering(ac.Controller):
    signal: str = "memory"

    def initial_state(self, t, x, r):
        return {"error": 5.0, "x": 6.0}

    def law(self, t, x, state, r):
        return ac.Action(-x, {"error": 0.0, "x": 0.0}, {self.signal: x})


@pytest.mark.slow
def test_a_controllers_state_never_hides_another_name():
    run = ac.simulate(ac.ClosedLoop(Lag(), Remembering()), [1], t1=20)
    assert run.outcome == ac.Outcome.CONVERGED
    assert [run[name][0] for name in ("x", "controller_error", "controller_x")] == [1, 5, 6]


@pytest.mark.parametrize(
    "build",
    [
        lambda: ac.ClosedLoop(decaying("error", "drift")),
        lambda: ac.ClosedLoop(decaying("x", input_names=("error",))),
        lambda: ac.ClosedLoop(decaying("x", output_names=("error",))),
        lambda: ac.ClosedLoop(decaying("x", signals=lambda *_: {"error": jnp.zeros(())})),
        lambda: ac.ClosedLoop(Lag(), Remembering("error")),
        lambda: ac.ClosedLoop(Lag(), Remembering("reference"), reference=1),
    ],
)
def test_what_the_loop_is_judged_by_cannot_be_replaced(build):
    with pytest.raises(ac.InputError, match=r"'(error|reference)'.* another"):
        build()
