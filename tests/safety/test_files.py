"""trainpace loses neither the user's files nor what it has measured."""

import json
import subprocess
import sys

import pytest
from support.dashboards import entry, store_of
from support.project import eventually, prints_time

import trainpace
from trainpace.model.files import NotKept

SUITE = '[benchmark.net]\ncommand = "python -S train.py {output}"\n'


def test_only_its_own_logs_are_deleted_to_make_room(project):
    theirs = ["2024-03-01-train.log", "20240301-120000-train-0a1b2c.log"]
    files = {"trainpace.toml": SUITE, "train.py": prints_time(), "runs/.gitignore": "mine\n"}
    project.write(files | {f"runs/logs/{name}": "" for name in theirs})
    logs, options = project / "runs/logs", project.options(store=str(project / "runs"))
    trainpace.run_suite(options)
    # A launch that was stopped short has a log, but no stored run.
    assert project.cli("init", "--force", "--store", "runs", "--", "false").returncode == 2
    for log in logs.glob("*.log"):
        with log.open("ab") as file:
            file.truncate(2 << 30)  # sparse
    assert len(list(logs.glob("*.log"))) == 4
    (run,) = trainpace.run_suite(options).runs
    assert {log.name for log in logs.glob("*.log")} - {run.log.rpartition("/")[2]} == {*theirs}
    assert (project / "runs/.gitignore").read_text() == "mine\n"


def test_the_oldest_logs_of_an_older_store_go_first(project):
    names = [f"2026010{day}-000000-a-0a1b2c.log" for day in (1, 2)] + ["2024-03-01-train.log"]
    store = store_of(project)
    store.add(entry("a", 0, 1.0, log=name) for name in names)
    project.write({f".trainpace/logs/{name}": "x" * 10 for name in names})
    store.trim_logs(15)
    assert {log.name for log in store.location.logs.iterdir()} == {*names[1:]}


def test_an_unknown_ending_is_refused_before_measuring(project):
    project.write({"trainpace.toml": SUITE, "train.py": prints_time()})
    done = project.cli("run", "--output", "r.jsno")
    assert (done.returncode, "Did you mean '.json'?" in done.stderr) == (2, True)
    assert not (project / ".trainpace").exists()
    assert project.cli("list", "--output", "r.jsno", "--format", "json").returncode == 0
    assert json.loads((project / "r.jsno").read_text())["cases"]


BREAKS = {
    "output": ("shutil.rmtree(top / 'out', True)", "cannot write out/r.json"),
    "store": ("(top / '.trainpace/trainpace.db').write_text('x' * 999)", "not stored"),
    "logs": (
        "shutil.rmtree(top / '.trainpace/logs', True); (top / '.trainpace/logs').touch()",
        "cannot keep a log",
    ),
}


def breaking(project, *parts, seconds="0.1"):
    start = f"import pathlib, shutil\ntop = pathlib.Path({str(project.folder)!r})\n"
    return prints_time(seconds, before=start + "\n".join(BREAKS[part][0] for part in parts))


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (["run", "--rounds", "2"], "step_time"),
        (["compare", "HEAD~1", "HEAD", "--schedule", "launches"], "regression"),
        (["bisect", "HEAD~1", "HEAD", "--schedule", "launches"], "✗"),
    ],
    ids=["run", "compare", "bisect"],
)
def test_the_result_is_shown_though_nothing_can_be_written(project, command, shown):
    project.commit({"trainpace.toml": SUITE, "train.py": breaking(project, *BREAKS, seconds=0.05)})
    project.commit({"train.py": breaking(project, *BREAKS)})
    (project / "out").mkdir()
    done = project.cli(*command, "--output", "out/r.json")
    assert (done.returncode, shown in done.stdout) == (2, True), done.stderr + done.stdout
    for _, error in BREAKS.values():
        assert done.stderr.count(error) == 1, done.stderr


def test_a_store_that_fails_is_exit_code_2_and_a_warning_in_python(project):
    project.write({"trainpace.toml": SUITE, "train.py": breaking(project, "store")})
    assert project.json("run", exit_code=2)["runs"][0]["status"] == "ok"
    (project / ".trainpace/trainpace.db").unlink()
    with pytest.warns(NotKept, match="1 run was not stored"):
        assert trainpace.run_suite(project.options()).runs[0].value("step_time") == 0.1


def test_what_a_killed_command_left_is_cleared_but_not_a_running_ones(project):
    script = """
        import os, pathlib, sys, time
        folders = [sys.argv[1], os.environ["TRITON_CACHE_DIR"]]
        for folder in folders:
            pathlib.Path(folder, "deep").mkdir(parents=True)
        pathlib.Path("draft" + sys.argv[2]).write_text("\\n".join(folders))
        os.rename("draft" + sys.argv[2], sys.argv[2])
        time.sleep(600)
    """
    project.write({"wait.py": script, "trainpace.toml": SUITE, "train.py": prints_time()})
    commands = {
        name: project.start("compare", *["--command", f"python -S wait.py {{output}} {name}"] * 2)
        for name in ("killed", "running")
    }
    try:
        eventually(lambda: all((project / name).exists() for name in commands), 120)
        commands["killed"].kill()
        commands["killed"].wait()
        trainpace.run_suite(project.options())
        for name in commands:
            folders = (project / name).read_text().splitlines()
            assert [(project / path).exists() for path in folders] == [name == "running"] * 2
    finally:
        for command in commands.values():
            command.terminate()
            command.communicate()


WITHOUT_UNIX = """
import os, signal, sys
import psutil, subprocess  # which have Windows' own parts there
sys.modules.update(dict.fromkeys(["fcntl", "termios", "tty", "pty", "resource", "pwd", "grp"]))
for name in ("SIGKILL", "SIGHUP", "SIGQUIT", "SIGTSTP", "SIGCONT", "SIGSTOP"):
    delattr(signal, name)
for name in ("getuid", "killpg", "openpty", "sched_getaffinity", "O_NOFOLLOW", "O_NONBLOCK"):
    delattr(os, name)
from trainpace.cli.main import main
import json
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as ending:
        print("\\nexit", ending.code or 0, file=sys.stderr)
"""


def test_without_unix_reading_works_and_launching_is_refused(project):
    log = "".join(f"step {n} loss 1 step_time 0.1\n" for n in range(1, 30))
    project.commit({"trainpace.toml": SUITE, "a.log": log})
    reading = ["read a.log", "compare --log a.log --log a.log", "import a.log", "list", "history"]
    reading += ["check", "changes", "export a.bundle", "site site", "scale --stored"]
    launching = ["run", "compare --command a --command b", "init --force -- a", "calibrate"]
    commands = json.dumps([command.split() for command in reading + launching])
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_UNIX, commands],
        cwd=project.folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "Traceback" not in done.stderr, done.stderr
    told = dict(zip(reading + launching, done.stderr.split("\nexit "), strict=False))
    assert [command for command in told if "use WSL" in told[command]] == launching
    assert done.stderr.count("\nexit 0") >= len(reading) - 1, done.stderr  # nothing to scale
