"""A real agent, started as on a node, and what is sent to it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from support.project import prints_time
from support.wheels import Environment, build_wheel, training

from trainpace import TrainpaceError
from trainpace.cluster import connection, file_sync
from trainpace.cluster.agent import claim_cpus
from trainpace.cluster.pool import ClusterExecutor
from trainpace.execute import host
from trainpace.execute.job import Job, NodeLost
from trainpace.model.case import Case
from trainpace.model.machine import RunEnvironment


@pytest.fixture
def node(tmp_path):
    """Its Python sees no packages at all: neither trainpace, nor psutil, nor NumPy."""
    command = [sys.executable, "-I", "-S", "-c", connection.boot_script(), json.dumps({"node": 0})]
    transport = connection.PipeTransport(command, {**os.environ, "TMPDIR": str(tmp_path)})
    with contextlib.closing(transport):
        yield ClusterExecutor(connection.Agents(transport, 1, lambda: None), tmp_path / "logs", "")
    assert not list(tmp_path.glob("trainpace-node-*"))


@pytest.fixture
def no_shared_disk(monkeypatch):
    """Files are offered with other times, so that the node does not recognise those it sees."""
    listed = file_sync.entries_of

    def with_other_times(*arguments):
        entries = listed(*arguments)
        return {k: [*v[:2], 0, *v[3:]] if v[0] == "file" else v for k, v in entries.items()}

    monkeypatch.setattr(file_sync, "entries_of", with_other_times)


def job(folder, command="python train.py", **site):
    return Job(Case("a", command), RunEnvironment(folder, **site), 1)


@pytest.mark.usefixtures("no_shared_disk")
def test_a_layer_arrives_and_the_node_tells_what_was_imported(node, project, tmp_path):
    layer = tmp_path / "layer"
    Environment(layer, [build_wheel(tmp_path, "pace", "2.0", 0.25)])
    shutil.rmtree(layer / "bin")
    project.write({"train.py": training("pace")})
    run = node.launch(job(project.folder, layer=layer))
    assert (run.value("step_time"), run.packages) == (0.25, {"pace": "2.0"})


@pytest.mark.usefixtures("no_shared_disk")
def test_files_arrive_whole_and_each_launch_finds_them_as_they_were(node, project):
    checks = """
        import os, shutil
        assert open("../big", "rb").read() == bytes(range(256)) * 20000
        assert open("link").read() == open("../données/a b").read() == "text"
        assert open("../data/set").read() == "ignored" and os.path.islink("../data")
        assert sorted(os.listdir(".")) == ["empty", "link", "run.sh", "train.py"]
        open("../big", "wb"), open("new", "w"), shutil.rmtree("../données"), os.remove("link")
        os.remove("empty"), os.mkdir("empty")
    """
    files = {"job/train.py": prints_time(before=checks), "job/run.sh": "#!/bin/sh\npython train.py"}
    project.commit({**files, "job/empty": "", "données/a b": "text", ".gitignore": "data"})
    project.write({"data/set": "ignored"})
    (project / "big").write_bytes(bytes(range(256)) * 20000)
    (project / "job/run.sh").chmod(0o755)
    (project / "job/link").symlink_to("../données/a b")
    for _ in range(2):
        run = node.launch(job(project / "job", "./run.sh"))
        assert run.status == "ok", run.tail
    assert not (project / "job/new").exists()


def test_undoing_a_launch_follows_no_link_out_of_the_copy(node, project, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "notes").write_text("the user's")
    swaps = f"""
        import os, shutil
        assert open("inner/notes").read() == "the project's"
        shutil.rmtree("inner"), os.symlink("{outside}", "inner")
    """
    project.write({"train.py": prints_time(before=swaps), "inner/notes": "the project's"})
    assert [node.launch(job(project.folder)).status for _ in range(2)] == ["ok", "ok"]
    assert (outside / "notes").read_text() == "the user's"


def test_ranks_on_a_node_are_stopped_sampled_and_blamed_as_they_are_here(node, project):
    script = """
        import itertools, os, time
        for step in itertools.count(1):
            time.sleep(0.01)
            print("step", step, "loss 0.5")
            assert (os.environ["RANK"], step) != (os.environ["FAILS"], 5), "bad shape"
    """
    project.write({"train.py": script})

    def launch(fails, steps):
        case = Case("a", "python train.py", {"devices": "2"}, {"FAILS": fails}, steps=steps)
        return node.launch(Job(case, RunEnvironment(project.folder), 1))

    assert launch("1", 10**6).cause == "rank 1: exit code 1: AssertionError: bad shape"
    run = launch("", 20)
    assert (run.status, run.stop) == ("ok", "steps")
    assert [rank["last_step"] for rank in run.ranks] == [20, 20]
    assert run.value("host_memory") > 1


@pytest.mark.usefixtures("no_shared_disk")
def test_limits_and_an_environment_that_is_not_there(node, project, monkeypatch):
    project.write({"train.py": prints_time(), "weights": "x" * 2000})
    with pytest.raises(TrainpaceError, match="no environment at /nowhere"):
        node.launch(job(project.folder, venv=project / "/nowhere"))
    monkeypatch.setattr(file_sync, "MOST_BYTES", 1000)
    with pytest.raises(TrainpaceError, match="largest file being weights"):
        node.launch(job(project.folder))
    monkeypatch.setattr(file_sync, "MOST_ENTRIES", 1)
    with pytest.raises(TrainpaceError, match="too many to send"):
        node.launch(job(project.folder))


def test_a_node_that_falls_silent_is_lost(node, project, monkeypatch):
    """The rank stops the agent, its grandparent, and lets it go on when the test is over."""
    script = f"""
        import os, psutil, time
        agent = psutil.Process().parent().parent()
        agent.suspend()
        while not os.path.exists("{project / "over"}"): time.sleep(0.05)
        agent.resume()
    """
    project.write({"train.py": script})
    monkeypatch.setattr(connection, "SILENCE", 1.0)
    with pytest.raises(NodeLost, match="silent"):
        node.launch(job(project.folder, (sys.executable, "train.py")))
    (project / "over").touch()


def test_messages_survive_being_merged_and_cut_anywhere():
    messages = [{"is": "output", "data": letter * 3000} for letter in "ab"]
    first, second = (
        connection.encode_message(node, message).splitlines(True)
        for node, message in enumerate(messages)
    )
    assert max(map(len, first)) <= 1024
    data = b"srun: waiting\n" + b"".join(a + b for a, b in zip(first, second, strict=True))
    reader = connection.MessageReader()
    cuts = range(0, len(data), 77)
    whole = [message for at in cuts for message in reader.feed(0, data[at : at + 77])]
    assert (whole, list(reader.remarks)) == (list(enumerate(messages)), ["srun: waiting"])


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_leases_on_one_node_get_different_cpus():
    script = """
import contextlib, os
from trainpace.cluster.agent import claim_cpus
every = os.sched_getaffinity(0)
with contextlib.ExitStack() as stack:
    taken = []
    while not stack.enter_context(claim_cpus(1, len(every))):
        taken += os.sched_getaffinity(0)
        os.sched_setaffinity(0, every)
assert sorted(taken) == sorted(every), taken
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_a_lease_gets_its_cpus_on_different_cores(monkeypatch):
    chosen = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {9000, 9001, 9002, 9003})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: chosen.extend(cpus))
    monkeypatch.setattr(host, "_core_of", lambda cpu: cpu // 2)
    with claim_cpus(2, 4):
        assert chosen == [9000, 9002]
