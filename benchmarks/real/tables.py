"""Results as Markdown tables, each with the targets that it met or missed."""

import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence

import plans
from results import RELEASE, TREE
from scipy import stats

# The targets.
MEDIAN_SECONDS, MOST_SECONDS = 60, 150
LARGE_SLOWDOWN, ROUNDS_FOR_LARGE = 0.25, 2
SHARE_OF_RELEASE_TIME = 0.5
IDENTICAL_COMPARISONS, MOST_FALSE_ALARMS = 60, 1
KIND_SLOWDOWN, KIND_MARGIN = 0.10, 0.02
FIRST_CAUSES, MOST_ROUNDS_TO_EXPLAIN, QUIET_REPORTS = 3, 2, 20
HOOK_SHARE, STEP_SECONDS = 0.005, 0.02

Records = Sequence[dict]


def report(records: Records) -> str:
    sections = {
        "regressions": _regressions,
        "small": _small,
        "identical": _identical,
        "kinds": _kinds,
        "causes": _causes,
        "quiet": _quiet,
        "cost": _cost,
    }
    groups: dict[tuple[str, str, str], list[dict]] = {}
    for record in sorted(records, key=lambda record: list(sections).index(record["command"])):
        key = record["command"], record.get("flags", ""), record.get("tree_flags", "")
        groups.setdefault(key, []).append(record)
    parts = []
    for (command, *flags), group in groups.items():
        given = " ".join(filter(None, flags))
        parts.append(f"## {command}" + (f", with `{given}` and not the defaults" if given else ""))
        parts.append(_sources(group))
        parts += sections[command](group)
    return "\n\n".join(parts)


def in_brief(record: dict) -> str:
    return " ".join(filter(None, _cells(record)))


# One comparison.


def _results(record: dict) -> list[dict]:
    return record["report"]["results"] if record["report"] else []


def _speed(record: dict) -> dict:
    return next((result for result in _results(record) if result["speed"]), {})


def _caught(record: dict) -> dict:
    """The gated regression that failed the command: the speed's, if that is one."""
    gated = [r for r in _results(record) if r["gate"] and r["verdict"] == "regression"]
    return max(gated, key=lambda r: r["speed"]) if gated and record["exit_code"] == 1 else {}


def _slowdown(record: dict) -> float | None:
    """The change in time, whether the speed is a time or a rate."""
    speedup = _speed(record).get("speedup")
    return 1 / speedup - 1 if speedup else None


def _verdict(record: dict) -> str:
    if record["report"]:
        return record["report"]["verdict"]
    code = record["exit_code"]
    return "no answer (cap)" if code is None else f"no answer (exit {code})"


_COLUMNS = ("verdict", "metric", "change", "rounds", "clock", "schedule", "seconds")


def _cells(record: dict) -> list[str]:
    result = _caught(record) or _speed(record)
    return [
        _verdict(record),
        result.get("metric", ""),
        _percent(result.get("change")),
        *(str(result.get(key) or "") for key in ("rounds", "clock", "schedule")),
        f"{record['seconds']:.0f} s",
    ]


# The sections.


def _regressions(records: Records) -> Iterator[str]:
    cases = [case["script"] for name in ("stock", "regressions") for case in plans.listed(name)]
    yield _each_comparison(records, cases)
    yield _table(
        ["version", "caught", "median", "most"],
        (
            [version, f"{sum(bool(_caught(r)) for r in own)} of {len(own)}", *_times(own)]
            for version in (TREE, RELEASE)
            if (own := _of(records, version))
        ),
    )
    ours = _of(records, TREE)
    if not ours:
        return
    is_whole = {record["case"] for record in ours} >= set(cases)
    seconds = [record["seconds"] for record in ours]
    missed = [record["case"] for record in ours if not _caught(record)]
    slow = [
        record["case"]
        for record in ours
        if not record["report"]
        or (
            (_slowdown(record) or 0) >= LARGE_SLOWDOWN
            and not (_caught(record).get("speed") and _speed(record)["rounds"] <= ROUNDS_FOR_LARGE)
        )
    ]
    median, most = statistics.median(seconds), max(seconds)
    yield _targets(
        ("Each ends in a gated regression", not missed, is_whole, _but(missed)),
        (f"A median of {MEDIAN_SECONDS} s", median <= MEDIAN_SECONDS, is_whole, f"{median:.1f} s"),
        (f"At most {MOST_SECONDS} s", most <= MOST_SECONDS, is_whole, f"{most:.1f} s"),
        (f"{LARGE_SLOWDOWN:.0%} or more is decided in two rounds", not slow, is_whole, _but(slow)),
    )


def _small(records: Records) -> Iterator[str]:
    yield _each_comparison(records, [plans.SAME, plans.SLOWER])
    is_right = {
        plans.SAME: lambda r: r["exit_code"] == 0 and _speed(r).get("verdict") == "unchanged",
        plans.SLOWER: lambda r: _caught(r).get("speed", False),
    }
    rows, targets = [], []
    for case, done in ((plans.SAME, "cleared"), (plans.SLOWER, "caught")):
        ours, theirs = _of(records, TREE, case), _of(records, RELEASE, case)
        rows += [
            [case, version, f"{sum(map(is_right[case], own))} of {len(own)}", *_times(own)]
            for version, own in ((TREE, ours), (RELEASE, theirs))
            if own
        ]
        holds, figure = all(map(is_right[case], ours)), "it needs both versions"
        if ours and theirs:
            ratio = _total_seconds(ours) / len(ours) / (_total_seconds(theirs) / len(theirs))
            holds, figure = holds and ratio <= SHARE_OF_RELEASE_TIME, f"{ratio:.2f} of its mean"
        title = f"{case.capitalize()} is always {done}, in at most half of the release's time"
        targets.append((title, holds, bool(ours and theirs), figure))
    yield _table(["case", "version", "right", "median", "most"], rows)
    yield _targets(*targets)


def _identical(records: Records) -> Iterator[str]:
    cases = [script + end for script in plans.FRAMEWORK_SCRIPTS for end in ("", plans.BESIDE)]
    yield _table(
        ["case", "version", "verdicts", "false alarms", "median", "most"],
        (
            [case or "all", version, _tally(own), str(_alarms(own)), *_times(own)]
            for case in (*cases, None)
            for version in (TREE, RELEASE)
            if (own := _of(records, version, case))
        ),
    )
    if alarms := [record for record in records if _alarms([record])]:
        yield _each_comparison(alarms, cases)
    answered = [record for record in _of(records, TREE) if record["report"]]
    allowed = MOST_FALSE_ALARMS * max(len(answered) // IDENTICAL_COMPARISONS, 1)
    yield _targets(
        (
            f"At most {MOST_FALSE_ALARMS} false alarm in {IDENTICAL_COMPARISONS}",
            _alarms(answered) <= allowed,
            len(answered) >= IDENTICAL_COMPARISONS and {r["case"] for r in answered} >= set(cases),
            f"{_alarms(answered)} in {len(answered)} answers",
        )
    )


def _kinds(records: Records) -> Iterator[str]:
    yield _each_comparison(records, [*plans.KINDS, *plans.LAUNCHERS])
    targets = []
    for kind in plans.KINDS:
        sizes = list(map(_slowdown, _of(records, TREE, kind)))
        holds, figure = not sizes, ", ".join(_percent(size) or "none" for size in sizes)
        if sizes and None not in sizes:
            mean = statistics.fmean(sizes)
            holds, figure = abs(mean - KIND_SLOWDOWN) <= KIND_MARGIN, f"{mean:+.1%}, from {figure}"
        targets.append((f"`{kind}` is measured as 10% ± 2", holds, bool(sizes), figure))
    for launcher in plans.LAUNCHERS:
        ours = _of(records, TREE, launcher)
        caught = sum(_caught(r).get("schedule") == "turns" and _caught(r)["speed"] for r in ours)
        title = f"One slow rank of two that {launcher} starts is caught under turns"
        targets.append((title, caught == len(ours), bool(ours), f"{caught} of {len(ours)}"))
    yield _targets(*targets)


def _causes(records: Records) -> Iterator[str]:
    known, rows, missed, shares = plans.true_causes(), [], [], []
    for record in records:
        result = _caught(record) or _speed(record)
        why, peers = result.get("why", []), record.get("peers", {})
        texts = (f"{cause['name']} {cause['where']}" for cause in why)
        rank = next(
            (n for n, t in enumerate(texts, 1) if re.search(known[record["case"]], t)), None
        )
        missed += [record["case"]] * (rank is None or rank > FIRST_CAUSES)
        if report := record["report"]:
            rounds = result.get("rounds") or 1
            shares.append((report["profiling_seconds"] or 0) / (report["seconds"] / rounds))
        first = f"`{why[0]['name']}`, {why[0]['where']}" if why else ""
        ranks = [rank, *map(peers.get, ("py-spy, own", "py-spy, total", "torch.profiler"))]
        cost = f"{shares[-1]:.1f}" if report else ""
        rows.append([record["case"], first, *(str(each or "–") for each in ranks), cost])
    titles = ["trainpace", "py-spy, own time", "py-spy, total time", "torch.profiler"]
    yield _table(["case", "first cause", *titles, "rounds' time"], rows)
    is_whole, most = {r["case"] for r in records} >= known.keys(), max(shares, default=0)
    yield _targets(
        (f"The true cause is among the first {FIRST_CAUSES}", not missed, is_whole, _but(missed)),
        ("It adds at most two rounds", most <= MOST_ROUNDS_TO_EXPLAIN, is_whole, f"{most:.1f}"),
    )


def _quiet(records: Records) -> Iterator[str]:
    answered = [record for record in records if record["report"]]
    naming = [r["case"] for r in answered if _speed(r).get("why")]
    counts = [(r["case"], result) for r in answered for result in _results(r) if result["exact"]]
    unequal = [case for case, result in counts if result["base"] != result["head"]]
    is_whole = len(answered) >= QUIET_REPORTS
    is_rare = len(naming) <= max(len(answered) // QUIET_REPORTS, 1)
    yield _targets(
        (
            "At most 1 report in 20 names a cause",
            is_rare,
            is_whole,
            f"{len(naming)} in {len(answered)}",
        ),
        ("All exact counts are equal", not unequal, is_whole, f"{_but(unequal)} of {len(counts)}"),
    )


def _cost(records: Records) -> Iterator[str]:
    (record,) = records
    step = statistics.median(record["step"])
    ways = {
        "inside the hook's guarded functions, with cold caches": _mean(record["inside"]),
        "with those on, less with them off": _mean(record["on_off"]),
        "a tiny step with hooks, less one in a process without": _mean(record["tiny"]),
    }
    yield f"The step took {step * 1e3:.1f} ms. Intervals are of 95%."
    yield _table(
        ["time per step", "µs", "share of 20 ms"],
        (
            [
                way,
                f"{mean * 1e6:.0f} ± {error * 1e6:.0f}",
                f"{mean / STEP_SECONDS:.2%} ± {error / STEP_SECONDS:.2%}",
            ]
            for way, (mean, error) in ways.items()
        ),
    )
    # The first leaves out the wrappers, and the third has warm caches. The second is too noisy to
    # show that the cost is small, but it can show that it is not.
    (inside, inside_error), (on_off, on_off_error), (tiny, _) = ways.values()
    bound = max(inside + inside_error, on_off - on_off_error, tiny) / STEP_SECONDS
    figure = f"{bound:.2%}: the most of the first's upper end, the second's lower, and the third"
    yield _targets((f"Under {HOOK_SHARE:.1%} of a 20 ms step", bound < HOOK_SHARE, True, figure))


# Figures and their forms.


def _of(records: Records, version: str, case: str | None = None) -> list[dict]:
    return [r for r in records if r["version"] == version and case in (None, r.get("case"))]


def _alarms(records: Records) -> int:
    return sum(record["exit_code"] == 1 and bool(record["report"]) for record in records)


def _total_seconds(records: Records) -> float:
    return sum(record["seconds"] for record in records)


def _times(records: Records) -> list[str]:
    seconds = [record["seconds"] for record in records]
    return [f"{statistics.median(seconds):.0f} s", f"{max(seconds):.0f} s"]


def _mean(sample: Sequence[float]) -> tuple[float, float]:
    """With the half-width of Student's 95% interval."""
    error = stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample) if sample[1:] else math.inf
    return statistics.fmean(sample), error


def _tally(records: Records) -> str:
    verdicts = list(map(_verdict, records))
    return ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts)))


def _percent(change: float | None) -> str:
    return "" if change is None else f"{change:+.1%}"


def _but(cases: Sequence[str]) -> str:
    return f"not {', '.join(dict.fromkeys(cases))}" if cases else "all"


def _sources(records: Records) -> str:
    named = (
        f"{version}: {', '.join(dict.fromkeys(record['source'] for record in own))}"
        for version in (TREE, RELEASE)
        if (own := _of(records, version))
    )
    return f"Source of the {'; of the '.join(named)}."


def _each_comparison(records: Records, cases: list[str]) -> str:
    ordered = sorted(records, key=lambda r: (cases.index(r["case"]), r["version"] != TREE))
    rows = ([record["case"], record["version"], *_cells(record)] for record in ordered)
    return _table(["case", "version", *_COLUMNS], rows)


def _targets(*targets: tuple[str, bool, bool, str]) -> str:
    """Each is its title, whether it holds so far, whether all was measured, and its figure."""
    words = {
        (True, True): "met",
        (False, True): "**missed**",
        (True, False): "not measured in full",
        (False, False): "**missed** so far",
    }
    rows = ([title, words[holds, is_whole], figure] for title, holds, is_whole, figure in targets)
    return _table(["target", "", "figure"], rows)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
