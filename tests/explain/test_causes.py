"""Causes from profiles whose truth is known. Times are in ms."""

import pytest
from support.profiles import WINDOWS, evidence, site

from trainpace.explain.causes import explain_memory, explain_speed
from trainpace.explain.evidence import Evidence
from trainpace.model.comparison import Result
from trainpace.model.profile import Profile, Window

FORWARD = "main:y = model(x) > lib.Model:h = self.layer(x) > torch.linear:return addmm(x)"
BACKWARD = "main:loss.backward() > torch.autograd.graph.run:engine.run()"
MASK = "main:y = model(x) > lib.Model:m = self.mask(x) > lib.mask:return ones(n).repeat(b)"
USUAL = {FORWARD: 7, BACKWARD: 12, MASK: 1}


def explained(base, head, extra, **more):
    base, head = (
        side if "time" in side or ("time", 0) in side else {"time": side} for side in (base, head)
    )
    return explain_speed(
        Result("a", "step_time", "regression"), evidence(base, head, extra, **more)
    )[0]


def names(result):
    return [cause.name for cause in result.why]


def test_the_deepest_function_that_holds_the_extra_time_is_named_with_its_interval():
    result = explained(USUAL, USUAL | {MASK: 9}, 8)
    (cause,) = result.why
    assert (cause.name, cause.where.split(":")[0], cause.changed) == ("mask", "lib.py", False)
    assert cause.low < 0.008 < cause.high < 0.009
    assert (cause.base, cause.head) == pytest.approx((0.001, 0.009), rel=0.05)
    assert result.unexplained < 0.05


def test_a_new_line_of_the_users_comes_before_the_library_that_it_calls():
    again = FORWARD.replace("y = model(x)", "accuracy = score(model(x))")
    (cause,) = explained(USUAL, USUAL | {again: 7}, 7).why
    assert (cause.code, cause.changed, cause.base) == ("accuracy = score(model(x))", True, 0)


@pytest.mark.parametrize(
    "moved",
    [
        FORWARD.replace("lib.Model", "lib.Network"),
        FORWARD.replace("torch.linear", "torch.dense"),
        FORWARD.replace("main:y = model(x)", "main:y = forward(x) > forward:return model(x)"),
        FORWARD.replace("y = model(x)", "out = model(x)"),
        FORWARD.replace("return addmm(x)", "return addmm(inputs)"),
        FORWARD.replace("main:y = model(x)", "main:log() > log:y = model(x)"),
    ],
    ids=["class", "leaf", "extracted", "line", "leaf's line", "to another caller"],
)
def test_code_that_only_moved_is_no_cause(moved):
    head = {moved: 7, BACKWARD: 12, MASK: 1}
    assert names(explained(USUAL, head, None)) == []
    assert names(explained(USUAL, head | {MASK: 4}, 3)) == ["mask"]


def test_a_renamed_function_that_is_slower_is_set_against_its_old_self():
    head = {FORWARD: 7, BACKWARD: 12, MASK.replace("lib.mask", "lib.causal"): 9}
    (cause,) = explained(USUAL | {MASK: 4}, head, 5).why
    assert (cause.name, cause.base) == ("causal", pytest.approx(0.004, rel=0.15))


def test_work_that_is_done_again_is_blamed_and_not_the_wrapper_of_the_first_time():
    wrapped = FORWARD.replace(" > torch.linear", " > torch.checkpoint:return f(x) > torch.linear")
    again = BACKWARD + " > torch.recompute:f(x) > torch.linear:return addmm(x)"
    assert names(explained(USUAL, {wrapped: 7, again: 7, BACKWARD: 12, MASK: 1}, 7)) == [
        "recompute"
    ]


def test_two_causes_are_both_named_and_not_the_loop_around_them():
    head = USUAL | {MASK: 6, "main:save() > lib.save:file.write(data)": 4}
    assert [cause.code for cause in explained(USUAL, head, 9).why] == [
        "return ones(n).repeat(b)",
        "save()",
    ]


def test_a_stall_in_one_window_is_named():
    stall = {"main:y = model(x) > lib.Model:self.save() > lib.save:write()": [0] * 11 + [60]}
    assert names(explained(USUAL, USUAL | stall, 5)) == ["save"]


def test_where_all_is_slower_alike_nothing_stands_out():
    result = explained(USUAL, {stack: 1.2 * time for stack, time in USUAL.items()}, 4)
    assert (result.why, result.why_note, result.unexplained) == ((), "no cause stands out", 1)


def test_a_part_of_a_change_leaves_the_rest_unexplained():
    assert explained(USUAL, USUAL | {MASK: 5}, 10).unexplained == pytest.approx(0.6, abs=0.05)


def test_identical_code_seldom_has_a_cause_though_launches_have_their_luck():
    results = (explained(USUAL, USUAL, None, seed=seed, luck=0.1) for seed in range(100))
    assert sum(bool(result.why) for result in results) <= 2


def test_an_improvement_has_the_cause_that_its_undoing_would():
    (cause,) = explained(USUAL | {MASK: 9}, USUAL, -8).why
    assert cause.name == "mask"
    assert cause.low < cause.extra < cause.high < 0


def test_operators_explain_the_backward_pass():
    def side(copies):
        calls = {"# aten::mm on float32[4,4]": 3, "# aten::_to_copy on bfloat16[4,4]": copies}
        lines = {"lib.forward:x.to(dtype) # aten::_to_copy": copies}
        time = USUAL | {BACKWARD: 12 + copies}
        return {"time": time, "operator_calls": calls, "operator_time": calls, "operators": lines}

    (cause,) = explained(side(0), side(6), 6).why
    assert (cause.kind, cause.name) == ("operator", "aten::_to_copy on bfloat16[4,4]")
    assert (cause.code, cause.detail) == ("x.to(dtype)", "new, 0 → 6 calls per step")


def test_the_rank_that_works_is_named_and_not_the_one_that_waits_for_it():
    base = {("time", 0): USUAL, ("time", 1): USUAL}
    head = {("time", 0): USUAL | {BACKWARD: 20}, ("time", 1): USUAL | {MASK: 9}}
    assert [(c.name, c.process) for c in explained(base, head, 8).why] == [("mask", "rank 1")]


def test_a_loaders_worker_is_named_and_not_the_wait_for_it():
    wait, work = "main:for x in loader: > selectors.select:poll()", "load:image = decode(path)"
    base, head = ({"time": USUAL | {wait: n}, "worker_time": {work: 20 + n}} for n in (1, 9))
    assert [(c.name, c.process) for c in explained(base, head, 8).why] == [
        ("load", "loader workers")
    ]


def test_a_thread_that_only_sleeps_is_no_cause():
    head = {"time": USUAL | {MASK: 9}, "thread_time": {"watch:time.sleep(1)": 28}}
    assert names(explained({"time": USUAL, "thread_time": {}}, head, 8)) == ["mask"]


def test_packages_that_differ_are_listed_and_first_beside_their_cause():
    packages = [
        {"a": ("a", v), "lib": ("the-lib", v), "same": ("same", "1")} for v in ("1.0", "2.0")
    ]
    cause, *upgrades = explained(USUAL, USUAL | {MASK: 9}, 8, packages=packages).why
    assert cause.package == "the-lib 1.0 → 2.0"
    assert [(c.name, c.base, c.head) for c in upgrades] == [
        ("the-lib", "1.0", "2.0"),
        ("a", "1.0", "2.0"),
    ]


def test_a_recompilation_is_named_by_its_line():
    often, line = [0, 1] * (WINDOWS // 2), "main:w = step(w, rate) # compilation"
    base = {"time": USUAL, "compiles": {}, "compile_time": {}}
    head = {
        "time": USUAL,
        "compiles": {line: often},
        "compile_time": {line: [10 * n for n in often]},
    }
    (cause,) = explained(base, head, 5).why
    assert (cause.kind, cause.code) == ("compile", "w = step(w, rate)")
    assert 0.004 < cause.low < cause.extra < cause.high < 0.006


def test_a_line_that_only_calls_a_new_name_is_no_cause_beside_a_real_one():
    mixing = "main:y = model(x) > forward:h = self.mix(x) > mix:return attention(h) @ h"
    pooling = "main:y = model(x) > forward:return h.mean(1)"
    renamed = mixing.replace("mix", "blend").replace("attention", "scores")
    head = {BACKWARD: 12, renamed: 4, pooling.replace("h.mean", "h.sort()[0].mean"): 5.2}
    (cause,) = explained({BACKWARD: 12, mixing: 4, pooling: 0.2}, head, 5).why
    assert (cause.code, cause.extra) == ("return h.sort()[0].mean(1)", pytest.approx(0.005, 0.1))


def test_a_caller_that_leads_to_a_cause_comes_after_it():
    base = {"main:load() > lib.get:return self.rows[i] > lib.decode:open(file)": 0.2}
    head = {"main:load() > lib.get:return self.all(i) > lib.each:f(r) > lib.decode:open(file)": 8}
    head |= {"main:load() > lib.get:return self.all(i) > lib.each:f(r)": 1}
    assert names(explained(USUAL | base, USUAL | head, 8.8)) == ["decode", "each"]


def test_a_worker_that_nothing_waits_for_does_not_outrank_the_loops_own_cause():
    work = "load:image = decode(path)"
    base = {"time": USUAL, "worker_time": {work: 2}}
    head = {"time": USUAL | {MASK: 5}, "worker_time": {work: 15}}
    assert names(explained(base, head, 4)) == ["mask"]


def test_windows_in_which_the_profiler_slowed_the_operators_are_left_out():
    def side(calls, times):
        name = "# aten::mul on float32[4]"
        time = USUAL | {BACKWARD: 12 + 4 * calls}
        return {"time": time, "operator_calls": {name: calls}, "operator_time": {name: times}}

    (cause,) = explained(side(0, 0), side(1, [4] * 5 + [40] * 7), 4).why
    assert cause.head == pytest.approx(0.004, rel=0.1)


def test_an_operators_line_is_that_of_its_large_call_and_not_of_its_many_small_ones():
    def side(n):
        calls = {"# aten::_to_copy on int64[4,1024]": n, "# aten::_to_copy on int64[1]": 4 * n}
        lines = ("lib.mask:m.to(dtype) # aten::_to_copy", "lib.rope:i.float() # aten::_to_copy")
        return {
            "time": USUAL | {BACKWARD: 12 + 5 * n},
            "operator_calls": calls,
            "operator_time": dict(zip(calls, (5 * n, 0.01 * n), strict=True)),
            "operators": dict(zip(lines, (n, 4 * n), strict=True)),
            "allocated": dict(zip(lines, (16 * n, 0.001 * n), strict=True)),
        }

    assert explained(side(0), side(1), 5).why[0].code == "m.to(dtype)"


def holding(steady, leak=0):
    """MiB that are held after steps 5 and 45."""
    windows = [Window("memory", 1, 5), Window("memory", 5, 45)]
    tables = (steady | {"main:kept.append(y) # tensors": leak * each.last} for each in windows)
    sizes = dict(enumerate({site(text): size for text, size in t.items()} for t in tables))
    return Profile(windows, {("held", 0): sizes, ("peak", 0): sizes})


def memory_causes(metric, base, head, extra):
    result = Result("a", metric, "regression", "MiB", "lower", 300, 300 + extra, steps=(5, 200))
    why = explain_memory(result, Evidence(base, head, 0.02, None, 0.5)).why
    return [(cause.code, round(cause.extra)) for cause in why]


def test_a_leak_is_carried_to_the_last_step_and_memory_that_was_freed_a_line_later_is_no_cause():
    base = {"main:x = load() # start": 20, "main:net = Net() # start": 60}
    head = {"main:x = load() # start": 60, "main:net = Net() # start": 20}
    named = memory_causes("host_memory", holding(base), holding(head, leak=1), 200)
    assert named == [("kept.append(y)", 200)]


@pytest.mark.parametrize(("metric", "code"), [("host_memory", "load()"), ("gpu_memory", "Net()")])
def test_the_host_and_the_device_each_have_their_own_lines(metric, code):
    head = {"main:load() # tensors": 90, "main:Net() # tensors on the device": 90}
    assert memory_causes(metric, holding({}), holding(head), 90) == [(code, 90)]
