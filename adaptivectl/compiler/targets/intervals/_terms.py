"""Expressions over the real numbers, with repeats shared and constants folded exactly.

Unlike the graph of floats, these obey the laws of algebra: `0 * x` is zero and `x - x` vanishes.
So a term says nothing of whether its formula is defined. The reading gives a guard for that.

Besides arithmetic and the elementary functions there are:

- `below(x)`: 1 where x < 0 and 0 where x > 0. At zero it is either, which is Filippov's sense.
- `select(c, a, b)`: a where c is 1, and b where c is 0.
- `defined(x)`: zero, wherever x is defined.
- `steady(x, source)`: zero, over a box on which x is constant. `unknown(source)`: never known.
  These mark a jump or a gap in `source`, which keeps those of two sources from cancelling.
- `hull(a, b)`: some number between a and b. `middle(x)`: one number in x's enclosure.
- `both(a, b)`: one value by two formulas. The second may be undefined.
- `along(a, k, x)`: a, whose derivative is k times that of x, plus a's own if it too is an `along`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

# A longer constant is left as an operation, and so enclosed.
_MOST_BITS = 8000
_FOLDS: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "mul": operator.mul, "abs": abs, "max": max, "min": min},
    "square": lambda x: x * x,
    "inverse": lambda x: 1 / x if x else None,
    "below": lambda x: int(x < 0) if x else None,
    "floor": lambda x: math.floor(x) if x % 1 else None,
    "pow": lambda x, y: x if x in (0, 1) and y > 0 else None,
    "defined": lambda _: 0,
}
_THROUGH_ZERO: tuple[str, ...] = ("sqrt", "cbrt", "expm1", "log1p", "erf", "sin", "sinh", "tanh")
_THROUGH_ZERO += ("asin", "atan", "asinh", "atanh")
_KNOWN_VALUES = {(name, 0): 0 for name in _THROUGH_ZERO}
_KNOWN_VALUES |= {("exp", 0): 1, ("cos", 0): 1, ("log", 1): 0, ("sqrt", 1): 1, ("acosh", 1): 0}


class Term:
    """One real scalar. `needs` has a bit for each variable that it depends on."""

    __slots__ = ("args", "index", "needs", "op", "terms", "value")
    __array_ufunc__ = None  # so that a NumPy number on the left defers to these operators

    def __init__(self, terms: "Terms", op: str, args: tuple["Term", ...], value: Any) -> None:
        self.terms, self.op, self.args, self.value = terms, op, args, value
        self.index = len(terms.known)
        self.needs: int = 1 << value if op == "variable" else 0
        for arg in args:
            self.needs |= arg.needs

    @property
    def is_number(self) -> bool:
        return self.op == "number"

    @property
    def is_zero(self) -> bool:
        return self is self.terms.zero

    def depends_on(self, variables: Iterable[int]) -> bool:
        return any(self.needs >> variable & 1 for variable in variables)

    def apply(self, op: str, *others: Any) -> "Term":
        return self.terms.make(op, self, *map(self.terms.number, others))

    def __add__(self, other: Any) -> "Term":
        return self.apply("add", other)

    def __mul__(self, other: Any) -> "Term":
        return self.apply("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Term":
        return self * -1

    def __sub__(self, other: Any) -> "Term":
        return self + -other

    def __rsub__(self, other: Any) -> "Term":
        return -self + other

    def __truediv__(self, other: Any) -> "Term":
        return self * self.terms.number(other).apply("inverse")

    def __rtruediv__(self, other: Any) -> "Term":
        return self.apply("inverse") * other

    def __abs__(self) -> "Term":
        return self.apply("abs")

    def factors(self) -> tuple[Fraction, "Term"]:
        """Its constant factor, and the rest."""
        if self.is_number:
            return self.value, self.terms.one
        if self.op == "mul" and self.args[0].is_number:
            return self.args[0].value, self.args[1]
        return Fraction(1), self


class Terms:
    """A store of terms, in which equal formulas are one object."""

    def __init__(self) -> None:
        self.known: dict[Any, Term] = {}
        self.derivatives: dict[tuple[Term, int], Term] = {}
        self.zero, self.one = self.number(0), self.number(1)
        self.undefined = self._stored("undefined", ())

    def _stored(self, op: str, args: tuple[Term, ...], value: Any = None) -> Term:
        key = (op, args, value)
        if (term := self.known.get(key)) is None:
            term = self.known[key] = Term(self, op, args, value)
        return term

    def number(self, value: Any) -> Term:
        if isinstance(value, Term):
            return value
        return self._stored("number", (), Fraction(getattr(value, "item", lambda: value)()))

    def variable(self, position: int) -> Term:
        return self._stored("variable", (), int(position))

    def total(self, parts: Iterable[Term]) -> Term:
        return sum(parts, self.zero)

    def dot(self, left: Iterable[Any], right: Iterable[Term]) -> Term:
        return self.total(b * a for a, b in zip(left, right, strict=True))

    def make(self, op: str, *args: Term) -> Term:
        if all(arg.is_number for arg in args):
            values = [arg.value for arg in args]
            if (
                max(v.numerator.bit_length() + v.denominator.bit_length() for v in values)
                > _MOST_BITS
            ):
                return self._stored(op, args)
            value = _FOLDS[op](*values) if op in _FOLDS else _KNOWN_VALUES.get((op, values[0]))
            if value is not None:
                return self.number(value)
        if op == "add":
            return self._sum(*args)
        if op == "mul":
            return self._product(*args)
        if op == "steady" and args[0].is_number:
            return self.zero
        if op == "select" and args[0].is_number:
            return args[1] if args[0].value else args[2]
        if op in ("select", "max", "min", "hull", "both") and args[-2] is args[-1]:
            return args[-1]
        if op == "square" and (parts := args[0].factors())[0] != 1:
            return self.make(op, parts[1]) * parts[0] ** 2
        return self._stored(op, args)

    def _sum(self, a: Term, b: Term) -> Term:
        if a.is_zero or b.is_zero:
            return b if a.is_zero else a
        if b.is_number or (a.index > b.index and not a.is_number):
            a, b = b, a
        if a.is_number and b.op == "add" and b.args[0].is_number:
            return b.args[1] + (a.value + b.args[0].value)
        (p, x), (q, y) = a.factors(), b.factors()
        return x * (p + q) if x is y else self._stored("add", (a, b))

    def _product(self, a: Term, b: Term) -> Term:
        (p, x), (q, y) = a.factors(), b.factors()
        if not p or not q:
            return self.zero
        if x is self.one or y is self.one:
            rest = y if x is self.one else x
        elif x is y:
            rest = self.make("square", x)
        else:
            rest = self._stored("mul", (x, y) if x.index < y.index else (y, x))
        factor = p * q
        return rest if factor == 1 else self._stored("mul", (self.number(factor), rest))

    def written(self, roots: Sequence[Term]) -> dict[str, Any]:
        """`roots` as plain lists, with each number as an exact ratio."""
        places = {term: place for place, term in enumerate(ordered(roots))}
        steps: list[list[Any]] = []
        for term in places:
            if term.is_number:
                steps.append([term.op, *map(hex, term.value.as_integer_ratio())])
            elif term.op == "variable":
                steps.append([term.op, term.value])
            else:
                steps.append([term.op, *map(places.get, term.args)])
        return {"steps": steps, "roots": [places[root] for root in roots]}

    def parsed(self, written: dict[str, Any]) -> list[Term]:
        made: list[Term] = []
        for op, *rest in written["steps"]:
            if op == "number":
                made.append(self.number(Fraction(*(int(part, 16) for part in rest))))
            elif op == "variable":
                made.append(self.variable(*rest))
            else:
                made.append(self.make(op, *(made[k] for k in rest)) if rest else self.undefined)
        return [made[place] for place in written["roots"]]


def ordered(roots: Iterable[Term], wanted: Callable[[Term], Any] = bool) -> list[Term]:
    """What `roots` are made of, arguments first. It does not enter a term that is not `wanted`."""
    found: set[Term] = set()
    stack = list(roots)
    while stack:
        if (term := stack.pop()) not in found and wanted(term):
            found.add(term)
            stack += term.args
    return sorted(found, key=operator.attrgetter("index"))


def rounded(value: Fraction, towards: float) -> float:
    """The nearest float to `value` on the side of `towards`, which is plus or minus infinity."""
    nearest = float(value)
    wrong_side = nearest < value if towards > 0 else nearest > value
    return math.nextafter(nearest, towards) if wrong_side else nearest
