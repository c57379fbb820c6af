"""`check --confirm --cluster`, with no Ray and no AWS.

The payload and the events are real. The head is a folder, and its workers are scripted.
"""

import contextlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.project import result
from support.scripted import ScriptedExecutor
from track.nights import noisy, store_runs

from trainpace import TrainpaceError
from trainpace.cloud import head, remote_run
from trainpace.cloud.event_log import decode_event
from trainpace.history.check import check
from trainpace.measure import remote, session
from trainpace.model.machine import Machine, Usage
from trainpace.repo.git import Repo
from trainpace.store.database import Location
from trainpace.store.store import Store

SMALL, LARGE = Machine("Graviton", 4), Machine("Graviton", 16)
USAGE = Usage(setup=3.0, measuring=2.0)
SUITE = '[benchmark.net]\ncommand = "train"\n[benchmark.wide]\ncommand = "train"\n'


class Workers(ScriptedExecutor):
    """A case takes the seconds in the file of its name. As on Ray, its lease is its machine."""

    def __init__(self):
        super().__init__(
            lambda job, _: {"step_time": float((job.site.folder / job.case.name).read_text())}
        )
        self.machines = {"net": SMALL, "wide": SMALL}

    def lease(self, nodes, devices, case):
        self.machine = lambda: self.machines[case.name]
        return contextlib.nullcontext(self)


class Cloud:
    """Stands in for `CloudCluster` and its launcher. The head's program runs in this process."""

    def __init__(self, home):
        self.home, self.workers = home, Workers()
        self.launcher, self.check, self.warning = self, None, None
        self.meter = SimpleNamespace(usage=lambda: USAGE, add_launch=lambda *_: None)
        self.started, self.is_up = [], False
        self.parts_in_time = None  # after that many, its time is over

    def __call__(self, launch, *_):
        self.started.append((launch.limit, launch.image))
        return self

    @contextlib.contextmanager
    def running(self):
        self.is_up = True
        try:
            yield
        finally:
            self.is_up = False

    def upload(self, file, _):
        shutil.copy(file, self.home / "trainpace-payload.tar")

    def run(self, _, __, ___, take):
        with contextlib.chdir(self.home):
            head.work()
        parts = 0
        for line in head.LOG_FILE.read_bytes().splitlines():
            if parts == self.parts_in_time:
                raise TrainpaceError("the cluster reached its time limit\n  and says more")
            take(line)
            parts += decode_event(line)[1] == "part"

    def has_files_of(self, commit):
        return bool(Repo(self.home / "trainpace-run/project").ask("show", f"{commit}:net"))


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    folder = tmp_path / "head/trainpace-run"
    folder.mkdir(parents=True)
    cloud = Cloud(folder.parent)
    for name in ("HOME", "RAY_TMPDIR"):
        monkeypatch.setenv(name, str(cloud.home))
    for name in ("TRAINPACE_SEND", "RAY_USAGE_STATS_ENABLED"):  # the head sets them
        monkeypatch.setenv(name, "0")
    places = {"_FOLDER": folder, "_CACHE": folder / "cache", "LOG_FILE": folder / "events"}
    for name, path in places.items():
        monkeypatch.setattr(head, name, path)
    file = SimpleNamespace(path="aws.yaml", config={"auth": {}}, node_configs=[], max_workers=1)
    for name, fake in {
        "read_cluster_file": lambda *_: file,
        "make_launch_config": lambda _, limit, image, *__: SimpleNamespace(
            limit=limit, image=image, notes=["a note of the launch"]
        ),
        "CloudCluster": cloud,
    }.items():
        monkeypatch.setattr(remote_run, name, fake)
    monkeypatch.setattr(remote, "require_extra", lambda launching: None)
    monkeypatch.setattr(session, "open_pool", lambda *_: contextlib.nullcontext(cloud.workers))
    return cloud


def good_commits(project, suite=SUITE):
    project.write({"trainpace.toml": suite, "wide": "0.1"})
    return [project.commit({"net": f"0.1{'0' * n}"}) for n in range(4)]


def ran(project, commits, case="net", last=0.13, machine=SMALL):
    values = noisy([0.1, last], [len(commits) - 1, 1])
    places = [{"commit": commit, "machine": machine} for commit in commits]
    store_runs(
        project, [({"step_time": v}, at) for v, at in zip(values, places, strict=True)], case
    )


def checked(project, **how):
    settings = {"cluster": Path("aws.yaml"), "command_line": "trainpace check", "budget": 600}
    return check(project.options(explain=False, **settings), **how)


def test_one_cluster_confirms_clears_and_finds_a_culprit_on_a_merged_branch(project, cloud):
    good = good_commits(project)
    project.git("switch", "-c", "side", good[1])
    culprit = project.commit({"wide": "0.13"})
    project.commit({"other": ""})
    project.git("switch", "main")
    project.git("merge", "side", "-m", "merge")
    newest = project.commit({})
    ran(project, [*good, newest], "wide")
    ran(project, [*good, newest], "net")

    report = checked(project, bisect=True, time_limit=900, image="team/train")
    assert (cloud.started, cloud.is_up) == ([(900, "team/train")], False)
    wide, net = (result(report, case=case) for case in ("wide", "net"))
    assert (wide.verdict, wide.history.confirmed, wide.history.culprit) == (
        "regression",
        True,
        culprit,
    )
    assert (net.verdict, net.history.confirmed) == ("unchanged", False)
    assert (report.usage, report.notes[-1]) == (USAGE, "a note of the launch")
    assert [cloud.has_files_of(commit) for commit in good] == [False, True, False, True]

    store = Store(Location.of(str(project / ".trainpace")))
    reports = store.reports()
    assert len(reports) > 2
    assert [stored.bisection.commit for stored in reports if stored.bisection] == [culprit]
    assert all(stored.bisection or store.rounds(stored.uid)[0].runs for stored in reports)
    assert {(s.report.command, s.report.usage) for s in reports} == {("trainpace check", None)}
    assert len(list(store.entries())) == 10 + len(cloud.workers.jobs)


@pytest.mark.parametrize("first", ["net", "wide"])
def test_each_case_is_held_against_its_own_workers(project, cloud, first):
    """Neither the head's hardware nor another case's clears a suspect."""
    (second,) = {"net", "wide"} - {first}
    cloud.workers.machines = {first: SMALL, second: LARGE}
    commits = [*good_commits(project), project.commit({})]
    for case in (first, second):
        ran(project, commits, case)
    report = checked(project, confirm=True)
    assert result(report, case=first).verdict == "unchanged"
    assert result(report, case=second).verdict == "regression"
    assert f"on {LARGE.name}, not on {SMALL.name}" in result(report, case=second).warnings[-1]
    assert cloud.started == [(600 + 3600, None)]


@pytest.mark.parametrize(
    ("parts", "confirmed", "warning"),
    [(0, None, "not measured again"), (1, True, "no commit is named")],
)
def test_what_was_found_before_the_time_limit_stands(project, cloud, parts, confirmed, warning):
    ran(project, [*good_commits(project), project.commit({"net": "0.13"})])
    cloud.parts_in_time = parts
    report = checked(project, bisect=True)
    net = result(report, case="net")
    assert (report.exit_code(), report.usage, net.history.confirmed) == (1, USAGE, confirmed)
    assert net.warnings[-1] == f"{warning}: the cluster reached its time limit"
    assert report.notes[-1].endswith("and says more")
    assert len(Store(Location.of(str(project / ".trainpace"))).reports()) == parts


def test_no_cluster_starts_with_nothing_to_launch(project, cloud):
    commits = [*good_commits(project), project.commit({})]
    ran(project, commits, last=0.1)
    assert checked(project, bisect=True).usage is None
    ran(project, commits, "imported")
    ran(project, [*commits[:4], project.commit({"trainpace.toml": "not a suite"})], "wide")
    project.write({"trainpace.toml": SUITE})
    report = checked(project, bisect=True)
    for case in ("imported", "wide"):
        assert "not measured again" in result(report, case=case).warnings[-1]
    assert (report.usage, cloud.started) == (None, [])


def test_only_a_suspect_has_to_fit_in_the_cluster(project, cloud):
    suite = SUITE + "matrix = { nodes = [2] }\n"
    commits = [*good_commits(project, suite), project.commit({})]
    ran(project, commits)
    assert result(checked(project, confirm=True), case="net").history.confirmed is False
    ran(project, commits, "wide[nodes=2]")
    with pytest.raises(TrainpaceError, match="needs 2 nodes"):
        checked(project, confirm=True)
    assert len(cloud.started) == 1


def test_its_flags_need_each_other(project):
    done = project.cli("check", "--cluster", "aws.yaml")
    assert (done.returncode, "add --confirm or --bisect" in done.stderr) == (2, True)
    with pytest.raises(TrainpaceError, match="need --cluster FILE"):
        check(project.options(), confirm=True, image="team/train")
