"""How far a linear loop is from instability, read from its frequency response."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ._timing import Model

# A gain that is farther than this factor from one is not told from zero or infinity.
_FARTHEST = 1e6
# A pole is on the axis within this share of its size, and at zero within this of the fastest.
_ON_AXIS, _AT_ZERO = 1e-9, 1e-11
_PER_DECADE = 40
# Frequencies on each side of a lightly damped pole, in multiples of its distance from the axis.
_BESIDE = np.outer([-1, 1], [0.2, 0.6, 1.5, 4, 15, 100]).ravel()
_PARTS, _PASSES = np.linspace(0, 1, 17), 9
_MOST_PEAKS = 4
_NUMBERS_AT_ONCE = 2**21

# From frequencies to L at each, as a matrix over the samples in which the law's tasks repeat.
Response = Callable[[np.ndarray], np.ndarray]


class Margins(NamedTuple):
    """What a loop can stand at any one input, with its other inputs closed. An unstable loop has
    none: a `gain` of 1, a `phase` and a `delay` of 0, and an infinite `sensitivity`.

    **Attributes:**

    - `gain`: the factor by which the gain may rise or fall, whichever is less. `gain_range` has
      the least and the greatest multiple of it between which the loop is stable.
    - `phase`: the lag or lead that makes it unstable, in degrees, at the frequency `crossover`.
    - `delay`: the further dead time that does.
    - `sensitivity`: the peak of abs(1 / (1 + L)).
    """

    gain: float
    gain_range: tuple[float, float]
    phase: float
    crossover: float
    delay: float
    sensitivity: float


NO_MARGINS = Margins(1.0, (1.0, 1.0), 0.0, np.nan, 0.0, np.inf)


def margins_of(broken: Model, inputs: int) -> Margins:
    """Of a model of L, whose inputs are those of the plant in each sample in turn."""
    channels = np.arange(len(broken.d)) % inputs
    closed = _poles(_closed(broken, channels >= 0))
    each = [_at_one_input(_closed(broken, channels != k), closed) for k in range(inputs)]
    low, high = max(m.gain_range[0] for m in each), min(m.gain_range[1] for m in each)
    return min(each, key=lambda m: m.phase)._replace(
        gain=min(m.gain for m in each),
        gain_range=(low, high),
        delay=min(m.delay for m in each),
        sensitivity=max(m.sensitivity for m in each),
    )


def growth_of(broken: Model) -> float:
    """The fastest rate at which a mode of the closed loop grows. Free weights do not count."""
    poles = _poles(_closed(broken, np.ones(len(broken.d), bool)))
    return float(_rates(poles[~_at_zero(poles, broken)], broken).real.max(initial=-np.inf))


def _closed(model: Model, shut: np.ndarray) -> Model:
    """The model with negative feedback round the inputs that are `shut`."""
    a, b, c, d = model[:4]
    if not shut.any():
        return model
    size, whole = len(a), np.block([[a, b], [c, d]])
    gone = np.append(np.zeros(size, bool), shut)
    fed = np.linalg.solve(np.eye(shut.sum()) + d[shut][:, shut], whole[gone][:, ~gone])
    left = whole[~gone][:, ~gone] - whole[~gone][:, gone] @ fed
    (a, b), (c, d) = (np.hsplit(rows, [size]) for rows in np.vsplit(left, [size]))
    return model._replace(a=a, b=b, c=c, d=d)


def _poles(model: Model) -> np.ndarray:
    """If sampled they are z - 1, which keeps the digits of the slow ones."""
    return np.linalg.eigvals(model.a - bool(model.period) * np.eye(len(model.a))).astype(complex)


def _rates(poles: np.ndarray, model: Model) -> np.ndarray:
    """The poles in s."""
    return np.log(poles + (1 + 1e-300j)) / model.period if model.period else poles


def _at_zero(poles: np.ndarray, model: Model) -> np.ndarray:
    return abs(poles) <= _AT_ZERO * (1 if model.period else abs(poles).max(initial=0))


def _at_one_input(model: Model, closed: np.ndarray) -> Margins:
    rates, at_zero = _rates(closed, model), _at_zero(closed, model)
    on_axis = at_zero | (abs(rates.real) <= _ON_AXIS * abs(rates))
    if (rates.real[~on_axis] > 0).any():
        return NO_MARGINS
    # A pole on the axis is harmless only if the loop does not move it, as with a free weight.
    opened, slowest = _poles(model), abs(closed[~at_zero]).min(initial=np.inf)
    for pole in closed[on_axis]:
        nearest = np.argmin(abs(opened - pole))
        if abs(opened[nearest] - pole) > (
            1e-6 * abs(pole) + 1e-3 * slowest * (abs(pole) < slowest)
        ):
            return NO_MARGINS
        opened = np.delete(opened, nearest)
    if on_axis.all():
        closed, opened = (np.array([-1.0 + 0j]),) * 2  # L is a constant
    else:
        closed = closed[~on_axis]
    response = _response(model, np.sort(closed), np.sort(opened))
    grid = _grid(_rates(closed, model), _rates(opened, model), model.period)
    with np.errstate(all="ignore"):
        return _read(response, grid, model)


def _response(model: Model, closed: np.ndarray, opened: np.ndarray) -> Response:
    def points(frequencies: np.ndarray) -> np.ndarray:
        return np.expm1(1j * frequencies * model.period) if model.period else 1j * frequencies

    def single(at: np.ndarray) -> np.ndarray:
        # 1 + L is the ratio of the closed loop's characteristic polynomial to the open one's.
        ratio = np.prod((at[:, None] - closed) / (at[:, None] - opened), axis=1)
        return ((1 + model.d) * ratio[:, None, None]) - 1

    def lifted(at: np.ndarray) -> np.ndarray:
        identity = np.eye(len(model.a))
        shifted = at[:, None, None] * identity - (model.a - identity)
        return model.c @ np.linalg.solve(shifted, model.b) + model.d

    function, cost = (single, len(model.a)) if len(model.d) == 1 else (lifted, model.a.size)

    def response(frequencies: np.ndarray) -> np.ndarray:
        parts = np.array_split(points(frequencies), 1 + frequencies.size * cost // _NUMBERS_AT_ONCE)
        return np.concatenate([function(part) for part in parts])

    return response


def _grid(closed: np.ndarray, opened: np.ndarray, period: float | None) -> np.ndarray:
    """Frequencies between any two of which the response does little."""
    poles = np.concatenate([closed, opened])
    slowest = abs(closed).min()
    low, top = slowest / 1e3, np.pi / period if period else 1e3 * abs(poles).max()
    low = min(low, top / 1e3)
    light = poles[(poles.imag > 0) & (abs(poles.real) < abs(poles) / 2)]
    widths = np.maximum(abs(light.real), _ON_AXIS * abs(light))
    grid = np.concatenate(
        [
            np.geomspace(low, top, int(_PER_DECADE * np.log10(top / low))),
            np.geomspace(low / 1e6, low, 24, endpoint=False),
            (light.imag[:, None] + widths[:, None] * _BESIDE).ravel(),
        ]
    )
    return np.unique(grid[(grid >= low / 1e6) & (grid <= top)])


def _loci(matrices: np.ndarray) -> np.ndarray:
    """The eigenvalues of L. A gain k makes the loop unstable as one of them passes -1 / k."""
    if matrices.shape[-1] == 1:
        return matrices[:, 0]
    return np.linalg.eigvals(np.nan_to_num(matrices, posinf=0, neginf=0))


def _read(response: Response, grid: np.ndarray, model: Model) -> Margins:
    matrices = response(grid)
    loci = _loci(matrices)

    def matters(loci: np.ndarray) -> np.ndarray:
        return (abs(loci) > 1 / _FARTHEST) & (abs(loci) < _FARTHEST)

    def crossings(side: Callable[[np.ndarray], np.ndarray], wanted: np.ndarray) -> np.ndarray:
        """Where the number of loci on one `side` changes, in the `wanted` gaps of the grid."""
        gaps = np.flatnonzero(wanted & (np.diff(side(loci).sum(axis=1)) != 0))
        low, high, rows = grid[gaps], grid[gaps + 1], np.arange(gaps.size)
        for _ in range(_PASSES if gaps.size else 0):
            tried = low[:, None] + (high - low)[:, None] * _PARTS
            counts = side(_loci(response(tried.ravel()))).sum(axis=1).reshape(tried.shape)
            after = np.argmax(counts != counts[:, :1], axis=1).clip(1)
            low, high = tried[rows, after - 1], tried[rows, after]
        return low

    leftward = (matters(loci) & (loci.real < 0)).any(axis=1)
    turns = crossings(lambda at: (at.imag > 0) & matters(at), leftward[1:] | leftward[:-1])
    ends = loci[[0, -1]] if model.period else np.append(loci[0], model.d)
    real = np.append(_loci(response(turns)), ends)
    gains = -1 / real.real[matters(real) & (real.real < 0) & (abs(real.imag) < 1e-4 * abs(real))]
    low, high = gains[gains < 1].max(initial=0), gains[gains >= 1].min(initial=np.inf)

    frequencies = crossings(lambda at: abs(at) > 1, np.array(True))
    lags, felt = _lags(response(frequencies), frequencies, model.period)
    phases = np.degrees(np.minimum(lags, 2 * np.pi - lags))
    # With a gain of one or more at infinite frequency, any dead time is too much.
    delays = [*(lags / felt), np.inf if model.period or abs(model.d) < 1 else 0]
    return Margins(
        float(min(high, 1 / low)),
        (float(low), float(high)),
        float(phases.min(initial=np.inf)),
        float(felt[phases.argmin()]) if phases.size else np.nan,
        float(min(delays)),
        _peak(response, grid, matrices if model.period else np.vstack([matrices, model.d[None]])),
    )


def _lags(matrices: np.ndarray, at: np.ndarray, period: float | None) -> tuple[np.ndarray, ...]:
    """The lag that takes each crossover to -1, and the frequency of the signal that is lagged."""
    values, vectors = np.linalg.eig(matrices)
    rows, nearest = np.arange(at.size), np.argmin(abs(abs(values) - 1), axis=1)
    lags, samples = (np.angle(values[rows, nearest]) + np.pi) % (2 * np.pi), values.shape[1]
    if not period or samples == 1:
        return lags, at
    # A slow task aliases frequencies to one another. The command's strongest one is taken.
    turned = np.exp(-1j * np.outer(at, np.arange(samples)) * period / samples)
    strongest = abs(np.fft.fft(vectors[rows, :, nearest] * turned)).argmax(axis=1)
    felt = at + 2 * np.pi * np.fft.fftfreq(samples, period / samples)[strongest]
    return np.where(felt < 0, 2 * np.pi - lags, lags), abs(felt)


def _peak(response: Response, grid: np.ndarray, matrices: np.ndarray) -> float:
    def sensitivity(matrices: np.ndarray) -> np.ndarray:
        if matrices.shape[-1] == 1:
            return np.nan_to_num(1 / abs(1 + matrices[:, 0, 0]))
        return 1 / np.linalg.svdvals(np.eye(matrices.shape[-1]) + matrices)[:, -1]

    sizes = sensitivity(matrices)
    inner = sizes[1 : grid.size - 1]
    tops = 1 + np.flatnonzero((inner >= sizes[: grid.size - 2]) & (inner >= sizes[2 : grid.size]))
    tops = tops[np.argsort(-sizes[tops])[:_MOST_PEAKS]]
    low, high, rows, peak = grid[tops - 1], grid[tops + 1], np.arange(tops.size), sizes.max()
    for _ in range(_PASSES // 2 + 1 if tops.size else 0):
        tried = low[:, None] + (high - low)[:, None] * _PARTS
        sizes = sensitivity(response(tried.ravel())).reshape(tried.shape)
        best, peak = sizes.argmax(axis=1).clip(1, _PARTS.size - 2), max(peak, sizes.max())
        low, high = tried[rows, best - 1], tried[rows, best + 1]
    return float(peak)
