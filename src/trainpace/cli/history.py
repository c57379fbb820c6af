"""The commands that judge, correct, fill and share the stored history."""

import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainpace.cli import flags
from trainpace.cli.flags import switch, text
from trainpace.cli.invocation import Invocation, check_writable, takes

if TYPE_CHECKING:
    from trainpace.history.annotate import Attribution
    from trainpace.model.history import AnnotationList

_ANNOTATING = (
    *(*flags.ATTRIBUTION, flags.LIST, flags.UNDO, flags.KEYWORDS),
    *(*flags.RESULT, *flags.PROJECT),
)


class _DateOrder(StrEnum):
    day_first = "day-first"
    month_first = "month-first"


class _ExportFormat(StrEnum):
    bundle = "bundle"
    json = "json"
    csv = "csv"


@takes(
    *(flags.KEYWORDS, flags.ACCEPT, flags.STRICT, flags.MACHINE, flags.VERBOSE, *flags.RESULT),
    *(*flags.PROJECT, *flags.TWO_SIDES, *flags.POOL, flags.BASE_ENV, flags.HEAD_ENV),
    *(flags.CACHE_DIR, flags.SEED, *flags.EXPLAINING, flags.PINS, *flags.CLOUD),
    junit=True,
)
def check(
    cli: Invocation,
    metric: flags.Metric = None,
    confirm: Annotated[
        bool, switch("--confirm", "Measure each suspect again, beside its last good commit.")
    ] = False,
    bisect: Annotated[
        bool, switch("--bisect", "Confirm, then find the commit that did it.")
    ] = False,
    as_of: flags.AsOf = None,
) -> None:
    """Judge the newest stored runs against their history: the nightly verdict."""
    from trainpace.history.check import check

    cloud = cli.values(flags.CLUSTER_TIME, flags.IMAGE)
    report = check(cli.options, as_of, metric, confirm, bisect, **cloud).under(cli.strict)
    cli.send(report)
    raise typer.Exit(report.exit_code())


@takes(flags.KEYWORDS, flags.TOLERANCE, flags.MACHINE, *flags.RESULT, *flags.PROJECT)
def changes(cli: Invocation, metric: flags.Metric = None, as_of: flags.AsOf = None) -> None:
    """Find lasting steps and drift in the stored history."""
    from trainpace.history.changes import changes

    cli.send(changes(cli.options, as_of, metric))


@takes(
    *(flags.KEYWORDS, *flags.TWO_SIDES, *flags.POOL, flags.VERBOSE, *flags.RESULT, *flags.PROJECT),
    *(flags.HEAD_ENV, flags.CACHE_DIR, *flags.LAUNCH_LIMITS, flags.PATTERNS, flags.MACHINE),
    *(flags.SEED, *flags.EXPLAINING, flags.HEAD_WITH, flags.PINS),
)
def bisect(
    cli: Invocation,
    good: Annotated[str, typer.Argument(help="A revision or a release from before it got worse.")],
    bad: Annotated[str, typer.Argument(help="A later one that is worse.")],
    metric: Annotated[
        str | None, text("--metric", "NAME", "By default the gated one that is worst.")
    ] = None,
    command: Annotated[
        str | None, text("--command", "TEXT", "Run this in place of the suite.")
    ] = None,
    restart: Annotated[
        bool, switch("--restart", "Do not resume a search that was interrupted.")
    ] = False,
    package: Annotated[
        str | None, text("--package", "NAME", "Search this package's releases, not commits.")
    ] = None,
) -> None:
    """Find the commit, or the release of a package, that made training worse."""
    from trainpace.history.bisect import bisect, bisect_package

    if package is None:
        cli.send(bisect(good, bad, cli.options, metric, command, restart))
    else:
        cli.send(bisect_package(package, good, bad, cli.options, metric, command, restart))


@takes(flags.KEYWORDS, flags.MACHINE, *flags.RESULT, *flags.PROJECT)
def history(
    cli: Invocation,
    metric: flags.Metric = None,
    everything: Annotated[
        bool, switch("--all", "Also comparisons, pull requests and dirty trees.")
    ] = False,
) -> None:
    """Show the stored runs of the main line."""
    from trainpace.history.stored import history

    cli.send(history(cli.options, metric, everything))


@takes(*_ANNOTATING, flags.MACHINE)
def accept(
    cli: Invocation,
    cases: Annotated[
        list[str] | None, typer.Argument(metavar="[CASE]...", help="Cases, or whole benchmarks.")
    ] = None,
    metric: flags.Metric = None,
    commit: Annotated[
        str | None, text("--commit", "REV", "From here. By default the newest point.")
    ] = None,
    everything: Annotated[bool, switch("--all", "Every series.")] = False,
) -> None:
    """Accept a new level in the history; for Paddle CE tasks, also write latest_kpis."""
    from trainpace.history.accept import accept

    _annotate(
        cli,
        "accept",
        lambda by: accept(cli.options, by, cases or (), metric, commit, everything),
        has_target=bool(cases or metric or commit or everything),
    )


@takes(*_ANNOTATING, flags.MACHINE)
def exclude(
    cli: Invocation,
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Ids as history shows them, commits or dates."),
    ] = None,
    commit: Annotated[str | None, text("--commit", "REV", "This commit's runs.")] = None,
    date: Annotated[str | None, text("--date", "DATE", "This day's or minute's, in UTC.")] = None,
) -> None:
    """Leave bad runs out of every verdict. They stay in the store."""
    from trainpace.history.annotate import exclude

    _annotate(
        cli,
        "exclude",
        lambda by: exclude(cli.options, by, targets or (), commit, date),
        has_target=bool(targets or commit or date),
    )


@takes(*_ANNOTATING)
def rename(
    cli: Invocation,
    old: Annotated[str, typer.Argument(metavar="OLD", help="A case or a benchmark.")] = "",
    new: Annotated[
        str, typer.Argument(metavar="NEW", help="It may add an axis: 'resnet[batch=16]'.")
    ] = "",
) -> None:
    """Join the history of an old name to that of the new one."""
    from trainpace.history.annotate import rename

    _annotate(cli, "rename", lambda by: rename(old, new, cli.options, by), has_target=bool(old))


def _annotate(
    cli: Invocation,
    kind: str,
    record: "Callable[[Attribution], AnnotationList]",
    has_target: bool,
) -> None:
    """Makes a record, unless --list or --undo asks for something else."""
    from trainpace.history import annotate

    options, is_listing, uid = cli.options, cli.value(flags.LIST), cli.value(flags.UNDO)
    has_target = has_target or bool(options.keywords or options.machine)
    if is_listing + (uid is not None) + has_target > 1:
        raise typer.BadParameter(f"--list and --undo each stand alone, with nothing to {kind}")
    attribution = annotate.Attribution(**cli.values(*flags.ATTRIBUTION))
    if is_listing:
        cli.send(annotate.list_annotations(kind, options))
    elif uid is not None:
        cli.send(annotate.undo(kind, uid, options, attribution))
    else:
        cli.send(record(attribution))


@takes(flags.MACHINE, flags.KEYWORDS, flags.PATTERNS, *flags.RESULT, *flags.PROJECT)
def import_files(
    cli: Invocation,
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Files or folders; - is standard input.")
    ] = None,
    commit: Annotated[str | None, text("--commit", "REV", "For results with none.")] = None,
    time: Annotated[str | None, text("--time", "DATE", "For results with none.")] = None,
    case: Annotated[
        str | None, text("--case", "NAME", "For logs. By default the file's name.")
    ] = None,
    units: Annotated[
        list[str] | None, text("--unit", "[NAME=]UNIT", "For values with none. Repeatable.")
    ] = None,
    directions: Annotated[
        list[str] | None, text("--better", "[NAME=]lower|higher", "The good direction. Repeatable.")
    ] = None,
    dates: Annotated[_DateOrder | None, typer.Option(help="How to read 03/04/2024.")] = None,
    apart: Annotated[bool, switch("--apart", "Keep it out of the main line's history.")] = False,
    dry_run: Annotated[bool, switch("--dry-run", "Store nothing.")] = False,
) -> None:
    """Store bundles, other tools' results, a history CSV, logs or Paddle CE baselines."""
    from trainpace.importers.importing import import_paths
    from trainpace.model.outcomes import DateOrder, ImportOverrides, by_name, parse_better

    better = {name: parse_better(word) for name, word in by_name(directions).items()}
    order: DateOrder | None = dates.value if dates else None
    overrides = ImportOverrides(commit, time, case, by_name(units), better, order, apart)
    cli.send(import_paths(paths or (), cli.options, overrides, dry_run))


@takes(flags.KEYWORDS, flags.OUTPUT, *flags.PROJECT)
def export(
    cli: Invocation,
    file: Annotated[Path | None, typer.Argument(help="By default standard output.")] = None,
    form: Annotated[
        _ExportFormat | None,
        typer.Option(
            "--format",
            help="json is a bundle, not compressed; csv has summaries only. By default, what the "
            "file's ending says, or bundle.",
        ),
    ] = None,
    logs: Annotated[bool, switch("--logs/--no-logs", "The launches' output.")] = True,
    everything: Annotated[
        bool, switch("--all", "In a CSV, also the runs off the main line.")
    ] = False,
) -> None:
    """Write the store as a bundle that loses nothing, or as the history CSV."""
    from trainpace.history.sync import export_bundle, export_csv
    from trainpace.report.history import points_csv
    from trainpace.report.listings import bundle_export_page, csv_export_page
    from trainpace.report.terminal import show

    if file and cli.value(flags.OUTPUT):
        raise typer.BadParameter("give the file or --output, not both")
    path = None if str(file) == "-" else file or cli.file
    if path:
        check_writable(path)
    ending = path.suffix.lower()[1:] if path else ""
    form = form or _ExportFormat.__members__.get(ending, _ExportFormat.bundle)
    is_bundle = form == _ExportFormat.bundle
    if is_bundle and path is None and sys.stdout.isatty():
        raise typer.BadParameter("name a file, such as history.bundle, or give --format csv")
    if form == _ExportFormat.csv:
        page = csv_export_page(export_csv(path, cli.options, everything, points_csv), str(path))
    else:
        page = bundle_export_page(export_bundle(path, cli.options, logs, packed=is_bundle))
    if path and not path.is_char_device() and not path.is_fifo():
        show(page)


@takes(*flags.RESULT, *flags.PROJECT)
def sync(
    cli: Invocation,
    remote: Annotated[
        str | None, text("--remote", "NAME_OR_URL", "By default origin; . is this repository.")
    ] = None,
    branch: Annotated[
        str, text("--branch", "NAME", "The branch that holds the history.")
    ] = "trainpace-history",
    pull_only: Annotated[
        bool, switch("--pull-only", "Push nothing, as with a read-only token.")
    ] = False,
) -> None:
    """Share the store through a git branch: pull what is new there, push what is new here."""
    from trainpace.history.sync import sync

    cli.send(sync(cli.options, remote, branch, pull_only))
