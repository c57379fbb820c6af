"""Cases side by side on a cluster, in scripted time."""

import itertools
import random
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support.cluster import CASES, simulate_compare, simulate_run
from support.project import result
from support.scripted import run_of
from support.scripted_pool import ScriptedPool
from support.simulation import compare_on

from trainpace import Options, compare_revisions, run_suite
from trainpace.execute.job import NodeLost
from trainpace.history.stored import history
from trainpace.measure.calibrate import calibrate
from trainpace.model.case import Case
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import Machine


def steady(job, now):
    return {"step_time": 1}


def compare(pool, sizes, **options):
    cases = [Case(name, "", {"nodes": str(nodes)}) for name, nodes in sizes.items()]
    options = Options(**{"folder": Path(), "seed": 1, "schedule": "launches", **options})
    return compare_on(pool, cases, options)


def suite(project, **sizes):
    tables = (
        f'[benchmark.{name}]\ncommand = "train"\nmatrix = {{ nodes = [{nodes}] }}\n'
        for name, nodes in sizes.items()
    )
    project.write({"trainpace.toml": "".join(tables)})


def losing(benchmark, launches, script=steady):
    """Those launches of the benchmark, counted from 0, lose a node."""
    numbers = itertools.count()

    def lossy(job, now):
        if job.case.benchmark == benchmark and next(numbers) in launches:
            raise NodeLost("node 7 is gone")
        return script(job, now)

    return lossy


def test_500_cases_keep_64_nodes_busy(tmp_path):
    found, pool = simulate_run(tmp_path, "nightly", "anyone", seed=0)
    assert pool.busy() >= 0.85
    assert Counter(run.status for run in found.runs) == {"ok": CASES}
    assert len({point.case for point in history(Options(folder=tmp_path))}) == CASES
    by_node = defaultdict(list)
    for one in pool.launched:
        for node in one.nodes:
            by_node[node].append((one.start, one.end))
    pairs = (pair for spans in by_node.values() for pair in itertools.pairwise(sorted(spans)))
    assert all(first[1] <= second[0] for first, second in pairs)


def test_a_comparison_of_500_cases_does_too_with_both_sides_on_the_same_nodes():
    results, pool = simulate_compare("nightly", "backfill", seed=0)
    assert pool.busy() >= 0.85
    assert len(results) == CASES
    assert {one.verdict for one in results} <= {"unchanged", "inconclusive"}
    rounds = defaultdict(list)
    for one in pool.launched:
        rounds[one.job.case.name, one.job.seed].append(one.nodes)
    assert all(base == head for base, head in rounds.values())


def noisy(spread=0.2, seed=0):
    chance = random.Random(seed)
    return lambda job, now: {"step_time": 1 + chance.uniform(-spread, spread)}


def test_the_budget_holds_across_cases_that_run_at_once():
    pool = ScriptedPool(noisy(), 8)
    report = compare(pool, {"wide": 8, **{f"c{number}": 1 for number in range(20)}}, budget=200)
    assert 190 <= len(pool.launched) <= 200
    assert pool.now < 60
    assert min(one.rounds for one in report.results) >= 3


def test_small_cases_that_want_more_rounds_do_not_starve_a_large_one():
    def script(job, now, chance=random.Random(0)):  # noqa: B008
        return run_of(job.case.name, {"step_time": chance.uniform(1, 2)}, chance.uniform(0.5, 1.5))

    pool = ScriptedPool(script, 4, "anyone")
    report = compare(pool, {"wide": 4, **{f"c{number}": 1 for number in range(8)}}, budget=900)
    rounds = {one.case: one.rounds for one in report.results}
    # One that happens to look worse is meant to get more than the rest.
    assert rounds["wide[nodes=4]"] >= sorted(rounds.values())[len(rounds) // 2] * 0.9


def test_identical_code_is_rarely_blamed_side_by_side():
    sizes = {f"c{number}": 1 + number % 2 for number in range(4)}
    verdicts = [
        compare(ScriptedPool(noisy(0.05, seed), 4), sizes, budget=48, seed=seed).verdict
        for seed in range(100)
    ]
    assert verdicts.count("regression") <= 1


@pytest.mark.parametrize("nodes", [1, 4])
def test_a_round_that_loses_a_node_is_played_again_whole(nodes):
    def script(job, now):
        return {"step_time": 9 if now < 1 else 1}  # on the node that is about to go

    pool = ScriptedPool(losing("a", {1}, script), nodes)
    found = result(compare(pool, {"a": 1}))
    assert (found.verdict, found.rounds, found.base, found.head) == ("unchanged", 3, 1, 1)


@pytest.mark.parametrize("nodes", [1, 4])
def test_nodes_that_keep_going_fail_only_that_case_and_not_its_code(nodes):
    report = compare(ScriptedPool(losing("a", range(99)), nodes), {"a": 1, "b": 1})
    lost = result(report, case="a[nodes=1]")
    assert (lost.verdict, lost.base, lost.head) == ("failed", None, None)
    assert "no fault of the code" in lost.cause
    assert "3 times in a row: node 7 is gone" in lost.cause
    assert result(report, case="b[nodes=1]").verdict == "unchanged"


def test_losses_with_rounds_between_them_do_not_add_up():
    report = compare(ScriptedPool(losing("a", {0, 1, 4, 5, 8, 9}), 2), {"a": 1})
    assert (result(report).verdict, result(report).rounds) == ("unchanged", 3)


def test_a_slowdown_that_could_still_be_luck_is_not_a_regression_when_the_nodes_go():
    def slower(job, now):
        return {"step_time": 2 if job.side == "head" else 1}

    report = compare(ScriptedPool(losing("a", range(6, 99), slower), 2), {"a": 1})
    assert [one.verdict for one in report.results] == ["failed"]


def test_finished_rounds_outlive_the_nodes():
    found = result(compare(ScriptedPool(losing("a", range(12, 99), noisy()), 2), {"a": 1}))
    assert (found.verdict, found.rounds) == ("inconclusive", 6)
    assert "no more rounds, since the cluster lost its nodes" in found.warnings[0]


def test_what_the_cluster_could_not_run_is_reported_and_never_stored(project):
    suite(project, lost=1, flaky=1, huge=9, fine=2)
    pool = ScriptedPool(losing("lost", range(99), losing("flaky", {0})), 4)
    found = run_suite(project.options(pool=pool))
    runs = {run.source.partition("[")[0]: run for run in found.runs}
    assert [run.status for run in runs.values()] == ["failed", "ok", "failed", "ok"]
    assert "no fault of the code" in runs["lost"].cause
    assert "no place for it: it needs 9 nodes" in runs["huge"].cause
    assert found.exit_code() == 1
    stored = history(project.options(), everything=True)
    assert {(point.case, point.status) for point in stored} == {
        ("flaky[nodes=1]", "ok"),
        ("fine[nodes=2]", "ok"),
    }


def test_a_run_is_stored_with_the_machine_of_its_lease(project):
    suite(project, a=1, b=1)
    machines = {0: Machine("Old", 8), 1: Machine("New", 8)}
    pool = ScriptedPool(steady, 2, machines=machines)
    found = run_suite(project.options(pool=pool))
    assert {point.machine for point in history(project.options())} == {"8× Old", "8× New"}
    assert "the nodes differ in hardware (Old; New)" in found.notes[0]


def test_run_keeps_to_its_budget_but_launches_every_case(project):
    suite(project, **{f"c{number}": 1 for number in range(6)})
    pool = ScriptedPool(steady, 4)
    found = run_suite(project.options(pool=pool, budget=10), rounds=50)
    assert len(found.runs) == 10
    assert len({run.source for run in found.runs}) == 6


def test_an_error_in_one_case_ends_the_command_and_keeps_what_finished(project):
    def script(job, now):
        if job.case.benchmark == "late":
            raise TrainpaceError("no disk")
        return run_of(job.case.name, {"step_time": 1}, 1 if job.case.benchmark == "quick" else 99)

    suite(project, quick=1, slow=1, late=1)
    pool = ScriptedPool(script, 2)
    with pytest.raises(TrainpaceError, match="no disk"):
        run_suite(project.options(pool=pool))
    assert {point.case for point in history(project.options())} == {"quick[nodes=1]"}


def test_cases_side_by_side_never_share_a_work_tree(project):
    def script(job, now):
        left = job.site.folder / "checkpoint"
        assert not left.exists()
        left.touch()
        assert (job.site.folder / "version").read_text() == job.side
        assert job.site.root == job.site.folder
        return steady(job, now)

    suite(project, a=1, b=1, c=1, d=1)
    for version in ("old", "new"):
        project.commit({"version": version})
        project.git("tag", version)
    pool = ScriptedPool(losing("z", (), script), 2)
    assert compare_revisions("old", "new", project.options(pool=pool)).verdict == "unchanged"
    for one, other in itertools.combinations(pool.launched, 2):
        assert one.start != other.start or one.job.site.folder != other.job.site.folder
    assert len({one.job.site.folder for one in pool.launched}) == 4


def test_calibrate_starts_afresh_on_new_nodes(project):
    suite(project, a=1)
    pool = ScriptedPool(losing("a", {5}, noisy()), 1)
    found = calibrate(options=project.options(pool=pool, budget=20))
    assert (found.noise[0].rounds, found.machine.name) == (10, "scripted")
    pool = ScriptedPool(losing("a", range(99)), 1)
    with pytest.raises(TrainpaceError, match="gone"):
        calibrate(options=project.options(pool=pool))
