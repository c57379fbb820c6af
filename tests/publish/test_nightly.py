from dataclasses import replace

import pytest
from support.forge import PERSON, Reply
from support.project import prints_time
from support.publishing import Rendered, comparison, crashed, save, timed

from trainpace.history.check import check
from trainpace.model.causes import Cause
from trainpace.model.comparison import HistoryContext
from trainpace.report.documents import load_report


def commit(day):
    return f"{day:02}" * 20


def time(day, month=5):
    return f"2022-{month:02}-{day:02}T02:00:00+00:00"


def night(day, *results, month=5):
    def placed(result):
        standing = result.history or HistoryContext(base_commit=commit(1), base_time=time(1))
        standing = replace(standing, head_commit=commit(day), head_time=time(day, month))
        return replace(result, history=replace(standing, machine=standing.machine or "8× Xeon"))

    return comparison(*map(placed, results), kind="check", command="trainpace check --confirm")


def slower(case, since=2, confirmed=True, **more):
    ends = {"last_good": commit(since - 1), "first_bad": commit(since)}
    base = {"base_commit": commit(since - 1), "base_time": time(since - 1)}
    return timed(case, history=HistoryContext(**{**ends, **base, **more}, confirmed=confirmed))


def fine(case, **more):
    return timed(case, "unchanged", **more)


@pytest.fixture
def job(job):
    job.event(schedule="17 2 * * *")
    return job


def titled(github, start):
    return [issue for issue in github.issues.values() if issue["title"].startswith(start)]


def states(github):
    return [issue["state"] for issue in titled(github, "Regression")]


def comments_on(github, issue):
    return [comment["body"] for comment in github.comments(issue["number"])]


def test_one_issue_a_month_one_comment_a_night_one_table(job, github):
    for day in (30, 31, 31):
        job.publish(
            night(day, fine("a"), slower("b", confirmed=None), crashed("c"), timed("d", "missing"))
        )
    job.publish(night(1, fine("a"), month=6))
    may, june = titled(github, "Training benchmarks")
    assert (may["title"][-8:], may["state"], june["state"]) == ("May 2022", "closed", "open")
    assert (len(comments_on(github, may)), len(comments_on(github, june)), states(github)) == (
        2,
        1,
        [],
    )
    text = comments_on(github, may)[1]
    assert "2022-05-31" in text.splitlines()[0]
    assert Rendered(text).tags.count("table") == 1
    assert Rendered(text).cases == ["c", "d", "b", "a"]
    assert all(part in text for part in (commit(1)[:10], commit(31)[:10], "Xeon", "--confirm"))


def test_a_crash_is_one_row_and_rows_name_their_commits(job):
    memory = replace(crashed("a"), metric="memory")
    gone = replace(timed("b", "missing"), metric="memory", speed=False)
    report = night(5, memory, crashed("a", speed=True), fine("b"), gone, slower("c", since=4))
    comment = Rendered(job.publish(report, dry_run=True).preview)
    assert comment.cases[:4] == ["a", "b", "b", "c"]
    assert [row[2] for row in comment.rows[:4]] == ["step_time", "step_time", "memory", "step_time"]
    assert commit(5)[:10] in comment.rows[3][0]
    assert commit(3)[:10] in comment.rows[3][-1]


def test_our_issues_are_found_among_many_without_their_label_and_not_in_copies(job, github):
    job.publish(night(2, slower("a")))
    ours = [*titled(github, "Training"), *titled(github, "Regression")]
    copies = [github.add_issue("Copy", one["body"], PERSON, ["trainpace"]) for one in ours]
    ours[1]["labels"].clear()
    for _ in range(220):
        github.add_issue("Other", None, PERSON, ["trainpace"])
    job.publish(night(3, fine("a")))
    assert len(github.sent("POST .*/issues$")) == 2
    assert (states(github), len(comments_on(github, ours[0]))) == (["closed"], 2)
    assert [(one["state"], comments_on(github, one)) for one in copies] == [("open", [])] * 2


def test_many_cases_at_one_commit_are_one_issue_opened_once(job, github):
    for day in (3, 3, 4):
        job.publish(night(day, slower("a"), slower("b"), slower("c", since=3), fine("d")))
    both, other = titled(github, "Regression")
    assert both["title"] == f"Regression: a step_time +12.0% and 1 more case by {commit(2)[:10]}"
    assert Rendered(both["body"]).cases == ["a", "b"]
    assert f"/compare/{commit(1)}...{commit(2)}" in both["body"]
    assert f"trainpace bisect {commit(2)[:10]} {commit(3)[:10]} -k c" in other["body"]
    assert (comments_on(github, both), github.sent("PATCH .*/issues/\\d")) == ([], [])
    assert f"#{both['number']}" in comments_on(github, titled(github, "Training")[0])[-1]


def test_culprits_join_and_divide_issues(job, github):
    one, two = "d" * 40, "e" * 40
    job.publish(night(2, slower("a"), slower("b", culprit=one), slower("c", culprit=two)))
    first, second = titled(github, "Regression")
    assert set(Rendered(first["body"]).cases) == {"a", "b"}
    assert (first["title"][-13:], second["title"][-13:]) == (f"at {one[:10]}", f"at {two[:10]}")


def test_a_culprit_or_a_case_found_later_is_told_once_on_the_same_issue(job, github):
    job.publish(night(2, slower("a")))
    for day in (3, 4):
        job.publish(night(day, slower("a", culprit="d" * 40), slower("b")))
    (issue,) = titled(github, "Regression")
    (news,) = comments_on(github, issue)
    assert "d" * 10 in news
    assert Rendered(news).cases == ["b"]


@pytest.mark.parametrize(
    "later",
    [
        crashed("a"),
        timed("a", "missing"),
        timed("a", "inconclusive"),
        timed("a", "new"),
        fine("a", change=0.12),
        fine("another case"),
        replace(fine("a"), metric="memory"),
        fine("a", history=HistoryContext("another machine")),
        slower("a", confirmed=None),
        slower("a", since=3, base_time=time(1)),  # the estimate of where it began has moved
    ],
    ids=range(10),
)
def test_what_is_no_recovery_leaves_the_one_issue_open(job, github, later):
    job.publish(night(2, slower("a")))
    job.publish(night(3, later))
    assert states(github) == ["open"]


@pytest.mark.parametrize(
    ("later", "why"),
    [
        (fine("a"), "recovered"),
        (timed("a", "improvement"), "recovered"),
        (fine("a", accepted=True), "Closing: the new level was accepted"),
    ],
)
def test_it_is_closed_when_its_last_case_is_settled(job, github, later, why):
    job.publish(night(2, slower("a"), slower("b")))
    job.publish(night(3, fine("b")))
    assert states(github) == ["open"]
    for day in (4, 5):
        job.publish(night(day, later))
    (issue,) = titled(github, "Regression")
    (closing,) = comments_on(github, issue)
    assert (issue["state"], why in closing) == ("closed", True)


def test_what_a_person_closed_stays_closed_but_a_new_regression_is_new(job, github):
    job.publish(night(2, slower("a")))
    titled(github, "Regression")[0]["state"] = "closed"
    job.publish(night(3, slower("a", culprit="d" * 40), slower("b")))
    job.publish(night(4, slower("a", since=3, base_time=time(1))))
    assert (states(github), comments_on(github, titled(github, "Regression")[0])) == (
        ["closed"],
        [],
    )
    job.publish(night(9, slower("a", since=9)))  # from a level that was accepted meanwhile
    assert states(github) == ["closed", "open"]


def test_what_a_person_reopened_stays_open_with_their_words(job, github):
    job.publish(night(2, slower("a")))
    (issue,) = titled(github, "Regression")
    issue["body"] += "\r\n\r\nIt is the loader."
    job.publish(night(3, fine("a")))
    issue["state"] = "open"
    job.publish(night(4, fine("a")))
    assert (issue["state"], "It is the loader." in issue["body"]) == ("open", True)


def test_a_regression_that_only_seemed_to_end_reopens_its_issue(job, github):
    for day, result in enumerate([slower("a"), fine("a"), slower("a")], 2):
        job.publish(night(day, result))
    assert states(github) == ["open"]
    job.publish(night(5, fine("a")))
    job.publish(night(7, slower("a", since=7)))
    assert states(github) == ["closed", "open"]


def test_an_old_night_published_again_closes_nothing(job, github):
    job.publish(night(3, slower("a", since=3)))
    assert "later night" in job.publish(night(2, fine("a"))).warnings[0]
    assert states(github) == ["open"]


def test_unconfirmed_regressions_get_issues_on_request_and_say_so(job, github):
    job.publish(night(2, slower("a", confirmed=None)), unconfirmed=True)
    assert "not measured again" in titled(github, "Regression")[0]["body"]


def test_names_keep_their_issues_apart(job, github):
    job.publish(night(2, slower("a")), name="gpu")
    job.publish(night(3, fine("a")))
    assert (states(github), len(titled(github, "Training"))) == (["open"], 2)


def test_a_flood_of_regressions_is_spread_over_nights(job, github):
    report = night(20, *(slower(f"case{day}", since=day) for day in range(2, 15)))
    assert "3 more regressions" in job.publish(report).warnings[0]
    assert len(states(github)) == 10
    job.publish(report)
    assert len(states(github)) == 13


def test_a_thousand_cases_at_one_commit(job, github):
    assert job.publish(night(2, *(slower(f"case{n}") for n in range(1000)))).error is None
    assert "left out" in comments_on(github, titled(github, "Training")[0])[0]
    job.publish(night(3, *(fine(f"case{n}") for n in range(999))))
    assert states(github) == ["open"]
    job.publish(night(4, fine("case999")))
    assert states(github) == ["closed"]


@pytest.mark.parametrize("after", [False, True])
def test_lost_answers_open_no_second_issue(job, github, after):
    job.publish(night(1, fine("a")))
    github.fail("POST .*/issues$", "drop", after=after)
    job.publish(night(2, slower("a")))
    github.fail("PATCH .*/issues/\\d", Reply(502), times=5)
    assert "gave up" in job.publish(night(3, fine("a"))).error
    assert len(comments_on(github, titled(github, "Training")[0])) == 3
    job.publish(night(3, fine("a")))
    (issue,) = titled(github, "Regression")
    assert (issue["state"], len(comments_on(github, issue))) == ("closed", 1)


def test_a_token_that_cannot_open_issues_is_an_error(job, github):
    assert "issues: write" in job.publish(night(2, fine("a")), token=github.FORK_TOKEN).error
    assert "2022-05-02" in job.summary


def test_a_dry_run_shows_the_issue_too(job, github):
    preview = job.publish(night(2, slower("a")), dry_run=True).preview
    assert ("Regression: a step_time" in preview, github.requests) == (True, [])


def test_what_check_really_says_opens_an_issue_and_accept_closes_it(job, github, project):
    def nightly(confirm):
        report = check(project.options(schedule="launches"), confirm=confirm)
        assert job.publish(load_report(save(report, job.folder / "check.json"))).error is None

    suite = '[benchmark.net]\ncommand = "python -S train.py"'
    good = project.commit({"trainpace.toml": suite, "train.py": prints_time("0.1")})
    commits = [good, *(project.commit({}) for _ in range(5))]
    commits += [project.commit({"train.py": prints_time("0.15")}), project.commit({})]
    lines = [
        f"{time(n + 1)},{one},net,step_time,0.1{5 * (n > 5)},s" for n, one in enumerate(commits)
    ]
    history = job.folder / "history.csv"
    history.write_text("\n".join(["time,commit,case,metric,value,unit", *lines]))
    project.json("import", history)
    nightly(confirm=True)
    (issue,) = titled(github, "Regression: net step_time +50.0%")
    assert f"{commits[5]}...{commits[6]}" in issue["body"]
    project.json("accept", "-k", "net", "--why", "a larger model")
    nightly(confirm=False)
    assert issue["state"] == "closed"


def test_a_series_that_starts_anew_does_not_settle_the_old_ones_regression(job, github):
    anew = fine("a", history=HistoryContext(basis="hook"))
    for day in (2, 3):
        job.publish(night(day, slower("a"), anew))
    assert states(github) == ["open"]
    job.publish(night(4, anew))
    assert states(github) == ["closed"]


def test_the_issue_of_a_confirmed_regression_gives_its_causes(job, github):
    cause = Cause("function", "pad_batch", "data.py:12", 0.001, 0.009, "s", 0.007, 0.009)
    job.publish(night(2, replace(slower("a"), why=(cause,))))
    (issue,), (month,) = titled(github, "Regression"), titled(github, "Training benchmarks")
    assert all("data.py:12" in text for text in (issue["body"], *comments_on(github, month)))
