"""The `history` command: the stored points, in git's order."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from trainpace.model.errors import MOST_NAMED, TrainpaceError
from trainpace.model.history import StoredPoint
from trainpace.model.options import Options
from trainpace.repo.git import CommitOrder
from trainpace.store.store import open_store
from trainpace.suite.project import Project


def history(
    options: Options | None = None, metric: str | None = None, everything: bool = False
) -> list[StoredPoint]:
    """Oldest commit first. `everything` adds comparisons, pull requests and dirty trees."""
    options = options or Options()
    project = Project.find(options)
    store = open_store(options, project.root)
    points = [
        point
        for point in (store.find.points(options.selects, everything) if store else ())
        if metric in (None, point.metric) and options.machine in ("", point.machine)
    ]
    return _in_git_order(points, CommitOrder(project.repo)) if points and project.repo else points


def _in_git_order(points: list[StoredPoint], order: CommitOrder) -> list[StoredPoint]:
    """Each series is arranged by itself, as `check` does, in the places that it has by time."""
    series: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for place, point in enumerate(points):
        if point.mainline:
            series[point.case, point.metric, point.machine, point.basis].append(place)
    arranged = list(points)
    for places in series.values():
        ranked = order.arrange([points[place].commit for place in places])
        for place, index in zip(places, ranked, strict=True):
            arranged[place] = points[places[index]]
    return arranged


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """Like `did_you_mean`, for stored names: they may be thousands, and letter case counts."""
    known = {choice.lower(): choice for choice in choices}
    near = (
        difflib.get_close_matches(typed.lower(), known, n=1)
        or [name for name in known if typed.lower() in name]
        or difflib.get_close_matches(typed.lower(), {n.partition("[")[0] for n in known}, n=1)
    )
    if near:
        return f"Did you mean '{known.get(near[0], near[0])}'?"
    if not known:
        return "There are none to choose from."
    which = "Some are" if len(known) > MOST_NAMED else "Choose from"
    return f"{which}: {', '.join(list(known.values())[:MOST_NAMED])}."


def no_such_case(keywords: Sequence[str], cases: Iterable[str]) -> TrainpaceError:
    words = " or ".join(f"'{word}'" for word in keywords)
    return TrainpaceError(
        f"no stored case has {words} in its name. {suggestion(keywords[0], cases)}"
    )
