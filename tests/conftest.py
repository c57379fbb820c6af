import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support.project import Project

TESTS = Path(__file__).resolve().parent
SHARED = TESTS.parents[1] / "shared"
# Left in place, a CI job's own variables would make every test's repository a pull request.
AMBIENT = ("TRAINPACE_", "GITHUB_", "CI_", "GIT_", "RANK", "PYTHONPATH")

# --quick leaves out three kinds of test: those that start a process other than git, and these two.
# Files that need an extra, a server or a browser, or in which most tests run a job or git:
HEAVY_FILES = (
    "bisect/test_edited_suite",
    "bisect/test_repository",
    "cloud/",
    "dependencies/test_layers",
    "dependencies/test_revisions",
    "docs/test_benchmarks",
    "execute/test_gpu_memory",
    "execute/test_launch",
    "execute/test_signals",
    "hooks/",
    "publish/",
    "ranks/test_local_ranks",
    "ranks/test_on_",
    "revisions/test_build",
    "revisions/test_cache_folder",
    "revisions/test_edited_suite",
    "revisions/test_worktrees",
    "safety/test_files",
    "safety/test_no_secret_leaves",
    "store/test_sync",
    "track/test_confirm",
    "track/test_main_line",
    "track/test_no_false_pass",
    "track/test_renamed_machines",
    "turns/test_players",
    "web/",
    "workloads/",
)
# Tests that simulate, fuzz or read sample data for long, by a part of their name:
LONG_TESTS = re.compile(
    r"""postgres | properties | samples\.py | real_logs | error_rate | test_hopping | 500_cases
    | seldom | rarely | false_alarms | test_noise_ | once_in_64 | test_any_ | test_no_damage
    | out_of_all_proportion | a_bad_record | a_month_of_oneflow | wherever_it_is | comes_and_goes
    | labelled_series | after_every_round | many_quiet_series | real_repeats | under_a_fixed_seed
    | only_a_real_change | is_resolved_is_caught | a_step_is_found_once | a_fall_of_a_tenth
    | oneflows_nightly | as_often_as_it_says | is_no_hang | test_by_size | no_staircase | one_digit
    | first_logged_after | certain_sooner | do_not_starve | from_its_first_night | a_slow_drift
    | a_large_write | by_two_routes | goes_wrong_late | a_saved_csv | test_doubt_is_refused""",
    re.VERBOSE,
)
# These files take longest. They start first, so that no worker is left alone with one at the end.
# The order keeps Ray's clusters apart, since a raylet gives up if it is starved as it starts.
FIRST = ("cloud/test_whole_runs", "cloud/test_endings", "web/", "workloads/", "ranks/test_on_")


@pytest.fixture(autouse=True, scope="session")
def _own_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(AMBIENT)]:
            patch.delenv(name)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        for role in ("AUTHOR", "COMMITTER"):
            patch.setenv(f"GIT_{role}_NAME", "test")
            patch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
        yield


@pytest.fixture(autouse=True, scope="session")
def _children_have_default_signals():
    """`nohup` and a script's `&` ignore signals that tests send. A child inherits that, but not a
    handler, so a handler that does nothing leaves only pytest itself deaf to them."""
    sent = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM, signal.SIGTSTP)
    for number in sent:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def project(tmp_path):
    """An empty folder. Its name has a space, as users' folders do."""
    return Project(tmp_path / "my project")


@pytest.fixture
def shared_data():
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED / "data"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests that are quick and light")


def pytest_configure(config):
    if config.getoption("quick"):
        sys.addaudithook(_skip_if_it_starts_a_process)


def _skip_if_it_starts_a_process(event, arguments):
    """So that nobody has to mark the tests that launch a job, a server or trainpace itself."""
    is_start = event == "subprocess.Popen" and "PYTEST_CURRENT_TEST" in os.environ
    if is_start and Path(os.fsdecode(arguments[0])).name != "git":
        pytest.skip("--quick starts no process but git")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.is_relative_to(TESTS):
        name = f"{collection_path.relative_to(TESTS).as_posix()}/"
        return name.startswith(HEAVY_FILES) or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if not LONG_TESTS.search(item.nodeid)]
    items.sort(key=_place_in_order)


def _place_in_order(item):
    name = item.nodeid.removeprefix("tests/")
    return next((at for at, start in enumerate(FIRST) if name.startswith(start)), len(FIRST))


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on every test's name, and bytes can hold the time, as gzip's do."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skip hides a missing install, so it fails. Only the sample data is optional."""
    report = yield
    must_run = os.environ.get("CI") and not item.config.getoption("quick")
    if report.skipped and must_run and "shared" not in str(report.longrepr):
        report.outcome = "failed"
    return report
