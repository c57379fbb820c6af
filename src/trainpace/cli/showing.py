"""The commands that show results elsewhere: in a file, on a pull request or on the dashboard."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainpace.cli import flags
from trainpace.cli.flags import number, switch, text
from trainpace.cli.invocation import Invocation, takes
from trainpace.model.errors import TrainpaceError

if TYPE_CHECKING:
    from trainpace.model.comparison import Report
    from trainpace.model.outcomes import Published
    from trainpace.publish.review import PublishSettings

_DASHBOARD = (flags.KEYWORDS, flags.TOLERANCE, flags.MACHINE, *flags.PROJECT)


@takes(flags.STRICT, flags.VERBOSE, flags.PROFILES, *flags.RESULT, junit=True)
def report(cli: Invocation, file: flags.ReportFile) -> None:
    """Write a saved report in another format."""
    from trainpace.report.documents import load_report

    cli.send(load_report(file))


@takes(*flags.PUBLISHING, *flags.RETRYING, *flags.RESULT)
def github(
    cli: Invocation,
    file: flags.ReportFile,
    repo: Annotated[
        str | None, text("--repo", "OWNER/NAME", "By default GITHUB_REPOSITORY.")
    ] = None,
    pr: Annotated[int | None, number("--pr", "By default the job's pull request.")] = None,
    token: Annotated[
        str | None, text("--token", "TEXT", "By default GITHUB_TOKEN, which `ps` does not show.")
    ] = None,
    api_url: Annotated[
        str | None, text("--api-url", "URL", "By default GITHUB_API_URL, or github.com's.")
    ] = None,
    summary_only: Annotated[
        bool, switch("--summary-only", "Write the step summary, and post nothing.")
    ] = False,
) -> None:
    """A comparison to its pull request, or a report of check to the nightly issues."""
    from trainpace.publish.github import publish_github

    target = {"project": repo, "number": pr, "token": token, "api_url": api_url}
    _publish(cli, publish_github, file, **target, summary_only=summary_only)


@takes(*flags.PUBLISHING, *flags.RETRYING, *flags.RESULT)
def gitlab(
    cli: Invocation,
    file: flags.ReportFile,
    project: Annotated[
        str | None,
        text("--project", "ID_OR_PATH", "By default the pipeline's, or its merge request's."),
    ] = None,
    mr: Annotated[int | None, number("--mr", "By default CI_MERGE_REQUEST_IID.")] = None,
    token: Annotated[
        str | None, text("--token", "TEXT", "By default GITLAB_TOKEN, which `ps` does not show.")
    ] = None,
    api_url: Annotated[
        str | None, text("--api-url", "URL", "By default CI_API_V4_URL, or gitlab.com's.")
    ] = None,
) -> None:
    """A comparison to its merge request, or a report of check to the nightly issues."""
    from trainpace.publish.gitlab import publish_gitlab

    _publish(cli, publish_gitlab, file, project=project, number=mr, token=token, api_url=api_url)


def _publish(
    cli: Invocation,
    publish: "Callable[[Report, PublishSettings], Published]",
    file: Path,
    **more: Any,
) -> None:
    from trainpace.publish.api import RetryPolicy
    from trainpace.publish.review import PublishSettings
    from trainpace.report.documents import load_report

    retry_policy = RetryPolicy(**cli.values(*flags.RETRYING))
    settings = PublishSettings(**cli.values(*flags.PUBLISHING), **more, retry_policy=retry_policy)
    published = publish(load_report(file), settings)
    if published.preview is not None and not cli.file and cli.format in ("terminal", "markdown"):
        sys.stdout.write(published.preview)
    elif cli.values(*flags.RESULT) or published.posts or not published.error:
        cli.send(published)
    # Actions shows a line that starts like this on the run's page.
    start = "::warning::trainpace" if os.environ.get("GITHUB_ACTIONS") else "trainpace: warning"
    for warning in published.warnings:
        print(f"{start}: {warning}", file=sys.stderr)
    if published.error:
        raise TrainpaceError(published.error)


@takes(*_DASHBOARD)
def serve(
    cli: Invocation,
    host: Annotated[
        str, text("--host", "ADDRESS", "Listen here. There is no password.")
    ] = "127.0.0.1",
    port: Annotated[int, number("--port", "0 takes any that is free.", 0, 65535)] = 8000,
    allowed_hosts: Annotated[
        list[str] | None,
        text("--allow-host", "NAME", "Also answer to this name, as behind a proxy. Repeatable."),
    ] = None,
    repo_url: flags.RepoUrl = None,
) -> None:
    """Show the dashboard and its read-only API, on this machine only by default."""
    from trainpace.web.server import serve

    announce = functools.partial(print, flush=True)
    serve(cli.options, host, port, allowed_hosts or (), repo_url, announce)


@takes(*_DASHBOARD)
def site(
    cli: Invocation,
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Other files in it are left alone.")
    ],
    points: Annotated[
        int, number("--points", "Draw the newest N points of each series.", 2)
    ] = 1000,
    runs: Annotated[int, number("--runs", "Give the newest N runs a page.", 0, 10**6)] = 1000,
    logs: Annotated[bool, switch("--logs/--no-logs", "Show the end of each run's log.")] = True,
    repo_url: flags.RepoUrl = None,
) -> None:
    """Write the dashboard as static files, which work offline and under any path."""
    from trainpace.report.page import count
    from trainpace.web.site import write_site

    written = write_site(folder, cli.options, repo_url, points, runs, logs)
    print(
        f"{written.series:,} series and {count(written.runs, 'run')}, "
        f"in {count(written.files, 'file')} of {written.size / 1e6:,.1f} MB in all. "
        f"Open {folder / 'index.html'}"
    )
