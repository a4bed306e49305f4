"""Terms that vanish at a point, as linear and quadratic forms in the distance from it.

No enclosure of a value can show that it is negative right up to a point where it is zero. But if
it equals v' M v, an enclosure of M can, and kinks do no harm.
"""

import math
from collections.abc import Mapping, Sequence

from ._calculus import RATES, derivative, substituted
from ._terms import Term, ordered

Form = dict[tuple[int, int], Term]

_ROUGH = ("sqrt", "cbrt", "pow", "below", "abs", "max", "min")


class Slopes:
    """Each variable in `seeds` is that combination of coordinates v. For any term within `roots`,
    term = at_zero[term] + slopes(term) . v, with slopes that are themselves terms.
    """

    def __init__(self, roots: Sequence[Term], seeds: Mapping[Term, Sequence[Term]]) -> None:
        self._terms = terms = roots[0].terms
        self._none = [terms.zero] * len(next(iter(seeds.values())))
        self._moving = [variable.value for variable in seeds]
        parts = ordered(roots)
        values = substituted(parts, dict.fromkeys(seeds, terms.zero))
        self.at_zero = dict(zip(parts, values, strict=True))
        self._slopes = {variable: list(seed) for variable, seed in seeds.items()}
        self._rough: set[Term] = set()
        self._forms: dict[Term, Form | None] = {}
        for term in parts:
            if term.args and term.depends_on(self._moving):
                self._slopes[term] = self._slope(term)
            if term.op in _ROUGH or self._rough & set(term.args):
                self._rough.add(term)

    def __call__(self, term: Term) -> list[Term]:
        return self._slopes.get(term, self._none)

    def _slope(self, term: Term) -> list[Term]:
        args, terms = term.args, self._terms
        if term.op == "select":
            return self._select(term)
        if term.op in ("below", "floor", "steady"):
            return [term.apply("hull", self.at_zero[term]).apply("steady", term)] * len(self._none)
        if term.op == "add":
            factors = [terms.one, terms.one]
        elif term.op == "mul":
            args = self._vanishing_first(args)
            factors = [args[1], self.at_zero[args[0]]]
        elif term.op in ("max", "min"):
            share = self._ramp(args[0] - args[1], self.at_zero[args[0]] - self.at_zero[args[1]])
            factors = [share, 1 - share] if term.op == "max" else [1 - share, share]
        elif any(arg.depends_on(self._moving) for arg in args[1:]):
            return [term.apply("unknown")] * len(self._none)
        else:
            factors = [self._secant(term)]
        columns = zip(*map(self, args[: len(factors)]), strict=True)
        return [terms.dot(factors, column) for column in columns]

    def _vanishing_first(self, args: tuple[Term, ...]) -> tuple[Term, ...]:
        """The slope of a product needs no slope of one factor if the other vanishes."""
        return tuple(sorted(args, key=lambda a: (not self.at_zero[a].is_zero, a in self._rough)))

    def _ramp(self, x: Term, start: Term) -> Term:
        """The secant of max(x, 0) from `start`."""
        if start.is_zero:
            return (-x).apply("below")
        rise = x.apply("max", 0) - start.apply("max", 0)
        side = (-x.apply("hull", start)).apply("below")
        secant = side.apply("both", rise / (x - start))
        return secant.apply("along", side.apply("steady", x), x).apply(
            "along", side.apply("steady", start), start
        )

    def _secant(self, term: Term) -> Term:
        x, *rest = term.args
        start, first = self.at_zero[x], self.at_zero[term]
        between = x.apply("hull", start)
        match term.op:
            case "square":
                return x + start
            case "inverse":
                return -term * first
            case "sqrt":
                return 1 / (term + first)
            case "abs":
                return 2 * self._ramp(x, start) - 1
            case "defined":
                return self._terms.zero
            case "pow":
                tangent = rest[0] * between.apply("pow", rest[0] - 1)
                return tangent.apply("both", (term - first) / (x - start))
            case op if op in RATES:
                return _smooth_secant(op, x, start)
        return term.apply("unknown")

    def _select(self, term: Term) -> list[Term]:
        """A change of branch on the way is a jump, unless both branches start from one value."""
        test, yes, no = term.args
        chosen = [test.apply("select", a, b) for a, b in zip(self(yes), self(no), strict=True)]
        if self.at_zero[yes] is self.at_zero[no] or not test.depends_on(self._moving):
            return chosen
        same_branch = test.apply("hull", self.at_zero[test]).apply("steady", term)
        return [slope + same_branch for slope in chosen]

    def form(self, root: Term) -> Form | None:
        """The coefficients of v[i] v[j], with i <= j, if `root` is plainly of second order."""
        for term in ordered([root], lambda term: term not in self._forms):
            self._forms[term] = self._form(term) if self.at_zero[term].is_zero else None
        return self._forms[root]

    def _form(self, term: Term) -> Form | None:
        if term.is_zero:
            return {}
        args, zero = term.args, self._terms.zero
        forms = [self._forms[arg] for arg in args]
        if term.op in ("add", "select"):
            a, b = forms[-2:]
            if a is None or b is None:
                return None
            head = args[:-2]
            return {
                k: self._terms.make(term.op, *head, a.get(k, zero), b.get(k, zero)) for k in a | b
            }
        if term.op in ("mul", "square") and all(self.at_zero[arg].is_zero for arg in args):
            return self._outer(self(args[0]), self(args[-1]))
        if term.op == "mul":
            for form, other in zip(forms, args[::-1], strict=True):
                if form is not None:
                    return {key: entry * other for key, entry in form.items()}
        return None

    def _outer(self, left: list[Term], right: list[Term]) -> Form:
        form: Form = {}
        for i, a in enumerate(left):
            for j, b in enumerate(right):
                if not (a.is_zero or b.is_zero):
                    key = min(i, j), max(i, j)
                    form[key] = a * b + form.get(key, 0)
        return form


def _smooth_secant(op: str, x: Term, start: Term) -> Term:
    """It is the derivative somewhere between the ends, and its own derivative by either end is
    half of the second derivative somewhere between them.
    """
    free = x.terms.variable(0)
    rate = RATES[op](free, free.apply(op))
    secant = substituted([rate], {free: x.apply("hull", start)})[0]
    secant = secant.apply("both", (x.apply(op) - start.apply(op)) / (x - start))
    for end, other in ((x, start), (start, x)):
        (bend,) = substituted([derivative(rate, 0) / 2], {free: end.apply("hull", other)})
        secant = secant.apply("along", bend, end)
    return secant


def along_rays(root: Term, variables: Sequence[Term], radius: Term) -> Term:
    """`root` at `radius` times `variables`, with as many powers of `radius` taken out as show.

    For a radius above zero it has the sign of `root`. This serves where a form does not: at a jump
    through zero, or for a term that vanishes faster than a square.
    """
    parts: dict[Term, tuple[float, Term]] = {x: (1, x) for x in variables}

    def lowered(term: Term, order: float) -> Term:
        own, rest = parts[term]
        return rest if rest.is_zero else math.prod([radius] * int(own - order), start=rest)

    for term in ordered([root], lambda term: term not in parts):
        op, args, make = term.op, term.args, term.terms.make
        if not args:
            parts[term] = math.inf if term.is_zero else 0, term
            continue
        order, first = parts[args[0]]
        if op in ("add", "max", "min", "select", "abs"):
            order = min(parts[arg][0] for arg in args[-2:])
            tests = [lowered(test, 0) for test in args[:-2]]
            parts[term] = order, make(op, *tests, *(lowered(arg, order) for arg in args[-2:]))
        elif op in ("mul", "square"):
            parts[term] = order + parts[args[-1]][0], first * parts[args[-1]][1]
        elif op == "below":
            parts[term] = 0, first.apply(op)
        elif op == "sqrt" and order % 2 == 0:
            parts[term] = order // 2, first.apply(op)
        elif op in RATES and order and make(op, term.terms.zero).is_zero:
            parts[term] = order, first * _smooth_secant(op, lowered(args[0], 0), term.terms.zero)
        else:
            parts[term] = 0, make(op, *(lowered(arg, 0) for arg in args))
    return parts[root][1]
