"""A project's issues, as much of them as the nightly report needs on GitHub and on GitLab."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from trainpace.publish.api import Api
from trainpace.publish.comment import Marker, has_marker
from trainpace.publish.review import Thread

ISSUE_LABEL = "trainpace"
_UNLABELLED_PAGES = 3  # of our newest issues, searched for those that have lost the label


@dataclass(frozen=True)
class TrackedIssue:
    """An issue that the token's own account wrote."""

    number: int  # within its project, as #NUMBER names it
    body: str
    url: str
    is_open: bool


class Tracker(ABC):
    """One project's issues, as one token sees them."""

    def __init__(self, api: Api) -> None:
        self.api = api

    def issues(self, key: Marker) -> list[TrackedIssue]:
        """Ours with this key, oldest first. A recent one is found even if its label is gone."""
        listed = (*self._own_issues(ISSUE_LABEL, None), *self._own_issues(None, _UNLABELLED_PAGES))
        issues = {issue.number: issue for issue in listed if has_marker(issue.body, key)}
        return [issues[number] for number in sorted(issues)]

    @abstractmethod
    def _own_issues(self, label: str | None, pages: int | None) -> Iterator[TrackedIssue]:
        """Open and closed, newest first, from this many pages or from all."""

    @abstractmethod
    def open_issue(self, title: str, body: str, key: Marker) -> TrackedIssue:
        """With the label. If the answer is lost, `key` finds the issue, so none is opened twice."""

    @abstractmethod
    def edit_issue(
        self, issue: TrackedIssue, body: str | None = None, is_open: bool | None = None
    ) -> None:
        """What is None stays as it is."""

    @abstractmethod
    def thread(self, issue: TrackedIssue) -> Thread:
        """Its comments."""
