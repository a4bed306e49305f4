"""A search that needs no derivatives: CMA-ES, which reads only the order of each generation."""

from collections.abc import Generator

import numpy as np

from ._space import Space

_POPULATION, _FIRST_SPREAD = 16, 0.5
# With more numbers than this, a full covariance takes longer to learn than a search lasts.
_MOST_CORRELATED = 100
# It has converged when a generation is this narrow, or when many gain less than this share.
_NARROW, _STILL = 1e-3, 1e-4

# Yields each generation, and is sent a key for each point, of which lower is better.
Generations = Generator[list[np.ndarray], list[tuple[float, ...]], int]


def generations(
    space: Space, centre: np.ndarray, random: np.random.Generator, widening: float = 1.0
) -> Generations:
    """Returns how many there were. It ends at once on a plateau."""
    reach, patience = space.reach(centre), 10 + 3 * centre.size
    import cmaes  # here, as it loads scipy.stats, which reading a study should not wait for

    strategy = (cmaes.SepCMA if centre.size > _MOST_CORRELATED else cmaes.CMA)(
        centre / reach,
        _FIRST_SPREAD * widening,
        np.column_stack([space.low, space.high]) / reach[:, None],
        seed=int(random.integers(2**31)),
        population_size=max(_POPULATION, 4 + int(3 * np.log(centre.size))),
    )
    records: list[tuple[float, ...]] = []
    while True:
        points = np.array([strategy.ask() for _ in range(strategy.population_size)])
        keys = yield list(points * reach)
        order = sorted(range(len(points)), key=keys.__getitem__)
        strategy.tell([(points[k], place) for place, k in enumerate(order)])
        records.append(min(keys + records[-1:]))
        stalled = len(records) > patience and np.allclose(
            records[-patience - 1], records[-1], rtol=_STILL, atol=0
        )
        spread = points.std(axis=0) / np.maximum(abs(points).mean(axis=0), 1)
        if stalled or min(keys) == max(keys) or spread.max() < _NARROW:
            return len(records)
