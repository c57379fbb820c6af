"""A change that edits its own suite is judged by the base's."""

import pytest
from support.project import prints_time, result

from trainpace import TrainpaceError, compare_revisions

HEADER = '[benchmark.a]\ncommand = "python train.py"\n'
TIME = "[benchmark.a.metric.step_time]\n"
SUITE = HEADER + "samples_per_step = 32\n"
# Only the steps after the 20th take SECONDS, so that a summary or a stop can miss them.
SCRIPT = """
import os, sys
from speed import SECONDS
if "--quick" in sys.argv or "QUICK" in os.environ:
    SECONDS = 0.1
for step in range(1, 61):
    print("step", step, "step_time", SECONDS if step > 20 else 0.1, "forward", 0.05)
"""
SLOWER = {"speed.py": "SECONDS = 0.175"}
EDITS = {
    "summary": SUITE + TIME + 'summary = "min"',
    "pattern": SUITE + TIME + "pattern = 'forward (\\S+)'",
    "unit": SUITE + TIME + 'unit = "ms"',
    "steps": SUITE + "steps = 20",
    "duration": SUITE + 'duration = "1 ms"',
    "samples_per_step": HEADER + "samples_per_step = 56",
    "name": SUITE.replace("benchmark.a", "benchmark.b"),
    "command": SUITE.replace("train.py", "train.py --quick"),
    "env": 'env = { QUICK = "1" }\n' + SUITE,
    "matrix": SUITE.replace("train.py", "train.py {flag}") + 'matrix = { flag = ["--quick"] }',
    "gate": SUITE + TIME + "gate = false",
    "setup": "setup = 'echo SECONDS = 0.1 > speed.py'\n" + SUITE,
    "link": 'link = ["speed.py"]\n' + SUITE,
}


@pytest.fixture
def repo(project):
    project.commit({"trainpace.toml": SUITE, "train.py": SCRIPT, "speed.py": "SECONDS = 0.1"})
    return project


def compare(project, **options):
    return compare_revisions(
        "HEAD", options=project.options(budget=None, schedule="launches", **options)
    )


def failures(report):
    return {(one.case, one.metric, one.verdict) for one in report.results if one.fails()}


@pytest.mark.parametrize("key", EDITS)
def test_no_edit_hides_a_slowdown(repo, key):
    repo.write({**SLOWER, "trainpace.toml": EDITS[key]})
    report = compare(repo)
    speed = result(report, case="a")
    assert (speed.verdict, speed.base, report.exit_code()) == ("regression", 0.1, 1)
    assert speed.change > 0.45
    assert "the base's suite judges both sides" in report.notes[0]


@pytest.mark.parametrize(("path", "up"), [("bench.toml", ""), ("bench/trainpace.toml", "../")])
def test_nor_does_moving_the_suite(repo, path, up):
    (repo / "trainpace.toml").unlink()
    repo.write({**SLOWER, path: EDITS["steps"].replace("train.py", f"{up}train.py")})
    report = compare(repo, suite=repo / path)
    assert failures(report) == {("a", "step_time", "regression")}
    assert "moved from trainpace.toml" in report.notes[0]


def test_nor_does_a_suite_in_a_nearer_folder(repo):
    suite = SUITE.replace("train.py", "../train.py --quick")
    repo.write({**SLOWER, "bench/trainpace.toml": suite})
    assert failures(compare(repo, folder=repo / "bench")) == {("a", "step_time", "regression")}


def test_nor_does_an_edit_behind_a_symbolic_link(repo):
    repo.git("mv", "trainpace.toml", "real.toml")
    (repo / "trainpace.toml").symlink_to("real.toml")
    repo.commit({})
    repo.write({**SLOWER, "real.toml": EDITS["gate"]})
    assert failures(compare(repo)) == {("a", "step_time", "regression")}


def test_nor_does_deleting_the_suite(repo):
    (repo / "trainpace.toml").unlink()
    repo.write(SLOWER)
    assert failures(compare(repo)) == {("a", "step_time", "regression")}


def test_a_slowdown_that_only_the_edited_command_turns_on_is_a_regression(repo):
    script = SCRIPT.replace("for step", 'SECONDS *= 1 + ("--new" in sys.argv)\nfor step')
    repo.write({"train.py": script, "trainpace.toml": SUITE.replace("train.py", "train.py --new")})
    assert failures(compare(repo)) == {("a (as edited)", "step_time", "regression")}


def test_a_log_in_other_units_is_read_in_each_sides_own(project):
    project.commit({"trainpace.toml": HEADER + TIME + 'unit = "ms"', "train.py": prints_time(100)})
    project.write({"trainpace.toml": HEADER + TIME + 'unit = "s"', "train.py": prints_time(0.15)})
    edited = result(compare(project), case="a (as edited)")
    assert (edited.fails(), edited.change) == (True, pytest.approx(0.5))


def test_an_edit_that_asks_for_less_work_is_no_improvement(project):
    script = prints_time("sys.argv[1]", "import sys")
    project.commit({"trainpace.toml": HEADER.replace(".py", ".py 0.2"), "train.py": script})
    project.write({"trainpace.toml": HEADER.replace(".py", ".py 0.1")})
    report = compare(project)
    assert (report.verdict, result(report, case="a (as edited)").change) == ("unchanged", -0.5)


def test_harmless_edits_pass(repo):
    added = SUITE.replace("benchmark.a", "benchmark.b")
    repo.write(
        {"trainpace.toml": SUITE.replace("train.py", "train.py -v") + "steps = 50\n" + added}
    )
    report = compare(repo)
    speeds = {one.case: one.verdict for one in report.results if one.metric == "step_time"}
    assert speeds == {"a": "unchanged", "b": "new"}
    assert "says the same: a (as edited)" in " ".join(report.notes)
    assert report.exit_code() == 0


def test_a_larger_batch_can_be_accepted(repo):
    repo.write({**SLOWER, "trainpace.toml": EDITS["samples_per_step"]})
    report = compare(repo, accept=["a"])
    assert (report.exit_code(), result(report, case="a").accepted) == (0, True)
    assert result(report, "throughput", "a (as edited)").speed


TOOK = "for step in range(1, 11): print('step', step, '{}', 0.1, 'top1', 0.5)"
READS_TOOK = HEADER + TIME + "pattern = 'foo (\\S+)'"
GATES_TOP1 = HEADER + "[benchmark.a.metric.top1]\n"


@pytest.mark.parametrize(
    ("suite", "change", "why"),
    [
        (
            HEADER,
            {
                "train.py": "raise SystemExit('moved to fit.py')",
                "fit.py": prints_time(),
                "trainpace.toml": HEADER.replace("train.py", "fit.py"),
            },
            "the base ran",
        ),
        (
            READS_TOOK,
            {"train.py": TOOK.format("bar"), "trainpace.toml": READS_TOOK.replace("foo", "bar")},
            "does not print step_time",
        ),
        (
            GATES_TOP1,
            {"train.py": prints_time(), "trainpace.toml": HEADER},
            "does not print top1",
        ),
        (HEADER + 'venv = "gone"', {"trainpace.toml": HEADER}, "not a built environment"),
        (HEADER.replace("python", "pyhton"), {"trainpace.toml": HEADER}, "pyhton"),
    ],
    ids=["script", "log format", "metric", "environment", "typo"],
)
def test_an_edit_that_the_base_cannot_judge_fails_until_accepted(project, suite, change, why):
    script = TOOK.format("foo" if suite == READS_TOOK else "step_time")
    project.commit({"trainpace.toml": suite, "train.py": script})
    project.write(change)
    report = compare(project)
    assert failures(report) == {("a", "suite", "regression")}
    assert why in result(report, "suite").cause
    assert compare(project, accept=["a"]).exit_code() == 0


def test_a_crash_is_not_accepted_along_with_an_edit(repo):
    repo.write({"train.py": "1 / 0", "trainpace.toml": EDITS["steps"]})
    assert failures(compare(repo, accept=[""])) == {("a (as edited)", "step_time", "failed")}
    repo.write({"trainpace.toml": EDITS["gate"]})
    assert failures(compare(repo, accept=[""])) == {("a", "step_time", "failed")}


def test_a_full_disk_is_not_blamed_on_the_edit(repo):
    full = "raise OSError(28, 'No space left on device')"
    repo.write({"train.py": full, "fit.py": SCRIPT})
    repo.write({"trainpace.toml": SUITE.replace("train.py", "fit.py")})
    with pytest.raises(TrainpaceError, match="ran out of disk"):
        compare(repo)


def test_a_fix_for_a_benchmark_that_fails_on_main_is_compared_and_passes(repo):
    repo.commit({"trainpace.toml": SUITE.replace("train.py", "trian.py")})
    repo.write({"trainpace.toml": SUITE})
    report = compare(repo)
    assert (report.exit_code(), result(report).verdict) == (0, "unchanged")
    assert "so the head's version of it ran on both sides" in " ".join(report.notes)
    repo.write(SLOWER)
    assert compare(repo).exit_code() == 1


def test_the_report_says_when_the_heads_suite_judges(repo):
    repo.commit({"trainpace.toml": "[benchmark"})
    repo.write({"trainpace.toml": SUITE})
    assert "not valid, so the head's judges both sides" in compare(repo).notes[0]
