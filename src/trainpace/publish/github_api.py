"""The parts of GitHub's REST API that publishing uses."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property

from pydantic import BaseModel

from trainpace.model.errors import TrainpaceError
from trainpace.publish.api import Api, RefusedError, ignoring_refusal
from trainpace.publish.comment import Marker
from trainpace.publish.review import Comment, PublishSettings, Thread, User
from trainpace.publish.tracker import ISSUE_LABEL, TrackedIssue, Tracker
from trainpace.report.page import clip

_HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
_ACTIONS_BOT = "github-actions[bot]"
_OPEN = {"state": "open"}
_CLOSED = {"state": "closed", "state_reason": "completed"}


class Label(BaseModel):
    """A label on a pull request."""

    name: str


class Repository(BaseModel):
    """A repository, as OWNER/NAME."""

    full_name: str = ""


class Branch(BaseModel):
    """One end of a pull request."""

    sha: str | None = None
    repo: Repository | None = None  # none, once a fork is deleted


class Pull(BaseModel):
    """A pull request."""

    number: int
    head: Branch = Branch()
    base: Branch = Branch()
    labels: list[Label] = []
    merge_commit_sha: str | None = None

    @property
    def label_names(self) -> tuple[str, ...]:
        return tuple(label.name for label in self.labels)


class Issue(BaseModel):
    """An issue, or a pull request as the issues API lists it."""

    number: int
    body: str | None = None
    html_url: str = ""
    user: User | None = None
    state: str = "open"
    pull_request: object = None

    def tracked(self) -> TrackedIssue:
        return TrackedIssue(self.number, self.body or "", self.html_url, self.state == "open")


class GitHub(Tracker):
    """One repository, as one token sees it."""

    def __init__(self, api: Api, repository: str) -> None:
        super().__init__(api)
        self.path = f"repos/{repository}"

    def pull(self, number: int) -> Pull:
        return self.api.call("GET", f"{self.path}/pulls/{number}", Pull)

    def open_pulls(self, head: str | None) -> list[Pull]:
        """`head` is OWNER:BRANCH. The list of a commit's pull requests lacks those of forks."""
        query = {"state": "open", **({"head": head} if head else {})}
        return list(self.api.pages(f"{self.path}/pulls", Pull, query))

    def set_status(self, commit: str, context: str, passed: bool, text: str, url: str) -> None:
        status = {
            "state": "success" if passed else "failure",
            "context": _fitted(context, 255),
            "description": _fitted(text, 140),
            **({"target_url": url} if url else {}),
        }
        # Only the newest status of a context is shown, so a repeat does no harm.
        self.api.call("POST", f"{self.path}/statuses/{commit}", object, status)

    def _own_issues(self, label: str | None, pages: int | None) -> Iterator[TrackedIssue]:
        query = {"labels": label} if label else {"creator": self._login or _ACTIONS_BOT}
        for issue in self.api.pages(f"{self.path}/issues", Issue, {"state": "all", **query}, pages):
            if issue.pull_request is None and self.is_us(issue.user):
                yield issue.tracked()

    def open_issue(self, title: str, body: str, key: Marker) -> TrackedIssue:
        fields = {"title": _fitted(title, 256), "body": body, "labels": [ISSUE_LABEL]}
        path = f"{self.path}/issues"
        return self.api.create(path, Issue, fields, lambda: self.issues(key), Issue.tracked)

    def edit_issue(
        self, issue: TrackedIssue, body: str | None = None, is_open: bool | None = None
    ) -> None:
        changes = {} if body is None else {"body": body}
        if is_open is not None:
            changes |= _OPEN if is_open else _CLOSED
        self.api.call("PATCH", f"{self.path}/issues/{issue.number}", object, changes)

    def thread(self, issue: TrackedIssue) -> Thread:
        return IssueThread(self, issue.number)

    def is_us(self, author: User | None) -> bool:
        author = author or User()
        if self._login:
            return author.login == self._login
        return author.login == _ACTIONS_BOT or (
            author.type == "Bot" and author.login.removesuffix("[bot]") == self._app
        )

    @cached_property
    def _login(self) -> str | None:
        """None for the token of Actions or of an app, which is no user."""
        with ignoring_refusal(403, 404):
            return self.api.call("GET", "user", User).login
        return None

    @cached_property
    def _app(self) -> str | None:
        """Only GraphQL tells an app's token its own name."""
        path = "../graphql" if self.api.root.path.endswith("/api/v3/") else "graphql"
        with contextlib.suppress(RefusedError, KeyError, TypeError):
            answer = self.api.call("POST", path, dict, {"query": "{ viewer { login } }"})
            return str(answer["data"]["viewer"]["login"]).removesuffix("[bot]")
        return None


class IssueThread(Thread):
    """The comments of an issue. To this API, a pull request is one too."""

    edit_method = "PATCH"

    def __init__(self, github: GitHub, number: int) -> None:
        issues = f"{github.path}/issues"
        super().__init__(github.api, f"{issues}/{number}/comments", f"{issues}/comments")
        self._github = github

    def is_ours(self, comment: Comment) -> bool:
        return self._github.is_us(comment.user)

    def url_of(self, comment: Comment) -> str:
        return comment.html_url


@contextlib.contextmanager
def connect(settings: PublishSettings) -> Iterator[GitHub]:
    repository = settings.project or settings.variable("GITHUB_REPOSITORY")
    if not repository:
        raise TrainpaceError("which repository? Set GITHUB_REPOSITORY, or give --repo OWNER/NAME")
    if not re.fullmatch(r"[\w-]+/(?!\.\.?$)[\w.-]+", repository, re.ASCII):
        raise TrainpaceError(f"'{repository}' is not a repository; write it like OWNER/NAME")
    token = settings.credential("GITHUB_TOKEN", "GH_TOKEN")
    if not token:
        raise TrainpaceError(
            "there is no token: set GITHUB_TOKEN (in Actions, to ${{ github.token }}), "
            "or see the text with --dry-run"
        )
    root = settings.api_url or settings.variable("GITHUB_API_URL") or "https://api.github.com"
    headers = {**_HEADERS, "Authorization": f"Bearer {token}"}
    with Api("GitHub", root, headers, settings.retry_policy) as api:
        yield GitHub(api, repository)


def _fitted(text: str, length: int) -> str:
    """A status may hold no character that takes four bytes."""
    return clip(re.sub("[\U00010000-\U0010ffff]", "\ufffd", text), length)
