"""What is kept of the error's course through a run, and what that shows at the end.

Each element of the error is compared only with itself at other times, so nothing here has units.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ...engine import choose_lazily, greater, lesser
from ..measuring._metric import Interval

# The shares of the run at which a new window begins.
_EARLIER, _BEFORE, LAST = 0.6, 0.8, 0.9
# Within a window, a change below the first share is rest. Between windows, the error must fall
# to the second share, or rise by the third, to show through a sampled oscillation.
_FLAT, _FALLEN, _RISEN = 0.01, 0.9, 1.1
# Ratios of the last tenth to the one before that noise, and a lobe after a zero, cannot explain.
_RISEN_IN_NOISE, _RISEN_FROM_A_ZERO = 2.0, 4.0
# Growth without bound is this far above the start, and this much in each of the last two tenths.
_FAR, _GROWTH, _FAST_GROWTH = 1e3, 1.5, 10.0
# Faster than in proportion to time, over the last fifth.
_POWER_GROWTH = 1.3


class Trend(enum.IntEnum):
    """What the error was doing at the end of a run, which says why one is `UNDECIDED`.

    `NONE` is for a run that ended early. `RESTING` is at zero only if the run converged.
    """

    NONE = 0
    FALLING = 1
    RESTING = 2
    OSCILLATING = 3
    GROWING = 4


class _Range(NamedTuple):
    low: Array
    high: Array

    def including(self, value: Array) -> "_Range":
        return _Range(lesser(value, self.low), greater(value, self.high))

    @property
    def size(self) -> Array:
        return greater(self.high, -self.low)

    @property
    def least(self) -> Array:
        """The least size, or less than zero if the sign changes."""
        return greater(self.low, -self.high)

    @property
    def swings(self) -> Array:
        """Whether it holds about half a period or more, and so shows an oscillation's size."""
        return -2 * self.least > self.size


class Course(NamedTuple):
    """The error's range in the current window and the one `before`, and its size in the one
    `earlier`. `inner` has the size of each state when the last two windows began.
    """

    now: _Range
    before: _Range
    earlier: Array
    inner: tuple[Array, Array]
    due: Array

    @classmethod
    def start(cls, error: Array, inner: Array, t1: Array) -> "Course":
        point = _Range(error, error)
        return cls(point, point, abs(error), (inner, inner), _EARLIER * t1)

    def after(
        self,
        step: Interval,
        t1: Array,
        first: Array,
        last: Array,
        inner: list[Array],
        *,
        may_jump: bool,
    ) -> "Course":
        """After a step in which the error went from `first` to `last`, and the sizes of the
        states from one of `inner` to the other.
        """
        due = jnp.where(self.due < (_BEFORE + LAST) / 2 * t1, LAST * t1, jnp.inf)
        due = jnp.where(self.due < (_EARLIER + _BEFORE) / 2 * t1, _BEFORE * t1, due)
        fraction = (self.due - step.t0) / (step.t1 - step.t0)
        edge, size = (a + (b - a) * fraction for a, b in ((first, last), inner))
        closed = self.now.including(edge)
        opened = Course(_Range(edge, edge), closed, self.before.size, (self.inner[1], size), due)
        course = self._replace(now=self.now.including(first)) if may_jump else self
        course = choose_lazily(step.t1 > self.due, opened, course)
        return course._replace(now=course.now.including(last))

    def growing(self, error: Array, *, noisy: bool) -> Array:
        """For each element, whether it is growing. `error` is its last value."""
        last, before = self.now, self.before
        late = greater(last.size, before.size)
        if noisy:
            return late > _RISEN_IN_NOISE * self.earlier
        swinging = last.swings & before.swings
        risen = last.size > jnp.where(swinging, _RISEN**2, _RISEN_FROM_A_ZERO) * before.size
        rising = (last.least > 0) & (before.least > 0) & (abs(error) >= last.size)
        return ~self.flat & ((late > _RISEN * self.earlier) | risen | rising)

    @property
    def flat(self) -> Array:
        return self.now.high - self.now.low <= _FLAT * self.now.size

    @property
    def falling(self) -> Array:
        fallen = self.now.size <= _FALLEN * greater(self.earlier, self.before.size)
        return ~self.flat & (fallen | (self.now.size <= (1 + _FLAT) * self.before.least))

    @property
    def resting(self) -> Array:
        """Whether each element stays to one side of zero, and gets no nearer."""
        return (self.now.least > 0) & ~self.falling

    def trend(self, growing: Array, open_: Array) -> Array:
        """From the elements that are `growing`, and those still `open_` to doubt."""
        falls = (self.falling | self.flat | ~open_).all()
        trend = jnp.where(falls, Trend.FALLING, Trend.OSCILLATING)
        trend = jnp.where((self.flat | ~open_).all(), Trend.RESTING, trend)
        return jnp.where(growing.any(), Trend.GROWING, trend)

    def grows_exponentially(self, start: Array, scale: Array) -> Array:
        """Whether some element of the error does, and is at its largest."""
        sizes = self.earlier, self.before.size, self.now.size
        return (_is_exponential(abs(start), *sizes) & (self.now.size >= _FALLEN * scale)).any()

    def grows_as_a_power(self, start: Array, scale: Array) -> Array:
        """Whether some element is far above its start, at its largest, and gathering speed."""
        size = self.now.size
        far = (start != 0) & (size >= _FAR * abs(start))
        return (far & (size >= _FALLEN * scale) & (size >= _POWER_GROWTH * self.earlier)).any()

    def inner_growth(self, start: Array, last: Array) -> tuple[Array, Array]:
        """Whether some state keeps growing by a good factor, and whether without bound."""
        first, second = self.inner
        steady = (first > 0) & (second > _GROWTH * first) & (last > _GROWTH * second)
        return steady.any(), _is_exponential(start, first, second, last).any()


def _is_exponential(start: Array, first: Array, second: Array, last: Array) -> Array:
    """From sizes a tenth of the run apart. A response to a late input soon slows down, and a
    quantity that began at zero has no size to be far above, so it must grow faster.
    """
    early, late = second / first, last / second
    least, far = lesser(early, late), (start > 0) & (last >= _FAR * start)
    # The rate of growth has fallen by under a quarter or, if it is fast, by under a half.
    steady = far & (least > _GROWTH) & (late * jnp.cbrt(late) >= early)
    return (first > 0) & (steady | ((least > _FAST_GROWTH) & (late * late >= early)))
