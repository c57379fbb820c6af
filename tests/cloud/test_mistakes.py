"""A mistake is named before anything is launched."""

import os
import subprocess
import sys

import pytest
from cloud.world import EXAMPLES, SECRET, STAND_INS
from support.isolated import isolated
from support.project import prints_time

import trainpace
from trainpace import TrainpaceError
from trainpace.history.check import check
from trainpace.measure.remote import on_cluster

GOOD = (EXAMPLES / "wheel.yaml").read_text()
WORKER = "InstanceType: g5.xlarge"
MORE = f"{WORKER}\n      "
IN_THE_FILE = [
    ("max_workers: 4\nidle", "max_worker: 4\nidle", "unknown key 'max_worker'. Did you mean"),
    ("max_workers: 4\nidle", "max_workers: four\nidle", "max_workers must have type integer"),
    ("max_workers: 4\nidle", "max_workers: 0\nidle", "allows no workers"),
    ("max_workers: 4\nidle", "max_workers: 1\nidle", "nodes=2] needs 2 nodes"),
    ("min_workers: 0", "min_workers: 5", "min_workers is above max_workers"),
    ("min_workers: 0", "min_worker: 0", "'min_worker' was unexpected"),
    ("auth:", "max_workers: 2\nauth:", "line 17: max_workers is given twice"),
    ("  ssh_user", "\tssh_user", "line 18: found character"),
    ("type: aws", "type: local", "provider.type is 'local'"),
    ("  region: us-west-2\n", "", "provider.region is missing"),
    ("head_node_type: head", "head_node_type: haed", "Did you mean 'head'?"),
    (WORKER, "InstanceTyp: g5.xlarge", "worker.node_config: unknown key 'InstanceTyp'"),
    ("VolumeSize: 150", "VolumeSize: 150GB", "Ebs.VolumeSize"),
    (WORKER, MORE + "DisableApiTermination: true", "could not be torn down"),
    (WORKER, MORE + "LaunchTemplate: {LaunchTemplateName: a}", "LaunchTemplate"),
    (WORKER, MORE + "KeyName: mine", "KeyName needs its file"),
    (WORKER, MORE + "UserData: " + "x" * 16000, "leaves no room"),
    (
        WORKER,
        MORE + "InstanceMarketOptions: {SpotOptions: {SpotInstanceType: persistent}}",
        "would start the node again",
    ),
    ("type: aws", "type: aws\n  aws_credentials: {a: b}", "provider holds AWS credentials"),
    ("pip install --quiet", f"KEY={SECRET} pip install", "setup_commands holds AWS credentials"),
    ("auth:", "file_mounts: {/a: nowhere}\nauth:", "file_mounts: nowhere does not exist"),
    ("auth:", "file_mounts: {/a: '~'}\nauth:", "~ holds credentials"),
    ("auth:", "file_mounts: {/a: ~nobody-at-all/x}\nauth:", "does not exist"),
    ("auth:", "docker: {container_name: a}\nauth:", "give --image NAME"),
    (GOOD, "", "is not a file for Ray's launcher"),
    (GOOD, "a: &a [*a]", "is not YAML"),
    (GOOD, "#" * (2 << 20), "over 1 MiB"),
]
SUITE = '[benchmark.train]\ncommand = "python train.py"\nmatrix = { nodes = [1, 2] }\n'


def refusal(project, workflow=trainpace.run_suite, text=GOOD, settings=None, **arguments):
    file = project.folder.with_name("cluster.yaml")
    file.write_text(text)
    with pytest.raises(TrainpaceError) as raised:
        on_cluster(workflow, project.options(cluster=file, **settings or {}), **arguments)
    return str(raised.value)


@isolated
def test_mistakes_are_found_without_asking_aws(project, monkeypatch):
    """No server is running here, so a mistake that got as far as AWS would fail another way."""
    monkeypatch.setenv("PATH", str(STAND_INS), prepend=os.pathsep)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    project.commit({"train.py": prints_time(), "trainpace.toml": SUITE})
    for old, new, words in IN_THE_FILE:
        assert old in GOOD
        said = refusal(project, text=GOOD.replace(old, new))
        assert words in said
        assert SECRET not in said

    assert "no case's name contains" in refusal(project, settings={"keywords": ["x"]})
    assert "is not a revision" in refusal(project, trainpace.compare_revisions, base="v9")
    assert "two values of 'sync'" in refusal(project, trainpace.compare_by, axis="sync")
    assert "leaves no time for set-up" in refusal(project, time_limit=30)
    assert "leave out --on" in refusal(project, settings={"on": "slurm"})
    assert "not an image's name" in refusal(project, image="a; reboot")
    assert "is neither" in refusal(project, settings={"head_env": project.folder.relative_to("/")})
    assert "is not a wheel" in refusal(project, settings={"head_env": project / "a.whl"})
    for file, words in (("none.yaml", "cannot read"), (EXAMPLES / "wheel.yaml", "no time for set")):
        with pytest.raises(TrainpaceError, match=words):  # on a night with no suspect too
            check(project.options(cluster=project / file), confirm=True, time_limit=30)
    project.write({"a.log": "step 1 step_time 1\nstep 2 step_time 1\n", "data/.aws/x": ""})
    logs = [project / "a.log"] * 2
    assert "launches nothing" in refusal(project, trainpace.compare_logs, paths=logs)
    project.write({"trainpace.toml": f'link = ["data"]\n{SUITE}'})
    assert "looks like credentials" in refusal(project)


def test_its_flags_need_a_cluster(project):
    done = project.cli("run", "--image", "team/train")
    assert (done.returncode, done.stderr) == (
        2,
        "trainpace: --cluster-time and --image need --cluster FILE\n",
    )


@pytest.mark.parametrize("command", ["'clusters'", "'run', '--cluster', 'a.yaml'"])
def test_a_missing_extra_gives_its_install_command(project, command):
    code = (
        "import sys; from trainpace.cli.main import main; sys.modules['boto3'] = None; "
        f"sys.argv[1:] = [{command}]; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=project.folder, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert done.stderr.endswith("run: pip install '.[aws]'\n")
