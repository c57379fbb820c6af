"""What the hooks of a real launch measure, in each of their instruments."""

import sys
import textwrap
from pathlib import Path

import pytest
from support.hooked import toy
from support.project import Project

from trainpace.execute.job import Job
from trainpace.execute.local import LocalExecutor
from trainpace.explain.counts import count_series
from trainpace.model.case import Case
from trainpace.model.machine import RunEnvironment
from trainpace.model.profile import Window
from trainpace.model.run import StepScale
from trainpace.stats.summary import NOT_STEADY


def profile_of(project, script, *windows, scale=None, python="python", **params):
    project.write({"train.py": script})
    case = Case("a", f"{python} train.py", params, timeout=300)
    windows = [Window(*window) for window in windows]
    job = Job(case, RunEnvironment(project.folder), 1, scale=scale or StepScale(), profile=windows)
    run = LocalExecutor(project / "logs").launch(job)
    assert (run.status, set(run.warnings) - {NOT_STEADY}) == ("ok", set()), run.tail
    return run.profile


def totals(profile, measure, key, rank=0, window=-1):
    found = {}
    for site, amount in list(profile.amounts[measure, rank].values())[window].items():
        found[key(site)] = found.get(key(site), 0) + amount
    return found


def leaf(site):
    return site.stack[-1].function if site.stack else None


def line(site):
    return site.stack[-1].code if site.stack else None


LOOP = """
    def waits():
        time.sleep(0.02)
    def works():
        return sum(range(10**6))  # one call of native code
    {before}
    for step in range(12):
        waits(), works()
        update()
"""


def test_stacks_have_sleep_and_native_calls_per_step(project):
    script = toy(LOOP.format(before=""))
    profile = profile_of(project, script, ("stacks", 2, 10), scale=StepScale(updates=1))
    seconds = totals(profile, "time", leaf)
    assert seconds["waits"] >= 0.018
    assert seconds["works"] > 0.002
    (site, *_) = (s for s in profile.amounts["time", 0][0] if leaf(s) == "waits")
    assert [(f.file, f.function, f.code) for f in site.stack] == [
        ("train.py", "<module>", "waits(), works()"),
        ("train.py", "waits", "time.sleep(0.02)"),
    ]


def test_a_step_of_several_updates_has_the_time_of_all(project):
    profile = profile_of(project, toy(LOOP.format(before="")), ("stacks", 1, 3), scale=StepScale(4))
    assert totals(profile, "time", leaf)["waits"] >= 4 * 0.018


def test_python_3_8_is_profiled_too(project):
    python = Path(sys.prefix, "python3.8/bin/python")
    if not python.exists():
        pytest.skip("Python 3.8 is absent; .ci/programs installs it")
    windows = ("stacks", 1, 5), ("memory", 5, 9)
    profile = profile_of(project, toy(LOOP.format(before="")), *windows, python=python)
    assert (profile.faults, profile.ranks("held")) == ({}, [0])
    assert totals(profile, "time", leaf)["waits"] >= 0.018


def test_the_script_keeps_its_own_timer(project):
    before = "import signal; rings = []; signal.signal(14, lambda *_: rings.append(1))"
    before += "; signal.setitimer(0, 0.1)"
    script = toy(LOOP.format(before=before)) + "assert rings == [1]"
    assert totals(profile_of(project, script, ("stacks", 1, 11)), "time", leaf)["waits"]


def test_native_code_is_charged_to_its_own_line_though_python_checks_for_no_signal_there(project):
    script = """
        import numpy
        matrix = numpy.ones((300, 300), int)
        def product():
            return matrix @ matrix
        def callback(_):
            return 0
        for step in range(6):
            product()
            list(map(callback, map(sum, [range(10**6)])))
            update()
    """
    seconds = totals(profile_of(project, toy(script), ("stacks", 1, 5)), "time", leaf)
    assert seconds["product"] > 0.002
    assert seconds.get("callback", 0) < seconds["<module>"]


def test_a_loop_in_another_thread_is_sampled_too(project):
    script = toy("""
        import threading
        def train():
            for step in range(9):
                time.sleep(0.02)
                update()
        threading.Thread(target=train).start()
    """)
    assert totals(profile_of(project, script, ("stacks", 1, 8)), "time", leaf)["train"] > 0.01


def test_an_instrument_that_fails_says_why_and_the_job_goes_on(project):
    script = toy("loop.profiler.makers['stacks'] = lambda: 1 / 0\n[update() for _ in range(9)]")
    profile = profile_of(project, script, ("stacks", 1, 4), ("compiles", 4, 8))
    assert profile.faults == {"stacks": "division by zero"}
    assert profile.ranks("compiles") == [0]


def test_a_long_line_is_not_cut_within_a_word_that_may_be_a_secret(project):
    text = f"time.sleep(0.02)  # {'x' * 170} ghp_{'a1' * 18}"
    profile = profile_of(project, toy(f"for _ in range(4):\n {text}\n update()"), ("stacks", 1, 3))
    assert f"{text.rpartition(' ')[0]} …" in totals(profile, "time", line)


def test_memory_is_charged_to_the_line_that_took_it_at_the_start_or_that_keeps_it(project):
    script = """
        table, kept = [b'x'.ljust(30 << 20), time.sleep(0.05)], []
        for step in range(9):
            kept.append(bytearray(1 << 20))
            freed = len(bytearray(5 << 20))
            update()
    """
    profile = profile_of(project, toy(script), ("memory", 1, 2), ("memory", 2, 8))
    first, last = (totals(profile, "held", line, window=window) for window in (0, 1))
    kept = "kept.append(bytearray(1 << 20))"
    assert round(last[kept] - first[kept]) == 6
    assert last[script.split("\n")[1].strip()] == pytest.approx(30, abs=2)
    assert last.get("freed = len(bytearray(5 << 20))") == first.get(
        "freed = len(bytearray(5 << 20))"
    )


def test_jax_recompiles_at_the_line_that_passes_a_new_static_value(project):
    pytest.importorskip("jax")
    script = """
        import jax
        def train(w, rate):
            return w - rate * jax.grad(lambda w: (w * w).sum())(w)
        train, w = jax.jit(train, static_argnums=1), jax.numpy.ones(3)
        for step in range(20):
            w = train(w, 0.1 / (1 + step // 8))
    """
    profile = profile_of(project, textwrap.dedent(script), ("stacks", 3, 19))
    assert totals(profile, "compiles", line) == {"w = train(w, 0.1 / (1 + step // 8))": 2 / 16}
    assert list(count_series(profile)) == ["compiles"]


TORCH = """
import os, time, torch
from torch import nn
from trainpace import probe

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 60
    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.ones(4) * torch.rand(1).item()

torch.distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters())
square = torch.compile(lambda x: x * x, backend="eager")
for step, x in enumerate(torch.utils.data.DataLoader(Slow(), 2, num_workers=1), 1):
    loss = square(model(x)).mean()
    loss.backward()
    norms = [p.grad.norm().tolist() for p in net.parameters()]
    shown = loss.detach().cpu().numpy()
    if loss > 1e9:
        break
    positive = x[x > 0]
    x.std()
    step == 12 and square(torch.ones(3, 3, 3))
    optimizer.step()
    optimizer.zero_grad()
    probe.step(loss=loss.detach())
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def pytorch(tmp_path_factory):
    pytest.importorskip("torch")
    counts = [("counts", step, step + 1) for step in (4, 5, 6)]
    windows = [("warm_up", 1, 4), *counts, ("stacks", 7, 20), ("operators", 20, 24)]
    return profile_of(Project(tmp_path_factory.mktemp("torch")), TORCH, *windows, devices="1")


def test_syncs_are_counted_on_a_cpu_without_the_optimizers_own(pytorch):
    assert totals(pytorch, "host_syncs", line) == {
        "norms = [p.grad.norm().tolist() for p in net.parameters()]": 6,
        "shown = loss.detach().cpu().numpy()": 1,
        "if loss > 1e9:": 1,
        "positive = x[x > 0]": 1,
    }


def test_counts_are_the_same_in_every_step(pytorch):
    counts = count_series(pytorch)
    assert not pytorch.faults
    assert all(len({*counts[name].values}) == 1 for name in counts)
    # Each product is made once forwards and twice backwards, but the input needs no gradient.
    assert counts["flops"].value == 2 * 2 * (2 * 4 * 8 + 3 * 8 * 8 + 3 * 8 * 1)
    assert counts["collectives"].value == 1
    assert counts["allocated"].value > 0


def test_the_backward_pass_is_charged_to_its_forward_line(pytorch):
    assert list(totals(pytorch, "flops", line)) == ["loss = square(model(x)).mean()"]


def test_only_a_new_shape_compiles_again(pytorch):
    assert totals(pytorch, "first_compiles", line) == {"loss = square(model(x)).mean()": 1}
    assert totals(pytorch, "compiles", line) == {
        "step == 12 and square(torch.ones(3, 3, 3))": 1 / 13
    }


def test_operators_have_their_types_and_shapes(pytorch):
    calls = totals(pytorch, "operator_calls", lambda site: site.operator)
    assert calls["aten::addmm on float32[8], float32[2,4], float32[4,8]"] == 1
    assert [n for name, n in calls.items() if name.startswith("gloo:all_reduce")] == [1]
    assert not [name for name in calls if name.startswith("aten::linear")]
    assert calls["aten::std on float32[2,4]"] == 1


def test_a_loaders_worker_is_sampled_while_it_fetches(pytorch):
    assert totals(pytorch, "worker_time", leaf)["Slow.__getitem__"] > 0


def test_imported_packages_have_their_versions(pytorch):
    import torch

    assert pytorch.packages["torch"] == ("torch", torch.__version__)
    assert "pytest" not in pytorch.packages


def test_a_graph_that_is_kept_is_held_by_the_line_that_made_it(project):
    pytest.importorskip("torch")
    script = """
        import torch
        weights = torch.zeros(512, 512, requires_grad=True)
        optimizer, kept = torch.optim.SGD([weights], 0.1), []
        for step in range(9):
            kept.append(weights.exp().sum())
            (weights.repeat(4, 1) + 1).sum().backward()
            optimizer.step()
    """
    profile = profile_of(project, textwrap.dedent(script), ("memory", 1, 2), ("memory", 2, 8))
    held, peak = (
        totals(profile, measure, lambda site: (line(site), site.operator))
        for measure in ("held", "peak")
    )
    assert round(held["kept.append(weights.exp().sum())", "tensors"]) == 8
    passing = "(weights.repeat(4, 1) + 1).sum().backward()", "tensors"
    assert (round(held[passing]), round(peak[passing])) == (1, 9)
