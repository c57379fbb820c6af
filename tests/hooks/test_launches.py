"""Ordinary launches of hooked jobs: what their runs hold, and that the job comes to no harm."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.hooked import BOOTSTRAP, toy

from trainpace.execute import hooked, steps
from trainpace.execute.job import Job
from trainpace.execute.local import LocalExecutor
from trainpace.model.case import Case
from trainpace.model.machine import RunEnvironment
from trainpace.model.metric import Metric
from trainpace.stats.digits import on_finest_clock


@pytest.fixture
def launch(project, monkeypatch):
    monkeypatch.setattr(steps, "_SILENT_LOG", 0.3)

    def run(script, command="python train.py", **settings):
        project.write({"train.py": script})
        job = Job(Case("a", command, **settings), RunEnvironment(project.folder), 1)
        return LocalExecutor(project / "logs").launch(job)

    return run


def loop(body="pass", count=40, loss="1 / step", seconds=0.005):
    return toy(f"""
        for step in range(1, {count} + 1):
            time.sleep({seconds})
            update({loss})
            {body}
    """)


def test_a_silent_script_has_a_speed_a_loss_and_a_throughput(launch):
    run = launch(loop())
    assert (run.status, run.last_step, run.clock("step_time")) == ("ok", 40, "hook")
    assert run.value("step_time") >= 0.005
    assert run.value("throughput") * run.value("step_time") == pytest.approx(8)
    assert run.metrics["loss"].values.tolist() == [1 / step for step in range(1, 41)]
    assert (run.metrics["loss"].basis, run.metrics["step_time"].basis) == ("objective", "hook")


def test_steps_of_microseconds_are_timed_too(launch):
    run = launch(toy("for step in range(20_000): update()"))
    assert (run.last_step, run.clock("step_time")) == (20_000, "hook")
    assert run.value("step_time") > 0


def test_without_hooks_it_has_no_steps(launch):
    assert launch(loop(), hooks=False).failure == "no_steps"


def test_a_silent_script_is_stopped_at_its_steps(launch):
    run = launch(loop(count=10**6), steps=20)
    assert (run.status, run.stop, run.last_step) == ("ok", "steps", 20)


def test_what_the_log_prints_is_still_read_and_keeps_its_meaning(launch):
    run = launch(loop("print('step', step, 'loss 7 step_time 0.004')"))
    assert (run.value("loss"), run.value("step_time")) == (7, 0.004)
    assert (run.clock("step_time"), run.clock("wall_step_time")) == ("log", "hook")
    assert {run.metrics[name].basis for name in ("loss", "step_time", "wall_step_time")} == {"log"}
    assert (len(run.metrics["objective"].values), run.value("objective")) == (40, None)


def test_a_bars_mean_that_still_holds_the_compilation_gives_way_to_the_hooks(launch):
    bar = "print(f'{step}/99 ━━━ 9s {900 // step + 200}ms/step - loss: 1.0')"
    run = launch(loop(bar))
    assert run.metrics["step_time"].cumulative
    assert on_finest_clock([run], Case("a", ""))[0].clock("step_time") == "hook"


ACCUMULATING = toy("""
    for batch in range(1, 10**6):
        time.sleep(0.005)
        if batch % 4 == 0:
            update(samples=32)
        print('step', batch, 'loss 0.5')
""")


def test_a_step_is_a_batch_where_the_log_counts_batches(launch):
    run, by_log = (launch(ACCUMULATING, steps=120, hooks=hooks) for hooks in (True, False))
    assert (run.last_step, run.updates_per_step, run.metrics["step_time"].basis) == (
        120,
        0.25,
        "log",
    )
    assert run.value("throughput") * run.value("step_time") == pytest.approx(8)
    assert 0.5 < run.value("step_time") / by_log.value("step_time") < 2


def test_steps_are_not_cut_short_where_one_has_several_updates(launch):
    run = launch(loop("step % 3 or print('step', step // 3, 'loss 1')", 10**6), steps=20)
    assert (run.last_step, run.updates_per_step, len(run.metrics["loss"].values)) == (20, 3, 20)


def test_an_epochs_line_is_placed_at_its_update_and_the_series_say_that_they_changed(launch):
    script = loop("step % 20 or print(f'Epoch {step // 20}/3, Loss: 0.5')", 60, seconds=0.01)
    run = launch(script, samples_per_step=160)
    assert run.last_step == 60
    assert np.allclose(run.metrics["loss"].steps, [20, 40, 60], atol=8)
    assert {run.metrics[name].basis for name in ("loss", "step_time")} == {"hook"}
    assert run.metrics["host_memory"].basis == "log"
    assert "for `samples_per_step` a step is one update" in run.warnings[0]


def test_a_silent_loss_that_turns_nan_is_a_divergence(launch):
    script = loop(count=10**6, loss="'nan' if step > 9 else 1")
    run = launch(script)
    assert (run.status, run.cause) == ("diverged", "the loss is NaN from step 10 on")
    assert launch(script, steps=40, metrics={"loss": Metric("loss", gate=False)}).status == "ok"


def test_one_bad_batch_at_the_end_is_not(launch):
    assert launch(loop(loss="'nan' if step == 40 else 1")).status == "ok"


def test_an_error_that_training_outlives_is_no_crash(launch):
    assert launch(loop("step == 5 and print('ValueError: bad sample')")).status == "ok"


def test_a_crash_that_a_pipe_hides_is_one(launch):
    run = launch(loop("assert step < 30, 'bad shape'"), "python train.py | cat")
    assert (run.status, run.last_step) == ("failed", 30)
    assert "bad shape" in run.cause


def test_a_fault_in_a_hook_leaves_the_job_running_and_the_log_as_its_clock(launch):
    run = launch(loop("print('step', step, 'loss 1')", loss="1 if step < 9 else None"))
    assert (run.status, run.last_step, run.clock("step_time")) == ("ok", 40, "lines")
    assert run.warnings[0].startswith("a step hook failed, so the log is the clock: TypeError")


def test_the_log_is_the_clock_where_hooks_see_only_the_warm_up(launch):
    script = toy("""
        for step in range(1, 61):
            time.sleep(0.005)
            step <= 3 and update()
            print('step', step, 'loss 1')
    """)
    run = launch(script)
    assert (run.last_step, run.clock("step_time")) == (60, "lines")


def test_a_silent_warm_up_is_not_taken_for_the_training(launch, monkeypatch):
    monkeypatch.setattr(hooked, "_LONG_SILENCE", 0.1)
    assert launch(loop(count=4, seconds=0) + "time.sleep(0.5)").failure == "no_steps"


def test_two_scripts_in_a_row_count_on(launch):
    assert launch(loop(count=15), "python train.py && python train.py").last_step == 30


def test_a_worker_that_is_forked_in_training_adds_no_steps(launch):
    forks = "if step == 5 and not os.fork(): [update() for _ in range(99)], os._exit(0)"
    assert launch(loop(forks)).last_step == 40


def test_ranks_are_on_the_scale_of_the_one_that_prints(launch):
    script = ACCUMULATING.replace("print(", "os.environ['RANK'] == '1' and print(")
    run = launch(script, params={"devices": "2"}, steps=80)
    assert [(rank["rank"], rank["last_step"]) for rank in run.ranks] == [(0, 80), (1, 80)]
    assert run.value("loss") == 0.5


def test_an_exception_from_the_scripts_signal_handler_is_the_scripts_own(launch):
    script = toy("""
        import signal
        def give_up(number, frame):
            raise TimeoutError("out of time")
        signal.signal(signal.SIGUSR1, give_up)
        toy.is_asynchronous = lambda: signal.raise_signal(signal.SIGUSR1)
        update()
    """)
    assert "TimeoutError: out of time" in launch(script).cause


def test_the_socket_is_this_users_alone_and_goes_with_the_job(launch, project):
    note = """
        import pathlib
        path = pathlib.Path(os.environ['TRAINPACE_HOOK_SOCKET'])
        print(path, path.parents[1].stat().st_mode & 0o777, file=open('note', 'w'))
    """
    launch(toy(note))
    path, mode = (project / "note").read_text().split()
    assert (int(mode), Path(path).exists()) == (0o700, False)


def test_a_long_temporary_folder_does_not_keep_hooks_from_connecting(launch, tmp_path, monkeypatch):
    folder = tmp_path / ("deep" * 30)
    folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert launch(loop()).hooked


def run_with_finder(python, folder, script, path=""):
    (folder / "train.py").write_text(script)
    env = {"PYTHONPATH": f"{BOOTSTRAP}:{path}", "TRAINPACE_HOOK_SOCKET": str(folder / "nobody")}
    done = subprocess.run(
        [python, "-B", "train.py"], cwd=folder, env=env, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("name", ["torch", "keras", "jax", "paddle"])
def test_a_module_that_only_has_a_frameworks_name_is_imported_as_ever(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("answer = 42")
    script = f"import {name} as m; print(m.answer, type(m.__loader__).__name__)"
    assert run_with_finder(sys.executable, tmp_path, script) == "42 SourceFileLoader\n"


def test_the_users_own_sitecustomize_runs_and_no_hook_is_loaded_without_a_framework(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('mine')")
    script = "import sys; print([name for name in sys.modules if 'trainpace' in name])"
    assert run_with_finder(sys.executable, tmp_path, script, tmp_path / "site") == "mine\n[]\n"


def test_python_3_8_runs_the_hooks(launch):
    python = Path(sys.prefix, "python3.8/bin/python")
    if not python.exists():
        pytest.skip("Python 3.8 is absent; .ci/programs installs it")
    files = Path(BOOTSTRAP).parents[1].glob("hooks/[a-z]*.py")
    imports = "".join(f"import trainpace.hooks.{file.stem}\n" for file in files)
    run = launch(imports + loop(), (str(python), "-B", "train.py"))
    assert (run.status, run.last_step, run.hooked) == ("ok", 40, True)
