"""The head's extra cost, site by site, once code that only moved has been set against itself.

What the base has more of is cancelled against what the head has more of, the most alike first:
the same line under the nearest common caller, the same operator, and then anything. So a function
that was renamed, wrapped or moved has no excess, and nor has a line that was only reworded.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from trainpace.explain.costs import Costs
from trainpace.model.run import Floats

_NAME = re.compile(r"[^\W\d]\w*")


def excess_of(costs: Costs) -> Floats:
    """For each site. It adds up to the whole difference, or to zero if the head costs less."""
    gains, plain = costs.gains, _without_renaming(costs)
    # Each function and then its line, so that two lines of one function have a common start.
    paths = [
        tuple(part for f in site.stack for part in (plain(f.module, f.function), plain(f.code)))
        for site in costs.sites
    ]
    leaves = [(path[-1:], site.operator) for path, site in zip(paths, costs.sites, strict=True)]
    _cancel(gains, paths, leaves)
    _cancel(gains, paths, [site.operator for site in costs.sites])
    _cancel(gains, paths, [None] * len(paths))
    return np.maximum(gains, 0.0)


def _without_renaming(costs: Costs) -> Callable[..., str]:
    """Gives texts with a blank for each name that only one side has."""

    def names(side: Floats) -> set[str]:
        frames = {f for row in np.flatnonzero(side.any(axis=1)) for f in costs.sites[row].stack}
        return {name for f in frames for name in _NAME.findall(f"{f.module} {f.function} {f.code}")}

    common = names(costs.base) & names(costs.head)

    @functools.cache
    def plain(*texts: str) -> str:
        return _NAME.sub(lambda name: name[0] if name[0] in common else "_", " ".join(texts))

    return plain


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
