"""Which mode each surface is in: at the start, at an event, and after each step.

One surface changes at an event. If that upsets another, its guard is broken at once, and it
changes after a step of next to no length. So no rule is needed for several surfaces together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._supervision import LONGEST_STEP
from .._system import Event, Leeway, Stop, choose, frozen, greater, lesser, random_shares
from ._history import History, crowded_share, instant
from ._log import Change
from ._motion import (
    Layout,
    Mode,
    Model,
    Motion,
    Stance,
    layout_of,
    motion,
    negligible,
    one_side,
    solve,
)

# A level that is held may be off by this many of the errors that a step is allowed.
_DRIFT = 30.0
_ROUNDINGS = 16
_MOST_AT_ONCE = 200
_ROOT_ROUNDED = 0.1
# A vector that has never left zero counts as there within its travel in this share of the run.
_BRIEF_TRAVEL = 1e-3


class Modes(NamedTuple):
    """`slack` is how far each level may be on the wrong side, or for a vector how near zero it
    comes before it is there. `change` and `surface` say what happened at the last step's end.
    `burst` counts the events since time last moved on, at `since`. `fault` is a `Stop`.
    """

    stance: Stance
    slack: Array
    history: History
    change: Array
    surface: Array
    burst: Array
    since: Array
    fault: Array


class _Meeting(NamedTuple):
    """For each surface: whether it was `hit` from one side, and `reached` with no jump; whether it
    `fires` as a reset; whether its events are `crowding`; and the `gap` since its last.
    """

    hit: Array
    reached: Array
    fires: Array
    crowding: Array
    gap: Array


def _probes(size: Array) -> Array:
    random = np.random.default_rng(0)
    return frozen(size) * np.stack([random_shares(random, size) for _ in range(2)])


def _rounding(y: Array) -> Array:
    return _probes(_ROUNDINGS * jnp.finfo(y.dtype).eps * abs(y))


def _sign(value: Array) -> Array:
    return jnp.where(value < 0, -1, jnp.ones_like(value))


def _repels(found: Motion, stance: Stance) -> Array:
    own = found.constraints.response.diagonal()
    return stance.held & (own > negligible(own) * found.scale)


def _authority(found: Motion, stance: Stance) -> Array:
    """How much the surfaces that are held can change the rate of each one's constraint."""
    return jnp.where(stance.held, abs(found.constraints.response), 0).sum(1)


def _number(code: int, like: Array) -> Array:
    return jnp.full_like(like, int(code))


class Switching(NamedTuple):
    """The rules for a model that runs to `t1`."""

    model: Model
    layout: Layout
    t1: Array

    @classmethod
    def of(cls, model: Model, t1: Array, y: Array) -> "Switching":
        return cls(model, layout_of(model, t1, y), t1)

    def motion(
        self,
        t: Array,
        y: Array,
        stance: Stance,
        probes: Array | None = None,
        on: Array | None = None,
    ) -> Motion:
        probes = jnp.zeros_like(y, shape=(2, y.size)) if probes is None else probes
        return motion(self.model, t, y, stance, stance.on if on is None else on, probes)

    def start(self, y: Array) -> Modes:
        layout, (self, y) = self.layout, frozen((self, y))
        t, zeros = jnp.zeros_like(self.t1), jnp.zeros_like(y, shape=layout.count)
        stance = Stance(zeros + 1, zeros, zeros, jnp.zeros_like(y, shape=(layout.resets, y.size)))
        above = self.motion(t, y, stance)
        level = above.level
        zero = ~layout.is_reset & (layout.squares(level) == 0)
        hair = self._hair(y, stance, above.rate) if layout.resets else zeros
        grazing = layout.is_reset & (level < 0) & (-level <= hair)
        side = jnp.where(layout.is_round | grazing, 1, _sign(level))
        pace = jnp.where(zero & jnp.isfinite(above.speed), abs(above.speed), 0)
        stance = stance._replace(mode=jnp.where(zero, Mode.SLIDING, side), pace=pace)
        found = self.motion(t, y, stance)
        response = found.constraints.response.diagonal()
        holds = (response < 0) | layout.holds | layout.is_round
        repels = zero & (abs(found.constraints.drift) < response)
        stance = stance._replace(mode=jnp.where(zero & ~holds, Mode.ON, stance.mode))
        history = History.start(zeros)
        slack = jnp.where(layout.is_round, crowded_share(y) * jnp.sqrt(layout.squares(level)), 0)
        slack = jnp.where(grazing, -level, slack)
        fault = jnp.where(repels.any(), _number(Stop.REPELLING, t), t)
        return Modes(stance, slack, history, t, t, t, t, fault)

    def _hair(self, y: Array, stance: Stance, rate: Array) -> Array:
        """How far below a reset's surface a start is still on it, as a body that has come to rest
        there may be: by rounding, or by what it would fall in an instant.
        """
        t, brief = jnp.zeros_like(self.t1), instant(self.t1)
        fall = brief * abs(self.motion(t, y + brief * rate, stance).rate)
        return self.motion(t, y, stance, _rounding(y) + _probes(fall)).play

    def _shaken(self, t: Array, y: Array, stance: Stance, leeway: Leeway, on: Array) -> Motion:
        """The motion at a state that the solver cannot tell from `y`."""
        return self.motion(t, y + _DRIFT * _probes(leeway.y)[0], stance, on=on)

    def _strayed(self, found: Motion, stance: Stance, leeway: Leeway) -> tuple[Array, Array]:
        """Which levels, and which constraints, are further from zero than a step could put them."""
        noise = negligible(found.level) * found.scale * leeway.step
        level_noise = jnp.where(stance.mode == Mode.TANGENT, noise * leeway.step, noise)
        own = found.constraints
        return (
            abs(found.level) > _DRIFT * found.play + level_noise,
            abs(own.value) > _DRIFT * own.play + noise,
        )

    def guards(self, t: Array, y: Array, modes: Modes, leeway: Leeway) -> Array:
        """For each surface, a number that is negative once its mode must change."""
        layout, stance, slack = self.layout, modes.stance, frozen(modes.slack)
        found = self.motion(t, y, stance, _probes(leeway.y))
        away = frozen(stance.mode) * found.level + slack
        if layout.is_round.any():
            square = layout.squares(found.level)
            away = jnp.where(
                layout.is_round, jnp.sqrt(jnp.where(square > 0, square, 1)) - slack, away
            )
        held = jnp.where(layout.is_reset, -found.weights, 1 - layout.squares(found.weights))
        lost = jnp.logical_or(*self._strayed(found, stance, leeway)) | _repels(found, stance)
        held = jnp.where(lost, -1, held)
        on = -abs(frozen(found.level))
        return jnp.where(stance.held, held, jnp.where(stance.mode == Mode.ON, on, away))

    def switch(self, event: Event, y: Array, modes: Modes) -> tuple[Array, Modes]:
        """The state and the modes after a step. Its event, if any, is judged from just beyond."""
        quiet = y, modes._replace(change=jnp.zeros_like(modes.change))
        return jax.lax.cond(event.which.any(), lambda: self._after(event, y, modes), lambda: quiet)

    def _after(self, event: Event, y: Array, modes: Modes) -> tuple[Array, Modes]:
        layout, old, t, fixed = self.layout, frozen(modes), frozen(event.t), frozen(self)
        stance, (later, beyond) = old.stance, frozen(event.beyond)
        which = (layout.together & event.which).any(1)
        hit = which & ~stance.on
        fires = hit & layout.is_reset & (stance.mode == Mode.ABOVE)
        before = fixed.motion(later, beyond, stance, _rounding(beyond))
        shaken = fixed._shaken(later, beyond, stance, event.leeway, stance.on | hit)
        doubt = abs(shaken.level - before.level)
        overshoot = before.play + abs(before.speed) * (later - t) + old.slack
        reached = hit & (abs(before.level) <= doubt + _DRIFT * overshoot)  # and not jumped over

        crossed = reached & ~layout.is_round & (fires | ~layout.is_reset)
        history, crowding = old.history.after(crossed, t, fixed.t1, before.speed, before.play)
        # A run can also come to a surface with no speed left, in a finite time.
        crowding |= (
            crossed & ~fires & (_DRIFT * abs(before.speed) < abs(shaken.speed - before.speed))
        )
        crowding &= ~stance.on & (fires | ~layout.is_reset)
        meeting = _Meeting(hit, reached, fires, crowding, history.gaps[0])
        new, endless = fixed._met(later, beyond, stance, meeting, before)
        new, leaves = fixed._left(stance, new, which, before, doubt)

        y = self._reset(self.model, event.t, y, fires)
        level = one_side(fixed.model, t, frozen(y), stance)[1]
        y, slack = self._pushed_off(
            y, self._slack(old.slack, which, new.mode, level, before), leaves, before
        )
        hurried = t - old.since < crowded_share(t) * history.longest.max() + instant(fixed.t1)
        burst = jnp.where(hurried, old.burst + 1, 0)
        fault = jnp.where(burst > _MOST_AT_ONCE, _number(Stop.CHATTERING, t), old.fault)
        endless |= fires.any() & (burst > _MOST_AT_ONCE)
        fault = jnp.where(endless, _number(Stop.ENDLESS_RESETS, t), fault)
        # A start on a surface that cannot hold it is no event.
        told = self._change(stance, new, which & ~(leaves & (t < instant(fixed.t1))), fires)
        return y, frozen(Modes(new, slack, history, *told, burst, t, fault))

    def _met(
        self, t: Array, y: Array, stance: Stance, meeting: _Meeting, before: Motion
    ) -> tuple[Stance, Array]:
        """The stance once a surface is met from one side, and whether a reset will never end.

        One look ahead serves each kind of event: past the switch, or after the reset.
        """
        layout, (hit, reached, fires, crowding, gap) = self.layout, meeting
        kicked, gathered = self._reset(self.model, t, y, fires), crowding & ~fires
        mode = jnp.where(gathered, Mode.SLIDING, jnp.where(hit, -stance.mode, stance.mode))
        tried = stance._replace(mode=mode)
        after = self.motion(t, kicked, tried, on=stance.on | gathered | hit)
        pace = jnp.where(hit | gathered, abs(before.speed), stance.pace)
        nothing = negligible(y) * pace

        turns_back = reached & (mode * after.speed < layout.holds * nothing) & ~layout.is_reset
        mode = jnp.where(turns_back | (hit & layout.is_round), Mode.SLIDING, mode)
        rebounds = (after.speed > -nothing) & (after.level >= 2 * before.level)
        mode = jnp.where(fires & ((after.level >= 0) | rebounds), Mode.ABOVE, mode)
        # Resets that crowd together without slowing the fall can come to no rest.
        slowed = after.speed - before.speed > nothing
        tangent = crowding & jnp.where(fires, slowed, _authority(after, tried) <= nothing)
        mode = jnp.where(tangent, Mode.TANGENT, mode)
        pace = jnp.where(tangent, pace / greater(gap, crowded_share(y) ** 2 * self.t1), pace)
        impulse = jnp.where(fires[layout.switches :, None], kicked - y, stance.impulse)
        new = Stance(mode, pace, jnp.where(hit, 0, stance.blunt), impulse)
        return new, (crowding & fires & ~slowed).any()

    def _left(
        self, old: Stance, new: Stance, which: Array, found: Motion, doubt: Array
    ) -> tuple[Stance, Array]:
        """The stance once the run moves off a surface, and which have ceased to hold it."""
        layout, weights = self.layout, found.weights
        spent = (layout.squares(weights) > 1) | _repels(found, old)
        leaves = which & old.held & jnp.where(layout.is_reset, weights > 0, spent)
        way = _sign(weights) * _sign(-found.constraints.response.diagonal())
        mode = jnp.where(leaves, jnp.where(layout.is_reset | layout.is_round, 1, way), new.mode)
        mode = jnp.where(which & (old.mode == Mode.ON), _sign(found.level), mode)
        unseen = doubt * (1 / _DRIFT) + old.pace * (crowded_share(doubt) * self.t1) ** 2
        blunt = jnp.where(leaves & (old.mode == Mode.TANGENT), unseen, new.blunt)
        return new._replace(mode=mode, blunt=blunt), leaves

    def _reset(self, model: Model, t: Array, y: Array, fires: Array) -> Array:
        for fired, target in zip(fires[self.layout.switches :], model.resets(t, y)[1], strict=True):
            y = jnp.where(fired, target, y)
        return y

    def _slack(self, slack: Array, which: Array, mode: Array, level: Array, found: Motion) -> Array:
        """A level starts a hair from zero, on either side, and must not fire again for that."""
        wrong = lesser(greater(-mode * level, 0.0), abs(found.level))
        return jnp.where(which & ~self.layout.is_round, wrong + found.play, slack)

    def _pushed_off(
        self, y: Array, slack: Array, leaves: Array, found: Motion
    ) -> tuple[Array, Array]:
        """A vector that leaves zero is started on its way, since at zero it has no direction."""
        if not self.layout.is_round.any():
            return y, slack
        leaves &= self.layout.is_round
        reach = crowded_share(y) * _BRIEF_TRAVEL * frozen(self.t1)
        least = reach * jnp.sqrt(self.layout.squares(found.scale))
        slack = jnp.where(leaves, greater(slack, least), slack)
        wanted = 2 * slack * found.weights / jnp.sqrt(self.layout.squares(found.weights))
        own = found.constraints
        return y + solve(
            own.response, wanted, leaves, found.scale, lenient=True
        ) @ own.pushes, slack

    def _change(self, old: Stance, new: Stance, which: Array, fires: Array) -> tuple[Array, Array]:
        """The `Change` that a user is told of, and its surface."""
        told = jnp.select(
            [new.held & ~old.held, old.held & ~new.held, fires, old.on | self.layout.is_reset],
            [Change.SLIDES, Change.LEAVES, Change.RESET, Change.NONE],
            Change.CROSSES,
        )
        told = jnp.where(which & (fires | (old.mode != new.mode)), told, 0).astype(old.mode.dtype)
        first = (told > 0) & (jnp.cumsum(told > 0) == 1)
        places = np.arange(self.layout.count, dtype=told.dtype)
        return jnp.where(first, told, 0).sum(), jnp.where(first, places, 0).sum()

    def settle(
        self, t: Array, y: Array, modes: Modes, leeway: Leeway
    ) -> tuple[Array, Modes, Array]:
        """The state put back on the surfaces that hold it, unless a jump has taken it off them;
        the modes; and the noise that a step gets from the pushes, which cancel only to rounding.
        """
        layout, stance = self.layout, frozen(modes.stance)
        found = self.motion(t, y, stance, _probes(leeway.y))
        own, (far, loose) = found.constraints, self._strayed(frozen(found), stance, leeway)
        entering = modes.change == Change.SLIDES
        thrown = stance.held & (far | loose) & ~entering
        thrown = (layout.together & thrown).any(1)
        # Crossings that crowd, as on a narrow band, may yet be nothing that a switch can hold.
        passing = entering & (stance.mode == Mode.TANGENT) & ~layout.is_reset
        powerless = frozen(_authority(found, stance) <= negligible(y) * found.scale)
        passing &= powerless | (abs(frozen(found.weights)) > 1)
        plain = ~stance.held & ~layout.is_reset & ~layout.is_round
        flipped = plain & far & (stance.side * found.level <= 0) & (modes.change == Change.NONE)
        way = jnp.where(layout.is_round, 1, _sign(frozen(jnp.where(far, found.level, own.value))))
        way = jnp.where(
            passing, _sign(frozen(jnp.where(own.value == 0, own.drift, own.value))), way
        )
        new = stance._replace(mode=jnp.where(thrown | flipped | passing, way, stance.mode))

        def back(value: Array, held: Array, directions: Array) -> Array:
            return solve(own.response, -value, held, found.scale, lenient=True) @ directions

        # Where a switch loses its hold on its level's rate, it may yet hold the next derivative.
        shaken = frozen(self)._shaken(*frozen((t, y)), stance, leeway, stance.on)
        here, there = (_authority(each, stance) for each in (frozen(found), shaken))
        fading = (new.mode == Mode.SLIDING) & ~layout.holds & (here < abs(there - here))
        tangent = new.mode == Mode.TANGENT
        y += back(own.value, new.held & ~fading, own.pushes)
        new = new._replace(mode=jnp.where(fading, Mode.TANGENT, new.mode))
        y = jax.lax.cond(
            tangent.any(), lambda: y + back(found.level, tangent, own.lifts), lambda: y
        )

        level, slack = frozen((found.level, modes.slack))
        slack = jnp.where(thrown & ~far, 2 * abs(level), slack)
        if layout.is_round.any():
            seen = crowded_share(y) * jnp.sqrt(layout.squares(level))
            slack = jnp.where(layout.is_round, greater(seen, slack), slack)
        resting = tangent[layout.switches :, None]
        impulse = jnp.where(resting, frozen(own.pushes[layout.switches :]), stance.impulse)
        told = self._change(stance, new, thrown | flipped, jnp.zeros_like(thrown))
        change, surface = choose(modes.change > 0, (modes.change, modes.surface), told)
        change = jnp.where(passing.any(), _number(Change.CROSSES, change), change)
        # A root is rounded off over a time that a step can still resolve, as its derivative needs.
        blunt = greater(frozen(abs(found.speed) * instant(self.t1)) * _ROOT_ROUNDED, stance.blunt)
        modes = modes._replace(
            stance=new._replace(blunt=blunt, impulse=impulse),
            slack=slack,
            change=change,
            surface=surface,
        )
        forces = new.held @ abs(own.pushes) + (tangent @ abs(own.lifts)) * (LONGEST_STEP * self.t1)
        return y, modes, frozen(_ROUNDINGS * jnp.finfo(y.dtype).eps * leeway.step * forces)
