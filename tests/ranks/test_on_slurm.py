"""Real Slurm, with two nodes."""

import contextlib
import json
import os
import re
import subprocess
import threading

import pytest
from support.clusters import node_folders, processes_with, slurm, slurm_nodes
from support.isolated import isolated
from support.project import TRAINPACE, eventually, prints_time
from support.ranked import ENDLESS, GLOO, stored

from trainpace.cluster.slurm import gpus_in
from trainpace.execute.job import Job, NodeLost, Unplaceable
from trainpace.measure.session import open_pool
from trainpace.model.case import Case
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import RunEnvironment

NOT_A_TASK = "import os; assert not {'SLURM_PROCID', 'SLURM_NTASKS', 'GH_TOKEN'} & set(os.environ)"


def queue(*options):
    return slurm("squeue", "-h", "-o", "%T", *options).split()


def pool_of(project):
    return open_pool("slurm", None, project / "logs", "", lambda _: None)


@isolated
def test_submitting_and_inside_an_allocation(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "ghp_" + "a1" * 18)
    with slurm_nodes(tmp_path / "slurm", monkeypatch):
        suite = '[benchmark.gloo]\ncommand = "python train.py"\nmatrix = { nodes = [2] }'
        suite += '\nenv = { UPDATES = "1" }'
        project.write({"train.py": NOT_A_TASK + GLOO, "trainpace.toml": suite})
        env = {**os.environ, "SBATCH_PARTITION": "short"}
        (run,) = json.loads(project.cli("run", "--on=slurm", "--format=json", env=env).stdout)[
            "runs"
        ]
        assert (run["status"], run["metrics"]["loss"]["value"]) == ("ok", 3)
        assert stored(project)[0][2]["hooked"]
        assert run["metrics"]["collectives"]["value"] == 1
        assert [rank["node"] for rank in stored(project)[0][2]["ranks"]] == [0, 1]
        assert "Partition=short" in slurm("scontrol", "show", "jobs")
        eventually(lambda: not queue())

        # Each rank of both cases waits for all four, so they can only finish side by side.
        meeting = f"""
            import os, sys, time
            open(f"{tmp_path}/met-{{sys.argv[1]}}-{{os.environ['RANK']}}", "w")
            while sum(name.startswith("met-") for name in os.listdir("{tmp_path}")) < 4:
                time.sleep(0.05)
        """
        suite = """
            [benchmark.a]
            command = "python train.py {copy}"
            matrix = { copy = ["x", "y"], topology = ["2n1g"] }
            timeout = "60s"
        """
        project.write({"train.py": prints_time(before=meeting), "trainpace.toml": suite})
        inside = ["salloc", "-N2", "--ntasks-per-node=2", *TRAINPACE, "run", "--on=slurm"]
        runs = json.loads(slurm(*inside, "--format=json", cwd=project.folder))["runs"]
        assert [run["status"] for run in runs] == ["ok", "ok"]
        assert len(queue("--states=all")) == 2  # the first command's job, and salloc's


@isolated
def test_every_ending_gives_the_nodes_back(project, tmp_path, monkeypatch):
    (marks := tmp_path / "marks").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with slurm_nodes(tmp_path / "slurm", monkeypatch):
        suite = f"""
            [benchmark.long]
            command = "python train.py"
            matrix = {{ copy = [1, 2], nodes = [2] }}
            env = {{ MARKS = "{marks}" }}
        """
        project.write({"train.py": ENDLESS, "trainpace.toml": suite})
        with project.start("run", "--on", "slurm") as running:
            eventually(lambda: len(list(marks.iterdir())) == 2, 120)
            eventually(lambda: sorted(queue()) == ["PENDING", "RUNNING"])
            running.kill()
        eventually(
            lambda: not (queue() or processes_with("sleep 6001") or processes_with("srun")), 60
        )
        assert not node_folders(scratch)

        # Preemption cancels a job, and the case is then run again.
        ender = _once_begun(marks, "scancel", "--partition=main")
        (run,) = project.json("run", "--on", "slurm", "-k", "copy=1")["runs"]
        ender.join()
        assert (run["status"], [row[1] for row in stored(project)]) == ("ok", ["ok"])

        ender = _once_begun(marks, "scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
        case = Case("a", "python train.py", {"nodes": "2"}, {"MARKS": str(marks)})
        with pool_of(project) as pool, pytest.raises(NodeLost), pool.lease(2, 1, case) as nodes:
            nodes.launch(Job(case, RunEnvironment(project.folder), 1))
        ender.join()
        eventually(lambda: "RUNNING" not in queue() and not processes_with("sleep 6001"), 60)


def _once_begun(marks, *command):
    def wait_and_run():
        eventually(lambda: len(list(marks.iterdir())) == 2, 120)
        slurm(*command)

    for mark in marks.iterdir():
        mark.unlink()
    thread = threading.Thread(target=wait_and_run)
    thread.start()
    return thread


@isolated
def test_what_slurm_cannot_give_is_refused(project, tmp_path, monkeypatch):
    case = Case("a", "true")
    with slurm_nodes(tmp_path / "slurm", monkeypatch):
        for settings, nodes, message in (
            ({}, 3, "the most there can be is 2 with 2 CPUs"),
            ({"SLURM_CONSTRAINT": "a100"}, 1, "Invalid feature"),
            ({"SLURM_PARTITION": "short", "SBATCH_TIMELIMIT": "60"}, 1, "PartitionTimeLimit"),
        ):
            with monkeypatch.context() as patch:
                for name, value in settings.items():
                    patch.setenv(name, value)
                with (
                    pool_of(project) as pool,
                    pytest.raises(Unplaceable, match=message),
                    pool.lease(nodes, 1, case),
                ):
                    pass
        with pool_of(project) as pool, pool.lease(1, 1, case):
            assert "Nodes=1 CPUs=2" in slurm("scontrol", "show", "step")  # a plain script's share
        eventually(lambda: not queue())
        monkeypatch.setenv("SLURM_PARTITION", "gpu")
        with pytest.raises(TrainpaceError, match="one of: main, short"), pool_of(project):
            pass


THREADED = "Sockets=1 CoresPerSocket=4 ThreadsPerCore=2 CoreSpecCount=1"
COUNTED = Case("a", "true", {"devices": "2"})


def cpus_leased(project, case, devices=1):
    with pool_of(project) as pool, pool.lease(1, devices, case):
        steps = slurm("scontrol", "show", "step")
    eventually(lambda: not slurm("squeue", "-h", "--steps"))
    return int(re.search(r"Nodes=1 CPUs=(\d+)", steps)[1])


@contextlib.contextmanager
def allocation(monkeypatch, *options):
    command = ["salloc", "--quiet", "-N1", *options, "sh", "-c", "env; echo; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as shell, monkeypatch.context() as patch:
        for line in iter(shell.stdout.readline, "\n"):
            if line.startswith("SLURM_"):
                patch.setenv(*line.strip().split("=", 1))
        yield


@isolated
def test_a_device_is_a_core_and_reserved_cores_are_not_asked_for(project, tmp_path, monkeypatch):
    plain = Case("a", "true")
    with slurm_nodes(tmp_path / "slurm", monkeypatch, THREADED, "CR_Core"):
        assert cpus_leased(project, COUNTED, 2) == 4
        assert cpus_leased(project, plain) == 6
        with pytest.raises(Unplaceable, match=r"8 CPUs, .* 2 with 6 CPUs; TRAINPACE_CPUS_PER"):
            cpus_leased(project, COUNTED, 4)
        with allocation(monkeypatch, "--exclusive", "--threads-per-core=1"):
            assert cpus_leased(project, plain) >= 3
            assert cpus_leased(project, COUNTED, 3) >= 3
        slurm("scontrol", "update", "PartitionName=short", "MaxCPUsPerNode=4")
        monkeypatch.setenv("SLURM_PARTITION", "short")
        with pytest.raises(Unplaceable, match="2 with 4 CPUs"):
            cpus_leased(project, COUNTED, 3)
        monkeypatch.delenv("SLURM_PARTITION")
        monkeypatch.setenv("SLURM_HINT", "nomultithread")
        assert cpus_leased(project, plain) >= 3


@isolated
def test_where_slurm_counts_cores_a_device_is_one_cpu(project, tmp_path, monkeypatch):
    with slurm_nodes(tmp_path / "slurm", monkeypatch, f"CPUs=4 {THREADED}", "CR_Core"):
        assert cpus_leased(project, COUNTED, 2) == 2
        with allocation(monkeypatch, "--cpus-per-task=3"):
            assert cpus_leased(project, Case("a", "true")) == 3


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("(null)", 0),
        ("gpu:8", 8),
        ("gpu:a100:4(S:0-1),gpu:v100:2(S:1),shard:a100:32", 6),
        ("mps:200,gpu:h100:2(IDX:0,3)", 2),
        ("gpu(IDX:0-2,5)", 4),
        ("gpu_mem:no_consume:80G", 0),
    ],
)
def test_gpus_are_counted(gres, count):
    assert gpus_in(gres) == count
