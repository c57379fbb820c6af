"""The lists of runs and of comparisons: a search in them, and one page of what it finds.

In a static site, static/listing.js does the same to all the rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from urllib.parse import urlencode

from trainpace.model.history import ListedRun
from trainpace.store.queries import RunFilter, Word
from trainpace.web.reports import Summary
from trainpace.web.state import DashboardState

Item = TypeVar("Item")

PAGE_SIZE = 100
MIN_OF_HASH = 6  # characters; a shorter word, such as bf16, is in some hash by chance
MAX_SEARCH = 200  # characters


@dataclass(frozen=True)
class Search:
    """Every word of `q` must be found, in any case, and each of `filters` must be equal."""

    q: str = ""
    page: int = 1
    filters: Mapping[str, str] = field(default_factory=dict)

    @property
    def words(self) -> list[str]:
        return list(dict.fromkeys(self.q.lower().split()))

    @property
    def is_narrowed(self) -> bool:
        return bool(self.words) or any(self.filters.values())

    def part(self, total: int) -> slice:
        """A page past the end is the last one."""
        start = min(self.page - 1, max(total - 1, 0) // PAGE_SIZE) * PAGE_SIZE
        return slice(start, start + PAGE_SIZE)


@dataclass(frozen=True)
class Listing(Generic[Item]):
    """The items from the `first` on, of the `total` that a search finds."""

    items: Sequence[Item]
    total: int
    search: Search = Search()
    first: int = 0

    def link(self, step: int) -> str | None:
        """To the page so many further on, if there is one."""
        start = self.first + step * PAGE_SIZE
        given = {name: v for name, v in {"q": self.search.q, **self.search.filters}.items() if v}
        query = urlencode({**given, "page": start // PAGE_SIZE + 1})
        return f"?{query}" if 0 <= start < self.total else None


def run_filter(state: DashboardState, search: Search) -> RunFilter:
    words = [
        Word(
            [case for case in state.stored_cases if word in case.lower()],
            [machine for machine in state.machines if word in machine.lower()],
            word if len(word) >= MIN_OF_HASH else "",
        )
        for word in search.words
    ]
    return state.chosen_runs._replace(status=search.filters.get("status", ""), words=words)


def page_of_runs(state: DashboardState, search: Search) -> Listing[ListedRun]:
    """The latest first."""
    if state.runs is None:
        return Listing([], 0, search)
    which = run_filter(state, search)
    part = search.part(total := state.runs.count(which))
    return Listing(state.runs.newest(which, part), total, search, part.start)


def matching(summaries: Sequence[Summary], search: Search) -> list[Summary]:
    def matches(summary: Summary) -> bool:
        text, hashes = summary.text, summary.hashes
        return all(
            word in text or (len(word) >= MIN_OF_HASH and word in hashes) for word in search.words
        ) and all(value in ("", getattr(summary, name)) for name, value in search.filters.items())

    return list(filter(matches, summaries))


def page_of_summaries(summaries: Sequence[Summary], search: Search) -> Listing[Summary]:
    chosen = matching(summaries, search)
    part = search.part(len(chosen))
    return Listing(chosen[part], len(chosen), search, part.start)
