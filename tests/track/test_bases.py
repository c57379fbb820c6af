"""A history across the night on which hooks changed what its values mean."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.project import result
from support.stored import contents, night, store_at
from track.nights import noisy

from trainpace.history.accept import accept
from trainpace.history.annotate import Attribution, exclude
from trainpace.history.changes import changes
from trainpace.history.check import check
from trainpace.history.stored import history
from trainpace.history.sync import export_bundle, export_csv
from trainpace.importers.importing import import_paths
from trainpace.measure.scale import stored_scaling
from trainpace.model.metric import OBJECTIVE
from trainpace.model.run import Series
from trainpace.report.history import points_csv
from trainpace.store.database import Location
from trainpace.store.writer import finish_upgrade

EPOCHS, STEPS = noisy([2.0], 8), noisy([0.02], 8, seed=1)
SLOWER_EPOCHS = noisy([2.0, 2.6], [8, 4])


def hooked(number, basis="hook", bases=None, **fields):
    """`bases` has those of its metrics that differ from `basis`."""
    stored = night(number, run={"hooked": True}, units={"throughput": "samples/s"}, **fields)
    metrics = {
        name: replace(
            series,
            basis=(bases or {}).get(name, basis),
            better="higher" if name == "throughput" else "lower",
        )
        for name, series in stored.run.metrics.items()
    }
    return replace(stored, run=replace(stored.run, metrics=metrics))


def logged(values, start=1):
    return [night(number, step_time=value) for number, value in enumerate(values, start)]


def stepped(values, start):
    return [hooked(number, step_time=value) for number, value in enumerate(values, start)]


def checked(project, *runs):
    store_at(project / ".trainpace", runs)
    return check(project.options())


def verdicts(report):
    return {(r.metric, r.history.basis): r.verdict for r in report.results}


def test_a_series_whose_basis_stays_goes_on_under_hooks(project):
    report = checked(project, *logged(EPOCHS), hooked(9, "log", step_time=2.6))
    assert verdicts(report) == {("step_time", "log"): "regression"}


def test_another_basis_starts_anew_and_says_so(project):
    (speed,) = checked(project, *logged(EPOCHS), *stepped(STEPS[:1], 9)).results
    assert (speed.verdict, speed.base, speed.gate) == ("new", None, True)
    assert "starts anew" in speed.cause
    report = checked(project, *stepped(STEPS[1:], 10))
    assert (verdicts(report), report.exit_code(True)) == ({("step_time", "hook"): "unchanged"}, 0)
    found = changes(project.options())
    assert (found.rows, found.series) == ([], 2)
    assert "a step_time started anew at 2026-03-09" in found.notes[0]
    assert [point.value for point in history(project.options())] == EPOCHS + STEPS
    assert result(checked(project, hooked(17, step_time=0.03))).verdict == "regression"


@pytest.mark.parametrize(("value", "verdict"), [(2.0, "unchanged"), (2.6, "regression")])
def test_a_basis_that_returns_carries_on(project, value, verdict):
    runs = [*logged(EPOCHS), *stepped(STEPS, 9), night(17, step_time=value)]
    assert verdicts(checked(project, *runs)) == {("step_time", "log"): verdict}


def test_a_basis_that_flips_every_night_shows_no_change(project):
    for index, (epoch, step) in enumerate(zip(EPOCHS, STEPS, strict=True)):
        for run in (night(2 * index + 1, step_time=epoch), hooked(2 * index + 2, step_time=step)):
            (speed,) = checked(project, run).results
            assert speed.verdict == ("new" if index < 3 else "unchanged")
    assert changes(project.options()).rows == []


def test_a_regression_stays_open_across_it_until_it_is_accepted(project):
    report = checked(project, *logged(SLOWER_EPOCHS), *stepped(STEPS, 13))
    expected = {("step_time", "log"): "regression", ("step_time", "hook"): "unchanged"}
    assert (verdicts(report), report.exit_code()) == (expected, 1)
    assert [(c.basis, c.verdict) for c in changes(project.options()).rows] == [
        ("log", "regression")
    ]
    accept(project.options(), Attribution("a larger model"), ["a"])
    assert verdicts(check(project.options())) == {("step_time", "hook"): "unchanged"}


def test_a_level_that_was_accepted_is_not_the_new_series(project):
    store_at(project / ".trainpace", logged(SLOWER_EPOCHS))
    accept(project.options(), Attribution("a larger model"), ["a"])
    speed = result(checked(project, *stepped([*STEPS, 0.03], 13)))
    assert (speed.verdict, speed.accepted) == ("regression", False)


@pytest.mark.parametrize("hooked_nights", [0, 1, 5])
def test_a_crash_fails_once_and_the_next_run_ends_it(project, hooked_nights):
    crash = hooked(9 + hooked_nights, status="oom", step_time=0.02)
    report = checked(project, *logged(EPOCHS), *stepped(STEPS[:hooked_nights], 9), crash)
    assert ([r.verdict for r in report.results], report.exit_code()) == (["failed"], 1)
    report = checked(project, hooked(10 + hooked_nights, step_time=0.02))
    assert (len(report.results), report.exit_code(True)) == (1, 0)


def test_a_crash_fails_after_the_only_hooked_run_is_excluded(project):
    checked(project, *logged(EPOCHS), hooked(9, step_time=0.02), night(10, status="oom"))
    exclude(project.options(), Attribution("a trial"), ["c9"])
    assert check(project.options()).exit_code() == 1


def test_what_only_hooks_give_is_not_missed_without_them(project):
    (project / "trainpace.toml").write_text(
        '[benchmark.a]\ncommand = "true"\n[benchmark.a.metric.throughput]\ntolerance = "3%"\n'
    )
    extras = {"bases": {"step_time": "log"}, "throughput": 50, "data_time": 0.1}
    report = checked(project, *logged(EPOCHS), hooked(9, step_time=2.0, **extras))
    assert verdicts(report)["data_time", "hook"] == verdicts(report)["throughput", "hook"] == "new"
    report = checked(project, *logged(EPOCHS[:3], 10))
    assert (verdicts(report), report.exit_code(True)) == ({("step_time", "log"): "unchanged"}, 0)
    assert result(check(project.options(), metric="data_time"), "data_time").verdict == "missing"
    assert checked(project, night(13, step_time=2.6)).exit_code() == 1


def test_a_metric_that_a_hooked_job_drops_is_missing(project):
    runs = [hooked(1, step_time=1, memory=9), *stepped([1, 1, 1], 2)]
    assert result(checked(project, *runs), "memory").verdict == "missing"


def test_the_arrival_of_lines_is_not_missed_under_hooks(project):
    runs = [night(n, step_time=value, wall_step_time=value) for n, value in enumerate(EPOCHS, 1)]
    runs += [hooked(number, "log", step_time=2.0) for number in (9, 10, 11)]
    assert verdicts(checked(project, *runs)) == {("step_time", "log"): "unchanged"}


def test_a_throughput_that_came_later_does_not_excuse_a_slowdown(project):
    later = [
        hooked(number, bases={"step_time": "log"}, step_time=value, throughput=64 / value)
        for number, value in enumerate(noisy([2.6], 8, seed=2), 13)
    ]
    assert result(checked(project, *logged(SLOWER_EPOCHS), *later)).fails()


def test_a_new_machine_is_not_judged_by_another_basis(project):
    runs = [*stepped(STEPS, 1), night(11, machine="other", step_time=2.0)]
    assert checked(project, *runs).exit_code(True) == 0


def test_a_scaling_curve_is_of_one_basis(project):
    runs = [night(1, f"a[devices={n}]", step_time=2.0) for n in (1, 2)]
    runs += [hooked(2, case="a[devices=1]", step_time=0.02), night(2, "a[devices=2]", step_time=2)]
    store_at(project / ".trainpace", runs)
    (curve,) = stored_scaling(project.options(), last=2).curves
    assert [point.step_time for point in curve.points] == [2.0, 2.0]
    assert any("left out" in warning for warning in curve.warnings)


@pytest.fixture
def mixed(project):
    """A store with every basis, and with the hook's loss beside a printed one."""
    last = hooked(3, bases={"loss": "log"}, step_time=0.02, loss=1.0)
    curve = Series("", "lower", np.arange(3), np.array([3.0, 2, 1]), basis="objective")
    last = replace(last, run=replace(last.run, metrics={**last.run.metrics, OBJECTIVE: curve}))
    runs = [night(1, step_time=2.0), hooked(2, "objective", loss=4.0), last]
    return store_at(project / ".trainpace", runs)


def series_of(store):
    return sorted((track.metric, track.basis, *track.values) for track in store.tracks())


MIXED = [
    ("loss", "log", 1.0),
    ("loss", "objective", 4.0),
    ("step_time", "hook", 0.02),
    ("step_time", "log", 2.0),
]


def test_records_without_a_value_are_kept_but_in_no_history(project, mixed):
    assert series_of(mixed) == MIXED
    assert sorted((p.metric, p.basis, p.value) for p in history(project.options())) == MIXED
    assert list(mixed.entries())[-1].run.metrics[OBJECTIVE].values.tolist() == [3, 2, 1]


@pytest.mark.parametrize("form", ["bundle", "csv", "json"])
def test_bases_survive_an_export(project, mixed, form):
    file, other = Path(f"history.{form}"), project.options(store=str(project / "other"))
    if form == "bundle":
        export_bundle(file, project.options())
    elif form == "csv":
        export_csv(file, project.options(), False, points_csv)
    else:
        project.cli("history", "--output", file)
    assert import_paths([project / file], other).added == len(MIXED)
    assert series_of(store_at(other.store)) == MIXED
    assert import_paths([project / file], project.options()).added == 0
    if form == "bundle":
        np.testing.assert_equal(contents(store_at(other.store)), contents(mixed))


def test_an_upgrade_parts_the_bases_that_an_older_release_mixed(project, mixed):
    with closing(sqlite3.connect(Location.of(str(project / ".trainpace")).file)) as old, old:
        old.execute("UPDATE blocks SET unit = 's' WHERE metric = 'step_time'")
    assert ("step_time", "log", 2.0, 0.02) in series_of(mixed)
    with mixed.database.writing() as connection:
        finish_upgrade(connection)
    assert series_of(mixed) == MIXED
