"""The statement of Python that each operation came from, for the C's names and comments."""

import ast
import functools
import linecache
from pathlib import Path
from typing import Any, NamedTuple

import equinox
import jax

_LIBRARIES = tuple(f"{Path(module.__file__ or '').parent}" for module in (jax, equinox))


class Origin(NamedTuple):
    """A statement. `name` is the variable that it assigns to, if it is one assignment."""

    file: str
    line: int
    text: str
    name: str | None

    def __str__(self) -> str:
        return f"{Path(self.file).name}, line {self.line}: {self.text}"


def origin_of(equation: Any) -> Origin | None:
    """The innermost statement outside JAX that made a jaxpr's equation, if its text is known."""
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        if not frame.file_name.startswith(_LIBRARIES) and not frame.file_name.startswith("<"):
            return _statements("".join(linecache.getlines(frame.file_name)), frame.file_name).get(
                frame.line_num
            )
    return None


@functools.lru_cache(maxsize=64)
def _statements(source: str, file: str) -> dict[int, Origin]:
    """The simple statement on each line."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # edited since it was run
        return {}
    found: dict[int, Origin] = {}
    for statement in ast.walk(tree):
        if isinstance(statement, ast.stmt) and not hasattr(statement, "body"):
            origin = Origin(file, statement.lineno, ast.unparse(statement), _assigned(statement))
            last = statement.end_lineno or statement.lineno
            found |= dict.fromkeys(range(statement.lineno, last + 1), origin)
    return found


def _assigned(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
        case ast.Assign(targets=[ast.Subscript(ast.Name(name), ast.Constant(str(key)))]):
            return f"{name}_{key}"
    return None
