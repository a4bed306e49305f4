import control
import jax.numpy as jnp
import numpy as np
import pytest
from differences import central_differences
from models import Lag, SecondOrder, autonomous

import adaptivectl as ac
from adaptivectl import metrics as m
from adaptivectl import waveforms as w
from adaptivectl.controllers import PID

KINDS = {"Overshoot": m.overshoot, "RiseTime": m.rise_time, "SettlingTime": m.settling_time}
BOTH = {f"{name} {s}": kind(s) for name, kind in KINDS.items() for s in ("error", "position")}
S = control.tf("s")


def step_info(system, t1=40):
    system = control.ss(system)
    times = np.linspace(0, t1, 20_001)
    return control.step_info(system, times)


def assert_agrees(table, info, unit=1.0):
    for name in table.data_vars.keys() & BOTH.keys():
        kind = name.split()[0]
        found = table[name].values / (1 if kind == "Overshoot" else unit)
        np.testing.assert_allclose(found, info[kind], atol=4e-3, err_msg=name)


def closed(kp, ki=0.0, damping=0.3):
    return control.feedback((kp + ki / S if ki else kp) / (S**2 + 2 * damping * S + 1))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_any_step_in_any_units_agrees_with_step_info(seed):
    random = np.random.default_rng(seed)
    size, unit = 10 ** random.uniform(-9, 9, 2)
    kp, ki, damping = random.uniform(0.5, 2), 0.4 * (seed % 2), random.uniform(0.4, 1.2)
    before, value = size * random.uniform(-2, 2, 2)
    step = w.Step(value, time=unit * random.uniform(150, 200), before=before)
    loop = ac.ClosedLoop(SecondOrder(1 / unit, damping), PID(kp, ki / unit), reference=step)
    table = ac.sweep(loop, t1=step.time + 90 * unit, metrics=BOTH)
    assert_agrees(table, step_info(closed(kp, ki, damping)), unit)


def test_a_batch_in_which_only_some_runs_have_a_steady_error():
    loop = ac.ClosedLoop(SecondOrder(), PID(1, 0), reference=w.Step(-2, time=3))
    wanted = {"SettlingTime error": m.settling_time(), "RiseTime position": m.rise_time("position")}
    table = ac.sweep(loop, t1=80, over={"controller.ki": [0, 0.3]}, metrics=wanted)
    for row, ki in enumerate([0, 0.3]):
        assert_agrees(table.isel({"controller.ki": row}), step_info(closed(1, ki)))


def test_single_precision_repeats_the_run_too():
    loop, wanted = ac.ClosedLoop(Lag(), disturbance=2), {"rise": m.rise_time("x")}
    table = ac.sweep(loop, t1=20, metrics=wanted, precision="float32", rtol=1e-5)
    assert table["rise"].item() == pytest.approx(np.log(9), rel=1e-3)


def test_an_unannounced_step_and_a_step_of_the_disturbance():
    wanted = {"SettlingTime position": m.settling_time("position")}
    sudden = ac.ClosedLoop(SecondOrder(), PID(1), reference=lambda t: jnp.where(t > 2, 1.0, 0.0))
    assert_agrees(ac.sweep(sudden, t1=45, metrics=wanted), step_info(closed(1)))
    pushed = ac.ClosedLoop(SecondOrder(), disturbance=w.Step(time=2))
    assert_agrees(ac.sweep(pushed, t1=45, metrics=wanted), step_info(1 / (S**2 + 0.6 * S + 1)))


@pytest.mark.slow
def test_each_output_answers_its_own_step_and_a_window_counts_from_its_beginning():
    plant = ac.plants.StateSpace(-np.eye(2), np.eye(2))
    steps = w.Step([1, 0], time=1) + w.Step([0, 1], time=5) + w.Step([1, 0], time=20)
    wanted = {
        "missed": m.settling_time("x1", band=0.1),
        "last": m.settling_time("error[0]"),
        "other": m.settling_time("x2"),
        "first": m.settling_time("x1").between(0.5, 15),
        "sum": (m.settling_time("x1") + m.rise_time("x1")).between(0, 15),
    }
    table = ac.sweep(ac.ClosedLoop(plant, PID([1, 1]), reference=steps), t1=30, metrics=wanted)
    expected = np.log(50) / 2 + np.array([np.nan, 0, 0, 0.5, 1 + np.log(9) / 2])
    np.testing.assert_allclose([table[name].item() for name in wanted], expected, rtol=1e-4)


@pytest.mark.parametrize("push", [0, 0.5])
def test_a_run_that_ends_on_its_way_is_not_flattered(push):
    loop = ac.ClosedLoop(Lag(), disturbance=push)
    wanted = {"settles": m.settling_time("x")}
    short, enough = (ac.sweep(loop, [1], t1=t1, metrics=wanted)["settles"] for t1 in (3.5, 4.5))
    assert np.isnan(short)
    assert enough == pytest.approx(np.log(50), rel=1e-3)


def test_what_is_stuck_drifting_or_swinging_has_no_figures():
    loop = autonomous(lambda x: jnp.array([x[1], -x[2] * x[0], 0]), 3)
    wanted = {name: kind("x1") for name, kind in KINDS.items()}
    starts = [[1, 0, 0], [0, 1, 0], [1, 0, 1], [1, 0, -0.001]]
    table = ac.sweep(loop, starts, t1=10.5 * np.pi, metrics=wanted)
    assert all(table[name].isnull().all() for name in wanted)


def test_a_slow_tail_and_noise_are_no_steady_error():
    wanted = {"settles": m.settling_time("x1")}
    table = ac.sweep(autonomous(lambda x: -(x**2)), [1], t1=100, metrics=wanted)
    assert table["settles"].item() == pytest.approx(49, rel=1e-3)
    noisy = ac.Hardware(sample_time=0.002, noise=0.01)
    loop = ac.ClosedLoop(SecondOrder(), PID(1), reference=1, hardware=noisy)
    over = ac.sweep(loop, t1=60, metrics={"over": m.overshoot()})["over"].item()
    assert over == pytest.approx(step_info(closed(1))["Overshoot"], abs=0.5)


@pytest.mark.thorough
def test_gradients_follow_the_final_value():
    loop = ac.ClosedLoop(SecondOrder(), PID(1), reference=w.Step(2, time=1), disturbance=0.0)
    cost = 0.1 * m.overshoot() + m.settling_time() + 5 * m.rise_time("position")
    wrt = ["controller.kp", "disturbance.value"]
    _, grads = ac.gradient(loop, [0.3, 0], t1=70, cost=cost, wrt=wrt)
    for path in wrt:
        expected = central_differences(loop, [0.3, 0], 70, cost, path)
        np.testing.assert_allclose(grads[path], expected, rtol=2e-3, err_msg=path)


@pytest.mark.thorough
def test_reverse_mode_repeats_the_run_too():
    loop, cost = ac.ClosedLoop(Lag(2), disturbance=1.0), m.settling_time("x")
    value, grads = ac.gradient(loop, t1=20, cost=cost, wrt="plant.pole", mode="reverse")
    assert [value, grads["plant.pole"]] == pytest.approx(np.log(50) / np.array([2, -4]), 1e-3)
