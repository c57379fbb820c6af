"""A report of `check` in a tracker: a comment in the month's issue, and an issue per regression.

All that trainpace remembers from night to night is in the markers of those issues.
"""

import calendar
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Self

from trainpace.model.comparison import Report, Result
from trainpace.model.outcomes import Post, Published
from trainpace.model.units import format_change, short_commit
from trainpace.publish.comment import (
    COMMENT_BYTES,
    Marker,
    SizeBudget,
    folded,
    has_marker,
    heading,
    is_commit,
    left_out,
    link,
    marked,
    marker_of,
    run_item,
)
from trainpace.publish.review import PublishSettings
from trainpace.publish.tracker import TrackedIssue, Tracker
from trainpace.report.comparison import commit_step, next_steps, one_per_gap
from trainpace.report.markdown import bullet, escape, paragraphs
from trainpace.report.page import Fact, clip, count, one_line

_MAX_NEW_ISSUES = 10  # per night; the others open on the following nights
_MAX_SERIES = 2_000  # in one issue's marker
_ID_LENGTH = 10  # hexadecimal digits for each series in a marker
_ISSUE_BYTES = 30_000  # the marker can take as much again
_OPEN_ROWS = 60  # a longer table is folded, since a month has thirty of them
_OPEN_LOGS = 2
_MONTH_BODY = (
    "Each night, trainpace adds a comment here with every case's newest result beside the "
    "level of its history. A confirmed regression also gets an issue of its own, so there is "
    "no need to watch this one. It is closed when the next month's opens.\n"
)


class Night:
    """One report of `check`. Its time is that of its newest run."""

    def __init__(
        self, report: Report, settings: PublishSettings, run_url: str, compare_url: str
    ) -> None:
        """`compare_url`, followed by /OLD...NEW, shows the commits between two. It may be empty."""
        self._report, self._settings = report, settings
        self._run_url, self._compare_url = run_url, compare_url
        times = (_parse_time(result.standing.head_time) for result in report.results)
        self._time = max(filter(None, times), default=datetime.now(UTC))
        self._stamp = self._time.isoformat(timespec="seconds")
        self._title_suffix = f" ({settings.name})" if settings.name else ""

    def outcome(self) -> Published:
        return Published(self._report.verdict, not self._report.exit_code())

    def text(self, max_bytes: int, issue_news: Iterable[str] = ()) -> str:
        """The night's comment. `issue_news` are sentences in Markdown."""
        report, budget = self._report, SizeBudget(self._report, max_bytes)
        results = sorted(one_per_gap(report.results), key=Result.rank)
        title = budget.heading(", ".join(filter(None, [self._settings.name, self._stamp[:10]])))
        footer = budget.footer([] if report.machine else _machine_facts(results), self._run_url)
        advice = budget.next_steps(next_steps(report))
        notes = budget.items((f"- {text}\n" for text in issue_news), "issue", 0.1)
        notes += budget.notes(report.notes)
        news = [
            result
            for result in results
            if result.verdict != "unchanged"
            or result.warnings
            or result.standing.confirmed is False
        ]
        remarks = budget.remarks(news, share=0.1, logs=_OPEN_LOGS) + notes
        why = folded("Why", budget.reasons(news, share=0.2))
        shown, table = budget.table(results)
        body = [table, remarks]
        if len(shown) > _OPEN_ROWS:
            body = [remarks, folded(f"{count(len(shown), 'row')}, worst first", table)]
        return paragraphs(title, advice, *body, why, left_out(results, len(shown)), footer)

    def preview(self) -> str:
        blocks = [self.text(COMMENT_BYTES)]
        for episode in self._update([])[:_MAX_NEW_ISSUES]:
            title = f"An issue, unless it has one: {self._issue_title(episode)}"
            blocks += [heading(title), self._issue_body(episode)]
        return paragraphs(*blocks)

    def post(self, tracker: Tracker, published: Published) -> None:
        """Notes each post in `published` as it is made, so that an error loses none."""
        ours = tracker.issues({"name": self._settings.name})
        regressions = [issue for issue in ours if has_marker(issue.body, {"kind": "regression"})]
        thread = tracker.thread(self._month_issue(tracker, ours, published))
        issue_news: list[str] = []
        try:
            issue_news += self._post_regressions(tracker, regressions, published)
        finally:  # the night's results are posted, whatever became of its issues
            key = {"kind": "night", "day": self._stamp[:10]}
            # GitLab would take more, but one page has to show a month of these.
            comment, action = thread.keep_one(key, self.text(COMMENT_BYTES, issue_news))
            published.url = thread.url_of(comment)
            published.posts.append(Post("comment", action, published.url))

    def _marker(self, kind: str, **fields: str) -> Marker:
        return {"kind": kind, "name": self._settings.name, **fields}

    def _month_issue(
        self, tracker: Tracker, ours: list[TrackedIssue], published: Published
    ) -> TrackedIssue:
        key = self._marker("month", month=f"{self._time:%Y-%m}")
        if existing := next((issue for issue in ours if has_marker(issue.body, key)), None):
            return existing
        month = f"{calendar.month_name[self._time.month]} {self._time.year}"
        title = f"Training benchmarks, {month}{self._title_suffix}"
        issue = tracker.open_issue(title, marked(_MONTH_BODY, key), key)
        published.posts.append(Post("monthly issue", "opened", issue.url))
        for old in ours:
            if old.is_open and "" < marker_of(old.body).get("month", "") < key["month"]:
                tracker.edit_issue(old, is_open=False)
                published.posts.append(Post("monthly issue", "closed", old.url))
        return issue

    def _post_regressions(
        self, tracker: Tracker, issues: list[TrackedIssue], published: Published
    ) -> Iterator[str]:
        """Gives a sentence for each issue that the night's comment should point to."""
        known = [Episode.read(marker_of(issue.body), issue.is_open) for issue in issues]
        if any((_parse_time(episode.seen) or self._time) > self._time for episode in known):
            published.warnings.append("a later night has been published, so no issue was changed")
            return
        _follow_machines(known, self._report.results)
        earlier = deepcopy(known)
        new = self._update(known)
        for issue, before, episode in zip(issues, earlier, known, strict=True):
            action = self._follow_up(tracker, issue, before, episode)
            if action:
                published.posts.append(Post("regression issue", action, issue.url))
            if action == "closed" or (episode.pending and episode.is_open):
                yield f"{'Closed' if action == 'closed' else 'Still open'}: #{issue.number}"
        for episode in new[:_MAX_NEW_ISSUES]:
            tracker.api.policy.sleep(1)  # as GitHub asks, between one creation and the next
            marker = self._marker("regression", **episode.marker())
            body = marked(self._issue_body(episode), marker)
            issue = tracker.open_issue(self._issue_title(episode), body, marker)
            published.posts.append(Post("regression issue", "opened", issue.url))
            yield f"Opened: #{issue.number}"
        if waiting := len(new[_MAX_NEW_ISSUES:]):
            published.warnings.append(f"{count(waiting, 'more regression')} will get issues later")
        with_issue = {_series_id(r) for episode in (*known, *new) for r in episode.tonight}
        regressions = (r for r in self._report.results if r.verdict == "regression" and r.counts)
        if any(_series_id(result) not in with_issue for result in regressions):
            yield "A regression gets an issue of its own once `check --confirm` has confirmed it."

    def _update(self, known: Sequence["Episode"]) -> list["Episode"]:
        """Bring the known episodes up to date with tonight's results, and give the new ones."""
        new: list[Episode] = []
        # A metric may have several series, and one that starts anew settles nothing of another's.
        results = self._report.results
        still_open = {
            _series_id(r)
            for r in results
            if r.verdict == "regression" and r.counts and not _is_settled(r)
        }
        # Culprits first, so that a case that was not bisected joins one that was.
        for result in sorted(results, key=lambda result: not result.standing.culprit):
            home = None
            if not _is_settled(result):
                is_regression = result.verdict == "regression" and result.counts
                home = self._episode_for(result, known, new) if is_regression else None
                if home is None:
                    continue
            elif _series_id(result) in still_open:
                continue
            for episode in known:
                episode.settle(_series_id(result))
            if home:
                home.add(result)
        return new

    def _episode_for(
        self, result: Result, known: Sequence["Episode"], new: list["Episode"]
    ) -> "Episode | None":
        """Where a regression belongs, if it gets an issue. A further episode is added to `new`."""
        if holder := next((episode for episode in reversed(known) if episode.holds(result)), None):
            return holder
        history, onset = result.standing, Onset.of(result)
        is_trusted = self._settings.unconfirmed and history.confirmed is None
        if not (history.confirmed or history.culprit or is_trusted):
            return None
        for episode in (*new, *reversed(known)):
            if episode.onset.matches(onset) or (episode.onset == onset and episode in new):
                return episode
        new.append(Episode(onset, self._stamp, self._stamp))
        return new[-1]

    def _follow_up(
        self, tracker: Tracker, issue: TrackedIssue, before: "Episode", episode: "Episode"
    ) -> str:
        """The issue's text is left as it was, for people may have edited it. News is a comment."""
        if episode.marker() == before.marker():
            return ""
        news, action = [], ""
        if not episode.pending and episode.is_open and not episode.resolved:
            news, action = [self._closing_comment(episode)], "closed"
            episode.resolved = True
        elif episode.pending and (episode.is_open or episode.resolved):
            if episode.onset != before.onset:
                news.append(episode.onset.describe() + "\n")
            if more := [r for r in episode.tonight if _series_id(r) not in before.pending]:
                again = "Reopening: this is worse again.\n"
                news += ["These are worse too:\n" if episode.is_open else again, self._table(more)]
            action = "reopened" if not episode.is_open else "updated" if news else ""
            episode.resolved, episode.is_open = False, True
        episode.seen = self._stamp
        marker = self._marker("regression", **episode.marker())
        if news:  # first, and keyed by the change: if the edit fails, a repeat says it only once
            key = {"kind": "news", "about": _digest(repr(marker))}
            tracker.thread(issue).keep_one(key, paragraphs(*news))
        is_open = {"closed": False, "reopened": True}.get(action)
        tracker.edit_issue(issue, marked(issue.body, marker), is_open)
        return action

    def _issue_title(self, episode: "Episode") -> str:
        worst, onset = min(episode.tonight, key=Result.rank), episode.onset
        title = f"{clip(worst.case, 100)} {clip(worst.metric, 40)} {format_change(worst.change)}"
        if others := len({result.case for result in episode.tonight}) - 1:
            title += f" and {count(others, 'more case')}"
        if is_commit(commit := onset.culprit or onset.first_bad):
            title += f" {'at' if onset.culprit else 'by'} {short_commit(commit)}"
        # A title is not Markdown, but a mention in it still notifies.
        return one_line(f"Regression: {title}{self._title_suffix}").replace("@", "@\u2060")

    def _issue_body(self, episode: "Episode") -> str:
        results, onset = episode.tonight, episode.onset.describe(self._compare_url)
        proof = "It was not measured again side by side, so a slower machine could be the cause."
        if all(result.standing.confirmed or result.standing.culprit for result in results):
            proof = (
                "It was confirmed by measuring the commits side by side, "
                "so the machine is not the cause."
            )
        step = commit_step(min(results, key=Result.rank))
        facts = [bullet(f"{label}: {text}") for label, text in _machine_facts(results)]
        return paragraphs(
            f"{onset} {proof}\n",
            SizeBudget(self._report, _ISSUE_BYTES).next_steps([step] if step else []),
            self._table(results),
            "".join([*facts, *run_item(self._run_url)]),
            "This issue closes by itself once every case is back at its level, or its new level is "
            "accepted with `trainpace accept`. If you close it, it stays closed.\n",
        )

    def _closing_comment(self, episode: "Episode") -> str:
        settled = filter(_is_settled, self._report.results)
        results = [result for result in settled if _series_id(result) in episode.settled]
        reason = "the level has recovered, or the new one was accepted"
        if results and all(result.accepted for result in results):
            reason = "the new level was accepted"
        return paragraphs(f"Closing: {reason}.\n", self._table(results))

    def _table(self, results: Iterable[Result]) -> str:
        ranked, budget = sorted(results, key=Result.rank), SizeBudget(self._report, _ISSUE_BYTES)
        remarks = budget.remarks(ranked, share=0.2, logs=0) + budget.reasons(ranked, share=0.3)
        shown, table = budget.table(ranked)
        return paragraphs(table, remarks, left_out(ranked, len(shown)))


@dataclass(frozen=True)
class Onset:
    """Where a regression began: after one commit, by another, and perhaps exactly at a third."""

    last_good: str = ""
    first_bad: str = ""
    culprit: str = ""

    @classmethod
    def of(cls, result: Result) -> Self:
        commits = (result.standing.last_good, result.standing.first_bad, result.standing.culprit)
        return cls(*((commit or "")[:64] for commit in commits))

    def matches(self, other: "Onset") -> bool:
        if self.culprit and other.culprit:
            return self.culprit == other.culprit
        return bool({self.first_bad, self.culprit} & {other.first_bad, other.culprit} - {""})

    def describe(self, compare_url: str = "") -> str:
        """In Markdown. The commits are bare, so that GitHub and GitLab link them."""
        good, bad, culprit = (escape(short_commit(commit)) for commit in vars(self).values())
        if culprit:
            return f"Bisecting names **{culprit}** as the commit that did it."
        if not (good and bad):
            return "The history does not say at which commit this began."
        if good == bad:
            return f"This began between two runs of {bad}."
        between = ""
        if is_commit(self.last_good) and is_commit(self.first_bad):
            url = f"{compare_url}/{self.last_good}...{self.first_bad}"
            between = link("the commits between", url)
        return f"This began after {good} and by {bad}" + (f": see {between}." if between else ".")


@dataclass
class Episode:
    """The regressions that began at one commit: what one issue is about."""

    onset: Onset
    seen: str  # the time of the newest point when it was last found to be wrong
    began: str  # and when it was first
    pending: set[str] = field(default_factory=set)  # series that are still worse
    settled: set[str] = field(default_factory=set)
    resolved: bool = False  # trainpace closed the issue
    is_open: bool = True
    tonight: list[Result] = field(default_factory=list)  # its regressions in this report

    @classmethod
    def read(cls, marker: Marker, is_open: bool) -> Self:
        def ids(key: str) -> set[str]:
            text = marker.get(key, "")
            return {text[start : start + _ID_LENGTH] for start in range(0, len(text), _ID_LENGTH)}

        onset = Onset(*(marker.get(key, "") for key in ("last_good", "first_bad", "culprit")))
        times = marker.get("seen", ""), marker.get("began", "")
        return cls(onset, *times, ids("pending"), ids("settled"), "resolved" in marker, is_open)

    def marker(self) -> Marker:
        settled = sorted(self.settled)[: max(_MAX_SERIES - len(self.pending), 0)]
        return {
            **vars(self.onset),
            "began": self.began,
            "seen": self.seen,
            "pending": "".join(sorted(self.pending)[:_MAX_SERIES]),
            "settled": "".join(settled),
            "resolved": "1" if self.resolved else "",
        }

    def holds(self, result: Result) -> bool:
        """Whether this is the regression that the issue already has of this series."""
        if _series_id(result) not in self.pending:
            return False
        # The estimate of where it began may move from night to night. A baseline that includes
        # the bad nights has been accepted, and what is wrong now is something new.
        baseline, began = _parse_time(result.standing.base_time), _parse_time(self.began)
        is_accepted = baseline and began and baseline >= began
        return self.onset.matches(Onset.of(result)) or not is_accepted

    def add(self, result: Result) -> None:
        self.pending.add(_series_id(result))
        self.settled.discard(_series_id(result))
        self.tonight.append(result)
        self.onset = replace(self.onset, culprit=self.onset.culprit or Onset.of(result).culprit)

    def settle(self, series: str) -> None:
        if series in self.pending:
            self.pending.remove(series)
            self.settled.add(series)


def _follow_machines(episodes: Sequence[Episode], results: Iterable[Result]) -> None:
    """A series whose machine was renamed or replaced is followed under its present one."""
    for result in results:
        former = {_series_id(result, machine) for machine in result.standing.former_machines}
        for episode in episodes:
            if former & episode.pending:
                episode.pending = episode.pending - former | {_series_id(result)}


def _is_settled(result: Result) -> bool:
    """A crash, a gap or a doubt says nothing about the level."""
    if result.verdict == "failed":
        return False
    if result.accepted or result.verdict == "improvement":
        return True
    # A noisy history can call a point unchanged that is as bad as ever.
    is_back = result.tolerance is None or result.worsening <= result.tolerance
    return result.verdict == "unchanged" and (is_back or result.standing.confirmed is False)


def _machine_facts(results: Iterable[Result]) -> list[Fact]:
    """The machine, if they share one. Otherwise the table names each."""
    machines = {result.standing.machine for result in results} - {"", "unknown"}
    return [("machine", clip(machines.pop(), 100))] if len(machines) == 1 else []


def _series_id(result: Result, machine: str | None = None) -> str:
    """`machine` stands in for the result's own."""
    return _digest(json.dumps([result.case, result.metric, machine or result.standing.machine]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_ID_LENGTH]


def _parse_time(text: str | None) -> datetime | None:
    try:
        time = datetime.fromisoformat(text or "")
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
