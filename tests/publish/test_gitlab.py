import os
from dataclasses import replace

import pytest
from support.forge import PROJECT, Reply
from support.publishing import HEAD, HOSTILE, LATER, Rendered, comparison, crashed, save, timed

from trainpace.publish.gitlab import publish_gitlab

SLOWER, FINE = comparison(timed("resnet")), comparison(timed("resnet", "unchanged"))


@pytest.fixture
def env(gitlab):
    return {
        "CI_API_V4_URL": f"{gitlab.url}/api/v4",
        "CI_PROJECT_ID": "43",  # a fork
        "CI_MERGE_REQUEST_PROJECT_ID": "42",
        "CI_MERGE_REQUEST_IID": "7",
        "CI_COMMIT_SHA": "e" * 40,
        "CI_MERGE_REQUEST_SOURCE_BRANCH_SHA": HEAD,
        "CI_PIPELINE_ID": "900",
        "CI_JOB_TOKEN": "job-token-0123456789",
        "GITLAB_TOKEN": gitlab.TOKEN,
    }


@pytest.fixture
def publish(job, env):
    return lambda report, **more: publish_gitlab(report, replace(job.settings(**more), env=env))


def test_ours_is_updated_on_page_three_and_a_copy_is_untouched(gitlab, publish):
    for _ in range(230):
        gitlab.add_note("added 1 commit", system=True)
    done = publish(SLOWER)
    assert done.url.endswith(f"/merge_requests/7#note_{gitlab.notes[-1]['id']}")
    gitlab.notes[0].update(body=gitlab.notes[-1]["body"], system=False)
    assert publish(FINE).error is None
    assert len(gitlab.notes) == 231
    assert (gitlab.notes[0]["body"][4], gitlab.notes[-1]["body"][4]) == ("✗", "=")


def test_flags_alone_are_enough(gitlab, project):
    flags = ["--project", PROJECT, "--mr", 7, "--api-url", f"{gitlab.url}/api/v4"]
    env = {**os.environ, "GITLAB_TOKEN": gitlab.TOKEN}
    done = project.cli("publish", "gitlab", save(SLOWER, project / "r.json"), *flags, env=env)
    assert (done.returncode, len(gitlab.notes)) == (0, 1)


def test_the_label_accepts_a_slowdown_and_no_crash(gitlab, publish):
    assert not publish(SLOWER).passed
    gitlab.merge_request["labels"] = ["accept-slowdown"]
    assert publish(SLOWER).passed
    assert not publish(comparison(timed("a"), crashed("b"))).passed


def test_an_older_pipeline_leaves_the_note_alone(gitlab, publish):
    gitlab.merge_request["sha"] = LATER
    publish(FINE, commit=LATER)
    publish(SLOWER)
    assert [note["body"][4] for note in gitlab.notes] == ["="]


def test_no_name_runs_a_quick_action(gitlab, publish):
    results = [crashed(name, cause=name, tail=(name,)) for name in HOSTILE]
    publish(comparison(*results, notes=tuple(HOSTILE), command="/merge"))
    assert (len(gitlab.notes), gitlab.quick_actions) == (1, [])


def test_a_note_has_more_room_and_still_a_limit(gitlab, publish):
    publish(comparison(*(timed(f"{n}{'x' * 190}") for n in range(4000))))
    (note,) = gitlab.notes
    shown = note["body"].count("**✗ regression**")
    assert shown > 1000
    assert f"{4000 - shown:,} more rows left out" in note["body"]


def test_rate_limits_and_lost_answers(gitlab, job, publish):
    gitlab.fail("GET .*/notes", Reply(429, "Retry later", {"Retry-After": 30}))
    gitlab.fail("POST", Reply(502), after=True)
    assert publish(SLOWER).error is None
    assert (job.waits[0], len(gitlab.notes), len(gitlab.sent("POST"))) == (30, 1, 1)


@pytest.mark.parametrize(
    ("unset", "settings", "message"),
    [
        ("GITLAB_TOKEN", {}, "CI_JOB_TOKEN cannot post"),
        ("", {"token": "job-token-0123456789"}, "CI_JOB_TOKEN cannot post"),
        ("", {"token": "read-api-token-0123456789"}, "api scope"),
        ("CI_MERGE_REQUEST_IID", {}, "--mr"),
        ("", {"number": 8}, "check the project and the number"),
    ],
)
def test_a_mistake_is_named_and_the_verdict_stands(gitlab, env, publish, unset, settings, message):
    env.pop(unset, None)
    done = publish(SLOWER, **settings)
    assert message in done.error
    assert (done.passed, gitlab.notes) == (False, [])


def test_a_dry_run_takes_the_pipelines_labels(gitlab, env, publish):
    env["CI_MERGE_REQUEST_LABELS"] = "bug,accept-slowdown"
    assert Rendered(publish(SLOWER, dry_run=True).preview).rows[0][1] == "! accepted"
    assert gitlab.requests == []
