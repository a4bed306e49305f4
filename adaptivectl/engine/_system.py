"""What the engines integrate: an ODE with breaks, memory and running tallies."""

import abc
import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

Tree = TypeVar("Tree")


class Reason(enum.IntEnum):
    """Why a run ended before `t1`. `NONE` means that it did not."""

    NONE = 0
    ESCAPED = 1
    LIMIT = 2
    NAN = 3
    STEP_TOO_SMALL = 4
    STEP_LIMIT = 5
    CHATTERING = 6

    @property
    def description(self) -> str:
        """The reason in words, with its remedy."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Reason.NONE: "the run reached t1",
    Reason.ESCAPED: "the plant's state norm passed `escape`",
    Reason.LIMIT: "the plant broke a limit that it declares",
    Reason.NAN: "the model gave NaN or infinity; check its roots, logarithms and divisions",
    Reason.STEP_TOO_SMALL: "the step shrank to nothing, as it does at a singularity",
    Reason.STEP_LIMIT: "the solver ran out of steps; raise `max_steps` or loosen `rtol`",
    Reason.CHATTERING: (
        "the loop is chattering on a switch; give it a sample time, or replace the sign "
        "function by a boundary layer such as tanh(s / width)"
    ),
}


class Span(NamedTuple):
    """One accepted step. `at(fraction)` gives the time and the state within it.

    `handles` are the inner two Bezier points of the step, if they are known. With its ends they
    outline the path, and they cost far less than points on it.
    """

    t0: Array
    t1: Array
    at: Callable[[Array | float], tuple[Array, PyTree]]
    memory: PyTree
    handles: Sequence[tuple[Array, PyTree]] | None = None


class Ending(NamedTuple):
    """Where a run stopped."""

    t: Array
    y: PyTree
    memory: PyTree
    tally: PyTree
    reason: Array
    steps: Array


class System(eqx.Module):
    """An initial value problem from time 0 to `t1`.

    `y` is the continuous state. `memory` is held between breaks, the times at which the field
    may jump. `tally` gathers what is reported, step by step, so no trajectory is stored.
    All three are pytrees of floating arrays.
    """

    if TYPE_CHECKING:  # mypy would take an `AbstractVar` for a dataclass field

        @property
        def t1(self) -> Array: ...
    else:
        t1: eqx.AbstractVar[Array]

    @property
    @abc.abstractmethod
    def has_breaks(self) -> bool:
        """Whether `next_break` and `cross_break` need calling."""

    @abc.abstractmethod
    def bind(self, row: Array) -> Self:
        """The member of the batch that this row of numbers describes."""

    @abc.abstractmethod
    def initial(self) -> tuple[PyTree, PyTree]:
        """`y` and `memory` at time 0."""

    @abc.abstractmethod
    def field(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        """The rate of `y`."""

    @abc.abstractmethod
    def next_break(self, t: Array, memory: PyTree) -> Array:
        """The first break after `t`, or infinity."""

    @abc.abstractmethod
    def cross_break(self, t: Array, y: PyTree, memory: PyTree) -> tuple[PyTree, PyTree]:
        """`y` and `memory` after a step that ended at `t`; unchanged if no break is due."""

    @abc.abstractmethod
    def start_tally(self, y: PyTree, memory: PyTree) -> PyTree:
        """The tally at time 0."""

    @abc.abstractmethod
    def observe(self, tally: PyTree, span: Span) -> PyTree:
        """The tally after one more step."""

    @abc.abstractmethod
    def check(self, y: PyTree, tally: PyTree) -> Array:
        """A `Reason` to stop here, as an int32."""

    @abc.abstractmethod
    def report(self, ending: Ending) -> PyTree:
        """The result of the run."""

    @abc.abstractmethod
    def sample(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        """What a saved trajectory holds at time `t`."""


class Wrapper(System):
    """A system built on another, whose end and breaks it keeps."""

    system: System

    @property
    def t1(self) -> Array:
        return self.system.t1

    @property
    def has_breaks(self) -> bool:
        return self.system.has_breaks


class Point(NamedTuple):
    """A system's whole state at one time, with `y` as a flat vector."""

    y: Array
    memory: PyTree
    tally: PyTree


class Leg(NamedTuple):
    """A system between two breaks, as a smooth ODE on a flat vector. Both engines step this."""

    system: System
    unravel: Callable[[Array], PyTree]
    memory: PyTree
    end: Array

    @classmethod
    def starting_at(cls, system: System, unravel: Any, t: Array, memory: PyTree) -> "Leg":
        if not system.has_breaks:
            return cls(system, unravel, memory, system.t1)
        return cls(system, unravel, memory, lesser(system.next_break(t, memory), system.t1))

    def inside(self, t: Array) -> Array:
        """`t`, held just short of the break so that no stage sees what lies beyond it."""
        if not self.system.has_breaks:
            return t
        return lesser(t, self.end * (1 - jnp.finfo(self.end.dtype).eps))

    def field(self, t: Array, y: Array) -> Array:
        return ravel_pytree(self.system.field(self.inside(t), self.unravel(y), self.memory))[0]

    def conclude(
        self,
        point: Point,
        t0: Array,
        t1: Array,
        y1: Array,
        dense: Callable[[Any], Array],
        rates: tuple[Array, Array] | None = None,
    ) -> Point:
        """The point after a step from `t0` to `t1`, whose states `dense` interpolates.

        The `rates` at its two ends, if known, give the step its handles.
        """

        def at(fraction: Array | float) -> tuple[Array, PyTree]:
            if isinstance(fraction, float) and fraction in (0, 1):
                t, y = (t1, y1) if fraction else (t0, point.y)
            else:
                t, y = t0 + fraction * (t1 - t0), dense(fraction)
            return self.inside(t), self.unravel(y)

        handles = None
        if rates is not None:
            early, late = (fraction * (t1 - t0) for fraction in (1 / 3, 2 / 3))
            handles = (
                (t0 + early, self.unravel(point.y + early * rates[0])),
                (t0 + late, self.unravel(y1 - early * rates[1])),
            )
        tally = self.system.observe(point.tally, Span(t0, t1, at, self.memory, handles))
        if not self.system.has_breaks:
            return Point(y1, self.memory, tally)
        y, memory = self.system.cross_break(t1, self.unravel(y1), self.memory)
        return Point(ravel_pytree(y)[0], memory, tally)


def first_point(system: System) -> tuple[Point, Callable[[Array], PyTree]]:
    """The point at time 0, and the function that restores the structure of its `y`."""
    y, memory = system.initial()
    flat, unravel = ravel_pytree(y)
    return Point(flat, memory, system.start_tally(y, memory)), unravel


def lesser(a: Array, b: Array | float) -> Array:
    """Unlike `minimum`, it is one instruction and splits no gradient at a tie."""
    return jnp.where(a < b, a, b)


def greater(a: Array | float, b: Array | float) -> Array:
    """See `lesser`."""
    return jnp.where(a > b, a, b)


def choose(condition: Array, yes: Tree, no: Tree) -> Tree:
    """`where`, on whole pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def choose_lazily(condition: Array, yes: Tree, no: Tree) -> Tree:
    """`choose`, where native code skips the work for `yes` while no lane needs it."""
    return jax.lax.cond(condition, lambda: yes, lambda: no)


def typical_size(number: Array) -> Array:
    """What a change in a parameter is measured against: its size, unless that is near zero."""
    return greater(jnp.abs(jax.lax.stop_gradient(number)), 1e-2)
