import csv
import json
import subprocess
import sys
import tomllib
from dataclasses import fields

import pytest
from support.project import prints_time

import trainpace
from trainpace.cli import flags

TAKES_SECONDS = prints_time("sys.argv[1]", "import sys")
RESULT_KEYS = (
    "case metric unit better base head change low high verdict gate tolerance limits rounds "
    "schedule cause warnings"
)
SUITE = """
    [benchmark.a]
    command = "python train.py {seconds}"
    matrix = { seconds = [0.2, 0.1], batch = [4, 8] }
    samples_per_step = "{batch}"
"""


@pytest.fixture
def suite(project):
    project.commit({"train.py": TAKES_SECONDS, "trainpace.toml": SUITE})
    return project


def test_compare_commands_and_report_it_again(project):
    project.write({"train.py": TAKES_SECONDS})
    sides = ["--command", "python train.py 0.1", "--command", "python train.py 0.11"]
    done = project.cli("compare", *sides, "--output", "r.json")
    assert (done.returncode, done.stdout.split(":")[0]) == (1, "✗ regression")
    saved = json.loads((project / "r.json").read_text())
    assert {"schema", "kind", "verdict", "sides", "machine", "command"} <= saved.keys()
    assert set(RESULT_KEYS.split()) <= saved["results"][0].keys()
    assert project.json("report", "r.json") == saved
    assert project.cli("report", "r.json").stdout == done.stdout
    assert project.cli("compare", *sides, "--tolerance", "15%").returncode == 0


def test_compare_by(suite):
    suite.write({"trainpace.toml": SUITE + "min_speedup = { value = 3.0, when = { batch = 8 } }"})
    report = suite.json("compare", "--by", "seconds", exit_code=1)
    speeds = {
        one["case"]: (one["verdict"], one["speedup"]) for one in report["results"] if one["speed"]
    }
    assert speeds == {
        "a[batch=8,seconds=0.1]": ("regression", 2),
        "a[batch=4,seconds=0.1]": ("improvement", 2),
    }
    assert [side["name"] for side in report["sides"]] == ["seconds=0.2", "seconds=0.1"]
    assert suite.json("compare", "--by", "seconds", "-k", "batch=4,")["verdict"] == "unchanged"


def test_all_cases_are_reported_when_most_print_nothing(project):
    script = prints_time(before="import sys; int(sys.argv[1]) < 8 and sys.exit()")
    matrix = (
        f'[benchmark.a]\ncommand = "python -S train.py {{n}}"\nmatrix = {{ n = {[*range(13)]} }}'
    )
    project.commit({"train.py": script, "trainpace.toml": matrix})
    verdicts = [
        one.verdict
        for one in trainpace.compare_revisions(options=project.options()).results
        if one.metric == "step_time"
    ]
    assert verdicts == ["failed"] * 8 + ["unchanged"] * 5


def test_a_resume_from_another_launchs_checkpoint_is_named(project):
    script = """
        import os
        done = int(open('checkpoint').read()) if os.path.exists('checkpoint') else 0
        for step in range(done + 1, min(done + 11, 41)):
            print('step', step, 'step_time 0.1')
            open('checkpoint', 'w').write(str(step))
    """
    project.write({"train.py": script})
    (found,) = trainpace.compare_commands(["python train.py"] * 2, project.options()).results
    assert "resumed from a checkpoint" in found.warnings[0]
    assert "resumed from an earlier launch's checkpoint" in found.cause


def test_run_stores_the_main_line_only(suite):
    commit = suite.git("rev-parse", "HEAD")
    (run,) = suite.json("run", "-k", "[batch=8,seconds=0.1]", "--machine", "ci")["runs"]
    assert (run["status"], run["metrics"]["throughput"]["value"]) == ("ok", 80)
    suite.write({"notes": "uncommitted"})
    assert "apart from the main line" in suite.cli("run", "-k", "=4,seconds=0.1").stdout
    suite.git("checkout", "-b", "feature")
    suite.commit({})
    assert "pull request" in trainpace.run_suite(suite.options(keywords=["=4"])).notes[0]
    (point,) = suite.json("history", "--metric", "step_time")["points"]
    assert (point["commit"], point["value"], point["unit"], point["machine"]) == (
        commit,
        0.1,
        "s",
        "ci",
    )
    header = next(csv.reader(suite.cli("history", "--format", "csv").stdout.splitlines()))
    assert header[:6] == ["time", "commit", "case", "metric", "value", "unit"]


def test_run_fails_on_a_broken_limit_or_a_crash(suite):
    suite.write({"trainpace.toml": SUITE + '[benchmark.a.metric.step_time]\nlimit = "150 ms"'})
    assert trainpace.run_suite(suite.options(keywords=["0.1"])).exit_code() == 0
    assert len(suite.json("run", "-k", "0.2", exit_code=1)["broken_limits"]) == 2
    suite.write({"train.py": "raise SystemExit(1)"})
    assert trainpace.run_suite(suite.options(keywords=["0.1"])).exit_code() == 1


def test_list(suite):
    cases = suite.json("list", "-k", "batch=4")["cases"]
    assert [case["case"] for case in cases] == ["a[batch=4,seconds=0.2]", "a[batch=4,seconds=0.1]"]
    rules = {
        one["metric"]: (one["better"], one["tolerance"], one["gate"]) for one in cases[0]["metrics"]
    }
    assert rules["loss"] == ("lower", 0.001, True)
    assert rules["host_memory"] == ("lower", 0.1, True)


def test_read_from_standard_input(project):
    done = project.cli("read", "-", "--format", "json", input="step 1 loss 2\nstep 2 loss nan\n")
    (run,) = json.loads(done.stdout)["runs"]
    assert (done.returncode, run["status"], run["metrics"]["loss"]["values"]) == (
        0,
        "diverged",
        [2, None],
    )


def test_init_writes_a_suite_that_runs(project):
    project.write({"my train.py": prints_time() + "print('kpis\\ttrain_acc\\t0.9')"})
    assert project.cli("init", "--", "python", "my train.py", '--tag="x"').returncode == 0
    written = tomllib.loads((project / "trainpace.toml").read_text())["benchmark"]["train"]
    assert written["metric"] == {"train_acc": {"better": "higher", "gate": False}}
    assert project.json("run")["runs"][0]["metrics"]["train_acc"]["value"] == 0.9
    assert "exists" in project.cli("init", "--", "true").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare --command true", "at least twice"),
        ("compare --command true --command no-such-program", "no-such-program"),
        ("compare --log a --log b", "cannot read a: No such file"),
        ("compare HEAD --by batch", "one of"),
        ("compare --by bacth", "Did you mean 'batch'"),
        ("compare --budget soon", "like 90s"),
        ("compare --rule-out 10", "write '10%'"),
        ("compare --rule-out 0%", "more than zero"),
        ("compare --rule-out=-5%", "like 10%"),
        ("compare --by batch --rule-out 10%", "no use with --by"),
        ("compare --output nowhere/r.json", "no folder nowhere"),
        ("compare --base-env nowhere", "not a built environment"),
        ("run -k vgg", "no case's name contains vgg"),
        ("run --suite nowhere.toml", "trainpace init"),
        ("init --force -- false", "no suite was written"),
        ("list --format junit", "no junit format"),
    ],
)
def test_what_cannot_be_done_is_exit_code_2(suite, arguments, message):
    done = suite.cli(*arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_help_loads_nothing_heavy():
    code = "import sys, trainpace.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "scipy", "sqlalchemy", "pydantic", "rich"} & set(loaded)


def test_the_public_names_load():
    assert all(callable(getattr(trainpace, name)) for name in trainpace.__all__)


def test_a_cluster_that_is_asked_for_from_python_is_refused_and_not_replaced(project):
    with pytest.raises(trainpace.TrainpaceError, match="--cluster"):
        trainpace.compare_commands(["true", "true"], project.options(cluster=project / "a.yaml"))


def test_each_flag_that_sets_an_option_has_a_field_to_go_to():
    shared = [flag for flag in vars(flags).values() if isinstance(flag, flags.Flag)]
    names = {flag.name for flag in shared if flag.sets_option}
    assert (
        {"suite", "budget", "seed"} <= names <= {field.name for field in fields(trainpace.Options)}
    )
