"""Whatever the compiler cannot take runs through XLA, with the same answer."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from native import natively

import adaptivectl as ac
from adaptivectl.compiler import Unsupported
from adaptivectl.compiler.graph import _rules


def growth_of(rate):
    """The result of a sweep in which a state grows at `rate(2)` for one unit of time."""

    class Meter(ac.Plant):
        state_names, input_names = ("held", "grown"), ()

        def dynamics(self, t, x, u):
            return jnp.array([0.0, rate(x[0])])

    metrics = {"end": ac.metrics.final("grown")}
    return ac.sweep(ac.ClosedLoop(Meter()), [2, 0], t1=1, metrics=metrics)


@pytest.mark.parametrize(
    "stage",
    ["graph._lowering.apply_rule", "targets.simd._emit.segments", "targets.simd._kernel.Library"],
)
def test_a_failure_at_any_stage_of_compiling_falls_back(stage, monkeypatch):
    def broken(*args):
        raise RuntimeError("out of order")

    monkeypatch.setattr(f"adaptivectl.compiler.{stage}", broken)
    with pytest.raises(Unsupported, match="out of order"):
        natively(jnp.sqrt, np.ones((1, 1)))


@pytest.mark.slow
def test_a_sweep_goes_on_through_xla_and_says_why(monkeypatch):
    monkeypatch.setitem(_rules.RULES, "cbrt", lambda graph, x: x.no_such_thing)
    result = growth_of(lambda x: jnp.cbrt(4 * x))
    assert result.attrs["path"] == "xla"
    assert "no_such_thing" in result.attrs["path_reason"]
    assert result["end"].item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x: x.at[0].apply(jnp.sin), "apply"),
        (lambda x: jnp.dot(x, x, precision="BF16_BF16_F32"), "algorithm"),
        (lambda x: x.astype(jnp.float16).astype(float), "float16"),
    ],
)
def test_a_parameter_that_changes_the_result_is_never_ignored(function, obstacle):
    with pytest.raises(Unsupported, match=obstacle):
        natively(function, np.ones((1, 2)))


def test_a_parameter_that_a_later_jax_adds_is_refused_once_it_is_set():
    later = Primitive("neg")
    later.def_abstract_eval(lambda x, twice: x)
    assert natively(functools.partial(later.bind, twice=None), np.ones((1, 1))) == -1
    with pytest.raises(Unsupported, match="'neg' with twice=True"):
        natively(functools.partial(later.bind, twice=True), np.ones((1, 1)))


def test_an_error_in_the_model_is_not_blamed_on_the_compiler():
    with pytest.raises(ZeroDivisionError):
        natively(lambda x: x * (1 / 0), np.ones((1, 1)))
