"""Steps in a history that came with a change of packages."""

import pytest
from support.stored import night, store_at

from trainpace.history.changes import changes
from trainpace.history.check import check
from trainpace.report.formats import render

ALONE = "a change of packages and no change of code: datasets 4.3.0 → 4.4.0, xet none → 1.0"
OLD, NEW = {"datasets": "4.3.0", "numpy": "2"}, {"datasets": "4.4.0", "numpy": "2", "xet": "1.0"}


def history(project, files, old=OLD):
    """It is slower from the ninth night on, where a commit of these files came, if any."""
    first = project.commit({"train.py": "1", ".gitignore": ".trainpace"})
    commits = [first] * 8 + [project.commit(files) if files else first] * 6
    nights = [
        night(
            n + 1,
            step_time=(1.3 if n >= 8 else 1) + n % 3 / 1000,
            run={"packages": NEW if n >= 8 else old},
            at={"commit": commit},
        )
        for n, commit in enumerate(commits)
    ]
    store_at(project / ".trainpace", nights)
    report, found = check(project.options()), changes(project.options())
    assert report.verdict == "regression"
    return (
        report,
        found,
        [" ".join("".join(render(x).text("terminal")).split()) for x in (report, found)],
    )


@pytest.mark.parametrize("files", [{}, {"requirements.txt": "datasets", "README.md": "news"}])
def test_it_says_when_only_the_packages_changed(project, files):
    report, found, texts = history(project, files)
    assert all(ALONE in text for text in texts)
    assert "trainpace bisect --package datasets 4.3.0 4.4.0 -k a" in texts[0]
    assert report.results[0].history.same_code
    assert found.rows[0].same_code


def test_of_several_upgrades_none_is_picked_out(project):
    text = history(project, {}, old=OLD | {"numpy": "1"})[2][0]
    assert "bisect --package" not in text
    assert "--base-with=datasets==4.3.0 --base-with=numpy==1 --head-with=datasets==4.4.0" in text


def test_with_new_code_the_packages_are_named_but_not_blamed(project):
    _, found, texts = history(project, {"train.py": "2"})
    assert all("datasets 4.3.0 to 4.4.0" in text for text in texts)
    assert not any("no change of code" in text or "xet" in text for text in texts)
    assert list(map(str, found.rows[0].packages)) == ["datasets 4.3.0 → 4.4.0"]


def test_runs_that_recorded_no_imports_differ_from_none(project):
    assert not any("datasets" in text for text in history(project, {}, old=None)[2])


def test_runs_of_one_night_are_one_point_unless_a_release_differs(project):
    def points(*imports):
        runs = [night(n, step_time=1) for n in range(1, 6)]
        runs += [night(6, step_time=1, run={"packages": each}) for each in imports]
        place = project / str(len(list(project.folder.iterdir())))
        store_at(place, runs)
        return check(project.options(store=str(place))).results[0].rounds

    assert points(OLD, OLD | {"lazy": "1"}) == 2
    assert points(OLD, NEW) == 1
