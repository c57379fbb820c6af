"""scale and run, from a suite or from the store to the report."""

import csv
import io
import json
from xml.etree import ElementTree

import pytest
from support.scripted_pool import ScriptedPool

from trainpace import Run, run_suite
from trainpace.history.stored import history
from trainpace.importers.importing import import_paths
from trainpace.measure.run import scale_suite
from trainpace.measure.scale import stored_scaling
from trainpace.measure.starter import list_suite
from trainpace.model.errors import TrainpaceError
from trainpace.model.outcomes import ScalingOverrides
from trainpace.report.formats import render

SUITE = '[benchmark.vgg]\ncommand = "python train.py"\nmatrix = { devices = [4, 1, 2] }\n'
TIMES = {1: 1.0, 2: 1.1, 4: 1.25}


def script(job, now):
    return {"step_time": TIMES[job.case.devices]}


def scale(project, more="", script=script, overrides=None, **options):
    project.write({"trainpace.toml": SUITE + more})
    pool = ScriptedPool(script, 2)
    return scale_suite(project.options(pool=pool, **options), overrides=overrides)


def stored_speedups(project):
    return [(one.case, one.value) for one in history(project.options(), "speedup")]


def text(found, format_name):
    return "".join(render(found).text(format_name))


def imported(project, *rows):
    lines = ["time,commit,case,machine,value,metric,unit"]
    lines += [f"2024-01-{row},throughput,samples/s" for row in rows]
    project.write({"history.csv": "\n".join(lines) + "\n"})
    import_paths([project / "history.csv"], project.options())


def test_real_ranks_from_the_command_line(project):
    train = """
        import os
        world = int(os.environ["WORLD_SIZE"])
        time = 0.1 if world == 1 else 0.125
        for step in range(1, 11):
            print(f"step {step} loss 1 step_time {time} throughput {8 * world / time} samples/s")
    """
    project.write({"trainpace.toml": SUITE.replace("4, ", ""), "train.py": train})
    one, two = project.json("scale", "--rounds", 3)["points"]
    assert (one["case"], one["speedup"], one["throughput"]) == ("vgg[devices=1]", 1, 80)
    keys = ("nodes", "devices", "throughput", "speedup", "efficiency", "low", "high")
    assert [two[key] for key in keys] == pytest.approx([1, 2, 128, 1.6, 0.8, 1.6, 1.6])
    assert stored_speedups(project) == [("vgg[devices=2]", pytest.approx(1.6))] * 3
    assert stored_scaling(project.options()).curves[0].points[1].speedup == pytest.approx(1.6)


def test_every_format_holds_the_curve(project):
    found = scale(project)
    table = text(found, "terminal")
    assert table.startswith("3.20× on 4 devices, 80% efficient")
    assert "80.0%  ███████████████████▎····│" in table
    assert "| 1n4g | 5 |" in text(found, "markdown")
    assert "speed-up over 1n1g" in text(found, "html")
    rows = list(csv.DictReader(io.StringIO(text(found, "csv"))))
    assert [float(row["speedup"]) for row in rows] == pytest.approx([1, 2 / 1.1, 3.2])
    assert ElementTree.fromstring(text(found, "junit")).get("failures") == "0"


@pytest.mark.parametrize(("budget", "launches"), [(1, 1), (8.5, 3)])
def test_a_budget_cuts_the_launches_but_every_size_has_one(project, budget, launches):
    found = scale(project, budget=budget)
    assert [point.launches for point in found.curves[0].points] == [launches] * 3
    assert "fewer than 5 launches" in found.notes[0]


def test_a_chosen_size_brings_its_baseline(project):
    found = scale(project, keywords=["devices=4"])
    assert [point.label for point in found.curves[0].points] == ["1n1g", "1n4g"]
    with pytest.raises(TrainpaceError, match="only baselines"):
        scale(project, keywords=["devices=1"])


def test_a_suite_of_one_size_is_told_what_to_add(project):
    project.write({"trainpace.toml": '[benchmark.a]\ncommand = "true"'})
    with pytest.raises(TrainpaceError, match=r"devices = \[1, 2\]"):
        scale_suite(project.options())


def test_a_failed_baseline_is_explained_and_stores_no_speedup(project):
    def broken(job, now):
        crash = Run(job.case.name, "oom", cause="out of memory", tail=("boom",))
        return crash if job.case.devices == 1 else script(job, now)

    found = scale(project, script=broken)
    assert found.exit_code() == 1
    assert "since the baseline, 1n1g, failed" in text(found, "terminal")
    assert [point["speedup"] for point in json.loads(text(found, "json"))["points"]] == [None] * 3
    assert stored_speedups(project) == []


def test_a_flag_that_changes_the_reading_keeps_it_out_of_the_history(project):
    found = scale(project, overrides=ScalingOverrides("strong"))
    assert found.curves[0].points[2].speedup == pytest.approx(0.8)
    assert "was not stored" in found.notes[0]
    assert stored_speedups(project) == []


@pytest.mark.parametrize(("least", "exit_code"), [(3, 0), (3.5, 1)])
def test_run_stores_the_speedup_and_holds_it_to_its_limit(project, least, exit_code):
    limit = (
        f"[benchmark.vgg.metric.speedup]\nlimit = {{ value = {least}, when = {{ devices = 4 }} }}"
    )
    project.write({"trainpace.toml": SUITE + limit})
    pool = ScriptedPool(script, 2)
    found = run_suite(project.options(pool=pool))
    assert found.exit_code() == exit_code
    assert [run.value("speedup") for run in found.runs] == pytest.approx([3.2, None, 2 / 1.1])
    assert dict(stored_speedups(project)) == pytest.approx(
        {"vgg[devices=4]": 3.2, "vgg[devices=2]": 2 / 1.1}
    )
    assert scale(project, limit).exit_code() == exit_code


def test_run_never_takes_another_size_for_the_baseline(project):
    project.write({"trainpace.toml": SUITE + "[benchmark.vgg.metric.speedup]"})
    pool = ScriptedPool(script, 2)
    found = run_suite(project.options(pool=pool, keywords=["devices=2", "devices=4"]))
    assert "its baseline, vgg[devices=1], was left out" in found.notes[0]
    assert stored_speedups(project) == []


@pytest.mark.parametrize(("entry", "gate"), [("", False), ("[benchmark.vgg.metric.speedup]", True)])
def test_list_shows_where_it_gates(project, entry, gate):
    project.write({"trainpace.toml": SUITE + entry})
    rules = [case.metrics.get("speedup") for case in list_suite(project.options()).cases]
    assert [rule and rule.gate for rule in rules] == [gate, None, gate]


def test_stored_runs_are_of_the_newest_commit_that_has_two_sizes(project):
    imported(
        project,
        *("01,aaaaaaa,bert_N1C1,v100,100", "01,aaaaaaa,bert_N4C32,v100,50"),
        *("02,bbbbbbb,bert_N1C1,v100,100", "02,bbbbbbb,bert_N4C32,v100,75"),
        *("03,ccccccc,bert_N1C1,v100,500", "03,ccccccc,bert_N4C32,a100,900"),
    )
    (curve,) = stored_scaling(project.options()).curves
    point = curve.points[1]
    assert (point.nodes, point.devices, point.speedup) == (4, 8, pytest.approx(24))
    assert (curve.source, curve.warnings) == ("bbbbbbb, 2024-01-02, v100", ())
    assert stored_scaling(project.options(), last=5).curves[0].points[1].launches == 2


def test_sizes_of_other_machines_and_commits_are_never_joined_silently(project):
    imported(project, "01,aaaaaaa,a_1n1g,v100,100", "02,bbbbbbb,a_1n8g,a100,90")
    machines, commits = scale_suite(project.options()).curves[0].warnings
    assert "different machines: a100; v100" in machines
    assert "no two of its sizes ran at one commit" in commits


def test_nothing_to_show_is_an_error_that_makes_no_store(project):
    with pytest.raises(TrainpaceError, match=r"no trainpace\.toml, and .* 1n8g"):
        scale_suite(project.options())
    assert list(project.folder.iterdir()) == []


def test_oneflows_nightly_history(project, shared_data):
    import_paths([shared_data / "histories/oneflow_nightly.csv"], project.options())
    curves = {curve.name: curve for curve in stored_scaling(project.options(), last=99).curves}
    assert len(curves) == 11
    resnet = curves["ResNet50_graph_dlperf_cpudecode_FP32_b256"].points[1]
    assert 7.7 < resnet.low < resnet.speedup < resnet.high < 8
    wide = curves["WDL_ddp_dlperf_vs2322444_devs16_hun2_b131072"]
    assert (wide.mode, wide.points[1].speedup) == ("strong", pytest.approx(7.2, abs=0.3))
