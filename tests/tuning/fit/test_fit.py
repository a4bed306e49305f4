"""Fits to logs that are made here, by exact discretisation or by SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.signal

import adaptivectl as ac


class Spring(ac.Plant):
    k: float = 2.0
    c: float = 1.0
    g: float = 1.0
    state_names, input_names, output_names = ("x", "v"), ("u",), ("x",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], self.g * u[0] - self.k * x[0] - self.c * x[1]])

    def outputs(self, t, x):
        return x[:1]


PATHS = ["plant.k", "plant.c", "plant.g"]
TRUTH = np.array([4.0, 0.4, 2.0])
TIMES = np.arange(200) * 0.05


def steps(count, seed=0):
    return np.repeat(np.random.default_rng(seed).normal(size=count), 10)[:count]


def response(numbers, t, push, start=(0, 0), feedback=(0, 0)):
    """The exact states and inputs, with the input held between the times `t`."""
    (k, c, g), states, inputs = numbers, [np.array(start, float)], []
    widths, which = np.unique(np.diff(t, append=t[-1]).round(15), return_inverse=True)
    moves = scipy.linalg.expm(np.array([[0, 1, 0], [-k, -c, g], [0, 0, 0]]) * widths[:, None, None])
    for index, value in zip(which, push, strict=True):
        inputs.append(value - states[-1] @ feedback)
        states.append(moves[index, :2] @ [*states[-1], inputs[-1]])
    return np.array(states[:-1]), np.array(inputs)


def noisy(values, size=0.02, seed=1):
    return values + size * np.random.default_rng(seed).normal(size=np.shape(values))


def made(t=TIMES, numbers=TRUTH, seed=0, noise=0.02, **more):
    states, u = response(numbers, t, steps(len(t), seed), **more)
    return ac.Log(t, u, noisy(states[:, 0], noise, seed + 1))


def found(fitted, table="parameters"):
    return np.array([getattr(fitted, table)[path] for path in PATHS])


def assert_near(fitted, truth, share):
    assert fitted.succeeded
    assert (abs(found(fitted) - truth) < 4 * found(fitted, "standard_errors")).all()
    np.testing.assert_allclose(found(fitted), truth, rtol=share)


@pytest.fixture(scope="module")
def fitted():
    return ac.fit(Spring(), made(), "plant", validation=made(seed=5))


def test_values_and_errors_are_scipys_with_gaps_and_uneven_times():
    t = 7 + np.cumsum(np.random.default_rng(2).uniform(0.01, 0.1, 120))
    log = made(t, start=(0.3, 1))
    log.outputs[[0, 40, 41, 42, -1]] = np.nan
    known = ~np.isnan(log.outputs[:, 0])

    def errors(p):
        return (response(p[:3], t, log.inputs[:, 0], p[3:])[0][:, 0] - log.outputs[:, 0])[known]

    peer = scipy.optimize.least_squares(errors, [*TRUTH, 0.3, 1], "3-point", xtol=1e-12)
    spread = np.diag(np.linalg.inv(peer.jac.T @ peer.jac)) * 2 * peer.cost / (known.sum() - 5)
    ours = ac.fit(Spring(), log, [*PATHS, "x", "v"])
    assert ours.rmse == pytest.approx(np.sqrt(np.mean(peer.fun**2)), rel=1e-5)
    assert (abs(list(ours.parameters.values()) - peer.x) < 0.02 * np.sqrt(spread)).all()
    np.testing.assert_allclose(list(ours.standard_errors.values()), np.sqrt(spread), rtol=1e-3)
    np.testing.assert_allclose(ours.to_dataset()["residual"][known, 0], -peer.fun, atol=1e-4)


@pytest.mark.parametrize("memory", [0.0, pytest.param(0.7, marks=pytest.mark.thorough)])
@pytest.mark.slow
def test_the_intervals_cover_the_truth_95_times_in_100(memory):
    t = np.arange(300) * 0.05
    states, u = response(TRUTH, t, steps(300))
    covered = []
    for seed in range(200):
        noise = scipy.signal.lfilter([1], [1, -memory], noisy(np.zeros(300), 0.05, seed))
        log = ac.Log(t, u, states[:, 0] + noise)
        low, high = found(ac.fit(Spring(k=3.5), log, "plant", guesses=1), "intervals").T
        covered.append((low < TRUTH) & (high > TRUTH))
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.047)  # three binomial deviations


@pytest.mark.parametrize(("size", "time"), [(1e-6, 1), (1e6, 1e-6), (1e-6, 1e6)])
def test_units_change_nothing(size, time):
    log, factors = made(start=(0.3, 1)), np.array([time**-2, 1 / time, size / time**2])
    plain = ac.fit(Spring(c=0), log, [*PATHS, "v"])
    scaled = ac.Log(log.t * time, log.inputs, log.outputs * size)
    other = ac.fit(Spring(*factors * [2, 0, 1]), scaled, [*PATHS, "v"])
    for table in ("parameters", "standard_errors"):
        np.testing.assert_allclose(found(other, table), found(plain, table) * factors, rtol=1e-4)
    assert_near(plain, TRUTH, 0.05)


def test_an_unstable_plant_is_fitted_and_checked_from_a_closed_loop():
    truth, t = np.array([-9, 0.3, 2]), np.arange(1000) * 0.02
    log, other = (made(t, truth, seed, 0.003, start=(0.05, 0), feedback=(12, 3)) for seed in (0, 7))
    fitted = ac.fit(Spring(), log, "plant")
    assert_near(fitted, truth, 0.1)
    assert "unstable" in fitted.message
    assert [fitted.rmse, fitted.check(other).rmse] == pytest.approx([0.003] * 2, rel=0.1)
    assert float(fitted.to_dataset()["residual"].std()) == pytest.approx(fitted.rmse, rel=0.01)


def test_long_ringing_is_found_from_a_frequency_far_off():
    t = np.arange(4500) * 0.05  # three pages, and 220 cycles
    states, u = response((40, 0.01, 1), t, 0 * t, (1, 0))
    fitted = ac.fit(Spring(k=5, c=0.1), ac.Log(t, u, noisy(states[:, 0])), "plant", guesses=2)
    np.testing.assert_allclose(found(fitted)[:2], [40, 0.01], atol=5e-4)
    assert fitted.undetermined == ("plant.g",)
    assert float(fitted.to_dataset()["residual"].std()) == pytest.approx(0.02, rel=0.05)


def test_several_logs_share_parameters_and_have_their_own_starts():
    logs = [made(seed=3, start=(0, 1)), made(TIMES[:150], seed=4, start=(1, -2))]
    fitted = ac.fit(Spring(), logs, [*PATHS, "v"])
    assert_near(fitted, TRUTH, 0.05)
    np.testing.assert_allclose(fitted.parameters["v"], [1, -2], atol=0.05)
    np.testing.assert_allclose([start["x"] for start in fitted.starts], [0, 1], atol=0.03)
    assert fitted.check(logs[1]).rmse > 0.3
    assert fitted.check(logs[1], refit_start=True).rmse == pytest.approx(0.02, rel=0.15)
    assert len(ac.plots.plot(fitted).axes) == 4


def test_a_start_may_be_fitted_alone():
    log = made(start=(0, 1))
    fitted = ac.fit(Spring(*TRUTH), ac.Log(log.t, log.inputs, log.outputs, {"x": 0}), "v")
    assert fitted.parameters["v"] == pytest.approx(1, abs=0.02)
    assert fitted.check(ac.Log(log.t, log.inputs, log.outputs, [0, 1])).rmse > fitted.rmse


def test_bounds_hold_for_the_fit_and_its_draws():
    fitted = ac.fit(Spring(), made(), "plant", bounds={"plant.c": (0.5, 3)})
    assert fitted.parameters["plant.c"] == 0.5
    assert "At a bound: plant.c" in fitted.message
    assert fitted.draws().columns["plant.c"].min() >= 0.5


def test_lines_between_inputs_and_a_jump_among_them():
    t, u = np.array([0, 1, 2, 2, 3, 4, 5, 6.0]), np.array([0, 1, 1, -1, 0, 2, 1, 0.0])
    system = scipy.signal.lti([[0, 1], [-4, -0.4]], [[0], [2]], [[1, 0]], 0)
    _, before, states = scipy.signal.lsim(system, u[:3], t[:3])
    after = scipy.signal.lsim(system, u[3:], t[3:] - 2, states[-1])[1]
    log = ac.Log(t, u, np.append(before, after), [0, 0], "linear")
    np.testing.assert_allclose(found(ac.fit(Spring(k=3), log, "plant")), TRUTH, rtol=1e-4)


class Rig(ac.Plant):
    """Mass, stiffness and force only ever appear as ratios."""

    mass: ac.Positive = 1.0
    gains: ac.Real = (2.0, 1.0)
    rate: ac.NonNegative = 1.0
    state_names, input_names = ("x", "v"), ("u",)
    units = {"x": "m"}  # noqa: RUF012

    def dynamics(self, t, x, u):
        return jnp.array([x[1], self.signals(t, x, u)["a"]])

    def signals(self, t, x, u):
        return {"a": (self.gains[1] * u[0] - self.gains[0] * x[0]) / self.mass - self.rate * x[1]}


def test_numbers_that_cannot_be_told_apart_are_named_and_each_output_has_its_own_noise():
    states, u = response(TRUTH, TIMES, steps(200))
    outputs = {"x": noisy(states[:, 0]) * 1000, "a": noisy(2 * u - states @ TRUTH[:2], 1e-4, 2)}
    fitted = ac.fit(Rig(), ac.Log(TIMES, u, outputs, [0, 0], units={"x": "mm"}), "plant")
    assert fitted.undetermined == ("plant.mass", "plant.gains[0]", "plant.gains[1]")
    assert "fix 1 of them" in fitted.message
    assert np.isinf(fitted.standard_errors["plant.gains"]).all()
    assert fitted.rmse_by_output == pytest.approx({"x": 0.02, "a": 1e-4}, rel=0.1)
    assert fitted.plant.rate == pytest.approx(0.4, abs=5e-5)
    draws = fitted.draws().columns
    np.testing.assert_allclose(draws["plant.gains[0]"] / draws["plant.mass"], 4, rtol=1e-4)


@pytest.mark.thorough
def test_a_chaotic_pendulum_is_fitted_from_a_wrapped_angle():
    class Pendulum(Spring):
        angles = ("x",)

        def dynamics(self, t, x, u):
            return jnp.array([x[1], self.g * u[0] - self.k * jnp.sin(x[0]) - self.c * x[1]])

    def rate(t, x):
        return [x[1], 10 * np.sin(2.3 * t) - 12 * np.sin(x[0]) - 0.4 * x[1]]

    t = np.arange(3000) * 0.02
    angle = scipy.integrate.solve_ivp(rate, t[[0, -1]], [-1, 0], t_eval=t, rtol=1e-9).y[0]
    assert np.ptp(angle) > 20
    wrapped = np.angle(np.exp(1j * noisy(angle, 0.01)))
    log = ac.Log(t, 5 * np.sin(2.3 * t), wrapped, interpolation="linear")
    fitted = ac.fit(Pendulum(k=5, c=0.1), log, "plant")
    np.testing.assert_allclose(found(fitted), [12, 0.4, 2], rtol=2e-3)
    assert fitted.rmse == pytest.approx(0.01, rel=0.1)


class Tank(ac.Plant):
    drain: float = 0.2
    state_names, input_names = ("level",), ("flow",)

    def dynamics(self, t, x, u):
        return u - self.drain * jnp.sqrt(jnp.maximum(x, 0))


def test_a_tank_may_start_empty_and_run_dry():
    t = np.arange(60.0)

    def level(flow, start, times):
        def rate(_, x):
            return flow - 0.5 * np.sqrt(np.maximum(x, 0))

        span = times[[0, -1]]
        return scipy.integrate.solve_ivp(rate, span, start, t_eval=times, rtol=1e-9, atol=1e-12).y[
            0
        ]

    filling = level(1, [0], t[:31])
    log = ac.Log(t, t < 30, noisy(np.append(filling, level(0, filling[-1:], t[30:])[1:]), 0.01), 0)
    assert ac.fit(Tank(), log, "plant").plant.drain == pytest.approx(0.5, rel=2e-3)


@pytest.mark.thorough
def test_a_stiff_plant_goes_to_the_implicit_method():
    truth = np.array([4e5, 2e5, 4e5])
    fitted = ac.fit(Spring(2e5, 2e5, 1e5), made(numbers=truth), ["plant.k", "plant.g"])
    np.testing.assert_allclose([fitted.plant.k, fitted.plant.g], 4e5, rtol=0.03)


@pytest.mark.thorough
def test_xla_gives_the_same_fit(fitted):
    other = ac.fit(Spring(), made(), "plant", engine="xla")
    for table in ("parameters", "standard_errors"):
        np.testing.assert_allclose(found(other, table), found(fitted, table), rtol=1e-4)


def test_draws_have_the_fits_spread(fitted):
    draws, dataset = fitted.draws(4000), fitted.to_dataset()
    rows = draws.rows(0, len(draws))
    assert draws.names == tuple(PATHS)
    np.testing.assert_allclose(rows.std(0), found(fitted, "standard_errors"), rtol=0.05)
    np.testing.assert_allclose(np.corrcoef(rows.T), dataset["correlation"], atol=0.05)


def test_a_fit_is_saved_summarised_and_drawn(fitted, tmp_path):
    again = ac.load(ac.save(fitted, tmp_path / "fit.nc"))
    assert ac.summary(again)["value"].tolist() == found(fitted).tolist()
    assert again["validation_rmse"].item() == pytest.approx(0.02, rel=0.15)
    assert ac.summary(fitted.validation)["rmse"].item() == fitted.validation.rmse
    assert ac.save_csv(again, tmp_path / "fit.csv").read_text().count("\n") == 201
    curve = ac.plots.plot(again).axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(curve, response(TRUTH, TIMES, steps(200))[0][:, 0], atol=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wrt": "k"}, "Choices: plant.k"),
        ({"wrt": "plant.kk"}, "Did you mean 'plant.k'"),
        ({"log": "run.csv"}, "load_log"),
        ({"log": ac.Log([0, 1], [0, 1], [0, 1])}, "2 measurement"),
        ({"log": ac.Log([0, 1], None, [0, 1])}, "inputs has 0 column"),
        ({"log": ac.Log([0, 1], {"v": 1}, [0, 1])}, "Unknown input 'v'"),
        ({"log": ac.Log([0, 1], 1, {"X": [0, 1]})}, "Did you mean 'x'"),
        ({"log": ac.Log([0, 1], 1, [0, 1], [0])}, "start has shape"),
        ({"bounds": {"k": (0, 1)}}, "Unknown fitted name"),
        ({"bounds": {"plant.k": (1, 0)}}, "leaves no value"),
        ({"guesses": 0}, "guesses is 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ac.InputError, match=message):
        ac.fit(Spring(), **{"log": made(), "wrt": "plant"} | arguments)


def test_a_plant_that_cannot_run_says_where():
    with pytest.raises(ac.InputError, match=r"cannot be run.*at t = 0"):
        ac.fit(Spring(k=-1e20), made(start=(1, 0)), "plant", guesses=1)
