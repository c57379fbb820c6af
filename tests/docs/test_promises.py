"""Everything in promised.toml still works. It is tried from outside, as a user's script would."""

import importlib
import json
import re
import tomllib
from pathlib import Path

import pytest
from support.isolated import isolated
from support.project import prints_time

import trainpace

ROOT = Path(__file__).resolve().parents[2]
PROMISED = tomllib.loads(Path(__file__).with_name("promised.toml").read_text())
WORKLOADS = [name for name in PROMISED["workloads"] if name != "all"]
EVERY_KEY = """
    setup = "make"
    setup_inputs = ["src"]
    link = ["data"]
    env = { A = "1" }

    [benchmark.net]
    command = "python train.py {batch}"
    matrix = { batch = [1, 2, 4], devices = [1] }
    exclude = [{ batch = 2 }]
    env = { B = "{batch}" }
    venv = [{ value = "env", when = { batch = 1 } }]
    samples_per_step = "{batch}"
    steps = 10
    duration = "1m"
    timeout = "5m"
    min_speedup = 0.9
    launcher = "none"
hooks = false

    [benchmark.net.metric.throughput]
    pattern = 'rate (\\S+)'
    unit = "samples/s"
    better = "higher"
    summary = "mean"
    scope = "total"
    tolerance = "3%"
    limit = { value = 5, when = { batch = 4 } }
    gate = true
"""


def lacking(words, present):
    return sorted(set(words.split()) - set(present))


def flags_in(help_text):
    """Those that head a line, and not those that a description mentions."""
    heads = re.findall(r"^ {2}(-.*?)(?: {2}|$)", help_text, re.MULTILINE)
    return re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(heads))


def objects_at(value, path):
    if isinstance(value, list):
        return [found for item in value for found in objects_at(item, path)]
    if not isinstance(value, dict):
        return []
    if not path:
        return [value]
    return objects_at(list(value.values()) if path[0] == "*" else value.get(path[0]), path[1:])


@pytest.fixture
def keeps_keys(command):
    """Runs a command, and requires the promised keys of every object in its JSON."""

    def run(name, *arguments, exit_code=0):
        text = command(name, *arguments, "--format", "json", exit_code=exit_code)
        document = json.loads(text)
        assert document["schema"] == 1
        for path, keys in PROMISED["json"][name].items():
            objects = objects_at(document, [part for part in path.split(".") if part])
            assert objects, f"{name} gave no {path}"
            assert [lacking(keys, each) for each in objects] == [[]] * len(objects), path
        return document

    return run


@pytest.mark.parametrize("name", PROMISED["flags"])
def test_commands_take_their_flags(command, name):
    assert not lacking(PROMISED["flags"][name], flags_in(command(*name.split(), "--help")))


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_take_their_flags(command, name):
    flags = flags_in(command("--help", module=f"trainpace.workloads.{name}"))
    assert not lacking(f"{PROMISED['workloads']['all']} {PROMISED['workloads'][name]}", flags)


def test_python_names():
    for module, names in PROMISED["python"].items():
        assert all(callable(getattr(importlib.import_module(module), n)) for n in names.split())
    for name, attributes in PROMISED["attributes"].items():
        public = getattr(trainpace, name)
        assert not lacking(attributes, [*dir(public), *public.__dataclass_fields__]), name


def test_suite_keys(project, keeps_keys):
    project.write({"trainpace.toml": EVERY_KEY})
    top = tomllib.loads((project / "trainpace.toml").read_text())
    benchmark = top["benchmark"]["net"]
    tables = {"top": top, "benchmark": benchmark, "metric": benchmark["metric"]["throughput"]}
    for table, keys in PROMISED["suite"].items():
        assert not lacking(keys, tables[table])
    small, large = keeps_keys("list")["cases"]
    assert (small["case"], large["case"]) == ("net[batch=1,devices=1]", "net[batch=4,devices=1]")
    assert large["hooks"] is False
    (rate,) = (metric for metric in large["metrics"] if metric["metric"] == "throughput")
    assert (rate["tolerance"], rate["gate"], len(rate["limits"])) == (0.03, True, 1)


def test_the_actions_inputs_and_outputs():
    action = pytest.importorskip("yaml").safe_load((ROOT / "action.yml").read_text())
    for part, names in PROMISED["action"].items():
        assert not lacking(names, action[part])


def test_json_of_logs_and_their_report(project, command, keeps_keys):
    limit = '[benchmark.a]\ncommand = "-"\nmetric.step_time.limit = "1 s"'
    project.write({"trainpace.toml": limit})
    for side, wait in (("base", 0.0101), ("head", 0.0601)):
        line = f"loss 0.5 step_time {0.1 + wait:.5f} data_time {wait:.5f}"
        log = "".join(f"step {step} {line}\n" for step in range(20))
        project.write({f"{side}/{repeat}.log": log for repeat in range(3)})
    keeps_keys("read", "base/0.log")
    sides = ("--log", "base", "--log", "head", "--suite", "trainpace.toml")
    report = keeps_keys("compare", *sides, exit_code=1)
    (project / "report.json").write_text(json.dumps(report))
    keeps_keys("publish", "github", "report.json", "--dry-run")


@pytest.fixture
def nights(project, keeps_keys):
    """Two sizes of a benchmark over twenty nights. The larger one is slower from night 13 on."""
    rows = [
        f"2026-03-{night:02},{night:040x},net[devices={devices}],step_time,{value},ms"
        for night in range(1, 21)
        for devices in (1, 2)
        for value in [100 + night % 3 / 10 + 20 * (devices == 2 and night > 12)]
    ]
    project.commit({"nights.csv": "\n".join(["time,commit,case,metric,value,unit", *rows])})
    keeps_keys("import", "nights.csv")


def test_json_of_a_history(nights, keeps_keys):
    keeps_keys("check", exit_code=1)
    keeps_keys("changes")
    keeps_keys("scale", "--stored")
    keeps_keys("accept", "net", "--why", "intended")
    keeps_keys("exclude", "--date", "2026-03-02")
    keeps_keys("history")
    keeps_keys("rename", "net", "network")
    keeps_keys("sync")


def test_json_of_real_launches(project, keeps_keys):
    suite = '[benchmark.a]\ncommand = "python train.py"'
    good = project.commit({"trainpace.toml": suite, "train.py": prints_time("0.1")})
    bad = project.commit({"train.py": prints_time("0.2")})
    keeps_keys("run")
    keeps_keys("calibrate", "--budget", "1s", "--schedule", "launches")
    assert keeps_keys("bisect", good, bad, "--schedule", "launches")["commit"] == bad


@isolated
def test_json_of_cloud_clusters(keeps_keys):
    with pytest.importorskip("moto").mock_aws(), pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL")  # moto answers within this process
        ec2 = pytest.importorskip("boto3").client("ec2", "us-east-1")
        tags = [{"Key": key, "Value": "a"} for key in ("trainpace-cluster", "ray-cluster-name")]
        ec2.run_instances(
            ImageId="ami-12345678",
            MinCount=1,
            MaxCount=1,
            TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
        )
        keeps_keys("clusters", "--region", "us-east-1")


def test_the_dashboards_routes(nights, project):
    pytest.importorskip("fastapi")
    import httpx
    from support.dashboards import serving

    with serving(project) as address:
        paths = httpx.get(f"{address}openapi.json", trust_env=False).json()["paths"]
    routes = {re.sub(r"{.*?}", "ID", path): item["get"] for path, item in paths.items()}
    for route, names in PROMISED["api"].items():
        parameters = routes[f"/api/{route}"].get("parameters", ())
        assert not lacking(names, [parameter["name"] for parameter in parameters]), route
