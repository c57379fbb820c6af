"""`publish github`: what an Actions job says about itself, and where its report then goes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from trainpace.model.comparison import Report
from trainpace.model.errors import TrainpaceError
from trainpace.model.outcomes import Post, Published
from trainpace.publish.api import RefusedError, ignoring_refusal
from trainpace.publish.comment import COMMENT_BYTES, is_commit
from trainpace.publish.github_api import GitHub, Issue, IssueThread, Pull, Repository, connect
from trainpace.publish.nightly import Night
from trainpace.publish.review import Origin, PublishSettings, Review
from trainpace.report.comparison import headline

_SUMMARY_BYTES = (1 << 20) - 100  # GitHub drops a step summary of over 1 MiB, whole


class _WorkflowRun(BaseModel):
    id: int = 0
    event: str = "pull_request"
    head_sha: str
    head_branch: str | None = None
    head_repository: Repository | None = None
    html_url: str = ""


class _Event(BaseModel):
    pull_request: Pull | None = None
    issue: Issue | None = None  # for a comment, perhaps on a pull request
    workflow_run: _WorkflowRun | None = None


@dataclass(frozen=True)
class _ActionsJob:
    origin: Origin
    is_fork: bool = False
    # The run that made the report, if that was another one, and ran a pull request's code.
    untrusted_run: _WorkflowRun | None = None


def publish_github(report: Report, settings: PublishSettings) -> Published:
    """Trouble with GitHub is the result's `error`: the verdict and the step summary stand."""
    report, job = settings.redact(report.under(settings.strict)), _read_job(settings)
    job = replace(job, origin=job.origin.completed(settings, report))
    if report.kind == "check" and job.untrusted_run:
        raise TrainpaceError("a pull request's run made this report of check, so it opens no issue")
    publish = _publish_night if report.kind == "check" else _publish_comparison
    published = publish(report, job, settings)
    if not settings.dry_run:
        url = published.url if published.url.isprintable() else ""
        outputs = (
            f"verdict={published.verdict}\npassed={str(published.passed).lower()}\nurl={url}\n"
        )
        _append(settings, "GITHUB_OUTPUT", outputs, published)
    return settings.redact(published)


def _publish_night(report: Report, job: _ActionsJob, settings: PublishSettings) -> Published:
    server = settings.variable("GITHUB_SERVER_URL")
    repository = settings.project or settings.variable("GITHUB_REPOSITORY")
    compare_url = f"{server}/{repository}/compare" if server and repository else ""
    night = Night(report, settings, job.origin.url, compare_url)
    published = night.outcome()
    if settings.dry_run:
        return replace(published, preview=night.preview())
    _write_summary(settings, night.text, published)
    if settings.summary_only:
        return published
    try:
        with connect(settings) as github:
            night.post(github, published)
    except TrainpaceError as error:
        published.error = f"{error}{_permission_hint(error, 'issues')}"
    return published


def _publish_comparison(report: Report, job: _ActionsJob, settings: PublishSettings) -> Published:
    review = Review(report, job.origin, settings)
    if settings.dry_run:
        return replace(review.outcome(), preview=review.text(COMMENT_BYTES))
    with contextlib.ExitStack() as stack:
        github: GitHub | None
        try:
            github, problem = stack.enter_context(connect(settings)), None
            review = Review(report, _current_origin(github, job), settings)
        except TrainpaceError as error:
            github, problem = None, str(error)
        published = replace(review.outcome(), error=problem)
        has_summary = _write_summary(settings, review.text, published)
        if github is None or settings.summary_only:
            return published
        if not (review.origin.number or settings.variable("GITHUB_EVENT_PATH")):
            published.error = "which pull request? Give --pr NUMBER, or see the text with --dry-run"
            return published
        _post_comment(github, review, job, has_summary, published)
        _post_status(github, review, job, settings.name, published)
    return published


def _current_origin(github: GitHub, job: _ActionsJob) -> Origin:
    """An event is a picture of the past: since then, labels and commits may have been added."""
    origin, pull = job.origin, None
    if origin.number:
        with ignoring_refusal(403, 404):  # the comment will meet these too, and say more
            pull = github.pull(origin.number)
    elif job.untrusted_run:
        pull = _pull_of(github, job.untrusted_run)
    if pull is None:
        return origin
    is_merge = origin.commit is not None and origin.commit == pull.merge_commit_sha
    commit = pull.head.sha if is_merge else origin.commit
    return replace(
        origin, number=pull.number, commit=commit, labels=pull.label_names, newest=pull.head.sha
    )


def _pull_of(github: GitHub, run: _WorkflowRun) -> Pull | None:
    """From the event alone: the report could name any pull request."""
    owner = (run.head_repository or Repository()).full_name.partition("/")[0]
    head = f"{owner}:{run.head_branch}" if owner and run.head_branch else None
    for pull in github.open_pulls(head):
        is_same_fork = run.head_repository is None or pull.head.repo == run.head_repository
        if pull.head.sha == run.head_sha and is_same_fork:
            return pull
    return None


def _post_comment(
    github: GitHub, review: Review, job: _ActionsJob, has_summary: bool, published: Published
) -> None:
    origin = review.origin
    if not origin.number:
        if job.untrusted_run:
            warning = f"no open pull request has {origin.commit} as its head any more"
            published.warnings.append(warning)
        else:
            published.posts.append(Post("comment", "none: this job has no pull request"))
        return
    try:
        post, published.url = review.post(IssueThread(github, origin.number), COMMENT_BYTES)
        published.posts.append(post)
    except TrainpaceError as error:
        status = error.status if isinstance(error, RefusedError) else None
        if status != 403:
            hint = "; check the repository and the number, and that the token sees them"
            published.error = f"{error}{hint if status == 404 else ''}"
            return
        cause = "a pull request from a fork or from Dependabot gets a read-only token"
        cause = cause if job.is_fork else f"the token needs `pull-requests: write`, and {cause}"
        message = f"no comment: {error}; {cause}, so publish from a workflow_run job"
        if has_summary:
            warning = f"{message}. The report is in the step summary; its verdict stands"
            published.warnings.append(warning)
        elif job.is_fork:
            published.warnings.append(f"{message}. The verdict stands")
        else:
            published.error = message


def _post_status(
    github: GitHub, review: Review, job: _ActionsJob, name: str, published: Published
) -> None:
    commit = review.origin.commit
    if not is_commit(commit):
        return
    context = f"trainpace/{name}" if name else "trainpace"
    text = headline(review.report).partition(" ")[2]  # GitHub shows a mark of its own
    try:
        github.set_status(commit, context, review.passed, text, published.url or review.origin.url)
        published.posts.append(Post("status", "success" if review.passed else "failure", commit))
    except RefusedError as error:
        if not (job.is_fork and error.status == 403):
            hint = _permission_hint(error, "statuses")
            published.warnings.append(f"no commit status: {error}{hint}")
    except TrainpaceError as error:
        published.error = published.error or str(error)


def _permission_hint(error: TrainpaceError, permission: str) -> str:
    is_denied = isinstance(error, RefusedError) and error.status == 403
    return f"; the token needs `{permission}: write`" if is_denied else ""


# The job's own files.


def _read_job(settings: PublishSettings) -> _ActionsJob:
    event, run = _read_event(settings), settings.variable("GITHUB_RUN_ID")
    server, repository = map(settings.variable, ("GITHUB_SERVER_URL", "GITHUB_REPOSITORY"))
    url = f"{server}/{repository}/actions/runs/{run}" if server and repository and run else ""
    origin = Origin(run=settings.number_in("GITHUB_RUN_ID"), url=url)
    if pull := event.pull_request:
        origin = replace(origin, number=pull.number, commit=pull.head.sha, labels=pull.label_names)
        return _ActionsJob(origin, is_fork=pull.head.repo != pull.base.repo)
    if earlier := event.workflow_run:
        origin = Origin(commit=earlier.head_sha, run=earlier.id, url=earlier.html_url)
        is_untrusted = earlier.event.startswith("pull_request")
        return _ActionsJob(origin, untrusted_run=earlier if is_untrusted else None)
    if event.issue and event.issue.pull_request:
        return _ActionsJob(replace(origin, number=event.issue.number))
    return _ActionsJob(origin)


def _read_event(settings: PublishSettings) -> _Event:
    if not (path := settings.variable("GITHUB_EVENT_PATH")):
        return _Event()
    try:
        return _Event.model_validate_json(Path(path).read_bytes())
    except OSError as error:
        raise TrainpaceError(f"cannot read GITHUB_EVENT_PATH, {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"{part}: " for part in first["loc"])
        raise TrainpaceError(f"{path} is not an Actions event: {key}{first['msg']}") from None


def _write_summary(
    settings: PublishSettings, text_in: Callable[[int], str], published: Published
) -> bool:
    """Adds the report in as many bytes as the step has left, and says whether it could."""
    file = Path(settings.variable("GITHUB_STEP_SUMMARY"))
    room = _SUMMARY_BYTES - (file.stat().st_size if file.is_file() else 0)
    text = text_in(room)
    if len(text.encode()) > room:
        published.warnings.append("the step summary is full, so the report was not added to it")
        return False
    if is_written := _append(settings, "GITHUB_STEP_SUMMARY", f"{text}\n", published):
        published.posts.append(Post("step summary", "written"))
    return is_written


def _append(settings: PublishSettings, variable: str, text: str, published: Published) -> bool:
    if not (path := settings.variable(variable)):
        return False
    try:
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(("\n" if file.seekable() and file.tell() else "") + text)
    except OSError as error:
        published.warnings.append(f"cannot write {variable}, {path}: {error.strerror}")
        return False
    return True
