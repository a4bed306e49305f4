"""Terms multiplied out or gathered, so that whatever cancels exactly is gone."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from ._terms import Term, ordered

# The coefficient of each product of factors, which are variables and whatever is not arithmetic.
Polynomial = dict[tuple[Term, ...], Fraction]
_MOST_PRODUCTS = 50_000
_ARITHMETIC = ("add", "mul", "square")


def monomials(root: Term) -> Polynomial | None:
    """None if there would be too many."""
    made: dict[Term, Polynomial] = {}

    def of(term: Term) -> Polynomial:
        if term.is_number:
            return {(): term.value} if term.value else {}
        return made.get(term, {(term,): Fraction(1)})

    work = 0
    for term in ordered([root], lambda term: term.op in _ARITHMETIC):
        left, right = of(term.args[0]), of(term.args[-1])
        work += len(left) + len(right) if term.op == "add" else len(left) * len(right)
        if work > _MOST_PRODUCTS:
            return None
        products = ((_joined(a, b), p * q) for a, p in left.items() for b, q in right.items())
        sums: Polynomial = defaultdict(Fraction)
        for factors, value in [*left.items(), *right.items()] if term.op == "add" else products:
            sums[factors] += value
        made[term] = {factors: value for factors, value in sums.items() if value}
    return of(root)


def _joined(left: tuple[Term, ...], right: tuple[Term, ...]) -> tuple[Term, ...]:
    return tuple(sorted(left + right, key=lambda term: term.index))


def multiplied_out(root: Term) -> Term:
    if (polynomial := monomials(root)) is None:
        return root
    products = (math.prod(factors, start=root.terms.one) for factors in polynomial)
    return root.terms.dot(polynomial.values(), products)


def collected(roots: Sequence[Term]) -> list[Term]:
    """`roots`, with like terms gathered in every sum. An interval counts each occurrence of a
    variable apart, so `600 * (x + (y - x))` is far looser than `600 * y`.
    """
    terms = roots[0].terms
    sums: dict[Term, dict[Term, Fraction]] = {}
    made: dict[Term, Term] = {}

    def whole(term: Term) -> Term:
        if term not in made:
            parts = sorted(sums[term], key=lambda part: part.index)
            made[term] = terms.dot(map(sums[term].get, parts), parts)
        return made[term]

    for term in ordered(roots):
        factor, rest = term.factors()
        if term.is_number:
            sums[term] = {terms.one: factor}
        elif term.op == "add":
            a, b = (sums[arg] for arg in term.args)
            sums[term] = {part: Fraction(a.get(part, 0) + b.get(part, 0)) for part in a | b}
        elif rest is not term:
            sums[term] = {part: factor * value for part, value in sums[rest].items()}
        else:
            factor, rest = (
                terms.make(term.op, *map(whole, term.args)) if term.args else term
            ).factors()
            sums[term] = {rest: factor}
    return list(map(whole, roots))
