"""The read-only JSON API. Its items have the keys that the commands' JSON has.

The dataclasses here are both the documents that it sends and their schemas in OpenAPI.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import PlainTextResponse, Response
from pydantic import Field

from trainpace.model.comparison import Report, Result, Verdict
from trainpace.model.errors import NotFound
from trainpace.model.history import ChangeGroup, Changes, ListedRun
from trainpace.model.machine import Machine
from trainpace.model.metric import Better
from trainpace.model.outcomes import Measurement
from trainpace.model.run import Status
from trainpace.model.secrets import redact
from trainpace.report.documents import (
    Document,
    fields_of,
    json_text,
    measurement_document,
    report_document,
    result_document,
)
from trainpace.report.history import bisect_document, changes_document
from trainpace.report.runs import scaling_points
from trainpace.web.charts import point_rows
from trainpace.web.listing import MAX_SEARCH, Search, matching, run_filter
from trainpace.web.pages import Pages
from trainpace.web.pairs import compare_commits
from trainpace.web.reports import Kind, Summary, summary_of
from trainpace.web.rivals import rivalries
from trainpace.web.run_page import read_log
from trainpace.web.state import SeriesStatus, axes_of
from trainpace.web.unpaired import NOT_SIDE_BY_SIDE

Item = TypeVar("Item")
# Lends the pages of the store as it is now.
Now = Callable[[], AbstractContextManager[Pages]]

_REFUSALS = {404: "Not in the store", 422: "A bad parameter", 503: "The store or suite is unusable"}


@dataclass(kw_only=True)
class Answer:
    """What every answer has."""

    schema: Literal[1] = 1


@dataclass
class Refusal(Answer):
    """Why there is no other answer."""

    detail: str


@dataclass
class Paged(Answer, Generic[Item]):
    """One page of a list."""

    total: Annotated[int, Field(description="How many there are on all pages")]
    limit: int
    offset: int
    next: Annotated[str | None, Field(description="The query of the next page; null on the last")]
    items: list[Item]


@dataclass
class Judged(Paged[Result]):
    """Results as in the JSON of `compare` and `check`.

    Each also has `side_by_side`, which is true for those that `compare` measured and reported.
    """

    verdict: Annotated[Verdict | None, Field(description="Of all pages; null with no results")]
    notes: list[str]


@dataclass
class Change:
    """As in the JSON of `changes`, which has further keys."""

    case: str
    metric: str
    machine: str
    commit: str | None
    previous_commit: str | None
    change: float | None
    verdict: Verdict
    kind: Literal["step", "drift"]


@dataclass
class ScalePoint:
    """As in the JSON of `scale`, which has further keys."""

    case: str
    nodes: int
    devices: int
    throughput: float | None
    speedup: float | None
    efficiency: float | None
    low: float | None
    high: float | None


@dataclass
class SeriesItem:
    """One metric of one case on one machine."""

    id: str
    case: str
    metric: str
    machine: str
    unit: str
    basis: Annotated[str, Field(description="Values of different bases are never compared")]
    better: Better | None
    axes: dict[str, str]
    points: int
    newest: datetime
    value: Annotated[float | None, Field(description="Of the newest point")]
    verdict: Annotated[Verdict, Field(description="What `check` says")]
    change: float | None
    gate: bool

    @staticmethod
    def of(status: SeriesStatus) -> "SeriesItem":
        return SeriesItem(
            status.id,
            **fields_of(status.track, ("case", "metric", "machine", "unit", "basis")),
            **fields_of(status.result, ("better", "verdict", "change", "gate")),
            axes=axes_of(status.track.case),
            points=len(status.series),
            newest=status.series.time(-1),
            value=float(status.series.values[-1]),
        )


@dataclass
class WholeSeries(Answer, SeriesItem):
    """A series with its result of `check` and its changes."""

    result: Result
    changes: list[Change]


@dataclass
class PointItem:
    """One point of a series."""

    commit: str | None
    time: datetime
    value: Annotated[float | None, Field(description="The median of its runs; null after a crash")]
    status: Status
    level: float | None
    low: Annotated[float | None, Field(description="The noise band holds nine points in ten")]
    high: float | None
    accepted: bool
    runs: Annotated[list[str], Field(description="Their ids")]


@dataclass
class CommitItem:
    """A commit that has runs."""

    commit: str
    time: Annotated[datetime, Field(description="Of its first run")]
    mainline: bool


@dataclass
class RunItem:
    """One run, without its records."""

    id: str
    case: str
    machine: str
    time: datetime
    commit: str | None
    status: Status
    mainline: bool
    dirty: bool
    excluded: bool

    @staticmethod
    def of(run: ListedRun) -> "RunItem":
        return RunItem(run.uid, **fields_of(run, (field.name for field in fields(RunItem)[1:])))


@dataclass
class Records:
    """One metric of a run."""

    unit: str
    better: Better | None
    value: float | None
    warmup: Annotated[int, Field(description="Leading records that are left out of the value")]
    steps: list[int]
    values: list[float | None]


@dataclass
class WholeRun(Answer, RunItem):
    """With the keys of a run in the JSON of `run`."""

    cause: str | None
    hardware: Machine
    software: dict[str, str]
    packages: dict[str, str] | None
    metrics: dict[str, Records]
    ranks: list[dict[str, Any]]


@dataclass(frozen=True)
class WholeComparison(Summary):
    """A stored comparison or bisection."""

    report: Annotated[dict[str, Any], Field(description="The JSON of `compare`, or of `bisect`")]
    schema: Literal[1] = 1


@dataclass(frozen=True)
class Paging:
    """The part of a list that a request asks for."""

    request: Request
    limit: Annotated[int, Query(ge=1, le=1000, description="Items on a page")] = 100
    offset: Annotated[int, Query(ge=0, le=2**31, description="Items to pass over")] = 0

    @property
    def part(self) -> slice:
        return slice(self.offset, self.offset + self.limit)

    def answer(self, items: Sequence[object], total: int, **more: Any) -> Response:
        """`items` are those of the part."""
        query = {**self.request.query_params, "offset": self.part.stop}
        following = f"?{urlencode(query)}" if self.part.stop < total else None
        return _json(more | vars(Paged(total, self.limit, self.offset, following, list(items))))

    def answer_from(self, items: Sequence[object]) -> Response:
        return self.answer(items[self.part], len(items))

    def results(
        self, reports: Sequence[tuple[Report, bool]], notes: Sequence[str] = ()
    ) -> Response:
        """Each report comes with whether it was measured side by side."""
        results = [(result, measured) for report, measured in reports for result in report.results]
        items = [
            _without_log(result_document(result)) | {"side_by_side": measured}
            for result, measured in results[self.part]
        ]
        verdict = Report(tuple(result for result, _ in results)).verdict if results else None
        theirs = (note for report, _ in reports for note in (*report.notes, *report.method_notes))
        notes = [*notes, *dict.fromkeys(theirs)]
        return self.answer(items, len(results), verdict=verdict, notes=notes)


Page = Annotated[Paging, Depends()]
Text = Annotated[str, Query(description="Part of a case's name")]
Words = Annotated[str, Query(max_length=MAX_SEARCH, description="Words that must all be found")]
Revision = Annotated[str, Query(description="A stored commit, its start, or a tag")]


def api_routes(now: Now) -> APIRouter:
    responses: dict[int | str, dict[str, Any]] = {
        status: {"model": Refusal, "description": text} for status, text in _REFUSALS.items()
    }
    router = APIRouter(prefix="/api", responses=responses)
    for add_routes in (_add_history, _add_runs, _add_reports, _add_comparisons):
        add_routes(router, now)
    return router


def _add_history(router: APIRouter, now: Now) -> None:
    @router.get("/check", response_model=Judged)
    def check(page: Page) -> Response:
        """The newest runs against their history, worst first, as `check` gives them."""
        with now() as pages:
            return page.results([(pages.state.check, False)])

    @router.get("/changes", response_model=Paged[Change])
    def changes(page: Page, q: Text = "") -> Response:
        """The lasting changes, oldest first, as `changes` gives them."""
        with now() as pages:
            rows = changes_document(pages.state.changes)["changes"]
        return page.answer_from([row for row in rows if q in row["case"]])

    @router.get("/series", response_model=Paged[SeriesItem])
    def series(
        page: Page,
        q: Text = "",
        metric: str = "",
        machine: str = "",
        verdict: Verdict | None = None,
    ) -> Response:
        """The main line's series: one metric of one case on one machine."""
        with now() as pages:
            chosen = [
                status
                for statuses in pages.state.cases.values()
                for status in statuses
                if q in status.track.case
                and metric in ("", status.track.metric)
                and machine in ("", status.track.machine)
                and verdict in (None, status.result.verdict)
            ]
            return page.answer(list(map(SeriesItem.of, chosen[page.part])), len(chosen))

    @router.get("/series/{id}", response_model=WholeSeries)
    def one_series(id: str) -> Response:
        """One series, with its result of `check` and its changes."""
        with now() as pages:
            status = pages.state.status(id)
        findings = (ChangeGroup(c.commit, c.time, c.previous_commit, (c,)) for c in status.changes)
        changes = changes_document(Changes(tuple(findings)))["changes"]
        result = _without_log(result_document(status.result))
        return _json(vars(SeriesItem.of(status)) | {"result": result, "changes": changes})

    @router.get("/series/{id}/points", response_model=Paged[PointItem])
    def points(id: str, page: Page) -> Response:
        """A series' points in git's order, with the level and the noise band at each."""
        with now() as pages:
            series = pages.state.status(id).series
            rows, band = list(point_rows(series, range(len(series))[page.part])), series.band()
            uids = pages.state.uids(run for row in rows for run in row.runs)
        items = [
            PointItem(
                row.commit,
                row.time,
                row.value,
                row.status,
                level,
                low,
                high,
                row.point in series.accepted,
                [uids[run] for run in row.runs],
            )
            for row in rows
            for level, low, high in [(float(column[row.point]) for column in band)]
        ]
        return page.answer(items, len(series))


def _add_runs(router: APIRouter, now: Now) -> None:
    @router.get("/runs", response_model=Paged[RunItem])
    def runs(
        page: Page,
        case: str = "",
        commit: Revision = "",
        q: Words = "",
        status: Status | None = None,
    ) -> Response:
        """The runs of every branch, in the order stored."""
        with now() as pages:
            state, queries = pages.state, pages.state.runs
            which = run_filter(state, Search(q, filters={"status": status or ""}))
            if case:
                which = which._replace(cases=list(filter(state.options.selects, [case])))
            if commit:
                which = which._replace(commits=state.commits.find(commit).spellings)
            listed = queries.page(which, page.part) if queries else []
            return page.answer(
                list(map(RunItem.of, listed)), queries.count(which) if queries else 0
            )

    @router.get("/runs/{id}", response_model=WholeRun)
    def one_run(id: str) -> Response:
        """One run, with its environment and every record."""
        with now() as pages:
            listed, stored = pages.state.run(id)
        (run,) = measurement_document(Measurement((stored.run,)))["runs"]
        environment = {"hardware": stored.context.machine, "software": stored.context.software}
        ranks = {"ranks": list(map(_without_log, stored.run.ranks))}
        return _json(vars(RunItem.of(listed)) | environment | _without_log(run) | ranks)

    @router.get("/runs/{id}/log", response_class=PlainTextResponse)
    def log(id: str, rank: int | None = None) -> Response:
        """The output of a run or of one rank, as text, without tokens and passwords."""
        with now() as pages:
            state, run = pages.state, pages.state.run(id)[1].run
        of_rank = (summary.get("log") for summary in run.ranks if summary.get("rank") == rank)
        log = read_log(state, run.log if rank is None else next(of_rank, None))
        if log is None:
            raise NotFound("the store has no log of this run")
        return PlainTextResponse(log.text)


def _add_reports(router: APIRouter, now: Now) -> None:
    @router.get("/comparisons", response_model=Paged[Summary])
    def comparisons(
        page: Page, q: Words = "", kind: Kind | None = None, verdict: Verdict | None = None
    ) -> Response:
        """Every stored comparison, pull request and bisection, newest first."""
        search = Search(q, filters={"kind": kind or "", "verdict": verdict or ""})
        with now() as pages:
            return page.answer_from(matching(pages.reports.summaries(), search))

    @router.get("/comparisons/{id}", response_model=WholeComparison)
    def one_comparison(id: str) -> Response:
        """One of them, with all that its command reported."""
        with now() as pages:
            stored = pages.reports.find(id)
        bisection = stored.bisection
        report = bisect_document(bisection) if bisection else report_document(stored.report)
        return _json(vars(summary_of(stored)) | {"report": report})


def _add_comparisons(router: APIRouter, now: Now) -> None:
    @router.get("/commits", response_model=Paged[CommitItem])
    def commits(page: Page) -> Response:
        """The commits that have runs, oldest first."""
        with now() as pages:
            every = pages.state.commits.all
        return page.answer_from([CommitItem(c.name, c.time, c.mainline) for c in every])

    @router.get("/compare", response_model=Judged)
    def compare(page: Page, base: Revision, head: Revision) -> Response:
        """Two commits: what `compare` reported of them, and their other stored runs, judged."""
        with now() as pages:
            before, after = map(pages.state.commits.find, (base, head))
            if before == after:
                raise HTTPException(422, "base and head are the same commit")
            comparisons = compare_commits(pages.state, pages.reports, before, after)
            is_swapped = pages.reports.measured(after, before) is not None
        notes = (
            ["`compare` measured these commits with base and head swapped"] if is_swapped else []
        )
        return page.results([(c.report, c.measured is not None) for c in comparisons], notes)

    @router.get("/rivals", response_model=Judged)
    def rivals(page: Page, by: Annotated[str, Query(description="A matrix axis")]) -> Response:
        """Cases that differ on one axis, each against its first value, as `compare --by` judges."""
        with now() as pages:
            if by not in pages.axes:
                axes = ", ".join(pages.axes)
                raise NotFound(f"no stored cases differ on '{by}'; they do on: {axes}")
            every = rivalries(pages.state, pages.reports, by, pages.axes[by])
        notes = [] if all(rivalry.measured for rivalry in every) else [NOT_SIDE_BY_SIDE]
        return page.results([(each.report, bool(each.measured)) for each in every], notes)

    @router.get("/scaling", response_model=Paged[ScalePoint])
    def scale(page: Page) -> Response:
        """The points of every stored scaling curve, as `scale` gives them."""
        with now() as pages:
            return page.answer_from(scaling_points(pages.state.scaling()))


def _without_log(document: Mapping[str, object]) -> Document:
    """Where a log is on this machine is no business of the reader's."""
    return {key: value for key, value in document.items() if key != "log"}


def _json(document: Document) -> Response:
    return Response("".join(json_text(redact(document))), media_type="application/json")
