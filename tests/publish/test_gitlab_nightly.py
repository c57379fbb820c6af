"""What is peculiar to GitLab's issues. test_nightly.py has the rules, which both services share."""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from publish.test_nightly import commit, fine, night, slower
from support.forge import PROJECT, Reply
from support.publishing import HOSTILE, Rendered, crashed, save, timed

from trainpace.model.causes import Cause
from trainpace.publish.gitlab import publish_gitlab

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/gitlab/nightly.yml"


@pytest.fixture
def env(gitlab):
    """A scheduled pipeline's."""
    return {
        "CI_API_V4_URL": f"{gitlab.url}/api/v4",
        "CI_PROJECT_ID": "42",
        "CI_PROJECT_URL": f"https://gitlab.invalid/{PROJECT}",
        "CI_PIPELINE_URL": f"https://gitlab.invalid/{PROJECT}/-/pipelines/900",
        "CI_JOB_TOKEN": "job-token-0123456789",
        "GITLAB_TOKEN": gitlab.TOKEN,
    }


@pytest.fixture
def publish(job, env):
    return lambda report, **more: publish_gitlab(report, replace(job.settings(**more), env=env))


def regressions(gitlab):
    return [issue for issue in gitlab.issues.values() if issue["title"].startswith("Regression")]


def notes_on(gitlab, issue):
    return [note["body"] for note in gitlab.comments(issue["iid"])]


def test_an_issue_is_opened_told_of_news_closed_and_reopened(gitlab, publish):
    for day in (2, 2, 3):
        done = publish(night(day, slower("a")))
    month, issue = gitlab.issues.values()
    assert (done.passed, done.error, issue["labels"]) == (False, None, ["trainpace"])
    assert done.url == f"{month['web_url']}#note_{gitlab.comments(1)[-1]['id']}"
    assert f"/{PROJECT}/-/compare/{commit(1)}...{commit(2)}" in issue["description"]
    assert "/-/pipelines/900" in issue["description"]
    assert (len(notes_on(gitlab, month)), gitlab.sent(r"PUT .*/issues/\d+$")) == (2, [])
    assert "Still open: #2" in notes_on(gitlab, month)[-1]

    states = []
    for day, result in enumerate([slower("a", culprit="d" * 40), fine("a"), slower("a")], 4):
        publish(night(day, result))
        states.append(issue["state"])
    assert states == ["opened", "closed", "opened"]
    starts = [note.split()[0] for note in notes_on(gitlab, issue)]
    assert starts == ["Bisecting", "Closing:", "Reopening:"]

    issue["state"] = "closed"  # by a person
    publish(night(1, slower("a"), slower("b"), month=6))
    assert [each["state"] for each in gitlab.issues.values()] == ["closed", "closed", "opened"]
    assert len(notes_on(gitlab, issue)) == 3


def test_ours_are_found_on_later_pages_and_without_their_label_and_copies_are_not(gitlab, publish):
    publish(night(2, slower("a")))
    month, issue = gitlab.issues.values()
    copies = [
        gitlab.add_issue("Copy", one["description"], 2, ["trainpace"]) for one in (month, issue)
    ]
    issue["labels"].clear()
    for _ in range(120):
        gitlab.add_issue("Another job's", None, 1, ["trainpace"])
    publish(night(3, fine("a")))
    assert (issue["state"], len(notes_on(gitlab, month))) == ("closed", 2)
    assert [(one["state"], notes_on(gitlab, one)) for one in copies] == [("opened", [])] * 2


def test_another_accounts_token_starts_anew(gitlab, publish):
    publish(night(2, slower("a")))
    publish(night(3, slower("a")), token=gitlab.OTHER_TOKEN)
    assert [issue["author"]["id"] for issue in regressions(gitlab)] == [1, 3]


@pytest.mark.parametrize("after", [False, True])
def test_lost_answers_open_no_second_issue_and_say_nothing_twice(gitlab, publish, after):
    gitlab.fail("POST .*/issues$", Reply(429, "Retry later", {"Retry-After": 30}))
    gitlab.fail("POST .*/issues$", "drop", times=2, after=after)
    assert publish(night(2, slower("a"))).error is None
    gitlab.fail(r"PUT .*/issues/\d+$", Reply(502), times=5)
    assert "gave up" in publish(night(3, fine("a"))).error
    publish(night(3, fine("a")))
    month, issue = gitlab.issues.values()
    assert issue["state"] == "closed"
    assert (len(notes_on(gitlab, month)), len(notes_on(gitlab, issue))) == (2, 1)


def test_no_text_of_a_user_runs_a_quick_action_or_mentions_anyone(gitlab, publish):
    def explained(text):
        cause = Cause("function", text, text, 0.001, 0.009, "s", 0.007, 0.009)
        result = slower(text, culprit="d" * 40, machine=text)
        return replace(result, cause=text, warnings=(text,), why=(cause,))

    texts = [*HOSTILE, "x\r/close", "```\n/close", "@all", "@.group", "@_bot", "&#64;all"]
    for chosen in (texts[:12], texts):  # the others come in a note
        results = [*map(explained, chosen), *(crashed(f"{t}.", cause=t, tail=(t,)) for t in chosen)]
        assert (
            publish(replace(night(2, *results), notes=tuple(texts), command="/close")).error is None
        )
    publish(night(3, *(fine(text, history=explained(text).history) for text in texts)))
    (issue,) = regressions(gitlab)
    posted = [issue["description"], *notes_on(gitlab, issue), *notes_on(gitlab, gitlab.issues[1])]
    assert (len(posted), gitlab.quick_actions) == (5, [])
    prose = "".join(Rendered(text).prose for text in posted)
    assert "@\u2060.group" in prose
    assert not re.search(r"@[\w.]", prose)


def test_a_title_fits_and_refers_to_nothing(gitlab, publish):
    result = replace(slower("@all #12 !4 ~bug &#64;all " + "x" * 200), metric="m" * 50)
    assert publish(night(2, result), name="n" * 100).error is None
    (issue,) = regressions(gitlab)
    assert len(issue["title"]) == 255
    assert not re.search(r"[@#!~&]\w", issue["title"])


def test_a_dry_run_needs_no_token_and_strict_holds(gitlab, env, publish):
    env.clear()
    where = {"project": PROJECT, "api_url": f"{gitlab.url}/api/v4", "dry_run": True}
    preview = publish(night(2, slower("a")), **where).preview
    assert f"{gitlab.url}/{PROJECT}/-/compare/" in preview
    doubted = night(2, timed("a", "inconclusive"))
    assert [publish(doubted, strict=on, **where).passed for on in (False, True)] == [True, False]
    assert gitlab.requests == []


@pytest.mark.parametrize(
    ("unset", "settings", "message"),
    [
        ("GITLAB_TOKEN", {}, "CI_JOB_TOKEN cannot post notes or issues"),
        ("", {"token": "read-api-token-0123456789"}, "api scope"),
        ("CI_PROJECT_ID", {}, "--project"),
        ("", {"project": "43"}, "check the project"),
    ],
)
def test_a_mistake_is_named_and_the_verdict_stands(gitlab, env, publish, unset, settings, message):
    env.pop(unset, None)
    done = publish(night(2, slower("a")), **settings)
    assert (message in done.error, done.passed, gitlab.issues) == (True, False, {})


def test_a_project_without_issues_is_told_so(gitlab, publish):
    gitlab.has_issues = False
    assert "issues must be turned on" in publish(night(2, fine("a"))).error


def test_the_example_publishes_and_gates_and_unconfirmed_opens_the_issue(gitlab, env, project):
    script = "\n".join(yaml.safe_load(EXAMPLE.read_text())["nightly:publish"]["script"])
    report, env = (
        save(night(2, slower("a", confirmed=None)), project / "report.json"),
        os.environ | env,
    )
    done = subprocess.run(["bash", "-ec", script], cwd=project.folder, env=env, check=False)
    assert (done.returncode, len(gitlab.comments(1)), regressions(gitlab)) == (1, 1, [])
    assert project.cli("publish", "gitlab", report, "--unconfirmed", env=env).returncode == 0
    assert "not measured again" in regressions(gitlab)[0]["description"]
