"""The parts of GitLab's REST API that publishing uses."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property
from urllib.parse import quote, unquote

from pydantic import BaseModel

from trainpace.model.errors import TrainpaceError
from trainpace.publish.api import Api
from trainpace.publish.comment import Marker
from trainpace.publish.review import Comment, PublishSettings, Thread, User
from trainpace.publish.tracker import ISSUE_LABEL, TrackedIssue, Tracker
from trainpace.report.page import clip

NEEDED_TOKEN = (
    "a project or personal access token with the api scope "
    "(CI_JOB_TOKEN cannot post notes or issues)"
)
_MAX_TITLE = 255  # characters
# GitLab links references in a title too: to issues, merge requests, epics, milestones, labels and
# snippets. A word joiner, which has no width, keeps them from matching.
_REFERENCE = re.compile(r'[#!&%~$](?=[\w"])')


class MergeRequest(BaseModel):
    """A merge request."""

    sha: str | None = None
    labels: list[str] = []
    web_url: str = ""


class _Issue(BaseModel):
    iid: int  # its `id` counts through all of GitLab's projects
    description: str | None = None
    web_url: str = ""
    author: User | None = None
    state: str = "opened"

    def tracked(self) -> TrackedIssue:
        return TrackedIssue(self.iid, self.description or "", self.web_url, self.state != "closed")


class GitLab(Tracker):
    """One project, as one token sees it."""

    def __init__(self, api: Api, project: str) -> None:
        super().__init__(api)
        self._path = f"projects/{quote(unquote(project), safe='')}"

    def merge_request(self, number: int) -> MergeRequest:
        return self.api.call("GET", f"{self._path}/merge_requests/{number}", MergeRequest)

    def merge_request_thread(self, number: int, web_url: str) -> Thread:
        return _NoteThread(self, f"{self._path}/merge_requests/{number}", web_url)

    def _own_issues(self, label: str | None, pages: int | None) -> Iterator[TrackedIssue]:
        query = {"state": "all", "author_id": str(self._own_id)}
        query |= {"labels": label} if label else {}
        issues = self.api.pages(f"{self._path}/issues", _Issue, query, pages)
        return (issue.tracked() for issue in issues if self.is_us(issue.author))

    def open_issue(self, title: str, body: str, key: Marker) -> TrackedIssue:
        title = clip(_REFERENCE.sub("\\g<0>\u2060", title), _MAX_TITLE)
        fields = {"title": title, "description": body, "labels": ISSUE_LABEL}
        path = f"{self._path}/issues"
        return self.api.create(path, _Issue, fields, lambda: self.issues(key), _Issue.tracked)

    def edit_issue(
        self, issue: TrackedIssue, body: str | None = None, is_open: bool | None = None
    ) -> None:
        changes = {} if body is None else {"description": body}
        if is_open is not None:
            changes["state_event"] = "reopen" if is_open else "close"
        self.api.call("PUT", f"{self._path}/issues/{issue.number}", object, changes)

    def thread(self, issue: TrackedIssue) -> Thread:
        return _NoteThread(self, f"{self._path}/issues/{issue.number}", issue.url)

    def is_us(self, author: User | None) -> bool:
        return author is not None and author.id is not None and author.id == self._own_id

    @cached_property
    def _own_id(self) -> int | None:
        return self.api.call("GET", "user", User).id


class _NoteThread(Thread):
    """The notes of the merge request or the issue at `path`."""

    edit_method = "PUT"
    oldest_first = {"sort": "asc", "order_by": "created_at"}  # noqa: RUF012

    def __init__(self, gitlab: GitLab, path: str, web_url: str) -> None:
        super().__init__(gitlab.api, f"{path}/notes", f"{path}/notes")
        self._gitlab, self._web_url = gitlab, web_url

    def is_ours(self, comment: Comment) -> bool:
        return not comment.system and self._gitlab.is_us(comment.author)

    def url_of(self, comment: Comment) -> str:
        return f"{self._web_url}#note_{comment.id}" if self._web_url else ""


@contextlib.contextmanager
def connect(settings: PublishSettings, project: str) -> Iterator[GitLab]:
    if not project.strip("."):
        raise TrainpaceError("which project? Give --project, as its id or as GROUP/NAME")
    token = settings.credential("GITLAB_TOKEN")
    if not token:
        raise TrainpaceError(f"there is no token: set GITLAB_TOKEN to {NEEDED_TOKEN}")
    root = settings.api_url or settings.variable("CI_API_V4_URL") or "https://gitlab.com/api/v4"
    with Api("GitLab", root, {"PRIVATE-TOKEN": token}, settings.retry_policy) as api:
        yield GitLab(api, project)
