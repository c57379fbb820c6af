"""A comparison on a pull or merge request: its labels' say, and its one comment.

All of this is the same on GitHub and GitLab.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from pydantic import BaseModel

from trainpace.model.comparison import Report, Result
from trainpace.model.errors import TrainpaceError
from trainpace.model.outcomes import Post, Published
from trainpace.model.secrets import Redactor, secrets_of
from trainpace.model.units import short_commit
from trainpace.publish.api import Api, RetryPolicy, ignoring_refusal
from trainpace.publish.comment import (
    CommentContext,
    Marker,
    comparison_comment,
    has_marker,
    is_commit,
    is_full_commit,
    marked,
    marker_of,
)
from trainpace.report.comparison import next_steps, warning
from trainpace.report.page import NextStep, one_line

_MAX_NAME = 100  # characters; the name goes into a commit status's context, which holds 255


@dataclass(frozen=True)
class PublishSettings:
    """The flags of `publish`. What they leave open comes from `env`."""

    project: str | None = None
    number: int | None = None  # of the pull or merge request
    commit: str | None = None
    token: str | None = field(default=None, repr=False)
    api_url: str | None = None
    name: str = ""
    label: str = "accept-slowdown"
    strict: bool = False
    unconfirmed: bool = False
    summary_only: bool = False
    dry_run: bool = False
    retry_policy: RetryPolicy = field(default_factory=RetryPolicy)
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)

    def __post_init__(self) -> None:
        if len(self.name) > _MAX_NAME or not self.name.isprintable():
            raise TrainpaceError(f"--name must be one line of at most {_MAX_NAME} characters")
        if self.commit and not is_full_commit(self.commit):
            raise TrainpaceError(f"--commit '{self.commit}' is not a full commit hash")

    def variable(self, *names: str) -> str:
        """The first of these that is set and not empty."""
        return next(filter(None, (self.env.get(name, "").strip() for name in names)), "")

    def number_in(self, name: str) -> int:
        """The variable as a number, or else zero."""
        return int(self.variable(name)) if self.variable(name).isdecimal() else 0

    def credential(self, *names: str) -> str:
        token = (self.token or "").strip() or self.variable(*names)
        if not (token.isascii() and token.isprintable()) or " " in token:
            raise TrainpaceError("the token has a space or another character that no token has")
        return token

    @property
    def redact(self) -> Redactor:
        flags = {"FLAG_TOKEN": self.token or "", "URL": self.api_url or ""}
        return Redactor(secrets_of({**self.env, **flags}))


@dataclass(frozen=True)
class Origin:
    """The change that was measured, and the CI run that did it."""

    number: int | None = None
    commit: str | None = None  # the change's own, not the merge commit that CI made of it
    labels: tuple[str, ...] = ()
    run: int = 0  # later pushes have higher numbers, and a repeated run keeps its own
    url: str = ""  # of the run
    newest: str | None = None  # the change's head now, if the service has been asked

    def completed(self, settings: PublishSettings, report: Report) -> Self:
        """The flags come before what the job says, and that before the report."""
        origin = self
        if settings.number and self.number not in (None, settings.number):
            origin = replace(self, commit=None, labels=())  # the job's event is about another
        head = report.sides[-1] if report.sides else None
        measured = head.commit if head and not head.dirty and is_commit(head.commit) else None
        commit = settings.commit or origin.commit or measured
        return replace(origin, number=settings.number or self.number, commit=commit)

    @property
    def is_overtaken(self) -> bool:
        return bool(self.commit and self.newest and self.commit != self.newest)

    def is_older_than(self, marker: Marker) -> bool:
        """Whether the comment with this marker is about a later push."""
        commit, run = marker.get("commit"), marker.get("run", "")
        if self.commit and self.commit in (commit, self.newest):
            return False
        is_later_run = run.isdecimal() and 0 < self.run < int(run[:30])
        return is_later_run or (self.is_overtaken and commit == self.newest)


class Review:
    """A comparison on its pull or merge request, once the labels have had their say."""

    def __init__(self, report: Report, origin: Origin, settings: PublishSettings) -> None:
        self.origin, self._settings = origin, settings
        report = report.under(settings.strict)
        self.report, self._accepted_by = _under_labels(report, origin.labels, settings.label)
        self.passed = not self.report.exit_code()

    def outcome(self) -> Published:
        published = Published(self.report.verdict, self.passed, self._accepted_by)
        if text := warning(self.report):  # a commit's status can only pass or fail
            published.warnings.append(one_line(text))
        return published

    def text(self, max_bytes: int) -> str:
        name, origin, steps = self._settings.name, self.origin, list(self._steps())
        context = CommentContext(name, steps, origin.commit, origin.url)
        return comparison_comment(self.report, context, max_bytes)

    def post(self, thread: "Thread", max_bytes: int) -> tuple[Post, str]:
        """What was done, and the comment's address if it now shows this comparison."""
        comment, action = thread.keep_one(
            {"kind": "compare", "name": self._settings.name},
            self.text(max_bytes),
            {"commit": self.origin.commit or "", "run": str(self.origin.run or "")},
            self.origin.is_older_than,
        )
        url = thread.url_of(comment)
        if action == "left alone":
            return Post("comment", f"{action}: it is about a newer commit", url), ""
        return Post("comment", action, url), url

    def _steps(self) -> Iterator[NextStep]:
        if self.origin.is_overtaken:
            commit = short_commit(self.origin.commit)
            yield NextStep(f"This is about {commit}, which is no longer the head.")
        if self._accepted_by:
            yield NextStep("Accepted as intended by the label", ", ".join(self._accepted_by[:5]))
            if self.report.verdict == "failed":
                yield NextStep("The label does not excuse a case that failed.")
        label = self._settings.label if self.origin.number else ""
        yield from next_steps(self.report, label)


def _under_labels(report: Report, labels: Sequence[str], name: str) -> tuple[Report, list[str]]:
    """The report, and the labels that changed it.

    The label NAME does what `--accept ''` does, and NAME:TEXT what `--accept TEXT` does.
    """
    form = re.compile(rf"{re.escape(name)}(?::\s*(\S.*))?", re.IGNORECASE)
    texts = {label: match[1] or "" for label in labels if name and (match := form.fullmatch(label))}
    used: dict[str, None] = {}

    def judged(result: Result) -> Result:
        label = next((label for label, text in texts.items() if text in result.case), None)
        accepted = result.if_accepted(report.rule_out)
        if label is None or accepted is result or not (result.counts or result.is_alarming):
            return result
        used[label] = None
        return accepted

    results = tuple(map(judged, report.results))
    return replace(report, results=results), list(used)


class User(BaseModel):
    """An account. GitLab's are told apart by their id, and GitHub's by their login."""

    id: int | None = None
    login: str = ""
    type: str = ""


class Comment(BaseModel):
    """A comment on GitHub or a note on GitLab."""

    id: int
    body: str | None = None
    html_url: str = ""  # GitHub's
    user: User | None = None  # GitHub's
    author: User | None = None  # GitLab's
    system: bool = False  # GitLab wrote it itself, as for a new label


class Thread(ABC):
    """The comments of a pull request, a merge request or an issue."""

    edit_method: str
    oldest_first: Mapping[str, str] = {}  # the query that asks for that order

    def __init__(self, api: Api, list_path: str, comment_path: str) -> None:
        """A comment's own path is `comment_path` and its id."""
        self._api, self._list_path, self._comment_path = api, list_path, comment_path

    @abstractmethod
    def is_ours(self, comment: Comment) -> bool:
        """Whether the token's own account wrote it."""

    @abstractmethod
    def url_of(self, comment: Comment) -> str: ...

    def keep_one(
        self,
        key: Marker,
        body: str,
        stamp: Marker | None = None,
        is_newer: Callable[[Marker], bool] = lambda _: False,
    ) -> tuple[Comment, Literal["created", "updated", "left alone"]]:
        """Make `body` our one comment with this key, unless the `stamp` of that one is newer."""
        text = marked(body, {**key, **(stamp or {})})
        action: Literal["created", "updated", "left alone"] = "updated"
        comments = self._find(key)
        if not comments:
            added, action = self._add(text, key), "created"
            # Another job, or a request of ours that seemed lost, may have posted in the meantime.
            comments = self._find(key) or [added]
        if newer := [comment for comment in comments if is_newer(marker_of(comment.body))]:
            text, action = newer[-1].body or "", "left alone"
        kept = comments[0]
        if (kept.body or "").strip() != text.strip():
            if edited := self._edit(kept, text):
                kept = edited
            else:
                kept, action = self._add(text, key), "created"
        for copy in comments[1:]:
            if copy.id != kept.id:
                with ignoring_refusal(404):
                    self._api.call("DELETE", f"{self._comment_path}/{copy.id}", object)
        return kept, action

    def _find(self, key: Marker) -> list[Comment]:
        """Ours with this key, oldest first. One that moves between pages is listed twice."""
        pages = self._api.pages(self._list_path, Comment, self.oldest_first)
        comments = {comment.id: comment for comment in pages}.values()
        return [c for c in comments if has_marker(c.body, key) and self.is_ours(c)]

    def _add(self, text: str, key: Marker) -> Comment:
        return self._api.create(
            self._list_path, Comment, {"body": text}, lambda: self._find(key), lambda added: added
        )

    def _edit(self, comment: Comment, text: str) -> Comment | None:
        """None if someone has just deleted it."""
        path = f"{self._comment_path}/{comment.id}"
        with ignoring_refusal(404):
            return self._api.call(self.edit_method, path, Comment, {"body": text})
        return None
