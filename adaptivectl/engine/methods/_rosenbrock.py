"""The linearly implicit step that stiff lanes take.

The method is Rodas5P (G. Steinebach, BIT Numerical Mathematics 63, 2023), with its published
coefficients: order 5, stiffly accurate, with an interpolant of order 4.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...compiler import sparse
from .._system import frozen
from ._methods import Attempt, Field, combine

# fmt: off
_GAMMA = 0.21193756319429014
_NODES = (0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664, 1, 1, 1)
_DRIFTS = (-0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069,
           0, 0, 0)
_SIXTH = (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
          0.030198172008377946)
_STAGES = (
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _SIXTH, (*_SIXTH, 1), (*_SIXTH, 1, 1),
)
_COUPLINGS = (
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471),
    (30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662),
    (37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627),
)
_INTERPOLANT = (
    (25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
     0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493),
    (-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
     20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372),
    (11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
     -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722),
)
# fmt: on

_WIPED_SHARE = 0.02


class Rosenbrock(eqx.Module):
    """Rodas5P, with the exact Jacobian from autodiff at every step."""

    @property
    def error_order(self) -> int:
        return 5

    def attempt(self, field: Field, t: Array, step: Array, y: Array, rate: Array) -> Attempt:
        drift, jacobian = slopes_in(field, t, y)
        per_step = 1 / step
        inverse = _inverse(sparse(jnp.eye(y.size, dtype=y.dtype)) * (per_step / _GAMMA) - jacobian)
        increments = [inverse @ (rate + step * _GAMMA * drift)]
        for node, share, weights, couplings in zip(
            _NODES, _DRIFTS, _STAGES, _COUPLINGS, strict=True
        ):
            stage = combine(weights, increments, y)
            forcing = field(t + node * step, stage) + step * share * drift
            increments.append(inverse @ (forcing + per_step * combine(couplings, increments)))
        y1 = stage + increments[-1]

        first, second, third = (combine(row, increments) for row in _INTERPOLANT)

        def dense(f: Any) -> Array:
            return y + f * (y1 - y + (1 - f) * (first + f * (second + f * third)))

        def response(change: Array) -> Array:
            return frozen(inverse) @ change * (1 / _GAMMA)

        # A long step wipes out a fast mode, even a growing one, and the usual estimate does not
        # notice. The mode shows as the gap between the interpolant's first slope and the true one.
        slopes = y1 - y + first, y1 - y - (first + second + third)
        wiped = _WIPED_SHARE * per_step * (inverse @ (slopes[0] - step * rate))
        error = jnp.where(abs(wiped) > abs(increments[-1]), wiped, increments[-1])
        return Attempt(y1, error, field(t + step, y1), dense, slopes, response, None)


def slopes_in(field: Field, t: Array, y: Array) -> tuple[Array, Array]:
    """The derivatives of the field in time and in the state, with zero in place of NaN."""

    def along(seed: Array) -> Array:
        return jax.jvp(field, (t, y), (seed[0], seed[1:]))[1]

    slopes = jax.vmap(along, out_axes=1)(sparse(jnp.eye(1 + y.size, dtype=y.dtype)))
    slopes = sparse(jnp.where(jnp.isnan(slopes), 0, slopes))
    return slopes[:, 0], slopes[:, 1:]


def _inverse(matrix: Array) -> Array:
    """Gauss-Jordan elimination without pivoting, which keeps zeros and needs no branch.

    A poor pivot only gets the step rejected, and a shorter step makes the diagonal dominant.
    """

    def eliminate(matrix: Array, k: Array) -> tuple[Array, None]:
        here = jnp.arange(len(matrix)) == k
        row = jnp.where(here, 1, matrix[k]) * (1 / matrix[k, k])
        others = jnp.where(here, 0, matrix) - jnp.outer(matrix[:, k], row)
        return jnp.where(here[:, None], row, others), None

    return jax.lax.scan(eliminate, matrix, jnp.arange(len(matrix)))[0]
