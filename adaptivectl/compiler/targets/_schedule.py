"""Orders a computation so that few values are live, and finds the parts that can be skipped."""

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from ..graph._nodes import Level, Node, needed
from ._delay import put_off
from ._interleave import latency

# Skipping fewer operations than this would not pay for the test.
_SHORTEST_BRANCH = 24
_FEWEST_STORES_SKIPPED = 4


class Segment(NamedTuple):
    """Nodes to compute together. They may be skipped where no lane meets all `conditions`."""

    nodes: list[Node]
    conditions: tuple[Node, ...] = ()

    @property
    def call(self) -> Node | None:
        return self.nodes[0] if self.nodes and self.nodes[0].op == "call" else None


class Write(NamedTuple):
    """A value to store at `place`, where it replaces the input `old`."""

    value: Node
    place: Any
    old: Node | None

    def store(self) -> Node:
        return _extra("store", self.value, self)


def _extra(op: str, value: Node, data: Any = None) -> Node:
    return Node(value.graph, op, (value,), value.dtype, data, Level.STEP)


def scheduled(writes: list[Write], level: Level) -> list[Segment]:
    """All that `writes` need, in the longest runs that share their conditions.

    Each write appears as a node whose op is "store". A call stands alone, and its results do not
    appear.
    """
    kept = {write.value for write in writes}
    nodes = needed(kept, level)[0]
    branches = _branches(nodes, kept)
    order = put_off(_branches_together(_depth_first(nodes, kept), branches), kept, branches)
    order = [node for node in _with_stores(order, writes, branches) if node.op != "result"]
    runs = itertools.groupby(order, lambda n: (n.op == "call" and n, branches.get(n, ())))
    return [Segment(list(run), tuple(b.condition for b in nest)) for (_, nest), run in runs]


class Effort(NamedTuple):
    """The operations that are never skipped, and the cycles of their longest chain."""

    operations: int
    cycles: int


def effort(roots: Collection[Node]) -> Effort:
    nodes = needed(roots, Level.STEP)[0]
    branches, of_routine = _branches(nodes, roots), functools.cache(effort)
    operations = 0
    ready: dict[Node, int] = {}
    for node in nodes:
        own = of_routine(node.data.results) if node.op == "call" else Effort(1, latency(node.op))
        if node not in branches:
            operations += own.operations
            ready[node] = own.cycles + max(ready.get(arg, 0) for arg in node.args)
    return Effort(operations, max(ready.values(), default=0))


class _Branch(NamedTuple):
    """The true side of a `lax.cond`."""

    condition: Node
    identity: int


# Branches that lie within one another, outermost first.
_Nest = tuple[_Branch, ...]


def _branch_ended_by(node: Node) -> _Branch | None:
    ends = node.op == "select" and node.data is not None
    return _Branch(node.args[0], node.data) if ends else None


def _common(a: _Nest, b: _Nest) -> _Nest:
    return a if a is b else a[: sum(1 for _ in itertools.takewhile(bool, map(operator.eq, a, b)))]


def _branches(nodes: list[Node], kept: Collection[Node]) -> dict[Node, _Nest]:
    """The nodes that are needed only within some branches, with those branches."""
    nests: dict[Node, _Nest] = dict.fromkeys(kept, ())
    around: dict[_Branch, _Nest] = {}
    results_of: dict[Node, list[_Branch]] = defaultdict(list)

    def need(node: Node, nest: _Nest) -> None:
        nests[node] = _common(nests.get(node, nest), nest)

    # The selects that end a branch come after all of its nodes, and so are met first.
    for node in reversed(nodes):
        for branch in results_of.get(node, ()):
            need(node, (*around[branch], branch))
        nest, ended = nests[node], _branch_ended_by(node)
        if ended:
            around[ended] = _common(around.get(ended, nest), nest)
            results_of[node.args[1]].append(ended)
        for arg in node.args[:: 2 if ended else 1]:
            need(arg, nest)

    sizes: Counter[_Branch] = Counter()
    for node in nodes:
        for branch in nests[node]:
            sizes[branch] += _SHORTEST_BRANCH if node.op == "call" else 1
    worth = {n: tuple(b for b in nests[n] if sizes[b] >= _SHORTEST_BRANCH) for n in nodes}
    return {node: nest for node, nest in worth.items() if nest}


def _branches_together(order: list[Node], branches: dict[Node, _Nest]) -> list[Node]:
    """Move the nodes of each branch to just before the first select that ends it."""
    turns = {node: turn for turn, node in enumerate(order)}
    ends = {_branch_ended_by(node): turns[node] - 0.5 for node in reversed(order)}
    return sorted(order, key=lambda node: (*(ends[b] for b in branches.get(node, ())), turns[node]))


def _with_stores(order: list[Node], writes: list[Write], branches: dict[Node, _Nest]) -> list[Node]:
    """Store each value as soon as it exists and the one it replaces has been read.

    A store that changes nothing outside a branch joins `branches`.
    """
    # An input that only moves to another cell is copied first, before its own is overwritten.
    replaced = {write.old for write in writes}
    copies = {w.value: _extra("copy", w.value) for w in writes if w.value in replaced}
    # A choice between a cell's old value and a new one waits for its store, to save a copy.
    uses = Counter([arg for node in order for arg in node.args] + [w.value for w in writes])
    choices = [
        write
        for write in writes
        if write.value.op == "select" and write.value.args[2] is write.old
        if uses[write.value] == 1 and write.value.args[0] not in replaced
    ]
    last = _rare_updates(order, choices, replaced, branches)
    stored = {node.data.value for node in last if node.op == "store"}
    writes = [write for write in writes if write.value not in stored]
    updates = {v for v, *_ in choices if v not in stored and v.args[1] not in replaced}
    order = [*copies.values(), *(node for node in order if node not in stored)]
    ends = {branches[node][0]: index for index, node in enumerate(order) if node in branches}
    order += last
    made = {node: index for index, node in enumerate(order)}
    read: dict[Node | None, int] = {
        arg: index for index, node in enumerate(order) for arg in node.args if node not in updates
    }
    due: dict[int, list[Node]] = defaultdict(list)
    within: dict[int, list[Node]] = defaultdict(list)
    for write in writes:
        value, unread = copies.get(write.value, write.value), read.get(write.old, -1)
        nodes = [value] * (value in updates) + [write._replace(value=value).store()]
        branch = _branch_ended_by(value) if value in updates else None
        ready = max(unread, *(made.get(arg, -1) for arg in value.args), -1)
        if branch and ready <= ends.get(branch, -2):
            within[ends[branch]] += nodes
            branches.update(dict.fromkeys(nodes, (branch,)))
        else:
            due[max(made.get(value, -1), unread)] += nodes

    placed, waiting = due[-1], []
    for index, node in enumerate(order):
        placed += [node] * (node not in updates) + within[index]
        waiting += due[index]
        if node in updates or (node not in branches and node.op != "call"):
            placed += waiting
            waiting = []
    return placed + waiting


def _rare_updates(
    order: list[Node],
    choices: list[Write],
    replaced: Collection[Node | None],
    branches: dict[Node, _Nest],
) -> list[Node]:
    """The choices that cannot be stored as their branch ends, because an old value is needed
    later. They are made and stored last, in that branch once more, which they join in `branches`.
    """
    chosen = {write.value for write in choices}
    ends = {branches[node][0]: index for index, node in enumerate(order) if node in branches}
    read: dict[Node | None, int] = {
        arg: index
        for index, node in enumerate(order)
        for arg in node.args[: 2 if node in chosen else None]
    }
    groups: dict[_Branch, list[Write]] = defaultdict(list)
    for write in choices:
        if branch := _branch_ended_by(write.value):
            in_time = read.get(write.old, -1) <= ends.get(branch, -2)
            if not in_time or write.value.args[1] in replaced:
                groups[branch].append(write)

    last: list[Node] = []
    needed_later: set[Node] = set()
    for branch, group in groups.items():
        group = [write for write in group if write.old not in needed_later]
        if len(group) >= _FEWEST_STORES_SKIPPED:
            nodes = [write.value for write in group] + [write.store() for write in group]
            branches.update(dict.fromkeys(nodes, (branch,)))
            needed_later.update(write.value.args[1] for write in group)
            last = nodes + last
    return last


def _depth_first(nodes: list[Node], kept: Collection[Node]) -> list[Node]:
    """Reorder array-at-a-time code so that values are used while still in registers.

    A node with one user is computed just before it, which makes trees of expressions. A tree is
    computed as soon as the last tree that it reads has been.
    """
    users: dict[Node, set[Node]] = {node: set() for node in nodes}
    for node in nodes:
        for arg in users.keys() & node.args:
            users[arg].add(node)
    root: dict[Node, Node] = {}
    for node in reversed(nodes):
        alone = len(users[node]) != 1 or node in kept or node.op == "result" or _waits(node)
        user = node if alone else next(iter(users[node]))
        root[node] = node if alone or _waits(user) else root[user]
    readers: dict[Node, dict[Node, None]] = defaultdict(dict)
    for node in nodes:
        for arg in node.args:
            if root.get(arg) is arg:
                readers[arg][root[node]] = None
    missing = Counter(reader for group in readers.values() for reader in group)

    placed: dict[Node, None] = {}
    for first in nodes:
        ready = [first] if root[first] is first and first not in placed else []
        while ready:
            tree = ready.pop()
            _place(tree, placed, root)
            for reader in reversed(readers[tree]):
                missing[reader] -= 1
                if not missing[reader] and not _waits(reader):
                    ready.append(reader)
    return list(placed)


def _waits(node: Node) -> bool:
    """Whether a node keeps its turn: a call, until the last one's results have been read, or
    the end of a branch, until the whole branch is ready.
    """
    return node.op == "call" or _branch_ended_by(node) is not None


def _place(tree: Node, placed: dict[Node, None], computed: Collection[Node]) -> None:
    stack = [tree]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg in computed and arg not in placed]
        if waiting:
            stack.append(min(waiting, key=lambda node: node.op == "mul"))  # a product fuses
        else:
            placed[stack.pop()] = None
