"""`simulate` under JAX's transformations, in any order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag

import adaptivectl as ac

POLES = jnp.array([1.0, 2.0])


def end(pole, **options):
    loop = ac.ClosedLoop(Lag()).with_parameters({"plant.pole": pole})
    return ac.simulate(loop, [1], t1=1, ts=[1.0], **options).x[0, 0]


NESTINGS = {
    "grad of vmap of jit": jax.grad(lambda poles: jax.vmap(jax.jit(end))(poles).sum()),
    "jit of vmap of grad": jax.jit(jax.vmap(jax.grad(end))),
}


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.thorough
def test_reverse_mode_maps(name):
    np.testing.assert_allclose(NESTINGS[name](POLES), -np.exp(-POLES), rtol=1e-6)


@pytest.mark.parametrize(
    "transformation", [jax.jacfwd, jax.hessian, lambda f: jax.grad(jax.grad(f))]
)
def test_other_derivatives_name_their_remedy(transformation):
    with pytest.raises(ac.InputError, match=r"forward_mode=True.*jacfwd\(jax.jacfwd"):
        transformation(end)(1.0)


@pytest.mark.thorough
def test_that_remedy_works():
    curvature = jax.jacfwd(jax.jacfwd(lambda pole: end(pole, forward_mode=True)))
    assert float(curvature(2.0)) == pytest.approx(np.exp(-2), rel=1e-6)
