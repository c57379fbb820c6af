"""--base-with and --head-with, by real installers on an index of small wheels."""

import base64
import functools
import http.server
import shlex
import threading

import pytest
from support.project import Project, result
from support.wheels import ONE_ROUND, Environment, Index, build_wheel, source_folder, training

from trainpace import TrainpaceError, compare_commands, compare_revisions
from trainpace.model.options import Progress

BOTH = pytest.mark.parametrize("environment", ["pip", "uv"], indirect=True)


class Heard(Progress):
    def __init__(self):
        self.lines = []

    def say(self, text):
        self.lines.append(text)


def compare(project, *head_with, command="python train.py", **options):
    if not (project / "train.py").exists():
        project.write({"train.py": training("pace")})
    options = project.options(head_with=head_with, budget=ONE_ROUND, **options)
    return compare_commands([command], options)


def layers(project):
    return sorted((project / ".trainpace/cache/builds").glob("trainpace-*"))


@pytest.mark.parametrize("environment", ["pip"], indirect=True)
def test_an_upgrade_is_measured_over_the_environment_which_stays_as_it_was(project, environment):
    project.write({"train.py": training("pace", "heavy")})
    before = environment.state()
    arguments = ("compare", "--command", "python train.py", "--head-with", "pace==1.5")
    report = project.json(*arguments, exit_code=1)
    assert report["verdict"] == "regression"
    assert [side["name"] for side in report["sides"]] == [
        "python train.py",
        "python train.py with pace==1.5",
    ]
    assert [side["packages"] for side in report["sides"]] == [
        {"heavy": "1.0", "pace": "1.0"},
        {"heavy": "1.0", "pace": "1.5"},
    ]
    assert report["packages"] == [{"name": "pace", "base": "1.0", "head": "1.5"}]
    assert environment.state() == before
    assert not list(project.folder.rglob("heavy*"))

    again = project.cli(*arguments)
    assert "using the cached layer" in again.stderr
    assert "packages that differ: pace 1.0 → 1.5" in again.stdout
    step = "trainpace bisect --package pace 1.0 1.5 --metric step_time --command 'python train.py'"
    assert step in again.stdout


@pytest.mark.parametrize(
    "command",
    [
        "{python} train.py",
        "launch train.py",
        "{launch} train.py",
        "PYTHONPATH=. python -I train.py",
    ],
)
def test_the_layer_reaches_the_job_however_it_starts(project, environment, monkeypatch, command):
    paths = {"python": environment.python, "launch": environment.folder / "bin/launch"}
    if "{" in command:  # then it is not the environment on PATH
        Environment(project.folder.parent / "active").activate(monkeypatch)
    command = command.format(**{name: shlex.quote(str(path)) for name, path in paths.items()})
    report = compare(project, "pace==1.1", command=command, base_with=["pace==1.5"])
    assert result(report).change == pytest.approx(-0.5)


def test_a_script_that_only_the_layer_has_is_on_the_path(project, environment):
    (environment.folder / "bin/launch").unlink()
    report = compare(project, "pace==1.5", command="launch train.py", base_with=["pace==1.1"])
    assert result(report).change == pytest.approx(1)


@BOTH
def test_a_wheel_a_folder_and_a_git_url_of_the_installed_version_are_told_from_it(
    project, environment, tmp_path
):
    source = Project(source_folder(tmp_path / "source", "pace", "1.0", 0.3))
    commit = source.commit({})
    build_wheel(project / "dist", "pace", "1.0", 0.2)
    before = environment.state()
    forms = {
        "dist/pace-1.0-py3-none-any.whl": (1.0, "1.0 (build "),
        "../source": (2.0, "1.0 (build "),
        f"git+{source.folder.as_uri()}": (2.0, f"1.0 (commit {commit[:10]})"),
    }
    for spec, (change, release) in forms.items():
        report = compare(project, spec)
        assert result(report).change == pytest.approx(change)
        assert report.sides[1].packages["pace"].startswith(release)
    assert environment.state() == before


def test_a_layer_is_made_again_when_what_it_came_from_has_moved(project, environment, tmp_path):
    source = Project(source_folder(tmp_path / "source", "pace", "9", 0.2))
    source.commit({})
    specs = [str(source.folder), f"pace @ git+{source.folder.as_uri()}@main"]

    def changes():
        heard = Heard()
        found = [result(compare(project, spec, progress=heard)).change for spec in specs]
        return found, sum("cached layer" in line for line in heard.lines)

    assert changes() == (pytest.approx([1, 1]), 0)
    assert changes() == (pytest.approx([1, 1]), 2)
    source_folder(source.folder, "pace", "9", 0.3)
    source.commit({})
    assert changes() == (pytest.approx([2, 2]), 0)


def test_a_range_means_its_newest_release_of_today(project, environment, tmp_path, monkeypatch):
    index = Index(tmp_path / "growing")
    index.use(monkeypatch)
    for version in ("1.1", "1.2"):
        index.add("pace", version, 0.2)
        assert compare(project, "pace").sides[1].packages["pace"] == version


def test_one_revision_serves_both_sides(project, environment):
    suite = '[benchmark.a]\ncommand = "python train.py"\n'
    commit = project.commit({"trainpace.toml": suite, "train.py": training("pace")})
    project.write({"train.py": "work in progress"})
    report = compare_revisions("main", options=project.options(head_with=["pace==1.5"]))
    assert report.verdict == "regression"
    assert [(side.name, side.commit) for side in report.sides] == [
        ("main", commit),
        ("main with pace==1.5", commit),
    ]
    assert "both sides are the same code" not in report.notes


@pytest.mark.parametrize(
    ("environment", "specs", "reason"),
    [
        ("pip", ["pace==7"], "No matching distribution found for pace==7"),
        ("pip", ["pace==3.0", "other==2.0"], "pace 3.0 depends on other<1"),
        ("uv", ["absent"], "absent was not found"),
        ("uv", ["pace==3.0", "other==2.0"], "unsatisfiable"),
        ("uv", ["pace @ git+file:///no/such/repository"], "Git operation failed"),
    ],
    indirect=["environment"],
)
def test_what_cannot_be_installed_has_its_reason_and_leaves_nothing(
    project, environment, specs, reason
):
    with pytest.raises(TrainpaceError, match=f"(?s)cannot install .*{reason}"):
        compare(project, *specs)
    assert layers(project) == []


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("--index-url=http://127.0.0.1:9", "not one requirement"),
        ("-r requirements.txt", "not one requirement"),
        ("pace==1.5\n--pre", "not one requirement"),
        ("pace==1.5 --pre", "not a requirement"),
        ("pace==1.5; touch made", "not a requirement"),
        ("$(touch made)", "not a requirement"),
        ("pace=1.5", "not a requirement"),
        ("", "not one requirement"),
        ("./absent.whl", "there is no"),
        ("requirements.txt", "a list of requirements"),
    ],
)
def test_a_requirement_is_never_an_option_or_shell_text(project, spec, said):
    with pytest.raises(TrainpaceError, match=said):
        compare(project, spec)
    assert [path.name for path in project.folder.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("script", "command", "said"),
    [
        (training("heavy").replace("heavy.SECONDS", "0.1"), "python", "did not import pace 1.5"),
        (
            "\n    import sys; sys.path.insert(0, {site!r})" + training("pace"),
            "python",
            "imported pace 1.0, not 1.5",
        ),
        (training("pace"), "PYTHONPATH=. '{python}'", "cannot tell whether .* ran with pace 1.5"),
    ],
    ids=["unused", "shadowed", "unseen"],
)
def test_a_side_that_did_not_run_what_was_asked_is_refused(
    project, environment, script, command, said
):
    project.write({"train.py": script.format(site=str(environment.site))})
    with pytest.raises(TrainpaceError, match=said):
        compare(project, "pace==1.5", command=f"{command} train.py".format(**vars(environment)))


def test_asking_for_what_is_installed_is_no_plain_pass(project, environment):
    assert result(compare(project, "pace==1.0")).caveats == ("both sides ran pace 1.0",)
    assert layers(project) == []


def test_a_requirement_that_breaks_an_imported_package_is_noted(project, environment, index):
    for name in ("core", "plugin"):
        environment.install(index.wheels[name, "1.0"])
    project.write({"train.py": training("pace", "core", "plugin")})
    assert "plugin requires core==1.0, and the head has 2.0" in compare(project, "core==2.0").notes


@pytest.mark.parametrize("environment", ["pip"], indirect=True)
def test_the_environments_own_index_is_used_and_its_password_is_kept_nowhere(
    project, environment, index, monkeypatch
):
    password = "s3cr3t-Of-The-Index"

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            expected = "Basic " + base64.b64encode(f"me:{password}".encode()).decode()
            super().do_GET() if self.headers["Authorization"] == expected else self.send_error(401)

        def log_message(self, *_):
            pass

    handler = functools.partial(Guarded, directory=index.folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://me:{password}@127.0.0.1:{server.server_port}"
        # An empty list of other sources, and a place to install to that must be overruled.
        settings = f"[global]\nindex-url = {url}\nextra-index-url =\nfind-links =\nconstraint =\n"
        (environment.folder / "pip.conf").write_text(f"{settings}target = {environment.site}\n")
        monkeypatch.delenv("PIP_INDEX_URL")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(environment.folder / "absent"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        before = environment.state()
        reports = [
            compare(project, spec)
            for spec in ("pace==1.5", f"{url}/pace/{index.wheels['pace', '1.6'].name}")
        ]
        with pytest.raises(TrainpaceError, match="404") as refusal:
            compare(project, f"{url}/pace/pace-7-py3-none-any.whl")
        server.shutdown()
    assert [result(report).change for report in reports] == pytest.approx([1, 1])
    assert environment.state() == before
    assert password not in f"{reports} {refusal.value}"
    for file in filter(lambda path: path.is_file(), project.folder.rglob("*")):
        assert password.encode() not in file.read_bytes(), file
