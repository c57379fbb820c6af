"""`publish gitlab`: what a pipeline says about itself, and where its report then goes."""

from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import unquote

from trainpace.model.comparison import Report
from trainpace.model.errors import TrainpaceError
from trainpace.model.outcomes import Published
from trainpace.publish.api import RefusedError, ignoring_refusal
from trainpace.publish.gitlab_api import NEEDED_TOKEN, connect
from trainpace.publish.nightly import Night
from trainpace.publish.review import Origin, PublishSettings, Review

_NOTE_BYTES = 900_000  # of the million characters that a note holds
_HINTS = {
    401: f"; it must be {NEEDED_TOKEN}",
    403: f"; the token must be {NEEDED_TOKEN}",
    404: "; check the project and the number, and that the token sees them",
}
_ISSUE_HINTS = _HINTS | {
    403: f"; the project's issues must be turned on, and the token must be {NEEDED_TOKEN}",
    404: "; check the project, that its issues are turned on, and that the token sees them",
}


def publish_gitlab(report: Report, settings: PublishSettings) -> Published:
    """Trouble with GitLab is the result's `error`, and the verdict stands."""
    report = settings.redact(report.under(settings.strict))
    origin = _pipeline_origin(settings).completed(settings, report)
    publish = _publish_night if report.kind == "check" else _publish_comparison
    return settings.redact(publish(report, origin, settings))


def _publish_night(report: Report, origin: Origin, settings: PublishSettings) -> Published:
    project_url = _project_url(settings)
    night = Night(report, settings, origin.url, project_url and f"{project_url}/-/compare")
    published = night.outcome()
    if settings.dry_run:
        return replace(published, preview=night.preview())
    try:
        with connect(settings, _project(settings)) as gitlab:
            night.post(gitlab, published)
    except TrainpaceError as error:
        published.error = _with_hint(error, _ISSUE_HINTS)
    return published


def _publish_comparison(report: Report, origin: Origin, settings: PublishSettings) -> Published:
    review = Review(report, origin, settings)
    if settings.dry_run:
        return replace(review.outcome(), preview=review.text(_NOTE_BYTES))
    try:
        if not (number := origin.number):
            raise TrainpaceError(
                "which merge request? Run this in a merge request's pipeline, or give --mr NUMBER"
            )
        with connect(settings, _project(settings)) as gitlab:
            web_url = ""
            with ignoring_refusal(403, 404):  # the note will meet these too
                request = gitlab.merge_request(number)
                origin = replace(origin, labels=tuple(request.labels), newest=request.sha)
                review, web_url = Review(report, origin, settings), request.web_url
            post, url = review.post(gitlab.merge_request_thread(number, web_url), _NOTE_BYTES)
    except TrainpaceError as error:
        return replace(review.outcome(), error=_with_hint(error, _HINTS))
    return replace(review.outcome(), url=url, posts=[post])


def _with_hint(error: TrainpaceError, hints: Mapping[int, str]) -> str:
    return f"{error}{hints.get(error.status, '') if isinstance(error, RefusedError) else ''}"


def _pipeline_origin(settings: PublishSettings) -> Origin:
    return Origin(
        number=settings.number_in("CI_MERGE_REQUEST_IID") or None,
        # The first is set only where the second is a merge commit that GitLab made.
        commit=settings.variable("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA", "CI_COMMIT_SHA") or None,
        labels=tuple(filter(None, settings.variable("CI_MERGE_REQUEST_LABELS").split(","))),
        run=settings.number_in("CI_PIPELINE_ID"),
        url=settings.variable("CI_PIPELINE_URL"),
    )


def _project(settings: PublishSettings) -> str:
    # A fork's pipeline runs in the fork, while its merge request belongs to the parent.
    return settings.project or settings.variable("CI_MERGE_REQUEST_PROJECT_ID", "CI_PROJECT_ID")


def _project_url(settings: PublishSettings) -> str:
    """Of the project that has the commits. A pipeline's own has them, wherever the issues go."""
    if own := settings.variable("CI_PROJECT_URL"):
        return own
    path, root = unquote(_project(settings)), (settings.api_url or "").rstrip("/")
    is_known = "/" in path and root.endswith("/api/v4")
    return f"{root.removesuffix('/api/v4')}/{path}" if is_known else ""
