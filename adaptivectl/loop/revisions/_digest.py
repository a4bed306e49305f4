"""A digest of what a function computes, with its constants, that is the same in every process.

It reads the traced program, so names, comments and the route to a number make no difference.
"""

import contextlib
import functools
import hashlib
import itertools
import re
import warnings
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# Nobody edits these under a running process.
_LIBRARIES = tuple(
    f"{Path(file).parent.as_posix()}/"
    for file in (jax.__file__, eqx.__file__, Path(__file__).parents[1])
)
_PLAIN = (bool, int, float, str, type(None))
_PROGRAMS = (core.Jaxpr, core.ClosedJaxpr)
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_ADDRESS = re.compile(r"0x[0-9a-f]+")

_library_programs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def digest(items: Iterable[Any]) -> str:
    """Of arrays, and of anything whose `repr` is its whole value."""
    total, plain = hashlib.sha256(), []
    for item in items:
        if isinstance(item, jax.Array) and jnp.issubdtype(item.dtype, jax.dtypes.prng_key):
            item = jax.random.key_data(item)
        if eqx.is_array(item):
            array = np.asarray(item)
            total.update(array.ravel().view(np.uint8))
            item = array.dtype.str, array.shape
        plain.append(item)
    total.update(repr(plain).encode())
    return total.hexdigest()


class Traced:
    """One new trace of `function(*arguments)`, whose arrays count only by their shapes.

    **Attributes:** `digest`; `inner`, the variables of users' functions within it, such as a
    branch of `lax.cond` or a function under `jax.jit`. Two traces share those that JAX reused.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        leaves, tree = jax.tree.flatten(arguments)
        shapes = {k: shape_of(leaf) for k, leaf in enumerate(leaves) if is_argument(leaf)}
        layout: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            given = dict(enumerate(leaves)) | dict(zip(shapes, arrays, strict=True))
            results = jax.tree.leaves_with_path(function(*jax.tree.unflatten(tree, given.values())))
            layout.extend((jax.tree_util.keystr(path), _text(v)) for path, v in results)
            return [value for _, value in results if eqx.is_array(value)]

        self.inner: set[Any] = set()
        self._in_rule = False
        self.digest = digest([self._program(jax.make_jaxpr(flat)(*shapes.values())), layout])

    def _program(self, closed: Any) -> str:
        jaxpr = getattr(closed, "jaxpr", closed)
        places = {v: k for k, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        items: list[Any] = [*map(self._constant, getattr(closed, "consts", ()))]

        def read(atoms: Iterable[Any]) -> None:
            for atom in atoms:
                if isinstance(atom, core.Literal):
                    items.append(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
                else:
                    items.append(places[atom])

        for equation in jaxpr.eqns:
            items.append((equation.primitive.name, self._settings(jaxpr, equation)))
            read(equation.invars)
            places.update(zip(equation.outvars, itertools.count(len(places))))
        items.append("results")
        read(jaxpr.outvars)
        return digest(items)

    def _constant(self, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):  # of a caller's `jit`, or of this trace for a rule
            return None if self._in_rule else id(value)
        return value if isinstance(value, jax.Array) else np.asarray(value)

    def _settings(self, jaxpr: Any, equation: Any) -> Any:
        name, settings = equation.primitive.name, equation.params
        if name == "jit":
            return self._setting(settings["jaxpr"])
        found = [(key, self._setting(settings[key])) for key in sorted(settings)]
        if name == "pure_callback":
            found.append(("callback", _callback(equation)))
        # A rule usually calls its own function, so rules within rules would never end.
        if name in _CUSTOM_RULES and not self._in_rule and _is_users(settings["call_jaxpr"]):
            found.append(("rule", self._rule(jaxpr, equation)))
        return found

    def _setting(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(self._setting, value))
        if isinstance(value, _PROGRAMS):
            if value in _library_programs:
                return _library_programs[value]
            if _is_users(value):
                self.inner.update(getattr(value, "jaxpr", value).invars)
                return self._program(value)
            found = self._program(value)
            if not any(_within(value)):
                _library_programs[value] = found
            return found
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, np.ndarray):
            return digest([value])
        is_code = callable(value) or hasattr(value, "call_wrapped")
        return None if is_code else _ADDRESS.sub("", str(value))

    def _rule(self, jaxpr: Any, equation: Any) -> str | None:
        """The digest of a custom derivative, which JAX itself traces only when it is needed."""
        used = list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var)))
        alone = jaxpr.replace(constvars=[], invars=used, outvars=equation.outvars, eqns=[equation])
        fixed = equation.invars[: equation.params["num_consts"]]

        def run(*values: Any) -> Any:
            pairs = zip(used, values, strict=True)
            held = [jax.lax.stop_gradient(value) if v in fixed else value for v, value in pairs]
            return eqx.filter(jax.core.eval_jaxpr(alone, [], *held), eqx.is_inexact_array)

        def pulled_back(*values: Any) -> Any:
            results, pull = eqx.filter_vjp(run, *values)
            return pull(results)

        self._in_rule = True
        try:
            return self._program(jax.make_jaxpr(pulled_back)(*(shape_of(v.aval) for v in used)))
        except Exception:  # a rule that fails matters only to a gradient, which will report it
            return None
        finally:
            self._in_rule = False


def is_argument(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return _shape(array.shape, array.dtype)


@functools.lru_cache(maxsize=1024)
def _shape(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """Engines choose their own precision, so that of an argument does not count."""
    real = jnp.issubdtype(dtype, jnp.floating)
    return jax.ShapeDtypeStruct(shape, np.float64 if real else dtype)


def _text(value: Any) -> Any:
    return value if isinstance(value, _PLAIN) else None


def _is_users(program: Any) -> bool:
    file = getattr(program, "jaxpr", program).debug_info.func_filename
    return bool(file) and not Path(file).as_posix().startswith(_LIBRARIES)


def _within(program: Any) -> Iterable[bool]:
    """For everything in a library's program, whether it may have come from a user."""
    yield bool(getattr(program, "consts", ()))
    for equation in getattr(program, "jaxpr", program).eqns:
        yield equation.primitive.name == "pure_callback"
        for inner in core.jaxprs_in_params(equation.params):
            yield _is_users(inner) or any(_within(inner))


def _callback(equation: Any) -> Any:
    """Python that JAX cannot see into is known by its bytecode, and by one of its answers."""
    callback = equation.params["callback"]
    code = getattr(callback.callback_func, "__code__", None)
    if code and Path(code.co_filename).as_posix().startswith(_LIBRARIES):
        return None
    found = [code and (code.co_code, code.co_names, list(map(_text, code.co_consts)))]
    random = np.random.default_rng(0)
    trial = [random.uniform(0.5, 1, v.aval.shape).astype(v.aval.dtype) for v in equation.invars]
    # The trial may lie outside the function's domain.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        with jax.ensure_compile_time_eval():
            answers = callback(*trial)
        found += [f"{value:.9g}" for answer in answers for value in np.ravel(answer).tolist()]
    return found
