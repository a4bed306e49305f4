import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lag
from scipy import stats

import adaptivectl as ac
from adaptivectl.runs._plan import Plan


@pytest.mark.parametrize("sampling", ["random", "sobol"])
@pytest.mark.parametrize(
    "side", [stats.norm(1e6, 1), stats.lognorm(0.5, scale=1e-6), stats.Normal(mu=-1, sigma=2)]
)
def test_a_side_is_drawn_from_its_distribution(side, sampling):
    rows = ac.Box(a=side, b=(2, 3), samples=2000, sampling=sampling).rows(0, 2000)
    assert stats.kstest(rows[:, 0], side.cdf).pvalue > 0.01
    assert stats.kstest(rows[:, 1], stats.uniform(2, 1).cdf).pvalue > 0.01


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 99), st.sampled_from(["random", "sobol"]))
def test_draws_do_not_depend_on_chunks_and_lie_within_the_extremes(seed, cut, sampling):
    box = ac.Box(a=stats.cauchy(), b=stats.randint(0, 9), samples=100, seed=seed, sampling=sampling)
    rows = box.rows(0, 100)
    assert np.array_equal(rows, np.vstack([box.rows(0, cut), box.rows(cut, 100)]))
    assert np.array_equal(box.extremes()[:2], [rows.min(axis=0), rows.max(axis=0)])


def test_a_share_is_a_probability():
    box = ac.Box({"plant.pole": stats.norm(1, 1)}, x=(1, 1), samples=4096, sampling="sobol")
    found = ac.converged_share(ac.ClosedLoop(Lag()), box, t1=10, tolerance=np.exp(-4.5))
    assert found["share_low"] < stats.norm(1, 1).sf(0.5) < found["share_high"]
    assert np.isnan(found["volume"])


def test_a_draw_that_the_loop_does_not_allow_is_refused():
    loop = ac.ClosedLoop(Lag(), hardware=ac.Hardware(lag=1))
    Plan(loop, ac.Box({"hardware.lag": stats.norm(1, 0.1)}), None)
    with pytest.raises(ac.InputError, match=r"hardware\.lag"):
        Plan(loop, ac.Box({"hardware.lag": stats.norm(1, 0.5)}), None)


@pytest.mark.parametrize(
    "side", [stats.gamma, stats.norm(0, -1), stats.norm([0, 1]), stats.multivariate_normal([0, 0])]
)
def test_what_is_no_distribution_of_one_number_is_refused(side):
    with pytest.raises(ac.InputError, match="Box's x is a distribution"):
        ac.Box(x=side)
