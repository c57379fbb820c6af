"""Causes as a user gets them, from real launches of a loop whose steps only sleep."""

import json
from dataclasses import replace

import pytest
from support.hooked import toy
from support.project import Project, result

from trainpace import compare_commands, compare_revisions, run_suite
from trainpace.execute import hooked_turns
from trainpace.history.bisect import bisect
from trainpace.history.check import check
from trainpace.publish.comment import COMMENT_BYTES, CommentContext, comparison_comment
from trainpace.report.documents import load_report
from trainpace.report.formats import render
from trainpace.stats import interleaving
from trainpace.store.database import Location
from trainpace.store.store import Store

SECRET = "ghp_" + "a1" * 18
SUITE = '[benchmark.train]\ncommand = "python train.py"\nsteps = 40'
SLOWER = f"time.sleep(0.03 * bool('</script><img src=x> @someone {SECRET}'))"


def script(more="pass", steps=10**5):
    return toy(f"""
        kept = []
        def model():
            time.sleep(0.004)
        def log():
            {more}
        for step in range({steps}):
            model()
            log()
            update()
    """)


@pytest.fixture(autouse=True, scope="module")
def _brief():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hooked_turns, "_OPENING_SECONDS", 0.1)
        patch.setattr(interleaving, "_SIDE_SECONDS", 0.5)
        yield


@pytest.fixture(scope="module")
def slowed(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("slowed"))
    project.commit({"train.py": script(), "trainpace.toml": SUITE})
    project.commit({"train.py": script(SLOWER)})
    return project, compare_revisions("HEAD~1", "HEAD", project.options(budget=120))


def between(project, base, head, **options):
    project.write({"a.py": base, "b.py": head})
    return compare_commands(["python a.py", "python b.py"], project.options(**options))


def test_a_regression_is_explained_by_default(slowed):
    speed = result(slowed[1])
    cause = speed.why[0]
    assert (speed.verdict, cause.kind, cause.name) == ("regression", "function", "log")
    assert (cause.changed, cause.base, cause.unit) == (True, 0, "s")
    assert "time.sleep(0.03" in script(SLOWER).splitlines()[int(cause.where.split(":")[1]) - 1]
    assert cause.low < cause.head < cause.high


def test_profiled_launches_are_not_stored_but_their_causes_are(slowed):
    project, report = slowed
    store = Store(Location.of(str(project / ".trainpace")))
    (stored,) = store.reports()
    assert sum(len(round.runs) for round in store.rounds(stored.uid)) == 2 * result(report).rounds
    assert (result(stored.report).why[0].name, stored.report.flames) == ("log", report.flames)
    assert SECRET not in repr(stored.report)


def test_they_travel_in_a_bundle(slowed, project):
    assert slowed[0].cli("export", project / "all.json.gz", "--all").returncode == 0
    assert project.cli("import", "all.json.gz").returncode == 0
    (stored,) = Store(Location.of(str(project / ".trainpace"))).reports()
    assert (result(stored.report).why[0].name, stored.report.flames) == ("log", slowed[1].flames)


@pytest.mark.parametrize("form", ["terminal", "markdown", "html", "json", "junit"])
def test_every_format_has_the_line_as_text_and_no_secret(slowed, form):
    text = "".join(render(slowed[1]).text(form))
    assert result(slowed[1]).why[0].where in text
    assert SECRET not in text
    assert form != "html" or "<img src=x>" not in text


def test_the_comment_folds_them(slowed):
    body = comparison_comment(render(slowed[1]).result, CommentContext(), COMMENT_BYTES)
    assert "your changed line in log" in body.partition("<summary>Why</summary>")[2]


def test_a_saved_report_keeps_them_and_gives_each_sides_profile(slowed, project):
    (project / "r.json").write_text("".join(render(slowed[1]).text("json")))
    saved = load_report(project / "r.json")
    assert replace(result(saved).why[0], code="") == replace(result(slowed[1]).why[0], code="")
    assert project.cli("report", "r.json", "--profiles", "out").returncode == 0
    for side, slow in (("base", False), ("head", True)):
        file = json.loads((project / f"out/train.{side}.speedscope.json").read_text())
        (profile,), frames = file["profiles"], file["shared"]["frames"]
        leaves = [frames[stack[-1]]["name"] for stack in profile["samples"]]
        assert (dict(zip(leaves, profile["weights"], strict=True)).get("log", 0) > 0.02) == slow


def test_bisect_explains_its_commit(slowed):
    project = slowed[0]
    options = project.options(budget=None, store=str(project / ".git/other"))
    found = bisect("HEAD~1", "HEAD", options)
    assert [bool(trial.result.why) for trial in found.trials] == [False, True]
    assert "your changed line in log" in "".join(render(found).text("terminal"))


def test_explain_on_identical_code_says_that_nothing_stands_out(project):
    report = between(project, script(), script(), explain=True, steps=40, budget=1)
    assert (result(report).why, result(report).why_note) == ((), "no cause stands out")
    assert report.flames


def test_a_leak_is_found_before_the_peak_shows_it_and_its_line_is_named(project):
    passing = "len(b'x' * (150 << 20))\n"
    sides = (passing + script(more, 200) for more in ("pass", "kept.append(b'x' * (2**18 + step))"))
    report = between(project, *sides, steps=200, tolerance=0.5, budget=120)
    growth = result(report, "memory_growth")
    assert (growth.verdict, growth.fails(), growth.base) == ("regression", True, 0)
    assert growth.head == pytest.approx(0.25, rel=0.2)
    assert result(report, "host_memory").verdict != "regression"
    assert (growth.why[0].kind, growth.why[0].code) == (
        "memory",
        "kept.append(b'x' * (2**18 + step))",
    )


COUNTING = """
from trainpace.hooks import frames, profiler
class Counts(profiler.Instrument):
    def stop(self):
        return {{"host_syncs": {{(line, "Tensor.item"): {syncs}}}}}
line = frames.caller(sys._getframe(), "toy")  # {syncs}
if loop.profiler:
    loop.profiler.makers["counts"] = Counts
for step in range(20):
    time.sleep(0.002)
    update()
"""


def test_a_count_is_tracked_by_run_and_check_confirms_it_and_finds_its_commit(project):
    suite = "[benchmark.train]\ncommand = 'python train.py'\nsteps = 20\n[benchmark.train.metric]\n"
    suite += "".join(f"{name}.gate = false\n" for name in ("step_time", "loss", "host_memory"))
    files = {"trainpace.toml": f"{suite}memory_growth.gate = false\nhost_syncs.gate = true"}
    commits = [project.commit(files | {"train.py": toy(COUNTING.format(syncs=0))}) for _ in "abcd"]
    for commit in commits:
        project.git("reset", "--hard", commit)
        (run,) = run_suite(project.options()).runs
    assert run.value("host_syncs") == 0
    bad = project.commit({"train.py": toy(COUNTING.format(syncs=6))})
    run_suite(project.options())
    syncs = result(check(project.options(budget=None), bisect=True), "host_syncs")
    assert (syncs.verdict, syncs.fails(), syncs.base, syncs.head) == ("regression", True, 0, 6)
    assert (syncs.history.confirmed, syncs.history.culprit) == (True, bad)
    assert (syncs.why[0].name, syncs.why[0].changed) == ("Tensor.item", True)
