"""The commits that have stored runs, in git's order, and their addresses on the forge."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote, unquote, urlsplit

from trainpace.model.errors import NotFound, TrainpaceError
from trainpace.model.history import ListedRun, Track, from_microseconds, to_microseconds
from trainpace.model.round import PullRequest
from trainpace.repo.git import CommitOrder, Repo

# The fewest characters that name a commit, as in git.
_MIN_ABBREVIATION = 4
_PULL_PATHS = {"github": "pull", "gitlab": "-/merge_requests"}


@dataclass(frozen=True)
class Commit:
    """A commit that has stored runs."""

    name: str  # its full hash, where that is known
    time: datetime  # of its first run
    mainline: bool
    spellings: tuple[str, ...]  # as it is stored


class Commits:
    """The commits of these tracks and runs, in git's order."""

    def __init__(
        self, tracks: Iterable[Track], off_main_line: Iterable[ListedRun], order: CommitOrder
    ) -> None:
        first_times: dict[str | None, int] = {}
        for track in tracks:
            if not first_times.keys() >= set(track.commits):
                newest_first = zip(track.commits[::-1], track.times[::-1].tolist(), strict=True)
                first_times = dict(newest_first) | first_times
        on_main_line = set(first_times)
        for run in off_main_line:
            if not run.dirty:
                first_times.setdefault(run.commit, to_microseconds(run.time))
        names = order.names(filter(None, first_times))
        spellings: dict[str, list[str]] = defaultdict(list)
        for spelling in sorted(names, key=lambda spelling: (first_times[spelling], spelling)):
            spellings[names[spelling]].append(spelling)
        by_time = [
            Commit(
                name,
                from_microseconds(first_times[its_spellings[0]]),
                not on_main_line.isdisjoint(its_spellings),
                tuple(its_spellings),
            )
            for name, its_spellings in spellings.items()
        ]
        self._order = order
        self.all = [by_time[index] for index in order.arrange(list(spellings))]
        self.by_name = {name: c for c in self.all for name in (c.name, *c.spellings)}
        # For each, the nearest earlier one, of the main line if there is such.
        self.before: dict[Commit, Commit] = {}
        for earlier, commit in itertools.pairwise(self.all):
            further = self.before.get(earlier, earlier)
            self.before[commit] = further if further.mainline and not earlier.mainline else earlier

    @functools.cached_property
    def places(self) -> dict[str | None, int]:
        """By name, how far along each is, for those of the main line: in its history, or by git."""
        return {
            commit.name: place
            for place, commit in enumerate(self.all)
            if commit.mainline or self._order.is_on_main(commit.name)
        }

    def find(self, typed: str) -> Commit:
        """By a hash, its start, or a tag."""
        typed = typed.strip()
        name = typed if typed in self.by_name else self._order.names([typed])[typed]
        if name in self.by_name:
            return self.by_name[name]
        matches = [commit for commit in self.all if commit.name.startswith(typed.lower())]
        if len(typed) < _MIN_ABBREVIATION or not matches:
            raise NotFound(f"no stored run is of the commit '{typed}'")
        if len(matches) > 1:
            raise NotFound(f"'{typed}' starts {len(matches)} stored commits; give more of it")
        return matches[0]

    def newest(self) -> Commit:
        """Of the main line, if it has one with another before it."""
        return ([commit for commit in self.all[1:] if commit.mainline] or self.all)[-1]


def commit_links(repo: Repo | None, given: str | None = None) -> str | None:
    """The address that a commit's hash is added to. From `given`, or else from the remote."""
    if given:
        prefix = _link_prefix(given)
        if prefix is None:  # it is not repeated, as it may hold a password
            raise TrainpaceError("--repo-url must be an address like https://HOST/OWNER/PROJECT")
        return prefix
    remotes = (repo.ask("remote") or "").split() if repo else []
    if repo is None or not remotes:
        return None
    name = "origin" if "origin" in remotes else remotes[0]
    return _link_prefix(repo.ask("config", "--get", f"remote.{name}.url") or "")


def pull_request_link(commits: str, pull: PullRequest) -> str:
    """`commits` is what `commit_links` gave."""
    return f"{commits.rsplit('/', 2)[0]}/{_PULL_PATHS[pull.forge]}/{pull.number}"


def _link_prefix(url: str) -> str | None:
    """Rebuilt from the host and the path alone, so that no credential comes along."""
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return None
    path = parts.path.rstrip("/").removesuffix(".git")
    # With a slash left unencoded in a password, the rest of it would pass for the path.
    if "@" in path + parts.query + parts.fragment or not path:
        return None
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[a-z0-9._-]+", host):
        return None
    page = "commits" if host == "bitbucket.org" else "commit"
    return f"{parts.scheme}://{host}{f':{port}' if port else ''}{quote(unquote(path))}/{page}/"
