"""The C expression for each operation of the graph."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...graph._nodes import BOOL, Node, Unsupported
from ._syntax import literal, plain_type

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}
_LOGICAL = {"and": "&&", "or": "||", "xor": "!=", "eq": "=="}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
# A chain of operators from one of these groups needs no brackets.
_CHAINS = (("+", "-"), ("*", "/"), ("&&",), ("||",))
_MATH = (
    *("exp", "expm1", "exp2", "log", "log2", "log1p", "cbrt", "sqrt", "pow", "erf", "erfc", "fma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "fmod", "fabs", "copysign"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "trunc", "rint"),
)
# What generated code may call, and so must not hide behind a variable.
CALLED = frozenset(
    (*_MATH, *(f"{name}f" for name in _MATH), "isnan", "isfinite", "larger", "smaller")
)

_EXTREME = """\
/* Unlike {library}, it hands on a NaN. */
static {type} {name}({type} a, {type} b)
{{
    return ((a {symbol} b){nan}) ? a : b;
}}"""
_BIT_CAST = """\
static {to} {name}({source} value)
{{
    union {{ {source} given; {to} wanted; }} bits;
    bits.given = value;
    return bits.wanted;
}}"""
_WIDTH_CHECK = """\
/* The law's integer arithmetic needs these widths, so this fails to compile without them. */
typedef char int_has_32_bits[((~0U == 0xFFFFFFFFU) && (sizeof(long long) == 8U)) ? 1 : -1];"""


class Expression(NamedTuple):
    """`operator` is the outermost one, and empty where no brackets are ever needed."""

    text: str
    operator: str = ""

    @property
    def operand(self) -> str:
        return f"({self.text})" if self.operator else self.text


def constant(value: Any) -> Expression:
    text = literal(value)
    return Expression(text, "sign" if text[0] == "-" else "")


def _binary(symbol: str, a: Expression, b: Expression) -> Expression:
    chained = a.operator == "sign" or any(symbol in c and a.operator in c for c in _CHAINS)
    return Expression(f"{a.text if chained else a.operand} {symbol} {b.operand}", symbol)


def _arithmetic(op: str, args: Sequence[Expression]) -> Expression:
    return (
        Expression(f"-{args[0].operand}", "sign") if op == "neg" else _binary(_SYMBOLS[op], *args)
    )


def _call(name: str, *args: Expression) -> Expression:
    return Expression(f"{name}({', '.join(arg.text for arg in args)})")


def test_of(node: Node) -> tuple[str, Node] | None:
    """The macro of <math.h> that a node spells out, with its comparison to zero and its operand."""
    a, b = node.args[0], node.args[-1]
    if node.op == "eq" and a is b:
        return "isnan({}) == 0", a
    if node.op == "xor" and b.equals(True) and a.op == "eq" and a.args[0] is a.args[1]:
        return "isnan({}) != 0", a.args[0]
    if node.op == "lt" and a.op == "abs" and b.equals(math.inf):
        return "isfinite({}) != 0", a.args[0]
    return None


class Dialect:
    """Spells operations for one file, in which `real` is the type named `real_name`.

    **Attributes:** `helpers`, the definitions that the expressions so far have needed.
    """

    def __init__(self, real: Any, real_name: str) -> None:
        self.real, self._real_name = real, real_name
        self.helpers: dict[str, str] = {}

    def type(self, dtype: Any) -> str:
        return self._real_name if dtype == self.real else plain_type(dtype)

    def expression(self, node: Node, args: Sequence[Expression]) -> Expression:
        if test := test_of(node):
            return Expression(test[0].format(args[0].text), "==")
        if node.data == "small":
            return _arithmetic(node.op, args)
        return self.operation(node.op, node.dtype, node.args[0].dtype, args)

    def operation(self, op: str, dtype: Any, given: Any, args: Sequence[Expression]) -> Expression:
        """`op` on operands of type `given`, with a result of type `dtype`."""
        a, b = args[0], args[-1]
        if op == "select":
            return Expression(f"{a.operand} ? {args[1].operand} : {b.operand}", "?")
        if op == "convert" and given == BOOL:
            return self.operation(
                "select", dtype, BOOL, [a, *map(constant, np.array([1, 0], dtype))]
            )
        if op == "convert":
            return self._cast(dtype, a)
        if op == "bitcast":
            return self._bit_cast(dtype, given, a)
        if op in ("max", "min"):
            return self._extreme(op, dtype, a, b)
        if given == BOOL and op in _LOGICAL:
            negated = op == "xor" and b.text == "1"
            return Expression(f"!{a.operand}") if negated else _binary(_LOGICAL[op], a, b)
        if dtype.kind in "iu":
            return self._whole(op, dtype, args)
        if op in _SYMBOLS or op == "neg":
            return _arithmetic(op, args)
        if (name := "fabs" if op == "abs" else op) not in _MATH:
            raise Unsupported(f"the operation {op!r}")
        return _call(name + "f" * (dtype.itemsize == 4), *args)

    def update(self, variable: Expression, op: str, dtype: Any, value: Expression) -> str:
        """The statement that combines `value` into a variable."""
        if dtype.kind == "f" and op in _SYMBOLS:
            return f"{variable.text} {_SYMBOLS[op]}= {value.text};"
        return f"{variable.text} = {self.operation(op, dtype, dtype, [variable, value]).text};"

    def _cast(self, dtype: Any, value: Expression) -> Expression:
        return Expression(f"({self.type(dtype)}){value.operand}")

    def _whole(self, op: str, dtype: Any, args: Sequence[Expression]) -> Expression:
        """JAX's integers wrap round. In C only unsigned ones do, and only from the width of int."""
        self.helpers["widths"] = _WIDTH_CHECK
        a, zero = args[0], constant(dtype.type(0))
        if op == "neg":
            return self._whole("sub", dtype, [zero, a])
        if op == "abs":
            choices = [_binary("<", a, zero), self._whole("neg", dtype, args), a]
            return a if dtype.kind == "u" else self.operation("select", dtype, BOOL, choices)
        working = dtype
        if op in ("add", "sub", "mul", "shl"):
            working = np.dtype(f"u{max(4, dtype.itemsize)}")
            args = args if working == dtype else [self._cast(working, arg) for arg in args]
        result = _binary((_SYMBOLS | _BITWISE)[op], *args)
        return result if working == dtype and dtype.itemsize >= 4 else self._cast(dtype, result)

    def _helper_name(self, stem: str, dtype: Any) -> str:
        return stem if dtype == self.real else f"{stem}_{dtype.name}"

    def _extreme(self, op: str, dtype: Any, a: Expression, b: Expression) -> Expression:
        name = self._helper_name("larger" if op == "max" else "smaller", dtype)
        self.helpers[name] = _EXTREME.format(
            name=name,
            type=self.type(dtype),
            library=f"f{op}",
            symbol=">" if op == "max" else "<",
            nan=" || (isnan(a) != 0)" * (dtype.kind == "f"),
        )
        return _call(name, a, b)

    def _bit_cast(self, dtype: Any, given: Any, value: Expression) -> Expression:
        self.helpers["widths"] = _WIDTH_CHECK
        if "f" not in (dtype.kind, given.kind):
            return self._cast(dtype, value)
        name = f"{given.name}_bits_as_{dtype.name}"
        self.helpers[name] = _BIT_CAST.format(
            name=name, to=self.type(dtype), source=self.type(given)
        )
        return _call(name, value)
