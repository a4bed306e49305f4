import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import Cubic, Lag, autonomous

import adaptivectl as ac

X0 = jnp.array([0.4, -0.2, 0.1])


@pytest.mark.slow
def test_run_matches_the_scipy_reference(chain):
    run = ac.simulate(chain, X0, t1=5, ts=[0, 2, 5], rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(run.x[-1], [-0.013232742, 0.008649222, 0.006382280], atol=1e-7)
    assert (run.u.shape, run.controller_state.shape) == ((3, 1), (3, 4))
    np.testing.assert_allclose(run.signals["s"], run.x @ np.array([1, 2, 2]) + run["u"])
    np.testing.assert_array_equal(run["w[1]"], run.controller_state[:, 1])


@pytest.mark.thorough
def test_jit_and_vmap_agree_with_single_runs(chain):
    def run(loop, x0, eta):
        return ac.simulate(loop.with_parameters({"controller.eta": eta}), x0, t1=5)

    runs = jax.jit(jax.vmap(run, (None, 0, 0)))(
        chain, jnp.stack([X0, 2 * X0]), jnp.array([3.0, 20])
    )
    single = run(chain, 2 * X0, 20)
    np.testing.assert_allclose(runs.x[1], single.x, atol=1e-9)
    effort = ac.metrics.ise("u")
    np.testing.assert_allclose(effort(runs)[1], effort(single), rtol=1e-5)


@pytest.mark.slow
def test_states_can_be_set_by_name(chain):
    run = ac.simulate(chain, {"x2": 0.5, "w4": 0.25}, t1=1)
    np.testing.assert_array_equal(run.x[0], [0, 0.5, 0])
    assert run.u[0, 0] == pytest.approx(np.tanh(0.25))


@pytest.mark.slow
def test_a_run_that_ends_early_is_labelled_and_padded_with_nan():
    run = ac.simulate(ac.ClosedLoop(Cubic()), 2.0, t1=1)
    assert run.outcome == ac.Outcome.DIVERGED
    assert run.end_time == pytest.approx(0.5 * np.log(4 / 3), abs=1e-5)
    np.testing.assert_array_equal(np.isnan(run["x"]), run.t > run.end_time)
    assert np.isnan(ac.metrics.ise("x")(run))


@pytest.mark.slow
def test_chattering_names_its_remedies():
    run = ac.simulate(autonomous(lambda x: -jnp.floor(x) - 0.5), 0.9, t1=10)
    assert "sample time" in repr(run)
    assert "boundary layer" in repr(run)


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.slow
def test_derivative_of_a_settled_run_is_right(forward):
    def cost(pole, x0):
        loop = ac.ClosedLoop(Lag(pole=pole))
        run = ac.simulate(loop, x0, t1=400, ts=[0.5, 400], forward_mode=forward)
        return run.x.sum()

    derivative = jax.jacfwd if forward else jax.grad
    slopes = derivative(cost, (0, 1))(3.0, 1e-12)
    np.testing.assert_allclose(slopes[1], np.exp(-1.5), rtol=1e-4)


@pytest.mark.thorough
def test_gradient_of_a_metric_with_respect_to_a_whole_loop():
    loop = ac.ClosedLoop(Lag(), ac.controllers.StateFeedback([[2]]))
    grads = eqx.filter_grad(lambda loop: ac.metrics.ise("x")(ac.simulate(loop, 1.0, t1=30)))(loop)
    # The cost is 1 / (2 (pole + gain)).
    np.testing.assert_allclose([grads.plant.pole, grads.controller.gain[0, 0]], -1 / 18, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x0": [1, 2]}, r"x0 has shape \(2,\).*\(3,\)"),
        ({"x0": [1, np.inf, 0]}, r"x0\[1\] is inf"),
        ({"x0": {"x4": 1}}, "Unknown state 'x4'"),
        ({"t1": -1}, "t1 is -1"),
        ({"ts": [0, 2]}, "from 0 to t1"),
        ({"ts": [1, 0]}, "increasing"),
    ],
)
def test_bad_input(chain, change, message):
    with pytest.raises(ac.InputError, match=message):
        ac.simulate(chain, **({"x0": X0, "t1": 1} | change))
