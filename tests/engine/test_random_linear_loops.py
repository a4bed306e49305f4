"""No label contradicts the eigenvalues. `python` on this file runs a larger sample."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import adaptivectl as ac
from adaptivectl import Outcome

STATES, T1 = 4, 100.0


class Switched(ac.Plant):
    """Linear about `rest`, with one matrix until `time` and another from then on."""

    first: ac.Real = np.zeros((STATES, STATES))
    second: ac.Real = np.zeros((STATES, STATES))
    rest: ac.Real = np.zeros(STATES)
    time: float = 0.0
    state_names, input_names = tuple(f"x{k}" for k in range(STATES)), ()

    def dynamics(self, t, x, u):
        return jnp.where(t < self.time, self.first, self.second) @ (x - self.rest)


def random_matrix(random, *, stable, stiff):
    """Real and complex modes, mixed. The growth or decay is from 1 to 300 e-folds in a run."""
    blocks = []
    for _ in range(STATES // 2):
        rates = -(10 ** random.uniform(-2, 0.5, 2))
        if stiff and not blocks:
            rates[1] = -(10 ** random.uniform(2, 6))
        elif not stable and len(blocks) == STATES // 2 - 1:
            rates[0] *= -1
        spin = 10 ** random.uniform(-1, 1.3)
        turning = random.random() < 0.5 and rates[1] > -100
        blocks.append([[rates[0], spin], [-spin, rates[0]]] if turning else np.diag(rates))
    basis = np.eye(STATES) + random.normal(size=(STATES, STATES)) * random.choice([0, 0.3, 1])
    return basis @ scipy.linalg.block_diag(*blocks) @ np.linalg.inv(basis)


def labelled(count, seed, **options):
    """The outcomes of random loops, and whether each is stable at first and in the end."""
    random, rows, stabilities = np.random.default_rng(seed), [], []
    for _ in range(count):
        stable, stiff, changes, offset = random.random(4) < (0.5, 0.3, 0.5, 0.3)
        second = random_matrix(random, stable=stable, stiff=stiff)
        first = random_matrix(random, stable=True, stiff=stiff) if changes else second
        units = 10 ** random.uniform(-9, 9, STATES)
        rest = offset * random.normal(size=STATES) * units
        matrices = (np.ravel(units[:, None] * matrix / units) for matrix in (first, second))
        start = rest + random.normal(size=STATES) * units
        rows.append(np.r_[*matrices, rest, rest, random.uniform(0.05, 0.6) * T1, start])
        stabilities.append(stable)
    cells = [f"[{i}, {j}]" for i in range(STATES) for j in range(STATES)]
    names = [f"plant.{matrix}{cell}" for matrix in ("first", "second") for cell in cells]
    names += [f"{vector}[{k}]" for vector in ("plant.rest", "target") for k in range(STATES)]
    starts = dict(
        zip([*names, "plant.time", *Switched.state_names], np.transpose(rows), strict=True)
    )
    loop = ac.ClosedLoop(Switched(), target=np.zeros(STATES))
    return ac.region_of_attraction(loop, ac.Points(starts), t1=T1, **options), np.array(stabilities)


def contradictions(found, stable):
    outcome = found["outcome"].values
    wrong = np.where(stable, outcome == Outcome.DIVERGED, outcome == Outcome.CONVERGED)
    return np.flatnonzero(wrong | (outcome == Outcome.FAILED))


@pytest.mark.parametrize("seed", [0, 1])
def test_no_label_contradicts_the_eigenvalues(seed):
    found, stable = labelled(200, seed)
    assert not contradictions(found, stable).size
    # It must also decide: about half of these loops have the time to show what they are.
    assert (found["outcome"][stable] == Outcome.CONVERGED).mean() > 0.15
    assert (found["outcome"][~stable] == Outcome.DIVERGED).mean() > 0.3
    assert found.attrs["stiff_runs"] > 20


if __name__ == "__main__":
    found, stable = labelled(10_000, seed=2)
    for name, chosen in (("stable", stable), ("unstable", ~stable)):
        print(name, {o.name: int((found["outcome"][chosen] == o).sum()) for o in Outcome})
    print("contradictions:", len(contradictions(found, stable)))
