"""What a loop integrates, and what it holds between breaks."""

from typing import NamedTuple

from jaxtyping import Array, PyTree

from ._delay_line import DelayLine
from ._noise import Path
from ._sampling import Sampling


class State(NamedTuple):
    """What changes continuously. A sampled controller's state is in `Held` instead."""

    x: Array
    controller: PyTree
    actuator: Array | None


class Held(NamedTuple):
    """A loop's samples, or else the delay `lines` before and after its law; and the path of each
    noise in it.
    """

    sampling: Sampling | None
    lines: tuple[DelayLine | None, DelayLine | None]
    noise: list[Path]


def noise_levels(held: Held | None) -> tuple[Array, ...]:
    return () if held is None else tuple(path.draw.level for path in held.noise)
