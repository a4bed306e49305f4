"""Names the remedy when a solve that is set up for one reverse pass is asked for more."""

from typing import Any

import equinox as eqx
import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import PyTree

from ..._errors import InputError

_value, _tangent = core.Primitive("reverse_only"), core.Primitive("reverse_only_tangent")


def reverse_only(tree: PyTree) -> PyTree:
    """`tree`, which can be differentiated once, and in reverse mode alone."""
    return jax.tree.map(
        lambda v: _value.bind(v, spent=False) if eqx.is_inexact_array(v) else v, tree
    )


def _refuse(*_: Any) -> Any:
    raise InputError(
        "jax.jvp, jax.jacfwd and second derivatives need simulate(..., forward_mode=True). With "
        "that, write jax.jacfwd(jax.jacfwd(f)) in place of jax.hessian(f) or jax.grad(jax.grad(f))."
    )


def _linearised(primals: Any, tangents: Any, *, spent: bool) -> Any:
    return _refuse() if spent else (_value.bind(*primals, spent=True), _tangent.bind(*tangents))


_value.def_impl(lambda value, spent: value)
_value.def_abstract_eval(lambda kind, spent: kind)
mlir.register_lowering(_value, lambda _, value, spent: [value])
batching.defvectorized(_value)
ad.primitive_jvps[_value] = _linearised

_tangent.def_impl(_refuse)
_tangent.def_abstract_eval(lambda kind: kind)
mlir.register_lowering(_tangent, _refuse)
batching.primitive_batchers[_tangent] = _refuse
ad.primitive_transposes[_tangent] = lambda cotangent, _: [cotangent]
