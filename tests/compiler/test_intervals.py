"""Every interval operation encloses mpmath's value."""

import itertools
import os

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy import special

from adaptivectl.compiler import Unsupported
from adaptivectl.compiler.targets import intervals
from adaptivectl.compiler.targets.intervals._operations import OPERATIONS

CASES = 150


def of_the_first(function):
    return lambda x, y: function(x)


def clipped(x):
    return mp.mpf(min(max(x, -1), 2))


# Each is a function of two numbers, in JAX and in mpmath.
FUNCTIONS = {
    **{
        name: (of_the_first(getattr(jnp, name)), of_the_first(getattr(mp, name)))
        for name in (
            *("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos"),
            *("atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "sign"),
        )
    },
    "add": (lambda x, y: x + y,) * 2,
    "sub": (lambda x, y: x - y,) * 2,
    "mul": (lambda x, y: x * y,) * 2,
    "div": (lambda x, y: x / y,) * 2,
    "third": (lambda x, y: x / 3,) * 2,
    "square": (lambda x, y: x * x,) * 2,
    "cube": (lambda x, y: x**3 - y**-2,) * 2,
    "pow": (lambda x, y: x**y,) * 2,
    "root": (lambda x, y: abs(x) ** 1.5 + abs(y) ** 0.3,) * 2,
    "abs": (lambda x, y: abs(x),) * 2,
    "max": (jnp.maximum, max),
    "min": (jnp.minimum, min),
    "clip": (lambda x, y: jnp.clip(x, -1, 2), lambda x, y: clipped(x)),
    "relu": (lambda x, y: jax.nn.relu(x) * y, lambda x, y: max(x, 0) * y),
    "where": (
        lambda x, y: jnp.where((x > y) & ~(x > 2) | (y < -3), jnp.sin(x), y * y),
        lambda x, y: mp.sin(x) if y < x <= 2 or y < -3 else y * y,
    ),
    "jumps": (
        lambda x, y: jnp.where(x > 0.5, 2.0, 0.0) - jnp.where(x > 0.5, 0.0, 1.0),
        lambda x, y: mp.mpf(2 if x > 0.5 else -1),
    ),
    "powers": (lambda x, y: (1 + y * y) ** x - 2**x - (2 + x * x) ** (x / 4),) * 2,
    "mask": (lambda x, y: (x > 0.5) * y + (y < 1), lambda x, y: (x > 0.5) * y + (y < 1)),
    "round": (lambda x, y: jnp.round(x), lambda x, y: mp.nint(x)),
    "trunc": (lambda x, y: jnp.trunc(x), lambda x, y: mp.mpf(int(x))),
    "mod": (lambda x, y: x % 2.5, lambda x, y: x % 2.5),
    "cbrt": (lambda x, y: jnp.cbrt(x), lambda x, y: mp.sign(x) * mp.cbrt(abs(x))),
    "exp2": (lambda x, y: jnp.exp2(x), lambda x, y: 2**x),
    "log2": (lambda x, y: jax.lax.log2(x), lambda x, y: mp.log(x, 2)),
    "atan2": (jnp.arctan2, mp.atan2),
    "logistic": (lambda x, y: jax.nn.sigmoid(x), lambda x, y: 1 / (1 + mp.exp(-x))),
    "erf": (lambda x, y: special.erf(x), lambda x, y: mp.erf(x)),
    "erfc": (lambda x, y: special.erfc(x), lambda x, y: 1 - mp.erf(x)),
    "index": (
        lambda x, y: jnp.arange(40.0)[jnp.clip(jnp.floor(x).astype(int), 0, 39)] * y,
        lambda x, y: min(max(mp.floor(x), 0), 39) * y,
    ),
    "solve": (
        lambda x, y: jnp.linalg.solve(jnp.array([[x, 1], [2, y]]), jnp.ones(2))[0],
        lambda x, y: (y - 1) / (x * y - 2),
    ),
}


def read(function):
    terms = intervals.Terms()
    variables = [terms.variable(0), terms.variable(1)]
    (value,), (guard,) = intervals.read(lambda v: function(*v), variables)
    return value, guard, variables


def boxes(seed):
    """Points, slivers and wide boxes, at ordinary, awkward and extreme places."""
    random = np.random.default_rng(seed)
    shape = (CASES, 2)
    places = [
        random.uniform(-1, 1, shape),
        random.uniform(-6, 6, shape),
        random.integers(-2, 3, shape),
        random.integers(-2000, 2000, shape) * np.pi / 2,
        random.normal(size=shape) * 10 ** random.uniform(-12, 7, shape),
        random.normal(size=shape) * 10 ** random.uniform(-320, -100, shape),
    ]
    low = np.choose(random.integers(len(places), size=shape), places)
    high = low + random.integers(2, size=shape) * 10 ** random.uniform(-15, 1, shape)
    inside = np.clip(low + random.random(shape) * (high - low), low, high)
    return low, high, (low, high, inside)


def exactly(function, point):
    try:
        value = function(*map(mp.mpf, point))
    except (ZeroDivisionError, ValueError, TypeError):
        return None
    return value if not isinstance(value, mp.mpc) and mp.isfinite(value) else None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_enclose_the_exact_value(name):
    function, exact = FUNCTIONS[name]
    value, guard, variables = read(function)
    outputs = [value + guard, intervals.mean_value(value + guard, variables)]
    low, high, points = boxes(list(FUNCTIONS).index(name))
    lower, upper = intervals.Tape(outputs, variables)(low, high)
    known = np.flatnonzero(~np.isnan(lower[0]))
    assert len(known) > CASES / 8
    with mp.workprec(1200):
        for k in known:
            for point in points:
                truth = exactly(exact, point[k])
                assert truth is not None, point[k]
                assert lower[:, k].max() <= truth <= upper[:, k].min(), point[k]


def test_every_native_operation_is_among_those_tested():
    reached = {"same", "hull", "along", "unknown"}  # the tape's own, and those of slopes
    for function, _ in FUNCTIONS.values():
        value, guard, variables = read(function)
        parts = intervals.ordered([intervals.mean_value(value + guard, variables)])
        reached |= {term.op for term in parts}
    assert reached >= OPERATIONS.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("centre", [(0.0, 0.0), (0.375, 1.25), (1.75, -0.5)])
def test_slopes_account_for_the_whole_change(name, centre):
    function, exact = FUNCTIONS[name]
    value, guard, (x, y) = read(function)
    value, guard = intervals.substituted([value, guard], {x: x + centre[0], y: y + centre[1]})
    one, zero = x.terms.one, x.terms.zero
    slopes = intervals.Slopes([value, guard], {x: [one, zero], y: [zero, one]})
    rebuilt = slopes.at_zero[value] + x.terms.dot(slopes(value), (x, y))
    points = np.random.default_rng(0).integers(-300, 300, (20, 2)) / 128 + 2**-10
    tape = intervals.Tape([rebuilt + guard + slopes.at_zero[guard]], (x, y))
    (lower,), (upper,) = tape(points, points)
    with mp.workprec(200):
        for k in np.flatnonzero(~np.isnan(lower)):
            assert lower[k] <= exactly(exact, points[k] + centre) <= upper[k]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_mean_value_forms_of_slopes_enclose_the_secant(name):
    """The slope is along x, from a start that moves with y."""
    function, exact = FUNCTIONS[name]
    value, guard, (x, y) = read(function)
    value, guard = intervals.substituted([value, guard], {x: x + y, y: y.terms.number(1.25)})
    slopes = intervals.Slopes([value, guard], {x: [x.terms.one]})
    secant = intervals.mean_value(slopes(value)[0], (x, y)) + guard + slopes.at_zero[guard]
    random = np.random.default_rng(1)
    low = random.uniform(-1, 1.5, (40, 2))
    high = low + 10 ** random.uniform(-3, -0.5, (40, 2))
    (lower,), (upper,) = intervals.Tape([secant], (x, y))(low, high)
    with mp.workprec(200):
        for k in np.flatnonzero(~np.isnan(lower)):
            for step, start in itertools.product(*zip(low[k], high[k], strict=True)):
                step, start, other = map(mp.mpf, (step, start, 1.25))
                rise = exact(start + step, other) - exact(start, other)
                assert mp.mpf(lower[k]) - 1e-50 <= rise / step <= mp.mpf(upper[k]) + 1e-50


def random_formula(random, depth):
    """A function of x, y and the position of a library in the pairs of `FUNCTIONS`."""
    if depth == 0 or random.random() < 0.15:
        a, b, c = random.choice([0, 0, 1, -1, 0.5, 2], 3).tolist()
        return lambda x, y, library: a * x + b * y + c / 2
    name = random.choice([*FUNCTIONS, *["add", "sub", "mul"] * 8, *["where", "clip", "abs"] * 2])
    left = random_formula(random, depth - 1)
    right = left if random.random() < 0.2 else random_formula(random, depth - 1)
    return lambda x, y, library: FUNCTIONS[name][library](left(x, y, library), right(x, y, library))


@pytest.mark.parametrize("seed", range(int(os.environ.get("ADAPTIVECTL_TEST_SEEDS", 40))))
def test_every_form_of_a_random_formula_encloses_it(seed):
    random = np.random.default_rng(seed)
    formula = random_formula(random, 3)
    value, guard, variables = read(lambda x, y: formula(x, y, 0) * (x - y) * (x + y / 2))
    one, zero, (x, y) = value.terms.one, value.terms.zero, variables
    slopes = intervals.Slopes([value, guard], {x: [one, zero], y: [zero, one]})
    tightened = [intervals.mean_value(slope, variables) for slope in slopes(value)]
    form = slopes.form(value)
    entries = (
        intervals.mean_value(m, variables) * variables[i] * variables[j]
        for (i, j), m in form.items()
    )
    forms = [
        intervals.mean_value(value, variables),
        intervals.multiplied_out(value),
        *intervals.collected([value]),
        value.terms.dot(tightened, variables) + slopes.at_zero[guard],
        value.terms.total(entries),
    ]
    low = random.integers(-12, 12, (24, 2)) / 8
    high = low + 2.0 ** random.integers(-12, 0, low.shape)
    lower, upper = intervals.Tape([each + guard for each in forms], variables)(low, high)
    with mp.workprec(300):
        for k in np.flatnonzero(~np.isnan(lower).all(axis=0)):
            point = low[k] + random.random(2) * (high[k] - low[k])
            truth = exactly(lambda x, y: formula(x, y, 1) * (x - y) * (x + y / 2), point)
            if truth is None:  # which is right only if the undefined part goes unused
                assert np.isfinite(formula(*jnp.asarray(point), 0))
                continue
            assert mp.mpf(np.nanmax(lower[:, k])) - 1e-70 <= truth
            assert truth <= mp.mpf(np.nanmin(upper[:, k])) + 1e-70


def test_the_mean_value_form_tightens_quadratically():
    value, _, variables = read(lambda x, y: jnp.sin(x * y) - x * y + jnp.exp(x) - x)
    tape = intervals.Tape([intervals.mean_value(value, variables)], variables)
    halves = np.array([[1e-2], [1e-3]])
    (lower,), (upper,) = tape(np.arange(2) - halves, np.arange(2) + halves)
    assert (upper - lower)[0] / (upper - lower)[1] == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize("low", [-1.0, 0.0])
def test_a_switch_takes_both_sides_on_its_surface(low):
    value, _, variables = read(lambda x, y: jnp.sign(x))
    lower, upper = intervals.Tape([value], variables)(np.array([[low, 0]]), np.zeros((1, 2)))
    assert (lower.item(), upper.item()) == (-1, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: 0 * jnp.sqrt(x),
        lambda x, y: jnp.log(x) - jnp.log(x),
        lambda x, y: jnp.where(jnp.isnan(jnp.sqrt(x)), 1.0, 2.0),
        lambda x, y: 0 / (x + 1.5),
        lambda x, y: jnp.where(x < -1, jnp.nan, y),
    ],
)
def test_what_is_undefined_stays_so_when_algebra_removes_it(function):
    value, guard, variables = read(function)
    low = np.array([[-2.0, 0], [1, 0]])
    (lower,), _ = intervals.Tape([value + guard], variables)(low, low + 1)
    assert np.isnan(lower).tolist() == [True, False]


def test_terms_survive_being_written():
    value, guard, _ = read(FUNCTIONS["solve"][0])
    assert value.terms.parsed(value.terms.written([value, guard])) == [value, guard]


def test_threads_give_the_same_ends():
    value, _, variables = read(FUNCTIONS["where"][0])
    low = np.random.default_rng(0).normal(size=(100_001, 2))
    alone, shared = (intervals.Tape([value], variables, n)(low, low + 0.1) for n in (1, 3))
    np.testing.assert_array_equal(alone, shared)


def test_work_on_bits_is_refused():
    with pytest.raises(Unsupported, match="bitcast"):
        read(lambda x, y: jax.lax.bitcast_convert_type(x, jnp.int64).astype(float))
