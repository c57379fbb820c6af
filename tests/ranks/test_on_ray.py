"""Real Ray nodes, which can see neither the project nor trainpace's own code."""

import json
import os
import signal
import site
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.clusters import BRISK, needs, node_folders, processes_with, ray_nodes
from support.isolated import isolated
from support.project import TRAINPACE, eventually, prints_time
from support.ranked import ENDLESS, GLOO, stored

import trainpace
from trainpace.execute.job import Job, NodeLost, Unplaceable
from trainpace.measure.session import open_pool
from trainpace.model.case import Case
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import RunEnvironment

SOURCE = Path(trainpace.__file__).parents[1]
ONE_CPU = {"num_cpus": 1}
TOKEN = "ghp_" + "a1" * 18

CHECKS = """
import os, sys
assert not os.path.exists(os.environ["DRIVERS_FILE"]), "the disk is shared"
assert not os.path.exists("left") and open("notes").read() == "as committed"
open("left", "w"), open("notes", "w").write("changed")
assert not {"OMP_NUM_THREADS", "GITHUB_TOKEN", "RAY_JOB_ID"} & set(os.environ)
import built, model
assert built.FOR == model.SECONDS
"""
BUILD = """
import os, sysconfig, model
assert os.path.exists("train.py")
open(sysconfig.get_path("purelib") + "/built.py", "w").write(f"FOR = {model.SECONDS}")
"""


def own_python(folder, project, monkeypatch):
    """The user's environment, which the nodes lack, with the project installed editable."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "project.pth").write_text(f"{project / 'src'}\n{site.getsitepackages()[0]}\n")
    (folder / "bin/pytest").write_text(f"#!{folder}/bin/python\nraise SystemExit('not here')")
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("VIRTUAL_ENV", str(folder))


@isolated
def test_two_nodes_that_share_no_disk(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    (env := tmp_path / "env").mkdir()
    with ray_nodes(ONE_CPU, ONE_CPU, hidden=[project.folder, env, SOURCE]) as cluster:
        suite = '[benchmark.gloo]\ncommand = "python train.py"\nmatrix = { nodes = [2] }'
        suite += '\nenv = { UPDATES = "1" }'
        project.commit({"train.py": GLOO, "trainpace.toml": suite})
        (run,) = project.json("run", "--on", "ray", "--address", cluster.address)["runs"]
        assert (run["status"], run["metrics"]["loss"]["value"]) == ("ok", 3)
        assert stored(project)[0][2]["hooked"]
        assert run["metrics"]["collectives"]["value"] == 1
        assert run["metrics"]["host_memory"]["value"] > 50
        ranks = stored(project)[0][2]["ranks"]
        assert [(rank["rank"], rank["node"]) for rank in ranks] == [(0, 0), (1, 1)]
        assert '"rank": 1' in Path(ranks[1]["log"]).read_text()

        own_python(env, project, monkeypatch)
        suite = f"""
            setup = "python build.py"
            [benchmark.a]
            command = "pytest --version && python train.py"
            matrix = {{ nodes = [2] }}
            env = {{ DRIVERS_FILE = "{project / "train.py"}" }}
        """
        files = {"train.py": prints_time("model.SECONDS", CHECKS), "build.py": BUILD}
        files |= {"notes": "as committed", "trainpace.toml": suite}
        project.commit({**files, "src/model/__init__.py": "SECONDS = 0.1"})
        project.write({"src/model/__init__.py": "SECONDS = 0.25"})
        report = project.json("compare", "HEAD", "--on", "ray", exit_code=1)
        (speed,) = (result for result in report["results"] if result["metric"] == "step_time")
        assert (speed["verdict"], speed["base"], speed["head"]) == ("regression", 0.1, 0.25)


@isolated
def test_leases_share_no_device_and_a_lost_node_costs_one_case(project, tmp_path):
    (marks := tmp_path / "marks").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    gpus = {"num_cpus": 2, "num_gpus": 2}
    with ray_nodes(gpus, gpus, hidden=[project.folder], env={"TMPDIR": str(scratch)}) as cluster:
        _check_leases(project, cluster)
        suite = f"""
            [benchmark.quick]
            command = "python quick.py"
            matrix = {{ nodes = [2], devices = [2] }}
            [benchmark.long]
            command = "python train.py"
            matrix = {{ nodes = [2] }}
            env = {{ MARKS = "{marks}" }}
        """
        project.write({"quick.py": prints_time(), "train.py": ENDLESS, "trainpace.toml": suite})
        command = [*TRAINPACE, "run", "--on", "ray", "--format", "json"]
        env = {**os.environ, "TRAINPACE_SIDE_BY_SIDE": "1"}
        with subprocess.Popen(command, cwd=project.folder, env=env, stdout=-1) as running:
            eventually(lambda: len(list(marks.iterdir())) == 2, 120)
            os.kill(cluster.raylets[1], signal.SIGKILL)
            runs = {run["source"]: run for run in json.load(running.stdout)["runs"]}
        assert runs["quick[devices=2,nodes=2]"]["status"] == "ok"
        assert "no fault of the code" in runs["long[nodes=2]"]["cause"]
        assert [row[:2] for row in stored(project)] == [("quick[devices=2,nodes=2]", "ok")]
        eventually(lambda: not processes_with("sleep 6001") and not processes_with("train.py"))
        eventually(lambda: not node_folders(scratch))


def _check_leases(project, cluster):
    shows = "import os; print('kpis', 'gpu', os.environ['CUDA_VISIBLE_DEVICES'])"
    project.commit({"show.py": prints_time(before=shows), ".gitignore": "data\nlogs"})
    project.write({"data/set": ""})
    case = Case("a", "python show.py", env={"CUDA_VISIBLE_DEVICES": "0"})
    with open_pool("ray", cluster.address, project / "logs", "", lambda _: None) as pool:
        assert pool.side_by_side() == 4
        for nodes, devices in ((3, 1), (1, 3)):
            with (
                pytest.raises(Unplaceable, match="2 with 2 GPUs"),
                pool.lease(nodes, devices, case),
            ):
                pass
        with pool.lease(2, 1, case) as first, pool.lease(2, 1, case) as second:
            runs = [
                lease.launch(Job(case, RunEnvironment(project.folder), 1))
                for lease in (first, second)
            ]
            run = first.launch(Job(Case("b", "cat data/set"), RunEnvironment(project.folder), 1))
            assert "the nodes cannot see data" in run.warnings[0]
            threading.Timer(0.5, pool.interrupt).start()
            with pytest.raises(NodeLost), pool.lease(1, 1, case):
                pass
        assert {run.value("gpu") for run in runs} == {0, 1}


@isolated
def test_the_autoscaler_adds_nodes_for_a_case_and_takes_them_back(project, tmp_path):
    needs("ray")
    import ray

    provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    kinds = {"ray.head.default": ({"CPU": 0}, 0), "worker": ({"CPU": 1, "GPU": 1}, 2)}
    config = {
        "cluster_name": "fake",
        "max_workers": 2,
        "idle_timeout_minutes": 0.05,
        "provider": {"type": "external", "module": provider, "use_node_id_as_ip": True},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "max_workers": most}
            for name, (resources, most) in kinds.items()
        },
        "auth": {},
        "upscaling_speed": 1.0,
        **{
            key: [] for key in ("initialization_commands", "setup_commands", "cluster_synced_files")
        },
        **{
            f"{node}_{what}_commands": []
            for node in ("head", "worker")
            for what in ("setup", "start_ray")
        },
        "file_mounts": {},
    }
    config["provider"] |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    (file := tmp_path / "cluster.yaml").write_text(json.dumps(config))
    start = ["ray", "start", "--head", "--num-cpus=0", "--include-dashboard=false"]
    env = {**os.environ, **BRISK, "RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    subprocess.run(["ray", "get-auth-token", "--generate"], capture_output=True, check=True)
    subprocess.run([*start, f"--autoscaling-config={file}"], env=env, check=True)

    sees = "import os; assert os.environ['CUDA_VISIBLE_DEVICES'] == '0'"
    suite = '[benchmark.a]\ncommand = "python train.py"\nmatrix = { nodes = [2, 3] }'
    project.write({"train.py": prints_time(before=sees), "trainpace.toml": suite})
    done = project.cli("run", "--on", "ray", "--format", "json", timeout=300)
    runs = {run["source"]: run for run in json.loads(done.stdout)["runs"]}
    assert runs["a[nodes=2]"]["status"] == "ok", runs
    assert "the most there can be is 2 with 1 GPU" in runs["a[nodes=3]"]["cause"]
    ray.init("auto")
    eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, 120)
    (left,) = (node for node in ray.nodes() if node["Alive"])
    assert "GPU" not in left["Resources"]  # it is the head
    assert len(ray.nodes()) >= 3  # now and then the autoscaler starts a worker too many


@isolated
def test_a_wrong_address_is_refused_and_none_gives_a_private_cluster(project, tmp_path):
    needs("ray")
    for address, message in (("127.0.0.1:9", "refused"), ("http://127.0.0.1:8265", "HOST:PORT")):
        with (
            pytest.raises(TrainpaceError, match=message),
            open_pool("ray", address, tmp_path, "", print),
        ):
            pass
    shows = "import json, os; json.dump(dict(os.environ), open(os.environ['SEEN'], 'w'))"
    suite = f'[benchmark.a]\ncommand = "python a.py"\nenv = {{ SEEN = "{tmp_path}/seen" }}'
    project.write({"a.py": prints_time(before=shows), "trainpace.toml": suite})
    seen = []
    for place in ("local", "ray"):
        assert project.json("run", "--on", place)["runs"][0]["status"] == "ok"
        seen.append(json.loads((tmp_path / "seen").read_text()))
    changed = {name for name, _ in seen[0].items() ^ seen[1].items()}
    assert {name for name in changed if not name.startswith(("TRAINPACE_", "RAY_"))} <= {
        "PWD",
        "PYTHONPATH",
    }
    eventually(lambda: not processes_with("/ray/"))
