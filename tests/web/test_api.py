import json

import pytest
from pydantic import TypeAdapter
from support import dashboards as made
from support.dashboards import client, commit, entry, items, store_of
from support.postgres import postgres_server

from trainpace.history.changes import changes
from trainpace.history.check import check
from trainpace.report.documents import json_text, report_document
from trainpace.report.history import changes_document
from trainpace.web.api import api_routes


@pytest.fixture(scope="module")
def api(nightly):
    return client(nightly)


def as_sent(document):
    return json.loads("".join(json_text(document)))


def test_the_verdicts_are_those_of_check_and_changes(api, nightly):
    expected = as_sent(report_document(check(nightly.options())))
    for result in expected["results"]:
        result["side_by_side"] = False
        del result["log"]  # a path on the server
    assert items(api, "check") == expected["results"]
    assert api.get("/api/check?limit=1").json()["verdict"] == expected["verdict"] == "failed"
    assert items(api, "changes") == as_sent(changes_document(changes(nightly.options())))["changes"]
    (worse,) = items(api, "series", verdict="regression")
    assert (worse["case"], worse["metric"]) == (made.SLOWED, "step_time")
    (step,) = api.get(f"/api/series/{worse['id']}").json()["changes"]
    assert step["commit"] == commit(31)


def test_every_answer_fits_its_schema(api):
    ids = {name: items(api, name)[0]["id"] for name in ("series", "runs", "comparisons")}
    query = {"base": commit(38), "head": commit(39), "by": "framework"}
    routes = [route for route in api_routes(None).routes if route.response_model]
    assert len(api.get("/openapi.json").json()["paths"]) == len(routes) + 1  # the log is text
    for route in routes:
        path = route.path.format(id=ids.get(route.path.split("/")[2]))
        document = api.get(path, params=query).json()
        assert document.get("items", True), path
        TypeAdapter(route.response_model).validate_python(document)


@pytest.mark.parametrize(("path", "limit"), [("series?metric=loss", 3), ("runs?case=gpt", 20)])
def test_next_leads_through_every_item_once(api, path, limit):
    whole = api.get(f"/api/{path}").json()
    name, query = path.split("?")
    found, following = [], f"?{query}&limit={limit}"
    while following:
        page = api.get(f"/api/{name}{following}").json()
        assert len(page["items"]) <= limit < page["total"]
        found, following = found + page["items"], page["next"]
    assert found == whole["items"]
    assert len(found) == whole["total"]


def test_points_have_their_runs_and_a_crash_has_no_number(api):
    (series,) = items(api, "series", q=made.CRASHED, metric="step_time")
    points = items(api, f"series/{series['id']}/points")
    assert [one["commit"] for one in points] == list(map(commit, range(made.NIGHTS)))
    assert [n for n, one in enumerate(points) if one["value"] is None] == [17, 39]
    assert sum(one["low"] <= (one["value"] or 0) <= one["high"] for one in points) >= 32
    run = api.get(f"/api/runs/{points[3]['runs'][0]}").json()
    assert run["metrics"]["step_time"]["value"] == points[3]["value"]
    assert len(run["metrics"]["loss"]["values"]) == 120


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/series?limit=0", 422),
        ("/api/series?limit=1001", 422),
        ("/api/runs?offset=-1", 422),
        ("/api/runs?offset=99999999999999999999", 422),
        ("/api/series?verdict=great", 422),
        ("/api/compare?base=abcd", 422),
        (f"/api/compare?base={commit(1)}&head={commit(1)[:8]}", 422),
        (f"/api/compare?base={commit(1)}&head=--all", 404),
        ("/api/series/nope/points", 404),
        ("/api/runs/%00%ff'", 404),
        ("/api/runs?commit=%00", 404),
        ("/api/rivals?by=nope", 404),
        ("/api/nope", 404),
    ],
)
def test_a_bad_request_is_told_why(api, path, status):
    answer = api.get(path)
    assert answer.status_code == status
    assert answer.json()["detail"]


def test_postgresql_gives_the_same_answers(project, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    entries = [entry(f"a[x={x}]", night, 1.0 + x) for night in range(2) for x in (0, 1)]
    entries += [
        entry("a[x=0]", n, 1.0, mainline=False, seconds=9, seed=1, side=str(n)) for n in (0, 1)
    ]
    with postgres_server() as server:
        answers = []
        for place in (server.new_place(), str(tmp_path / "store")):
            made.Store(made.Location.of(place)).add(entries)
            api = client(project, store=place, machine=made.MACHINE.name)
            query = {"base": commit(0), "head": commit(1), "commit": commit(1), "by": "x"}
            answers.append([items(api, path, **query) for path in ("runs", "compare", "rivals")])
            assert "1 to 6 of 6" in api.get("/runs.html").text
            assert api.get("/api/runs/%00").status_code == 404
    assert answers[0] == answers[1]
    assert list(map(len, answers[0])) == [3, 2, 1]


def test_k_and_machine_hide_the_other_runs_everywhere(project):
    other = entry("kept", 0, 1.0, machine=made.Machine(label="other"))
    kept, hidden = entry("kept", 0, 1.0), entry("hidden", 1, 1.0)
    store_of(project).add([kept, hidden, other])
    api = client(project, keywords=["kept"], machine=made.MACHINE.name)
    assert [one["id"] for one in items(api, "runs")] == [kept.uid]
    assert items(api, "runs", case="hidden") == []
    for one in (hidden, other):
        assert api.get(f"/runs/{one.uid}.html").status_code == 404
    assert "hidden" not in api.get("/runs.html").text.partition("<main")[2]
