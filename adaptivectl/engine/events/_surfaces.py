"""Reads from a field the quantities that say where it switches, or changes sharply in time."""

import enum
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jaxtyping import Array

from .._system import is_traced
from ._program import Operation, Program


class Kind(enum.Enum):
    """What a field does with a quantity."""

    JUMP = "may jump where it is zero"
    KINK = "has a corner where it is zero"
    STAIRS = "may jump where it is whole"
    INDEX = "looks up by it"
    EXPONENT = "takes its exponential"
    PHASE = "takes its sine"
    ARC = "takes its arctangent"
    DIVISOR = "is singular where it is zero"
    CORNERED = "divides by it, and it has a corner"
    GUARDED = "has an event where it falls to zero"


SWITCHES = (Kind.JUMP, Kind.KINK, Kind.STAIRS, Kind.INDEX, Kind.GUARDED)


_GUARDED = "adaptivectl_guarded"


def guarded(levels: Array) -> Array:
    """Mark levels whose zeros are found as events. No step may then hide a dip in one."""
    return checkpoint_name(levels, _GUARDED)


class Source(enum.Flag):
    """What lies behind a value."""

    NONE = 0
    TIME = enum.auto()
    STATE = enum.auto()
    SWITCH = enum.auto()
    STEEP_POWER = enum.auto()
    ROOT = enum.auto()
    CORNER = enum.auto()


_MOVING = Source.TIME | Source.STATE


class _Tap(NamedTuple):
    kind: Kind
    operation: Operation
    read: Callable[..., Any]
    source: Source


_COMPARISONS = {"lt", "le", "gt", "ge", "lt_to", "le_to"}
_PIECEWISE_CONSTANT = {"floor", "ceil", "round", "sign"}
_UNREAD_SWITCHES = {"argmax", "argmin", "bitcast_convert_type", "sort", "top_k"}
# With each, the factor that makes it change as fast as `exp` does.
_EXPONENTIALS = {"exp": 1, "exp2": 1, "expm1": 1, "logistic": 1, "sinh": 1, "cosh": 1, "tanh": 2}
_EXPONENTIALS |= {"erf": 4, "erfc": 4}
_STEEPEST_PLAIN_POWER = 8


def _same(value: Any) -> Any:
    return value


_READINGS: dict[str, list[tuple[Kind, Callable[..., Any]]]] = {
    **{name: [(Kind.JUMP, operator.sub)] for name in _COMPARISONS},
    **{name: [(Kind.KINK, operator.sub)] for name in ("max", "min")},
    **{name: [(Kind.STAIRS, _same)] for name in ("floor", "ceil")},
    **{name: [(Kind.PHASE, _same)] for name in ("sin", "cos", "tan")},
    **{name: [(Kind.DIVISOR, _same)] for name in ("sqrt", "rsqrt", "cbrt", "log")},
    **{
        name: [(Kind.EXPONENT, functools.partial(operator.mul, factor))]
        for name, factor in _EXPONENTIALS.items()
    },
    "sign": [(Kind.JUMP, _same)],
    "abs": [(Kind.KINK, _same)],
    "clamp": [(Kind.KINK, lambda low, x, _: x - low), (Kind.KINK, lambda _, x, high: x - high)],
    "round": [(Kind.STAIRS, lambda x: x + 0.5)],
    "rem": [(Kind.STAIRS, operator.truediv)],
    "atan": [(Kind.ARC, _same)],
    "atan2": [(Kind.JUMP, lambda y, _: y)],
}


def _logarithm_of_power(base: Any, exponent: Any) -> Any:
    """Zero unless the power is steep. It is right near a base of 1, and smooth through 0."""
    return jnp.where(abs(exponent) > _STEEPEST_PLAIN_POWER, exponent * (base * base - 1) / 2, 0)


def _readings(program: Program, operation: Operation, moving: list[bool]) -> Iterator[Any]:
    name, output = operation.name, operation.outputs[0]
    if not any(m and program.is_real(n) for m, n in zip(moving, operation.inputs, strict=True)):
        return
    yield from _READINGS.get(name, ())
    if name == "name" and operation.params["name"] == _GUARDED:
        yield Kind.GUARDED, _same
    if name == "div" and moving[1]:
        yield Kind.DIVISOR, lambda _, divisor: divisor
    if name == "convert_element_type" and program.types[output].dtype.kind in "iu":
        yield Kind.STAIRS, _same
    if name == "integer_pow":
        power = operation.params["y"]
        if power < 0:
            yield Kind.DIVISOR, _same
        if abs(power) > _STEEPEST_PLAIN_POWER:
            yield Kind.EXPONENT, lambda base: _logarithm_of_power(base, power)
    if name == "pow" and moving[0]:
        yield Kind.DIVISOR, lambda base, _: base
        yield Kind.EXPONENT, _logarithm_of_power
    if name == "pow" and moving[1]:
        yield Kind.EXPONENT, lambda base, exponent: exponent * jnp.log(jnp.abs(base))
    if _is_opaque(operation):  # a search in a table, say
        for place, number in enumerate(operation.outputs):
            if jnp.issubdtype(getattr(program.types[number], "dtype", bool), jnp.integer):
                yield Kind.INDEX, lambda *given, place=place: operation.run(*given)[place]


def _is_opaque(operation: Operation) -> bool:
    """Whether it has an inside that is not read: a loop, or code outside JAX."""
    if operation.name == "custom_linear_solve":
        return False
    hidden = operation.name == "call_hi_primitive" or "callback" in operation.name
    return hidden or any(True for _ in core.jaxprs_in_params(operation.params))


def _adds_a_literal(program: Program, operation: Operation) -> bool:
    """As in sqrt(1 + v * v), which has no corner."""
    terms = [program.constants.get(number) for number in operation.inputs]
    literals = [term for term in terms if term is not None and not is_traced(term)]
    return operation.name == "add" and any((np.asarray(term) > 0).all() for term in literals)


def _divides(tap: _Tap) -> bool:
    return tap.kind is Kind.DIVISOR and tap.operation.name not in ("sqrt", "cbrt", "log")


class Surfaces:
    """The quantities to watch in `field(t, y)`: its switches, and the arguments of the functions
    that could hide a short force, which are those of time alone and those that feed a switch.
    If `differentiated`, they have derivatives, and take in the jumps that are written as ratios.

    **Attributes:** `sources`, for each `Kind` present, a `Source` for each of its quantities;
    `is_opaque`, whether the field may have switches that are not among them.
    """

    def __init__(
        self,
        field: Callable[[Array, Array], Any],
        t: Array,
        y: Array,
        *,
        differentiated: bool = False,
    ) -> None:
        self._program = program = Program(field, t, y, differentiable=differentiated)
        behind = {0: Source.TIME, 1: Source.STATE}
        taps, self.is_opaque = [], False
        offset = {op.outputs[0] for op in program.operations if _adds_a_literal(program, op)}
        for operation in program.operations:
            given = [behind.get(number, Source.NONE) for number in operation.inputs]
            source = functools.reduce(operator.or_, given, Source.NONE)
            readings = list(_readings(program, operation, [bool(s & _MOVING) for s in given]))
            if operation.name == "div" and given[0] & _MOVING and Source.ROOT in given[1]:
                readings += [(Kind.JUMP, lambda top, _: top)] * differentiated  # as in v / norm(v)
            taps += [_Tap(kind, operation, read, source) for kind, read in readings]
            if source:
                self.is_opaque |= _is_opaque(operation) or operation.name in _UNREAD_SWITCHES
                if any(kind in SWITCHES for kind, _ in readings):
                    source |= Source.SWITCH
                if operation.name == "pow" or abs(operation.params.get("y", 0)) > 2:
                    source |= Source.STEEP_POWER
                if operation.name in ("sqrt", "pow") and operation.inputs[0] not in offset:
                    source |= Source.ROOT
                if operation.name in _PIECEWISE_CONSTANT or not any(
                    map(program.is_real, operation.outputs)
                ):
                    source &= ~_MOVING  # it changes only at a switch that is already watched
                behind |= dict.fromkeys(operation.outputs, source)

        # Under a division, the corner of abs(v) may be a jump.
        divisors = [tap for tap in taps if _divides(tap) and Source.SWITCH in tap.source]
        divided = [n for tap in divisors for n in tap.operation.inputs]
        under = {operation.outputs for operation in program.leading_to(divided)}
        taps = [
            tap._replace(kind=Kind.JUMP, source=tap.source | Source.CORNER)
            if tap.kind is Kind.KINK and tap.operation.outputs in under and differentiated
            else tap
            for tap in taps
        ]
        switched = [n for tap in taps if tap.kind in SWITCHES for n in tap.operation.inputs]
        feeding = {operation.outputs for operation in program.leading_to(switched)}
        self._taps = [
            tap
            for tap in taps
            if tap.kind in SWITCHES
            or Source.STATE not in tap.source
            or tap.operation.outputs in feeding
        ]
        if any(Source.CORNER in tap.source for tap in taps):
            self._taps += [tap._replace(kind=Kind.CORNERED) for tap in divisors]
        self.at = jax.jit(self._values)  # traced once, however many points are looked at
        self.sources: dict[Kind, list[Source]] = {}
        for tap, value in zip(self._taps, jax.eval_shape(self.at, t, y), strict=True):
            self.sources.setdefault(tap.kind, []).extend([tap.source] * value.size)

    def _values(self, t: Array, y: Array) -> list[Array]:
        wanted = [number for tap in self._taps for number in tap.operation.inputs]
        known = dict(zip(wanted, self._program.values(wanted, t, y), strict=True))
        found = (tap.read(*(known[n] for n in tap.operation.inputs)) for tap in self._taps)
        return [jnp.ravel(value).astype(t.dtype) for value in found]

    def by_kind(self, t: Array, y: Array) -> dict[Kind, Array]:
        """Every quantity at this point."""
        pairs = list(zip(self._taps, self.at(t, y), strict=True))
        return {
            kind: jnp.concatenate([value for tap, value in pairs if tap.kind is kind])
            for kind in self.sources
        }

    def behind(self, kind: Kind, source: Source) -> np.ndarray:
        """For each quantity of this kind, whether `source` lies behind it."""
        return np.array([source in own for own in self.sources[kind]], bool)
