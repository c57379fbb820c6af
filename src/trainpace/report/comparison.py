"""The report of `compare` or `check`: its verdict in a sentence, what to do next, and its table.

The terminal, Markdown, HTML, the dashboard and the comments of `publish` all use these words.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from trainpace.model.comparison import WORST_FIRST, LimitCheck, Report, Result, Verdict
from trainpace.model.metric import MEMORY_GROWTH, Clock
from trainpace.model.packages import DEPENDENCIES, PackageChange, normalised_name
from trainpace.model.units import (
    format_budget,
    format_change,
    format_difference,
    format_duration,
    format_interval,
    format_value,
    short_commit,
)
from trainpace.report.causes import reasons
from trainpace.report.page import (
    ACCEPTED,
    MARKS,
    Column,
    Fact,
    Group,
    NextStep,
    Page,
    Reason,
    Row,
    Table,
    Tone,
    clip,
    command,
    count,
    describe_side,
    measuring_facts,
    number_columns,
)

_TALLY_WORDS: dict[Verdict, str] = {
    "regression": "got worse",
    "inconclusive": "undecided",
    "improvement": "got better",
}
_INFO_WORDS: dict[Verdict, str] = {
    "regression": "worse",
    "inconclusive": "undecided",
    "improvement": "better",
}
_INFO_CAPTION = "Rows marked info have no say in the verdict."
_RARE_EVENTS = ("host_syncs", "collectives", "compiles")
_MAX_NAME = 60  # characters of a case's or a metric's name in a headline
_MAX_CAUSE = 160  # characters of a cause in a headline; enough to reach a missing key
_MAX_UPGRADES = 8  # in a command that is offered
_MAX_FINDINGS = 4  # lines of bad news under the headline
_MAX_QUIET_CASES = 30  # cases of `check` with nothing to say; past that they are only counted
# The ends that an axis of changes can have. Few, so that two reports tend to share one.
_AXIS_ENDS = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0)
_AXIS_CELLS = 10  # characters on each side of zero
_HUGE_SPEEDUP = 1e4  # past this, an interval's end says only that it is wide
CLOCK_WORDS: dict[Clock | None, str] = {
    "probe": "timed by the probe",
    "hook": "timed by hooks",
    "log": "timed by the script",
    "lines": "timed by its lines",
}


def comparison_page(report: Report) -> Page:
    cases, notes = by_case(report.results), list(report.notes)
    quiet = sum(map(_is_quiet, cases))
    if report.kind == "check" and quiet > _MAX_QUIET_CASES:
        cases = [results for results in cases if not _is_quiet(results)]
        notes.append(f"{count(quiet, 'unchanged case')} left out; -k, JSON or CSV shows them")
    return Page(
        headline(report),
        [result_table(report, [result for results in cases for result in results])],
        headline_tone(report),
        _further_findings(report),
        next_steps(report),
        notes,
        method_notes(report),
        report_facts(report),
    )


def by_case(results: Iterable[Result]) -> list[list[Result]]:
    """The results of each case on each machine, in the order in which the cases first appear."""
    cases: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        cases.setdefault((result.case, result.standing.machine), []).append(result)
    return list(cases.values())


def method_notes(report: Report) -> list[str]:
    of_results = (f"{r.case}: {note}" for r in report.results for note in r.method_notes)
    return [*report.method_notes, *dict.fromkeys(of_results)]


def report_facts(report: Report) -> list[Fact]:
    is_check = report.kind == "check"  # its table says which commits each row is about
    sides = report.sides[-1:] if is_check else report.sides
    named = [("head" if n else "base", describe_side(side)) for n, side in enumerate(sides)]
    measuring = measuring_facts(report.machine, sides, report.seconds, report.usage, report.command)
    if report.profiling_seconds:
        profiled = f", and {format_duration(report.profiling_seconds)} of profiling"
        measuring = [(label, text + profiled * (label == "measured")) for label, text in measuring]
    return measuring if is_check else named + measuring


def _is_quiet(results: Sequence[Result]) -> bool:
    return all(
        not (result.warnings or result.standing.confirmed is not None)
        and (result.verdict == "unchanged" or not result.matters)
        for result in results
    )


# The verdict in a sentence.


def headline(report: Report) -> str:
    """The verdict, the result that it rests on, a count of the cases, and any caveat."""
    verdict, leading = report.verdict, _leading_result(report)
    opening = f"{MARKS[verdict][0]} {verdict}"
    parts = [finding(leading)] if leading else []
    if leading and _fails_on_request(report, leading):
        is_open = leading.leaves_open(report.rule_out)
        opening = "✗ not ruled out" if is_open else f"✗ {leading.verdict}, under --strict"
        parts = [_judged_finding(report, leading), *_settling(report, leading)]
    elif leading and leading.is_alarming:
        opening = "! warning, inconclusive" if verdict == "inconclusive" else "! warning"
        opening = f"✗ {verdict}" if leading.fails() else opening
        parts += _settling(report, leading)
    elif verdict in ("unchanged", "improvement") or (leading and leading.accepted):
        # What is worse but has no say in the verdict must not read as unchanged.
        if leading and leading.accepted:
            opening, parts = "✓ accepted", [f"{finding(leading)}, as intended"]
        elif report.by or any(_is_overruled(result, verdict) for result in report.results):
            opening, parts = "✓ no gate is broken", []
    tally = _case_verdicts(report.results)
    counts = [(tally[v], _TALLY_WORDS.get(v, v)) for v in WORST_FIRST if tally[v]]
    if tally.total() > 1 and len(counts) > 1:
        words = ", ".join(f"{number:,} {word}" for number, word in counts)
        parts.append(f"of {tally.total():,} cases, {words}")
    elif tally.total() > 1 or not parts:
        parts += [f"{count(number, 'case')} {word}" for number, word in counts] or ["nothing gated"]
    return f"{opening}: {'; '.join([*parts, *_caveats(report)])}"


def finding(result: Result) -> str:
    """What became of one result, in a clause that names its case, its metric and its size."""
    case = clip(result.case, _MAX_NAME)
    subject = f"{clip(result.metric, _MAX_NAME)} of {case}"
    cause = f" ({clip(result.cause, _MAX_CAUSE)})" if result.cause else ""
    if result.verdict == "failed":
        return f"{case} could not be measured{cause}"
    if result.metric == DEPENDENCIES:
        return f"a change of dependencies was not measured for {case}{cause}"
    if result.verdict == "missing":
        return f"{subject} is missing{cause}"
    if result.is_alarming:
        size = format_change(result.worsening)[1:]
        return f"{subject} looks {size} worse, but that is not confirmed"
    if result.verdict == "inconclusive":
        size = f" ({_change_with_interval(result)})" if result.change is not None else cause
        return f"cannot tell whether {subject} got worse{size}"
    values = f"{format_value(result.base, result.unit)} → {format_value(result.head, result.unit)}"
    if result.verdict == "improvement" or _is_past_tolerance(result):
        size = f"{format_change(result.change)[1:]} " if result.change is not None else ""
        return f"{subject} is {size}{_INFO_WORDS[result.verdict]} ({values})"
    if any(check.state == "broken" for check in result.limits):
        return f"{subject} is {format_value(result.head, result.unit)}{cause}"
    return f"{subject} is worse" + (f" ({values})" if result.head is not None else cause)


def warning(report: Report) -> str | None:
    """The headline of a report that passes, though one of its gates looks far worse."""
    is_alarming = any(result.is_alarming for result in report.results)
    return headline(report).partition(": ")[2] if is_alarming and not report.exit_code() else None


def _judged_finding(report: Report, result: Result) -> str:
    """Its finding, in the light of --rule-out."""
    if result.fails() or not result.leaves_open(report.rule_out):
        return finding(result)
    bound = _percent(report.rule_out)
    if result.is_alarming or result.change is None:
        return f"{finding(result)}, and --rule-out {bound} is not met"
    subject = f"{clip(result.metric, _MAX_NAME)} of {clip(result.case, _MAX_NAME)}"
    size = _change_with_interval(result) + (", with no interval" if result.low is None else "")
    return f"{subject} may be more than {bound} worse ({size})"


def _percent(fraction: float | None) -> str:
    return f"{(fraction or 0) * 100:g}%"


def _fails_on_request(report: Report, result: Result) -> bool:
    """Whether it fails only because of --strict or --rule-out."""
    return report.fails(result) and not result.fails()


def headline_tone(report: Report) -> Tone:
    leading = _leading_result(report)
    if leading and _fails_on_request(report, leading):
        return "bad"
    return "doubt" if leading and leading.is_alarming else MARKS[report.verdict][1]


def _settling(report: Report, result: Result) -> list[str]:
    """For the headline, what would settle a result that is alarming."""
    if not result.is_alarming or report.kind == "check" or report.seconds is None:
        return []
    if result.seconds_to_settle:
        return [f"{_budget_to_settle(report)} should settle it"]
    return ["a larger --budget may settle it"]


def _budget_to_settle(report: Report) -> str | None:
    """The whole budget that the undecided gates ask for. A case's rounds serve all its metrics."""
    more = sum(max(r.seconds_to_settle or 0 for r in case) for case in by_case(_unsettled(report)))
    return f"--budget {format_budget((report.seconds or 0) + more)}" if more else None


def _unsettled(report: Report) -> list[Result]:
    return [
        result
        for result in report.results
        if (result.verdict == "inconclusive" and (result.counts or result.is_alarming))
        or (result.verdict == "unchanged" and result.leaves_open(report.rule_out))
    ]


def _leading_result(report: Report) -> Result | None:
    """The result that the exit code rests on, or that looks far worse, or that the verdict rests
    on; or else the worst one that was accepted."""
    verdict = report.verdict
    if verdict not in ("failed", "regression"):
        bad = [result for result in report.results if report.fails(result) or result.is_alarming]
        if bad:
            return min(bad, key=lambda r: (not report.fails(r), not r.is_alarming, report.rank(r)))
    deciding = [result for result in report.results if result.counts and result.verdict == verdict]
    if deciding and verdict in ("failed", "regression", "inconclusive"):
        return min(deciding, key=Result.rank)
    accepted = [r for r in report.results if r.accepted and r.verdict == "regression"]
    if accepted or verdict != "improvement":
        return min(accepted, key=Result.rank, default=None)
    return min(deciding, key=lambda result: (not result.speed, result.worsening))


def _further_findings(report: Report) -> list[str]:
    """The other results that fail the command or look far worse. A crash or a gap is one finding
    for its case."""
    bad = [result for result in report.results if report.fails(result) or result.is_alarming]
    results = one_per_gap(sorted(bad, key=report.rank))
    findings = dict.fromkeys(_judged_finding(report, result) for result in results)
    if leading := _leading_result(report):
        findings.pop(_judged_finding(report, leading), None)
    lines = [f"also: {text}" for text in findings]
    if len(lines) > _MAX_FINDINGS + 1:
        lines[_MAX_FINDINGS:] = [f"and {len(lines) - _MAX_FINDINGS:,} more in the table"]
    return lines


def one_per_gap(results: Sequence[Result]) -> list[Result]:
    """A case that crashed or did not run says so for each metric. Its speed stands for them."""
    kept = []
    for case in by_case(results):
        is_gap = {result.verdict for result in case} in ({"failed"}, {"missing"})
        kept += [max(case, key=lambda result: (result.counts, result.speed))] if is_gap else case
    return kept


def _is_overruled(result: Result, verdict: Verdict) -> bool:
    return (result.speed or result.accepted) and not result.gate and result.verdict != verdict


def _is_past_tolerance(result: Result) -> bool:
    """False for a regression that only a broken limit or an edited suite makes one."""
    return result.worsening > (result.tolerance or 0)


def _case_verdicts(results: Iterable[Result]) -> Counter[Verdict]:
    verdicts: dict[str, set[Verdict]] = {}
    for result in results:
        if result.matters or result.is_alarming:
            verdicts.setdefault(result.case, set()).add(result.verdict)
    # A metric that only one side has does not speak for a case whose speed was compared.
    one_sided: set[Verdict] = {"new", "missing"}
    return Counter(
        min(case - one_sided or case, key=WORST_FIRST.index) for case in verdicts.values()
    )


def _caveats(report: Report) -> Iterator[str]:
    """The end of a headline: what got worse outside the steps that were judged."""
    results = [result for result in report.results if result.caveats]
    if not results:
        return
    first, others = results[0], len({result.case for result in results}) - 1
    is_alone = all(result.case == first.case for result in report.results)
    where = "" if is_alone else f" in {clip(first.case, _MAX_NAME)}"
    yield f"but{where} {', and '.join(first.caveats)}"
    if others:
        yield f"see also the warnings of {count(others, 'more case')}"


# What to do next.


def next_steps(report: Report, label: str = "") -> list[NextStep]:
    """Steps for the worst result of each verdict. `label` accepts a pull request's slowdown."""
    worst: dict[Verdict, Result] = {}
    for result in sorted(report.results, key=Result.rank):
        if result.counts:
            worst.setdefault(result.verdict, result)
    steps = []
    if failed := worst.get("failed"):
        steps += log_steps(failed.log, failed.tail)
    if report.kind == "check":
        steps += _check_steps(report, worst)
    elif regression := worst.get("regression"):
        steps += _regression_steps(report, regression, label)
    elif _unsettled(report) and not failed:
        steps += _deciding_steps(report)
    if any(r.leaves_open(report.rule_out) and not r.fails() for r in report.results):
        bound = _percent(report.rule_out)
        text = f"With --rule-out {bound}, a gate fails unless its interval excludes {bound} worse."
        steps.append(NextStep(text))
    if report.strict and worst.keys() & {"inconclusive", "missing"}:
        steps.append(NextStep("With --strict, what is inconclusive or missing fails too."))
    return steps


def log_steps(log: str | None, tail: Sequence[str]) -> list[NextStep]:
    """Where to read about a launch that failed."""
    if log:
        return [NextStep("To see why it failed, read its log:", log)]
    return [NextStep("To see why it failed, read the end of its log below.")] if tail else []


def commit_step(result: Result, *flags: str) -> NextStep | None:
    """How to find, or else to see, the commit behind a regression in the history."""
    history = result.standing
    if history.same_code and (step := _packages_step(result, flags)):
        return step
    if history.culprit:
        culprit = short_commit(history.culprit)
        words = ("compare", f"{culprit}^", culprit, "-k", result.case, *flags)
        return NextStep("To measure that commit against its parent:", command(*words))
    if history.last_good and history.first_bad and history.last_good != history.first_bad:
        return _bisect_step(result, history.last_good, history.first_bad, flags)
    return None


def _packages_step(result: Result, flags: Sequence[str]) -> NextStep | None:
    """For a step in a history that came with other packages and the same code."""
    history = result.standing
    if steps := release_steps(history.packages, result, shlex.join(flags)):
        return steps[0]
    old = [f"--base-with={c.name}=={c.base}" for c in history.packages if c.is_upgrade]
    new = [f"--head-with={c.name}=={c.head}" for c in history.packages if c.is_upgrade]
    if not (history.first_bad and 0 < len(old) <= _MAX_UPGRADES):
        return None
    words = ("compare", short_commit(history.first_bad), "-k", result.case, *old, *new, *flags)
    return NextStep("To measure those upgrades, and see their cause:", command(*words))


def release_steps(
    packages: Sequence[PackageChange], result: Result, command_line: str
) -> list[NextStep]:
    """How to find the release behind a result, if one upgrade stands out among the packages: it
    holds the first cause, or was asked for, or is the only one."""
    upgrades = [change for change in packages if change.is_upgrade]
    holding = [cause.package.partition(" ")[0] for cause in result.why if cause.package][:1]
    asked = [
        re.split(r"[^\w.-]", text)[0] for text in re.findall(r"-with[= ]'?(\S+)", command_line)
    ]
    for names in (holding, list(map(normalised_name, asked)), [each.name for each in upgrades]):
        if len(chosen := [change for change in upgrades if change.name in names]) == 1:
            break
    else:
        return []
    (upgraded,) = chosen
    flags = _flags_of(command_line, "--command", "--head-env")
    if sum(flag.startswith("--command") for flag in flags) > 1:
        return []
    case = () if any(flag.startswith("--command") for flag in flags) else ("-k", result.case)
    metric = () if result.verdict == "failed" else ("--metric", result.metric)
    ends = upgraded.base or "", upgraded.head or ""
    words = ("bisect", "--package", upgraded.name, *ends, *case, *metric, *flags)
    return [NextStep("To find the release:", command(*words))]


def _bisect_step(result: Result, good: str, bad: str, flags: Sequence[str]) -> NextStep:
    ends = short_commit(good), short_commit(bad)
    words = ("bisect", *ends, "-k", result.case, "--metric", result.metric, *flags)
    return NextStep("To find the commit:", command(*words))


def _regression_steps(report: Report, result: Result, label: str) -> Iterator[NextStep]:
    base, head = (report.sides[0], report.sides[-1]) if report.sides else (None, None)
    is_range = base and head and base.commit != head.commit and _is_past_tolerance(result)
    if is_range and base and base.commit and head and head.commit:
        step = _bisect_step(result, base.commit, head.commit, _place_flags(report))
        if head.dirty:
            step = replace(step, text="To find the commit, unless uncommitted changes did it:")
        yield step
    if _is_past_tolerance(result):
        yield from release_steps(report.packages, result, report.command)
    if label:
        yield NextStep("If the regression is intended, a maintainer can add the label:", label)
    else:
        yield NextStep(
            "If the regression is intended, compare again with:",
            shlex.join(["--accept", result.case]),
        )


def _deciding_steps(report: Report) -> Iterator[NextStep]:
    if all(result.metric == DEPENDENCIES for result in _unsettled(report)):
        text = "To measure it, build each side's environment, and compare again with:"
        yield NextStep(text, "--base-env DIR --head-env DIR")
    elif budget := _budget_to_settle(report):
        yield NextStep("More time should decide it. Compare again with:", budget)
    elif all(result.change is None for result in _unsettled(report)):
        yield NextStep("There were no numbers to compare; the table says what is needed.")
    elif report.seconds is None and not any(side.commit for side in report.sides):  # only logs
        yield NextStep("To decide it, give each --log a folder with the logs of more launches.")
    else:
        yield NextStep("A larger --budget, a wider --tolerance or a quieter machine may decide it.")
        calibrate = command("calibrate", *_place_flags(report))
        yield NextStep("To see how small a change this machine can tell:", calibrate)


def _check_steps(report: Report, worst: dict[Verdict, Result]) -> Iterator[NextStep]:
    flags = _place_flags(report, "--machine")
    suspect = worst.get("regression") or worst.get("inconclusive")
    if suspect and suspect.standing.first_bad:
        if suspect.standing.confirmed is None:
            confirm = command("check", "--confirm", "-k", suspect.case, *flags)
            yield NextStep("To tell slower code from a slower machine:", confirm)
        if suspect.verdict == "regression":
            yield from filter(None, [commit_step(suspect, *flags)])
            machines = {result.standing.machine for result in report.results} - {""}
            only = ["--machine", suspect.standing.machine] if len(machines) > 1 else []
            accept = command("accept", suspect.case, *only, "--why", "REASON", *flags)
            yield NextStep("It stays open until it is fixed. If it is intended:", accept)
    elif suspect and suspect.verdict == "inconclusive":
        run = command("run", "-k", suspect.case, *flags)
        yield NextStep("More runs on a clean main branch may decide it:", run)
    if missing := worst.get("missing"):
        run = command("run", "-k", missing.case, *flags)
        yield NextStep("To store a run of what is missing, on a clean main branch:", run)


def _place_flags(report: Report, *more: str) -> list[str]:
    return _flags_of(report.command, *more)


def _flags_of(command_line: str, *more: str) -> list[str]:
    """Its --suite, --store and these flags, which the next command needs too."""
    try:
        words = shlex.split(command_line)
    except ValueError:  # a saved report may have been edited
        return []
    flags = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.partition("=")[0] in ("--suite", "--store", *more):
            flags += [word] if "=" in word else [word, following]
    return flags


# The table.


def result_table(report: Report, results: Sequence[Result]) -> Table:
    """These results of the report, with each case's together."""
    cases = by_case(results)
    has_info = any(
        not (result.counts or result.accepted or _is_guard(result)) for result in results
    )
    columns = [Column("verdict"), Column("metric", "name")]
    if report.kind == "check":
        columns += [*number_columns("baseline", "newest", "change"), Column("baseline as of")]
        several_machines = len({result.standing.machine for result in results} - {""}) > 1
        groups = [_check_group(case, several_machines) for case in cases]
    else:
        end = axis_end([result for result in results if result.counts or result.speed])
        axis = Column(f"{-end:<+{_AXIS_CELLS}.0%}0{end:>+{_AXIS_CELLS}.0%}", "drawing")
        columns += [*number_columns("base", "head", "change"), Column("interval"), axis]
        are_rivals = report.by is not None or len(report.sides) > 2
        groups = [_comparison_group(case, are_rivals, end, report.rule_out) for case in cases]
    return Table(columns, groups, caption=_INFO_CAPTION if has_info else "")


def verdict_label(result: Result) -> tuple[str, Tone]:
    """A result's verdict as a table words it. Only one that has a say gets a colour."""
    mark, tone = MARKS[result.verdict]
    if result.accepted and result.verdict == "regression":
        return ACCEPTED
    if result.accepted and result.verdict == "inconclusive":
        return "? inconclusive, accepted", "doubt"
    if result.is_alarming:
        return "! inconclusive, looks worse", "doubt"
    if result.counts:
        return f"{mark} {result.verdict}", tone
    tone = "plain" if result.speed else "quiet"
    is_undecided = result.verdict == "inconclusive"
    if _is_guard(result) or result.accepted:
        return "  not shown worse" if is_undecided else f"{mark} {result.verdict}", tone
    if is_undecided and result.role == "info":
        return "  info only", tone
    return f"  info: {_INFO_WORDS.get(result.verdict, result.verdict)}", tone


def value_cells(result: Result) -> list[str]:
    """The base, the head and the change."""
    base, head = format_value(result.base, result.unit), format_value(result.head, result.unit)
    if result.change is None and result.base == 0 and result.head:  # which has no ratio
        return [base, head, format_difference(result.head, result.unit)]
    return [base, head, format_change(result.change)]


def interval_text(result: Result) -> str:
    return "exact" if result.exact else format_interval(result.low, result.high)


def summary(result: Result) -> str:
    """One result's numbers and cause in a sentence, for where there is no table."""
    base, head, _ = value_cells(result)
    steps = f", over {_steps_text(result)}" if result.steps else ""
    numbers = f"{base} to {head}, {_change_with_interval(result)}{steps}"
    return "; ".join(filter(None, [numbers if result.change is not None else "", result.cause]))


def axis_end(results: Sequence[Result]) -> float:
    """How far an axis of changes reaches: past every estimate, and intervals up to 20%."""
    estimates = [abs(result.change or 0) * 1.3 for result in results]
    ends = [min(abs(end or 0), 0.2) for result in results for end in (result.low, result.high)]
    widest = max([*estimates, *ends], default=0.0)
    return next((end for end in _AXIS_ENDS if widest <= end), _AXIS_ENDS[-1])


def _comparison_group(
    results: list[Result], are_rivals: bool, end: float, rule_out: float | None
) -> Group:
    speed = next((result for result in results if result.speed), results[0])
    details = [f"against {speed.against}"] if speed.against else []
    if speed.rounds and speed.base is not None and speed.head is not None:
        if speed.schedule is None:
            details.append(f"{count(speed.rounds, 'run')} per side")
        else:
            details.append(count(speed.rounds, "round") + " of turns" * (speed.schedule == "turns"))
    details += [_steps_text(speed)] if speed.steps else []
    details += [CLOCK_WORDS[speed.clock]] if speed.clock in CLOCK_WORDS and speed.schedule else []
    rows, equal = [], [result for result in results if _is_the_same(result)]
    for result in (result for result in results if result not in equal):
        is_rival = result.speed and (are_rivals or result.schedule is None)
        remarks = [_relative_speed(result) if is_rival else "", *_remarks(result)]
        row = _row(result, [interval_text(result), _drawn_interval(result, end)], remarks)
        if result.leaves_open(rule_out) and not result.fails():
            remark = f"a worsening beyond {_percent(rule_out)} is not ruled out"
            row = Row(["✗ not ruled out", *row.cells[1:]], "bad", [remark, *row.remarks])
        rows.append(row)
    counts = [result.metric for result in equal if result.exact is not None]
    same = [f"the same on both sides: {', '.join(counts)}"] if counts else []
    return replace(_group(results[0].case, details, rows, results), remarks=same)


def _is_the_same(result: Result) -> bool:
    if result.metric == MEMORY_GROWTH:
        return result.base == result.head == 0 and _is_guard(result)
    return result.exact is not None and result.base == result.head and not result.gate


def _check_group(results: list[Result], several_machines: bool) -> Group:
    newest = max((result.standing for result in results), key=lambda at: at.head_time or "")
    title = results[0].case
    title += f" on {newest.machine}" if several_machines and newest.machine else ""
    details = [_point_text(newest.head_commit, newest.head_time)] if newest.head_time else []
    rows, shown = [], set[str]()
    for result in results:
        remarks = _remarks(result)
        if result.verdict in ("failed", "missing", "new", "unchanged"):
            # A crash, a gap or an acceptance has the same cause for every metric.
            remarks = [remark for remark in remarks if remark not in shown]
        shown.update(remarks)
        as_of = _point_text(result.standing.base_commit, result.standing.base_time)
        rows.append(_row(result, [as_of], remarks))
    return _group(title, details, rows, results)


def _group(title: str, details: list[str], rows: list[Row], results: list[Result]) -> Group:
    warnings = dict.fromkeys(text for result in results for text in result.warnings)
    log = next((result.tail for result in results if result.tail), ())
    return Group(title, rows, warnings=list(warnings), log=log, details=details)


def _row(result: Result, last_cells: list[str], remarks: list[str]) -> Row:
    label, tone = verdict_label(result)
    cells = [label, result.metric, *value_cells(result), *last_cells]
    return Row(cells, tone, list(filter(None, remarks)), _reasons(result))


def _reasons(result: Result) -> list[Reason]:
    """The lines behind a count that has no say are minor, unless it is of rare events."""
    is_news = result.metric in _RARE_EVENTS and (
        result.verdict != "inconclusive" or not result.base
    )
    is_minor = result.exact is not None and not (result.gate or is_news)
    return [replace(reason, is_minor=is_minor) for reason in reasons(result)]


def _remarks(result: Result) -> list[str]:
    is_explained = result.matters or result.limits or result.is_alarming or result.exact is False
    remarks = [result.cause or "", onset(result)] if is_explained else []
    return remarks + [_limit_text(check) for check in result.limits if check.state != "broken"]


def _is_guard(result: Result) -> bool:
    return result.gate and result.role == "guard"


def onset(result: Result) -> str:
    """Where in its history a result of `check` went bad."""
    history = result.standing
    if history.culprit:
        return f"the commit that did it: {short_commit(history.culprit)}"
    if not (history.last_good and history.first_bad) or history.confirmed is False:
        return ""
    good, bad = short_commit(history.last_good), short_commit(history.first_bad)
    return (
        f"it began between two runs of {bad}"
        if good == bad
        else f"last good {good}, first bad {bad}"
    )


def _limit_text(check: LimitCheck) -> str:
    if check.kind == "min_speedup":
        return f"minimum speed-up of {check.value:g}×: {check.state}"
    return f"limit of {format_value(check.value, check.unit)}: {check.state}"


def _relative_speed(result: Result) -> str:
    ratio, low, high = result.speedup()
    if ratio is None or ratio >= _HUGE_SPEEDUP:
        return ""
    is_bounded = low is not None and high is not None and high < _HUGE_SPEEDUP
    return f"relative speed {ratio:.2f}×" + (f" [{low:.2f}×, {high:.2f}×]" if is_bounded else "")


def _change_with_interval(result: Result) -> str:
    return f"{format_change(result.change)} {interval_text(result)}".strip()


def _steps_text(result: Result) -> str:
    return f"steps {result.steps[0]}–{result.steps[1]}" if result.steps else ""


def _point_text(commit: str | None, time: str | None) -> str:
    return f"{(time or '')[:10]} {short_commit(commit)}".strip()


def _drawn_interval(result: Result, end: float) -> str:
    """The interval around its estimate, on an axis from −end to +end with zero marked."""
    if result.change is None:
        return ""

    def place(value: float) -> int:
        return _AXIS_CELLS + round(max(-1.0, min(value / end, 1.0)) * _AXIS_CELLS)

    cells = [" "] * (2 * _AXIS_CELLS + 1)
    low, high = result.low, result.high
    has_zero = False
    if low is not None and high is not None:
        has_zero = low <= 0 <= high
        for index in range(place(low), place(high) + 1):
            cells[index] = "─"
        cells[0] = "←" if low < -end else cells[0]
        cells[-1] = "→" if high > end else cells[-1]
    cells[_AXIS_CELLS] = "┼" if has_zero else "│"
    cells[place(result.change)] = "●"
    return "".join(cells)
