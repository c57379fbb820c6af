"""bisect where a commit on the way edits the suite."""

import pytest
from support.project import prints_time

from trainpace.history.bisect import bisect

SUITE = '[benchmark.a]\ncommand = "python -S train.py"\n'
TIME = "[benchmark.a.metric.step_time]\n"


@pytest.mark.parametrize(
    "edited",
    [
        SUITE + "samples_per_step = 48",
        SUITE + "samples_per_step = 32\n" + TIME + 'tolerance = "90%"',
        (SUITE + TIME + 'summary = "min"').replace("benchmark.a", "benchmark.b"),
    ],
    ids=["samples_per_step", "tolerance", "name and summary"],
)
def test_a_commit_cannot_hide_its_slowdown_in_the_suite(project, edited):
    suite = SUITE + "samples_per_step = 32"
    good = project.commit({"trainpace.toml": suite, "train.py": prints_time(0.1)})
    slower = prints_time("0.15 if step > 1 else 0.1")
    culprit = project.commit({"trainpace.toml": edited, "train.py": slower})
    assert bisect(good, "main", project.options(budget=None, schedule="launches")).commit == culprit


def test_a_renamed_script_is_no_crash(project):
    good = project.commit({"trainpace.toml": SUITE, "train.py": prints_time()})
    project.git("mv", "train.py", "fit.py")
    project.commit({"trainpace.toml": SUITE.replace("train.py", "fit.py")})
    found = bisect(good, "main", project.options(budget=None, schedule="launches"))
    assert (found.commit, [trial.outcome for trial in found.trials]) == (None, ["skipped"])
