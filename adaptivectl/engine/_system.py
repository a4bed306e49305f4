"""What the engines integrate: an ODE with breaks, memory and running tallies."""

import abc
import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


class Stop(enum.IntEnum):
    """Why a run ended before `t1`. `NONE` means that it did not."""

    NONE = 0
    ESCAPED = 1
    LIMIT = 2
    NAN = 3
    STEP_TOO_SMALL = 4
    STEP_LIMIT = 5
    CHATTERING = 6
    REPELLING = 7
    ENDLESS_RESETS = 8
    MEMORY_FULL = 9


class Sizes(NamedTuple):
    """For each number in `y`: its `peak` size, which is zero until it moves, and its `blur`, the
    change in it that the solver cannot tell from none.
    """

    peak: PyTree
    blur: PyTree


class Span(NamedTuple):
    """One accepted step. `at(fraction)` gives the time and the state within it.

    `handles` are the inner two Bezier points of the step. With its ends they outline the path,
    and they cost far less than points on it.
    """

    t0: Array
    t1: Array
    at: Callable[[Array | float], tuple[Array, PyTree]]
    memory: PyTree
    handles: Sequence[tuple[Array, PyTree]]
    sizes: Sizes


class Passed(NamedTuple):
    """A step that is to be recorded, to within `rtol` and the `blur` of each number in `y`."""

    t0: Array
    t1: Array
    rtol: Array
    blur: PyTree
    differentiated: bool


class Ending(NamedTuple):
    """Where a run stopped, and the `rate` of `y` there."""

    t: Array
    y: PyTree
    rate: PyTree
    memory: PyTree
    tally: PyTree
    sizes: Sizes
    reason: Array
    steps: Array
    may_have_jumped: Array


class Leeway(NamedTuple):
    """The error allowed in each number of `y`, on a `step` of this length."""

    y: PyTree
    step: Array

    def narrowed(self, part: Callable[[PyTree], PyTree]) -> "Leeway":
        return self._replace(y=part(self.y))


class Event(NamedTuple):
    """`which` guard, if any, was broken at `t`, and the time and the state just `beyond` that."""

    t: Array
    which: Array
    beyond: tuple[Array, PyTree]
    leeway: Leeway

    def narrowed(self, part: Callable[[PyTree], PyTree]) -> "Event":
        """This event, for the `part` of `y` that an inner system has."""
        (t, y), leeway = self.beyond, self.leeway.narrowed(part)
        return self._replace(beyond=(t, part(y)), leeway=leeway)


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

    @property
    def reads_within_steps(self) -> bool:
        """Whether its tallies pick moments, such as a peak's, that may fall on a jump."""
        return False

    @property
    @abc.abstractmethod
    def jump_refusal(self) -> str:
        """What to say of a run that meets a jump which its derivative cannot follow."""

    @abc.abstractmethod
    def bind(self, row: Array) -> Self:
        """The member of the batch that this row of numbers describes."""

    @abc.abstractmethod
    def initial(self) -> tuple[PyTree, PyTree]:
        """`y` and `memory` at time 0."""

    @abc.abstractmethod
    def field(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        """The rate of `y`."""

    def plain_field(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        """`field`, with zeros for any part that an engine has added for its own use. It shows
        only the switches that no guard follows.
        """
        return self.field(t, y, memory)

    def watched(self, t: Array, y: PyTree, memory: PyTree) -> PyTree:
        """Everything in which no step may pass over a feature."""
        return self.field(t, y, memory)

    @abc.abstractmethod
    def scales(self, y: PyTree) -> PyTree:
        """The size declared for each number in `y`, or zero. None if there are none."""

    @abc.abstractmethod
    def coupled(self, y: PyTree) -> PyTree:
        """For each leaf of `y`, whether it is part of the motion, and not a record of it."""

    @abc.abstractmethod
    def next_break(self, t: Array, memory: PyTree) -> Array:
        """The first break after `t`, or infinity."""

    @abc.abstractmethod
    def cross_break(self, t: Array, y: PyTree, memory: PyTree) -> tuple[PyTree, PyTree]:
        """`y` and `memory` after a step that ended at `t`; unchanged if no break is due."""

    @property
    def is_rough(self) -> bool:
        """Whether steps pass over ripples in the field of about the size of the tolerance."""
        return False

    @property
    def has_guards(self) -> bool:
        """Whether it has events, which are breaks that depend on the state. If so, `has_breaks`."""
        return False

    def guards(self, t: Array, y: PyTree, memory: PyTree, leeway: Leeway) -> Array:
        """Numbers that stay positive until an event."""
        raise NotImplementedError

    def switch(self, event: Event, y: PyTree, memory: PyTree) -> tuple[PyTree, PyTree]:
        """`y` and `memory` after a step that may have ended on an event, before `cross_break`."""
        raise NotImplementedError

    def settle(self, t: Array, y: PyTree, memory: PyTree, leeway: Leeway) -> Any:
        """`y` and `memory` after `cross_break`, with any drift from a constraint taken out, and
        the rounding that the constraints put into a step of `y`.
        """
        raise NotImplementedError

    @property
    def recorded_fractions(self) -> tuple[float, ...]:
        """The shares of each step at which `record` needs the state. If any, `has_breaks`."""
        return ()

    def record(self, memory: PyTree, ys: Sequence[PyTree], passed: Passed) -> PyTree:
        """`memory` with a step in it, given `y` at each of `recorded_fractions`."""
        raise NotImplementedError

    @abc.abstractmethod
    def start_tally(self, y: PyTree, memory: PyTree) -> PyTree:
        """The tally at time 0."""

    @abc.abstractmethod
    def observe(self, tally: PyTree, span: Span) -> PyTree:
        """The tally after one more step."""

    @abc.abstractmethod
    def check(self, y: PyTree, tally: PyTree) -> Array:
        """A `Stop` to stop here, as an int32."""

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

    @property
    def has_guards(self) -> bool:
        return self.system.has_guards

    @property
    def jump_refusal(self) -> str:
        return self.system.jump_refusal

    @property
    def recorded_fractions(self) -> tuple[float, ...]:
        return self.system.recorded_fractions

    def record(self, memory: PyTree, ys: Sequence[PyTree], passed: Passed) -> PyTree:
        return self.system.record(memory, ys, passed)


def lesser(a: Array, b: Array | float) -> Array:
    """Unlike `minimum`, it is one instruction and splits no gradient at a tie."""
    return jnp.where(a < b, a, b)


def greater(a: Array | float, b: Array | float) -> Array:
    """See `lesser`."""
    return jnp.where(a > b, a, b)


def choose[Tree](condition: Array, yes: Tree, no: Tree) -> Tree:
    """`where`, on whole pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def choose_lazily[Tree](condition: Array, yes: Tree, no: Tree) -> Tree:
    """`choose`, where native code skips the work for `yes` while no lane needs it."""
    return jax.lax.cond(condition, lambda: yes, lambda: no)


def afresh[Tree](tree: Tree) -> Tree:
    """For a rare branch: it repeats any work on `tree`, so that other steps need not keep that."""
    return jax.lax.optimization_barrier(tree)


def frozen[Tree](tree: Tree) -> Tree:
    """`tree`, whose arrays have no derivative."""
    return jax.tree.map(lambda v: jax.lax.stop_gradient(v) if is_traced(v) else v, tree)


def underived[Tree](work: Callable[[], Tree]) -> Tree:
    """`frozen(work())`, for which JAX does not first trace a derivative and then drop it."""
    closed, shapes = jax.make_jaxpr(work, return_shape=True)()
    results = jax.core.eval_jaxpr(closed.jaxpr, frozen(closed.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)  # type: ignore[no-any-return]


def is_traced(tree: PyTree) -> bool:
    """Whether JAX is tracing any of `tree`, so that its values cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def typical_size(number: Array, otherwise: Array | float = 1.0) -> Array:
    """What a change in a parameter is measured against: its size, unless it has none."""
    size = jnp.abs(jax.lax.stop_gradient(number))
    return jnp.where(size > 0, size, otherwise)


def random_shares(random: np.random.Generator, like: Any) -> np.ndarray:
    """Numbers of either sign, from a half to one in size, with the shape and type of `like`."""
    shape = jnp.shape(like)
    shares = random.uniform(0.5, 1, shape) * random.choice([-1, 1], shape)
    return np.asarray(shares, jnp.result_type(like))
