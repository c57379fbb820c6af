import os
import re
import socket
import subprocess
import sys

import httpx
import pytest
from support.dashboards import client, commit, entry, items, store_of

from trainpace.model.errors import TrainpaceError
from trainpace.repo.git import Repo
from trainpace.web.commits import commit_links

PAGES = ("index", "changes", "compare", "rivals", "scaling", "runs")
TOKEN = "ghp_" + "a1B2" * 9


def test_it_listens_on_loopback_and_only_reads(served, nightly):
    stamp = store_of(nightly).stamp()
    with httpx.Client(base_url=served, trust_env=False, timeout=120) as web:
        for path in ("", "api/check", "assets/page.js", "nope", "openapi.json"):
            policy = web.get(path).headers["content-security-policy"]
            assert "default-src 'none'; script-src 'self';" in policy
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            assert web.request(method, "api/runs").status_code == 405
        head = web.head("")
        assert (head.status_code, head.content) == (200, b"")
        assert web.get("", headers={"host": "rebound.invalid"}).status_code == 400
        page = web.get("")
        script = web.get(re.search(r'script src="([^"]+)', page.text)[1])
        assert page.headers["cache-control"] == "no-store"
        assert "immutable" in script.headers["cache-control"]
    assert store_of(nightly).stamp() == stamp


@pytest.mark.parametrize(
    ("bound", "host", "status"),
    [
        ("127.0.0.1", "localhost:9000", 200),
        ("127.0.0.1", "[::1]:8000", 200),
        ("127.0.0.1", "Pace.Example:443", 200),
        ("127.0.0.1", "localhost.rebound.invalid", 400),
        ("127.0.0.1", "127.0.0.1.rebound.invalid", 400),
        ("127.0.0.1", "rebound.invalid@localhost", 400),
        ("127.0.0.1", "192.0.2.1", 400),
        ("127.0.0.1", "", 400),
        ("192.0.2.1", "192.0.2.1:8000", 200),
        ("192.0.2.1", "rebound.invalid", 400),
    ],
)
def test_only_its_own_host_names_are_answered(project, bound, host, status):
    api = client(project, bound, ["pace.example"])
    assert api.get("/api/series", headers={"host": host}).status_code == status


def test_an_empty_project_says_what_to_run_and_new_runs_need_no_restart(project):
    api = client(project)
    for page in PAGES:
        assert "<code>trainpace " in api.get(f"/{page}.html").text
    for path in ("check", "changes", "series", "runs", "commits", "scaling"):
        assert items(api, path) == []
    assert api.get("/api/check").json()["verdict"] is None
    assert list(project.folder.iterdir()) == []

    store_of(project).add(entry("late", night, 1 + night % 2 / 1000) for night in range(9))
    assert "1 case unchanged" in api.get("/").text
    store_of(project).add(entry("late", night, 1.3) for night in range(9, 12))
    assert "regression: step_time of late is" in api.get("/").text
    assert len(items(api, "changes")) == 1

    suite = '[benchmark.late]\ncommand = "x"\nmetric.step_time.tolerance = "50%"\n'
    project.write({"trainpace.toml": suite})
    assert items(api, "check")[0]["verdict"] == "unchanged"
    project.write({"trainpace.toml": "[benchmark"})
    broken = api.get("/")
    assert (broken.status_code, "trainpace.toml" in broken.text) == (503, True)
    project.write({"trainpace.toml": suite})
    assert api.get("/").status_code == 200


def test_no_file_outside_the_stores_logs_is_served(project, tmp_path):
    store, outside = store_of(project), tmp_path / "outside.log"
    logs = store.location.logs
    logs.mkdir()
    outside.write_text("private")
    (logs / "link.log").symlink_to(outside)
    (logs / "folder.log").mkdir()
    os.mkfifo(logs / "pipe.log")
    (logs / "own.log").write_text(f"\x1b[1mstep 1\x1b[0m {TOKEN}\n10%\r100% <b>\n")
    paths = [str(outside), os.path.relpath(outside, logs), "../trainpace.db", "a\0.log"]
    paths += [str(logs / name) for name in ("link.log", "folder.log", "pipe.log")]
    bad = [entry("a", 0, 1.0, log=path, ranks=({"rank": 0, "log": path},)) for path in paths]
    moved = entry("a", 0, 1.0, log="/elsewhere/logs/own.log")
    store.add([*bad, moved])
    api = client(project)
    for one in bad:
        assert api.get(f"/api/runs/{one.uid}/log").status_code == 404
        assert api.get(f"/api/runs/{one.uid}/log?rank=0").status_code == 404
        assert "It is not in this store" in api.get(f"/runs/{one.uid}.html").text
        assert ".log" not in api.get(f"/api/runs/{one.uid}").text
    log = api.get(f"/api/runs/{moved.uid}/log")
    assert log.headers["content-type"].startswith("text/plain")
    assert log.text == "step 1 ***\n10%\r100% <b>\n"
    assert "step 1 ***\n100% &lt;b&gt;" in api.get(f"/runs/{moved.uid}.html").text
    for path in ("..%2F..%2Fapp.py", "%2e%2e", "..%5Capp.py"):
        assert api.get(f"/assets/{path}").status_code == 404


def test_a_token_that_a_crash_printed_is_on_no_page(project):
    crash = entry("a", 1, {}, status="failed", cause=f"401 for {TOKEN}", tail=(TOKEN,))
    store_of(project).add([entry("a", 0, 1.0), crash])
    api = client(project)
    series = items(api, "series")[0]["id"]
    paths = ["", "compare.html", f"runs/{crash.uid}.html", f"series/{series}.html", "api/check"]
    paths += [f"api/runs/{crash.uid}", f"api/compare?base={commit(0)}&head={commit(1)}"]
    for path in [*paths, f"api/series/{series}"]:
        text = api.get(f"/{path}").text
        assert ("401 for ***" in text, TOKEN in text) == (True, False), path


def test_a_missing_page_is_a_page_that_still_finds_its_style(project):
    store_of(project).add([entry("a", 0, 1.0), entry("a", 1, 1.0)])
    api = client(project)
    for path in ("/nope", "/series/nope.html", "/a/b/c/", "/compare.html?base=<b>&head=x<b>"):
        answer = api.get(path)
        assert (answer.status_code, "<b>" in answer.text) == (404, False)
        style = re.search(r'stylesheet" href="([^"]+)', answer.text)[1]
        assert answer.url.join(style).path == "/assets/dashboard.css"


@pytest.mark.parametrize(
    ("remote", "link"),
    [
        ("https://forge.invalid/a/b.git", "https://forge.invalid/a/b/commit/"),
        ("https://ci:s3cret@forge.invalid:8443/a/b/", "https://forge.invalid:8443/a/b/commit/"),
        (f"http://{TOKEN}@forge.invalid/a/b?token=x", "http://forge.invalid/a/b/commit/"),
        ('https://forge.invalid/a/"><b>', "https://forge.invalid/a/%22%3E%3Cb%3E/commit/"),
        ("https://ci:12/34@forge.invalid/a/b", None),
        ("git@forge.invalid:a/b.git", None),
        ("javascript://forge.invalid/%0Aalert(1)", None),
        ("/srv/git/b.git", None),
    ],
)
def test_commits_link_to_web_remotes_without_credentials(project, remote, link):
    project.git("init")
    project.git("remote", "add", "origin", remote)
    assert commit_links(Repo(project.folder)) == link
    if link is None:
        with pytest.raises(TrainpaceError, match="--repo-url must be"):
            commit_links(None, remote)


def test_a_port_that_is_taken_is_an_error(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = project.cli("serve", "--port", taken.getsockname()[1])
    assert done.returncode == 2
    assert "Address already in use; choose another" in done.stderr


@pytest.mark.parametrize(("absent", "command"), [("fastapi", "serve"), ("bokeh", "site out")])
def test_a_missing_extra_gives_its_install_command(project, absent, command):
    program = f"import sys; sys.modules['{absent}'] = None; import trainpace.__main__"
    done = subprocess.run(
        [sys.executable, "-c", program, *command.split()],
        cwd=project.folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 2
    assert "pip install '.[web]'" in done.stderr
    assert list(project.folder.iterdir()) == []
