"""Names, comments, types and arrays, as C spells them."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

WIDTH, INDENT = 100, "    "

# The keywords of C and C++, and what compilers or <math.h> may define as macros or types.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl
    complex concept const consteval constexpr constinit continue decltype default delete do double
    else enum errno explicit export extern false far float for friend goto i386 if inline int linux
    long mutable namespace near new noexcept not not_eq nullptr operator or or_eq private protected
    public register requires restrict return short signed signgam sizeof static static_assert
    stderr stdin stdout struct switch template this thread_local throw true try typedef typeid
    typename typeof union unix unsigned using virtual void volatile while xor xor_eq
    math_errhandling DOMAIN EOF HUGE INFINITY MAXFLOAT NAN NULL OVERFLOW PLOSS SING TLOSS
    UNDERFLOW""".split()  # noqa: SIM905
)
_MACRO_FAMILIES = re.compile(r"(M|FP|HUGE|MATH)_[A-Z0-9_]*[A-Z0-9]")


def identifier(text: str) -> str:
    """The nearest name that C allows: "outer.gain[0]" gives outer_gain_0, and a Greek letter
    its name.
    """
    letters = unicodedata.normalize("NFKD", text)
    spelt = "".join(c if c.isascii() else _spelt(c) for c in letters)
    name = "_".join(re.findall(r"[A-Za-z0-9]+", spelt)) or "value"
    name = f"n{name}" if name[0].isdigit() else name
    return f"{name}_" if name in _RESERVED or _MACRO_FAMILIES.fullmatch(name) else name


def _spelt(letter: str) -> str:
    return unicodedata.name(letter, "").rpartition(" ")[2].lower() if letter.isalpha() else ""


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._counts = set(taken), dict[str, int]()

    def new(self, wanted: str) -> str:
        name = stem = identifier(wanted)
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem.rstrip('_')}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def inert(text: str) -> str:
    """`text` on one line, with nothing that could end a comment, start one or be a trigraph."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return re.sub(r"\*(?=/)|/(?=[*/])|\?(?=\?)", r"\g<0> ", line).replace("\\", "|")


def comment(text: str) -> str:
    return f"/* {inert(text)} */"


def block_comment(*paragraphs: str) -> str:
    """A comment of wrapped paragraphs."""
    wrapped = ("\n * ".join(textwrap.wrap(inert(text), WIDTH - 6)) for text in paragraphs)
    return "/* " + "\n *\n * ".join(wrapped) + " */"


_DEPTHS = {"(": 1, ")": -1, "[": 100, "]": -100}


def wrapped(line: str) -> list[str]:
    """A line of a function's body, broken after operators that are inside the fewest brackets."""
    room, lines = WIDTH - len(INDENT), []
    indent = line[: len(line) - len(line.lstrip())] + 2 * INDENT
    while len(line) > room and not line.endswith("*/"):
        ends = [found.end() for found in re.finditer(r"[-+*/?:,=&|<>](?= )", line[:room])]
        if not (ends := [end for end in ends if end > max(room // 3, len(indent))]):
            break
        end = min(ends[::-1], key=lambda end: sum(_DEPTHS.get(c, 0) for c in line[:end]))
        lines.append(line[:end])
        line = indent + line[end + 1 :]
    return [*lines, line]


_WHOLE_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}


def plain_type(dtype: Any) -> str:
    if dtype.kind in "bf":
        return "_Bool" if dtype.kind == "b" else "float" if dtype.itemsize == 4 else "double"
    sign = "unsigned " if dtype.kind == "u" else "signed " * (dtype.itemsize == 1)
    return sign + _WHOLE_TYPES[dtype.itemsize]


def literal(value: Any) -> str:
    """A NumPy scalar, exactly."""
    dtype = value.dtype
    if dtype.kind == "f":
        if np.isfinite(value):
            return str(value) + "f" * (dtype.itemsize == 4)
        special = "NAN" if np.isnan(value) else "INFINITY"
        return f"{'-' * bool(value < 0)}({plain_type(dtype)}){special}"
    suffix = "U" * (dtype.kind == "u") + "LL" * (dtype.itemsize == 8)
    if dtype.kind == "i" and value == np.iinfo(dtype).min:  # whose size has no literal of this type
        return f"({int(value) + 1}{suffix} - 1{suffix})"
    return f"{int(value)}{suffix}"


def initialiser(values: np.ndarray, indent: str = "") -> str:
    """The braces that give an array these values, with its rows on lines of their own."""
    if not values.ndim:
        return literal(values[()])
    inner = indent + INDENT
    items = [initialiser(values[k, ...], inner) for k in range(len(values))]
    if len(line := ", ".join(items)) < WIDTH // 2:
        return f"{{{line}}}"
    rows = textwrap.wrap(line, WIDTH - len(inner), break_on_hyphens=False)
    body = f"\n{inner}".join(rows) if values.ndim == 1 else f",\n{inner}".join(items)
    return f"{{\n{inner}{body}\n{indent}}}"


def subscripts(indices: Sequence[Any]) -> str:
    return "".join(f"[{index}]" for index in indices)


class Array(NamedTuple):
    """Storage that C code can name, such as `state->w`. One of shape () is a plain variable."""

    name: str
    shape: tuple[int, ...] = ()
