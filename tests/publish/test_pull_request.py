import json
import os
from dataclasses import replace

import pytest
from support.forge import BOT, REPO, Reply
from support.publishing import HEAD, LATER, comparison, crashed, save, timed

from trainpace import TrainpaceError

SLOWER, FINE = comparison(timed("resnet")), comparison(timed("resnet", "unchanged"))


def test_a_broken_gate_is_published_as_comment_summary_status_and_outputs(job, github):
    done = job.publish(SLOWER)
    assert (done.passed, done.error, done.warnings) == (False, None, [])
    assert job.comments[0].startswith("### ✗ regression")
    assert job.summary.startswith("### ✗ regression")
    url = github.comments(job.number)[0]["html_url"]
    status = {"sha": HEAD, "state": "failure", "context": "trainpace", "target_url": url}
    description = "regression: step_time of resnet is 12.0% worse (100.0 ms → 112.0 ms)"
    assert github.statuses == [{**status, "description": description}]
    assert (job.folder / "output").read_text() == f"verdict=regression\npassed=false\nurl={url}\n"


def test_ours_is_updated_on_page_three_and_quotations_are_untouched(job, github):
    for _ in range(240):
        github.add_comment(job.number, "Looks good")
    job.publish(SLOWER)
    ours = github.comments(job.number)[-1]
    quoted = "".join(f"> {line}\n" for line in ours["body"].splitlines())
    others = [
        (ours["body"], {"login": "someone", "type": "User"}),
        (ours["body"], {"login": "other-app[bot]", "type": "Bot"}),
        (quoted, BOT),
    ]
    for (body, user), comment in zip(others, github.comments(job.number), strict=False):
        comment.update(body=body, user=user)
    before = job.comments
    job.publish(FINE)
    assert job.comments[:-1] == before[:-1]
    assert ours["body"].startswith("### = unchanged")
    assert len(github.sent("POST .*/comments")) == 1
    assert github.statuses[-1]["state"] == "success"


@pytest.mark.parametrize("token", ["APP_TOKEN", "USER_TOKEN"])
def test_an_app_or_a_person_finds_its_own_comment(job, github, token):
    for report in (SLOWER, FINE):
        job.publish(report, token=getattr(github, token))
    assert [body[:15] for body in job.comments] == ["### = unchanged"]


def test_a_comment_that_a_person_edited_is_still_ours(job, github):
    job.publish(SLOWER)
    ours = github.comments(job.number)[0]
    ours["body"] = ours["body"].replace("\n", "\r\n") + "\r\n\r\nEdit: expected."
    job.publish(FINE)
    assert [body[:15] for body in job.comments] == ["### = unchanged"]


def test_each_name_has_its_own_comment_and_status(job, github):
    for name, report in [("", SLOWER), ("gpu", SLOWER), ("gpu --> 2", SLOWER), ("gpu", FINE)]:
        job.publish(report, name=name)
    assert [body[4] for body in job.comments] == ["✗", "=", "✗"]
    assert [one["context"] for one in github.statuses[:2]] == ["trainpace", "trainpace/gpu"]


def push(job, commit, run):
    job.pull["head"]["sha"] = commit
    job.event(pull_request=job.pull)
    job.env["GITHUB_RUN_ID"] = str(run)


@pytest.mark.parametrize("newest", [LATER, "d" * 40])
def test_an_older_run_leaves_a_newer_commits_comment_alone(job, github, newest):
    push(job, LATER, 501)
    job.publish(FINE)
    push(job, HEAD, 500)
    job.pull["head"]["sha"] = newest
    done = job.publish(SLOWER)
    assert [body[4] for body in job.comments] == ["="]
    assert "newer commit" in done.posts[1].action
    assert (github.statuses[-1]["sha"], github.statuses[-1]["state"]) == (HEAD, "failure")


def test_an_overtaken_run_says_so_and_a_push_back_to_its_commit_wins(job):
    job.pull["head"]["sha"] = LATER
    job.publish(SLOWER)
    assert "no longer the head" in job.comments[0]
    push(job, LATER, 501)
    job.publish(FINE)
    push(job, HEAD, 500)
    job.publish(SLOWER)
    assert [body[4] for body in job.comments] == ["✗"]
    assert "no longer the head" not in job.comments[0]


def test_the_label_accepts_a_slowdown_as_it_stands_now_and_not_in_the_event(job, github):
    job.pull["labels"].append({"name": "Accept-Slowdown"})
    done = job.publish(SLOWER)
    assert (done.passed, done.accepted_by) == (True, ["Accept-Slowdown"])
    assert github.statuses[-1]["state"] == "success"
    assert "! accepted" in job.comments[0].partition("<details>")[0]
    assert "+12.0%" in job.comments[0]
    job.event(pull_request=job.pull)
    job.pull["labels"].clear()
    assert not job.publish(SLOWER).passed


@pytest.mark.parametrize(
    ("label", "settings", "results", "passed"),
    [
        ("accept-slowdown", {}, [timed("a"), crashed("b")], False),
        ("accept-slowdown: resnet", {}, [timed("resnet[b=1]")], True),
        ("accept-slowdown: resnet", {}, [timed("resnet[b=1]"), timed("vgg")], False),
        ("accept-slowdown-not", {}, [timed("a")], False),
        ("accept-slowdown", {"label": ""}, [timed("a")], False),
        ("perf (ok)", {"label": "perf (ok)"}, [timed("a")], True),
        ("bug", {"strict": True}, [timed("a", "inconclusive")], False),
        ("accept-slowdown", {"strict": True}, [timed("a", "inconclusive")], True),
    ],
)
def test_what_a_label_accepts(job, github, label, settings, results, passed):
    job.pull["labels"].append({"name": label})
    assert job.publish(comparison(*results), **settings).passed is passed
    assert github.statuses[-1]["state"] == ("success" if passed else "failure")


def test_accepted_memory_is_not_called_unchanged(job, github):
    job.pull["labels"].append({"name": "accept-slowdown"})
    memory = replace(timed("a"), metric="memory", speed=False)
    job.publish(comparison(timed("a", "unchanged"), memory))
    assert job.comments[0].startswith("### ✓ accepted: memory of a is 12.0% worse")
    assert github.statuses[0]["description"].startswith("accepted")


def test_a_strict_comparison_is_published_as_strict(job):
    undecided = timed("a", "inconclusive")
    assert job.publish(comparison(undecided)).passed
    assert not job.publish(comparison(undecided, strict=True)).passed
    assert job.comments[0].startswith("### ✗ inconclusive, under --strict")


def test_what_is_not_ruled_out_fails_the_status_until_a_label_accepts_it(job, github):
    report = comparison(timed("a", "unchanged", 0.09, tolerance=0.2), rule_out=0.1)
    assert not job.publish(report).passed
    assert github.statuses[0]["state"] == "failure"
    assert github.statuses[0]["description"].startswith("not ruled out: step_time of a may be")
    job.pull["labels"].append({"name": "accept-slowdown"})
    assert job.publish(report).passed


def test_a_large_slowdown_that_is_not_confirmed_passes_with_a_warning(job, github):
    doubt = timed("a", "inconclusive", 0.46, seconds_to_settle=100)
    published = job.publish(comparison(doubt, seconds=60))
    words = (
        "step_time of a looks 46.0% worse, but that is not confirmed; --budget 3m should settle it"
    )
    assert (published.passed, published.warnings) == (True, [words])
    assert github.statuses[0]["description"] == f"warning, inconclusive: {words}"
    assert "looks worse" in job.comments[0].partition("<details>")[0]


def test_a_forks_read_only_token_leaves_the_summary_and_the_verdict(job, github, project):
    job.pull["head"]["repo"] = {"full_name": "someone/models"}
    job.event(pull_request=job.pull)
    env = {**os.environ, **job.env, "GITHUB_TOKEN": github.FORK_TOKEN}
    done = project.cli("publish", "github", save(SLOWER, project / "r.json"), env=env)
    assert done.returncode == 0
    assert "regression: the gate is broken" in done.stdout
    assert all(part in done.stderr for part in ("403", "fork", "read-only", "workflow_run"))
    assert job.summary.startswith("### ✗ regression")
    assert "passed=false" in (job.folder / "output").read_text()
    assert len(github.sent("POST .*/comments")) == 1


def test_a_status_that_is_refused_is_a_warning(job, github):
    github.denied = "statuses"
    done = job.publish(SLOWER)
    assert (len(job.comments), done.error) == (1, None)
    assert "statuses: write" in done.warnings[0]


def test_a_refusal_with_nothing_published_is_an_error(job, github):
    del job.env["GITHUB_STEP_SUMMARY"]
    assert "pull-requests: write" in job.publish(SLOWER, token=github.FORK_TOKEN).error


def test_summary_only_reads_the_labels_and_posts_nothing(job, github):
    job.pull["labels"].append({"name": "accept-slowdown"})
    done = job.publish(SLOWER, summary_only=True)
    assert (done.passed, done.warnings, github.sent("POST")) == (True, [], [])
    assert "accepted" in job.summary


def test_a_push_gets_a_status_and_a_summary(job, github):
    job.event(after=HEAD)
    assert job.publish(SLOWER).error is None
    assert (job.comments, github.statuses[0]["sha"]) == ([], HEAD)
    assert github.statuses[0]["target_url"].endswith("/actions/runs/500")


def follow(job, commit, repo="someone/models"):
    run = {"id": 400, "event": "pull_request", "head_sha": commit, "head_branch": "faster"}
    job.event(workflow_run={**run, "head_repository": {"full_name": repo}, "pull_requests": []})


def test_after_a_forks_run_the_event_names_the_pull_request_and_the_report_does_not(job, github):
    theirs = github.add_pull(LATER, "someone/models")
    github.add_pull(LATER, "someone/other-fork")
    follow(job, LATER)
    job.publish(SLOWER)  # which claims the head of the first pull request
    assert [len(github.comments(number)) for number in (1, theirs["number"], 3)] == [0, 1, 0]
    assert [one["sha"] for one in github.statuses] == [LATER]


def test_a_forks_run_whose_commit_was_replaced_gets_no_comment(job, github):
    github.add_pull("d" * 40, "someone/models")
    follow(job, LATER)
    done = job.publish(SLOWER)
    assert (done.error, github.sent("POST .*comments")) == (None, [])
    assert "no open pull request" in done.warnings[0]


def test_a_forks_report_opens_no_issue(job, github):
    follow(job, LATER)
    with pytest.raises(TrainpaceError, match="opens no issue"):
        job.publish(comparison(timed("a"), kind="check"))
    assert github.requests == []


def test_flags_alone_are_enough(job, github, project):
    flags = ["--repo", REPO, "--pr", 1, "--token", github.USER_TOKEN, "--api-url", github.url + "/"]
    done = project.json("publish", "github", save(SLOWER, project / "r.json"), *flags)
    assert (done["verdict"], done["passed"]) == ("regression", False)
    assert [post["action"] for post in done["posts"]] == ["created", "failure"]
    assert len(job.comments) == 1


def test_a_dry_run_needs_nothing_and_touches_nothing(job, github, project):
    env = {**os.environ, "GITHUB_STEP_SUMMARY": str(project / "summary.md")}
    text = save(SLOWER, project / "r.json").read_text()
    done = project.cli("publish", "github", "-", "--dry-run", input=text, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("### ✗ regression")
    assert (github.requests, (project / "summary.md").exists()) == ([], False)


@pytest.mark.parametrize(
    ("unset", "settings", "message"),
    [
        ("GITHUB_TOKEN", {}, "set GITHUB_TOKEN"),
        ("GITHUB_REPOSITORY", {}, "--repo"),
        ("GITHUB_EVENT_PATH", {}, "--pr"),
        ("", {"project": "acme/models/../../user"}, "OWNER/NAME"),
        ("", {"project": "acme/.."}, "OWNER/NAME"),
        ("", {"number": 99}, "404"),
        ("", {"token": "expired-token"}, "401"),
        ("", {"token": "two\nlines-of-token"}, "no token has"),
        ("", {"api_url": "127.0.0.1"}, "not an API's address"),
    ],
)
def test_a_mistake_is_named_and_the_summary_is_still_written(job, unset, settings, message):
    job.env.pop(unset, None)
    assert message in job.publish(SLOWER, **settings).error
    assert job.summary.startswith("### ✗ regression")
    assert job.comments == []


def test_an_error_is_exit_code_2_without_the_token_and_with_the_outcome(job, github, project):
    github.fail("POST .*comments", Reply(400, {"message": f"bad header: {github.TOKEN}"}))
    report = save(comparison(crashed("a", tail=(f"token {github.TOKEN}",))), project / "r.json")
    done = project.cli("publish", "github", report, "-o", "out.json", env={**os.environ, **job.env})
    assert (done.returncode, "400" in done.stderr) == (2, True)
    saved = (project / "out.json").read_text()
    assert json.loads(saved)["passed"] is False
    posted = github.sent("POST .*comments")[0].body["body"]
    assert github.TOKEN not in done.stderr + done.stdout + saved + job.summary + posted
