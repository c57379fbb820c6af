"""Real processes whose hooks hand the turns over. Nothing here depends on the machine's speed."""

import itertools
import os
import signal
from dataclasses import replace

import numpy as np
import psutil
import pytest
from support.hooked import toy
from support.project import alive, eventually, result

from trainpace import compare_commands
from trainpace.execute import hooked_side, hooked_turns
from trainpace.execute.job import Job
from trainpace.execute.local import LocalExecutor
from trainpace.model.case import Case
from trainpace.model.machine import RunEnvironment
from trainpace.model.round import Steadying, TurnPlan, TurnRequest
from trainpace.model.run import StepScale
from trainpace.stats import interleaving


def trainer(before="", during="pass", steps=10**6, seconds=0.005):
    """Each side notes its steps in a file that all of them share."""
    return toy(f"""
        side, trace = sys.argv[1], os.open('trace', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        {before}
        for step in range(1, {steps} + 1):
            time.sleep({seconds})
            {during}
            os.write(trace, f'{{side}} {{step}}\\n'.encode())
            update(1 / step)
    """)


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(hooked_turns, "_OPENING_SECONDS", 0.2)
    monkeypatch.setattr(hooked_side, "_AHEAD", 0.05)
    monkeypatch.setattr(interleaving, "_SIDE_SECONDS", 0.4)


def jobs_of(project, script, sides="ab", **settings):
    project.write({"train.py": script})
    site = RunEnvironment(project.folder)
    return [Job(Case("a", f"python train.py {side}", **settings), site, 5, side) for side in sides]


@pytest.fixture
def open_turns(project):
    def play(script, **settings):
        jobs = jobs_of(project, script, **settings)
        return LocalExecutor(project / "logs").open_turns(jobs, TurnRequest(True, False))

    return play


@pytest.fixture
def follow(project):
    def play(script, sides="ab", settle=0, scale=None, steadying=None, shares=False, **settings):
        scales = (scale or StepScale(),) * len(sides)
        steadying, stride = steadying or Steadying(), scales[0].steps
        plan = TurnPlan(2, settle, stride, 2, 60, (), steadying=steadying, scales=scales)
        plan = replace(plan, shares_cpu=shares, samples_memory=True)
        jobs = jobs_of(project, script, sides, **settings)
        return LocalExecutor(project / "logs").take_turns(jobs, plan)

    return play


def stretches(project):
    lines = [line.split() for line in (project / "trace").read_text().splitlines()]
    groups = itertools.groupby(lines, lambda line: line[0])
    return [[what for _, what in group] for _, group in groups]


def test_the_first_round_goes_over_to_turns_with_no_launch_before_it(open_turns, project):
    played = open_turns(trainer())
    one, other = (run.metrics["step_time"] for run in played.runs)
    assert sum(steps.count("1") for steps in stretches(project)) == 2
    assert len(stretches(project)) > 6
    assert (one.steps.tolist(), one.warmup) == (other.steps.tolist(), other.warmup)
    for run in played.runs:
        assert (run.schedule, run.stop, run.clock("step_time")) == ("turns", "steady", "hook")
        assert all(map(run.value, ["throughput", "loss", "host_memory", "startup_time"]))
    assert sum(run.seconds for run in played.runs) == pytest.approx(played.seconds)


@pytest.mark.parametrize(
    "script",
    [
        "for step in range(9): print('step', step, 'loss 1')",
        trainer(steps=4),
        trainer("import socket; server = socket.create_server(('127.0.0.1', 29617))", steps=150),
    ],
    ids=["no hook", "short", "fixed port"],
)
def test_a_job_that_cannot_take_turns_goes_on_as_an_ordinary_launch(open_turns, script):
    played = open_turns(script)
    run, _ = played.alone
    assert (run.side, run.status, run.schedule, run.stop) == ("a", "ok", "launches", None)


def test_a_job_that_ends_as_its_opening_does_keeps_its_memory_samples(open_turns, monkeypatch):
    def to_its_end(sides):
        sides[0].release()
        sides[0].job.run_until()

    monkeypatch.setattr(hooked_turns, "wait_for", to_its_end)
    run, _ = open_turns(trainer(steps=250)).alone
    assert len(run.metrics["host_memory"].values) > 1


def test_a_second_side_that_crashes_beside_the_first_is_trouble_and_no_verdict(open_turns):
    assert open_turns(trainer("assert side == 'a', 'busy'")).trouble.startswith("b failed under")


def test_a_crash_after_the_last_wanted_step_is_seen(open_turns):
    played = open_turns(trainer(steps=150) + "assert side == 'a', 'cannot save'", steps=150)
    assert "cannot save" in played.trouble


def test_a_step_that_the_log_shows_only_later_sets_the_round_aside(open_turns):
    in_turns = "side == 'b' and step == 1 and open('both', 'w'); os.path.exists('both')"
    played = open_turns(trainer(during=f"{in_turns} and side == 'a' and print('step', step * 4)"))
    assert not any([played.runs, played.trouble, played.alone, played.plan])


def test_so_does_one_that_the_opening_mistook(open_turns):
    in_turns = "side == 'b' and step == 1 and open('both', 'w'); is_late = os.path.exists('both')"
    count = "count += 1 if side == 'b' else 6 if is_late else 2; print('step', count, 'loss 1')"
    played = open_turns(trainer("count = 0", f"{in_turns}; {count}"), steps=900)
    assert not any([played.runs, played.trouble, played.alone, played.plan])


@pytest.mark.parametrize("sides", ["ab", "abc"])
def test_sides_alternate_and_every_step_of_a_turn_is_timed(follow, project, sides):
    played = follow(trainer(during="side == 'b' and time.sleep(0.03)"), sides)
    assert len(stretches(project)) > 15 * len(sides)
    assert np.isfinite(played.runs[0].metrics["step_time"].values[4:]).all()
    assert 0.005 <= played.runs[0].value("step_time") < played.runs[1].value("step_time") / 2


SPIN = "[0 for t in [time.thread_time() + {}] for _ in iter(lambda: time.thread_time() < t, 0)]"


def test_sides_that_share_a_cpu_are_each_timed_without_the_other(follow):
    work = SPIN.format("(0.008 if side == 'a' else 0.012)")
    played = follow(trainer(during=work, seconds=0), steadying=Steadying(1), shares=True)
    short, long = (run.value("step_time") for run in played.runs)
    assert 0.008 <= short < 0.012 <= long
    assert "one CPU shared" in played.runs[0].steadying[-1]


def test_they_stop_sharing_once_one_waits_for_a_thread_of_its_own(follow):
    work = f"w = threading.Thread(target=lambda: {SPIN.format(0.008)}); w.start(); w.join()"
    played = follow(trainer("import threading", work), steadying=Steadying(1), shares=True)
    assert (played.runs, played.trouble, played.plan.shares_cpu) == ((), None, False)


def test_a_stall_among_the_settling_steps_keeps_its_weight(follow):
    run = follow(trainer(during="step % 20 == 19 and time.sleep(0.2)"), settle=3).runs[0]
    times = run.metrics["step_time"]
    assert times.steps[times.values > 0.2].tolist() == [19, 39, 59]


@pytest.mark.parametrize(
    ("compiles", "seconds", "timed"),
    [
        ("step == 20", "0.3", []),
        ("step % 15 == 5", "0.3", [35, 50]),
        ("step == 20 and side == 'b'", "0.3", [20]),
        ("step == 20", "0.9 if side == 'b' else 0.3", [20]),
    ],
    ids=["once", "again and again", "on one side", "for much longer"],
)
def test_only_a_first_compilation_that_all_sides_make_is_not_timed(
    follow, compiles, seconds, timed
):
    during = f"{compiles} and (time.sleep({seconds}), loop.note_compilation())"
    times = follow(trainer(during=during)).runs[1].metrics["step_time"]
    assert times.steps[times.values > 0.29].tolist() == timed


def test_turns_end_at_the_scripts_own_steps(follow):
    played = follow(trainer(), scale=StepScale(steps=4, is_logged=True))
    assert played.runs[0].metrics["step_time"].steps.tolist() == list(range(4, 61, 4))


def test_a_thread_of_a_waiting_side_does_not_run_ahead(follow, project):
    tick = "time.sleep(0.002), os.write(trace, side.encode() + b' worker\\n')"
    ticks = f"[({tick}) for _ in iter(int, 1)]"
    worker = f"import threading; threading.Thread(target=lambda: {ticks}, daemon=True).start()"
    assert follow(trainer(worker, seconds=0.02)).trouble is None
    in_turns = list(itertools.dropwhile(lambda steps: "10" not in steps, stretches(project)))[:-4]
    assert sum(steps.count("worker") for steps in in_turns) > 50
    # Left running, it would cut into each of the other side's steps several times.
    assert sum(set(steps) == {"worker"} for steps in in_turns) < 30


def test_all_ranks_stop_at_one_step_and_the_slowest_sets_the_time(follow, project):
    slow = "side == 'b' and os.environ['RANK'] == '1' and time.sleep(0.03)"
    late = "os.environ['RANK'] == '1' and time.sleep(0.4)"
    # However late one starts, they meet in their second step, as in a collective.
    arrive = "step == 2 and open(side + os.environ['RANK'], 'w').close()"
    wait = "while step == 2 and not all(os.path.exists(side + r) for r in '01'): time.sleep(0.005)"
    during = f"\n{' ' * 12}".join([arrive, wait, slow])
    played = follow(trainer(late, during), params={"devices": "2"})
    assert played.runs[0].value("step_time") < 0.035 <= played.runs[1].value("step_time")
    in_turns = list(itertools.dropwhile(lambda steps: "10" not in steps, stretches(project)))
    for steps in in_turns[:-2]:
        assert all(steps.count(step) == 2 for step in steps)


def test_a_side_that_ends_early_is_outlived(follow):
    played = follow(trainer(during="side == 'b' and step == 30 and sys.exit()"))
    assert (played.runs[0].last_step >= 36, played.runs[1].last_step) == (True, 29)


def test_a_crash_a_fault_and_a_hang_are_trouble(follow, monkeypatch):
    def trouble(what):
        return follow(trainer(during=f"side == 'b' and step == 20 and {what}")).trouble

    assert trouble("1 / 0").startswith("b failed under turns (exit code 1: ZeroDivisionError")
    assert trouble("update(None)") == "a step hook failed in b"
    monkeypatch.setattr(hooked_side, "_LONGEST_TURN", 1.0)
    assert trouble("time.sleep(600)").startswith("b made no step for")


def test_a_side_that_waits_long_is_woken_for_its_watchdogs(follow, project, monkeypatch):
    monkeypatch.setattr(hooked_turns, "LONGEST_PAUSE", 0.2)
    beats = "import signal; signal.signal(signal.SIGCONT, lambda *_: os.write(trace, b'a beat\\n'))"
    waits = "side == 'b' and step == 1 and [time.sleep(0.05) for _ in iter(beaten, True)]"
    beaten = "beaten = lambda: open('trace').read().count('beat') > 3"
    assert follow(trainer(f"{beats}; {beaten}", waits), timeout=30).trouble is None


def test_the_heap_is_steadied_from_within(follow, project):
    note = "step in (1, 50) and print(faults(), file=open(side, 'a'))"
    count = "resource.getrusage(resource.RUSAGE_SELF).ru_minflt"
    # glibc maps a block of this size afresh each time, until it is told not to.
    faults = (
        "import ctypes, resource; libc = ctypes.CDLL(None); libc.mallopt(-3, 1 << 17); "
        f"faults = lambda: [-{count} + (len(b'x' * (2**22 + step)) and {count}) for _ in 'abc'][-1]"
    )
    follow(trainer(faults, note), steadying=Steadying(allocator=True))
    before, after = map(int, (project / "a").read_text().split())
    assert after < before


@pytest.mark.parametrize("shares", [True, False])
def test_huge_pages_are_asked_for_only_on_a_shared_cpu(follow, project, shares):
    spy = (
        "import ctypes; ctypes.CDLL.madvise = lambda *given: print(given[3], file=open(side, 'a'))"
    )
    script = trainer(spy, SPIN.format(0.003), seconds=0)
    run = follow(script, steadying=Steadying(1, allocator=True), shares=shares).runs[0]
    asked = [set(path.read_text().split()) for path in project.folder.glob("[ab]")]
    assert asked == [{"25"}] * 2 * shares
    assert ("huge pages asked for" in run.steadying) == shares


def test_a_large_slowdown_of_a_silent_script_is_decided_in_two_rounds(project):
    project.write({"train.py": trainer(seconds="0.005 if side == 'a' else 0.02")})
    report = compare_commands(
        ["python train.py a", "python train.py b"], project.options(budget=300)
    )
    speed = result(report)
    assert (speed.verdict, speed.schedule, speed.clock) == ("regression", "turns", "hook")
    assert speed.rounds == 2


def test_a_worse_loss_of_a_silent_script_is_a_regression(project):
    script = trainer(steps=100).replace("update(1 / step)", "update((1 + (side == 'b')) / step)")
    project.write({"train.py": script})
    options = project.options(budget=300, tolerance=1.0)
    report = compare_commands(["python train.py a", "python train.py b"], options)
    assert (result(report, "loss").verdict, report.exit_code()) == ("regression", 1)


def test_a_side_with_no_hook_puts_both_on_the_logs_clock(project):
    script = trainer(during="print('step', step, 'loss 1')", steps=40)
    project.write({"train.py": script.replace("update(1 / step)", "side == 'a' and update()")})
    options = project.options(budget=300, tolerance=1.0, schedule="launches")
    speed = result(compare_commands(["python train.py a", "python train.py b"], options))
    assert (speed.verdict, speed.clock) == ("unchanged", "lines")


@pytest.fixture
def mid_turn(project):
    """trainpace, with one side stopped and the other running; and the processes of both."""
    project.write({"train.py": trainer()})
    sides = [word for side in "ab" for word in ("--command", f"python train.py {side}")]
    with project.start("compare", *sides, "--steps", "100000") as process:
        try:
            eventually(lambda: (project / "trace").exists() and len(stretches(project)) > 8, 60)
            children = psutil.Process(process.pid).children(recursive=True)
            yield process, [child.pid for child in children if "train.py" in child.cmdline()]
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTSTP])
def test_whatever_stops_trainpace_in_mid_turn_leaves_no_side(mid_turn, number):
    process, pids = mid_turn
    assert len(pids) == 2
    os.killpg(process.pid, number)
    eventually(lambda: not any(map(alive, pids)))


TWO_RANKS = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    time.sleep(0.05 if (sys.argv[1], dist.get_rank()) == ("b", 1) else 0.005)
    model(torch.ones(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_torchruns_ranks_take_turns(project, monkeypatch):
    monkeypatch.setattr(hooked_turns, "_LONGEST_CATCHING_UP", 100)
    launcher = "torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port} train.py"
    jobs = [
        replace(job, case=Case("a", f"{launcher} {job.side}"))
        for job in jobs_of(project, TWO_RANKS)
    ]
    played = LocalExecutor(project / "logs").open_turns(jobs, TurnRequest(True, False))
    assert [traits.hooked_processes for _, traits in played.openings] == [2, 2]
    assert played.runs[0].value("step_time") < 0.05 <= played.runs[1].value("step_time")
