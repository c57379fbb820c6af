"""The head's extra cost, site by site, once code that only moved has been set against itself.

What the base has more of is cancelled against what the head has more of, the most alike first:
the same line under the nearest common caller, and then anything under it. So a function that was
renamed, wrapped or moved has no excess, and nor has a line that was reworded at the same cost.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from trainpace.explain.costs import Costs
from trainpace.model.profile import Site
from trainpace.model.run import Floats


def excess_of(costs: Costs) -> Floats:
    """For each site. It adds up to the whole difference, or to zero if the head costs less."""
    gains = costs.gains
    paths = [_path(site) for site in costs.sites]
    leaves = [(site.stack[-1].code if site.stack else "", site.operator) for site in costs.sites]
    _cancel(gains, paths, leaves)
    _cancel(gains, paths, [None] * len(paths))
    return np.maximum(gains, 0.0)


def _path(site: Site) -> tuple[Hashable, ...]:
    """Each function and then its line, so that two lines of one function have a common start."""
    return tuple(part for f in site.stack for part in ((f.module, f.function), f.code))


def _cancel(
    gains: Floats, paths: Sequence[tuple[Hashable, ...]], kinds: Sequence[Hashable]
) -> None:
    """Among sites of one kind, from the leaves of their call tree up to its root."""
    prefixes: dict[Hashable, int] = {}  # each node of the tree, by its parent and its part
    by_depth: defaultdict[int, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in np.flatnonzero(gains).tolist():
        node = -1
        for depth, part in enumerate((kinds[row], *paths[row])):
            node = prefixes.setdefault((node, part), len(prefixes))
            by_depth[depth][node].append(row)
    for depth in sorted(by_depth, reverse=True):
        for rows in (rows for rows in by_depth[depth].values() if len(rows) > 1):
            values = gains[rows]
            more, less = values[values > 0].sum(), -values[values < 0].sum()
            if more and less:
                common = min(more, less)
                gains[rows] = values * np.where(values > 0, 1 - common / more, 1 - common / less)
