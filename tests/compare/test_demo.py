import subprocess

from support.scripted import ScriptedExecutor

from trainpace import Options
from trainpace.measure import demo
from trainpace.model.options import Progress


def test_the_demo_catches_its_slowdown_and_clears_the_other_change(tmp_path):
    def script(job, now):
        is_slow = "w.grad" in (job.site.folder / "train.py").read_text()
        return {"step_time": 1.5 if is_slow else 1}

    repository = demo.DemoRepository(tmp_path, True, Options(pool=ScriptedExecutor(script)))
    slower, harmless = (repository.compare(change, Progress()) for change in repository.changes)
    assert (slower.verdict, harmless.verdict) == ("regression", "unchanged")
    # The harmless change gets the time that the slowdown left.
    assert harmless.command.endswith(f"harmless~1 harmless --budget {160 - slower.seconds:g}s")
    base, head = repository.last_round(slower)
    assert (base.value("step_time"), head.value("step_time"), base.seed) == (1, 1.5, head.seed)
    repository.report_file().write_text("")
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path)


def test_each_commit_of_the_demo_changes_the_script(tmp_path):
    repository = demo.DemoRepository(tmp_path)
    slower, harmless = map(repository.diff, repository.changes)
    assert "+        logits = " in harmless
    assert "w.grad" in slower
