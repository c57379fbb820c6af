"""What `list`, `import`, `export`, `sync`, `clusters` and `publish` found or did."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, astuple

from trainpace.model.case import Case
from trainpace.model.outcomes import (
    Cluster,
    Clusters,
    Exported,
    Imported,
    Listing,
    Published,
    RecordCounts,
    Synced,
)
from trainpace.report.documents import Document, csv_lines, fields_of
from trainpace.report.page import (
    MARKS,
    Column,
    Group,
    NextStep,
    Page,
    Row,
    Table,
    Tone,
    command,
    count,
    number_columns,
)

# list

_METRIC_COLUMNS = [
    Column("metric", "name"),
    Column("better"),
    Column("tolerance", "number"),
    Column("gate"),
    Column("limit"),
]


def cases_page(listing: Listing) -> Page:
    groups = [_case_group(case, listing) for case in listing.cases]
    groups += [
        Group(name, [], [f"cannot be listed without running it: {cause}"])
        for name, cause in listing.unreadable.items()
    ]
    unreadable = (
        f", and {len(listing.unreadable)} that cannot be read" if listing.unreadable else ""
    )
    return Page(count(len(listing.cases), "case") + unreadable, [Table(_METRIC_COLUMNS, groups)])


def cases_document(listing: Listing) -> Document:
    cases = [
        {
            "case": case.name,
            **fields_of(case, ("command", "min_speedup", "hooks")),
            "warnings": listing.warnings.get(case.name, ()),
            "metrics": _metric_records(case),
        }
        for case in listing.cases
    ]
    unreadable = [{"case": name, "cause": cause} for name, cause in listing.unreadable.items()]
    return {"cases": cases, "unreadable": unreadable}


def cases_csv(listing: Listing) -> Iterator[str]:
    columns = ["case", "metric", "better", "tolerance", "gate", "limits"]
    records = [{"case": c.name, **metric} for c in listing.cases for metric in _metric_records(c)]
    records += [{"case": name, "unreadable": cause} for name, cause in listing.unreadable.items()]
    return csv_lines([*columns, "unreadable"] if listing.unreadable else columns, records)


def _metric_records(case: Case) -> list[Document]:
    return [
        {"metric": metric.name, **fields_of(metric, ("better", "tolerance", "gate", "limits"))}
        for metric in case.metrics.values()
    ]


def _case_group(case: Case, listing: Listing) -> Group:
    rows = []
    for metric in case.metrics.values():
        tolerance, gate = f"{(metric.tolerance or 0) * 100:g}%", "yes" if metric.gate else "no"
        cells = [
            metric.name,
            metric.better or "",
            tolerance,
            gate,
            ", ".join(map(str, metric.limits)),
        ]
        rows.append(Row(cells, "plain" if metric.gate or metric.limits else "quiet"))
    remarks = [f"minimum speed-up: {case.min_speedup:g}×"] if case.min_speedup else []
    remarks += [] if case.hooks else ["hooks = false, so it is timed from its log alone"]
    return Group(case.name, rows, remarks, listing.warnings.get(case.name, ()))


# import

_FILE_KEYS = ("source", "format", "cases", "points", "added", "known", "notes")


def import_page(imported: Imported) -> Page:
    would_be = "would be " if imported.dry_run else ""
    headline = f"{count(imported.added, 'point')} {would_be}imported"
    headline += f", {imported.known:,} already stored" if imported.known else ""
    groups = []
    for file in imported.files:
        row = Row([file.format, f"{file.cases:,}", f"{file.points:,}", f"{file.added:,}"])
        groups.append(Group(file.source, [row], file.notes))
    columns = [Column("format"), *number_columns("cases", "points", "new")]
    table = Table(columns, groups, Column("file", "name"))
    return Page(headline, [table], notes=imported.notes, facts=[("store", imported.store)])


def import_document(imported: Imported) -> Document:
    return {
        "kind": "import",
        **fields_of(imported, ("added", "known", "dry_run", "store", "notes")),
        "files": [fields_of(file, _FILE_KEYS) for file in imported.files],
    }


def import_csv(imported: Imported) -> Iterator[str]:
    return csv_lines(_FILE_KEYS, import_document(imported)["files"])


# export and sync


def bundle_export_page(exported: Exported) -> Page:
    headline = f"{_counts_text(exported.contents)} exported to {exported.file}"
    return Page(headline, facts=[("store", exported.store)])


def csv_export_page(points: int, file: str) -> Page:
    note = "a CSV has summaries only; a bundle also keeps raw series, logs and annotations"
    return Page(f"{count(points, 'point')} exported to {file}", notes=[note])


def sync_page(synced: Synced) -> Page:
    nothing = RecordCounts()
    directions = {"pulled": synced.pulled, "pushed": synced.pushed}
    moved = [f"{way} {_counts_text(n)}" for way, n in directions.items() if n != nothing]
    idle, notes = "up to date", []
    if synced.unpushed != nothing:
        idle = "nothing to pull"
        notes.append(f"not on the branch, and kept in this store: {_counts_text(synced.unpushed)}")
    if synced.commit is None:
        notes.append("there is no such branch yet; the first sync that pushes a run makes it")
    elif synced.remote is None:
        notes.append("the branch is in this repository alone; --remote shares it")
    branch = synced.branch + (f" on {synced.remote}" if synced.remote else "")
    branch += f", at {synced.commit[:10]}" if synced.commit else ""
    facts = [("branch", branch), ("store", synced.store)]
    return Page("; ".join(moved) or idle, notes=notes, facts=facts)


def sync_document(synced: Synced) -> Document:
    return {"kind": "sync", **vars(synced), **_sync_counts(synced)}


def sync_csv(synced: Synced) -> Iterator[str]:
    records = ({"direction": way, **counts} for way, counts in _sync_counts(synced).items())
    return csv_lines(["direction", "runs", "annotations"], records)


def _sync_counts(synced: Synced) -> dict[str, Document]:
    directions = fields_of(synced, ("pulled", "pushed", "unpushed"))
    return {way: fields_of(counts, ("runs", "annotations")) for way, counts in directions.items()}


def _counts_text(counts: RecordCounts) -> str:
    numbers = {"run": counts.runs, "annotation": counts.annotations, "log": counts.logs}
    *first, last = [count(number, noun) for noun, number in numbers.items() if number] or ["0 runs"]
    return f"{', '.join(first)} and {last}" if first else last


# clusters

_CLUSTER_COLUMNS = list(map(Column, ("region", "state", "nodes", "started (UTC)", "ends itself")))
_CLUSTER_TONES: dict[str, Tone] = {"in use": "plain", "left over": "bad", "removed": "good"}
_CLUSTER_STEPS = {
    "left over": NextStep("To terminate what is left over:", command("clusters", "--remove")),
    "in use": NextStep(
        "A cluster in use is removed only by name:", command("clusters", "--remove", "NAME")
    ),
}


def clusters_page(clusters: Clusters) -> Page:
    regions = clusters.regions
    where = ", ".join(regions) if len(regions) < 4 else count(len(regions), "region")
    if not clusters.found:
        return Page(f"no clusters of trainpace's in {where}", notes=clusters.notes)
    states = Counter(cluster.state for cluster in clusters.found)
    tally = ", ".join(f"{number} {state}" for state, number in states.items())
    groups = [Group(cluster.name, [_cluster_row(cluster)]) for cluster in clusters.found]
    return Page(
        f"{count(len(clusters.found), 'cluster')} in {where}: {tally}",
        [Table(_CLUSTER_COLUMNS, groups, Column("cluster", "name"))],
        "bad" if states["left over"] else "plain",
        next_steps=[_CLUSTER_STEPS[state] for state in states if state in _CLUSTER_STEPS],
        notes=clusters.notes,
    )


def clusters_document(clusters: Clusters) -> Document:
    return {"clusters": clusters.found, **fields_of(clusters, ("regions", "notes"))}


def clusters_csv(clusters: Clusters) -> Iterator[str]:
    columns = ("name", "region", "state", "instances", "types", "started", "deadline")
    return csv_lines(columns, map(vars, clusters.found))


def _cluster_row(cluster: Cluster) -> Row:
    nodes = ", ".join(f"{number}× {kind}" for kind, number in Counter(cluster.types).items())
    will_end = cluster.deadline and cluster.state != "removed"
    ends = f"{cluster.deadline:%Y-%m-%d %H:%M}" if will_end else ""
    cells = [cluster.region, cluster.state, nodes, f"{cluster.started:%Y-%m-%d %H:%M}", ends]
    return Row(cells, _CLUSTER_TONES[cluster.state])


# publish

_POST_KEYS = ("what", "action", "where")


def publish_page(published: Published) -> Page:
    gate = "the gate holds" if published.passed else "the gate is broken"
    if published.accepted_by:
        outcome = f"{gate}; accepted by the label {', '.join(published.accepted_by)}"
    else:
        outcome = f"{published.verdict}: {gate}"
    rows = [Row(astuple(post)) for post in published.posts]
    table = Table(list(map(Column, _POST_KEYS)), [Group("published", rows)], Column(""))
    mark, tone = MARKS["improvement" if published.passed else "regression"]
    if published.passed and published.verdict == "inconclusive":
        mark, tone = MARKS["inconclusive"]
    return Page(f"{mark} {outcome}", [table] if rows else [], tone)


def publish_document(published: Published) -> Document:
    return {"kind": "publish", **asdict(published)}


def publish_csv(published: Published) -> Iterator[str]:
    return csv_lines(_POST_KEYS, map(vars, published.posts))
