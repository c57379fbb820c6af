"""The ready suites. Each is run for real in its small size, on a few of its cases."""

import importlib
import json
import shlex
import shutil
from pathlib import Path

import pytest

from trainpace.model.case import fill
from trainpace.suite.load import load_suite
from trainpace.workloads import command

pytest.importorskip("torch")

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SUITES = ("pr-gate", "nightly", "sync", "precision", "scaling")


def settings_of(case):
    _, _, module, *arguments = shlex.split(fill(case.command, case.params))
    workload = importlib.import_module(module).WORKLOAD
    return workload, command.settings_from(
        workload, command.parser_for(workload).parse_args(arguments)
    )


@pytest.mark.parametrize("name", SUITES)
def test_every_case_is_a_valid_job_and_the_small_suite_mirrors_the_full(name):
    shapes = []
    for file, size in (("trainpace.toml", "full"), ("small.toml", "small")):
        shapes.append(set())
        for case in load_suite(EXAMPLES / name / file).cases:
            workload, settings = settings_of(case)
            assert (settings.size, settings.steps) == (size, case.steps)
            for axis in case.params.keys() - {"nodes", "devices"}:
                assert str(getattr(settings, axis)) == case.params[axis]
            shapes[-1].add(
                (workload.name, *case.params, settings.sync, settings.mode, settings.framework)
            )
    assert shapes[0] == shapes[1]


def test_the_gate_has_a_minimum_for_each_case_and_limits_at_batch_16():
    cases = load_suite(EXAMPLES / "pr-gate/trainpace.toml").cases
    ours = [case for case in cases if case.params["framework"] == "torch"]
    assert sorted(case.min_speedup for case in ours)[::9] == [0.95, 1.18]
    limited = [case for case in cases if case.metrics["step_time"].limits]
    assert limited == [case for case in ours if case.params["batch"] == "16"]


@pytest.mark.parametrize("file", ["trainpace.toml", "small.toml"])
def test_speed_up_gates_the_scaling_suite(file):
    largest = load_suite(EXAMPLES / "scaling" / file).cases[-1]
    assert largest.metrics["speedup"].gates


@pytest.fixture
def small(project):
    """Runs a command on a copy of a suite, which lies in its project as it does in this one."""

    def run(name, *arguments):
        shutil.copytree(EXAMPLES / name, project / "examples" / name)
        return project.cli(*arguments, "--suite", f"examples/{name}/small.toml", "--format", "json")

    return run


def finished_runs(done):
    assert done.returncode == 0, done.stderr + done.stdout
    runs = json.loads(done.stdout)["runs"]
    for run in runs:
        assert run["status"] == "ok"
        for metric in ("step_time", "data_time", "throughput", "loss", "host_memory"):
            assert run["metrics"][metric]["value"] > 0
    return [run["metrics"] for run in runs]


def test_the_gate_against_a_rival(small, project, paddle_env):
    (project / ".venv").mkdir()
    (project / ".venv/paddle").symlink_to(paddle_env)
    brief = ("--budget", "1s", "--steps", "8", "--schedule", "launches")
    done = small("pr-gate", "compare", "--by", "framework", "-k", "batch=16,devices=1", *brief)
    assert done.returncode in (0, 1), done.stderr  # which of the two depends on the machine
    report = json.loads(done.stdout)
    (speed,) = (result for result in report["results"] if result["speed"])
    assert speed["speedup"] > 0
    limits = {limit["kind"]: limit["value"] for limit in speed["limits"]}
    assert limits == {"min_speedup": 1.05, "limit": 1}
    assert done.returncode == any(limit["state"] == "broken" for limit in speed["limits"])


def test_the_nightly_matrix(small):
    resnet = "batch=8,data=jpeg,devices=2,mode=eager"
    clicks = "batch=512,devices=1,mode=compiled"
    assert (
        len(finished_runs(small("nightly", "run", "-k", resnet, "-k", clicks, "--no-counts"))) == 2
    )


def test_all_reduce_against_reduce(small):
    flags = ("-k", "devices=2", "--steps", "3", "--seed", 1, "--no-counts")
    one, other = finished_runs(small("sync", "run", *flags))
    assert len(one["loss"]["values"]) == 3
    assert one["loss"]["values"] == pytest.approx(other["loss"]["values"], abs=0.01)


def test_fp32_against_fp16(small):
    fp32, fp16 = finished_runs(
        small("precision", "run", "-k", "channels-last", "--steps", 3, "--no-counts")
    )
    assert fp32["loss"]["values"] != fp16["loss"]["values"]


def test_speed_up_of_the_largest_cluster(small):
    done = small("scaling", "scale", "--rounds", "1", "-k", "nodes=3")
    assert done.returncode == 0, done.stderr + done.stdout
    points = json.loads(done.stdout)["points"]
    assert [point["nodes"] for point in points] == [1, 3]
    for point in points:
        assert point["speedup"] == pytest.approx(point["throughput"] / points[0]["throughput"])
