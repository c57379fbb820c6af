"""Revisions whose pins differ, and bisecting releases and upgrades."""

import pytest
from support.project import result
from support.stored import night, store_at
from support.wheels import ONE_ROUND, Environment, training

from trainpace import TrainpaceError, compare_revisions
from trainpace.history import search
from trainpace.history.bisect import bisect, bisect_package
from trainpace.history.check import check
from trainpace.report.comparison import headline
from trainpace.report.history import bisect_page

SUITE = '[benchmark.a]\ncommand = "python train.py"\n'
PROJECT = {"trainpace.toml": SUITE, "train.py": training("pace")}


def changed(project, before, after, **options):
    """One round shows what each side ran. A verdict needs a `budget`."""
    options = {"budget": ONE_ROUND, **options}
    project.commit(PROJECT | before)
    project.commit(after)
    return compare_revisions("HEAD~", "HEAD", project.options(schedule="launches", **options))


def pins(text):
    return {"requirements.txt": text}


def lock(**versions):
    entries = (f'[[package]]\nname = "{n}"\nversion = "{v}"\n' for n, v in versions.items())
    return {"uv.lock": "".join(entries)}


def ran(report, name="pace"):
    return [side.packages.get(name) for side in report.sides]


def test_each_side_gets_its_own_pins_by_default(project, environment):
    project.commit(PROJECT | pins("heavy==0.9\npace==1.1\n"))
    project.write(pins("heavy==0.9\npace==1.5\n"))
    before = environment.state()
    done = project.cli("compare")
    assert done.returncode == 1
    assert "packages that differ: pace 1.1 → 1.5" in done.stdout
    assert "bisect --package pace 1.1 1.5 -k a" in done.stdout
    assert environment.state() == before
    assert ran(compare_revisions(options=project.options(pins=False, budget=ONE_ROUND))) == [
        "1.0",
        "1.0",
    ]


@pytest.mark.parametrize("environment", ["pip"], indirect=True)
def test_a_setup_that_does_not_install_them_changes_nothing(project, environment):
    with_setup = {"trainpace.toml": f'setup = "true"\n{SUITE}'}
    assert ran(changed(project, lock(pace="1.0") | with_setup, lock(pace="1.5"))) == ["1.0", "1.5"]


@pytest.mark.parametrize("environment", ["pip"], indirect=True)
def test_what_setup_has_installed_gets_no_layer(project, environment, index):
    setup = 'setup = "uv pip install --no-deps -r requirements.txt"'
    before, after = (pins(index.wheels["pace", version].as_uri()) for version in ("1.1", "1.5"))
    report = changed(project, before | {"trainpace.toml": f"{setup}\n{SUITE}"}, after)
    assert ran(report) == ["1.1", "1.5"]
    assert "dependencies" not in [each.metric for each in report.results]
    assert not list(project.folder.rglob("layer"))


def test_environments_that_were_built_for_each_side_are_left_alone(project, environment, index):
    other = Environment(project.folder.parent / "other", [index.wheels["pace", "1.2"]])
    given = {"base_env": environment.folder, "head_env": other.folder}
    report = changed(project, pins("pace==1.1"), pins("pace==1.5"), budget=30, **given)
    assert (ran(report), report.verdict) == (["1.0", "1.2"], "unchanged")


def test_a_layer_never_brings_a_copy_of_the_code_under_test(project, environment, monkeypatch):
    own = {"pyproject.toml": '[project]\nname = "core"', "src/core/__init__.py": "SECONDS = 0"}
    monkeypatch.setenv("PYTHONPATH", str(project / "src"))
    script = {"train.py": training("pace", "core", "plugin")}
    report = changed(project, own | script | pins("plugin==1.0"), pins("plugin==2.0"))
    assert (ran(report, "plugin"), ran(report, "core")) == (["1.0", "2.0"], [None, None])
    assert not list((project / ".trainpace").rglob("core*"))


def test_a_wider_range_gets_what_a_fresh_install_would(project, environment):
    assert ran(changed(project, pins("pace<1.3"), pins("pace<2"))) == ["1.2", "1.6"]


def test_ranges_that_come_to_the_same_say_so(project, environment):
    report = changed(project, pins("pace>=0.9"), pins("pace>=1"))
    assert headline(report).endswith("but both sides ran pace 1.0, though their pins differ")


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (pins("pace==1.0"), pins("pace==7"), "pace 1.0 → 7: the head cannot install pace==7"),
        (pins("pace==1.0"), pins(""), "the head does not ask for it, but imported"),
        (pins("pace==1.0"), pins("<<<<<<< HEAD"), "requirements.txt: it cannot be read"),
        ({"Pipfile.lock": "1"}, {"Pipfile.lock": "2"}, "the change to Pipfile.lock"),
    ],
    ids=["uninstallable", "removed", "unreadable", "unknown"],
)
def test_what_was_not_measured_is_never_unchanged(project, environment, before, after, said):
    report = changed(project, before, after, budget=30)
    assert result(report).verdict == "unchanged"
    assert (report.verdict, report.exit_code(), report.exit_code(True)) == ("inconclusive", 0, 1)
    assert "a change of dependencies was not measured" in headline(report)
    assert said in result(report, "dependencies").cause
    assert "--base-env and --head-env" in result(report, "dependencies").cause


def test_a_list_for_development_brings_nothing_new_and_spoils_nothing(project, environment):
    docs = "requirements-docs.txt"
    before, after = {docs: "docs-tool==1.0"}, {docs: "docs-tool==2.0"}
    report = changed(project, before | pins("pace==1.0"), after | pins("pace==1.1"), budget=30)
    assert (ran(report), headline(report)) == (["1.0", "1.1"], "= unchanged: 1 case unchanged")
    assert "a does not import docs-tool 1.0 → 2.0" in report.notes
    assert not list(project.folder.rglob("docs_tool"))


def test_where_the_head_cannot_have_its_pin_the_base_goes_without_too(project, environment, index):
    environment.install(index.wheels["pace", "1.5"])
    report = changed(project, pins("pace==1.0"), pins("pace==7"))
    assert ran(report) == ["1.5", "1.5"]


def test_one_pin_that_does_not_install_leaves_the_others_measured(project, environment):
    report = changed(project, pins("pace==1.0"), pins("pace==1.1\nabsent==1"))
    assert ran(report) == ["1.0", "1.1"]
    assert "but absent none → 1 was not installed" in headline(report)


def test_confirming_clears_no_suspect_whose_pins_were_not_measured(project, environment):
    good = project.commit(PROJECT | pins("pace==1.0") | {".gitignore": ".trainpace"})
    commits = [good] * 6 + [project.commit(pins("pace==7"))]
    times = [0.1, 0.1001] * 3 + [0.2]
    nights = (night(n + 1, step_time=times[n], at={"commit": commits[n]}) for n in range(7))
    store_at(project / ".trainpace", nights)
    report = check(project.options(machine="lab", schedule="launches"), confirm=True)
    assert report.verdict == "regression"
    assert "but without pace 1.0 → 7" in result(report).warnings[-1]


def test_the_pins_of_another_folder_are_not_the_jobs(project, environment):
    file = "examples/old/requirements.txt"
    report = changed(project, {file: "pace==1.1"}, {file: "pace==1.5"})
    assert ran(report) == ["1.0", "1.0"]
    assert f"but pace 1.1 → 1.5 in {file} was not measured" in headline(report)


def test_a_token_of_the_forge_is_not_handed_to_a_pull_requests_pins(
    project, environment, monkeypatch
):
    monkeypatch.setenv("UV_INDEX_OWN_PASSWORD", "glpat-" + "a1" * 12)
    report = changed(project, pins("pace==1.0"), pins("pace==1.5"))
    assert ran(report) == ["1.0", "1.0"]
    assert "UV_INDEX_OWN_PASSWORD holds a token" in result(report, "dependencies").cause


# bisect --package


def releases(project, name, good, bad, **options):
    project.write({"train.py": training(name)})
    options = project.options(schedule="launches", **options)
    return bisect_package(name, good, bad, options, command="python train.py")


@pytest.mark.parametrize("environment", ["pip"], indirect=True)
def test_it_names_the_release_among_those_that_a_user_could_get(project, environment):
    project.write({"train.py": training("pace")})
    before = environment.state()
    found = project.json("bisect", "--package", "Pace", "v1.0", "2", "--command", "python train.py")
    assert (found["package"], found["release"], found["commit"]) == ("pace", "1.5", None)
    assert "+100.0%" in found["reason"]
    assert found["reason"].endswith("against 1.2")
    assert {trial["head"] for trial in found["trials"]}.isdisjoint(["1.3", "1.4rc1", "1.4.1"])
    assert environment.state() == before


def test_pre_releases_count_if_an_end_is_one(project, environment):
    assert releases(project, "pace", "1.1", "1.4rc1").release == "1.4rc1"


def test_releases_that_do_not_install_or_run_leave_a_range(project, environment):
    found = releases(project, "fragile", "1.0", "1.3")
    assert (found.release, found.candidates) == (None, ("1.1", "1.2", "1.3"))
    causes = {trial.head: trial.result.cause for trial in found.trials}
    assert "nowhere" in causes["1.1"]
    assert "ZeroDivisionError" in causes["1.2"]
    assert bisect_page(found).headline.startswith("? no release is named: it is one of the 3 rel")


def test_a_search_of_releases_resumes(project, environment, monkeypatch):
    measured, measure = [], search.Trials._measured

    def interrupted_once(self, purpose, base, head, *rest):
        measured.append(head)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return measure(self, purpose, base, head, *rest)

    monkeypatch.setattr(search.Trials, "_measured", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        releases(project, "pace", "1.2", "1.6")
    assert releases(project, "pace", "1.2", "1.6").release == "1.5"
    assert measured.count("1.6") == 1


@pytest.mark.parametrize(
    ("name", "good", "bad", "said"),
    [
        ("pace", "2.0", "1.0", "1.0 is older than 2.0"),
        ("pace", "1", "1.0", "the same release"),
        ("pace", "main", "2.0", "a version such as 1.2, not 'main'"),
        ("pace==1", "1.0", "2.0", "a name alone"),
        ("absent", "1.0", "2.0", "cannot list the releases of absent"),
        ("pace", "1.0", "7", "cannot install pace==7"),
    ],
)
def test_slips_in_a_search_of_releases_are_named(project, environment, name, good, bad, said):
    with pytest.raises(TrainpaceError, match=said):
        releases(project, name, good, bad)


# bisect, on a commit that moves many packages

OLD = {"core": "1.0", "other": "1.0", "pace": "1.0", "plugin": "1.0"}
USES_ALL = {"train.py": training(*OLD)}


@pytest.fixture
def locked(environment, index):
    for name, version in OLD.items():
        environment.install(index.wheels[name, version])


def upgraded(project, files, **versions):
    good = project.commit(PROJECT | USES_ALL | lock(**OLD))
    culprit = project.commit(lock(**OLD | versions) | files)
    found = bisect(good, "main", project.options(schedule="launches"))
    assert found.commit == culprit
    return found


def test_it_goes_on_to_the_package(project, locked):
    found = upgraded(project, {}, other="2.0", pace="1.5")
    assert (found.package, found.release) == ("pace", "1.5")
    page = bisect_page(found)
    assert page.headline.endswith("; the cause is pace 1.0 → 1.5")
    assert "bisect --package pace 1.0 1.5" in page.next_steps[-1].code


def test_packages_that_only_install_together_are_named_together(project, locked):
    found = upgraded(project, {}, core="2.0", other="2.0", pace="1.1", plugin="2.0")
    assert found.reason.endswith("core 1.0 → 2.0, plugin 1.0 → 2.0, which only install together")
    assert all(trial.outcome != "skipped" for trial in found.trials)


def test_no_package_is_blamed_for_the_commits_own_code(project, locked):
    slower = {"train.py": training(*OLD).replace('"step_time",', '"step_time", 0.1 +')}
    found = upgraded(project, slower, pace="1.1")
    assert found.packages == ()
    assert "it is as bad with the old releases" in found.notes[-1]
