"""Substitution and derivatives of terms, and the bounds that tighten quadratically."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ._terms import Term, ordered


def substituted(roots: Sequence[Term], values: Mapping[Term, Term]) -> list[Term]:
    """`roots`, with each of the keys of `values` replaced at once."""
    made = dict(values)
    for term in ordered(roots, lambda term: term not in values):
        args = tuple(made[arg] for arg in term.args)
        made[term] = term if args == term.args else term.terms.make(term.op, *args)
    return [made[root] for root in roots]


def _root(x: Term) -> Term:
    return x.apply("sqrt")


# The derivative of each smooth function at x, where its value is y.
RATES: dict[str, Callable[[Term, Term], Term]] = {
    "square": lambda x, y: 2 * x,
    "inverse": lambda x, y: -(y * y),
    "sqrt": lambda x, y: 0.5 / y,
    "cbrt": lambda x, y: 1 / (y * y) / 3,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: x.apply("exp"),
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "erf": lambda x, y: (-(x * x)).apply("exp") / _root(x.terms.one.apply("atan")),
    "sin": lambda x, y: x.apply("cos"),
    "cos": lambda x, y: -x.apply("sin"),
    "asin": lambda x, y: 1 / _root(1 - x * x),
    "atan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: _root(1 + y * y),
    "tanh": lambda x, y: 1 - y * y,
    "asinh": lambda x, y: 1 / _root(1 + x * x),
    "acosh": lambda x, y: 1 / _root(x * x - 1),
    "atanh": lambda x, y: 1 / (1 - x * x),
}


def derivative(root: Term, variable: int) -> Term:
    """Over a box that holds a kink it encloses both sides, and over a jump it is undefined."""
    terms = root.terms
    known = terms.derivatives

    def rate(term: Term) -> Term:
        return known.get((term, variable), terms.zero)

    def is_new(term: Term) -> bool:
        return term.depends_on([variable]) and (term, variable) not in known

    for term in ordered([root], is_new):
        known[term, variable] = _chained(term, list(map(rate, term.args)), variable)
    return rate(root)


def _chained(term: Term, rates: list[Term], variable: int) -> Term:
    args = term.args
    if term.op in RATES:
        return RATES[term.op](args[0], term) * rates[0]
    match term.op:
        case "variable":
            return term.terms.one
        case "add":
            return rates[0] + rates[1]
        case "mul":
            return rates[0] * args[1] + args[0] * rates[1]
        case "pow":
            x, y = args
            return y * x.apply("pow", y - 1) * rates[0] + term * x.apply("log") * rates[1]
        case "abs":
            return args[0].apply("below").apply("select", -1, 1) * rates[0]
        case "min" | "max":
            picks = rates if term.op == "min" else rates[::-1]
            return (args[0] - args[1]).apply("below").apply("select", *picks)
        case "select":
            chosen = args[0].apply("select", *rates[1:])
            return (
                chosen + args[0].apply("steady", term) if args[0].depends_on([variable]) else chosen
            )
        case "below" | "floor":
            return term.apply("steady", term)
        case "along":
            return args[1] * rates[2] + (rates[0] if args[0].op == "along" else 0)
        case "steady":
            return term
        case "defined":
            return term.terms.zero
    return term.apply("unknown")


class Expansion(NamedTuple):
    """A term about the middle of a box: its value there, and its gradient over the box."""

    middle: Term
    gradient: list[Term]

    @classmethod
    def of(cls, root: Term, variables: Sequence[Term]) -> "Expansion":
        (middle,) = substituted([root], {x: x.apply("middle") for x in variables})
        return cls(middle, [derivative(root, x.value) for x in variables])

    def minus(self, factor: Term, other: "Expansion") -> "Expansion":
        pairs = zip(self.gradient, other.gradient, strict=True)
        return Expansion(self.middle - factor * other.middle, [a - factor * b for a, b in pairs])

    def enclosure(self, variables: Sequence[Term]) -> Term:
        offsets = [x - x.apply("middle") for x in variables]
        return self.middle + self.middle.terms.dot(self.gradient, offsets)


def mean_value(root: Term, variables: Sequence[Term]) -> Term:
    """`root`, with an enclosure whose excess falls as the square of the box's width."""
    return root.apply("both", Expansion.of(root, variables).enclosure(variables))
