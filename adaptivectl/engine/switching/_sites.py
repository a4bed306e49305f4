"""Finds where a model switches on its state, and runs it with each switch held on a given side."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from .._system import is_traced
from ..events._program import Operation, Program, has_own_derivative

# Each surface costs one more run of the model, and a row of a linear system.
MOST_SURFACES = 16

_ORDERINGS, _EQUALITIES = {"lt", "le", "gt", "ge"}, {"eq", "ne"}
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "copy", "copy_p"}
_STEPWISE = {"floor", "ceil", "round", "sign", "stop_gradient"}
_MARK = "adaptivectl_continuous"
# JAX's own functions whose comparisons are no jump in a force.
_LEFT_WHOLE = {_MARK, "_interp", "searchsorted", "remainder", "floor_divide", "hypot", "solve"}
_LEFT_WHOLE |= {"leaky_relu", "elu", "celu", "selu", "hard_tanh", "sinc", "inv", "det", "_power"}


def continuous[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function of arrays that has no jump, so that its comparisons need no modes."""

    def named(*args: Any, **options: Any) -> Any:
        return function(*args, **options)

    named.__name__ = _MARK
    return jax.jit(named)


def _stays_whole(equation: Any) -> bool:
    named = equation.primitive.name == "jit" and equation.params["name"] in _LEFT_WHOLE
    return named or has_own_derivative(equation)


class _Level(NamedTuple):
    """The value `plus` less the value `minus`, if any. A `round` one is zero only as a whole."""

    plus: int
    minus: int | None
    shape: tuple[int, ...]
    round: bool = False


class _Site(NamedTuple):
    """An operation that reads a level, times `sense`."""

    level: _Level
    sense: int


class Sites:
    """The switches of `model(t, y)`, which gives a list of arrays with the rate of `y` first.

    **Attributes:** `count`, how many surfaces there are; `together`, which pairs are elements of
    one vector that is divided by its norm; `is_round`, which are in such a vector; `holds`, which
    the model also tests for equality, as static friction does; `varies`, for each result, whether
    it depends on the sides.
    """

    def __init__(
        self, model: Callable[[Array, Array], Sequence[Array]], t: Array, y: Array
    ) -> None:
        self._program = program = Program(model, t, y, differentiable=True, whole=_stays_whole)
        self._first = _first_copies(program)
        self._maker: dict[int, Operation] = {}
        self._moving = {1}
        for operation in program.operations:
            self._maker |= dict.fromkeys(operation.outputs, operation)
            if self._moving.intersection(operation.inputs) and operation.name not in _STEPWISE:
                self._moving.update(filter(program.is_real, operation.outputs))
        self._sites: dict[tuple[int, ...], _Site] = {}
        self._places: dict[_Level, slice] = {}
        self.count, driving = 0, program.leading_to(program.results[:1])
        for names in ({"sign", "div"}, _ORDERINGS):
            self._add({op.outputs: self._site(op) for op in driving if op.name in names})

        self.holds, self.together = np.zeros(self.count, bool), np.eye(self.count, dtype=bool)
        for operation in program.operations:  # these follow a surface, but make none
            if operation.name in {"sign", "abs", *_ORDERINGS, *_EQUALITIES}:
                site = self._site(operation)
                if site and site.level in self._places:
                    self._sites[operation.outputs] = site
                    self.holds[self._places[site.level]] |= operation.name in _EQUALITIES
        for level, place in self._places.items():
            self.together[place, place] |= level.round
        self.is_round = self.together.sum(1) > 1
        self._switched: set[int] = set()
        for operation in program.operations:
            is_switch = operation.outputs in self._sites and operation.name != "abs"
            if is_switch or self._switched.intersection(operation.inputs):
                self._switched.update(operation.outputs)
        self.varies = [number in self._switched for number in program.results]

    def _add(self, found: dict[tuple[int, ...], _Site | None]) -> None:
        """Too many are left as they are written, and can be crossed but not slid along."""
        sites = {key: site for key, site in found.items() if site}
        new = dict.fromkeys(s.level for s in sites.values() if s.level not in self._places)
        if self.count + sum(math.prod(level.shape) for level in new) <= MOST_SURFACES:
            self._sites |= sites
            for level in new:
                self._places[level] = slice(self.count, self.count + math.prod(level.shape))
                self.count = self._places[level].stop

    def _made_by(self, number: int, *names: str) -> tuple[int, ...]:
        """The operands of the operation that makes this value, if it has one of these names."""
        maker = self._maker.get(number)
        return tuple(self._first[n] for n in maker.inputs) if maker and maker.name in names else ()

    def _bare(self, number: int) -> int:
        while inner := self._made_by(number, *_RESHAPES):
            number = inner[0]
        return self._first[number]

    def _is_zero(self, number: int) -> bool:
        value = self._program.constants.get(self._bare(number))
        return value is not None and not is_traced(value) and not np.any(value)

    def _site(self, operation: Operation) -> _Site | None:
        operands = [self._first[number] for number in operation.inputs]
        shape = self._program.types[operation.outputs[0]].shape
        if not self._moving.intersection(operation.inputs) or not math.prod(shape):
            return None
        if operation.name == "div":
            return self._ratio(*operands)
        if len(operands) == 1 or self._is_zero(operands[1]):
            return self._difference(operands[0], None, shape)
        if self._is_zero(operands[0]):
            return self._difference(operands[1], None, shape, -1)
        return self._difference(operands[0], operands[1], shape)

    def _difference(self, plus: int, minus: int | None, shape: Any, sense: int = 1) -> _Site:
        """One form for each way of writing a surface, so that all its uses share a mode."""
        if minus is None and (negated := self._made_by(plus, "neg")):
            return self._difference(negated[0], None, shape, -sense)
        if minus is None and (terms := self._made_by(plus, "sub")):
            plus, minus = terms
        if minus is not None and (minus in self._moving, -minus) > (plus in self._moving, -plus):
            plus, minus, sense = minus, plus, -sense
        return _Site(_Level(plus, minus, shape), sense)

    def _ratio(self, top: int, bottom: int) -> _Site | None:
        """The surface of v / abs(v) or of s / norm(s), with any factors in the numerator."""
        vector = self._measured(bottom)
        if vector is None or vector not in self._moving or not self._is_linear(top, vector):
            return None
        shape = self._program.types[vector].shape
        if math.prod(shape) == 1 or self._made_by(self._bare(bottom), "abs"):
            return self._difference(vector, None, shape)
        return _Site(_Level(vector, None, shape, round=True), 1)

    def _measured(self, size: int) -> int | None:
        """The value of which `size` is the absolute value or the norm."""
        size = self._bare(size)
        if inner := self._made_by(size, "abs"):
            return inner[0]
        if not (inner := self._made_by(size, "sqrt")) or self._program.types[size].size > 1:
            return None
        square = (self._made_by(self._bare(inner[0]), "reduce_sum") or inner)[0]
        factors = self._made_by(square, "mul", "dot_general", "square", "integer_pow")
        is_square = factors and self._maker[square].params.get("y", 2) == 2
        return factors[0] if is_square and len(set(factors)) == 1 else None

    def _linear_path(self, number: int, vector: int) -> list[tuple[Operation, int]] | None:
        """The operations that scale `vector` to give this value, each with its operand's place."""
        if number == vector:
            return []
        operands = self._made_by(number, "mul", "dot_general", "div", "neg", *_RESHAPES)
        for place, operand in enumerate(operands[:1] if self._made_by(number, "div") else operands):
            if (path := self._linear_path(operand, vector)) is not None:
                return [*path, (self._maker[number], place)]
        return None

    def _is_linear(self, number: int, vector: int) -> bool:
        return self._linear_path(number, vector) is not None

    def run(
        self,
        t: Array,
        y: Array,
        sides: Array,
        on: Array,
        *,
        base: Array | None = None,
        blunt: Array | None = None,
    ) -> tuple[list[Array], Array]:
        """The model's results and its levels, with each switch on the side given.

        A surface that the state is `on` equals zero. A level that a switch feeds takes its own
        side if its sign is not that of its `base`. With `blunt`, the results hold a little past a
        surface: a side with no value there takes that of the model as written, and a level's
        absolute value is zero. It rises from there as a square, until the level is about `blunt`.
        """
        program, written = self._program, blunt is not None
        known = program.constants | {0: t, 1: y}
        levels: dict[_Level, Array] = {}
        plain = dict(known)
        for operation in program.operations:
            given = [known[number] for number in operation.inputs]
            if site := self._sites.get(operation.outputs):
                level = self._level(site.level, known)
                levels.setdefault(site.level, level)
                place, shape = self._places[site.level], site.level.shape
                side, held = sides[place].reshape(shape), on[place].reshape(shape)
                if base is not None and self._switched.intersection(site.level[:2]):
                    flipped = ~held & (level * base[place].reshape(shape) < 0)
                    side = jnp.where(flipped, jnp.sign(level), side)
                results = self._held(operation, site, known, site.sense * side, held)
                if blunt is not None and operation.name == "abs":
                    results = [_blunted(results[0], blunt[place].reshape(shape))]
            else:
                results = _finite_slope(operation, given)
            if written:
                own = results
                if self._switched.intersection(operation.outputs):
                    own = operation.run(*(plain[number] for number in operation.inputs))
                    if operation.name == "select_n" and program.is_real(operation.outputs[0]):
                        fallback = jax.lax.stop_gradient(own[0])
                        results = [jnp.where(jnp.isnan(results[0]), fallback, results[0])]
                plain.update(zip(operation.outputs, own, strict=True))
            known.update(zip(operation.outputs, results, strict=True))
        found = [levels[level].ravel() for level in self._places]
        return [known[n] for n in program.results], jnp.concatenate([*found, y[:0]])

    def _level(self, level: _Level, known: dict[int, Any]) -> Array:
        value = known[level.plus] if level.minus is None else known[level.plus] - known[level.minus]
        return jnp.broadcast_to(value, level.shape)

    def _held(
        self,
        operation: Operation,
        site: _Site,
        known: dict[int, Any],
        side: Array,
        on: Array,
    ) -> Sequence[Array]:
        given = [known[number] for number in operation.inputs]
        if operation.name == "sign":
            return [side.astype(given[0].dtype)]
        if operation.name == "abs":  # zero on the surface, or the root of its noise would push
            return [jnp.where(on, 0, side * given[0])]
        if operation.name in _EQUALITIES:
            return [on if operation.name == "eq" else ~on]
        if operation.name in _ORDERINGS:
            return [getattr(jax.lax, operation.name)(side, jnp.zeros_like(side))]
        top, vector = self._first[operation.inputs[0]], self._measured(operation.inputs[1])
        assert vector is not None
        if site.level.round:
            away = jnp.where(on, 1, known[vector])
            side = jnp.where(on, side, away / jnp.sqrt(jnp.sum(away**2)))
        for step, place in self._linear_path(top, vector) or ():
            (side,) = step.run(
                *(side if k == place else known[n] for k, n in enumerate(step.inputs))
            )
        return [jnp.broadcast_to(side, self._program.types[operation.outputs[0]].shape)]


def _blunted(size: Array, within: Array) -> Array:
    return jnp.where(size > 0, size * (size / jnp.where(size > 0, size + within, 1)), 0)


def _finite_slope(operation: Operation, given: list[Any]) -> Sequence[Any]:
    """A run now lands exactly on the zero of a root, where its slope would make NaN of all else."""
    if operation.name not in ("sqrt", "pow"):
        return operation.run(*given)

    @jax.custom_jvp
    def root(*operands: Any) -> Any:
        return operation.run(*operands)[0]

    @root.defjvp
    def _(operands: Any, changes: Any) -> Any:
        value = root(*operands)
        steep = jnp.isnan(value) | ((operands[0] == 0) & (operands[-1] < 1))
        safe = (jnp.where(steep, 1, operands[0]), *operands[1:])
        changes = (jnp.where(steep, 0, changes[0]), *changes[1:])
        return value, jax.jvp(lambda *at: operation.run(*at)[0], safe, changes)[1]

    shape = jnp.broadcast_shapes(*map(jnp.shape, given))
    return [root(jnp.broadcast_to(given[0], shape), *given[1:])]


def _first_copies(program: Program) -> dict[int, int]:
    """For each value, the first that is worked out in the same way."""
    first = {number: number for number in range(len(program.types))}
    seen: dict[Any, Any] = {}
    for number, value in program.constants.items():
        is_literal = not is_traced(value) and np.size(value) == 1
        key: Any = (np.shape(value), np.asarray(value).item()) if is_literal else id(value)
        first[number] = seen.setdefault((program.types[number].dtype, key), number)
    for operation in program.operations:
        has_body = any(True for _ in core.jaxprs_in_params(operation.params))
        if has_body or (operation.name == "slice" and not operation.params):
            continue
        key = (operation.name, repr(operation.params), *(first[n] for n in operation.inputs))
        first.update(zip(operation.outputs, seen.setdefault(key, operation.outputs), strict=True))
    return first
