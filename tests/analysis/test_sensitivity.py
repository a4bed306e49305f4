import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lag
from scipy import stats

import adaptivectl as ac
from adaptivectl.analysis.requirements._sobol import Crossed, indices

FIRST, TOTAL = [0.3139, 0.4424, 0], [0.5576, 0.4424, 0.2437]
END = {"end": ac.metrics.final("x")}


def ishigami(a, b, c, xp=np):
    return xp.sin(a) + 7 * xp.sin(b) ** 2 + 0.1 * c**4 * xp.sin(a)


class Ishigami(ac.Plant):
    a: float = 0.0
    b: float = 0.0
    c: float = 0.0
    state_names, input_names = ("x",), ()

    def dynamics(self, t, x, u):
        return jnp.array([ishigami(self.a, self.b, self.c, jnp)])


def cube(**options):
    return ac.Box({f"plant.{name}": (-np.pi, np.pi) for name in "abc"}, **options)


def crossed_values(**options):
    crossed = Crossed(cube(**options))
    return ishigami(*crossed.rows(0, len(crossed)).T).reshape(crossed.samples, -1)


def test_ishigami_has_its_published_indices(tmp_path):
    found = ac.sensitivity(ac.ClosedLoop(Ishigami()), cube(samples=2**15), t1=1, metrics=END)
    for name, exact in (("first_order", FIRST), ("total", TOTAL)):
        assert found[name].values[0] == pytest.approx(exact, abs=0.01)
        assert (found[f"{name}_high"] - found[f"{name}_low"]).max() < 0.03
    loaded = ac.load(ac.save(found, tmp_path / "ranked.nc"))
    assert ac.summary(loaded).loc["end"].index.tolist() == ["plant.a", "plant.b", "plant.c"]
    assert len(ac.plots.plot(loaded).axes) == 1


def test_the_intervals_cover_the_truth_as_often_as_they_say():
    found = np.array([indices(crossed_values(samples=512, seed=k), 0.95) for k in range(40)])
    covered = (found[:, :, 1] <= [FIRST, TOTAL]) & (found[:, :, 2] >= [FIRST, TOTAL])
    assert 0.91 < covered.mean() < 0.99


@settings(max_examples=10)
@given(st.integers(-200, 200), st.floats(-1e6, 1e6))
def test_the_estimates_are_scipys_in_any_units(exponent, offset):
    values = crossed_values(samples=256)
    given = {"f_A": values[:, 0], "f_B": values[:, 1], "f_AB": values[:, 2:].T[:, None]}
    theirs = stats.sobol_indices(func=given, n=256)
    ours = indices(10.0**exponent * (values + offset), 0.95)
    assert ours.first_order[0] == pytest.approx(np.maximum(theirs.first_order, 0), abs=1e-8)
    assert ours.total[0] == pytest.approx(theirs.total_order, abs=1e-8)


def test_distributions_are_factors_and_fixed_sides_are_not():
    """x(1) = x(0) + sin(a) + a constant, and sin(a) has a variance of one half."""
    box = ac.Box({"plant.a": (-np.pi, np.pi), "plant.c": (0, 0)}, x=stats.norm(), samples=4090)
    over = {"plant.b": [0, 1]}
    found = ac.sensitivity(ac.ClosedLoop(Ishigami()), box, t1=1, metrics=END, over=over)
    assert found["factor"].values.tolist() == ["x", "plant.a"]
    assert np.allclose(found["total"], [2 / 3, 1 / 3], atol=0.02)
    assert np.allclose(found["mean"][:, 0], 7 * np.sin([0, 1]) ** 2, atol=0.01)


def test_runs_with_no_value_rank_last():
    box = ac.Box({"plant.pole": (-30, 30)}, x=(1, 1.1), samples=256)
    with pytest.warns(UserWarning, match="end has no value"):
        found = ac.sensitivity(ac.ClosedLoop(Lag()), box, t1=1, metrics=END).isel(metric=0)
    assert found["total"].values == pytest.approx([0, 1], abs=0.05)
    assert 0.2 < found["missing_share"] < 0.5


def test_with_no_metric_it_ranks_what_decides_convergence():
    box = ac.Box({"plant.pole": (0, 20)}, x=(1, 2), samples=1024)
    found = ac.sensitivity(ac.ClosedLoop(Lag()), box, t1=1).sel(metric="converged")
    assert found["total"].values == pytest.approx([0, 1], abs=0.05)


@pytest.mark.parametrize("starts", [ac.Points(x=[1, 2]), ac.Ball(x=0, radius=1), ac.Box(x=(1, 1))])
def test_factors_must_vary_and_be_independent(starts):
    with pytest.raises(ac.InputError):
        ac.sensitivity(ac.ClosedLoop(Lag()), starts, t1=1)
