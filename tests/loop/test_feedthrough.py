"""Plants whose outputs depend on their input, against python-control."""

import control
import jax.numpy as jnp
import numpy as np
import pytest
from tiers import each_engine

import adaptivectl as ac
from adaptivectl import Hardware
from adaptivectl.controllers import PID, Linear, StateFeedback
from adaptivectl.plants import StateSpace

PLANT = control.tf([0.5, 2], [1, 1])
LAG = control.tf(2, [1, 3])
END = {"end": ac.metrics.final("y")}


def end_of(plant, law, engine="native", **hardware):
    plant, law = StateSpace.from_control(plant), Linear.from_control(law)
    loop = ac.ClosedLoop(plant, law, reference=1, hardware=Hardware(**hardware))
    return ac.sweep(loop, t1=1, metrics=END, engine=engine)["end"].item()


def stepped(system, times):
    return control.step_response(system, times).outputs[-1]


@each_engine
def test_a_strictly_proper_law_closes_the_loop(engine):
    exact = stepped(control.feedback(PLANT * LAG), [0, 0.5, 1])
    assert end_of(PLANT, LAG, engine) == pytest.approx(exact, rel=1e-6)


@pytest.mark.thorough
def test_an_actuators_lag_closes_the_loop():
    exact = stepped(control.feedback(PLANT * control.tf(3, [0.2, 1])), [0, 0.5, 1])
    assert end_of(PLANT, control.tf([3, 3], [1, 1]), lag=0.2) == pytest.approx(exact, rel=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("samples_late", [0, 2])
def test_a_discrete_plant_shows_the_command_of_the_same_sample(samples_late):
    plant, law = PLANT.sample(0.1), LAG.sample(0.1)
    late = control.tf(1, [1] + [0] * samples_late, 0.1)
    loop = ac.ClosedLoop(
        StateSpace.from_control(plant),
        Linear.from_control(law),
        reference=1,
        hardware=Hardware(delay=0.1 * samples_late or None),
    )
    times = np.arange(11) / 10
    exact = control.step_response(control.feedback(plant * law * late), times).outputs
    np.testing.assert_allclose(ac.simulate(loop, t1=1, ts=times)["measured[0]"], exact, atol=1e-7)


class Gain(ac.Plant):
    state_names, input_names, output_names = ("idle",), ("u",), ("y",)

    def dynamics(self, t, x, u):
        return 0 * x

    def outputs(self, t, x, u):
        return 0.5 * u


@pytest.mark.thorough
@pytest.mark.parametrize(
    "hardware", [{"delay": 1}, {"sensor_delay": 1}, {"sample_time": 1}], ids=str
)
def test_a_delay_or_a_sample_breaks_an_algebraic_loop(hardware):
    """u <- 1 - u / 2 each second."""
    loop = ac.ClosedLoop(Gain(), PID(1), reference=1, hardware=Hardware(**hardware))
    end = ac.sweep(loop, t1=3.5 + ("delay" in hardware), metrics=END)["end"].item()
    assert end == pytest.approx(0.5 * 0.625, rel=1e-9)


class Accelerometer(ac.Plant):
    state_names, input_names = ("x", "v"), ("force", "lamp")
    output_names = ("x", "acceleration")

    def dynamics(self, t, x, u):
        return jnp.array([x[1], u[0]])

    def outputs(self, t, x, u):
        return jnp.array([x[0], u[0]])


def test_only_a_path_that_closes_on_itself_is_algebraic():
    loop = ac.ClosedLoop(Accelerometer(), StateFeedback([[4, 0], [0, 3]]))
    now = ac.loop.Dynamics(loop, jnp.ones(2))
    assert now.snapshot(jnp.zeros(()), *now.initial()).u.tolist() == [-4, 12]
    with pytest.raises(ac.InputError, match="algebraic loop"):
        ac.sweep(loop, t1=1, over={"controller.gain[0, 1]": [0, 1]})
    for hardware in (None, Hardware(delay=0)):
        with pytest.raises(ac.InputError, match="algebraic loop"):
            ac.ClosedLoop(Gain(), PID(1), hardware=hardware)


def test_the_message_for_an_nlsys_holds_a_plant_that_works():
    scope = {"ac": ac, "params": {"k": 2}, "outfcn": lambda t, x, u, p: 3 * x}
    scope["updfcn"] = lambda t, x, u, p: u - p["k"] * jnp.sin(x)
    system = control.nlsys(scope["updfcn"], scope["outfcn"], states=1, inputs="volts", outputs=1)
    for use in (ac.ClosedLoop, StateSpace.from_control):
        with pytest.raises(ac.InputError, match="in place of NumPy") as caught:
            use(system)
    exec(str(caught.value).split("\n\n")[1], scope)
    point = ac.trim(scope["MyPlant"](), hold={"y1": 1.5})
    assert point["volts"] == pytest.approx(2 * np.sin(0.5))
