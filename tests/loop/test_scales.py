import jax
import numpy as np
import pytest
from models import SecondOrder

import adaptivectl as ac
from adaptivectl.loop import state_scales


class Stage(SecondOrder):
    @property
    def scales(self):
        return {"speed": 1e-6 * self.frequency}


def test_scales_follow_parameters_and_are_zero_where_undeclared():
    np.testing.assert_array_equal(state_scales(SecondOrder()), [0, 0])
    sizes = jax.jit(lambda frequency: state_scales(Stage(frequency)))(3.0)
    np.testing.assert_allclose(sizes, [0, 3e-6])


def test_a_parameter_may_be_called_scales():
    class Weighed(SecondOrder):
        scales: ac.Real = (2, 3)

    plant = Weighed(5)
    assert (plant.frequency, plant.scales.tolist()) == (5, [2, 3])
    np.testing.assert_array_equal(state_scales(plant), [0, 0])


@pytest.mark.parametrize(
    ("scales", "message"),
    [({"sped": 1}, "Did you mean 'speed'"), ({"speed": 0}, "above zero"), ((1, 2), "by state")],
)
def test_bad_scales_are_refused(scales, message):
    with pytest.raises(ac.InputError, match=message):
        type("Declared", (SecondOrder,), {"scales": scales})()
