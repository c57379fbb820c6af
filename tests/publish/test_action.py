import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from support.forge import Reply
from support.project import Project, prints_time
from support.publishing import HEAD, comparison, save, timed
from support.runner import ACTION, ROOT, Runner

EXAMPLES = sorted((ROOT / "examples/github").glob("*.yml"))
INSTALLED = {"executable": str(Path(sys.executable).with_name("trainpace"))}


@pytest.fixture
def actionlint(project):
    """Lints workflows in a repository that has the action, so that their inputs are checked too."""
    program = shutil.which("actionlint") or shutil.which(ROOT / ".venv/actionlint/bin/actionlint")
    if not program:
        pytest.skip("actionlint is not installed")
    path = os.pathsep.join([os.environ["PATH"], str(Path(program).parent)])  # for shellcheck

    def lint(workflows):
        local = {name: text.replace("OWNER/trainpace@v1", "./") for name, text in workflows.items()}
        files = {f".github/workflows/{name}": text for name, text in local.items()}
        project.commit({"action.yml": (ROOT / "action.yml").read_text(), **files})
        settings = {"cwd": project.folder, "env": {**os.environ, "PATH": path}, "text": True}
        done = subprocess.run([program, "-oneline"], capture_output=True, check=False, **settings)
        return done.returncode, done.stdout + done.stderr

    return lint


def test_the_examples_pass_actionlint_and_a_wrong_input_would_not(actionlint):
    workflows = {file.name: file.read_text() for file in EXAMPLES}
    assert len(workflows) == 5
    assert actionlint(workflows) == (0, "")
    code, said = actionlint({"wrong.yml": workflows["nightly.yml"].replace("arguments:", "args:")})
    assert (code, 'input "args" is not defined' in said) == (1, True)


def test_the_examples_for_enterprise_server_use_no_artifact_action_that_it_refuses(actionlint):
    folder = ROOT / "examples/github/enterprise-server"
    workflows = {file.name: file.read_text() for file in folder.iterdir()}
    assert re.findall(r"\w+-artifact@\S+", "".join(workflows.values())) == [
        "upload-artifact@v3-node20"
    ]
    assert actionlint(workflows) == (0, "")


def test_the_actions_own_steps_pass_actionlint(actionlint):
    """It reads only the metadata of an action, so the steps are given to it as a workflow's."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: one["value"] for name, one in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    workflow = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}
    assert actionlint({"steps.yml": yaml.safe_dump(workflow)}) == (0, "")


def test_adoption_is_ten_lines_as_the_manual_shows_them():
    text = (ROOT / "examples/github/pull-request.yml").read_text()
    assert len(text.splitlines()) == 10
    assert text in (ROOT / "docs/ci.md").read_text()


def test_no_script_holds_an_expression_and_no_checkout_keeps_its_token():
    assert not [step for step in ACTION["runs"]["steps"] if "${{" in step.get("run", "")]
    (measuring,) = (step for step in ACTION["runs"]["steps"] if step.get("id") == "measure")
    assert "token" not in str(measuring["env"]).lower()
    for text in (file.read_text() for file in EXAMPLES):
        assert text.count("actions/checkout") == text.count("persist-credentials: false")


def test_a_pull_request_is_gated_published_and_then_accepted_without_measuring(job, project):
    launches = job.folder / "launches"
    spy = f"import os; print(os.environ, file=open({str(launches)!r}, 'a'))"
    suite = '[benchmark."a b"]\ncommand = ["python", "-S", "train.py"]'
    project.commit({"trainpace.toml": suite, "train.py": prints_time("0.1")})
    project.git("switch", "-c", "faster")
    project.commit({"train.py": prints_time("0.15", spy)})
    project.git("config", "http.https://github.invalid/.extraheader", "left by checkout")
    runner, inputs = Runner(job, project.folder), {"rule-out": "10%", **INSTALLED}
    arguments = "--schedule launches\n-k 'a b' -k \"$(touch ran); `touch ran`\" -k *"

    assert runner.use(arguments=arguments, **inputs) == 1, runner.log
    assert job.comments[0].startswith("### ✗ regression")
    assert (runner.outputs["verdict"], runner.outputs["passed"]) == ("regression", "false")
    report = json.loads((job.folder / "trainpace-compare/report.json").read_text())
    assert "-k '$(touch ran); `touch ran`' -k '*'" in report["command"]
    assert report["rule_out"] == 0.1
    assert project.git("status", "--porcelain") == ""
    assert "persist-credentials" in runner.log
    measured = launches.read_text()
    assert "GITHUB_SHA" in measured
    assert job.github.TOKEN not in measured + runner.log

    job.pull["labels"].append({"name": "accept-slowdown"})
    assert runner.use("labeled", arguments=arguments, **inputs) == 0, runner.log
    assert (len(job.comments), launches.read_text()) == (1, measured)
    assert [status["state"] for status in job.github.statuses] == ["failure", "success"]


def stub(folder, script):
    """Stands in for measuring; publishing is real."""
    file = folder / "trainpace-stub"
    file.write_text(
        f'#!/bin/bash\n[ "$1" != publish ] || exec {INSTALLED["executable"]} "$@"\n{script}\n'
    )
    file.chmod(0o755)
    return {"executable": str(file)}


@pytest.mark.parametrize(("verdict", "code"), [("unchanged", 0), ("regression", 1)])
def test_trouble_at_github_leaves_the_verdict(job, project, verdict, code):
    report = save(comparison(timed("a", verdict)), job.folder / "made.json")
    measuring = stub(job.folder, f'cp {report} "${{@: -1}}"; exit {code}')
    job.github.fail(".", Reply(401, {"message": "Bad credentials"}), times=9)
    runner = Runner(job, project.folder)
    assert runner.use(**measuring) == code
    assert "could not be published" in runner.log


def test_an_error_in_measuring_fails_the_job_even_with_the_label(job, project):
    job.pull["labels"].append({"name": "accept-slowdown"})
    assert Runner(job, project.folder).use(**stub(job.folder, "exit 2")) == 2
    assert job.comments == []


def test_the_second_workflow_publishes_a_forks_report(job, project):
    run = {"head_sha": HEAD, "head_branch": "faster", "event": "pull_request"}
    job.event(workflow_run={**run, "head_repository": {"full_name": "acme/models"}})
    report = save(comparison(timed("a")), job.folder / "a report.json")
    runner = Runner(job, project.folder)
    assert runner.use(command="publish", report=str(report), name="gpu", **INSTALLED) == 0
    assert job.github.statuses[0]["context"] == "trainpace/gpu"
    assert (len(job.comments), runner.used) == (1, [])


def test_sync_gets_the_token_for_that_command_alone(job, project):
    project.commit({})
    old_git = "env -u GIT_CONFIG_COUNT git"  # as before 2.31
    asking = stub(
        job.folder, f"{old_git} config --get-urlmatch http.extraheader https://github.invalid/a/b"
    )
    runner = Runner(job, project.folder)
    assert runner.use(command="sync", token="t", **asking) == 0
    assert "\nAuthorization: basic eC1hY2Nlc3MtdG9rZW46dA==\n" in runner.log
    assert "extraheader" not in project.git("config", "--list")


def test_a_container_job_can_read_the_workspace_of_another_user(job, project, monkeypatch):
    project.commit({"bench/trainpace.toml": ""})
    Project(project / "library").commit({})
    elsewhere = Project(job.folder / "elsewhere")
    elsewhere.commit({})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(job.folder / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")  # hosted runners trust every folder there
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    asking = stub(job.folder, "git status && git -C ../library status")
    runner = Runner(job, project.folder)
    assert runner.use(command="sync", **asking, **{"working-directory": "bench"}) == 0, runner.log
    with pytest.raises(subprocess.CalledProcessError):
        elsewhere.git("status")


@pytest.mark.parametrize(("command", "branch"), [("run", "main"), ("compare", "unset")])
def test_the_main_branch_is_named_except_to_compare(job, project, command, branch):
    runner = Runner(job, project.folder)
    runner.use(command=command, **stub(job.folder, 'echo "<${TRAINPACE_MAIN_BRANCH-unset}>"'))
    assert f"<{branch}>" in runner.log


@pytest.mark.parametrize(
    "inputs",
    [
        {"command": "compare; touch ran"},
        {"command": "publish"},
        {"name": "a\nfolder=/"},
        {"arguments": "-k 'open"},
        {"extras": "web] other["},
        {"executable": "$(touch ran)"},
    ],
    ids=range(6),
)
def test_a_bad_input_is_named(job, project, inputs):
    runner = Runner(job, project.folder)
    assert runner.use(**inputs) == 2
    assert re.search("::error::trainpace: .*input", runner.log)
    assert not (project / "ran").exists()


def only_a_fetched_python(runner, folder):
    """The job's Pythons are too old, and setup-python's starts only if its library is found."""
    for part in ("old", "bin"):
        (folder / part).mkdir(parents=True)
    for name in ("python", "python3", *(f"python3.{minor}" for minor in range(11, 15))):
        (folder / "old" / name).symlink_to(shutil.which("false"))
    runner.path = f"{folder / 'old'}:{runner.path}"
    runner.fetched_python = folder / "bin/python"
    runner.fetched_python.write_text(
        f'#!/bin/bash\n[[ "$LD_LIBRARY_PATH" == *":{folder}/lib" ]] || exit 127\n'
        f'exec "{sys.executable}" "$@"\n'
    )
    runner.fetched_python.chmod(0o755)


@pytest.mark.parametrize("fetched", [False, True])
def test_it_installs_from_its_own_path_once(job, project, monkeypatch, fetched):
    """A tiny package stands in for trainpace, whose dependencies would need a registry."""
    source = job.folder / "the action"
    source.mkdir()
    with zipfile.ZipFile(source / "trainpace-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            "tiny.py", "import os\ndef main(): print('found', os.environ['LD_LIBRARY_PATH'])"
        )
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: trainpace\nVersion: 1\nProvides-Extra: web\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ntrainpace = tiny:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"trainpace-1.dist-info/{name}", text)
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    (source / "pyproject.toml").write_text(system)
    (source / "backend.py").write_text(
        "import glob, shutil\ndef build_wheel(folder, *_, **__):\n"
        "    (name,) = glob.glob('*.whl')\n    shutil.copy(name, folder)\n    return name\n"
    )
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    runner = Runner(job, project.folder)
    runner.action_path = source
    libraries = f"{os.environ.get('LD_LIBRARY_PATH', '')}:/the/jobs/own".removeprefix(":")
    monkeypatch.setenv("LD_LIBRARY_PATH", libraries)
    if fetched:
        only_a_fetched_python(runner, job.folder / "tool cache")
        libraries += f":{job.folder}/tool cache/lib"
    assert runner.use(command="install", extras="web") == 0, runner.log
    shutil.rmtree(source)
    assert runner.use(command="sync") == 0, runner.log
    assert f"found {libraries}\n" in runner.log


def test_the_gitlab_examples_gate_follows_the_label(gitlab, project):
    script = yaml.safe_load((ROOT / "examples/gitlab/gitlab-ci.yml").read_text())["speed:gate"][
        "script"
    ]
    save(comparison(timed("a")), project / "report.json")
    env = {**os.environ, "CI_API_V4_URL": f"{gitlab.url}/api/v4", "GITLAB_TOKEN": gitlab.TOKEN}
    env |= {"CI_MERGE_REQUEST_PROJECT_ID": "42", "CI_MERGE_REQUEST_IID": "7"}
    for labels, code in (([], 1), (["accept-slowdown"], 0)):
        gitlab.merge_request["labels"] = labels
        shell = ["bash", "-ec", "\n".join(script)]
        assert subprocess.run(shell, cwd=project.folder, env=env, check=False).returncode == code
    assert len(gitlab.notes) == 1
