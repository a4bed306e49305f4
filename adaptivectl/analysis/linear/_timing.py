"""Joins the linear models of a plant and a law, across their sampling and dead times.

A signal is held as a matrix, whose rows give its elements from the model's states and inputs.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from ..._errors import InputError

# The order of a dead time's Pade model, before it is raised to cover the loop's frequencies.
_LEAST_ORDER, _MOST_ORDER = 14, 100
# A pole with less damping than this may bring the loop near instability.
_RESONANT = 0.7
_MOST_IN_TRANSIT = 1000
_MOST_LIFTED = 200


class Model(NamedTuple):
    """`added` names the states that follow the loop's own. `period` is None in continuous time."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray
    added: tuple[str, ...] = ()
    period: float | None = None


class Halves(NamedTuple):
    """The slopes of (rates, command, measurement, outputs) by (states, command, measurement,
    inputs), where the plant takes the command and the law the measurement.

    **Attributes:** `slopes`, those in each sample until the law's tasks repeat; `in_law`, which
    states are the law's; `commands`, `sensors`, their names; and the hardware's three times, of
    which a `sample_time` of zero means none. With `is_discrete`, the plant's output at a sample
    is that under the sample's own command, unless there is dead time.
    """

    slopes: np.ndarray
    in_law: np.ndarray
    commands: Sequence[str]
    sensors: Sequence[str]
    is_discrete: bool
    sample_time: float
    delay: float
    sensor_delay: float

    def closed(self) -> Model:
        return (_sampled if self.sample_time else _continuous)(self, cut=False)

    def broken(self) -> Model:
        """L, cut at the command. Round the loop it is the same wherever the dead time lies."""
        lumped = self._replace(delay=self.delay + self.sensor_delay, sensor_delay=0.0)
        return (_sampled if self.sample_time else _continuous)(lumped, cut=True)

    @property
    def places(self) -> tuple[slice, ...]:
        """Those of the states, the command, the measurement and the rest, in rows and columns."""
        ends = np.cumsum([0, self.in_law.size, len(self.commands), len(self.sensors)]).tolist()
        return tuple(itertools.starmap(slice, itertools.pairwise([*ends, None])))

    @property
    def read(self) -> np.ndarray:
        """The positions of the sensors that the law uses."""
        return np.flatnonzero(self.slopes[..., self.places[2]].any(axis=(0, 1)))


def _basis(*sizes: int) -> list[np.ndarray]:
    return np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])


def split_model(states: np.ndarray, outputs: np.ndarray, *rest: Any) -> Model:
    size = len(states)
    return Model(states[:, :size], states[:, size:], outputs[:, :size], outputs[:, size:], *rest)


def _pade(delay: float, order: int, count: int) -> Model:
    """The all-pass Pade model of `count` dead times, from the continued fraction of tanh.

    Unlike a companion form, it is well conditioned at any order.
    """
    if not delay:
        return Model(np.zeros((0, 0)), np.zeros((0, count)), np.zeros((count, 0)), np.eye(count))
    ladder = np.eye(order, k=1) - np.eye(order, k=-1) + np.diag(np.arange(order) == 0)
    inverse = np.rint(np.linalg.inv(ladder))
    a, b = -2 * inverse * (2 * np.arange(order) + 1), 2 * inverse[:, :1]
    parts = a / delay, b / delay, -a[:1], 1 - b[:1]
    return Model(*(np.kron(np.eye(count), part) for part in parts))


def _pade_order(halves: Halves) -> int:
    """Enough for every frequency at which some phase lag would leave a pole lightly damped."""
    dead_time = halves.delay + halves.sensor_delay
    if not dead_time:
        return 0
    a, b, c, d, *_ = halves._replace(delay=0.0, sensor_delay=0.0).broken()
    lags = np.exp(-1j * np.linspace(0.1, np.pi - 0.1, 8))[:, None, None]
    poles = np.linalg.eigvals(a - b @ np.linalg.solve(np.eye(len(d)) + lags * d, lags * c))
    resonant = abs(poles)[poles.real > -_RESONANT * abs(poles)]
    return min(_LEAST_ORDER + int(resonant.max(initial=0) * dead_time), _MOST_ORDER)


def _continuous(halves: Halves, *, cut: bool) -> Model:
    (slopes,), (own, command, measured, rest) = halves.slopes, halves.places
    order, read, count = _pade_order(halves), halves.read, len(halves.commands)
    out, back = _pade(halves.delay, order, count), _pade(halves.sensor_delay, order, read.size)
    inputs = count if cut else slopes[:, rest].shape[1]
    sizes = halves.in_law.size, len(out.a), len(back.a), inputs
    # The command that acts and the measurement that is read are unknowns, until solved for.
    z, outward, backward, v, acting, reading = _basis(*sizes, count, read.size)
    signals = slopes[:, own] @ z + slopes[:, command] @ acting
    signals += slopes[:, measured][:, read] @ reading + (0 if cut else slopes[:, rest] @ v)
    sent, sensed = v if cut else signals[command], signals[measured][read]
    found = np.vstack([out.c @ outward + out.d @ sent, back.c @ backward + back.d @ sensed])
    known, feedback = np.hsplit(found, [sum(sizes)])
    solved = np.vstack([np.eye(sum(sizes)), _around(feedback, known)])
    rates = [signals[own], out.a @ outward + out.b @ sent, back.a @ backward + back.b @ sensed]
    added = _named("delay", halves.commands, order * bool(halves.delay))
    sensors = [halves.sensors[k] for k in read]
    added += _named("sensor_delay", sensors, order * bool(halves.sensor_delay))
    outputs = -signals[command] if cut else signals[rest]
    return split_model(np.vstack(rates) @ solved, outputs @ solved, added)


def _around(feedback: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Solves x = feedback x + known. Where no loop is algebraic, zeros stay exact."""
    solved = known + feedback @ known
    if not (feedback @ feedback).any():
        return solved
    return np.linalg.solve(np.eye(len(known)) - feedback, known)


def _named(kind: str, names: Sequence[str], count: int) -> tuple[str, ...]:
    return tuple(f"{kind}{k + 1}_{name}" for name in names for k in range(count))


def _in_samples(delay: float, period: float) -> tuple[int, float]:
    """The whole samples in a dead time, and the share of one more."""
    whole = math.floor(delay / period + 1e-9)
    share = delay / period - whole
    return whole, share if share > 1e-9 else 0.0


def _flow(a: np.ndarray, time: float) -> tuple[np.ndarray, np.ndarray]:
    """exp(a time), and its integral."""
    size = len(a)
    balanced, (scale, _) = scipy.linalg.matrix_balance(a * time, permute=False, separate=True)
    both = scipy.linalg.expm(np.block([[balanced, np.eye(size)], [np.zeros((size, 2 * size))]]))
    units = scale[:, None] / scale
    return both[:size, :size] * units, both[:size, size:] * units * time


def _sampled(halves: Halves, *, cut: bool) -> Model:
    """From just before one sample to just before the next at which all tasks are due."""
    own, command, measured, rest = halves.places
    first, law, period, read = halves.slopes[0], halves.in_law, halves.sample_time, halves.read
    count, samples = len(halves.commands), len(halves.slopes)
    late, switch = _in_samples(halves.delay, period)
    stale, early = _in_samples(halves.sensor_delay, period)
    at_once = halves.is_discrete and not halves.delay + halves.sensor_delay
    direct = first[measured, command][read].any() and not at_once
    sent_kept, sensed_kept = late + bool(switch or direct), stale + bool(early)
    _check_sizes(halves, sent_kept * count + sensed_kept * read.size, cut * samples * count)
    inputs = samples * count if cut else first[:, rest].shape[1]
    z, sent, sensed, v = _basis(law.size, sent_kept * count, sensed_kept * read.size, inputs)
    # Both queues run from the newest to the oldest.
    sent = sent.reshape(count, sent_kept, z.shape[1]).swapaxes(0, 1)
    sensed = sensed.reshape(read.size, sensed_kept, z.shape[1]).swapaxes(0, 1)
    pushed = 0 if cut else first[:, rest] @ v
    instant = (1 - early) % 1 if sensed_kept else None
    times = sorted({0.0, switch, instant or 0.0, 1.0})
    plant = first[own, own][np.ix_(~law, ~law)]
    flows = [_flow(plant, (end - begin) * period) for begin, end in itertools.pairwise(times)]

    def plant_side(acting: np.ndarray) -> np.ndarray:
        return first[:, own] @ z + first[:, command] @ acting + pushed

    def waiting(age: int) -> np.ndarray:
        """A command that is older than those kept moves nothing that is asked for."""
        return sent[age] if age < len(sent) else np.zeros((count, z.shape[1]))

    outputs = []
    for sample, slopes in enumerate(halves.slopes):
        newest = v[sample * count : (sample + 1) * count] if cut else 0 * waiting(0)
        for _ in range(count + 1 if at_once else 1):  # each pass settles one more command
            acting = newest if at_once else waiting(late)
            reading = sensed[-1] if sensed_kept else plant_side(acting)[measured][read]
            acted = slopes[:, own] @ z + slopes[:, measured][:, read] @ reading
            acted += 0 if cut else slopes[:, rest] @ v
            newest = newest if cut else acted[command]
        sent = np.concatenate([newest[None], sent])
        if cut or not sample:
            outputs.append(-acted[command] if cut else plant_side(sent[late + (switch > 0)])[rest])
        for begin, (carried, integral) in zip(times, flows, strict=False):
            if begin == instant:
                taken = plant_side(waiting(late + (begin <= switch)))[measured][read]
                sensed = np.concatenate([taken[None], sensed[:-1]])
            drive = first[:, command] @ sent[late + (begin < switch)] + pushed
            z[~law] = carried @ z[~law] + integral @ drive[own][~law]
        z[law] += period * acted[own][law]
        sent = sent[:-1]
    queues = (queue.swapaxes(0, 1).reshape(-1, z.shape[1]) for queue in (sent, sensed))
    added = _named("delay", halves.commands, sent_kept)
    added += _named("sensor_delay", [halves.sensors[k] for k in read], sensed_kept)
    return split_model(np.vstack([z, *queues]), np.vstack(outputs), added, period * samples)


def _check_sizes(halves: Halves, in_transit: int, lifted: int) -> None:
    if in_transit > _MOST_IN_TRANSIT:
        raise InputError(
            f"A dead time of {halves.delay + halves.sensor_delay:g} holds {in_transit:,} numbers "
            f"in transit, and a linear model at most {_MOST_IN_TRANSIT:,}. Sampling that fast "
            "hardly matters: leave out sample_time, and add half of it to the delay."
        )
    if len(halves.slopes) > 1 and lifted > _MOST_LIFTED:
        raise InputError(
            f"The law gives {lifted:,} commands before its tasks repeat, and a broken loop has at "
            f"most {_MOST_LIFTED} inputs. Give tasks that are fewer samples apart."
        )
