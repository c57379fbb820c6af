import csv
from datetime import timedelta

import numpy as np
import pytest
from support.project import result
from track.nights import FIRST_NIGHT, commit_of, noisy, rows, store, store_runs
from track.synthetic import series

from trainpace.history.accept import accept
from trainpace.history.annotate import Attribution, exclude
from trainpace.history.changes import changes
from trainpace.history.check import check
from trainpace.importers.importing import import_paths
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import Machine
from trainpace.report.formats import render

QUIET = noisy([1.0], 15)
SLOWER = noisy([1.0, 1.1], [12, 3])
SUITE = '[benchmark.net]\ncommand = "true"\n'


def checked(project, *series, suite=None, **settings):
    if suite is not None:
        project.write({"trainpace.toml": SUITE + suite})
    store(project, *series)
    return check(project.options(**settings))


def shown(report):
    return "".join(render(report).text("terminal"))


def test_the_command_gives_both_commits_and_dates(project):
    store(project, rows(SLOWER), rows(QUIET, "quiet"))
    document = project.json("check", exit_code=1)
    assert (document["kind"], document["verdict"]) == ("check", "regression")
    worst, quiet = document["results"]
    assert (worst["head"], quiet["verdict"]) == (SLOWER[-1], "unchanged")
    assert worst["change"] == pytest.approx(worst["head"] / worst["base"] - 1)
    assert 0 < worst["low"] < 0.1 < worst["high"]
    assert worst["history"] == {
        "machine": "unknown",
        "base_commit": commit_of(11),
        "base_time": "2024-01-12T02:00:00+00:00",
        "head_commit": commit_of(14),
        "head_time": "2024-01-15T02:00:00+00:00",
        "last_good": commit_of(11),
        "first_bad": commit_of(12),
        "first_bad_time": "2024-01-13T02:00:00+00:00",
        "confirmed": None,
        "culprit": None,
        "former_machines": [],
        "basis": "log",
        "needs_confirming": False,
        "packages": [],
        "same_code": False,
    }


def test_crashed_and_missing_cases_stand_first(project):
    report = checked(
        project,
        rows(QUIET, "a quiet"),
        rows(SLOWER, "b slower"),
        rows(QUIET[:3], "c young", start=12),
        rows(QUIET[:13], "d gone"),
        rows([*QUIET[:13], None, None], "e crashed"),
        rows(QUIET[:14], "f yesterday"),
    )
    assert [one.verdict for one in report.results] == [
        *("failed", "missing", "regression", "new", "unchanged", "unchanged")
    ]
    crashed = report.results[0]
    assert (crashed.head, crashed.change, crashed.base) == (None, None, pytest.approx(1, abs=0.01))
    assert (crashed.history.last_good, crashed.history.first_bad) == (commit_of(12), commit_of(13))
    assert "failing since 2024-01-14" in shown(report)


def test_only_strict_fails_on_a_missing_case(project):
    store(project, rows(QUIET), rows(QUIET[:9], "gone"))
    report = check(project.options(keywords=["gone"]))
    assert (result(report).verdict, report.exit_code(), report.exit_code(True)) == ("missing", 0, 1)


def test_a_case_of_the_suite_that_never_ran_is_missing(project):
    report = checked(project, rows(QUIET), suite='[benchmark.idle]\ncommand = "true"')
    assert result(report, case="idle").verdict == "missing"


def test_a_crash_gates_whatever_its_metrics_are(project):
    assert checked(project, rows([*QUIET, None], metric="data_time")).exit_code() == 1


def test_a_crash_does_not_close_a_regression(project):
    store(project, rows([*SLOWER, None, 1.1]))
    assert "regression" in result(check(project.options(), as_of=commit_of(15))).warnings[0]
    assert result(check(project.options())).history.first_bad == commit_of(12)


def repeated(project, values, nights):
    """A run of each value, minutes apart, on these nights and at those nights' commits."""
    times = (FIRST_NIGHT + timedelta(days=night, minutes=n) for n, night in enumerate(nights))
    settings = ({"time": t, "commit": commit_of(n)} for t, n in zip(times, nights, strict=True))
    store_runs(project, zip(({"step_time": one} for one in values), settings, strict=True))
    return result(check(project.options()))


def test_the_repeats_of_one_night_are_one_point(project):
    found = repeated(project, [*QUIET[:9], 1.0, 3.0, 1.001], [n // 3 for n in range(12)])
    assert (found.verdict, found.head, found.rounds) == ("unchanged", 1.001, 3)


def test_repeats_are_points_while_there_are_too_few_others(project):
    found = repeated(project, [*QUIET[:6], 1.5], [0] * 6 + [1])
    assert (found.verdict, found.history.last_good) == ("regression", commit_of(0))


def test_a_machine_that_slows_under_an_idle_repository_shows(project):
    commits = [*map(commit_of, range(5)), *[commit_of(5)] * 11]
    found = result(checked(project, rows([*QUIET, 1.2], commits=commits)))
    assert (found.verdict, found.head) == ("regression", 1.2)


def test_a_retry_that_passes_is_no_failure(project):
    crash, retry = rows([None, 1.0], start=13, commits=[commit_of(13)] * 2)
    found = result(checked(project, rows(QUIET[:13]), [crash, retry.replace("15T02", "14T03")]))
    assert found.verdict == "unchanged"
    assert "1 of this commit's 2 runs crashed" in found.warnings[0]


def test_the_interval_of_an_open_regression_holds_its_newest_point(project):
    found = result(checked(project, rows([*QUIET, *noisy([1.2], 30), 1.21])))
    assert found.verdict == "regression"
    assert found.low <= found.change <= found.high


def test_the_newest_point_is_gits_not_the_last_to_run(project):
    commits = [project.commit({"n": str(number)}) for number in range(8)]
    store(project, rows([*QUIET[:6], 1.2, 1.0], commits=[*commits[1:], commits[0]]))
    found = result(check(project.options()))
    assert (found.verdict, found.history.head_commit) == ("regression", commits[-1])
    assert result(check(project.options(), as_of="HEAD~1")).history.head_commit == commits[-2]


def test_an_accepted_level_and_an_excluded_run(project):
    store(project, rows(SLOWER))
    accept(project.options(), Attribution("a larger model", "me"), ["net"])
    found = result(check(project.options()))
    assert (found.verdict, found.accepted) == ("unchanged", True)
    assert "by me" in found.cause
    assert changes(project.options()).rows[0].accepted
    store(project, rows([1.1, 1.3], start=15))
    found = result(check(project.options()))
    assert (found.verdict, found.accepted) == ("regression", False)
    assert found.base == pytest.approx(1.1, abs=0.01)
    exclude(project.options(), Attribution("a busy machine"), [commit_of(16)])
    assert check(project.options()).exit_code(strict=True) == 0


def test_accept_shows_and_does_not_gate(project):
    report = checked(project, rows(SLOWER), accept=["ne", "typo"])
    assert (result(report).verdict, result(report).accepted, report.exit_code()) == (
        "regression",
        True,
        0,
    )
    assert report.notes == ("--accept 'typo' matches no case",)


@pytest.mark.parametrize(
    ("suite", "metric", "exit_code"),
    [
        (None, "memory", 1),
        ('metric.host_memory.tolerance = "5%"', "host_memory", 1),
        (None, "latency", 1),
        (None, "wobble", 0),
        ("", "latency", 0),
        ("metric.host_memory.gate = true", "host_memory", 1),
        (None, "data_time", 0),
        ("metric.step_time.gate = false", "step_time", 0),
        ('metric.step_time.tolerance = "15%"', "step_time", 0),
        ('metric.throughput.tolerance = "15%"', "step_time", 0),
        ('metric.wobble = { better = "lower" }', "wobble", 1),
    ],
)
def test_gates_and_tolerances(project, suite, metric, exit_code):
    assert checked(project, rows(SLOWER, metric=metric), suite=suite).exit_code() == exit_code


@pytest.mark.parametrize(("limit", "verdict"), [("900 ms", "regression"), ("1.2 s", "new")])
def test_a_limit_holds_without_history(project, limit, verdict):
    report = checked(project, rows([1.0]), suite=f'metric.step_time.limit = "{limit}"')
    assert result(report).verdict == verdict


def test_one_slowdown_gates_once(project):
    report = checked(project, rows(SLOWER), rows([32 / t for t in SLOWER], metric="throughput"))
    assert [(one.metric, one.fails()) for one in report.results] == [
        ("step_time", True),
        ("throughput", False),
    ]


@pytest.mark.parametrize(
    ("time", "rate", "exit_code"), [(1.8, 35.5, 0), (1.0, 16, 1), (0.7, 23, 1)]
)
def test_other_work_per_step_is_judged_by_throughput(project, time, rate, exit_code):
    times, rates = noisy([1, time], [12, 1]), noisy([32, rate], [12, 1], seed=1)
    report = checked(project, rows(times), rows(rates, metric="throughput"))
    assert (report.exit_code(), result(report, "throughput").speed) == (exit_code, True)
    assert "work per step differs" in shown(report)


def test_throughput_takes_over_when_step_time_is_no_longer_printed(project):
    report = checked(project, rows(QUIET[:8]), rows([32 / t for t in SLOWER], metric="throughput"))
    assert [one.metric for one in report.results if one.fails(strict=True)] == ["throughput"]


def test_other_hardware_starts_anew_and_says_so(project):
    report = checked(project, rows(QUIET, machine="V100"), rows([0.5, 0.5], start=15, machine="T4"))
    assert [(one.history.machine, one.verdict) for one in report.results] == [
        ("V100", "missing"),
        ("T4", "new"),
    ]
    assert "earlier runs were on V100" in report.results[1].warnings[0]
    assert result(check(project.options(machine="V100"))).verdict == "unchanged"


def test_a_new_driver_on_the_same_commit_is_a_point_and_is_named(project):
    old, new = (Machine(gpu="V100", gpus=1, driver=driver) for driver in ("535", "550"))
    nights = [({"step_time": time}, {"machine": old}) for time in QUIET]
    store_runs(project, [*nights, ({"step_time": 1.2}, {"machine": new, "commit": commit_of(14)})])
    found = result(check(project.options()))
    assert found.verdict == "regression"
    assert found.warnings == ("the environment changed where this began: driver 535 to 550",)


@pytest.mark.parametrize(("last", "verdict"), [(3.2743, "unchanged"), (3.29, "regression")])
def test_the_loss_has_its_own_tolerance(project, last, verdict):
    found = result(checked(project, rows([3.2741] * 9 + [last], metric="loss")), "loss")
    assert (found.verdict, found.role, found.tolerance) == (verdict, "guard", 0.001)


@pytest.mark.parametrize(("lift", "exit_code"), [(0, 0), (0.3, 1)])
def test_a_fixed_seed_loss_needs_its_curves_to_agree(project, lift, exit_code):
    curve = 2 + 5 / np.sqrt(np.arange(1, 201))
    rounding = np.random.default_rng(0).normal(size=200) * 0.02
    rounding[-1] = 0.02
    newest = curve + rounding + lift
    store_runs(project, [({"loss": one}, {}) for one in [*[curve] * 8, newest]])
    report = check(project.options())
    assert result(report, "loss").change > 0.005
    assert (report.exit_code(), report.exit_code(strict=True)) == (exit_code, exit_code)


@pytest.mark.parametrize("kind", ["white", "heavy tails"])
def test_many_quiet_series_raise_no_alarm_and_hide_no_regression(project, kind):
    store(project, *(rows(series(kind, 60, seed, 0.015), f"n{seed}") for seed in range(120)))
    nights = [check(project.options(), as_of=f"2024-02-{day}") for day in range(24, 30)]
    assert sum(report.exit_code() for report in nights) <= (kind != "white")
    store(project, rows(series(kind, 60, 999, 0.015, [(56, 0.2)]), "slower"))
    assert result(check(project.options()), case="slower").fails()


def test_nothing_to_check_is_an_error(project):
    with pytest.raises(TrainpaceError, match="no stored runs"):
        check(project.options())
    store(project, rows(QUIET))
    with pytest.raises(TrainpaceError, match="no run is as old as 2020-01-01"):
        check(project.options(), as_of="2020-01-01")


def test_a_month_of_oneflow_night_by_night(project, shared_data):
    header, *lines = (shared_data / "histories/oneflow_nightly.csv").read_text().splitlines()
    crashed, alarmed = set(), set()
    for day in sorted({line[:10] for line in lines}):
        project.write({"night.csv": "\n".join([header, *(one for one in lines if day in one)])})
        import_paths([project / "night.csv"], project.options())
        for one in check(project.options()).results:
            if one.verdict == "failed":
                crashed.add((one.history.head_time[:10], one.case))
            if one.verdict == "regression":
                alarmed.add(day)
                assert one.metric != "memory"
    failed = {(row[0], row[2]) for row in csv.reader(lines) if row[-1] == "failed"}
    assert (crashed, len(failed)) == (failed, 8)
    assert len(alarmed) <= 1
    assert not changes(project.options()).rows
    finding = changes(project.options(tolerance=0)).findings[-1]
    assert finding.commit == "ad9aa8c"
    rises = {one.case: one.after - one.before for one in finding.changes}
    assert (set(rises.values()), sum(case.endswith("1n1g") for case in rises)) == ({6}, 6)


@pytest.mark.parametrize(("growth", "verdict"), [(0.05, "unchanged"), (1.0, "regression")])
def test_after_nights_of_no_growth_only_a_plain_leak_fails(project, growth, verdict):
    nights = [({"memory_growth": [value] * 200}, {}) for value in [0.0] * 8 + [growth]]
    store_runs(project, nights)
    assert result(check(project.options()), "memory_growth").verdict == verdict


@pytest.mark.parametrize(
    ("entry", "fails"),
    [
        ("gate = true", True),
        ("tolerance = '2%'", False),
        ("limit = 101", False),
        ("limit = 100", True),
    ],
)
def test_an_exact_count_gates_as_it_does_in_a_comparison(project, entry, fails):
    project.write({"trainpace.toml": f"{SUITE}metric.host_syncs.{entry}"})
    store_runs(project, [({"host_syncs": count}, {}) for count in [100] * 8 + [101]])
    assert result(check(project.options()), "host_syncs").fails() == fails
