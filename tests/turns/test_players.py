"""Real processes taking turns. Nothing here depends on how fast the machine is."""

import itertools
import os
import signal
import textwrap

import numpy as np
import psutil
import pytest
from support.project import alive, eventually, result

from trainpace import compare_commands
from trainpace.execute import turns
from trainpace.execute.job import Job
from trainpace.execute.local import LocalExecutor
from trainpace.model.case import Case
from trainpace.model.machine import RunEnvironment
from trainpace.model.round import Steadying, TurnPlan
from trainpace.store.database import Location
from trainpace.store.store import Store

# Each side and its worker note what they do in a file that all of them share.
TRAINER = """
import os, subprocess, sys, time
side, trace = sys.argv[1], os.open('trace', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
{before}
for step in range(1, {steps} + 1):
    began = time.time()
    time.sleep({seconds})
    {during}
    os.write(trace, f'{{side}} {{step}}\\n'.encode())
    if step % {every} == 0:
        took = time.time() - began
        print('step', step, 'loss', 1 / step, 'step_time', took, 'data_time', took / 9)
"""
WORKER = """
ticks = f'import os, time\\nwhile True: time.sleep(0.004); os.write({trace}, b"{side} worker\\\\n")'
subprocess.Popen([sys.executable, '-c', ticks], pass_fds=[trace], start_new_session=True)
"""


def trainer(before="", during="pass", steps=60, seconds=0.01, every=1):
    return TRAINER.format(**{**locals(), "before": textwrap.dedent(before)})


@pytest.fixture
def play(project):
    def take(script, sides="ab", steadying=None, stride=1, stalls=(), timeouts=None):
        project.write({"train.py": script})
        jobs = [
            Job(
                Case("a", f"python train.py {side}", timeout=(timeouts or {}).get(side, 300)),
                RunEnvironment(project.folder),
                5,
                side,
                caches=project / side,
            )
            for side in sides
        ]
        plan = TurnPlan(
            3,
            1,
            stride,
            2,
            60 * stride,
            (0,) * len(sides),
            steadying=steadying or Steadying(),
            stalls=frozenset(stalls),
        )
        return LocalExecutor(project / "logs").take_turns(jobs, plan)

    return take


def stretches(project):
    lines = [line.split() for line in (project / "trace").read_text().splitlines()]
    return [
        [what for _, what in group] for _, group in itertools.groupby(lines, lambda line: line[0])
    ]


@pytest.mark.parametrize("sides", ["ab", "abc"])
def test_sides_alternate_in_turns_of_varied_length(play, project, sides):
    played = play(trainer(), sides)
    lengths = [len(steps) for steps in stretches(project)]
    assert len(lengths) > 6 * len(sides)
    assert len(set(lengths[5:-5])) > 1
    assert [run.schedule for run in played.runs] == ["turns"] * len(sides)


def test_a_worker_in_a_session_of_its_own_is_paused_too(play, project):
    assert play(trainer(WORKER + "time.sleep(0.5)")).trouble is None
    after_start = list(itertools.dropwhile(lambda steps: "10" not in steps, stretches(project)))
    assert sum(steps.count("worker") for steps in after_start) > 20
    # Left running, a worker would cut into every one of the other side's steps.
    assert sum(set(steps) == {"worker"} for steps in after_start) <= 5


def test_what_the_script_timed_is_dropped_and_so_is_each_turns_first_step(play):
    played = play(trainer())
    assert len(played.runs) == 2
    for run in played.runs:
        assert set(run.metrics) == {"step_time", "loss"}
        times = run.metrics["step_time"]
        assert times.origin == "clock"
        assert 0.1 < np.isnan(times.values).mean() < 0.7
        assert run.value("step_time") > 0.009  # a sleep that ran on in a pause would look short


def test_pauses_count_neither_in_the_times_nor_towards_the_timeout(play):
    played = play(trainer(during="side == 'b' and time.sleep(0.05)"), timeouts={"a": 3.5})
    assert played.seconds > 3.5
    assert played.runs[0].value("step_time") < played.runs[1].value("step_time") / 2


def test_a_side_that_passes_its_timeout_in_its_turns_is_trouble(play):
    played = play(trainer(seconds=0.03), timeouts={"b": 1.0})
    assert played.trouble.startswith("b failed under turns (still running after 1")


def test_known_stalls_are_timed_and_keep_their_true_weight(play):
    stalls = range(10, 51, 10)
    run = play(trainer(during="step % 10 or time.sleep(0.1)", seconds=0.03), stalls=stalls).runs[0]
    times = run.metrics["step_time"]
    # On a busy machine a pause can come a step late, and one stall be missed after all.
    assert np.isfinite(times.values[np.isin(times.steps, stalls)]).sum() >= 4
    assert np.isnan(times.recovered[times.warmup : 50]).sum() <= 1
    assert run.value("step_time") < np.nanmean(times.values)


def test_a_script_that_logs_every_20_steps(play):
    played = play(trainer(steps=400, seconds=0.001, every=20), stride=20)
    assert len(played.runs) == 2
    assert all(0.001 <= run.value("step_time") < 0.015 for run in played.runs)


def test_a_side_that_finishes_first_ends_the_round(play):
    played = play(trainer(during="side == 'b' and step == 30 and sys.exit()"))
    assert [run.status for run in played.runs] == ["ok", "ok"]
    assert played.runs[0].last_step < 45


def test_a_crash_is_trouble_and_no_verdict(play):
    played = play(trainer(during="assert side != 'b' or step < 20, 'no room'"))
    assert played.runs == ()
    assert played.trouble.startswith("b failed under turns (exit code 1: AssertionError: no room")


def test_no_side_is_kept_paused_by_one_that_hangs(play, monkeypatch):
    monkeypatch.setattr(turns, "LONGEST_PAUSE", 1.0)
    assert (
        "b held the machine too long"
        in play(trainer(during="side == 'b' and step == 20 and time.sleep(600)")).trouble
    )


def test_an_early_side_is_given_a_step_now_and_then(play, project, monkeypatch):
    monkeypatch.setattr(turns, "LONGEST_PAUSE", 1.0)
    late = "while side == 'b' and 'a 4' not in open('trace').read(): time.sleep(0.02)"
    assert play(trainer(late), timeouts={"b": 30}).trouble is None
    assert 4 <= len(stretches(project)[0]) < 15


def test_output_that_goes_on_in_a_pause_is_noticed(play, project):
    # Someone outside the job keeps undoing the pause, as a container's daemon in effect does.
    script = trainer(
        "open(side + '.pid', 'w').write(str(os.getpid()))",
        during="side == 'a' and time.sleep(0.05)",
        steps=5000,
    )
    waker = "while :; do kill -CONT $(cat b.pid); sleep 0.002; done 2>/dev/null"
    with psutil.Popen(["sh", "-c", waker], cwd=project.folder) as outsider:
        try:
            played = play(script, stride=10)
        finally:
            outsider.kill()
    assert "b kept printing while paused" in played.trouble


def test_steadying_is_the_same_for_both_sides_and_caches_are_not(play, project):
    note = """
        names = 'PYTHONHASHSEED', 'MALLOC_TRIM_THRESHOLD_', 'TORCHINDUCTOR_CACHE_DIR'
        at_start = len(os.sched_getaffinity(0))
        found = lambda: (at_start, os.sched_getaffinity(0), *map(os.getenv, names))
    """
    during = "step == 40 and print(*found(), sep='|', file=open(side, 'w'))"
    played = play(trainer(note, during), steadying=Steadying(1, allocator=True, hash_seed=True))
    one, other = ((project / side).read_text().split("|") for side in "ab")
    assert one[:4] == other[:4]
    assert (int(one[0]), one[1].count(","), one[2]) == (len(os.sched_getaffinity(0)), 0, "5")
    assert one[3] != "None"
    assert one[4] != other[4]
    assert "the same hash seed" in played.runs[0].steadying


PREFETCHING = """
import queue, sys, threading, time
batches = queue.Queue(2)
def load():
    while True:
        time.sleep(float(sys.argv[1]))
        batches.put(None)
threading.Thread(target=load, daemon=True).start()
for step in range(1, 51):
    batches.get()
    time.sleep(0.019)
    print('step', step, 'loss 1')
"""


@pytest.mark.parametrize("schedule", ["turns", "launches"])
def test_a_slower_prefetching_loader_is_not_hidden(project, schedule):
    project.write({"train.py": PREFETCHING})
    sides = ["python train.py 0.01", "python train.py 0.025"]
    speed = result(compare_commands(sides, project.options(schedule=schedule, budget=300)))
    # Hidden, it would be no change. It is 25 ms against 19, each with what a wake-up costs.
    assert speed.verdict == "regression"
    assert 0.15 < speed.change < 0.45


def test_traits_are_seen_in_an_ordinary_launch(project):
    before = """
        import socket, threading
        server = socket.create_server(('127.0.0.1', 0))
        open('port', 'w').write(str(server.getsockname()[1]))
        def load():
            while True:
                time.sleep(0.005)
        threading.Thread(target=load, daemon=True).start()
        open('last.pt', 'w'), open(os.environ['TRAINPACE_OUTPUT'] + '/own.pt', 'w')
    """
    project.write({"train.py": trainer(before, steps=100, every=2)})
    job = Job(Case("a", "python train.py a; true"), RunEnvironment(project.folder), 1)
    _, traits = LocalExecutor(project / "logs").observe(job)
    assert (traits.threads, traits.record_steps, traits.trainer) == (2, 2, 1)
    assert traits.ports == {int((project / "port").read_text())}
    assert traits.checkpoints == {str(project / "last.pt")}
    assert traits.pace.waiting > 0.009


def members(process):
    return [
        one
        for one in psutil.Process(process.pid).children(recursive=True)
        if "train.py" in " ".join(one.cmdline()[:2]) or "-c" in one.cmdline()
    ]


@pytest.fixture
def mid_turn(project):
    """trainpace, with one side stopped and the other running; and all the processes of both."""
    project.write({"train.py": trainer(WORKER, steps=150)})
    sides = [word for side in "ab" for word in ("--command", f"python train.py {side}")]

    def caught():
        try:
            found = members(process)
            return (
                found
                if sum(one.status() == psutil.STATUS_STOPPED for one in found) == 2
                and len(found) == 4
                else None
            )
        except psutil.Error:
            return None

    with project.start("compare", *sides, "--schedule", "turns") as process:
        try:
            yield process, [one.pid for one in eventually(caught, 60)]
        finally:
            process.kill()


def test_kill_9_in_mid_turn_leaves_no_process(mid_turn):
    process, pids = mid_turn
    process.kill()
    eventually(lambda: not any(map(alive, pids)))


def test_ctrl_z_leaves_no_side_for_fg_to_set_running(mid_turn):
    process, pids = mid_turn
    os.killpg(process.pid, signal.SIGTSTP)
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    assert not any(map(alive, pids))


def test_the_store_keeps_the_schedule_and_the_steadying(project):
    busy = """
        import time
        for step in range(1, 61):
            until = time.thread_time() + 0.02
            while time.thread_time() < until:
                pass
            print('step', step, 'loss 1 data_time 0.001')
    """
    project.write({"train.py": busy})
    sides = ["python train.py a", "python train.py b"]
    report = project.json(
        "compare",
        "--command",
        sides[0],
        "--command",
        sides[1],
        "--schedule",
        "turns",
        "--tolerance",
        "50%",
    )
    runs = [entry.run for entry in Store(Location.of(str(project / ".trainpace"))).entries()]
    assert [run.steadying for run in runs[:2]] == [(), ()]
    under_turns = [run for run in runs if run.schedule == "turns"]
    assert under_turns, report["notes"]
    assert all(
        "the same hash seed" in run.steadying and "data_time" not in run.metrics
        for run in under_turns
    )
