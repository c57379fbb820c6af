"""The search on the scripted executor, with seeded noise. A commit is its number."""

import math
import random

import pytest
from support.scripted import ScriptedExecutor
from support.simulation import NOISES, compare_on

from trainpace import Options, Run
from trainpace.history.search import BisectJournal, Search, Trials
from trainpace.model.case import Case


class Straight:
    def first_parents_between(self, older, newer):
        return [str(number) for number in range(int(older) + 1, int(newer) + 1)]

    def parents(self, commit):
        return [str(int(commit) - 1)]


def crash(cause="exit code 1: ImportError", status="failed"):
    return Run("a", status, cause=cause, seconds=1.0)


@pytest.fixture
def hunt(tmp_path):
    def hunt(behaviour, metric=None, last=32, **options):
        executor = ScriptedExecutor(lambda job, now: behaviour(int(job.side)))

        def measure(base, head, cases, asked):
            return compare_on(executor, cases, asked, (base, head))

        journal = BisectJournal(tmp_path, "question")
        asked = Options(**{"seed": 1, "schedule": "launches", **options})
        trials = Trials(measure, [Case("a", "")], metric, asked, journal)
        search = Search(Straight(), trials)
        found = search.find("0", str(last))
        if not search.is_unfinished:
            journal.delete()
        return found

    return hunt


def slowed(at, noise="normal", seed=0, broken=(), size=0.1):
    draw = NOISES[noise](random.Random(seed))

    def behaviour(commit):
        if commit in broken:
            return crash()
        return {"step_time": math.exp(draw(0)) * (1 + size * (commit >= at))}

    return behaviour


@pytest.mark.parametrize("noise", NOISES)
def test_it_names_the_commit_wherever_it_is_and_never_another(hunt, noise):
    named = {
        at: hunt(slowed(at, noise, seed=at, broken={16} if at not in (16, 17) else ())).commit
        for at in range(1, 33, 2)
    }
    assert all(commit in (str(at), None) for at, commit in named.items())
    assert sum(commit is None for commit in named.values()) <= 1


@pytest.mark.parametrize("noise", NOISES)
def test_on_noise_it_names_nobody_within_the_error_rate(hunt, noise):
    found = [hunt(slowed(99, noise, seed), budget=200) for seed in range(100)]
    assert sum(one.commit is not None for one in found) <= 1
    assert "the ends" in found[0].reason


def test_a_commit_that_will_not_run_is_skipped_and_not_blamed(hunt):
    found = hunt(slowed(21, broken={16, 24}))
    assert found.commit == "21"
    assert "16" in [trial.head for trial in found.trials if trial.outcome == "skipped"]
    assert (found.trials[-1].purpose, found.trials[-1].base) == ("confirm", "20")


def test_a_culprit_behind_broken_commits_is_not_guessed(hunt):
    found = hunt(slowed(13, broken={12, 13}))
    assert (found.commit, found.candidates) == (None, ("12", "13", "14"))


def test_a_long_run_of_broken_commits_is_not_walked_through(hunt):
    found = hunt(slowed(60, broken=range(20, 45)), last=64)
    assert found.commit == "60"
    assert sum(trial.outcome == "skipped" for trial in found.trials) <= 3


def test_it_recovers_from_one_wrong_step(hunt):
    spell = iter([0.1] * 4)  # the first comparison of commit 16, and no other

    def behaviour(commit):
        return {"step_time": 1 + (next(spell, 0) if commit == 16 else 0.1 * (commit >= 27))}

    found = hunt(behaviour)
    assert found.commit == "27"
    assert [trial.head for trial in found.trials if trial.purpose == "confirm"] == ["16", "27"]


def test_drift_has_no_culprit(hunt):
    found = hunt(lambda commit: {"step_time": 1.003**commit})
    assert found.commit is None
    assert "spread over many commits" in found.reason


def test_one_of_two_slowdowns_is_named_with_a_word_on_the_other(hunt):
    found = hunt(lambda commit: {"step_time": 1 + 0.1 * (commit >= 7) + 0.12 * (commit >= 25)})
    assert found.commit == "25"
    assert "other commits add to it" in found.notes[0]


@pytest.mark.parametrize(
    ("metric", "asked", "factor"),
    [("memory", None, 1.1), ("host_memory", "host_memory", 1.1), ("loss", "loss", 1.01)],
)
def test_it_hunts_any_metric(hunt, metric, asked, factor):
    found = hunt(
        lambda commit: {"step_time": 1.0, metric: 3 * (factor if commit >= 9 else 1)}, asked
    )
    assert (found.commit, found.trials[-1].result.metric) == ("9", metric)


def test_a_fall_in_throughput_is_bad_and_a_rise_is_not(hunt):
    assert hunt(lambda commit: {"throughput": 90 if commit >= 5 else 100}).commit == "5"
    assert "better" in hunt(lambda commit: {"throughput": 110 if commit >= 5 else 100}).reason


def test_the_metric_that_is_asked_for_is_followed_past_a_larger_change(hunt):
    def behaviour(commit):
        return {"step_time": 1 + (commit >= 20), "memory": 100 + 10 * (commit >= 4)}

    assert hunt(behaviour, "memory").commit == "4"
    found = hunt(behaviour)
    assert found.commit == "20"
    assert "memory of a" in found.notes[0]


def test_a_crash_at_the_end_is_told_from_another_on_the_way(hunt):
    def behaviour(commit):
        if commit >= 23:
            return crash(f"the loss became NaN at step {commit}", "diverged")
        return crash() if commit == 16 else {"step_time": 1.0}

    found = hunt(behaviour)
    assert found.commit == "23"
    assert "NaN" in found.reason


def test_a_crash_is_the_same_though_its_list_of_keys_grows(hunt):
    error = "exit code 1: RuntimeError: Error(s) in loading state_dict for Net: Missing key(s) in "

    def behaviour(commit):
        keys = "state_dict: " + '"fc.bias", ' * (commit - 10)
        return crash(error + keys) if commit >= 11 else {"step_time": 1.0}

    assert hunt(behaviour).commit == "11"


def test_a_crash_that_comes_and_goes_is_nobodys(hunt):
    chance = random.Random(0)
    found = [
        hunt(lambda commit: crash() if chance.random() < 0.3 else {"step_time": 1.0})
        for _ in range(200)
    ]
    assert {one.commit for one in found} == {None}


def test_the_budget_is_for_the_whole_search(hunt):
    found = hunt(slowed(11, size=0.025), budget=600)
    assert 300 < sum(trial.seconds for trial in found.trials) <= 602


def test_a_search_that_runs_out_of_budget_names_nobody_and_goes_on_later(hunt):
    searches = [hunt(lambda commit: {"step_time": 1 + (commit >= 21)}, budget=19) for _ in range(5)]
    assert searches[0].reason.startswith("the budget ran out with ")
    assert {search.commit for search in searches} == {None, "21"}


def test_it_resumes_without_repeating_a_finished_comparison(hunt):
    launched = []

    def behaviour(commit, stop_at=None):
        if commit == stop_at:
            raise KeyboardInterrupt
        launched.append(commit)
        return {"step_time": 1 + 0.1 * (commit >= 21)}

    with pytest.raises(KeyboardInterrupt):
        hunt(lambda commit: behaviour(commit, stop_at=20))
    assert {32, 16, 24} <= set(launched)
    launched.clear()
    assert hunt(behaviour).commit == "21"
    assert not {32, 16, 24} & set(launched)
