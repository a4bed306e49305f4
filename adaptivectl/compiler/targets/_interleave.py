"""Mixes independent chains of operations, so that the processor seldom waits on one."""

import bisect
from collections import Counter, defaultdict

from ..graph._nodes import Node

# Typical of current processors, in cycles.
_LATENCIES = {"fma": 4, "mul": 3, "lookup": 5, "div": 13, "sqrt": 20, "bitcast": 0, "neg": 0}
_USUAL_LATENCY = 2
_CYCLES_PER_OPERATION = 0.33
# How far ahead an operation may be taken from. Any further, and the registers run out.
_REACH = 120


def latency(op: str) -> int:
    return _LATENCIES.get(op, _USUAL_LATENCY)


def interleaved(nodes: list[Node]) -> list[Node]:
    """`nodes`, where one whose operands are still under way gives its turn to a later one."""
    groups = _fused(nodes)
    index_of = {node: index for index, group in enumerate(groups) for node in group}
    followers: list[list[int]] = [[] for _ in groups]
    readers: dict[Node, set[int]] = defaultdict(set)
    missing = []
    for index, group in enumerate(groups):
        args = [arg for node in group for arg in node.args]
        before = {index_of[arg] for arg in args if arg in index_of} - {index}
        if group[0].op == "store":
            before |= readers[group[0].data.old]
        for arg in args:
            readers[arg].add(index)
        for earlier in before:
            followers[earlier].append(index)
        missing.append(len(before))

    ready_at = [0.0] * len(groups)
    waiting = [index for index, count in enumerate(missing) if not count]
    placed: list[Node] = []
    now = 0.0
    while waiting:
        index = waiting[0]
        for other in waiting:
            if ready_at[index] <= now or other > waiting[0] + _REACH:
                break
            index = other if ready_at[other] < ready_at[index] else index
        waiting.remove(index)
        placed += groups[index]
        op = "fma" if len(groups[index]) > 1 else groups[index][0].op
        cycles = latency(op)
        now = max(now, ready_at[index]) + _CYCLES_PER_OPERATION * bool(cycles)
        for follower in followers[index]:
            ready_at[follower] = max(ready_at[follower], now + cycles)
            missing[follower] -= 1
            if not missing[follower]:
                bisect.insort(waiting, follower)
    return placed


def _fused(nodes: list[Node]) -> list[list[Node]]:
    """The nodes as instructions: a product goes with the sum that alone uses it."""
    uses = Counter(arg for node in nodes for arg in node.args)
    groups: list[list[Node]] = []
    for node in nodes:
        last = groups[-1][-1] if groups else node
        if node.op in ("add", "sub") and last.op == "mul" and last in node.args and uses[last] == 1:
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups
