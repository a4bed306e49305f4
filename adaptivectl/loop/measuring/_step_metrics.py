"""Overshoot, rise time and settling time.

A response runs from the last step to its final value, which is known only at the end. Overshoot
needs it only then. A time needs it from the start, so the run takes its aim for the final value,
and is repeated if that proves wrong.
"""

import abc
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._errors import InputError
from ...engine import Quintic, choose, choose_lazily, greater
from .._parameters import split_index, with_field
from .._part import Positive, Real, check_shape
from .._snapshot import Snapshot
from ._metric import Crossing, Interval, OfSignal, raised
from ._response import Cues, Range, Rest, Tail

# The share of the step within which a response must end, to have an overshoot or a rise time.
_ROUGHLY_SETTLED = 0.05
# A signal that comes back to within this share of its excursion has made no step.
_RETURNED = 1e-4


class Response(NamedTuple):
    """The signal was at `origin` at the `time` of the step, and has since been `travel` away.

    `aim` is where it should end: at `final`, or at its reference, or else at zero.
    """

    time: Array
    origin: Array
    aim: Array
    travel: Array
    last: Array
    tail: Tail | None


class Tally(NamedTuple):
    cues: Cues
    response: Response
    own: PyTree


class StepMetric(OfSignal):
    """A subclass keeps its `own` tally of one response, through `opened` and `followed`."""

    final: Real | None

    @property
    def finds_final(self) -> bool:
        """Whether the run may show a final value other than the aim."""
        return self.final is None

    @abc.abstractmethod
    def opened(self, response: Response, earlier: PyTree) -> PyTree:
        """Its own tally at a step. `earlier` is that of the last response, or None."""

    @abc.abstractmethod
    def followed(self, own: PyTree, response: Response, step: Interval) -> PyTree:
        """Its own tally after one more step of the solver."""

    def rest(self, response: Response) -> Rest:
        if response.tail is None:
            return Rest(response.aim, jnp.abs(response.last - response.aim).max())
        least = _RETURNED * response.travel + _rounding(response.origin).max()
        return response.tail.rest(response.origin, response.aim, response.last, least)

    def step_size(self, response: Response, rest: Rest) -> tuple[Array, Array]:
        """A scalar signal's step, which is never zero, and whether the run shows one."""
        size = (rest.final - response.origin)[0]
        shown = jnp.abs(size) > _rounding(response.origin)[0]
        return jnp.where(shown, size, 1), shown

    def settles_roughly(self, response: Response, rest: Rest) -> Array:
        size, shown = self.step_size(response, rest)
        return shown & ((not self.finds_final) | (rest.unrest <= _ROUGHLY_SETTLED * abs(size)))

    def check_scalar(self, response: Response) -> None:
        if response.origin.size != 1:
            raise InputError(
                f"{self.signal!r} has {response.origin.size} elements, and rise time and overshoot "
                "need one. Name an element, as in 'error[0]'."
            )

    def _reference(self, now: Snapshot) -> tuple[Array, Array]:
        """The entries of the reference whose steps the signal answers, and the signal's aim."""
        reference, zero = now.signals.get("reference"), jnp.zeros_like(self.read(now))
        if reference is None:
            return zero[:0], zero
        if not isinstance(self.signal, str):
            return reference, zero
        outputs, (base, index) = now.names.outputs, split_index(self.signal)
        if self.signal in outputs:
            base, index = "output", (outputs.index(self.signal),)
        if base not in ("error", "output"):
            return reference, zero
        entries = np.arange(now[base].size)[index].ravel()
        entries = entries[entries < reference.size]
        if not entries.size:
            return reference, zero
        aim = zero if base == "error" else jnp.append(reference[entries], zero[entries.size :])
        return reference[entries], aim

    def _cues(self, now: Snapshot) -> Array:
        reference = self._reference(now)[0]
        return jnp.append(reference, now.signals.get("disturbance", reference[:0]))

    def _response(self, now: Snapshot) -> Response:
        origin, aim = self.read(now), self._reference(now)[1]
        if self.final is not None:
            check_shape("final", self.final, (), origin.shape, why="that of the signal")
            aim = jnp.broadcast_to(self.final, origin.shape)
        tail = Tail.empty(origin) if self.finds_final else None
        return Response(now.t, origin, aim, jnp.zeros_like(now.t), origin, tail)

    def integrand(self, now: Snapshot, t1: Array) -> PyTree:
        return self.read(now), self._reference(now)[0]

    def start(self, now: Snapshot) -> Tally:
        response = self._response(now)
        return Tally(Cues.starting_at(self._cues(now)), response, self.opened(response, None))

    def observe(self, tally: Tally, step: Interval, t1: Array) -> Tally:
        cues, response, own = self._after_any_jump(tally, step) if tally.cues.last.size else tally
        last, tail = self.read(step.at(1.0)), response.tail
        if tail is not None:
            moved = Quintic.through(lambda f: self.read(step.at(f)) - response.origin)
            edges = Tail.edges(response.time, t1)
            tail = choose_lazily(step.t1 > edges[0], tail.after(moved, step, edges), tail)
        travel = greater(jnp.abs(last - response.origin).max(), response.travel)
        response = response._replace(travel=jax.lax.stop_gradient(travel), last=last, tail=tail)
        return Tally(cues, response, self.followed(own, response, step))

    def _after_any_jump(self, tally: Tally, step: Interval) -> Tally:
        """A jump of the reference is a step. One of the disturbance is, if nothing has moved."""
        cues, jumped = tally.cues.after(lambda fraction: self._cues(step.at(fraction)))
        reference, fresh = self._reference(step.at(0.0))[0], self._response(step.at(0.0))
        still = tally.response.travel <= _rounding(jnp.append(fresh.origin, reference)).max()
        is_step = (jumped & (still | (np.arange(jumped.size) < reference.size))).any()
        return Tally(cues, *choose(is_step, (fresh, self.opened(fresh, tally.own)), tally[1:]))


def _rounding(values: Array) -> Array:
    return float(jnp.finfo(values.dtype).eps) ** 0.75 * jnp.abs(values)


class Overshoot(StepMetric):
    """Unless it `must_settle`, a run that has not settled has one too."""

    must_settle: bool = True

    def opened(self, response: Response, earlier: PyTree) -> Range:
        self.check_scalar(response)
        return Range(response.origin[0], response.origin[0])

    def followed(self, own: Range, response: Response, step: Interval) -> Range:
        lowest = -raised(-own.low, lambda now: -self.read(now), step)
        return Range(raised(own.high, self.read, step), lowest)

    def value(self, integral: PyTree, tally: Tally) -> Array:
        rest = self.rest(tally.response)
        size, shown = self.step_size(tally.response, rest)
        past = (jnp.where(size > 0, *tally.own) - rest.final[0]) / size
        known = self.settles_roughly(tally.response, rest) if self.must_settle else shown
        return jnp.where(known, 100 * greater(past, 0.0), jnp.nan)


class Timed(StepMetric):
    """The time at which a response crosses levels that depend on its final value.

    `found` is that value, from an earlier pass. Where it is NaN, the aim stands in.
    """

    found: Array | None

    @abc.abstractmethod
    def excess(self, value: Array, origin: Array, final: Array) -> Array:
        """How far `value` is past each level."""

    @abc.abstractmethod
    def outcome(self, response: Response) -> tuple[Rest, Array]:
        """Where the response rests, and whether it has a time."""

    def excess_curve(self, response: Response, step: Interval) -> Quintic:
        final = response.aim
        if self.found is not None:
            final = jnp.where(jnp.isnan(self.found), final, self.found)
        fixed, origin, final = jax.lax.stop_gradient((self, response.origin, final))
        return Quintic.through(lambda f: fixed.excess(self.read(step.at(f)), origin, final))

    def concluded(self, crossing: Crossing, response: Response) -> tuple[Crossing, Array]:
        """The crossing, with the derivative of its levels, and whether it is the true one."""
        rest, has_time = self.outcome(response)
        shift = self.excess(jnp.zeros_like(rest.final), response.origin, rest.final)
        shift -= jax.lax.stop_gradient(shift)
        curve = Quintic.through(lambda fraction: crossing.curve(fraction) + shift)
        repeated = self.found is not None and ~jnp.isnan(self.found).any()
        guessed = (rest.final == response.aim).all()
        return crossing._replace(curve=curve), has_time & (guessed | repeated)

    def hindsight(self, tally: Tally) -> PyTree:
        if not self.finds_final:
            return None
        rest, has_time = self.outcome(tally.response)
        return jnp.where(has_time & (rest.final != tally.response.aim).any(), rest.final, jnp.nan)

    def with_hindsight(self, hindsight: PyTree) -> Self:
        return with_field(self, "found", hindsight)


class SettlingTime(Timed):
    """It counts from the step or, `from_start`, from where the metric began."""

    band: Positive | None
    share: Positive
    from_start: bool = False

    @property
    def finds_final(self) -> bool:
        return self.final is None and self.band is None  # a band of its own is an accuracy to meet

    def for_window(self) -> Self:
        return with_field(self, "from_start", True)

    def width(self, origin: Array, final: Array) -> Array:
        return self.share * jnp.abs(final - origin).max() if self.band is None else self.band

    def excess(self, value: Array, origin: Array, final: Array) -> Array:
        return jnp.concatenate([value - final, final - value]) - self.width(origin, final)

    def outcome(self, response: Response) -> tuple[Rest, Array]:
        rest = self.rest(response)
        band = self.width(response.origin, rest.final)
        return rest, (band > 0) & (rest.unrest <= band)

    def zero_time(self, response: Response, earlier: PyTree) -> Array:
        """When the count begins. It is the first entry of a tally."""
        return earlier[0] if self.from_start and earlier is not None else response.time

    def opened(self, response: Response, earlier: PyTree) -> tuple[Array, Crossing]:
        none = Crossing.none(jnp.tile(response.origin, 2), response.time)
        return self.zero_time(response, earlier), none if earlier is None else earlier[1]

    def followed(self, own: PyTree, response: Response, step: Interval) -> PyTree:
        return own[0], own[1].keep_last(self.excess_curve(response, step), step)

    def value(self, integral: PyTree, tally: Tally) -> Array:
        crossing, known = self.concluded(tally.own[1], tally.response)
        return jnp.where(known, greater(crossing.last_time().max() - tally.own[0], 0.0), jnp.nan)


class RiseTime(Timed):
    levels: Real

    def __check_init__(self) -> None:
        check_shape("levels", self.levels, (2,), why="the shares that the rise runs between")

    def excess(self, value: Array, origin: Array, final: Array) -> Array:
        way = final - origin
        return jnp.where(way > 0, 1, -1) * (value - origin - self.levels * way)

    def outcome(self, response: Response) -> tuple[Rest, Array]:
        rest = self.rest(response)
        return rest, self.settles_roughly(response, rest)

    def opened(self, response: Response, earlier: PyTree) -> Crossing:
        self.check_scalar(response)
        return Crossing.none(self.levels, response.time)

    def followed(self, own: Crossing, response: Response, step: Interval) -> Crossing:
        return own.keep_first(self.excess_curve(response, step), step)

    def value(self, integral: PyTree, tally: Tally) -> Array:
        crossing, known = self.concluded(tally.own, tally.response)
        return jnp.where(known, jnp.diff(crossing.first_time())[0], jnp.nan)
