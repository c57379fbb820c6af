"""The stacks of two sides as one call tree."""

from collections import defaultdict
from collections.abc import Iterator

from trainpace.explain.costs import Costs
from trainpace.model.causes import FlameNode

_SMALLEST = 0.002  # of a step; a narrower node could not be seen
_DEEPEST = 200


def flame_nodes(costs: Costs) -> tuple[FlameNode, ...]:
    base, head = costs.base.mean(axis=1), costs.head.mean(axis=1)
    least = _SMALLEST * max(base.sum(), head.sum())

    def below(rows: list[int], depth: int) -> Iterator[FlameNode]:
        children: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for row in rows if depth < _DEEPEST else ():
            for frame in costs.sites[row].stack[depth : depth + 1]:
                children[frame.module, frame.function].append(row)
        for key in sorted(children, key=lambda key: key[::-1]):
            mine = children[key]
            seconds = round(float(base[mine].sum()), 7), round(float(head[mine].sum()), 7)
            if max(seconds) >= least:
                frame = costs.sites[max(mine, key=lambda row: (head[row], base[row]))].stack[depth]
                yield FlameNode(depth, frame.function, frame.where, *seconds)
                yield from below(mine, depth + 1)

    return tuple(below(list(range(len(costs.sites))), 0))
