"""Puts work off until it is needed, where that leaves fewer values to be kept in memory."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..graph._nodes import Node


def put_off(
    order: list[Node], kept: Collection[Node], branches: Mapping[Node, Sequence[Any]]
) -> list[Node]:
    """Move each expression to its first user, if all that it reads lives that long in any case.

    The nodes of `branches` stay where they are, and together.
    """
    turns: dict[Node, int] = {}
    opened: dict[Any, int] = {}
    users: dict[Node, set[Node]] = defaultdict(set)
    for turn, node in enumerate(order):
        turns[node] = opened.setdefault(branches[node][0], turn) if node in branches else turn
        for arg in (*node.args, *(branch.condition for branch in branches.get(node, ()))):
            users[arg].add(node)

    def is_free(node: Node) -> bool:
        ends_branch = node.op == "select" and node.data is not None
        return not (node in branches or node.op in ("call", "result") or ends_branch)

    def is_inner(node: Node) -> bool:
        alone = len(users[node]) == 1 and node not in kept and node in turns
        return alone and is_free(node) and all(map(is_free, users[node]))

    for root in reversed(order):
        if is_inner(root) or not is_free(root):
            continue
        tree = [root]
        for node in tree:
            tree += filter(is_inner, set(node.args))
        turn = turns[root]
        if root not in kept:
            wanted = min(turns[user] for user in users[root])
            read = {arg for node in tree for arg in node.args if arg in turns}.difference(tree)
            if all(any(turns[user] >= wanted for user in users[arg]) for arg in read):
                turns.update(dict.fromkeys(tree, max(turn, wanted)))
    return sorted(order, key=turns.__getitem__)
