"""The list of a run's events."""

import enum
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._system import is_traced

_ROWS_SHOWN = 20


class Change(enum.IntEnum):
    """What happens at an event. A body whose impacts crowd together then `SLIDES`, or rests."""

    NONE = 0
    CROSSES = 1
    SLIDES = 2
    LEAVES = 3
    RESET = 4


class Events(eqx.Module):
    """A run's events in order: the time `t` of each, its `change` and its `surface`.

    Surfaces are numbered from 0: signs and ratios as the model meets them, then comparisons, then
    resets. `count` is how many events there were, of which a limited number are listed. Under
    `jax.jit` and `jax.vmap` the list is padded with NaN times.
    """

    t: Array
    change: Array
    surface: Array
    count: Array

    @classmethod
    def none(cls, room: int, like: Array) -> Self:
        zeros = jnp.zeros_like(like, shape=(*like.shape, room))
        return cls(zeros + jnp.nan, zeros, zeros, jnp.zeros_like(like))

    def adding(self, t: Array, change: Array, surface: Array) -> Self:
        happened = change != Change.NONE
        here = happened & (jnp.arange(self.t.size) == self.count)
        pairs = zip((t, change, surface), (self.t, self.change, self.surface), strict=True)
        t, change, surface = (jnp.where(here, *pair) for pair in pairs)
        return type(self)(t, change, surface, self.count + happened)

    def listed(self) -> Self:
        """With whole numbers as such and, where its length is known, no padding."""
        whole: Any = [v.astype(int) for v in (self.change, self.surface, self.count)]
        end = None if is_traced(whole) or self.t.ndim > 1 else int(whole[2])
        return type(self)(self.t[:end], whole[0][:end], whole[1][:end], whole[2])

    def __len__(self) -> int:
        return len(self.t)

    def __repr__(self) -> str:
        if is_traced(self) or self.t.ndim > 1:
            return f"Events(t: {self.t.shape})"
        columns = (np.asarray(v[:_ROWS_SHOWN]) for v in (self.t, self.change, self.surface))
        rows = [
            f"  t = {t:<12.7g} {Change(change).name.lower():8} surface {surface}"
            for t, change, surface in zip(*columns, strict=True)
        ]
        more = ["  ..."] * (int(self.count) > len(rows))
        return "\n".join([f"{int(self.count):,} events", *rows, *more])
