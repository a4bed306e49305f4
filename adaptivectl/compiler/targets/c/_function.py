"""The statements of one C function, with the graph's repeated calculations rolled into loops.

Inside a loop, the writer works on arrays of nodes: one node for each turn of the loops around it.
"""

import contextlib
import math
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...graph._nodes import Node
from ._indices import COUNTERS, Line, at_position, counter, swaps
from ._likeness import SHORTEST_LOOP, Likeness
from ._operations import CALLED, Dialect, Expression, constant
from ._origins import Origin
from ._syntax import INDENT, Array, Names, comment, initialiser, subscripts, wrapped

# An expression gets a variable from these lengths on: if Python had one for it, and in any case.
_SHORTEST_NAMED, _SHORTEST_UNNAMED = 28, 64
_LONGEST_COMMENT = 84


class Place(NamedTuple):
    """An element of an array, by its position in row-major order."""

    array: Array
    position: int


def places(array: Array, nodes: np.ndarray) -> dict[Node, Place]:
    return {node: Place(array, position) for position, node in enumerate(nodes.flat)}


def local_names(reserved: Sequence[str]) -> Names:
    """For a function's variables."""
    return Names([*reserved, *CALLED, *COUNTERS])


class _Scope:
    """The function's body, or that of a loop. `private` has the nodes that only it needs."""

    def __init__(self, parent: "_Scope | None" = None, private: set[Node] | None = None) -> None:
        self.parent, self.private = parent, private or set()
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.lines: list[str] = []
        self.variables: dict[tuple[Node, ...], Expression] = {}


class Function:
    """Writes statements that compute any of `roots` from the nodes that are `stored`.

    **Attributes:** `stack_bytes`, the size of its local arrays.
    """

    def __init__(
        self,
        dialect: Dialect,
        roots: Sequence[Node],
        stored: Mapping[Node, Place],
        origins: Mapping[Node, Origin | None],
        names: Names,
    ) -> None:
        self._dialect, self._origins, self._places = dialect, origins, dict(stored)
        arrays = {node: place.array for node, place in stored.items()}
        self._likeness = Likeness(list(roots), arrays, origins)
        self._names = names
        self._top, self._tables = _Scope(), dict[Any, Array]()
        self._declarations: list[str] = []
        self._last_origin: Origin | None = None
        self.stack_bytes = 0

    @property
    def body(self) -> list[str]:
        lines = [*self._declarations, *[""] * bool(self._declarations), *self._top.lines]
        return [part for line in lines for part in wrapped(line)]

    def write(self, *lines: str) -> None:
        self._top.lines += lines

    @contextlib.contextmanager
    def indented(self) -> Iterator[None]:
        """For a branch. It may only copy, since the variables that it made would not outlive it."""
        first, known = len(self._top.lines), dict(self._places)
        yield
        self._top.lines[first:] = [INDENT + line for line in self._top.lines[first:]]
        self._places = known

    def declare(self, array: Array, dtype: Any) -> None:
        """A local array, whose name must be among those reserved."""
        shape = subscripts(array.shape)
        self._declarations.append(f"{self._dialect.type(dtype)} {array.name}{shape};")
        self.stack_bytes += math.prod(array.shape) * dtype.itemsize

    def _local(self, name: str, nodes: np.ndarray) -> Array:
        array = Array(name, nodes.shape)
        self.declare(array, nodes.flat[0].dtype)
        self._fill(array, nodes)
        self._places |= {n: p for n, p in places(array, nodes).items() if not n.is_constant}
        return array

    def value(self, node: Node, name: str) -> Expression:
        """`name` is for its variable, if it needs one."""
        self._likeness.names[node] = name
        with _deep_recursion(node):
            return self._value(np.array(node), self._top, inline=True)

    def assign(self, array: Array, nodes: np.ndarray) -> None:
        """Store `nodes`, in order, in all of `array`."""
        with _deep_recursion(nodes.flat[0]):
            self._fill(array, nodes)

    def _fill(self, array: Array, nodes: np.ndarray) -> None:
        positions = np.arange(nodes.size).reshape(array.shape)
        for block in self._blocks(nodes):
            where, part = positions[block].squeeze(), nodes[block].squeeze()
            if part.size >= SHORTEST_LOOP:
                with self._loops(self._top, part.shape, self._likeness.private(part.flat)) as scope:
                    self._store(array, where, part, scope)
            else:
                for index in np.ndindex(part.shape):
                    self._store(array, where[(*index, ...)], part[(*index, ...)], self._top)
            for node, position in zip(part.flat, where.flat, strict=True):
                if not node.is_constant:
                    self._places.setdefault(node, Place(array, int(position)))

    def _blocks(self, nodes: np.ndarray) -> Iterator[Any]:
        """Indices that cut an array into blocks of like nodes."""
        numbers: dict[Any, int] = {}
        keys = (
            self._places[n].array if n in self._places else self._likeness.kind(n)
            for n in nodes.flat
        )
        kinds = np.reshape([numbers.setdefault(key, len(numbers)) for key in keys], nodes.shape)
        choices = []
        for axis in range(nodes.ndim):
            alike: dict[bytes, list[int]] = {}
            for position, section in enumerate(np.moveaxis(kinds, axis, 0)):
                alike.setdefault(section.tobytes(), []).append(position)
            choices.append(list(alike.values()))
        if math.prod(map(len, choices)) > SHORTEST_LOOP * len(numbers):  # as round a diagonal
            yield from (np.nonzero(kinds == number) for number in range(len(numbers)))
            return
        for picks in np.ndindex(*map(len, choices)):
            yield (*np.ix_(*(own[k] for own, k in zip(choices, picks, strict=True))), ...)

    def _store(self, array: Array, positions: np.ndarray, nodes: np.ndarray, scope: _Scope) -> None:
        self._run_loop_of(first := nodes.flat[0])
        if first.is_constant or self._is_stored(nodes) or (nodes == first).all():
            value = self._value(nodes, scope, inline=True)
        else:
            value = self._computed(nodes, scope)
        line = f"{self._element(array, positions).text} = {value.text};"
        self._say(scope, None if first in self._places else first, line)

    @contextlib.contextmanager
    def _loops(self, outer: _Scope, lengths: Sequence[int], private: set[Node]) -> Iterator[_Scope]:
        scopes = [outer]
        for _ in lengths:
            scopes.append(_Scope(scopes[-1], private))
        yield scopes[-1]
        for parent, scope, length in reversed(list(zip(scopes, scopes[1:], lengths, strict=False))):
            i = counter(parent.depth)
            parent.lines.append(f"for (unsigned int {i} = 0U; {i} < {length}U; {i}++) {{")
            parent.lines += [*(INDENT + line for line in scope.lines), "}"]

    def _say(self, scope: _Scope, node: Node | None, line: str) -> None:
        origin = self._origins.get(node) if node else None
        if origin is not None and origin != self._last_origin:
            scope.lines.append(
                comment(textwrap.shorten(origin.text, _LONGEST_COMMENT, placeholder=" ..."))
            )
        self._last_origin = origin or self._last_origin
        scope.lines.append(line)

    def _name_for(self, node: Node, otherwise: str) -> str:
        return self._names.new(self._likeness.names.get(node, otherwise))

    def _is_stored(self, nodes: np.ndarray) -> bool:
        arrays = {place and place.array for place in map(self._places.get, nodes.flat)}
        return len(arrays) == 1 and None not in arrays

    def _value(self, nodes: np.ndarray, scope: _Scope, *, inline: bool = False) -> Expression:
        """An expression for like nodes, after any statements that it needs."""
        self._run_loop_of(nodes.flat[0])
        while scope.parent is not None and (nodes == nodes[..., :1]).all():
            nodes, scope, inline = nodes[..., 0], scope.parent, False
            if not (nodes.flat[0].is_constant or self._is_stored(nodes)):
                return self._variable(nodes, scope, self._value(nodes, scope))
        first, key = nodes.flat[0], tuple(nodes.flat)
        if first.is_constant:
            values = np.reshape([node.data for node in key], nodes.shape)
            return constant(first.data) if scope.parent is None else self._listed(values)
        if key in scope.variables:
            return scope.variables[key]
        if scope.parent is not None and not self._is_stored(nodes):
            repeated = 2 * len(set(key)) <= len(key)
            if repeated or not scope.private.issuperset(key) or self._places.keys() & key:
                self._gather(nodes)
        if self._is_stored(nodes):
            return self._element(self._places[first].array, self._positions(nodes))
        value = self._computed(nodes, scope)
        shortest = _SHORTEST_NAMED if first in self._likeness.names else _SHORTEST_UNNAMED
        if self._likeness.uses[first] == 1 and (inline or len(value.text) < shortest):
            return value
        return self._variable(nodes, scope, value)

    def _variable(self, nodes: np.ndarray, scope: _Scope, value: Expression) -> Expression:
        first = nodes.flat[0]
        if self._is_stored(nodes):
            return value
        if not value.text.isidentifier():
            name = self._name_for(first, "v")
            self._say(
                scope, first, f"const {self._dialect.type(first.dtype)} {name} = {value.text};"
            )
            value = Expression(name)
        if scope.parent is None:
            self._places[first] = Place(Array(value.text), 0)
        scope.variables[tuple(nodes.flat)] = value
        return value

    def _gather(self, nodes: np.ndarray) -> None:
        """Work the nodes out, each once, in an array of their own before the present loop."""
        for axis in range(nodes.ndim):
            if (nodes == (first := nodes.take([0], axis))).all():
                nodes = first
        distinct, nodes = list(dict.fromkeys(nodes.flat)), nodes.squeeze()
        if len(distinct) < nodes.size:
            nodes = np.array(distinct)
        self._local(self._name_for(distinct[0], "values"), nodes)

    def _computed(self, nodes: np.ndarray, scope: _Scope) -> Expression:
        first = nodes.flat[0]
        operands = np.array([self._likeness.operands[node] for node in nodes.flat])
        operands = operands.reshape(*nodes.shape, -1)
        if first in self._likeness.folds:
            return self._fold(nodes, operands, scope)
        if first.op in ("add", "mul") and scope.parent is not None:
            operands = self._untangled(operands)
        values = [self._value(operands[..., k], scope) for k in range(operands.shape[-1])]
        if first.op == "lookup":
            return self._looked_up(np.array(first.args[1:]), values[0])
        return self._dialect.expression(first, values)

    def _untangled(self, pairs: np.ndarray) -> np.ndarray:
        """The graph sorts the factors of a product, which in `a @ a` mixes rows with columns."""
        kinds, distinct = set(map(self._likeness.kind, pairs.flat)), set(pairs.flat)
        if len(kinds) > 1 or pairs.flat[0].is_constant or (pairs[..., 0] == pairs[..., 1]).all():
            return pairs
        if not self._is_stored(pairs):
            if 4 * len(distinct) > pairs.size:
                return pairs
            self._gather(np.array(sorted(distinct, key=lambda node: node.index)))
        exchanged = swaps(*np.moveaxis(self._positions(pairs), -1, 0))
        return np.where(exchanged[..., None], pairs[..., ::-1], pairs)

    def _fold(self, nodes: np.ndarray, terms: np.ndarray, scope: _Scope) -> Expression:
        first = nodes.flat[0]
        op, dtype, private = first.op, first.dtype, self._likeness.private(nodes.flat)
        name = Expression(self._name_for(first, "total"))

        def included(value: Expression) -> str:
            return self._dialect.update(name, op, dtype, value)

        # These lines are held back, so that whatever the terms need comes before them.
        values, loops = [], []
        for group in self._likeness.groups(self._likeness.operands[first]):
            if len(group) < SHORTEST_LOOP:
                values += [self._value(terms[..., position], scope) for position in group]
                continue
            with self._loops(scope, [len(group)], private) as inner:
                line = included(self._value(terms[..., group], inner))
                inner.lines.append(line)
                start = len(scope.lines)
            loops += scope.lines[start:]
            del scope.lines[start:]
        start_value, *others = values or [constant(_neutral(op, dtype))]
        self._say(scope, first, f"{self._dialect.type(dtype)} {name.text} = {start_value.text};")
        scope.lines += [*map(included, others), *loops]
        return name

    def _run_loop_of(self, result: Node) -> None:
        """Write the `Repetition` that this is a result of, if it is one that is not yet known."""
        if result.op != "result" or result in self._places:
            return
        node, stored = result.args[0], dict[Node, Place]()
        loop, arrays = node.data, list[Array]()
        for variable, first in zip(loop.variables, loop.shaped(node.args), strict=True):
            arrays.append(array := Array(self._names.new("carried"), first.shape))
            self.declare(array, first.flat[0].dtype)
            self._fill(array, first)
            stored |= places(array, variable)
        self._places = {n: place for n, place in self._places.items() if place.array not in arrays}
        inner = Function(self._dialect, loop.nodes, stored, self._origins, self._names)
        drafts = [inner._local(self._names.new("next"), nodes) for nodes in loop.following]
        for array, draft, variable in zip(arrays, drafts, loop.variables, strict=False):
            inner._places |= places(draft, variable)
            inner.assign(array, variable)
        turn = self._names.new("turn")
        self._say(
            self._top, node, f"for (unsigned long {turn} = 0U; {turn} < {loop.count}U; {turn}++) {{"
        )
        self.write(*(INDENT + line for line in inner.body), "}")
        self.stack_bytes += inner.stack_bytes
        for array, nodes in zip(arrays, loop.results(node), strict=True):
            self._places |= places(array, nodes)

    def _looked_up(self, entries: np.ndarray, index: Expression) -> Expression:
        if all(node.is_constant for node in entries):
            array = self._table(np.array([node.data for node in entries]))
            return Expression(f"{array.name}[{index.text}]")
        if self._is_stored(entries) and (line := Line.through(self._positions(entries))):
            array = self._places[entries[0]].array
            return Expression(at_position(array, line.text([index.operand], ""), ""))
        return Expression(f"{self._local(self._names.new('table'), entries).name}[{index.text}]")

    def _listed(self, values: np.ndarray) -> Expression:
        """A table with a value for each turn of the loops that they differ along."""
        bits = values.view(f"u{values.itemsize}")
        kept = [k for k in range(values.ndim) if (bits != bits.take([0], k)).any()]
        values = values[tuple(slice(None) if k in kept else 0 for k in range(values.ndim))]
        return Expression(self._table(values).name + subscripts(list(map(counter, kept))))

    def _table(self, values: np.ndarray) -> Array:
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._tables:
            name = self._names.new("order" if values.dtype.kind == "u" else "table")
            self._tables[key] = Array(name, values.shape)
            head = (
                f"static const {self._dialect.type(values.dtype)} {name}{subscripts(values.shape)}"
            )
            self._declarations += f"{head} = {initialiser(values)};".splitlines()
        return self._tables[key]

    def _element(self, array: Array, positions: np.ndarray) -> Expression:
        indices = np.unravel_index(positions, array.shape) if array.shape else ()
        lines = [Line.through(np.asarray(index)) for index in indices]
        if all(lines):
            return Expression(array.name + subscripts([line.text() for line in lines if line]))
        if line := Line.through(positions):
            return Expression(at_position(array, line.text()))
        whole = np.uint16 if positions.max() < 2**16 else np.uint32
        return Expression(at_position(array, self._listed(positions.astype(whole)).text))

    def _positions(self, nodes: np.ndarray) -> np.ndarray:
        return np.reshape([self._places[node].position for node in nodes.flat], nodes.shape)


def _neutral(op: str, dtype: Any) -> Any:
    """The value that a fold starts from."""
    if op in ("max", "min"):
        ends = (
            (-math.inf, math.inf)
            if dtype.kind == "f"
            else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return dtype.type(ends[op == "min"])
    return ~dtype.type(0) if op == "and" else dtype.type(op == "mul")


@contextlib.contextmanager
def _deep_recursion(node: Node) -> Iterator[None]:
    """The writer recurses along the graph's longest chain. Python's frames are on the heap."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 8 * len(node.graph.nodes))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
