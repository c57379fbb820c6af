"""The results of `history`, `changes`, `bisect`, `accept`, `exclude` and `rename`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from trainpace.model.history import (
    Acceptance,
    Annotation,
    AnnotationList,
    Bisection,
    Change,
    ChangeGroup,
    Changes,
    Exclusion,
    Handover,
    Mark,
    Rename,
    StoredPoint,
    Trial,
    TrialOutcome,
    TrialPurpose,
    mark_of,
    series_label,
    short_id,
)
from trainpace.model.packages import packages_alone, unlisted
from trainpace.model.units import format_change, format_value, short_commit
from trainpace.report.causes import reasons
from trainpace.report.comparison import interval_text, release_steps, value_cells
from trainpace.report.documents import (
    Document,
    csv_lines,
    fields_of,
    machine_document,
    notes_document,
    result_document,
)
from trainpace.report.page import (
    ACCEPTED,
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
    measuring_facts,
    number_columns,
)

_HOW_TO_STORE = "`trainpace import` stores some, as does `trainpace run` on a clean main branch"


# history

_POINT_COLUMNS = [
    Column("metric", "name"),
    *map(Column, ("time (UTC)", "commit")),
    Column("value", "number"),
    *map(Column, ("run", "status")),
]
_POINT_KEYS = ("time", "commit", "case", "metric", "value", "unit", "status", "better", "machine")


def points_page(points: Sequence[StoredPoint]) -> Page:
    if not points:
        return Page(
            "no stored points match", notes=[f"{_HOW_TO_STORE}; --all shows every other run"]
        )
    cases: dict[str, list[Row]] = {}
    several_machines = len({point.machine for point in points}) > 1
    for point in sorted(points, key=lambda point: (point.case, point.machine, point.metric)):
        title = f"{point.case} on {point.machine}" if several_machines else point.case
        cases.setdefault(title, []).append(_point_row(point))
    groups = [Group(title, rows) for title, rows in cases.items()]
    return Page(count(len(points), "point"), [Table(_POINT_COLUMNS, groups)])


def points_document(points: Sequence[StoredPoint]) -> Document:
    return {"points": list(map(vars, points))}


def points_csv(points: Sequence[StoredPoint]) -> Iterator[str]:
    columns = list(_POINT_KEYS)
    # Without this column, importing the file would put pull requests on the main line.
    columns += [] if all(point.mainline for point in points) else ["mainline"]
    columns += ["excluded"] if any(point.excluded for point in points) else []
    columns += ["basis"] if any(point.basis != "log" for point in points) else []
    return csv_lines(
        columns, ({**vars(point), "excluded": bool(point.excluded)} for point in points)
    )


def _point_row(point: StoredPoint) -> Row:
    marks = {"excluded": point.excluded, "accepted": point.accepted}
    remarks = {word: f"{word} by {_attribution(mark)}" for word, mark in marks.items() if mark}
    cells = [
        series_label(point.metric, point.basis),
        f"{point.time:%Y-%m-%d %H:%M}",
        short_commit(point.commit),
        format_value(point.value, point.unit),
        point.run,
        ", ".join([point.status, *([] if point.mainline else ["off the main line"]), *remarks]),
    ]
    tone: Tone = "quiet" if point.excluded else "plain" if point.status == "ok" else "bad"
    return Row(cells, tone, list(remarks.values()))


def _attribution(mark: Mark) -> str:
    return f"{mark['who']}, {mark['when'][:10]}" + (f": {mark['why']}" if mark["why"] else "")


# changes

_CHANGE_COLUMNS = [
    Column("verdict"),
    Column("case", "name"),
    Column("metric", "name"),
    *number_columns("before", "after", "change"),
]
_CHANGE_KEYS = (
    *("case", "metric", "commit", "previous_commit", "change", "verdict", "kind", "machine"),
    *("time", "previous_time", "last_commit", "last_time", "before", "after", "unit", "better"),
    *("environment", "accepted", "twin", "cause", "basis"),
)


def changes_page(changes: Changes) -> Page:
    notes = [*changes.notes, *_handover_notes(changes.handovers)]
    if not changes.series:
        return Page("no stored points match", notes=[*notes, _HOW_TO_STORE])
    if not changes.findings:
        return Page(f"no lasting change in {changes.series:,} series", notes=notes)
    headline = f"{count(len(changes.findings), 'finding')} in {changes.series:,} series"
    if worse := sum(finding.changes[0].verdict == "regression" for finding in changes.findings):
        headline += f", {worse:,} for the worse"
    several_machines = len({change.machine for change in changes.rows}) > 1
    groups = [_finding_group(finding, several_machines) for finding in reversed(changes.findings)]
    return Page(headline, [Table(_CHANGE_COLUMNS, groups, Column("where"))], notes=notes)


def changes_document(changes: Changes) -> Document:
    """`finding` numbers the changes that belong together."""
    return {
        "kind": "changes",
        "series": changes.series,
        "changes": [
            {**fields_of(change, (*_CHANGE_KEYS, "packages", "same_code")), "finding": number}
            for number, finding in enumerate(changes.findings)
            for change in finding.changes
        ],
        "findings": [
            {
                **fields_of(finding, ("commit", "previous_commit", "time")),
                "cases": list(dict.fromkeys(change.case for change in finding.changes)),
            }
            for finding in changes.findings
        ],
        "handovers": list(map(vars, changes.handovers)),
        "notes": changes.notes,
    }


def changes_csv(changes: Changes) -> Iterator[str]:
    return csv_lines([*_CHANGE_KEYS, "finding"], changes_document(changes)["changes"])


def _finding_group(finding: ChangeGroup, several_machines: bool) -> Group:
    title = f"{finding.time:%Y-%m-%d} {short_commit(finding.commit)}".strip()
    if last := finding.last_drift:
        end = f"{last.last_time:%Y-%m-%d} {short_commit(last.last_commit)}".strip()
        title = f"drift from {title} to {end}"
    elif finding.previous_commit and finding.previous_commit == finding.commit:
        title += ", run again"
    elif finding.previous_commit:
        title += f", after {short_commit(finding.previous_commit)}"
    cases = len({change.case for change in finding.changes})
    environment = dict.fromkeys(text for change in finding.changes for text in change.environment)
    packages = dict.fromkeys(each for c in finding.changes if c.same_code for each in c.packages)
    remarks = [packages_alone(list(packages))] if packages else []
    if others := unlisted(environment, packages):
        remarks.append(f"the environment changed too: {', '.join(others)}")
    return Group(
        f"{title} ({cases:,} cases)" if cases > 1 else title,
        [_change_row(change, finding, several_machines) for change in finding.changes],
        remarks,
    )


def change_label(change: Change) -> tuple[str, Tone]:
    """A change's verdict as a table words it."""
    if change.twin:
        return "  in other units", "quiet"
    if change.accepted:
        return ACCEPTED
    mark, tone = MARKS[change.verdict]
    return f"{mark} {'changed' if change.verdict == 'inconclusive' else change.verdict}", tone


def _change_row(change: Change, finding: ChangeGroup, several_machines: bool) -> Row:
    label, tone = change_label(change)
    remarks = [change.cause] if change.cause else []
    if change.kind == "step" and change.commit != finding.commit:
        first = short_commit(change.commit) or f"{change.time:%Y-%m-%d}"
        remarks.append(f"first measured at {first}")
    cells = [
        label,
        f"{change.case} on {change.machine}" if several_machines else change.case,
        series_label(change.metric, change.basis),
        format_value(change.before, change.unit),
        format_value(change.after, change.unit),
        format_change(change.change),
    ]
    return Row(cells, tone, remarks)


def _handover_notes(handovers: Sequence[Handover]) -> Iterator[str]:
    moves: dict[tuple[str, str], list[Handover]] = {}
    for handover in handovers:
        moves.setdefault((handover.previous_machine, handover.machine), []).append(handover)
    for (old, new), (first, *others) in moves.items():
        cases = count(len(others) + 1, "case") if others else first.case
        where = f"{first.time:%Y-%m-%d} {short_commit(first.commit)}".strip()
        yield f"{cases} moved from {old} to {new} at {where}; the two are not compared"


# bisect

_TRIAL_COLUMNS = [
    Column("outcome"),
    Column("purpose"),
    Column("commit", "name"),
    Column("against", "name"),
    *number_columns("base", "head", "change"),
    Column("interval"),
]
_TRIAL_LABELS: dict[TrialOutcome, tuple[str, Tone]] = {
    "good": ("= good", "plain"),
    "bad": ("✗ bad", "bad"),
    "skipped": ("- skipped", "doubt"),
}
_NOT_OF_A_TRIAL = ("flames", "is_left_out")  # in JSON
_PURPOSES: dict[TrialPurpose, str] = {
    "ends": "check the ends",
    "narrow": "narrow down",
    "confirm": "confirm",
}


def bisect_page(bisection: Bisection) -> Page:
    commit, target = bisection.commit, bisection.trials[0].result
    noun = "release" if bisection.is_of_releases else "commit"
    opening = f"✗ {short_commit(commit)} {bisection.subject}" if commit else f"? no {noun} is named"
    if bisection.is_of_releases and bisection.release:
        opening = f"✗ {bisection.package} {bisection.release}"
    columns = [replace(c, title=noun) if c.title == "commit" else c for c in _TRIAL_COLUMNS]
    details = [] if target.verdict == "failed" else [target.metric]
    rows = [replace(_trial_row(t), reasons=reasons(t.result)) for t in bisection.trials]
    group = Group(target.case, rows, details=details)
    seconds = sum(trial.seconds for trial in bisection.trials)
    facts = [("commit", commit)] if commit else []
    facts += [("candidate", candidate) for candidate in bisection.candidates]
    facts += measuring_facts(bisection.machine, seconds=seconds, command_line=bisection.command)
    return Page(
        f"{opening}: {bisection.reason}",
        [Table(columns, [group])],
        "bad" if bisection.culprit else "doubt",
        next_steps=_bisect_steps(bisection),
        notes=bisection.notes,
        method_notes=bisection.method_notes,
        facts=facts,
    )


def bisect_document(bisection: Bisection) -> Document:
    return {
        "kind": "bisect",
        **fields_of(bisection, ("commit", "package", "release", "packages", "reason")),
        "subject": bisection.subject or None,
        "candidates": bisection.candidates,
        **fields_of(bisection.trials[0].result, ("case", "metric")),
        "machine": machine_document(bisection.machine),
        "command": bisection.command,
        **notes_document(bisection.notes, bisection.method_notes),
        "trials": [
            {name: value for name, value in vars(trial).items() if name not in _NOT_OF_A_TRIAL}
            | {"result": result_document(trial.result)}
            for trial in bisection.trials
        ],
        "why": bisection.confirmation.result.why if bisection.confirmation else (),
        "flames": bisection.flames,
    }


def bisect_csv(bisection: Bisection) -> Iterator[str]:
    columns = ["step", "commit", "against", "outcome", "culprit"]
    columns += ["case", "metric", "base", "head", "change", "low", "high", "verdict"]
    records = (
        {
            **vars(trial.result),
            "step": trial.purpose,
            "commit": trial.head,
            "against": trial.base,
            "outcome": trial.outcome,
            "culprit": trial.head == bisection.culprit,
        }
        for trial in bisection.trials
    )
    return csv_lines(columns, records)


def _bisect_steps(bisection: Bisection) -> list[NextStep]:
    if bisection.commit:
        show = NextStep("To see what it changed:", f"git show {short_commit(bisection.commit)}")
        result = bisection.trials[0].result
        return [show, *release_steps(bisection.packages, result, bisection.command)]
    if bisection.is_of_releases and bisection.confirmation:
        last_good = f"{bisection.package}=={bisection.confirmation.base}"
        return [NextStep("The last good release is:", last_good)]
    if bisection.candidates:
        first, last = map(short_commit, (bisection.candidates[0], bisection.candidates[-1]))
        return [NextStep("To see what they changed:", f"git log --patch {first}^..{last}")]
    if not all(trial.sure for trial in bisection.trials):
        return [NextStep("To decide the steps marked ?, run it again with a larger --budget.")]
    return []


def _trial_row(trial: Trial) -> Row:
    result = trial.result
    label, tone = _TRIAL_LABELS[trial.outcome]
    if not trial.sure:
        label, tone = f"? {trial.outcome}" if trial.purpose == "narrow" else "? undecided", "doubt"
    commits = short_commit(trial.head), short_commit(trial.base)
    cells = [label, _PURPOSES[trial.purpose], *commits, *value_cells(result), interval_text(result)]
    is_unmeasured = trial.outcome == "skipped" or result.verdict == "failed"
    return Row(cells, tone, [result.cause] if result.cause and is_unmeasured else [])


# accept, exclude and rename


class _Wording(NamedTuple):
    record: str  # what one use of the command leaves
    item: str  # what a record lists
    done: str
    keys: tuple[str, ...]  # of an item


_WORDINGS = {
    "accept": _Wording(
        "acceptance",
        "level",
        "accepted",
        ("case", "metric", "value", "unit", "time", "commit", "machine"),
    ),
    "exclude": _Wording(
        "exclusion", "run", "excluded", ("run", "case", "status", "time", "commit", "machine")
    ),
    "rename": _Wording("rename", "case", "renamed", ("old", "new")),
}
_MAX_ITEMS = 50  # rows of one record on a page


def annotations_page(annotations: AnnotationList) -> Page:
    keys = [key for key in _WORDINGS[annotations.kind].keys if key != "unit"]
    special = {"time": Column("time (UTC)"), "value": Column("value", "number")}
    groups = []
    for record in annotations.records:
        items, undo = _items(annotations, record), annotations.undone.get(record.uid)
        tone: Tone = "quiet" if undo else "plain"
        rows = [Row([_item_cell(item, key) for key in keys], tone) for item in items[:_MAX_ITEMS]]
        remarks = [f"and {len(items) - len(rows):,} more"] if len(items) > len(rows) else []
        remarks += [f"undone by {_attribution(mark_of(undo))}"] if undo else []
        name = "" if annotations.dry_run and not undo else f"{short_id(record.uid)}  "
        groups.append(Group(name + _attribution(mark_of(record)), rows, remarks))
    steps = []
    if not (annotations.listing or annotations.undone or annotations.dry_run):
        uid = short_id(annotations.records[0].uid)
        steps = [NextStep("To undo it:", command(annotations.kind, "--undo", uid))]
    return Page(
        _annotations_headline(annotations),
        [Table([special.get(key, Column(key)) for key in keys], groups, Column("record"))],
        next_steps=steps,
        notes=annotations.notes,
        facts=[("to write" if annotations.dry_run else "wrote", f) for f in annotations.files],
    )


def annotations_document(annotations: AnnotationList) -> Document:
    records = [
        {
            **mark_of(record),
            "undone": mark_of(undo) if (undo := annotations.undone.get(record.uid)) else None,
            f"{_WORDINGS[annotations.kind].item}s": _items(annotations, record),
        }
        for record in annotations.records
    ]
    return {**fields_of(annotations, ("kind", "dry_run", "notes", "files")), "records": records}


def annotations_csv(annotations: AnnotationList) -> Iterator[str]:
    records = (
        {**mark_of(record), "undone": record.uid in annotations.undone, **item}
        for record in annotations.records
        for item in _items(annotations, record)
    )
    keys = _WORDINGS[annotations.kind].keys
    return csv_lines(["id", "who", "why", "when", "undone", *keys], records)


def _annotations_headline(annotations: AnnotationList) -> str:
    wording, records = _WORDINGS[annotations.kind], annotations.records
    would_be = "would be " if annotations.dry_run else ""
    if annotations.listing:
        undone = sum(record.uid in annotations.undone for record in records)
        standing = count(len(records) - undone, wording.record)
        return f"{standing}, and {undone:,} undone" if undone else standing
    if annotations.undone:
        return f"1 {wording.record} {would_be}undone"
    return f"{count(len(_items(annotations, records[0])), wording.item)} {would_be}{wording.done}"


def _items(annotations: AnnotationList, record: Annotation) -> list[Document]:
    items: list[Document] = []
    if isinstance(record, Acceptance):
        items = list(map(vars, record.levels))
    elif isinstance(record, Exclusion):  # a store may lack a run that a record names
        labels = ((uid, annotations.runs.get(uid)) for uid in record.runs)
        items = [{"run": short_id(uid), **(vars(label) if label else {})} for uid, label in labels]
    elif isinstance(record, Rename):
        items = [{"old": old, "new": new} for old, new in record.cases]
    return [{key: item.get(key) for key in _WORDINGS[annotations.kind].keys} for item in items]


def _item_cell(item: Document, key: str) -> str:
    value = item[key]
    if key == "value":
        return format_value(value, item["unit"])
    if key == "time" and value:
        return f"{value:%Y-%m-%d %H:%M}"
    return short_commit(value) if key == "commit" else value or ""
