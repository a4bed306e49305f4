"""The aircraft's loops, against values from an independent coding of the same equations."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.loop import Dynamics
from adaptivectl.studies import morphing_aircraft_loop

pytestmark = pytest.mark.thorough

ERRORS = [f"error[{k}]" for k in range(3)]
METRICS = {
    "final": ac.metrics.final("state"),
    "deflection": ac.metrics.final("input"),
    "iae": ac.metrics.iae(),
    **{f"steady{k}": ac.metrics.peak(error).between(10) for k, error in enumerate(ERRORS)},
    **{
        f"t90{k}": ac.metrics.settling_time(error, final=0, share=0.1)
        for k, error in enumerate(ERRORS)
    },
}
EXTRAS = {
    "RLAC": (
        *("outer_bound", "inner_bound", "outer_learner_critic[0]", "inner_learner_critic[0]"),
        *("outer_learner_actor[0]", "inner_learner_actor[0]"),
    ),
    "AFTC": ("inner_effectiveness",),
}


def measured(law, case, t1):
    metrics = METRICS | {name: ac.metrics.final(name) for name in EXTRAS.get(law, ())}
    loop = morphing_aircraft_loop(law, case=case)
    options = {"rtol": 1e-9, "atol": 1e-11, "engine": "native"}
    return ac.sweep(loop, t1=t1, metrics=metrics, **options).squeeze()


# The law, the case and the time; then the angles, their rates and the deflections.
STATES = """
RLAC 1 0.5 0.20413134 0.01309781 0.02735489 0.17114257 -0.13038038 -0.09082780
    0.00812277 -0.02258257 -0.08775973
RLAC 1 2 0.21860366 -0.00001111 0.14690112 0.04611265 -0.01002710 0.01426681
    0.00025317 0.00031142 -0.08771383
RLAC 1 20 0.14605329 0.00001563 -0.09498314 -0.07244320 0.01082637 -0.02183416
    0.00071744 0.00022499 -0.05150828
RLAC 2 2 0.21860079 -0.00000783 0.14690149 0.04609924 -0.01008765 0.01432932
    0.00025348 0.00029605 -0.08770194
RLAC 3 2 0.21860377 -0.00000959 0.14690097 0.04610086 -0.01007320 0.01424230
    0.00024669 0.00029149 -0.08772712
RLAC 4 0.5 0.14670296 0.00301575 0.01215836 0.24246408 -0.10491335 -0.06235648
    0.01200660 -0.02989521 -0.12475134
RLAC 4 20 0.12130263 0.00046602 -0.09668450 -0.06234072 0.00266783 -0.04411150
    0.00073616 -0.00027212 -0.07759455
FROZEN 1 0.5 0.20458619 0.01356679 0.02782920 0.17065107 -0.13065631 -0.09091528
    0.00814255 -0.02275614 -0.08787011
RLAC-E 4 0.5 0.10281313 -0.05139189 0.10035187 0.28260187 -0.00360664 0.21084162
    0.10522108 -0.00797114 -0.14483325
RLAC-E 4 20 0.14581540 -0.00062767 -0.09457652 -0.06184680 0.00498780 -0.05090545
    0.00099618 0.00087854 -0.09540475
NNAC 4 0.5 0.15985434 -0.01165084 0.04557029 0.26352602 -0.08287703 0.09507535
    0.04945885 -0.04144001 -0.16241475
NNAC 4 20 0.14773844 0.00057614 -0.09305174 -0.06333769 0.00354535 -0.04997262
    0.00078411 -0.00036146 -0.09685587
AFTC 4 0.5 0.18101363 0.00275736 0.03608790 0.17204875 -0.07692989 0.04316777
    0.02340800 -0.02656542 -0.13371612
AFTC 4 20 0.14804752 0.00038341 -0.09597565 -0.06169343 0.00449079 -0.05053100
    0.00064651 -0.00017680 -0.09708467
"""
# The law and the case; then three steady errors, three times to 90%, and the IAE.
PERFORMANCE = """
RLAC 1 4.65e-5 3.19e-5 7.71e-5 0.50 0.56 0.59 0.063521
RLAC 2 4.57e-5 2.96e-5 7.77e-5 0.50 0.56 0.59 0.063491
RLAC 3 4.29e-5 2.87e-5 7.56e-5 0.50 0.56 0.59 0.063468
RLAC 4 5.93e-2 1.22e-3 6.26e-3 nan 0.44 0.73 0.940343
FROZEN 1 5.83e-5 4.43e-5 8.84e-5 0.50 0.57 0.58 0.064165
FROZEN 2 5.77e-5 4.21e-5 8.89e-5 0.50 0.57 0.58 0.064139
FROZEN 3 5.45e-5 4.71e-5 8.66e-5 0.50 0.57 0.58 0.064123
FROZEN 4 5.90e-2 1.47e-3 5.85e-3 nan 0.44 0.72 0.929555
RLAC-E 1 6.56e-4 4.12e-4 2.90e-4 0.83 0.84 1.07 0.093116
RLAC-E 2 6.55e-4 4.12e-4 2.90e-4 0.83 0.84 1.07 0.093056
RLAC-E 3 6.54e-4 4.12e-4 2.90e-4 0.83 0.84 1.07 0.092950
RLAC-E 4 8.00e-4 8.16e-4 1.28e-3 0.71 0.91 1.14 0.108421
NNAC 1 1.12e-3 5.20e-4 4.12e-4 0.37 0.64 0.58 0.087148
NNAC 2 1.12e-3 5.12e-4 4.12e-4 0.37 0.64 0.58 0.087148
NNAC 3 1.11e-3 5.14e-4 4.13e-4 0.37 0.64 0.57 0.087052
NNAC 4 1.69e-3 2.58e-3 2.73e-3 0.58 0.62 0.70 0.104941
AFTC 1 4.49e-5 1.69e-5 8.24e-5 0.44 0.42 0.41 0.052746
AFTC 2 4.68e-5 2.20e-5 8.27e-5 0.44 0.42 0.41 0.052766
AFTC 3 4.38e-5 2.00e-5 8.16e-5 0.44 0.42 0.41 0.052676
AFTC 4 2.00e-3 8.35e-4 2.57e-3 0.30 0.42 0.49 0.087466
"""


def rows(table, width):
    cells = np.reshape(table.split(), (-1, width)).tolist()
    return [
        pytest.param(law, int(case), np.array(rest, float), id=f"{law}-{case}")
        for law, case, *rest in cells
    ]


@pytest.mark.parametrize(("law", "case", "expected"), rows(STATES, 12))
def test_states(law, case, expected):
    found = measured(law, case, t1=expected[0])
    np.testing.assert_allclose(found["final"], expected[1:7], rtol=0, atol=1e-7)
    np.testing.assert_allclose(found["deflection"], expected[7:], rtol=0, atol=1e-7)


@pytest.mark.parametrize(("law", "case", "expected"), rows(PERFORMANCE, 9))
def test_performance(law, case, expected):
    """The reference has three figures, and was taken on a grid of 0.01 s."""
    found = measured(law, case, t1=20)
    steady, t90 = (np.array([found[f"{name}{k}"] for k in range(3)]) for name in ("steady", "t90"))
    np.testing.assert_allclose(steady, expected[:3], rtol=5e-3)
    np.testing.assert_allclose(np.ceil(100 * t90) / 100, expected[3:6])
    assert found["iae"] == pytest.approx(expected[6], rel=1e-4)


def test_what_the_estimators_hold():
    found = measured("RLAC", 1, t1=0.5)
    expected = [4.527708e-3, 6.549443e-4, -2.548248e-3, -6.973358e-3, *[6.190770e-4] * 3]
    expected += [3.029571e-3, 1.985172e-3, 2.594740e-3]
    values = np.hstack([found[name] for name in EXTRAS["RLAC"]])
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    lost = measured("AFTC", 4, t1=20)["inner_effectiveness"]
    np.testing.assert_allclose(lost, [-0.01803178, -0.01255871, -0.33169314], rtol=0, atol=1e-7)


def test_the_first_instant():
    @eqx.filter_jit
    def first(loop):
        dynamics, t = Dynamics(loop, loop.plant.default_start()), jnp.zeros(())
        state, _ = dynamics.initial()
        rate, own = dynamics.field(t, state, None), state.controller
        return loop.plant.inertia(t), own["x1d"], own["x2d"], rate.x, rate.controller["control"]

    expected = [
        [32.572135, 163.209676, 150.637541],
        [-0.68669455, -0.35643724, 0.44370371],
        [1.55328820, -4.70756669, -5.97056913],
        [0.09463360, 0.12800806, 0.06000753, -1.54817619, -1.68506828, -7.63138252],
        [-0.74457797, 0.67583435, -0.23293006],
    ]
    found = np.hstack(first(morphing_aircraft_loop()))
    np.testing.assert_allclose(found, np.hstack(expected), rtol=2e-8, atol=1e-8)


def test_the_native_map_agrees_with_diffrax():
    loop = morphing_aircraft_loop("FROZEN", hardware=ac.Hardware(saturation=0.2))
    starts = ac.Grid(alpha=[0.1, 0.4, 1.2], pitch_rate=[0, 3, 12])
    native, reference = (
        ac.region_of_attraction(loop, starts, t1=5, tolerance=1e-3, escape=1e4, engine=engine)
        for engine in ("native", "diffrax")
    )
    np.testing.assert_array_equal(native["outcome"], reference["outcome"])
    np.testing.assert_allclose(native["settling_time"], reference["settling_time"], atol=1e-3)
    assert {ac.Outcome.CONVERGED, ac.Outcome.DIVERGED} <= set(native["outcome"].values.flat)


def test_gradients():
    loop, cost = morphing_aircraft_loop(), ac.metrics.ise()
    options = {"t1": 2, "rtol": 1e-10, "atol": 1e-13}
    paths = ["controller.gains[0]", "controller.power"]
    value, slopes = ac.gradient(loop, cost=cost, wrt=paths, **options)
    assert value == pytest.approx(9.109871e-3, rel=1e-4)  # a trapezoidal sum
    assert [slopes[p] for p in paths] == pytest.approx([-9.877894e-4, 1.533276e-2], rel=1e-6)


def test_unknown_names_get_the_nearest():
    with pytest.raises(ac.InputError, match="Did you mean 'RLAC'"):
        morphing_aircraft_loop("rlac")
    with pytest.raises(ac.InputError, match="Choices: 1, 2, 3, 4"):
        morphing_aircraft_loop(case=5)
