"""Finds the cheapest set of tensors from which others can be computed, as a minimum cut."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence

# Each tensor is two nodes, before and after the edge that stands for saving it. Flow runs from backward to forward.
_Node = tuple[int, bool]
_BACKWARD, _FORWARD = (-1, False), (-1, True)


def cheapest_to_save(
    needed: Collection[int], inputs: Mapping[int, Sequence[int]], costs: Mapping[int, int]
) -> set[int]:
    """Return the tensors to save so that all of `needed` can be had. Only those in `inputs` can be recomputed.

    Of several cuts with the same cost, this is the one that recomputes the least.
    """
    room: defaultdict[_Node, dict[_Node, float]] = defaultdict(dict)

    def connect(start: _Node, end: _Node, capacity: float = math.inf) -> None:
        room[start][end] = capacity
        room[end].setdefault(start, 0)

    for tensor in needed:
        connect(_BACKWARD, (tensor, False))
    for tensor, cost in costs.items():
        connect((tensor, False), (tensor, True), cost)
        for source in [(other, False) for other in inputs[tensor]] if tensor in inputs else [_FORWARD]:
            connect((tensor, True), source)
    while _FORWARD in (reached := _reached(room)):
        path, node = [], _FORWARD
        while node != _BACKWARD:
            path.append((reached[node], node))
            node = reached[node]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
    return {tensor for tensor in costs if (tensor, False) in reached and (tensor, True) not in reached}


def _reached(room: Mapping[_Node, Mapping[_Node, float]]) -> dict[_Node, _Node]:
    """Return the nodes that more flow can reach, each with the one before it on a shortest path."""
    before, queue = {_BACKWARD: _BACKWARD}, deque([_BACKWARD])
    while queue and _FORWARD not in before:
        node = queue.popleft()
        for neighbour, capacity in room[node].items():
            if capacity and neighbour not in before:
                before[neighbour] = node
                queue.append(neighbour)
    return before
