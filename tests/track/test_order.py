import subprocess

from support.project import Project

from trainpace.repo.git import CommitOrder, Repo


def arranged(project, names):
    return [names[at] for at in CommitOrder(Repo.find(project.folder)).arrange(names)]


def line_of(project, count):
    return [project.commit({"n": str(number)}) for number in range(count)]


def test_git_orders_hashes_short_hashes_and_tags(project):
    a, b, c, d = line_of(project, 4)
    project.git("tag", "-a", "v1", "-m", "one", b)
    assert arranged(project, [d, c[:7].upper(), "v1", a]) == [a, "v1", c[:7].upper(), d]
    assert CommitOrder(Repo(project.folder)).names([c[:7], "v1", "other"]) == {
        c[:7]: c,
        "v1": b,
        "other": "other",
    }


def test_what_git_does_not_know_follows_what_had_run_by_then(project):
    a, b, c = line_of(project, 3)
    gone = "f" * 40
    assert arranged(project, [None, b, gone, c, a]) == [None, a, b, gone, c]


def test_a_merged_branch_stands_before_its_merge(project):
    (first,) = line_of(project, 1)
    project.git("switch", "-c", "side")
    side = project.commit({"side": ""})
    project.git("switch", "main")
    second = project.commit({"main": ""})
    project.git("merge", "side", "-m", "merge")
    merge, later = project.git("rev-parse", "HEAD"), project.commit({"later": ""})
    project.git("switch", "side")
    ahead = project.commit({"ahead": ""})
    assert arranged(project, [later, merge, second, first, side]) == [
        *(first, second, side, merge, later)
    ]
    order = CommitOrder(Repo(project.folder))
    assert list(map(order.is_on_main, (later, side, ahead, "f" * 40))) == [True, True, False, False]


def test_a_shallow_clone_orders_what_it_has(project, tmp_path):
    a, b, c, d = line_of(project, 4)
    project.git("clone", "--depth", "2", project.folder.as_uri(), tmp_path / "clone")
    assert arranged(Project(tmp_path / "clone"), [a, b, d, c]) == [a, b, c, d]


def test_no_repository_and_no_commits_leave_time(project):
    assert arranged(project, ["b", "a"]) == ["b", "a"]
    assert (
        CommitOrder(None).names(["abcdef1", "abcdef1" + "0" * 33])["abcdef1"]
        == "abcdef1" + "0" * 33
    )
    project.git("init")
    assert arranged(project, ["b", "a"]) == ["b", "a"]


def test_git_is_asked_a_few_times_however_many_commits(project, monkeypatch):
    line_of(project, 2)
    calls, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: calls.append(a) or run(*a, **k))
    CommitOrder(Repo(project.folder)).arrange([f"{number:07x}" for number in range(2000)])
    assert len(calls) < 12
