"""Real processes, and every way that they end."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.project import alive, prints_time

from trainpace.execute import host, steps
from trainpace.execute.environment import free_ports
from trainpace.execute.job import Job
from trainpace.execute.local import LocalExecutor
from trainpace.execute.logfile import LogFile
from trainpace.execute.outcome import ExitStatus, make_run
from trainpace.execute.processes import sampling_interval
from trainpace.model.case import Case
from trainpace.model.machine import RunEnvironment
from trainpace.model.metric import Metric
from trainpace.model.run import Trace

FOREVER = """
import itertools, time
for step in itertools.count(1):
    time.sleep(0.005)
    print('step', step, 'loss 0.5')
"""


@pytest.fixture
def launch(project):
    def run(script, command="python train.py", job=None, **case):
        project.write({"train.py": script})
        job = Job(Case("a", command, **case), RunEnvironment(project.folder), seed=7, **(job or {}))
        return LocalExecutor(project / "logs").launch(job)

    return run


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("raise SystemExit(3)", "failed", "exit code 3"),
        ("raise ValueError('bad shape')", "failed", "bad shape"),
        ("import os; os.kill(os.getpid(), 9)", "failed", "SIGKILL"),
        ("import os; os.kill(os.getpid(), 11)", "failed", "SIGSEGV"),
        ("raise MemoryError", "oom", "MemoryError"),
        (
            "raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')",
            "oom",
            "out of memory",
        ),
        ("print('step 11 loss nan step_time 0.1')", "diverged", "loss"),
    ],
)
def test_a_crash_is_never_a_number(launch, ending, status, cause):
    run = launch(prints_time() + ending)
    assert (run.status, run.value("step_time")) == (status, None)
    assert cause in run.cause
    assert "step 10" in Path(run.log).read_text()
    assert run.tail


def test_a_pipe_does_not_hide_a_crash(launch):
    assert launch(prints_time() + "1 / 0", "python train.py 2>&1 | cat").status == "failed"


def test_no_steps_is_a_failure(launch):
    run = launch("print('hello')")
    assert (run.status, run.tail) == ("failed", ("hello",))
    assert (run.failure, "no steps" in run.cause) == ("no_steps", True)


@pytest.mark.parametrize(
    ("command", "failure"),
    [
        ("no-such-program", "command_missing"),
        (("no-such-program",), "command_missing"),
        ("./no-such-script", "command_missing"),
        ("echo 'error while loading shared libraries: No such file or directory'; exit 127", None),
        ("echo 'key: not found'; exit 1", None),
    ],
)
def test_a_missing_command_is_told_from_the_codes_failure(launch, command, failure):
    run = launch("", command)
    assert (run.status, run.failure) == ("failed", failure)


def test_a_job_whose_results_are_in_files_runs_to_its_end(launch, project):
    unread = {"reads_steps": False}
    run = launch("print('hello')", job=unread)
    assert (run.status, run.metrics, run.tail) == ("ok", {}, ("hello",))
    script = prints_time() + "import time; time.sleep(0.6); open('results', 'w')"
    run = launch(script, job=unread, duration=0.1)
    assert (run.status, run.stop, run.metrics) == ("ok", None, {})
    assert (project / "results").exists()
    assert launch("raise SystemExit(3)", job=unread).cause == "exit code 3, with no output"
    assert launch(FOREVER, job=unread, timeout=0.5).status == "timeout"


def test_a_launch_that_trainpace_was_stopped_in_is_undone_and_repeated(launch, project):
    interrupts = f"""
        import os, signal, time
        assert not os.path.exists('checkpoint')
        open('checkpoint', 'w')
        if not os.path.exists('interrupted'):
            open('interrupted', 'w')
            os.kill({os.getpid()}, signal.SIGCONT)
            time.sleep(600)
    """
    run = launch(prints_time(before=interrupts), job={"reset": (project / "checkpoint").unlink})
    assert run.status == "ok", run.tail


def test_a_hang_times_out_and_leaves_nothing(launch, project):
    script = """
        import os, signal, subprocess, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        worker = subprocess.Popen(['sleep', '600'], start_new_session=True)
        open('pids', 'w').write(f'{os.getpid()} {worker.pid}')
        time.sleep(600)
    """
    assert launch(script, timeout=2).status == "timeout"
    assert not any(alive(int(pid)) for pid in (project / "pids").read_text().split())


def test_a_daemon_that_outlives_the_script_is_ended(launch, project):
    run = launch(prints_time(), "(setsid sleep 600 & echo $! > pid); python train.py")
    assert run.status == "ok"
    assert not alive(int((project / "pid").read_text()))


def test_it_is_stopped_cleanly_at_steps(launch, project):
    handler = "import signal, sys\nsignal.signal(15, lambda *_: (open('saved', 'w'), sys.exit(1)))"
    run = launch(handler + FOREVER, steps=20)
    assert (run.status, run.stop, run.last_step) == ("ok", "steps", 20)
    assert (project / "saved").exists()


def test_what_happens_after_the_last_wanted_step_does_not_count(launch):
    lines = "".join(f"step {n} loss {1 if n < 9 else 'nan'} step_time 0.1\n" for n in range(1, 12))
    assert launch(f"print({lines!r})", steps=5).status == "ok"
    assert launch(f"print({lines!r})", steps=10).status == "diverged"


def test_it_is_stopped_at_duration(launch):
    run = launch(FOREVER, duration=1.0)
    assert (run.status, run.stop) == ("ok", "duration")


def test_with_neither_it_is_stopped_once_steady(launch, monkeypatch):
    monkeypatch.setattr(steps, "ENOUGH_STEADY", ((30, 0.5), (5, 120)))
    run = launch(FOREVER)
    assert (run.status, run.stop) == ("ok", "steady")
    assert run.value("step_time") > 0.003
    assert run.metrics["step_time"].origin == "clock"


def test_a_nan_loss_ends_a_long_run(launch):
    assert launch(FOREVER.replace("0.5", "nan")).status == "diverged"


def test_a_score_printed_after_the_last_step_is_waited_for(launch):
    script = prints_time() + "import time; time.sleep(1.5); print('top1: 71.5'); time.sleep(600)"
    run = launch(
        script, steps=10, metrics={"top1": Metric("top1", r"top1: (\S+)", better="higher")}
    )
    assert (run.status, run.value("top1")) == ("ok", 71.5)


def test_each_launch_has_its_seed_an_empty_folder_and_a_free_port(launch):
    checks = """
        import os, socket, sys
        seed, output, port, name = sys.argv[1:]
        assert (seed, output) == (os.environ['TRAINPACE_SEED'], os.environ['TRAINPACE_OUTPUT'])
        assert (seed, name, os.environ['MINE'], os.listdir(output)) == ('7', 'a b', 'is a b', [])
        socket.socket().bind(('127.0.0.1', int(port)))
        open(os.path.join(output, 'checkpoint'), 'w')
    """
    for _ in range(2):
        command = "python train.py {seed} {output} {port} {name}"
        run = launch(
            prints_time(before=checks), command, params={"name": "a b"}, env={"MINE": "is {name}"}
        )
        assert run.status == "ok", run.tail


def test_output_that_is_not_utf8(launch):
    run = launch(prints_time(before="import os; os.write(1, b'\\xff\\xfe\\x80 caf\\xe9\\n')"))
    assert run.value("step_time") == 0.1


def test_a_c_program_is_timed_though_it_never_flushes(launch, project):
    compiler = shutil.which("cc") or pytest.skip("no C compiler")
    project.write(
        {
            "a.c": "#include <stdio.h>\n#include <unistd.h>\n"
            "int main() { for (int i = 1; i < 30; i++) "
            '{ usleep(5000); printf("step %d loss 1\\n", i); } }'
        }
    )
    subprocess.run([compiler, "a.c"], cwd=project.folder, check=True)
    assert launch("", "./a.out").value("step_time") > 0.003


def test_output_held_back_to_the_end_gives_the_whole_launchs_time(launch):
    run = launch(
        "import time; time.sleep(0.2); print('\\n'.join(f'step {n} loss 1' for n in range(40)))"
    )
    assert (run.status, run.value("step_time")) == ("ok", None)
    assert run.value("run_time") >= 0.15


def test_memory_is_that_of_the_whole_tree(launch, project, monkeypatch):
    def sample(members, measure=host.memory_in_use):
        """The workers hold their memory until one whole sample has been taken of both."""
        are_full = len(list(project.folder.glob("full*"))) == 2
        mib = measure(members)
        if are_full:
            (project / "sampled").touch()
        return mib

    worker = """
        import os, time
        held = b'x' * (150 << 20)
        open(f'full{os.getpid()}', 'w')
        while not os.path.exists('sampled'):
            time.sleep(0.02)
    """
    project.write({"worker.py": worker})
    monkeypatch.setattr(host, "memory_in_use", sample)
    run = launch(prints_time(), "python worker.py & python worker.py; wait; python train.py")
    assert 300 < run.value("host_memory") < 400


def test_a_spike_between_samples_is_seen(launch):
    assert launch(prints_time(before="len(b'x' * (200 << 20))")).value("host_memory") > 200


@pytest.mark.parametrize("is_lone", [True, False])
@pytest.mark.parametrize("age", [0.1, 10, 3600])
def test_sampling_keeps_to_its_share_of_a_core_and_never_ceases(age, is_lone):
    for cost in (1e-5, 1e-3, 0.02):
        assert cost / sampling_interval(cost, age, is_lone) <= 0.002  # as the manual promises
    assert sampling_interval(5.0, age, is_lone) < 60


def test_only_a_lone_process_is_sampled_less_as_it_ages():
    """The kernel keeps the peak of one process, but not that of several."""
    assert sampling_interval(0, 600, is_lone=True) > sampling_interval(0, 1, is_lone=True)
    assert sampling_interval(0, 600, is_lone=False) == sampling_interval(0, 1, is_lone=False)


def test_endless_output_is_read_in_bounded_memory(project):
    flood = """
        import os, psutil
        for _ in range(300):
            os.write(1, b'x' * (1 << 20))
        watcher = next(one for one in psutil.Process().parents() if 'run' in one.cmdline())
        print(f'\\nkpis\\twatcher_mib\\t{watcher.memory_info().rss >> 20}')
    """
    suite = '[benchmark.a]\ncommand = "python train.py"'
    project.write({"train.py": prints_time(before=flood), "trainpace.toml": suite})
    (run,) = project.json("run")["runs"]
    assert (run["status"], run["metrics"]["step_time"]["value"]) == ("ok", 0.1)
    assert run["metrics"]["watcher_mib"]["value"] < 200
    assert next((project / ".trainpace/logs").glob("*.log")).stat().st_size < 35 << 20


def test_sigkill_is_oom_only_if_the_kernel_killed_for_memory():
    trace = Trace("", np.arange(0), {})
    runs = [
        make_run("a", Case("a", ""), trace, ExitStatus(137, killed_for_memory=killed))
        for killed in (True, False)
    ]
    assert [run.status for run in runs] == ["oom", "failed"]


def test_a_long_log_keeps_its_start_and_end(tmp_path):
    log = LogFile(tmp_path / "log", head=10, tail=10)
    for number in range(1000):
        log.write(b"%04d\n" % number)
    log.close()
    assert (
        log.path.read_text() == "0000\n0001\n\n[trainpace left out 4980 bytes here]\n0998\n0999\n"
    )


def test_a_port_is_not_one_that_the_kernel_hands_to_outgoing_connections():
    ports = free_ports(20)
    assert len(set(ports)) == 20
    assert max(ports) < 32768
